"""Tool-call formats: their grammars, parsers and prompts. Needs no torch."""

from cgen_grammars.dialects import Dialect, catalog
from cgen_grammars.errors import ContextLengthError, GrammarError, RequestError
from cgen_grammars.mask import Constraint, Vocabulary, stop_ids, unmasked_keywords
from cgen_grammars.prompt.detect import Detection, detect
from cgen_grammars.prompt.prompter import Prompt, Prompter, Spelled
from cgen_grammars.syntax import JSON, PYTHON, Keywords, Literals, Nested, Quote, Tagged
from cgen_grammars.syntax.call_form import BareCode, Form, Markers
from cgen_grammars.syntax.cursor import Submit
from cgen_grammars.text import Event, Function, Parsed, Parser, ToolCall
from cgen_grammars.tools import Tool, prepare_tools
from cgen_grammars.turn import Turn

__all__ = [
    "JSON",
    "PYTHON",
    "BareCode",
    "Constraint",
    "ContextLengthError",
    "Detection",
    "Dialect",
    "Event",
    "Form",
    "Function",
    "GrammarError",
    "Keywords",
    "Literals",
    "Markers",
    "Nested",
    "Parsed",
    "Parser",
    "Prompt",
    "Prompter",
    "Quote",
    "RequestError",
    "Spelled",
    "Submit",
    "Tagged",
    "Tool",
    "ToolCall",
    "Turn",
    "Vocabulary",
    "catalog",
    "detect",
    "prepare_tools",
    "stop_ids",
    "unmasked_keywords",
]
