"""Declares the options of the commands that take a language model, and opens the model that they name."""

import contextlib
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from grt.errors import InputError
from grt.recordings.model_source import GGUF_MAGIC, is_sealed, starts_with

if TYPE_CHECKING:
    from grt.language.tokeniser import Tokeniser
    from grt_models.language import Adapter as PeftAdapter

USUAL_CONTEXT = 2048

_HUB = "hf:"
_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+(?<!\.onnx)")

Context = Annotated[
    int | None,
    Option(
        metavar="N",
        help="A language model's limit on tokens, for prompt and answer together. "
        f"[default: {USUAL_CONTEXT} or the model's own if lower, and 256 in `grt zoo`]",
    ),
]
Quantise = Annotated[
    str | None,
    Option(
        "--quantise", "--quantize", metavar="TYPE", help="Quantise a language model's weights: q8_0 or q4_0."
    ),
]
CacheType = Annotated[
    str | None,
    Option(
        "--cache-type",
        metavar="TYPE",
        help="Keep keys and values as float32 or float16. [default: float16 only for quantised weights]",
    ),
]
Adapter = Annotated[
    str | None,
    Option("--adapter", metavar="NAME", help="Apply a LoRA adapter: a folder of PEFT's files, or hf:NAME."),
]
Raw = Annotated[bool, Option("--raw", help="Leave out the model's chat template.")]
MaxNewTokens = Annotated[int, Option(min=1, metavar="N", help="As far as the context has room.")]
Temperature = Annotated[
    float | None,
    Option(
        metavar="T", help="0 takes the likeliest token. [default: 0, or 1 with --top-k, --top-p or --min-p]"
    ),
]
TopK = Annotated[int, Option(metavar="N", help="Draw from the N likeliest tokens, or with 0 from all.")]
TopP = Annotated[float, Option(metavar="P", help="Draw from the likeliest tokens whose chances add up to P.")]
MinP = Annotated[
    float, Option(metavar="P", help="Draw from the tokens with at least P times the best chance.")
]
RepetitionPenalty = Annotated[
    float | None,
    Option(
        metavar="X", help="Above 1, discourage tokens of the prompt and the answer. [default: the model's]"
    ),
]
PresencePenalty = Annotated[
    float, Option(metavar="X", help="Lower the logit of each token in the answer by X.")
]
FrequencyPenalty = Annotated[
    float, Option(metavar="X", help="The same, for each time that the token is there.")
]
SamplingSeed = Annotated[int | None, Option("--seed", metavar="N", help="Make the draws repeatable.")]


def is_language_model(text: str) -> bool:
    """Returns whether a MODEL argument is hf:NAME or a GGUF file."""
    return text.startswith(_HUB) or _is_gguf(text)


def require_language_model(text: str) -> None:
    """Refuses a MODEL argument that is no language model, and names the command for what it seems to be."""
    if is_language_model(text):
        return
    refuse_without_prefix(text)
    if "://" in text:
        raise InputError(f"that is a host's address; run `grt proxy {text}`, and use any OpenAI client")
    if is_sealed(text):
        raise InputError(
            f"{text} is sealed, for `grt host` or `grt job`; give the model that it was made from"
        )
    raise InputError(f"{text!r} is not a language model; give a .gguf file, hf:NAME or hf:FOLDER")


def refuse_without_prefix(text: str) -> None:
    """Refuses what looks like a language model's folder or its name on the hub, but lacks hf: in front."""
    if os.path.isfile(f"{text}/config.json"):  # noqa: PTH113  (it never raises)
        raise InputError(f"{text} is a folder; for the language model in it, give {_HUB}{text}")
    if _HUB_NAME.fullmatch(text) and not os.path.lexists(text.partition("/")[0]):
        raise InputError(f"there is no file {text}; for a language model on the hub, give {_HUB}{text}")


def module_names(given: list[str] | None) -> list[str]:
    """Returns the modules to adapt, from an option that may be repeated or hold several with commas."""
    return [name.strip() for listed in given or ["all-linear"] for name in listed.split(",")]


def local_path(text: str) -> str:
    """Returns the file or folder that a MODEL argument or a tokeniser's name would be on this machine."""
    return text.removeprefix(_HUB)


def refuse_language_options(**given: object) -> None:
    """Refuses these options, which were given for a model that is no language model, unless they are None."""
    for name, value in given.items():
        if value is not None:
            option = name.replace("_", "-")
            raise InputError(
                f"--{option} is for a language model, given as hf:NAME or a .gguf file; leave it out"
            )


@contextlib.contextmanager
def opening(text: str) -> Iterator[Path]:
    """Yields a language model's folder or file, after any download, and reports its faults in the block."""
    from grt.language.hub import fetch
    from grt_models import language
    from grt_trust.os.machine_memory import machine_memory

    name = local_path(text)
    find_files = partial(language.find_files, memory=machine_memory().total)
    with reporting_faults():
        yield Path(name) if _is_gguf(name) else fetch(name, find_files)


@contextlib.contextmanager
def reporting_faults() -> Iterator[None]:
    """Turns what goes wrong with a language model or an adapter in the block into an `InputError`."""
    from grt.language.hub import MISSING_EXTRA
    from grt_models.language import UnsupportedModel

    try:
        yield
    except ImportError:
        raise InputError(MISSING_EXTRA) from None
    except UnsupportedModel as error:
        raise InputError(str(error)) from None


def adapter(text: str) -> "PeftAdapter":
    """Returns the adapter in a folder or on the hub. Read its values within `reporting_faults`."""
    from grt.language.hub import fetch
    from grt_models import language

    name = local_path(text)
    if Path(name).is_file():
        raise InputError(f"{name} is a file; give the adapter's folder, which has adapter_config.json")
    if name == text and not Path(name).is_dir():  # The name of a secret one must not go to the hub.
        raise InputError(
            f"there is no folder {name!r}; check the adapter's path, or give hf:NAME for the hub"
        )
    with reporting_faults():
        return language.Adapter(fetch(name, language.find_adapter_files))


def tokeniser(text: str) -> "Tokeniser":
    """Returns the tokeniser of a GGUF file, a folder, or a model on the hub."""
    from grt.language.tokeniser import Tokeniser

    name = local_path(text)
    if not _is_gguf(name):
        return Tokeniser(name)
    with opening(name) as path:
        from grt_models.language.gguf_file import GgufFile

        return Tokeniser(name, GgufFile(path).metadata)


def encode_prompt(tokeniser: "Tokeniser", text: str, raw: bool) -> list[int]:
    """Returns the tokens of a command's prompt."""
    from grt.language.chat_template import UnusableTemplate

    try:
        return tokeniser.encode(text, chat=not raw)
    except UnusableTemplate as error:
        raise UnusableTemplate(error.cause, "give --raw to send the prompt as it is") from None


def _is_gguf(path: str) -> bool:
    return path.lower().endswith(".gguf") or starts_with(path, GGUF_MAGIC)
