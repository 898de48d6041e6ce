"""Preprocesses a driver whose source comes from outside grt, and so joins the recorder's measurement.

The caller has read and hashed the files. The preprocessor works on a copy of those very bytes, and may open
nothing else but grt's kernel, so that what is built is what was measured.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from gpustack.build_folders import scratch_folder
from gpustack.kernel.sources import INCLUDE_FOLDER
from gpustack.toolchain import ToolchainError, preprocess

_GRT_FOLDER = Path(__file__).parent
_ENTERED_FILE = re.compile(r'^# \d+ "((?!<)(?:[^"\\\n]|\\.)*)" 1\b', re.MULTILINE)
_STRING_JOINT = re.compile(r'"\s*(?:^#.*\s*)*"', re.MULTILINE)
_ASSEMBLER_INCLUDE = re.compile(r'\.inc(?:bin|lude)(?=(?:\s|\\t)*\\")', re.IGNORECASE)
_ESCAPE = re.compile(rb"\\([0-7]{3}|.)")


def preprocess_copy(
    files: Mapping[str, bytes], units: Iterable[str | Path], searched: Iterable[str], flags: Sequence[str]
) -> dict[str, str]:
    """Returns the preprocessed units by file name. Raises ToolchainError.

    `files` are by relative path. Each of `units` is one of them, or the absolute path of a file of grt's.
    `searched` are the relative folders in which to look for headers.
    """
    try:
        with scratch_folder("grt-source-") as folder:
            for name, data in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
            includes = [*(f"-I{folder / name}" for name in searched), f"-I{INCLUDE_FOLDER / 'drm'}"]
            try:
                return {Path(unit).name: _preprocess(folder, unit, [*flags, *includes]) for unit in units}
            except ToolchainError as error:
                raise ToolchainError(str(error).replace(f"{folder}/", "")) from None
    except OSError as error:
        raise ToolchainError(f"cannot build in a temporary folder ({error}): check TMPDIR") from error


def _preprocess(folder: Path, unit: str | Path, flags: Sequence[str]) -> str:
    text = preprocess(folder / unit, flags)
    allowed = (folder.resolve(), _GRT_FOLDER.resolve())
    for spelt in dict.fromkeys(_ENTERED_FILE.findall(text)):
        path = Path(_unescape(spelt)).resolve()
        if not any(map(path.is_relative_to, allowed)):
            raise ToolchainError(f"{unit} includes {str(path)!a}, which is not one of the measured files")
    # The assembler opens files too. C joins adjacent strings before it sees them.
    if directive := _ASSEMBLER_INCLUDE.search(_STRING_JOINT.sub("", text)):
        raise ToolchainError(f"{unit} has the assembler's {directive[0]}, whose file would not be measured")
    return text


def _unescape(spelt: str) -> str:
    """Returns the path in a line marker, where compilers spell it as a C string."""
    return os.fsdecode(
        _ESCAPE.sub(lambda it: bytes([int(it[1], 8)]) if len(it[1]) == 3 else it[1], spelt.encode())
    )
