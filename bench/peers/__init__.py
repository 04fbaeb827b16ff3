"""The other ways to get a tool call, which cgen is timed beside."""
