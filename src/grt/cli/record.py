"""Defines the command `grt record`, which records a model as `grt.record` does and writes the result."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from gpushim.messages import DEFAULT_DRIVER
from gpushim.modes import DEFAULT_MODE
from grt.cli import job_cluster, options
from grt.cli.output import ProgressDisplay, check_output, report, size_text
from grt.errors import InputError
from grt.files import whole_file
from grt.home.folder import Home
from grt.inference.record import record_model, record_options
from grt.recordings.model_source import is_sealed
from grt.recordings.provider import RecordingProvider
from grt.tee.platforms import DEFAULT_PLATFORM, require_process


def record(
    model: options.RunnableModel,
    output: options.Output,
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
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a timeline, for Perfetto and `grt inspect`.")
    ] = None,
    platform: options.Platform = DEFAULT_PLATFORM,
    as_json: options.Json = False,
    cluster: options.Cluster = None,
) -> None:
    """Record a model with the help of a recorder. Its weights stay on the device."""
    require_process(platform, "record")
    settings = record_options(mode, link, chain, cold, inject_mispredictions, driver, trace is not None)
    shapes = options.parse_shapes(shape)
    dims = options.parse_dims(dim)
    bounds = options.parse_bounds(bound)
    if cluster is not None:
        if not is_sealed(model) or shapes or dims or pin or bounds or trace:
            raise InputError(
                "--cluster records a model that is sealed for training, with no shapes, pins, bounds or "
                "--trace; seal it with `grt seal model --train`, and leave those out"
            )
        job_cluster.record(cluster, model, output, settings, server, proxy, as_json)
        return
    check_output(output, model, *options.input_paths(pin))
    if trace:
        check_output(trace, model, *options.input_paths(pin))
        if os.path.realpath(trace) == os.path.realpath(output) and not output.is_char_device():
            raise InputError("the timeline would replace the recording; give --trace and -o different files")
    with ProgressDisplay() as progress, RecordingProvider(Home.locate(), server, proxy=proxy) as provider:
        provider.recorder.warm_up()
        progress.stage("reading the model")
        source = model if is_sealed(model) else options.model_source(model)
        pins = options.parse_pins(pin)
        recording = record_model(provider, source, model, shapes, dims, pins, bounds, settings, progress)
    recording.save(output)
    if trace and recording.timeline:
        with whole_file(trace) as file:
            file.write(recording.timeline)
    facts = recording.report
    report(
        as_json,
        facts,
        f"recorded {facts['jobs']} jobs for a {facts['sku']} in {facts['seconds']:.2f} s: "
        f"{facts['register_accesses']} register accesses, {facts['blocking_round_trips']} round trips, "
        f"{size_text(len(recording.data))} in {output}",
    )
