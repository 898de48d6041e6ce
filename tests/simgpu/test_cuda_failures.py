"""A card's failure is an error, and a job that is left to numpy is reported. The failures are injected."""

import contextlib
import gc
import json
import weakref

import numpy as np
import onnx
import pytest

import grt
from gpuspec.shaders import Instruction, MatrixProduct, Shader, View
from simgpu.engine import EngineFailure, JobBuffer
from support.networks import assert_same_outputs, oracle, small_network

torch = pytest.importorskip("torch", reason="the cuda engine needs PyTorch")

from simgpu.engine.cuda import CudaEngine, products  # noqa: E402
from simgpu.engine.cuda.card import Card, CudaCard  # noqa: E402

BASE = 0x8000_0000
ILLEGAL_ADDRESS = "CUDA error: an illegal memory access was encountered\nCompile with TORCH_USE_CUDA_DSA"
NO_KERNEL = "\"addmm_cuda\" not implemented for 'Float'"


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def squaring(engine):
    """A job that squares a matrix of ones, and the memory whose second half gets the result."""
    memory = np.ones(8, np.float32)
    matrix, result = (View(0, "float32", offset, (2, 2), (2, 1)) for offset in (0, 4))
    shader = Shader(0, 1, MatrixProduct(), (matrix, matrix), (), (Instruction("head", "float32"),), result)
    return engine.prepare(shader, [JobBuffer(memory.view("u1").data, BASE)]), memory


@pytest.fixture
def card():
    return Card(torch.device("cpu"))


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), "ran out of memory"),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"),
            "ran out of memory",
        ),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "ran out of memory"),
        (MemoryError(), "ran out of memory"),
        (torch.AcceleratorError("unspecified launch failure"), "unspecified launch failure"),
        (RuntimeError(ILLEGAL_ADDRESS), r"illegal memory access was encountered\); check the card"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), "CUDNN_STATUS_EXECUTION_FAILED"),
    ],
)
def test_a_failure_is_an_error_and_the_job_stays_on_the_card(card, monkeypatch, error, words):
    engine = CudaEngine(card)
    job, _ = squaring(engine)
    with monkeypatch.context() as patch, pytest.raises(EngineFailure, match=words):
        patch.setattr(products, "matrix_product", raising(error))
        job()
    job()
    assert job.resident and not engine.fallbacks


@pytest.mark.parametrize("sign", ["the job has run before", "it runs in a chain", "the card is dead"])
def test_an_error_with_an_unknown_message_is_a_failure_if(sign, card, monkeypatch):
    engine = CudaEngine(card)
    job, _ = squaring(engine)
    if sign == "the card is dead":
        monkeypatch.setattr(card, "wait", raising(RuntimeError("gone")))
    else:
        job()
    monkeypatch.setattr(products, "matrix_product", raising(RuntimeError("gone")))
    with pytest.raises(EngineFailure, match="gone"):
        (engine.join([job]) if sign == "it runs in a chain" else job)()


def test_a_failure_outside_any_job_is_an_error_too(card, monkeypatch):
    engine = CudaEngine(card)
    squaring(engine)[0]()
    for owner, name in ((torch, "zeros"), (torch.Tensor, "copy_"), (torch.Tensor, "zero_")):
        monkeypatch.setattr(owner, name, raising(RuntimeError(ILLEGAL_ADDRESS)))
    for action in (lambda: squaring(CudaEngine(card)), lambda: engine.release(BASE, 32), engine.scrub):
        with pytest.raises(EngineFailure, match="illegal memory access"):
            action()


def test_a_refused_job_runs_on_numpy_and_is_listed_once(card, monkeypatch):
    engine = CudaEngine(card)
    job, memory = squaring(engine)
    monkeypatch.setattr(products, "matrix_product", raising(RuntimeError(NO_KERNEL)))
    job(), job()
    assert (memory[4:] == 2).all()
    assert engine.fallbacks == [f"MatrixProduct to float32 [2, 2]: {NO_KERNEL}"]
    engine.scrub()
    assert not engine.fallbacks


class FakeGraph:
    alive = None  # a weak set, which each test gets afresh

    def __init__(self):
        self.alive.add(self)

    def capture_begin(self, *_, **__):
        pass

    capture_end = replay = pool = capture_begin


@pytest.fixture
def fake_card(monkeypatch):
    """The real `CudaCard`, over a `torch.cuda` that does nothing."""
    for name in ("Stream", "synchronize", "empty_cache", "device", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    monkeypatch.setattr(FakeGraph, "alive", weakref.WeakSet())
    return CudaCard(torch.device("cpu"))


def failing_in_capture(message):
    runs = iter([lambda: None, raising(RuntimeError(message))])
    return lambda: next(runs)()


def test_no_graph_is_destroyed_while_another_on_its_stream_may_run(fake_card):
    for _ in range(3):
        fake_card.run_and_capture(lambda: None)
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        fake_card.run_and_capture(failing_in_capture("operation not permitted when stream is capturing"))
    gc.collect()
    assert len(FakeGraph.alive) == 4
    fake_card.free()
    gc.collect()
    assert not FakeGraph.alive


def test_a_capture_does_not_hide_a_lack_of_memory(fake_card):
    with pytest.raises(RuntimeError, match="out of memory"):
        fake_card.run_and_capture(failing_in_capture("CUDA error: out of memory"))


# Every Python process runs this as it starts. In a TEE it makes products fail while a file holds a message.
# A CUDA error then sticks, as on a card, so that not even a scrub succeeds.
SABOTAGE = """
import pathlib, sys

if "client_tee" in sys.orig_argv:
    import torch

    message, multiply = pathlib.Path(__file__).with_name("message"), torch.Tensor.__matmul__

    def fail(*_):
        raise RuntimeError(message.read_text())

    def product(a, b):
        if message.exists() and b.ndim == 2:
            if message.read_text().startswith("CUDA error"):
                torch.Tensor.zero_ = fail
            fail()
        return multiply(a, b)

    torch.Tensor.__matmul__ = product
"""
FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)}


@pytest.fixture
def message(tmp_path, served, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    settings = {
        "PYTHONPATH": tmp_path,
        "GRT_HOME": served[0].home,
        "GRT_ENGINE": "cuda",
        "GRT_CUDA_DEVICE": "cpu",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    return tmp_path / "message"


def test_a_session_warns_of_a_fallback_and_raises_for_a_failure(served, message, capfd):
    model = small_network(0)
    with grt.Session(model, server=served[1]) as session:
        session.run(None, FEEDS)
        assert session.fallbacks == []

        message.write_text("CUDA out of memory")
        with pytest.raises(grt.GpuError, match="ran out of memory"):
            session.run(None, FEEDS)

        message.write_text(NO_KERNEL)
        with pytest.warns(RuntimeWarning, match="ran slowly on numpy.*not implemented") as caught:
            for _ in range(2):
                assert_same_outputs({"y": session.run(None, FEEDS)[0]}, oracle(model, FEEDS))
        assert len(caught) == 1 and session.fallbacks == [f"MatrixProduct to float32 [1, 10]: {NO_KERNEL}"]
    assert "Traceback" not in capfd.readouterr().err


def test_the_command_reports_a_fallback_and_ends_with_5_for_a_failure(served, message, tmp_path):
    device, url = served
    onnx.save(small_network(0), tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", **FEEDS)
    words = ("run", tmp_path / "model.onnx", "--input", tmp_path / "in.npz", "--server", url, "-o")

    message.write_text(NO_KERNEL)
    done = device.attempt(*words, tmp_path / "slow.npz", "--json")
    (job,) = json.loads(done.stdout)["fallbacks"]
    assert NO_KERNEL in job and job in done.stderr

    message.write_text(ILLEGAL_ADDRESS)
    assert "the CUDA card failed (CUDA error: an illegal" in device.refusal(5, *words, tmp_path / "none.npz")
    assert not (tmp_path / "none.npz").exists()
