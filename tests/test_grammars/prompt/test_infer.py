"""Dialects learnt from templates, held to the turns that transformers renders with them."""

import copy
import pickle
import random

import pytest

import cgen_grammars
from bench import census
from bench.data.packages import chat_template
from cgen_grammars import Constraint, Prompter, RequestError, Turn, Vocabulary, catalog, detect, prepare_tools
from test_grammars.samples import CALL, WEATHER, calls_of, checked_walks

BYTES = Vocabulary.of_bytes()
USER = {"role": "user", "content": "Rain?"}
TOOLS = prepare_tools([WEATHER])
ONE_OF_EACH = """deepseekv3 deepseekv3_v5 deepseekv4_1_flash gemma4 gemma4_v5 glm4moe glm5 gptoss inkling laguna
lfm2_2_5 lfm3 llama3_1 minicpm5 mistral_7b_v0_3 mistral_medium_3_5 muse_spark nemotron_3_nano olmo3_instruct
qwen3 qwen3_6 qwen3_coder_v2"""


def template(call, opener="", closer=""):
    """A template in which `call` writes the call `c`."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% if m.tool_calls %}"
        f"{opener}{{% for t in m.tool_calls %}}{{% set c = t.function %}}{call}{{% endfor %}}{closer}"
        "{% endif %}<|done|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


def each_argument(text):
    return "<run {{ c.name }}>{% for k, v in c.arguments.items() %}" + text + "{% endfor %}</run>"


RAW = "{{ v if v is string else v | tojson }}"
TYPE = "{{ 'text' if v is string else 'flag' if v is boolean else 'amount' if v is number else 'data' }}"
ELEMENT = (
    "{% macro e(k, v) %}<x:{{ k }}>{% if v is mapping %}{% for a, b in v.items() %}{{ e(a, b) }}{% endfor %}"
    "{% elif v is sequence and v is not string %}{% for b in v %}{{ e('li', b) }}{% endfor %}"
    "{% else %}" + RAW + "{% endif %}</x:{{ k }}>{% endmacro %}"
)
MADE_UP = {
    "typed": template(each_argument("<arg {{ k }}| as=" + TYPE + ">" + RAW + "</arg>")),
    "nested": ELEMENT + template(each_argument("{{ e(k, v) }}"), "<plan>", "</plan>"),
    "counted": template("<|go|>{{ loop.index }}:{{ c.name }}:{{ t.id }}{{ c.arguments | tojson }}<|went|>"),
    "name last": template('<go>{"with": {{ c.arguments | tojson }}, "do": "{{ c.name }}"}</go>'),
    "own list": "{% set seen = [] %}{{ seen.append(1) or '' }}"
    + template("<go {{ c.name }}>{{ c.arguments | tojson }}"),
}


@pytest.mark.parametrize("name", [*ONE_OF_EACH.split(), *MADE_UP])
def test_a_format_is_learnt_with_no_dialect_to_go_by(name, monkeypatch):
    source = MADE_UP.get(name) or chat_template(name)
    assert not list(census.faults(source, detect(source, census.SPECIAL_TOKENS).dialect))
    monkeypatch.setattr(catalog, "_BY_NAME", {"smollm2": catalog.find("smollm2")})
    detection = detect(source, census.SPECIAL_TOKENS)
    dialect = detection.dialect
    assert detection.is_inferred and not list(census.faults(source, dialect))
    assert checked_walks(dialect, [BYTES] * 10, random.Random(name))
    assert eval(dialect.as_python(), vars(cgen_grammars)) == dialect == pickle.loads(pickle.dumps(detection)).dialect


def test_a_model_is_held_to_its_own_spelling():
    def forced_after_a_call(name, space):
        dialect = detect(chat_template(name)).dialect
        constraint = Constraint(BYTES, dialect, Turn(TOOLS, "required", reasoning="off"))
        constraint.advance((dialect.render([CALL], TOOLS).rstrip() + space).encode())
        return constraint.may_stop, bytes(constraint.forced_tokens())[:11]

    assert forced_after_a_call("nemotron_3_nano", "\n") == (True, b"")
    assert forced_after_a_call("qwen3_6", "\n") == forced_after_a_call("qwen3", "\n") == (False, b"<tool_call>")


def test_a_string_in_its_wrapper_is_read_without_it():
    source, call = chat_template("minicpm5"), ("plan_trip", {"note": "a </param>\n& b"})
    dialect = detect(source).dialect
    text, _ = census.completion(source, dialect, census.own_turn(source, [call], "", ""), "")
    text = text[text.index("<function") :]
    assert "CDATA" in text and dialect.accepts(text, census.TOOLS)
    assert calls_of(dialect.parse(text, census.TOOLS)) == [{"name": call[0], "arguments": call[1]}]


@pytest.mark.parametrize("written", ["{{ k }}={{ v }}, ", '{{ k }}="{{ v }}", ', "{{ k }}={{ v | tojson }}"])
def test_a_known_format_may_be_written_carelessly(written):
    call = "{{ c.name }}({% for k, v in c.arguments.items() %}" + written + "{% endfor %})"
    assert detect(template(call, "[", "]")).dialect.name == "llama4_pythonic"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (template(each_argument("<arg {{ k }}>{{ v | string | e }}</arg>")), "no format that cgen can learn"),
        (template("{{ c.name }}:{% for v in c.arguments.values() %} {{ v }}{% endfor %}"), "no format"),
        (template("{{ raise_exception('Not today.') }}"), "fails on a probe.*Not today"),
    ],
)
def test_what_cannot_be_learnt_is_refused(source, message, smollm2_tokenizer):
    with pytest.raises(RequestError, match=message):
        detect(source)
    assert "<tool_call>" in Prompter(smollm2_tokenizer, source, catalog.find("hermes")).render([USER], TOOLS).text


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{% set c", "{{ raise_exception('Too short.') if t.id | length < 9 else '' }}{% set c"),
        ("if m.tool_calls", "if m.tool_calls and not m.content"),
        ("{{ m.content }}", "{{ m.content | tojson if m.role == 'tool' and m.content is string else '' }}"
         "{{ m.content if m.role != 'tool' else '' }}"),
    ],
)  # fmt: skip
def test_a_history_is_reshaped_where_a_template_would_lose_it(old, new, smollm2_tokenizer):
    source = template("<go {{ c.name }}>{{ c.arguments | tojson }}").replace(old, new)
    calling = {"role": "assistant", "content": "Wait.", "tool_calls": [CALL | {"id": "a"}]}
    history = [USER, calling, {"role": "tool", "tool_call_id": "a", "content": {"sky": "wet"}}]
    text = Prompter(smollm2_tokenizer, source).render(history, TOOLS).text
    assert "Cork" in text and "wet" in text


def test_a_template_without_calls_keeps_its_tool_list(smollm2_tokenizer):
    source = template("").replace("{{ tools | tojson }}", "Mine: {{ tools | tojson }}")
    text = Prompter(smollm2_tokenizer, source).render([USER], TOOLS).text
    assert text.startswith("Mine: [{") and text.count("weather") == 1 and "<tool_call>[{" in text
    assert detect(source, added_tokens={"<|tool_call|>", "<|end|>"}).dialect.name == "granite"
    phi = Prompter(smollm2_tokenizer, chat_template("phi4_mini")).render([USER], TOOLS)
    assert '<|tool|>[{"name": "weather"' in phi.text and phi.dialect.render([CALL]).endswith("<|/tool_call|>")
    history = [USER, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "Wet."}]
    text = Prompter(smollm2_tokenizer, chat_template("lfm2")).render(history, TOOLS).text
    assert "<|tool_call_start|>[weather(city='Cork')]" in text and "<|tool_response_start|>Wet." in text


def test_a_response_template_tells_the_format(smollm2_tokenizer):
    tokenizer = copy.deepcopy(smollm2_tokenizer)
    calls = {
        "open_pattern": r"<do\s+(?P<name>[^>]+)>",
        "close_pattern": r"</do>\s*",
        "content": "json",
        "repeats": True,
    }
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": calls, "content": {}}
    tokenizer.response_template = {"start_anchor": "<|assistant|>", "fields": fields}
    prompt = Prompter(tokenizer, template("")).render([USER], TOOLS)
    text = "<hm>Look.</hm>" + prompt.dialect.render([CALL])
    theirs, ours = tokenizer.parse_response(text, prefix=prompt.text), prompt.dialect.parse(text, TOOLS)
    assert [call["function"] for call in theirs["tool_calls"]] == calls_of(ours) == [CALL]
    assert theirs["thinking"] == ours.reasoning == "Look."


@pytest.mark.parametrize(
    ("name", "tokens", "ending"),
    [
        ("deepseek_v32", [], "\n\n<function_results>\n<result>Wet.</result>\n</function_results>\n\n</think>"),
        ("deepseek_v4", ["<｜latest_reminder｜>"], "<｜User｜><tool_result>Wet.</tool_result><｜Assistant｜><think>"),
    ],
)
def test_deepseek_needs_no_template(name, tokens, ending, smollm2_tokenizer):
    tokenizer = copy.deepcopy(smollm2_tokenizer)
    tokenizer.chat_template = None
    tokenizer.add_tokens(["｜DSML｜", *tokens])
    history = [USER, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "Wet."}]
    prompt = Prompter(tokenizer).render(history, TOOLS)
    assert prompt.dialect.name == name and '"days"' in prompt.text
    assert prompt.text.endswith(f"</think>{catalog.find(name).render([CALL])}<｜end▁of▁sentence｜>{ending}")


def test_a_detection_is_remembered_by_what_it_depends_on(smollm2_tokenizer):
    kept = {}

    def remember(key, build):
        return pickle.loads(kept.get(repr(key)) or kept.setdefault(repr(key), pickle.dumps(build())))

    cases = [("qwen3_coder", None), ("qwen3_coder", None), ("qwen3_coder", catalog.find("hermes")), ("glm5", None)]
    found = [Prompter(smollm2_tokenizer, chat_template(name), given, remember).detection for name, given in cases]
    assert [each.dialect.name for each in found] == ["qwen3_coder", "qwen3_coder", "hermes", "glm47"] and len(kept) == 3
