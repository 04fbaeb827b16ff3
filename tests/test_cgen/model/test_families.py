"""Tiny random models of every family against transformers, on each path. They run on a GPU where there is one."""

import gc
import string
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import DynamicCache, PreTrainedTokenizerFast
from transformers.models.granite import modeling_granite

import cgen
import cgen.model.stock.runner
import families
from cgen.checkpoint import Checkpoint
from cgen.cli.check import check
from cgen.core.limits import Limits
from cgen.model import load_runner
from cgen.model.fused.families import FAMILIES
from cgen.model.hf.runner import CHUNKS
from tiny import FAN, ask, assert_valid, logits, tool

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CHUNK = CHUNKS[DEVICE]
FUSED = {"llama", "mistral", "mistral3", "gemma2", "gemma3", "gemma3_text", "phi3", "granite", "smollm3"}
FUSED |= {"qwen3_5", "qwen3_5_text", "lfm2"}
DENSE = {"num_local_experts": 0, "attention_multiplier": 0.2, "residual_multiplier": 0.3}
TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}<|endoftext|>{% endfor %}assistant: "
QUESTIONS = ["Hi", "What is the tide?", "What is the time in Lima, and in Oslo?", string.ascii_letters * 6]
LONGROPE = {  # as Phi-4-mini's config spells it
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
    "partial_rotary_factor": 0.5,
    "original_max_position_embeddings": 40,
}
SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}


@pytest.fixture(scope="module")
def tokenizer():
    """One token for each byte."""
    vocabulary = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    inner = Tokenizer(models.BPE(vocabulary, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|endoftext|>", chat_template=TEMPLATE)


@pytest.fixture
def save(tmp_path, tokenizer):
    return lambda name, **settings: families.save(tmp_path, name, tokenizer, torch.float32, **settings)


def load(folder, **options):
    return cgen.Engine(
        folder, device=DEVICE, dialect="hermes", **{"quantize": False, "kv_memory": 2**24, "threads": 1} | options
    )


def request(question, count=12):
    return {"messages": ask(question), "max_tokens": count, "constrain": False, "logprobs": True}


def assert_as_transformers(engine, questions=QUESTIONS, count=12, **options):
    """Alone and in a batch, the engine writes the tokens of transformers' `generate`, with the same probabilities."""
    model, requests = families.reference(engine.model), [request(question, count) for question in questions]
    alone = [engine.generate(**each) for each in requests]
    for each, *replies in zip(requests, alone, engine.batch(requests), strict=True):
        prompt = torch.tensor([engine.render(each["messages"], constrain=False).token_ids])
        output = model.generate(
            prompt, max_new_tokens=count, do_sample=False, output_logits=True, return_dict_in_generate=True, **options
        )
        logprobs = torch.cat(output.logits).log_softmax(1).amax(1).tolist()
        for reply in replies:
            tokens = [token.id for token in reply.tokens]
            assert tokens == output.sequences[0, prompt.shape[1] :].tolist()[: len(tokens)]
            assert len(logprobs) - len(tokens) <= (reply.finish_reason == "stop")
            assert [entry.logprob for entry in reply.logprobs] == pytest.approx(logprobs[: len(tokens)], abs=2e-3)
    return alone


@pytest.mark.parametrize("name", families.FAMILIES)
def test_each_family_writes_what_transformers_does(name, save):
    path = "fused" if name in FUSED else "stock" if name == "jamba" else "packed"
    with load(save(name)) as engine:
        assert engine.path == path
        assert_as_transformers(engine)
    assert f"Path:     {path}" in "\n".join(check(engine.model, dialect="hermes"))


@pytest.mark.parametrize(
    ("name", "settings", "path"),
    [
        ("llama", {"hidden_act": "gelu"}, "packed"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "packed"),
        ("gemma4_text", SHARED_KEYS, "packed"),
        ("phimoe", {"sliding_window": 30, "num_local_experts": 4}, "packed"),  # only its mask knows of the window
        # Its queries grow with their position, which no short sequence shows.
        ("llama4_text", {"no_rope_layers": [0, 0], "floor_scale": 100}, "packed"),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}, "fused"),
        ("gemma2", {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0}, "fused"),
        ("gemma2", {"attn_logit_softcapping": 0.5, "hidden_activation": "gelu"}, "packed"),
        ("granitemoehybrid", DENSE | {"position_embedding_type": "nope", "mamba_n_groups": 2}, "fused"),
        ("deepseek_v2", families.LATENT_MIXTURE | {"q_lora_rank": None, "v_head_dim": 24}, "packed"),
        ("qwen3_next", families.DELTA_MIXTURE, "packed"),
        ("lfm2", {"conv_L_cache": 5}, "stock"),
        ("mamba", {"state_size": 8}, "stock"),
    ],
)
def test_a_setting_that_changes_the_arithmetic_is_followed(name, settings, path, save):
    with load(save(name, **settings)) as engine:
        assert engine.path == path
        assert_as_transformers(engine)


def test_a_rotation_that_changes_with_the_length_changes_for_the_whole_sequence(save, monkeypatch):
    folder = save("phi3", **LONGROPE)
    with load(folder) as engine:
        assert engine.path == "fused"
        assert_as_transformers(engine, use_cache=False)  # the second question passes the switch as it is answered
    monkeypatch.delitem(FAMILIES, "phi3")
    with load(folder) as engine, load(folder, max_context=40) as short:
        assert (engine.path, short.path) == ("stock", "packed")
        assert_as_transformers(engine, QUESTIONS[1:2], use_cache=False)
        assert_as_transformers(short, QUESTIONS[:1])


def test_a_model_that_mixes_rows_outside_attention_is_found_out(save, monkeypatch, caplog):
    monkeypatch.delitem(FAMILIES, "granite")
    forward = modeling_granite.GraniteMLP.forward
    monkeypatch.setattr(modeling_granite.GraniteMLP, "forward", lambda self, x: forward(self, x + x.cumsum(1) / 50))
    with load(save("granite")) as engine:
        assert engine.path == "stock"
        assert_as_transformers(engine, use_cache=False)
    assert "rereads" in caplog.text
    monkeypatch.setattr(modeling_granite.GraniteMLP, "forward", lambda self, x: forward(self, x + x.flip(1)))
    with pytest.raises(cgen.ModelError, match="not causal"):
        load(engine.model)


def test_a_model_that_takes_tokens_singly_reads_a_prompt_longer_than_its_first_pass(save, monkeypatch):
    monkeypatch.setattr(cgen.model.stock.runner, "MAX_FIRST_PASS", 50)
    with load(save("jamba")) as engine:
        assert_as_transformers(engine, QUESTIONS[2:3])


@pytest.mark.parametrize(("name", "path"), [("gemma2", "fused"), ("qwen3_moe", "packed"), ("jamba", "stock")])
def test_calls_are_valid_in_fp8_on_each_path(name, path, save):
    options = {"messages": ask("Fan." * (CHUNK // 4)), "tools": [FAN], "tool_choice": "set_fan", "temperature": 1.5}
    with load(save(name, max_position_embeddings=4096), quantize=True) as engine:
        assert engine.path == path
        replies = [*engine.batch([options | {"seed": seed} for seed in range(3)]), engine.generate(**options)]
    for reply in replies:
        assert reply.tool_calls
        assert_valid(reply, [FAN])
    assert bool(replies[-1].usage.cached_tokens) == (path != "stock")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("lfm2", {}),
        ("qwen3_5_text", {}),
        ("granitemoehybrid", DENSE),
        ("gemma3_text", {}),
        ("deepseek_v3", {"first_k_dense_replace": 2}),  # a router is torch's, whose sums depend on the batch
        ("phi3", LONGROPE),
    ],
)
def test_drafts_prefixes_and_batches_change_no_bit(name, settings, save):
    folder, tools = save(name, **settings), [tool("a", "a" * 40)]
    few = dict.fromkeys(range(70, 73), 10) | {256: -100}  # a reply of few letters, which drafts often guess
    first = ask("b" * 70)
    later = [*first, {"role": "assistant", "content": "Yes."}, *ask("Go on.")]
    requests = [request("", 24) | {"messages": each, "tools": tools} for each in (first, ask("c"), later)]
    requests = [each | {"logit_bias": few} for each in (*requests, request("Hi", 40))]
    with (
        load(folder, quantize=True) as engine,
        load(folder, quantize=True, prefix_cache=False, speculate=False) as plain,
    ):
        replies, expected = ([each.generate(**request) for request in requests] for each in (engine, plain))
        together, pieces = engine.batch(requests), engine.render(**requests[0]).pieces
        shaped = {"response_format": {"type": "json_object"}, "max_tokens": 1, "tools": tools}
        usages = [engine.generate(question, **shaped).usage for question in "de"]
        assert usages[1].cached_tokens >= engine.render("e", **shaped).pieces.num_leading > pieces.num_opening
    assert [reply.logprobs for reply in replies + together] == [reply.logprobs for reply in expected] * 2
    assert sum(reply.stats.drafted for reply in replies)
    cached = [reply.usage.cached_tokens for reply in replies]
    assert cached[0] == 0 < pieces.num_opening == cached[1] and cached[2] >= pieces.num_opening + 70


def test_time_steps_that_a_checkpoint_leaves_unquantized_keep_a_hybrid_fused(save, tmp_path_factory):
    source, folder = save("qwen3_5_text"), tmp_path_factory.mktemp("steps")
    quantize = pytest.importorskip("cgen.quantize").quantize  # a GPU machine may lack compressed-tensors
    tensors = load_file(file := quantize(source, folder / "fp8") / "model.safetensors")
    for name in (f"model.layers.0.linear_attn.in_proj_{part}.weight" for part in "ab"):
        tensors[name] = tensors[name].float() * tensors.pop(f"{name}_scale")
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    limits = Limits(threads=1, kv_memory=2**24)
    fused, packed = (
        load_runner(Checkpoint(str(file.parent)), DEVICE, True, limits, path) for path in ("fused", "packed")
    )
    assert (fused.route.path, packed.route.path) == ("fused", "packed")
    torch.testing.assert_close(logits(fused, [5, 6, 7]), logits(packed, [5, 6, 7]), atol=0.05, rtol=0)


def test_a_batch_changes_no_probability_on_the_stock_path(save):
    requests = [request(question) for question in QUESTIONS]
    with load(save("lfm2", conv_L_cache=5), quantize=True) as engine:
        for each, reply in zip(requests, engine.batch(requests), strict=True):
            expected = [entry.logprob for entry in engine.generate(**each).logprobs]
            assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["granite", "qwen3_5_text", "nemotron_h", "jamba"])
def test_logits_are_right_after_going_back_to_resample(name, save, tokenizer, monkeypatch):
    prompts, finish = [], cgen.Reply.of  # the last attempt's prompt shows the broken rule
    monkeypatch.setattr(cgen.Reply, "of", lambda each: prompts.append(each.prompt.token_ids) or finish(each))
    picky = tool("pick", number={"type": "integer", "minimum": 10, "maximum": 99, "not": {"multipleOf": 3}})
    options = {"messages": ask("Hi"), "tools": [picky], "tool_choice": "pick", "logprobs": True, "top_logprobs": 2}
    model = families.reference(folder := save(name))
    with load(folder) as engine:
        replies = (engine.generate(**options, temperature=5, seed=seed) for seed in range(40))
        reply = next(reply for reply in replies if reply.stats.resamples)
    assert_valid(reply, [picky])
    prompt, tokens = prompts[-1], [token.id for token in reply.tokens]
    with torch.no_grad():
        expected = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 :]
    place = max(place for place, token in enumerate(reply.tokens) if token.bytes.isdigit())
    best = reply.logprobs[place].top_logprobs
    first, second = expected[place, tokenizer.convert_tokens_to_ids([entry.token for entry in best])].tolist()
    assert best[0].logprob - best[1].logprob == pytest.approx(first - second, abs=2e-3)


@pytest.mark.parametrize("name", ["gemma4_text", "lfm2"])
def test_sequences_that_outgrow_the_cache_give_way_and_go_on(name, save):
    with load(save(name), kv_memory={"gemma4_text": 100_000, "lfm2": 90_000}[name]) as engine:
        assert 70 < engine.max_context < 260
        assert_as_transformers(engine, ["Hi", "Ho", "Ha", "He"], count=45)
        assert engine.load.num_used_blocks == 0


@pytest.mark.parametrize(
    ("name", "settings", "num_kept"),
    [
        ("mistral", {}, 0),
        ("gemma3_text", {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}, 128),
        ("llama4_text", {}, 128),
        ("deepseek_v3", {"num_attention_heads": 16, "num_key_value_heads": 16}, 2 * 96),
    ],
)
def test_a_long_context_keeps_only_full_layers_and_latents(name, settings, num_kept, save):
    """`num_kept` is the most numbers that a token may take. Any of these models would take 256 or more."""
    length, folder = 8 * CHUNK, save(name, **settings, max_position_embeddings=8 * CHUNK)
    with load(folder, kv_memory=4 * (num_kept * length + 384 * (CHUNK + 128) * (name != "deepseek_v3"))) as engine:
        assert engine.max_context == length
        assert_as_transformers(engine, [(string.ascii_letters * CHUNK)[: length - 40]], count=4)


def test_a_cache_goes_with_its_sequence(save, monkeypatch):
    caches = weakref.WeakSet()

    def new_cache(**options):
        caches.add(cache := DynamicCache(**options))
        return cache

    monkeypatch.setattr(cgen.model.stock.runner, "DynamicCache", new_cache)
    with load(save("lfm2", conv_L_cache=5)) as engine:
        stream = engine.stream(**request("Hi", 2000), logit_bias={256: -100})
        next(stream)
        gc.collect()
        assert len(caches) == 1
        stream.close()
        engine.generate(**request("Hi"))
        assert not caches


def test_other_threads_keep_their_number_of_torch_threads(save):
    default = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with load(save("gpt2")) as engine, ThreadPoolExecutor(1) as thread:
            engine.generate(**request("Hi"))
            assert torch.get_num_threads() == thread.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(default)
