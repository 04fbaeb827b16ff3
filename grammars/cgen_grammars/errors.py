class RequestError(ValueError):
    """A request that cannot be served. The message names the field or tool."""
