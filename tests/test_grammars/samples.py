"""Cases, random schemas and random walks, shared by the grammar tests."""

import json
import random
import re
from pathlib import Path

import jsonschema
import numpy as np

from cgen_grammars import Constraint, Parser, Turn, catalog, prepare_tools

DIALECTS = [catalog.find(name) for name in catalog.names()]
FAMILIES = ["hermes", "granite", "kimi_k2", "qwen3_coder", "seed_oss", "deepseek_v32", "glm47"]
FAMILIES += ["llama4_pythonic", "lfm2", "gemma4", "gpt_oss", "minimax_m3"]


def cases(name):
    lines = (Path(__file__).parents[1] / "cases" / f"{name}.jsonl").read_text(encoding="utf-8").split("\n")
    return [json.loads(line) for line in lines if line]


def tool(properties, name="f", **keywords):
    """A tool that requires all of its properties, unless told otherwise."""
    schema = {"type": "object", "properties": properties, "required": list(properties), **keywords}
    return {"name": name, "parameters": schema}


WEATHER = tool({"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1}}, "weather", required=["city"])
CALL = {"name": "weather", "arguments": {"city": "Cork"}}


def calls_of(parsed):
    return [{"name": c.function.name, "arguments": json.loads(c.function.arguments)} for c in parsed.tool_calls]


def merged(events):
    """Events with neighbouring pieces joined, which is all that chunking may change."""
    result = []
    for event in events:
        if result and result[-1][0] == event.kind and event.kind in ("text", "reasoning", "arguments"):
            result[-1][1] += event.text
        else:
            result.append([event.kind, event.text, event.call_index])
    return result


def read(dialect, turn, chunks, truncated=False):
    parser = Parser(dialect, turn)
    return merged([event for chunk in chunks for event in parser.feed(chunk)] + parser.finish(truncated))


def split(text, rng):
    cuts = sorted(rng.sample(range(len(text) + 1), min(len(text), rng.randint(1, 12))))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def markers_of(dialect):
    return sorted({marker for text in dialect.texts for marker in re.findall(r"<[^<>\s$]+>|\[[A-Z_/]+\]", text)})


def allowed(constraint, vocabulary):
    mask = np.zeros(vocabulary.num_mask_words, np.int32)
    constraint.fill_mask(mask)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def walk(vocabulary, dialect, turn, rng, max_steps=400):
    """Tokens drawn under the mask, or None if the turn did not end. Markers and closers are favoured."""
    closers = re.findall(r"\$value([^\0]+)|(\S+/)\$key", "\0".join(dialect.texts))
    hints = [
        *markers_of(dialect),
        *map("".join, closers),
        "\n</parameter>",
        "</｜DSML｜parameter>",
        "functools",
        *"\"\"''}}]]),\\",
    ]
    hints = [vocabulary.mask_tokenizer(dialect.texts).tokenize_str(hint) for hint in hints]
    constraint = Constraint(vocabulary, dialect, turn)
    tokens = []
    for _ in range(max_steps):
        step = constraint.forced_tokens()
        if not step:
            options = allowed(constraint, vocabulary)
            others = [token for token in options if token not in vocabulary.stop_ids]
            assert constraint.is_complete == (not others)
            if not others or (len(others) < len(options) and rng.random() < 0.15):
                return tokens
            fitting = [hint for hint in hints if hint[0] in others and constraint.num_allowed(hint) == len(hint)]
            step = rng.choice(fitting) if fitting and rng.random() < 0.5 else [rng.choice(others)]
        constraint.advance(step)
        tokens += step
    return None


def events_of(vocabulary, dialect, turn, tokens):
    parser = Parser(dialect, turn, vocabulary)
    return merged([event for token in tokens for event in parser.feed_token(token)] + parser.finish())


def checked_walks(dialect, vocabularies, rng):
    """One random turn in each vocabulary, which must parse and validate. Gives the number of calls."""
    num_calls = 0
    for vocabulary in vocabularies:
        schemas = {name: random_schema(rng)[0] for name in ("get", "get.all")}
        turn = Turn(
            prepare_tools([{"name": name, "parameters": schema} for name, schema in schemas.items()]),
            rng.choice(["required", "required", "auto", "auto", "none"]),
            parallel=rng.random() < 0.7,
            answer_schema=random_schema(rng)[0] if rng.random() < 0.25 else None,
            reasoning=rng.choice(["optional", "open", "off"]),
        )
        if (tokens := walk(vocabulary, dialect, turn, rng)) is None:
            continue
        text = b"".join(map(vocabulary.token_bytes, tokens)).decode()
        events = events_of(vocabulary, dialect, turn, tokens)
        assert events == read(dialect, turn, [text])
        assert not [event for event in events if event[0] == "call_error"], text
        names, calls, answer = ([e[1] for e in events if e[0] == kind] for kind in ("call_start", "call_end", "text"))
        for name, arguments in zip(names, calls, strict=True):
            jsonschema.validate(json.loads(arguments), schemas[name])
        if turn.choice == "required":
            assert calls and not answer, text
        elif turn.answer_schema and not calls:
            jsonschema.validate(json.loads("".join(answer)), turn.answer_schema)
        assert len(calls) <= (0 if turn.choice == "none" else len(tokens) if turn.parallel else 1)
        num_calls += len(calls)
    return num_calls


KEYS = ["a", "ab", "name", "from", "page[size]", "sort by", "größe", "$ref"]
STRINGS = ["", "x", " a\n", "it's", 'say "hi"', "C:\\new", "007", "true", "日本🙂", "</tool_call>", "}])", "\x1b\t"]


def random_schema(rng: random.Random, depth=0):
    """A schema that the mask enforces whole, and a function that gives a valid value."""
    kind = rng.choice(["string", "bounded", "pattern", "enum", "integer", "number", "flag", "array", "object", "union"])
    if depth == 0 or (kind == "object" and depth < 3):
        members = {key: random_schema(rng, depth + 1) for key in rng.sample(KEYS, rng.randint(0, 4))}
        required = [key for key in members if rng.random() < 0.6]

        def make():
            keys = [key for key in rng.sample(list(members), len(members)) if key in required or rng.random() < 0.5]
            return {key: members[key][1]() for key in keys}

        return {"type": "object", "properties": {k: s for k, (s, _) in members.items()}, "required": required}, make
    if kind == "array" and depth < 3:
        (item, make), least = random_schema(rng, depth + 1), rng.randint(0, 2)
        schema = {"type": "array", "items": item, "minItems": least, "maxItems": 3}
        return schema, lambda: [make() for _ in range(rng.randint(least, 3))]
    if kind == "union":
        inner, make = random_schema(rng, depth + 1)
        return {"anyOf": [inner, {"type": "null"}]}, lambda: rng.choice([make(), None])
    low = rng.randint(-120, 120)
    words = rng.sample(STRINGS, 3)
    schema, values = {
        "bounded": ({"type": "string", "maxLength": 4}, [s for s in STRINGS if len(s) <= 4]),
        "pattern": ({"type": "string", "pattern": r"^[a-c'\\]{2}-\d+$"}, ["ab-1", "'\\-20"]),
        "enum": ({"enum": [*words, low]}, [*words, low]),
        "integer": ({"type": "integer", "minimum": low, "exclusiveMaximum": low + 37}, [low, low + 36]),
        "number": ({"type": "number", "exclusiveMinimum": low / 8, "maximum": 99.5}, [low / 8 + 0.125, 99.5, 20]),
        "flag": ({"type": "boolean"}, [True, False]),
    }.get(kind, ({"type": "string"}, STRINGS))
    return schema, lambda: rng.choice(values)
