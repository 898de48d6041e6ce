"""Tells how the nodes of an ONNX graph are connected, for the modules that look for parameters."""

from collections.abc import Callable, Container, Iterable, Iterator

from onnx import GraphProto, NodeProto

from grt.model.load.nodes import domain_of

RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")  # These keep the order of the values.
VIEWS = (*RESHAPES, "Transpose")
# These also pass on the values of their first input: all or some, once or several times.
COPIES = (*VIEWS, "Cast", "CastLike", "Dropout", "Expand", "Tile", "Slice", "Split")

_SIZES = ("Shape", "Size")


class Wiring:
    """The nodes of a graph that are in ONNX's own domain, in order, and the paths between their tensors."""

    def __init__(self, graph: GraphProto) -> None:
        self.nodes = [node for node in graph.node if not domain_of(node.domain)]
        self._outputs = [value.name for value in graph.output]
        self._producers = {name: node for node in graph.node for name in node.output if name}
        self._readers: dict[str, list[NodeProto]] = {}
        for node in graph.node:
            for name in filter(None, node.input):
                self._readers.setdefault(name, []).append(node)

    def producer(self, name: str, *ops: str) -> NodeProto | None:
        """Returns the node that computes a tensor from others, if its operator is one of these."""
        node = self._producers.get(name)
        return node if node and node.op_type in ops and node.input else None

    def chain(self, name: str, through: Iterable[str] = VIEWS) -> list[str]:
        """Returns the name, followed by those from which it comes as the first input of these operators."""
        names = [name]
        while (node := self.producer(names[-1], *through)) and node.input[0] not in names:
            names.append(node.input[0])
        return names

    def source(self, name: str) -> str:
        """Returns the name of the tensor whose values this one copies."""
        return self.chain(name, COPIES)[-1]

    def maker(self, name: str, *ops: str) -> NodeProto | None:
        """Returns the node that computes a tensor's `source`, if its operator is one of these."""
        return self.producer(self.source(name), *ops)

    def readers(self, name: str) -> list[NodeProto]:
        """Returns the nodes that compute with a tensor or with a copy of it."""
        copies = self.after([name], lambda node: node.op_type in COPIES)
        return [node for copy in copies for node in self._readers.get(copy, ()) if node.op_type not in COPIES]

    def after(self, names: Iterable[str], passes: Callable[[NodeProto], bool] = bool) -> set[str]:
        """Returns these tensors, and all that the nodes which `passes` compute from their values."""

        def results(name: str) -> list[str]:
            readers = [node for node in self._readers.get(name, ()) if node.op_type not in _SIZES]
            return [result for node in filter(passes, readers) for result in node.output]

        return set(_reached(names, results))

    def before(self, name: str, passes: Callable[[NodeProto], bool] = bool) -> Iterator[str]:
        """Yields this tensor, and then those that it is computed from through such nodes, nearest first."""

        def operands(name: str) -> Iterable[str]:
            node = self._producers.get(name)
            return node.input if node and node.op_type not in _SIZES and passes(node) else ()

        return _reached([name], operands)

    def needed(self, skipped: Container[str] = ()) -> set[str]:
        """Returns the tensors whose values reach an output, other than through the operators `skipped`."""
        return {
            name
            for output in self._outputs
            for name in self.before(output, lambda node: node.op_type not in skipped)
        }


def _reached(starts: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> Iterator[str]:
    """Yields each name that a breadth-first search reaches, once."""
    queue = list(starts)
    seen = {"", *queue}
    for name in queue:
        yield name
        for neighbour in neighbours(name):
            if neighbour not in seen:
                seen.add(neighbour)
                queue.append(neighbour)
