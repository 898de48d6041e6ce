"""A device's request, checked and compiled. It is done once, however often the stack has to restart."""

import hashlib
from collections.abc import Collection
from typing import NamedTuple

from cloud_recorder.driver_table import explain_missing
from gpushim.messages import DEFAULT_DRIVER, PROTOCOL_VERSION, Hello
from gpushim.modes import MAX_INJECTED_MISPREDICTIONS, MODES, RecordingMode
from gpuspec.pagetables import ADDRESS_MASK, PAGE_SIZE
from gpuspec.skus import SKUS, Sku
from gpustack import skeleton
from gpustack.command_buffers import Chains
from gpustack.compiler import compile_skeleton
from gpustack.program import Program

MAX_MEMORY_SIZE = 16 << 30


class BadRequest(Exception):
    """The recorder cannot do what the device asks."""


class Quota(NamedTuple):
    """The operator's limits on a model, within the compiler's own."""

    skeleton_bytes: int = skeleton.MAX_BYTES
    nodes: int = skeleton.MAX_NODES
    gpu_memory: int = skeleton.MAX_MEMORY


class CompiledRequest(NamedTuple):
    device: str
    hello: Hello
    sku: Sku
    mode: RecordingMode
    program: Program
    chains: Chains
    skeleton_hash: str
    input_spec: bytes


_COMPILERS_OWN = Quota()


def accept(
    device: str, hello: Hello, quota: Quota = _COMPILERS_OWN, drivers: Collection[str] = (DEFAULT_DRIVER,)
) -> CompiledRequest:
    request = hello.request
    if hello.protocol != PROTOCOL_VERSION:
        raise BadRequest(
            f"the recorder speaks protocol {PROTOCOL_VERSION} and the device {hello.protocol}; "
            "upgrade the older one"
        )
    if request.driver not in drivers and (reason := explain_missing(request.driver)):
        raise BadRequest(reason)
    for noun, name, offered in (
        ("GPU", hello.sku, SKUS),
        ("mode", request.mode, MODES),
        ("driver", request.driver, drivers),
    ):
        if name not in offered:
            raise BadRequest(f"the recorder has no {noun} {name[:40]!r}; it offers {', '.join(offered)}")
    if request.chain < 0 or not 0 <= request.injected_mispredictions <= MAX_INJECTED_MISPREDICTIONS:
        raise BadRequest("the length of a chain or the number of mispredictions to inject is out of range")
    base, size = hello.memory_base, hello.memory_size
    if (base | size) % PAGE_SIZE or not (0 < size <= MAX_MEMORY_SIZE and 0 < base <= ADDRESS_MASK - size):
        raise BadRequest(f"the recorder cannot use {size} bytes of GPU memory at {base:#x}")

    sku = SKUS[hello.sku]
    try:
        _within("bytes of skeleton", len(request.skeleton), quota.skeleton_bytes)
        decoded = skeleton.decode(request.skeleton)
        _within("nodes", len(decoded.nodes), quota.nodes)
        program = compile_skeleton(decoded, sku.gpu_id, sku.cores)
        _within("bytes of tensors", sum(program.region_sizes.values()), quota.gpu_memory)
    except skeleton.SkeletonError as error:
        raise BadRequest(f"the recorder cannot compile the model: {error}") from None
    digest = hashlib.sha256(request.skeleton).hexdigest()
    chains = Chains.of(program, request.chain)
    return CompiledRequest(
        device, hello, sku, MODES[request.mode], program, chains, digest, decoded.input_spec
    )


def _within(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        way_out = "record a smaller model, or ask its operator"
        raise BadRequest(f"the model has {amount:,} {what}, and the recorder's limit is {limit:,}; {way_out}")
