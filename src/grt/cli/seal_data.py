"""Implements `grt seal data`, whose docstring is the help text."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from grt.cli import language_options as language
from grt.cli import options
from grt.cli.output import ProgressDisplay, check_output, report
from grt.errors import InputError

if TYPE_CHECKING:
    from grt.training.datasets import DataSource


def data(
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE...",
            help="Each a .csv, .tsv, .parquet or .jsonl; a .txt for a language model; a folder with a folder "
            "of images for each class; an .npz of x and y, or by input name; a .bin of CIFAR-10; or "
            "NAME=FILE.npy for each array.",
        ),
    ],
    model: Annotated[Path, Option(metavar="FILE", help="The model, as `grt seal model --train` left it.")],
    output: options.Output,
    label: Annotated[
        str,
        Option(
            metavar="A,...",
            help="A table's column of labels, or its columns of targets. "
            "[default: label, target, class or y, or else for classes the last]",
        ),
    ] = "",
    features: Annotated[
        str, Option(metavar="A,...", help="The columns of the model's input. [default: all the others]")
    ] = "",
    text: Annotated[
        str,
        Option(
            metavar="A[,B]",
            help="The column to tokenise, or a pair. [default: text, messages, or prompt and completion]",
        ),
    ] = "",
    classes: Annotated[
        str,
        Option(
            metavar="A,...",
            help="The names of all the model's classes, in its order. "
            "[default: alphabetical, if the data has them all]",
        ),
    ] = "",
    tokeniser: Annotated[
        str | None,
        Option(
            "--tokenizer",
            metavar="NAME",
            help="A hub name, a folder or a .gguf file. [default: the one that comes with the model]",
        ),
    ] = None,
    decimal: Annotated[
        str | None, Option(metavar="MARK", help="A table's decimal mark. [default: as its numbers show]")
    ] = None,
    hold_out: Annotated[
        str,
        Option(metavar="SHARE", help="Score the model on a share, such as 10%, and do not train on that."),
    ] = "0",
    as_json: options.Json = False,
) -> None:
    """Encrypt this party's data set for joint training."""
    from grt.sealed import Party, SealedModel
    from grt.sealed.data_file import open_dataset
    from grt.training import DataFile

    named = [str(file) for file in files if "=" in str(file) and not os.path.lexists(file)]
    arrays = {name: Path(path) for name, _, path in (text.partition("=") for text in named)}
    if len(arrays) < len(named):
        raise InputError("an array is named twice; give NAME=FILE.npy once for each")
    check_output(output, model, *files, *arrays.values(), language.local_path(tokeniser or ""))
    party, sealed = Party(), SealedModel(model)
    own = language.tokeniser(tokeniser) if tokeniser else None
    sources: list[DataSource] = [
        DataFile(
            file, label=label, features=features, text=text, classes=classes, tokeniser=own, decimal=decimal
        )
        for file in files
        if str(file) not in named
    ]
    if arrays:
        sources.append(arrays)
    with ProgressDisplay() as progress:
        progress.stage("counting the examples")
        dataset = open_dataset(sealed, sources, hold_out)
        progress.stage("sealing the data")
        card = party.seal_dataset(dataset, output)
    facts = {
        "owner": party.name,
        "data": card.digest(),
        "examples": card.examples,
        "held_out": card.held_out,
        "classes": dataset.class_names,
        "cut": dataset.tally("cut"),
        "left_out": dataset.tally("left_out"),
    }
    held_out = f" ({card.held_out:,} held out)" if card.held_out else ""
    summary = f"{party.name}'s data set {card.digest()[:16]}, of {card.examples:,} examples{held_out}"
    report(as_json, facts, "\n".join([*dataset.notes(), f"sealed {summary}, in {output}"]))
