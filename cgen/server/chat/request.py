"""The request of a chat completion, which is nearly the engine's own."""

from typing import Annotated, Any

from pydantic import Field

from cgen.server.chat.response import Completion
from cgen.server.custom_tools import custom_names
from cgen.server.fields import Fields, Strict
from cgen.server.query import Query
from cgen_grammars import RequestError

MAX_CHOICES = 16


class StreamOptions(Strict):
    include_usage: bool | None = None


class ChatFields(Fields):
    messages: Any = None
    tools: Any = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream_options: StreamOptions = StreamOptions()
    add_generation_prompt: bool = True

    def query(self, model: str) -> Query:
        if not self.add_generation_prompt and not self.options.get("continue_final_message"):
            raise RequestError("add_generation_prompt: can be false only with continue_final_message")
        writer = Completion(model, self.n, bool(self.stream_options.include_usage), custom_names(self.tools))
        return Query(self.messages, self.tools, self.options, writer, self.stream, self.n)
