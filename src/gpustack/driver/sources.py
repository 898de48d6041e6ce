"""Where the driver's C lies, and how it is configured."""

from pathlib import Path

from gpuspec.registers import IrqLine
from gpuspec.skus import Sku
from gpustack.kernel.sources import kernel_sources
from gpustack.toolchain import build_library

JOB_TIMEOUT_MS = 600_000
_FOLDER = Path(__file__).parent


def driver_files() -> list[Path]:
    return sorted(_FOLDER.glob("*.c"))


def driver_sources() -> dict[str, str]:
    """The text of those files, and of their own headers."""
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(_FOLDER.glob("*.[ch]"))}


def native_library() -> Path:
    """The kernel with the driver as it is written."""
    return build_library(kernel_sources() | driver_sources())


def device_tree(sku: Sku) -> dict[str, int | str | tuple[str, ...]]:
    return {
        "compatible": f"arm,mali-{sku.family}",
        "interrupt-names": tuple(name.lower() for name in IrqLine.__members__),
        "job-timeout-ms": JOB_TIMEOUT_MS,
    }
