"""A model's gradients straight from the tape, with no loss or optimiser around them."""

import dataclasses

from gpustack.skeleton import FixedInput
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.walk import GraphWalker
from grt.model.load.graph import read_graph
from grt.model.split import GraphSplit
from grt.training.autodiff.backward import Tape
from grt.training.autodiff.symbols import OPSET, Symbol
from grt.training.parameters import Parameters
from support.networks import OnEngine

DIRECTION = "direction"


def differentiated(model, feeds, direction, **options):
    """Returns a split model that gives "y" and the gradient of each trained tensor, and all its inputs."""
    parameters = Parameters(model, **options)
    graph, builder = read_graph(parameters.model), FlatGraphBuilder(OPSET)
    weights = {name: graph.body.constants[name].read() for name in parameters.trained}
    feeds = {info.name: feeds[info.name] for info in graph.inputs} | weights | {DIRECTION: direction}
    fixed = {name: FixedInput(array.dtype.name, array.shape, None) for name, array in feeds.items()}
    edges = {name: builder.input(name, it) for name, it in fixed.items()}
    body = dataclasses.replace(graph.body, inputs=(*graph.body.inputs, *weights))
    (y,) = GraphWalker(graph._replace(body=body), builder).run(list(edges.values())[:-1])
    trained = [Symbol(builder, edges[name]) for name in weights]
    tape = Tape(Symbol(builder, y), trained, parameters.is_frozen, parameters.in_training_mode)
    gradients = tape.gradients(Symbol(builder, edges[DIRECTION]))
    results = [("y", y), *((f"d{name}", it.edge) for name, it in zip(weights, gradients, strict=True))]
    return GraphSplit(builder, graph.opset(), tuple(fixed.values()), results), feeds


def model_gradients(model, feeds, direction, seed=None, **options):
    """Returns the output, and by name the gradients of its scalar product with `direction`."""
    split, feeds = differentiated(model, feeds, direction, **options)
    outputs = OnEngine(split, seed=seed).run(feeds)
    return outputs.pop("y"), {name[1:]: gradient for name, gradient in outputs.items()}
