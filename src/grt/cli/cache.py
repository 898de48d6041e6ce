"""Defines `grt cache add`, `list` and `prune`, which manage the recordings kept in the home's cache."""

import itertools
import math
import textwrap
import time
from typing import Annotated, Any

from typer import Option

from gpushim.messages import DEFAULT_DRIVER
from gpushim.modes import DEFAULT_MODE
from grt.cli import options
from grt.cli.output import ProgressDisplay, emit, print_table, report, size_text
from grt.errors import InputError
from grt.home.folder import Home
from grt.inference.record import record_options
from grt.recordings.cache import CacheEntry, RecordingCache
from grt.recordings.model_source import is_sealed
from grt.recordings.provider import RecordingProvider

MAX_AT_ONCE = 1000

_INPUTS_WIDTH = 200  # A decoder has dozens of inputs, which --json gives in full.
_SECONDS_PER_DAY = 86_400


def add(
    model: options.RunnableModel,
    server: options.Server = None,
    proxy: options.Proxy = None,
    mode: options.Mode = DEFAULT_MODE,
    link: options.LinkText = None,
    shape: options.Shapes = None,
    dim: Annotated[
        list[str] | None,
        Option(
            "--dim",
            metavar="NAME=N,N,...",
            help="The sizes of a named dimension, or a range of them, like 1..512.",
        ),
    ] = None,
    pin: options.Pins = None,
    bound: options.Bounds = None,
    chain: options.Chain = 1,
    cold: options.Cold = False,
    inject_mispredictions: options.Inject = 0,
    driver: options.Driver = DEFAULT_DRIVER,
    as_json: options.Json = False,
) -> None:
    """Record a model ahead, for every combination of the given dimensions, so that it runs offline."""
    shapes = options.parse_shapes(shape)
    choices = options.parse_dim_lists(dim)
    pins = options.parse_pins(pin)
    bounds = options.parse_bounds(bound)
    total = math.prod(map(len, choices.values()))
    if total > MAX_AT_ONCE:
        raise InputError(f"--dim makes {total} combinations; ask for at most {MAX_AT_ONCE} at once")
    settings = record_options(mode, link, chain, cold, inject_mispredictions, driver)
    made = 0
    with ProgressDisplay() as progress, RecordingProvider(Home.locate(), server, proxy=proxy) as provider:
        from grt.inference.model_runner import ModelRunner

        runner = ModelRunner(provider, options.load_model(model), model, settings, pins=pins, bounds=bounds)
        for number, values in enumerate(itertools.product(*choices.values()), 1):
            progress.stage(f"recording {number} of {total}")
            if runner.prepare(shapes, dict(zip(choices, values, strict=True)), must_cache=True):
                made += 1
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
            (
                entry["model"] or "?",
                textwrap.shorten(entry["inputs"] or "?", _INPUTS_WIDTH),
                size_text(entry["bytes"]),
                entry["last_used"],
            )
            for entry in entries
        )
        print_table(("model", "inputs", "size", "last used"), rows)


def prune(
    older_than: Annotated[
        float, Option(min=0, metavar="DAYS", help="Remove only those unused for this many days.")
    ] = 0,
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="Remove only this model's recordings.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Remove cached recordings: all of them, or those that the options select."""
    cache = RecordingCache(Home.locate())
    entries = cache.entries() if model is None else _entries_for(cache, model)
    cutoff = time.time() - older_than * _SECONDS_PER_DAY
    removed = [entry for entry in entries if not older_than or entry.last_used <= cutoff]
    for entry in removed:
        entry.remove()
    freed = sum(entry.size for entry in removed)
    text = f"removed {len(removed)} recordings, {size_text(freed)}"
    report(as_json, {"removed": len(removed), "bytes": freed}, text)


def _entries_for(cache: RecordingCache, model: str) -> list[CacheEntry]:
    if not is_sealed(model):
        return list(cache.entries_for(options.load_model(model)))
    from grt.sealed.model_file import HostedFile

    path = cache.hosted_path(HostedFile(model).digest)
    return [entry for entry in cache.entries() if entry.path == path]
