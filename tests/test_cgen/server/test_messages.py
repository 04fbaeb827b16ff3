"""The Messages protocol, through the anthropic package and against its types."""

import json

import anthropic
import httpx
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from anthropic.types.message_create_params import MessageCreateParamsStreaming

import tiny
from cgen.errors import ClosedError
from cgen.server.messages.request import MessagesFields
from chatting import THOUGHT_AND_CALLS, named_events, strictly, unruled

FAN = {"name": "set_fan", "description": "Set the fan.", "input_schema": tiny.FAN["function"]["parameters"]}
PROMPT = {"model": "default", "messages": tiny.ask("Fan up."), "tools": [FAN], "thinking": {"type": "adaptive"}}
ASK = PROMPT | {"max_tokens": 500}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def claude(scripted_url):
    with anthropic.Anthropic(base_url=scripted_url, api_key="first", max_retries=0) as client:
        yield client


@pytest.fixture
def messages(claude, script):
    return claude.messages


def raw(messages, **fields):
    return messages.with_raw_response.create(**ASK | fields).http_response.read().decode()


def gist(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage


def both(messages, **fields):
    whole = strictly(Message, raw(messages, **fields))
    with messages.stream(**ASK | fields) as stream:
        assert gist(stream.get_final_message()) == gist(whole)
    return whole


def test_whole_and_streamed_fit_the_types_and_agree(messages, script):
    script.will_write(THOUGHT_AND_CALLS)
    whole = both(messages)
    thought, text, first, second = whole.content
    assert (thought.thinking, text.text, whole.stop_reason) == ("Hm é.", "On it.", "tool_use")
    assert [first.input, second.input] == [{"speed": "low", "hours": 1}, {"speed": "high", "hours": 2}]
    num_prompt = whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    assert num_prompt == len(script.prompt.token_ids) == messages.count_tokens(**PROMPT).input_tokens
    events = [strictly(EVENT, data).type for data in named_events(raw(messages, stream=True))]
    assert (events[0], *events[-2:]) == ("message_start", "message_delta", "message_stop")
    assert events.count("content_block_start") == events.count("content_block_stop") == 4


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop_sequences": ["Hm"]}, ("One, two.", "end_turn", None)),
        ({"stop_sequences": ["Hm", ".", ", t"]}, ("One", "stop_sequence", ", t")),
        ({"max_tokens": 29}, ("One, tw", "max_tokens", None)),
    ],
)
def test_the_stop_reason(messages, script, fields, expected):
    script.will_write("<think>\nHm.\n</think>\n\nOne, two.")
    whole = both(messages, **fields)
    assert (whole.content[-1].text, whole.stop_reason, whole.stop_sequence) == expected


def test_a_conversation_gives_the_prompt_of_the_same_chat(messages, scripted_client, script):
    script.will_write(THOUGHT_AND_CALLS)
    chat = {"model": "default", "tools": [tiny.FAN]}
    turn = scripted_client.chat.completions.create(messages=tiny.ask("Fan up."), **chat).choices[0].message
    texts = ["Done.\n(not shown: image)", "Error: {stuck}"]
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(turn.tool_calls, texts, strict=True)
    ]
    history = [{"role": "system", "content": "Be brief."}, *tiny.ask("Fan up."), turn, *results]
    scripted_client.chat.completions.create(messages=history, **chat)
    expected = script.prompt.text

    content = messages.create(**ASK).content
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    blocks = [
        {"type": "tool_result", "tool_use_id": content[3].id, "content": "{stuck}", "is_error": True},
        {"type": "tool_result", "tool_use_id": content[2].id, "content": [{"type": "text", "text": "Done."}, image]},
    ]
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1f3a;"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    history = [*tiny.ask("Fan up."), {"role": "assistant", "content": content}, *tiny.ask(blocks)]
    tools = [FAN | {"type": "custom"}, {"type": "web_search_20250305", "name": "web_search"}]
    messages.create(**ASK | {"messages": history, "system": system, "tools": tools})
    assert script.prompt.text == expected


def test_a_last_message_of_the_assistant_is_continued(messages, script):
    messages.count_tokens(**PROMPT | {"messages": [*tiny.ask("Count."), {"role": "assistant", "content": "one, two"}]})
    assert script.prompt.text.endswith("one, two")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required", "parallel_tool_calls": True}),
        ({"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, {"parallel_tool_calls": False}),
        ({"tool_choice": {"type": "tool", "name": "none"}}, {"tool_choice": {"type": "function", "name": "none"}}),
        ({"thinking": anthropic.omit}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"thinking_token_budget": 9, "reasoning_effort": None}),
        ({"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"const": 1}}}},
            {"answer": ({"const": 1}, "")},
        ),
    ],
)
def test_options_reach_the_engine(messages, script, fields, expected):
    messages.count_tokens(**PROMPT | fields)
    assert {name: getattr(script.request, name) for name in expected} == expected


def test_a_pause_is_filled_with_events(messages, script, quick_heartbeat):
    script.will_write("Hello.", pause=0.03)
    events = [json.loads(data) for data in named_events(raw(messages, stream=True))]
    assert [event["type"] for event in events[:2]] == ["message_start", "ping"]
    assert {"type": "text_delta", "text": ""} in [event.get("delta") for event in events]


def test_keys_models_and_errors_are_anthropics(claude, script, scripted_url):
    cards = claude.models.list().data
    assert [(ModelInfo(**card.to_dict()).id, card.max_input_tokens) for card in cards] == [
        ("scripted", 8192),
        ("alias", 8192),
    ]
    assert claude.messages.create(**ASK | {"model": "alias"}).model == "alias"
    assert httpx.post(f"{scripted_url}/v1/messages", json=ASK, headers={"authorization": "Bearer second"}).is_success
    stranger = claude.with_options(api_key="third")
    for attempt, kind in [
        (lambda: stranger.messages.create(**ASK), "authentication_error"),
        (lambda: stranger.messages.count_tokens(**PROMPT), "authentication_error"),
        (stranger.models.list, "authentication_error"),
        (lambda: claude.messages.create(**ASK | {"model": "another"}), "not_found_error"),
        (claude.messages.batches.list, "not_found_error"),
    ]:
        with pytest.raises(anthropic.APIStatusError) as refusal:
            attempt()
        assert strictly(ErrorResponse, refusal.value.response.text).error.type == kind

    script.will_write("Hello.", error=ClosedError("the engine is closed"))
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        list(claude.messages.create(**ASK, stream=True))


def test_every_field_has_a_ruling():
    assert unruled(MessageCreateParamsStreaming, MessagesFields) == set()


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ({"messages": tiny.ask(3)}, "messages[0].content"),
        ({"messages": tiny.ask([{"type": "image", "source": {}}])}, "messages[0].content[0].type"),
        ({"messages": tiny.ask([{"type": "tool_result"}])}, "messages[0].content[0].tool_use_id"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "required"}}, "tool_choice"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"stop_sequence": ["a"]}, "stop_sequence"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
    ],
    ids=json.dumps,
)
def test_a_refusal_names_the_field(messages, fields, field):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        messages.create(**ASK, stream=True, extra_body=fields)
    assert refusal.value.body["error"]["message"].startswith(f"{field}: ")
