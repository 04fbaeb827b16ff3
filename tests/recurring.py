"""Random recurrent layers, and sequences that go through them in passes with wrong drafts."""

import torch

from cgen_kernels.types import MAX_UNSURE, NUM_TAPS, Norm, Recurrence, Rows, Rule, Seats


def layer(rule, num_heads=4, key_dim=20, value_dim=32, device="cpu"):
    def noise(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(device)

    width = num_heads * value_dim
    if rule is Rule.CONVOLUTION:
        return Recurrence(1, rule, noise(NUM_TAPS + 1, width + 16))
    rates = noise(3, num_heads) * noise(1).new_tensor([[1], [3], [rule is Rule.MAMBA]])
    rates[0] = -rates[0].exp()
    norm = Norm(noise(width), 1e-3), value_dim if rule is Rule.DELTA else width // 2
    taps, limits = noise(NUM_TAPS + 1, width + num_heads * key_dim), (0.01, 4.0)
    return Recurrence(1, rule, taps, num_heads, num_heads // 2, key_dim, value_dim, rates, *norm, limits)


def stores(recurrence, count):
    """The states and logs, full of what must never be read."""
    shapes = (count, 2, recurrence.state_size), (count, 2, MAX_UNSURE, recurrence.log_width)
    return [recurrence.taps.new_full(shape, torch.nan) for shape in shapes]


def rows(spans, places, stored, saves=()):
    """A pass with the positions `range(*span)` of each sequence. `saves` maps rows to states."""
    positions = [position for span in spans for position in range(*span)]
    starts = [sum(end - start for start, end in spans[:count]) for count in range(len(spans) + 1)]
    saves = [dict(saves).get(row, -1) for row in range(len(positions))]
    positions, starts, places, saves = (
        stored[0].new_tensor(each, dtype=torch.int32) for each in (positions, starts, places, saves)
    )
    angles = stored[0].new_empty(len(positions), 0)
    return Rows(
        positions, starts, places[None, :, :1] * 0, angles, angles, len(positions), Seats(places, saves, *stored)
    )


def whole(backend, recurrence, x):
    return backend.recur(x, recurrence, rows([(0, len(x))], [[0, 0, 0, len(x) - 1]], stores(recurrence, 1)))


def in_passes(backend, recurrence, x):
    """The results for 12 rows, beside a neighbour, with wrong drafts, and from a saved state at the end."""
    stored, wrong, results = stores(recurrence, 3), x.flip(0), []
    # The start, the right and the wrong rows, the rows to replay and the sure ones.
    for start, num_right, num_wrong, num_replayed, num_sure in [(0, 4, 2, 0, 1), (4, 1, 0, 3, 0), (5, 5, 1, 1, 3)]:
        spans = [(0, 2), (start, start + num_right + num_wrong)]
        places = [[0, 1, 0, 1], [1, 2, num_replayed, num_sure]]
        inputs = torch.cat([wrong[:2], x[start : start + num_right], wrong[:num_wrong]])
        saves = {4: 2} if start == 5 else {}
        results.append(backend.recur(inputs, recurrence, rows(spans, places, stored, saves))[2 : 2 + num_right])
    resumed = backend.recur(x[7:], recurrence, rows([(7, 12)], [[2, 0, 0, 4]], stored))
    return torch.cat([*results, resumed[3:]])
