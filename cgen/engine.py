"""The public way in: a loaded model that turns messages and tools into replies."""

import asyncio
import contextlib
import functools
import logging
import os
import queue
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from cgen.agent import Agent, Approve
from cgen.checkpoint import Checkpoint
from cgen.core.limits import Limits
from cgen.core.reply import Reply
from cgen.core.request import Request
from cgen.core.sequence import Sequence
from cgen.defaults import DEFAULT
from cgen.draft import Drafter
from cgen.errors import ModelError, as_exception
from cgen.model import load_runner
from cgen.review.retelling import Retelling
from cgen.runtime import Job, Load, Loop, LoopWorker, Scheduler, Worker, require_unforked, run_all, start_check
from cgen_grammars import Dialect, Event, Prompt, Prompter, RequestError, Vocabulary, catalog, prepare_tools
from cgen_grammars.errors import ContextLengthError
from cgen_grammars.prompt.messages import message_list

if TYPE_CHECKING:
    from cgen.upstream import Server

log = logging.getLogger(__name__)
MAX_MEAN_TOKEN_LENGTH = 64  # characters; only a prompt of little but one repeated mark could exceed it and fit
UPSTREAM_STREAMS = 256  # the default `max_batch` with an upstream server, which forms its own batches
Messages = Iterable[Any]
Tools = Iterable[Any] | None


class Engine:
    """A loaded model, given by hub name or folder. Safe to call from many threads and tasks.

    `limits` are `max_context`, `kv_memory`, `prefix_cache_tokens`, `disk_prefixes`, `threads`, `max_batch` and
    `max_queue`. With `upstream`, the URL of a vLLM or SGLang server, the model runs there, and only its tokenizer and
    template are loaded. The default model is then the server's.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        revision: str | None = None,
        upstream: str | None = None,
        upstream_key: str | None = None,
        device: str = "auto",
        dialect: str | Dialect | None = None,
        chat_template: str | None = None,
        quantize: bool = True,
        speculate: bool = True,
        prefix_cache: bool = True,
        **limits: Any,
    ) -> None:
        require_unforked()
        name, self.limits, server = None if model is None else os.fspath(model), Limits.parse(limits), None
        chosen = catalog.find(dialect) if isinstance(dialect, str) else dialect
        if upstream is not None:
            from cgen.upstream import find_server  # its HTTP client takes time to import

            self.limits = _upstream_limits(self.limits, device, quantize)
            server = find_server(upstream, upstream_key, name)
        self.model = (server.model if server else DEFAULT) if name is None else name
        checkpoint = Checkpoint(self.model, revision)
        tokenizer = checkpoint.tokenizer
        try:
            self._prompter = Prompter(tokenizer, chat_template, chosen, checkpoint.remember)
        except RequestError as error:
            raise ModelError(f"{self.model}: {error}") from error
        self.dialect: Dialect = self._prompter.detection.dialect
        self._defaults = checkpoint.sampling_defaults()
        self._stop_ids = checkpoint.stop_ids(tokenizer, self.dialect.stop_tokens)
        self._admit: Callable[[Sequence], None] = lambda _: None
        self._worker: Worker
        if server:
            how = self._connect(server, checkpoint, prefix_cache)
        else:
            how = self._load(checkpoint, device, quantize, speculate, prefix_cache)
        weakref.finalize(self, self._worker.close)
        with contextlib.suppress(RequestError):  # builds the mask engine's tables now, unless the context is too short
            self._prepare([{"role": "user", "content": "Hello"}], [{"name": "greet"}], {"tool_choice": "required"})
        log.info("Loaded %s: %s, dialect %s, context %d", self.model, how, self.dialect.name, self.max_context)

    def _load(self, checkpoint: Checkpoint, device: str, quantize: bool, speculate: bool, prefix_cache: bool) -> str:
        tokenizer, num_threads = checkpoint.tokenizer, self.limits.num_threads
        in_force = self.limits if prefix_cache else self.limits.model_copy(update={"prefix_cache_tokens": 0})
        runner = load_runner(checkpoint, device, quantize, in_force)
        self._vocabulary = Vocabulary(tokenizer, runner.vocabulary_size, sorted(self._stop_ids), tokenizer.spellings)
        self.path: str = runner.route.path
        scheduler = Scheduler(runner, self.limits.max_batch, in_force.prefix_cache_tokens)
        self.max_context = self.limits.context_within(min(checkpoint.max_context, scheduler.max_tokens))
        drafter = Drafter(self._vocabulary, runner.row_cost, speculate and runner.can_rewind, remember=prefix_cache)
        self._worker = LoopWorker(Loop(runner, scheduler, drafter), num_threads, self.limits.max_jobs)
        return "{} path ({}), {} threads".format(*runner.route, num_threads)

    def _connect(self, server: "Server", checkpoint: Checkpoint, prefix_cache: bool) -> str:
        from cgen.upstream import Relay, RelayWorker, probe

        tokenizer = checkpoint.tokenizer
        self._vocabulary = Vocabulary(tokenizer, len(tokenizer), sorted(self._stop_ids), tokenizer.spellings)
        probe(server, tokenizer, self._vocabulary, self.dialect)
        self.max_context = self.limits.context_within(server.max_context or checkpoint.max_context)
        self.path = "upstream"
        relay = Relay(server, tokenizer, self._vocabulary, self.limits.max_batch, prefix_cache)
        self._admit, self._worker = relay.admit, RelayWorker(relay, self.limits.max_jobs)
        return f"{server.model} on {server}"

    def generate(self, messages: Messages, tools: Tools = None, **options: Any) -> Reply:
        """One reply. Each of its calls names a given tool and validates against that tool's schema."""
        (reply,) = self._follow(self._prepare(messages, tools, options), is_streamed=False)
        assert isinstance(reply, Reply)
        return reply

    async def agenerate(self, messages: Messages, tools: Tools = None, **options: Any) -> Reply:
        """`generate` for asyncio. Cancelling the task cancels the work."""
        (reply,) = [item async for item in self._afollow(messages, tools, options, is_streamed=False)]
        assert isinstance(reply, Reply)
        return reply

    def stream(
        self, messages: Messages, tools: Tools = None, *, partial_calls: bool = False, **options: Any
    ) -> Generator[Event | Reply, None, None]:
        """Events for text, reasoning and each whole, valid call, and last the reply. Leaving early cancels the work.

        `partial_calls` adds `call_start` and `arguments` events, which are for display: the call may yet be dropped.
        """
        return self._follow(self._prepare(messages, tools, options), is_streamed=True, partial_calls=partial_calls)

    def astream(
        self, messages: Messages, tools: Tools = None, *, partial_calls: bool = False, **options: Any
    ) -> AsyncGenerator[Event | Reply, None]:
        """`stream` for asyncio."""
        return self._afollow(messages, tools, options, is_streamed=True, partial_calls=partial_calls)

    def act(
        self, messages: Messages, tools: Tools, *, max_steps: int = 8, approve: Approve | None = None, **options: Any
    ) -> Reply:
        """Generates and runs the calls until the model answers. The reply's `.messages` is the whole conversation."""
        return Agent(messages, tools, max_steps, approve, options).run(self.generate)

    async def aact(
        self, messages: Messages, tools: Tools, *, max_steps: int = 8, approve: Approve | None = None, **options: Any
    ) -> Reply:
        """`act` for asyncio."""
        return await Agent(messages, tools, max_steps, approve, options).arun(self.agenerate)

    def batch(self, requests: Iterable[Mapping[str, Any]]) -> list[Reply]:
        """Replies, in order, to any number of requests, each the keyword arguments of `generate`.

        If one fails, the others still finish. Its error has `.replies`: for each request, its reply or its error.
        """
        return run_all(requests, self._prepare, self._worker, self.limits)

    def render(self, messages: Messages, tools: Tools = None, **options: Any) -> Prompt:
        """The prompt that `generate` would give the model: its `.text` and `.token_ids`."""
        return self._render(messages, tools, Request.parse(options, self._defaults))

    @property
    def load(self) -> Load:
        """How busy the engine is just now."""
        return self._worker.load

    @property
    def is_closed(self) -> bool:
        return self._worker.is_closed

    def close(self, grace: float = 0) -> None:
        """Free the model. Requests that do not finish within `grace` seconds fail with `ClosedError`."""
        self._worker.close(grace)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _render(self, messages: Messages, tools: Tools, request: Request, max_tokens: int | None = None) -> Prompt:
        max_length = self.max_context * MAX_MEAN_TOKEN_LENGTH
        return request.render(self._prompter, messages, tools, max_length=max_length, max_tokens=max_tokens)

    def _prepare(self, messages: Messages, tools: Tools, options: Mapping[str, Any]) -> Sequence:
        with self._worker.holding_place():
            return self._sequence(messages, tools, options, time.perf_counter())

    def _sequence(self, messages: Messages, tools: Tools, options: Mapping[str, Any], start: float) -> Sequence:
        """All the work before the loop. It runs off the loop's thread, and bad input fails here."""
        request = Request.parse(options, self._defaults)
        if max(request.logit_bias, default=0) >= self._vocabulary.size:
            raise RequestError(f"logit_bias: token ids end at {self._vocabulary.size - 1}")
        messages, tools = message_list(messages), prepare_tools(tools)
        prompt = self._render(messages, tools, request, self.max_context)
        room = self.max_context - len(prompt.token_ids)
        if room < 1:
            raise ContextLengthError(
                f"messages: the prompt has {len(prompt.token_ids)} tokens, and the context holds {self.max_context} "
                "with the reply; shorten the messages or give fewer tools"
            )
        max_tokens = min(room, request.token_limit or room)
        retelling = Retelling(messages, functools.partial(request.retold, self._prompter, tools), self.max_context)
        try:
            sequence = Sequence(
                request, prompt, self._vocabulary, self._stop_ids, max_tokens, start, start_check, retelling,
                can_peek=self.path != "upstream",
            )  # fmt: skip
            self._admit(sequence)
            return sequence
        except (Exception, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as panic:
            raise as_exception(panic) from panic

    def _follow(
        self, sequence: Sequence, is_streamed: bool, partial_calls: bool = False
    ) -> Generator[Event | Reply, None, None]:
        inbox: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        with self._worker.running(Job(sequence, inbox.put, _kinds(is_streamed, partial_calls))):
            yield from iter(inbox.get, None)
        yield Reply.of(sequence)

    async def _afollow(
        self,
        messages: Messages,
        tools: Tools,
        options: Mapping[str, Any],
        is_streamed: bool,
        partial_calls: bool = False,
    ) -> AsyncGenerator[Event | Reply, None]:
        with self._worker.holding_place():
            sequence = await asyncio.to_thread(self._sequence, messages, tools, options, time.perf_counter())
        inbox: asyncio.Queue[Event | None] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()

        def deliver(event: Event | None) -> None:
            with contextlib.suppress(RuntimeError):  # the event loop has closed, and nobody listens
                event_loop.call_soon_threadsafe(inbox.put_nowait, event)

        with self._worker.running(Job(sequence, deliver, _kinds(is_streamed, partial_calls))):
            while event := await inbox.get():
                yield event
        is_long = len(sequence.picks) * (1 + sequence.request.top_logprobs) > 500  # a millisecond's work or more
        yield await asyncio.to_thread(Reply.of, sequence) if is_long else Reply.of(sequence)


def _upstream_limits(limits: Limits, device: str, quantize: bool) -> Limits:
    given = limits.model_dump(exclude_unset=True)
    is_set = {name: name in given for name in ("kv_memory", "prefix_cache_tokens", "threads")}
    is_set |= {"device": device != "auto", "quantize": not quantize}
    is_set |= {"disk_prefixes": given.get("disk_prefixes", "none") != "none"}
    if name := next(filter(is_set.get, is_set), None):
        raise ModelError(f"{name}: the upstream server runs the model, so leave this out and set it there")
    return Limits.parse({"max_batch": UPSTREAM_STREAMS} | given)


def _kinds(is_streamed: bool, partial_calls: bool) -> tuple[str, ...]:
    return ("text", "reasoning", "call_end") * is_streamed + ("call_start", "arguments") * partial_calls
