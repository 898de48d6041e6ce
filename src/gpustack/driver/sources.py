"""Finds the C source of grt's own Mali driver, builds it for native runs, and gives its device tree."""

from pathlib import Path

from gpuspec.registers import IrqLine
from gpuspec.skus import SKUS, Sku
from gpustack.kernel.machine import DeviceTree, Property
from gpustack.kernel.sources import kernel_sources
from gpustack.toolchain import build_library

JOB_TIMEOUT_MS = 600_000
_FOLDER = Path(__file__).parent


def driver_files() -> list[Path]:
    return sorted(_FOLDER.glob("*.c"))


def driver_sources() -> dict[str, str]:
    """Returns the text of the driver's C files and headers, by file name."""
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(_FOLDER.glob("*.[ch]"))}


def native_library() -> Path:
    """Builds the kernel with the driver, not rewritten for recording, and returns the library's path."""
    return build_library(kernel_sources() | driver_sources())


def device_tree(sku: Sku) -> dict[str, Property]:
    """Returns the properties of the GPU's device-tree node, which the driver reads when it probes."""
    return {
        "compatible": f"arm,mali-{sku.family}",
        "interrupt-names": tuple(name.lower() for name in IrqLine.__members__),
        "job-timeout-ms": JOB_TIMEOUT_MS,
    }


def device_trees() -> dict[str, DeviceTree]:
    """Returns the GPU's node for every SKU, by the SKU's name."""
    return {name: device_tree(sku) for name, sku in SKUS.items()}
