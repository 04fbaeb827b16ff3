"""Functions as CUDA graphs, and their inputs at fixed addresses."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")
ALIGNMENT = 4  # in int32; triton compiles a kernel again for a pointer that is not a multiple of 16 bytes
_capturing = threading.Lock()  # torch allows one capture at a time in a process


def send(array: np.ndarray, target: Tensor) -> None:
    """Queue a copy without waiting for the device. torch reuses pinned memory only once its copy is done."""
    source = torch.from_numpy(array)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


@contextlib.contextmanager
def own_warnings(message: str) -> Iterator[list[warnings.WarningMessage]]:
    """Record the calling thread's warnings that start with `message`, and not those of another engine's thread."""
    thread = threading.get_ident()

    class OnThisThread(type):
        def __subclasscheck__(cls, _: type) -> bool:  # a filter asks this on the thread that warns
            return threading.get_ident() == thread

    class OwnWarning(Warning, metaclass=OnThisThread): ...

    with warnings.catch_warnings(record=True, action="ignore") as caught:
        warnings.filterwarnings("always", message, OwnWarning)
        yield caught


class Inputs:
    """Device tensors like the int32 and fp32 `arrays`, which one copy fills. They start as `arrays`."""

    def __init__(self, arrays: Sequence[np.ndarray], device: torch.device) -> None:
        ends = np.cumsum([-(-array.size // ALIGNMENT) * ALIGNMENT for array in arrays]).tolist()
        self._staged = torch.empty(ends[-1], dtype=torch.int32, pin_memory=device.type == "cuda")
        self._buffer = torch.empty_like(self._staged, device=device)
        self._copied = torch.cuda.Event() if device.type == "cuda" else None

        def cut(whole: Tensor) -> list[Tensor]:
            return [
                whole[start : start + array.size].view(torch.from_numpy(array).dtype).view(array.shape)
                for start, array in zip([0, *ends], arrays, strict=False)
            ]

        self.tensors = cut(self._buffer)
        self._numbers, self._places = self._staged.numpy(), [each.numpy() for each in cut(self._staged)]
        self.fill(arrays)

    def fill(self, arrays: Sequence[np.ndarray]) -> None:
        """Zeros pad an array that is smaller than its tensor."""
        if self._copied:
            self._copied.synchronize()
        self._numbers.fill(0)
        for place, array in zip(self._places, arrays, strict=True):
            place[tuple(map(slice, array.shape))] = array
        self._buffer.copy_(self._staged, non_blocking=True)
        if self._copied:
            self._copied.record(torch.cuda.current_stream(self._buffer.device))


class Graphs:
    """Graphs that share their working memory, so a result is valid only until the next replay of any of them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
            gc.collect()  # a dead graph that was collected during a capture would spoil it

    def can_capture(self, function: Callable[[], object]) -> bool:
        """Whether `function` never waits for the card. A capture that fails would leave torch in a broken state."""
        if self._device.type != "cuda":
            return True
        with _capturing, torch.cuda.device(self._device):
            function()  # the first run may set things up
            mode = torch.cuda.get_sync_debug_mode()
            with own_warnings("called a synchronizing") as waits:
                torch.cuda.set_sync_debug_mode("warn")
                try:
                    function()
                finally:
                    torch.cuda.set_sync_debug_mode(mode)
        return not waits

    def capture(self, function: Callable[[], T]) -> Callable[[], T]:
        """A replay of `function`, for any thread. The caller keeps alive the tensors that the function reads.

        Triton's interpreter has no graphs, and gets the function itself.
        """
        if self._device.type != "cuda":
            return function
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.device(self._device):
            function()  # compiles and loads the kernels, which a capture forbids
            # The default mode would fail the allocations of another engine's thread.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                result = function()
            graph.replay()  # the first replay uploads the graph
            torch.cuda.synchronize()  # a fault shows now, and the replays may come from another stream

        def replay() -> T:
            graph.replay()
            return result

        return replay
