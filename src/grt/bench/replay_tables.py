"""The replay benchmark's results as tables, with the paper's figures beside them."""

from collections import Counter
from collections.abc import Callable, Iterator
from statistics import geometric_mean

import grt_models
from grt.bench import paper_figures
from grt.bench.replay import CHAINED, NATIVE, ORACLE, REPLAY, ReplayResults
from grt.bench.replay_runners import Timing
from grt.bench.table import ResultTable

_COSTLIEST = 4
_START_NOTE = "Seconds to load the file, which for a replay includes starting the TEE; then milliseconds."
_MEMORY_NOTE = (
    "Megabytes, of the process that computes. For a replay that is the TEE, and not the host. This favours "
    "replay, since the others' processes also read the model's file and import the benchmark."
)


def preamble(results: ReplayResults) -> str:
    skipped = "".join(f" Skipped {name}: {reason}." for name, reason in results.skipped.items())
    return (
        f"Measured on {results.machine} with the {results.engine} engine and {results.threads} threads, as "
        f"onnxruntime has. The GPU is simulated. Each figure is of {results.runs} runs after the first, from "
        "host array to host array, at batch 1 in single precision. The number after `minilm` is its "
        f"tokens.{skipped}"
    )


def tables(results: ReplayResults) -> Iterator[ResultTable]:
    if results.timings:
        yield _against_native(results)
        if ORACLE not in results.skipped:
            yield _against_oracle(results)
        yield _costs(results, "Loading, and the first run", _start, _START_NOTE)
        yield _costs(results, "Peak memory", _memory, _MEMORY_NOTE)
        yield _by_layer(results)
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
    return "" if seconds is None else f"{seconds * 1e3:.2f}" if seconds < 0.01 else f"{seconds * 1e3:.1f}"


def _ratios(results: ReplayResults, runner: str, baseline: str) -> dict[str, float]:
    return {name: each[runner].median / each[baseline].median for name, each in results.timings.items()}


def _mean(ratios: dict[str, float]) -> str:
    """Gives the geometric mean over the paper's networks, so that every table's mean is over one set."""
    chosen = {name: ratio for name, ratio in ratios.items() if name in grt_models.NAMES}
    if not chosen:
        return "not measured"
    worst = max(chosen, key=chosen.__getitem__)
    return f"{geometric_mean(chosen.values()):.2f} ({', '.join(chosen)}), and the worst is {worst}'s"


def _against_native(results: ReplayResults) -> ResultTable:
    ratios, rows = _ratios(results, REPLAY, NATIVE), []
    for name, timings in results.timings.items():
        both, theirs = (timings[NATIVE], timings[REPLAY]), paper_figures.TABLE_2.get(name)
        compared = (f"{ratios[name]:.2f}", f"{theirs[1] / theirs[0]:.2f}" if theirs else "")
        outside = (_ms(each.outside_kernels) for each in both)
        rows.append([name, *(_ms(each.median) for each in both), *compared, *outside])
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
        f"paper's networks is {_mean(ratios)}. Both run the same kernels; only replay crosses "
        "into the TEE.",
    )


def _against_oracle(results: ReplayResults) -> ResultTable:
    ratios, rows = _ratios(results, CHAINED, ORACLE), []
    for name, timings in results.timings.items():
        theirs, ours = timings[ORACLE], timings[CHAINED]
        medians = (_ms(theirs.median), _ms(ours.median), f"{ratios[name]:.2f}")
        rows.append([name, *medians, _ms(theirs.p99), _ms(ours.p99), _ms(ours.outside_kernels)])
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
        f"geometric mean of the ratio over the paper's networks is {_mean(ratios)}.",
    )


def _start(timing: Timing) -> str:
    return f"{timing.load:.2f}, {_ms(timing.first)}"


def _memory(timing: Timing) -> str:
    return f"{timing.peak_memory_bytes / 1e6:.0f}"


def _costs(results: ReplayResults, title: str, cell: Callable[[Timing], str], note: str) -> ResultTable:
    runners = next(iter(results.timings.values()))
    rows = [[name, *map(cell, timings.values())] for name, timings in results.timings.items()]
    return ResultTable(title, ["Network", *runners], rows, note)


def _by_layer(results: ReplayResults) -> ResultTable:
    rows = []
    for name, timings in results.timings.items():
        layers, by_label = timings[REPLAY].layers, Counter[str]()
        total = sum(seconds for _, seconds in layers)
        for label, seconds in layers:
            by_label[label] += round(seconds * 1e9)
        shares = [f"{label} {spent / 1e9 / total:.0%}" for label, spent in by_label.most_common(_COSTLIEST)]
        rows.append([name, str(len(layers)), ", ".join(shares)])
    note = "With a job in each submission. `--json` has every layer's time."
    return ResultTable("Time by layer", ["Network", "Layers", "Costliest kinds"], rows, note)
