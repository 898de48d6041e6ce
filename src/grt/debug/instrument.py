"""Runs the driver rewriter on a user's own C files, for `grt instrument`.

It preprocesses the files with the user's flags or their own build's commands, rewrites them with
`drivershim.rewriter`, and checks that the result compiles. Every failure becomes an `InputError`, with a hint
where one is known.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from drivershim.rewriter import KernelApi, RewriteError, UnitBuild, rewrite
from drivershim.rewriter.macros import Macros
from drivershim.rewriter.source import PreprocessedUnit
from drivershim.symbols.rewritten import RewrittenDriver
from gpustack import toolchain
from gpustack.build_folders import scratch_folder
from gpustack.kernel.sources import INCLUDE_FOLDER
from gpustack.toolchain import CompileCommand
from grt.debug.compile_commands import read_commands
from grt.errors import InputError
from grt.files import read_file, write_folder

_MAX_FILE_SIZE = 16 << 20
_CHANGES_TYPES = re.compile(
    r"-m(16|32|x32|abi=.*|ms-bitfields|long-double-.*)|--?target.*"
    r"|-f(no-)?((un)?signed-(char|bitfields)|short-(enums|wchar)|pack-struct.*|ms-extensions)"
)
# A build's own flags may change types, if libclang can follow them or the target shows it.
_FOR_LIBCLANG = re.compile(
    r"-std=.*|-f(no-)?((un)?signed-char|short-(enums|wchar)|pack-struct.*|ms-extensions)"
)
_PART_OF_TARGET = re.compile(r"-m(32|x32|abi=.*)|--?target.*")
_CHANGES_OUTPUT = re.compile(
    r"-([ox].*|M.*|d[A-Z]+|[PCSc]|CC|Wp,.*|traditional.*|f(directives-only|preprocessed))|@.*"
)
_MISSING_HEADER = r"\.h: No such file|\.h' file not found"
# Advice to append to an error, by a pattern that its message matches.
_HINTS = {
    _MISSING_HEADER: (
        "; name its folder with `-- -IDIR`. grt has only some of Linux's headers, so you may have to write it"
    ),
    "as the kernel API describes it": "; a names file counts an accessor's arguments from 0",
    "-fdirectives-only": "; accessors and delays that are macros need gcc, or clang 15 or later",
    "undeclared function": "; declare it in a header of your own, and add that with `-- -include FILE`",
}
_HINTS_IN_A_BUILD = _HINTS | {_MISSING_HEADER: "; run the build first, since it may generate the header"}
_Result = TypeVar("_Result")


class Obstacles(InputError):
    """All that stands in the way of rewriting a driver. The message is the first of the `causes`."""

    def __init__(self, causes: Sequence[str]) -> None:
        super().__init__(causes[0])
        self.causes = causes


class _Unit(NamedTuple):
    text: str
    build: UnitBuild
    macros: Macros


def instrument(
    files: Sequence[Path], flags: Sequence[str], api: KernelApi, compile_commands: Path | None = None
) -> RewrittenDriver:
    """Returns the rewritten driver, which is known to compile. `flags` go to the preprocessor.

    With `compile_commands`, each file has the compiler, flags and headers of the build that it describes.
    """
    _check_flags(flags)
    for file in files:
        _check_source(file)
    commands = read_commands(compile_commands, files, flags) if compile_commands else {}
    for file, command in commands.items():
        unknown = (
            it for it in command.flags if not (_FOR_LIBCLANG.fullmatch(it) or _PART_OF_TARGET.fullmatch(it))
        )
        _check_flags(list(unknown), f" of the command for {file}")

    causes: list[str] = []
    units = _for_each(files, lambda file: _preprocess(file, flags, api, commands.get(file)), causes)
    try:
        builds = {str(file): unit.build for file, unit in units.items()}
        rewritten = rewrite({str(file): unit.text for file, unit in units.items()}, api, builds)
    except RewriteError as error:
        causes += error.obstacles
    if not causes:
        texts = _for_each(
            files, lambda file: _finish(file, rewritten, units[file], commands.get(file)), causes
        )
    if causes:
        hints = _HINTS_IN_A_BUILD if commands else _HINTS
        raise Obstacles([_with_hint(cause, hints) for cause in dict.fromkeys(causes)])
    sources = rewritten.sources | {f"{file.stem}.c": text for file, text in texts.items()}
    return msgspec.structs.replace(rewritten, sources=sources)


def write_sources(folder: Path, sources: Mapping[str, str]) -> None:
    """Writes the files into `folder`, which is made if need be. None appears until all are written."""
    write_folder(folder, {name: text.encode() for name, text in sources.items()})


def _with_hint(cause: str, hints: Mapping[str, str]) -> str:
    return cause + next((text for pattern, text in hints.items() if re.search(pattern, cause)), "")


def _for_each(
    files: Sequence[Path], work: Callable[[Path], _Result], causes: list[str]
) -> dict[Path, _Result]:
    """Runs the compiler for several files at once. Returns the results, and adds the failures to `causes`."""
    results = {}
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        for file, future in [(file, pool.submit(work, file)) for file in files]:
            try:
                results[file] = future.result()
            except RewriteError as error:
                causes += error.obstacles
            except toolchain.ToolchainError as error:
                causes.append(str(error))
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def _check_flags(flags: Sequence[str], where: str = "") -> None:
    for flag in flags:
        if _CHANGES_TYPES.fullmatch(flag):
            raise InputError(
                f"{flag} changes C's types in a way that the rewriter cannot follow; leave it out{where}"
            )
        if _CHANGES_OUTPUT.fullmatch(flag):
            raise InputError(f"{flag} changes what the preprocessor writes; leave it out{where}")


def _check_source(file: Path) -> None:
    if os.access(file, os.F_OK) and not file.is_file():  # a pipe could not be read twice
        raise InputError(f"{file} is not a regular file; name the driver's .c files")
    data = read_file(file, _MAX_FILE_SIZE, "C file")
    if b"\0" in data:  # the compiler would silently skip null bytes
        line = data.count(b"\n", 0, data.index(b"\0")) + 1
        raise InputError(f"{file}:{line}: this is not UTF-8 text: save the file as UTF-8")


def _preprocess(file: Path, flags: Sequence[str], api: KernelApi, command: CompileCommand | None) -> _Unit:
    """Returns a file's preprocessed text, after refusing input that would be rewritten wrongly."""
    with contextlib.ExitStack() as cleanup:
        search = [] if command else cleanup.enter_context(_uapi_flags(file))

        def run(*stage: str) -> str:
            if command:
                return toolchain.preprocess_as_built(file, stage, command)
            return toolchain.preprocess_hosted(file, [*flags, *search, *stage])

        macros = Macros(file.name, run("-dD"), api)
        macros.refuse_aliases()
        text = (
            toolchain.expand_macros(macros.as_calls(run("-fdirectives-only")), command)
            if macros.erased
            else run()
        )
    if "\N{REPLACEMENT CHARACTER}" in text:
        source = PreprocessedUnit(file.name, text)
        offset = source.text.find(PreprocessedUnit.encode("\N{REPLACEMENT CHARACTER}"))
        if offset >= 0:  # and not only in a folder's name
            raise source.refusal(offset, "this is not UTF-8 text: save the file as UTF-8, or use an escape")
    target = _target(file, command, macros) if command else ()
    return _Unit(text, UnitBuild(target, bool(command), macros.tick_rates()), macros)


def _target(file: Path, command: CompileCommand, macros: Macros) -> tuple[str, ...]:
    """Returns the options under which libclang gives C's types the layout that the command does."""
    is_little_endian = macros.number("__BYTE_ORDER__") == macros.number("__ORDER_LITTLE_ENDIAN__")
    if macros.number("__SIZEOF_POINTER__") != 8 or not is_little_endian:
        raise RewriteError(
            file.name, 1, "the target is not little-endian with 64-bit pointers: build for one that is"
        )
    return (f"--target={toolchain.target_of(command)}", *filter(_FOR_LIBCLANG.fullmatch, command.flags))


@contextlib.contextmanager
def _uapi_flags(file: Path) -> Iterator[list[str]]:
    """Yields the flags by which a file in a Linux tree finds only the DRM uapi headers of that tree."""
    folders = (parent / "include/uapi/drm" for parent in file.resolve().parents)
    found = next(filter(Path.is_dir, folders), None)
    if found is None:
        yield []
        return
    with scratch_folder("grt-uapi-") as links:
        Path(links, "uapi").mkdir()
        for name in ("drm", "uapi/drm"):
            Path(links, name).symlink_to(found)
        yield [f"-I{links}", "-idirafter", str(INCLUDE_FOLDER / "drm")]


def _finish(file: Path, rewritten: RewrittenDriver, unit: _Unit, command: CompileCommand | None) -> str:
    """Returns the text to write for a rewritten file, after checking that it compiles."""
    name = f"{file.stem}.c"
    text = rewritten.sources[name]
    try:
        if command:
            text = unit.macros.undefinitions(text) + text
            toolchain.check_as_built(name, text, command)
        else:
            toolchain.check_syntax(text)
    except toolchain.ToolchainError as error:
        if command:  # If the original fails too, its own error is the one to show.
            toolchain.check_as_built(name, f'#include "{file.absolute()}"\n', command)
        cause = f"the rewritten {name} does not compile: {error}; write that part in plainer C"
        raise toolchain.ToolchainError(cause) from None
    return text
