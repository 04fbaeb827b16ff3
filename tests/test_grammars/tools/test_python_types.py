"""A call of a Python tool passes that tool's own types and validators."""

import datetime
import gc
import json
import random
import threading
import weakref
from typing import Annotated

import pydantic
import pytest
from pydantic.json_schema import SkipJsonSchema

from cgen_grammars import Constraint, Parser, Turn, Vocabulary, catalog, prepare_tools
from test_grammars.samples import read, walk

HERMES = catalog.find("hermes")
BYTES = Vocabulary.of_bytes()
TYPES = {
    "NaiveDatetime": (pydantic.NaiveDatetime, "2025-01-02T03:04:05", "2025-01-02T03:04:05Z"),
    "UUID4": (pydantic.UUID4, "16fd2706-8baf-433b-82eb-8c7fada847da", "16fd2706-8baf-133b-82eb-8c7fada847da"),
    "HttpUrl": (pydantic.HttpUrl, "https://example.com:8080/a?b=c", "urn:a"),
    "IPvAnyAddress": (pydantic.IPvAnyAddress, "::1", "localhost"),
    "condecimal": (pydantic.condecimal(gt=0, max_digits=5, decimal_places=2), 999.99, 1000),
    "timedelta": (datetime.timedelta, "P1DT12H", "PT9999999999S"),
    "int keys": (dict[int, bool], {"1": True}, {"a": True}),
}


def call(name, value):
    return HERMES.render([{"name": name, "arguments": {"v": value}}])


@pytest.mark.parametrize(("annotation", "valid", "invalid"), TYPES.values(), ids=TYPES)
def test_the_mask_steers_to_what_pydantic_accepts(annotation, valid, invalid):
    def function(v: annotation): ...

    model, rng = pydantic.create_model("Model", v=annotation), random.Random(0)
    for source in (function, model):
        turn = Turn(prepare_tools([source]), named=source.__name__, reasoning="off")
        assert HERMES.accepts(call(turn.named, valid), [source])
        assert not Constraint(BYTES, HERMES, turn).accepts(call(turn.named, invalid).encode())
    turn = Turn(answer_schema=model, reasoning="off")
    answers = [bytes(tokens) for _ in range(15) if (tokens := walk(BYTES, HERMES, turn, rng))]
    assert answers and all(map(model.model_validate_json, answers))


def even(number):
    if number % 2:
        raise ValueError("must be even")
    return {2: 2}[number]


Even = Annotated[int, pydantic.AfterValidator(even)]


class Pair(pydantic.BaseModel):
    v: Even


def pair(v: Even): ...


@pytest.mark.parametrize(("value", "reason"), [(2, None), (3, "must be even"), (4, "KeyError")])
def test_validators_run_on_calls_and_answers(value, reason):
    faults = [HERMES.parse(call(source.__name__, value), [source]).errors for source in (Pair, pair)]
    events = read(HERMES, Turn(answer_schema=Pair), [json.dumps({"v": value})])
    for errors in [*faults, [event[1] for event in events if event[0] == "call_error"]]:
        assert reason in errors[0] if reason else not errors


@pytest.mark.parametrize(
    "url", ["https://En.Example.org/A", "http://my_db:80", "http://me:pw@host/", "http://[::1]:80"]
)
def test_the_mask_allows_every_usual_kind_of_host(url):
    def fetch(v: pydantic.HttpUrl): ...

    assert HERMES.accepts(call("fetch", url), [fetch])


LOCKS = {"main": threading.Lock()}


def uncopyable_default(v: int, locks=LOCKS): ...


def hidden_argument(v: int, user: SkipJsonSchema[str]): ...


def field_default(v: int = pydantic.Field(2, ge=2), other: int = None): ...  # noqa: RUF013


class OwnSchema(pydantic.BaseModel):
    v: int

    @classmethod
    def model_json_schema(cls):
        return super().model_json_schema()


@pytest.mark.filterwarnings("ignore:Default value")
@pytest.mark.parametrize("source", [uncopyable_default, hidden_argument, field_default, OwnSchema])
def test_what_the_model_does_not_write_fails_no_call(source):
    assert HERMES.accepts(call(source.__name__, 2), [source])
    assert HERMES.parse(call(source.__name__, "two"), [source]).errors


def test_no_cache_holds_a_users_objects():
    class Model(pydantic.BaseModel):
        v: int

    class Client:
        def fetch(self, v: Model): ...

    def function(v: int): ...

    client = Client()
    turn = Turn(prepare_tools([Model, client.fetch, function]), answer_schema=Model)
    Constraint(BYTES, HERMES, turn)
    assert Parser(HERMES, turn).feed(call("fetch", {"v": 1}))[-1].kind == "call_end"
    references = list(map(weakref.ref, (Model, Client, client, function)))
    del Model, Client, client, function, turn
    gc.collect()
    assert not any(reference() for reference in references)
