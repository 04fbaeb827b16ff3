"""The fastest that this machine's cores can read memory, which bounds plain decoding."""

import contextlib
import mmap
import time

import numba
import numpy as np

LINE = 8  # words in a cache line
STREAMS = (1, 2, 4, 8, 16)  # processors differ in how many runs of addresses they fetch ahead best


@numba.njit(parallel=True, cache=True)
def read_lines(words: np.ndarray, num_threads: int, num_streams: int) -> int:
    """The sum of each cache line's first word. That moves the whole line, with no arithmetic to hold it back."""
    length = len(words) // (num_threads * num_streams * LINE) * LINE
    total = 0
    for thread in numba.prange(num_threads):
        start = thread * num_streams * length
        for offset in range(start, start + length, LINE):
            for stream in range(num_streams):
                total += words[np.uint64(offset + stream * length)]
    return total


class ReadLimit:
    def __init__(self, num_bytes: int, num_threads: int) -> None:
        memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):  # a system without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._words = np.frombuffer(memory, np.int64)
        self._words[:] = 1  # untouched pages would all be the one page of zeros
        self._num_threads = min(num_threads, numba.config.NUMBA_NUM_THREADS)
        self.measure()

    def measure(self) -> float:
        """Bytes a second, by the best way of reading."""
        numba.set_num_threads(self._num_threads)
        rates = []
        for num_streams in STREAMS:
            start = time.perf_counter()
            num_lines = read_lines(self._words, self._num_threads, num_streams)
            rates.append(num_lines * LINE * self._words.itemsize / (time.perf_counter() - start))
        return max(rates)
