"""Llama 3.1 through the whole engine: a small random FP8 checkpoint with its settings, template and tokenizer."""

import json

import pytest

import cgen
import tiny
from cgen.quantize import quantize
from tiny import FAN, ask, assert_valid, tool

STOPS = [128001, 128008, 128009]
PYTHON_TAG = 128010
ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPE |= {"original_max_position_embeddings": 8192}


@pytest.fixture(scope="module")
def llama(tmp_path_factory, llama3_tokenizer):
    folder = tmp_path_factory.mktemp("llama")
    settings = {"rope_parameters": ROPE, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    tiny.save(folder / "bf16", llama3_tokenizer, **settings)
    generation = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "eos_token_id": STOPS}
    (folder / "bf16" / "generation_config.json").write_text(json.dumps(generation))
    with cgen.Engine(quantize(folder / "bf16", folder / "fp8")) as engine:
        yield engine


def test_a_turn_has_one_valid_json_call(llama):
    assert (llama.dialect.name, llama.max_context) == ("llama3_json", 131072)
    for seed in range(5):
        reply = llama.generate(ask("Fan."), [FAN], tool_choice="required", parallel_tool_calls=False, seed=seed)
        assert (len(reply.tool_calls), reply.finish_reason) == (1, "tool_calls")
        assert '"parameters": ' in reply.text
        assert_valid(reply, [FAN])


def test_sampling_follows_the_generation_config(llama):
    def text(**options):
        return llama.generate(ask("Hi"), max_tokens=12, seed=1, **options).text

    assert text() == text(temperature=0.6, top_p=0.9)
    assert text() not in (text(temperature=0), text(temperature=1), text(top_p=1))


@pytest.mark.parametrize("stop", STOPS)
def test_each_stop_token_ends_the_turn(llama, stop):
    reply = llama.generate(ask("Hi"), logit_bias={stop: 100})
    assert (reply.finish_reason, reply.usage.completion_tokens) == ("stop", 2)  # a reply is never empty


def test_builtin_tools_are_called_after_the_python_tag_and_others_in_json(llama, llama3_tokenizer):
    search = tool("brave_search", query={"type": "string", "enum": ["tides", "rain"]})
    options = {"tools": [search, FAN], "chat_template_kwargs": {"builtin_tools": ["brave_search"]}, "seed": 0}
    bias = {PYTHON_TAG: 100, llama3_tokenizer.convert_tokens_to_ids("br"): 100}  # the weights are random
    reply = llama.generate(ask("Search."), tool_choice="brave_search", logit_bias=bias, **options)
    (call,) = reply.tool_calls
    assert reply.tokens[0].id == PYTHON_TAG
    assert reply.text == f'<|python_tag|>brave_search.call(query="{json.loads(call.function.arguments)["query"]}")'

    messages = [*ask("Search."), reply.message, {"role": "ipython", "content": {"hits": [1, 2]}}]
    history = f'{reply.text}<|eom_id|><|start_header_id|>ipython<|end_header_id|>\n\n{{"hits": [1, 2]}}<|eot_id|>'
    assert history in llama.render(messages, **options).text
    second = llama.generate(messages, tool_choice="set_fan", **options)
    assert json.loads(second.text.removeprefix("<|python_tag|>"))["name"] == "set_fan"


def test_custom_tools_and_template_settings_reach_the_prompt_and_the_grammar(llama, llama3_tokenizer):
    settings = {"custom_tools": [FAN], "tools_in_user_message": False, "date_string": "1 May 2025"}
    expected = llama3_tokenizer.apply_chat_template(ask("Fan."), add_generation_prompt=True, **settings)["input_ids"]
    assert llama.render(ask("Fan."), chat_template_kwargs=settings).token_ids == expected
    reply = llama.generate(
        ask("Fan."), tool_choice="required", parallel_tool_calls=False, chat_template_kwargs=settings
    )
    assert [call.function.name for call in reply.tool_calls] == ["set_fan"]
