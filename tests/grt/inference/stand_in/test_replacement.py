"""`grt.replace_onnxruntime` reaches every way of opening a session, and `verify` gets the real thing."""

import gc
import os

import numpy as np
import onnxruntime
import pytest
from onnxruntime import InferenceSession

import grt
from grt.inference.model_runner import ModelRunner
from support.commands import descendants
from support.networks import assert_same_outputs, oracle, small_network

MODEL = small_network(0).SerializeToString()
FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)}


class Doubling(InferenceSession):
    def __init__(self, model, factor=2):
        super().__init__(model, providers=["CPUExecutionProvider"])
        self.factor = factor

    def run(self, names, feeds):
        return [self.factor * output for output in super().run(names, feeds)]


def test_earlier_imports_and_subclasses_get_grt_until_the_block_ends(server):
    with grt.replace_onnxruntime(server=server, engine="numpy"):
        plain, derived = InferenceSession(path_or_bytes=MODEL), Doubling(MODEL, factor=3)
        expected = oracle(MODEL, FEEDS)["y"]
    assert not isinstance(InferenceSession(MODEL), grt.Session)
    assert isinstance(plain, onnxruntime.InferenceSession) and isinstance(derived, Doubling)
    for session, factor in ((plain, 1), (derived, 3)):
        with session:
            assert_same_outputs({"y": session.run(None, FEEDS)[0]}, {"y": factor * expected})
            assert session.timings.engine == "numpy"


def test_the_latest_replacement_decides(server):
    with grt.replace_onnxruntime(mode="first"):
        latest = grt.replace_onnxruntime(mode="second")
        with pytest.raises(grt.InputError, match="second"):
            InferenceSession(MODEL)
        latest.undo()
        latest.undo()
        with pytest.raises(grt.InputError, match="first"):
            InferenceSession(MODEL)


def test_a_misspelt_option_is_refused_at_once():
    with pytest.raises(grt.InputError, match="no option 'ofline'"):
        grt.replace_onnxruntime(ofline=True)
    assert not isinstance(InferenceSession(MODEL), grt.Session)


def test_a_librarys_keywords_are_ignored_and_its_dropped_session_ends_the_tee(server):
    before = descendants(os.getpid()).keys()
    with grt.replace_onnxruntime(server=server), pytest.warns(RuntimeWarning, match="keyword 'mode'"):
        session = InferenceSession(MODEL, mode="the library's own", enable_fallback=0)
    session.run(None, FEEDS)
    assert descendants(os.getpid()).keys() - before
    del session
    gc.collect()
    assert not descendants(os.getpid()).keys() - before


def test_verify_compares_with_the_real_onnxruntime(server, monkeypatch):
    run = ModelRunner.run
    with grt.replace_onnxruntime(server=server, verify=True, chain=1), InferenceSession(MODEL) as session:
        session.run(None, FEEDS)
        assert session.last_errors["y"] < 1e-5
        monkeypatch.setattr(
            ModelRunner, "run", lambda *args: {name: 1.01 * value for name, value in run(*args).items()}
        )
        with pytest.raises(grt.GpuError, match=r"differs from onnxruntime's by 0\.01"):
            session.run(None, FEEDS)
        session.run_layers(FEEDS, stop=1)
        with pytest.raises(grt.GpuError, match="differs"):
            session.run_layers()
    with grt.Session(small_network(0), server=server, verify=True, tolerance=0.02) as session:
        session.run(None, FEEDS)
        assert session.last_errors["y"] == pytest.approx(0.01, rel=0.01)


def test_verify_refuses_state_and_a_negative_tolerance():
    with pytest.raises(grt.InputError, match="cannot follow state"):
        grt.Session(MODEL, verify=True, state={"y": "x"})
    with pytest.raises(grt.InputError, match="0 or more"):
        grt.Session(MODEL, verify=True, tolerance=-1)
