"""Compiles a skeleton to jobs for one GPU: lower, fuse, emit shaders, plan memory."""

from gpuspec import shaders
from gpustack import program
from gpustack.compiler.emit import UnplacedJob, schedule, split_off_setup
from gpustack.compiler.ir import Buffer, Tensor, copy, placeholder
from gpustack.compiler.lowering import Lowerer
from gpustack.compiler.memory_plan import Layout
from gpustack.program import GpuJob, Program, Region
from gpustack.skeleton import Skeleton, SkeletonError, check, check_memory

__all__ = ["compile_skeleton", "lower_skeleton"]


def compile_skeleton(skeleton: Skeleton, gpu_id: int, cores: int) -> Program:
    """A pure function of its arguments. Raises SkeletonError for a skeleton that it cannot compile."""
    check(skeleton)
    numbered = lower_skeleton(skeleton)
    inputs = numbered[: len(skeleton.inputs)]
    weights = numbered[len(inputs) : len(inputs) + len(skeleton.weights)]
    outputs = _in_own_buffers([numbered[output] for output in skeleton.outputs])
    results = [output.buffer for output in outputs]
    setup: list[UnplacedJob] = []
    steps: list[UnplacedJob] = []
    starts = []
    for entry in skeleton.entries or [range(len(results))]:
        once, each_time = split_off_setup(schedule([results[n] for n in entry], gpu_id, cores), results)
        filled = {step.buffers[0] for step in setup}
        setup += [step for step in once if step.buffers[0] not in filled]
        starts.append(len(steps))
        steps += each_time

    layout = Layout()
    layout.pack(Region.INPUTS, (tensor.buffer for tensor in inputs))
    layout.pack(Region.OUTPUTS, results)
    layout.share_weights([tensor.buffer for tensor in weights], setup, steps)
    layout.share_arena(steps)
    check_memory(sum(layout.sizes.values()))

    def placed(tensors: list[Tensor]) -> tuple[program.PlacedTensor, ...]:
        return tuple(
            program.PlacedTensor(layout.places[each.buffer], each.dtype, each.shape) for each in tensors
        )

    def jobs(part: list[UnplacedJob]) -> tuple[GpuJob, ...]:
        return tuple(
            GpuJob(
                step.label, shaders.encode(step.shader), tuple(layout.places[each] for each in step.buffers)
            )
            for step in part
        )

    tensors = placed(weights), placed(inputs), placed(outputs)
    return Program(gpu_id, cores, layout.sizes, *tensors, jobs(steps), jobs(setup), tuple(starts[1:]))


def lower_skeleton(skeleton: Skeleton) -> list[Tensor]:
    """Every tensor of a checked skeleton, by its number."""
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


def _in_own_buffers(results: list[Tensor]) -> list[Tensor]:
    """An output is computed in place if it can be, and otherwise copied."""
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
