"""The generation loop. Prompts, forced tokens and drafts are all just a sequence's pending tokens."""

import contextlib
from collections.abc import Iterator

from cgen.core.batch import Batch, choices_within
from cgen.core.sample import Draw, Outcome, sample
from cgen.core.sequence import Sequence, model_time
from cgen.draft import Drafter
from cgen.model import Runner
from cgen.runtime.scheduler import Scheduler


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
        proposed = []
        for sequence in self.scheduler.running:
            sequence.draft, sequence.choices = [], []
            if len(sequence.tokens) - sequence.num_cached <= 2 * self.scheduler.chunk:
                with _failing([sequence]):
                    self.drafter.propose(self.scheduler.running, sequence)
                    proposed.append(sequence)
        plan = [(sequence, count) for sequence, count in self.scheduler.plan() if not sequence.error]
        planned = [sequence for sequence, _ in plan]
        with _failing(planned):
            try:
                batch = Batch.of(plan)
                with model_time(planned):
                    hidden = self.runner.read(batch)
            finally:
                for sequence in proposed:  # a GPU is still reading while these masks are filled
                    with _failing([sequence]):
                        self.drafter.finish(sequence)
            choices = [(sequence, choice) for sequence, count in plan for choice in choices_within(sequence, count)]
            draws = [Draw.of(sequence, choice.position - len(sequence.tokens)) for sequence, choice in choices]
            with model_time(planned):
                outcomes = iter(self.runner.choose(hidden, [choice.mask for _, choice in choices], draws))
            for sequence, count in plan:
                own = [next(outcomes) for _ in choices_within(sequence, count)]
                with _failing([sequence]):
                    _advance(sequence, count, own)
                self.scheduler.publish(sequence)


def _advance(sequence: Sequence, count: int, outcomes: list[Outcome]) -> None:
    """Pick a token at each choice in turn, for as long as the draft guessed the pick before it."""
    if not outcomes:
        sequence.num_cached = min(sequence.num_cached + count, len(sequence.tokens) - 1)
        return
    sequence.num_passes += 1
    start, attempt = len(sequence.tokens), (sequence.attempt, sequence.num_resamples)  # the draws assumed this one
    for choice, outcome in zip(sequence.choices, outcomes, strict=False):
        is_foreseen = sequence.tokens[start:] == sequence.draft[: choice.position - start]
        if not is_foreseen or sequence.is_finished or (sequence.attempt, sequence.num_resamples) != attempt:
            return
        sequence.num_cached = choice.position
        pick = sample(outcome, sequence)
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
