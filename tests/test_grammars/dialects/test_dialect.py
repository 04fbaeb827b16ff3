import json
import random
import re
import subprocess
import sys

import pytest

from cgen_grammars import Dialect, Form, Markers, RequestError, Tagged, Turn, catalog, prepare_tools
from test_grammars.samples import CALL, DIALECTS, WEATHER, calls_of, cases, random_schema, read, split, tool

each_dialect = pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)


@pytest.mark.parametrize("vector", cases("vectors"), ids=lambda vector: vector["id"])
def test_vector(vector):
    dialect, text, is_open = catalog.find(vector["dialect"]), vector["text"], vector["reasoning_open"]
    parsed = dialect.parse(text, vector["tools"], reasoning_open=is_open)
    assert (calls_of(parsed), parsed.content, parsed.reasoning) == (
        vector["calls"],
        vector["content"],
        vector["reasoning"],
    )
    assert not parsed.errors
    assert vector["stop"] in dialect.stop_tokens

    turn = Turn(prepare_tools(vector["tools"]), reasoning="open" if is_open else "optional")
    whole = read(dialect, turn, [text])
    assert read(dialect, turn, text) == read(dialect, turn, split(text, random.Random(0))) == whole
    assert [e[1] for e in whole if e[0] == "arguments"] == [e[1] for e in whole if e[0] == "call_end"]

    if "variant_" not in vector["id"]:
        assert dialect.accepts(text, vector["tools"], reasoning_open=is_open)
    # gemma4's template sorts keys, and qwen3_coder has two spellings.
    if not re.search("variant_|gemma4|scalars_json", vector["id"]):
        without_ids = re.compile(r'"id": "\w{9}"').sub
        assert without_ids("", dialect.render(vector["calls"], vector["tools"])) in without_ids("", text)


@pytest.mark.parametrize("variant", cases("variants"), ids=lambda variant: variant["id"])
def test_what_models_really_write(variant):
    dialect, text, tools = catalog.find(variant["dialect"]), variant["text"], variant["tools"]
    parsed = dialect.parse(text, tools)
    assert [calls_of(parsed), parsed.content, parsed.reasoning] == [
        variant[k] for k in ("calls", "content", "reasoning")
    ]
    assert dialect.accepts(text, tools)
    turn = Turn(prepare_tools(tools))
    assert read(dialect, turn, text) == read(dialect, turn, [text])


@each_dialect
def test_rendered_calls_are_accepted_and_read_back(dialect):
    rng = random.Random(dialect.name)
    num_spelled = 0
    for _ in range(40):
        schema, make = random_schema(rng)
        tools = prepare_tools([{"name": "fs.read-all", "parameters": schema}, WEATHER])
        calls = [{"name": "fs.read-all", "arguments": make()} for _ in range(dialect.max_calls or 2)]
        try:
            text = dialect.render(calls, tools)
        except RequestError:
            continue
        num_spelled += 1
        assert json.dumps(calls_of(dialect.parse(text, tools))) == json.dumps(calls)
        assert dialect.accepts(text, tools), (schema, text)
    assert num_spelled >= (8 if dialect.name == "llama3_builtin" else 34)


@each_dialect
def test_bad_calls_stay_in_content(dialect):
    for call, reason in [({"name": "invented", "arguments": {}}, "invented"), ({**CALL, "arguments": {}}, "required")]:
        text = dialect.render([call], [WEATHER])
        parsed = dialect.parse(text, [WEATHER])
        assert (parsed.tool_calls, parsed.content) == ([], text.strip())
        assert len(parsed.errors) == 1 and reason in parsed.errors[0]
        assert not dialect.accepts(text, [WEATHER])


@each_dialect
def test_good_calls_beside_a_bad_one_are_kept(dialect):
    if dialect.max_calls:
        with pytest.raises(RequestError, match="one call a turn"):
            dialect.render([CALL, CALL], [WEATHER])
        return
    parsed = dialect.parse(dialect.render([CALL, {"name": "invented", "arguments": {"a": 1}}, CALL]), [WEATHER])
    assert calls_of(parsed) == [CALL, CALL]
    assert "invented" in parsed.content and "Cork" not in parsed.content
    assert len({call.id for call in parsed.tool_calls}) == 2


@each_dialect
def test_names_are_taken_literally(dialect):
    names = ["a", "a.b", "a.b-c", "a b", "天气", "a:1", "a$name"]
    tools = [tool({}, name) for name in names]
    for name in names:
        text = dialect.render([{"name": name, "arguments": {}}], tools)
        assert calls_of(dialect.parse(text, tools)) == [{"name": name, "arguments": {}}]
        assert dialect.accepts(text, tools), text


@pytest.mark.parametrize(
    ("name", "schema", "value"),
    [
        ("glm47", {"type": "string"}, "a</arg_value>b"),
        ("qwen3_coder", {"type": ["string", "null"]}, "null"),
        ("qwen3_coder", {"type": "string"}, 5),
        ("gemma4", {"type": "string"}, 'a<|"|>b'),
        ("llama3_builtin", {"type": "string"}, 'say "hi"'),
        ("llama3_builtin", {"type": "integer"}, 5),
        ("hermes", {"type": "number"}, float("nan")),
        ("hermes", {}, {1, 2}),
    ],
)
def test_a_value_that_cannot_be_spelled_is_refused(name, schema, value):
    with pytest.raises(RequestError, match="cannot spell"):
        catalog.find(name).render([{"name": "f", "arguments": {"v": value}}], [tool({"v": schema})])


def test_a_declared_dialect_is_complete(monkeypatch):
    monkeypatch.setattr(catalog, "_BY_NAME", dict(catalog._BY_NAME))
    form = Form("<run $name>$arguments</run>", Tagged("<arg $key>$value</arg>"), open="<plan>", close="</plan>")
    catalog.register(Dialect("mine", form, reasoning=Markers("<hm>", "</hm>"), aliases=("ours",)))
    dialect = catalog.find("ours")
    text = "<hm>Rain?</hm>Looking.<plan><run weather><arg city>Cork</arg></run></plan>"
    parsed = dialect.parse(text, [WEATHER])
    assert (parsed.reasoning, parsed.content, calls_of(parsed)) == ("Rain?", "Looking.", [CALL])
    assert dialect.accepts(text, [WEATHER]) and text.endswith(dialect.render([CALL], [WEATHER]))
    assert "mine" in catalog.names() and "ours" not in catalog.names()
    with pytest.raises(RequestError, match="taken"):
        catalog.register(Dialect("hermes", form))


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Form("<call>$name</call>"), r"\$arguments"),
        (lambda: Form("$name$arguments"), "text before"),
        (lambda: Tagged("$key=$value"), "text before"),
        (lambda: Dialect("x", Form("<c>$name$arguments"), stop_tokens="</s>"), "tuple"),
        (lambda: catalog.find("qwen"), "hermes"),
    ],
)
def test_bad_declarations_are_refused(declare, message):
    with pytest.raises(RequestError, match=message):
        declare()


def test_dialects_need_neither_torch_nor_transformers():
    code = (
        "import sys; from cgen_grammars import catalog; assert catalog.find('openai').accepts('<|channel|>final"
        "<|message|>Hi', []); assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
