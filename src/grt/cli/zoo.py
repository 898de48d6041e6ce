"""Defines the command `grt zoo`, which writes a model that `grt_models` builds to an ONNX file.

That is either a benchmark network with seeded random weights, or a language model given as hf:NAME.
"""

from typing import Annotated

from typer import Argument

from grt.cli import language_options as language
from grt.cli import options
from grt.cli.output import ProgressDisplay, check_output
from grt.files import whole_file


def zoo(
    name: Annotated[
        str,
        Argument(
            help="mnist, alexnet, mobilenet, squeezenet, vgg16, resnet12|20|56|110, digits, hf:NAME, *.gguf."
        ),
    ],
    output: options.Output,
    context: language.Context = None,
    quantise: language.Quantise = None,
    cache_type: language.CacheType = None,
) -> None:
    """Write a benchmark network as ONNX, with seeded weights; or a language model, for sealing."""
    import grt_models

    if language.is_language_model(name):
        from grt_models.language import DEFAULT_CONTEXT, export

        check_output(output, language.local_path(name))
        with ProgressDisplay() as progress, language.opening(name) as source, whole_file(output) as file:
            progress.stage("writing the model")
            room = DEFAULT_CONTEXT if context is None else context
            export(source, room, quantise=quantise, cache=cache_type).write(file)
        return
    language.refuse_language_options(context=context, quantise=quantise, cache_type=cache_type)
    name = options.zoo_name(name)
    with ProgressDisplay() as progress, whole_file(output) as file:
        progress.stage(f"building {name}")
        grt_models.save(name, file)
