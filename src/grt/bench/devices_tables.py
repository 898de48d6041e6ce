"""Puts the results of `grt bench devices` into words and tables."""

from collections.abc import Iterator

from grt.bench import lora
from grt.bench.devices import DevicesResults
from grt.bench.scaling import LINK_BITS_PER_SECOND, Scaling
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
    times = _milliseconds(results.unsealed_seconds, results.sealed_seconds)
    yield ResultTable(
        f"Milliseconds for a step on {results.devices} devices",
        ["", "Unsealed", "Sealed", "Overhead"],
        [[results.network, *times, f"{results.overhead:+.1%}"]],
        f"Medians of {results.steps} steps, with a share for each device. The two runs take turns, and the "
        "overhead is the median ratio within a turn. The unsealed one has the same recordings and tasks.",
    )
    measured = [each for each in results.scalings if not each.skipped]
    yield ResultTable(
        "Milliseconds for a step of two shares",
        ["", "One device", "Two devices", "Speed-up"],
        [
            [it.name, *_milliseconds(it.one_device_seconds, it.two_devices_seconds), f"{it.speed_up:.2f}"]
            for it in measured
        ],
        "Each device has one thread, and the lone one needs no Dask. All processes share two cores, and the "
        f"two runs take turns. A LoRA share is {lora.BATCH} random texts of {lora.LENGTH} tokens, at rank "
        f"{lora.RANK}."
        + "".join(f" {it.name} is skipped: {it.skipped}." for it in results.scalings if it.skipped),
    )
    yield _estimates(measured)


def _estimates(scalings: list[Scaling]) -> ResultTable:
    rows = [
        [
            scaling.name,
            str(each.devices),
            f"{each.bytes_to_each_device / 1e6:,.1f}",
            f"{each.bytes_in_all / 1e6:,.0f}",
            *_milliseconds(each.step_seconds),
            f"{each.speed_up:.1f}",
        ]
        for scaling in scalings
        for each in scaling.estimates
    ]
    terms = (
        f" For {scaling.name}, C = {it.share_seconds * 1e3:.0f}, F = {it.fixed_seconds * 1e3:.0f}, "
        f"S = {it.coordinator_seconds * 1e3:.1f}, A = {it.adding_seconds * 1e3:.1f} and "
        f"P = {it.passing_seconds * 1e3:.1f} ms, and a share has {it.share_bytes / 1e6:.2f} MB."
        for scaling in scalings
        if (it := scaling.costs)
    )
    return ResultTable(
        "An estimate for more devices",
        ["", "Devices", "MB to each", "MB in all", "Milliseconds", "Speed-up"],
        rows,
        "This is a model, and not a measurement. Each of N devices has a machine of its own and one share. A "
        "step takes C + F + N (S + A) + (N - 1) (P + W): the times to compute a share, of fixed delays, of "
        "the scheduler for one device, to open and add a share, for a worker to pass one on, and of one on a "
        f"wire of {LINK_BITS_PER_SECOND / 1e9:.0f} Gbit/s. All but W are measured on two devices. The "
        "scheduler also tracks N times N transfers, which the model leaves out, so it flatters large "
        "clusters. The traffic is that of one step's gradients, and the speed-up is over one device that "
        "computes all N shares." + "".join(terms),
    )


def _milliseconds(*seconds: float) -> list[str]:
    return [f"{each * 1e3:.0f}" for each in seconds]
