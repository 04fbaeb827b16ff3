"""The time from tools to the first mask, and of each mask, with BFCL's tools and the 128k Llama 3 vocabulary."""

import argparse
import contextlib
import copy
import json
import multiprocessing
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from bench.data import packages
from cgen.bench.report import tables
from cgen_grammars import Constraint, Dialect, Parser, RequestError, Turn, Vocabulary, catalog, prepare_tools

FAMILIES = {"A": "hermes", "B": "deepseek_v31", "C": "qwen3_coder", "D": "llama4_pythonic", "E": "gpt_oss"}
STOP_IDS = (128_001, 128_008, 128_009)
Clock = Callable[[], float]
Example = tuple[dict[str, Any], dict[str, Any]]  # a tool, and a right call of it


def _first_choice(value: Any) -> Any:
    """BFCL lists the right values of each key, at every depth; "" means that the key may be left out."""
    if isinstance(value, dict):
        return {key: _first_choice(choices[0]) for key, choices in value.items() if choices and choices[0] != ""}
    return [_first_choice(item) for item in value] if isinstance(value, list) else value


def examples() -> list[Example]:
    """Tools with distinct names, whose reference call meets their schema."""
    hermes = catalog.find("hermes")
    found = {}
    for request in packages.bfcl("simple_python"):
        tool = request["tools"][0]["function"]
        call = {"name": tool["name"], "arguments": _first_choice(*request["answers"][0].values())}
        try:
            if hermes.accepts(hermes.render([call]), [tool]):
                found[tool["name"]] = (tool, call)
        except RequestError:
            continue
    return list(found.values())


def tool_sets(pool: list[Example], size: int, num_sets: int) -> Iterator[list[Example]]:
    """Each set's tools carry a new description, so that no cache has seen them."""
    for index in range(num_sets):
        chosen = copy.deepcopy([pool[(index * size + offset) % len(pool)] for offset in range(size)])
        yield [(tool | {"description": str(time.time_ns())}, call) for tool, call in chosen]


def measure(vocabulary: Vocabulary, dialect: Dialect, sets: Iterator[list[Example]], clock: Clock) -> dict[str, str]:
    """Every call is replayed on a fresh Constraint, as a request would be, with a mask wherever nothing is forced."""
    tokenizer = vocabulary.mask_tokenizer(dialect.texts)
    mask = np.zeros(vocabulary.num_mask_words, np.int32)
    first_masks, masks, feeds = [], [], []
    num_tokens = 0
    for chosen in sets:
        start = clock()
        turn = Turn(prepare_tools([tool for tool, _ in chosen]))
        Constraint(vocabulary, dialect, turn).fill_mask(mask)
        first_masks.append(clock() - start)
        for _, call in chosen[:10]:
            constraint, parser = Constraint(vocabulary, dialect, turn), Parser(dialect, turn, vocabulary)
            for token in tokenizer.tokenize_str(dialect.render([call], turn.tools)):
                num_tokens += 1
                start = clock()
                if not constraint.forced_tokens():
                    constraint.fill_mask(mask)
                    masks.append(clock() - start)
                constraint.advance([token])
                start = clock()
                parser.feed_token(token)
                feeds.append(clock() - start)
    return {
        "First mask, ms": f"{np.median(first_masks) * 1e3:.1f}",
        "Mask p50, µs": f"{np.median(masks) * 1e6:.0f}",
        "Mask p99, µs": f"{np.percentile(masks, 99) * 1e6:.0f}",
        "Parser p50, µs": f"{np.median(feeds) * 1e6:.1f}",
        "Tokens forced": f"{1 - len(masks) / num_tokens:.0%}",
    }


def _time_outlines(vocabulary: Vocabulary, chosen: list[Example], clock: Clock, connection: Connection) -> None:
    import outlines_core

    tokens: dict[bytes, list[int]] = {}
    for token in range(vocabulary.size):
        if not vocabulary.is_special(token):
            tokens.setdefault(vocabulary.token_bytes(token), []).append(token)
    table = outlines_core.Vocabulary(STOP_IDS[-1], tokens)
    members = []
    for tool, _ in chosen:
        with contextlib.suppress(ValueError):  # a schema that outlines refuses is left out, which is in its favour
            outlines_core.json_schema.build_regex_from_schema(json.dumps(tool["parameters"]))
            members.append({"name": {"const": tool["name"]}, "arguments": tool["parameters"]})
    schema = {"anyOf": [{"type": "object", "properties": member, "required": list(member)} for member in members]}
    connection.send(None)
    start = clock()
    index = outlines_core.Index(outlines_core.json_schema.build_regex_from_schema(json.dumps(schema)), table)
    outlines_core.Guide(index).get_tokens()
    connection.send(clock() - start)


def outlines_first_mask(vocabulary: Vocabulary, chosen: list[Example], clock: Clock, seconds: float) -> str:
    """Milliseconds for outlines' default backend, in a child process that is ended if it takes too long."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_time_outlines, args=(vocabulary, chosen, clock, sender))
    child.start()
    sender.close()
    try:
        receiver.recv()
        return f"{receiver.recv() * 1e3:.0f}" if receiver.poll(seconds) else f"over {seconds * 1e3:.0f}"
    except EOFError:
        return "failed"
    finally:
        child.kill()
        child.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", type=int, nargs="+", default=[10, 100], help="the sizes of the tool sets")
    parser.add_argument("--sets", type=int, default=10, help="tool sets of each size")
    parser.add_argument("--outlines-seconds", type=float, default=20, help="the time allowed to outlines; 0 skips it")
    parser.add_argument("--cpu-time", action="store_true", help="this thread's CPU time, for a busy machine")
    options = parser.parse_args()
    clock = time.thread_time if options.cpu_time else time.perf_counter
    tokenizer = packages.llama3_tokenizer()
    vocabulary = Vocabulary(tokenizer, len(tokenizer), STOP_IDS)
    pool = examples()
    if not all(0 < size <= len(pool) for size in options.tools) or options.sets < 1:
        parser.error(f"--tools must be from 1 to {len(pool)}, and --sets at least 1")
    for size in options.tools:
        rows = [
            {"Format": f"{family}: {name}"}
            | measure(vocabulary, catalog.find(name), tool_sets(pool, size, options.sets), clock)
            for family, name in FAMILIES.items()
        ]
        if options.outlines_seconds:
            first_mask = outlines_first_mask(vocabulary, pool[:size], clock, options.outlines_seconds)
            rows.append({"Format": "outlines, JSON", "First mask, ms": first_mask})
        print(tables.table(f"{size} tools", rows), end="", flush=True)


if __name__ == "__main__":
    main()
