"""panfrost's files in a user's Linux tree. They are GPL, and are read from there each time."""

import contextlib
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gpustack.build_folders import scratch_folder
from gpustack.kernel.sources import INCLUDE_FOLDER, drm_files
from gpustack.toolchain import ToolchainError, preprocess

VERSION = "6.1"

_FOLDER = Path(__file__).parent
_DRIVER = "drivers/gpu/drm/panfrost"
_UNITS = tuple(f"{_DRIVER}/panfrost_{name}.c" for name in ("gpu", "job", "mmu"))
_HEADERS = "devfreq device dump features gem gpu issues job mmu perfcnt regs"
_FILES = (
    *_UNITS,
    *(f"{_DRIVER}/panfrost_{name}.h" for name in _HEADERS.split()),
    "include/uapi/drm/panfrost_drm.h",
)
_MAX_FILE_SIZE = 1 << 20
_WAY_OUT = f"give the top folder of an unpacked Linux {VERSION}, such as Debian's linux-source-{VERSION}"


class PanfrostSource(NamedTuple):
    """Read once, so that what is measured is what is built."""

    tree: Path
    files: Mapping[str, bytes]

    @classmethod
    def read(cls, tree: Path) -> "PanfrostSource":
        """Raises ToolchainError."""
        with contextlib.suppress(OSError):  # the files alone will do
            stated = re.search(rb"^VERSION *= *(\d+)\s+PATCHLEVEL *= *(\d+)", _makefile(tree), re.M)
            if stated and (version := b".".join(stated.groups()).decode()) != VERSION:
                raise ToolchainError(f"the kernel source {str(tree)!a} is Linux {version:.20}; {_WAY_OUT}")
        return cls(tree, {name: _read(tree, name) for name in _FILES})

    @property
    def digest(self) -> bytes:
        return hashlib.sha512(b"".join(hashlib.sha512(self.files[name]).digest() for name in _FILES)).digest()

    def units(self) -> dict[str, str]:
        """The driver, preprocessed, with its glue and the libraries that it uses. Raises ToolchainError."""
        try:
            # A copy, so that it can include no other file of the tree.
            with scratch_folder("grt-panfrost-") as folder:
                for file, data in self.files.items():
                    (folder / file).parent.mkdir(parents=True, exist_ok=True)
                    (folder / file).write_bytes(data)
                searched = (
                    folder / _DRIVER,
                    folder / "include",
                    folder / "include/uapi",
                    INCLUDE_FOLDER / "drm",
                )
                flags = ['-DKBUILD_MODNAME="panfrost"', *(f"-I{each}" for each in searched)]
                paths = [*(folder / unit for unit in _UNITS), *sorted(_FOLDER.glob("*.c")), *drm_files()]
                return {path.name: preprocess(path, flags) for path in paths}
        except OSError as error:
            raise ToolchainError(f"cannot build in a temporary folder ({error}): check TMPDIR") from error

    def refusal(self, cause: Exception) -> ToolchainError:
        text = re.sub(r"/\S*/grt-panfrost-\w+/", "", str(cause))
        return ToolchainError(f"cannot build panfrost from {str(self.tree)!a} ({text}); {_WAY_OUT}")


def _makefile(tree: Path) -> bytes:
    return _read(tree, "Makefile") if (tree / "Makefile").is_file() else b""


def _read(tree: Path, name: str) -> bytes:
    path = tree / name
    try:
        if path.stat().st_size <= _MAX_FILE_SIZE and path.is_file():
            return path.read_bytes()
        cause = f"has a {name} that is far too large" if path.is_file() else f"has no {name}"
    except (FileNotFoundError, NotADirectoryError):
        cause = f"has no {name}" if tree.is_dir() else "is not a folder"
    except OSError as error:
        cause = f"cannot be read ({error.strerror})"
    raise ToolchainError(f"the kernel source {str(tree)!a} {cause}; {_WAY_OUT}")
