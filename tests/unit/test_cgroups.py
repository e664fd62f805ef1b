import os

import pytest

from aiocluster._os.cpus import default_workers
from aiocluster._os.memory import within_cap

V2 = {"proc/self/cgroup": "0::/a/b\n"}
V1 = {"proc/self/cgroup": "4:memory:/m\n3:cpu,cpuacct:/docker/x\n"}
V1_PERIOD = {"sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 32),
        (V2 | {"sys/fs/cgroup/a/b/cpu.max": "max 100000\n"}, 32),
        (V2 | {"sys/fs/cgroup/a/b/cpu.max": "50000 100000\n"}, 1),
        (V2 | {"sys/fs/cgroup/a/b/cpu.max": "250000 100000\n"}, 3),
        (V2 | {"sys/fs/cgroup/a/b/cpu.max": "9900000 100000\n"}, 32),
        (V2 | {"sys/fs/cgroup/a/b/cpu.max": "4 1", "sys/fs/cgroup/a/cpu.max": "2 1"}, 2),
        (V1 | V1_PERIOD | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000\n"}, 2),
        (V1 | V1_PERIOD | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n"}, 32),
        (V2 | {".dockerenv": ""}, 8),
        (V2 | {".dockerenv": "", "sys/fs/cgroup/cpu.max": "12 1"}, 12),
    ],
)
def test_default_worker_count_on_32_cores(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)))
    for name in ("KUBERNETES_SERVICE_HOST", "container"):
        monkeypatch.delenv(name, raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert default_workers(tmp_path) == expected


def test_bounds_fit_in_a_cgroups_memory(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/a/b\n")
    (tmp_path / "sys/fs/cgroup/a/b").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/a/b/memory.max").write_text("max\n")
    assert within_cap(5000, tmp_path) == 5000
    (tmp_path / "sys/fs/cgroup/a/memory.max").write_text("4000\n")
    assert within_cap(5000, tmp_path) == 1000
