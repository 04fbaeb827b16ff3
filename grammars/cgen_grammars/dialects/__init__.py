"""The known tool-call formats, by name."""
