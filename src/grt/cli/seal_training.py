"""Holds the parts of `grt seal model` that concern training: LoRA's options, and the report."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from grt.cli import language_options as language
from grt.errors import InputError
from grt.files import whole_file

if TYPE_CHECKING:
    from grt.sealed import Party
    from grt.training import LoraStep, TrainingStep
    from grt_trust.jobs.manifest import ModelCard

Rank = Annotated[
    int | None,
    Option("--lora", metavar="RANK", help="Training a language model: the rank of the adapter to train."),
]
Alpha = Annotated[
    float | None,
    Option(metavar="X", help="With --lora: the adapter is scaled by this over the rank. [default: 2 * RANK]"),
]
Modules = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="With --lora: the modules to adapt, as q_proj,v_proj. [default: all-linear]"),
]
Length = Annotated[
    int | None, Option(metavar="N", help="With --lora: the tokens in an example. [default: 256]")
]

# What to tell the user about the tensors in each of these attributes of a TrainingStep.
_TENSOR_CAVEATS = {
    "fixed": "these stay as they are, unless you give --also-train",
    "tied": "several layers share each of these; if they were only equal, export without optimising",
    "parted": "each layer that uses one of these gets its own copy",
}


def check_lora(is_language: bool, train: bool, rank: int | None, **settings: object) -> None:
    """Refuses LoRA's options unless they are for training a language model, which needs them."""
    if rank is None:
        if is_language and train:
            raise InputError("a language model is trained through an adapter; give its rank, as --lora 8")
        if train and settings["length"] is not None:
            raise InputError("--length is for --lora; give an ONNX model's length with --dim or --shape")
        if given := [name for name, value in settings.items() if value is not None]:
            raise InputError(
                f"--{given[0].replace('_', '-')} is for training with --lora RANK; give that too"
            )
    elif not train:
        raise InputError("--lora is for training; give --train too, or --adapter to apply a trained one")
    else:
        language.refuse_language_options(lora=None if is_language else rank)


def lora_step(
    source: str,
    rank: int,
    *,
    alpha: float | None,
    modules: list[str] | None,
    length: int | None,
    quantise: str | None,
    tokenizer: str | None,
    optimiser: str | None,
    batch: int | None,
) -> "LoraStep":
    """Returns the step. Its weights are read later, so seal it within `language.reporting_faults`."""
    from grt.training import LoraStep
    from grt_models.language import build_for_lora

    names = language.module_names(modules)
    with language.opening(source) as files:
        model = build_for_lora(files, rank, alpha=alpha, modules=names, length=length, quantise=quantise)
    try:
        tokeniser = language.tokeniser(tokenizer or source).pack()
    except InputError as error:
        if tokenizer:
            raise
        advice = "the parties need a tokeniser for their texts, which --tokenizer NAME can supply"
        raise InputError(f"{advice}: {error}") from None
    return LoraStep(model, optimiser=optimiser or "adamw", batch=batch, tokeniser=tokeniser)


def seal(
    party: "Party", step: "TrainingStep", output: Path, architecture_file: Path | None
) -> tuple["ModelCard", tuple[dict[str, object], str]]:
    """Writes the sealed step, and its architecture if that is wanted. Returns the card, and the report."""
    from grt.training.architecture import disclosed_values

    facts, text = _summarise(step)
    if architecture_file is None:
        return party.seal_step(step, output), (facts, text)
    architecture = step.architecture()
    with whole_file(architecture_file) as file:
        file.write(architecture)
        card = party.seal_step(step, output, architecture)
    count = disclosed_values(architecture)
    text += (
        f"\ngive {architecture_file} to the parties: it has the model's layers and names, and of its stored "
        f"numbers only the {count:,} that decide the skeleton, such as shapes"
    )
    return card, (facts | {"disclosed_values": count}, text)


def _summarise(step: "TrainingStep") -> tuple[dict[str, object], str]:
    """Returns what will be trained."""
    from grt.tensors.arrays import listing
    from grt.training import LoraStep

    count = sum(math.prod(step.shapes[name]) for name in step.trained)
    facts: dict[str, object] = {"batch": step.batch, "parameters": count, "trained": step.trained}
    text = f", to train {count:,} parameters in {len(step.trained)} tensors on batches of {step.batch}"
    if isinstance(step, LoraStep):
        lora, (length,) = step.lora, step.fields[0].shape
        facts |= {"rank": lora.rank, "alpha": lora.alpha, "modules": lora.modules, "length": length}
        text += (
            f"\nthey are an adapter of rank {lora.rank} and alpha {lora.alpha:g} in {', '.join(lora.modules)}"
            f"\nan example has {length:,} tokens, and anyone who has the file can read its tokeniser"
        )
    for key, caveat in _TENSOR_CAVEATS.items():
        names = getattr(step, key)
        facts[key] = names
        if names:
            text += f"\n{caveat}: {listing(names)}"
    return facts, text
