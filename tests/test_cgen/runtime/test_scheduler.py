"""The loop over a stand-in model whose logits depend on every token that it finds in the cache."""

import itertools
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cgen.core.blocks import Tables
from cgen.core.request import Request
from cgen.core.sample import Outcome
from cgen.core.sequence import Sequence
from cgen.core.states import StatePool
from cgen.draft import Drafter
from cgen.model import Runner
from cgen.model.paging import PagedCache, Paging
from cgen.runtime.loop import Loop
from cgen.runtime.scheduler import Scheduler
from cgen_grammars import Prompt, Vocabulary, catalog
from cgen_grammars.prompt.pieces import Pieces
from cgen_kernels.types import BLOCK_SIZE, Recurrence, Rule

FIRST = 400  # the stand-in writes only this token and the next, so that drafts often hit
PLAIN = Tables()


def successor(tokens):
    return FIRST + (zlib.crc32(np.array(tokens, np.int32).tobytes()) % 5 == 0)


class Echo(Runner):
    """The first table's pages hold the tokens. Each other table must show the same, as far as its window reaches."""

    def __init__(self, num_pages, chunk, tables=PLAIN):
        self.num_pages, self.chunk = num_pages, chunk
        self.pages = np.zeros((num_pages, BLOCK_SIZE), np.int32)
        self.cache = PagedCache(Paging([], tables, BLOCK_SIZE), torch.from_numpy(self.pages))

    def read(self, batch):
        tables, contexts = batch.block_tables.repeat(np.diff(batch.query_starts), axis=1), []
        marks, (num_lasting, _, window) = 1000 * np.arange(len(tables)), self.tables
        for row, (position, token) in enumerate(zip(batch.positions, batch.tokens, strict=True)):
            self.pages[tables[:, row, position // BLOCK_SIZE], position % BLOCK_SIZE] = token + marks
        for row, position in enumerate(batch.positions):
            seen = self.pages[tables[:, row]].reshape(len(tables), -1)[:, : position + 1] - marks[:, None]
            assert (seen[:num_lasting] == seen[0]).all() and (seen[:, -window:] == seen[0, -window:]).all()
            contexts.append(seen[0])
        picks = [successor(contexts[row]) - FIRST for row in batch.logit_rows]
        return np.eye(2, FIRST + 2, FIRST, np.float32)[picks]

    def choose(self, logits, masks, draws):
        return [Outcome(row) for row in logits]


class RecurrentEcho(Echo):
    """Its state is a hash of the tokens so far, which must be that of the tokens in the blocks."""

    def __init__(self, num_pages, chunk, tables, num_seats, num_snapshots):
        super().__init__(num_pages, chunk, tables)
        self.states = StatePool([Recurrence(0, Rule.CONVOLUTION, torch.empty(5, 1).double())], num_seats, num_snapshots)

    def read(self, batch):
        logits, seats = super().read(batch), self.states.seats(*self.states.arrays(batch))
        states, logs = seats.states.numpy()[:, 0, 0], seats.logs.numpy()[:, 0, :, 0]
        spans = itertools.pairwise(batch.query_starts)
        for (own, log, num_replayed, num_sure), table, (first, end) in zip(
            seats.places, batch.block_tables[0], spans, strict=True
        ):
            start = batch.positions[first]
            state = zlib.crc32(
                logs[log, :num_replayed].astype(np.int32), int(states[own]) if start > num_replayed else 0
            )
            assert state == zlib.crc32(self.pages[table].ravel()[:start])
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


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(JOBS, min_size=1, max_size=10),
    st.integers(8, 24),
    st.sampled_from([0, 2, 100]),
    st.integers(1, 6),
    st.sampled_from([None, None, None, 0, 1, 5]),
    st.sampled_from([PLAIN, Tables(1, 2, 8), Tables(2, 1, 40)]),
)
def test_every_sequence_sees_its_own_tokens_and_no_block_leaks(
    vocabulary, jobs, num_blocks, max_idle, max_batch, num_snapshots, tables
):
    sizes = (num_pages := num_blocks * tables.num_all - tables.num_passing), 64, tables
    runner = Echo(*sizes) if num_snapshots is None else RecurrentEcho(*sizes, max_batch, num_snapshots)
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
    assert pool.num_available == num_pages
    if states := runner.states:
        assert sorted([*states._free_states, *states._snapshots]) == list(range(max_batch + num_snapshots))
    assert pool.num_idle <= max(max_idle, 8) * tables.num_all * bool(max_idle)


def start(loop, *pieces, max_tokens=20):
    """A sequence whose first piece is its tool list."""
    tokens, cuts = [token for piece in pieces for token in piece], tuple(itertools.accumulate(map(len, pieces)))
    prompt = Prompt("", tokens, catalog.find("hermes"), (), frozenset(), "off", pieces=Pieces(cuts, cuts[0]))
    loop.add(sequence := Sequence(Request(constrain=False), prompt, loop.vocabulary, frozenset([2]), max_tokens, 0))
    loop.step()
    return sequence


def finish(loop, sequence):
    while not sequence.is_finished:
        loop.step()
    loop.remove(sequence)
    sequence.raise_error()
    return sequence


def new_loop(vocabulary, runner, num_kept_blocks):
    loop = Loop(runner, Scheduler(runner, 4, num_kept_blocks * BLOCK_SIZE), Drafter(vocabulary, 0.1, False, False))
    loop.vocabulary = vocabulary
    return loop


@pytest.mark.parametrize("tables", [PLAIN, Tables(1, 1, 8)])
@pytest.mark.parametrize(("num_written", "num_kept"), [(0, 40), (100, 100)], ids=["shared", "out of the window"])
def test_going_back_finds_every_block_as_it_was(vocabulary, tables, num_written, num_kept):
    loop = new_loop(vocabulary, Echo(32, 256, tables), 16)
    expected, rewound = finish(loop, start(loop, [FIRST] * 70)).tokens, start(loop, [FIRST] * 70, max_tokens=120)
    for _ in range(num_written):
        loop.step()
    rewound.tokens[num_kept:], rewound.rewinds = [FIRST + 1] * 3, [num_kept]  # as a resampled call does
    loop.scheduler.advance(slot := loop.scheduler.running[0], slot.num_cached)
    tokens = finish(loop, rewound).tokens
    assert all(tokens[at] == successor(tokens[:at]) for at in range(num_kept + 3, len(tokens)))
    assert finish(loop, start(loop, [FIRST] * 70)).tokens == expected


def test_what_leaves_the_window_serves_later_tokens(vocabulary):
    loop = new_loop(vocabulary, Echo(60, 64, Tables(1, 5, 64)), 4)
    assert loop.scheduler.max_tokens == 30 * BLOCK_SIZE  # and 10 blocks if none were given back
    assert len(finish(loop, start(loop, [FIRST] * 900, max_tokens=60)).tokens) == 30 * BLOCK_SIZE


def test_the_window_of_a_tool_list_outlasts_a_long_conversation(vocabulary):
    loop, tools, history = new_loop(vocabulary, Echo(400, 64, Tables(1, 3, 40)), 8), [FIRST] * 100, [FIRST + 1] * 900
    first = finish(loop, start(loop, tools, history))
    second = finish(loop, start(loop, tools, history, first.tokens[1000:], [FIRST] * 5))
    other = finish(loop, start(loop, tools, [FIRST] * 5))
    assert [each.meter.num_reused for each in (first, second, other)] == [0, 1019, 100]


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
