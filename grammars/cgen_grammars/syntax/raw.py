"""Values that stand raw between tags, where only the schema tells `007` from a number."""

from cgen_grammars.schema.pattern import character_class
from cgen_grammars.schema.shape import Array, Constant, Number, Object, Option, Text, is_string, type_of
from cgen_grammars.schema.validate import load
from cgen_grammars.syntax.literals import Literals
from cgen_grammars.syntax.numbers import ANY_NUMBER
from cgen_grammars.syntax.rules import ANYTHING, Rules, either, literal
from cgen_grammars.syntax.strings import ANY_CHARACTER, fits_before, text_expression


def strings(rules: Rules, options: list[Option], terminator: str) -> list[str]:
    """The options that are strings, each as part of a lexeme."""
    texts = [text_expression(rules, o, character_class, ANY_CHARACTER) for o in options if isinstance(o, Text)]
    words = [str(o.value) for o in options if isinstance(o, Constant) and is_string(o)]
    return texts + [literal(word) for word in words if fits_before(word, terminator)]


def outline(option: Option, scalars: Literals) -> str:
    """Another option, as loosely as one lexeme can hold it."""
    if isinstance(option, Constant):
        return either(map(literal, scalars.spellings(option.value)))
    if isinstance(option, Number):
        return "/-?[0-9]+/" if option.integer else ANY_NUMBER
    return f'"[" {ANYTHING} "]"' if isinstance(option, Array) else f'"{{" {ANYTHING} "}}"'


def options_for(objects: list[Object], key: str) -> list[Option]:
    """What the key may hold. Empty if the schema does not say."""
    shapes = []
    for shape in objects:
        shapes += [shape.properties[key]] if key in shape.properties else [value for _, value in shape.others]
    return [option for shape in shapes for option in shape.options]


def takes(options: list[Option], text: str) -> bool:
    """Whether an option has the type of this JSON value."""
    try:
        value = load(text)
    except (ValueError, ArithmeticError):
        return False
    kind = type_of(value)
    for option in options:
        if isinstance(option, Constant):
            if option.value == value and type_of(option.value) == kind:
                return True
        elif isinstance(option, Number):
            if kind == "integer" or (kind == "number" and not option.integer):
                return True
        elif kind == ("array" if isinstance(option, Array) else "object") and not isinstance(option, Text):
            return True
    return not options
