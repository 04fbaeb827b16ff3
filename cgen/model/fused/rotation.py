"""The angles by which a model turns its queries and keys."""

from typing import Any, NamedTuple

import numpy as np
import torch

from cgen.model.fused.families import head_dim, rope_settings
from cgen.model.hf.recurrence import setting


class Rotation(NamedTuple):
    """Each way that a model's layers rotate has its own columns."""

    frequencies: np.ndarray  # fp32 [2, angles]: for a sequence of up to `switch` tokens, and for a longer one
    factors: np.ndarray  # fp32 [angles]
    switch: int | None = None

    def waves(self, positions: np.ndarray, is_long: np.ndarray | int) -> list[np.ndarray]:
        """The cosines and sines, fp32 [rows, angles]. `is_long` is 0 or 1, for all rows or for each."""
        angles = positions[:, None].astype(np.float32) * self.frequencies[is_long]
        return [wave(angles) * self.factors for wave in (np.cos, np.sin)]


def read_rotation(config: Any, kinds: list[str]) -> tuple[Rotation, list[range]]:
    """For layers of these `kinds`, with the columns of each."""
    settings = config.rope_parameters or {}
    ways = [kind if kind in settings else None for kind in kinds]
    factors: list[float] = []
    frequencies, columns, switch = np.empty((2, 0), np.float32), {}, None
    for way in dict.fromkeys(ways):
        own = rope_settings(config, way or "")
        switch = own["original_max_position_embeddings"] if own.get("rope_type") == "longrope" else switch
        (short, factor), (long, _) = (
            _frequencies(config, own, way, length) for length in (None, switch and switch + 1)
        )
        columns[way] = range(len(factors), len(factors) + len(short))
        frequencies, factors = np.hstack([frequencies, [short, long]]), factors + [factor] * len(short)
    has_rope = not hasattr(type(config), "position_embedding_type") or config.position_embedding_type == "rope"
    is_rotated = setting(config, "no_rope_layers") or [has_rope] * len(kinds)  # despite the name
    used = [columns[way] if is_rotated[layer] else range(0) for layer, way in enumerate(ways)]
    return Rotation(frequencies, np.array(factors, np.float32), switch), used


def _frequencies(
    config: Any, settings: dict[str, Any], way: str | None, length: int | None
) -> tuple[np.ndarray, float]:
    if (rope_type := settings.get("rope_type", "default")) == "default":
        size = int(head_dim(config) * settings.get("partial_rotary_factor", 1))
        return (1 / settings["rope_theta"] ** (torch.arange(0, size, 2) / size)).numpy(), 1.0
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # a start from the cache needs no transformers

    frequencies, factor = ROPE_INIT_FUNCTIONS[rope_type](config, seq_len=length, layer_type=way)
    return frequencies.numpy(), factor
