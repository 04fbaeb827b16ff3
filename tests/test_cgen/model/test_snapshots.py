import numpy as np

from cgen.core.cached_text import CachedText, Owner
from cgen.model.stock.snapshots import Footprint, Snapshots


def text(token, length):
    return CachedText(np.full(length, token), (length,), 0, 0, Owner())


def test_snapshots_are_copies_and_the_least_recently_used_goes():
    snapshots = Snapshots(Footprint(fixed=10, per_token=1), max_bytes=24)
    caches = {token: [token] for token in (1, 2, 3)}
    for token in (1, 2):
        snapshots.offer(caches[token], text(token, 3), 2, 2)
    caches[1].append("changed")
    snapshots.restore(snapshots.longest(text(1, 3))).append("changed")
    snapshots.offer(caches[3], text(3, 3), 2, 2)
    snapshots.offer([], text(4, 17), 16, 2)  # too large alone
    found = [snapshots.longest(text(token, 20)) for token in (1, 2, 3, 4)]
    assert [snapshot and snapshots.restore(snapshot) for snapshot in found] == [[1], None, [3], None]
    assert snapshots.longest(text(1, 2)) is None
