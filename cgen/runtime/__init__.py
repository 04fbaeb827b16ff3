"""The one thread that runs all requests: its queue, its scheduler and its step."""
