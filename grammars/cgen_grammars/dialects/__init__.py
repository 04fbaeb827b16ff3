"""The known tool-call formats, by name."""

from cgen_grammars.dialects.dialect import Dialect

__all__ = ["Dialect"]
