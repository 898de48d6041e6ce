"""Chooses the engine that computes the simulated GPU's shaders, and compiles the cpu engine's C library.

The host does this, since the TEE has no compiler. The TEE measures the library before it loads it.
"""

import importlib.util
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import simgpu.engine
from gpustack import toolchain
from gpustack.toolchain import ToolchainError
from grt.errors import InputError
from simgpu.engine.config import NAMES, EngineConfig

MAX_THREADS = 64
SLOW_ENGINE = (
    "the numpy engine is in use, and is several times slower than the one that a C compiler can build"
)

_SOURCES = Path(simgpu.engine.__file__).parent / "cpu" / "kernels"
_FLAGS = (
    *("-std=gnu11", "-O2", "-ftree-vectorize", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-Wno-psabi"),
    "-fno-schedule-insns",  # On Arm, GCC's early scheduling makes the products' sums spill from registers.
)
# These few fixed instruction sets are used instead of -march=native, so that there are few builds to endorse.
# Each maps the names in /proc/cpuinfo to the compiler's flags. The first that the processor has is used.
_AVX2 = {name: f"-m{name}" for name in ("avx2", "fma", "f16c")}
_AVX512 = _AVX2 | {name: f"-m{name}" for name in ("avx512f", "avx512dq", "avx512vl", "avx512bw")}
INSTRUCTION_SETS = {
    "avx512-vnni": _AVX512 | {"avx512_vnni": "-mavx512vnni"},
    "avx512": _AVX512,
    "avx2": _AVX2,
    "neon-dot": {"asimddp": "-march=armv8.2-a+dotprod"},
}
TARGETS = {name: list(flags.values()) for name, flags in INSTRUCTION_SETS.items()}
TARGETS["generic"] = []


def choose(name: str | None = None) -> EngineConfig:
    """Returns the named engine, or the one in $GRT_ENGINE.

    The default is the cpu engine, or the numpy engine if the cpu engine's library cannot be built.
    """
    name = name or named_by_environment()
    if name == "numpy":
        return EngineConfig("numpy")
    if name == "cuda":
        if not importlib.util.find_spec("torch"):
            raise InputError("the cuda engine needs PyTorch, which grt's extra `cuda` installs")
        return EngineConfig("cuda")
    if name not in ("", "cpu"):
        raise InputError(f"there is no engine {name!r}; choose one of {', '.join(NAMES)}")
    try:
        return EngineConfig("cpu", bytes(build_library()), threads())
    except ToolchainError as error:
        if name:
            raise InputError(f"the cpu engine cannot be built: {error}; or use the numpy engine") from None
        return EngineConfig("numpy", fallback=True)


def named_by_environment() -> str:
    """Returns the engine's name in $GRT_ENGINE, which may be empty."""
    return os.environ.get("GRT_ENGINE", "").strip().lower()


def threads() -> int:
    """Returns how many threads the cpu engine uses: $GRT_THREADS, or one for each usable core."""
    text = os.environ.get("GRT_THREADS", "").strip()
    if not text:
        return min(len(os.sched_getaffinity(0)), MAX_THREADS)
    if text not in map(str, range(1, MAX_THREADS + 1)):
        raise InputError(f"GRT_THREADS must be an integer from 1 to {MAX_THREADS}, not {text!r}")
    return int(text)


def measurements() -> list[str]:
    """Returns the installed TEE's measurement with each engine, for an authority to endorse."""
    from grt_trust.boot.measurement import measure

    configs = [EngineConfig("numpy"), EngineConfig("cuda")]
    with suppress(ToolchainError):
        configs.append(EngineConfig("cpu", bytes(build_library())))
    return [measure("device", config.code()).measurement for config in configs]


def build_library(more_flags: Sequence[str] = ()) -> Path:
    """Compiles the cpu engine's kernels, unless that build is cached, and returns the library's path."""
    return compile_kernels(kernel_sources(), (*TARGETS[own_target()], *more_flags))


def own_target() -> str:
    """Returns the name, in `TARGETS`, of the best instruction set that this processor offers."""
    flags: list[str] = []
    with suppress(OSError), Path("/proc/cpuinfo").open() as cpuinfo:
        flags = instruction_set_flags(cpuinfo)
    return next(name for name in TARGETS if TARGETS[name] == flags)


def kernel_sources() -> dict[str, str]:
    """Returns the text of each of the kernels' files, by its name."""
    return {path.name: path.read_text("utf-8") for path in _SOURCES.glob("[a-z]*.[ch]")}


def compile_kernels(sources: Mapping[str, str], flags: Sequence[str]) -> Path:
    """Returns the path of a library of these sources, for the processor that `flags` describe."""
    return toolchain.build_library(sources, (*_FLAGS, *flags), ("-lm",))


def instruction_set_flags(cpuinfo: Iterable[str]) -> list[str]:
    """Returns the compiler's flags for the best instruction set that these lines of /proc/cpuinfo offer."""
    offered = set(next((line for line in cpuinfo if line.startswith(("flags", "Features"))), "").split())
    return next((list(each.values()) for each in INSTRUCTION_SETS.values() if offered.issuperset(each)), [])
