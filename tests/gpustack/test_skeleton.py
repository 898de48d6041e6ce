"""The cloud takes skeletons from anyone: each must compile to sound jobs, or be refused."""

import contextlib
import random

import pytest
from msgspec.structs import replace

from gpustack import skeleton
from gpustack.compiler import compile_skeleton
from gpustack.compiler.operators import OPERATORS
from gpustack.skeleton import Node, Skeleton, SkeletonError, Structural, TensorSlot
from grt.model import Model
from support.networks import run_job, small_network

RELU = Node("Relu", (0,), 1, {})
GOOD = Skeleton(b"", 17, (TensorSlot("float32", (2, 3)),), (), (RELU,), (1,))
HUGE = TensorSlot("float32", (75 << 30,))  # 300 GiB


def test_a_skeleton_survives_encoding():
    assert skeleton.decode(skeleton.encode(GOOD)) == GOOD


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a valid skeleton"),
        (b"SKL\x63" + skeleton.encode(GOOD)[4:], "version 99"),
        (skeleton.encode(GOOD)[:-1], "malformed"),
        (skeleton.encode(GOOD) + b"\0", "malformed"),
        (skeleton.encode(GOOD)[:4] + b"\x91" * 100_000, "malformed"),
        (bytes(skeleton.MAX_BYTES + 1), "limit"),
    ],
    ids=["empty", "newer", "short", "long", "nested", "huge"],
)
def test_bad_bytes_are_refused(data, cause):
    with pytest.raises(SkeletonError, match=cause):
        skeleton.decode(data)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"opset": 8}, "opset 8"),
        ({"opset": 99}, "opset 99"),
        ({"nodes": (Node("Relu", (0,), 1, {}, 0),)}, "opset 0"),
        ({"outputs": (2,)}, "names no tensor"),
        ({"outputs": (-1,)}, "names no tensor"),
        ({"inputs": (TensorSlot("complex64", (1,)),)}, "complex64"),
        ({"inputs": (TensorSlot("float32", (-1,)),)}, "negative"),
        ({"inputs": (TensorSlot("float32", (1,) * 13),)}, "13 axes"),
        ({"inputs": (TensorSlot("float32", (0, 2**62)),)}, "limit"),
        ({"weights": (HUGE,) * 4}, "GPU memory"),
        ({"inputs": (HUGE,), "outputs": (1, 1, 1)}, "GPU memory"),
        ({"nodes": (RELU,) * (skeleton.MAX_NODES + 1)}, "nodes"),
        ({"nodes": (Node("Relu", (1,), 1, {}),)}, "nothing before it"),
        ({"nodes": (Node("Relu", (0,), 2, {}),)}, "output 1"),
        ({"nodes": (Node("Relu", (0, 0), 1, {}),)}, "input 1"),
        ({"nodes": (Node("Unheard", (0,), 1, {}),)}, r"node 0 \(Unheard\)"),
        ({"nodes": (Node("Reshape", (0, 0), 1, {}),)}, "input 1"),
        ({"nodes": (Node("Relu", (Structural("float32", (), (1.0,)),), 1, {}),)}, "not structural"),
        ({"nodes": (Node("Reshape", (0, Structural("int64", (2,), (6,))), 1, {}),)}, "does not fill"),
        ({"nodes": (Node("Concat", (0,) * 4096, 1, {"axis": 0}),) * 50}, "kernels"),
    ],
)
def test_a_bad_skeleton_is_refused(change, cause):
    with pytest.raises(SkeletonError, match=cause):
        compile_skeleton(replace(GOOD, **change), 0, 1)


def test_a_skeleton_with_a_byte_changed_compiles_or_is_refused():
    original, rng, compiled = Model.load(small_network(0)).split().skeleton, random.Random(0), 0
    for _ in range(3000):
        data = bytearray(original)
        data[rng.randrange(len(data))] = rng.randrange(256)
        with contextlib.suppress(SkeletonError):
            compile_skeleton(skeleton.decode(bytes(data)), 0, 1)
            compiled += 1
    assert 0 < compiled < 1500


def random_node(rng):
    """Near enough to valid that some of each operator's nodes compile."""

    def numbers():
        return tuple(rng.choices([1, 1, 1, 2, 2, 0, -1, 3, 2**63 - 1], k=rng.choice([0, 1, 1, 1, 2])))

    op = rng.choice(sorted(OPERATORS))
    inputs = []
    for position in range(rng.choice([1, 1, 2, 2, 3, 5])):
        items = numbers()
        structural = position in OPERATORS[op].structural
        inputs.append(Structural("int64", (len(items),), items) if structural else rng.randrange(3))
    lists = ["kernel_shape", "strides", "pads", "dilations", "axes", "perm"]
    singles = ["axis", "to", "size", "group", "keepdims", "ceil_mode", "transB", "alpha"]
    names = rng.sample(lists + singles, rng.choice([0, 0, 1, 1, 2]))
    return Node(op, tuple(inputs), 1, {n: numbers() if n in lists else rng.randint(-1, 3) for n in names})


def test_whatever_compiles_runs_without_a_fault():
    rng, ran = random.Random(0), set()
    for _ in range(20_000):
        dtypes = rng.choices(["float32", "float32", "float32", "float16", "int64", "uint8", "bool"], k=2)
        slots = tuple(
            TensorSlot(dtype, tuple(rng.choices([0, 1, 2, 2, 2], k=rng.randrange(4))))
            for dtype in (dtypes[0], *dtypes)
        )
        node = random_node(rng)
        try:
            program = compile_skeleton(
                Skeleton(b"", rng.choice(skeleton.OPSETS), slots, (), (node,), (3,)), 0, 1
            )
        except SkeletonError:
            continue
        for job in program.setup_jobs + program.jobs:
            run_job(job, [memoryview(bytearray(place.size)) for place in job.buffers])
        ran.add(node.op)
    assert len(ran) > 0.7 * len(OPERATORS)
