"""Measures the recorder under a crowd: a real `grt serve`, and a home and a TEE for each device."""

import contextlib
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from cloud_recorder.server.settings import PREFIX, RecorderSettings
from grt.bench.scratch_device import zoo_skeleton
from grt.bench.table import ResultTable
from grt.errors import Error, InputError
from grt.home.folder import Home
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions

CLIENTS = 32
ROUNDS = 5

_SETTLE_SECONDS = 0.5  # a worker's cost is counted once it has been reaped
_TARGET_LOAD = 0.7


@dataclass
class ServiceResults:
    machine: str
    network: str
    clients: int
    recordings: int
    failed: int
    retries: int
    recordings_per_second: float
    p50_seconds: float
    p99_seconds: float
    cpu_seconds_per_recording: float  # of the daemon and the worker
    memory_bytes_per_recording: float  # the peak of a worker's larger process
    daemon_memory_bytes: float
    errors: list[str]


def measure(network: str, clients: int, rounds: int, say: Callable[[str], None]) -> ServiceResults:
    skeleton, options = zoo_skeleton(network), RecordOptions()
    times: list[float] = []
    attempts: list[int] = []
    errors: list[str] = []
    interrupted = threading.Event()

    def keep_recording(device: RecordingProvider) -> None:
        for _ in range(rounds):
            if interrupted.is_set():
                return
            started = time.perf_counter()
            try:
                attempts.append(device.record(skeleton, options).report["attempts"])
                times.append(time.perf_counter() - started)
            except Error as error:
                errors.append(str(error))

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="grt-bench-")))
        cloud = Home(folder / "cloud")
        cloud.ensure()
        url = stack.enter_context(_serving(cloud))
        pool = stack.enter_context(ThreadPoolExecutor(clients))
        devices: list[RecordingProvider] = []
        for number in range(clients):
            say(f"starting device {number + 1} of {clients}")
            home = Home(folder / str(number))
            home.ensure(maker=cloud.folder, recorder=False)
            devices.append(stack.enter_context(RecordingProvider(home, url, proxy="")))
            if number:
                shutil.copy(folder / "0" / "history", home.folder)
            devices[-1].record(skeleton, options)  # so that each TEE has booted, and has a history
        stack.callback(interrupted.set)
        time.sleep(_SETTLE_SECONDS)
        say(f"recording {network} on all of them")
        before, started = _metrics(url), time.perf_counter()
        list(pool.map(keep_recording, devices))
        elapsed = time.perf_counter() - started
        time.sleep(_SETTLE_SECONDS)
        after = _metrics(url)

    if len(times) < 2:
        raise InputError(f"too few recordings to measure: {errors[0] if errors else 'use more clients'}")

    def each(name: str) -> float:
        return (after[name] - before[name]) / len(times)

    return ServiceResults(
        machine=f"{len(os.sched_getaffinity(0))} {platform.machine()} cores",
        network=network,
        clients=clients,
        recordings=len(times),
        failed=len(errors),
        retries=sum(attempts) - len(attempts),
        recordings_per_second=len(times) / elapsed,
        p50_seconds=statistics.median(times),
        p99_seconds=statistics.quantiles(times, n=100, method="inclusive")[-1],
        cpu_seconds_per_recording=each("grt_worker_cpu_seconds_sum") + each("process_cpu_seconds_total"),
        memory_bytes_per_recording=each("grt_worker_peak_memory_bytes_sum"),
        daemon_memory_bytes=after["process_resident_memory_bytes"],
        errors=sorted(set(errors)),
    )


def preamble(results: ServiceResults) -> str:
    return (
        f"Measured on {results.machine}. {results.clients} devices each record {results.network} again and "
        "again, with a warm history, on loopback. They and their simulated GPUs share the cores with the "
        "recorder, so the rate is below what it would reach alone."
    )


def tables(results: ServiceResults) -> Iterator[ResultTable]:
    rows = {
        "Recordings; failed; retried": f"{results.recordings}; {results.failed}; {results.retries}",
        "Recordings a second": f"{results.recordings_per_second:.1f}",
        "Seconds for one, p50 and p99": f"{results.p50_seconds:.2f}, {results.p99_seconds:.2f}",
        "The recorder's CPU seconds for one": f"{results.cpu_seconds_per_recording:.3f}",
        "Peak MB of a worker's larger process": f"{results.memory_bytes_per_recording / 1e6:.0f}",
        "The daemon's MB": f"{results.daemon_memory_bytes / 1e6:.0f}",
    }
    yield ResultTable(
        "A crowd of devices", ["", results.network], [*map(list, rows.items())], _advice(results)
    )


def _advice(results: ServiceResults) -> str:
    rate, workers = _TARGET_LOAD / results.cpu_seconds_per_recording, RecorderSettings().workers
    memory = results.daemon_memory_bytes + 2 * workers * results.memory_bytes_per_recording
    return (
        f"Sizing, as an estimate from these figures: at {_TARGET_LOAD:.0%} load, a core serves about "
        f"{rate:.1f} such recordings a second, and the cost grows with a model's jobs. A replica with "
        f"{workers} workers needs up to {memory / 1e9:.1f} GB, since each has two processes. A worker also "
        "waits for the link and the device's GPU, so allow as many as the rate times a recording's seconds "
        "on your users' links."
    )


@contextlib.contextmanager
def _serving(home: Home) -> Iterator[str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(PREFIX)}
    command = (sys.executable, "-P", "-m", "grt", "serve", "--port", "0", "--drain-seconds", "0")
    with tempfile.TemporaryFile() as log:
        environment["GRT_HOME"] = str(home.folder)
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True
        ) as daemon:
            try:
                if not (daemon.stdout and (line := daemon.stdout.readline())):
                    daemon.wait()
                    log.seek(0)
                    raise InputError(
                        f"the recorder did not start: {log.read().decode(errors='replace').strip()}"
                    )
                yield line.split()[-1]
            finally:
                daemon.terminate()


def _metrics(url: str) -> dict[str, float]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http{url.removeprefix('ws')}/metrics") as answer:
        families = text_string_to_metric_families(answer.read().decode())
    return {sample.name: sample.value for family in families for sample in family.samples}
