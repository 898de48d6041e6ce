"""Provides temporary folders for C builds, which are cleaned up even if their process is killed.

Each folder's name starts with `grt-`, and it has a lock file beside it. The operating system releases the
lock however its holder ends, so a lock file that nobody holds marks a folder as abandoned. The next user of
the cache removes such folders. `gpustack.toolchain` is the main user.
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
_MIN_FREE_BYTES = 4 << 20


def cache_folder() -> Path:
    return platformdirs.user_cache_path("grt").absolute()


@contextmanager
def scratch_folder(prefix: str) -> Iterator[Path]:
    """Yields a new folder, and removes it afterwards.

    The folder is in the cache, or in $TMPDIR if the cache is read-only or full. Raises OSError if neither
    works.
    """
    name = prefix + secrets.token_hex(8)
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(exclusive_folder(cache_folder() / name))
            with tempfile.TemporaryFile(dir=folder) as trial:
                os.posix_fallocate(trial.fileno(), 0, _MIN_FREE_BYTES)
        except OSError:
            temporary = Path(tempfile.gettempdir())
            remove_abandoned(temporary)
            folder = stack.enter_context(exclusive_folder(temporary / name))
        yield folder


@contextmanager
def exclusive_folder(folder: Path, timeout: float = 0) -> Iterator[Path]:
    """Creates `folder` once no other thread or process holds it, and removes it after the block.

    Raises BlockingIOError if another still holds it after `timeout` seconds, and OSError for other failures.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _hold_lock(folder, timeout):
        folder.mkdir(mode=0o700, exist_ok=True)
        yield folder


def remove_abandoned(parent: Path) -> None:
    """Removes the folders in `parent` whose lock nobody holds."""
    with suppress(OSError):
        for lock in parent.glob(f"grt-*{_LOCK_SUFFIX}"):
            with suppress(OSError), _hold_lock(lock.with_suffix(""), timeout=0):
                pass  # Releasing the lock removes the folder.


@contextmanager
def _hold_lock(folder: Path, timeout: float) -> Iterator[None]:
    """Holds the folder's lock during the block, and then removes the folder and its lock file."""
    lock = folder.with_name(folder.name + _LOCK_SUFFIX)
    deadline = time.monotonic() + timeout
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
    """Returns a descriptor that holds the lock, or None if the caller must try again."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with ExitStack() as undo, suppress(BlockingIOError, FileNotFoundError):
        undo.callback(os.close, descriptor)
        # Without this check, another user could plant a lock file in $TMPDIR to have our folder removed.
        if os.fstat(descriptor).st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "it belongs to another user", str(path))
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have removed the file since we opened it.
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            undo.pop_all()
            return descriptor
    return None
