"""Checks that a wheel of grt measures and builds as this grt does, and takes its kernels' source."""

import ast
import re
from collections.abc import Container
from pathlib import Path

from gpustack.toolchain import ToolchainError
from grt import engine_build
from grt.errors import InputError
from grt.measuring.wheels import Wheel
from grt_trust.boot import measured_files, measurement

_SCHEME = {"grt_trust/boot/measurement.py": measurement, "grt_trust/boot/measured_files.py": measured_files}
_ENGINE_BUILD = "grt/engine_build.py"
_COMPILER_FLAGS = ("_FLAGS", "_AVX2", "_AVX512", "INSTRUCTION_SETS")
_KERNEL = re.compile(r"simgpu/engine/cpu/kernels/([a-z][\w.-]*\.[ch])", re.ASCII)
_MAX_KERNEL_FILES = 200


def require_same_scheme(wheel: Wheel) -> None:
    """Refuses a wheel whose boot layer has another `SCHEME`, or other tables of what it measures."""
    for name, module in _SCHEME.items():
        if name not in wheel or _constants(wheel.read(name)) != _constants(
            Path(module.__file__ or "").read_bytes()
        ):
            raise InputError(
                f"{str(wheel.path)!a}, of grt {wheel.version}, measures itself in another way than this grt; "
                "install it, and ask its own `grt attest` or `grt measure`"
            )


def kernel_sources(wheel: Wheel) -> dict[str, str]:
    """Returns what `engine_build.kernel_sources` will, once the wheel is installed. Raises ToolchainError."""
    own = Path(engine_build.__file__).read_bytes()
    if _constants(wheel.read(_ENGINE_BUILD), _COMPILER_FLAGS) != _constants(own, _COMPILER_FLAGS):
        raise ToolchainError("the wheel compiles it with other flags than this grt")
    found = [match for match in map(_KERNEL.fullmatch, wheel) if match]
    if not 0 < len(found) <= _MAX_KERNEL_FILES:
        raise ToolchainError(f"the wheel has {len(found)} files of kernels, and not 1 to {_MAX_KERNEL_FILES}")
    return {match[1]: wheel.read(match[0]).decode(errors="replace") for match in found}


def _constants(source: bytes, only: Container[str] | None = None) -> dict[str, str] | None:
    """Returns the syntax of a module's constants by their names, or None if it is not Python."""
    constants = {}
    try:
        for statement in ast.parse(source).body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                    ast.Name(name), _, ast.expr() as value
                ):
                    if name.isupper() and (only is None or name in only):
                        constants[name] = ast.dump(value)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return constants
