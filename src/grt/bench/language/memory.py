"""Watches how much memory a process and its descendants hold."""

import threading
from pathlib import Path
from typing import Self

_INTERVAL = 0.25  # seconds; each look takes a few milliseconds of a core


class PeakMemory:
    """Inside its block, `peak` is the most bytes held at once so far. A shared page counts once."""

    def __init__(self, pid: int) -> None:
        self.peak = 0
        self._pid = pid
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._ended.wait(_INTERVAL):
            self.peak = max(self.peak, held_memory(self._pid))
        self.peak = max(self.peak, held_memory(self._pid))


def held_memory(pid: int) -> int:
    """Returns the bytes that a process and its descendants hold now."""
    process = Path(f"/proc/{pid}")
    try:
        own = int((process / "smaps_rollup").read_text().split("Pss:")[1].split()[0]) << 10
        children = [child for file in process.glob("task/*/children") for child in file.read_text().split()]
    except (OSError, IndexError):  # It has ended.
        return 0
    return own + sum(held_memory(int(child)) for child in children)
