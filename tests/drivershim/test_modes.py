"""The real stack over the tunnel."""

import pytest

import grt_models
from drivershim.prediction_history import History
from gpushim.modes import MODES
from gpuspec.registers import Domain, PowerReg
from gpuspec.skus import SKUS
from support.loopback import TracedGpu, record, skeleton_of, stack
from support.networks import small_network

SPECULATING = [name for name, mode in MODES.items() if mode.speculates]


@pytest.fixture(scope="module")
def skeleton():
    return skeleton_of(small_network(0))


@pytest.fixture(scope="module")
def history():
    """Taught by another model."""
    history = b""
    for seed, mode in enumerate(("mds", "mds", "mds", "pipelined"), 100):
        history = record(
            skeleton_of(grt_models.chain(3)), mode, gpu=TracedGpu(seed=seed), history=history
        ).history
    return history


@pytest.mark.parametrize("chain", [1, 3, 0])
@pytest.mark.parametrize("sku", SKUS)
def test_all_modes_give_the_same_recording_under_any_jitter(skeleton, sku, chain):
    first, *others = (
        record(skeleton, mode, gpu=TracedGpu(sku, seed), chain=chain).result
        for seed, mode in enumerate(MODES)
    )
    assert [layer.jobs for layer in first.layers] == {1: [1] * 5, 3: [3, 2], 0: [5]}[chain]
    assert others == [first] * len(others)


def test_each_technique_saves_what_it_should(history):
    skeleton = skeleton_of(grt_models.chain(30))
    tallies = {mode: record(skeleton, mode, history=history).stats for mode in MODES}
    waits = {mode: stats.reports for mode, stats in tallies.items()}
    assert waits["naive"] == waits["m"] > tallies["m"].register_accesses > 67 * 30
    assert waits["md"] <= 0.3 * waits["m"]
    assert 30 < waits["mds"] <= 3.3 * 30
    assert waits["pipelined"] == 1
    assert tallies["m"].memory_sync_bytes <= 0.05 * tallies["naive"].memory_sync_bytes
    assert tallies["md"].polls_offloaded == 0 < tallies["mds"].polls_offloaded


def test_pipelined_waits_once_however_many_jobs_there_are(history):
    outcome = record(skeleton_of(grt_models.chain(1000)), "pipelined", history=history)
    assert (outcome.result.jobs, outcome.stats.reports) == (1001, 1)
    assert outcome.stats.commits > 20 * len(outcome.wire.sent), "many commits should share a message"


@pytest.mark.parametrize("sku", SKUS)
def test_one_cold_recording_teaches_all_that_the_next_model_needs(skeleton, sku):
    cold = record(skeleton_of(grt_models.chain(2)), "pipelined", gpu=TracedGpu(sku, 1))
    assert 1 < cold.stats.reports <= 56
    assert record(skeleton, "pipelined", gpu=TracedGpu(sku, 2), history=cold.history).stats.reports <= 4


@pytest.mark.parametrize("mode", SPECULATING)
def test_a_wrong_prediction_never_reaches_the_gpu(skeleton, history, mode):
    blocking = record(skeleton, "m")
    clean = record(skeleton, mode, history=history)
    mispredicted = record(skeleton, mode, history=history, mispredict_at=[0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 2, 3])
    assert mispredicted.stats.mispredictions == 12
    assert mispredicted.wire.gpu.trace == blocking.wire.gpu.trace
    assert mispredicted.result == blocking.result
    assert mispredicted.stats.reports <= clean.stats.reports + 12, "each costs one round trip"


class _LyingHistory(History):
    def learn(self, situation, value):
        super().learn(situation, value ^ 3)


@pytest.mark.parametrize("mode", SPECULATING)
def test_a_bad_history_costs_only_time(skeleton, history, mode, monkeypatch):
    honest = record(skeleton, "m")
    with monkeypatch.context() as patch:
        patch.setattr("cloud_recorder.worker.dry_run.History", _LyingHistory)
        lies = record(skeleton, "md").history
    foreign = record(skeleton, mode, gpu=TracedGpu("t860-mp4")).history
    for bad in (lies, foreign, history[:-20], b"\xff" * 99, History(stack().measurement).dump()):
        outcome = record(skeleton, mode, history=bad)
        assert (outcome.result, outcome.wire.gpu.trace) == (honest.result, honest.wire.gpu.trace)
        assert outcome.stats.reports > record(skeleton, mode, history=history).stats.reports


class _NoisyGpu(TracedGpu):
    """A value that the driver tests, and that changes at random: at first the tiler seems busy."""

    def read(self, register):
        value = super().read(register)
        if register == Domain.TILER + PowerReg.PWRTRANS_LO and self.trace.count(self.trace[-1]) == 1:
            return self.clock.random.randrange(1, 1 << 20)
        return value


def test_a_gpu_that_answers_differently_is_recorded_as_it_answers(skeleton, history):
    noisy = record(skeleton, "pipelined", gpu=_NoisyGpu(), history=history)
    assert noisy.stats.mispredictions >= 1
    assert noisy.result == record(skeleton, "m", gpu=_NoisyGpu()).result != record(skeleton, "m").result
