"""Tool-call formats: their grammars, parsers and prompts. Needs no torch."""

from cgen_grammars import catalog
from cgen_grammars.constraint import Constraint
from cgen_grammars.detect import Detection, detect
from cgen_grammars.dialect import Dialect
from cgen_grammars.errors import GrammarError, RequestError
from cgen_grammars.event import Event, Function, Parsed, ToolCall
from cgen_grammars.form import BareCode, Form, Markers
from cgen_grammars.parser import Parser
from cgen_grammars.prompt import Prompt, Prompter
from cgen_grammars.syntax import JSON, PYTHON, Keywords, Literals, Quote, Tagged
from cgen_grammars.tools import Tool, prepare_tools
from cgen_grammars.turn import Turn
from cgen_grammars.unmasked import unmasked_keywords
from cgen_grammars.vocabulary import Vocabulary, stop_ids

__all__ = [
    "JSON",
    "PYTHON",
    "BareCode",
    "Constraint",
    "Detection",
    "Dialect",
    "Event",
    "Form",
    "Function",
    "GrammarError",
    "Keywords",
    "Literals",
    "Markers",
    "Parsed",
    "Parser",
    "Prompt",
    "Prompter",
    "Quote",
    "RequestError",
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
