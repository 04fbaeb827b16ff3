"""Exported grammars, run by llguidance as other engines set it up."""

import random

import llguidance.hf
import numpy as np
import pytest
import tokenizers
from llguidance import LLMatcher
from transformers import PreTrainedTokenizerFast

from cgen_grammars import RequestError, catalog
from test_grammars.samples import CALL, DIALECTS, WEATHER, calls_of, markers_of, random_schema, tool


def byte_tokenizer(specials):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({text: token for token, text in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<eos>", *specials])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")


def own_tokenizer(dialect):
    """Every marker is a special token. DeepSeek's stands inside its tags."""
    markers = [marker for marker in markers_of(dialect) if "DSML" not in marker]
    return byte_tokenizer([*markers, "｜DSML｜", *dialect.stop_tokens])


def accepts(stock, grammar, tokens):
    matcher = LLMatcher(stock, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    for token in tokens:
        if not matcher.compute_logit_bias()[token]:
            return False
        assert matcher.consume_token(token)
    return matcher.is_accepting()


def walk(stock, grammar, hints, rng):
    """The tokens of a random turn, or None if it did not end."""
    matcher, tokens = LLMatcher(stock, grammar, log_level=0), []
    while len(tokens) < 500:
        options = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
        assert not matcher.is_error(), matcher.get_error()
        others = [token for token in options if token != stock.eos_token]
        if not others or (len(others) < len(options) and rng.random() < 0.1):
            return tokens
        fitting = [hint for hint in hints if hint[0] in others and matcher.validate_tokens(hint) == len(hint)]
        step = rng.choice(fitting) if fitting and rng.random() < 0.5 else [rng.choice(others)]
        assert matcher.consume_tokens(step)
        tokens += step
    return None


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_a_turn_in_special_tokens_is_allowed_when_the_engine_allows_it(dialect):
    tokenizer, rng = own_tokenizer(dialect), random.Random(0)
    stock = llguidance.hf.from_tokenizer(tokenizer)
    thought = dialect.reasoning and f"{dialect.reasoning.open}Hm.{dialect.reasoning.close}{dialect.reasoning.after}"
    num_allowed = 0
    for _ in range(4):
        schema, make = random_schema(rng)
        tools = [WEATHER, {"name": "f", "parameters": schema}]
        grammar = dialect.grammar(tools, tokenizer)
        wrong = {"name": "weather", "arguments": {"days": 0}}
        for calls in ([CALL], [{"name": "f", "arguments": make()}], [CALL, CALL], [wrong]):
            try:
                block = dialect.render(calls, tools)
            except RequestError:
                continue
            for text in (block, f"Sure. {block}", f"{thought or ''}{block}", "Hello."):
                is_allowed = accepts(stock, grammar, tokenizer.encode(text))
                # A marker inside a value is data, which only ordinary tokens may spell.
                assert is_allowed == dialect.accepts(text, tools) or "</tool_call>" in str(calls), text
                num_allowed += is_allowed
    assert num_allowed >= 8


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_whatever_the_grammar_allows_parses(dialect):
    tokenizer, rng = own_tokenizer(dialect), random.Random(0)
    stock = llguidance.hf.from_tokenizer(tokenizer)
    texts = [*markers_of(dialect), "\n</parameter>", "</｜DSML｜parameter>", "functools", *"\"'}]),"]
    hints = [tokenizer.encode(text, split_special_tokens=split) for text in texts for split in (False, True)]
    stops = tokenizer.convert_tokens_to_ids(list(dialect.stop_tokens))
    num_calls = 0
    for choice in ("auto", "required") * 6:
        tools = [WEATHER, {"name": "f", "parameters": random_schema(rng)[0]}]
        tokens = walk(stock, dialect.grammar(tools, tokenizer, tool_choice=choice), hints, rng)
        if tokens is not None:
            text = tokenizer.decode([token for token in tokens if token not in stops])
            parsed = dialect.parse(text, tools)
            assert not parsed.errors and (parsed.tool_calls or choice == "auto"), text
            num_calls += len(parsed.tool_calls)
    assert num_calls


@pytest.mark.parametrize("name", ["hermes", "mistral_v11"])
def test_markers_may_be_added_tokens_that_are_not_flagged_special(name):
    dialect, tokenizer = catalog.find(name), byte_tokenizer([])
    tokenizer.add_tokens(markers_of(dialect))
    stock, grammar = llguidance.hf.from_tokenizer(tokenizer), dialect.grammar([WEATHER], tokenizer)
    for call in (CALL, CALL | {"name": "other"}):
        assert accepts(stock, grammar, tokenizer.encode("Sure. " + dialect.render([call]))) == (call == CALL)


def test_llama3_calls_with_its_special_tokens(llama3_tokenizer):
    stock, dialect = llguidance.hf.from_tokenizer(llama3_tokenizer), catalog.find("llama3_builtin")
    tools = [tool({"query": {"enum": ["gold", "<|eot_id|>"]}}, "brave_search")]
    grammar = dialect.grammar(tools, llama3_tokenizer)

    def allows(text, **options):
        return accepts(stock, grammar, llama3_tokenizer.encode(text, add_special_tokens=False, **options))

    assert allows('<|python_tag|>brave_search.call(query="gold")<|eom_id|>')
    assert allows('{"name": "brave_search", "parameters": {"query": "<|eot_id|>"}}', split_special_tokens=True)
    assert allows("No need.")
    for split in (False, True):
        assert not allows('<|python_tag|>brave_search.call(query="tin")', split_special_tokens=split)


def test_the_options_narrow_the_grammar(smollm2_tokenizer):
    stock, dialect = llguidance.hf.from_tokenizer(smollm2_tokenizer), catalog.find("hermes")
    tools = [WEATHER, tool({}, "ping")]
    one, two = (dialect.render([CALL] * count, tools) for count in (1, 2))
    assert calls_of(dialect.parse(one, tools)) == [CALL]

    def allowed(**options):
        grammar = dialect.grammar(tools, smollm2_tokenizer, **options)
        texts = ["Hi", one, two, f"<think>Hm</think>\n\n{one}", f"Hm</think>\n\n{one}"]
        return [index for index, text in enumerate(texts) if accepts(stock, grammar, smollm2_tokenizer.encode(text))]

    assert allowed() == [0, 1, 2, 3, 4]
    assert allowed(tool_choice="none") == [0]
    assert allowed(tool_choice="ping") == []
    assert allowed(tool_choice="required") == [1, 2, 3]
    assert allowed(tool_choice="required", parallel_tool_calls=False, reasoning="off") == [1]
    assert allowed(tool_choice="required", reasoning="open") == [3, 4]


@pytest.mark.parametrize(
    "options", [{"tool_choice": "absent"}, {"tool_choice": {}}, {"reasoning": True}, {"tokenizer": "x"}]
)
def test_a_bad_option_is_named(options, smollm2_tokenizer):
    with pytest.raises(RequestError, match=f"^{next(iter(options))}: "):
        catalog.find("hermes").grammar([WEATHER], **{"tokenizer": smollm2_tokenizer} | options)
