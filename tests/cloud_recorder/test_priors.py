"""A reference device's history, as a recorder's prior: what it saves, and what it cannot do."""

import json
import random
import signal

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grt_models
from cloud_recorder import history_file
from cloud_recorder.history_file import MAGIC, MAX_FILE_SIZE, ReferenceHistory
from cloud_recorder.server.priors import load_priors
from drivershim.prediction_history import MAX_ENTRIES, MAX_PRIOR_ERRORS, History, distil
from grt.bench import first_recording
from grt.errors import InputError
from grt.home.folder import Home
from grt.model import Model
from grt.recordings.history_export import export_history
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt_trust.attestation.policy import load_policy
from grt_trust.errors import Malformed
from replayer.verify import open_recording
from support.commands import WAIT_SECONDS, Device
from support.loopback import TracedGpu, record, skeleton_of, stack
from support.networks import small_network

SKELETON = skeleton_of(grt_models.chain(4))
OTHER_MODEL = Model.load(small_network(0)).split().skeleton


@pytest.fixture(scope="module")
def cold():
    return record(SKELETON, "pipelined")


@pytest.fixture(scope="module")
def prior(cold):
    return distil(cold.history)[1]


def lies(prior, seed):
    """A prior with every outcome wrong: some by one bit, and some absurdly."""
    choose = random.Random(seed).choice
    return {key: value ^ choose([1, 2, 0x100, 2**32 - 1, 2**63]) for key, value in prior.items()}


def write(path, outcomes, sku="g71-mp8", driver="mali", version=None):
    version = version or stack().drivers["mali"].version
    path.write_bytes(history_file.encode([ReferenceHistory(driver, sku, version, outcomes)]))
    return str(path)


def test_a_new_device_takes_five_round_trips_and_teaches_the_recorder_nothing(tmp_path, cold, prior):
    lab = Device(tmp_path / "lab")
    reference, phone, misled = Home(lab.home), Home(tmp_path / "phone"), Home(tmp_path / "misled")
    reference.ensure()
    phone.ensure(maker=lab.home, recorder=False)
    misled.ensure("g52-mp2", maker=lab.home, recorder=False)
    reference.write_history(cold.history)
    (exported,) = lab.report("history", "export", "-o", "g71")["histories"]
    assert (exported["driver"], exported["sku"]) == ("mali", "g71-mp8")
    write(lab.folder / "stale", lies(prior, 0), version="0" * 64)
    write(lab.folder / "unoffered", prior, driver="panfrost")
    write(lab.folder / "hostile", lies(prior, 1), sku="g52-mp2")

    def round_trips(recording):
        return recording.report["blocking_round_trips"]

    with lab.serving("--history", "stale", "g71", "--history=unoffered", "hostile") as (url, process):
        with RecordingProvider(phone, url) as provider:
            assert round_trips(provider.record(OTHER_MODEL, RecordOptions(cold=True))) > 10
            (phone.folder / "history").unlink()
            assert round_trips(provider.record(OTHER_MODEL, RecordOptions())) == 5
        with RecordingProvider(misled, url) as provider:
            first, second = (provider.record(OTHER_MODEL, RecordOptions()) for _ in range(2))
            (misled.folder / "history").unlink()
            as_new = provider.record(OTHER_MODEL, RecordOptions())
            ignoring = provider.record(OTHER_MODEL, RecordOptions(cold=True))
        process.send_signal(signal.SIGINT)
        process.wait(WAIT_SECONDS)
        log = [json.loads(line) for line in process.stderr]

    assert round_trips(second) == 5 < round_trips(first) == round_trips(as_new)
    assert first.report["mispredictions"] > ignoring.report["mispredictions"]
    policy = load_policy(misled.folder)
    assert open_recording(first.data, policy) == open_recording(ignoring.data, policy)
    events = {line["file"]: line for line in log if "file" in line}
    assert {file: line["event"] for file, line in events.items()} == {
        "stale": "history ignored",
        "g71": "history loaded",
        "unoffered": "history ignored",
        "hostile": "history loaded",
    }
    assert events["stale"]["level"] == "warning" and "export it again" in events["stale"]["reason"]


@pytest.mark.parametrize("mode", ["mds", "pipelined"])
def test_a_wrong_prior_costs_a_few_round_trips_and_changes_nothing_else(prior, mode):
    clean = record(SKELETON, mode)
    of_another_gpu = distil(record(SKELETON, mode, gpu=TracedGpu("t860-mp4")).history)[1]
    for wrong in (lies(prior, 2), of_another_gpu):
        outcome = record(SKELETON, mode, prior=wrong)
        assert outcome.result == clean.result and outcome.history == clean.history
        assert outcome.wire.gpu.trace == clean.wire.gpu.trace
        assert outcome.stats.mispredictions > 0
        assert outcome.stats.reports <= clean.stats.reports + 2 * MAX_PRIOR_ERRORS


@pytest.mark.parametrize("mode", ["mds", "pipelined"])
def test_a_device_with_a_stale_or_partial_history_is_no_worse_off_than_a_new_one(cold, mode):
    prior = distil(record(SKELETON, mode).history)[1]
    new = record(OTHER_MODEL, mode, prior=prior).stats.reports
    of_one_submission = record(SKELETON, "pipelined", chain=0).history
    partial = History(distil(cold.history)[0], cold.history)
    partial._entries = dict(list(partial._entries.items())[::3])
    for history in (History("an older stack").dump(), b"corrupt", of_one_submission, partial.dump()):
        assert record(OTHER_MODEL, mode, history=history, prior=prior).stats.reports <= new


def test_only_the_drivers_that_have_a_usable_history_are_exported(tmp_path, cold):
    home = Home(tmp_path)
    for driver, history in (("mali", cold.history), ("pico", cold.history), ("panfrost", b"corrupt")):
        home.write_history(history, driver)
    assert [it.driver for it in export_history(home, tmp_path / "all")] == ["mali", "pico"]
    assert [it.driver for it in export_history(home, tmp_path / "one", "pico")] == ["pico"]
    with pytest.raises(InputError, match="no history with the driver 'panfrost'; first record a model"):
        export_history(home, tmp_path / "none", "panfrost")
    assert not (tmp_path / "none").exists()


def test_an_export_does_not_show_which_model_was_recorded():
    skeletons = (skeleton_of(grt_models.chain(jobs)) for jobs in (10, 150))
    histories = [record(skeleton, "pipelined").history for skeleton in skeletons]
    histories.append(record(skeleton_of(grt_models.serialize("mnist")), "pipelined").history)
    assert len(set(histories)) == 3
    assert len({msgspec.msgpack.encode(distil(history)) for history in histories}) == 1


def test_files_for_one_gpu_are_merged_and_predict_nothing_where_they_disagree(tmp_path):
    paths = [write(tmp_path / "a", {1: 5, 2: 6}), write(tmp_path / "b", {2: 7, 3: 8, 1: 5})]
    assert list(load_priors(paths, stack().drivers).values()) == [{1: 5, 2: None, 3: 8}]


def test_version_1_of_the_file_is_as_specified():
    body = [{"driver": "mali", "sku": "g71-mp8", "stack": "ab", "outcomes": {1: 2, 3: None}}]
    data = b"GRT-HIS\n\1\0\0\0" + msgspec.msgpack.encode(body)
    histories = history_file.decode("f", data)
    assert histories == [ReferenceHistory(**body[0])] and history_file.encode(histories) == data


def file_of(**changes):
    body = [{"driver": "mali", "sku": "g71-mp8", "stack": "ab", "outcomes": {1: 2}} | changes]
    return MAGIC + b"\1\0\0\0" + msgspec.msgpack.encode(body)


BAD_FILES = {
    "empty": (b"", "not an exported history; make one with `grt history export`"),
    "later": (MAGIC + b"\2\0\0\0", "has version 2, and this release reads 1; upgrade grt"),
    "cut": (file_of()[:-3], "is damaged"),
    "negative": (file_of(outcomes={1: -1}), "is damaged"),
    "crowded": (file_of(outcomes=dict.fromkeys(range(MAX_ENTRIES + 1), 0)), "is damaged"),
    "large": (file_of() + bytes(MAX_FILE_SIZE), "above the limit"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_an_unreadable_file_is_refused_with_its_cause(tmp_path, name):
    data, cause = BAD_FILES[name]
    (tmp_path / name).write_bytes(data)
    with pytest.raises(Malformed, match=f"{name}' .*{cause}"):
        load_priors([str(tmp_path / name)], stack().drivers)


def test_a_missing_file_stops_the_recorder(device):
    assert "cannot read the history 'none'" in device.refusal(
        2, "serve", "--port", 0, GRT_SERVE_HISTORY="none"
    )


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(file_of()) - 1), st.binary(min_size=1, max_size=3))
def test_an_altered_file_is_read_or_refused(place, noise):
    try:
        assert history_file.decode("f", file_of()[:place] + noise + file_of()[place + 1 :])
    except Malformed as error:
        assert str(error).isprintable()


@pytest.mark.slow
def test_the_benchmark_finds_five_round_trips_where_a_cold_recording_takes_many():
    (row,) = first_recording.measure("t860-mp4", ["mali"], {"small": OTHER_MODEL})
    assert row["with_prior"] == 5 and row["cold"] > 10
