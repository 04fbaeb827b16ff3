"""Llama-shaped models as a stack of fused sublayers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cgen.checkpoint import Checkpoint
from cgen.checkpoint.fp8 import HEAD
from cgen.checkpoint.progress import Progress
from cgen.checkpoint.weights import Weights
from cgen_kernels.types import Attention, Matrix, Norm, Sublayer

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change with the length of the sequence
EMBEDDING = "model.embed_tokens"
STACKED = {"self_attn": ("q", "k", "v"), "mlp": ("gate", "up")}


@dataclass(frozen=True)
class Decoder:
    embedding: Matrix
    sublayers: list[Sublayer]
    norm: Norm
    head: Matrix
    frequencies: np.ndarray  # fp32 [head_dim / 2]
    rope_factor: float

    @property
    def cache_shape(self) -> tuple[int, int, int]:
        """The layers, KV heads and `head_dim`."""
        attentions = [each.attention for each in self.sublayers if each.attention]
        return len(attentions), attentions[0].num_kv_heads, attentions[0].head_dim


def misfit(checkpoint: Checkpoint) -> str | None:
    """What these sublayers would compute wrongly, if anything."""
    config = checkpoint.config
    if checkpoint.is_multimodal:
        return "the fused path does not read multimodal checkpoints"
    if config.model_type not in MODEL_TYPES:
        return f"the fused path does not know model_type {config.model_type!r}"
    settings = {
        "hidden_act": (config.hidden_act, ("silu", "swish")),
        "rope_type": (config.rope_parameters.get("rope_type", "default"), ROPE_TYPES),
        "partial_rotary_factor": (config.rope_parameters.get("partial_rotary_factor", 1), (1,)),
        "is_causal": (getattr(config, "is_causal", True), (True,)),
    }
    for name, (value, supported) in settings.items():
        if value not in supported:
            return f"the fused path does not know {name} {value!r}"
    return None


def stored_misfit(weights: Weights) -> str | None:
    """What keeps a Llama-shaped model's tensors from these sublayers, if anything."""
    if f"{EMBEDDING}.weight" not in weights.checkpoint.tensors:
        return "its tensors do not have Llama's names"
    for layer in range(weights.checkpoint.config.num_hidden_layers):
        for module, parts in STACKED.items():
            if not weights.can_stack(f"model.layers.{layer}.{module}.{part}_proj" for part in parts):
                return f"its {', '.join(parts)} projections are not quantized alike"
    return None


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def read_decoder(weights: Weights) -> Decoder:
    config = weights.checkpoint.config
    embedding = weights.table(EMBEDDING, config.vocab_size, config.hidden_size)
    # Some tied checkpoints store the head too. Like transformers, trust the stored one.
    is_tied = config.tie_word_embeddings and f"{HEAD}.weight" not in weights.checkpoint.tensors
    head = embedding if is_tied else weights.linear({HEAD: config.vocab_size}, config.hidden_size)
    layers = Progress(range(config.num_hidden_layers), desc="Loading the weights", unit="layer")
    sublayers = [read(weights, layer) for layer in layers for read in (_read_attention, _read_mlp)]
    norm = weights.norm("model.norm", config.hidden_size, config.rms_norm_eps)
    weights.check_all_read(unused=("rotary_emb.inv_freq",))
    return Decoder(embedding, sublayers, norm, head, *_rope(config))


def _read_attention(weights: Weights, layer: int) -> Sublayer:
    config, prefix = weights.checkpoint.config, f"model.layers.{layer}"
    size, eps = head_dim(config), config.rms_norm_eps
    counts = {"q": config.num_attention_heads, "k": config.num_key_value_heads, "v": config.num_key_value_heads}
    has_norms = config.model_type == "qwen3"
    query_norm, key_norm = (
        weights.norm(f"{prefix}.self_attn.{part}_norm", size, eps) if has_norms else None for part in "qk"
    )
    return Sublayer(
        weights.norm(f"{prefix}.input_layernorm", config.hidden_size, eps),
        weights.linear(
            {f"{prefix}.self_attn.{part}_proj": count * size for part, count in counts.items()}, config.hidden_size
        ),
        Attention(layer, counts["q"], counts["k"], size, _window(config, layer), query_norm, key_norm),
        weights.linear({f"{prefix}.self_attn.o_proj": config.hidden_size}, counts["q"] * size),
    )


def _read_mlp(weights: Weights, layer: int) -> Sublayer:
    config, prefix = weights.checkpoint.config, f"model.layers.{layer}"
    halves = {f"{prefix}.mlp.{part}_proj": config.intermediate_size for part in ("gate", "up")}
    return Sublayer(
        weights.norm(f"{prefix}.post_attention_layernorm", config.hidden_size, config.rms_norm_eps),
        weights.linear(halves, config.hidden_size, gated=True),
        None,
        weights.linear({f"{prefix}.mlp.down_proj": config.hidden_size}, config.intermediate_size),
    )


def _window(config: Any, layer: int) -> int | None:
    if config.model_type == "llama":
        return None
    slides = config.model_type == "mistral" or config.layer_types[layer] == "sliding_attention"
    return config.sliding_window if slides else None


def _rope(config: Any) -> tuple[np.ndarray, float]:
    kind, size = config.rope_parameters.get("rope_type", "default"), head_dim(config)
    if kind == "default":
        return (1 / config.rope_parameters["rope_theta"] ** (torch.arange(0, size, 2) / size)).numpy(), 1.0
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # a start from the cache needs no transformers

    frequencies, factor = ROPE_INIT_FUNCTIONS[kind](config)
    return frequencies.numpy(), factor
