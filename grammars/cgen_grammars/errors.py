class RequestError(ValueError):
    """A request that cannot be served. The message names the field or tool."""


class ContextLengthError(RequestError):
    """The prompt leaves no room for a reply. A shorter conversation may fit."""


class GrammarError(RuntimeError):
    """The mask engine failed or was given a token that it does not allow. The reply cannot go on."""
