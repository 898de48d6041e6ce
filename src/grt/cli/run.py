"""The commands that compute: `grt replay`, `grt run` and `grt native`."""

import re
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Protocol

from typer import Argument, Option

from gpushim.messages import DEFAULT_DRIVER
from gpushim.modes import DEFAULT_MODE
from gpuspec.skus import SKUS
from grt.cli import options
from grt.cli.output import Progress, check_output, print_table, report
from grt.device import Device
from grt.engines import SLOW_ENGINE
from grt.errors import InputError
from grt.files import whole_file
from grt.home import Home
from grt.recording import Recording, RecordOptions
from grt.remote.link import Link
from grt.sources import require_inputs
from grt.tee import Tee
from simgpu.engine.choice import Choice

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from grt.model import Model, Split


class _Result(NamedTuple):
    outputs: "Mapping[str, NDArray[Any]]"
    load_seconds: float
    run_seconds: list[float]
    kernel_seconds: list[float]
    engine: str


class _Runner(Protocol):
    kernel_seconds: float

    def run(self, inputs: "Sequence[NDArray[Any]]") -> "Mapping[str, NDArray[Any]]": ...


class _Profile:
    """Runs up to the end of some layers, or on to the outputs, and keeps those layers' times."""

    def __init__(self, tee: Tee, text: str, to_the_end: bool) -> None:
        count, match = len(tee.layers), re.fullmatch(r"(\d{0,9}):(\d{0,9})", text.strip(), re.ASCII)
        self._chosen = range(int(match[1] or 0), int(match[2] or count)) if match else range(0)
        if not self._chosen or self._chosen.stop > count:
            raise InputError(
                f"--layers {text[:40]!r} is not a range within 0:{count}, as this recording's layers are; "
                "a layer is a submission, so record with --chain 1 to have one for each job"
            )
        self.kernel_seconds = 0.0
        self._tee = tee
        self._needed = range(count if to_the_end else self._chosen.stop)
        self._times: list[Sequence[float]] = []

    def run(self, inputs: "Sequence[NDArray[Any]]") -> "Mapping[str, NDArray[Any]]":
        outputs = self._tee.run(inputs, self._needed)
        self.kernel_seconds = self._tee.kernel_seconds
        self._times.append(self._tee.layer_seconds)
        return outputs

    def medians(self) -> list[dict[str, Any]]:
        return [
            {
                "number": n,
                "label": self._tee.layers[n],
                "seconds": statistics.median(run[n] for run in self._times),
            }
            for n in self._chosen
        ]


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
    with Progress() as progress, Tee(Home.locate(), engine) as tee:
        from grt.tensors import conform, load_inputs

        progress.stage("reading the model")
        network = options.load_model(model)
        started = time.perf_counter()
        split = network.split_as(tee.open(recording.data))
        profile = None if layers is None else _Profile(tee, layers, to_the_end=bool(output))
        progress.stage("loading the weights")
        tee.load(split)
        load_seconds = time.perf_counter() - started
        arrays = conform(load_inputs(inputs or (), [port.name for port in split.inputs]), split)
        result = _timed(profile or tee, tee.engine, arrays, repeat, load_seconds, progress)
    if profile and not as_json:
        rows = [[f"{it['number']} {it['label']}", f"{1000 * it['seconds']:.3f}"] for it in profile.medians()]
        print_table(["Layer", "Milliseconds"], rows)
    _finish(result, output, as_json, {"layers": profile.medians()} if profile else {})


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
    with Progress() as progress:
        with Device(Home.locate(), server, offline, engine, proxy) as device:
            import grt.verify

            if verify:
                grt.verify.require_onnxruntime()
            progress.stage("reading the model")
            network, split, arrays = _split_for(model, inputs, shape, dim, pin)
            progress.stage("waiting for the recorder")
            made = device.open_or_record(network, model, split, how, progress.recorded)
            progress.stage("loading the weights")
            started = time.perf_counter()
            device.tee.load(split)
            result = _timed(
                device.tee, device.tee.engine, arrays, repeat, time.perf_counter() - started, progress
            )
        facts = {"cached": made is None, **(made.report if made else {})}
        if verify:
            progress.stage("running onnxruntime")
            feeds = {
                **split.pins,
                **{port.name: each for port, each in zip(split.inputs, arrays, strict=True)},
            }
            facts["errors"] = grt.verify.verify(options.model_source(model), feeds, result.outputs, tolerance)
    _finish(result, output, as_json, facts)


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
    with Progress() as progress:
        from grt.native import native

        progress.stage("reading the model")
        _, split, arrays = _split_for(model, inputs, shape, dim, pin)
        progress.stage("loading the driver and the weights")
        started = time.perf_counter()
        with native(split, sku, chain, engine) as stack:
            result = _timed(stack, stack.engine, arrays, repeat, time.perf_counter() - started, progress)
    _finish(result, output, as_json, {})


def _split_for(
    model: str,
    inputs: list[str] | None,
    shape: list[str] | None,
    dim: list[str] | None,
    pin: list[str] | None,
) -> "tuple[Model, Split, list[NDArray[Any]]]":
    from grt.tensors import conform, load_inputs

    shapes, dims, pins = options.parse_shapes(shape), options.parse_dims(dim), options.parse_pins(pin)
    network = options.load_model(model)
    free = [port.name for port in network.inputs if port.name not in pins]
    feeds = load_inputs(inputs or (), free)
    seen = {name: feed.shape for name, feed in feeds.items() if name not in pins}
    require_inputs(network, seen.keys() | pins.keys())
    split = network.split(seen | shapes, dims, pins)
    return network, split, conform(feeds, split)


def _timed(
    runner: _Runner,
    engine: Choice,
    arrays: "Sequence[NDArray[Any]]",
    repeat: int,
    load_seconds: float,
    progress: Progress,
) -> _Result:
    times, kernel_times = [], []
    for number in range(repeat):
        progress.stage(f"run {number + 1} of {repeat}")
        started = time.perf_counter()
        outputs = runner.run(arrays)
        times.append(time.perf_counter() - started)
        kernel_times.append(runner.kernel_seconds)
    if engine.fallback:
        print(f"note: {SLOW_ENGINE}", file=sys.stderr)
    return _Result(outputs, load_seconds, times, kernel_times, engine.name)


def _finish(result: _Result, output: Path | None, as_json: bool, more: Mapping[str, Any]) -> None:
    from grt.tensors import write_npz

    facts = result._asdict()
    outputs, wrote = facts.pop("outputs"), ""
    if output:
        with whole_file(output) as file:
            write_npz(file, outputs)
        wrote = f"wrote {', '.join(outputs)} to {output}: "
    verdict = f"; within {max(more['errors'].values()):.1e} of onnxruntime" if "errors" in more else ""
    report(
        as_json,
        {**facts, **more},
        f"{wrote}loaded in {result.load_seconds:.2f} s, "
        f"ran in {1000 * statistics.median(result.run_seconds):.1f} ms{verdict}",
    )
