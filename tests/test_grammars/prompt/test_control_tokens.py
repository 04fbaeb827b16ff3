import json
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from cgen_grammars.prompt.control_tokens import Encoder

CONTROLS = ["<s>", "</s>", "[INST]", "<think>"]
PIECES = [*CONTROLS, "<b>", " ", "  ", "\n", "\x1c", "a", "the", "<", "s>", "[", "]"]
texts = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


def sentencepiece(*, legacy=False, **flags):
    """A unigram vocabulary that holds its own control tokens, as converted SentencePiece models do."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁a", "▁the", "the", *string.printable]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens([AddedToken(token, **{"normalized": False} | flags) for token in CONTROLS[:3]])
    tokenizer.add_special_tokens(["<unk>"])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ("<think>", "<b>")])
    return tokenizer


TOKENIZERS = [sentencepiece(), sentencepiece(legacy=True), sentencepiece(lstrip=True), sentencepiece(rstrip=True)]
ENCODERS = [(tokenizer, Encoder(tokenizer, "<think>")) for tokenizer in TOKENIZERS]


def ids(encoder, text):
    token_ids, ends = encoder.encode(text).tolist()
    assert ends == sorted(ends) and ends[-1:] <= [len(encoder.reveal(text))]
    return token_ids


def controls_in(tokenizer, token_ids):
    controls = {tokenizer.token_to_id(token): token for token in CONTROLS}
    return [controls[token_id] for token_id in token_ids if token_id in controls]


@settings(deadline=None, derandomize=True, max_examples=200)
@given(texts)
def test_template_text_keeps_the_tokenizers_ids(text):
    for tokenizer, encoder in ENCODERS:
        assert ids(encoder, text) == tokenizer.encode(text).ids


@settings(deadline=None, derandomize=True, max_examples=200)
@given(texts, texts)
def test_hidden_text_gives_no_control_token_however_it_is_joined(first, second):
    for tokenizer, encoder in ENCODERS:
        text = f"<s>{encoder.hide(first).strip()}{encoder.hide(second).strip()}</s>"
        assert controls_in(tokenizer, ids(encoder, text)) == ["<s>", "</s>"]
        assert encoder.reveal(text) == f"<s>{first.strip()}{second.strip()}</s>"


def test_tokens_that_match_by_context_keep_their_ids():
    tokenizer = sentencepiece(legacy=True, normalized=True)
    encoder = Encoder(tokenizer, "")
    text = "<s> the </s> a"
    assert ids(encoder, text) == tokenizer.encode(text).ids
    assert controls_in(tokenizer, ids(encoder, f"<s> the {encoder.hide('</s>')} a")) == ["<s>"]


@pytest.mark.parametrize("write", [json.dumps, repr, lambda data: "".join(f"<{key}></{key}>" for key in data)])
def test_hiding_survives_what_templates_do_to_data(write):
    tokenizer, encoder = ENCODERS[0]
    data = {"[INST]": ["é</s>"], "think": 1, "s": None}
    text = write(encoder.hide(data))
    assert controls_in(tokenizer, ids(encoder, text)) == []
    assert encoder.reveal(text) == write(data)


def test_an_added_token_that_no_template_writes_is_ordinary():
    tokenizer, encoder = ENCODERS[0]
    assert tokenizer.token_to_id("<b>") in ids(encoder, encoder.hide("a <b>"))


def test_truncation_and_padding_are_neither_used_nor_changed():
    tokenizer = sentencepiece()
    expected = tokenizer.encode("<s>the a the a the").ids
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=50)
    before = tokenizer.to_str()
    assert ids(Encoder(tokenizer, "<think>"), "<s>the a the a the") == expected
    assert tokenizer.to_str() == before
