"""A turn's grammar for llguidance's stock tokenizers, in which no text matches a special token.

cgen's own grammars spell their markers. Here a marker that is a special token is named by its id. Only a rule may do
that, so each lexeme that holds one is cut into a rule.
"""

import itertools
import json
import re
from typing import Any

import regex
from llguidance import LLMatcher

from cgen_grammars.errors import RequestError
from cgen_grammars.mask.grammar import NO_FORCING, Grammar
from cgen_grammars.mask.vocabulary import backend_of, stop_ids
from cgen_grammars.schema.budget import COMPILE_STEPS, budget
from cgen_grammars.syntax.declaration import Declaration
from cgen_grammars.syntax.rules import ANYTHING, Detail, Rules, either, literal
from cgen_grammars.turn import Turn

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_REGEX = r"/(?:[^/\\]++|\\.)++/"
_ATOM = regex.compile(f"{_STRING}|{_REGEX}")
_ITEM = regex.compile(rf"~?(?:{_STRING}|{_REGEX}|\w+|\((?: |(?R))*+\))(?:[?*+]|\{{[\d,]+\}})?|[|&]")


@budget(4 * COMPILE_STEPS)  # no other request waits for this, and cutting out the markers takes longer
def export_grammar(dialect: Declaration, turn: Turn, tokenizer: Any) -> str:
    added_tokens = backend_of(tokenizer).get_added_tokens_decoder()
    stops, texts = stop_ids(tokenizer, dialect.stop_tokens), "\0".join(dialect.texts)
    markers = {
        added.content: token
        for token, added in added_tokens.items()
        # llguidance takes every added token in angle brackets for a special one.
        if (added.special or re.fullmatch("<.*>", added.content)) and added.content in texts and token not in stops
    }
    other_stops = [token for token in stops if token != tokenizer.eos_token_id]
    for detail in (Detail.FULL, Detail.PATTERNS, Detail.TYPES):
        rules = _TokenRules(detail, markers, other_stops)
        # Forcing fails where a stock tokenizer changes the text, as by a leading space. llama.cpp needs the line too.
        text = NO_FORCING + Grammar(dialect, turn, rules).text()
        if not (error := LLMatcher.validate_grammar(text)):
            return text
    raise RequestError(f"tools: too large or complex for llguidance's default limits: {error.splitlines()[0][:200]}")


class _TokenRules(Rules):
    def __init__(self, detail: Detail, markers: dict[str, int], other_stops: list[int]) -> None:
        super().__init__(detail)
        self._markers = {f"<[{token}]>": text for text, token in markers.items()}
        self._references = {text: reference for reference, text in self._markers.items()}
        self._split = re.compile(
            f"({'|'.join(map(re.escape, sorted(markers, key=len, reverse=True))) or '(?!)'})"
        ).split
        # A stock tokenizer knows one stop token, and a model may end its turn with another.
        self._ending = f"({' | '.join(f'<[{token}]>' for token in other_stops)})?" if other_stops else ""

    def lexeme(self, body: str) -> str:
        options = self._cut(body)
        if not any(map(self._markers_in, options)):
            return super().lexeme(body)
        return self.rule(" | ".join(self._sequence(pieces, is_lazy=False) for pieces in options))

    def lazy_lexeme(self, body: str) -> str:
        # The spelled form stays, or text could run on past a marker that is written in ordinary tokens.
        spelled = self._define("lazy", super().lexeme(body), "[lazy]")
        cut = [self._sequence(pieces, is_lazy=True) for pieces in self._cut(body) if self._markers_in(pieces)]
        return self.rule(" | ".join([spelled, *cut])) if cut else spelled

    def text(self, start: str) -> str:
        lines = super().text(f"({start}) {self._ending}").split("\n")
        return "\n".join(line if line[0].isupper() else _ATOM.sub(self._in_rule, line) for line in lines)

    def _in_rule(self, atom: regex.Match[str]) -> str:
        (pieces,) = self._cut_item(atom[0])
        return f"({' '.join(pieces)})" if self._markers_in(pieces) else atom[0]

    def _markers_in(self, pieces: list[str]) -> list[str]:
        return [self._markers[piece] for piece in pieces if piece in self._markers]

    def _cut(self, body: str) -> list[list[str]]:
        """An expression's alternatives, each as a sequence of token references and expressions without markers."""
        items = _ITEM.findall(body) if self._markers else []
        if not items or "&" in items:
            return [[f"({body})"]]
        sequences = (list(group) for is_bar, group in itertools.groupby(items, "|".__eq__) if not is_bar)
        return [
            [piece for part in parts for piece in part]
            for sequence in sequences
            for parts in itertools.product(*map(self._cut_item, sequence))
        ]

    def _cut_item(self, item: str) -> list[list[str]]:
        if item[0] == item[-1] == '"':
            return [[self._references.get(text) or literal(text) for text in self._split(json.loads(item)) if text]]
        if (item[0], item[-1]) == ("(", ")") and any(map(self._markers_in, options := self._cut(item[1:-1]))):
            return options
        return [[item]]

    def _sequence(self, pieces: list[str], is_lazy: bool) -> str:
        runs = [(is_token, " ".join(run)) for is_token, run in itertools.groupby(pieces, self._markers.__contains__)]
        parts = []
        for position, (is_token, run) in enumerate(runs, 1):
            if is_token:
                parts.append(run)
            elif not is_lazy:
                parts.append(super().lexeme(run))
            elif position == len(runs):
                parts.append(self.lazy_lexeme(run))
            else:  # the parser would end this text at a marker's spelling
                spelled = either(map(literal, self._markers_in(pieces)))
                parts.append(super().lexeme(f"({run}) & ~({ANYTHING} {spelled} {ANYTHING})"))
        return " ".join(parts) or '""'
