"""Rewrites a C driver so that its register reads yield symbols, and its simple polling loops can be
offloaded.

This is sections 4.1 and 4.3 of "Safe and Practical GPU Computation in TrustZone". The recorder and `grt
instrument` call `rewrite`. It parses each *unit* (a preprocessed C file), finds the polling loops, and emits
new function bodies that call the run time in `drivershim.symbols`.

Types, layouts and signatures stay as they are. Each integer becomes a *pair* of a value and a *tag*, and the
tag names the expression that the integer stands for while its value is not known.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import TypeVar

from drivershim.rewriter.driver_index import DriverIndex
from drivershim.rewriter.emit_statements import rewrite_body
from drivershim.rewriter.kernel_api import LINUX, KernelApi
from drivershim.rewriter.parse import parse
from drivershim.rewriter.polling_loops import find_loops
from drivershim.rewriter.source import PreprocessedUnit, RewriteError
from drivershim.rewriter.syntax_tree import MAX_NESTING, Function
from drivershim.symbols.rewritten import PollingLoop, RewrittenDriver
from drivershim.symbols.sources import driver_header, runtime_sources

__all__ = ["LINUX", "KernelApi", "RewriteError", "rewrite"]

_FRAMES_PER_LEVEL = 10
_Finding = TypeVar("_Finding")


def rewrite(units: Mapping[str, str], api: KernelApi = LINUX) -> RewrittenDriver:
    """Returns the rewritten driver. Raises `RewriteError` at C that cannot be rewritten.

    `units` maps the name of each of the driver's C files to its preprocessed text.
    """
    usual_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(usual_limit + _FRAMES_PER_LEVEL * MAX_NESTING)
    try:
        return _rewrite(units, api)
    finally:
        sys.setrecursionlimit(usual_limit)


def _rewrite(units: Mapping[str, str], api: KernelApi) -> RewrittenDriver:
    sources = sorted(
        (PreprocessedUnit(name, text) for name, text in units.items()), key=lambda source: source.name
    )
    driver = DriverIndex({source: parse(source, api) for source in sources}, api)
    texts = runtime_sources()
    loops: list[list[PollingLoop]] = []
    for source in sources:
        if source.unit_name in texts:
            raise RewriteError(source.name, 1, "another unit has this name: rename one of the files")
        loops.append([])
        texts[source.unit_name] = _rewrite_unit(driver, source, loops[-1])
    # What is in a header is found once in each unit that uses it.
    return RewrittenDriver(
        texts, tuple(driver.sites), _merge_findings(loops), _merge_findings(map(driver.accesses_in, sources))
    )


def _merge_findings(units: Iterable[list[_Finding]]) -> tuple[_Finding, ...]:
    """Joins the findings of all units, and drops those that an earlier unit has too.

    Equal findings within one unit are all kept: they are different ones on the same line.
    """
    found: list[_Finding] = []
    for unit in units:
        known = set(found)
        found += [finding for finding in unit if finding not in known]
    return tuple(found)


def _rewrite_unit(driver: DriverIndex, source: PreprocessedUnit, loops: list[PollingLoop]) -> str:
    """Returns the unit's new text, and appends its polling loops to `loops`."""
    functions = driver.functions_in(source)
    bodies = [
        (function.body.start, function.body.end, _rewrite_function(driver, function, loops))
        for function in functions
    ]
    text = driver_header() + source.spliced(0, len(source.text), bodies)
    if functions:
        entries = ", ".join(f"{{ {function.name}, {driver.numbers[function]} }}" for function in functions)
        text += (
            '\nstatic struct grt_function grt_functions_here[] __attribute__((section("grt_functions"), '
            f"used, aligned(16))) = {{ {entries} }};\n"
        )
    return PreprocessedUnit.decode(text)


def _rewrite_function(driver: DriverIndex, function: Function, loops: list[PollingLoop]) -> str:
    found, polls = find_loops(driver, function)
    loops += found
    return rewrite_body(driver, function, polls)
