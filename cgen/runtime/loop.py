"""The generation loop. Prompts, forced tokens and drafts are all just tokens to feed."""

import contextlib
from collections.abc import Iterable, Iterator
from concurrent import futures

from cgen.core.batch import Batch, Feed
from cgen.core.sample import Draw, Outcome, sample
from cgen.core.sequence import Sequence
from cgen.draft import Draft, Drafter
from cgen.errors import as_exception
from cgen.model import Runner
from cgen.runtime.scheduler import MAX_DECODE_ROWS, Scheduler, Slot, model_time

_IDLE_SECONDS = 0.002  # between looks at new requests, while all that run wait for their checks


class Loop:
    def __init__(self, runner: Runner, scheduler: Scheduler, drafter: Drafter) -> None:
        self.runner, self.scheduler, self.drafter = runner, scheduler, drafter

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self.drafter.forget(sequence)

    def step(self) -> None:
        """Run one pass. A sequence that finishes or fails says so itself, and stays until it is removed."""
        running = self.scheduler.running
        for slot in running:
            if slot.sequence.check and slot.sequence.check.done():
                with _failing([slot]):
                    slot.sequence.resume()
                self.scheduler.advance(slot, slot.num_cached)
        self.scheduler.admit()
        drafts = self._propose(running)
        plan = self.scheduler.plan({slot: len(draft.tokens) for slot, draft in drafts.items()})
        if not plan:
            self._finish(drafts)
            checks = [slot.sequence.check for slot in running if slot.sequence.check]
            futures.wait(checks, _IDLE_SECONDS, futures.FIRST_COMPLETED)
            return
        with _failing(plan):
            try:
                feeds = {slot: self._feed(slot, count, drafts.get(slot, Draft())) for slot, count in plan.items()}
                with model_time(plan):
                    hidden = self.runner.read(Batch.of(list(feeds.values())))
            finally:
                self._finish(drafts)  # a GPU is still reading while these masks are filled
            places = [(slot, position) for slot, feed in feeds.items() for position in feed.choices]
            masks = [drafts[slot].masks[position] for slot, position in places]
            draws = [slot.sequence.draw(position - len(slot.sequence.tokens)) for slot, position in places]
            with model_time(plan):
                outcomes = iter(zip(draws, self.runner.choose(hidden, masks, draws), strict=True))
            for slot, feed in feeds.items():
                self._pick(slot, feed, [next(outcomes) for _ in feed.choices])

    def _propose(self, running: list[Slot]) -> dict[Slot, Draft]:
        """A draft for each sequence that may pick a token in this pass."""
        drafts: dict[Slot, Draft] = {}
        num_rows, num_writing_rows = sum(slot.num_pending for slot in running), 0
        for slot in sorted(running, key=lambda slot: slot.is_reading):
            is_near = slot.num_pending <= self.scheduler.prompt_room(num_writing_rows) + MAX_DECODE_ROWS
            if is_near and not (slot.sequence.check or slot.sequence.is_finished):
                with _failing([slot]):
                    drafts[slot] = self.drafter.propose(slot.sequence, num_rows, len(running))
                    num_rows += len(drafts[slot].tokens)
                    num_writing_rows += 0 if slot.is_reading else slot.num_pending + len(drafts[slot].tokens)
        return drafts

    def _finish(self, drafts: dict[Slot, Draft]) -> None:
        for slot, draft in drafts.items():
            with _failing([slot]):
                self.drafter.finish(slot.sequence, draft)

    def _pick(self, slot: Slot, feed: Feed, outcomes: list[tuple[Draw, Outcome]]) -> None:
        """Pick a token at each choice in turn, for as long as the draft guessed the pick before it."""
        sequence, num_cached = slot.sequence, feed.start + len(feed.tokens)
        start, drafted = len(sequence.tokens), feed.tokens[slot.num_pending :]
        if outcomes:
            sequence.meter.num_passes += 1
            num_cached = feed.start
        with _failing([slot]):
            for position, (draw, outcome) in zip(feed.choices, outcomes, strict=True):
                is_foreseen = sequence.tokens[start:] == drafted[: position - start] and sequence.draw() == draw
                if not is_foreseen or sequence.is_finished or sequence.check:
                    break
                num_cached = position
                pick = sample(outcome, draw, sequence.request, sequence.tokens, sequence.num_prompt)
                is_drafted = drafted[position - start :][:1] == [pick.token]
                sequence.commit(pick._replace(origin="drafted") if is_drafted else pick)
        self.scheduler.advance(slot, num_cached)

    def _feed(self, slot: Slot, count: int, draft: Draft) -> Feed:
        tokens, end = slot.sequence.tokens[slot.num_cached : slot.num_cached + count], slot.num_cached + count
        choices, pages = [position for position in draft.masks if position <= end], self.scheduler.pool.pages(slot.held)
        return Feed(slot.key, (tokens + draft.tokens)[:count], slot.num_cached, pages, choices)


@contextlib.contextmanager
def _failing(slots: Iterable[Slot]) -> Iterator[None]:
    """Hand an error to the callers of these sequences, and let all others go on."""
    try:
        yield
    except BaseException as error:
        for slot in slots:
            slot.sequence.fail(as_exception(error))
