"""Whether cgen gets the format of each real chat template right: `python -m bench.census [trl] [llama.cpp] [vllm]`.

The turns are rendered by transformers (by cgen where that refuses), with other tools and values than detection uses.
"""

import argparse
import collections
import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from bench.data import packages
from cgen_grammars import Dialect, RequestError, detect
from cgen_grammars.prompt.infer.units import shared_end
from cgen_grammars.prompt.jinja import run_template

SPECIAL_TOKENS = {"bos_token": "<|bos|>", "eos_token": "<|eos|>"}
# Model-labelled: the format that each template asks for or was trained with, where its own calls cannot tell.
LABELS = {
    r"smollm3": "hermes",
    r"lfm2(_v3|_training|_v3_training)?$|LFM2-8B|LFM2.5-Instruct": "lfm2",
    r"ibm-granite-granite-3.3": "granite",
    r"phi4_mini|fireworks": "phi4_mini",
    r"deepseek_r1_distill|deepseekv3_v3|deepseek-ai-DeepSeek-R1-Distill-Llama": "deepseek_v3",
    r"glm4$": "glm45",
    r"(gemma3|llama3.2|llama4)_pythonic|toolace": "llama4_pythonic",
    r"functiongemma": "functiongemma",
}
_STOP = {"type": "object", "description": "A stop.", "properties": {
    "town": {"type": "string", "description": "Where."}, "nights": {"type": "integer", "description": "How long."}
}}  # fmt: skip
_PROPERTIES = {
    "budget": {"type": "number", "description": "In euros."},
    "note": {"type": "string", "description": "Any text."},
    "rail": {"type": "boolean", "description": "By train."},
    "stops": {"type": "array", "description": "The route.", "items": _STOP},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Plans a trip.",
            "parameters": {"type": "object", "properties": _PROPERTIES, "required": []},
        },
    }
    for name in ("plan_trip", "price_trip")
]
_QUESTION, _TEXT, _THOUGHT = "Plan my holiday.", "Here it comes.", "Trains are best."
_ONE = ("plan_trip", {"note": "Sea view, 007"})
_NESTED = {"budget": 950.5, "rail": True, "stops": [{"nights": 2, "town": "São Paulo"}, {"town": "Cork"}]}
TURNS: dict[str, tuple[list[tuple[str, dict[str, Any]]], str, str]] = {  # calls, text and reasoning
    "one call": ([_ONE], "", ""),
    "two calls": ([_ONE, ("price_trip", {"budget": 12, "note": "Off season"})], "", ""),
    "no arguments": ([("price_trip", {})], "", ""),
    "nested values": ([("plan_trip", _NESTED)], "", ""),
    "text before": ([_ONE], _TEXT, ""),
    "reasoning before": ([_ONE], "", _THOUGHT),
    "an answer": ([], _TEXT, _THOUGHT),
}


def render(source: str, *messages: dict[str, Any], **variables: Any) -> str:
    """What follows the question; empty if the template fails."""
    conversation, variables = [{"role": "user", "content": _QUESTION}, *messages], SPECIAL_TOKENS | variables
    with contextlib.suppress(Exception):  # a template can raise anything
        return str(render_jinja_template([conversation], TOOLS, chat_template=source, **variables)[0][0])
    with contextlib.suppress(RequestError):
        return run_template(source, {"messages": conversation, "tools": TOOLS, **variables})
    return ""


def own_turn(source: str, calls: list[tuple[str, dict[str, Any]]], text: str, thought: str) -> str:
    """The first render that shows every call, of the shapes that templates want calls in."""
    for has_named_ids, as_text, content in itertools.product(
        (False, True), (False, True), dict.fromkeys([text, text or None])
    ):
        made = [
            {
                "id": f"functions.{name}:{index}" if has_named_ids else f"census00{index}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(given, ensure_ascii=False) if as_text else given},
            }
            for index, (name, given) in enumerate(calls)
        ]
        extras = {"tool_calls": made, "reasoning_content": thought, "thinking": thought, "reasoning": thought}
        message = {"role": "assistant", "content": content} | {key: value for key, value in extras.items() if value}
        message |= {} if render(source, message) else {"reasoning_content": thought}
        turn = render(source, message, **_switch(thought)).partition(_QUESTION)[2]
        if turn and all(name in turn and (not given or repr(given) not in turn) for name, given in calls):
            return turn
    return ""


def _switch(thought: str) -> dict[str, bool]:
    return {"enable_thinking": True, "thinking": True} if thought else {}


def completion(source: str, dialect: Dialect, turn: str, thought: str) -> tuple[str, bool]:
    """The part of a turn that a model would write, and whether it begins inside reasoning."""
    prompt = render(source, add_generation_prompt=True, **_switch(thought)).partition(_QUESTION)[2]
    if (asked := render(source).partition(_QUESTION)[2]) and len(epilogue := shared_end(asked, turn)) > 200:
        prompt, turn = prompt.replace(epilogue, ""), turn.removesuffix(epilogue)  # it follows every conversation
    markers, is_open = dialect.reasoning, False
    if markers:  # a past turn may hold another block than the prompt's, or none
        block = rf"\s*({re.escape(markers.open)})?\s*({re.escape(markers.close)}\s*)?\Z"
        prompt = re.sub(block, "", prompt, count=1) if prompt != asked else prompt
    if start := re.match(r"\s*".join(["", *map(re.escape, "".join(prompt.split()))]), turn):
        turn = turn[start.end() :].removeprefix(prompt.removeprefix(prompt.rstrip()))
    if markers and turn.lstrip().startswith(markers.open):
        turn, is_open = turn.lstrip().removeprefix(markers.open), markers.close in turn
    elif markers:
        is_open = turn.lstrip().startswith(markers.close)
    stops = [*dialect.stop_tokens, SPECIAL_TOKENS["eos_token"]]
    return re.split("|".join(map(re.escape, stops)), turn)[0], is_open


def faults(source: str, dialect: Dialect) -> Iterator[str]:
    for case, (calls, text, thought) in TURNS.items():
        turn = own_turn(source, calls, text, thought)
        written, is_open = completion(source, dialect, turn, thought)
        if not turn or (calls and text and calls[0][0] not in written.partition(text)[2]):
            continue  # the template has no such turn
        parsed = dialect.parse(written, TOOLS, reasoning_open=is_open)
        read = [(call.function.name, json.loads(call.function.arguments)) for call in parsed.tool_calls]
        said = [part for part in (thought, text) if part and part in written]
        if read != calls or [part for part in (parsed.reasoning, parsed.content) if part] != said:
            yield f"{case} is misread: {written!r}"
        elif not dialect.accepts(written, TOOLS, reasoning_open=is_open):
            yield f"{case} is not allowed: {written!r}"


def judge(name: str, source: str) -> tuple[str, str]:
    """The verdict and its reason."""
    label = next((label for pattern, label in LABELS.items() if re.match(pattern, name)), None)
    try:
        detection = detect(source, SPECIAL_TOKENS)
    except RequestError as error:
        return "refused", str(error)
    dialect = detection.dialect
    if label:
        return "right" if dialect.name == label else "wrong", dialect.name
    if own_turn(source, *TURNS["one call"]) or detection.writes_calls:
        fault = next(faults(source, dialect), None) if own_turn(source, *TURNS["one call"]) else "no turn to check"
        return ("wrong", f"{dialect.name}: {fault}") if fault else ("right", dialect.name)
    if "Plans a trip." in render(source) or detection.shows_tools:
        return "wrong" if detection.is_own else "taught", f"{dialect.name}: {detection.reason}"
    return "no format", dialect.name


def templates(project: str) -> dict[str, str]:
    if project == "trl":
        return {name: packages.chat_template(name) for name in packages.chat_template_names()}
    return packages.source_templates(project)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("projects", nargs="*", default=["trl", *packages.SOURCES])
    parser.add_argument("--totals", action="store_true", help="name no template")
    options = parser.parse_args()
    for project in options.projects:
        counts = collections.Counter[str]()
        for source, name in {source: name for name, source in reversed(templates(project).items())}.items():
            verdict, reason = judge(name, source)
            counts[verdict] += 1
            if verdict not in ("right", "no format") and not options.totals:
                print(f"  {name}: {verdict}: {reason}")
        others = ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("wrong", "refused", "taught"))
        total = counts.total() - counts["no format"]
        print(f"{project}: {counts['right']} right of {total} distinct templates with a tool format; {others}")


if __name__ == "__main__":
    main()
