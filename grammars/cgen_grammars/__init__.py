"""Tool-call formats: their grammars, parsers and prompts. Needs no torch."""

from cgen_grammars.dialects import catalog
from cgen_grammars.dialects.dialect import Dialect
from cgen_grammars.errors import GrammarError, RequestError
from cgen_grammars.mask.constraint import Constraint
from cgen_grammars.mask.unmasked import unmasked_keywords
from cgen_grammars.mask.vocabulary import Vocabulary, stop_ids
from cgen_grammars.prompt.detect import Detection, detect
from cgen_grammars.prompt.prompter import Prompt, Prompter
from cgen_grammars.syntax import JSON, PYTHON, Keywords, Literals, Quote, Tagged
from cgen_grammars.syntax.call_form import BareCode, Form, Markers
from cgen_grammars.text.event import Event, Function, Parsed, ToolCall
from cgen_grammars.text.parser import Parser
from cgen_grammars.tools.tool import Tool, prepare_tools
from cgen_grammars.turn import Turn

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
