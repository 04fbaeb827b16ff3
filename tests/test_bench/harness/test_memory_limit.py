import numpy as np
import pytest

from bench.harness.memory_limit import LINE, STREAMS, read_lines


@pytest.mark.parametrize("num_streams", STREAMS)
def test_the_memory_limit_reads_every_line_once(num_streams):
    words = np.random.default_rng(0).integers(1000, size=2 * max(STREAMS) * LINE * 5)
    assert read_lines(words, 2, num_streams) == words[::LINE].sum()
