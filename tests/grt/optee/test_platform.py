"""The platform optee as its users meet it."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import grt
from grt.home.folder import Home
from grt.tee.client import Tee
from grt_trust import identity_store
from grt_trust.attestation import revocations
from support.commands import Device, descendants, is_running, wait_until
from support.networks import graph_model, small_network
from support.parties import edit_policy
from support.ranged_model import DIMS, ranged_feeds, ranged_model

pytestmark = pytest.mark.optee

FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)}
OPTEE = ("--platform", "optee")
REPLAY = ("replay", "m.grt", "--input", "in.npz", "-o", "out.npz", "--model")


@pytest.fixture(autouse=True)
def _built_and_at_home(machine, home, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(home.folder))


@pytest.fixture(scope="module")
def phone(machine, home):
    """A device with m.onnx, its recording m.grt, and the process TEE's outputs."""
    phone = Device(home.folder.parent)
    onnx.save(small_network(0), phone.folder / "m.onnx")
    phone.run("record", "m.onnx", "-o", "m.grt")
    phone.expected = phone.outputs("replay", "m.grt", "--model", "m.onnx", feeds=FEEDS)
    return phone


@pytest.fixture
def other(phone, tmp_path):
    """A copy of that device, which a test may change."""
    return Device(shutil.copytree(phone.folder, tmp_path / "other"))


def emulators(pid=None):
    return [child for child, line in descendants(pid or os.getpid()).items() if "grt-gpu" in line]


def assert_same_bits(first, second):
    assert [(each.shape, each.tobytes()) for each in first] == [
        (each.shape, each.tobytes()) for each in second
    ]


def test_a_second_build_does_nothing(phone):
    assert phone.report("platform", "build", "optee")["built"] == []


def test_the_demo_tells_its_story(phone):
    story = phone.run("demo", *OPTEE)
    assert story.count("a bus error") == 2 and "zeros" in story and len(story.splitlines()) < 24


def test_run_records_by_a_process_tee_says_so_and_times_layers(phone):
    done = phone.attempt(
        "run", "m.onnx", "--input", "in.npz", "-o", "new.npz", "--layers", ":", "--chain", 2, *OPTEE
    )
    assert done.returncode == 0 and "cannot record yet" in done.stderr and "Milliseconds" in done.stdout
    assert_same_bits(np.load(phone.folder / "new.npz").values(), phone.expected.values())


def test_a_revoked_recorder_is_refused_by_the_provisioned_policy(other):
    other.run("trust", "revoke", other.report("inspect", "m.grt")["recorder"])
    replay = ("replay", "m.grt", "--model", "m.onnx", "--input", "in.npz", "-o", "no.npz")
    assert "is revoked" in other.refusal(3, *replay, *OPTEE)


def test_weights_that_the_secure_world_seals_open_on_both_platforms(phone):
    phone.run("seal", "weights", "m.onnx", "-o", "m.weights", *OPTEE)
    for platform in ("process", "optee"):
        outputs = phone.outputs(
            "replay", "m.grt", "--model", "m.weights", "--platform", platform, feeds=FEEDS
        )
        assert_same_bits(outputs.values(), phone.expected.values())


def test_a_running_session_follows_a_signed_list_at_its_limits(other, tmp_path):
    authority = Device(shutil.copytree(other.folder, tmp_path / "authority"))
    ids = [f"{number:040x}" for number in range(revocations.MAX_IDS - 1)]
    code = [f"{number:064x}" for number in range(revocations.MAX_MEASUREMENTS)]
    edit_policy(authority.home, "keys = []", f"keys = {ids}")
    edit_policy(authority.home, "measurements = []", f"measurements = {code}")
    recording, recorder = (other.folder / "m.grt").read_bytes(), other.report("inspect", "m.grt")["recorder"]
    edit_policy(other.home, "\n[recorders]", "\n[recorders]\nmax_revocation_age_days_at_replay = 1\n")

    def install_a_list():
        authority.run("trust", "revocations", "-o", "list.json")
        other.run("trust", "add", authority.folder / "list.json")

    with Tee(Home(other.home), platform="optee") as tee:
        with pytest.raises(grt.TrustError, match="requires recent revocations"):
            tee.open(recording)
        install_a_list()
        tee.open(recording)
        authority.run("trust", "revoke", recorder)
        install_a_list()
        with pytest.raises(grt.TrustError, match=f"{recorder} is revoked"):
            tee.open(recording)
        assert len(emulators()) == 1


def test_sealed_weights_follow_generations_on_both_platforms(phone, other, tmp_path):
    other.run("seal", "weights", "m.onnx", "-o", "old.weights")
    newer = Device(shutil.copytree(other.folder, tmp_path / "newer"))
    newer.run("trust", "endorse", "--generation", 4000)
    newer.run("seal", "weights", "m.onnx", "-o", "new.weights", *OPTEE)
    for words in (("old.weights", *OPTEE), ("new.weights",)):
        outputs = newer.outputs("replay", "m.grt", "--model", *words, feeds=FEEDS)
        assert_same_bits(outputs.values(), phone.expected.values())
    assert "sealed by code of generation 4000" in other.refusal(
        3, *REPLAY, newer.folder / "new.weights", *OPTEE
    )


def test_revoked_code_replays_only_plain_weights_and_not_at_all_once_fused(other):
    other.run("seal", "weights", "m.onnx", "-o", "own.weights")
    edit_policy(other.home, "measurements = []", f"measurements = {[other.report('attest')['measurement']]}")
    other.run("trust", "revocations", "-o", "list.json")
    other.run(*REPLAY, "m.onnx", *OPTEE)
    for words in ((*REPLAY, "own.weights"), ("seal", "weights", "m.onnx", "-o", "no.weights")):
        assert "is revoked, so it seals and opens no data" in other.refusal(3, *words, *OPTEE)
    identity_store.blow_endorsed_only_fuse(other.home)
    assert "boots only endorsed code" in other.refusal(3, *REPLAY, "m.onnx", *OPTEE)


def test_a_home_that_requires_optee_still_records_for_it(other, monkeypatch):
    edit_policy(other.home, "# platforms =", "platforms =")
    monkeypatch.setenv("GRT_HOME", str(other.home))
    model = graph_model([helper.make_node("Neg", ["x"], ["y"])], {"x": np.ones(2, np.float32)})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    with grt.Session(model, platform="optee") as session:
        assert session.run(None, {"x": np.ones(2, np.float32)})[0].tolist() == [-1, -1]
        other.run("trust", "revocations", "-o", "list.json")
        session.prepare({"x": (300,)})
        assert session.run(None, {"x": np.ones(300, np.float32)})[0].sum() == -300
    assert "the policy requires optee" in other.refusal(3, *REPLAY, "m.onnx")


def test_a_recording_of_release_0_1_replays(tmp_path, monkeypatch):
    kept = shutil.copytree(Path(__file__).parents[1] / "release_0_1", tmp_path / "kept")
    monkeypatch.setenv("GRT_HOME", str(kept / "home"))
    outputs = []
    for platform in ("process", "optee"):
        with grt.Session(
            kept / "model.onnx", pin={"to": [2, 12]}, offline=True, platform=platform
        ) as session:
            feeds = {"x": np.ones((2, 2, 4, 4), np.float32)}
            outputs.append(session.run(None, feeds))
    assert_same_bits(*outputs)


def test_ranges_and_branches_give_the_same_bits_at_erratic_timing(monkeypatch):
    with grt.Session(ranged_model(), dims=DIMS) as session:
        expected = [session.run(None, feeds) for feeds in ranged_feeds()]
    monkeypatch.setenv("GRT_GPU_TIMING", "erratic")
    with grt.Session(ranged_model(), dims=DIMS, platform="optee") as session:
        for feeds, outputs in zip(ranged_feeds(), expected, strict=True):
            assert_same_bits(session.run(None, feeds), outputs)


def test_a_session_boots_once_keeps_state_and_outlives_a_bad_index():
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("RandomUniformLike", ["h"], ["noise"]),
        helper.make_node("ReduceSum", ["rows"], ["total"]),
        helper.make_node("Sum", ["h", "total", "noise"], ["next"]),
        helper.make_node("Neg", ["next"], ["y"]),
    ]
    feeds = {"ids": np.arange(2), "h": np.zeros(3, np.float32)}
    model = graph_model(nodes, feeds, ("y", "next"), {"table": np.arange(8, dtype=np.float32)})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    runs = {}
    for platform in ("process", "optee"):
        with grt.Session(model, state={"next": "h"}, seed=5, platform=platform) as session:
            runs[platform] = session.run(None, {"ids": np.arange(2)})
            booted = emulators()
            with pytest.raises(grt.InputError, match="index is out of range"):
                session.run(None, {"ids": np.array([0, 99])})
            session.prepare({"ids": (5,)})
            runs[platform] += session.run(None, {"ids": np.arange(2)})
            session.reset_state()
            runs[platform] += session.run(None, {"ids": np.arange(5)})
            assert emulators() == booted and len(booted) == (platform == "optee")
    assert_same_bits(*runs.values())
    assert not emulators()


def test_a_killed_or_hung_guest_is_a_clean_error_and_leaves_no_process(phone, monkeypatch):
    monkeypatch.setenv("GRT_OPTEE_TIMEOUT", "30")
    with grt.Session(small_network(0), recording=phone.folder / "m.grt", platform="optee") as session:
        (first,) = emulators()
        os.kill(first, signal.SIGKILL)
        assert_same_bits(session.run(None, FEEDS), phone.expected.values())  # It boots another.
    monkeypatch.setenv("GRT_OPTEE_TIMEOUT", "0.05")
    replay = ("replay", "m.grt", "--model", "m.onnx", "--input", "in.npz", "-o", "no.npz", *OPTEE)
    assert "has been silent for 0.05 s" in phone.refusal(5, *replay)
    assert not emulators()


@pytest.mark.parametrize("victim", ["qemu", "board", "command", "command of a hung guest"])
def test_whichever_process_is_killed_none_is_left(phone, victim, request):
    command = phone.start(
        "replay",
        "m.grt",
        "--model",
        "m.onnx",
        "--input",
        "in.npz",
        "-o",
        "no.npz",
        "--repeat",
        100_000,
        *OPTEE,
    )
    request.addfinalizer(command.kill)
    (qemu,) = wait_until(lambda: emulators(command.pid))
    (board,) = descendants(command.pid).keys() - {qemu}
    if "hung" in victim:
        os.kill(qemu, signal.SIGSTOP)
    os.kill({"qemu": qemu, "board": board}.get(victim, command.pid), signal.SIGKILL)
    wait_until(lambda: not is_running(qemu) and not is_running(board), seconds=30)
    _, errors = command.communicate()
    assert "command" in victim or (command.returncode == 5 and "Traceback" not in errors)
