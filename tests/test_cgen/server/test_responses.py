"""The Responses protocol, through the openai package and against its types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

import tiny
from cgen.errors import ClosedError
from cgen.server.responses import store
from cgen.server.responses.request import ResponsesFields
from chatting import THOUGHT_AND_CALLS, named_events, strictly, unruled
from scripted_engine import call

FAN = {"type": "function", "strict": False, **tiny.FAN["function"]}
SQL = {"type": "custom", "name": "sql", "format": {"type": "grammar", "syntax": "regex", "definition": "SELECT .+"}}
ASK = {"model": "default", "input": "Fan up.", "tools": [FAN]}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def responses(scripted_client, script):
    return scripted_client.responses


def raw(responses, **fields):
    return responses.with_raw_response.create(**ASK | fields).http_response.read().decode()


def events_of(responses, **fields):
    events = [strictly(EVENT, data) for data in named_events(raw(responses, stream=True, **fields))]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def gist(response):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in response.output]


def test_whole_and_streamed_fit_the_types_and_agree(responses, script):
    script.will_write(THOUGHT_AND_CALLS)
    whole, events = strictly(Response, raw(responses)), events_of(responses)
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (whole.status, whole.output_text, whole.output[0].content[0].text) == ("completed", "On it.", "Hm é.")
    assert whole.usage.output_tokens_details.reasoning_tokens == len("<think>\nHm é.".encode())  # a token a byte
    assert (whole.usage.input_tokens, whole.usage.input_tokens_details.cached_tokens) == (
        len(script.prompt.token_ids),
        3,
    )

    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert gist(events[-1].response) == gist(whole)
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    deltas = [event for event in events if event.type.endswith(".delta")]
    joined = ["".join(event.delta for event in deltas if event.output_index == index) for index in range(4)]
    assert joined == ["Hm é.", "On it.", *(item.arguments for item in whole.output[2:])]
    with responses.stream(**ASK) as stream:
        assert stream.get_final_response().output_text == "On it."


def test_a_cut_reply_is_incomplete(responses):
    last = events_of(responses, max_output_tokens=4)[-1]
    assert last.type == "response.incomplete"
    for response in (last.response, responses.create(**ASK, max_output_tokens=4)):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (response.output_text, response.output[0].status) == ("Hell", "incomplete")


def test_every_way_to_go_on_gives_the_prompt_of_the_same_chat(responses, scripted_client, script):
    script.will_write(THOUGHT_AND_CALLS)
    chat = {"model": "default", "tools": [tiny.FAN]}
    turn = scripted_client.chat.completions.create(messages=tiny.ask("Fan up."), **chat).choices[0].message
    results = [{"role": "tool", "tool_call_id": each.id, "content": "Done."} for each in turn.tool_calls]
    messages = [{"role": "system", "content": "Be brief."}, *tiny.ask("Fan up."), turn, *results]
    scripted_client.chat.completions.create(messages=messages, **chat)
    expected = script.prompt.text
    assert "Hm é." in expected

    first = responses.create(**ASK, instructions="For this response only.")
    outputs = [
        {"type": "function_call_output", "call_id": each.call_id, "output": "Done."} for each in first.output[2:]
    ]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for fields in (
        {"input": [*tiny.ask("Fan up."), *first.output, *outputs]},
        {"input": [*tiny.ask([{"type": "input_text", "text": "Fan up."}]), *references, *outputs]},
        {"input": outputs, "previous_response_id": first.id},
    ):
        responses.create(**ASK | fields, instructions="Be brief.")
        assert script.prompt.text == expected


def test_a_stored_response_is_private_to_its_key_until_it_is_deleted(responses, scripted_client):
    kept, unkept = events_of(responses)[-1].response, responses.create(**ASK, store=False)
    assert responses.retrieve(kept.id).output_text == "Hello."

    def assert_unknown(responses, response):
        with pytest.raises(openai.BadRequestError) as refusal:
            responses.create(**ASK, previous_response_id=response.id)
        assert (refusal.value.code, refusal.value.param) == ("previous_response_not_found", "previous_response_id")
        with pytest.raises(openai.NotFoundError):
            responses.create(**ASK | {"input": [{"id": response.output[0].id}]})
        for method in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError):
                method(response.id)

    assert_unknown(scripted_client.with_options(api_key="second").responses, kept)
    assert_unknown(responses, unkept)
    with pytest.raises(openai.BadRequestError, match="already"):
        responses.create(**ASK | {"input": [{"id": kept.output[0].id}] * 2})
    responses.delete(kept.id)
    assert_unknown(responses, kept)


def test_the_store_drops_the_oldest_and_what_is_too_large(monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 3000)
    kept = store.Store()
    for name, size in [("a", 1000), ("b", 1000), ("c", 1000), ("d", 3000)]:
        kept.keep({"id": name, "output": []}, [name * size])
    assert [kept.messages(name) for name in "bc"] == [["b" * 1000], ["c" * 1000]]
    for name in "ad":
        with pytest.raises(Exception, match="not found"):
            kept.messages(name)


def test_custom_and_namespaced_calls_come_and_go_in_their_own_shapes(responses, script):
    tools = [SQL, {"type": "namespace", "name": "home", "description": "", "tools": [FAN]}, {"type": "web_search"}]
    script.will_write(call("sql", input='SELECT "a"') + "\n" + call("home.set_fan", speed="low", hours=1))
    events = list(map(EVENT.validate_json, named_events(raw(responses, stream=True, tools=tools))))
    query, fan = output = events[-1].response.output
    assert (query.type, query.input, fan.namespace, fan.name) == ("custom_tool_call", 'SELECT "a"', "home", "set_fan")
    assert [event.delta for event in events if event.type.endswith("input.delta")] == [query.input]

    image = [{"type": "input_text", "text": "One row."}, {"type": "input_image", "image_url": "data:,AAAA"}]
    result = {"type": "custom_tool_call_output", "call_id": query.call_id, "output": image}
    responses.create(model="default", tools=tools, input=[*tiny.ask("Go."), *output, result])
    for text in (call("sql", input='SELECT "a"'), '"home.set_fan", "arguments"', "One row.\n(not shown: image)"):
        assert text in script.prompt.text


def test_options_reach_the_engine(responses, script):
    class Answer(pydantic.BaseModel):
        count: int

    script.will_write('{"count": 3}')
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "set_fan"}]}
    settings = {"reasoning": {"effort": "low"}, "temperature": 0.5, "extra_body": {"seed": 4}}
    response = responses.parse(**ASK | {"tools": [FAN, SQL]}, text_format=Answer, tool_choice=choice, **settings)
    assert response.output_parsed == Answer(count=3)
    request, turn = script.request, script.request.turn(script.prompt)
    assert (request.reasoning_effort, request.temperature, request.seed) == ("low", 0.5, 4)
    assert ([tool.name for tool in turn.callable_tools], turn.answer_schema["required"]) == (["set_fan"], ["count"])


def test_a_pause_is_filled_with_events(responses, script, quick_heartbeat):
    script.will_write("Hello.", pause=0.03)
    events = events_of(responses)
    assert [event.type for event in events[:3]] == ["response.created", *["response.in_progress"] * 2]
    assert "" in [event.delta for event in events if event.type == "response.output_text.delta"]
    assert events[-1].response.output_text == "Hello."


def test_an_error_in_mid_stream_is_raised_and_ends_as_failed(responses, script):
    script.will_write("Hello.", error=ClosedError("the engine is closed"))
    with pytest.raises(openai.APIError, match="closed"):
        list(responses.create(**ASK, stream=True))
    *_, error, failed = named_events(raw(responses, stream=True))
    assert (EVENT.validate_json(error).code, strictly(EVENT, failed).response.status) == ("unavailable", "failed")


def test_every_field_has_a_ruling():
    assert unruled(ResponseCreateParamsStreaming, ResponsesFields) == set()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"role": "tool", "content": ""}]}, "input[0].role"),
        ({"input": tiny.ask([{"type": "input_image", "image_url": "a.png"}])}, "input[0].content[0].type"),
        ({"input": [{"type": "function_call", "call_id": "a", "name": "b", "arguments": "{"}]}, "input[0].arguments"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type"),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "namespace", "name": "a"}]}, "tools[0]"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"background": True}, "background"),
        ({"conversation": "c1"}, "conversation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"instruction": "Be brief."}, "instruction"),
    ],
    ids=json.dumps,
)
def test_a_refusal_names_the_field(responses, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.create(**ASK, stream=True, extra_body=fields)
    assert refusal.value.param == param
