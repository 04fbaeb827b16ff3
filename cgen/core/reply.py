"""A finished sequence as callers see it."""

import functools
import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from cgen.core.sample import Origin, Pick
from cgen.core.sequence import Sequence
from cgen_grammars import Parsed, ToolCall, Vocabulary


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int  # prompt tokens that came from the prefix cache


@dataclass(frozen=True)
class Stats:
    """`forced`, `drafted` and `sampled` add up to the completion tokens. Times count from the call."""

    forward_passes: int  # after the pass that ends the prompt
    forced: int
    drafted: int
    sampled: int
    resamples: int
    first_token_seconds: float
    total_seconds: float
    model_seconds: float  # in the passes that carried this request, and copying its cached prefix


@dataclass(frozen=True)
class Token:
    id: int
    bytes: bytes
    origin: Origin


@dataclass(frozen=True)
class Logprob:
    """OpenAI's shape. The distribution is the model's under the mask, before temperature and penalties."""

    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: list["Logprob"] = field(default_factory=list)


@dataclass(frozen=True)
class Reply:
    kind: ClassVar[str] = "finish"  # as the last item of a stream

    tool_calls: list[ToolCall]
    content: str | None
    reasoning: str | None
    finish_reason: Literal["tool_calls", "stop", "length"]
    usage: Usage
    stats: Stats
    text: str = field(repr=False)
    tokens: list[Token] = field(repr=False)  # those of `text`
    logprobs: list[Logprob] | None = field(repr=False)  # one for each of `tokens`
    messages: list[Any] = field(default_factory=list, repr=False)  # from `act`: the whole conversation
    _answer_schema: Any = field(default=None, repr=False, compare=False)

    @functools.cached_property
    def parsed(self) -> Any:
        """A whole answer to a `response_format`, as an instance of the pydantic model or as JSON data; else None."""
        if self._answer_schema is None or self.content is None or self.finish_reason != "stop":
            return None
        return getattr(self._answer_schema, "model_validate_json", json.loads)(self.content)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant message, ready to append to the conversation."""
        return Parsed(self.content, self.reasoning, self.tool_calls, []).message

    @classmethod
    def of(cls, sequence: Sequence) -> Self:
        """Raises the sequence's error, if it has one."""
        sequence.raise_error()
        parsed, meter, vocabulary = Parsed.of(sequence.transcript.events), sequence.meter, sequence.vocabulary
        assert sequence.finish_reason and meter.end
        calls = parsed.tool_calls
        picks = sequence.picks[: len(sequence.tokens) - sequence.num_prompt]
        tokens = [Token(pick.token, vocabulary.token_bytes(pick.token), pick.origin) for pick in picks]
        origins, num_written = Counter(pick.origin for pick in sequence.picks), len(sequence.picks)
        has_logprobs = sequence.request.logprobs or sequence.request.top_logprobs
        return cls(
            tool_calls=calls,
            content=parsed.content,
            reasoning=parsed.reasoning,
            finish_reason="tool_calls" if calls and sequence.finish_reason == "stop" else sequence.finish_reason,
            usage=Usage(meter.num_prompt, num_written, meter.num_prompt + num_written, meter.num_reused),
            stats=Stats(
                forward_passes=max(0, meter.num_passes - 1),
                forced=origins["forced"],
                drafted=origins["drafted"],
                sampled=origins["sampled"],
                resamples=meter.num_resamples,
                first_token_seconds=(meter.first_token or meter.end) - meter.start,
                total_seconds=meter.end - meter.start,
                model_seconds=meter.in_model,
            ),
            text=b"".join(token.bytes for token in tokens).decode(errors="replace"),
            tokens=tokens,
            logprobs=[_logprob(pick, sequence.request.top_logprobs, vocabulary) for pick in picks]
            if has_logprobs
            else None,
            _answer_schema=sequence.request.answer[0],
        )


def _logprob(pick: Pick, num_top: int, vocabulary: Vocabulary) -> Logprob:
    def entry(token: int, logprob: float, top: list[Logprob]) -> Logprob:
        spelled = vocabulary.token_bytes(token)
        return Logprob(spelled.decode(errors="replace"), logprob, list(spelled), top)

    alternatives = (pick.alternatives or ((pick.token, pick.logprob),))[:num_top]
    return entry(pick.token, pick.logprob, [entry(token, logprob, []) for token, logprob in alternatives])
