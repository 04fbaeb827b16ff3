"""What to do about a call that is invalid or invented, and about a reply that says nothing."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from cgen.review.invention import follows, invented_keys
from cgen.review.leeway import Leeway, is_near_miss, loosened
from cgen.review.retelling import Retelling
from cgen_grammars import Function, Prompt, Tool, Turn
from cgen_grammars.prompt import wording

_MIN_VOUCHING = 0.6  # the probability of its word; models too small to understand the question stay below it


class Retry(NamedTuple):
    """Another attempt, from the end of what has been said. With no other prompt, it keeps the present one."""

    turn: Turn
    prompt: Callable[[], Prompt | None] = lambda: None
    opening: str = ""  # which is forced


class Suspect(NamedTuple):
    call: Function
    tool: Tool
    invented: list[str]


class Reviewer:
    """Decides for one sequence, which carries the decisions out."""

    def __init__(self, prompt: Prompt, turn: Turn, retelling: Retelling | None) -> None:
        self.leeway = Leeway.VALUES
        self.suspect: Suspect | None = None  # a first call that is held back
        self._turn, self._retelling = turn, None if turn.continues else retelling
        self._is_free = bool(self._retelling and turn.tools and turn.choice == "auto" and turn.answer_schema is None)
        self._has_stock_refusals = prompt.dialect.form.may_be_empty and not prompt.dialect.reasoning
        self._question = prompt.question

    @property
    def is_steered(self) -> bool:
        """Whether the mask may be turning a number or a length into one that the model does not mean."""
        return not self.leeway and loosened(self._turn, Leeway.SIZES) is not self._turn

    @property
    def may_refuse(self) -> bool:
        return self._has_stock_refusals and self._is_first_answer

    @property
    def _is_first_answer(self) -> bool:
        """Whether the model is free to call or talk, and has been neither given a result nor asked again."""
        return self._is_free and self._retelling is not None and self._retelling.ends_with_user

    def look_at(self, call: Function, pieces: Sequence[tuple[bytes, float]]) -> None:
        """A call that opens the reply. `pieces` are its tokens, with their probabilities."""
        tool = next(tool for tool in self._turn.tools if tool.name == call.name)
        if self._retelling and self._is_first_answer:
            invented = invented_keys(call, tool, pieces, self._retelling.text)
            self.suspect = Suspect(call, tool, invented) if invented else None

    def question(self) -> Prompt | None:
        """About the suspect, so that a model which understands it can keep a value that it worked out."""
        assert self._retelling and self.suspect
        return self._retelling.with_doubt(self.suspect.call)

    def after_answer(self, token: bytes, probability: float) -> Retry | None:
        assert self.suspect
        (call, tool, invented), self.suspect, word = self.suspect, None, token.strip()
        if word and wording.VOUCHING.encode().startswith(word) and probability >= _MIN_VOUCHING:
            return None
        retry = self.in_words(without_tools=True, wanted=tool)
        # Where the user gave the other values, a small model would claim to have made the call.
        is_wanted = any(follows(value, self._question) for value in json.loads(call.arguments).values())
        opening = wording.ASKING_FOR.format(keys=invented[0].replace("_", " ")).removesuffix("?")
        return retry._replace(opening=opening) if is_wanted and self._question.isascii() else retry

    def after_fault(self, call: Function, fault: str, has_calls: bool) -> Retry | Literal["cut", "resample"]:
        self._is_free = False
        if self.leeway == Leeway.VALUES:
            self.leeway = Leeway.SIZES
            schema = self._turn.schemas.get(call.name)
            if self._retelling and not (schema and is_near_miss(schema, call.arguments)):
                return Retry(self._turn, functools.partial(self._retelling.with_fault, call, fault))
            return Retry(self._turn)
        if self._turn.choice == "auto" and not has_calls:
            return self.in_words()
        masked = loosened(self._turn, self.leeway)
        if (
            masked is self._turn
            or call.name not in masked.schemas
            or masked.schemas[call.name].find_fault(call.arguments)
        ):
            return "resample"  # a rule that no mask holds, so a freer draw bends nothing
        if has_calls:
            return "cut"
        self.leeway = Leeway.NONE  # a call must come, so the mask has to steer it
        return Retry(self._turn)

    def in_words(self, without_tools: bool = False, wanted: Tool | None = None) -> Retry:
        answer, continues, self._is_free = self._turn.answer_schema, self._turn.continues, False
        turn = Turn(answer_schema=answer, must_speak=answer is None and not continues, continues=continues)
        if without_tools and self._retelling:
            return Retry(turn, functools.partial(self._retelling.for_words, wanted))
        return Retry(turn)
