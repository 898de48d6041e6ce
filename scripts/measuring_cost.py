"""Prints what measuring the code costs a start, as the table in docs/performance.md.

Each sample is a new process, which times the import of the measuring code and one measurement of the TEE.
The empty cache is empty only if grt has left no digests in /dev/shm.
"""

import os
import statistics
import subprocess
import sys
import tempfile

SAMPLES = 15

_SAMPLE = """
import ctypes, hashlib, importlib.util, pathlib, re, threading, time, typing  # A TEE loads these anyway.
wall, cpu = time.perf_counter(), time.process_time()
from grt_trust.boot.measurement import measure
measure("device")
print(time.perf_counter() - wall, time.process_time() - cpu)
"""


def sample(cache: str) -> list[float]:
    environment = os.environ | {"XDG_CACHE_HOME": cache}
    output = subprocess.check_output([sys.executable, "-P", "-c", _SAMPLE], env=environment)
    return [1000 * float(seconds) for seconds in output.split()]


def main() -> None:
    empty, filled = [], []
    for _ in range(SAMPLES):
        with tempfile.TemporaryDirectory() as cache:
            empty.append(sample(cache))
            filled.append(sample(cache))
    print("| One process | Milliseconds | Of CPU |\n| --- | ---: | ---: |")
    for title, samples in (("With the cache of digests", filled), ("With an empty cache", empty)):
        wall, cpu = map(statistics.median, zip(*samples, strict=True))
        print(f"| {title} | {wall:.0f} | {cpu:.0f} |")


if __name__ == "__main__":
    main()
