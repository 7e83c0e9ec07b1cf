"""The memory and the CPUs that this process may use. In a container, its control groups limit both."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def machine_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit on any control group that this process is in."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups(root, "memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def cpus_within_quota(cpus: int, root: Path = Path("/")) -> int:
    """Lower a number of CPUs to this process's quota, rounded up, such as `docker run --cpus` sets."""
    for group in _control_groups(root, "cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        match _numbers(group / "cpu.max") or version_1:
            case [quota, period]:
                cpus = min(cpus, math.ceil(quota / period))
    return cpus


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folder of each group in which this controller could limit the process."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        # Version 2 has one tree for all controllers, and names none. Version 1 has a tree for each.
        if not controllers or controller in controllers.split(","):
            tree, own = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(group.lstrip("/"))
            yield from (tree / folder for folder in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    """The numbers in a group's file, leaving out "max" and -1, which mean that there is no limit."""
    return [int(word) for word in file.read_text().split() if word.isdigit()] if file.exists() else []
