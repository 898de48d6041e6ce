"""Grows random graphs whose inputs' sizes vary, and holds one split of each to onnxruntime at several sizes.

A graph is drawn at one set of sizes, as in `random_graphs`, in which each dimension has a size of its own.
Every input axis of that size is then that dimension. onnxruntime also runs each node in some *trials*, which
have other sizes, and most nodes that too few trials could take are dropped.
"""

import re
from dataclasses import dataclass, field

import numpy as np

from grt.errors import InputError, SizeRefused
from grt.model import Model
from support.networks import OnEngine, graph_model, oracle, run_on_engine
from support.random_graphs import REFUSALS, RandomGraph, assert_close, is_short, is_tame

DIMENSIONS = {4: "a", 5: "b", 6: "c"}  # by their size while the graph is drawn
MAX_SIZE = 9
_RANDOM_TRIALS = 4

# What a range refuses by design, though fixed shapes can do it: to broadcast a size that is 1 only in this
# run, to squeeze it without naming its axis, and to take a computed 0 or -1 for Reshape's special values.
_BY_DESIGN = re.compile(r"only a fixed size of 1 broadcasts|\((Squeeze|Reshape)\)")


@dataclass
class Trial:
    sizes: dict[int, int]  # in place of each of `DIMENSIONS`
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    refused: bool = False  # by onnxruntime
    comparable: bool = True  # False once values are so large or so long that rounding could matter


class RangedGraph(RandomGraph):
    def __init__(self, seed):
        super().__init__(seed)
        lows = {size: self.pick([0, 0, 1, 1, 2]) for size in DIMENSIONS}
        highs = {size: self.between(size, MAX_SIZE) for size in DIMENSIONS}
        self.ranges = {size: range(lows[size], highs[size] + 1) for size in DIMENSIONS}
        mixed = [
            {
                size: self.pick([lows[size], max(lows[size], 1), self.pick(span)])
                for size, span in self.ranges.items()
            }
            for _ in range(_RANDOM_TRIALS)
        ]
        ones = {size: max(low, 1) for size, low in lows.items()}
        self.trials = list(map(Trial, [highs, lows, ones, *mixed, {size: size for size in DIMENSIONS}]))

    def data(self, array):
        """A weight would fix the dimensions in its shape."""
        return super().data(array) if DIMENSIONS.keys().isdisjoint(np.shape(array)) else self.fed(array)

    def add(self, op, *inputs, **attributes):
        before = len(self.results)
        first = super().add(op, *inputs, **attributes)
        if first is None:
            return None
        made = self.results[before:]
        going = [trial for trial in self.trials if not trial.refused]
        results = [self._try(self.nodes[-1], trial) for trial in going]
        if results.count(None) > (len(going) // 2 if self.chance(0.3) else 0):
            del self.nodes[-1], self.results[before:], self.tensors[-len(made) :]
            return None
        for trial, arrays in zip(going, results, strict=True):
            trial.refused = arrays is None
            if arrays:
                trial.arrays |= arrays
                trial.comparable &= all(
                    is_tame(arrays[name]) and (is_short(arrays[name]) or not exact) for name, _, exact in made
                )
        return first

    def check(self, engine):
        """Returns how many trials gave onnxruntime's outputs."""
        engine.scrub()  # The cuda engine may still mirror the last graph's size table, at the same address.
        model, feeds, outputs = self.finish()
        for declared in model.graph.input:
            for dimension in declared.type.tensor_type.shape.dim:
                if dimension.dim_value in DIMENSIONS:
                    dimension.dim_param = DIMENSIONS[dimension.dim_value]
        shapes = {
            name: [self.ranges.get(size, size) for size in array.shape] for name, array in feeds.items()
        }
        try:
            running = OnEngine(Model.load(model).split(shapes), engine)
        except InputError as error:
            excused = "give the inputs fixed shapes" in str(error) or _with_fixed_shapes(model, feeds) is None
            assert excused, f"{error} in {self.story()}"
            return 0
        return sum(
            self._check_trial(
                running, model, {name: self._array(name, trial) for name in feeds}, outputs, trial
            )
            for trial in self.trials
        )

    def _check_trial(self, running, model, feeds, outputs, trial):
        story = f"sizes {trial.sizes} of {self.ranges}, {self.story()}"
        try:
            computed = running.run(feeds)
        except (SizeRefused, IndexError) as error:
            excused = (
                trial.refused or _BY_DESIGN.search(str(error)) or _with_fixed_shapes(model, feeds) is None
            )
            assert excused, f"{error}; {story}"
            return False
        if not trial.comparable:
            return False
        wanted = trial.arrays
        # onnxruntime refuses more than it must, and has its own ideas of some results over nothing.
        if trial.refused or (self._has_empty(trial) and not _agree(computed, wanted, outputs)):
            wanted = _with_fixed_shapes(model, feeds)
            assert wanted is not None, f"only a range accepts {story}"
        for name, _, exact in outputs:
            assert_close(computed[name], wanted[name], exact, f"{name} at {story}")
        return wanted is trial.arrays

    def _has_empty(self, trial):
        return any(not self._array(name, trial).size for node in self.nodes for name in node.input if name)

    def _array(self, name, trial):
        if name not in self.feeds:
            return self.weights[name] if name in self.weights else trial.arrays[name]
        drawn = self.feeds[name]
        return np.resize(drawn, [trial.sizes.get(size, size) for size in drawn.shape])

    def _try(self, node, trial):
        feeds = {name: self._array(name, trial) for name in node.input if name}
        try:
            return oracle(graph_model([node], feeds, node.output, opset=self.opset), feeds)
        except REFUSALS:
            return None


def _with_fixed_shapes(model, feeds):
    try:
        return run_on_engine(
            Model.load(model).split({name: each.shape for name, each in feeds.items()}), feeds
        )
    except (InputError, IndexError):
        return None


def _agree(computed, wanted, outputs):
    try:
        for name, _, exact in outputs:
            assert_close(computed[name], wanted[name], exact, name)
    except AssertionError:
        return False
    return True
