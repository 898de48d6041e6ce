"""Finds how much memory this process can have: the machine's, within the limits of its control groups."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class MachineMemory(NamedTuple):
    """Sizes in bytes."""

    total: int  # of RAM
    available: int  # with swap, and with the cached files that Linux would drop to make room


class _GroupFiles(NamedTuple):
    mount: str
    limit: str
    usage: str
    prefix: str  # of the statistics that include the groups below


_VERSION_1 = _GroupFiles("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_VERSION_2 = _GroupFiles("sys/fs/cgroup", "memory.max", "memory.current", "")


def machine_memory(root: Path = Path("/")) -> MachineMemory:
    """Reads /proc and /sys under `root`. What cannot be read sets no limit."""
    kib = _numbers(root / "proc/meminfo")
    total = 1024 * kib.get("MemTotal", 0) or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = 1024 * kib["MemAvailable"] if "MemAvailable" in kib else total
    for folder, files in _control_groups(root):
        with contextlib.suppress(ValueError):  # The file is missing, or says "max".
            limit = int(_read(folder / files.limit))
            total = min(total, limit)
            statistics = _numbers(folder / "memory.stat")
            cached = sum(statistics.get(files.prefix + name, 0) for name in ("active_file", "inactive_file"))
            available = min(available, max(0, limit - int(_read(folder / files.usage)) + cached))
    return MachineMemory(total, min(available, total) + 1024 * kib.get("SwapFree", 0))


def _control_groups(root: Path) -> Iterator[tuple[Path, _GroupFiles]]:
    """Yields this process's group and all above it. A container may see its own group as the topmost."""
    for controllers, path in re.findall(r"^\d+:([^:\n]*):/(.*)$", _read(root / "proc/self/cgroup"), re.M):
        if not controllers or "memory" in controllers.split(","):
            files = _VERSION_1 if controllers else _VERSION_2
            group = PurePosixPath(path)
            yield from ((root / files.mount / each, files) for each in (group, *group.parents))


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"^(\w+):? +(\d+)", _read(path), re.M)}


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
