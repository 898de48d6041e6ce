"""Times `grt generate` and llama.cpp by turns, on one file."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from grt.bench.language.memory import PeakMemory
from grt.bench.language.peer import LlamaCpp
from grt.errors import InputError
from grt.home.folder import Home

PROMPT = ", ".join(map(str, range(1, 60))) + ","  # A model counts on from here, and does not stop early.
NEW_TOKENS = 64
ROUNDS = 2

_SWEPT = (1 << 15, 1 << 13)  # floats, far more than a cache holds


@dataclass
class Speed:
    """The best tokens a second of the rounds. Those of llama.cpp are None without it."""

    file_bytes: int
    peak_bytes: int | None  # It is None where only root can see the TEE's memory.
    prefill: float
    decode: float
    llama_prefill: float | None = None
    llama_decode: float | None = None


def bandwidth() -> float:
    """Returns the bytes a second at which BLAS reads a large matrix, in multiplying it by a vector."""
    matrix, vector = np.ones(_SWEPT, np.float32), np.ones(_SWEPT[1], np.float32)
    times = []
    for _ in range(10):
        started = time.perf_counter()
        np.dot(matrix, vector)
        times.append(time.perf_counter() - started)
    return matrix.nbytes / min(times)


def measure(path: Path, home: Home, peer: LlamaCpp | None) -> Speed:
    runs, peaks, peer_rates = [], [], []
    for _ in range(ROUNDS):
        run, peak = _generate(path, home)
        runs.append(run)
        peaks.append(peak)
        if peer:
            peer_rates.append(peer.rates(path, len(run["prompt_tokens"]), len(run["tokens"])))
    return Speed(
        path.stat().st_size,
        max(peaks) if os.geteuid() == 0 else None,
        max(len(run["prompt_tokens"]) / run["prefill_seconds"] for run in runs),
        max((len(run["tokens"]) - 1) / run["decode_seconds"] for run in runs),
        *map(max, zip(*peer_rates, strict=True)),
    )


def _generate(path: Path, home: Home) -> tuple[dict[str, Any], int]:
    """Returns the command's report, and its peak memory."""
    options = ["--raw", "--max-new-tokens", str(NEW_TOKENS), "--json"]
    command = [sys.executable, "-P", "-m", "grt", "generate", str(path), PROMPT, *options]
    environment = os.environ | {"GRT_HOME": str(home.folder)}
    with (
        subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as process,
        PeakMemory(process.pid) as memory,
    ):
        report, errors = process.communicate()
    if process.returncode:
        raise InputError(errors.strip().rpartition("\n")[2].removeprefix("grt: "))
    return json.loads(report), memory.peak
