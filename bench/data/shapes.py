"""Checkpoints in the shapes of real models, with random weights that no file holds."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cgen.checkpoint import Checkpoint
from cgen.checkpoint.files import Stored
from cgen.model import memory
from cgen.model.fused.families import Layout, head_dim
from cgen.model.hf.skeleton import skeleton
from cgen_kernels import reference

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_NUM_RANDOM = 2**22 + 1  # numbers, which repeat; no width divides this


def _shape(model_type: str, *sizes: int, vocab_size: int, **settings: Any) -> dict[str, Any]:
    settings = {"max_position_embeddings": 8192, "tie_word_embeddings": True, "dtype": "bfloat16"} | settings
    return {"model_type": model_type, **dict(zip(_SIZES, sizes, strict=True)), "vocab_size": vocab_size, **settings}


_QWEN: dict[str, Any] = {"vocab_size": 248_320, "head_dim": 256, "linear_num_key_heads": 16}
_EXPERTS: dict[str, Any] = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128}
_LFM2_LAYERS = ["full_attention" if layer in (2, 5, 8, 10, 12, 14) else "conv" for layer in range(16)]
SHAPES = {
    "Qwen3.5-0.8B": _shape("qwen3_5_text", 1024, 3584, 24, 8, 2, **_QWEN, linear_num_value_heads=16),
    "LFM2-1.2B": _shape("lfm2", 2048, 12288, 16, 32, 8, vocab_size=65_536, layer_types=_LFM2_LAYERS),
    "Qwen3.5-9B": _shape(
        "qwen3_5_text", 4096, 12288, 32, 16, 4, **_QWEN, linear_num_value_heads=32, tie_word_embeddings=False
    ),
    "Qwen3-30B-A3B": _shape(
        "qwen3_moe", 2048, 6144, 48, 32, 4, vocab_size=151_936, **_EXPERTS, tie_word_embeddings=False
    ),
    "tiny": _shape("lfm2", 64, 384, 2, 2, 1, vocab_size=300, layer_types=["conv", "full_attention"]),
}


class RandomCheckpoint(Checkpoint):
    """It writes its config to `folder`. A tensor is made on `device` when it is read."""

    def __init__(self, folder: Path, settings: dict[str, Any], device: str = "cpu") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(settings))
        super().__init__(str(folder))
        self._numbers = (
            (torch.randn(_NUM_RANDOM, generator=torch.Generator().manual_seed(0)) / 50).bfloat16().to(device)
        )

    @functools.cached_property
    def tensors(self) -> dict[str, Stored]:
        parameters = skeleton(self).named_parameters()
        return {name: Stored(self.folder / "config.json", tuple(each.shape), "BF16") for name, each in parameters}

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        stored = self.stored(name)
        numbers = self._numbers[: stored.size].repeat(-(-stored.size // _NUM_RANDOM))
        return numbers[: stored.size].view(stored.shape) + (len(stored.shape) == 1)


def llama_like(checkpoint: Checkpoint) -> dict[str, Any]:
    """The settings of a Llama of a hybrid's width, depth and vocabulary, whose MLP makes up the same bytes."""
    config, layout = checkpoint.config, Layout(checkpoint.config)
    num_heads, num_kv_heads, size = config.num_attention_heads, config.num_key_value_heads, head_dim(config)
    channels = layout.num_weights // config.num_hidden_layers // config.hidden_size
    inner = round((channels - 2 * (num_heads + num_kv_heads) * size) / 3 / 64) * 64
    sizes = config.hidden_size, inner, config.num_hidden_layers, num_heads, num_kv_heads
    return _shape(
        "llama", *sizes, vocab_size=config.vocab_size, head_dim=size, tie_word_embeddings=config.tie_word_embeddings
    )


def bytes_per_pass(checkpoint: Checkpoint, context: float) -> float:
    """The weights, keys and values that one row reads, in FP8. Recurrent states are left out."""
    config = checkpoint.config
    table = config.vocab_size * config.hidden_size * memory.own_dtype(checkpoint).itemsize
    unread = 0 if config.tie_word_embeddings else table  # a pass reads the head, but only one row of the embedding
    if num_used := getattr(config, "num_experts_per_tok", 0):
        in_experts = sum(each.numel() for name, each in skeleton(checkpoint).named_parameters() if ".experts." in name)
        unread += in_experts * (1 - num_used / config.num_local_experts)
    return memory.weight_bytes(checkpoint, is_fp8=True) - unread + kv_bytes(checkpoint, context)


def kv_bytes(checkpoint: Checkpoint, num_tokens: float) -> float:
    layers, dtype = memory.cache_layers(checkpoint.config), memory.cache_dtype(checkpoint, True)
    return memory.token_bytes(layers, reference, dtype) * num_tokens
