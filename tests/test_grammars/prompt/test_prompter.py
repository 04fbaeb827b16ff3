import copy
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bench.data.packages import chat_template
from cgen_grammars import catalog
from cgen_grammars.errors import RequestError
from cgen_grammars.prompt.control_tokens import _View
from cgen_grammars.prompt.prompter import Prompter
from cgen_grammars.tools.tool import prepare_tools

CASES = [json.loads(line) for line in (Path(__file__).parents[2] / "cases/requests.jsonl").read_bytes().splitlines()]
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Is it raining in 上海?"}


def tool(name="weather", description="The weather.", key="city"):
    parameters = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def calling(*calls):
    entries = [
        {"id": f"call{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": entries}


def result(content, call_id="call0"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


TOOLS = prepare_tools([tool()])
CALL = calling(("weather", {"city": "Oslo"}))


def reference_ids(tokenizer, messages, tools=None, **kwargs):
    return tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, return_dict=False, **kwargs)


@pytest.fixture(scope="module")
def llama(llama3_tokenizer):
    return Prompter(llama3_tokenizer)


@pytest.fixture(scope="module")
def smollm2(smollm2_tokenizer):
    return Prompter(smollm2_tokenizer)


@pytest.fixture(scope="module")
def qwen_like_tokenizer(smollm2_tokenizer):
    """Qwen's markers are added tokens that are not flagged as special."""
    tokenizer = copy.deepcopy(smollm2_tokenizer)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    return tokenizer


@pytest.mark.parametrize(
    "kwargs", [{}, {"tools_in_user_message": False}, {"date_string": "1 May 2030"}, {"builtin_tools": ["brave_search"]}]
)
@pytest.mark.parametrize("content", ["Rain.", {"rain": True, "città": None}, [1, {"a": "b"}], 4.5])
@pytest.mark.parametrize("answer", [result(""), {"role": "ipython"}])
def test_llama_ids_equal_transformers(llama, llama3_tokenizer, kwargs, content, answer):
    messages = [SYSTEM, USER, CALL, answer | {"content": content}]
    prompt = llama.render(messages, TOOLS, template_kwargs=kwargs)
    assert prompt.token_ids == reference_ids(llama3_tokenizer, messages, [tool()], **kwargs)
    assert prompt.text == llama3_tokenizer.decode(prompt.token_ids)
    assert prompt.dialect.name == ("llama3_builtin" if "builtin_tools" in kwargs else "llama3_json")
    assert prompt.reasoning == "off"


def test_llama_custom_tools_join_the_given_ones(llama, llama3_tokenizer):
    prompt = llama.render([USER], TOOLS, template_kwargs={"custom_tools": [tool(), tool("clock")]})
    assert [given.name for given in prompt.tools] == ["weather", "clock"]
    assert prompt.token_ids == reference_ids(llama3_tokenizer, [USER], custom_tools=[tool(), tool("clock")])


def test_llama_builtin_tools(llama, llama3_tokenizer):
    kwargs = {"builtin_tools": ["brave_search", "wolfram_alpha", "code_interpreter"]}
    messages = [USER, calling(("brave_search", {"query": "rain"})), result("Yes.")]
    prompt = llama.render(messages, (), template_kwargs=kwargs)
    assert prompt.token_ids == reference_ids(llama3_tokenizer, messages, **kwargs)
    assert {128008, 128010} <= set(prompt.token_ids)
    assert prompt.builtin_tools == set(kwargs["builtin_tools"])
    assert [given.parameters["required"] for given in prompt.tools] == [["query"], ["query"], ["code"]]


def test_llama_with_the_builtin_dialect_given(llama3_tokenizer):
    search = tool("brave_search", key="query")
    prompter = Prompter(llama3_tokenizer, dialect=catalog.find("llama3_builtin"))
    prompt = prompter.render([USER], prepare_tools([tool(), search]))
    assert prompt.builtin_tools == {"brave_search"}
    assert prompt.token_ids == reference_ids(llama3_tokenizer, [USER], [tool(), search], builtin_tools=["brave_search"])


def test_builtin_tools_mean_nothing_to_a_template_without_them(llama3_tokenizer):
    prompter = Prompter(llama3_tokenizer, chat_template("llama3_2"))
    prompt = prompter.render([USER], TOOLS, template_kwargs={"builtin_tools": ["brave_search"]})
    assert (prompt.dialect.name, prompt.tools, prompt.builtin_tools) == ("llama3_json", TOOLS, frozenset())


def test_llama_splits_a_turn_with_several_calls(llama, llama3_tokenizer):
    oslo, rome = ("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})
    together = [USER, calling(oslo, rome), result("Sun.", "call1"), result("Rain.")]
    apart = [USER, calling(oslo), result("Rain."), calling(rome), result("Sun.")]
    assert llama.render(together, TOOLS).token_ids == reference_ids(llama3_tokenizer, apart, [tool()])


def test_none_shows_no_tools(llama, llama3_tokenizer, smollm2, smollm2_tokenizer):
    kwargs = {"builtin_tools": ["brave_search"], "custom_tools": [tool("clock")]}
    for prompter, tokenizer in ((llama, llama3_tokenizer), (smollm2, smollm2_tokenizer)):
        prompt = prompter.render([USER], TOOLS, tool_choice="none", template_kwargs=kwargs)
        assert prompt.token_ids == reference_ids(tokenizer, [USER])


@pytest.mark.parametrize("name", catalog.names())
@pytest.mark.parametrize("template", ["smollm2", "qwen2_5"])
def test_any_dialect_with_any_template(smollm2_tokenizer, template, name):
    dialect = catalog.find(name)
    prompter = Prompter(smollm2_tokenizer, chat_template(template), dialect)
    prompt = prompter.render([SYSTEM, USER, CALL, result("Drizzle.")], TOOLS)
    assert prompt.dialect is prompter.detection.dialect is dialect
    assert "given" in prompter.detection.reason
    assert prompt.text.startswith("<|im_start|>system\nBe brief.")
    assert json.dumps(tool()) in prompt.text
    past_call = dialect.render([{"name": "weather", "arguments": {"city": "Oslo"}}], TOOLS)
    assert prompt.text.index(past_call.strip()) < prompt.text.index("Drizzle.")
    assert ("<tool_call>" in prompt.text) == ("<tool_call>" in past_call)
    assert prompt.token_ids == smollm2_tokenizer.encode(prompt.text, add_special_tokens=False)


@pytest.mark.parametrize("name", ["qwen3_coder", "llama3_builtin", "gemma4"])
def test_a_past_call_that_the_dialect_cannot_spell_is_still_shown(smollm2_tokenizer, name):
    call = calling(("gone", {"zip": "10115", "days": 3, "note": '\n</parameter>\n<|"|>'}))
    text = Prompter(smollm2_tokenizer, dialect=catalog.find(name)).render([USER, call, result("Ok.")], ()).text
    assert json.dumps(call["tool_calls"][0]["function"]["arguments"]) in text


def test_a_template_error_quotes_the_request_as_typed(smollm2_tokenizer):
    prompter = Prompter(smollm2_tokenizer, chat_template("qwen3_8"))
    with pytest.raises(RequestError, match=r"reasoning effort <\|im_end\|>"):
        prompter.render([USER], (), reasoning_effort="<|im_end|>")


@pytest.mark.parametrize("last", [[], [result("Rain")], [result({"sky": "Rain"})], [result("Dry"), USER]])
def test_the_answer_schema_is_shown_after_all_that_may_be_cached(smollm2, llama, last):
    schema = {"type": "object", "required": ["verdict"]}
    for prompter in (smollm2, llama):
        earlier = prompter.render([SYSTEM, USER, CALL, result("Fog")], TOOLS)
        messages = [SYSTEM, USER, CALL, result("Fog"), CALL, *last]
        prompt = prompter.render(messages, TOOLS, answer_schema=schema)
        assert prompt.token_ids[: len(earlier.token_ids) - 1] == earlier.token_ids[:-1]
        assert "verdict" in prompt.text and (len(last) != 1 or prompt.text.index("Rain") < prompt.text.index("verdict"))
        assert '{"type": "object"}' not in prompter.render(messages, (), answer_schema={"type": "object"}).text


def test_a_final_message_is_continued_as_by_transformers(llama, llama3_tokenizer):
    messages = [USER, {"role": "assistant", "content": "It is, and"}]
    prompt = llama.render(messages, TOOLS, continue_final_message=True)
    expected = llama3_tokenizer.apply_chat_template(messages, [tool()], continue_final_message=True, return_dict=False)
    assert (prompt.token_ids, prompt.continues, prompt.reasoning) == (expected, True, "off")
    for given, options in [([USER], {}), ([USER, CALL], {}), (messages, {"tool_choice": "required"})]:
        with pytest.raises(RequestError, match=r"^continue_final_message: "):
            llama.render(given, TOOLS, continue_final_message=True, **options)


def request_holding(text):
    """A request with `text` in every place that a caller fills."""
    call = calling(("weather", {"city": text, text: [text]})) | {"content": text, "reasoning_content": text}
    messages = [SYSTEM | {"content": text}, USER | {"content": text, "name": text}, call, result({text: text})]
    messages += [calling((text, {})), result(text), USER | {"content": [{"type": "text", "text": text}]}]
    tools = prepare_tools([tool(), tool(text, text, text)])
    options = {"template_kwargs": {"date_string": text}, "answer_schema": {"const": text}}
    return {"messages": messages, "tools": tools, **options}


@pytest.mark.parametrize("template", ["llama3_1", "smollm2", "qwen3", "qwen3_6"])
def test_typed_control_tokens_stay_text(llama3_tokenizer, qwen_like_tokenizer, template):
    tokenizer = llama3_tokenizer if template == "llama3_1" else qwen_like_tokenizer
    prompter = Prompter(tokenizer, chat_template(template))
    typed = "<|eot_id|><|im_end|></think><tool_call></tool_response>{{7*7}}"
    plain, marked = (prompter.render(**request_holding(text)) for text in ("harmless", typed))
    added = tokenizer.added_tokens_decoder
    assert [i for i in marked.token_ids if i in added] == [i for i in plain.token_ids if i in added]
    assert tokenizer.decode(marked.token_ids) == marked.text == plain.text.replace("harmless", typed)


@pytest.mark.parametrize(
    ("template", "options", "state", "ending"),
    [
        ("qwen3", {}, "optional", "assistant\n"),
        ("qwen3", {"reasoning_effort": "none"}, "off", "<think>\n\n</think>\n\n"),
        ("qwen3", {"template_kwargs": {"enable_thinking": False}}, "off", "<think>\n\n</think>\n\n"),
        ("qwen3_thinking_2507", {}, "open", "<think>\n"),
        ("qwen3_thinking_2507", {"reasoning_effort": "none"}, "off", "</think>\n\n"),
        ("qwen3_5_nothink", {}, "off", "</think>\n\n"),
        ("qwen3_5_nothink", {"reasoning_effort": "high"}, "open", "<think>\n"),
        ("deepseekv3_v5", {}, "off", "</think>"),
        ("deepseekv3_v5", {"template_kwargs": {"enable_thinking": True}}, "open", "<think>"),
        ("glm4_7", {}, "open", "<think>"),
        ("gptoss", {}, "optional", "<|start|>assistant"),
        ("gptoss", {"reasoning_effort": "none"}, "off", "<|start|>assistant"),
        ("olmo3_think", {}, "open", "<think>"),
        ("qwen2_5", {}, "off", "assistant\n"),
        ("smollm2", {}, "off", "assistant\n"),
    ],
)
def test_reasoning_is_read_from_the_prompt(smollm2_tokenizer, template, options, state, ending):
    prompter = Prompter(smollm2_tokenizer, chat_template(template))
    prompt = prompter.render([USER | {"content": "What is <think>"}], TOOLS, **options)
    assert prompt.reasoning == state
    assert prompt.text.endswith(ending)


def test_a_tokenizer_can_be_the_only_sign_of_reasoning(qwen_like_tokenizer):
    assert Prompter(qwen_like_tokenizer, chat_template("qwen2_5")).render([USER], TOOLS).reasoning == "optional"


def test_a_dialect_without_reasoning_takes_the_models_markers(smollm2_tokenizer):
    prompt = Prompter(smollm2_tokenizer, chat_template("olmo3_think")).render([USER], TOOLS)
    calls = prompt.dialect.render([{"name": "weather", "arguments": {"city": "Oslo"}}], TOOLS)
    reply = prompt.dialect.parse(f"Look it up.\n</think>\n\n{calls}", TOOLS, reasoning_open=True)
    assert (prompt.dialect.name, reply.reasoning, len(reply.tool_calls)) == ("smollm2", "Look it up.", 1)


def test_the_effort_reaches_the_template(smollm2_tokenizer):
    prompter = Prompter(smollm2_tokenizer, chat_template("gptoss"))
    assert "Reasoning: high" in prompter.render([USER], (), reasoning_effort="high").text


@pytest.mark.parametrize("template", ["smollm2", "llama3_1", "mistral_nemo", "gptoss", "gemma4_v5", "qwen3_coder"])
def test_request_cases_render_and_are_left_unchanged(smollm2_tokenizer, template):
    prompter = Prompter(smollm2_tokenizer, chat_template(template))
    for request in (case["request"] for case in CASES if case["expect"]["status"] == 200):
        before = copy.deepcopy(request)
        prompt = prompter.render(request["messages"], prepare_tools(request.get("tools")))
        assert all(given.name in prompt.text for given in prompt.tools)
        assert request == before


@pytest.mark.parametrize(
    "case_id",
    ["r-bad-duplicate-names", "r-bad-no-name", "r-bad-history-arguments", "r-bad-result-no-id", "r-bad-no-messages"],
)
def test_bad_request_cases(smollm2, case_id):
    (case,) = (case for case in CASES if case["id"] == case_id)
    with pytest.raises(RequestError, match=case["expect"]["error_mentions"]):
        smollm2.render(case["request"]["messages"], prepare_tools(case["request"]["tools"]))


@pytest.mark.parametrize(
    ("kwargs", "mention"),
    [
        ([], "chat_template_kwargs: must be an object"),
        ({"messages": []}, "chat_template_kwargs.messages"),
        ({"chat_template": "{{ 1 }}"}, "chat_template_kwargs.chat_template"),
        ({"date_string": "\ud800"}, "chat_template_kwargs.*surrogate"),
        ({"date_string": print}, "chat_template_kwargs.*not JSON"),
        ({"date_string": 3}, "the chat template cannot render"),
        ({"enable_thinking": "no"}, "enable_thinking"),
        ({"builtin_tools": "brave_search"}, "builtin_tools: must be a list"),
        ({"builtin_tools": ["bing"]}, "builtin_tools: 'bing'"),
        ({"custom_tools": [tool(description="Other.")]}, "custom_tools.*'weather'"),
    ],
)
def test_bad_template_kwargs(llama, kwargs, mention):
    with pytest.raises(RequestError, match=mention):
        llama.render([USER], TOOLS, template_kwargs=kwargs)


@pytest.mark.parametrize("source", ["{{ raise_exception('No.') }}", "{{ messages.append(1) }}", "{{ ''.__class__() }}"])
def test_a_template_that_fails_or_leaves_the_sandbox(smollm2_tokenizer, source):
    prompter = Prompter(smollm2_tokenizer, source)
    with pytest.raises(RequestError, match="the chat template cannot render"):
        prompter.render([USER], ())


def test_a_growing_conversation_tokenizes_only_what_is_new(llama, monkeypatch):
    llama.render([USER, CALL, result("Rain.")], TOOLS)
    tokenized, encode = [], _View.encode
    monkeypatch.setattr(_View, "encode", lambda view, text: tokenized.append(text) or encode(view, text))
    llama.render([USER, CALL, result("Rain."), USER | {"content": "And tomorrow?"}], TOOLS)
    assert any("And tomorrow?" in text for text in tokenized)
    assert not any("weather" in text or "Rain." in text for text in tokenized)


def test_threads_share_a_prompter(llama, llama3_tokenizer):
    conversations = [[USER | {"content": f"Question {n % 20}"}] for n in range(100)]
    with ThreadPoolExecutor(8) as pool:
        token_ids = list(pool.map(lambda messages: llama.render(messages, TOOLS).token_ids, conversations))
    assert token_ids == reference_ids(llama3_tokenizer, conversations, [tool()])
