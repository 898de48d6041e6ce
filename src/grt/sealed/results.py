"""What a receiver gets from one request."""

from collections.abc import Iterator
from io import BufferedIOBase

from grt.errors import InputError, TrustError, as_user_errors
from grt.sealed.sealing import results_in
from grt.tensors import Array
from trust.manifest import Manifest
from trust.streams import FRAME_SIZE, Purpose, Reader


class Results(Iterator[dict[str, Array]]):
    """Each step's outputs. The host chooses which request's it hands over, so check `number`."""

    def __init__(
        self, job: Manifest, party: str, key: bytes, file: BufferedIOBase, wanted: int | None
    ) -> None:
        self.number: int | None = None  # once it is authenticated, before the first step is given
        self._reader = Reader(key, Purpose.RESULTS, "the result")
        self._steps = results_in(job, party, self._plaintext(file, wanted))

    def __next__(self) -> dict[str, Array]:
        return next(self._steps)

    def _plaintext(self, file: BufferedIOBase, wanted: int | None) -> Iterator[bytes]:
        reader = self._reader
        while True:
            with as_user_errors():
                pieces = reader.feed(ciphertext := file.read1(FRAME_SIZE))
            if pieces or reader.note is not None:
                self.number = reader.number
                if wanted not in (None, self.number):
                    raise TrustError(
                        f"this is the result of request {self.number}, not {wanted}; ask for that"
                    )
            if not ciphertext:
                break
            yield from pieces
        if note := (reader.note or b"").rstrip(b"\0"):
            raise InputError(f"the TEE stopped early: {note.decode(errors='replace')}")
