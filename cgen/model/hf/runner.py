"""What the two runners of a transformers module share."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cgen.core.batch import Batch
from cgen.core.sample import Draw, Outcome
from cgen.errors import ModelError
from cgen.model.runner import Runner, explaining_memory, stack_masks, use_threads
from cgen_kernels.backend import Backend
from cgen_kernels.types import unpack_masks

CHUNKS = {"cpu": 256, "cuda": 1024}


@contextlib.contextmanager
def blaming(what: str, kind: type[Exception]) -> Iterator[None]:
    """A model's code fails in any way on what it was not written for. This gives all of those ways one `kind`."""
    try:
        yield
    except (kind, ModelError, MemoryError, OSError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise kind(f"{what} ({type(error).__name__}: {' '.join(str(error).split())[:200]})") from error


class GeneralRunner(Runner):
    """The module's forward pass ends in its head, which wants the masks, so all the work waits for `choose`."""

    def __init__(self, model: Any, kernels: Backend, device: torch.device) -> None:
        self.vocabulary_size: int = model.config.get_text_config().vocab_size
        self.chunk = CHUNKS[device.type]
        self._model, self._kernels, self._device = model, kernels, device

    @abstractmethod
    def logits(self, batch: Batch, masks: np.ndarray | None) -> Tensor:
        """fp32 [len(batch.logit_rows), vocabulary]. What `masks` forbid may have any value."""

    def read(self, batch: Batch) -> Batch:
        return batch

    def choose(self, batch: Batch, masks: list[np.ndarray | None], draws: list[Draw]) -> list[Outcome]:
        stacked = stack_masks(masks)
        with torch.inference_mode(), blaming("the model's code failed", ModelError), explaining_memory(self._device):
            logits = self.logits(batch, stacked).cpu().numpy()
        if stacked is not None:
            logits = np.where(unpack_masks(stacked, logits.shape[1]), logits, np.float32(-np.inf))
        return [Outcome(row) for row in logits]

    def use_threads(self, count: int) -> None:
        use_threads(self._kernels, count)
