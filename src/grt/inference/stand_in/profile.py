"""Keeps the profile that `SessionOptions.enable_profiling` asks for, in Chrome's trace format."""

import json
import os
import threading
import time
from pathlib import Path

from grt.errors import InputError


class Profile:
    """The runs of one session, each as a `model_run` event, as onnxruntime names them."""

    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._prefix = prefix
        self._events: list[dict[str, object]] = []

    def add_run(self, seconds: float, kernel_seconds: float) -> None:
        """Adds a run that has just ended."""
        microseconds = round(seconds * 1e6)
        self._events.append(
            {
                "cat": "Session",
                "name": "model_run",
                "ph": "X",
                "pid": os.getpid(),
                "tid": threading.get_native_id(),
                "ts": (time.time_ns() - self.start_ns) // 1000 - microseconds,
                "dur": microseconds,
                "args": {"kernel_us": round(kernel_seconds * 1e6)},
            }
        )

    def write(self) -> str:
        """Writes the profile, and returns the name of its file."""
        seconds, nanoseconds = divmod(self.start_ns, 10**9)
        started = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(seconds))
        name = f"{self._prefix}_{started}_{nanoseconds // 1000:06}.json"
        try:
            Path(name).write_text(json.dumps(self._events))
        except OSError as error:
            raise InputError(f"cannot write the profile {name!r}: {error.strerror}") from None
        return name
