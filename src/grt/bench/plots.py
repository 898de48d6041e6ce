"""Draws the plots of `grt bench record` and `grt bench language`.

This module needs matplotlib, which is optional, so the command imports it only if that is installed.
"""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpushim.modes import MODES
from grt.bench import paper_figures
from grt.bench.language import LanguageResults
from grt.bench.record import RecordResults
from grt.bench.record_tables import KINDS, LINK_TITLES, commits_by_kind

_COLOURS = dict(zip(MODES, ("#999999", "#56b4e9", "#0072b2", "#009e73", "#d55e00"), strict=True))


def plots(results: RecordResults) -> dict[str, bytes]:
    """Returns each plot as a PNG image, by file name."""
    figures = {
        "recording-time.png": _plot_recording_time(results),
        "round-trips.png": _plot_round_trips(results),
        "commit-kinds.png": _plot_commit_kinds(results),
    }
    return _images(figures)


def language_plots(results: LanguageResults) -> dict[str, bytes]:
    """Plots a request's time against its prompt's length, after Ascend-CC's Figures 13 and 14."""
    shown = {name: runs.lengths for name, runs in results.sealed.items() if len(runs.lengths) > 1}
    figure = Figure(figsize=(5.5 * len(shown), 3.8), layout="constrained")
    for axes, (name, lengths) in zip(
        figure.subplots(1, len(shown), squeeze=False)[0], shown.items(), strict=True
    ):
        places = np.arange(len(lengths))
        axes.bar(places - 0.2, [each.plain_seconds for each in lengths], 0.4, label="plain", color="#999999")
        bars = axes.bar(
            places + 0.2, [each.sealed_seconds for each in lengths], 0.4, label="sealed", color="#0072b2"
        )
        axes.bar_label(bars, [f"{each.overhead:.2%}" for each in lengths])
        axes.set_xticks(places, [str(each.prompt_tokens) for each in lengths])
        axes.set(title=f"{name}: the cost of sealing", xlabel="tokens in the prompt", ylabel="seconds")
        axes.margins(y=0.1)
        axes.legend(loc="upper left")
    return _images({"sealing-cost.png": figure})


def _images(figures: Mapping[str, Figure]) -> dict[str, bytes]:
    images = {}
    for name, figure in figures.items():
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=90, metadata={"Software": None})
        images[name] = image.getvalue()
    return images


def _plot_recording_time(results: RecordResults) -> Figure:
    figure = Figure(figsize=(14, 3.8), layout="constrained")
    for axes, (link, title) in zip(figure.subplots(1, 2, sharey=True), LINK_TITLES.items(), strict=True):
        seconds = {
            mode: [results.runs[name][link][mode]["seconds"] for name in results.networks] for mode in MODES
        }
        _draw_grouped_bars(axes, results.networks, seconds)
        axes.set(title=f"Recording time on {title}", ylabel="seconds")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    return figure


def _plot_round_trips(results: RecordResults) -> Figure:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.subplots()
    runs = [results.runs[name]["wifi"] for name in results.networks]
    modes = [mode for mode in MODES if mode != "naive"]  # naive has as many round trips as m
    per_job = {
        mode: [run[mode]["blocking_round_trips"] / run[mode]["jobs"] for run in runs] for mode in modes
    }
    bar_positions = _draw_grouped_bars(axes, results.networks, per_job)
    paper_points = [
        (bar_positions[mode][index], count / row.jobs)
        for index, row in enumerate(paper_figures.TABLE_1[name] for name in results.networks)
        for mode, count in row.round_trips.items()
    ]
    axes.plot(*zip(*paper_points, strict=True), "kD", markersize=4, label="the paper")
    axes.set(title="Blocking round trips per job", ylabel="round trips per job")
    figure.legend(loc="outside right upper")
    return figure


def _plot_commit_kinds(results: RecordResults) -> Figure:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots()
    counts = [
        commits_by_kind(results.runs[name]["wifi"]["mds"]["speculated_commits_by_origin"])
        for name in results.networks
    ]
    labels = [f"{name} ({kinds.total()})" for name, kinds in zip(results.networks, counts, strict=True)]
    starts = [0.0] * len(counts)
    for kind in KINDS:
        shares = [100 * kinds[kind] / kinds.total() for kinds in counts]
        axes.barh(labels, shares, left=starts, label=kind)
        starts = [start + share for start, share in zip(starts, shares, strict=True)]
    axes.invert_yaxis()
    axes.set(title="Speculated commits in mds, by kind", xlabel="%", xlim=(0, 100))
    figure.legend(loc="outside right upper")
    return figure


def _draw_grouped_bars(
    axes: Axes, groups: Sequence[str], series: Mapping[str, Sequence[float]]
) -> dict[str, list[float]]:
    """Draws a bar for each mode in each group, and returns the x positions of each mode's bars."""
    width = 0.8 / len(series)
    bar_positions = {}
    for index, (mode, values) in enumerate(series.items()):
        bar_positions[mode] = [group - 0.4 + (index + 0.5) * width for group in range(len(groups))]
        axes.bar(bar_positions[mode], values, width, label=mode, color=_COLOURS[mode], log=True)
    axes.set_xticks(range(len(groups)), groups)
    axes.grid(axis="y", alpha=0.3)
    axes.set_axisbelow(True)
    return bar_positions
