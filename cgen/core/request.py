"""The options of one request, checked where they enter."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from cgen_grammars import Prompt, Prompter, RequestError, Tool, Turn, prepare_tools

MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
_StopText = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_CacheName = Annotated[str, Field(min_length=1, max_length=1000)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class Request(BaseModel):
    """Options under OpenAI's and vLLM's names. None stands for an option that is absent."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] | type[BaseModel] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    constrain: bool = True
    cache_salt: _CacheName | None = None
    cache_scope: _CacheName | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Annotated[list[_StopText], Field(max_length=MAX_STOPS)] = []
    timeout: Annotated[float, Field(gt=0)] | None = None
    temperature: Annotated[float, Field(ge=0)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    seed: int | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0

    @classmethod
    def parse(cls, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> Self:
        """`defaults` are the model's own sampling settings."""
        if unknown := [name for name in options if name not in cls.model_fields]:
            raise RequestError(f"{unknown[0]}: unknown option; the options are {', '.join(cls.model_fields)}")
        given = {name: value for name, value in options.items() if value is not None}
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
    def choice(self) -> Literal["auto", "required", "none"]:
        """`tool_choice` as one word; naming a tool requires a call."""
        return "auto" if self.tool_choice == "auto" else "none" if self.tool_choice == "none" else "required"

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        match self.response_format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {"type": "object"}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return schema
            case type() as model:
                return model.model_json_schema()
        raise RequestError(
            'response_format: use {"type": "text"}, {"type": "json_object"}, '
            '{"type": "json_schema", "json_schema": {"schema": {...}}} or a pydantic model'
        )

    def render(
        self, prompter: Prompter, messages: Iterable[Any], tools: Iterable[Any] | None, max_length: int | None = None
    ) -> Prompt:
        return prompter.render(
            messages,
            prepare_tools(tools),
            tool_choice=self.choice,
            answer_schema=self.answer_schema,
            reasoning_effort=self.reasoning_effort,
            template_kwargs=self.chat_template_kwargs,
            max_length=max_length,
        )

    def turn(self, prompt: Prompt) -> Turn:
        """What a reply to this prompt may hold."""
        return Turn(
            tools=prompt.tools,
            choice=self.choice,
            named=self.named_tool(prompt.tools),
            parallel=self.parallel_tool_calls,
            answer_schema=self.answer_schema,
            reasoning=prompt.reasoning,
            builtin_tools=prompt.builtin_tools,
        )

    def named_tool(self, tools: tuple[Tool, ...]) -> str | None:
        match self.tool_choice:
            case "required" if not tools:
                raise RequestError('tool_choice: "required" needs at least one tool')
            case "auto" | "none" | "required":
                return None
            case str(name) | {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
                names = [tool.name for tool in tools]
                if name not in names:
                    choices = ", ".join(["auto", "none", "required", *names[:20]])
                    raise RequestError(f"tool_choice: no tool {name!r}; use one of {choices}")
                return name
        raise RequestError(
            'tool_choice: use "auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
        )


def first_problem(error: pydantic.ValidationError) -> str:
    problem = error.errors()[0]
    return f"{problem['loc'][0]}: {problem['msg']}" if problem["loc"] else problem["msg"]
