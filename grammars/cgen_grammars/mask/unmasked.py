"""What in a tool's schema is left to the check after generation."""

from cgen_grammars.mask.constraint import Constraint
from cgen_grammars.mask.vocabulary import Vocabulary
from cgen_grammars.syntax.call_form import Form
from cgen_grammars.syntax.declaration import Declaration
from cgen_grammars.tools import Tool
from cgen_grammars.turn import Turn

_JSON_CALLS = Declaration("JSON", Form('{"name": "$name", "arguments": $arguments}'))


def unmasked_keywords(tool: Tool, dialect: Declaration = _JSON_CALLS) -> list[str]:
    """The keywords that may make a call of this tool fail the check, and so be sampled again."""
    return sorted(Constraint(Vocabulary.of_bytes(), dialect, Turn((tool,), named=tool.name)).left_out)
