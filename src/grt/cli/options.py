"""Declares the arguments and options that several commands share, and parses their values."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Option

from gpushim.modes import MODES
from grt.cli.language_options import is_language_model
from grt.errors import InputError
from grt.files import read_file
from grt.recordings.model_source import is_hosted, is_sealed

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from grt.model import SplittableModel

MAX_REPEAT = 1_000_000

_SIZE = r"\d{1,12}(\.\.\d{1,12})?"
_ZOO = "zoo:"
_HUB = "hf:"
_MAX_DOCUMENT_SIZE = 4 << 20
_MODEL_HELP = "An ONNX file, or zoo:NAME for a benchmark network."
_RUNNABLE_HELP = "An ONNX file, a file from `grt seal weights`, or zoo:NAME for a benchmark network."
_Value = TypeVar("_Value")

ModelArgument = Annotated[str, Argument(metavar="MODEL", help=_MODEL_HELP)]
RunnableModel = Annotated[str, Argument(metavar="MODEL", help=_RUNNABLE_HELP)]
ModelOption = Annotated[str, Option("--model", metavar="MODEL", help=_RUNNABLE_HELP)]
Output = Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where to write the result.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]
Inputs = Annotated[
    list[str] | None,
    Option(
        "--input", metavar="IN", help="An .npz by input name, an .npy, or NAME=FILE.npy. May be repeated."
    ),
]
Repeat = Annotated[int, Option(min=1, max=MAX_REPEAT, metavar="N", help="Run and time it N times.")]
Server = Annotated[
    str | None,
    Option(metavar="URL", help="The recorder's address. Without it, a recorder starts on loopback."),
]
Proxy = Annotated[
    str | None, Option(metavar="URL", help="An HTTP proxy on the way to the recorder. [default: $GRT_PROXY]")
]
Mode = Annotated[str, Option("--mode", metavar="MODE", help=f"How to record: one of {', '.join(MODES)}.")]
LinkText = Annotated[
    str | None,
    Option("--link", metavar="LINK", help="Emulate a network: wifi, cellular, or figures like 20ms,80mbps."),
]
Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="NAME=1x3x224x224",
        help="Fix an input's shape. A size may be a range, like 1..512.",
    ),
]
Dims = Annotated[
    list[str] | None,
    Option("--dim", metavar="NAME=N", help="Fix the size of a named dimension, or its range, like 1..512."),
]
Bounds = Annotated[
    list[str] | None,
    Option(
        "--bound",
        metavar="[NAME=]N",
        help="Limit a size or loop that depends on data, or without NAME all. `grt check` lists them.",
    ),
]
Seed = Annotated[int | None, Option(min=0, metavar="N", help="Make the model's random numbers repeatable.")]
Pins = Annotated[
    list[str] | None,
    Option("--pin", metavar="NAME=VALUE", help="Fix an input's value, which the recorder then sees."),
]
Chain = Annotated[int, Option(min=0, metavar="N", help="GPU jobs in each submission, or 0 for all of them.")]
Cold = Annotated[bool, Option("--cold", help="Predict nothing from the device's history or the recorder's.")]
Inject = Annotated[
    int,
    Option("--inject-mispredictions", metavar="N", help="Make N predictions wrong, to test the recovery."),
]
Offline = Annotated[bool, Option("--offline", help="Use only cached recordings.")]
Verify = Annotated[bool, Option("--verify", help="Compare with onnxruntime, which runs outside the TEE.")]
Tolerance = Annotated[
    float,
    Option(min=0, metavar="T", help="The error that --verify allows, relative to an output's largest value."),
]
Engine = Annotated[
    str | None,
    Option("--engine", metavar="ENGINE", help="What computes for the GPU: cpu (default), numpy or cuda."),
]
Platform = Annotated[
    str,
    Option(
        "--platform", metavar="PLATFORM", help="The TEE: process, or optee for real TrustZone under QEMU."
    ),
]
Cluster = Annotated[
    str | None,
    Option(
        metavar="ADDRESS",
        help="Training on several devices: a Dask scheduler's address, or local:N for N simulated devices.",
    ),
]
Driver = Annotated[str, Option(metavar="NAME", help="The recorder's GPU driver.")]
ManifestFile = Annotated[Path, Argument(metavar="MANIFEST", help="The manifest, from `grt job new`.")]
SealedModelFile = Annotated[Path, Option("--model", metavar="FILE", help="The sealed model.")]


def read_document(path: Path, noun: str) -> bytes:
    """Returns the contents of a small file, such as a manifest. Errors call it a `noun`."""
    return read_file(path, _MAX_DOCUMENT_SIZE, noun)


def parse_pairs(texts: Sequence[str] | None, example: str, unique: bool = True) -> list[tuple[str, str]]:
    """Splits each NAME=VALUE of a repeated option. With `unique`, no name may come twice."""
    pairs: list[tuple[str, str]] = []
    for text in texts or ():
        name, _, value = text.rpartition("=")
        if not name or not value:
            raise InputError(f"cannot understand {text!r}; write it as {example}")
        if unique and name in dict(pairs):
            raise InputError(f"{name!r} is given twice; give each name once in {example}")
        pairs.append((name, value))
    return pairs


def input_paths(specs: Sequence[str] | None) -> list[str]:
    """Returns each path that these values of `--input` or `--pin` may mean. Names and paths may hold `=`."""
    return [spec.split("=", names)[-1] for spec in specs or () for names in range(spec.count("=") + 1)]


def load_model(text: str) -> "SplittableModel":
    """Loads the model that a MODEL argument names, whose weights may be sealed to the device."""
    from grt.model.sealed_weights import open_model

    return open_model(model_source(text))


def model_source(text: str) -> str | bytes:
    """Returns a MODEL argument's path, or for zoo:NAME the network's bytes. A sealed model is refused."""
    if not text.startswith(_ZOO):
        if is_hosted(text):
            raise InputError("that is a host's address, which `grt run` takes; here, give an ONNX file")
        if is_language_model(text):
            raise InputError(
                f"{text} names a language model, which `grt generate`, `grt seal model` and `grt zoo` take; "
                "here, give an ONNX file"
            )
        if is_sealed(text):
            raise InputError(
                f"{text} is a sealed model, which only `grt host`, `grt record` and `grt job` take"
            )
        return text
    import grt_models

    return grt_models.serialize(zoo_name(text))


def zoo_name(text: str) -> str:
    """Returns the benchmark network's name in NAME or zoo:NAME, and refuses an unknown one."""
    import grt_models

    name = text.removeprefix(_ZOO).lower()
    if name not in grt_models.ALL_NAMES:
        raise InputError(f"the zoo has no {name!r}; choose one of {', '.join(grt_models.ALL_NAMES)}")
    return name


def parse_shapes(texts: Sequence[str] | None) -> dict[str, tuple[int | range, ...]]:
    pattern = f"({_SIZE}([x,]{_SIZE})*)?"
    return _parse_assignments(texts, pattern, "--shape NAME=1..4x3x224x224", _parse_sizes)


def parse_dims(texts: Sequence[str] | None) -> dict[str, int | range]:
    return _parse_assignments(texts, _SIZE, "--dim NAME=4 or --dim NAME=1..512", _parse_size)


def parse_dim_lists(texts: Sequence[str] | None) -> dict[str, list[int | range]]:
    return _parse_assignments(
        texts,
        f"{_SIZE}(,{_SIZE})*",
        "--dim NAME=16,32 or --dim NAME=1..512",
        lambda text: sorted(set(_parse_sizes(text)), key=lambda size: (len(str(size)), str(size))),
    )


def parse_bounds(texts: Sequence[str] | None) -> dict[str, int]:
    named = [text if "=" in text else f"*={text}" for text in texts or ()]
    return _parse_assignments(named, r"\d{1,12}", "--bound 8192 or --bound NAME=8192", int)


def _parse_sizes(text: str) -> tuple[int | range, ...]:
    return tuple(_parse_size(match[0]) for match in re.finditer(_SIZE, text))


def _parse_size(text: str) -> int | range:
    first, _, last = text.partition("..")
    if last and int(last) < int(first):
        raise InputError(f"the range {text} is empty; put the smaller size first")
    return range(int(first), int(last) + 1) if last else int(first)


def parse_pins(texts: Sequence[str] | None) -> "dict[str, NDArray[Any]]":
    from grt.tensors.npz import parse_pin

    pins = [parse_pin(text) for text in texts or ()]
    if len(dict(pins)) < len(pins):
        raise InputError("an input is pinned twice; pin it once")
    return dict(pins)


def _parse_assignments(
    texts: Sequence[str] | None, pattern: str, example: str, convert: Callable[[str], _Value]
) -> dict[str, _Value]:
    """Parses each NAME=VALUE whose value matches `pattern`. A name may be repeated with the same value."""
    values: dict[str, _Value] = {}
    for text in texts or ():
        name, _, value = text.rpartition("=")
        if not name or not re.fullmatch(pattern, value, re.ASCII | re.IGNORECASE):
            raise InputError(f"cannot understand {text!r}; write it like {example}")
        if values.setdefault(name, convert(value)) != convert(value):
            raise InputError(f"{name!r} is given two different values; give one")
    return values
