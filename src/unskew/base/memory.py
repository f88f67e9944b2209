"""How much more memory this process can have before it fails or is killed."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

# The folder under /sys/fs/cgroup, the files of the limit and the usage, and the statistics' prefix.
_CGROUP_V2 = ("", "memory.max", "memory.current", "")
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def free_memory(root: Path = Path("/")) -> float:
    """In bytes: the least that the machine, the control groups and the resource limits leave."""
    machine = _numbers(root / "proc/meminfo")
    if "MemAvailable" not in machine:  # not Linux
        return (
            os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
        )
    free = 1024 * (machine["MemAvailable"] + machine.get("SwapFree", 0))
    return max(0, min([free, *_under_cgroups(root), *_under_rlimits(root)]))


def is_out_of_memory(error: BaseException | None) -> bool:
    """torch reports a failed allocation as a RuntimeError."""
    words = ("can't allocate memory", "not enough memory", "out of memory")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(part in str(error) for part in words)
    )


def _under_rlimits(root: Path) -> Iterator[int]:
    used, limits = _numbers(root / "proc/self/status"), _text(root / "proc/self/limits")
    for name, usage in (("data size", "VmData"), ("address space", "VmSize")):
        if limit := re.search(rf"Max {name} +(\d+)", limits):
            yield int(limit[1]) - 1024 * used.get(usage, 0)


def _under_cgroups(root: Path) -> Iterator[int]:
    """A group's parents bind it too. Cached files count as used, but give way."""
    for controller, group in re.findall(r"(?m)^\d+:(memory|):/(.*)$", _text(root / "proc/self/cgroup")):
        mount, limit_file, usage_file, prefix = _CGROUP_V1 if controller else _CGROUP_V2
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / mount / level
            if (limit := _text(folder / limit_file).strip()).isdigit():
                stat = _numbers(folder / "memory.stat")
                cached = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
                yield int(limit) - int(_text(folder / usage_file) or 0) + cached


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"(?m)^(\w+):?\s+(\d+)", _text(path))}


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
