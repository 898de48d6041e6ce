"""Rewrites the operators of the domain `ai.grt`, in which language models are built, as the GPU's own.

docs/language-models.md defines them.
"""

from functools import partial

from grt.model.flatten.block_weights import from_ggml
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.host_call import HostCall
from grt.model.flatten.rewrite import rewrite
from grt.model.flatten.values import Edge


def _block_matmul(g: FlatGraphBuilder, node: HostCall) -> Edge:
    matrix = from_ggml(g, node.tensor(1), node.attributes.text("type"))
    return matrix.product(g, node.tensor(0), rounds_inputs=True)


def _block_gather(g: FlatGraphBuilder, node: HostCall) -> Edge:
    return from_ggml(g, node.tensor(0), node.attributes.text("type")).look_up(g, node.tensor(1))


def _as_own(op: str, g: FlatGraphBuilder, node: HostCall) -> Edge:
    return g(op, *map(node.tensor, range(len(node.inputs))), **node.attributes.rest())


OPERATORS = {
    "ai.grt.BlockMatMul": rewrite(_block_matmul, max_inputs=2),
    "ai.grt.BlockGather": rewrite(_block_gather, max_inputs=2),
    **{
        f"ai.grt.{op}": rewrite(partial(_as_own, op), max_inputs=4) for op in ("Remember", "Attend", "Sample")
    },
}
