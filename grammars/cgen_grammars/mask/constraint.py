"""Follow one turn's grammar, token by token."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from cgen_grammars.errors import GrammarError, RequestError
from cgen_grammars.mask.grammar import build_grammar
from cgen_grammars.mask.vocabulary import Vocabulary
from cgen_grammars.syntax.declaration import Declaration
from cgen_grammars.syntax.rules import Detail
from cgen_grammars.turn import Turn

T = TypeVar("T")

# Every tool's name and every key of an object is an item in one row of the parser.
_LIMITS = LLParserLimits(
    max_items_in_row=100_000,
    step_max_items=1_000_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=1_000_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)
_REFUSED_TOKEN = re.compile(r"doesn't satisfy the grammar|out of range|stopped")
_TOO_MANY_SYMBOLS = "grammar.symbols.len()"
_BYTES_PER_STEP = 64  # the matcher's limits are for one step


class Constraint:
    """Says which tokens may come next. Raises RequestError, naming the tool, for a schema that cannot be served."""

    def __init__(self, vocabulary: Vocabulary, dialect: Declaration, turn: Turn) -> None:
        self._vocabulary = vocabulary
        self._dialect = dialect
        self._turn = turn
        self._tokenizer = vocabulary.mask_tokenizer(dialect.texts)
        self._markers = {token: vocabulary.token_bytes(token) for token in vocabulary.markers(dialect.texts)}
        starts = {re.escape(text[:end]) for text in self._markers.values() for end in range(1, len(text))}
        self._find_marker_start = re.compile(b"(?:%s)\\Z" % b"|".join(sorted(starts))).search
        self._tokens: list[int] = []
        self._detail = Detail.FULL
        self._matcher = self._compile(turn)
        while self._matcher.is_error():
            if _TOO_MANY_SYMBOLS in self._matcher.get_error():
                raise RequestError("tools: the schemas hold too many objects and arrays for one grammar; offer fewer")
            if not self._loosen():
                raise self._refusal()

    def fill_mask(self, out: np.ndarray) -> None:
        """Set one bit for each allowed token in `out`: int32 [num_mask_words], the lowest bit first."""
        if out.dtype != np.int32 or out.shape != (self._vocabulary.num_mask_words,) or not out.flags.carray:
            raise ValueError(
                f"out: expected a writable, contiguous int32 bit for each of {self._vocabulary.size} tokens"
            )
        self._run(lambda: self._matcher.unsafe_compute_mask_ptr(out.ctypes.data, out.nbytes))
        if split := self._split_marker():
            lead, markers = split
            if lead:
                out.fill(0)
            for token in lead[:1] or markers:
                out.view(np.uint32)[token // 32] |= np.uint32(1 << token % 32)

    def forced_tokens(self) -> list[int]:
        """The tokens that must come next. They are not consumed, and a stop token is never among them."""
        if self.is_complete:
            return []
        return split[0] if (split := self._split_marker()) else self._run(lambda: self._matcher.compute_ff_tokens())

    def advance(self, tokens: Sequence[int]) -> None:
        """Consume tokens that the grammar allows, other than stop tokens."""
        tokens = list(tokens)
        if tokens:
            self._run(lambda: self._matcher.consume_tokens(tokens))
            self._tokens += tokens

    def rollback(self, num_tokens: int) -> None:
        """Take back the last tokens consumed."""
        if not 0 <= num_tokens <= len(self._tokens):
            raise ValueError(f"cannot take back {num_tokens} of {len(self._tokens)} tokens")
        if num_tokens:
            self._run(lambda: self._matcher.rollback(num_tokens))
            del self._tokens[-num_tokens:]

    def num_allowed(self, tokens: Sequence[int]) -> int:
        """How many of the tokens, from the first, could be consumed."""
        return self._run(lambda: self._matcher.validate_tokens(list(tokens))) if len(tokens) else 0

    @property
    def is_complete(self) -> bool:
        """Whether nothing but a stop token can follow."""
        return self._run(lambda: self._matcher.is_stopped())

    @property
    def may_stop(self) -> bool:
        """Whether the tokens so far make a whole turn."""
        return self._run(lambda: self._matcher.is_accepting())

    def advance_while_allowed(self, tokens: Sequence[int]) -> int:
        """Consume tokens up to the first that the grammar refuses, and count them."""
        for start in range(0, len(tokens), _BYTES_PER_STEP):
            step = tokens[start : start + _BYTES_PER_STEP]
            num_allowed = self.num_allowed(step)
            self.advance(step[:num_allowed])
            if num_allowed < len(step):
                return start + num_allowed
        return len(tokens)

    def accepts(self, tokens: Sequence[int]) -> bool:
        """Consume the tokens for as long as they are allowed, and say whether they make a whole turn."""
        return self.advance_while_allowed(tokens) == len(tokens) and self.may_stop

    def _split_marker(self) -> tuple[list[int], list[int]] | None:
        """If forcing would spell out the start of a marker: the tokens before it, and the markers that may follow.

        Where `<|tool_calls_end|>` or `<|tool_call_begin|>` must come, the matcher forces `<|tool_call` in ordinary
        tokens, which would take from the model the special token that it was trained to write.
        """
        if not self._markers or self.is_complete:
            return None
        text = self._run(lambda: self._matcher.compute_ff_bytes())
        if not text or not (start := self._find_marker_start(text)):
            return None
        forced = self._run(lambda: self._matcher.compute_ff_tokens())
        if sum(len(self._vocabulary.token_bytes(token)) for token in forced) <= start.start():
            return None
        lead = self._tokenizer.tokenize_bytes(text[: start.start()])
        candidates = (token for token, marker in self._markers.items() if marker.startswith(start[0]))
        markers = [token for token in candidates if self.num_allowed([*lead, token]) > len(lead)]
        return (lead, markers) if markers else None

    def _run(self, step: Callable[[], T]) -> T:
        # A matcher never raises. After an error it allows only a stop token, which would pass for a clean finish.
        while True:
            result = step()
            if not self._matcher.is_error():
                return result
            error = self._matcher.get_error()
            if _REFUSED_TOKEN.search(error) or not self._loosen():
                raise GrammarError(f"the {self._dialect.name} grammar failed after {len(self._tokens)} tokens: {error}")

    def _compile(self, turn: Turn) -> LLMatcher:
        return LLMatcher(self._tokenizer, build_grammar(self._dialect, turn, self._detail), log_level=0, limits=_LIMITS)

    def _loosen(self) -> bool:
        """Start again with less left to the mask and more to the check, if that is possible."""
        if self._detail == Detail.TYPES:
            return False
        self._detail = Detail(self._detail - 1)
        self._matcher = self._compile(self._turn)
        for token in self._tokens:
            self._matcher.consume_token(token)
        return True

    def _refusal(self) -> RequestError:
        """Name the schema that the mask engine cannot compile."""
        reason = self._matcher.get_error().partition("\n")[0][:200]
        for tool in self._turn.callable_tools:
            if self._compile(dataclasses.replace(self._turn, tools=(tool,), answer_schema=None)).is_error():
                return RequestError(f"tool {tool.name!r}: the schema is too large or complex: {reason}")
        if self._turn.answer_schema and self._compile(Turn(answer_schema=self._turn.answer_schema)).is_error():
            return RequestError(f"response_format: the schema is too large or complex: {reason}")
        return RequestError(f"tools: too large together; offer fewer: {reason}")
