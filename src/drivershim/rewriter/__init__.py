"""Rewrites a C driver so that its register reads yield symbols, and its simple polling loops move as one.

See sections 4.1 and 4.3 of "Safe and Practical GPU Computation in TrustZone". Types, layouts and
signatures stay as they are: a tag travels beside each integer, and names the expression that it stands for.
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
    """`units` maps the name of each of the driver's C files to its preprocessed text."""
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
    program = DriverIndex({source: parse(source, api) for source in sources}, api)
    texts = runtime_sources()
    loops: list[list[PollingLoop]] = []
    for source in sources:
        if source.unit_name in texts:
            raise RewriteError(source.name, 1, "another unit has this name: rename one")
        loops.append([])
        texts[source.unit_name] = _rewrite_unit(program, source, loops[-1])
    # What is in a header is found once in each unit that uses it.
    return RewrittenDriver(
        texts, tuple(program.sites), _once_each(loops), _once_each(map(program.accesses_in, sources))
    )


def _once_each(units: Iterable[list[_Finding]]) -> tuple[_Finding, ...]:
    """Equal findings within one unit are different ones, on the same line."""
    found: list[_Finding] = []
    for unit in units:
        known = set(found)
        found += [each for each in unit if each not in known]
    return tuple(found)


def _rewrite_unit(program: DriverIndex, source: PreprocessedUnit, loops: list[PollingLoop]) -> str:
    functions = program.functions_in(source)
    bodies = [
        (function.body.start, function.body.end, _rewrite_function(program, function, loops))
        for function in functions
    ]
    text = driver_header() + source.spliced(0, len(source.text), bodies)
    if functions:
        entries = ", ".join(f"{{ {function.name}, {program.numbers[function]} }}" for function in functions)
        text += (
            '\nstatic struct grt_function grt_functions_here[] __attribute__((section("grt_functions"), '
            f"used, aligned(16))) = {{ {entries} }};\n"
        )
    return PreprocessedUnit.decode(text)


def _rewrite_function(program: DriverIndex, function: Function, loops: list[PollingLoop]) -> str:
    found, polls = find_loops(program, function)
    loops += found
    return rewrite_body(program, function, polls)
