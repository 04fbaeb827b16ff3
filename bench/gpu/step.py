"""The whole step at batch 1: plain decoding through the loop, and a replay of recorded tool calls."""

import statistics
import time
from typing import Any

import numpy as np

from cgen.core.batch import Batch
from cgen.core.blocks import num_blocks_for
from cgen.core.request import Request
from cgen.core.sample import Draw
from cgen.core.sequence import Sequence
from cgen.draft import Drafter
from cgen.model.fused.runner import FusedRunner
from cgen.runtime.loop import Loop
from cgen.runtime.scheduler import Scheduler
from cgen_grammars import Constraint, Prompt, Turn, Vocabulary, catalog, prepare_tools

SAMPLING = Request(temperature=0.6, top_p=0.9, seed=0, constrain=False)  # Llama 3.1's defaults
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "unit": {"enum": ["celsius", "fahrenheit"]}}
TOOL = {"name": "get_forecast", "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]}}
CALL = {"name": "get_forecast", "arguments": {"city": "Santiago de Compostela", "days": 12, "unit": "celsius"}}


def decode(runner: FusedRunner, vocabulary: Vocabulary, num_prompt: int, num_tokens: int) -> tuple[float, float]:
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
    assert sequence.meter.first_token
    return sequence.meter.first_token - start, (end - sequence.meter.first_token) / (num_tokens - 1)


def median_decode(
    runner: FusedRunner, vocabulary: Vocabulary, num_prompt: int, num_tokens: int, runs: int
) -> list[float]:
    timings = [decode(runner, vocabulary, num_prompt, num_tokens) for _ in range(runs)]
    return [statistics.median(column) for column in zip(*timings, strict=True)]


def replay(runner: FusedRunner, vocabulary: Vocabulary, replies: list[dict[str, Any]]) -> float:
    """Tokens a second when each recorded pass runs at its own width and context, with a real mask for each choice.

    The masks follow one fixed call. As in the loop, a pass's last mask is filled while the device works.
    """
    dialect, turn = catalog.find("llama3_json"), Turn(prepare_tools([TOOL]))
    constraint, call = Constraint(vocabulary, dialect, turn), vocabulary.encode(dialect.render([CALL], turn.tools))
    table, num_walked = np.arange(runner.num_blocks, dtype=np.int32)[None], 0
    rng = np.random.default_rng(0)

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

    start = time.perf_counter()
    for reply in replies:
        for context, num_rows, num_choices, _ in reply["passes"]:
            masks: list[np.ndarray | None] = [next_mask() for _ in range(num_choices - 1)]
            rows, tokens = np.arange(num_rows, dtype=np.int32), rng.integers(vocabulary.size, size=num_rows)
            starts, blocks = np.array([0, num_rows], np.int32), table[:, : num_blocks_for(context + num_rows)]
            hidden = runner.read(Batch(tokens.astype(np.int32), context + rows, starts, blocks, rows[-num_choices:]))
            masks.append(next_mask())
            draws = [Draw(SAMPLING.temperature, 0, SAMPLING.top_p, 0, (0, context, row), False) for row in rows]
            runner.choose(hidden, masks, draws[:num_choices])
    return sum(each[-1] for reply in replies for each in reply["passes"]) / (time.perf_counter() - start)
