"""The recordings that `grt run` and `Session` keep, one for each skeleton."""

from __future__ import annotations

import contextlib
import hashlib
from typing import TYPE_CHECKING

from grt.errors import InputError, TrustError
from grt.home import Home
from grt.recorders import recorder
from grt.recording import Recording, RecordOptions, record_skeleton
from grt.tee import Tee

if TYPE_CHECKING:
    from grt.relay import Progress


def open_or_record(
    home: Home,
    tee: Tee,
    skeleton: bytes,
    server: str | None,
    options: RecordOptions,
    progress: Progress | None = None,
) -> Recording | None:
    """Leaves a recording of `skeleton` open in the TEE, and returns it if it had to be made."""
    # All modes give the same recording, so the mode is no part of the key.
    key = hashlib.sha256(f"{options.driver}\0{options.chain}\0".encode() + skeleton).hexdigest()[:32]
    path = home.recordings / f"{key}.grt"
    with contextlib.suppress(InputError, TrustError):  # missing or damaged: it is only a cache
        tee.open(Recording.load(path).data)
        return None
    with recorder(home, server) as url:
        recording = record_skeleton(home, tee, url, skeleton, options, progress)
    with contextlib.suppress(InputError):
        recording.save(path)
    tee.open(recording.data)
    return recording
