"""Defines the commands that run a model on input files: `grt replay`, `grt run` and `grt native`.

The first two work through `ModelRunner`, as `grt.Session` does. Each starts its TEE before it imports numpy
and onnx, so that the TEE boots meanwhile. `grt native` runs the GPU stack itself, as a baseline.
Given a host's address, `grt run` starts no TEE, and works through `HostedBackend`.
"""

import contextlib
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from gpushim.messages import DEFAULT_DRIVER
from gpushim.modes import DEFAULT_MODE
from gpuspec.skus import SKUS
from grt.cli import options
from grt.cli.output import ProgressDisplay, check_output, print_table, report
from grt.cli.timing import LayerProfile, LayerRange, TimedRuns, time_runs
from grt.errors import InputError
from grt.home.folder import Home
from grt.inference.record import record_options
from grt.recordings.model_source import is_hosted, misplaced_options
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import Recording
from grt.tee.client import LEFT_TO_NUMPY
from grt.tee.launch import discard_unused
from grt.tee.platforms import DEFAULT_PLATFORM

if TYPE_CHECKING:
    from grt.inference.hosted_backend import HostedBackend
    from grt.inference.model_runner import ModelRunner
    from grt.model import Split, ValueInfo
    from grt.tensors.arrays import Array

_HOSTED_OPTIONS = {"owner", "digest", "allow_unconfined", "pad"}
_SHARED_OPTIONS = {"model", "output", "inputs", "repeat", "as_json"}  # for a local or a hosted model

_LocalOrHosted = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="An ONNX file, a file from `grt seal weights`, zoo:NAME, or the address of a `grt host`.",
    ),
]
_State = Annotated[
    list[str] | None,
    Option(
        "--state",
        metavar="OUTPUT=INPUT",
        help="Feed an output back as an input of the next --repeat, inside the TEE, and do not write it. "
        "The input starts as zeros, unless --input gives it.",
    ),
]


def replay(
    file: Annotated[Path, Argument(metavar="FILE", help="A recording.")],
    model: options.ModelOption,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Where to write the result.")
    ] = None,
    inputs: options.Inputs = None,
    state: _State = None,
    seed: options.Seed = None,
    repeat: options.Repeat = 1,
    engine: options.Engine = None,
    platform: options.Platform = DEFAULT_PLATFORM,
    layers: Annotated[
        str | None,
        Option(metavar="A:B", help="Time layers A to B-1, or all with `:`. Without -o, stop after them."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Replay a recording in the TEE, offline, on the model's weights and your inputs."""
    if output:
        check_output(output, model, file, *options.input_paths(inputs))
    elif layers is None:
        raise InputError("name the file for the outputs with -o, or time layers with --layers")
    feedback = _parse_state(state)
    timed_layers = None if layers is None else LayerRange.parse(layers)
    recording = Recording.load(file)
    with (
        ProgressDisplay() as progress,
        RecordingProvider(Home.locate(), engine=engine, platform=platform) as provider,
    ):
        from grt.inference.model_runner import ModelRunner

        progress.stage("reading the model")
        runner = ModelRunner(
            provider,
            options.load_model(model),
            model,
            recordings=recording,
            seed=seed,
            state=feedback,
            progress=progress,
        )
        _, arrays = _load_input_files(runner, inputs, output)
        result, facts = _time_in_tee(runner, arrays, repeat, timed_layers, bool(output), progress)
    _write_and_report(result, output, as_json, facts, runner.tee.fallbacks)


def run(
    context: Context,
    model: _LocalOrHosted,
    output: options.Output,
    inputs: options.Inputs = None,
    server: options.Server = None,
    proxy: options.Proxy = None,
    mode: options.Mode = DEFAULT_MODE,
    link: options.LinkText = None,
    shape: options.Shapes = None,
    dim: options.Dims = None,
    pin: options.Pins = None,
    bound: options.Bounds = None,
    chain: options.Chain = 1,
    cold: options.Cold = False,
    inject_mispredictions: options.Inject = 0,
    driver: options.Driver = DEFAULT_DRIVER,
    offline: options.Offline = False,
    verify: options.Verify = False,
    tolerance: options.Tolerance = 1e-3,
    state: _State = None,
    seed: options.Seed = None,
    repeat: options.Repeat = 1,
    engine: options.Engine = None,
    platform: options.Platform = DEFAULT_PLATFORM,
    layers: Annotated[
        str | None, Option(metavar="A:B", help="Time layers A to B-1, or all with `:`.")
    ] = None,
    owner: Annotated[
        str | None, Option(metavar="NAME", help="Hosted: the known party that must own the model.")
    ] = None,
    digest: Annotated[
        str | None, Option(metavar="HEX", help="Hosted: the start of the digest that its card must have.")
    ] = None,
    allow_unconfined: Annotated[
        bool, Option("--allow-unconfined", help="Hosted: accept a TEE that lacks some of its confinement.")
    ] = False,
    pad: Annotated[
        bool, Option("--pad", help="Hosted: send and receive as many bytes as the largest shapes take.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Record a model for these inputs' shapes, unless that is cached, and replay it."""
    _refuse_misplaced_options(context, is_hosted(model))
    if is_hosted(model):
        discard_unused()
        from grt.inference.hosted_backend import HostedBackend

        check_output(output, *options.input_paths(inputs))
        with contextlib.closing(HostedBackend(model, owner, digest, allow_unconfined, pad)) as hosted:
            result = _time_at_host(hosted, inputs, output, repeat)
        _write_and_report(result, output, as_json, {"cached": True}, [])
        return
    settings = record_options(mode, link, chain, cold, inject_mispredictions, driver)
    shapes = options.parse_shapes(shape)
    dims = options.parse_dims(dim)
    feedback = _parse_state(state)
    timed_layers = None if layers is None else LayerRange.parse(layers)
    check_output(output, model, *options.input_paths(inputs), *options.input_paths(pin))
    with ProgressDisplay() as progress:
        with RecordingProvider(Home.locate(), server, offline, engine, proxy, platform) as provider:
            from grt.inference.model_runner import ModelRunner

            if verify:
                from grt.baselines import oracle

                oracle.require_verifiable(model)
            progress.stage("reading the model")
            pins = options.parse_pins(pin)
            runner = ModelRunner(
                provider,
                options.load_model(model),
                model,
                settings,
                pins=pins,
                shapes=shapes,
                dims=dims,
                bounds=options.parse_bounds(bound),
                seed=seed,
                state=feedback,
                progress=progress,
            )
            split, arrays = _load_input_files(runner, inputs, output)
            result, facts = _time_in_tee(runner, arrays, repeat, timed_layers, True, progress)
        if runner.last_report and runner.tee.platform != "process":
            progress.say(
                f"note: the platform {runner.tee.platform} cannot record yet, so a process TEE has done that"
            )
        facts["cached"] = runner.last_report is None
        facts.update(runner.last_report or {})
        if verify:
            progress.stage("running onnxruntime")
            names = [info.name for info in split.inputs if info.name not in runner.state.inputs]
            feeds = dict(zip(names, arrays, strict=True))
            feeds.update(split.pins)
            feeds.update(
                runner.state.initial_values(split, {name: feed.shape for name, feed in feeds.items()})
            )
            source = options.model_source(model)
            facts["errors"] = oracle.compare(source, feeds, result.outputs, tolerance, feedback, repeat)
    _write_and_report(result, output, as_json, facts, runner.tee.fallbacks)


def native(
    model: options.ModelArgument,
    output: options.Output,
    inputs: options.Inputs = None,
    shape: options.Shapes = None,
    dim: options.Dims = None,
    pin: options.Pins = None,
    bound: options.Bounds = None,
    chain: options.Chain = 1,
    seed: options.Seed = None,
    repeat: options.Repeat = 1,
    engine: options.Engine = None,
    as_json: options.Json = False,
) -> None:
    """Run the whole GPU stack on a local GPU, with no TEE."""
    shapes = options.parse_shapes(shape)
    dims = options.parse_dims(dim)
    check_output(output, model, *options.input_paths(inputs), *options.input_paths(pin))
    sku = SKUS[Home.locate().sku]
    with ProgressDisplay() as progress:
        from grt.baselines.native import native
        from grt.inference.split_choice import SplitRequest, split_for_inputs
        from grt.model import Model
        from grt.model.inputs import conform, explain_misfit

        progress.stage("reading the model")
        pins = options.parse_pins(pin)
        network = Model.load(options.model_source(model))
        required = [info.name for info in network.inputs if info.name not in pins]
        feeds = _read_input_files(inputs, required, output, network.outputs)
        input_shapes = {name: feed.shape for name, feed in feeds.items() if name not in pins}
        split = split_for_inputs(
            network, input_shapes, SplitRequest(pins, shapes, dims, options.parse_bounds(bound))
        )
        arrays = conform(feeds, split)
        if misfit := explain_misfit(split.inputs, input_shapes):
            raise InputError(misfit)
        progress.stage("loading the driver and the weights")
        started = time.perf_counter()
        with native(split, sku, chain, engine, seed) as stack:
            result = time_runs(stack, arrays, repeat, time.perf_counter() - started, progress)
    _write_and_report(result, output, as_json, {}, stack.fallbacks)


def _refuse_misplaced_options(context: Context, hosted: bool) -> None:
    """Refuses each option of `grt run` that is not at its default, and is for the other kind of model."""
    misplaced = [
        option.opts[0]
        for option in context.command.params
        if option.name not in _SHARED_OPTIONS
        and (option.name in _HOSTED_OPTIONS) != hosted
        and context.params[option.name or ""] not in (option.default, (), [])
    ]
    if misplaced:
        raise misplaced_options(misplaced, hosted)


def _time_at_host(
    hosted: "HostedBackend", inputs: Sequence[str] | None, output: Path, repeat: int
) -> TimedRuns:
    """Reads the input files, takes any initial state from them, and runs the model `repeat` times."""
    records = hosted.records
    required = [info.name for info in records.sealed_inputs()]
    feeds = _read_input_files(inputs, required, output, records.sealed_outputs())
    hosted.reset_state({name: feeds.pop(name) for name in records.state_inputs & feeds.keys()})
    run_seconds = []
    with ProgressDisplay() as progress:
        for number in range(repeat):
            progress.stage(f"run {number + 1} of {repeat}")
            started = time.perf_counter()
            outputs = hosted.run(feeds)
            run_seconds.append(time.perf_counter() - started)
    return TimedRuns(outputs, hosted.load_seconds, run_seconds, [0.0] * repeat, hosted.engine)


def _parse_state(texts: Sequence[str] | None) -> dict[str, str]:
    return dict(options.parse_pairs(texts, "--state OUTPUT=INPUT"))


def _read_input_files(
    inputs: Sequence[str] | None,
    required: Sequence[str],
    output: Path | None,
    outputs: "Sequence[ValueInfo]",
) -> "dict[str, Array]":
    """Returns the arrays in the input files, after checking that the output file can hold the outputs."""
    from grt.tensors.npz import check_room, load_inputs

    if output:
        check_room(output, [info.name for info in outputs])
    return load_inputs(inputs or (), required)


def _load_input_files(
    runner: "ModelRunner", inputs: Sequence[str] | None, output: Path | None
) -> "tuple[Split, list[Array]]":
    """Reads the input files, takes any initial state from them, and returns what `ModelRunner.load` does."""
    if output and not runner.outputs:
        raise InputError("--state keeps every output in the TEE, so there is none to write; leave one out")
    feeds = _read_input_files(inputs, runner.required_inputs(), output, runner.outputs)
    state_inputs = runner.state.inputs
    runner.state.reset({name: feed for name, feed in feeds.items() if name in state_inputs})
    return runner.load({name: feed for name, feed in feeds.items() if name not in state_inputs})


def _time_in_tee(
    runner: "ModelRunner",
    arrays: "Sequence[Array]",
    repeat: int,
    layers: LayerRange | None,
    to_the_end: bool,
    progress: ProgressDisplay,
) -> tuple[TimedRuns, dict[str, Any]]:
    """Runs the loaded model `repeat` times. Returns the result, and the JSON key that `--layers` adds."""
    if layers is None:
        return time_runs(runner, arrays, repeat, runner.load_seconds, progress), {}
    profile = LayerProfile(runner, layers, to_the_end)
    result = time_runs(profile, arrays, repeat, runner.load_seconds, progress)
    return result, {"layers": profile.medians()}


def _print_layers(layers: Sequence[Mapping[str, Any]]) -> None:
    rows = [[f"{layer['number']} {layer['label']}", f"{1000 * layer['seconds']:.3f}"] for layer in layers]
    print_table(["Layer", "Milliseconds"], rows)
    left = [f"layer {layer['number']}: {job}" for layer in layers for job in layer["fallbacks"] or ()]
    if left:
        print("Left to numpy:", *left, sep="\n  ")


def _write_and_report(
    result: TimedRuns,
    output: Path | None,
    as_json: bool,
    extra_facts: Mapping[str, Any],
    fallbacks: Sequence[str],
) -> None:
    """Writes the outputs to their file, and prints the times and `extra_facts` as text or as JSON."""
    from grt.tensors.npz import save_outputs

    if "layers" in extra_facts and not as_json:
        _print_layers(extra_facts["layers"])
    if fallbacks:
        print(f"note: {LEFT_TO_NUMPY}:", *fallbacks, sep="\n  ", file=sys.stderr)
    milliseconds = 1000 * statistics.median(result.run_seconds)
    text = f"loaded in {result.load_seconds:.2f} s, ran in {milliseconds:.1f} ms"
    if output:
        save_outputs(output, result.outputs)
        text = f"wrote {', '.join(result.outputs)} to {output}: {text}"
    if "errors" in extra_facts:
        text += f"; within {max(extra_facts['errors'].values()):.1e} of onnxruntime"
    facts = result._asdict()
    del facts["outputs"]
    report(as_json, {**facts, **extra_facts, "fallbacks": fallbacks}, text)
