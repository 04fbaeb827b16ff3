"""The types that one request is made of, from its options to its reply."""
