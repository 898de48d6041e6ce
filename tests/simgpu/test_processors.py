"""The cpu engine as it is built for processors other than this machine's.

NEON and the oldest x86-64 run in QEMU, which has no AVX-512. So the paths of the source for AVX-512 run with
simulated instructions, and its real builds are only compiled and read.
"""

import signal

import pytest

from grt.engine_build import instruction_set_flags
from simgpu.engine.cpu import CpuEngine, JobBatch
from support.independent_rows import assert_attention_is_independent, assert_rounded_rows_are_independent
from support.processors import builds
from support.random_shaders import LARGE, cases, check, prepared
from support.random_shaders_c import IN_C, check_c

# These have a form for each processor, in each of several formats.
OF_BYTES = ("block multiplication", "integer multiplication")

SANDY_BRIDGE = "fpu sse sse2 ssse3 sse4_1 sse4_2 avx"
HASWELL = f"{SANDY_BRIDGE} f16c fma avx2 bmi2"
SKYLAKE = f"{HASWELL} avx512f avx512dq avx512cd avx512bw avx512vl"
CORTEX_A53 = "fp asimd evtstrm aes pmull sha1 sha2 crc32 cpuid"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512dq -mavx512vl -mavx512bw"


def x86(flags):
    return (
        f"processor\t: 0\nfpu\t\t: yes\nflags\t\t: {flags}\nvmx flags\t: vnmi ept\nbugs\t\t: spectre_v1\n\n"
    )


def arm(features):
    return f"processor\t: 0\nBogoMIPS\t: 50.00\nFeatures\t: {features}\nCPU implementer\t: 0x41\n\n"


CHOICES = {
    "Sandy Bridge": (x86(SANDY_BRIDGE), ""),
    "Haswell": (x86(HASWELL), AVX2),
    "a guest without FMA": (x86(HASWELL.replace(" fma", "")), ""),
    "Alder Lake": (x86(f"{HASWELL} avx_vnni"), AVX2),
    "Knights Landing": (x86(f"{HASWELL} avx512f avx512pf avx512er avx512cd"), AVX2),
    "Skylake": (x86(SKYLAKE), AVX512),
    "Cascade Lake": (x86(f"{SKYLAKE} avx512_vnni"), f"{AVX512} -mavx512vnni"),
    "Cortex-A53": (arm(CORTEX_A53), ""),
    "Neoverse N1": (arm(f"{CORTEX_A53} atomics asimdhp asimdrdm asimddp"), "-march=armv8.2-a+dotprod"),
    "RISC-V": ("processor\t: 0\nisa\t\t: rv64imafdc\n", ""),
    "an empty file": ("", ""),
}


@pytest.mark.parametrize("processor", CHOICES)
def test_the_flags_suit_the_processor(processor):
    cpuinfo, flags = CHOICES[processor]
    assert instruction_set_flags((2 * cpuinfo).splitlines(keepends=True)) == flags.split()


def assert_agrees_with_numpy(engine):
    for family in IN_C:
        check_c(engine, family, 120 if family in OF_BYTES else 30)
        for case in cases(family, 4, 5 * LARGE) if family in OF_BYTES else cases(family, 1, LARGE):
            check(engine, case)
    for case in cases("operation"):
        if isinstance(prepared(engine, case)[0], JobBatch):
            check(engine, case)
    assert_attention_is_independent(engine, 4, 44, "float16")
    assert_rounded_rows_are_independent(engine)


@pytest.mark.slow
@pytest.mark.parametrize(
    "machine, instruction_set, model",
    [("aarch64", None, "cortex-a53"), ("aarch64", "neon-dot", "neoverse-n1"), ("x86_64", None, "Opteron_G1")],
)
def test_a_build_agrees_with_numpy_in_qemu(machine, instruction_set, model, tmp_path):
    builds.require_tools(f"qemu-{machine}")
    library = builds.real_build(machine, instruction_set)
    with builds.emulated_engine(machine, model, library, tmp_path) as engine:
        assert_agrees_with_numpy(engine)


@pytest.mark.slow
@pytest.mark.parametrize("family", OF_BYTES)
def test_the_dot_product_is_used_and_the_older_model_lacks_it(family, tmp_path):
    builds.require_tools("qemu-aarch64")
    library = builds.real_build("aarch64", "neon-dot")
    # Only this extension is missing from the model, whereas Cortex-A53 would stop at the first atomic.
    with (
        builds.emulated_engine("aarch64", "a64fx", library, tmp_path) as engine,
        pytest.raises(AssertionError, match=f"status -{signal.SIGILL:d}"),
    ):
        check_c(engine, family, 30)


@pytest.mark.slow
@pytest.mark.parametrize("instruction_set", ["avx512", "avx512-vnni"])
def test_the_source_for_avx512_agrees_with_numpy(instruction_set):
    assert_agrees_with_numpy(CpuEngine(bytes(builds.simulated_avx512_build(instruction_set)), 3))


@pytest.mark.slow
@pytest.mark.parametrize("instruction_set", ["avx512", "avx512-vnni"])
def test_avx512_builds_without_warnings_and_with_its_own_product_of_bytes(instruction_set):
    lines = builds.disassembly("x86_64", builds.real_build("x86_64", instruction_set)).splitlines()
    has_vnni = instruction_set == "avx512-vnni"
    assert any("vpdpbusd" in line for line in lines) == has_vnni
    assert any("vpmaddubsw" in line and "zmm" in line for line in lines) != has_vnni
