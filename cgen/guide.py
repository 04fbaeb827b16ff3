"""The engine's prompts, masks and parser around transformers' own `generate`."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import outlines
import torch
from outlines.models.transformers import TransformerTokenizer
from transformers import LogitsProcessor

from cgen.core.cached_text import num_common
from cgen.core.request import Request
from cgen_grammars import (
    Constraint,
    Dialect,
    Event,
    Parsed,
    Parser,
    Prompt,
    Prompter,
    RequestError,
    Spelled,
    Turn,
    Vocabulary,
    catalog,
    stop_ids,
)
from cgen_kernels.types import unpack_masks

OPTIONS = ("tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort", "chat_template_kwargs")


@dataclass(frozen=True)
class Completion(Parsed):
    """One row of the output. Under `"error"`, `errors` says what failed its check."""

    finish_reason: Literal["tool_calls", "stop", "length", "error"]


class Guide:
    """Makes logits processors for one transformers model. Keep it, since its tables take a second to build."""

    def __init__(
        self, model: Any, tokenizer: Any, *, dialect: str | Dialect | None = None, chat_template: str | None = None
    ) -> None:
        if not hasattr(model, "generation_config"):
            raise RequestError(f"model: expected a transformers model that can generate, not {type(model).__name__}")
        self.model, self.tokenizer = model, tokenizer
        self._prompter = Prompter(
            tokenizer, chat_template, catalog.find(dialect) if isinstance(dialect, str) else dialect
        )
        self.dialect: Dialect = self._prompter.detection.dialect
        stops = stop_ids(tokenizer, self.dialect.stop_tokens, model.generation_config.eos_token_id)
        self.vocabulary = Vocabulary(tokenizer, model.config.get_text_config().vocab_size, stops)
        pads = (model.generation_config.pad_token_id, tokenizer.pad_token_id, stops[0])
        self.pad_id: int = next(token for token in pads if token is not None and 0 <= token < self.vocabulary.size)

    def processor(self, messages: Iterable[Any], tools: Iterable[Any] | None = None, **options: Any) -> "Processor":
        """For one request. `options` are those of `Engine.generate` that shape the prompt and the grammar."""
        return Processor(self, [self._row(messages, tools, **options)])

    def batch(self, requests: Iterable[Mapping[str, Any]]) -> "Processor":
        """For several requests, each the keyword arguments of `processor`."""
        rows = []
        for index, request in enumerate(requests):
            try:
                if not isinstance(request, Mapping):
                    raise RequestError("a request is a dict of the keyword arguments of processor")
                rows.append(self._row(**request))
            except RequestError as error:
                raise RequestError(f"requests[{index}]: {error}") from error
        if not rows:
            raise RequestError("requests: give at least one")
        return Processor(self, rows)

    def outlines_model(self) -> outlines.models.Transformers:
        """The model for outlines, set to take a prompt as it is and to keep special markers in the text it returns."""
        wrapped = outlines.from_transformers(self.model, self.tokenizer)
        wrapped.type_adapter.has_chat_template, wrapped.tokenizer = False, _OutlinesTokenizer(self)
        return wrapped

    def _row(self, messages: Any = None, tools: Iterable[Any] | None = None, **options: Any) -> "_Row":
        if unknown := [name for name in options if name not in OPTIONS]:
            raise RequestError(f"{unknown[0]}: the options are {', '.join(OPTIONS)}; give the others to generate")
        request = Request.parse(options, {})
        prompt = request.render(self._prompter, messages, tools)
        return _Row(self.vocabulary, prompt, request.turn(prompt))

    def _inputs(self, prompts: Iterable[list[int]]) -> dict[str, torch.Tensor]:
        ids = [torch.tensor(prompt, device=self.model.device) for prompt in prompts]
        pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
        return {
            "input_ids": pad(ids, padding_value=self.pad_id),
            "attention_mask": pad([torch.ones_like(row) for row in ids]),
        }


class _OutlinesTokenizer(TransformerTokenizer):
    """outlines passes texts in and out, and these carry their tokens past it."""

    def __init__(self, guide: Guide) -> None:
        super().__init__(guide.tokenizer)
        self._guide = guide

    def encode(self, prompt: str | list[str]) -> tuple[torch.Tensor, ...]:
        texts = [prompt] if isinstance(prompt, str) else prompt
        return tuple(self._guide._inputs(map(self._token_ids, texts)).values())

    def decode(self, rows: Iterable[torch.Tensor]) -> list[Spelled]:
        return [self._spelled(row.tolist()) for row in rows]

    def _token_ids(self, text: str) -> list[int]:
        return text.token_ids if isinstance(text, Spelled) else self.tokenizer.encode(text, add_special_tokens=False)

    def _spelled(self, tokens: list[int]) -> Spelled:
        vocabulary = self._guide.vocabulary
        written = vocabulary.spell(tokens[: _num_before_stop(tokens, vocabulary)])
        return Spelled.of(written.decode(errors="replace"), tokens)


class Processor(LogitsProcessor):
    """Masks each row by the tokens that it holds, so rows may be reordered or cut back between steps.

    It serves one `generate` at a time.
    """

    supports_continuous_batching = False

    def __init__(self, guide: Guide, requests: list["_Row"]) -> None:
        self.prompts: list[Prompt] = [row.prompt for row in requests]
        self._guide, self._requests, self._rows = guide, requests, requests
        self._prompt_ids: np.ndarray | None = None  # as the latest `generate` was given them

    @functools.cached_property
    def inputs(self) -> dict[str, torch.Tensor]:
        """`input_ids` and `attention_mask` for the prompts, padded on the left, on the model's device."""
        return self._guide._inputs(prompt.token_ids for prompt in self.prompts)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """`input_ids` is [rows, length], and `scores` is [rows, vocabulary] in any floating type, on any device."""
        vocabulary = self._guide.vocabulary
        if scores.shape[-1] != vocabulary.size:
            raise RequestError(
                f"scores: expected {vocabulary.size} logits a row, not {scores.shape[-1]}; use the model that the "
                "Guide was made for, and only an assistant model with the same vocabulary"
            )
        ids = input_ids.cpu().numpy()
        outputs = self._continued(ids) or self._begin(ids)
        masks = np.zeros((len(ids), vocabulary.num_mask_words), np.int32)
        for row, tokens, mask in zip(self._rows, outputs, masks, strict=True):
            row.move_to(tokens)
            row.fill_mask(mask)
        banned = unpack_masks(~masks, vocabulary.size)
        return scores.masked_fill(torch.from_numpy(banned).to(scores.device), -torch.inf)

    def reset(self) -> None:
        """Take the next call for the start of a generation. outlines calls this; under `generate` it is not needed."""
        self._prompt_ids = None

    def parse(self, output: Any) -> list[Completion]:
        """One completion for each row of what `generate` returned, or for each text that outlines returned."""
        output = getattr(output, "sequences", output)
        if isinstance(output, torch.Tensor):
            outputs = self._without_prompts(output)
        else:
            texts = [output] if isinstance(output, str) else output
            texts = [text for item in texts for text in (item if isinstance(item, list) else [item])]
            if not all(isinstance(text, str) for text in texts):
                raise RequestError("output: expected the tensor that generate returned, or texts")
            outputs = [row.tokens_of(text) for row, text in zip(self._spread(len(texts)), texts, strict=True)]
        return [
            row.complete(tokens, self._guide.pad_id)
            for row, tokens in zip(self._spread(len(outputs)), outputs, strict=True)
        ]

    def _without_prompts(self, output: torch.Tensor) -> list[list[int]]:
        prompts = self._prompt_ids
        if prompts is None or output.ndim != 2 or output[0, : prompts.shape[1]].tolist() != prompts[0].tolist():
            raise RequestError("output: expected all that generate last returned with logits_processor=[processor]")
        return output[:, prompts.shape[1] :].tolist()

    def _continued(self, ids: np.ndarray) -> list[list[int]] | None:
        """Each row's output so far, unless these are new prompts. A step adds one token to what some row has held."""
        if self._prompt_ids is None or not np.array_equal(ids[:, : self._prompt_ids.shape[1]], self._prompt_ids):
            return None
        outputs = ids[:, self._prompt_ids.shape[1] :].tolist()
        for own, tokens in zip(self._rows, outputs, strict=True):
            before = tokens[:-1]
            if not any(row.tokens[: len(before)] == before for row in (own, *self._rows)):
                return None
        return outputs

    def _begin(self, ids: np.ndarray) -> list[list[int]]:
        if len(ids) != len(self._rows):
            self._rows = [_Row(row.vocabulary, row.prompt, row.turn) for row in self._spread(len(ids))]
        self._prompt_ids = ids.copy()
        return [[] for _ in ids]

    def _spread(self, num_rows: int) -> list["_Row"]:
        """The request of each row. A request's beams and samples stand side by side."""
        num_each, num_left = divmod(num_rows, len(self._requests))
        if num_left:
            raise RequestError(f"the batch has {num_rows} rows, and the processor {len(self._requests)} requests")
        return [row for row in self._requests for _ in range(num_each)]


class _Row:
    """One row's output, followed by the grammar up to a stop token or a token that the grammar refuses."""

    def __init__(self, vocabulary: Vocabulary, prompt: Prompt, turn: Turn) -> None:
        self.vocabulary, self.prompt, self.turn = vocabulary, prompt, turn
        self.tokens: list[int] = []
        self._constraint = Constraint(vocabulary, prompt.dialect, turn)
        self._num_followed = 0

    def tokens_of(self, text: str) -> list[int]:
        """A plain string holds no stop token, and is taken to have ended with one."""
        if isinstance(text, Spelled):
            return text.token_ids
        tokens = self.vocabulary.mask_tokenizer(self.prompt.dialect.texts).tokenize_str(text)
        return [*tokens, self.vocabulary.stop_ids[0]]

    def move_to(self, tokens: list[int]) -> None:
        followed = self.tokens[: self._num_followed]
        if tokens[: len(followed)] != followed:
            self._num_followed = num_common(followed, tokens)
            self._constraint.rollback(len(followed) - self._num_followed)
        self.tokens, new = tokens, tokens[self._num_followed :]
        self._num_followed += self._constraint.advance_while_allowed(new[: _num_before_stop(new, self.vocabulary)])

    def fill_mask(self, zeros: np.ndarray) -> None:
        if self._num_followed == len(self.tokens):
            self._constraint.fill_mask(zeros)
        else:  # a finished row or a dead beam, which still needs a token to draw
            byte, bit = divmod(self.vocabulary.stop_ids[0], 8)
            zeros.view(np.uint8)[byte] = 1 << bit

    def complete(self, tokens: list[int], pad_id: int) -> Completion:
        self.move_to(tokens)
        following = tokens[self._num_followed] if self._num_followed < len(tokens) else None
        has_stopped = following in self.vocabulary.stop_ids and self._constraint.may_stop
        is_whole = has_stopped or self._constraint.is_complete
        parser = Parser(self.prompt.dialect, self.turn, self.vocabulary)
        events = [event for token in tokens[: self._num_followed] for event in parser.feed_token(token)]
        events += parser.finish(truncated=not is_whole)
        if following not in (None, pad_id, *self.vocabulary.stop_ids):
            cause = "another logits processor may have banned every token that it allows"
            events.append(Event("call_error", f"token {self._num_followed} of the output breaks the grammar; {cause}"))
        parsed = Parsed.of(events)
        reason: Any = "length" if not is_whole else "tool_calls" if parsed.tool_calls else "stop"
        return Completion(**vars(parsed), finish_reason="error" if parsed.errors else reason)


def _num_before_stop(tokens: Sequence[int], vocabulary: Vocabulary) -> int:
    return next((index for index, token in enumerate(tokens) if token in vocabulary.stop_ids), len(tokens))
