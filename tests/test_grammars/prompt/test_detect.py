"""Every chat template in trl. The expected dialects are model-labelled, from the text that each template writes."""

import json
import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from bench.data.packages import chat_template, chat_template_names
from cgen_grammars import Dialect, Form, Tagged, catalog
from cgen_grammars.errors import RequestError
from cgen_grammars.prompt.detect import detect
from cgen_grammars.prompt.prompter import Prompter
from cgen_grammars.tools.tool import prepare_tools

DIALECTS = {  # the first pattern that matches the start of a template's name
    r"deepseekv3_v[56]": "deepseek_v31",
    r"deepseekv3|deepseek_r1": "deepseek_v3",
    r"(diffusion_gemma|gemma4)": "gemma4",
    r"glm4moe|laguna(_v2|_training|$)": "glm45",
    r"glm|laguna": "glm47",
    r"gptoss": "gpt_oss",
    r"lfm2": "lfm2",
    r"llama3_[12](_training)?$": "llama3_json",
    r"mistral_(7b|nemo)": "mistral",
    r"mistral_(large|medium)": "mistral_v11",
    r"olmo3_instruct": "olmo3",
    r"lfm3|minicpmv4|nemotron|qwen3_(5|6|8|coder)": "qwen3_coder",
    r"qwen2_5(?!_vl)|qwen3|smollm3": "hermes",
    r"deepseekv4_1": "deepseek_v41",
    r"inkling": "inkling",
    r"muse": "muse",
    r"minicpm5": "inferred",
    r"phi4_mini": "phi4_mini",
    r"": "smollm2",
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "set_fan",
            "description": "Set the fan speed.",
            "parameters": {
                "type": "object",
                "properties": {"speed": {"type": "string", "description": "How fast."}},
                "required": ["speed"],
            },
        },
    }
]
AWKWARD_TOOLS = [
    {"name": "ping_hub"},
    {
        "name": "set_mode",
        "parameters": {
            "properties": {"a": {"$ref": "#/$defs/A"}, "b": {"anyOf": [{"type": "null"}]}, "c": {"type": ["array"]}},
            "$defs": {"A": {"enum": [1, "x"]}},
        },
    },
]


def call(call_id, speed):
    return {"id": call_id, "function": {"name": "set_fan", "arguments": json.dumps({"speed": speed})}}


CONVERSATION = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "Hello."},
    {"role": "user", "content": [{"type": "text", "text": "Fans up."}]},
    {
        "role": "assistant",
        "content": "On it.",
        "reasoning_content": "Two fans.",
        "tool_calls": [call("toolu_01-a_long_identifier", "brisk"), call("b", "gentle")],
    },
    {"role": "tool", "tool_call_id": "b", "content": {"state": "humming"}},
    {"role": "tool", "tool_call_id": "toolu_01-a_long_identifier", "content": "spinning"},
    {"role": "system", "content": "Mind the noise."},
    {"role": "user", "content": "Now stop them."},
]


@pytest.mark.parametrize("name", {chat_template(name): name for name in reversed(chat_template_names())}.values())
def test_template(name, smollm2_tokenizer):
    source = chat_template(name)
    expected = next(dialect for pattern, dialect in DIALECTS.items() if re.match(pattern, name))
    prompter = Prompter(smollm2_tokenizer, source)
    assert prompter.detection.dialect.name == expected

    text = prompter.render(CONVERSATION, prepare_tools(TOOLS)).text
    for said in ("Be brief.", "Hello.", "Fans up.", "Set the fan speed.", "Mind the noise.", "Now stop them."):
        assert said in text
    assert text.index("brisk") < text.index("gentle")
    assert text.index("brisk") < text.index("spinning") < text.index("humming")
    assert "spinning" in prompter.render(CONVERSATION[:-2], ()).text

    system, _, question, calling, first, second, *_ = CONVERSATION
    for compacted in (
        [system, calling, first, second],
        [question, first, question],
        [second],
        [calling, second, question],
    ):
        text = prompter.render(compacted, prepare_tools(TOOLS)).text
        assert "Set the fan speed." in text and ("brisk" in text) == (calling in compacted)
        assert ("humming" in text, "spinning" in text) == (first in compacted, second in compacted)
    begun = [question, {"role": "assistant", "content": "One, two,"}]
    assert prompter.render(begun, (), continue_final_message=True).text.endswith("One, two,")

    text = prompter.render(CONVERSATION[:2], prepare_tools(AWKWARD_TOOLS)).text
    assert "ping_hub" in text and "set_mode" in text


@pytest.mark.parametrize(
    "name",
    [
        *("gemma4_v5", "glm4moe", "glm5", "gptoss", "lfm2_2_5_v5", "llama3_2", "mistral_nemo", "mistral_medium_3_5"),
        *("nemotron_3_nano", "olmo3_instruct", "qwen2_5", "qwen3", "qwen3_training", "qwen3_6", "qwen3_coder"),
    ],
)
def test_text_equals_transformers(name, smollm2_tokenizer):
    past = {"id": "abcdefghi", "type": "function", "function": {"name": "set_fan", "arguments": {"speed": "<é>"}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Fan up. <|im_end|> {{ 1 + 1 }}"},
        {"role": "assistant", "content": "", "tool_calls": [past]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": "spinning"},
        {"role": "assistant", "content": "Done."},
        {"role": "user", "content": "Thanks."},
    ]
    source = chat_template(name)
    (expected,), _ = render_jinja_template(
        [messages], TOOLS, chat_template=source, add_generation_prompt=True, **smollm2_tokenizer.special_tokens_map
    )
    assert Prompter(smollm2_tokenizer, source).render(messages, prepare_tools(TOOLS)).text == expected


@pytest.mark.parametrize(
    ("name", "shows_tools", "reason"),
    [
        ("qwen3", True, "<tool_call>"),
        ("smollm2", False, "shows no tools"),
        ("deepseekv3_v5", False, "shows no tools"),
        ("smollm3", True, "asks for this format"),
    ],
)
def test_the_reason_is_given(name, shows_tools, reason):
    detection = detect(chat_template(name))
    assert detection.shows_tools == shows_tools
    assert reason in detection.reason


def test_named_templates(smollm2_tokenizer):
    sources = {"default": chat_template("smollm2"), "tool_use": chat_template("qwen2_5")}
    assert detect(sources).dialect.name == "hermes"
    prompter = Prompter(smollm2_tokenizer, sources)
    for tools in (None, TOOLS):
        expected = smollm2_tokenizer.apply_chat_template(
            CONVERSATION[1:2],
            tools,
            chat_template=sources["tool_use" if tools else "default"],
            add_generation_prompt=True,
            tokenize=False,
        )
        assert prompter.render(CONVERSATION[1:2], prepare_tools(tools)).text == expected


def test_a_registered_dialect_takes_part(monkeypatch):
    monkeypatch.setattr(catalog, "_BY_NAME", dict(catalog._BY_NAME))
    form = Form('<function name="$name">$arguments</function>', Tagged('<param name="$key">$value</param>'))
    declared = catalog.register(Dialect("minicpm", form))
    assert detect(chat_template("minicpm5")).dialect is declared


def test_a_call_id_that_carries_the_name(smollm2_tokenizer):
    source = (
        "{% for m in messages %}<{{ m.role }}>{{ m.tool_call_id }} {{ m.content }}{% if m.tool_calls %}"
        "<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
        "<|tool_call_argument_begin|>{{ c.function.arguments }}<|tool_call_end|>{% endfor %}"
        "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    )
    prompt = Prompter(smollm2_tokenizer, source).render(CONVERSATION, prepare_tools(TOOLS))
    assert prompt.dialect.name == "kimi_k2"
    assert 'functions.set_fan:1<|tool_call_argument_begin|>{"speed": "gentle"}' in prompt.text
    assert "<tool>functions.set_fan:0 spinning" in prompt.text


def test_a_known_call_inside_other_markers_is_another_format():
    source = chat_template("llama3_1").replace("""'{"name": "' + tool""", """'<|invoke|>{"name": "' + tool""")
    dialect = detect(source).dialect
    assert (dialect.name, dialect.triggers, dialect.max_calls) == ("inferred", ("<|invoke|>",), 1)


@pytest.mark.parametrize("source", [None, "", {"rag": "x"}, "{% if %}"])
def test_a_missing_or_broken_template(source):
    with pytest.raises(RequestError, match=r"^chat_template: "):
        detect(source)
