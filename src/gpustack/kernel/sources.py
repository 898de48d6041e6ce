"""Where the kernel's C lies."""

from pathlib import Path

INCLUDE_FOLDER = Path(__file__).parent / "include"
_CORE_FOLDER = Path(__file__).parent / "core"
_DRM_FOLDER = Path(__file__).parent / "drm"


def kernel_sources() -> dict[str, str]:
    """What to build, beside a driver, into the library that a `Kernel` loads."""
    files = sorted(_CORE_FOLDER.glob("*.[ch]"))
    return {f"kernel/{path.name}": path.read_text(encoding="utf-8") for path in files}


def drm_files() -> list[Path]:
    """Libraries for DRM drivers. They handle a driver's own structures, so they are built as a part of it."""
    return sorted(_DRM_FOLDER.glob("*.c"))
