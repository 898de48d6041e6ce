"""Reads a compilation database, the compile_commands.json of a real build, for `grt instrument`.

It gives each C file's compiler, flags and folder. Flags that name the input, the output or the stage are
dropped, so that running the compiler writes nothing into the build's tree.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from gpustack.toolchain import CompileCommand
from grt.errors import InputError
from grt.files import read_file

_MAX_FILE_SIZE = 1 << 30
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")
_DROPPED_WITH_VALUE = ("-o", "-x", "-MF", "-MT", "-MQ", "-MJ")
_DROPPED = re.compile(r"-([cSE]|[ox].+|M.*|Wp,-M.*|save-temps.*|fdiagnostics-(color|format).*)")
_PATH_FLAG = re.compile(r"(-I|-isystem|-iquote|-idirafter|-include|-imacros)(.*)")
_REGENERATE = "generate it again from the build"


class _DatabaseEntry(msgspec.Struct):
    directory: str
    file: str
    arguments: list[str] | None = None
    command: str | None = None


def read_commands(database: Path, files: Sequence[Path], flags: Sequence[str]) -> dict[Path, CompileCommand]:
    """Returns the command for each file, with the user's `flags` added. A file's first entry counts."""
    try:
        entries = msgspec.json.decode(
            read_file(database, _MAX_FILE_SIZE, "compilation database"), type=list[_DatabaseEntry]
        )
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{database} is not a compilation database ({error!s:.200}); {_REGENERATE}"
        ) from None
    names = {name for file in files for name in (file.name, file.resolve().name)}
    by_file: dict[str, _DatabaseEntry] = {}
    for entry in entries:
        if entry.file.rpartition("/")[2] in names:
            if "\0" in "".join([entry.directory, entry.file, entry.command or "", *(entry.arguments or ())]):
                raise InputError(f"{database} has a null character in an entry; {_REGENERATE}")
            entry.directory = os.path.realpath(database.parent / entry.directory)
            by_file.setdefault(os.path.realpath(Path(entry.directory, entry.file)), entry)
    if missing := [str(file) for file in files if os.path.realpath(file) not in by_file]:
        raise InputError(
            f"{database} has no entry for {', '.join(missing)}; name only files that the build compiles, "
            f"or build them and {_REGENERATE}"
        )
    added = tuple(_with_absolute_paths(flags))
    return {file: _command(database, by_file[os.path.realpath(file)], added) for file in files}


def _command(database: Path, entry: _DatabaseEntry, added: tuple[str, ...]) -> CompileCommand:
    folder = Path(entry.directory)
    try:
        words = entry.arguments or shlex.split(entry.command or "")
    except ValueError as error:
        raise InputError(
            f"{database} has a broken command for {entry.file} ({error}); {_REGENERATE}"
        ) from None
    if words and Path(words[0]).name in _LAUNCHERS:
        words = words[1:]
    if not words:
        raise InputError(
            f"{database} has neither `arguments` nor a `command` for {entry.file}; {_REGENERATE}"
        )
    if not os.access(f"{folder}/.", os.X_OK):
        raise InputError(
            f"{database} compiles {entry.file} in {folder}, which cannot be entered; {_REGENERATE}"
        )
    compiler = shutil.which(folder / words[0] if "/" in words[0] else words[0])
    if not compiler:
        raise InputError(
            f"{database} compiles {entry.file} with {words[0]}, which is not installed; "
            "install it, or add its folder to PATH"
        )
    flags = _without_files(words[1:], folder, os.path.realpath(folder / entry.file))
    return CompileCommand(str(Path(compiler).absolute()), (*flags, *added), folder)


def _without_files(words: Sequence[str], folder: Path, source: str) -> Iterator[str]:
    remaining = iter(words)
    for word in remaining:
        if word in _DROPPED_WITH_VALUE:
            next(remaining, None)
        elif word.startswith(("-Wp,-D", "-Wp,-U")):
            yield from word.split(",")[1:]
        elif word.startswith("-"):
            if word != "--" and not _DROPPED.fullmatch(word):
                yield word
        elif os.path.realpath(folder / word) != source:
            yield word


def _with_absolute_paths(flags: Sequence[str]) -> Iterator[str]:
    """Yields flags whose paths no longer depend on the current folder, since the compiler runs in another."""
    remaining = iter(flags)
    for flag in remaining:
        if found := _PATH_FLAG.fullmatch(flag):
            path = found[2] or next(remaining, "")
            yield from (found[1], os.path.realpath(path) if os.access(path, os.F_OK) else path)
        else:
            yield flag
