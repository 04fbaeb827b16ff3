"""A conversation in the terminal."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from rich.console import Console
from rich.text import Text

from cgen.agent import Agent, result_message
from cgen.cli.terminal import call_line, print_stream, printable
from cgen.core.reply import Reply
from cgen.engine import Engine
from cgen.errors import BusyError, UpstreamError
from cgen_grammars import RequestError, Tool, ToolCall
from cgen_grammars.errors import ContextLengthError

HELP = "Alt-Enter starts a new line, Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves."
REPLY_SHARE = 1 / 8  # of the context
MAX_SHOWN = 400  # characters of a result
_Message = dict[str, Any]


class Chat:
    """The model's text and calls go to standard output, and all else to standard error."""

    def __init__(
        self,
        engine: Engine,
        tools: Sequence[Tool],
        opening: list[_Message],
        options: dict[str, Any],
        max_steps: int,
        asks: bool,
    ) -> None:
        self._engine, self._opening, self._options, self._max_steps = engine, opening, options, max_steps
        self._tools = [tool if tool.source else replace(tool, source=self._typed_result(tool.name)) for tool in tools]
        self._trusted = {tool.name for tool in tools if not (asks and tool.source)}
        self._history: list[_Message] = []
        self._next_question = ""
        self._console = Console(stderr=True, soft_wrap=True)
        self._read_question, self._read_answer = _line_reader(), _line_reader()  # each with its own history

    def run(self) -> None:
        self._note(f"{self._engine.model}, with tools: {', '.join(tool.name for tool in self._tools) or 'none'}")
        self._note(HELP)
        while True:
            try:
                question, self._next_question = self._next_question or self._read_question("> "), ""
            except KeyboardInterrupt:
                continue
            except EOFError:
                return
            match question.strip():
                case "/exit" | "/quit":
                    return
                case "/clear":
                    self._history = []
                    self._note("The conversation is cleared.")
                case "/help":
                    self._note(HELP)
                case text if text:
                    self._answer(question)

    def _answer(self, question: str) -> None:
        agent = Agent(question, self._tools, self._max_steps, self._approve, self._options, self._show_result)
        try:
            if agent.run(self._generate).finish_reason == "length":
                self._note("The reply reached a limit on its tokens or steps.")
        except KeyboardInterrupt:
            self._note("\nStopped.")
        except (RequestError, UpstreamError, BusyError, TimeoutError) as error:
            self._note(f"cgen: {error}", "red")
        if len(agent.messages) > 1:  # a question that got no reply can be put again
            self._history += _closed(agent.messages)

    def _generate(self, turn: list[_Message], tools: Sequence[Tool], **options: Any) -> Reply:
        """The oldest turns give way, so that a reply has room. They stay if the new turn is refused even alone."""
        starts = (index for index, message in enumerate(self._history) if message["role"] == "user")
        start = next((at for at in starts if self._leaves_room(self._history[at:] + turn)), len(self._history))
        items = self._engine.stream(self._opening + self._history[start:] + turn, tools, **options)
        if start:
            del self._history[:start]
            self._note("The context is full, so the oldest messages were dropped.")
        with contextlib.closing(items):
            return print_stream(items)

    def _leaves_room(self, messages: list[_Message]) -> bool:
        try:
            prompt = self._engine.render(self._opening + messages, self._tools, **self._options)
        except ContextLengthError:
            return False
        return len(prompt.token_ids) <= self._engine.max_context * (1 - REPLY_SHARE)

    def _approve(self, call: ToolCall) -> bool:
        if call.function.name in self._trusted:
            return True
        if self._next_question:
            return False
        try:
            answer = self._read_answer(f"Run {call_line(call)}? [y]es, [N]o, [a]lways this tool: ")
        except EOFError:
            return False
        word = answer.strip().lower()
        if word in ("a", "always"):
            self._trusted.add(call.function.name)
        elif word not in ("y", "yes", "n", "no", ""):
            self._next_question = answer  # it was meant for the model
        return word in ("y", "yes", "a", "always")

    def _typed_result(self, name: str) -> Callable[..., str]:
        """The user stands in for a tool that is only declared."""
        return lambda **_: self._read_answer(f"Result of {name}: ")

    def _show_result(self, message: _Message) -> None:
        if message["role"] == "tool":
            text = message["content"]
            self._note(f"  -> {text[:MAX_SHOWN]}" + f"... ({len(text):,} characters)" * (len(text) > MAX_SHOWN))

    def _note(self, text: str, style: str = "dim") -> None:
        self._console.print(Text(printable(text), style))


def _closed(turn: list[_Message]) -> list[_Message]:
    """A turn that was cut short keeps the calls that ran, in a form that every template takes."""
    answered = {message.get("tool_call_id") for message in turn}
    open_ids = [call["id"] for message in turn for call in message.get("tool_calls", ()) if call["id"] not in answered]
    turn = turn + [result_message(call_id, "Stopped before it gave a result.") for call_id in open_ids]
    return turn if turn[-1]["role"] == "assistant" else [*turn, {"role": "assistant", "content": "I was stopped."}]


def _line_reader() -> Callable[[str], str]:
    """Takes a prompt, and raises EOFError at the end. A terminal gets editing, a history, and pastes of many lines."""
    if not sys.stdin.isatty():
        return _piped_line
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return PromptSession[str](key_bindings=keys, output=create_output(sys.stderr)).prompt


def _piped_line(prompt: str) -> str:
    line = input()
    print(prompt + printable(line), file=sys.stderr)
    return line
