"""Holds what the benchmarks need of the machine: its description, a scratch folder, and onnxruntime."""

import contextlib
import os
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def describe_machine() -> str:
    return f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="grt-bench-") as name:
        yield Path(name)


def onnxruntime_session(model: Path | bytes, threads: int) -> Any:
    """Returns onnxruntime's session on the CPU, with its default optimisations."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # errors only
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
