"""The outlines peer is fair only if its grammar lets a model write what it was trained to."""

import json

import pytest
from llguidance import LLMatcher, hf

import cgen
from bench.peers.transformers_generate import call_grammar
from cgen.bench.regex_parsing import FORMATS, extract
from cgen.bench.workload import WARM_UP

PARAMETERS = {"type": "object", "properties": {"x": {"$ref": "#/$defs/x"}}, "$defs": {"x": {"type": "integer"}}}
TASK = WARM_UP.model_copy(update={"tools": [{"name": "f", "parameters": PARAMETERS}, {"name": "g"}]})


@pytest.fixture(scope="module")
def vocabulary(smollm2_tokenizer):
    return hf.from_tokenizer(smollm2_tokenizer)


@pytest.mark.parametrize(("dialect", "num_calls"), [("smollm2", 2), ("hermes", 2), ("llama3_json", 1)])
def test_the_grammar_allows_prose_and_valid_calls_only(vocabulary, dialect, num_calls):
    def accepts(text):
        matcher = LLMatcher(vocabulary, call_grammar(TASK, FORMATS[dialect], {}), log_level=0)
        return matcher.consume_tokens(vocabulary.tokenize_str(text)) and matcher.is_accepting()

    calls = [{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {}}][:num_calls]
    text = cgen.dialect(dialect).render(calls, TASK.tools)
    assert accepts(text) and extract(text, dialect, TASK.tools) == calls
    assert accepts("No tool fits.")
    assert not accepts(text.replace("1", json.dumps("one")))
    assert not accepts(text.replace('"f"', '"h"'))
