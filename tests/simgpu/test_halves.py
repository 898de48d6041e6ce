"""The C's conversions of every float of 16 bits, and of every tie between two, in each of their forms."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from gpuspec.shaders import NARROW_FLOATS
from grt.engine_build import INSTRUCTION_SETS
from grt.tensors.arrays import little_endian
from support.paths import ROOT

KERNELS = ROOT / "src/simgpu/engine/cpu/kernels"


def program(form, path):
    """Returns the command that runs the conversions in this form."""
    compiler, emulator = ["cc"], []
    if form == "neon":
        compiler, emulator = ["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"]
        if not all(map(shutil.which, (compiler[0], *emulator))):
            pytest.skip("NEON needs aarch64-linux-gnu-gcc and qemu-aarch64")
    elif form != "plain":
        if not set(Path("/proc/cpuinfo").read_text().split()).issuperset(INSTRUCTION_SETS[form]):
            pytest.skip(f"the processor has no {form}")
        compiler += INSTRUCTION_SETS[form].values()
    source = Path(__file__).with_name("convert_halves.c")
    subprocess.run([*compiler, "-O2", f"-I{KERNELS}", source, "-o", path], check=True)
    return [*emulator, path]


@pytest.mark.parametrize("form", ["plain", "avx2", "avx512", "neon"])
def test_conversions_agree_with_numpy(form, tmp_path):
    command = program(form, tmp_path / "convert")

    def assert_converts(direction, dtype, values, target):
        arguments = [*command, direction, dtype, str(len(values))]
        have = np.frombuffer(subprocess.check_output(arguments, input=values.tobytes()), target)
        have, want = (each.astype(np.float32) for each in (have, values.astype(target)))
        numbers = ~np.isnan(want)
        np.testing.assert_array_equal(np.isnan(have), ~numbers)
        np.testing.assert_array_equal(have[numbers].view(np.uint32), want[numbers].view(np.uint32))

    for dtype in NARROW_FLOATS:
        with np.errstate(all="ignore"):
            every = np.arange(1 << 16, dtype=np.uint16).view(little_endian(dtype))
            assert_converts("widen", dtype, every, np.float32)
            exact = every.astype(np.float32)
            ties = exact[:-1] / 2 + exact[1:] / 2
            beside = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
            anything = np.random.default_rng(0).integers(0, 1 << 32, 1 << 16, np.uint32).view(np.float32)
            limits = np.float32([65519.996, 65520, np.finfo(np.float32).max])
            assert_converts("narrow", dtype, np.hstack([exact, ties, *beside, anything, limits]), every.dtype)
