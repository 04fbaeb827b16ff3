"""A request of the Responses protocol, as a query."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field, PositiveInt

from cgen.server.conversation import Conversation
from cgen.server.fields import NO_LOGPROBS, UNSUPPORTED, Fields, Strict
from cgen.server.query import Query
from cgen.server.responses.items import add_items
from cgen.server.responses.response import ResponseWriter
from cgen.server.responses.store import Store
from cgen.server.responses.tools import Tools
from cgen_grammars import RequestError

_FIELD_NAMES = {"messages": "input", "response_format": "text.format", "reasoning_effort": "reasoning.effort"}


class Text(Strict):
    format: dict[str, Any] | None = None


class Reasoning(Strict):
    effort: str | None = None


class ResponsesFields(Fields):
    unsupported: ClassVar[dict[str, str]] = UNSUPPORTED | NO_LOGPROBS

    input: str | list[Any] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Any] = Field([])
    tool_choice: Any = "auto"
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: PositiveInt | None = None
    metadata: dict[str, Any] = Field({})
    include: list[str] = Field([])
    store: bool = True

    def query(self, model: str, stores: Mapping[str | None, Store]) -> Query:
        if "message.output_text.logprobs" in self.include:
            raise RequestError(f"include: log probabilities are not supported; {NO_LOGPROBS['logprobs']}")
        store, tools = stores[self.options["cache_scope"]], Tools(self.tools)
        conversation = Conversation(store.messages(self.previous_response_id) if self.previous_response_id else [])
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        add_items(conversation, items, store)

        def keep(response: dict[str, Any]) -> None:
            if self.store:
                add_items(conversation, response["output"], store)
                store.keep(response, conversation.messages)

        # Instructions hold for this response only, so they stay out of what is kept.
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        writer = ResponseWriter(self._settings(model), tools, keep)
        messages = system + conversation.messages
        return Query(messages, tools.flat, self._options(), writer, self.stream, field_names=_FIELD_NAMES)

    def _options(self) -> dict[str, Any]:
        choice, form = self.tool_choice, self.text.format
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            choice = {"type": "allowed_tools", "allowed_tools": choice}
        if form and form.get("type") == "json_schema":
            form = {"type": "json_schema", "json_schema": form}
        return self.with_options(
            tool_choice=choice,
            response_format=form,
            reasoning_effort=self.reasoning.effort,
            max_tokens=self.max_output_tokens,
        )

    def _settings(self, model: str) -> dict[str, Any]:
        """What a response repeats of its request."""
        names = ("instructions", "previous_response_id", "tools", "tool_choice", "max_output_tokens", "metadata")
        return {name: getattr(self, name) for name in names} | {
            "model": model,
            "text": {"format": self.text.format or {"type": "text"}},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "parallel_tool_calls": self.options.get("parallel_tool_calls", True),
            "temperature": self.options.get("temperature"),
            "top_p": self.options.get("top_p"),
            "truncation": "disabled",
        }
