"""Argument syntaxes. Each has a grammar `rule`, an incremental `read` and a `write`."""

from cgen_grammars.syntax.keywords import Keywords
from cgen_grammars.syntax.literals import JSON, JSON_WORDS, PYTHON, PYTHON_WORDS, Literals
from cgen_grammars.syntax.nested import Nested
from cgen_grammars.syntax.strings import Quote
from cgen_grammars.syntax.tagged import Tagged

Syntax = Literals | Keywords | Tagged | Nested

__all__ = [
    "JSON",
    "JSON_WORDS",
    "PYTHON",
    "PYTHON_WORDS",
    "Keywords",
    "Literals",
    "Nested",
    "Quote",
    "Syntax",
    "Tagged",
]
