"""Finds a model's name, and whether it is sealed, without the slow import of onnx."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from grt.model import ModelSource


SEALED_MAGIC = b"GRT-MDL\n"  # the first bytes of a sealed model's file


def is_sealed(path: str) -> bool:
    """Returns whether `path` is a readable, regular file that starts as a sealed model does."""
    with contextlib.suppress(OSError, ValueError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.read(len(SEALED_MAGIC)) == SEALED_MAGIC
    return False


def name_of(source: ModelSource) -> str:
    """Returns the name under which `grt cache list` shows a model."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "(in memory)"
