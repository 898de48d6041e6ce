"""Hashes sets of files, and remembers a set's digest for as long as none of its files changes.

The interpreter and the libraries are over 100 MB, which is too much to hash at every start. A file counts as
unchanged while its device, inode, size, mtime and ctime are, and only root can choose a ctime. The cache is
believed only in a folder that nobody else can write. Its owner can forge it, but can read the machine's
secret anyway.
"""

import hashlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path

_SHARED_MEMORY = "/dev/shm"  # It is writable even where the home and the root file system are not.
_FORMAT = 1
_DIGEST_SIZE = 64
_MAX_THREADS = 4
# A file that was changed this recently could change again within the same tick of its file system's clock.
_SETTLING_NS = 2_000_000_000


def hash_listing(digests: Mapping[str, bytes]) -> bytes:
    """Returns the SHA-512 of a set of files, given the SHA-512 of each by its name."""
    return hashlib.sha512(
        b"".join(sorted(os.fsencode(name) + b"\0" + digest for name, digest in digests.items()))
    ).digest()


def hash_file(path: str) -> bytes:
    digest = hashlib.sha512()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while block := file.read(1 << 18):
            digest.update(block)
    return digest.digest()


def hash_sets(sets: list[dict[str, str]]) -> list[bytes]:
    """Returns the `hash_listing` of each set of paths by name, and reads only the sets that have changed."""
    now = time.time_ns()
    entries = [_Entry(files, now) for files in sets]
    with closing(_cache_folders()) as folders:
        for folder in folders:
            for entry in entries:
                entry.load(folder)
            if all(entry.digest for entry in entries):
                break
    if missing := [entry for entry in entries if not entry.digest]:
        digests = _hash_side_by_side({path: size for entry in missing for path, size in entry.sizes.items()})
        for entry in missing:
            entry.digest = hash_listing({name: digests[path] for name, path in entry.files.items()})
        with closing(_cache_folders(create=True)) as folders:
            for folder in folders:
                with suppress(OSError):
                    for entry in missing:
                        entry.store(folder)
                    break
    return [entry.digest for entry in entries]


class _Entry:
    """A set's file in the cache. It holds the digest, and then a hash of that and of the files' status."""

    def __init__(self, files: dict[str, str], now: int) -> None:
        self.files = files
        self.digest = b""
        status = {name: os.stat(path) for name, path in sorted(files.items())}  # noqa: PTH116
        self.sizes = {files[name]: each.st_size for name, each in status.items()}
        self._settled = all(abs(now - each.st_ctime_ns) > _SETTLING_NS for each in status.values())
        self._status = os.fsencode(
            "".join(
                f"{name}\0{each.st_dev} {each.st_ino} {each.st_size} {each.st_mtime_ns} {each.st_ctime_ns}\0"
                for name, each in status.items()
            )
        )
        # A set replaces its own entry when it changes, so the cache grows only with the installations.
        place = os.fsencode(files[min(files)] + files[max(files)])
        self._name = f"{_FORMAT}-{hashlib.sha256(place).hexdigest()[:32]}"

    def load(self, folder: int) -> None:
        with suppress(OSError), os.fdopen(os.open(self._name, os.O_RDONLY, dir_fd=folder), "rb") as file:
            stored = file.read(4 * _DIGEST_SIZE)
            if stored == self._encode(stored[:_DIGEST_SIZE]):
                self.digest = stored[:_DIGEST_SIZE]

    def store(self, folder: int) -> None:
        """Writes in place, since an entry that is torn fails its check, and is only computed again."""
        if self._settled:
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            with os.fdopen(os.open(self._name, flags, 0o600, dir_fd=folder), "wb") as file:
                file.write(self._encode(self.digest))

    def _encode(self, digest: bytes) -> bytes:
        return digest + hashlib.sha512(digest + self._status).digest()


def _cache_folders(create: bool = False) -> Generator[int, None, None]:
    """Yields a descriptor for each of the cache's places that is this user's alone, the preferred first."""
    caches = os.environ.get("XDG_CACHE_HOME", "").strip() or os.path.expanduser("~/.cache")  # noqa: PTH111
    for path in (Path(caches, "grt", "digests"), Path(_SHARED_MEMORY, f"grt-digests-{os.geteuid()}")):
        with suppress(OSError), ExitStack() as stack:
            if create and path.is_absolute():
                path.mkdir(0o700, parents=True, exist_ok=True)
            folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, folder)
            status = os.fstat(folder)
            if status.st_uid == os.geteuid() and not status.st_mode & 0o022:
                yield folder


def _hash_side_by_side(sizes: Mapping[str, int]) -> dict[str, bytes]:
    """Hashes each file. Its threads have ended when it returns, so none escapes a later confinement."""
    waiting = deque(sorted(sizes, key=sizes.__getitem__))
    digests: dict[str, bytes] = {}

    def work(take: Callable[[], str]) -> None:
        with suppress(IndexError, OSError, MemoryError):  # A file that fails is tried again below.
            while path := take():
                digests[path] = hash_file(path)

    # Small files mostly need the interpreter's lock, so they stay with one thread.
    threads = []
    with suppress(RuntimeError):  # The process may be allowed no more threads.
        for _ in range(min(len(os.sched_getaffinity(0)), _MAX_THREADS) - 1):
            thread = threading.Thread(target=work, args=[waiting.pop])
            thread.start()
            threads.append(thread)
    work(waiting.popleft)
    for thread in threads:
        thread.join()
        while Path(f"/proc/self/task/{thread.native_id}").exists():  # The kernel ends it a moment later.
            time.sleep(0.0001)
    return {path: digests.get(path) or hash_file(path) for path in sizes}
