"""`grt record`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from gpushim.messages import DEFAULT_DRIVER
from gpushim.modes import DEFAULT_MODE
from grt.cli import options
from grt.cli.output import ProgressDisplay, check_output, report, size_text
from grt.errors import InputError
from grt.files import whole_file
from grt.home.folder import Home
from grt.recordings.model_source import is_sealed
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.recordings.remote.link_emulator import Link


def record(
    model: options.ModelArgument,
    output: options.Output,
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
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Write a timeline for Perfetto and `grt inspect` too.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Record a model through the cloud. Its weights stay on the device."""
    how = RecordOptions(
        mode, Link.parse(link) if link else None, chain, cold, inject, driver, timed=bool(trace)
    )
    shapes, dims = options.parse_shapes(shape), options.parse_dims(dim)
    check_output(output, model)
    if trace:
        check_output(trace, model)
        if os.path.realpath(trace) == os.path.realpath(output) and not output.is_char_device():
            raise InputError("the timeline would replace the recording; give --trace and -o different files")
    with ProgressDisplay() as progress, RecordingProvider(Home.locate(), server, proxy=proxy) as device:
        device.recorder.warm_up()
        progress.stage("reading the model")
        if is_sealed(model):
            from grt.sealed import SealedModel

            if shapes or dims or pin:
                raise InputError("a sealed model's shapes are fixed; give them to `grt seal model`")
            recording = device.record(SealedModel(model).skeleton, how, progress.recorded)
        else:
            split = options.load_model(model).split(shapes, dims, options.parse_pins(pin))
            progress.stage("waiting for the recorder")
            recording = device.record_and_keep(model, split, how, progress.recorded)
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
