"""What the cuda engine does for language models that random shaders do not show."""

import numpy as np
import pytest

from gpuspec import shaders
from gpuspec.shaders import Instruction, Shader, View
from grt.home.folder import Home
from grt.language.generation import Generator
from grt.model import Model
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.sealed import Sampling
from grt_models import language
from simgpu.engine import JobBuffer
from support.engines import cuda_engine
from support.random_shaders import cases, check
from support.random_shaders_memory import array_of
from support.sealed import tiny_checkpoint

torch = pytest.importorskip("torch", reason="the cuda engine needs PyTorch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402


@pytest.mark.parametrize(
    "family",
    [
        "block multiplication",
        "transposed block multiplication",
        "block lookup",
        "integer multiplication",
        "attention",
    ],
)
def test_many_bands_give_what_one_does(monkeypatch, family):
    monkeypatch.setattr("simgpu.engine.cuda.values._BAND", 500)
    for case in cases(family, 8, budget=300):
        assert check(cuda_engine(), case).refusal is None, case


def test_a_number_that_is_not_finite_reaches_only_the_tokens_that_see_it():
    numbers = np.random.default_rng(0)
    for case in cases("attention", 12, budget=100, alone=True):
        if case.shader.main_op.scale > 0.25:  # A weight could underflow to 0, and make NaN of an infinity.
            continue
        _, keys, values, _ = (array_of(view, case.buffers) for view in case.shader.operands)
        for tensor, spike in ((keys, np.nan), (values, np.nan), (values, np.inf), (values, -np.inf)):
            tensor[tuple(numbers.integers(tensor.shape))] = spike
        assert check(cuda_engine(), case).refusal is None, case


class LargestResult(TorchDispatchMode):
    """Finds the largest tensor that is made or copied."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view and op is not torch.ops.aten.scatter_.src:
            self.elements = max(self.elements, result.numel())
        return result


def test_a_cache_is_updated_where_it_lies_and_stays_coherent():
    """The data and the output are two entries of the job's buffer table, with one address."""
    engine, length = cuda_engine(), 100
    engine.scrub()
    cache, new = np.zeros((2, length, 8), "f2"), np.zeros((2, 3, 8), "f2")
    positions, flag = np.zeros(3, np.int64), np.zeros(1, np.uint32)
    arrays = (cache, positions, flag, new)
    buffers = [JobBuffer(each.reshape(-1).view("u1").data, n << 20) for n, each in enumerate(arrays, 1)]
    buffers = [JobBuffer(buffers[0].data.toreadonly(), buffers[0].address), *buffers[1:], buffers[0]]
    data, output = (View(n, "float16", 0, cache.shape, (8 * length, 8, 1)) for n in (0, 4))
    operands = (
        data,
        View(1, "int64", 0, new.shape, (0, 1, 0)),
        View(2, "uint32", 0, (), ()),
        View(3, "float16", 0, new.shape, (24, 8, 1)),
    )
    head = (Instruction("head", "float16"),)
    job = engine.prepare(Shader(0, 1, shaders.Scatter("set", 1), operands, (), head, output), buffers)
    job()
    chain, wanted, numbers = engine.join([job]), cache.copy(), np.random.default_rng(0)
    for step in range(12):
        engine.release(2 << 20, 3 << 20)
        positions[:], new[:] = numbers.integers(0, 6, 3), numbers.integers(1, 99, new.shape)
        for token, position in enumerate(positions):
            wanted[:, position] = new[:, token]
        with LargestResult() as seen:
            chain()
        assert seen.elements <= length
        if step % 4 == 1:  # The host reads one vector, and changes it.
            engine.release((1 << 20) + 16, 16)
            cache[0, 1] += 1
            wanted[0, 1] += 1
    engine.release(0, 1 << 30)
    assert np.array_equal(cache, wanted) and not flag


def test_a_quantised_model_generates_the_cpu_engines_tokens_with_no_fallback(served, tmp_path, monkeypatch):
    monkeypatch.setenv("GRT_CUDA_DEVICE", "cuda" if torch.cuda.is_available() else "cpu")
    checkpoint = tiny_checkpoint(tmp_path / "model", "llama", eos_token_id=[])
    model = Model.load(language.build_lazily(checkpoint, 64, quantise="q4_0"))
    prompt, answers = [n * n % 47 for n in range(20)], {}
    sampled = Sampling(temperature=3, top_k=20, top_p=0.9, repetition_penalty=1.3, seed=1)
    for engine in ("cpu", "cuda"):
        generator = Generator(model)
        with RecordingProvider(Home(served[0].home), served[1], engine=engine) as provider:
            provider.open_or_record(model, "tiny", generator.split, RecordOptions(chain=0))
            generator.load(provider.tee)
            answers[engine] = [list(generator.generate(prompt, 8, each)) for each in (Sampling(), sampled)]
            assert (provider.tee.engine.name, list(provider.tee.fallbacks)) == (engine, [])
    assert answers["cuda"] == answers["cpu"]
