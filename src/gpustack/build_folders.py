"""Working folders for builds. If their process is killed, the next user of the cache removes them.

Each has a lock file beside it. The kernel releases the lock however its holder ends, so a lock file
that nobody holds marks a folder as abandoned. Their names start with `grt-`.
"""

import errno
import fcntl
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

_LOCK_SUFFIX = ".grt-lock"
_POLL_SECONDS = 0.05
_ROOM_FOR_A_BUILD = 4 << 20


def cache_folder() -> Path:
    return platformdirs.user_cache_path("grt").absolute()


@contextmanager
def scratch_folder(prefix: str) -> Iterator[Path]:
    """A new folder in the cache, or in $TMPDIR if the cache is read-only or full. Raises OSError."""
    name = prefix + secrets.token_hex(8)
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(exclusive_folder(cache_folder() / name))
            with tempfile.TemporaryFile(dir=folder) as trial:
                os.posix_fallocate(trial.fileno(), 0, _ROOM_FOR_A_BUILD)
        except OSError:
            remove_abandoned(temporary := Path(tempfile.gettempdir()))
            folder = stack.enter_context(exclusive_folder(temporary / name))
        yield folder


@contextmanager
def exclusive_folder(folder: Path, patience: float = 0) -> Iterator[Path]:
    """Makes `folder` for the length of the block, once no other thread or process has it.

    Raises BlockingIOError if another still has it after `patience` seconds, and otherwise OSError.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _owning(folder, patience):
        folder.mkdir(mode=0o700, exist_ok=True)
        yield folder


def remove_abandoned(parent: Path) -> None:
    with suppress(OSError):
        for lock in parent.glob(f"grt-*{_LOCK_SUFFIX}"):
            with suppress(OSError), _owning(lock.with_suffix(""), patience=0):
                pass


@contextmanager
def _owning(folder: Path, patience: float) -> Iterator[None]:
    """Holds the folder's lock, and at the end removes both."""
    lock, deadline = folder.with_name(folder.name + _LOCK_SUFFIX), time.monotonic() + patience
    while (descriptor := _try_to_lock(lock)) is None:
        if time.monotonic() >= deadline:
            raise BlockingIOError(f"{folder} is in use")
        time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            if not folder.exists():  # A killed process's compiler may still be writing there.
                lock.unlink()
        os.close(descriptor)


def _try_to_lock(path: Path) -> int | None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with ExitStack() as undo, suppress(BlockingIOError, FileNotFoundError):
        undo.callback(os.close, descriptor)
        # Or another user could plant a lock file in $TMPDIR, to have a folder of ours removed.
        if os.fstat(descriptor).st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "it belongs to another user", str(path))
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have removed the file since we opened it.
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            undo.pop_all()
            return descriptor
    return None
