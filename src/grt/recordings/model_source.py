"""Finds a model's name, and whether it is hosted or sealed, without the slow import of onnx."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from grt.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from grt.files import StrPath
    from grt.model import ModelSource


SEALED_MAGIC = b"GRT-MDL\n"  # the first bytes of a sealed model's file
SEALED_WEIGHTS_MAGIC = b"GRT-WTS\n"  # and of a file whose weights are sealed to a device
GGUF_MAGIC = b"GGUF"


def is_hosted(source: ModelSource) -> TypeGuard[str]:
    """Returns whether `source` is the address of a `grt host`."""
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def misplaced_options(names: Sequence[str], hosted: bool) -> InputError:
    """Returns the error for a local model's options that were given for a `hosted` one, or the reverse."""
    options = ", ".join(names)
    if not hosted:
        return InputError(
            f"only a hosted model takes {options}; leave that out, or give an address like http://host:8471"
        )
    advice = "; $GRT_PROXY names a proxy on the way to a host" if "proxy" in options else ""
    return InputError(
        f"a hosted model runs as its owner and its host have set it up, so leave out {options}{advice}"
    )


def is_sealed(path: str) -> bool:
    """Returns whether `path` is a file that starts as a sealed model does."""
    return starts_with(path, SEALED_MAGIC)


def has_sealed_weights(source: ModelSource) -> TypeGuard[StrPath]:
    """Returns whether `source` is the path of a file from `grt seal weights`."""
    return isinstance(source, str | os.PathLike) and starts_with(source, SEALED_WEIGHTS_MAGIC)


def starts_with(path: StrPath, magic: bytes) -> bool:
    """Returns whether `path` is a readable, regular file with these first bytes."""
    with contextlib.suppress(OSError, ValueError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.read(len(magic)) == magic
    return False


def name_of(source: ModelSource) -> str:
    """Returns the name under which `grt cache list` shows a model."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "(in memory)"
