"""`act`, `call.run()` and `reply.parsed`."""

import asyncio
import dataclasses
import datetime
import functools
import json
import pickle
import threading
from decimal import Decimal

import pydantic
import pytest

import cgen
from cgen_grammars import prepare_tools
from scripted import play
from scripted_engine import ScriptedEngine, call
from tiny import FAN


class Stop(pydantic.BaseModel):
    city: str


def double(number: int):
    return 2 * number


def results(messages):
    return [message["content"] for message in messages if message["role"] == "tool"]


def called(source, **arguments):
    return cgen.ToolCall.new("f", json.dumps(arguments), prepare_tools([source])[0].source)


@pytest.fixture(params=["act", "aact", "act in a running loop"])
def act(request):
    async def in_loop(engine, *arguments, **options):
        if request.param == "aact":
            return await engine.aact(*arguments, **options)
        return engine.act(*arguments, **options)

    return ScriptedEngine.act if request.param == "act" else lambda *a, **k: asyncio.run(in_loop(*a, **k))


def test_typed_arguments_go_in_and_results_of_any_type_come_out(act):
    async def plan(day: datetime.date, stop: Stop):
        await asyncio.sleep(0)
        return {"day": day + datetime.timedelta(1), "stop": stop, "fare": Decimal("1.50")}

    first = call("plan", day="2031-02-28", stop={"city": "Zurich"}) + "\n" + call("double", number=4)
    engine, asked = ScriptedEngine(first, "Done."), [{"role": "user", "content": "Go."}]
    reply = act(engine, asked, iter([plan, double]), tool_choice="required")
    assert (reply.content, reply.finish_reason, len(asked)) == ("Done.", "stop", 1)
    assert results(reply.messages) == ['{"day":"2031-03-01","stop":{"city":"Zurich"},"fare":"1.50"}', "8"]
    assert [each["id"] for each in reply.messages[1]["tool_calls"]] == [m["tool_call_id"] for m in reply.messages[2:4]]
    assert json.loads(json.dumps(reply.messages)) == [*engine.prompts[1], reply.message]
    assert [options["tool_choice"] for options in engine.options] == ["required", "auto"]


@pytest.mark.parametrize("error", [KeyError("Oz"), StopIteration()])
def test_the_model_sees_a_tools_error(act, error):
    def find():
        raise error

    (result,) = results(act(ScriptedEngine(call("find"), "Sorry."), "Go.", [find]).messages)
    assert result.startswith("Error: ") and type(error).__name__ in result


def test_a_refused_call_is_not_run(act):
    ran = []

    def pay(amount: int):
        ran.append(amount)

    async def approve(call):
        return json.loads(call.function.arguments)["amount"] < 10

    reply = act(ScriptedEngine(call("pay", amount=99), call("pay", amount=1), "Paid."), "Pay.", [pay], approve=approve)
    assert ran == [1] and "refused" in results(reply.messages)[0]


def test_at_the_step_limit_the_model_must_answer_and_a_limit_on_tools_holds_until_then():
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "double"}}]}
    engine = ScriptedEngine(call("double", number=1), call("double", number=2), "So far 4.")
    reply = engine.act("Go.", [double], max_steps=2, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert (reply.content, reply.finish_reason, results(reply.messages)) == ("So far 4.", "length", ["2", "4"])
    assert engine.options[1]["tool_choice"]["allowed_tools"] == allowed | {"mode": "auto"}
    assert engine.options[2]["tool_choice"] == "none"


def test_a_failure_keeps_the_record_of_the_calls_that_ran(act):
    with pytest.raises(TimeoutError) as raised:
        act(ScriptedEngine(call("double", number=1), TimeoutError()), "Go.", [double])
    assert results(raised.value.messages) == ["2"]


@pytest.mark.parametrize(
    "options", [{"tools": [FAN]}, {"max_steps": 0}, {"approve": True}, {"tool_choice": "x"}, {"temprature": 1}]
)
def test_bad_input_does_not_wait_for_a_model(options):
    with pytest.raises(cgen.RequestError, match=next(iter(options)).rstrip("s")):
        cgen.act("Go.", **{"tools": [double]} | options, model="./no/such/folder")


@pytest.mark.filterwarnings("ignore:Default value")
def test_run_binds_every_kind_of_parameter():
    lock = threading.Lock()

    def f(
        day: datetime.date,
        held=lock,
        /,
        *,
        user,
        _n: int = pydantic.Field(3),
        to: int = pydantic.Field(alias="in"),
        **rest,
    ):
        return day, held, user, _n, to, rest

    arguments = {"day": "2031-03-09", "user": "root", "in": 5, "more": 1}
    result = called(functools.partial(f, user="me"), **arguments).run()
    assert result == (datetime.date(2031, 3, 9), lock, "me", 3, 5, {"more": 1})
    assert called(Stop, city="Oslo").run() == Stop(city="Oslo")


def test_a_call_stays_plain_data():
    def local():
        pass

    each = dataclasses.replace(called(local), confidence=0.5)
    copy = pickle.loads(pickle.dumps(each))
    assert (copy, copy.confidence, list(dataclasses.asdict(each))) == (each, 0.5, ["id", "function", "type"])
    with pytest.raises(cgen.RequestError, match="no Python function"):
        copy.run()


def test_only_a_whole_answer_to_a_format_is_parsed():
    def parsed(**options):
        return play(lambda *_: '{"city": "Oslo"}', **options).parsed

    assert parsed(response_format=Stop) == Stop(city="Oslo")
    assert parsed(response_format=Stop, max_tokens=5) is parsed() is None
