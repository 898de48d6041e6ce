"""Turns the results of `grt bench record` into tables, with the paper's figures beside grt's own.

`record` makes the measurements. The tables follow the paper's evaluation: round trips, memory traffic, time,
what prediction covers and what a misprediction costs, growth with the number of jobs, and an estimate of
energy.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from gpushim.modes import MODES
from grt.bench import paper_figures
from grt.bench.record import (
    INJECTED_MISPREDICTIONS,
    NO_DELAY,
    PARALLEL_RUNS,
    REPEATS,
    RecordResults,
    ReportDict,
)
from grt.bench.table import ResultTable
from grt.recordings.remote.link import PRESETS

# Assumptions for a small board with Wi-Fi. Nothing here was measured.
AWAKE_WATTS = 0.3
JOULES_PER_MEGABYTE = 0.1

# The kinds of commit (a batch of register accesses), by the part of the driver that makes it.
KINDS = ("init", "interrupt", "power", "polling", "submit")
LINK_TITLES = {"wifi": "Wi-Fi", "cellular": "cellular"}

_POLLING_FUNCTION = "mmu.c:wait_ready"


def preamble(results: RecordResults) -> str:
    """Returns the paragraph before the tables, which says how and where they were measured."""
    return (
        f"Measured on {results.machine}, which the device, the link emulator and the recorder share. The GPU "
        "is simulated. Our job counts, driver and hardware differ from the paper's, so round trips per job "
        "is the figure to compare. The history comes from a tiny network that is none of these."
    )


def tables(results: RecordResults) -> Iterator[ResultTable]:
    """Yields every table, in the order of printing."""
    yield _round_trips_table(results)
    yield _round_trips_per_job_table(results)
    yield _memory_sync_table(results)
    for link in PRESETS:
        yield _recording_time_table(results, link)
    yield _pipelined_time_table(results)
    yield _commit_kinds_table(results)
    yield _polling_table(results)
    yield _mispredictions_table(results)
    yield _scaling_table(results)
    yield _energy_table(results)


def commits_by_kind(by_origin: Mapping[str, int]) -> Counter[str]:
    """Adds up counts of commits by their origin in the driver, "file:function", into counts by kind."""
    kinds: Counter[str] = Counter()
    for origin, count in by_origin.items():
        kinds[_kind_of(origin)] += count
    return kinds


def _kind_of(origin: str) -> str:
    file, _, function = origin.partition(":")
    if file == "power.c":
        return "power"
    if file == "mmu.c":
        return "polling"
    if "irq" in function or "interrupt" in function or function == "handle_events":
        return "interrupt"
    return "submit" if file == "job.c" else "init"


def _runs_on_wifi(results: RecordResults) -> Iterator[tuple[str, Mapping[str, ReportDict]]]:
    return ((name, results.runs[name]["wifi"]) for name in results.networks)


def _round_trips_table(results: RecordResults) -> ResultTable:
    rows = []
    for name, runs in _runs_on_wifi(results):
        paper = paper_figures.TABLE_1[name]
        trips = [
            f"{runs[mode]['blocking_round_trips']} ({count})" for mode, count in paper.round_trips.items()
        ]
        ours = [str(run["blocking_round_trips"]) for run in (runs["pipelined"], results.cold[name])]
        rows.append([name, f"{runs['m']['jobs']} ({paper.jobs})", *trips, *ours])
    header = ["network", "jobs", "m", "md", "mds", "pipelined", "pipelined, no history"]
    note = "The paper's figures are in brackets. Ours include four round trips to connect and ask."
    return ResultTable("Blocking round trips (the paper's Table 1)", header, rows, note)


def _round_trips_per_job_table(results: RecordResults) -> ResultTable:
    rows = []
    for name, runs in _runs_on_wifi(results):
        paper = paper_figures.TABLE_1[name]
        ours = {mode: run["blocking_round_trips"] / run["jobs"] for mode, run in runs.items()}
        both = [f"{ours[mode]:.1f} ({count / paper.jobs:.1f})" for mode, count in paper.round_trips.items()]
        rows.append([name, *both, f"{ours['pipelined']:.2f}"])
    note = "The paper's figures are in brackets. Loading and unloading the driver weigh more on fewer jobs."
    return ResultTable("Round trips per job", ["network", "m", "md", "mds", "pipelined"], rows, note)


def _memory_sync_table(results: RecordResults) -> ResultTable:
    rows = []
    for name, runs in _runs_on_wifi(results):
        paper = paper_figures.TABLE_1[name].memory_sync_mb
        naive = runs["naive"]["memory_sync_bytes"] / 1e6
        meta = runs["m"]["memory_sync_bytes"] / 1e6
        share = f"{meta / naive:.3%} ({paper['m'] / paper['naive']:.1%})"
        rows.append([name, f"{naive:.2f} ({paper['naive']})", f"{meta:.4f} ({paper['m']})", share])
    note = (
        "The paper's figures are in brackets. Our shaders are short programs for a few general kernels, "
        "far smaller than a Mali's machine code."
    )
    header = ["network", "naive", "metastate only", "share"]
    return ResultTable("Memory sync in MB (the paper's Table 1)", header, rows, note)


def _recording_time_table(results: RecordResults, link_name: str) -> ResultTable:
    link = PRESETS[link_name]
    rows = [
        [name, *(f"{results.runs[name][link_name][mode]['seconds']:.2f}" for mode in MODES)]
        for name in results.networks
    ]
    rows.append(["the paper", *(paper_figures.RECORDING_SECONDS[link_name].get(mode, "") for mode in MODES)])
    note = (
        f"{1000 * link.rtt:.0f} ms and {link.bits_per_second / 1e6:.0f} Mbit/s; from connecting to the "
        f"verified recording. `pipelined` is the median of {REPEATS} runs. `naive`, `m` and `md` mostly "
        f"wait, so up to {PARALLEL_RUNS} of their runs share the machine."
    )
    title = f"Seconds to record on {LINK_TITLES[link_name]} (the paper's Figure 7)"
    return ResultTable(title, ["network", *MODES], rows, note)


def _pipelined_time_table(results: RecordResults) -> ResultTable:
    rows = []
    for name in results.networks:
        cellular = {mode: run["seconds"] for mode, run in results.runs[name]["cellular"].items()}
        no_delay = results.runs[name][NO_DELAY]["pipelined"]
        pipelined = cellular["pipelined"]
        times = (
            pipelined,
            no_delay["seconds"],
            no_delay["device_busy_seconds"],
            results.cold[name]["seconds"],
        )
        floor = results.runs[name]["cellular"]["naive"]["blocking_round_trips"] * PRESETS["cellular"].rtt
        gains = [f"{baseline / pipelined:.1f}x" for baseline in (cellular["mds"], cellular["naive"], floor)]
        rows.append([name, *(f"{seconds:.2f}" for seconds in times), *gains])
    header = [
        "network",
        "cellular",
        "no delay",
        "of it, the GPU",
        "cellular, no history",
        "vs mds",
        "vs naive",
        "vs its round trips alone",
    ]
    note = (
        "In seconds. The simulated GPU really computes the dry run, on zeros. Gains are on cellular; the "
        "last charges `naive` nothing for bytes or for computing."
    )
    return ResultTable("What remains in pipelined", header, rows, note)


def _commit_kinds_table(results: RecordResults) -> ResultTable:
    rows = []
    for name, runs in _runs_on_wifi(results):
        kinds = commits_by_kind(runs["mds"]["speculated_commits_by_origin"])
        shares = [
            f"{runs[mode]['speculated_commits'] / runs[mode]['commits']:.1%}" for mode in ("mds", "pipelined")
        ]
        rows.append([name, *(str(kinds[kind]) for kind in KINDS), *shares])
    header = ["network", *KINDS, "speculated in mds", "in pipelined"]
    note = (
        f"The counts are of mode `mds`. The paper speculates {paper_figures.SPECULATED_SHARE} of its commits."
    )
    return ResultTable("Speculated commits by kind (the paper's Figure 8)", header, rows, note)


def _polling_table(results: RecordResults) -> ResultTable:
    rows = []
    for name, runs in _runs_on_wifi(results):
        waits = [runs[mode]["awaited_commits_by_origin"].get(_POLLING_FUNCTION, 0) for mode in ("md", "mds")]
        rows.append([name, str(runs["mds"]["polls_offloaded"]), *map(str, waits)])
    rows.append(["the paper", paper_figures.POLLING_LOOPS, paper_figures.POLLING_ROUND_TRIPS, ""])
    header = ["network", "loops run", "round trips in md", "offloaded and predicted"]
    note = (
        "The driver polls when it flushes the MMU. Our runtime maps a few large regions, so it flushes "
        "less often than the paper's. The device settles its GPU, so each loop ends at its first read."
    )
    return ResultTable("Polling offload", header, rows, note)


def _mispredictions_table(results: RecordResults) -> ResultTable:
    rows = []
    for name in results.networks:
        clean = results.runs[name]["cellular"]["pipelined"]
        injected = results.injected[name]
        extra = injected["mispredictions"] - clean["mispredictions"]
        trips = (injected["blocking_round_trips"] - clean["blocking_round_trips"]) / extra
        seconds = (injected["seconds"] - clean["seconds"]) / extra
        rows.append([name, str(extra), f"{trips:.1f}", f"{seconds:.3f}"])
    rows.append(["the paper", "", "", paper_figures.ROLLBACK_SECONDS])
    header = ["network", "mispredictions", "round trips each", "seconds each"]
    note = (
        f"{INJECTED_MISPREDICTIONS} are injected, spread over a `pipelined` run on cellular. "
        "The paper's is its worst case."
    )
    return ResultTable("The cost of a misprediction", header, rows, note)


def _scaling_table(results: RecordResults) -> ResultTable:
    rows = [
        [
            str(jobs),
            str(run["blocking_round_trips"]),
            f"{run['seconds']:.2f}",
            f"{run['cloud_peak_memory_bytes'] / 1e6:.0f}",
            f"{run['bytes_received'] / 1e3:.0f}",
        ]
        for jobs, run in results.scaling.items()
    ]
    header = ["jobs", "round trips", "seconds", "cloud's peak MB", "kB received"]
    return ResultTable(
        "Growth with the network", header, rows, "`pipelined` with no delay, one job per submission."
    )


def _energy_table(results: RecordResults) -> ResultTable:
    rows = [[name, *(f"{joules(runs[mode]):.2f}" for mode in MODES)] for name, runs in _runs_on_wifi(results)]
    rows.append(
        ["the paper, measured", *(paper_figures.RECORDING_JOULES if mode == "mds" else "" for mode in MODES)]
    )
    note = (
        f"An estimate, not a measurement: {AWAKE_WATTS} W for as long as the recording takes on Wi-Fi, plus "
        f"{JOULES_PER_MEGABYTE} J for each MB sent or received. Both constants are assumptions."
    )
    return ResultTable("The device's energy in joules (estimate)", ["network", *MODES], rows, note)


def joules(run: ReportDict) -> float:
    """Estimates the energy that the device spends on a recording, from its time and its traffic."""
    megabytes = (run["bytes_sent"] + run["bytes_received"]) / 1e6
    return float(AWAKE_WATTS * run["seconds"] + JOULES_PER_MEGABYTE * megabytes)
