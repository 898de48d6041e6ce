"""The checks of the cpu engine's C. As a script, it runs them on the library that it is given."""

import os
import sys

from simgpu.engine.cpu import CpuEngine, JobBatch
from simgpu.engine.cpu.abi import CKind
from support.random_shaders import FAMILIES, LARGE, cases, check, check_mutants, prepared
from support.varying_shaders import check_formulas, check_tables

IN_C = {
    "depthwise convolution": CKind.WINDOW,
    "wide convolution": CKind.CORRELATION,
    "window": CKind.WINDOW,
    **dict.fromkeys(("packed convolution", "winograd 2", "winograd 4"), CKind.CONVOLUTION),
    **{family: CKind.PRODUCT for family in FAMILIES if family.endswith("product")},
    "packing": CKind.PACKING,
    "reduction": CKind.REDUCTION,
    "lookup": CKind.LOOKUP,
    "recurrence": CKind.RECURRENCE,
    "integer multiplication": CKind.INTEGER_PRODUCT,
    "block multiplication": CKind.BLOCK_PRODUCT,
    "transposed block multiplication": CKind.TRANSPOSED_BLOCK_PRODUCT,
    "block lookup": CKind.BLOCK_LOOKUP,
    "attention": CKind.ATTENTION,
    "sample": CKind.SAMPLE,
    "cache update": CKind.SCATTER,
    "program": CKind.ELEMENTWISE,
}


def check_c(engine, family, count):
    """Many of the cases must reach the C, or numpy would only be compared with itself."""
    kernels = [check(engine, case) for case in cases(family, count)]
    jobs = [kernel.plans[0].job for kernel in kernels if isinstance(kernel, JobBatch)]
    if family in IN_C:
        assert sum(job.kind == IN_C[family] for job in jobs) >= len(kernels) / 5, family
    if IN_C.get(family) in (CKind.WINDOW, CKind.CONVOLUTION, CKind.PRODUCT):
        assert {bool(job.epilogue.fast_path.applies) for job in jobs} == {False, True}, family


def check_all(engine):
    for family in IN_C:
        check_c(engine, family, 30)
        check_mutants(engine, family, 3)
        check_tables(engine, family, 3)
        check_formulas(engine, family, 1)
        for case in cases(family, 1, LARGE):
            check(engine, case)
    for case in cases("operation"):
        if isinstance(prepared(engine, case)[0], JobBatch):
            check(engine, case)


def overrun(engine):
    """Runs a plan whose output lacks its last element, which `prepare` would refuse."""
    for case in cases("packed convolution", 60):
        kernel, memory = prepared(engine, case)
        if isinstance(kernel, JobBatch) and case.shader.output.dtype == "float32" and len(memory[-1]) > 4:
            short = memory[-1][:-4].copy()
            kernel.plans[0].job.epilogue.output.data += short.ctypes.data - memory[-1].ctypes.data
            return kernel()
    raise LookupError("no case reached the C")


if __name__ == "__main__":
    library, task = sys.argv[1:]
    {"check": check_all, "overrun": overrun}[task](CpuEngine(os.fsencode(library), 3))
