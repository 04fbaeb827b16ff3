"""How much memory a model needs, and how much there is."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from cgen.checkpoint import Checkpoint
from cgen.model.fused.families import Layout, head_dim, layer_kinds, misfit
from cgen.model.hf.recurrence import STATE_LAYERS, setting
from cgen_kernels.backend import Backend
from cgen_kernels.types import BLOCK_SIZE, Attention

PROCESS = Path("/proc/self")
_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
# For each version of cgroups: the file of the limit, the file of the use, and how memory.stat marks a whole subtree.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    return min([psutil.virtual_memory().available, *(room for group in _cgroups() for room in _room_in(*group))])


def _cgroups() -> Iterator[tuple[Path, str]]:
    """The folder and version of this process's memory cgroup, and of each visible one above it."""
    own = {}
    for line in _read(PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read(PROCESS / "mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        (root, folder), version = mount.split()[3:5], system.split()[0]
        if version in own and own[version].is_relative_to(root):  # a container sees only a part of the tree
            inner = own[version].relative_to(root)
            yield from ((folder / each, version) for each in (inner, *inner.parents))


def _room_in(folder: Path, version: str) -> Iterator[int]:
    """Under each limit of a cgroup. Other processes in it count, and cached files do not, since they give way."""
    limit_file, use_file, prefix = _CGROUP_FILES[version]
    stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
    cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    for limit in (_read(folder / limit_file), stat.get("hierarchical_memory_limit", "")):
        if limit.isdigit():
            yield int(limit) - int(_read(folder / use_file) or 0) + cached


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:  # not Linux, or no such controller
        return ""


def weight_bytes(checkpoint: Checkpoint, is_fp8: bool) -> int:
    """From the config alone, so that a model too large is refused before it is downloaded."""
    config = checkpoint.config
    own_size = own_dtype(checkpoint).itemsize
    if misfit(checkpoint):
        from cgen.model.hf.skeleton import count_bytes, skeleton  # transformers' models take a second to import

        return count_bytes(skeleton(checkpoint), 1 if is_fp8 else own_size, own_size)
    in_layers = Layout(config).num_weights
    in_tables = config.vocab_size * config.hidden_size * (1 if config.tie_word_embeddings else 2)
    return int(in_layers * (1 if is_fp8 else own_size) + in_tables * own_size)


def own_dtype(checkpoint: Checkpoint) -> torch.dtype:
    return checkpoint.config.dtype or torch.float32


def cache_dtype(checkpoint: Checkpoint, is_fp8: bool) -> torch.dtype:
    return torch.bfloat16 if is_fp8 else own_dtype(checkpoint)


def token_bytes(layers: Iterable[Attention], kernels: Backend, dtype: torch.dtype) -> int:
    """The keys and values of one token."""
    return sum(map(kernels.cache_size, layers)) * dtype.itemsize // BLOCK_SIZE


def cache_layers(config: Any) -> list[Attention]:
    """As far as the usual settings tell. Their sizes and windows are exact for the fused path; the others measure."""
    kinds = layer_kinds(config)
    layers = getattr(config, "per_layer_config", None) or [config] * len(kinds)
    return [
        _cache_layer(layer, kind)
        for layer, kind in zip(layers, kinds, strict=False)
        if kind not in STATE_LAYERS and hasattr(layer, "num_attention_heads")
    ]


def _cache_layer(config: Any, kind: str) -> Attention:
    num_heads, window = config.num_attention_heads, setting(config, _WINDOWS[kind]) if kind in _WINDOWS else None
    if rank := setting(config, "kv_lora_rank"):
        return Attention(
            0, num_heads, 1, rank + setting(config, "qk_rope_head_dim", default=0), window, latent_dim=rank
        )
    return Attention(0, num_heads, setting(config, "num_key_value_heads") or num_heads, head_dim(config), window)
