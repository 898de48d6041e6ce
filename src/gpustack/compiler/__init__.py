"""Compiles a skeleton (a model without weights or names) to a program of jobs for one GPU.

There are four passes. `lowering` turns each ONNX node into the intermediate representation of `ir`, `fusion`
merges elementwise work into fewer jobs, `emit` writes each job's shader, and `memory_plan` gives each buffer
its place in GPU memory.
"""

import contextlib
from collections import Counter
from collections.abc import Sequence
from functools import partial

from gpuspec import shader_code, shaders, work_limit
from gpuspec.sizes import SizeVaries, varies
from gpustack import program
from gpustack.compiler.assumptions import ALWAYS
from gpustack.compiler.call import Argument
from gpustack.compiler.emit import UnplacedJob, schedule, split_off_setup
from gpustack.compiler.ir import SIZE_TABLE, Buffer, Tensor, copy, placeholder
from gpustack.compiler.lowering import DEFINE_SIZE, Lowerer
from gpustack.compiler.memory_plan import MemoryPlan
from gpustack.compiler.size_jobs import SizeJobs, require_fixed_interface
from gpustack.program import GpuJob, PlacedTable, Program, Region
from gpustack.skeleton import NeedsFixedSize, Skeleton, SkeletonError, SkeletonTooLarge, check, check_memory

__all__ = ["compile_skeleton", "lower_skeleton"]

_MAX_WORK_ON_SIZES = 40_000_000  # see `gpuspec.work_limit`


def compile_skeleton(skeleton: Skeleton, gpu_id: int, cores: int) -> Program:
    """Returns the program for a GPU with this id and number of cores.

    The result depends only on the arguments. Raises SkeletonError if the skeleton cannot be compiled.
    """
    check(skeleton)
    try:
        with work_limit.limited_to(_MAX_WORK_ON_SIZES):
            return _compile(skeleton, gpu_id, cores)
    except SizeVaries as error:
        raise NeedsFixedSize(str(error)) from None
    except work_limit.TooMuchWork as error:
        raise SkeletonTooLarge(f"{error}; give the inputs fixed shapes") from None


def _compile(skeleton: Skeleton, gpu_id: int, cores: int) -> Program:
    lowerer = Lowerer(skeleton.opset)
    numbered = lower_skeleton(skeleton, lowerer)
    inputs = numbered[: len(skeleton.inputs)]
    weights = numbered[len(inputs) : len(inputs) + len(skeleton.weights)]
    outputs = _give_own_buffers([numbered[output] for output in skeleton.outputs])
    results = [output.buffer for output in outputs]
    size_jobs = SizeJobs(lowerer, inputs, outputs)
    branches = lowerer.assumptions.branches if lowerer.cells else None
    setup: list[UnplacedJob] = []
    inference: list[UnplacedJob] = []
    starts = []
    schedule_here = partial(schedule, gpu_id=gpu_id, cores=cores, branches=branches)
    if skeleton.entries:
        require_fixed_interface([*inputs, *outputs])
        wanted = [[results[position] for position in entry] for entry in skeleton.entries]
        entries = [size_jobs.schedule_entry(buffers, schedule_here) for buffers in wanted]
    else:
        entries = [schedule_here([*size_jobs.before, *results, *size_jobs.after])]
    for entry_jobs in entries:
        entry_setup, entry_inference = split_off_setup(entry_jobs, results)
        # Entry points share the weights, so an earlier one may have prepared the same buffer.
        filled = {job.buffers[0] for job in setup}
        setup += [job for job in entry_setup if job.buffers[0] not in filled]
        starts.append(len(inference))
        inference += entry_inference

    plan = MemoryPlan()
    size_table = None
    if lowerer.cells or any(SIZE_TABLE in job.buffers for job in inference):
        place = plan.place_size_table(
            size_jobs.layout.cells, [SIZE_TABLE, *size_jobs.before, *size_jobs.after]
        )
        size_table = PlacedTable(place, size_jobs.layout)
    plan.pack(Region.INPUTS, (tensor.buffer for tensor in inputs))
    in_place = _updated_in_place(entries, inputs, outputs)
    plan.places |= {update: plan.places[original] for update, original in in_place.items()}
    plan.pack(Region.OUTPUTS, (result for result in results if result not in in_place))
    plan.place_weights([tensor.buffer for tensor in weights], setup, inference)
    plan.place_intermediates(inference)
    check_memory(sum(plan.sizes.values()))

    def place_tensors(tensors: list[Tensor]) -> tuple[program.PlacedTensor, ...]:
        return tuple(
            program.PlacedTensor(plan.places[tensor.buffer], tensor.dtype, _shape_in_memory(tensor))
            for tensor in tensors
        )

    def place_jobs(part: list[UnplacedJob]) -> tuple[GpuJob, ...]:
        return tuple(
            GpuJob(job.label, _encode(job), tuple(plan.places[buffer] for buffer in job.buffers))
            for job in part
        )

    return Program(
        gpu_id,
        cores,
        region_sizes=plan.sizes,
        weights=place_tensors(weights),
        inputs=place_tensors(inputs),
        outputs=place_tensors(outputs),
        jobs=place_jobs(inference),
        setup_jobs=place_jobs(setup),
        entries=tuple(starts[1:]),
        size_table=size_table,
    )


def _updated_in_place(
    entries: Sequence[Sequence[UnplacedJob]], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> dict[Buffer, Buffer]:
    """Returns the outputs that take the place of an input, which each entry point reads only to update it."""
    shapes = {tensor.buffer: tensor.shape for tensor in inputs if not tensor.varies}
    in_place = {
        output.buffer: original
        for output in outputs
        if (original := output.buffer.replaces) and shapes.get(original) == output.shape
    }
    for jobs in entries:
        other_reads = Counter(buffer for job in jobs for buffer in job.buffers[1:])
        updates = [job.buffers[0] for job in jobs if job.buffers[0] in in_place]
        other_reads.subtract({in_place[update] for update in updates})
        in_place = {update: original for update, original in in_place.items() if not other_reads[original]}
    return in_place


def lower_skeleton(skeleton: Skeleton, lowerer: Lowerer | None = None) -> list[Tensor]:
    """Lowers a skeleton that has passed `check`, and returns all its tensors, indexed by number.

    A check of sizes reports its node's position, counted from 1.
    """
    lowerer = lowerer or Lowerer(skeleton.opset)
    tensors = [lowerer.input(slot) for slot in skeleton.inputs]
    tensors += [placeholder(slot.dtype, slot.shape, known=True) for slot in skeleton.weights]
    for number, node in enumerate(skeleton.nodes):
        arguments = [tensors[source] if isinstance(source, int) else source for source in node.inputs]
        branch = skeleton.branches[number] if skeleton.branches else ALWAYS
        try:
            if branch != ALWAYS and branch not in lowerer.written_cells:
                raise SkeletonError("its branch is not defined")
            if node.op == DEFINE_SIZE:
                tensors += _define_size(skeleton, lowerer, arguments, node.outputs, number + 1, branch)
            else:
                tensors += lowerer.lower(
                    node.op, arguments, node.attributes, node.outputs, node.opset, number + 1, branch
                )
        except SkeletonError as error:
            raise type(error)(f"node {number} ({node.op}): {error}") from None
    return tensors


def _encode(job: UnplacedJob) -> bytes:
    try:
        code = shader_code.encode(job.shader)
    except OverflowError:
        raise SkeletonError(f"a size in a {job.label} job does not fit in 64 bits") from None
    if len(code) > shader_code.MAX_SIZE:
        raise NeedsFixedSize(f"the formulas of the sizes in a {job.label} job are too long for a shader")
    return code


def _shape_in_memory(tensor: Tensor) -> shaders.Shape:
    if varies(*tensor.shape):
        return (tensor.buffer.size // shaders.ITEM_SIZES[tensor.dtype],)
    return tensor.shape


def _define_size(
    skeleton: Skeleton, lowerer: Lowerer, arguments: list[Argument], outputs: int, number: int, branch: int
) -> list[Tensor]:
    match arguments, outputs:
        case [Tensor() as value], 1:
            with contextlib.suppress(KeyError):
                lowerer.define_size(skeleton.cell(lowerer.next_cell), value, number, branch)
                return [value]
    raise SkeletonError("it needs one input, one output and a cell with a range")


def _give_own_buffers(results: list[Tensor]) -> list[Tensor]:
    """Returns the outputs, each filling a buffer of its own. One that does not already is copied."""
    taken: set[Buffer] = set()
    outputs = []
    for result in results:
        output = result
        if not (result.buffer.kernels and result.whole) or result.buffer in taken:
            output = copy(result)
            output.buffer.label = "Copy"
            output.buffer.known = result.known
        taken.add(output.buffer)
        outputs.append(output)
    return outputs
