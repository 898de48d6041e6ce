"""The cuda engine's mirror and graphs. Without a card, a stand-in captures PyTorch's operations instead."""

import itertools
import random

import numpy as np
import pytest

import grt
from gpuspec import shaders
from gpuspec.filter_packing import packed_shape
from gpuspec.shaders import Instruction, Shader, View
from simgpu.engine import EngineUnavailable, JobBuffer
from simgpu.engine.reference import NumpyEngine
from support.lookup import lookup_model
from support.networks import assert_same_outputs, oracle, small_network
from support.random_shaders import FAMILIES, assert_as_reference, cases, prepared, release_all

torch = pytest.importorskip("torch", reason="the cuda engine needs PyTorch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

from simgpu.engine.cuda import CudaEngine  # noqa: E402
from simgpu.engine.cuda.card import Card, find_card  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BASE = 0x8000_0000
NEEDS_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Graph(TorchDispatchMode):
    """As a CUDA graph, it changes nothing while it captures, and replays on the very same memory."""

    def __init__(self):
        super().__init__()
        self.calls, self.own = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert NEEDS_THE_HOST.isdisjoint(op.tags) and "lift_fresh" not in str(op), f"{op} cannot be captured"
        target = kwargs.get("out", args[0]) if op._schema.is_mutable else None
        result = op(*args, **kwargs) if target is None or place(target) in self.own else target
        given = {place(each) for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)}
        self.own |= {place(each) for each in tree_leaves(result)} - given
        self.calls.append((op, (args, kwargs), result))
        return result

    def replay(self):
        made = {}
        for op, arguments, result in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda each: made.get(id(each), each), arguments)
            made.update(zip(map(id, tree_leaves(result)), tree_leaves(op(*args, **kwargs)), strict=True))


def place(tensor):
    return tensor.untyped_storage().data_ptr()


class CapturingCard(Card):
    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.graphs = []

    def run_and_capture(self, run):
        run()
        with Graph() as graph:
            run()
        self.graphs.append(graph)
        return graph.replay


class Machine:
    """Memory, and an engine on it."""

    def __init__(self, engine, size=1 << 14):
        self.engine, self.memory = engine, np.zeros(size, np.float32)

    def touch(self, start, count):
        self.engine.release(BASE + 4 * start, 4 * count)
        return self.memory[start : start + count]

    def job(self, main_op, operands, inputs, program, output):
        """Each tensor is a start and a shape, or those and strides. The job runs once."""
        buffers, views = [], []
        for start, shape, *strides in (output, *operands, *inputs):
            strides = strides[0] if strides else tuple(n // 4 for n in np.empty(shape, np.float32).strides)
            data = self.memory[start : start + np.dot(np.subtract(shape, 1), strides) + 1].view(np.uint8).data
            views.append(View(len(buffers), "float32", 0, shape, strides))
            buffers.append(JobBuffer(data.toreadonly() if buffers else data, BASE + 4 * start))
        steps = tuple(Instruction(op, "float32", *rest) for op, *rest in program)
        operands, inputs = tuple(views[1 : 1 + len(operands)]), tuple(views[1 + len(operands) :])
        kernel = self.engine.prepare(Shader(0, 1, main_op, operands, inputs, steps, views[0]), buffers)
        kernel()
        return kernel

    def subtract(self, a, b, output):
        return self.job(None, (), (a, b), [("load", (), 0), ("load", (), 1), ("sub", (0, 1))], output)

    def pack(self, filters, start):
        return self.job(shaders.Pack(), [(filters, (4, 4))], (), [("head",)], (start, packed_shape((4, 4))))

    def multiply(self, rows, packed, start):
        operands = [(rows, (4, 4)), (packed, packed_shape((4, 4)))]
        return self.job(shaders.MatrixProduct(True), operands, (), [("head",)], (start, (4, 4)))


@pytest.fixture
def card():
    return CapturingCard()


@pytest.fixture(params=["stand-in", "card"])
def engine(request, card):
    if request.param == "card" and DEVICE == "cpu":
        pytest.skip("there is no CUDA card")
    return CudaEngine(card if request.param == "stand-in" else None)


@pytest.mark.filterwarnings("error:a chain runs slowly")
def test_every_kernel_can_be_captured_and_replayed_on_new_data(engine):
    for family in FAMILIES:
        for case in itertools.islice(cases(family, 30, None if family == "operation" else 100), 0, None, 5):
            kernel, memory = prepared(engine, case)
            for each in memory:
                each[:] = 0
            kernel()
            chain = engine.join([kernel])
            chain()
            release_all(engine, memory)
            for each, data in zip(memory, case.buffers, strict=True):
                each[:] = data
            chain()
            release_all(engine, memory)
            assert_as_reference(case, memory)


@pytest.mark.parametrize("unsafe", [torch.Tensor.item, torch.nonzero, bool, lambda _: torch.tensor([1])])
def test_the_stand_in_refuses_what_a_graph_would(unsafe):
    tensor = torch.ones(1)
    with pytest.raises(AssertionError, match="cannot be captured"), Graph():
        unsafe(tensor)


def test_the_mirror_stays_coherent_whatever_overlaps(engine):
    for seed in range(15):
        engine.scrub()
        histories = [exercise(Machine(each), random.Random(seed)) for each in (engine, NumpyEngine())]
        for step, (have, want) in enumerate(zip(*histories, strict=True)):
            np.testing.assert_array_equal(have, want, f"seed {seed}, read {step}")


def exercise(machine, chance):
    """Jobs, chains and the host take turns on a small memory. Yields what the host reads."""
    kernels, chains, room = [], [], chance.choice((200, 600))

    def anywhere():
        return chance.randrange(room)

    for _ in range(60):
        match chance.choice(("write", "read", "subtract", "pack", "multiply", "join", "chain", "chain")):
            case "write":
                part = machine.touch(anywhere(), chance.randint(1, 200))
                part[:] = [chance.randint(-1, 1) for _ in part]
            case "read":
                yield machine.touch(anywhere(), chance.randint(1, 80)).copy()
            case "subtract":
                shape = (chance.randint(1, 40),)
                kernels.append(
                    machine.subtract(*((anywhere(), shape, (chance.randint(1, 2),)) for _ in "abc"))
                )
            case "pack":
                kernels.append(machine.pack(anywhere(), chance.choice((0, 64))))
            case "multiply":  # into a place that nothing reads, so that the numbers stay exact
                kernels.append(machine.multiply(anywhere(), chance.choice((0, 64)), 1000 + anywhere()))
            case "join" if kernels:
                chains.append(machine.engine.join(chance.choices(kernels, k=chance.randint(1, 4))))
            case "chain" if chains:
                chance.choice(chains)()
                yield machine.touch(1000, room + 16).copy()
    yield machine.touch(0, 2000).copy()


def test_a_chain_is_captured_once_and_only_what_the_host_touches_is_transferred(card):
    machine = Machine(CudaEngine(card))
    inputs, weights, packed, between, outputs = range(0, 500, 100)
    machine.touch(weights, 16)[:] = 2 * np.eye(4).ravel()
    machine.pack(weights, packed)
    chain = machine.engine.join(
        [machine.multiply(inputs, packed, between), machine.multiply(between, packed, outputs)]
    )
    for value in (1, 2, 3):
        machine.touch(inputs, 16)[:] = value
        with Counting() as seen:
            chain()
        assert not machine.memory[packed:outputs].any()
        assert (machine.touch(outputs, 16) == 4 * value).all()
    (graph,) = card.graphs
    replayed = [op for op, *_ in graph.calls if op._schema.is_mutable or not op.is_view]
    assert replayed == [torch.ops.aten.mm.default, torch.ops.aten.copy_.default] * 2  # nothing is unpacked
    assert seen.copies == 1 + 2  # the input, and the two results

    machine.touch(packed, 64)[:] *= 2
    chain()
    assert (machine.touch(outputs, 16) == 48).all() and len(card.graphs) == 1


class Counting(TorchDispatchMode):
    copies = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.copies += op is torch.ops.aten.copy_.default
        return op(*args, **kwargs or {})


def test_a_job_that_the_card_cannot_run_splits_its_chain(card):
    machine = Machine(CudaEngine(card))
    vector = (4,)
    jobs = [
        machine.subtract((0, (4, 4)), (16, (4, 4)), (32, (4, 4))),
        machine.job(shaders.MatrixProduct(), [(32, (4, 4)), (32, vector)], (), [("head",)], (48, vector)),
        machine.subtract((48, vector), (0, vector), (64, vector)),
    ]
    assert [job.resident for job in jobs] == [True, False, True]
    chain = machine.engine.join(jobs)
    for value in (1, 2, 3):
        machine.touch(0, 16)[:] = value
        chain()
        assert (machine.touch(64, 4) == 4 * value**2 - value).all()
    assert len(card.graphs) == 2


@pytest.mark.parametrize("captured", [True, False])
def test_a_chain_ends_only_when_the_card_is_idle(card, monkeypatch, captured):
    """Otherwise a layer's time would be only that of launching its work."""
    machine, events = Machine(CudaEngine(card)), []
    job = machine.subtract((0, (4,)), (4, (4,)), (8, (4,)))
    # To the engine, a job whose sizes vary is just some function.
    chain = machine.engine.join([job, job if captured else lambda: (job(), events.append("launched"))])
    monkeypatch.setattr(card, "wait", lambda: events.append("idle"))
    chain()
    assert events == (["idle"] if captured else ["launched", "idle"])


class OneDevice(TorchDispatchMode):
    """Refuses an operation on tensors of two devices, unless it is a transfer."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        devices = {each.device for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        assert len(devices) < 2 or op is torch.ops.aten.copy_.default, f"{op} mixes devices"
        return op(*args, **kwargs or {})


@pytest.mark.slow
def test_every_kernel_keeps_to_its_device():
    """PyTorch's meta device holds no data, so like a card it can neither lend numpy any nor be the CPU."""
    engine = CudaEngine(Card(torch.device("meta")))
    for family in FAMILIES:
        for case in itertools.islice(cases(family, 30, None if family == "operation" else 100), 0, None, 3):
            kernel, _ = prepared(engine, case)
            with OneDevice():
                kernel()
            assert kernel.refusal is None, case


def test_scrubbing_zeroes_the_mirror_and_the_filters(card):
    machine = Machine(CudaEngine(card))
    machine.touch(0, 200)[:] = 7
    machine.engine.join([machine.multiply(0, 100, 300)])()
    (graph,) = card.graphs
    kept = [
        each for each in tree_leaves(graph.calls) if torch.is_tensor(each) and place(each) not in graph.own
    ]
    assert len(set(map(place, kept))) == 4 and all(each.any() for each in kept)
    machine.engine.scrub()
    assert not any(each.any() for each in kept)
    assert not machine.touch(300, 16).any()


def test_a_convolution_of_one_column_is_right(engine):
    """PyTorch gets this one wrong on a processor, unless the strides along that axis are the usual ones."""
    main_op = shaders.Convolution(shaders.Geometry((5, 1), (2, 2), (2, 1), (2, 0)), 3)
    operands, results = [(0, (3, 72, 7, 2), (1008, 1, 144, 72)), (4000, (51, 24, 5, 1), (120, 1, 24, 24))], []
    for machine in (Machine(engine), Machine(NumpyEngine())):
        machine.touch(0, 11000)[:] = np.random.default_rng(0).integers(-4, 5, 11000)
        machine.job(main_op, operands, (), [("head",)], (11000, (3, 51, 1, 1)))
        results.append(machine.touch(11000, 153))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("name", ["gpu", "0", "cuda:", "cuda:-1", "cuda:4096"])
def test_a_device_that_is_not_there_is_refused(monkeypatch, name):
    monkeypatch.setenv("GRT_CUDA_DEVICE", name)
    with pytest.raises(EngineUnavailable, match="GRT_CUDA_DEVICE"):
        find_card()


def test_without_a_card_the_tee_refuses_and_gives_advice(device):
    line = device.refusal(
        2, "attest", "--nonce", "n", GRT_ENGINE="cuda", GRT_CUDA_DEVICE="", CUDA_VISIBLE_DEVICES=""
    )
    assert "use the cpu engine, or set GRT_CUDA_DEVICE=cpu" in line


@pytest.fixture
def server(served, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(served[0].home))
    monkeypatch.setenv("GRT_ENGINE", "cuda")
    monkeypatch.setenv("GRT_CUDA_DEVICE", DEVICE)
    return served[1]


@pytest.mark.parametrize("chain", [0, 1])
def test_a_tee_runs_a_network_again_and_again(server, chain):
    model, numbers = small_network(0), np.random.default_rng(chain)
    with grt.Session(model, server=server, chain=chain) as session:
        for _ in range(4):
            feeds = {"x": numbers.standard_normal((1, 3, 16, 16), np.float32)}
            assert_same_outputs({"y": session.run(None, feeds)[0]}, oracle(model, feeds))


def test_a_tee_reports_bad_indices_and_reloads(server):
    model = lookup_model()
    with grt.Session(model, server=server, chain=0) as session:
        for ids in ([1, 2], [9, -1, 0], [3, 4]):
            for shift in range(3):
                with pytest.raises(grt.InputError, match="index is out of range"):
                    session.run(None, {"ids": np.array(ids) + 10})
                feeds = {"ids": np.array(ids) - shift}
                assert_same_outputs(
                    dict(zip(("y", "rows"), session.run(None, feeds), strict=True)), oracle(model, feeds)
                )


def test_the_attestation_names_the_engine_and_no_confinement(server, served):
    report = served[0].report("attest", "--nonce", "n")
    assert (report["engine"], report["confinement"]) == ("cuda", [])
