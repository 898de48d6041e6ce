"""Spelling one node in ONNX's operators."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import helper

from gpustack.skeleton import Attribute, SkeletonError, UnsupportedOperator
from grt.model.flatten.host_call import HostCall, on_host
from grt.model.flatten.values import Edge

DOMAIN = "com.microsoft"
_OPSET = 23


class Rewrite:
    """Calling it applies an operator."""

    def __init__(self, site: HostCall) -> None:
        self._site = site
        self.builder, self.attributes, self.arity = site.builder, site.attributes, len(site.inputs)
        self.optional = site.optional

    def __call__(self, op: str, /, *inputs: Edge | None, **attributes: Attribute) -> Edge:
        return self.several(op, 1, inputs, attributes)[0]

    def several(
        self,
        op: str,
        outputs: int,
        inputs: Sequence[Edge | None],
        attributes: dict[str, Attribute],
        opset: int = _OPSET,
    ) -> list[Edge]:
        try:
            return self.builder.apply(
                op, opset, inputs, attributes, self._site.operation.outputs[:1] * outputs
            )
        except SkeletonError as error:
            error.args = (f"grt runs it through {op}, where {error}",)
            raise

    def input(self, position: int, rank: int | None = None) -> Edge:
        edge = self.optional(position)
        if edge is None:
            raise SkeletonError(f"input {position} is missing")
        if rank not in (None, edge.tensor.rank):
            raise UnsupportedOperator(
                f"input {position} must have {rank} axes, not shape {list(edge.tensor.shape)}"
            )
        return edge

    def require(self, **settings: int) -> None:
        """Attributes that are implemented for one value only, which is their default."""
        for name, value in settings.items():
            if (given := self.attributes.integer(name, value)) != value:
                raise UnsupportedOperator(
                    f"{name}={given} is not supported; use the model as it was exported"
                )

    def number(self, value: float, like: Edge) -> Edge:
        return self.builder.literal(value, like.tensor.dtype)

    def cast(self, x: Edge, dtype: str) -> Edge:
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return x if x.tensor.dtype == dtype else self("Cast", x, to=code)

    def reshape(self, x: Edge, *shape: int) -> Edge:
        return self("Reshape", x, self.builder.literal(shape), allowzero=1)

    def count(self, stop: int) -> Edge:
        """0, 1, 2 and so on."""
        return self("Range", *map(self.builder.literal, (0, stop, 1)))

    def plus(self, x: Edge, bias: Edge | None) -> Edge:
        return x if bias is None else self("Add", x, bias)

    def scaled(self, x: Edge, factor: float) -> Edge:
        return x if factor == 1 else self("Mul", x, self.number(factor, x))


Rule = Callable[[Rewrite], Edge | Sequence[Edge | None]]


def rewrites(name: str, most_inputs: int | None, domain: str = DOMAIN) -> Callable[[Rule], Rule]:
    """A rule gives None for an output that it does not implement."""

    def register(rule: Rule) -> Rule:
        @on_host(f"{domain}.{name}" if domain else name, most_inputs)
        def handler(site: HostCall) -> Sequence[Edge | None]:
            made = rule(Rewrite(site))
            results = [made] if isinstance(made, Edge) else made
            for position, (wanted, result) in enumerate(zip(site.operation.outputs, results, strict=False)):
                if wanted and result is None:
                    raise UnsupportedOperator(f"output {position} is not supported")
            return results

        return rule

    return register
