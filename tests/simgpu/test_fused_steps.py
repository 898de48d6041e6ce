"""The cpu engine's work on bytes outside a product: quantising, dequantising, copies and look-ups."""

import numpy as np
import pytest

from grt.model import Model
from simgpu.engine.cpu.batches import JobBatch
from simgpu.engine.reference import NumpyEngine
from support.engines import cpu_engine
from support.narrow_models import KINDS, Writer, narrow_model
from support.networks import OnEngine, assert_same_outputs, run_on_engine

AWKWARD = [np.nan, np.inf, -np.inf, 1e30, -1e30, -0.0, 1e-40]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("zero", [0, 5, 127])
def test_a_round_trip_takes_two_steps_and_gives_the_numpy_engines_bits(dtype, zero):
    g, settings = Writer(), (np.float32(0.5), np.array(zero, dtype))
    x = g.input(np.float32([*np.arange(-140, 140, 0.25), *AWKWARD]))  # Every other one is a tie.
    split = Model.load(g.model(g("DequantizeLinear", g("QuantizeLinear", x, *settings), *settings))).split()
    running = OnEngine(split, cpu_engine())
    (have,), (want,) = (
        running.run({"x": g.x}).values(),
        run_on_engine(split, {"x": g.x}, NumpyEngine()).values(),
    )
    assert have.tobytes() == want.tobytes()
    ((plan,),) = [kernel.plans for kernel in running.kernels]
    assert [step.op for step in plan.program.steps if step.op != "load"] == ["quantise", "dequantise"]


@pytest.mark.parametrize(
    "kind", [kind for kind in KINDS if any(map(kind.startswith, ("Q", "table", "Conv")))]
)
def test_no_job_of_a_quantised_model_is_left_to_numpy(kind):
    model, feeds = narrow_model(kind)
    split = Model.load(model).split()
    running = OnEngine(split, cpu_engine())
    assert_same_outputs(running.run(feeds), run_on_engine(split, feeds, NumpyEngine()), 1e-5)
    assert all(isinstance(kernel, JobBatch) for kernel in running.kernels)
