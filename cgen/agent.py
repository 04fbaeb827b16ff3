"""The loop of an agent: generate, run the calls, and go on until the model answers."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any

import pydantic_core

from cgen.core.reply import Reply
from cgen_grammars import RequestError, ToolCall, Turn, prepare_tools
from cgen_grammars.prompt.messages import message_list

log = logging.getLogger(__name__)
REFUSED = "The user refused this call, and it was not run."
Approve = Callable[[ToolCall], bool | Awaitable[bool]]
_Invoke = Callable[[Callable[[], Any]], Awaitable[Any]]  # calls a function, and awaits its result if need be


class Agent:
    """One task. `messages` grows as it goes, and `on_message` sees each addition."""

    def __init__(
        self,
        messages: Iterable[Any],
        tools: Iterable[Any] | None,
        max_steps: int,
        approve: Approve | None,
        options: dict[str, Any],
        on_message: Callable[[dict[str, Any]], None] = lambda _: None,
    ) -> None:
        self.messages, self._tools = message_list(messages), prepare_tools(tools)
        self._max_steps, self._approve, self._options, self._on_message = max_steps, approve, options, on_message
        if declared := [tool.name for tool in self._tools if tool.source is None]:
            raise RequestError(f"tool {declared[0]!r}: act runs its tools, so give a Python function, or use generate")
        if not isinstance(max_steps, int) or max_steps < 1:
            raise RequestError("max_steps: must be a whole number, 1 or more")
        if not (approve is None or callable(approve)):
            raise RequestError("approve: must be a function that takes a call and returns whether it may run")
        if options.get("continue_final_message"):
            raise RequestError("continue_final_message: act writes whole messages; use generate")
        Turn.of(self._tools, options.get("tool_choice") or "auto")

    def run(self, generate: Callable[..., Reply]) -> Reply:
        """Async tools share an event loop on another thread, so this works inside a running one, as in a notebook."""
        from anyio.from_thread import start_blocking_portal  # a start that only generates should not wait for it

        with contextlib.ExitStack() as stack:
            portal = functools.cache(lambda: stack.enter_context(start_blocking_portal()))

            async def invoke(function: Callable[[], Any]) -> Any:
                result = function()
                return portal().call(lambda: result) if inspect.isawaitable(result) else result

            try:
                self._steps(generate, invoke).send(None)  # `invoke` blocks, so one step takes it to its end
            except StopIteration as end:
                return end.value
        raise AssertionError("the loop was suspended")

    async def arun(self, agenerate: Callable[..., Awaitable[Reply]]) -> Reply:
        """Plain functions run on other threads, so that they hold up no task."""
        from anyio import to_thread

        async def invoke(function: Callable[[], Any]) -> Any:
            is_async = inspect.iscoroutinefunction(function)
            result = function() if is_async else await to_thread.run_sync(function, abandon_on_cancel=True)
            return await result if inspect.isawaitable(result) else result

        return await self._steps(agenerate, invoke)

    async def _steps(self, generate: Callable[..., Any], invoke: _Invoke) -> Reply:
        options = self._options
        try:
            for step in range(self._max_steps + 1):
                is_last = step == self._max_steps
                options = options | {"tool_choice": "none"} if is_last else options
                reply: Reply = await invoke(functools.partial(generate, self.messages, self._tools, **options))
                self._add(reply.message)
                if is_last or reply.finish_reason != "tool_calls":
                    break
                for call in reply.tool_calls:
                    self._add(result_message(call.id, await self._result(call, invoke)))
                options = options | {"tool_choice": _free_to_answer(options.get("tool_choice"))}
        except Exception as error:
            vars(error)["messages"] = self.messages  # calls that ran cannot be taken back, so their record must stay
            raise
        return replace(reply, messages=self.messages, finish_reason="length" if is_last else reply.finish_reason)

    async def _result(self, call: ToolCall, invoke: _Invoke) -> str:
        if self._approve and not await invoke(functools.partial(self._approve, call)):
            return REFUSED
        try:
            result = await invoke(call.run)
            return result if isinstance(result, str) else pydantic_core.to_json(result, fallback=str).decode()
        except Exception as error:
            log.info("Tool %s failed", call.function.name, exc_info=True)
            return f"Error: {type(error).__name__}: {error}"

    def _add(self, message: dict[str, Any]) -> None:
        self.messages.append(message)
        self._on_message(message)


def result_message(call_id: str, content: str) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def _free_to_answer(tool_choice: Any) -> Any:
    """A demand for a call holds once, or the loop could not end. A limit on the tools stays."""
    match tool_choice:
        case {"type": "allowed_tools", "allowed_tools": allowed}:
            return tool_choice | {"allowed_tools": allowed | {"mode": "auto"}}
    return "auto"
