"""The C compiler, and a cache of what it builds. Nothing is ever stale: entries are named by content."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import platformdirs

from gpustack.kernel.sources import INCLUDE_FOLDER

_USUAL_COMPILERS = ("cc", "gcc", "clang")
_DIALECT = "-std=gnu11"
_BUILD_FLAGS = (
    _DIALECT,
    "-O1",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-shared",
    "-fPIC",
    "-Wl,-Bsymbolic",  # or the host process's own symbols would stand in for the kernel's
    "-Wl,-z,defs",
)


class ToolchainError(Exception):
    """There is no C compiler, or it refused its input."""


def preprocess(path: Path, flags: Sequence[str] = ()) -> str:
    """A C file with the kernel's headers expanded, and line markers kept."""
    return _compile(
        ["-E", _DIALECT, f"-I{INCLUDE_FOLDER}", "-nostdinc", "-ffreestanding", *flags, str(path.absolute())]
    )


def preprocess_hosted(path: Path, flags: Sequence[str]) -> str:
    """A user's file. Headers are sought where `flags` say, then in the kernel, and then in the system."""
    return _compile(
        ["-E", "-w", _DIALECT, *flags, "-isystem", str(INCLUDE_FOLDER), "-x", "c", str(path.absolute())]
    )


def check_syntax(text: str) -> None:
    _compile(["-fsyntax-only", "-w", _DIALECT, "-x", "c", "-"], given=text)


def build_library(
    sources: Mapping[str, str], flags: Sequence[str] = _BUILD_FLAGS, libraries: Sequence[str] = ()
) -> Path:
    """Links the `.c` files among `sources`, which maps relative file names to text. The rest are headers."""
    texts = [part.encode() for name in sorted(sources) for part in (name, sources[name])]
    units = sorted(name for name in sources if name.endswith(".c"))
    arguments = [*flags, *units, *libraries]
    return cached([*identity(), repr(arguments).encode(), *texts], ".so", partial(_link, sources, arguments))


def identity() -> list[bytes]:
    """All that a build depends on besides its sources: the compiler, its flags and the kernel's headers."""
    program, *options = _compiler()
    binary = Path(program).resolve()
    status = binary.stat()
    parts = [repr((program, binary, status.st_size, status.st_mtime_ns, options, _BUILD_FLAGS)).encode()]
    for header in sorted(INCLUDE_FOLDER.rglob("*.h")):
        parts += [bytes(header.relative_to(INCLUDE_FOLDER)), header.read_bytes()]
    return parts


def cached(key_parts: Iterable[bytes], suffix: str, make: Callable[[], bytes]) -> Path:
    """A file that holds what `make` gave for this key. If the cache is unwritable, it lasts until exit."""
    digest = hashlib.sha256()
    for part in key_parts:
        digest.update(len(part).to_bytes(8, "little") + part)
    key, folder = digest.hexdigest()[:40], platformdirs.user_cache_path("grt")
    for place in (folder, *_stand_ins):
        with suppress(OSError):
            for known in sorted(place.glob(f"{key}-*{suffix}")):
                if known.name == _name(key, known.read_bytes(), suffix):
                    return known
    content = make()
    name = _name(key, content, suffix)
    try:
        return _store(folder / name, content)
    except OSError:
        try:
            _stand_ins.add(scratch := Path(_scratch_folder().name))
            return _store(scratch / name, content)
        except OSError as error:
            raise ToolchainError(
                f"cannot write to {folder} or to a temporary folder ({error.strerror}): "
                "set XDG_CACHE_HOME to a writable folder"
            ) from error


_stand_ins: set[Path] = set()


def _name(key: str, content: bytes, suffix: str) -> str:
    """It holds the content's digest, so that a damaged file is built again, and never loaded."""
    return f"{key}-{hashlib.sha256(content).hexdigest()[:16]}{suffix}"


@cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="grt-cache-")


def _store(path: Path, content: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix="partial-") as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return draft.replace(path)


def _link(sources: Mapping[str, str], arguments: Sequence[str]) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="grt-build-") as folder:
            for name, text in sources.items():
                path = Path(folder, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
            _compile([f"-I{INCLUDE_FOLDER}", *arguments, "-o", "library.so"], folder)
            return Path(folder, "library.so").read_bytes()
    except OSError as error:
        raise ToolchainError(f"cannot build in a temporary folder ({error}): check TMPDIR and CC") from error


def _compiler() -> list[str]:
    chosen = os.environ.get("CC", "").strip()
    try:
        candidates = [shlex.split(chosen)] if chosen else [[name] for name in _USUAL_COMPILERS]
    except ValueError as error:
        raise ToolchainError(f"CC={chosen} is no command line ({error}): mend or unset it") from None
    for program, *options in candidates:
        if found := shutil.which(program):
            return [str(Path(found).absolute()), *options]
    if chosen:
        raise ToolchainError(f"no C compiler found at CC={chosen}: set CC to gcc or clang, or unset it")
    raise ToolchainError("no C compiler found: install gcc or clang, or name one in CC")


def _compile(arguments: list[str], folder: str | None = None, given: str = "") -> str:
    command = [*_compiler(), *arguments]
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | {"LC_ALL": "C"},
            input=given,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise ToolchainError(f"cannot run the C compiler {command[0]} ({error.strerror}): check CC") from None
    if done.returncode:
        lines = done.stderr.splitlines() or [f"{command[0]} ended with status {done.returncode}"]
        causes = [line for line in lines if "error:" in line or "undefined" in line]
        raise ToolchainError(f"the C compiler failed: {(causes or lines)[0].strip()}")
    return done.stdout
