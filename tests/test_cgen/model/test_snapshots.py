from cgen.model.stock.snapshots import Footprint, Snapshots


def test_snapshots_are_copies_and_the_least_recently_used_goes():
    snapshots = Snapshots(Footprint(fixed=10, per_token=1), max_bytes=24)
    caches = {token: [token] for token in (1, 2, 3)}
    for token in (1, 2):
        snapshots.offer(caches[token], [token] * 3, 2, 2)
    caches[1].append("changed")
    snapshots.restore((1, 1)).append("changed")
    snapshots.offer(caches[3], [3] * 3, 2, 2)
    snapshots.offer([], [4] * 17, 16, 2)  # too large alone
    assert [snapshots.longest([token] * 20) for token in (1, 2, 3, 4)] == [(1, 1), (), (3, 3), ()]
    assert snapshots.restore((1, 1)) == [1]
    assert snapshots.longest([1, 1]) == ()
