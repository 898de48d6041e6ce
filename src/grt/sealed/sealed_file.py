"""What the files of sealed models, adapters and data share: a start with a magic, a version and sizes."""

import contextlib
import mmap
import os
import struct
from collections.abc import Iterator
from io import BufferedIOBase

from grt.errors import InputError, TrustError
from grt.files import StrPath, reading
from grt_trust.jobs.sealed_streams import looks_complete


class WeightsFile:
    """A file that ends in a stream of encrypted weights, as those of a sealed model and an adapter do."""

    def __init__(self, path: StrPath, noun: str, weights_start: int) -> None:
        self._path = path
        self._noun = noun
        self._weights_start = weights_start

    def stream_size(self) -> int:
        """Returns the size of the encrypted weights, in bytes."""
        with self.weights() as file:
            return int(file.seek(0, os.SEEK_END) - self._weights_start)

    @contextlib.contextmanager
    def weights(self) -> Iterator[BufferedIOBase]:
        """Opens the file, and yields it positioned at the start of the encrypted weights."""
        with reading(self._path, self._noun) as file:
            file.seek(self._weights_start)
            yield file

    def require_whole(self) -> None:
        """Refuses a file that is cut short, which the TEE would find only once it has the key."""
        with self.weights() as file:
            rest = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))[file.tell() :]

        def take(size: int) -> memoryview:
            nonlocal rest
            taken, rest = rest[:size], rest[size:]
            return taken

        if not looks_complete(take):
            raise TrustError(f"{self._path} was altered or cut short; get a fresh copy")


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
