"""What one caller can learn of another's text from the caches and the drafts."""

import pytest

import cgen
from tiny import FAN, WEATHER, ask, tool

FILLER = "Keep this note for the night porter, who comes at ten and leaves at six. " * 5
SYSTEM = [{"role": "system", "content": f"You run the front desk. {FILLER}"}]


@pytest.fixture
def cached(tiny_folder):
    with cgen.Engine(tiny_folder) as engine:

        def cached(messages, tools=(FAN,), **options):
            return engine.generate(messages, tools, max_tokens=1, **options).usage.cached_tokens

        cached.engine = engine
        yield cached


def note(code):
    return f"{FILLER} The code is {code}. {FILLER}"


def result(code):
    call = {"id": "a", "function": {"name": "set_fan", "arguments": "{}"}}
    answer = {"role": "tool", "tool_call_id": "a", "content": {"note": note(code)}}
    return [*ask("Fan."), {"role": "assistant", "tool_calls": [call]}, answer]


def answering(description):
    return {"response_format": {"type": "json_schema", "json_schema": {"description": description, "schema": {}}}}


SECRETS = {
    "question": lambda code: {"messages": ask(note(code))},
    "system": lambda code: {"messages": [{"role": "system", "content": note(code)}, *ask("Hi")]},
    "reply": lambda code: {"messages": [*ask("Hi"), {"role": "assistant", "content": note(code)}, *ask("And?")]},
    "result": lambda code: {"messages": result(code)},
    "format": lambda code: {"messages": ask("Hi"), **answering(note(code))},
    "tools": lambda code: {"messages": ask("Hi"), "tools": [FAN, tool("open", note(code))]},
}


@pytest.mark.parametrize("request_for", SECRETS.values(), ids=SECRETS)
def test_a_right_guess_at_part_of_a_piece_looks_like_a_wrong_one(cached, request_for):
    cached(**request_for("48151623"))
    assert len({cached(**request_for(guess)) for guess in ("90000000", "40000000", "48151620", "4815162")}) == 1
    assert (
        cached(**request_for("48151623"))
        == len(cached.engine.render(**{"tools": [FAN]} | request_for("48151623")).token_ids) - 1
    )


def test_a_guess_that_ends_inside_a_message_learns_nothing(cached):
    cached(ask(note("48151623")))
    assert cached(ask(f"{FILLER} The code is 4")) == cached(ask(f"{FILLER} The code is 9"))


def test_tools_a_system_prompt_and_a_growing_conversation_stay_cached(cached):
    engine = cached.engine
    cached(SYSTEM + ask("First."))
    assert cached(SYSTEM + ask("Second.")) == engine.render(SYSTEM + ask("Second."), [FAN]).pieces.num_opening > 200
    assert cached(SYSTEM + ask("Third."), [WEATHER]) > 80
    messages = ask(FILLER)
    for _ in range(2):
        reply = engine.generate(messages, max_tokens=40, logit_bias={260: 100})
        messages += [reply.message | {"content": reply.text}, *ask("Go on.")]
        assert cached(messages, None) == reply.usage.total_tokens - 1


def test_a_schema_is_kept_for_the_next_short_question_and_a_long_one_for_its_follow_up(cached):
    asked = answering(FILLER)
    cached(ask("First."), **asked)
    pieces = cached.engine.render(ask("Second."), [FAN], **asked).pieces
    assert cached(ask("Second."), **asked) >= pieces.num_leading > pieces.num_opening + 80
    assert cached(ask("Second."), **asked, cache_scope="other") == pieces.num_public
    cached(ask(note(1)), **asked)
    assert cached([*ask(note(1)), {"role": "assistant", "content": "{}"}, *ask("And?")]) > pieces.num_opening + 160


def test_a_salt_shares_any_prefix_and_no_message_with_others(cached):
    num_tools = cached.engine.render(ask("Hi"), [FAN]).pieces.num_public
    cached(ask(note(1)), cache_salt="a")
    assert cached(ask(note(2)), cache_salt="a") > num_tools + 80
    assert cached(ask(note(1)), [FAN, WEATHER], cache_salt="a") > num_tools / 2
    others = [
        {},
        {"cache_salt": "b"},
        {"cache_scope": "a"},
        {"cache_scope": "b"},
        {"cache_scope": "a", "cache_salt": "a"},
    ]
    assert [cached(ask(note(1)), **other) for other in others] == [num_tools] * len(others)
    cached(SYSTEM + ask("Hi"), cache_scope="a")
    assert cached(SYSTEM + ask("Hi"), cache_scope="b") < 5


def test_drafts_draw_on_earlier_replies_only_within_a_salt(engine):
    def num_drafted(**options):
        return engine.generate(ask("Name a rare bird and its habits."), max_tokens=32, **options).stats.drafted

    first = num_drafted(cache_salt="birds")
    assert num_drafted() == num_drafted() == num_drafted(cache_salt="other") == first
    assert num_drafted(cache_salt="birds", cache_scope="other") == first < num_drafted(cache_salt="birds")
