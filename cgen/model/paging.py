"""Where each layer's keys and values lie in the KV cache.

The cache is one pool of pages of one size. Layers with a window have other pages than those without, so what has left
the window can serve any layer of any sequence.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cgen.core.blocks import Tables
from cgen_kernels.backend import Backend
from cgen_kernels.types import Attention

FAIR_WASTE = 1 / 8  # of the cache, for the sake of fewer tables


class Paging(NamedTuple):
    layers: list[Attention]  # each with its `table` and `start`
    tables: Tables
    page_size: int

    @staticmethod
    def of(layers: Sequence[Attention], kernels: Backend) -> "Paging":
        sizes = [kernels.cache_size(layer) for layer in layers]
        kinds = [[at for at, layer in enumerate(layers) if bool(layer.window) == slides] for slides in (False, True)]

        def fill(page_size: int) -> Paging:
            placed, counts = list(layers), [0, 0]
            for slides, kind in enumerate(kinds):
                start = page_size
                for at in kind:
                    if start + sizes[at] > page_size:
                        counts[slides], start = counts[slides] + 1, 0
                    placed[at], start = replace(layers[at], table=sum(counts) - 1, start=start), start + sizes[at]
            return Paging(placed, Tables(counts[0], counts[1], max(layer.window or 1 for layer in layers)), page_size)

        def waste(paging: Paging) -> float:
            return max(FAIR_WASTE, paging.tables.num_all * paging.page_size / sum(sizes) - 1)

        totals = {total for kind in kinds for total in itertools.accumulate(sizes[at] for at in kind)}
        return min((fill(total) for total in sorted(totals, reverse=True) if total >= max(sizes)), key=waste)

    def new_cache(self, kernels: Backend, num_pages: int, dtype: torch.dtype, device: torch.device) -> "PagedCache":
        return PagedCache(self, kernels.new_cache(num_pages, self.page_size, dtype, device))


class PagedCache(NamedTuple):
    paging: Paging
    pages: Tensor

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        """A page may be among both."""
        # torch would copy on its own threads, which then spin against the kernels'.
        pages: Any = self.pages.view(torch.uint8).numpy() if self.pages.is_cpu else self.pages
        if set(sources).isdisjoint(targets):
            for source, target in zip(sources, targets, strict=True):
                pages[target] = pages[source]
        else:
            pages[targets] = pages[sources]
