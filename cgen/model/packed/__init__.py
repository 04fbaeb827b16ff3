"""A module of transformers on cgen's KV cache, with all requests in one pass."""
