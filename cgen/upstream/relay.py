"""What stands in for the generation loop: each sequence draws its tokens from streams of the server."""

import asyncio
import contextlib
import logging
import secrets
import time
from typing import Any

from cgen.checkpoint.tokenizer import Tokenizer
from cgen.core.sample import Pick
from cgen.core.sequence import Sequence
from cgen.errors import BusyError, UpstreamError, as_exception
from cgen.runtime import Worker
from cgen.upstream.client import Client, RefusedError
from cgen.upstream.follower import Follower
from cgen.upstream.grammars import TurnGrammars, next_token_grammar
from cgen.upstream.server import Server, digest, sampling_options
from cgen_grammars import Vocabulary

log = logging.getLogger(__name__)
PAUSES = (0, 0, 0.25, 1)  # seconds before each try at a stream that brings a token
_STEP_SECONDS = 0.1  # at most, between looks at deadlines and cancelled requests


class Relay:
    """One task for each sequence, on an event loop that runs only inside `step`, on the worker's thread."""

    def __init__(
        self, server: Server, tokenizer: Tokenizer, vocabulary: Vocabulary, max_streams: int, prefix_cache: bool
    ) -> None:
        self.running: set[Sequence] = set()
        self._server, self._client, self._prefix_cache = server, Client(server.address), prefix_cache
        self._vocabulary, self._grammars = vocabulary, TurnGrammars(tokenizer, vocabulary)
        self._events, self._places = asyncio.new_event_loop(), asyncio.Semaphore(max_streams)
        self._tasks: dict[Sequence, asyncio.Task[None]] = {}

    def admit(self, sequence: Sequence) -> None:
        """On the caller's thread, so that no other request waits for a new grammar."""
        self._server.check(sequence.request)
        self._turn_grammar(sequence)

    def add(self, sequence: Sequence) -> None:
        def forget(_: object) -> None:
            del self._tasks[sequence]
            self._events.stop()

        self._tasks[sequence] = self._events.create_task(self._drive(sequence))
        self._tasks[sequence].add_done_callback(forget)

    def remove(self, sequence: Sequence) -> None:
        """Returns once its connection is closed, since the loop may now stand still."""
        if task := self._tasks.get(sequence):
            task.cancel()
            while sequence in self._tasks:
                self.step()
            self.wake()  # others may have news from those steps

    def step(self) -> None:
        """Run until a sequence has news, or `wake` is called."""
        timer = self._events.call_later(_STEP_SECONDS, self._events.stop)
        self._events.run_forever()
        timer.cancel()

    def wake(self) -> None:
        self._events.call_soon_threadsafe(self._events.stop)

    def close(self) -> None:
        closing = self._events.create_task(self._client.aclose())
        while not closing.done():
            self.step()
        self._events.close()

    async def _drive(self, sequence: Sequence) -> None:
        request = sequence.request
        options: dict[str, Any] = {}
        if not self._prefix_cache or any(request.owner):
            options["cache_salt"] = digest(request.owner) if self._prefix_cache else secrets.token_hex(16)
        if request.logprobs or request.top_logprobs or sequence.turn.callable_tools:  # a call's confidence needs them
            options["logprobs"] = request.top_logprobs
        try:
            async with self._places:
                self.running.add(sequence)
                while not sequence.is_finished:
                    await self._advance(sequence, options)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            sequence.fail(as_exception(error))
        finally:
            self.running.discard(sequence)

    async def _advance(self, sequence: Sequence, options: dict[str, Any]) -> None:
        """Follow one stream that brings a token, however it ends, or else raise why none does."""
        before, grammar, flags = _place(sequence), self._turn_grammar(sequence), self._server.kind.flags
        kind: type[Exception]
        for pause in PAUSES:
            if pause:
                await asyncio.sleep(pause)
            try:
                await self._follow(sequence, grammar, options)
                kind, message = UpstreamError, f"the upstream server ignores the grammar; start it with {flags}"
            except (UpstreamError, BusyError, RefusedError) as error:
                kind, message = type(error), str(error)
                log.info("A stream failed after %d tokens: %s", len(sequence.picks), error)
            if _place(sequence) != before:
                return
            if kind is RefusedError and not grammar:
                break
            if kind is not BusyError:
                grammar = None  # it may be past the server's limits, which one for the next token never is
        raise kind(message)

    def _turn_grammar(self, sequence: Sequence) -> str | None:
        """It serves only while the model has chosen nothing."""
        is_fresh = all(pick.origin == "forced" for pick in sequence.picks)
        return self._grammars.of(sequence) if sequence.constraint and is_fresh else None

    async def _follow(self, sequence: Sequence, turn_grammar: str | None, options: dict[str, Any]) -> None:
        vocabulary, meter, constraint = self._vocabulary, sequence.meter, sequence.constraint
        start = sequence.num_prompt if turn_grammar else len(sequence.tokens)
        body = self._server.body(
            sequence.tokens[:start],
            sequence.max_tokens - (start - sequence.num_prompt),
            turn_grammar or (next_token_grammar(constraint, vocabulary) if constraint else None),
            vocabulary.stop_ids,
            options | sampling_options(sequence.request, sequence.draw()),
        )
        follower, began, is_first = Follower(sequence, start), time.perf_counter(), not meter.num_passes
        try:
            async with contextlib.aclosing(self._client.complete(body)) as chunks:
                async for chunk in chunks:
                    self._events.stop()
                    if is_first:
                        meter.num_reused = min(chunk.num_cached, sequence.num_prompt)
                    # A stop token comes as any other. This one is for a server that leaves it out.
                    ending = [Pick(vocabulary.stop_ids[0], "sampled")] * (chunk.finish_reason == "stop")
                    for pick in chunk.picks + ending:
                        meter.num_passes += 1
                        if not await follower.take(pick):
                            return
        finally:
            meter.in_model += time.perf_counter() - began


def _place(sequence: Sequence) -> tuple[int, int]:
    return len(sequence.rewinds), len(sequence.picks)


class RelayWorker(Worker):
    def __init__(self, relay: Relay, max_jobs: int) -> None:
        self._relay = relay
        super().__init__(relay, relay.running, max_jobs)

    def _wake(self) -> None:
        super()._wake()
        self._relay.wake()

    def _hosting(self, loop: Relay) -> contextlib.closing[Relay]:
        return contextlib.closing(loop)
