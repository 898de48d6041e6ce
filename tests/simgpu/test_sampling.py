"""The choice of a token on every engine, against the chances that transformers' filters leave."""

import numpy as np
import pytest
from onnx import helper

from grt.model import Model
from grt.sealed import Sampling
from simgpu.engine.reference.sampling import uniform
from support.engines import ENGINES
from support.networks import graph_model, run_on_engine

LOGITS = np.random.default_rng(0).standard_normal(21, np.float32) * 1.5
DRAWS = 4000


def drawn(engine, logits, settings, draws):
    count = len(draws)
    feeds = {"logits": np.tile(logits, (count, 1)), "settings": np.tile(settings, (count, 1)), "draws": draws}
    model = graph_model([helper.make_node("Sample", list(feeds), ["y"], domain="ai.grt")], feeds)
    model.opset_import.append(helper.make_opsetid("ai.grt", 1))
    return run_on_engine(Model.load(model).split(), feeds, ENGINES[engine]())["y"]


def chances(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    torch = pytest.importorskip("torch", reason="the oracle needs PyTorch")
    process = pytest.importorskip("transformers.generation.logits_process", reason="it is the oracle")
    filters = [
        process.TemperatureLogitsWarper(temperature),
        process.TopKLogitsWarper(top_k or len(LOGITS)),
        process.TopPLogitsWarper(top_p),
        process.MinPLogitsWarper(min_p),
    ]
    return process.LogitsProcessorList(filters)(None, torch.tensor(LOGITS)[None]).softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.6},
        {"temperature": 3.0},
        {"top_k": 4},
        {"top_p": 0.7},
        {"top_p": 0.0},
        {"min_p": 0.25},
        {"temperature": 2.0, "top_k": 12, "top_p": 0.8, "min_p": 0.45},
    ],
    ids=str,
)
def test_tokens_come_with_the_chances_that_the_filters_leave(settings):
    wanted = chances(**settings)
    by_seed = np.stack([np.arange(DRAWS), np.full(DRAWS, 7)], 1)
    for draws in (by_seed, by_seed[:, ::-1].copy()):
        tokens = drawn("cpu", LOGITS, Sampling(**settings).inputs()["sampling"][:, :4], draws)
        shares = np.bincount(tokens, minlength=len(LOGITS)) / DRAWS
        assert not shares[wanted == 0].any()
        assert (abs(shares - wanted) <= 4.5 * np.sqrt(wanted * (1 - wanted) / DRAWS) + 1 / DRAWS).all()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("logits", "temperature", "allowed"),
    [
        ([1, 5, 5, 2], 0, {1}),
        ([np.nan, 1, np.inf, np.inf], 1, {2}),
        ([np.nan, -np.inf, np.nan], 1, {0}),
        ([np.nan, 3, -np.inf, 3], 1, {1, 3}),
        ([-3e38, 3e38, 0], 1e-30, {1}),
    ],
)
def test_ties_and_numbers_that_are_not_finite(engine, logits, temperature, allowed):
    draws = np.stack([np.arange(40), np.zeros(40, np.int64)], 1)
    assert set(drawn(engine, np.float32(logits), np.float32([temperature, 0, 0, 0]), draws)) == allowed


@pytest.mark.parametrize("settings", [(1, 0, 0, 0), (2, 300, 0.9, 0), (0.7, 0, 0, 0.2)], ids=str)
def test_a_long_vocabulary_with_gaps_gives_the_reference_engines_tokens(settings):
    logits = np.random.default_rng(1).standard_normal(1500, np.float32)
    logits[:70] = logits[500:900] = logits[-100:] = -np.inf
    draws = np.stack([np.arange(200), np.zeros(200, np.int64)], 1)
    found, wanted = (drawn(engine, logits, np.float32(settings), draws) for engine in ("cpu", "numpy"))
    assert found.tolist() == wanted.tolist()


def test_the_draws_are_those_of_splitmix64():
    """Its first output from the state 0 is 0xE220A8397B1DCDAF, and the state 0 itself gives 0."""
    step = 0x9E3779B97F4A7C15
    assert uniform(-step, 1) == (0xE220A8397B1DCDAF >> 11) / 2**53
