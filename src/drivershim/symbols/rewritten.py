"""What the rewriter makes of a driver. It can be stored, and loaded again without libclang."""

from typing import Literal

import msgspec

from drivershim.register_port import AccessSite


class PollingLoop(msgspec.Struct, frozen=True):
    """A loop that reads a register. `reason` says why it is not offloaded, and is empty if it is."""

    file: str
    function: str
    line: int
    offloaded: bool
    reason: str


class AccessorCall(msgspec.Struct, frozen=True):
    """A call of a register accessor."""

    file: str
    function: str
    line: int
    kind: Literal["read", "write"]
    accessor: str


class RewrittenDriver(msgspec.Struct, frozen=True):
    sources: dict[str, str]  # the driver's units and the run time's, to be linked with a kernel
    sites: tuple[AccessSite, ...]  # indexed by their numbers
    loops: tuple[PollingLoop, ...]
    accesses: tuple[AccessorCall, ...]
