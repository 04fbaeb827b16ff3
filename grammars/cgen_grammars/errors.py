class RequestError(ValueError):
    """A request that cannot be served. The message names the field or tool."""


class GrammarError(RuntimeError):
    """The mask engine failed or was given a token that it does not allow. The reply cannot go on."""
