"""Messages and tools to the prompt that a model reads, through its own chat template."""

import contextlib
import json
import secrets
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from cgen_grammars.dialects import catalog
from cgen_grammars.dialects.dialect import Dialect
from cgen_grammars.errors import ContextLengthError, RequestError
from cgen_grammars.json_input import given_fields, given_text, json_text, plain_copy
from cgen_grammars.mask.vocabulary import backend_of
from cgen_grammars.prompt import adapt, deepseek, llama_tools, wording
from cgen_grammars.prompt.chat_template import ChatTemplate
from cgen_grammars.prompt.control_tokens import Encoder
from cgen_grammars.prompt.detect import Detection, detect_in, select_template
from cgen_grammars.prompt.messages import Message, PastCall, prepare_messages, require_room
from cgen_grammars.prompt.pieces import Pieces, find_pieces, marked
from cgen_grammars.prompt.reasoning import ModelReasoning, reasoning_variables
from cgen_grammars.schema.schema import Schema
from cgen_grammars.tools.tool import Tool
from cgen_grammars.turn import ReasoningState, Turn

Remember = Callable[[object, Callable[[], Any]], Any]  # gives what the function gave for the same key, or calls it
_RESULT_MARKERS = "<tool_response></tool_response>"  # a model that has them heeds them under any template
_CUT = str(10**24 + secrets.randbelow(10**24))  # stands where a continued message ends
_SETTINGS = ("reasoning_effort", "builtin_tools", "date_string")
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")


class Spelled(str):
    """Text that keeps its tokens. Alone, it could not tell a typed marker from a real one, or an end from a cut."""

    token_ids: list[int]

    @classmethod
    def of(cls, text: str, token_ids: list[int]) -> Self:
        spelled = cls(text)
        spelled.token_ids = token_ids
        return spelled


@dataclass(frozen=True)
class Prompt:
    text: str
    token_ids: list[int]
    dialect: Dialect  # what the reply is written in
    tools: tuple[Tool, ...]  # the given ones, then those from `custom_tools` and `builtin_tools`
    builtin_tools: frozenset[str]
    reasoning: ReasoningState
    question: str = ""  # the last message of the user
    reads_effort: bool = False  # whether the template tells the model of `reasoning_effort`
    pieces: Pieces = field(default=Pieces(), repr=False)
    continues: bool = False  # it ends inside the last message


class Prompter:
    """Renders prompts for one model. `tokenizer` is a fast transformers tokenizer, and is never changed."""

    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | None = None,
        dialect: Dialect | None = None,
        remember: Remember = lambda key, build: build(),
    ) -> None:
        backend = backend_of(tokenizer)
        added_tokens = {token.content for token in backend.get_added_tokens_decoder().values()}
        sources = tokenizer.chat_template if chat_template is None else chat_template
        sources = deepseek.template_for(added_tokens, dialect) if sources is None else sources
        for_tools, for_chat = (select_template(sources, has_tools=has_tools) for has_tools in (True, False))
        special_tokens = plain_copy(tokenizer.special_tokens_map, "tokenizer")
        self._template = ChatTemplate(for_tools, special_tokens)
        self._chat_template = self._template if for_chat == for_tools else ChatTemplate(for_chat, special_tokens)

        response_template = getattr(tokenizer, "response_template", None)
        declared = [each and each.as_python() for each in (dialect, *catalog.registered())]
        key = ("detection", for_tools, special_tokens, sorted(added_tokens), response_template, declared)
        found = remember(key, lambda: detect_in(self._template, dialect, added_tokens, response_template))
        self.detection: Detection = replace(found, dialect=dialect or found.dialect)
        self._template_lists_tools = found.shows_tools and (found.is_own or dialect is None)
        self._has_builtin_tools = llama_tools.writes_builtin_calls(self._template)
        self._reasoning = ModelReasoning(self._template, self.detection, added_tokens)
        self._example = self.detection.dialect.render([wording.EXAMPLE_CALL], ()).strip()
        dialects = [self.detection.dialect, *map(catalog.find, catalog.names())]
        markup = [for_tools, for_chat, wording.TOOL_PROMPT, _RESULT_MARKERS]
        self._encoder = Encoder(backend, "\n".join(markup + [text for known in dialects for text in known.texts]))
        self._shown_tools: weakref.WeakKeyDictionary[Tool, dict[str, Any]] = weakref.WeakKeyDictionary()

    def render(
        self,
        messages: Any,
        tools: tuple[Tool, ...],
        *,
        tool_choice: Any = "auto",
        answer_schema: dict[str, Any] | type | None = None,
        answer_description: str = "",
        reasoning_effort: str | None = None,
        template_kwargs: dict[str, Any] | None = None,
        continue_final_message: bool = False,
        max_length: int | None = None,
        max_tokens: int | None = None,
        owner: Hashable = None,
    ) -> Prompt:
        """The prompt for one request. Under `tool_choice="none"` the model is shown no tools.

        A text of over `max_length` characters, or far over `max_tokens`, is refused before the slow work of
        tokenizing it all. Tokenized text is kept for the same `owner` only.
        """
        tool_choice, _ = Turn.read_choice(tool_choice)
        conversation = adapt.with_speakers(prepare_messages(messages, max_length), self._template.named_roles)
        question = next((message.content for message in reversed(conversation) if message.role == "user"), "")
        conversation = list(adapt.orphans_as_text(conversation))
        if continue_final_message:
            _check_continuation(conversation[-1], is_text=answer_schema is None and tool_choice != "required")
        variables = given_fields({} if template_kwargs is None else template_kwargs, "chat_template_kwargs")
        if "custom_tools" in variables:
            tools = llama_tools.with_custom_tools(tools, variables.pop("custom_tools"))
        variables = _checked_variables(variables, reasoning_effort)
        require_room(len(json.dumps(variables, ensure_ascii=False)), max_length, "chat_template_kwargs")

        listed, names = tools, self._take_builtin_names(variables, tools)
        dialect, builtin_tools = self._reasoning.dialect, frozenset[str]()
        if names is not None:
            tools = llama_tools.with_builtin_tools(tools, names)
        if not self.detection.writes_calls:
            # The supplied prompt teaches the dialect's first form, for every tool.
            listed, builtin_tools = tools, frozenset(tool.name for tool in tools if dialect.form.builtin)
        elif names is not None and tool_choice != "none":
            dialect, builtin_tools = catalog.find(llama_tools.BUILTIN_DIALECT), frozenset(names)
            variables["builtin_tools"] = names

        try:
            conversation = [self._hidden(message) for message in conversation]
            if not self.detection.writes_calls:
                keeps_results = self._template_lists_tools and self._template.marks_results
                conversation = adapt.calls_as_text(
                    conversation, lambda turn: _written(dialect, turn, tools), keeps_results
                )
            asks_json = answer_schema is not None and tool_choice != "required"
            instructions = self._encoder.hide(_answer_prompt(answer_schema, answer_description)) if asks_json else ""
            if leads := adapt.may_lead(instructions, conversation):
                conversation.insert(-1, Message("user", instructions))  # a piece of its own
            shown = [] if tool_choice == "none" else [self._shown(tool) for tool in listed]
            hidden = self._encoder.hide(variables)

            def written(messages: list[Message]) -> str:
                if instructions:
                    messages = (
                        adapt.with_last_two_merged(messages) if leads else adapt.with_last_words(messages, instructions)
                    )
                if not continue_final_message:
                    return self._text(messages, shown, tool_choice, hidden | {"add_generation_prompt": True})
                messages = [*messages[:-1], replace(messages[-1], content=messages[-1].content + _CUT)]
                text = self._text(messages, shown, tool_choice, hidden | {"add_generation_prompt": False})
                if _CUT not in text:
                    raise RequestError("continue_final_message: the chat template does not write the last message")
                return text.partition(_CUT)[0]

            text = written(conversation)
        except RequestError as error:  # a template may quote what it was given
            raise RequestError(self._encoder.reveal(str(error))) from error.__cause__
        except RecursionError:
            raise RequestError("messages: a tool, a past call or a result is nested too deeply") from None
        require_room(len(text), max_length, "messages")
        if max_tokens and self._encoder.is_surely_longer(text, max_tokens, owner):
            raise ContextLengthError(f"messages: the prompt has more tokens than the context's {max_tokens:,}")
        settled, reasoning = self._reasoning.settle(text, switched_off=variables.get("enable_thinking") is False)
        if continue_final_message:
            settled, reasoning = text, "off"
        token_ids, ends = self._encoder.encode(settled, owner)
        if not len(token_ids):
            raise RequestError("messages: the chat template renders nothing for them")

        reveal, marked_text = self._encoder.reveal, text
        with contextlib.suppress(RequestError):  # the template refuses the marks, so the prompt is one piece
            marked_text = written(list(map(marked, conversation)))
        first_tool = listed[0].name if shown else ""
        pieces = find_pieces(
            reveal(text), reveal(marked_text), ends, conversation, first_tool, self._template.reply_header
        )
        if leads:
            pieces = pieces._replace(num_leading=next((cut for cut in pieces.cuts if cut > pieces.num_opening), 0))
        if not all(isinstance(value, bool) for name, value in variables.items() if name not in _SETTINGS):
            pieces = pieces._replace(num_public=0)  # a template may print documents among the tools
        ids, reads_effort = token_ids.tolist(), "reasoning_effort" in self._template.source
        spelled = Spelled.of(reveal(settled), ids)
        return Prompt(
            spelled,
            ids,
            dialect,
            tools,
            builtin_tools,
            reasoning,
            question,
            reads_effort,
            pieces,
            continue_final_message,
        )

    def _shown(self, tool: Tool) -> dict[str, Any]:
        """A tool as templates expect it."""
        if (tool := tool.plain) not in self._shown_tools:
            function = tool.declaration or plain_copy(
                {"name": tool.name, "description": tool.description, "parameters": tool.parameters},
                f"tool {tool.name!r}",
            )
            self._shown_tools[tool] = {"type": "function", "function": self._encoder.hide(function)}
        return self._shown_tools[tool]

    def _take_builtin_names(self, variables: dict[str, Any], tools: tuple[Tool, ...]) -> Any:
        """Remove and return Llama 3.1's `builtin_tools`. Under its own dialect, they default to the trained tools."""
        if not self._has_builtin_tools:
            return None
        default = llama_tools.trained_names(tools) if self.detection.dialect.form.builtin else []
        return variables.pop("builtin_tools", default or None)

    def _text(
        self, conversation: list[Message], tools: list[dict[str, Any]], tool_choice: str, variables: dict[str, Any]
    ) -> str:
        if not tools:
            uses_tools = any(message.calls or message.role == "tool" for message in conversation)
            return (self._template if uses_tools else self._chat_template).render(conversation, variables)
        may_be_empty = tool_choice == "auto" and self.detection.dialect.form.may_be_empty
        words = {"example": self._example, "empty": wording.EMPTY_BLOCK * may_be_empty}
        if self._template_lists_tools:
            taught = conversation
            if not self.detection.is_own:
                taught = adapt.with_instructions(conversation, wording.FORMAT_PROMPT.format(**words))
            # Some templates assume a description, or a `type` on every property. Valid tools must work all the same.
            for listing in (tools, map(_filled_in, tools)):
                try:
                    return self._template.render(taught, variables | {"tools": list(listing)})
                except RequestError:
                    continue  # a fault in the messages is raised again below
        listed = json.dumps(tools, ensure_ascii=False)
        instructions = wording.TOOL_PROMPT.format(tools=listed, rule=wording.RULES[tool_choice], **words)
        return self._chat_template.render(adapt.with_instructions(conversation, instructions), variables)

    def _hidden(self, message: Message) -> Message:
        hide = self._encoder.hide
        content = json_text(hide(json.loads(message.content)), "messages") if message.is_json else hide(message.content)
        return replace(
            message,
            content=content,
            reasoning=hide(message.reasoning),
            calls=tuple(PastCall(hide(call.name), hide(call.arguments), hide(call.id)) for call in message.calls),
            name=hide(message.name),
            call_id=hide(message.call_id),
        )


def _check_continuation(last: Message, *, is_text: bool) -> None:
    if last.role != "assistant" or last.calls:
        raise RequestError("continue_final_message: the last message must be the assistant's, and hold no calls")
    if not is_text:
        raise RequestError(
            "continue_final_message: goes on with free text, so not with a response_format or a required call"
        )


def _checked_variables(variables: dict[str, Any], reasoning_effort: str | None) -> dict[str, Any]:
    for name in _RESERVED_VARIABLES:
        if name in variables:
            raise RequestError(f"chat_template_kwargs.{name}: cgen sets this itself; leave it out")
    effort = None if reasoning_effort is None else given_text(reasoning_effort, "reasoning_effort")
    return reasoning_variables(effort, plain_copy(variables, "chat_template_kwargs"))


def _written(dialect: Dialect, message: Message, tools: tuple[Tool, ...]) -> str:
    """A past turn with calls, as the model would have written it."""
    calls = [{"name": call.name, "arguments": call.arguments} for call in message.calls]
    size = dialect.max_calls or len(calls)
    blocks = [_block(dialect, calls[start : start + size], tools) for start in range(0, len(calls), size)]
    return "\n".join(filter(None, [message.content, *blocks]))


def _block(dialect: Dialect, calls: list[dict[str, Any]], tools: tuple[Tool, ...]) -> str:
    for form in dialect.forms:
        with contextlib.suppress(RequestError):
            return replace(dialect, form=form).render(calls, tools)
    # Another model may have made a call that this format cannot spell, and the history must still be told.
    return json.dumps(calls, ensure_ascii=False)


def _answer_prompt(schema: Any, description: str) -> str:
    text = Schema.of_answer(schema).text
    rule = wording.ANY_OBJECT_PROMPT if schema == {"type": "object"} else wording.ANSWER_PROMPT.format(schema=text)
    return "\n".join(filter(None, [given_text(description, "response_format.json_schema.description"), rule]))


def _filled_in(tool: dict[str, Any]) -> dict[str, Any]:
    function = {"name": None, "description": ""} | tool["function"]
    parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
    return tool | {"function": function | {"parameters": parameters}}
