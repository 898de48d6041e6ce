"""Finds the kernel's C sources and headers, for the code that builds them together with a driver."""

from pathlib import Path

INCLUDE_FOLDER = Path(__file__).parent / "include"
_CORE_FOLDER = Path(__file__).parent / "core"
_DRM_FOLDER = Path(__file__).parent / "drm"


def kernel_sources() -> dict[str, str]:
    """Returns the text of the kernel's files, by name. With a driver, they make a `MiniKernel`'s library."""
    files = sorted(_CORE_FOLDER.glob("*.[ch]"))
    return {f"kernel/{path.name}": path.read_text(encoding="utf-8") for path in files}


def drm_files() -> list[Path]:
    """Returns the C files of the libraries that DRM drivers need.

    They handle a driver's own structures, so they are built and rewritten as a part of the driver.
    """
    return sorted(_DRM_FOLDER.glob("*.c"))
