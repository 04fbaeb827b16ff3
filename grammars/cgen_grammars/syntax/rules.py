"""A grammar under construction, in llguidance's Lark.

Its lexer is greedy and never backs up, so among lexemes that may come next, one that is the start of another must not
be followed by the other's next character. That is why a key or a name is one lexeme with the delimiter that ends it.
"""

import enum
import json
import re
from collections.abc import Callable, Hashable, Iterable, Sequence

from cgen_grammars.errors import RequestError
from cgen_grammars.schema.budget import spend
from cgen_grammars.schema.shape import Object

ANYTHING = "/(?s:.*)/"
NUM_BITS = 64  # in a rule's parameter
MAX_COUNT = 1000  # of an array's items; larger counts are left to the check
_STACK_KILOBYTES = 4000  # half of a thread's usual stack
_RULE_KILOBYTES = {False: 3, True: 8}  # by whether the rule has brackets
_RULE_NAMES = re.compile(r'"(?:[^"\\]++|\\.)*+"|\b(start|(?:[rd]|item|more)\d+)').findall
_MAX_STATES = 2000
_State = tuple[int, frozenset[str]]  # the number of members written, and those of them that dependencies name
_encode = json.JSONEncoder(ensure_ascii=False).encode


class Detail(enum.IntEnum):
    """How much of each schema the mask enforces. Less is used when the mask engine cannot cope."""

    SYNTAX = 0  # any arguments, and any JSON answer
    TYPES = 1
    PATTERNS = 2  # but not lengths beside them, nor `multipleOf`
    FULL = 3


def literal(text: str) -> str:
    spend(1 + len(text) // 32)
    return _encode(text).replace("\x7f", r"\u007f") if text else ""


def either(options: Iterable[str]) -> str:
    unique = list(dict.fromkeys(options))
    return unique[0] if len(unique) == 1 else "(" + " | ".join(option or '""' for option in unique) + ")"


class Rules:
    def __init__(self, detail: Detail) -> None:
        self.detail = detail
        self.left_out: set[str] = set()
        self._lines: list[str] = []
        self._names: dict[Hashable, str] = {}
        self._deferred: list[tuple[str, Callable[[], str]]] = []

    def leave_out(self, keyword: str, is_present: object = True) -> None:
        """Record that a keyword is not enforced in full, and so is left to the check."""
        if is_present:
            self.left_out.add(keyword)

    def _define(self, prefix: str, body: str, attributes: str = "") -> str:
        spend(3 + len(body) // 32)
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

    def build_deferred(self) -> None:
        for name, build in self._deferred:  # grows as it is read
            self._lines.append(f"{name}: {build()}")
        self._deferred.clear()

    def text(self, start: str) -> str:
        self.build_deferred()
        lines = [f"start: {start}", *self._lines]
        if len(lines) * _RULE_KILOBYTES[True] > _STACK_KILOBYTES:
            _require_room_on_stack(lines)
        return "\n".join(lines)

    def members(self, shape: Object, declared: dict[str, str], others: list[str], separator: str) -> str:
        """An object's members, given the expression for each."""
        spend(50 + 4 * (len(declared) + len(others) + len(shape.dependencies)))
        if shape.is_ordered:
            return self._in_order(shape, declared, others, separator)
        keys = sorted(declared, key=lambda key: key not in shape.required)
        bits = {key: bit for bit, key in enumerate(keys[:NUM_BITS])}
        needs = [(bits[key], bits[other]) for key, other in shape.dependencies if key in bits and other in bits]
        has_repeats = others or len(keys) > NUM_BITS
        is_capped = shape.max_properties is not None and bool(has_repeats or shape.max_properties < len(keys))
        self.leave_out("required", len(shape.required) > NUM_BITS)
        self.leave_out("minProperties", has_repeats and shape.min_properties > max(len(shape.required), 1))
        self.leave_out(
            "maxProperties", has_repeats and shape.max_properties and (keys or shape.max_properties > MAX_COUNT)
        )
        self.leave_out("dependentRequired", shape.dependencies and (is_capped or len(needs) < len(shape.dependencies)))
        return self.any_order(
            [declared[key] for key in bits],
            [declared[key] for key in keys[NUM_BITS:]] + others,
            separator,
            num_required=min(len(shape.required), NUM_BITS),
            least=shape.min_properties,
            most=shape.max_properties,
            needs=needs,
        )

    def _in_order(self, shape: Object, declared: dict[str, str], others: list[str], separator: str) -> str:
        """The declared members in their order, and then any others. There is a rule for each state before each key."""
        least, most, needs = shape.min_properties, shape.max_properties, shape.dependencies
        if (
            len(declared) * max(least, most or 0, bool(needs)) * 2 ** len({key for pair in needs for key in pair})
            > _MAX_STATES
        ):
            self.leave_out("minProperties", least)
            self.leave_out("maxProperties", most)
            self.leave_out("dependentRequired", needs)
            least, most, needs = 0, None, []
        watched, most_counted = {key for pair in needs for key in pair}, max(least, most or 0, 1)

        def after(state: _State, key: str) -> _State:
            return min(state[0] + 1, most_counted), state[1] | ({key} & watched)

        def ending(count: int, written: frozenset[str]) -> str | None:
            if any(key in written and other not in written for key, other in needs) or (count < least and not others):
                return None
            room = None if most is None else most - count
            more = self.any_order([], others, separator, least=max(least - count, 1), most=room)
            return f"({separator if count else ''} {more}){'?' * (count >= least)}" if more else ""

        layers: list[list[_State]] = [[(0, frozenset())]]
        for key in declared:
            skipping = [] if key in shape.required else layers[-1]
            layers.append(list(dict.fromkeys(skipping + [after(state, key) for state in layers[-1]])))
            spend(5 * len(layers[-1]))
        rests = {state: ending(*state) for state in layers.pop()}
        for key, member in reversed(declared.items()):
            following, rests = rests, {}
            for state in layers.pop():
                rest = None if state[0] == most else following[after(state, key)]
                options = [] if rest is None else [f"{separator if state[0] else ''} {member} {rest}"]
                options += [] if key in shape.required or (rest := following[state]) is None else [rest]
                rests[state] = self.rule(" | ".join(option or '""' for option in options)) if options else None
        return rests[0, frozenset()] or ""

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
        spend(sum(map(len, choices)) // 32)
        self._lines.append(f"{item}::_: " + "\n  | ".join(choices))
        self._lines.append(f'{more}::_: {separator} {item}::_{_when(may_go_on)}\n  | ""{_when(*may_end)}')
        return self.rule(f"{item}::0") + optional


def _require_room_on_stack(lines: list[str]) -> None:
    """llguidance compiles a rule inside the first that names it, and too long a chain would crash the process."""
    unseen = {line[: line.index(":")]: line for line in lines if line[0] not in "Tl"}  # lexemes name no rule
    pending = [("start", 0)]
    while pending:
        name, used = pending.pop()
        if line := unseen.pop(name, None):
            if (used := used + _RULE_KILOBYTES["(" in line]) > _STACK_KILOBYTES:
                raise RequestError("tools or response_format: a chain of references, ordered keys or items is too long")
            pending += [(inner, used) for inner in reversed(_RULE_NAMES(line)) if inner in unseen]


def _when(*conditions: str) -> str:
    def both(parts: list[str]) -> str:
        half = len(parts) // 2
        return f"and({both(parts[:half])}, {both(parts[half:])})" if half else parts[0]

    return f" %if {both(parts)}" if (parts := list(filter(None, conditions))) else ""


def repeat(expression: str, least: int, most: int | None) -> str:
    least = min(least, MAX_COUNT)
    spend((least + min(most or 0, MAX_COUNT)) // 2)  # llguidance writes some of them out
    if most is None or most > MAX_COUNT:
        return f"({expression}){{{least},}}" if least else f"({expression})*"
    return f"({expression}){{{least},{most}}}" if most else ""
