"""A container's limits, in both versions of Linux's control groups."""

from functools import partial

import pytest

from kvkeep.backends.cpu import backend
from kvkeep.models import devices
from kvkeep.models.load import load_model
from kvkeep.models.machine import cpus_within_quota, machine_memory
from tiny import checkpoint


def put_in_groups(root, files):
    files = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "4:memory:/c\n2:cpu,cpuacct:/c\n0::/a/b\n"}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"memory.max": "1000"}, 1000),
        ({"memory.max": "max", "a/memory.max": "2000", "a/b/memory.max": "max"}, 2000),
        ({"memory/c/memory.limit_in_bytes": "3000"}, 3000),
    ],
)
def test_a_containers_limit_counts_as_the_machines_memory(files, limit, tmp_path):
    assert machine_memory(tmp_path) > 1 << 28
    put_in_groups(tmp_path, files)
    assert machine_memory(tmp_path) == limit


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "6400000 100000"}, 16),
        ({"a/cpu.max": "250000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ({"cpu/c/cpu.cfs_quota_us": "-1", "cpu/c/cpu.cfs_period_us": "100000"}, 16),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "50000"}, 4),
    ],
)
def test_a_containers_quota_limits_the_cpus(files, cpus, tmp_path):
    assert cpus_within_quota(16, tmp_path) == 16
    put_in_groups(tmp_path, files)
    assert cpus_within_quota(16, tmp_path) == cpus


def test_the_quota_sets_the_threads_unless_they_are_given(tmp_path, monkeypatch):
    put_in_groups(tmp_path, {"cpu.max": "100000 100000"})
    monkeypatch.setattr(devices, "cpus_within_quota", partial(cpus_within_quota, root=tmp_path))
    monkeypatch.setattr(backend, "DEFAULT_THREADS", 16)
    assert [load_model(checkpoint(), device="cpu", threads=each).backend.team.size for each in (None, 2)] == [1, 2]
