"""Numbers within exact bounds, as lexemes."""

import json
import math
from decimal import Decimal
from fractions import Fraction
from typing import Any

from cgen_grammars.schema.budget import spend
from cgen_grammars.schema.shape import Bound, Number, has_multiple
from cgen_grammars.syntax.rules import Detail, Rules, either

# Digits are limited so that a model cannot go on for ever, and every number fits a float.
_WHOLE = "(0|[1-9][0-9]{0,99})"
_FRACTION = r"(\.[0-9]{1,100})?"
_MANTISSA = rf"[1-9]{_FRACTION}[eE]"
_EXPONENT = "(0?[0-9]{1,2}|[12][0-9]{2}|30[0-7])"
ANY_NUMBER = rf"/-?({_WHOLE}{_FRACTION}([eE][+-]?[0-9]{{1,2}})?|{_MANTISSA}[+-]?{_EXPONENT})/"

_MAX_BOUND_DIGITS = 40
_MAX_LISTED_FRACTIONS = 500
_MAX_STEP = 10**5  # llguidance keeps a remainder for `multipleOf`, in few bits


def number_rule(rules: Rules, number: Number) -> str:
    low, high = (_maskable(bound, rules.detail) for bound in (number.low, number.high))
    for bound, masked, word in ((number.low, low, "inimum"), (number.high, high, "aximum")):
        if bound and not masked:
            rules.leave_out(_keyword(bound, word))
    fraction = "" if number.integer else _FRACTION
    if number.step and rules.detail == Detail.FULL:
        if places := _fractions(number.step):
            fraction = places
        elif leaves := _multiples(rules, number, low, high):
            return rules.rule(either(leaves))
    rules.leave_out("multipleOf", number.step and fraction in ("", _FRACTION))
    if not low and not high:
        return rules.lexeme(ANY_NUMBER if fraction == _FRACTION else f"/-?{_WHOLE}{fraction}/")
    signs = []
    if not high or high.value >= 0:
        signs.append(_magnitudes(fraction, low if low and low.value >= 0 else None, high))
    if not low or low.value < 0:
        nearest = _negate(high) if high and high.value < 0 else Bound(0, exclusive=True)
        signs.append('"-" ' + _magnitudes(fraction, nearest, low and _negate(low)))
    return rules.lexeme(either(signs))


def _keyword(bound: Bound, word: str) -> str:
    return ("exclusiveM" if bound.exclusive else "m") + word


def _fractions(step: int | Decimal) -> str | None:
    """A regex for what may follow the whole part, if the step divides 1."""
    numerator, denominator = step.as_integer_ratio()
    if numerator == 1 and str(denominator).rstrip("0") == "1" and denominator > 1:
        return rf"(\.[0-9]{{1,{len(str(denominator)) - 1}}}0{{0,2}})?"
    if numerator == 1 and denominator <= _MAX_LISTED_FRACTIONS:
        spend(2 * denominator)
        digits = (format(Decimal(count) / denominator, "f").partition(".")[2] or "0" for count in range(denominator))
        return rf"(\.({'|'.join(digits)})0{{0,2}})?"
    return None


def _maskable(bound: Bound | None, detail: Detail) -> Bound | None:
    is_short = bound and len(format(Decimal(bound.value), "f")) <= _MAX_BOUND_DIGITS
    return bound if is_short and detail > Detail.TYPES else None


def _negate(bound: Bound) -> Bound:
    return Bound(Decimal(bound.value).copy_negate(), bound.exclusive)


def _magnitudes(fraction: str, low: Bound | None, high: Bound | None) -> str:
    parts = [f"/{_WHOLE}{fraction}/"]
    parts += [_above(low.value, not low.exclusive)] if low else []
    parts += ["~" + _above(high.value, high.exclusive)] if high else []
    options = ["(" + " & ".join(parts) + ")"]
    # An exponent is allowed where the bounds hold for every number that it can spell.
    if fraction == _FRACTION and (not low or low.value == 0) and (not high or high.value >= 1):
        options.append(f"/{_MANTISSA}-(0?[1-9]|[1-9][0-9]|[12][0-9]{{2}})/")
    if fraction == _FRACTION and not high and (not low or low.value < 10):
        options.append(rf"/{_MANTISSA}\+?(0?[1-9]|[1-9][0-9]|[12][0-9]{{2}}|30[0-7])/")
    return either(options)


def _above(bound: int | Decimal, or_equal: bool) -> str:
    """A regex for the unsigned decimals above the bound."""
    whole, _, fraction = format(Decimal(bound).copy_abs(), "f").partition(".")
    fraction = fraction.rstrip("0")
    spend(10 + len(whole + fraction))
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


def _multiples(rules: Rules, number: Number, low: Bound | None, high: Bound | None) -> list[str]:
    """llguidance's own leaves, if it can hold the numbers exactly.

    A leaf wants as many decimals as its step has, so there is one for each count: 0.75, then 1.5, then 3.
    """
    step = Fraction(number.step or 1)
    is_large = any(bound and not -(2**53) <= bound.value <= 2**53 for bound in (low, high))
    if is_large or max(step.numerator * len(str(step.denominator)), step.denominator) > _MAX_STEP:
        return []
    common: dict[str, Any] = {"x-guidance": {"whitespace_flexible": False}}
    for bound, word in ((low, "inimum"), (high, "aximum")):
        if bound:
            common[_keyword(bound, word)] = float(bound.value)
    leaves = []
    for unit in dict.fromkeys(Fraction(step.numerator, math.gcd(step.denominator, 10**places)) for places in range(18)):
        if has_multiple(unit, low, high):
            spend(300 + 4 * unit.numerator)  # llguidance visits each remainder
            leaf = common | {"type": "integer" if unit.denominator == 1 else "number", "multipleOf": float(unit)}
            leaves.append(rules.rule("%json " + json.dumps(leaf)))
    return [f'{leaves[0]} ".0"?'] if step.denominator == 1 and not number.integer else leaves
