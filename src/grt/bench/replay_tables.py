"""Turns the results of `grt bench replay` into tables, with the paper's figures beside grt's own.

`replay` makes the measurements. The tables compare replay with the native GPU stack and with onnxruntime, and
show loading time, peak memory, the costliest layers, and the cost of a call into the TEE.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from statistics import geometric_mean

import grt_models
from grt.bench import paper_figures
from grt.bench.replay import CHAINED, NATIVE, ONNXRUNTIME, REPLAY, SECURE_WORLD, ReplayResults
from grt.bench.replay_runners import Timing
from grt.bench.table import ResultTable

_COSTLIEST = 4  # how many kinds of layer are named for each network
_START_NOTE = "Seconds to load the file, which for a replay includes starting the TEE; then milliseconds."
_MEMORY_NOTE = (
    "Megabytes, of the process that computes. For a replay that is the TEE, and not the host or QEMU. "
    "This favours replay, since the others' processes also read the model's file and import the benchmark."
)


def preamble(results: ReplayResults) -> str:
    """Returns the paragraph before the tables, which says how they were measured and what was skipped."""
    skipped = "".join(f" Skipped {name}: {reason}." for name, reason in results.skipped.items())
    return (
        f"Measured on {results.machine} with the {results.engine} engine and {results.threads} threads, as "
        f"onnxruntime has. The GPU is simulated. Each figure is of {results.runs} runs after the first, from "
        "host array to host array, at batch 1 in single precision. The number after `minilm` is its "
        f"tokens.{skipped}"
    )


def tables(results: ReplayResults) -> Iterator[ResultTable]:
    """Yields every table for which there are results, in the order of printing."""
    if results.timings:
        yield _native_table(results)
        if ONNXRUNTIME not in results.skipped:
            yield _onnxruntime_table(results)
        if SECURE_WORLD not in results.skipped:
            yield _secure_world_table(results)
        yield _table_by_runner(results, "Loading, and the first run", _start_cell, _START_NOTE)
        yield _table_by_runner(results, "Peak memory", _memory_cell, _MEMORY_NOTE)
        yield _layer_table(results)
    if results.streams:
        yield _stream_table(results)
    yield ResultTable(
        "A call into the TEE",
        ["", "Microseconds", "Pipe round trips"],
        [
            [title, f"{seconds * 1e6:.0f}", f"{seconds / results.pipe_seconds:.1f}"]
            for title, seconds in (
                ("A one-node model", results.call_seconds),
                ("A bare pipe", results.pipe_seconds),
            )
        ],
        "Medians. The pipe carries one byte to a Python child process and back.",
    )


def _ms(seconds: float | None) -> str:
    if seconds is None:
        return ""
    decimals = 2 if seconds < 0.01 else 1
    return f"{seconds * 1e3:.{decimals}f}"


def _ratios(results: ReplayResults, runner: str, baseline: str) -> dict[str, float]:
    """Returns the runner's median time divided by the baseline's, by network."""
    return {
        name: timings[runner].median / timings[baseline].median for name, timings in results.timings.items()
    }


def _describe_mean(ratios: dict[str, float]) -> str:
    """Describes the geometric mean over the paper's networks, so that every table's mean is over one set."""
    chosen = {name: ratio for name, ratio in ratios.items() if name in grt_models.NAMES}
    if not chosen:
        return "not measured"
    worst = max(chosen, key=chosen.__getitem__)
    return f"{geometric_mean(chosen.values()):.2f} ({', '.join(chosen)}), and the worst is {worst}'s"


def _native_table(results: ReplayResults) -> ResultTable:
    ratios = _ratios(results, REPLAY, NATIVE)
    rows = []
    for name, timings in results.timings.items():
        both = (timings[NATIVE], timings[REPLAY])
        paper = paper_figures.TABLE_2.get(name)
        compared = (f"{ratios[name]:.2f}", f"{paper[1] / paper[0]:.2f}" if paper else "")
        outside = (_ms(timing.outside_kernels) for timing in both)
        rows.append([name, *(_ms(timing.median) for timing in both), *compared, *outside])
    return ResultTable(
        "Replay and native (the paper's Table 2)",
        [
            "Network",
            "Native",
            "Replay",
            "Ratio",
            "Paper's",
            "Native, outside kernels",
            "Replay, outside kernels",
        ],
        rows,
        "Median milliseconds, with a job in each submission. The geometric mean of the ratio over the "
        f"paper's networks is {_describe_mean(ratios)}. Both run the same kernels; only replay crosses "
        "into the TEE.",
    )


def _onnxruntime_table(results: ReplayResults) -> ResultTable:
    ratios = _ratios(results, CHAINED, ONNXRUNTIME)
    rows = []
    for name, timings in results.timings.items():
        baseline, replay = timings[ONNXRUNTIME], timings[CHAINED]
        medians = (_ms(baseline.median), _ms(replay.median), f"{ratios[name]:.2f}")
        rows.append([name, *medians, _ms(baseline.p99), _ms(replay.p99), _ms(replay.outside_kernels)])
    return ResultTable(
        "Replay and onnxruntime",
        [
            "Network",
            "onnxruntime",
            "Replay",
            "Ratio",
            "onnxruntime, p99",
            "Replay, p99",
            "Replay, outside kernels",
        ],
        rows,
        "Milliseconds, with all jobs in one submission (`--chain 0`); medians but for p99. The "
        f"geometric mean of the ratio over the paper's networks is {_describe_mean(ratios)}.",
    )


def _secure_world_table(results: ReplayResults) -> ResultTable:
    ratios = _ratios(results, SECURE_WORLD, REPLAY)
    rows = []
    for name, timings in results.timings.items():
        process, secure = timings[REPLAY], timings[SECURE_WORLD]
        medians = (_ms(process.median), _ms(secure.median), f"{ratios[name]:.2f}")
        rows.append([name, *medians, _ms(secure.outside_kernels), f"{secure.load:.1f}"])
    return ResultTable(
        "The secure world and the process",
        ["Network", "process", "optee", "Ratio", "optee, outside kernels", "optee's boot and load, seconds"],
        rows,
        "Median milliseconds once booted, with a job in each submission. QEMU emulates the secure "
        "world's CPU, and the same engine computes for both.",
    )


def _stream_table(results: ReplayResults) -> ResultTable:
    rows = [
        [
            name,
            _ms(run.replay),
            _ms(run.onnxruntime),
            f"{run.ratio:.2f}",
            str(run.recordings),
            f"{run.error:.0e}",
        ]
        for name, run in results.streams.items()
    ]
    return ResultTable(
        "Shapes that vary",
        ["Workload", "Session", "onnxruntime", "Ratio", "Recordings", "Error"],
        rows,
        "Milliseconds for a call, as the median of alternate rounds of 40 calls. The session "
        "is given no ranges, and makes its recordings in two rounds that are not counted. Every call has "
        "other shapes than the one before. The error is relative to onnxruntime's largest value.",
    )


def _start_cell(timing: Timing) -> str:
    return f"{timing.load:.2f}, {_ms(timing.first)}"


def _memory_cell(timing: Timing) -> str:
    return f"{timing.peak_memory_bytes / 1e6:.0f}"


def _table_by_runner(
    results: ReplayResults, title: str, cell: Callable[[Timing], str], note: str
) -> ResultTable:
    runners = next(iter(results.timings.values()))
    rows = [[name, *map(cell, timings.values())] for name, timings in results.timings.items()]
    return ResultTable(title, ["Network", *runners], rows, note)


def _layer_table(results: ReplayResults) -> ResultTable:
    rows = []
    for name, timings in results.timings.items():
        layers = timings[REPLAY].layers
        by_label: Counter[str] = Counter()  # in nanoseconds, since a Counter holds integers
        total = sum(seconds for _, seconds in layers)
        for label, seconds in layers:
            by_label[label] += round(seconds * 1e9)
        shares = [f"{label} {spent / 1e9 / total:.0%}" for label, spent in by_label.most_common(_COSTLIEST)]
        rows.append([name, str(len(layers)), ", ".join(shares)])
    note = "With a job in each submission. `--json` has every layer's time."
    return ResultTable("Time by layer", ["Network", "Layers", "Costliest kinds"], rows, note)
