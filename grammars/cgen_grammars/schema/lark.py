"""The Lark grammar of a string: a pattern near to it for the mask, and llguidance's own parser for the check.

A string is one lexeme of the mask, escapes and all, so only a regular expression can steer it.
"""

import functools
import json
import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from cgen_grammars.cache import cached
from cgen_grammars.schema.budget import paid_by_time, spend
from cgen_grammars.schema.pattern import to_python

MAX_PARTS = 600  # definitions and brackets; llguidance compiles by recursion, and many more could crash the process
_MAX_PATTERN_LENGTH = 20_000
_BYTES_PER_STEP = 32
_LIMITS = LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)
_ANYTHING = r"[\s\S]*"
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'  # closers are optional, so that no stretch of a broken grammar is read twice
_TOKEN = re.compile(
    rf"(?://|#).*|->[ \t]*\w+|({_STRING}(?:\s*\.\.\s*{_STRING}|i\b)?|/(?:[^/\\]|\\.)++/?[imslux]*"
    r"|~\s*\d+(?:\s*\.\.\s*\d+)?|\{[\d, ]+\}|%?\w[\w.]*|\S|\n)"
)
_EXTENSIONS = {"&", "~", "<", "@"}  # of llguidance
_OPERATORS = {"(": "(?:", "[": "(?:", "]": ")?", **{mark: mark for mark in ")|*+?"}}
_DECIMAL = r"(?:\d+\.\d*|\.\d+)"
_FLOAT = rf"(?:\d+[eE][+-]?\d+|{_DECIMAL}(?:[eE][+-]?\d+)?)"
_COMMON = {  # the terminals of `%import common`; one that is not here is left to the check
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": r"\d",
    "HEXDIGIT": r"[\da-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[+-]?\d+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": rf"\d+|{_FLOAT}",
    "SIGNED_NUMBER": rf"[+-]?(?:\d+|{_FLOAT})",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": r"[a-zA-Z_]\w*",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
}


@cached
def to_pattern(grammar: str) -> str:
    """A pattern for the grammar's texts, and for more where it is recursive. Raises ValueError if it is broken."""
    spend(10 * len(grammar))
    statements = _statements(grammar)
    if len(statements) + sum(tokens.count("(") + tokens.count("[") for tokens in statements) > MAX_PARTS:
        raise ValueError(f"it has over {MAX_PARTS} definitions and brackets")
    if others := {token for tokens in statements for token in tokens if _is_unsupported(token)}:
        raise ValueError(f"{min(others):.60} is not supported")
    if error := _matcher(grammar).get_error():
        raise ValueError(error.partition("\n")[0][:200])
    try:
        return to_python(f"^{_Expander(statements).start()}$")
    except (re.error, RecursionError, json.JSONDecodeError):  # llguidance reads more than this module does
        return ""


def accepts(grammar: str, text: str) -> bool:
    matcher, data = _matcher(grammar), list(text.encode(errors="replace"))
    for at in range(0, len(data), _BYTES_PER_STEP):
        with paid_by_time():
            if not matcher.consume_tokens(data[at : at + _BYTES_PER_STEP]):
                return False
    return matcher.is_accepting()


@paid_by_time()
def _matcher(grammar: str) -> LLMatcher:
    return LLMatcher(_byte_tokenizer(), LLMatcher.grammar_from_lark(grammar), log_level=0, limits=_LIMITS)


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


def _statements(grammar: str) -> list[list[str]]:
    """The tokens of each line, less comments and aliases. A line that begins with a bar goes on from the last."""
    statements: list[list[str]] = []
    is_new_line = True
    for token in filter(None, _TOKEN.findall(grammar)):
        if token != "\n":
            if is_new_line and not (token == "|" and statements):
                statements.append([])
            statements[-1].append(token)
        is_new_line = token == "\n"
    return statements


class _Expander:
    """Writes each definition out where it is named. Inside itself, a rule becomes any run of the grammar's lexemes."""

    def __init__(self, statements: list[list[str]]) -> None:
        self._bodies = {
            tokens[colon - 1]: tokens[colon + 1 :]
            for tokens in statements
            if ":" in tokens and (colon := tokens.index(":"))
        }
        self._expanded: dict[str, str] = {}
        ignored = [self._expand(tokens[1:]) for tokens in statements if tokens[0] == "%ignore"]
        self._gap = f"(?:{'|'.join(ignored)})*" if ignored else ""
        rules = (body for name, body in self._bodies.items() if not _is_lexeme(name))
        lexemes = dict.fromkeys(self._expand([token]) for body in rules for token in body if _is_lexeme(token))
        self._any_run = f"(?:{'|'.join([*lexemes, *ignored])})*"

    def start(self) -> str:
        return self._gap + self._named("start")

    def _named(self, name: str) -> str:
        if name not in self._bodies:
            return _COMMON.get(name, _ANYTHING)
        if name not in self._expanded:
            fallback = self._expanded[name] = _ANYTHING if _is_lexeme(name) else self._any_run
            pattern = self._expand(self._bodies[name], "" if _is_lexeme(name) else self._gap)
            self._expanded[name] = pattern if len(pattern) <= _MAX_PATTERN_LENGTH else fallback
        return self._expanded[name]

    def _expand(self, tokens: list[str], gap: str = "") -> str:
        """`gap` is what may be ignored after a lexeme."""
        parts = []
        for token in tokens:
            if token in _OPERATORS:
                parts.append(_OPERATORS[token])
            elif token[0] in "~{":
                parts.append("{" + re.sub(r"[~{}\s]", "", token).replace("..", ",") + "}")
            else:
                pattern = _spelled(token) if token[0] in '"/' else self._named(token)
                parts.append(f"(?:(?:{pattern}){gap})" if gap and _is_lexeme(token) else f"(?:{pattern})")
            spend(1 + len(parts[-1]) // 32)
        return f"(?:{''.join(parts)})"


def _is_unsupported(token: str) -> bool:
    return token in _EXTENSIONS or (token[0] == "%" and token not in ("%import", "%ignore"))


def _is_lexeme(token: str) -> bool:
    return token[0] in '"/' or token.lstrip("_")[:1].isupper()


def _spelled(token: str) -> str:
    """A regex, a string or a range of characters, as a pattern."""
    if token[0] == "/":
        body, _, flags = token[1:].rpartition("/")
        return _ANYTHING if flags or re.search(r"\[:|&&", body) else body  # Rust's own classes would be misread
    first, *last = (json.loads(string) for string in re.findall(_STRING, token))
    if last:
        return f"[{re.escape(first)}-{re.escape(last[0])}]"
    return "".join(f"[{c}{c.swapcase()}]" if token[-1] == "i" and c.isalpha() else re.escape(c) for c in first)
