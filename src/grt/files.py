"""Reads and writes the user's files, and turns every failure into an InputError that names the file.

Reading stops at a size limit. Writing goes to a draft, which is a temporary file in the same folder, and
the draft takes the file's place only once it is complete. So an output appears whole or not at all.
Pipes and devices cannot be replaced, and are written directly.
"""

import errno
import fcntl
import io
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from grt.errors import InputError

StrPath = str | os.PathLike[str]

_READ_SIZE = 1 << 20
_ADVICE = {
    errno.ENOENT: "create its folder, or choose another path",
    errno.ENOSPC: "free some space, or choose another path",
    errno.EDQUOT: "free some space, or choose another path",
    errno.EFBIG: "raise the limit that `ulimit -f` shows, or choose another file system",
    errno.EISDIR: "name a file",
    errno.EEXIST: "name a folder",
}


def read_file(path: StrPath, limit: int, noun: str) -> bytes:
    """Returns the contents of a file or pipe of at most `limit` bytes. Errors call the file a `noun`."""
    pieces = []
    room = limit
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            # A pipe or a device has no size, and a file may grow.
            while size <= limit:
                piece = file.read(min(room + 1, max(size, _READ_SIZE)))
                if not piece:
                    break
                pieces.append(piece)
                room -= len(piece)
    except OSError as error:
        raise InputError(f"cannot read the {noun} {_show(path)}: {_cause(error)}; check the path") from error
    if size > limit or room < 0:
        raise InputError(
            f"the {noun} {_show(path)} is above the limit of {limit:,} bytes; check that it is the right file"
        )
    return b"".join(pieces)


@contextmanager
def reading(path: StrPath, noun: str) -> Iterator[io.BufferedIOBase]:
    """Opens a file or pipe that is too large or too slow to read at once. Errors call it a `noun`."""
    try:
        raw = _ReportingReader(path, noun)
    except OSError as error:
        raise InputError(f"cannot read the {noun} {_show(path)}: {_cause(error)}; check the path") from error
    with io.BufferedReader(raw) as file:
        yield file


class _ReportingReader(io.FileIO):
    """A file whose failed reads raise InputError."""

    def __init__(self, path: StrPath, noun: str) -> None:
        super().__init__(path)
        self._failure = f"cannot read the {noun} {_show(path)}"

    def readinto(self, buffer: Any) -> int:
        try:
            return super().readinto(buffer) or 0
        except OSError as error:
            raise InputError(f"{self._failure}: {_cause(error)}; check the file") from error


def check_writable(path: StrPath) -> None:
    """Checks that `whole_file` can open `path`, raising the same errors, and leaves nothing behind."""
    with _reporting_errors(path):
        if target := _replaceable_path(Path(path)):
            with _create_temporary(target):
                pass


@contextmanager
def whole_file(path: StrPath) -> Iterator[BinaryIO]:
    """Opens a binary file that appears at `path` only if the block ends without an exception.

    A file that it replaces keeps its permissions. A pipe or a device is written directly.
    """
    with _reporting_errors(path), draft_file(path) as draft:
        yield draft.file
        draft.publish()


def write_folder(path: StrPath, files: Mapping[str, bytes]) -> None:
    """Writes files into a folder, which is made if it is missing. None appears until all are written."""
    folder = Path(path)
    with _reporting_errors(path), ExitStack() as on_failure, ExitStack() as stack:
        if not folder.is_dir():
            folder.mkdir()
            on_failure.callback(shutil.rmtree, folder, ignore_errors=True)
        drafts = [stack.enter_context(draft_file(folder / name)) for name in files]
        for draft, data in zip(drafts, files.values(), strict=True):
            draft.file.write(data)
            draft.file.flush()
        for draft in drafts:
            draft.publish()
        on_failure.pop_all()


class Draft(NamedTuple):
    """An output file that is being written, and is not yet at its path."""

    file: BinaryIO
    publish: Callable[[], None]  # puts what was written at the path


@contextmanager
def draft_file(path: StrPath) -> Iterator[Draft]:
    """Opens a file as `whole_file` does, but discards it unless the caller publishes it."""
    with _reporting_errors(path):
        target = _replaceable_path(Path(path))
        with _write_directly(path) if target is None else _write_and_replace(path, target) as draft:
            yield draft


@contextmanager
def _write_directly(path: StrPath) -> Iterator[Draft]:
    with Path(path).open("wb", buffering=0) as raw, _buffered(_UnseekableWriter(raw)) as file:
        raw.write(b"")  # This fails early on a device that takes nothing, such as /dev/full.
        yield Draft(file, file.flush)


@contextmanager
def _write_and_replace(path: StrPath, target: Path) -> Iterator[Draft]:
    with _create_temporary(target) as (descriptor, name):
        if target.exists():
            os.fchmod(descriptor, target.stat().st_mode & 0o777)
        raw = io.FileIO(descriptor, "wb", closefd=False)
        raw.name = path

        def publish() -> None:
            file.close()
            os.fsync(descriptor)
            if name.exists():
                name.replace(target)
            else:
                _link_over(descriptor, target, name)

        with _buffered(raw) as file:
            yield Draft(file, publish)


@contextmanager
def _buffered(raw: io.RawIOBase) -> Iterator[BinaryIO]:
    """Buffers the writes to `raw`, and ignores any failure to close it."""
    file = io.BufferedWriter(raw)
    try:
        yield file
    finally:
        # Publishing has flushed it. A draft that is discarded must not hide the reason with a second error.
        with suppress(OSError):
            file.close()


def writing(file: BinaryIO, action: str = "write") -> AbstractContextManager[None]:
    """Reports a failure to write under this file's own name, which matters when several are open."""
    name = getattr(file, "name", None)
    return _reporting_errors(name if isinstance(name, str | os.PathLike) else "the output", action)


def reserve(file: BinaryIO, size: int) -> None:
    """Allocates the next `size` bytes, so that a full disk, a quota or `ulimit -f` is met now and not later.

    This lengthens the file, so call `trim` after the last write. A pipe or a buffer is left alone.
    """
    with writing(file, f"reserve {size:,} bytes for"):
        if _can_grow_ahead(file):
            os.posix_fallocate(file.fileno(), file.tell(), size)


def trim(file: BinaryIO) -> None:
    """Flushes a file, and gives back the space that `reserve` took and that was not used."""
    with writing(file):
        file.flush()
        if _can_grow_ahead(file):
            file.truncate()


def _can_grow_ahead(file: BinaryIO) -> bool:
    """Returns whether `file` is a regular file whose writes go to its position, and not to its end."""
    raw = getattr(file, "raw", file)
    if not isinstance(raw, io.FileIO):
        return False
    appends = fcntl.fcntl(raw, fcntl.F_GETFL) & os.O_APPEND
    return stat.S_ISREG(os.fstat(raw.fileno()).st_mode) and not appends


class _UnseekableWriter(io.RawIOBase):
    """A writer with no position. Pipes lack one and /dev/null fakes it, and both break numpy and zipfile."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self.name = file.name

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self._file.write(data)


def _replaceable_path(path: Path) -> Path | None:
    """Returns the real path that `path` leads to, or None if it can only be written in place."""
    target = Path(os.path.realpath(path))
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return target
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, "it is a folder")
    if not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only")
    # /dev/stdout may lead to a regular file that has no name.
    return target if stat.S_ISREG(mode) and target.exists() else None


@contextmanager
def _create_temporary(target: Path) -> Iterator[tuple[int, Path]]:
    """Creates a temporary file beside `target`, and yields its descriptor and a spare name.

    The file has that name only on a file system without nameless files. Those are better, because the
    kernel removes them however the process ends.
    """
    name = target.with_name(f".grt-{os.urandom(8).hex()}.tmp")
    try:
        descriptor = os.open(target.parent, os.O_WRONLY | os.O_TMPFILE, 0o666)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
            raise
        descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        yield descriptor, name
    finally:
        name.unlink(missing_ok=True)
        os.close(descriptor)


def _link_over(descriptor: int, target: Path, spare: Path) -> None:
    """Gives a nameless file the name `target`. A link cannot replace a file, so that goes by `spare`."""
    # Python follows the link in /proc only when it is given a directory descriptor.
    open_files = os.open("/proc/self/fd", os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.link(str(descriptor), target, src_dir_fd=open_files)
    except FileExistsError:
        os.link(str(descriptor), spare, src_dir_fd=open_files)
        spare.replace(target)
    finally:
        os.close(open_files)


@contextmanager
def _reporting_errors(path: StrPath, action: str = "write") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "choose another path")
        raise InputError(f"cannot {action} {_show(path)}: {_cause(error)}; {advice}") from error


def _cause(error: OSError) -> str:
    cause = error.strerror or str(error)
    return cause[:1].lower() + cause[1:]


def _show(path: StrPath) -> str:
    """Returns a path for a one-line message, quoted if it is empty or not printable."""
    name = os.fspath(path)
    return name if name and name.isprintable() else repr(name)
