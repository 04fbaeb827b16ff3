"""How much memory a model needs, and how much there is."""

from pathlib import Path

import psutil
import torch

from cgen.checkpoint.files import Checkpoint
from cgen.model.fused.decoder import MODEL_TYPES, head_dim
from cgen_kernels.types import BLOCK_SIZE

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    available = psutil.virtual_memory().available
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        return min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


def weight_bytes(checkpoint: Checkpoint, is_fp8: bool) -> int:
    """From the config alone, so that a model too large is refused before it is downloaded."""
    config = checkpoint.config
    own_size = own_dtype(checkpoint).itemsize
    if config.model_type not in MODEL_TYPES:
        from cgen.model.hf.skeleton import count_bytes, skeleton  # transformers' models take a second to import

        return count_bytes(skeleton(checkpoint), 1 if is_fp8 else own_size, own_size)
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads) * head_dim(config)
    in_layers = config.num_hidden_layers * config.hidden_size * (heads + 3 * config.intermediate_size)
    in_tables = config.vocab_size * config.hidden_size * (1 if config.tie_word_embeddings else 2)
    return int(in_layers * (1 if is_fp8 else own_size) + in_tables * own_size)


def own_dtype(checkpoint: Checkpoint) -> torch.dtype:
    return checkpoint.config.dtype or torch.float32


def cache_dtype(checkpoint: Checkpoint, is_fp8: bool) -> torch.dtype:
    return torch.bfloat16 if is_fp8 else own_dtype(checkpoint)


def block_bytes(checkpoint: Checkpoint, is_fp8: bool) -> int:
    config = checkpoint.config
    numbers = config.num_hidden_layers * 2 * config.num_key_value_heads * head_dim(config) * BLOCK_SIZE
    return int(numbers * cache_dtype(checkpoint, is_fp8).itemsize)


def describe_bytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
