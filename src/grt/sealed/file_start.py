"""Reads the start that the files of sealed models, adapters and data share: a magic, a version and sizes."""

import struct
from io import BufferedIOBase

from grt.errors import InputError
from grt.files import StrPath


def read_start(
    file: BufferedIOBase, path: StrPath, layout: struct.Struct, magic: bytes, latest: int, wrong_kind: str
) -> tuple[int, ...]:
    """Returns the version and the sizes. `wrong_kind` ends the error for a file that is something else."""
    start = file.read(layout.size)
    if len(start) < layout.size or not start.startswith(magic):
        raise InputError(f"{path} {wrong_kind}")
    _, version, *sizes = layout.unpack(start)
    if version > latest:
        raise InputError(f"{path} was sealed by a later release; upgrade grt")
    return version, *sizes
