"""The commands that compute: `grt replay`, `grt run` and `grt native`."""

import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from gpushim.messages import DEFAULT_DRIVER
from gpushim.modes import DEFAULT_MODE
from gpuspec.skus import SKUS
from grt.cli import options
from grt.cli.output import ProgressDisplay, check_output, print_table, report
from grt.cli.timing import LayerProfile, Timed, time_runs
from grt.errors import InputError
from grt.home.folder import Home
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import Recording, RecordOptions
from grt.recordings.remote.link_emulator import Link
from grt.tee.client import LEFT_TO_NUMPY, Tee

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from grt.model import Model, Split


def replay(
    file: Annotated[Path, Argument(metavar="FILE", help="A recording.")],
    model: options.ModelOption,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Where to write the result.")
    ] = None,
    inputs: options.Inputs = None,
    repeat: options.Repeat = 1,
    engine: options.Engine = None,
    layers: Annotated[
        str | None,
        Option(metavar="A:B", help="Time layers A up to B, or with : all. Without -o, stop after them."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Replay a recording in the TEE, offline, on the model's weights and your inputs."""
    if output:
        check_output(output, model, file, *inputs or ())
    elif layers is None:
        raise InputError("name the file for the outputs with -o, or time layers with --layers")
    recording = Recording.load(file)
    with ProgressDisplay() as progress, Tee(Home.locate(), engine) as tee:
        from grt.model.inputs import conform
        from grt.tensors.npz import check_room, load_inputs

        progress.stage("reading the model")
        network = options.load_model(model)
        started = time.perf_counter()
        split = network.split_as(tee.open(recording.data))
        if output:
            check_room(output, [port.name for port in split.outputs])
        profile = None if layers is None else LayerProfile(tee, layers, to_the_end=bool(output))
        progress.stage("loading the weights")
        tee.load(split)
        load_seconds = time.perf_counter() - started
        feeds = load_inputs(inputs or (), [port.name for port in split.inputs])
        _require_recorded_shapes(network, split, feeds)
        arrays = conform(feeds, split)
        result = time_runs(profile or tee, arrays, repeat, load_seconds, progress)
    if profile and not as_json:
        rows = [[f"{it['number']} {it['label']}", f"{1000 * it['seconds']:.3f}"] for it in profile.medians()]
        print_table(["Layer", "Milliseconds"], rows)
    _finish(result, output, as_json, {"layers": profile.medians()} if profile else {}, tee.fallbacks)


def run(
    model: options.ModelArgument,
    output: options.Output,
    inputs: options.Inputs = None,
    server: options.Server = None,
    proxy: options.Proxy = None,
    mode: options.Mode = DEFAULT_MODE,
    link: options.LinkText = None,
    shape: options.Shapes = None,
    dim: options.Dims = None,
    pin: options.Pins = None,
    chain: options.Chain = 1,
    cold: options.Cold = False,
    inject: options.Inject = 0,
    driver: options.Driver = DEFAULT_DRIVER,
    offline: options.Offline = False,
    verify: options.Verify = False,
    tolerance: options.Tolerance = 1e-3,
    repeat: options.Repeat = 1,
    engine: options.Engine = None,
    as_json: options.Json = False,
) -> None:
    """Record a model for these inputs' shapes, unless that is cached, and replay it."""
    how = RecordOptions(mode, Link.parse(link) if link else None, chain, cold, inject, driver)
    check_output(output, model, *inputs or ())
    with ProgressDisplay() as progress:
        with RecordingProvider(Home.locate(), server, offline, engine, proxy) as device:
            from grt.baselines import oracle

            if verify:
                oracle.require_onnxruntime()
            progress.stage("reading the model")
            network, split, arrays = _split_for(model, output, inputs, shape, dim, pin)
            progress.stage("waiting for the recorder")
            made = device.open_or_record(network, model, split, how, progress.recorded)
            progress.stage("loading the weights")
            started = time.perf_counter()
            device.tee.load(split)
            result = time_runs(device.tee, arrays, repeat, time.perf_counter() - started, progress)
            fallbacks = device.tee.fallbacks
        facts = {"cached": made is None, **(made.report if made else {})}
        if verify:
            progress.stage("running onnxruntime")
            feeds = {
                **split.pins,
                **{port.name: each for port, each in zip(split.inputs, arrays, strict=True)},
            }
            facts["errors"] = oracle.compare(options.model_source(model), feeds, result.outputs, tolerance)
    _finish(result, output, as_json, facts, fallbacks)


def native(
    model: options.ModelArgument,
    output: options.Output,
    inputs: options.Inputs = None,
    shape: options.Shapes = None,
    dim: options.Dims = None,
    pin: options.Pins = None,
    chain: options.Chain = 1,
    repeat: options.Repeat = 1,
    engine: options.Engine = None,
    as_json: options.Json = False,
) -> None:
    """Run the whole GPU stack on a local GPU, with no TEE."""
    check_output(output, model, *inputs or ())
    sku = SKUS[Home.locate().sku]
    with ProgressDisplay() as progress:
        from grt.baselines.native import native

        progress.stage("reading the model")
        _, split, arrays = _split_for(model, output, inputs, shape, dim, pin)
        progress.stage("loading the driver and the weights")
        started = time.perf_counter()
        with native(split, sku, chain, engine) as stack:
            result = time_runs(stack, arrays, repeat, time.perf_counter() - started, progress)
    _finish(result, output, as_json, {}, stack.fallbacks)


def _require_recorded_shapes(network: "Model", split: "Split", feeds: "Mapping[str, NDArray[Any]]") -> None:
    """A shape that the model itself rules out is left to `conform`."""
    from grt.tensors.arrays import shape_text

    recorded = {port.name: port.shape or () for port in split.inputs if port.name in feeds}
    for port in (port for port in network.inputs if port.name in recorded):
        if (shape := feeds[port.name].shape) != recorded[port.name] and port.admits(shape):
            raise InputError(
                f"input {port.name!r} is {shape_text(shape)}, and the recording is for "
                f"{shape_text(recorded[port.name])}; record for that shape too, or use `grt run`"
            )


def _split_for(
    model: str,
    output: Path,
    inputs: list[str] | None,
    shape: list[str] | None,
    dim: list[str] | None,
    pin: list[str] | None,
) -> "tuple[Model, Split, list[NDArray[Any]]]":
    from grt.model.inputs import conform
    from grt.tensors.npz import check_room, load_inputs

    shapes, dims, pins = options.parse_shapes(shape), options.parse_dims(dim), options.parse_pins(pin)
    network = options.load_model(model)
    check_room(output, [port.name for port in network.outputs])
    free = [port.name for port in network.inputs if port.name not in pins]
    feeds = load_inputs(inputs or (), free)
    seen = {name: feed.shape for name, feed in feeds.items() if name not in pins}
    network.require_inputs(seen.keys() | pins.keys())
    split = network.split(seen | shapes, dims, pins)
    return network, split, conform(feeds, split)


def _finish(
    result: Timed, output: Path | None, as_json: bool, more: Mapping[str, Any], fallbacks: Sequence[str]
) -> None:
    from grt.tensors.npz import save_outputs

    if fallbacks:
        print(f"note: {LEFT_TO_NUMPY}:", *fallbacks, sep="\n  ", file=sys.stderr)
    facts = result._asdict()
    outputs, wrote = facts.pop("outputs"), ""
    if output:
        save_outputs(output, outputs)
        wrote = f"wrote {', '.join(outputs)} to {output}: "
    verdict = f"; within {max(more['errors'].values()):.1e} of onnxruntime" if "errors" in more else ""
    report(
        as_json,
        {**facts, **more, "fallbacks": fallbacks},
        f"{wrote}loaded in {result.load_seconds:.2f} s, "
        f"ran in {1000 * statistics.median(result.run_seconds):.1f} ms{verdict}",
    )
