"""Builds the cpu engine for processors other than this machine's, and starts those builds."""

import os
import platform
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from grt.engine_build import INSTRUCTION_SETS, compile_kernels, instruction_set_flags, kernel_sources
from support.processors.remote_engine import BASE, RemoteEngine

_HERE = Path(__file__).parent
_WARNINGS = ("-Wall", "-Wextra", "-Werror")
_CONVERSION = re.compile(r'__asm__\((".+?") : "=v"\((\w+)\) : "[vm]"\((.+)\)\);')


def flags_of(instruction_set):
    return list(INSTRUCTION_SETS[instruction_set].values()) if instruction_set else []


def require_tools(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"this test needs {' and '.join(missing)}")


def _compile(machine, sources, flags):
    compiler = f"{machine}-linux-gnu-gcc"
    require_tools(compiler)
    with patch.dict(os.environ, CC=compiler):
        return compile_kernels(sources, flags)


def real_build(machine, instruction_set):
    """Returns the library that such a processor builds for itself. A warning fails the build."""
    return _compile(machine, kernel_sources(), (*flags_of(instruction_set), *_WARNINGS))


def simulated_avx512_build(instruction_set):
    """Returns a library for AVX2 that takes every path of the source that this set of AVX-512 does."""
    with Path("/proc/cpuinfo").open() as cpuinfo:
        if "-mavx2" not in instruction_set_flags(cpuinfo):
            pytest.skip("AVX-512 is simulated with AVX2, which this processor lacks")
    if not Path("/usr/include/simde").is_dir():
        pytest.skip("this test needs Debian's package libsimde-dev")
    sources = {path.name: path.read_text() for path in _HERE.glob("*.h")}
    for name, text in kernel_sources().items():
        # The system's headers must not see these macros, or they would use the real instructions.
        text = text.replace("__AVX512", "SIMULATED__AVX512")
        text = text.replace("<immintrin.h>", '"simulated_intrinsics.h"')
        text = re.sub(r"__builtin_ia32_(\w+)512_mask", r"simulated_\1", text)
        text = text.replace('("" : "+v"', '("" : "+m"')  # No register is wide enough.
        sources[name] = _CONVERSION.sub(r"ASM_ON_HALVES(\1, \2, \3);", text)
    macros = [f"-DSIMULATED__{flag[2:].upper()}__" for flag in flags_of(instruction_set) if "512" in flag]
    # Optimising takes longer than the run, and this is not the code that a processor would get.
    flags = (*flags_of("avx2"), *macros, "-include", "simulated_instructions.h", "-O0")
    return _compile("x86_64", sources, flags)


def disassembly(machine, library):
    return subprocess.check_output([f"{machine}-linux-gnu-objdump", "-d", library], text=True)


@contextmanager
def emulated_engine(machine, model, library, folder):
    """Yields an engine that runs the library on this model of processor, in QEMU's user mode."""
    runner = folder / "run_jobs"
    compiler, source = f"{machine}-linux-gnu-gcc", _HERE / "run_jobs.c"
    subprocess.run(
        [compiler, f"-DBASE={BASE}", source, shutil.copy(library, folder), "-o", runner], check=True
    )
    libraries = () if machine == platform.machine() else ("-L", f"/usr/{machine}-linux-gnu")
    command = [f"qemu-{machine}", *libraries, "-cpu", model, runner]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=folder) as process:
        try:
            yield RemoteEngine(process)
        finally:
            process.kill()
