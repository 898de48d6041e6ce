"""Defines the command `grt zoo`, which writes a model that `grt_models` builds to an ONNX file.

That is either a benchmark network with seeded random weights, or a language model given as hf:NAME.
"""

from typing import Annotated

from typer import Argument

from grt.cli import options
from grt.cli.output import ProgressDisplay
from grt.files import whole_file


def zoo(
    name: Annotated[
        str,
        Argument(help="mnist, alexnet, mobilenet, squeezenet, vgg16, resnet12|20|56|110, digits or hf:NAME."),
    ],
    output: options.Output,
    context: options.Context = None,
) -> None:
    """Write a benchmark network as ONNX, with seeded weights; or a language model, for sealing."""
    import grt_models

    if language_model := options.language_model(name, context):
        with whole_file(output) as file:
            file.write(language_model.SerializeToString())
        return
    name = options.zoo_name(name)
    with ProgressDisplay() as progress, whole_file(output) as file:
        progress.stage(f"building {name}")
        grt_models.save(name, file)
