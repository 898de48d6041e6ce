"""Rewrites a C driver so that its register reads yield symbols, and its simple polls can be offloaded.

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
from drivershim.rewriter.emit_statements import guard_body, rewrite_body
from drivershim.rewriter.kernel_api import LINUX, KernelApi
from drivershim.rewriter.parse import parse
from drivershim.rewriter.polling_loops import find_loops
from drivershim.rewriter.source import PreprocessedUnit, RewriteError, UnitBuild, raise_together
from drivershim.rewriter.syntax_tree import MAX_NESTING, Unit, UnrewrittenFunction
from drivershim.symbols.rewritten import PassedOver, PollingLoop, RewrittenDriver
from drivershim.symbols.sources import driver_header, runtime_sources

__all__ = ["LINUX", "KernelApi", "RewriteError", "UnitBuild", "rewrite"]

_FRAMES_PER_LEVEL = 10
_Finding = TypeVar("_Finding")


def rewrite(
    units: Mapping[str, str], api: KernelApi = LINUX, builds: Mapping[str, UnitBuild] | None = None
) -> RewrittenDriver:
    """Returns the rewritten driver. Raises `RewriteError`, with all the `obstacles` that were found.

    `units` maps the name of each of the driver's C files to its preprocessed text. Under the same names,
    `builds` describes those that were not preprocessed against grt's kernel.
    """
    sources = [PreprocessedUnit(name, text, (builds or {}).get(name)) for name, text in units.items()]
    usual_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(usual_limit + _FRAMES_PER_LEVEL * MAX_NESTING)
    try:
        return _rewrite(sorted(sources, key=lambda source: source.name), api)
    finally:
        sys.setrecursionlimit(usual_limit)


def _rewrite(sources: list[PreprocessedUnit], api: KernelApi) -> RewrittenDriver:
    obstacles: list[RewriteError] = []
    units: dict[PreprocessedUnit, Unit] = {}
    for source in sources:
        try:
            units[source] = parse(source, api)
        except RewriteError as obstacle:
            obstacles.append(obstacle)
    driver = DriverIndex(units, api)
    texts = runtime_sources()
    loops: list[list[PollingLoop]] = []
    for source, unit in units.items():
        if source.unit_name in texts:
            cause = "another unit has this name: rename one of the files"
            obstacles.append(RewriteError(source.name, 1, cause))
        loops.append([])
        texts[source.unit_name] = _rewrite_unit(driver, source, unit, loops[-1], obstacles)
    raise_together(obstacles)
    # What is in a header is found once in each unit that uses it.
    return RewrittenDriver(
        texts,
        tuple(driver.sites),
        _merge_findings(loops),
        _merge_findings(map(driver.accesses_in, sources)),
        _merge_findings(list(map(_passed_over, unit.unrewritten)) for unit in units.values()),
    )


def _passed_over(function: UnrewrittenFunction) -> PassedOver:
    obstacle = function.obstacle
    reason = obstacle.cause.partition(": ")[0]  # without the advice, since nothing need be done
    return PassedOver(obstacle.file, PreprocessedUnit.decode(function.name), obstacle.line, reason)


def _merge_findings(units: Iterable[list[_Finding]]) -> tuple[_Finding, ...]:
    """Joins the findings of all units, and drops those that an earlier unit has too.

    Equal findings within one unit are all kept: they are different ones on the same line.
    """
    found: list[_Finding] = []
    for unit in units:
        known = set(found)
        found += [finding for finding in unit if finding not in known]
    return tuple(found)


def _rewrite_unit(
    driver: DriverIndex,
    source: PreprocessedUnit,
    unit: Unit,
    loops: list[PollingLoop],
    obstacles: list[RewriteError],
) -> str:
    """Returns the unit's new text, and appends its polling loops and its obstacles to those lists."""
    edits: list[tuple[int, int, str]] = []
    for function in unit.functions:
        found, polls = find_loops(driver, function)
        loops += found
        try:
            edits.append((function.body.start, function.body.end, rewrite_body(driver, function, polls)))
        except RewriteError as obstacle:
            obstacles.append(obstacle)
        if polls:  # a function that calls setjmp cannot be inlined
            edits += [(*span, "__unused__") for span in function.always_inline]
    edits += [(*kept.body, guard_body(driver, source, kept)) for kept in unit.unrewritten if kept.needs_guard]
    text = driver_header() + source.spliced(source.own_start, len(source.text), sorted(set(edits)))
    if unit.functions:
        entries = ", ".join(f"{{ {each.name}, {driver.numbers[each]} }}" for each in unit.functions)
        text += (
            '\nstatic struct grt_function grt_functions_here[] __attribute__((section("grt_functions"), '
            f"used, aligned(16))) = {{ {entries} }};\n"
        )
    return PreprocessedUnit.decode(text)
