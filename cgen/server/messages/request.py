"""A request of the Messages protocol, as a query."""

from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt

from cgen.server.conversation import Conversation, text_field
from cgen.server.fields import NO_LOGPROBS, UNSUPPORTED, Fields, Strict, is_hosted
from cgen.server.messages.response import MessageWriter
from cgen.server.query import Query
from cgen_grammars import RequestError
from cgen_grammars.json_input import given_fields
from cgen_grammars.prompt import wording
from cgen_grammars.prompt.messages import read_part

_FIELD_NAMES = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
}
# Claude Code's first block. It is meant for Anthropic's servers and may differ each time, which would spoil the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Strict):
    type: str
    budget_tokens: NonNegativeInt | None = None


class OutputConfig(Strict):
    effort: str | None = None
    format: dict[str, Any] | None = None


class MessagesFields(Fields):
    unsupported: ClassVar[dict[str, str]] = UNSUPPORTED | NO_LOGPROBS

    messages: list[Any]
    system: str | list[Any] = ""
    tools: list[Any] = Field([])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    stop_sequences: list[str] | None = None
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: dict[str, Any] | None = None  # the earlier name of `output_config.format`

    def query(self, model: str) -> Query:
        conversation = Conversation()
        _add_blocks(conversation, "system", self.system, "system")
        for index, given in enumerate(self.messages):
            message = given_fields(given, where := f"messages[{index}]")
            if (role := message.get("role")) not in ("user", "assistant", "system"):
                raise RequestError(f"{where}.role: must be user, assistant or system, not {role!r}")
            _add_blocks(conversation, role, message.get("content"), f"{where}.content")
        options = self._options()
        match self.messages, conversation.messages:
            case [*_, {"role": "assistant"}], [*_, {"role": "assistant", "content": [*_, {"type": "text"}]} as last]:
                options.setdefault("continue_final_message", "tool_calls" not in last)
        tools = [tool for tool in self.tools if not (isinstance(tool, dict) and is_hosted(tool))]
        writer = MessageWriter(model, self.stop_sequences or [])
        return Query(conversation.messages, tools, options, writer, self.stream, field_names=_FIELD_NAMES)

    def _options(self) -> dict[str, Any]:
        choice, form = self.tool_choice, self.output_config.format or self.output_format
        choices = {"any": "required", "tool": {"type": "function", "name": choice.name}}
        return self.with_options(
            tool_choice=choices.get(choice.type, choice.type),
            parallel_tool_calls=False if choice.disable_parallel_tool_use else None,
            response_format=form and {"type": form.get("type"), "json_schema": form},
            reasoning_effort="none" if self.thinking.type == "disabled" else self.output_config.effort,
            thinking_token_budget=self.thinking.budget_tokens,
            stop=self.stop_sequences,
        )


def _add_blocks(conversation: Conversation, role: str, content: Any, field: str) -> None:
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise RequestError(f"{field}: must be a string or a list of blocks")
    for index, given in enumerate(content):
        block = given_fields(given, where := f"{field}[{index}]")
        match role, block.get("type"):
            case "assistant", "tool_use":
                call_id, name = text_field(block, "id", where), text_field(block, "name", where)
                conversation.add_call(call_id, name, block.get("input"), f"{where}.input")
            case "user", "tool_result":
                call_id = text_field(block, "tool_use_id", where)
                form = wording.FAILED_RESULT if block.get("is_error") else "{content}"
                conversation.add_result(call_id, block.get("content", ""), f"{where}.content", form)
            case _:
                text, reasoning = read_part(block, role, where)
                if role == "system" and text.startswith(_BILLING_HEADER):
                    text = text.partition("\n")[2]
                conversation.extend(role, text, reasoning)
