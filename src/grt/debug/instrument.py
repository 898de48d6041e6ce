"""The rewriter, on a user's own C."""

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
_WAYS_OUT = {
    r"\.h: No such file|\.h' file not found": (
        "; name its folder with `-- -IDIR`, and if it is Linux's, of which grt has a part, write it first"
    ),
    "as the kernel API describes it": "; a names file counts an accessor's arguments from 0",
    "undeclared function": "; declare it in a header of your own, and add that with `-- -include FILE`",
}


def instrument(files: Sequence[Path], flags: Sequence[str], api: KernelApi) -> RewrittenDriver:
    """The result is known to compile."""
    for flag in flags:
        if _CHANGES_TYPES.fullmatch(flag):
            raise InputError(
                f"{flag} changes C's types, and the rewriter knows only this machine's; leave it out"
            )
        if _CHANGES_OUTPUT.fullmatch(flag):
            raise InputError(f"{flag} changes what the preprocessor writes; leave it out")
    try:
        rewritten = rewrite({str(file): _unit(file, flags, api) for file in files}, api)
        for file in files:
            _check(rewritten.sources[f"{file.stem}.c"])
        return rewritten
    except (RewriteError, toolchain.ToolchainError) as error:
        way_out = next((text for sign, text in _WAYS_OUT.items() if re.search(sign, str(error))), "")
        raise InputError(f"{error}{way_out}") from None


def write_sources(folder: Path, sources: Mapping[str, str]) -> None:
    """None of them appears until all are written."""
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


def _unit(file: Path, flags: Sequence[str], api: KernelApi) -> str:
    if file.exists() and not file.is_file():  # a pipe could not be read twice
        raise InputError(f"{file} is not a regular file; name the driver's .c files")
    if b"\0" in (data := read_file(file, _MAX_FILE_SIZE, "C file")):  # the compiler would skip them
        line = data.count(b"\n", 0, data.index(b"\0")) + 1
        raise InputError(f"{file}:{line}: this is not text in UTF-8: save it so")
    with _own_uapi(file) as search:
        text = toolchain.preprocess_hosted(file, [*flags, *search])
        with_macros = toolchain.preprocess_hosted(file, [*flags, *search, "-dD"])
    refuse_hidden_accessors(PreprocessedUnit(file.name, with_macros), api)
    source = PreprocessedUnit(file.name, text)
    if (offset := source.text.find("\N{REPLACEMENT CHARACTER}".encode().decode("latin-1"))) >= 0:
        raise source.refusal(offset, "this is not text in UTF-8: save it so, or use an escape")
    return text


@contextlib.contextmanager
def _own_uapi(file: Path) -> Iterator[list[str]]:
    """For a file in a Linux tree, flags that find DRM's uapi headers there, and none of its others."""
    folders = (parent / "include/uapi/drm" for parent in file.resolve().parents)
    if not (found := next(filter(Path.is_dir, folders), None)):
        yield []
        return
    with scratch_folder("grt-uapi-") as links:
        Path(links, "uapi").mkdir()
        for name in ("drm", "uapi/drm"):
            Path(links, name).symlink_to(found)
        yield [f"-I{links}", "-idirafter", str(INCLUDE_FOLDER / "drm")]


def _check(text: str) -> None:
    try:
        toolchain.check_syntax(text)
    except toolchain.ToolchainError as error:
        raise InputError(f"the rewritten C is refused: {error}; say that part in plainer C") from None
