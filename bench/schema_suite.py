"""Do valid instances pass, and invalid ones not? cgen beside llguidance, xgrammar and outlines.

python -m bench.schema_suite --suite JSON-Schema-Test-Suite --real jsonschemabench/maskbench/data
"""

import argparse
import importlib.util
import json
import multiprocessing
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import llguidance

from cgen.bench.report import tables
from cgen_grammars import Constraint, Turn, Vocabulary, catalog
from cgen_grammars.schema.schema import Schema
from cgen_grammars.syntax import JSON
from cgen_grammars.syntax.rules import Detail, Rules

Check = Callable[[str], bool]
BYTES = Vocabulary.of_bytes()
STOP = BYTES.stop_ids[0]
REMOTE = "localhost:1234"  # where the suite keeps the documents that its schemas refer to


@dataclass(frozen=True)
class Case:
    name: str
    schema: dict[str, Any]
    instances: list[tuple[str, bool]]  # JSON text, and whether it is valid


def _case(name: str, entry: dict[str, Any]) -> Case:
    instances = [(json.dumps(test["data"], ensure_ascii=False), test["valid"]) for test in entry.get("tests", ())]
    return Case(name, entry["schema"], instances)


def suite_cases(folder: Path) -> Iterator[Case]:
    """Draft 2020-12, without the optional tests, boolean roots, and schemas that need a remote document."""
    for file in sorted((folder / "tests" / "draft2020-12").glob("*.json")):
        for group in json.loads(file.read_bytes()):
            if isinstance(group["schema"], dict) and REMOTE not in json.dumps(group["schema"]):
                yield _case(f"{file.stem}: {group['description']}", group)


def real_cases(folder: Path, size: int, seed: int) -> Iterator[Case]:
    """A random sample of the schemas that come with instances."""
    files = sorted(folder.glob("*.json"))
    random.Random(seed).shuffle(files)
    for file in files:
        if size and (case := _case(file.stem, json.loads(file.read_bytes()))).instances:
            size -= 1
            yield case


def _matches(grammar: str) -> Check:
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(BYTES.mask_tokenizer(()), grammar, log_level=0, limits=limits)
    if matcher.is_error():
        raise ValueError(matcher.get_error())

    def check(text: str) -> bool:
        copy = matcher.deep_copy()
        return all(map(copy.consume_token, text.encode())) and copy.is_accepting()

    return check


def cgen_mask(schema: dict[str, Any]) -> Check:
    # A bare Schema takes keys in any order, as a tool's arguments do.
    turn = Turn(answer_schema=Schema(json.dumps(schema), "schema"), reasoning="off")
    dialect = catalog.find("hermes")
    Constraint(BYTES, dialect, turn)
    return lambda text: Constraint(BYTES, dialect, turn).accepts(text.encode())


def cgen(schema: dict[str, Any]) -> Check:
    mask, check = cgen_mask(schema), Schema(json.dumps(schema), "schema")
    return lambda text: mask(text) and check.find_fault(text) is None


def cgen_left_open(schema: dict[str, Any]) -> Check:
    """cgen without its closing of objects, to tell what that rule alone refuses."""
    check, rules = Schema(json.dumps(schema), "schema", close_objects=False), Rules(Detail.FULL)
    check.require_satisfiable()
    mask = _matches(rules.text(JSON.value_rule(rules, check.shape)))
    return lambda text: mask(text) and check.find_fault(text) is None


def plain_llguidance(schema: dict[str, Any]) -> Check:
    return _matches(llguidance.LLMatcher.grammar_from_json_schema(schema))


def xgrammar(schema: dict[str, Any]) -> Check:
    import xgrammar

    vocabulary = xgrammar.TokenizerInfo([*map(BYTES.token_bytes, range(STOP)), b"</s>"], stop_token_ids=[STOP])
    compiler = xgrammar.GrammarCompiler(vocabulary, max_threads=1, cache_enabled=False)
    grammar = compiler.compile_json_schema(json.dumps(schema), strict_mode=False)

    def check(text: str) -> bool:
        matcher = xgrammar.GrammarMatcher(grammar)
        return matcher.accept_string(text) and matcher.accept_token(STOP)

    return check


def outlines(schema: dict[str, Any]) -> Check:
    import outlines_core

    vocabulary = outlines_core.Vocabulary(STOP, {bytes([byte]): [byte] for byte in range(STOP)})
    index = outlines_core.Index(outlines_core.json_schema.build_regex_from_schema(json.dumps(schema)), vocabulary)

    def check(text: str) -> bool:
        state = index.get_initial_state()
        return all((state := index.get_next_state(state, byte)) is not None for byte in text.encode()) and (
            index.is_final_state(state)
        )

    return check


ENGINES = {
    "cgen": cgen,
    "cgen, mask alone": cgen_mask,
    "llguidance": plain_llguidance,
    "xgrammar": xgrammar,
    "outlines": outlines,
}


def _verdicts(build: Callable[[dict[str, Any]], Check], case: Case) -> list[bool] | None:
    try:
        check = build(case.schema)
    except (ValueError, RuntimeError, TypeError):
        return None
    return [check(text) for text, _ in case.instances]


def _serve(engine: str, cases: list[Case], connection: Connection) -> None:
    for case in cases:
        connection.send(_verdicts(ENGINES[engine], case))


def all_verdicts(engine: str, cases: list[Case], seconds: float) -> Iterator[list[bool] | str]:
    """Each case's verdicts, or why there are none. A child process runs them, as some engines hang or crash."""
    while cases:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=_serve, args=(engine, cases, sender))
        child.start()
        sender.close()
        try:
            while cases:
                cases = cases[1:]
                if not receiver.poll(seconds):
                    raise EOFError
                yield "refused" if (verdicts := receiver.recv()) is None else verdicts
        except EOFError:
            yield "gave up"
        finally:
            child.kill()
            child.join()


def count(engine: str, cases: list[Case], seconds: float, verbose: bool) -> Counter[str]:
    counts: Counter[str] = Counter()
    for case, verdicts in zip(cases, all_verdicts(engine, cases, seconds), strict=True):
        if isinstance(verdicts, str):
            counts[verdicts] += 1
            verdicts = [False] * len(case.instances)
        misses = [i for i, (_, valid) in enumerate(case.instances) if valid and not verdicts[i]]
        reopened = _verdicts(cgen_left_open, case) if misses and engine.startswith("cgen") else None
        for index, (text, valid) in enumerate(case.instances):
            if reopened and index in misses and reopened[index]:
                counts["closed"] += 1
                continue
            counts["valid" if valid else "invalid"] += 1
            counts["valid passed" if valid else "invalid passed"] += verdicts[index]
            if verbose and verdicts[index] != valid:
                print(f"  {'refused valid' if valid else 'PASSED INVALID'}: {case.name}: {text:.100}")
    return counts


def report(title: str, cases: list[Case], options: argparse.Namespace) -> None:
    rows = []
    for engine in options.engines:
        counts = count(engine, cases, options.seconds, options.verbose)
        share = counts["valid passed"] / max(counts["valid"], 1)
        rows.append(
            {
                "Engine": engine,
                "Schemas refused": counts["refused"],
                "Too slow or crashed": counts["gave up"],
                "Invalid passed": f"{counts['invalid passed']} of {counts['invalid']}",
                "Valid passed": f"{counts['valid passed']} of {counts['valid']} ({share:.1%})",
                "Closed on purpose": counts["closed"] or None,
            }
        )
    print(tables.table(f"{title}: {len(cases)} schemas", rows), end="", flush=True)


def main() -> None:
    installed = [name for name in ENGINES if name != "xgrammar" or importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suite", type=Path, help="a checkout of json-schema-org/JSON-Schema-Test-Suite")
    parser.add_argument("--real", type=Path, help="maskbench/data in a checkout of guidance-ai/jsonschemabench")
    parser.add_argument("--sample", type=int, default=300, help="how many real schemas")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=2, help="the time allowed for one schema")
    parser.add_argument("--engines", nargs="+", choices=installed, default=installed)
    parser.add_argument("--verbose", action="store_true", help="list every wrong verdict")
    options = parser.parse_args()
    sets = {"JSON Schema Test Suite": list(suite_cases(options.suite))} if options.suite else {}
    sets |= {"Real schemas": list(real_cases(options.real, options.sample, options.seed))} if options.real else {}
    if not sets or not all(sets.values()):
        parser.error("give --suite, --real or both, each a folder that holds its schemas")
    if "xgrammar" in options.engines:
        importlib.import_module("xgrammar")  # slow, so not left to each child
    for title, cases in sets.items():
        report(title, cases, options)


if __name__ == "__main__":
    main()
