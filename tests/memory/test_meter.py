import sys

import pytest

from benchmarks import process
from snugfit.memory import meter, system
from tests.platforms import linux_only


def _fake_cgroups(tmp_path, monkeypatch, membership, files):
    (tmp_path / "cgroup").write_text(membership)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(system, "PROCESS_FOLDER", tmp_path)
    monkeypatch.setattr(system, "CGROUP_FOLDER", tmp_path)


@linux_only
def test_the_tightest_ancestor_binds_and_its_page_cache_is_free(tmp_path, monkeypatch):
    files = {
        "pod/memory.max": 9000,
        "pod/memory.current": 8000,
        "pod/memory.stat": "anon 5000\ninactive_file 2000\nactive_file 500\nshmem 500",
        "pod/job/memory.max": "max",
    }
    _fake_cgroups(tmp_path, monkeypatch, "0::/pod/job\n", files)
    assert meter.available() == 3500


@linux_only
def test_the_mark_at_which_a_container_is_throttled_binds_too(tmp_path, monkeypatch):
    files = {"job/memory.max": 9000, "job/memory.high": 6000, "job/memory.current": 1000}
    _fake_cgroups(tmp_path, monkeypatch, "0::/job\n", files)
    assert meter.available() == 5000


@linux_only
def test_a_v1_container_that_sees_its_own_group_as_root(tmp_path, monkeypatch):
    files = {
        "memory/memory.limit_in_bytes": 9000,
        "memory/memory.usage_in_bytes": 4000,
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 1000",
    }
    _fake_cgroups(tmp_path, monkeypatch, "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n", files)
    assert meter.available() == 6000


def test_peak_remembers_freed_memory_and_ignores_the_parent():
    script = "from snugfit.memory import meter; b'x' * 10**8; print(meter.peak(), meter.resident())"
    ran = process.run(sys.executable, "-c", script).checked()
    peak, resident = map(int, ran.stdout.split())
    assert peak == pytest.approx(ran.peak, rel=0.02)
    assert peak - resident == pytest.approx(10**8, rel=0.05)
