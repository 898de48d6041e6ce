"""Writes and reads the file by which a party chooses to show its inputs to whoever checks a receipt.

A receipt has only a salted hash of them. This is an .npz of the inputs, with one more array for the salt.
"""

from collections.abc import Iterator, Mapping
from io import BufferedIOBase

import numpy as np

from client_tee.protocol.record_layout import RecordLayout
from grt.errors import InputError, as_user_errors
from grt.files import StrPath, whole_file
from grt.sealed.plaintext import unpack_record
from grt.sealed.saved_records import arrays_to_save, by_name
from grt.tensors.arrays import Array
from grt.tensors.npz import write_npz
from grt_trust.boot.keys import SECRET_SIZE
from grt_trust.jobs.manifest import Manifest
from grt_trust.jobs.receipts import inputs_salt
from grt_trust.jobs.sealed_streams import FRAME_SIZE, Purpose, StreamReader


def write(path: StrPath, job: Manifest, party: str, job_key: bytes, request: BufferedIOBase) -> int:
    """Decrypts the party's own sealed request into `path`, and returns the request's number."""
    layout = RecordLayout.of_inputs(job, party)
    if not layout.tensors:
        raise InputError(f"the manifest takes no input from {party}; check GRT_HOME")
    reader = StreamReader(job_key, Purpose.INPUTS, "the request")
    with as_user_errors():
        arrays = arrays_to_save(layout.tensors, by_name(_records(layout, reader, request)))
    salt = np.frombuffer(inputs_salt(job_key, reader.header), np.uint8)
    with whole_file(path) as file:
        write_npz(file, arrays | {_salt_name(party): salt})
    return reader.number


def split(job: Manifest, arrays: Mapping[str, Array]) -> tuple[str, bytes, dict[str, Array]]:
    """Returns whose inputs such a file holds, their salt, and the other arrays. Raises ValueError."""
    for party in sorted(set(job.owners.values())):
        salt = arrays.get(name := _salt_name(party))
        if salt is not None and salt.nbytes == SECRET_SIZE:
            return party, salt.tobytes(), {key: array for key, array in arrays.items() if key != name}
    raise ValueError("it has no party's salt; have it written by `grt job disclose`")


def _salt_name(party: str) -> str:
    return f"grt.salt.{party}"


def _records(layout: RecordLayout, reader: StreamReader, file: BufferedIOBase) -> Iterator[dict[str, Array]]:
    unread = bytearray()
    while ciphertext := file.read1(FRAME_SIZE):
        unread += b"".join(reader.feed(ciphertext))
        while unread and len(unread) >= layout.header_size:
            if len(unread) < (size := layout.size(layout.read_shapes(unread))):
                break
            yield unpack_record(layout, unread[:size])
            del unread[:size]
    reader.feed(b"")
