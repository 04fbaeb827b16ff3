"""Try a path on a few tokens, against the model's own forward pass over the whole sequence.

A difference in the last bit flips a rounding to FP8, and that noise would hide real faults. So during a probe the
linear layers are small fp32 stand-ins, which also spares reading the weights.
"""

import contextlib
import functools
import itertools
import re
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cgen.core.batch import Batch
from cgen.core.states import StatePool
from cgen.model.hf import internals
from cgen.model.hf.experts import Experts
from cgen.model.hf.linear import Linear
from cgen.model.hf.runner import blaming
from cgen.model.packed.adapt import adapt, recurrences
from cgen.model.packed.attention import PAGED
from cgen.model.packed.runner import PackedRunner
from cgen.model.paging import Paging
from cgen.model.select.attention_check import RECORDING, UnfitError, agree, check_attention
from cgen.model.select.predict import has_softcap, rope_switch
from cgen.model.stock.runner import Feed, Footprint, Habits, State, StockRunner
from cgen_kernels import reference
from cgen_kernels.types import Attention, Matrix, num_mask_words

CUTS = (0, 6, 11, 12, 14)  # a prompt, several tokens on a filled cache, one, and several again
RANK = 32  # of a stand-in


class StandIn:
    """The part of a backend that reads weights, with a fixed random function for each name and shape."""

    IS_GPU = False

    def __init__(self, name: str) -> None:
        self._seed = zlib.crc32(name.encode())
        self._noise = functools.cache(self._make_noise)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return x @ self._noise(matrix.num_inputs, RANK, x.device) @ self._noise(RANK, matrix.num_outputs, x.device)

    def head(self, x: Tensor, matrix: Matrix, norm: None, masks: Tensor) -> Tensor:
        """A probe's masks forbid the odd tokens."""
        logits = self.linear(x, matrix)
        logits[:, 1::2] = -torch.inf
        return logits

    def _make_noise(self, height: int, width: int, device: torch.device) -> Tensor:
        generator = torch.Generator().manual_seed(self._seed)
        return (torch.randn(height, width, generator=generator, dtype=torch.float32) / height**0.5).to(device)


@contextlib.contextmanager
def probing(model: Any, device: torch.device) -> Iterator["Probe"]:
    # Experts differ only in their numbers. With one stand-in for all, a near tie in a router changes nothing.
    stand_in = functools.cache(StandIn)
    layers = {module: module.kernels for module in model.modules() if isinstance(module, Linear | Experts)}
    for name, module in model.named_modules():
        if module in layers:
            module.kernels = stand_in(re.sub(r"\d+", "", name))
    try:
        with torch.no_grad():  # a weight that is unpacked now must not be an inference tensor
            yield Probe(model, device)
    finally:
        for module, kernels in layers.items():
            module.kernels = kernels


class Probe:
    """Each method raises `UnfitError` if the model fails."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device, self._config = model, device, model.config.get_text_config()
        size = self._config.vocab_size
        # Special tokens lie at either end of a vocabulary. The two sequences differ only after the first cut.
        self._tokens = np.random.default_rng(0).integers(size // 4, size // 2, (2, CUTS[-1]))
        self._tokens[1, : CUTS[1]] = self._tokens[0, : CUTS[1]]
        with blaming("its forward pass fails", UnfitError):
            self._expected = torch.cat([self._whole(0), self._whole(1)])
        if not self._expected.isfinite().all():
            raise UnfitError("its logits are not finite; its weights are damaged")
        if self._expected.shape != (2, CUTS[-1], size):
            raise UnfitError("it does not give one logit for each token of its vocabulary")
        if not agree(*self._expected[:, : CUTS[1]]):
            raise UnfitError("it is not causal: later tokens change the logits of earlier ones")

    def pack(self, max_context: int) -> list[Attention]:
        """Leave the model with the packed path's attention, and give the settings of each call of that."""
        with self._trying(RECORDING), contextlib.ExitStack() as undoing:
            undoing.callback(adapt(self._model, reference, torch.float32))
            layers = check_attention(self._model, self._row(0), max_context)
            self._model.set_attn_implementation(PAGED)
            self._compare_packed(layers)
        return layers

    def stock(self) -> tuple[Habits, Footprint]:
        """The fastest way to feed the model that is right."""
        if internals.can_use_sdpa(self._model) and not has_softcap(self._config):
            with contextlib.suppress(UnfitError), self._trying("sdpa"):  # it never holds all the scores at once
                if not agree(self._whole(0)[0], self._expected[0]):
                    raise UnfitError("sdpa changes its logits")
        feeds: tuple[Feed, ...] = ("several", "one")
        for feed in feeds:
            with contextlib.suppress(UnfitError), blaming("it fails on a cache", UnfitError):
                return self._compare_stock(feed)
        with blaming("its forward pass fails", UnfitError):
            return self._compare_stock("all")

    def _compare_packed(self, layers: list[Attention]) -> None:
        paging = Paging.of(layers, reference)
        tables = np.arange(2 * paging.tables.num_all, dtype=np.int32).reshape(-1, 2, 1)
        cache = paging.new_cache(reference, tables.size, torch.float32, self._device)
        states = StatePool(recurrent, 2, 0) if (recurrent := recurrences(self._model)) else None
        runner = PackedRunner(self._model, reference, self._device, cache, states)
        mask = np.full(num_mask_words(runner.vocabulary_size), 0x55555555, np.int32)
        for start, end in itertools.pairwise(CUTS):
            count = end - start
            batch = Batch(
                tokens=self._tokens[:, start:end].ravel(),
                positions=np.tile(np.arange(start, end, dtype=np.int32), 2),
                query_starts=np.array([0, count, 2 * count], np.int32),
                block_tables=tables,
                logit_rows=np.array([count - 1, 2 * count - 1], np.int32),
            )
            if not agree(runner.logits(batch, np.stack([mask] * 2))[:, ::2], self._expected[:, end - 1, ::2]):
                raise UnfitError("packed rows change its logits")

    def _compare_stock(self, feed: Feed) -> tuple[Habits, Footprint]:
        habits = Habits(feed, rope_switch(self._config))
        runner = StockRunner(self._model, reference, self._device, habits, 0, 0)
        states, sizes = (State(), State()), []
        for end in CUTS[1:]:
            for index, state in enumerate(states):  # in turns, since some models keep state in their modules
                logits = runner.advance(state, self._tokens[index, :end].tolist(), end)
                if logits is None or not agree(logits[0], self._expected[index, end - 1]):
                    raise UnfitError("its logits depend on the length of the sequence or on earlier passes")
            sizes.append(_num_bytes(states[0].cache))
        # A layer with a window stops growing, so the start of a sequence gives the bound.
        per_token = max(1, (sizes[1] - sizes[0]) // (CUTS[2] - CUTS[1]))
        return habits, Footprint(max(0, sizes[0] - CUTS[1] * per_token), per_token)

    @contextlib.contextmanager
    def _trying(self, attention: str) -> Iterator[None]:
        """Change the model's attention implementation, and change it back on a failure."""
        original = internals.attention_in_use(self._model)
        try:
            with blaming("it fails with another attention than its own", UnfitError):
                self._model.set_attn_implementation(attention)
                yield
        except UnfitError:
            self._model.set_attn_implementation(original)
            raise

    def _whole(self, index: int) -> Tensor:
        return self._model(input_ids=self._row(index), use_cache=False, return_dict=True).logits

    def _row(self, index: int) -> Tensor:
        return torch.from_numpy(self._tokens[index : index + 1]).to(self._device)


def _num_bytes(holder: object) -> int:
    """Of the tensors in a cache, whatever its class."""
    if isinstance(holder, Tensor):
        return holder.nbytes
    if isinstance(holder, list | tuple):
        return sum(map(_num_bytes, holder))
    if isinstance(holder, dict):
        return sum(map(_num_bytes, holder.values()))
    return 0 if callable(holder) else _num_bytes(vars(holder)) if hasattr(holder, "__dict__") else 0
