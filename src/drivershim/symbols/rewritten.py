"""Defines the rewriter's result: the new C sources, and what it found in the driver.

The result can be stored, and loaded again without libclang. The recorder builds the sources, and `grt
instrument` reports the findings.
"""

from typing import Literal

import msgspec

from drivershim.register_port import AccessSite


class PollingLoop(msgspec.Struct, frozen=True, omit_defaults=True):
    """A loop that reads a register.

    An *offloaded* loop is sent to the device whole. `reason` says why this one is not, and is empty if it is.
    A loop that calls its function's parameter has a verdict for each `callback` that the driver passes.
    """

    file: str
    function: str
    line: int
    offloaded: bool
    reason: str
    callback: str = ""


class AccessorCall(msgspec.Struct, frozen=True):
    """A call of a register accessor, such as `readl`."""

    file: str
    function: str
    line: int
    kind: Literal["read", "write"]
    accessor: str
    bits: int = 32


class PassedOver(msgspec.Struct, frozen=True):
    """A function that is kept as it is written. `reason` is what stands at this file and line."""

    file: str
    function: str
    line: int
    reason: str


class RewrittenDriver(msgspec.Struct, frozen=True):
    """A driver's rewritten sources, with the sites, loops and register accesses found in it."""

    sources: dict[str, str]  # the driver's units and the run time's, to be linked with a kernel
    sites: tuple[AccessSite, ...]  # indexed by their numbers
    loops: tuple[PollingLoop, ...]
    accesses: tuple[AccessorCall, ...]
    passed_over: tuple[PassedOver, ...] = ()
