import itertools
import json

import onnx
import pytest

import grt_models
from gpushim import batch_timing, messages
from gpushim.messages import Batch, Commit
from gpushim.shim import GpuShim
from replayer.actions import Read
from support.loopback import TracedGpu

RTT_US = 40_000


@pytest.fixture(scope="module")
def traced(served):
    device, url = served
    onnx.save(grt_models.chain(4), device.folder / "chain.onnx")
    record = ("record", "chain.onnx", "--server", url)
    device.run(*record, "-o", "plain.grt")
    slow = ("--link", f"{RTT_US}us,1gbps", "--inject-mispredictions", 2)
    facts = device.report(*record, "-o", "traced.grt", "--trace", "t.json", *slow)
    return device, facts, json.loads((device.folder / "t.json").read_text())["traceEvents"]


def track(events, name):
    (pid,) = (
        event["pid"] for event in events if event["name"] == "process_name" and event["args"]["name"] == name
    )
    return [event for event in events if event["pid"] == pid and event["ph"] != "M"]


def named(events, prefix):
    return [event for event in events if event["name"].startswith(prefix)]


def test_the_timeline_agrees_with_the_report(traced):
    _, facts, events = traced
    cloud, gpu = track(events, "cloud"), track(events, "GPU")
    assert len(named(cloud, "rollback")) == len(named(gpu, "misprediction")) == facts["mispredictions"] == 2
    assert sum(event["args"]["accesses"] for event in gpu if "args" in event) == facts["register_accesses"]
    assert named(cloud, "stall: kernel:exit")[-1]["dur"] >= RTT_US
    assert max(event["ts"] + event.get("dur", 0) for event in events) == pytest.approx(
        1e6 * facts["seconds"], rel=0.2
    )


def test_slices_never_overlap_and_messages_take_the_links_time(traced):
    events = traced[2]
    for name in ("cloud", "link", "GPU"):
        slices = [event for event in track(events, name) if event["ph"] == "X"]
        assert all(0 <= a["ts"] < a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices))
    down = named(track(events, "link"), "to the device")
    assert down
    for begin, end in zip(down[::2], down[1::2], strict=True):
        assert (begin["ph"], end["ph"], begin["id2"]["local"]) == ("b", "e", end["id2"]["local"])
        assert end["ts"] - begin["ts"] >= RTT_US / 2


def test_the_timeline_holds_nothing_of_the_model(traced):
    device, _, events = traced
    assert {key for event in events for key in event.get("args", ())} == {
        "name",
        "sort_index",
        "accesses",
        "submissions",
    }
    text = (device.folder / "t.json").read_text()
    facts = device.report("inspect", "traced.grt")
    assert not any(
        secret in text for secret in (*facts["layers"], facts["device"], "chain.onnx", "127.0.0.1")
    )


def test_inspect_ranks_functions_with_it(traced):
    device, recorded, _ = traced
    assert (device.folder / "plain.grt").read_bytes() == (device.folder / "traced.grt").read_bytes()
    facts = device.report("inspect", "traced.grt", "--trace", "t.json", "--jobs", "--page-tables")
    assert sum(facts["round_trips_by_function"].values()) == recorded["blocking_round_trips"]
    assert facts["round_trips_by_function"]["(connecting)"] == 4
    counts = list(facts["accesses_by_function"].values())
    assert counts == sorted(counts, reverse=True) != []
    assert (len(facts["decoded_jobs"]), len(facts["page_tables"])) == (recorded["jobs"], 1)

    other = json.loads((device.folder / "t.json").read_text())
    other["otherData"]["recording_sha256"] = "0" * 64
    (device.folder / "other.json").write_text(json.dumps(other))
    assert "another recording" in device.refusal(2, "inspect", "traced.grt", "--trace", "other.json")
    assert "not a timeline" in device.refusal(2, "inspect", "traced.grt", "--trace", "plain.grt")


def test_a_timeline_is_written_whole_or_not_at_all(traced):
    device, record = traced[0], ("record", "chain.onnx", "-o", "never.grt", "--trace")
    assert "cannot write" in device.refusal(2, *record, "nowhere/t.json")
    assert "different files" in device.refusal(2, *record, "./never.grt")
    assert "cannot understand" in device.refusal(2, *record, "never.json", "--shape", "x=big")


def test_it_is_bounded_and_costs_no_byte_when_off(monkeypatch):
    monkeypatch.setattr(batch_timing, "MAX_TIMED_BATCHES", 3)
    gpu, batch = TracedGpu(), Batch(0, [Read(0), Commit("test", awaited=True)])
    watch = batch_timing.Stopwatch(GpuShim(gpu, gpu.sku))
    assert [len(watch.execute(batch)) for _ in range(5)] == [1] * 5
    assert (len(watch.take()), watch.take()) == (3, [])
    assert b"times" not in messages.encode(batch)
