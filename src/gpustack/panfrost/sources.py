"""Reads the source of Linux's panfrost driver from a user's Linux tree, and preprocesses it for a build.

The files are under the GPL, so grt does not ship them, and reads them from the tree each time.
"""

import contextlib
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gpustack.driver.sources import device_trees
from gpustack.kernel.machine import DeviceTree
from gpustack.kernel.sources import drm_files
from gpustack.outside_source import preprocess_copy
from gpustack.toolchain import ToolchainError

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
_ADVICE = f"give the top folder of an unpacked Linux {VERSION}, such as Debian's linux-source-{VERSION}"


class PanfrostSource(NamedTuple):
    """The contents of panfrost's files. They are read once, so that what is measured is what is built."""

    tree: Path
    files: Mapping[str, bytes]

    @classmethod
    def read(cls, tree: Path) -> "PanfrostSource":
        """Reads the files from a Linux tree.

        Raises ToolchainError if one is missing or the version is wrong.
        """
        with contextlib.suppress(OSError):  # A tree with only the driver's files and no Makefile is fine.
            stated = re.search(rb"^VERSION *= *(\d+)\s+PATCHLEVEL *= *(\d+)", _read_makefile(tree), re.M)
            version = b".".join(stated.groups()).decode() if stated else VERSION
            if version != VERSION:
                raise ToolchainError(f"the kernel source {str(tree)!a} is Linux {version:.20}; {_ADVICE}")
        return cls(tree, {name: _read(tree, name) for name in _FILES})

    @property
    def digest(self) -> bytes:
        return hashlib.sha512(b"".join(hashlib.sha512(self.files[name]).digest() for name in _FILES)).digest()

    @property
    def device_trees(self) -> dict[str, DeviceTree]:
        return device_trees()

    @property
    def names_file(self) -> None:
        return None

    def units(self) -> dict[str, str]:
        """Returns the preprocessed C of the driver, its glue and the DRM libraries, by file name.

        Raises ToolchainError if preprocessing fails.
        """
        return preprocess_copy(
            self.files,
            [*_UNITS, *sorted(_FOLDER.glob("*.c")), *drm_files()],
            [_DRIVER, "include", "include/uapi"],
            ['-DKBUILD_MODNAME="panfrost"'],
        )

    def refusal(self, cause: Exception) -> ToolchainError:
        """Returns the error to raise for a failed build."""
        return ToolchainError(f"cannot build panfrost from {str(self.tree)!a} ({cause}); {_ADVICE}")


def _read_makefile(tree: Path) -> bytes:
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
    raise ToolchainError(f"the kernel source {str(tree)!a} {cause}; {_ADVICE}")
