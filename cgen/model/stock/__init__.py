"""A module of transformers on its own attention and cache, one request at a time."""
