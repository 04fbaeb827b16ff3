"""What a model asks of attention, including what would show only in a long sequence."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from cgen.model.packed.latent import latent_of
from cgen.model.stock.runner import cache_keyword
from cgen_kernels.types import Attention

RECORDING = "cgen_recording"
NUM_ROWS = 8
TOLERANCE = 1e-3  # relative; far above the rounding of fp32
FOLLOWED = ("scaling", "sliding_window", "softcap", "s_aux")
HARMLESS = ("is_causal", "position_ids", "cache_position", "use_cache", "return_dict")


class UnfitError(Exception):
    """Why a model cannot take a path."""


@dataclass(frozen=True)
class Mask:
    """Stands for a mask of any size. A model that computes with its mask fails on it."""

    is_visible: Callable[..., Tensor]

    def __getitem__(self, parts: tuple[slice, ...]) -> "Mask":
        if any(part.start or part.stop or part.step for part in parts):
            raise UnfitError("it cuts its attention mask")
        return self


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    options: dict[str, Any]
    is_latent: bool


class _LongCache(DynamicCache):
    """Empty, but says otherwise."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length


def agree(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and bool(
        ((actual - expected).norm(dim=-1) <= TOLERANCE * expected.norm(dim=-1)).all()
    )


def check_attention(model: Any, tokens: Tensor, max_context: int) -> list[Attention]:
    """The model's calls of attention, if the kernels can make them exactly.

    Its attention implementation must be `RECORDING`. `tokens` is int64 [1, NUM_ROWS or more].
    """
    positions = torch.arange(NUM_ROWS, device=tokens.device)[None]

    def run(positions: Tensor, **inputs: Any) -> list[Call]:
        calls: list[Call] = []
        model(input_ids=tokens[:, :NUM_ROWS], position_ids=positions, use_cache=bool(inputs), calls=calls, **inputs)
        return calls

    def is_changed(others: list[Call], rows: slice) -> bool:
        return not all(
            agree(actual[:, :, rows], expected[:, :, rows])
            for call, other in zip(calls, others, strict=True)
            for expected, actual in zip(call[:3], other[:3], strict=True)
        )

    if not (calls := run(positions)):
        raise UnfitError("it does not use transformers' attention interface")
    chunk = getattr(model.config, "attention_chunk_size", None)
    layers = [_layer(call, max_context, chunk) for call in calls]
    if is_changed(run(positions.where(positions < NUM_ROWS - 1, max_context - 1)), slice(-1)):
        raise UnfitError("its rotation depends on the length of the sequence")
    cache = _LongCache(max(0, max_context - NUM_ROWS))
    if (keyword := cache_keyword(model)) and is_changed(run(positions, **{keyword: cache}), slice(None)):
        raise UnfitError("it takes positions from its cache")
    return layers


def _layer(call: Call, max_context: int, chunk: int | None) -> Attention:
    """Its `head_dim` is the wider of keys and values, and even; zeros pad the rest."""
    for name, value in call.options.items():
        if name not in (*FOLLOWED, *HARMLESS) and (isinstance(value, Tensor) or value):
            raise UnfitError(f"its attention takes {name}")
    window, is_chunked = _window(call.mask, max_context, chunk, call.query.device)
    scale, stated_window, cap, sinks = map(call.options.get, FOLLOWED)
    if stated_window and min(stated_window, max_context) != (window or max_context):
        raise UnfitError("its sliding window is not that of its mask")
    size = max(call.key.shape[-1], call.value.shape[-1])
    return Attention(
        0,
        call.query.shape[1],
        call.key.shape[1],
        size + size % 2,
        window,
        angles=range(0),
        scale=float(scale or call.query.shape[-1] ** -0.5),
        cap=cap,
        sinks=None if sinks is None else sinks.detach().flatten().float(),
        is_chunked=is_chunked,
        latent_dim=call.value.shape[-1] * call.is_latent,
    )


def _window(mask: Any, max_context: int, chunk: int | None, device: torch.device) -> tuple[int | None, bool]:
    """Its length, and whether it is a chunk."""
    if not isinstance(mask, Mask):
        raise UnfitError("it builds its own attention mask")
    keys = torch.arange(max_context, device=device)
    queries = keys[[0, max_context // 2, max(0, max_context - 2), max_context - 1], None]
    is_visible = mask.is_visible(keys[0], keys[0], queries, keys)
    window = int(is_visible[-1].sum())
    if is_visible.equal((keys <= queries) & (keys > queries - window)):
        return window if window < max_context else None, False
    if chunk and is_visible.equal((keys <= queries) & (keys >= queries - queries % chunk)):
        return chunk, True
    raise UnfitError("its attention mask is not causal, a sliding window or in chunks")


def _record(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Each row sees only itself, so it does not matter where the others are."""
    if (calls := options.pop("calls", None)) is None:
        raise UnfitError("it does not pass keywords on to its attention")
    latent = latent_of(module)
    calls.append(Call(query, key, value, attention_mask, options, is_latent=bool(latent)))
    result = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1).transpose(1, 2).contiguous()
    return latent.expand(result) if latent else result, None


AttentionInterface.register(RECORDING, _record)
AttentionMaskInterface.register(RECORDING, lambda *, mask_function, **_: Mask(mask_function))
