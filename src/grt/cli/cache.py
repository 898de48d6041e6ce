"""`grt cache`: the recordings that `grt run` and `Session` keep."""

import itertools
import math
import time
from typing import Annotated, Any

from typer import Option

from grt.cli import options
from grt.cli.output import ProgressDisplay, emit, print_table, report, size_text
from grt.errors import InputError
from grt.home.folder import Home
from grt.recordings.cache import RecordingCache
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions

MAX_AT_ONCE = 1000

_SECONDS_PER_DAY = 86_400


def add(
    model: options.ModelArgument,
    server: options.Server = None,
    proxy: options.Proxy = None,
    shape: options.Shapes = None,
    dim: Annotated[
        list[str] | None, Option("--dim", metavar="NAME=N,N,...", help="Each value of a named dimension.")
    ] = None,
    pin: options.Pins = None,
    chain: options.Chain = 1,
    as_json: options.Json = False,
) -> None:
    """Record a model ahead, for every combination of the given dimensions, so that it runs offline."""
    shapes, choices, pins = options.parse_shapes(shape), options.parse_dim_lists(dim), options.parse_pins(pin)
    if (total := math.prod(map(len, choices.values()))) > MAX_AT_ONCE:
        raise InputError(f"that makes {total} combinations; ask for at most {MAX_AT_ONCE} at once")
    how = RecordOptions(chain=chain)
    made = 0
    with ProgressDisplay() as progress, RecordingProvider(Home.locate(), server, proxy=proxy) as device:
        network = options.load_model(model)
        for number, values in enumerate(itertools.product(*choices.values()), 1):
            progress.stage(f"recording {number} of {total}")
            split = network.split(shapes, dict(zip(choices, values, strict=True)), pins)
            if recording := device.open_or_record(network, model, split, how):
                made += 1
                if not device.cache.path(split.skeleton, how).exists():  # this time, failing to matters
                    device.cache.store(recording, model, split, how)
    report(
        as_json, {"recorded": made, "cached": total - made}, f"recorded {made}; {total - made} were cached"
    )


def list_(as_json: options.Json = False) -> None:
    """List the cached recordings, the most recently used first."""
    entries: list[dict[str, Any]] = [
        {
            "model": entry.label.model if entry.label else None,
            "inputs": entry.label.inputs() if entry.label else None,
            "bytes": entry.size,
            "last_used": time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used)),
            "file": str(entry.path),
        }
        for entry in RecordingCache(Home.locate()).entries()
    ]
    if as_json:
        report(as_json, {"recordings": entries}, "")
    elif not entries:
        emit("no recording is cached")
    else:
        rows = (
            (each["model"] or "?", each["inputs"] or "?", size_text(each["bytes"]), each["last_used"])
            for each in entries
        )
        print_table(("model", "inputs", "size", "last used"), rows)


def prune(
    older_than: Annotated[
        float, Option(min=0, metavar="DAYS", help="Only those that have not been used for this long.")
    ] = 0,
    model: Annotated[str | None, Option("--model", metavar="MODEL", help="Only this model's.")] = None,
    as_json: options.Json = False,
) -> None:
    """Remove cached recordings: all of them, unless an option narrows it down."""
    cache = RecordingCache(Home.locate())
    entries = cache.entries() if model is None else cache.entries_for(options.load_model(model))
    latest = time.time() - older_than * _SECONDS_PER_DAY
    removed = [entry for entry in entries if not older_than or entry.last_used <= latest]
    for entry in removed:
        entry.remove()
    freed = sum(entry.size for entry in removed)
    text = f"removed {len(removed)} recordings, {size_text(freed)}"
    report(as_json, {"removed": len(removed), "bytes": freed}, text)
