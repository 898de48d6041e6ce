"""Runs the driver rewriter on a user's own C files, for `grt instrument`.

It preprocesses the files with the user's flags, rewrites them with `drivershim.rewriter`, and checks that the
result compiles. Every failure becomes an `InputError`, with a hint where one is known.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from drivershim.rewriter import KernelApi, RewriteError, rewrite
from drivershim.rewriter.erased_accessors import refuse_hidden_accessors
from drivershim.rewriter.source import PreprocessedUnit
from drivershim.symbols.rewritten import RewrittenDriver
from gpustack import toolchain
from gpustack.build_folders import scratch_folder
from gpustack.kernel.sources import INCLUDE_FOLDER
from grt.errors import InputError
from grt.files import read_file, whole_file

_MAX_FILE_SIZE = 16 << 20
_CHANGES_TYPES = re.compile(
    r"-m(16|32|x32|abi=.*|ms-bitfields|long-double-.*)|--?target.*"
    r"|-f(no-)?((un)?signed-(char|bitfields)|short-(enums|wchar)|pack-struct.*|ms-extensions)"
)
_CHANGES_OUTPUT = re.compile(
    r"-([ox].*|M.*|d[A-Z]+|[PCSc]|CC|Wp,.*|traditional.*|f(directives-only|preprocessed))|@.*"
)
# Advice to append to an error, by a pattern that its message matches.
_HINTS = {
    r"\.h: No such file|\.h' file not found": (
        "; name its folder with `-- -IDIR`. grt has only some of Linux's headers, so you may have to write it"
    ),
    "as the kernel API describes it": "; a names file counts an accessor's arguments from 0",
    "undeclared function": "; declare it in a header of your own, and add that with `-- -include FILE`",
}


def instrument(files: Sequence[Path], flags: Sequence[str], api: KernelApi) -> RewrittenDriver:
    """Returns the rewritten driver, which is known to compile. `flags` go to the preprocessor."""
    for flag in flags:
        if _CHANGES_TYPES.fullmatch(flag):
            raise InputError(
                f"{flag} changes C's types, and the rewriter knows only this machine's; leave it out"
            )
        if _CHANGES_OUTPUT.fullmatch(flag):
            raise InputError(f"{flag} changes what the preprocessor writes; leave it out")
    try:
        rewritten = rewrite({str(file): _preprocess(file, flags, api) for file in files}, api)
        for file in files:
            _check_syntax(rewritten.sources[f"{file.stem}.c"])
        return rewritten
    except (RewriteError, toolchain.ToolchainError) as error:
        hint = next((text for pattern, text in _HINTS.items() if re.search(pattern, str(error))), "")
        raise InputError(f"{error}{hint}") from None


def write_sources(folder: Path, sources: Mapping[str, str]) -> None:
    """Writes the files into `folder`, which is made if need be. None appears until all are written."""
    is_new = not folder.exists()
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot make the folder {folder}: {error.strerror}; choose another with -o"
        ) from None
    try:
        with contextlib.ExitStack() as drafts:
            for name, text in sources.items():
                file = drafts.enter_context(whole_file(folder / name))
                file.write(text.encode())
                file.flush()
    except BaseException:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def _preprocess(file: Path, flags: Sequence[str], api: KernelApi) -> str:
    """Returns a file's preprocessed text, after refusing input that would be rewritten wrongly."""
    if file.exists() and not file.is_file():  # a pipe could not be read twice
        raise InputError(f"{file} is not a regular file; name the driver's .c files")
    data = read_file(file, _MAX_FILE_SIZE, "C file")
    if b"\0" in data:  # the compiler would silently skip null bytes
        line = data.count(b"\n", 0, data.index(b"\0")) + 1
        raise InputError(f"{file}:{line}: this is not UTF-8 text: save the file as UTF-8")
    with _uapi_flags(file) as search:
        text = toolchain.preprocess_hosted(file, [*flags, *search])
        with_macros = toolchain.preprocess_hosted(file, [*flags, *search, "-dD"])
    refuse_hidden_accessors(PreprocessedUnit(file.name, with_macros), api)
    source = PreprocessedUnit(file.name, text)
    offset = source.text.find(PreprocessedUnit.encode("\N{REPLACEMENT CHARACTER}"))
    if offset >= 0:
        raise source.refusal(offset, "this is not UTF-8 text: save the file as UTF-8, or use an escape")
    return text


@contextlib.contextmanager
def _uapi_flags(file: Path) -> Iterator[list[str]]:
    """Yields the flags by which a file in a Linux tree finds that tree's DRM uapi headers, and no others of
    it.
    """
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


def _check_syntax(text: str) -> None:
    try:
        toolchain.check_syntax(text)
    except toolchain.ToolchainError as error:
        raise InputError(f"the rewritten C does not compile: {error}; write that part in plainer C") from None
