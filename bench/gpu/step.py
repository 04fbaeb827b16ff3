"""The whole step: plain decoding through the loop, and a replay of recorded tool calls."""

import itertools
import json
import statistics
import time
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cgen.core.batch import Batch, Feed
from cgen.core.blocks import num_blocks_for
from cgen.core.cached_text import CachedText, Owner
from cgen.core.request import Request
from cgen.core.sample import Draw
from cgen.core.sequence import Sequence
from cgen.draft import Drafter
from cgen.model import Runner
from cgen.runtime.loop import Loop
from cgen.runtime.scheduler import Scheduler
from cgen_grammars import Constraint, Prompt, Turn, Vocabulary, catalog, prepare_tools
from cgen_kernels.types import MAX_UNSURE

CONTEXT = 2048  # of each client
CALLS_EACH = 4  # the least that a client makes
SAMPLING = Request(temperature=0.6, top_p=0.9, seed=0, constrain=False)  # Llama 3.1's defaults
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "unit": {"enum": ["celsius", "fahrenheit"]}}
TOOL = {"name": "get_forecast", "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]}}
CALL = {"name": "get_forecast", "arguments": {"city": "Santiago de Compostela", "days": 12, "unit": "celsius"}}


class Rates(NamedTuple):
    tokens_per_second: float
    calls_per_second: float
    p99_seconds: float  # of a call


def recording() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("recorded_passes.json").read_text())


def decode(runner: Runner, vocabulary: Vocabulary, num_prompt: int, num_tokens: int) -> tuple[float, float]:
    """The seconds to the first token, and the mean for each later one. No drafts, masks or cached prefix."""
    scheduler = Scheduler(runner, 1, 0)
    loop = Loop(runner, scheduler, Drafter(vocabulary, runner.row_cost, False, remember=False))
    tokens = np.random.default_rng(0).integers(vocabulary.size - 1, size=num_prompt).tolist()
    prompt = Prompt("", tokens, catalog.find("hermes"), (), frozenset(), "off")
    sequence = Sequence(SAMPLING, prompt, vocabulary, frozenset(), num_tokens, time.perf_counter())
    loop.add(sequence)
    start = time.perf_counter()
    while not sequence.is_finished:
        loop.step()
    end = time.perf_counter()
    if sequence.error:
        raise sequence.error
    loop.remove(sequence)
    assert sequence.meter.first_token
    return sequence.meter.first_token - start, (end - sequence.meter.first_token) / (num_tokens - 1)


def median_decode(runner: Runner, vocabulary: Vocabulary, num_prompt: int, num_tokens: int, runs: int) -> list[float]:
    timings = [decode(runner, vocabulary, num_prompt, num_tokens) for _ in range(runs)]
    return [statistics.median(column) for column in zip(*timings, strict=True)]


def replay(runner: Runner, vocabulary: Vocabulary, replies: list[dict[str, Any]], num_clients: int = 1) -> Rates:
    """Each recorded pass runs at its own width and context, beside those of the other clients, with real masks.

    The masks follow one fixed call. As in the loop, a pass's last mask is filled while the device works.
    """
    dialect, turn = catalog.find("llama3_json"), Turn(prepare_tools([TOOL]))
    constraint, call = Constraint(vocabulary, dialect, turn), vocabulary.encode(dialect.render([CALL], turn.tools))
    rng, num_walked, states = np.random.default_rng(0), 0, runner.states

    def next_mask() -> np.ndarray:
        nonlocal num_walked
        mask = np.empty(vocabulary.num_mask_words, np.int32)
        constraint.fill_mask(mask)
        step = call[num_walked : num_walked + 1]
        constraint.advance(step)
        forced = call[num_walked + 1 :][: len(constraint.forced_tokens())]
        num_walked += 1 + len(forced)
        if num_walked < len(call):
            constraint.advance(forced)
        else:
            constraint.rollback(num_walked - len(forced))
            num_walked = 0
        return mask

    def feed(client: int, context: int, num_rows: int, num_choices: int) -> Feed:
        first_block, end = client * num_blocks_for(CONTEXT), context + num_rows
        blocks = list(range(first_block, first_block + num_blocks_for(end)))
        # The recording does not say which rows were sure, so as few as possible are.
        choices = [max(context, end - MAX_UNSURE) + 1, *range(end - num_choices + 2, end + 1)]
        return Feed(client, rng.integers(vocabulary.size, size=num_rows).tolist(), context, [blocks], choices)

    num_calls = max(len(replies), CALLS_EACH * num_clients) if num_clients > 1 else len(replies)
    waiting = deque(reply["passes"] for reply in itertools.islice(itertools.cycle(replies), num_calls))
    num_tokens, no_text = (
        sum(each[-1] for passes in waiting for each in passes),
        CachedText(np.empty(0), (0, 0), 0, 0, Owner()),
    )
    running: dict[int, tuple[deque[list[int]], float]] = {}
    seconds: list[float] = []
    start = time.perf_counter()
    while waiting or running:
        for client in [client for client in range(num_clients) if client not in running][: len(waiting)]:
            running[client] = deque(passes := waiting.popleft()), time.perf_counter()
            if states:  # as from a snapshot
                states.begin(client, no_text)
                states.restore(client, passes[0][0], 0)
        batch = Batch.of([feed(client, *passes.popleft()[:3]) for client, (passes, _) in running.items()])
        masks: list[np.ndarray | None] = [next_mask() for _ in batch.logit_rows[1:]]
        hidden = runner.read(batch)
        masks.append(next_mask())
        draws = [
            Draw(SAMPLING.temperature, 0, SAMPLING.top_p, 0, (0, len(seconds), row), False) for row in batch.logit_rows
        ]
        runner.choose(hidden, masks, draws)
        for client in [client for client, (passes, _) in running.items() if not passes]:
            seconds.append(time.perf_counter() - running.pop(client)[1])
            if states:
                states.end(client, no_text, 0)
    total = time.perf_counter() - start
    return Rates(num_tokens / total, num_calls / total, float(np.percentile(seconds, 99)))
