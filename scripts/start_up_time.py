"""Compares how quickly two installations of grt start, as the table in docs/performance.md.

It times `grt demo` with an empty cache folder, and `grt run` of LeNet once its recording is cached. The two
installations take turns, so that a busy machine slows both alike. Install each with pip in a plain virtual
environment of its own: other packages, and sources without bytecode, slow a start.
"""

import argparse
import os
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

RUN = ("run", "model.onnx", "--input", "in.npz", "-o", "out.npz")


class Seconds(NamedTuple):
    wall: float
    cpu: float  # of the command, and of the processes that it has waited for


def timed(grt: Path, words: Sequence[str], folder: Path) -> Seconds:
    """Runs a command in a folder, which holds its home and its cache too."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GRT_")}
    environment |= {"GRT_HOME": str(folder / "home"), "XDG_CACHE_HOME": str(folder / "cache")}
    cpu, wall = _cpu_of_children(), time.perf_counter()
    done = subprocess.run([grt, *words], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"`{grt} {' '.join(words)}` failed: {done.stderr}")
    return Seconds(time.perf_counter() - wall, _cpu_of_children() - cpu)


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def first_demo(grt: Path) -> Seconds:
    with tempfile.TemporaryDirectory() as folder:
        return timed(grt, ["demo"], Path(folder))


def cached_runs(programs: Sequence[Path], rounds: int) -> list[list[Seconds]]:
    """Returns the times of each round, in the order of `programs`."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(number)) for number in range(len(programs))]
        for grt, folder in zip(programs, folders, strict=True):
            folder.mkdir()
            timed(grt, ["zoo", "mnist", "-o", "model.onnx"], folder)
            np.savez(folder / "in.npz", input=np.ones((1, 1, 28, 28), np.float32))
            timed(grt, RUN, folder)  # This builds, records and caches.
        return [
            [timed(grt, RUN, folder) for grt, folder in zip(programs, folders, strict=True)]
            for _ in range(rounds)
        ]


def print_rows(title: str, rounds: Sequence[Sequence[Seconds]]) -> None:
    for field, clock in (("wall", "wall clock"), ("cpu", "CPU")):
        older, newer = (
            statistics.median(getattr(seconds, field) for seconds in samples)
            for samples in zip(*rounds, strict=True)
        )
        print(f"| {title}, {clock} | {older:.3f} | {newer:.3f} | {newer / older:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("older", type=Path, help="the program `grt` of the release to compare with")
    parser.add_argument("newer", type=Path, help="the program `grt` to measure")
    parser.add_argument("--demos", type=int, default=3, help="rounds of `grt demo`")
    parser.add_argument("--runs", type=int, default=31, help="rounds of `grt run`")
    arguments = parser.parse_args()
    programs = [arguments.older.absolute(), arguments.newer.absolute()]
    print("| Median seconds | Older | Newer | Ratio |\n| --- | ---: | ---: | ---: |")
    if arguments.demos > 0:
        print_rows("First `grt demo`", [list(map(first_demo, programs)) for _ in range(arguments.demos)])
    if arguments.runs > 0:
        print_rows("Cached `grt run`", cached_runs(programs, arguments.runs))


if __name__ == "__main__":
    main()
