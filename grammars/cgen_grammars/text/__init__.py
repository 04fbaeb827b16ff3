"""A model's text to events and calls, and calls back to text."""

from cgen_grammars.text.event import Event, Function, Parsed, ToolCall
from cgen_grammars.text.parser import Parser

__all__ = ["Event", "Function", "Parsed", "Parser", "ToolCall"]
