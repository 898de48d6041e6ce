"""The C compiler, and a cache of what it builds. Nothing is ever stale: entries are named by content."""

import hashlib
import os
import secrets
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from gpustack.build_folders import cache_folder, exclusive_folder, remove_abandoned, scratch_folder
from gpustack.kernel.sources import INCLUDE_FOLDER
from grt_trust.os.memory_files import memory_file

BUILDER_PATIENCE = 120.0  # Another's build that takes longer may have been stopped, so we make our own.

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
    return cached([repr(arguments).encode(), *texts], ".so", partial(_link, sources, arguments))


def cached(key_parts: Iterable[bytes], suffix: str, make: Callable[[], bytes]) -> Path:
    """A file that holds what `make` gave for this key, with this compiler and these kernel headers.

    Of those who ask at once, one makes it and the others wait. If the compiler is gone, what it made
    is still used. If the cache is unwritable, the file lasts until exit.
    """
    key = _digest([*_build_context(), suffix.encode(), *key_parts])[:40]
    folder = cache_folder()
    remove_abandoned(folder)
    try:
        stem = f"{key}-{_compiler_tag()}"
    except ToolchainError:
        named = _named_compiler()
        tags = f"{_name_tag(named[0])}.*" if named else "*"
        if found := _newest(folder, f"{key}-{tags}", suffix):
            return found
        raise
    if found := _newest(folder, stem, suffix) or _in_memory(stem):
        return found
    with ExitStack() as turn:
        with suppress(OSError):  # Without the lock, a build is only repeated.
            turn.enter_context(exclusive_folder(folder / f"grt-turn-{stem}", BUILDER_PATIENCE))
        return _newest(folder, stem, suffix) or _store(folder, stem, suffix, make())


def _build_context() -> list[bytes]:
    """What a build depends on besides its sources and the compiler's program: flags, and the headers."""
    parts = [repr((os.uname().machine, _named_compiler()[1:], _BUILD_FLAGS)).encode()]
    for header in sorted(INCLUDE_FOLDER.rglob("*.h")):
        parts += [bytes(header.relative_to(INCLUDE_FOLDER)), header.read_bytes()]
    return parts


def _compiler_tag() -> str:
    """Its name and its version apart, since only the name can be known once it is gone."""
    program = _compiler()[0]
    binary = Path(program).resolve()
    status = binary.stat()
    version = repr((program, binary, status.st_size, status.st_mtime_ns))
    return f"{_name_tag(program)}.{_digest([version.encode()])[:16]}"


def _name_tag(program: str) -> str:
    return _digest([os.fsencode(Path(program).name)])[:8]


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "little") + part)
    return digest.hexdigest()


def _ending(content: bytes, suffix: str) -> str:
    """A name ends in its content's digest, so that a damaged file is built again, and never loaded."""
    return f"-{_digest([content])[:16]}{suffix}"


def _newest(folder: Path, stems: str, suffix: str) -> Path | None:
    with suppress(OSError):
        for path in sorted(folder.glob(f"{stems}-*{suffix}"), key=os.path.getmtime, reverse=True):
            if path.name.endswith(_ending(path.read_bytes(), suffix)):
                return path
    return None


def _store(folder: Path, stem: str, suffix: str, content: bytes) -> Path:
    with suppress(OSError), exclusive_folder(folder / f"grt-draft-{secrets.token_hex(8)}") as drafts:
        with (draft := drafts / stem).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return draft.replace(folder / (stem + _ending(content, suffix)))
    try:
        descriptor = memory_file("grt-build")
        with os.fdopen(descriptor, "wb", closefd=False) as file:
            file.write(content)
    except OSError as error:
        raise ToolchainError(
            f"cannot write to {folder} or keep a build in memory ({error.strerror}): "
            "set XDG_CACHE_HOME to a writable folder, and check `ulimit -f`"
        ) from error
    _memory_files[stem] = descriptor
    return _path_of(descriptor)


_memory_files: dict[str, int] = {}  # The descriptors of the builds that the cache could not take.


def _in_memory(stem: str) -> Path | None:
    return _path_of(_memory_files[stem]) if stem in _memory_files else None


def _path_of(descriptor: int) -> Path:
    """It names this process by its id, so that a child such as the TEE can open it too."""
    return Path("/proc/self").resolve() / "fd" / str(descriptor)


def _link(sources: Mapping[str, str], arguments: Sequence[str]) -> bytes:
    try:
        with scratch_folder("grt-build-") as folder:
            for name, text in sources.items():
                path = folder / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
            _compile([f"-I{INCLUDE_FOLDER}", *arguments, "-o", "library.so"], folder)
            return (folder / "library.so").read_bytes()
    except OSError as error:
        raise ToolchainError(f"cannot build in a temporary folder ({error}): check TMPDIR and CC") from error


def _named_compiler() -> list[str]:
    """The words of $CC, which are none if it is unset."""
    chosen = os.environ.get("CC", "").strip()
    try:
        return shlex.split(chosen)
    except ValueError as error:
        raise ToolchainError(f"CC={chosen} is no command line ({error}): mend or unset it") from None


def _compiler() -> list[str]:
    named = _named_compiler()
    for program, *options in [named] if named else [[name] for name in _USUAL_COMPILERS]:
        if found := shutil.which(program):
            return [str(Path(found).absolute()), *options]
    if named:
        raise ToolchainError(
            f"no C compiler found at CC={shlex.join(named)}: set CC to gcc or clang, or unset it"
        )
    raise ToolchainError("no C compiler found: install gcc or clang, or name one in CC")


def _compile(arguments: list[str], folder: Path | None = None, given: str = "") -> str:
    command = [*_compiler(), *arguments]
    environment = os.environ | {"LC_ALL": "C"}
    if folder:  # A killed compiler leaves its own temporary files behind.
        environment["TMPDIR"] = str(folder)
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=environment,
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
