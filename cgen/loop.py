"""The generation loop. Prompts, forced tokens and drafts are all just a sequence's pending tokens."""

import contextlib
import time
from collections.abc import Iterator

import numpy as np

from cgen.batch import Batch, choices_within
from cgen.draft import Drafter
from cgen.model import Runner
from cgen.sample import sample
from cgen.scheduler import Scheduler
from cgen.sequence import Sequence


class Loop:
    def __init__(self, runner: Runner, scheduler: Scheduler, drafter: Drafter) -> None:
        self.runner, self.scheduler, self.drafter = runner, scheduler, drafter

    def add(self, sequence: Sequence) -> None:
        self.scheduler.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self.drafter.forget(sequence)

    def step(self) -> None:
        """Run one pass. A sequence that finishes or fails says so itself, and stays until it is removed."""
        self.scheduler.admit()
        for sequence in self.scheduler.running:
            sequence.draft, sequence.choices = [], []
            if len(sequence.tokens) - sequence.num_cached <= 2 * self.scheduler.chunk:
                with _failing([sequence]):
                    self.drafter.propose(self.scheduler.running, sequence)
        plan = [(sequence, count) for sequence, count in self.scheduler.plan() if not sequence.error]
        with _failing([sequence for sequence, _ in plan]):
            batch = Batch.of(plan)
            start = time.perf_counter()
            logits = self.runner.forward(batch)
            seconds = time.perf_counter() - start
            for sequence, count in plan:
                own, logits = np.split(logits, [len(choices_within(sequence, count))])
                sequence.clock.in_model += seconds
                with _failing([sequence]):
                    _advance(sequence, count, own)
                self.scheduler.publish(sequence)


def _advance(sequence: Sequence, count: int, logits: np.ndarray) -> None:
    """Pick a token at each choice in turn, for as long as the draft guessed the pick before it."""
    if not len(logits):
        sequence.num_cached = min(sequence.num_cached + count, len(sequence.tokens) - 1)
        return
    sequence.num_passes += 1
    start, num_resamples = len(sequence.tokens), sequence.num_resamples
    for choice, row in zip(sequence.choices, logits, strict=False):
        is_foreseen = sequence.tokens[start:] == sequence.draft[: choice.position - start]
        if not is_foreseen or sequence.is_finished or sequence.num_resamples != num_resamples:
            return
        sequence.num_cached = choice.position
        pick = sample(row, sequence)
        is_drafted = sequence.draft[choice.position - start :][:1] == [pick.token]
        sequence.commit(pick._replace(origin="drafted") if is_drafted else pick)


@contextlib.contextmanager
def _failing(sequences: list[Sequence]) -> Iterator[None]:
    """Hand an error to the callers of these sequences, and let all others go on."""
    try:
        yield
    except Exception as error:
        for sequence in sequences:
            sequence.error = error
