import os

import pytest

from rerankq import concurrency

V1 = "4:memory:/job\n3:cpu,cpuacct:/job\n"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        (
            "0::/a.slice/b.service",
            {"a.slice/cpu.max": "300000 100000", "a.slice/b.service/cpu.max": "max 100000"},
            3,
        ),
        (V1, {"cpu/job/cpu.cfs_quota_us": "-1", "cpu/job/cpu.cfs_period_us": "100000"}, 16),
        (V1, {"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_the_tightest_of_the_affinity_and_the_quotas_counts(
    tmp_path, monkeypatch, membership, files, expected
):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.strip() + "\n")
    monkeypatch.setattr(concurrency, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(concurrency, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert concurrency.usable_cores() == expected
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert concurrency.usable_cores() == 5
