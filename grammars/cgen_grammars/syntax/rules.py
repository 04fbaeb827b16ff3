"""A grammar under construction, in llguidance's Lark.

Its lexer is greedy and never backs up, so among lexemes that may come next, one that is the start of another must not
be followed by the other's next character. That is why a key or a name is one lexeme with the delimiter that ends it.
"""

import enum
import json
from collections.abc import Callable, Hashable, Iterable, Sequence

from cgen_grammars.schema.shape import Object

ANYTHING = "/(?s:.*)/"
NUM_BITS = 64  # in a rule's parameter
MAX_COUNT = 1000  # of an array's items; larger counts are left to the check
_encode = json.JSONEncoder(ensure_ascii=False).encode


class Detail(enum.IntEnum):
    """How much of each string and number the mask enforces. Less is used when the lexer cannot cope."""

    TYPES = 0
    PATTERNS = 1  # but not lengths beside them, nor `multipleOf`
    FULL = 2


def literal(text: str) -> str:
    return _encode(text).replace("\x7f", r"\u007f") if text else ""


def either(options: Iterable[str]) -> str:
    unique = list(dict.fromkeys(options))
    return unique[0] if len(unique) == 1 else "(" + " | ".join(option or '""' for option in unique) + ")"


class Rules:
    def __init__(self, detail: Detail) -> None:
        self.detail = detail
        self._lines: list[str] = []
        self._names: dict[Hashable, str] = {}
        self._deferred: list[tuple[str, Callable[[], str]]] = []

    def _define(self, prefix: str, body: str, attributes: str = "") -> str:
        if (key := (prefix, body)) not in self._names:
            name = self._names[key] = f"{prefix}{len(self._names)}"
            self._lines.append(f"{name}{attributes}: {body}")
        return self._names[key]

    def rule(self, body: str) -> str:
        return self._define("r", body.strip() or '""')

    def lexeme(self, body: str) -> str:
        return self._define("T", body) if body else ""

    def lazy_lexeme(self, body: str) -> str:
        """A lexeme that ends at its first match."""
        return self._define("lazy", self.lexeme(body), "[lazy]")

    def deferred(self, key: Hashable, build: Callable[[], str]) -> str:
        """A rule whose body is built later, so that it may refer to itself."""
        if key not in self._names:
            self._names[key] = f"d{len(self._names)}"
            self._deferred.append((self._names[key], build))
        return self._names[key]

    def text(self, start: str) -> str:
        for name, build in self._deferred:  # grows as it is read
            self._lines.append(f"{name}: {build()}")
        return "\n".join([f"start: {start}", *self._lines])

    def members(self, shape: Object, declared: dict[str, str], others: list[str], separator: str) -> str:
        """An object's members in any order, given the expression for each."""
        keys = sorted(declared, key=lambda key: key not in shape.required)
        bits = {key: bit for bit, key in enumerate(keys[:NUM_BITS])}
        needs = [(bits[key], bits[other]) for key, other in shape.dependencies if key in bits and other in bits]
        return self.any_order(
            [declared[key] for key in bits],
            [declared[key] for key in keys[NUM_BITS:]] + others,
            separator,
            num_required=min(len(shape.required), NUM_BITS),
            least=shape.min_properties,
            most=shape.max_properties,
            needs=needs,
        )

    def any_order(
        self,
        once: list[str],
        repeatable: list[str],
        separator: str,
        *,
        num_required: int = 0,
        least: int = 0,
        most: int | None = None,
        needs: Sequence[tuple[int, int]] = (),
    ) -> str:
        """Items in any order. One bit records each item of `once`, whose first `num_required` must appear."""
        optional = "" if num_required or least else "?"
        if most == 0 or not (once or repeatable):
            return ""
        if not once:
            item = self.rule(" | ".join(repeatable))
            return f"({item} {repeat(f'{separator} {item}', max(least - 1, 0), most and most - 1)}){optional}"
        if len(once) == 1 and not repeatable:
            return f"({once[0]}){optional}"

        has_required = f"is_ones([0:{num_required}])" if num_required else ""
        may_end = [has_required]
        may_go_on = has_room = ""
        if not repeatable:
            may_go_on = f"not(is_ones([0:{len(once)}]))"
            may_end.append(f"bit_count_ge(_, {least})" if 1 < least <= len(once) else "")
            if most is not None and most < len(once):
                has_room = f"bit_count_lt([{num_required}:{len(once)}], {most - num_required})"
                may_go_on = f"or(not({has_required}), {has_room})" if num_required else has_room
        if not has_room:  # with both, a key could be written whose partner no longer fits
            may_end += [f"or(bit_clear({bit}), bit_set({other}))" for bit, other in needs]

        item, more = (f"{word}{len(self._lines)}" for word in ("item", "more"))
        choices = [
            f"{expression} {more}::set_bit({bit}){_when(f'bit_clear({bit})', has_room if bit >= num_required else '')}"
            for bit, expression in enumerate(once)
        ]
        choices += [f"{expression} {more}::_" for expression in repeatable]
        self._lines.append(f"{item}::_: " + "\n  | ".join(choices))
        self._lines.append(f'{more}::_: {separator} {item}::_{_when(may_go_on)}\n  | ""{_when(*may_end)}')
        return self.rule(f"{item}::0") + optional


def _when(*conditions: str) -> str:
    def both(parts: list[str]) -> str:
        half = len(parts) // 2
        return f"and({both(parts[:half])}, {both(parts[half:])})" if half else parts[0]

    return f" %if {both(parts)}" if (parts := list(filter(None, conditions))) else ""


def repeat(expression: str, least: int, most: int | None) -> str:
    least = min(least, MAX_COUNT)
    if most is None or most > MAX_COUNT:
        return f"({expression}){{{least},}}" if least else f"({expression})*"
    return f"({expression}){{{least},{most}}}" if most else ""
