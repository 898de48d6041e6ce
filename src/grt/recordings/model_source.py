"""What can be told of a model without importing onnx, which is slow: its name, and whether it is sealed."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from grt.model import ModelSource


SEALED_MAGIC = b"GRT-MDL\n"


def is_sealed(path: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.read(len(SEALED_MAGIC)) == SEALED_MAGIC
    return False


def name_of(source: ModelSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "(in memory)"
