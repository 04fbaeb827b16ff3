import re

import pydantic
import pytest

from cgen_grammars.errors import RequestError
from cgen_grammars.prompt.messages import prepare_messages

USER = {"role": "user", "content": "Hi."}


def calling(*ids, arguments="{}"):
    calls = [{"id": id_, "function": {"name": f"tool{n}", "arguments": arguments}} for n, id_ in enumerate(ids)]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(call_id, content="ok"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


@pytest.mark.parametrize(
    ("given", "expected"), [('{"a": 1}', {"a": 1}), ({"a": 1}, {"a": 1}), ("", {}), (" ", {}), (None, {}), ("null", {})]
)
def test_arguments_in_every_shape(given, expected):
    assert prepare_messages([USER, calling("a", arguments=given)])[1].calls[0].arguments == expected


def test_results_follow_the_order_of_their_calls():
    results = prepare_messages([USER, calling("a", "b"), result("b", "second"), result("a", "first")])[2:]
    assert [(r.name, r.call_id, r.content) for r in results] == [("tool0", "a", "first"), ("tool1", "b", "second")]


@pytest.mark.parametrize(
    "turn",
    [
        [calling("same", "same"), result("same"), result("same")],
        [calling(None, None), result(None), result(None)],
        [calling("a", "b"), {"role": "ipython", "content": "ok"}, {"role": "ipython", "content": "ok"}],
    ],
)
def test_results_pair_by_position_where_ids_cannot(turn):
    _, assistant, *results = prepare_messages([USER, *turn])
    assert [(r.name, r.call_id) for r in results] == [(call.name, call.id) for call in assistant.calls]


@pytest.mark.parametrize(
    ("content", "expected", "is_json"),
    [
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "a\nb", False),
        (None, "", False),
        ({"città": 1}, '{"città": 1}', True),
        ([], "[]", True),
        ([{"type": "file", "name": "a"}], '[{"type": "file", "name": "a"}]', True),
        ([{"type": ["x"]}], '[{"type": ["x"]}]', True),
        (4.5, "4.5", True),
    ],
)
def test_a_result_is_text_or_data(content, expected, is_json):
    message = prepare_messages([USER, calling("a"), result("a", content)])[2]
    assert (message.content, message.is_json) == (expected, is_json)


def test_sdk_objects_are_messages():
    class SdkMessage(pydantic.BaseModel):
        role: str = "assistant"
        content: str = "Hello."
        reasoning: str = "Be kind."
        tool_calls: None = None

    message = prepare_messages([USER, SdkMessage()])[1]
    assert (message.role, message.content, message.reasoning, message.calls) == ("assistant", "Hello.", "Be kind.", ())


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ("Hi.", ""),
        ({"content": "Hi."}, ".role"),
        (USER | {"role": "robot"}, ".role"),
        (USER | {"role": ["user"]}, ".role"),
        ({"role": "user"}, ".content"),
        (USER | {"content": 3}, ".content"),
        (USER | {"content": ["Hi."]}, ".content[0]"),
        (USER | {"content": [{"type": "text"}]}, ".content[0].text"),
        (USER | {"content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}, ".content[0].type"),
        (USER | {"name": 3}, ".name"),
        (calling("a") | USER, ".tool_calls"),
        (calling() | {"tool_calls": "x"}, ".tool_calls"),
        (calling() | {"tool_calls": [{"function": {}}]}, ".tool_calls[0].function.name"),
        (calling() | {"function_call": {"name": "a"}}, ".function_call"),
        (calling(3), ".tool_calls[0].id"),
        *[
            (calling("a", arguments=arguments), ".tool_calls[0].function.arguments")
            for arguments in ('{"a": "cut', "[1]", "[" * 100_000, {"a": {1}})
        ],
        (result(None), ".tool_call_id"),
        (result("a", {"rows": object()}), ".content"),
        (USER | {"content": [{"type": "thinking", "thinking": "Hm."}]}, ".content[0].type"),
    ],
)
def test_errors_name_the_field(message, field):
    with pytest.raises(RequestError, match="^" + re.escape(f"messages[2]{field}: ")):
        prepare_messages([USER, calling("a"), message])


def test_a_string_is_one_message_from_the_user():
    assert prepare_messages("Hi.") == prepare_messages([USER])


def test_half_an_emoji_is_replaced_wherever_it_stands():
    cut, whole = "a\ud83d", "\ud83d\ude00"
    history = [USER | {"content": cut + "b" + whole}, calling("a", arguments='{"k": "\\ud83d"}'), result("a", [cut])]
    question, turn, answer = prepare_messages(history)
    assert (question.content, turn.calls[0].arguments, answer.content) == ("a\ufffdb😀", {"k": "\ufffd"}, '["a\ufffd"]')


@pytest.mark.parametrize(
    "image",
    [
        {"type": "image", "data": "AAAA", "mimeType": "image/png"},
        {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
    ],
)
def test_an_image_in_a_result_becomes_a_note(image):
    parts = [{"type": "text", "text": "Saved."}, image]
    assert prepare_messages([USER, calling("a"), result("a", parts)])[2].content == "Saved.\n(not shown: image)"


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "text": "Hm."},
    ],
)
def test_a_thinking_part_is_past_reasoning(part):
    parts = [part, {"type": "redacted_thinking", "data": "AAAA"}, {"type": "text", "text": "Hello."}]
    turn = prepare_messages([USER, {"role": "assistant", "content": parts}])[1]
    assert (turn.reasoning, turn.content) == ("Hm.", "Hello.")


@pytest.mark.parametrize("messages", [[], None, USER])
def test_messages_must_be_a_list(messages):
    with pytest.raises(RequestError, match=r"^messages: "):
        prepare_messages(messages)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("b", [("tool0", "(no result)"), ("tool1", "b")]),
        ("a", [("tool0", "a")]),
        ("xa", [("tool0", "a"), ("tool1", "x")]),
        ("aa", [("tool0", "a"), ("tool1", "(no result)"), ("tool0", "a")]),
        ("eb", [("tool0", "(no result)"), ("tool1", "b"), ("tool2", "e")]),
    ],
)
def test_no_result_stands_in_the_place_of_another_calls(given, expected):
    history = [USER, calling("c", "d", "e"), USER, calling("a", "b")]
    results = prepare_messages(history + [result(call_id, call_id) for call_id in given])[len(history) :]
    assert [(each.name, each.content) for each in results] == expected
