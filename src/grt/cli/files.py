"""The commands about files: `grt zoo`, `grt inspect` and `grt diff`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from grt.cli import options
from grt.cli.output import Progress, report, size_text
from grt.files import whole_file
from grt.home import Home

RecordingFile = Annotated[Path, Argument(help="A recording.")]


def zoo(
    name: Annotated[str, Argument(help="mnist, alexnet, mobilenet, squeezenet, resnet12 or vgg16.")],
    output: options.Output,
) -> None:
    """Write a benchmark network as ONNX, with seeded weights."""
    import models

    name = options.zoo_name(name)
    with Progress() as progress, whole_file(output) as file:
        progress.stage(f"building {name}")
        models.save(name, file)


def inspect(
    file: RecordingFile,
    actions: Annotated[bool, Option("--actions", help="List every action too.")] = False,
    as_json: options.Json = False,
) -> None:
    """Verify a recording and describe it."""
    from grt import describe

    recording, signer = describe.read_recording(Home.locate(), file)
    facts = describe.summary(recording, signer)
    rows = {
        "device": f"{facts['device']} ({facts['sku']})",
        "recorder": f"{signer.id}, under {signer.authority}{' (development)' * signer.development}",
        "stack": f"{facts['stack_measurement']} (driver {facts['driver']})",
        "skeleton": facts["skeleton_hash"],
        "inputs": _tensors(facts["inputs"]),
        "outputs": _tensors(facts["outputs"]),
        "weights": f"{facts['weights']} tensors of {size_text(facts['weight_bytes'])}, not in the recording",
        "jobs": f"{recording.setup.jobs} to set up, and {facts['jobs'] - recording.setup.jobs} "
        f"in {len(facts['layers'])} submissions for each inference",
        "actions": ", ".join(f"{count} {kind}" for kind, count in facts["actions"].items()),
        "memory": f"{size_text(facts['memory_bytes'])} of page tables, commands and shaders",
    }
    lines = [f"{title:9} {text}" for title, text in rows.items()]
    if actions:
        facts["listing"] = list(describe.listing(recording))
        lines += facts["listing"]
    report(as_json, facts, "\n".join(lines))


def diff(first: RecordingFile, second: RecordingFile, as_json: options.Json = False) -> None:
    """Compare two recordings' actions and memory. Exits with 0 if they are the same, and 1 if not."""
    from grt import describe

    home = Home.locate()
    recordings = [describe.read_recording(home, path)[0] for path in (first, second)]
    difference = describe.first_difference(*recordings)
    text = f"they differ first in {difference}" if difference else "the actions and memory are the same"
    report(as_json, {"same": difference is None, "first_difference": difference}, text)
    raise typer.Exit(1 if difference else 0)


def _tensors(tensors: list[dict[str, Any]]) -> str:
    return ", ".join(f"{tensor['dtype']}{tensor['shape']}" for tensor in tensors) or "none"
