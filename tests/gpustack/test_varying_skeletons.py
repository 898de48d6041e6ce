"""Skeletons whose sizes vary come from anyone too: each must compile to sound jobs, or be refused."""

import random

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from gpuspec import shader_code
from gpuspec.sizes import Cell, minimum, size_in
from gpustack import skeleton
from gpustack.compiler import compile_skeleton
from gpustack.compiler.operators import OPERATORS
from gpustack.compiler.table import OWN_OPERATORS
from gpustack.skeleton import CellRange, Node, Skeleton, SkeletonError, Structural, TensorSlot
from grt.errors import InputError
from grt.model import Model
from replayer.sizes import CheckFailed, Sizes
from support.hostile import altered
from support.networks import run_job
from support.random_formulas import random_formulas
from support.random_shaders import ROUNDS, SEED
from support.ranged_model import ranged_model, ranged_split

CELLS = (Cell(6, 0, 4), Cell(7, 2, 3), Cell(8, 0, 1))
N, M, TAKEN = map(size_in, CELLS)
INPUTS = (TensorSlot("float32", (N, M)), TensorSlot("int64", ()))
DEFINE = Node("DefineSize", (1,), 1, {})
GOOD = Skeleton(b"", 17, INPUTS, (), (DEFINE,), (0,), cells=skeleton.ranges_of(CELLS))


def sizes(*items, dtype="int64"):
    return Structural(dtype, (len(items),), items)


def then(op, *inputs, **attributes):
    return {"nodes": (DEFINE, Node(op, inputs, 1, attributes)), "outputs": (3,)}


def as_recorder(data):
    """Returns the program, or raises SkeletonError."""
    return compile_skeleton(skeleton.decode(data), 0, 1)


def run(program, rng=None):
    """Runs on zeros, as a dry run does. With `rng`, the table holds some sizes within the inputs' ranges."""
    regions = {region: np.zeros(size, np.uint8) for region, size in program.region_sizes.items()}

    def memory(place):
        return regions[place.region][place.offset : place.offset + place.size].data

    table = None
    if rng and program.size_table:
        place, layout = program.size_table
        assert layout.is_consistent()
        table = Sizes(
            layout, lambda: memory(place), [np.prod(t.shape) for t in program.inputs + program.outputs]
        )
        values = {-cell: rng.randint(*ends) for cell, ends in enumerate(layout.input_ranges, 6)}
        table.set_input_shapes(
            {n: tuple(map(values.get, axes, axes)) for n, axes in enumerate(layout.inputs)}
        )
        table.begin_run()
    for job in program.setup_jobs + program.jobs:
        assert len(job.code) <= shader_code.MAX_SIZE
        run_job(job, list(map(memory, job.buffers)))
    if table:
        try:
            table.end_run()
        except CheckFailed:
            return


def test_a_skeleton_with_cells_survives_encoding():
    data = skeleton.encode(GOOD)
    assert (data[:4], skeleton.decode(data)) == (b"SKL\2", GOOD)
    run(as_recorder(data))


def long_formula():
    """It has 3,000 operations."""
    parts = (sum(minimum(N * (1 << 30), 1000 * a + b) for b in range(1, 101)) for a in range(30))
    return sum(minimum(part, M) for part in parts)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"cells": GOOD.cells[:1]}, "not defined"),
        ({"cells": GOOD.cells[:2]}, "a cell with a range"),
        ({"cells": (*GOOD.cells[:2], CellRange(1, 0))}, "range"),
        ({"cells": (*GOOD.cells[:2], CellRange(0, 1 << 41))}, "range"),
        ({"cells": (*GOOD.cells[:2], CellRange(-1, 1, 5))}, "pool"),
        ({"cells": (CellRange(-1, 4), *GOOD.cells[1:])}, "a number or a range"),
        ({"inputs": (TensorSlot("float32", (N + 1, M)), INPUTS[1])}, "a number or a range"),
        ({"inputs": (TensorSlot("float32", (M, N)), INPUTS[1])}, "a number or a range"),
        ({"nodes": (Node("DefineSize", (0,), 1, {}),)}, "int64 scalar"),
        ({"nodes": (Node("DefineSize", (N,), 1, {}),)}, "nothing before it"),
        ({"nodes": (Node("DefineSize", (sizes(1),), 1, {}),)}, "one input"),
        ({"nodes": (Node("Sizes", (sizes(TAKEN),), 1, {}),)}, "before that is defined"),
        ({"branches": (8,)}, "branch is not defined"),
        ({"branches": (0, 0)}, "every node's branch"),
        (then("Relu", 0) | {"branches": (0, 6)}, "branch is not defined"),
        (then("Relu", 0) | {"branches": (0, -1)}, "branch is not defined"),
        (then("Merge", sizes(N, TAKEN), 0, 0), "branch"),
        (then("Merge", sizes(1, 0), 0, 0), "two branches"),
        (then("Merge", sizes(TAKEN + N, TAKEN), 0, 0), "two branches"),
        (then("Merge", sizes(TAKEN, TAKEN), 0, 1), "shapes"),
        (then("Require", sizes(N, 1)), "two limits"),
        (then("Sizes", sizes()), "at least one"),
        (then("Sizes", sizes(N, dtype="float32")), "float32"),
        (then("Sizes", sizes(0.5)), "integers"),
        (then("RandomDraw", sizes(-1), normal=0, stream=0), "negative"),
        (then("Unsqueeze", 0, sizes(N)), "varies"),
        (then("Expand", 1, sizes(N * (1 << 40))), "limit"),
        ({"entries": ((0,),)}, "stages"),
    ],
)
def test_a_bad_skeleton_is_refused(change, cause):
    data = b"SKL\2" + msgspec.msgpack.encode(skeleton.take_out(replace(GOOD, **change)))
    with pytest.raises(SkeletonError, match=cause):
        as_recorder(data)


def test_version_1_has_no_cells():
    fixed = replace(GOOD, inputs=(INPUTS[1], INPUTS[1]))
    with pytest.raises(SkeletonError, match="version"):
        as_recorder(b"SKL\1" + msgspec.msgpack.encode(fixed))


def test_a_formula_that_no_shader_has_room_for_is_refused():
    with pytest.raises(SkeletonError, match="too long"):
        as_recorder(skeleton.encode(replace(GOOD, **then("Sizes", sizes(long_formula())))))


def test_the_work_on_formulas_is_limited(monkeypatch):
    monkeypatch.setattr("gpustack.compiler._MAX_WORK_ON_SIZES", 100)
    with pytest.raises(SkeletonError, match="too complicated"):
        as_recorder(ranged_split().skeleton)


def test_an_altered_skeleton_is_refused_or_gets_through_its_dry_run():
    honest, compiled = ranged_split().skeleton, 0
    for number in range(200 * ROUNDS):
        rng = random.Random(f"{SEED}#{number}")
        try:
            program = as_recorder(honest[:4] + altered(honest[4:], rng, rng.randint(1, 2)))
        except SkeletonError:
            continue
        if sum(program.region_sizes.values()) < 1 << 24:
            run(program)
            compiled += 1
    assert 10 * ROUNDS < compiled < 100 * ROUNDS


def test_an_altered_input_spec_is_refused_or_split():
    model, honest, made = Model.load(ranged_model()), skeleton.decode(ranged_split().skeleton).input_spec, 0
    assert model.split_as(honest).skeleton == ranged_split().skeleton
    for number in range(200 * ROUNDS):
        rng = random.Random(f"{SEED}#{number}")
        try:
            model.split_as(honest[:4] + altered(honest[4:], rng, 1))
        except InputError:
            continue
        made += 1
    assert 0 < made < 100 * ROUNDS


def random_node(rng):
    """Near enough to valid that most operators compile at times, with formulas wherever they can be."""
    numbers = (0, 1, 1, 2, -1, 3, 1 << 62) if rng.random() < 0.2 else (0, 1, 2, -1)
    formulas = [size for size, _ in random_formulas(rng, CELLS, 3, numbers)]
    table = OWN_OPERATORS if rng.random() < 0.15 else OPERATORS
    op = rng.choice(sorted(table))
    inputs = []
    for position in range(rng.choice([1, 1, 2, 2, 3, 5, 6])):
        items = [rng.choice(rng.choice((formulas, numbers))) for _ in range(rng.choice([1, 1, 2, 3]))]
        inputs.append(sizes(*items) if position in table[op].structural else rng.choice((0, 0, 2, 3)))
    lists = {
        name: (rng.randint(0, 2),) * rng.randint(1, 2) for name in ("kernel_shape", "pads", "axes", "seed")
    }
    singles = {name: rng.randint(0, 2) for name in ("axis", "to", "keepdims", "normal", "stream")}
    return Node(
        op, tuple(inputs), 1, dict(rng.sample([*(lists | singles).items()], rng.choice([0, 0, 1, 2])))
    )


def test_whatever_compiles_runs_without_a_fault():
    ran = set()
    for number in range(2500 * ROUNDS):
        rng = random.Random(f"{SEED}#{number}")
        others = tuple(
            TensorSlot(dtype, tuple(rng.choices([N, M, N, M, 1, 2], k=rng.randrange(5))))
            for dtype in rng.choices(["float32", "float32", "float32", "int64", "bool"], k=2)
        )
        node = random_node(rng)
        nodes = (DEFINE, replace(node, inputs=(rng.choice((2, *node.inputs[:1] * 2)), *node.inputs[1:])))
        hostile = replace(
            GOOD, opset=rng.choice(skeleton.OPSETS), inputs=INPUTS + others, nodes=nodes, outputs=(5,)
        )
        try:
            try:
                program = compile_skeleton(hostile, 0, 1)
            except SkeletonError:
                continue
            if sum(program.region_sizes.values()) < 1 << 24:
                run(program)
                run(program, rng)
        except Exception as error:
            error.add_note(f"{number}: {hostile}")
            raise
        ran.add(node.op)
    assert len(ran) > 0.4 * len(OPERATORS)
