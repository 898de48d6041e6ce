"""Small things that every way of running a model has to do with it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Set
from pathlib import Path
from typing import TYPE_CHECKING

from grt.errors import InputError

if TYPE_CHECKING:
    from grt.model import Model, ModelSource


SEALED_MAGIC = b"GRT-MDL\n"


def is_sealed(path: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.read(len(SEALED_MAGIC)) == SEALED_MAGIC
    return False


def name_of(source: ModelSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "(in memory)"


def require_inputs(model: Model, given: Set[str]) -> None:
    """A missing input would otherwise be reported as a shape that is still open."""
    names = [port.name for port in model.inputs]
    if given <= set(names) and (missing := [name for name in names if name not in given]):
        raise InputError(f"input {missing[0]!r} is missing; the model takes {', '.join(map(repr, names))}")
