"""The checks of the cpu engine's C. As a script, it runs them on the library that it is given."""

import os
import sys

from simgpu.engine.cpu import Batch, CpuEngine
from simgpu.engine.cpu.abi import Kind
from support.random_shaders import FAMILIES, LARGE, cases, check, check_mutants, prepared

IN_C = {
    "depthwise convolution": Kind.WINDOW,
    "wide convolution": Kind.CORRELATION,
    "window": Kind.WINDOW,
    **dict.fromkeys(("packed convolution", "winograd 2", "winograd 4"), Kind.CONVOLUTION),
    **{family: Kind.PRODUCT for family in FAMILIES if family.endswith("product")},
    "packing": Kind.PACKING,
    "reduction": Kind.REDUCTION,
    "program": Kind.ELEMENTWISE,
}


def check_c(engine, family, count):
    """Many of the cases must reach the C, or numpy would only be compared with itself."""
    kernels = [check(engine, case) for case in cases(family, count)]
    jobs = [kernel.plans[0].job for kernel in kernels if isinstance(kernel, Batch)]
    if family in IN_C:
        assert sum(job.kind == IN_C[family] for job in jobs) >= len(kernels) / 5, family
    if IN_C.get(family) in (Kind.WINDOW, Kind.CONVOLUTION, Kind.PRODUCT):
        assert {bool(job.tail.shortcut.applies) for job in jobs} == {False, True}, family


def check_all(engine):
    for family in IN_C:
        check_c(engine, family, 30)
        check_mutants(engine, family, 3)
        for case in cases(family, 1, LARGE):
            check(engine, case)
    for case in cases("operation"):
        if isinstance(prepared(engine, case)[0], Batch):
            check(engine, case)


def overrun(engine):
    """Runs a plan whose output lacks its last element, which `prepare` would refuse."""
    for case in cases("packed convolution", 60):
        kernel, memory = prepared(engine, case)
        if isinstance(kernel, Batch) and case.shader.output.dtype == "float32" and len(memory[-1]) > 4:
            short = memory[-1][:-4].copy()
            kernel.plans[0].job.tail.output.data += short.ctypes.data - memory[-1].ctypes.data
            return kernel()
    raise LookupError("no case reached the C")


if __name__ == "__main__":
    library, task = sys.argv[1:]
    {"check": check_all, "overrun": overrun}[task](CpuEngine(os.fsencode(library), 3))
