"""Runs the C compiler, and caches what it builds in the user's cache folder.

The kernel, the drivers and the cpu engine are built through this module. A cached file is named by a hash of
all that went into it, so it is never stale.
"""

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
from typing import NamedTuple

from gpustack.build_folders import cache_folder, exclusive_folder, remove_abandoned, scratch_folder
from gpustack.kernel.sources import INCLUDE_FOLDER
from grt_trust.os.memory_files import memory_file

# How long to wait for another process's build. After that it may be suspended, so we build for ourselves.
BUILD_LOCK_TIMEOUT = 120.0

_USUAL_COMPILERS = ("cc", "gcc", "clang")
_MAX_COMPILERS = 4  # at once. More would only wait for the longest file.
_DIALECT = "-std=gnu11"
_BUILD_FLAGS = (
    _DIALECT,
    "-O1",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-shared",
    "-fPIC",
    "-Wl,-Bsymbolic",  # without it, the loading process's own symbols would override the kernel's
    "-Wl,-z,defs",
)


class ToolchainError(Exception):
    """There is no C compiler, or it refused its input."""


class CompileCommand(NamedTuple):
    """How another build compiles a file. `flags` name no input, output or stage."""

    compiler: str
    flags: tuple[str, ...]
    folder: Path


def preprocess(path: Path, flags: Sequence[str] = ()) -> str:
    """Returns a C file preprocessed against the kernel's headers only, with line markers kept."""
    return _run_compiler(
        ["-E", _DIALECT, f"-I{INCLUDE_FOLDER}", "-nostdinc", "-ffreestanding", *flags, str(path.absolute())]
    )


def preprocess_hosted(path: Path, flags: Sequence[str]) -> str:
    """Returns a user's C file preprocessed, with the system's headers available too.

    Headers are sought where `flags` say, then in the kernel, and then in the system.
    """
    return _run_compiler(
        ["-E", "-w", _DIALECT, *flags, "-isystem", str(INCLUDE_FOLDER), "-x", "c", str(path.absolute())]
    )


def preprocess_as_built(path: Path, flags: Sequence[str], command: CompileCommand) -> str:
    """Returns a C file preprocessed by its own build's compiler, with further `flags`."""
    return _run_command(command, [*command.flags, "-E", "-w", *flags, "-x", "c", str(path.absolute())])


def expand_macros(text: str, command: CompileCommand | None) -> str:
    """Finishes the preprocessing of `text`, which is the output of `-fdirectives-only`."""
    arguments = ["-E", "-w", _DIALECT, "-undef", "-nostdinc", "-x", "c", "-"]
    return _run_command(command, arguments, text) if command else _run_compiler(arguments, stdin=text)


def target_of(command: CompileCommand) -> str:
    """Returns the triple of the machine that a command compiles for, such as aarch64-linux-gnu."""
    return _run_command(command, [*command.flags, "-dumpmachine"]).strip()


def check_as_built(name: str, text: str, command: CompileCommand) -> None:
    """Checks that a command compiles `text` as the file `name`, and raises ToolchainError if it does not."""
    try:
        with scratch_folder("grt-check-") as folder:
            path = folder.absolute() / name
            path.write_text(text, encoding="utf-8")
            _run_command(command, [*command.flags, "-g0", "-c", "-o", f"{path}.o", str(path)])
    except OSError as error:
        raise ToolchainError(f"cannot build in a temporary folder ({error}): check TMPDIR") from error


def check_syntax(text: str) -> None:
    """Checks that `text` is valid C, and raises ToolchainError if it is not."""
    _run_compiler(["-fsyntax-only", "-w", _DIALECT, "-x", "c", "-"], stdin=text)


def build_library(
    sources: Mapping[str, str], flags: Sequence[str] = _BUILD_FLAGS, libraries: Sequence[str] = ()
) -> Path:
    """Builds a shared library, or finds it in the cache, and returns its path.

    `sources` maps relative file names to text. The `.c` files are compiled, and the rest are headers.
    """
    texts = [part.encode() for name in sorted(sources) for part in (name, sources[name])]
    units = sorted(name for name in sources if name.endswith(".c"))
    key = [repr([*flags, *units, *libraries]).encode(), *texts]
    return cached(key, ".so", partial(_link, sources, flags, units, libraries))


def cached(key_parts: Iterable[bytes], suffix: str, make: Callable[[], bytes]) -> Path:
    """Returns a file that holds the result of `make` for this key, this compiler and these kernel headers.

    If several callers ask at once, one runs `make` and the others wait. If the compiler has been removed,
    what it built is still used. If the cache is unwritable, the file is kept in memory until this process
    exits.
    """
    key = _digest([*_build_context(), suffix.encode(), *key_parts])[:40]
    folder = cache_folder()
    remove_abandoned(folder)
    try:
        stem = f"{key}-{_compiler_tag()}"
    except ToolchainError:
        named = _named_compiler()
        tags = f"{_name_tag(named[0])}.*" if named else "*"
        if found := _find_newest(folder, f"{key}-{tags}", suffix):
            return found
        raise
    if found := _find_newest(folder, stem, suffix) or _find_in_memory(stem):
        return found
    with ExitStack() as lock:
        with suppress(OSError):  # Without the lock, a build is only repeated.
            lock.enter_context(exclusive_folder(folder / f"grt-turn-{stem}", BUILD_LOCK_TIMEOUT))
        return _find_newest(folder, stem, suffix) or _store(folder, stem, suffix, make())


def _build_context() -> list[bytes]:
    """Returns what a build depends on besides its sources and the compiler: the CPU, flags and headers."""
    parts = [repr((os.uname().machine, _named_compiler()[1:], _BUILD_FLAGS)).encode()]
    for header in sorted(INCLUDE_FOLDER.rglob("*.h")):
        parts += [bytes(header.relative_to(INCLUDE_FOLDER)), header.read_bytes()]
    return parts


def _compiler_tag() -> str:
    """Returns hashes of the compiler's name and of its version.

    They are separate because only the name can be known once the compiler has been removed.
    """
    program = _find_compiler()[0]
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


def _name_ending(content: bytes, suffix: str) -> str:
    """Returns the end of a cached file's name: its content's digest, by which a corrupt file is detected."""
    return f"-{_digest([content])[:16]}{suffix}"


def _find_newest(folder: Path, stems: str, suffix: str) -> Path | None:
    """Returns the newest intact file whose name starts with the pattern `stems`, if there is one."""
    with suppress(OSError):
        for path in sorted(folder.glob(f"{stems}-*{suffix}"), key=os.path.getmtime, reverse=True):
            if path.name.endswith(_name_ending(path.read_bytes(), suffix)):
                return path
    return None


def _store(folder: Path, stem: str, suffix: str, content: bytes) -> Path:
    """Saves a build to the cache atomically, or in memory if that fails, and returns its path."""
    with suppress(OSError), exclusive_folder(folder / f"grt-draft-{secrets.token_hex(8)}") as drafts:
        draft = drafts / stem
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return draft.replace(folder / (stem + _name_ending(content, suffix)))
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


def _find_in_memory(stem: str) -> Path | None:
    return _path_of(_memory_files[stem]) if stem in _memory_files else None


def _path_of(descriptor: int) -> Path:
    """Returns a descriptor's path under this process's id, so that a child such as the TEE can open it."""
    return Path("/proc/self").resolve() / "fd" / str(descriptor)


def _link(
    sources: Mapping[str, str], flags: Sequence[str], units: Sequence[str], libraries: Sequence[str]
) -> bytes:
    try:
        with scratch_folder("grt-build-") as folder:
            for name, text in sources.items():
                path = folder / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
            options = [f"-I{INCLUDE_FOLDER}", *flags]
            inputs = _compile_side_by_side(units, options, folder) if len(units) > 1 else units
            _run_compiler([*options, *inputs, *libraries, "-o", "library.so"], folder)
            return (folder / "library.so").read_bytes()
    except OSError as error:
        raise ToolchainError(f"cannot build in a temporary folder ({error}): check TMPDIR and CC") from error


def _compile_side_by_side(units: Sequence[str], options: Sequence[str], folder: Path) -> list[str]:
    """Compiles the files, one on each core at a time, and returns the names of their objects."""
    from concurrent.futures import ThreadPoolExecutor  # A start that finds its builds cached does without.

    def compile_unit(unit: str) -> str:
        _run_compiler([*options, "-c", unit, "-o", f"{unit}.o"], folder)
        return f"{unit}.o"

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_COMPILERS)) as pool:
        return list(pool.map(compile_unit, units))


def _named_compiler() -> list[str]:
    """Returns $CC split into a program and its options, or an empty list if it is unset."""
    chosen = os.environ.get("CC", "").strip()
    try:
        return shlex.split(chosen)
    except ValueError as error:
        raise ToolchainError(
            f"CC must be a valid command line, not {chosen!r} ({error}); fix or unset it"
        ) from None


def _find_compiler() -> list[str]:
    """Returns the compiler's command line, with the program as an absolute path."""
    named = _named_compiler()
    candidates = [named] if named else [[name] for name in _USUAL_COMPILERS]
    for program, *options in candidates:
        if found := shutil.which(program):
            return [str(Path(found).absolute()), *options]
    if named:
        raise ToolchainError(
            f"no C compiler found at CC={shlex.join(named)}: set CC to gcc or clang, or unset it"
        )
    raise ToolchainError("no C compiler found: install gcc or clang, or name one in CC")


def _run_compiler(arguments: list[str], folder: Path | None = None, stdin: str = "") -> str:
    """Runs the compiler in `folder`, and returns its output. Raises ToolchainError with its first error."""
    # A killed compiler leaves its own temporary files behind.
    variables = {"TMPDIR": str(folder)} if folder else {}
    return _run([*_find_compiler(), *arguments], folder, stdin, variables, "check CC")


def _run_command(command: CompileCommand, arguments: list[str], stdin: str = "") -> str:
    """Runs another build's compiler in that build's folder, and returns its output."""
    return _run([command.compiler, *arguments], command.folder, stdin, {}, "install it, or add it to PATH")


def _run(command: list[str], folder: Path | None, stdin: str, variables: dict[str, str], advice: str) -> str:
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | {"LC_ALL": "C"} | variables,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise ToolchainError(f"cannot run the C compiler {command[0]} ({error.strerror}): {advice}") from None
    if done.returncode:
        lines = done.stderr.splitlines() or [f"{command[0]} ended with status {done.returncode}"]
        causes = [line for line in lines if "error:" in line or "undefined" in line or "multiple def" in line]
        raise ToolchainError(f"the C compiler failed: {(causes or lines)[0].strip()}")
    return done.stdout
