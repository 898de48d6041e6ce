"""Compiles a skeleton (a model without weights or names) to a program of jobs for one GPU.

There are four passes. `lowering` turns each ONNX node into the intermediate representation of `ir`, `fusion`
merges elementwise work into fewer jobs, `emit` writes each job's shader, and `memory_plan` gives each buffer
its place in GPU memory.
"""

from gpuspec import shaders
from gpustack import program
from gpustack.compiler.emit import UnplacedJob, schedule, split_off_setup
from gpustack.compiler.ir import Buffer, Tensor, copy, placeholder
from gpustack.compiler.lowering import Lowerer
from gpustack.compiler.memory_plan import MemoryPlan
from gpustack.program import GpuJob, Program, Region
from gpustack.skeleton import Skeleton, SkeletonError, check, check_memory

__all__ = ["compile_skeleton", "lower_skeleton"]


def compile_skeleton(skeleton: Skeleton, gpu_id: int, cores: int) -> Program:
    """Returns the program for a GPU with this id and number of cores.

    The result depends only on the arguments. Raises SkeletonError if the skeleton cannot be compiled.
    """
    check(skeleton)
    numbered = lower_skeleton(skeleton)
    inputs = numbered[: len(skeleton.inputs)]
    weights = numbered[len(inputs) : len(inputs) + len(skeleton.weights)]
    outputs = _give_own_buffers([numbered[output] for output in skeleton.outputs])
    results = [output.buffer for output in outputs]
    setup: list[UnplacedJob] = []
    inference: list[UnplacedJob] = []
    starts = []
    for entry in skeleton.entries or [range(len(results))]:
        entry_jobs = schedule([results[position] for position in entry], gpu_id, cores)
        entry_setup, entry_inference = split_off_setup(entry_jobs, results)
        # Entry points share the weights, so an earlier one may have prepared the same buffer.
        filled = {job.buffers[0] for job in setup}
        setup += [job for job in entry_setup if job.buffers[0] not in filled]
        starts.append(len(inference))
        inference += entry_inference

    plan = MemoryPlan()
    plan.pack(Region.INPUTS, (tensor.buffer for tensor in inputs))
    plan.pack(Region.OUTPUTS, results)
    plan.place_weights([tensor.buffer for tensor in weights], setup, inference)
    plan.place_intermediates(inference)
    check_memory(sum(plan.sizes.values()))

    def place_tensors(tensors: list[Tensor]) -> tuple[program.PlacedTensor, ...]:
        return tuple(
            program.PlacedTensor(plan.places[tensor.buffer], tensor.dtype, tensor.shape) for tensor in tensors
        )

    def place_jobs(part: list[UnplacedJob]) -> tuple[GpuJob, ...]:
        return tuple(
            GpuJob(
                job.label, shaders.encode(job.shader), tuple(plan.places[buffer] for buffer in job.buffers)
            )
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
    )


def lower_skeleton(skeleton: Skeleton) -> list[Tensor]:
    """Lowers a skeleton that has passed `check`, and returns all its tensors, indexed by number."""
    tensors = [placeholder(slot.dtype, slot.shape, known=False) for slot in skeleton.inputs]
    tensors += [placeholder(slot.dtype, slot.shape, known=True) for slot in skeleton.weights]
    lowerer = Lowerer(skeleton.opset)
    for number, node in enumerate(skeleton.nodes):
        arguments = [tensors[source] if isinstance(source, int) else source for source in node.inputs]
        try:
            tensors += lowerer.lower(node.op, arguments, node.attributes, node.outputs, node.opset)
        except SkeletonError as error:
            raise SkeletonError(f"node {number} ({node.op}): {error}") from None
    return tensors


def _give_own_buffers(results: list[Tensor]) -> list[Tensor]:
    """Returns the outputs, each filling a buffer of its own. One that does not already is copied."""
    taken: set[Buffer] = set()
    outputs = []
    for result in results:
        output = result
        if not (result.buffer.kernels and result.whole) or result.buffer in taken:
            output = copy(result)
            output.buffer.label = "Copy"
        taken.add(output.buffer)
        outputs.append(output)
    return outputs
