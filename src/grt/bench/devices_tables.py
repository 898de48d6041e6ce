"""Puts the results of `grt bench devices` into words and tables."""

from collections.abc import Iterator

from grt.bench.devices import LINK_BITS_PER_SECOND, DevicesResults
from grt.bench.table import ResultTable


def preamble(results: DevicesResults) -> str:
    def verdict(equal: bool) -> str:
        return "the same model, bit for bit," if equal else "NOT THE SAME MODEL"

    return (
        f"Measured on {results.machine}, with {results.network} and shares of {results.batch} random images. "
        f"{results.devices} devices on a local Dask cluster, sealed and unsealed, gave "
        f"{verdict(results.bitwise_equal)} as one device alone. With a worker killed after step "
        f"{results.killed_after}, the others gave {verdict(results.survives_loss)} with no new approval."
    )


def tables(results: DevicesResults) -> Iterator[ResultTable]:
    def row(name: str, seconds: float, baseline: str, baseline_seconds: float, ratio: str) -> list[str]:
        return [name, f"{seconds * 1e3:.0f}", baseline, f"{baseline_seconds * 1e3:.0f}", ratio]

    sealing, scaling = f"{results.overhead:+.1%} time", f"{results.speed_up:.2f} times as fast"
    yield ResultTable(
        "Milliseconds for a step",
        ["Run", "Time", "Baseline", "Its time", "Ratio"],
        [
            row(
                f"{results.devices} devices, sealed",
                results.sealed_seconds,
                "unsealed",
                results.unsealed_seconds,
                sealing,
            ),
            row("2 devices", results.two_devices_seconds, "1 device", results.one_device_seconds, scaling),
        ],
        f"Medians of {results.steps} steps, with a share for each device. A run and its baseline take turns, "
        "and the ratio is the median within a turn. The unsealed run has the same TEEs and Dask tasks. In "
        "the second row each device has one thread, the lone one needs no Dask, and all share two cores.",
    )
    if costs := results.costs:
        yield ResultTable(
            "An estimate for more devices",
            ["Devices", "MB to each", "MB in all", "Milliseconds", "Speed-up"],
            [
                [
                    str(each.devices),
                    f"{each.bytes_to_each_device / 1e6:.1f}",
                    f"{each.bytes_in_all / 1e6:,.0f}",
                    f"{each.step_seconds * 1e3:.0f}",
                    f"{each.speed_up:.1f}",
                ]
                for each in results.estimates
            ],
            "This is a model, and not a measurement. Each of N devices has a machine of its own and one "
            f"share. A step takes {costs.share_seconds * 1e3:.0f} ms to compute a share, "
            f"{costs.fixed_seconds * 1e3:.1f} ms of fixed delays, N times "
            f"{costs.coordinator_seconds * 1e3:.1f} ms at the scheduler and {costs.adding_seconds * 1e3:.1f} "
            f"ms to open and add a share, and N - 1 times {costs.passing_seconds * 1e3:.1f} ms for a worker "
            f"to pass shares on and the time of {costs.share_bytes / 1e6:.2f} MB at "
            f"{LINK_BITS_PER_SECOND / 1e9:.0f} Gbit/s. All but that bandwidth are measured, on two devices "
            "and on four. The scheduler also tracks N times N transfers, which the model leaves out, so it "
            "flatters large clusters. The traffic is that of gradients in one step, and the speed-up is over "
            "one device that computes all N shares.",
        )
