"""Numbers within exact bounds, as lexemes."""

import json
from decimal import Decimal

from cgen_grammars.shape import Bound, Number
from cgen_grammars.syntax.rules import Detail, Rules, either

# Digits are limited so that a model cannot go on for ever, and every number fits a float.
_WHOLE = "(0|[1-9][0-9]{0,99})"
_FRACTION = r"(\.[0-9]{1,100})?"
_MANTISSA = rf"[1-9]{_FRACTION}[eE]"
_EXPONENT = "(0?[0-9]{1,2}|[12][0-9]{2}|30[0-7])"
ANY_NUMBER = rf"/-?({_WHOLE}{_FRACTION}([eE][+-]?[0-9]{{1,2}})?|{_MANTISSA}[+-]?{_EXPONENT})/"

_MAX_BOUND_DIGITS = 40
_MAX_STEP = 10**5  # llguidance keeps a remainder for `multipleOf`, in few bits


def number_rule(rules: Rules, number: Number) -> str:
    low, high = (_maskable(bound, rules.detail) for bound in (number.low, number.high))
    if number.step and rules.detail == Detail.FULL and (leaf := _multiples(number, low, high)):
        return rules.rule(leaf)
    if not low and not high:
        return rules.lexeme(f"/-?{_WHOLE}/" if number.integer else ANY_NUMBER)
    signs = []
    if not high or high.value >= 0:
        signs.append(_magnitudes(number.integer, low if low and low.value >= 0 else None, high))
    if not low or low.value < 0:
        nearest = _negate(high) if high and high.value < 0 else Bound(0, exclusive=True)
        signs.append('"-" ' + _magnitudes(number.integer, nearest, low and _negate(low)))
    return rules.lexeme(either(signs))


def _maskable(bound: Bound | None, detail: Detail) -> Bound | None:
    is_short = bound and len(format(Decimal(bound.value), "f")) <= _MAX_BOUND_DIGITS
    return bound if is_short and detail > Detail.TYPES else None


def _negate(bound: Bound) -> Bound:
    return Bound(Decimal(bound.value).copy_negate(), bound.exclusive)


def _magnitudes(integer: bool, low: Bound | None, high: Bound | None) -> str:
    parts = [f"/{_WHOLE}{'' if integer else _FRACTION}/"]
    parts += [_above(low.value, not low.exclusive)] if low else []
    parts += ["~" + _above(high.value, high.exclusive)] if high else []
    options = ["(" + " & ".join(parts) + ")"]
    # An exponent is allowed where the bounds hold for every number that it can spell.
    if not integer and (not low or low.value == 0) and (not high or high.value >= 1):
        options.append(f"/{_MANTISSA}-(0?[1-9]|[1-9][0-9]|[12][0-9]{{2}})/")
    if not integer and not high and (not low or low.value < 10):
        options.append(rf"/{_MANTISSA}\+?(0?[1-9]|[1-9][0-9]|[12][0-9]{{2}}|30[0-7])/")
    return either(options)


def _above(bound: int | Decimal, or_equal: bool) -> str:
    """A regex for the unsigned decimals above the bound."""
    whole, _, fraction = format(Decimal(bound).copy_abs(), "f").partition(".")
    fraction = fraction.rstrip("0")
    any_fraction = r"(\.[0-9]*)?"
    options = [f"[0-9]{{{len(whole) + 1},}}{any_fraction}"]
    for index, digit in enumerate(map(int, whole)):
        if digit < 9:
            options.append(f"{whole[:index]}[{digit + 1}-9][0-9]{{{len(whole) - index - 1}}}{any_fraction}")
    for index, digit in enumerate(map(int, fraction)):
        if digit < 9:
            options.append(rf"{whole}\.{fraction[:index]}[{digit + 1}-9][0-9]*")
    if or_equal:
        options.append(rf"{whole}\.{fraction}[0-9]*" if fraction else whole + any_fraction)
    else:
        options.append(rf"{whole}\.{fraction}0*[1-9][0-9]*")
    return f"/{'|'.join(options)}/"


def _multiples(number: Number, low: Bound | None, high: Bound | None) -> str | None:
    """llguidance's own leaf, where it can hold the numbers exactly."""
    step = Decimal(number.step or 1)
    if max(step.as_integer_ratio()) > _MAX_STEP or any(bound and abs(bound.value) > 2**53 for bound in (low, high)):
        return None
    leaf = {"type": "integer" if number.integer else "number", "multipleOf": float(step)}
    for bound, word in ((low, "inimum"), (high, "aximum")):
        if bound:
            leaf[("exclusiveM" if bound.exclusive else "m") + word] = float(bound.value)
    return "%json " + json.dumps(leaf | {"x-guidance": {"whitespace_flexible": False}})
