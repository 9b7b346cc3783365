"""The host's limits, read from made-up /proc and /sys trees."""

import os

import pytest

from tokenplane import host_memory_available, host_threads

V1, V2 = "5:cpu,cpuacct:/job\n4:memory:/job\n", "0::/pod/job\n"


def tree(root, cgroup, files):
    named = {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable:  8 kB\n", "proc/self/cgroup": cgroup}
    for name, text in (named | {f"sys/{name}": text for name, text in files.items()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n" if name.startswith("sys") else text)
    return root


def groups(files):
    return {f"fs/cgroup/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("cgroup", "files", "available"),
    [
        ("", {}, 8192),
        (V2, {"pod/job/memory.max": "max"}, 8192),
        (V2, {"pod/job/memory.max": 5000, "pod/job/memory.current": 1000}, 4000),
        (V2, {"pod/job/memory.max": 5000, "pod/memory.max": 3000, "pod/memory.current": 500}, 2500),
        (
            V2,
            {"memory.max": 5000, "memory.current": 4000, "memory.stat": "anon 9\ninactive_file 700\nactive_file 300"},
            2000,
        ),
        (V2, {"memory.max": 5000, "memory.current": 6000}, 0),
        (V2, {"pod/job/memory.max": "max", "pod/job/memory.high": 3000, "pod/job/memory.current": 1000}, 2000),
        (V2, {"pod/job/memory.max": 5000, "pod/job/memory.high": "max", "pod/memory.high": 4000}, 4000),
        (V2, {"memory.max": 2500, "memory.high": 3000}, 2500),
        (V1, {"memory/job/memory.limit_in_bytes": 2**63 - 4096}, 8192),
        (V1, {"memory/memory.limit_in_bytes": 3000, "memory/memory.usage_in_bytes": 1000}, 2000),
    ],
)
def test_memory_is_the_tightest_limit(tmp_path, cgroup, files, available):
    assert host_memory_available(tree(tmp_path, cgroup, groups(files))) == available


@pytest.mark.parametrize(
    ("address_space", "data", "available"),
    [
        ("unlimited", "unlimited", 8192),
        (356 * 2**20 + 3000, "unlimited", 3000),
        (2**40, 306 * 2**20 + 70, 70),
        (9, 9, 0),
    ],
)
def test_memory_is_within_the_address_space_but_for_256_mib(tmp_path, address_space, data, available):
    (tree(tmp_path, "", {}) / "proc/self/status").write_text("VmSize:\t 102400 kB\nVmData:\t 51200 kB\n")
    limits = f"Max data size   {data}   unlimited   bytes\nMax address space   {address_space}   unlimited   bytes\n"
    (tmp_path / "proc/self/limits").write_text(limits)
    assert host_memory_available(tmp_path) == available


@pytest.mark.parametrize(
    ("cgroup", "files", "threads"),
    [
        (V2, groups({"pod/job/cpu.max": "max 100000"}), 6),
        (V2, groups({"pod/cpu.max": "250000 100000"}), 2),
        (V2, groups({"cpu.max": "10000 100000"}), 1),
        (V1, groups({"cpu/job/cpu.cfs_quota_us": -1, "cpu/job/cpu.cfs_period_us": 100000}), 6),
        (V1, groups({"cpu/job/cpu.cfs_quota_us": 400000, "cpu/job/cpu.cfs_period_us": 100000}), 4),
        ("", {f"devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 3},{n % 3 + 3}" for n in range(6)}, 3),
    ],
)
def test_threads_are_physical_cores_within_the_quota(tmp_path, monkeypatch, cgroup, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    assert host_threads(tree(tmp_path, cgroup, files)) == threads
