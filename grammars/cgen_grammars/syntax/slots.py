"""Declared text with `$slots`: filled in, matched with any spacing, or turned into a terminal.

`${a,b}` is a choice of spellings, of which the first is written.
"""

import re

from cgen_grammars.syntax.cursor import GAP
from cgen_grammars.syntax.rules import either, literal

_SLOT = re.compile(r"\$(name|index|number|id|\{[^{}]*\})")
_WORD = re.compile(r"""\$(?:name|index|number|id|\{[^{}]*\})|<[^<>\s"$]+>|\[[A-Z_/]+\]|"\w+"|\w+|\S""")
_ID_TERMINALS = {"id": "/[a-zA-Z0-9]{9}/", "index": "/[0-9]{1,4}/", "number": "/[0-9]{1,4}/"}


def words(template: str) -> list[str]:
    """The parts that whitespace may stand between."""
    return _WORD.findall(template)


def fill(template: str, name: str, index: int) -> str:
    values = {"name": name, "index": str(index), "number": str(index + 1), "id": f"call{index:05}"}
    return _SLOT.sub(lambda slot: values.get(slot[1]) or _choices(slot[1])[0], template)


def loose_pattern(template: str, name: str = "") -> str:
    """A regex for the template with any spacing. `name` is the regex for a tool's name."""
    slots = {"$name": f"(?P<name>{name})"} | {f"${slot}": r"[\w-]{1,64}" for slot in _ID_TERMINALS}
    return "".join(
        f"(?:{'|'.join(map(loose_pattern, _choices(word[1:])))})"
        if word.startswith("${")
        else GAP + (slots.get(word) or re.escape(word))
        for word in words(template)
    )


def terminal(template: str, name: str = "") -> str:
    """The template exactly, as an expression for one lexeme."""
    parts, text = [], ""
    for position, piece in enumerate(_SLOT.split(template)):
        if position % 2 and piece != "name":
            parts += [literal(text), _ID_TERMINALS.get(piece) or either(map(literal, _choices(piece)))]
            text = ""
        else:
            text += name if position % 2 else piece
    return " ".join(filter(None, [*parts, literal(text)]))


def _choices(slot: str) -> list[str]:
    return slot[1:-1].split(",")
