"""The loop over a stand-in model whose logits depend on every token that it finds in the cache."""

import itertools
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cgen.core.request import Request
from cgen.core.sample import Outcome
from cgen.core.sequence import Sequence
from cgen.core.states import StatePool
from cgen.draft import Drafter
from cgen.model import Runner
from cgen.runtime.loop import Loop
from cgen.runtime.scheduler import Scheduler
from cgen_grammars import Prompt, Vocabulary, catalog
from cgen_grammars.prompt.pieces import Pieces
from cgen_kernels.types import BLOCK_SIZE, Recurrence, Rule

FIRST = 400  # the stand-in writes only this token and the next, so that drafts often hit


def successor(tokens):
    return FIRST + (zlib.crc32(np.array(tokens, np.int32).tobytes()) % 5 == 0)


class Echo(Runner):
    def __init__(self, num_blocks, chunk):
        self.num_blocks, self.chunk = num_blocks, chunk
        self.cache = np.zeros((num_blocks, BLOCK_SIZE), np.int32)

    def copy_block(self, source, target):
        self.cache[target] = self.cache[source]

    def read(self, batch):
        tables = batch.block_tables.repeat(np.diff(batch.query_starts), axis=0)
        for table, position, token in zip(tables, batch.positions, batch.tokens, strict=True):
            self.cache[table[position // BLOCK_SIZE], position % BLOCK_SIZE] = token
        contexts = [self.cache[tables[row]].ravel()[: batch.positions[row] + 1] for row in batch.logit_rows]
        return np.eye(2, FIRST + 2, FIRST, np.float32)[[successor(context) - FIRST for context in contexts]]

    def choose(self, logits, masks, draws):
        return [Outcome(row) for row in logits]


class RecurrentEcho(Echo):
    """Its state is a hash of the tokens so far, which must be that of the tokens in the blocks."""

    def __init__(self, num_blocks, chunk, num_seats, num_snapshots):
        super().__init__(num_blocks, chunk)
        self.states = StatePool([Recurrence(0, Rule.CONVOLUTION, torch.empty(5, 1).double())], num_seats, num_snapshots)

    def read(self, batch):
        logits, seats = super().read(batch), self.states.seats(*self.states.arrays(batch))
        states, logs = seats.states.numpy()[:, 0, 0], seats.logs.numpy()[:, 0, :, 0]
        spans = itertools.pairwise(batch.query_starts)
        for (own, log, num_replayed, num_sure), table, (first, end) in zip(
            seats.places, batch.block_tables, spans, strict=True
        ):
            start = batch.positions[first]
            state = zlib.crc32(
                logs[log, :num_replayed].astype(np.int32), int(states[own]) if start > num_replayed else 0
            )
            assert state == zlib.crc32(self.cache[table].ravel()[:start])
            for row in range(first, end):
                states[[own] * int(row == first + num_sure) + [seats.saves[row]] * int(seats.saves[row] >= 0)] = state
                state = zlib.crc32(batch.tokens[row : row + 1], state)
            logs[log, : end - first - num_sure] = batch.tokens[first + num_sure : end]
        return logits


@pytest.fixture(scope="module")
def vocabulary(smollm2_tokenizer):
    return Vocabulary(smollm2_tokenizer, len(smollm2_tokenizer), [2])


PROMPTS = st.lists(
    st.tuples(st.sampled_from([FIRST, FIRST + 1]), st.sampled_from([1, 7, 31, 32, 64])), min_size=1, max_size=3
)
JOBS = st.tuples(
    PROMPTS, st.integers(1, 60), st.integers(0, 6), st.none() | st.integers(0, 30), st.sampled_from([None, "a", "b"])
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(JOBS, min_size=1, max_size=10),
    st.integers(8, 24),
    st.sampled_from([0, 2, 100]),
    st.integers(1, 6),
    st.sampled_from([None, None, None, 0, 1, 5]),
)
def test_every_sequence_sees_its_own_tokens_and_no_block_leaks(
    vocabulary, jobs, num_blocks, max_idle, max_batch, num_snapshots
):
    runner = Echo(num_blocks, 64) if num_snapshots is None else RecurrentEcho(num_blocks, 64, max_batch, num_snapshots)
    loop = Loop(runner, Scheduler(runner, max_batch, max_idle * BLOCK_SIZE), Drafter(vocabulary, 0.1, True, True))
    pool, live = loop.scheduler.pool, {}

    def step():
        for sequence, steps_left in list(live.items()):
            live[sequence] = steps_left and steps_left - 1
            if sequence.is_finished or steps_left == 0:
                assert sequence.error is None
                tokens = sequence.tokens
                assert all(tokens[at] == successor(tokens[:at]) for at in range(sequence.num_prompt, len(tokens)))
                assert 0 <= sequence.meter.num_reused < sequence.num_prompt
                loop.remove(sequence)
                del live[sequence]
        if live:
            loop.step()

    for runs, max_tokens, pause, lifetime, salt in jobs:
        tokens = [token for token, count in runs for _ in range(count)]
        cuts = tuple(itertools.accumulate(count for _, count in runs))
        prompt = Prompt("", tokens, catalog.find("hermes"), (), frozenset(), "off", pieces=Pieces(cuts, cuts[0]))
        sequence = Sequence(
            Request(constrain=False, cache_salt=salt), prompt, vocabulary, frozenset([2]), max_tokens, 0
        )
        loop.add(sequence)
        live[sequence] = lifetime
        for _ in range(pause):
            step()
    for _ in range(2000):
        step()
    assert not live
    assert pool.num_available == num_blocks
    if states := runner.states:
        assert sorted([*states._free_states, *states._snapshots]) == list(range(max_batch + num_snapshots))
    assert pool.num_idle <= max(max_idle, 8) * bool(max_idle)


def test_going_back_into_a_shared_block_leaves_it_as_it_was(vocabulary):
    runner = Echo(16, chunk=256)
    scheduler = Scheduler(runner, 4, 16 * BLOCK_SIZE)
    loop = Loop(runner, scheduler, Drafter(vocabulary, 0.1, False, False))

    def start():
        prompt = Prompt("", [FIRST] * 70, catalog.find("hermes"), (), frozenset(), "off")
        loop.add(sequence := Sequence(Request(constrain=False), prompt, vocabulary, frozenset([2]), 20, 0))
        loop.step()
        return sequence

    def finish(sequence):
        while not sequence.is_finished:
            loop.step()
        loop.remove(sequence)
        return sequence.tokens

    expected, rewound = finish(start()), start()
    rewound.tokens[40:], rewound.rewinds = [FIRST + 1] * 3, [40]  # as a resampled call does after a preemption
    scheduler.advance(scheduler.running[0], 70)
    tokens = finish(rewound)
    assert all(tokens[at] == successor(tokens[:at]) for at in range(43, len(tokens)))
    assert finish(start()) == expected


def test_a_runner_with_its_own_caches_begins_no_sequence_that_must_wait(vocabulary):
    runner, begun = Echo(4, chunk=256), []
    runner.shares_blocks, runner.begin = False, lambda key, text: begun.append(key) or 0
    loop = Loop(runner, Scheduler(runner, 4, 0), Drafter(vocabulary, 0.1, False, False))
    prompt = Prompt("", [FIRST] * 70, catalog.find("hermes"), (), frozenset(), "off")
    first, second = (Sequence(Request(constrain=False), prompt, vocabulary, frozenset([2]), 5, 0) for _ in range(2))
    loop.add(first)
    loop.add(second)
    for sequence in (first, second):
        while not sequence.is_finished:
            loop.step()
        loop.remove(sequence)
    assert begun == [0, 1] and first.tokens == second.tokens
