"""What this process may use of its host, within its own limits and a container's."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tokenplane.errors import OutOfMemoryError

_KEPT_ADDRESS_SPACE = 256 << 20
"""For threads, libraries and a tokenizer, some of which end the process if an allocation fails."""


def host_memory_available(root: Path = Path("/")) -> int:
    """The bytes that can be taken without swapping, or passing a limit of the process or of its control groups."""
    available = _table(root / "proc/meminfo").get("MemAvailable:", 0) * 1024
    if not available:  # Outside Linux only the total is known.
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for group in _control_groups(root, "memory"):
        # Past memory.high a process is not killed, but it is slowed almost to a halt.
        limit = min(_numbers(group / "memory.max", group / "memory.high", group / "memory.limit_in_bytes") or [2**62])
        if limit < 2**62:
            used = sum(_numbers(group / "memory.current", group / "memory.usage_in_bytes"))
            stat = _table(group / "memory.stat")
            # The kernel drops cached file pages before it enforces the limit.
            cached = sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in ("inactive_file", "active_file"))
            available = min(available, limit - max(0, used - cached))
    for left in _address_space_left(root).values():
        available = min(available, left - _KEPT_ADDRESS_SPACE)
    return max(0, available)


def require_address_space(root: Path = Path("/")) -> None:
    """Raise `OutOfMemoryError` if the process's limits leave too little to open a device safely."""
    for setting, left in _address_space_left(root).items():
        if left < _KEPT_ADDRESS_SPACE:
            raise OutOfMemoryError(
                f"too little memory: the limit on the address space leaves {left >> 20} MiB, and a device needs "
                f"over {_KEPT_ADDRESS_SPACE >> 20}: raise `{setting}`"
            )


def host_threads(root: Path = Path("/")) -> int:
    """The physical cores in the affinity mask, capped by a control group's quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = root / "sys/devices/system/cpu"
    count = len({_text(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed})
    for group in _control_groups(root, "cpu"):
        quota = _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:  # "max" and -1, which mean no quota, leave only the period.
            count = min(count, max(1, math.floor(quota[0] / quota[1])))
    return count


def _address_space_left(root: Path) -> dict[str, int]:
    """The bytes that each limit on the process's mappings leaves, by the command that sets it."""
    limits, status = _text(root / "proc/self/limits"), _table(root / "proc/self/status")
    left = {}
    for setting, limit, usage in (("ulimit -v", "address space", "VmSize:"), ("ulimit -d", "data size", "VmData:")):
        if found := re.search(rf"^Max {limit} +(\d+)", limits, re.MULTILINE):
            left[setting] = int(found[1]) - status.get(usage, 0) * 1024
    return left


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and its ancestors, in either version of the hierarchy."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(*paths: Path) -> list[int]:
    return [int(word) for path in paths for word in _text(path).split() if word.isdigit()]


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
