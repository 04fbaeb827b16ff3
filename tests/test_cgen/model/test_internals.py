"""The private names of transformers still mean what cgen takes them to mean."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import cgen
import families
from bench.gpu.random_llama import tokenizer
from cgen.checkpoint import Checkpoint
from cgen.model.hf import internals
from cgen.model.hf.skeleton import skeleton


def build(model_type, **settings):
    with torch.device("meta"):
        config = AutoConfig.for_model(model_type, **settings)
        config.num_hidden_layers = 1
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def test_what_models_say_of_their_attention_and_caches():
    llama, bloom = build("llama"), build("bloom")
    for ask in (internals.can_change_attention, internals.can_use_sdpa):
        assert ask(llama) and not ask(bloom)
    llama.set_attn_implementation("sdpa")
    assert [internals.attention_in_use(model) for model in (llama, bloom)] == ["sdpa", "eager"]
    assert internals.takes_dynamic_cache(llama) and not internals.takes_dynamic_cache(build("rwkv"))
    assert not internals.unused_tensors(llama) and any(
        "attn" in each for each in internals.unused_tensors(build("gpt2"))
    )


def test_buffers_are_computed_and_parameters_left_alone():
    model = build("llama", hidden_size=32, intermediate_size=32, num_attention_heads=2, vocab_size=8).to_empty(
        device="cpu"
    )
    model.lm_head.weight.data.fill_(7)
    model.model.rotary_emb.inv_freq.zero_()
    internals.initialize_buffers(model)
    torch.testing.assert_close(model.model.rotary_emb.inv_freq, 10000 ** -(torch.arange(8) / 8))
    assert (model.lm_head.weight == 7).all()


def test_the_gates_of_experts():
    plain, own = (build(name).model.layers[0].mlp.experts for name in ("mixtral", "gpt_oss"))
    assert internals.has_plain_gate(plain) and not internals.has_plain_gate(own)
    x = torch.tensor([[1.0, 3.0]])
    torch.testing.assert_close(internals.apply_gate(plain, x), 3 * torch.tensor([[1.0]]).sigmoid())
    torch.testing.assert_close(internals.apply_gate(own, x), 4 * torch.tensor([[1.702]]).sigmoid())
    assert internals.apply_last_norm(plain, x, torch.zeros(1, 1)) is x


def test_minimax_is_refused_where_its_rotary_dim_would_be_ignored(tmp_path):
    checkpoint = Checkpoint(str(families.save(tmp_path, "minimax_m2", tokenizer(300), rotary_dim=8)))
    assert len(skeleton(checkpoint).model.rotary_emb.inv_freq) == 4
    del checkpoint.config.rope_parameters["partial_rotary_factor"]  # as transformers 5.17 reads it
    with pytest.raises(cgen.ModelError, match=r"rotary_dim.*5\.18"):
        skeleton(checkpoint)
