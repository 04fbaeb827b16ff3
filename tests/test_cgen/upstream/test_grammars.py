import llguidance.hf
import numpy as np
import pytest
from llguidance import LLMatcher

import cgen
from cgen.upstream.grammars import next_token_grammar
from cgen_grammars import Constraint, Turn, Vocabulary, prepare_tools
from tiny import tool


@pytest.fixture(scope="module")
def tables(llama3_tokenizer):
    vocabulary = Vocabulary(llama3_tokenizer, len(llama3_tokenizer), [llama3_tokenizer.eos_token_id])
    return vocabulary, llguidance.hf.from_tokenizer(llama3_tokenizer)


@pytest.mark.parametrize("written", ["", "Well", '<tool_call>\n{"name": "say", "arguments": {"words": "so'])
def test_the_next_tokens_grammar_is_the_mask_and_then_nothing(tables, written):
    """The pattern cuts a large vocabulary into tens of thousands of runs."""
    vocabulary, stock = tables
    tools = prepare_tools([tool("say", words={"type": "string", "pattern": "^[a-z ]+$"})])
    constraint = Constraint(vocabulary, cgen.dialect("hermes"), Turn(tools))
    constraint.advance(vocabulary.encode(written))
    constraint.fill_mask(mask := np.empty(vocabulary.num_mask_words, np.int32))
    matcher = LLMatcher(stock, llguidance.grammar_from("grammar", next_token_grammar(constraint, vocabulary)))
    assert not matcher.is_error(), matcher.get_error()[:200]
    assert matcher.compute_bitmask()[: mask.nbytes] == mask.tobytes()  # it has a spare word
    assert matcher.consume_tokens(vocabulary.encode(" it"))
    assert np.frombuffer(matcher.compute_logit_bias(), np.uint8, vocabulary.size).all()
