"""Follow one turn's grammar, token by token."""

import contextlib
import functools
import re
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from cgen_grammars.errors import GrammarError, RequestError
from cgen_grammars.mask.grammar import NO_FORCING, build_grammar
from cgen_grammars.mask.vocabulary import Vocabulary
from cgen_grammars.schema.budget import OverBudgetError, budget, compiling, spend
from cgen_grammars.syntax.declaration import Declaration
from cgen_grammars.syntax.rules import Detail
from cgen_grammars.turn import Turn

T = TypeVar("T")

# Every tool's name and every key of an object is an item in one row of the parser.
_LIMITS = LLParserLimits(
    max_items_in_row=100_000,
    step_max_items=150_000,
    initial_lexer_fuel=4_000_000,
    step_lexer_fuel=500_000,
    max_lexer_states=50_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)
_REFUSED_TOKEN = re.compile(r"doesn't satisfy the grammar|out of range|stopped")
# The matcher runs on the engine's thread, and counts its work only within one step. Most tokens take microseconds.
_TOKEN_SECONDS = 0.003
_STEP_SECONDS = 0.001  # for asking, which may never lead to a token
_MAX_SECONDS_BEHIND = 0.15
_FAILURE_STEPS = 400_000  # a compile that fails may have used all its fuel
_LOOSENING_STEPS = 50_000  # other requests wait for it
_BYTES_PER_STEP = 64  # the matcher's limits are for one step
_MAX_KEPT_LENGTH = 50_000  # characters of a grammar whose matcher is kept; its memory cannot be measured


@functools.lru_cache(maxsize=8)
def _unused_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)


def _new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """A copy takes a small part of the time of compiling, which is most of what known tools would cost."""
    if len(grammar) > _MAX_KEPT_LENGTH:
        return _unused_matcher.__wrapped__(tokenizer, grammar)
    return _unused_matcher(tokenizer, grammar).deep_copy()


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
        self._num_at_mask = 0  # the tokens before the mask that the matcher remembers
        self._token_seconds = _TOKEN_SECONDS * max(vocabulary.size / 128_000, 1)
        self._seconds_behind = 0.0
        self._grammar = ""
        self._matcher: LLMatcher
        with compiling("tools" if turn.tools else "response_format"):
            for self._detail in (Detail.FULL, Detail.PATTERNS, Detail.TYPES):
                self._compile(turn)
                if not self._matcher.is_error():
                    return
            raise self._refusal()

    @property
    def left_out(self) -> frozenset[str]:
        """The keywords that the mask does not enforce in full."""
        return build_grammar(self._dialect, self._turn, self._detail)[1]

    def fill_mask(self, out: np.ndarray) -> None:
        """Set one bit for each allowed token in `out`: int32 [num_mask_words], the lowest bit first."""
        if out.dtype != np.int32 or out.shape != (self._vocabulary.num_mask_words,) or not out.flags.carray:
            raise ValueError(
                f"out: expected a writable, contiguous int32 bit for each of {self._vocabulary.size} tokens"
            )
        self._run(lambda: self._matcher.unsafe_compute_mask_ptr(out.ctypes.data, out.nbytes))
        self._num_at_mask = len(self._tokens)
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
            self._seconds_behind = max(self._seconds_behind - len(tokens) * self._token_seconds, 0)

    def rollback(self, num_tokens: int) -> None:
        """Take back the last tokens consumed."""
        if not 0 <= num_tokens <= len(self._tokens):
            raise ValueError(f"cannot take back {num_tokens} of {len(self._tokens)} tokens")
        if num_tokens:
            self._run(lambda: self._matcher.rollback(num_tokens))
            del self._tokens[-num_tokens:]
        if self._num_at_mask > len(self._tokens):
            self._run(self._forget_mask)

    def _forget_mask(self) -> None:
        """Replace the mask that the matcher remembers from tokens that were taken back.

        It gives that mask again at the same depth in the same kind of lexeme, though another tool or key has led there.
        Only a mask with no forced text ahead takes its place.
        """
        forced = self._tokenizer.tokenize_bytes(self._forced_bytes())
        self._matcher.consume_tokens(forced)
        self._matcher.compute_bitmask()
        self._matcher.rollback(len(forced))
        self._num_at_mask = len(self._tokens)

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
        text = self._run(self._forced_bytes)
        if not text or not (start := self._find_marker_start(text)):
            return None
        forced = self._run(lambda: self._matcher.compute_ff_tokens())
        if sum(len(self._vocabulary.token_bytes(token)) for token in forced) <= start.start():
            return None
        lead = self._tokenizer.tokenize_bytes(text[: start.start()])
        candidates = (token for token, marker in self._markers.items() if marker.startswith(start[0]))
        markers = [token for token in candidates if self.num_allowed([*lead, token]) > len(lead)]
        return (lead, markers) if markers else None

    def _forced_bytes(self) -> bytes:
        return b"" if self._grammar.startswith(NO_FORCING) else self._matcher.compute_ff_bytes()

    def _run(self, step: Callable[[], T]) -> T:
        # A matcher never raises. After an error it allows only a stop token, which would pass for a clean finish.
        if self._seconds_behind > _MAX_SECONDS_BEHIND:
            self._loosen()
        while True:
            start = time.thread_time()
            result = step()
            self._seconds_behind += max(time.thread_time() - start - _STEP_SECONDS, 0)
            if not self._matcher.is_error():
                return result
            error = self._matcher.get_error()
            if _REFUSED_TOKEN.search(error) or not self._loosen():
                raise GrammarError(f"the {self._dialect.name} grammar failed after {len(self._tokens)} tokens: {error}")

    def _compile(self, turn: Turn) -> bool:
        """Take the turn's grammar at the present detail, unless it is the one in use."""
        grammar, _ = build_grammar(self._dialect, turn, self._detail)
        if grammar == self._grammar:
            return False
        spend(len(grammar) // 3)
        self._matcher = _new_matcher(self._tokenizer, grammar)
        self._grammar = grammar
        spend(_FAILURE_STEPS * self._matcher.is_error())
        return True

    def _loosen(self) -> bool:
        """Start again with less left to the mask and more to the check, if that is possible."""
        is_new, self._seconds_behind = False, 0
        with contextlib.suppress(OverBudgetError), budget(_LOOSENING_STEPS):
            while not is_new and self._detail > Detail.TYPES:
                self._detail = Detail(self._detail - 1)
                is_new = self._compile(self._turn)
        if not is_new:
            if self._detail == Detail.SYNTAX:
                return False
            self._detail = Detail.SYNTAX
            if not self._compile(self._turn):
                return False
        for token in self._tokens:
            self._matcher.consume_token(token)
        return True

    def _refusal(self) -> RequestError:
        """Name the schema that the mask engine cannot compile."""
        reason = self._matcher.get_error().partition("\n")[0][:200]
        parts = [Turn((tool,)) for tool in self._turn.callable_tools] + [Turn(answer_schema=self._turn.answer)]
        for part in parts:
            self._compile(part)
            if self._matcher.is_error() and (schema := part.answer or next(iter(part.schemas.values()), None)):
                return RequestError(f"{schema.owner}: the schema is too large or complex: {reason}")
        return RequestError(f"tools: too large together; offer fewer: {reason}")
