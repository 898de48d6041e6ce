"""Checks a device's request for a recording, and compiles its skeleton (the model without weights or names).

A worker does this once for each request. It restarts the GPU stack after every wrong prediction, and each of
those runs uses the same compiled program.
"""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from cloud_recorder.driver_table import explain_missing
from cloud_recorder.drivers import Driver
from cloud_recorder.ipc.fork_protocol import Quota
from gpushim.messages import PROTOCOL_VERSION, Hello
from gpushim.modes import MAX_INJECTED_MISPREDICTIONS, MODES, RecordingMode
from gpuspec.pagetables import ADDRESS_MASK, PAGE_SIZE
from gpuspec.skus import SKUS, Sku
from gpustack import skeleton
from gpustack.command_buffers import Chains
from gpustack.compiler import compile_skeleton
from gpustack.program import Program

_COMPILER_LIMITS = Quota(skeleton.MAX_BYTES, skeleton.MAX_NODES, skeleton.MAX_MEMORY)


class BadRequest(Exception):
    """The recorder cannot do what the device asks."""


class CompiledRequest(NamedTuple):
    """A request that has passed its checks, with all that a dry run needs."""

    device: str  # the id that TLS has authenticated
    hello: Hello
    sku: Sku
    mode: RecordingMode
    program: Program
    chains: Chains
    skeleton_hash: str
    input_spec: bytes


def compile_request(
    device: str, hello: Hello, drivers: Mapping[str, Driver], quota: Quota = _COMPILER_LIMITS
) -> CompiledRequest:
    """Checks and compiles the request in `hello`, or raises BadRequest. `drivers` are those on offer."""
    _check_hello(hello, drivers)
    request = hello.request
    sku = SKUS[hello.sku]
    try:
        _check_quota("bytes of skeleton", len(request.skeleton), quota.skeleton_bytes)
        decoded = skeleton.decode(request.skeleton)
        _check_quota("nodes", len(decoded.nodes), quota.nodes)
        program = compile_skeleton(decoded, sku.gpu_id, sku.cores)
        _check_quota("bytes of tensors", sum(program.region_sizes.values()), quota.gpu_memory)
    except skeleton.SkeletonError as error:
        raise BadRequest(f"the recorder cannot compile the model: {error}") from None
    digest = hashlib.sha256(request.skeleton).hexdigest()
    chains = Chains.of(program, request.chain)
    return CompiledRequest(
        device, hello, sku, MODES[request.mode], program, chains, digest, decoded.input_spec
    )


def _check_hello(hello: Hello, drivers: Mapping[str, Driver]) -> None:
    request = hello.request
    if not 1 <= hello.protocol <= PROTOCOL_VERSION:
        raise BadRequest(
            f"the recorder speaks protocol {PROTOCOL_VERSION} and the device {hello.protocol}; "
            "upgrade the older one"
        )
    if request.driver not in drivers:
        raise BadRequest(explain_missing(request.driver, drivers))
    for noun, name, offered in (("GPU", hello.sku, SKUS), ("mode", request.mode, MODES)):
        if name not in offered:
            raise BadRequest(f"the recorder has no {noun} {name[:40]!r}; it offers {', '.join(offered)}")
    if hello.sku not in (supported := drivers[request.driver].device_trees):
        raise BadRequest(
            f"the driver {request.driver} has no device tree for a {hello.sku}, only for "
            f"{', '.join(supported)}; choose another --driver"
        )
    if request.chain < 0:
        raise BadRequest("the number of jobs in each submission (--chain) is out of range; give 0 or more")
    if not 0 <= request.injected_mispredictions <= MAX_INJECTED_MISPREDICTIONS:
        raise BadRequest(
            f"the number of mispredictions to inject is out of range; give 0 to {MAX_INJECTED_MISPREDICTIONS}"
        )
    base, size = hello.memory_base, hello.memory_size
    aligned = base % PAGE_SIZE == 0 and size % PAGE_SIZE == 0
    if not (aligned and size > 0 and 0 < base <= ADDRESS_MASK - size):
        raise BadRequest(f"the recorder cannot use {size} bytes of GPU memory at {base:#x}")


def _check_quota(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        advice = "record a smaller model, or ask its operator"
        raise BadRequest(f"the model has {amount:,} {what}, and the recorder's limit is {limit:,}; {advice}")
