"""The options of one request, checked where they enter."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from cgen.core.cached_text import Owner
from cgen_grammars import Prompt, Prompter, RequestError, Turn, prepare_tools

MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
EFFORT_BUDGETS = {"minimal": 128, "low": 512, "medium": 2048, "high": 8192}  # tokens of reasoning
MAX_RESERVE = 1024  # tokens that reasoning leaves for a call or JSON answer that must come
_StopText = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_CacheName = Annotated[str, Field(min_length=1, max_length=1000)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class Request(BaseModel):
    """Options under OpenAI's and vLLM's names. None stands for an option that is absent."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] | type[BaseModel] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    thinking_token_budget: Annotated[int, Field(ge=-1)] | None = None  # -1 is no limit
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    constrain: bool = True
    cache_salt: _CacheName | None = None
    cache_scope: _CacheName | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Annotated[list[_StopText], Field(max_length=MAX_STOPS, fail_fast=True)] = []
    timeout: Annotated[float, Field(gt=0)] | None = None
    temperature: Annotated[float, Field(ge=0)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    seed: int | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1
    logit_bias: Annotated[dict[NonNegativeInt, _Bias], Field(fail_fast=True)] = {}
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0

    @classmethod
    def parse(cls, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> Self:
        """`defaults` are the model's own sampling settings."""
        if unknown := [name for name in options if name not in cls.model_fields]:
            raise RequestError(f"{unknown[0]}: unknown option; the options are {', '.join(cls.model_fields)}")
        given = {name: value for name, value in options.items() if value is not None and not _is_no_limit(name, value)}
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        try:
            return cls(**{**defaults, **given})
        except pydantic.ValidationError as error:
            raise RequestError(first_problem(error)) from None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def owner(self) -> Owner:
        return Owner(self.cache_scope, self.cache_salt)

    @property
    def answer(self) -> tuple[dict[str, Any] | type[BaseModel] | None, str]:
        """The schema of a JSON answer, and what it is for."""
        match self.response_format:
            case None | {"type": "text"}:
                return None, ""
            case type() as model:
                return model, ""
            case {"type": "json_schema", "json_schema": {"schema": dict(named)} as fields}:
                return named, fields.get("description") or ""
            case {"type": "json_object", "schema": dict() as beside}:  # llama.cpp's spelling
                return beside, ""
            case {"type": "json_object"} as given if not (given.get("schema") or given.get("json_schema")):
                return {"type": "object"}, ""
        raise RequestError(
            'response_format: use {"type": "text"}, {"type": "json_object"}, '
            '{"type": "json_schema", "json_schema": {"schema": {...}}} or a pydantic model'
        )

    def render(
        self, prompter: Prompter, messages: Iterable[Any], tools: Iterable[Any] | None, **limits: int | None
    ) -> Prompt:
        schema, description = self.answer
        return prompter.render(
            messages,
            prepare_tools(tools),
            tool_choice=self.tool_choice,
            answer_schema=schema,
            answer_description=description,
            reasoning_effort=self.reasoning_effort,
            template_kwargs=self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
            owner=self.owner,
            **limits,
        )

    def retold(self, prompter: Prompter, tools: Iterable[Any], messages: list[Any], **options: Any) -> Prompt:
        """The prompt for other messages and options."""
        return self.model_copy(update=options).render(prompter, messages, tools)

    def reasoning_budget(self, prompt: Prompt, turn: Turn, max_tokens: int) -> int:
        """The tokens of reasoning after which it is closed."""
        budget = self.thinking_token_budget
        if budget is None and not prompt.reads_effort:
            budget = EFFORT_BUDGETS.get(self.reasoning_effort or "")
        if turn.choice == "required" or turn.answer_schema is not None:
            max_tokens -= min(max_tokens // 2, MAX_RESERVE)
        return max_tokens if budget is None or budget == -1 else min(max_tokens, budget)

    def turn(self, prompt: Prompt) -> Turn:
        """What a reply to this prompt may hold."""
        return Turn.of(
            prompt.tools,
            self.tool_choice,
            parallel=self.parallel_tool_calls,
            answer_schema=self.answer[0],
            reasoning=prompt.reasoning,
            builtin_tools=prompt.builtin_tools,
            continues=prompt.continues,
        )


def _is_no_limit(name: str, value: Any) -> bool:
    """As the clients of llama.cpp and LM Studio say it."""
    return name in ("max_tokens", "max_completion_tokens") and value == -1


def first_problem(error: pydantic.ValidationError) -> str:
    problem = error.errors()[0]
    return f"{problem['loc'][0]}: {problem['msg']}" if problem["loc"] else problem["msg"]
