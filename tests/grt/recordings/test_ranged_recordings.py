"""A model with ranges and a branch on data is recorded like any other, and replays on every engine."""

import os
from pathlib import Path

import pytest

import grt
import grt_models
from gpushim.modes import MODES
from gpuspec.skus import SKUS
from replayer.verify import verify
from support.loopback import TracedGpu, record, skeleton_of
from support.networks import assert_same_outputs, oracle
from support.ranged_model import DIMS, ranged_feeds, ranged_model, ranged_split


@pytest.mark.parametrize("chain", [0, 1])
@pytest.mark.parametrize("sku", SKUS)
@pytest.mark.parametrize("driver", ["mali", "panfrost"])
def test_all_modes_give_one_recording_and_a_warm_one_waits_once(driver, sku, chain):
    source = os.environ.get("GRT_TEST_KERNEL_SOURCE") if driver == "panfrost" else None
    if driver == "panfrost" and not source:
        pytest.skip("GRT_TEST_KERNEL_SOURCE names no Linux 6.1 tree; scripts/fetch_panfrost.sh makes one")
    options = {"chain": chain, "driver": driver, "kernel_source": source and str(Path(source).absolute())}
    history = b""
    for seed in (100, 101, 102):
        teacher = skeleton_of(grt_models.chain(3))
        history = record(teacher, "pipelined", gpu=TracedGpu(sku, seed), history=history, **options).history
    outcomes = {
        mode: record(ranged_split().skeleton, mode, gpu=TracedGpu(sku, seed), history=history, **options)
        for seed, mode in enumerate(MODES)
    }
    warm = outcomes["pipelined"]
    assert all(outcome.result == warm.result for outcome in outcomes.values())
    assert warm.result.size_table and warm.stats.reports == 1
    verify(warm.result, "a-device", SKUS[sku], warm.wire.gpu.memory)


@pytest.mark.parametrize(("engine", "chain"), [("cpu", 1), ("numpy", 0), ("cuda", 0)])
def test_a_tee_follows_the_sizes_and_the_branches(served, monkeypatch, engine, chain):
    """The cuda engine writes cells in its mirror of memory, while the TEE and the checks use the original."""
    if engine == "cuda":
        torch = pytest.importorskip("torch", reason="the cuda engine needs PyTorch")
        monkeypatch.setenv("GRT_CUDA_DEVICE", "cuda" if torch.cuda.is_available() else "cpu")
    device, url = served
    monkeypatch.setenv("GRT_HOME", str(device.home))
    model = ranged_model()
    grt.record(model, dims=DIMS, server=url, chain=chain)
    recording = grt.record(model, dims=DIMS, server=url, chain=chain)
    assert recording.report["blocking_round_trips"] == 5
    with grt.Session(model, recording=recording, engine=engine) as session:
        for feeds in ranged_feeds():
            outputs = dict(zip(("y", "found"), session.run(None, feeds), strict=True))
            assert_same_outputs(outputs, oracle(model, feeds))
        assert not session.fallbacks
