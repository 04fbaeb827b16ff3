"""The cache on disk: whatever happens to it, a value is right or made anew."""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import cgen
from cgen import store

pytestmark = pytest.mark.usefixtures("disk_cache")
VALUE = np.arange(10_000)


def is_built(key="a", stamp=1, kind="weights"):
    """Whether asking for a value had to make it."""
    builds = []
    (value,) = store.Entry(kind, "model", key, stamp).remember(lambda: builds.append(1) or [VALUE.copy()])
    assert np.array_equal(value, VALUE)
    return bool(builds)


def test_a_value_is_made_once_and_a_stale_one_is_replaced(monkeypatch):
    assert [is_built(), is_built(), is_built(stamp=2), is_built(stamp=2)] == [True, False, True, False]
    monkeypatch.setattr(store, "_code_stamp", lambda: "later")
    assert is_built(stamp=2) and len(store.files()) == 1
    assert is_built("b") and len(store.files()) == 2


def test_arrays_are_aligned_and_outlive_their_file_which_they_never_change():
    entry = store.Entry("weights", "model", "a", 1)
    arrays = entry.remember(lambda: [np.ones(size, np.uint8) for size in (3, 5 * 2**20, 0, 7)])
    assert all(array.ctypes.data % 64 == 0 and not array.flags.owndata for array in arrays if array.size)
    arrays[0][:] = 9
    assert entry.get()[0].tolist() == [1, 1, 1]
    store.files()[0].path.unlink()
    assert arrays[1].all()


def test_any_damage_is_noticed():
    is_built()
    path = store.files()[0].path
    data = path.read_bytes()
    for at in [*range(0, 400, 7), len(data) // 2, len(data) - 1]:
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            path.write_bytes(damaged)
            assert is_built() and path.read_bytes() == data


def test_damage_that_cannot_be_removed_is_never_used(monkeypatch):
    is_built()
    path = store.files()[0].path
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    monkeypatch.setattr("pathlib.Path.unlink", Mock(side_effect=OSError(errno.EROFS, "Read-only file system")))
    assert is_built() and is_built()


def test_files_are_private_and_others_are_not_trusted(disk_cache, monkeypatch):
    is_built()
    path = store.files()[0].path
    assert (disk_cache.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)
    path.chmod(0o666)
    assert is_built() and not is_built()
    monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1 if path.exists() else -1)
    assert is_built()


def test_the_least_used_of_a_kind_goes_first(monkeypatch):
    monkeypatch.setenv("CGEN_CACHE_BYTES", str(int(2.5 * VALUE.nbytes / store.SHARES["prefixes"])))
    is_built("model")
    for key in "abac":
        for file in store.files():
            os.utime(file.path, (0, file.last_use - 10))
        is_built(key, kind="prefixes")
    assert [is_built("model"), *(is_built(key, kind="prefixes") for key in "acb")] == [False, False, False, True]
    assert is_built(kind="settings") and is_built(kind="settings")  # too large for its share


def test_what_a_killed_writer_left_goes_and_other_files_stay(disk_cache):
    disk_cache.mkdir()
    left = [disk_cache / name for name in ("weights-x.cgen-partial", "weights-y.cgen-partial", "notes.cgen")]
    for path, age in zip(left, (3600, 0, 3600), strict=True):
        path.write_bytes(b"half")
        os.utime(path, (0, time.time() - age))
    is_built()
    assert [path.exists() for path in left] == [False, True, True]


def test_writers_may_race():
    with ThreadPoolExecutor(4) as threads:
        assert any(list(threads.map(is_built, "aaaabbbb")))
    assert len(store.files()) == 2 and not is_built("a") and not is_built("b")


@pytest.mark.parametrize("fault", ["off", "no folder", "no home", "nearly full", "full"])
def test_a_disk_that_takes_nothing_only_costs_time(fault, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "file").touch()
    match fault:
        case "off":
            monkeypatch.setenv("CGEN_CACHE_BYTES", "0")
        case "no folder" | "no home":
            monkeypatch.setenv("CGEN_CACHE_DIR", "~nobody at all" if fault == "no home" else f"{tmp_path}/file/cache")
        case "nearly full":
            monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10**9))
        case "full":
            monkeypatch.setattr(store, "_write_checked", fail)
    assert is_built() and is_built()
    assert not list(tmp_path.rglob("*.cgen*"))


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("CGEN_CACHE_BYTES", "10GB")
    with pytest.raises(cgen.ModelError, match="CGEN_CACHE_BYTES: '10GB' is not a number of bytes"):
        is_built()
