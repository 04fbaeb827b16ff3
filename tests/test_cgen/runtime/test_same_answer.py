"""Drafts, the prefix cache, batching and a full cache only change how long a reply takes."""

import pydantic
import pytest

import cgen
from tiny import FAN, SMALL, WEATHER, ask

STORY = "The keeper climbed the tower, lit the lamp and wrote the weather in his book. " * 4
REQUESTS = [
    {"messages": ask(question), "tools": tools, "max_tokens": 48, "logprobs": True, **choice, **sampling}
    for question, tools, choice in [
        ("Weather in Oslo and in Lima?", [WEATHER, FAN], {"tool_choice": "required"}),
        ("Fan on high for 3 hours.", [WEATHER, FAN], {}),
        (f"Repeat this: {STORY}", None, {"constrain": False}),
    ]
    for sampling in [{}, {"temperature": 0.9, "top_p": 0.95, "frequency_penalty": 0.2, "seed": 5}]
]


def essence(replies):
    return [([token.id for token in reply.tokens], reply.logprobs, reply.finish_reason) for reply in replies]


@pytest.fixture(scope="module")
def expected(plain_engine):
    replies = [plain_engine.generate(**request) for request in REQUESTS]
    assert not any(reply.stats.drafted or reply.usage.cached_tokens for reply in replies)
    return essence(replies)


def test_drafts_and_cached_prefixes_change_no_token(engine, expected):
    first, second = ([engine.generate(**request) for request in REQUESTS] for _ in range(2))
    assert essence(first) == essence(second) == expected
    assert sum(reply.stats.drafted for reply in first) > 20
    assert all(reply.usage.cached_tokens >= reply.usage.prompt_tokens - 1 for reply in second)


class Line(pydantic.BaseModel):
    product: str
    quantity: int


class Order(pydantic.BaseModel):
    customer: str
    line: Line


def test_a_json_answer_is_drafted_from_the_question(engine, plain_engine):
    request = {"messages": "Order 75 Cedar Planks for Olga Petrova.", "response_format": Order, "logprobs": True}
    reply, plain = (each.generate(**request, max_tokens=24) for each in (engine, plain_engine))
    assert essence([reply]) == essence([plain])
    assert reply.stats.drafted > reply.stats.sampled
    assert '"title": "Customer"' not in engine.render(**request).text


def test_a_batch_changes_no_token(engine, expected):
    assert essence(engine.batch(REQUESTS)) == expected


def test_a_cache_too_small_for_all_changes_no_token(expected):
    with cgen.Engine(SMALL, kv_memory=10_000_000) as engine:
        assert essence(engine.batch(REQUESTS * 2)) == expected * 2
        assert engine.load.num_used_blocks == 0
