import ast
import json
import random
import time
import timeit
from concurrent.futures import Future

import pytest

from cgen_grammars import Constraint, Parser, Turn, Vocabulary, catalog, prepare_tools
from test_grammars.samples import (
    CALL,
    DIALECTS,
    FAMILIES,
    WEATHER,
    calls_of,
    cases,
    markers_of,
    merged,
    read,
    split,
    tool,
)

each_dialect = pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
HERMES = catalog.find("hermes")
TURN = Turn(prepare_tools([WEATHER]))


@each_dialect
def test_a_call_cut_short_is_neither_returned_nor_leaked(dialect):
    calls = [CALL] * (dialect.max_calls or 2)
    text = dialect.render(calls, [WEATHER])
    counts = []
    for cut in range(len(text) + 1):
        events = read(dialect, TURN, [text[:cut]], truncated=True)
        assert not [event for event in events if event[0] in ("text", "call_error")], text[:cut]
        ended = [json.loads(event[1]) for event in events if event[0] == "call_end"]
        assert ended == [CALL["arguments"]] * len(ended)
        counts.append(len(ended))
    assert counts == sorted(counts) and counts[text.index("Cork") + 4] == 0 and counts[-1] == len(calls)


@each_dialect
def test_damaged_text_reads_the_same_in_any_chunks(dialect):
    rng = random.Random(dialect.name)
    vectors = [v for v in cases("vectors") if v["dialect"] == dialect.name]
    samples = [(v["text"], v["tools"]) for v in vectors] + [(dialect.render([CALL], [WEATHER]), [WEATHER])]
    noise = [*markers_of(dialect), *"\"'\\{}[](),:=< \n", "", "", "\\u12", "\\ud800"]
    for _ in range(120):
        text, tools = rng.choice(samples)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(noise) + text[at + rng.choice([0, 0, 1, 5, 99]) :]
        turn = Turn(prepare_tools(tools))
        assert read(dialect, turn, text) == read(dialect, turn, split(text, rng)) == read(dialect, turn, [text]), text


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ('{"city": "a", "city": "b"}', "twice"),
        ('{"city": "a", "days": 1e999}', "out of range"),
        ('{"city": "a", "days": NaN}', "NaN"),
        ('{"city": "a",}', "key"),
        ("{'city': 'a'}", "key"),
        ('{"city": "a\nb"}', "unescaped"),
        ('{"city": "\\ud800"}', "escape"),
        ('{"city": "a", "days": 0}', "minimum"),
        ('{"city": "a", "x": ' + "[" * 5000 + "]" * 5000 + "}", "nested"),
        ('{"city": "a", "days": ' + "9" * 5000 + "}", "digits"),
    ],
    ids=lambda value: value[:30],
)
def test_only_strict_json_passes(arguments, reason):
    text = f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'
    parsed = HERMES.parse(text, [WEATHER])
    assert (parsed.tool_calls, parsed.content) == ([], text)
    assert reason in parsed.errors[0] and "weather" in parsed.errors[0]


def test_spacing_and_the_order_of_the_envelope_are_free():
    text = '<tool_call>{ "arguments":{"city" :"\\u4e0a\\ud83d\\ude42"},\n"name":"weather"}</tool_call> Done.'
    parsed = HERMES.parse(text, [WEATHER])
    assert (parsed.tool_calls[0].function.arguments, parsed.content) == ('{"city": "上🙂"}', "Done.")


@pytest.mark.filterwarnings("ignore:invalid escape")
@pytest.mark.parametrize("literal", [r"'a\x41\101\0é\U0001F642\'\v'", r'"\d+\."', "{'a': [None, True, -1.5e3]}"])
def test_python_literals_mean_what_they_do_to_python(literal):
    parsed = catalog.find("pythonic").parse(f"[f(v={literal})]", [tool({"v": {}})])
    assert calls_of(parsed)[0]["arguments"] == {"v": ast.literal_eval(literal)}


def test_raw_values_take_their_type_from_the_branch_that_fits():
    branches = [tool({"v": {"type": kind}, "kind": {"const": kind}})["parameters"] for kind in ("integer", "string")]
    tools = [{"name": "f", "parameters": {"oneOf": branches}}]
    dialect = catalog.find("glm47")
    for arguments in ({"v": 12, "kind": "integer"}, {"v": "12", "kind": "string"}):
        text = dialect.render([{"name": "f", "arguments": arguments}], tools)
        assert calls_of(dialect.parse(text, tools))[0]["arguments"] == arguments
        assert dialect.accepts(text, tools)


def test_a_closing_tag_inside_a_nested_string_is_data():
    tools, calls = [tool({"v": {"type": "array"}})], [{"name": "f", "arguments": {"v": ["it's </parameter>", 1]}}]
    for dialect in map(catalog.find, ("minimax_m2", "seed_oss")):
        assert calls_of(dialect.parse(dialect.render(calls, tools), tools)) == calls


def test_calls_are_not_read_from_reasoning_or_under_none():
    call = HERMES.render([CALL], [WEATHER])
    assert read(HERMES, TURN, [f"<think>{call}</think>Hi"]) == [["reasoning", call, None], ["text", "Hi", None]]
    assert read(HERMES, Turn(TURN.tools, "none"), [call]) == [["text", call, None]]


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize(
    "dialect", [d for d in DIALECTS if d.reasoning and d.triggers], ids=lambda dialect: dialect.name
)
def test_only_valid_calls_that_end_the_turn_leave_its_reasoning(dialect, closed):
    call, invalid = (dialect.render([CALL | {"arguments": given}], [WEATHER]) for given in (CALL["arguments"], {}))
    end = dialect.reasoning.close + dialect.reasoning.after if closed else ""
    parsed = dialect.parse(f"Say {call}, or so.{call}{end}", [WEATHER], reasoning_open=True)
    assert (calls_of(parsed), parsed.reasoning, parsed.content) == ([CALL], f"Say {call}, or so.", None)
    assert closed or dialect.accepts(f"Hm.{call}", [WEATHER], reasoning_open=True)
    for thought in (f"Hm.{invalid}", f"Hm.{call} Or not."):
        assert read(dialect, Turn(TURN.tools, reasoning="open"), thought + end) == [["reasoning", thought, None]]
    cut = read(dialect, Turn(TURN.tools, reasoning="open"), [f"Hm.{call}{end}"], truncated=True)
    assert cut == [["reasoning", f"Hm.{call}", None]]


@each_dialect
def test_a_continued_answer_begins_in_its_middle(dialect):
    turn = Turn(TURN.tools, reasoning="off", continues=True)
    text = " four, five" + (dialect.answer.close if dialect.answer else "")
    assert read(dialect, turn, text) == [["text", " four, five", None]]
    assert Constraint(Vocabulary.of_bytes(), dialect, turn).accepts(text.encode())


@pytest.mark.parametrize(
    ("name", "text"), [("llama3_json", '{"name": "Ada", "age": 3}'), ("pythonic", "[see this](link) and [1]")]
)
def test_an_answer_may_begin_as_an_unmarked_call_does(name, text):
    parsed = catalog.find(name).parse(text, [WEATHER])
    assert (parsed.content, parsed.errors) == (text, [])


def test_a_json_answer_is_checked_and_may_hold_markers():
    turn = Turn(TURN.tools, answer_schema={"type": "object", "not": {"required": ["bad"]}})
    answer = '{"a": "\\"<tool_call>"}'
    assert read(HERMES, turn, answer) == [["text", answer, None]]
    kind, reason, index = read(HERMES, turn, '{"bad": 1}')[-1]
    assert (kind, index) == ("call_error", None) and "response_format" in reason and "'not'" in reason
    assert read(HERMES, turn, [HERMES.render([CALL])])[-1][0] == "call_end"


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize(("values", "num_checks"), [([2, "x"], 3), ([], 1)])
def test_checks_that_run_elsewhere_give_the_same_events(values, num_checks, truncated):
    dialect, tools = catalog.find("glm47"), [tool({"v": {"type": ["integer", "string"], "maximum": 5}})]
    turn = Turn(prepare_tools(tools), answer_schema={"type": "array"})
    text = dialect.render([{"name": "f", "arguments": {"v": v}} for v in values], tools) if values else "{}"
    checks = []
    parser = Parser(dialect, turn, submit=lambda check: checks.append(check) or Future())
    events = parser.feed(text) + parser.finish(truncated)
    while parser.pending:
        assert parser.resume() == []
        parser.pending.set_result(checks[-1]())
        events += parser.resume()
    assert merged(events) == read(dialect, turn, [text], truncated)
    assert len(checks) == (0 if truncated and not values else num_checks)


@pytest.mark.parametrize("name", FAMILIES)
def test_time_is_linear_in_the_text(name):
    dialect = catalog.find(name)

    def seconds(size):
        call = dialect.render([{"name": "weather", "arguments": {"city": "a <b> " * size}}], [WEATHER])
        text = " " * (4 * size) + call + " <a" * size
        chunks = [text[at : at + 8] for at in range(0, len(text), 8)]

        def parse():
            parser = Parser(dialect, TURN)
            assert sum(event.kind == "call_end" for chunk in chunks for event in parser.feed(chunk)) == 1

        return min(timeit.repeat(parse, timer=time.thread_time, number=1, repeat=2))  # with no garbage collection

    assert seconds(16_000) < 30 * seconds(2_000)  # 8 if linear, 64 if quadratic
