"""Free memory under cgroups, with the files laid out as Linux documents them."""

import pytest
import torch

from cgen.model import memory

UNLIMITED = 9223372036854771712


def v1(limit, used, cached=0, above=UNLIMITED):
    stat = f"hierarchical_memory_limit {above}\ntotal_active_file {cached}\ntotal_inactive_file 0\ninactive_file 7\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


def v2(limit, used, cached=0):
    return {"memory.max": limit, "memory.current": used, "memory.stat": f"active_file 0\ninactive_file {cached}\n"}


@pytest.mark.parametrize(
    ("membership", "root", "groups", "expected"),
    [
        ("0::/", "/", {".": v2(1000, 400, cached=100)}, 700),
        ("0::/slice/job", "/", {"slice": v2(1000, 900), "slice/job": v2("max", 50)}, 100),
        ("0::/slice/job", "/", {"slice": v2(1000, 100), "slice/job": v2(300, 50)}, 250),
        ("4:memory:/a/b\n3:cpu:/", "/", {"a": v1(1000, 600, cached=200), "a/b": v1(UNLIMITED, 10)}, 600),
        ("4:memory:/docker/1/job", "/docker/1", {".": v1(1000, 100), "job": v1(500, 100)}, 400),
        ("4:memory:/pod/1", "/pod/1", {".": v1(UNLIMITED, 100, above=800)}, 700),
    ],
)
def test_the_tightest_limit_counts(membership, root, groups, expected, tmp_path, monkeypatch):
    system = "cgroup2 cgroup2 rw" if membership.startswith("0::") else "cgroup cgroup rw,memory"
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 {root} {tmp_path}/sys rw,relatime shared:9 - {system}\n")
    for name, files in groups.items():
        (folder := tmp_path / "sys" / name).mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            (folder / file).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "PROCESS", tmp_path)
    assert memory.free_bytes(torch.device("cpu")) == expected
