"""The benchmark `grt bench service`: the recorder's throughput, latency and cost under many devices.

It starts a real `grt serve` on loopback, and gives each simulated device a home and a TEE of its own. The
devices all record at once. The recorder's CPU time and memory come from its Prometheus metrics.
"""

import contextlib
import os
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

from prometheus_client.parser import text_string_to_metric_families

from cloud_recorder.server.settings import READER, RecorderSettings
from grt.bench.environment import describe_machine, scratch_folder
from grt.bench.scratch_device import zoo_skeleton
from grt.bench.table import ResultTable
from grt.errors import Error, InputError
from grt.home.folder import Home
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions

CLIENTS = 32
ROUNDS = 5

_SETTLE_SECONDS = 0.5  # a worker's cost is counted once it has been reaped
_TARGET_LOAD = 0.7  # the share of a core that the advice on sizing plans to use


@dataclass
class ServiceResults:
    """The measurements. Its fields are the keys of `grt bench service --json`."""

    machine: str
    network: str
    clients: int
    recordings: int
    failed: int
    retries: int
    recordings_per_second: float
    p50_seconds: float
    p99_seconds: float
    cpu_seconds_per_recording: float  # the daemon's and the worker's together
    memory_bytes_per_recording: float  # the peak of a worker's larger process
    daemon_memory_bytes: float
    errors: list[str]


def measure(network: str, clients: int, rounds: int, say: Callable[[str], None]) -> ServiceResults:
    """Has `clients` devices each record the network `rounds` times, all at once, after one warm-up each."""
    skeleton = zoo_skeleton(network)
    options = RecordOptions()
    times: list[float] = []
    attempts: list[int] = []
    errors: list[str] = []
    interrupted = threading.Event()

    def keep_recording(provider: RecordingProvider) -> None:
        for _ in range(rounds):
            if interrupted.is_set():
                return
            started = time.perf_counter()
            try:
                attempts.append(provider.record(skeleton, options).report["attempts"])
                times.append(time.perf_counter() - started)
            except Error as error:
                errors.append(str(error))

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        recorder_home = Home(folder / "cloud")
        recorder_home.ensure()
        url = stack.enter_context(_run_recorder(recorder_home))
        pool = stack.enter_context(ThreadPoolExecutor(clients))
        providers: list[RecordingProvider] = []
        for number in range(clients):
            say(f"starting device {number + 1} of {clients}")
            home = Home(folder / str(number))
            home.ensure(maker=recorder_home.folder, recorder=False)
            providers.append(stack.enter_context(RecordingProvider(home, url, proxy="")))
            if number:
                shutil.copy(folder / "0" / "history", home.folder)
            providers[-1].record(skeleton, options)  # so that each TEE has booted, and has a history
        stack.callback(interrupted.set)
        time.sleep(_SETTLE_SECONDS)
        say(f"recording {network} on all of them")
        before = _fetch_metrics(url)
        started = time.perf_counter()
        list(pool.map(keep_recording, providers))
        elapsed = time.perf_counter() - started
        time.sleep(_SETTLE_SECONDS)
        after = _fetch_metrics(url)

    if len(times) < 2:
        raise InputError(f"too few recordings to measure: {errors[0] if errors else 'use more clients'}")

    def per_recording(name: str) -> float:
        return (after[name] - before[name]) / len(times)

    return ServiceResults(
        machine=describe_machine(),
        network=network,
        clients=clients,
        recordings=len(times),
        failed=len(errors),
        retries=sum(attempts) - len(attempts),
        recordings_per_second=len(times) / elapsed,
        p50_seconds=statistics.median(times),
        p99_seconds=statistics.quantiles(times, n=100, method="inclusive")[-1],
        cpu_seconds_per_recording=per_recording("grt_worker_cpu_seconds_sum")
        + per_recording("process_cpu_seconds_total"),
        memory_bytes_per_recording=per_recording("grt_worker_peak_memory_bytes_sum"),
        daemon_memory_bytes=after["process_resident_memory_bytes"],
        errors=sorted(set(errors)),
    )


def preamble(results: ServiceResults) -> str:
    """Returns the paragraph before the table, which says how it was measured."""
    return (
        f"Measured on {results.machine}. {results.clients} devices each record {results.network} again and "
        "again, with a warm history, on loopback. They and their simulated GPUs share the cores with the "
        "recorder, so the rate is below what it would reach alone."
    )


def tables(results: ServiceResults) -> Iterator[ResultTable]:
    """Yields the one table of results, with advice on sizing as its note."""
    rows = {
        "Recordings; failed; retried": f"{results.recordings}; {results.failed}; {results.retries}",
        "Recordings a second": f"{results.recordings_per_second:.1f}",
        "Seconds for one, p50 and p99": f"{results.p50_seconds:.2f}, {results.p99_seconds:.2f}",
        "The recorder's CPU seconds for one": f"{results.cpu_seconds_per_recording:.3f}",
        "Peak MB of a worker's larger process": f"{results.memory_bytes_per_recording / 1e6:.0f}",
        "The server's MB": f"{results.daemon_memory_bytes / 1e6:.0f}",
    }
    yield ResultTable(
        "A crowd of devices",
        ["", results.network],
        [[label, value] for label, value in rows.items()],
        _sizing_advice(results),
    )


def _sizing_advice(results: ServiceResults) -> str:
    rate = _TARGET_LOAD / results.cpu_seconds_per_recording
    workers = RecorderSettings().workers
    memory = results.daemon_memory_bytes + 2 * workers * results.memory_bytes_per_recording
    return (
        f"Sizing, as an estimate from these figures: at {_TARGET_LOAD:.0%} load, a core serves about "
        f"{rate:.1f} such recordings a second, and the cost grows with a model's jobs. A replica with "
        f"{workers} workers needs up to {memory / 1e9:.1f} GB, since each has two processes. A worker also "
        "waits for the link and the device's GPU, so allow as many as the rate times a recording's seconds "
        "on your users' links."
    )


@contextlib.contextmanager
def _run_recorder(home: Home) -> Iterator[str]:
    """Runs `grt serve` on a free port with default settings, and yields its URL."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(READER.prefix)}
    command = (sys.executable, "-P", "-m", "grt", "serve", "--port", "0", "--drain-seconds", "0")
    with tempfile.TemporaryFile() as log:
        environment["GRT_HOME"] = str(home.folder)
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True
        ) as daemon:
            try:
                line = daemon.stdout.readline() if daemon.stdout else ""
                if not line:
                    daemon.wait()
                    log.seek(0)
                    raise InputError(
                        f"the recorder did not start: {log.read().decode(errors='replace').strip()}"
                    )
                yield line.split()[-1]
            finally:
                daemon.terminate()


def _fetch_metrics(url: str) -> dict[str, float]:
    """Returns the recorder's metrics by name, fetched without any proxy."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http{url.removeprefix('ws')}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {sample.name: sample.value for family in families for sample in family.samples}
