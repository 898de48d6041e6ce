"""The files that release 0.2 stored, one of each format, must serve for ever.

Never regenerate them: a new format gets a new folder. Their secrets guard nothing. `maker` is a production
authority, and `host` a device that boots only endorsed code. Alice owns the models, and Bob the data and an
adapter. The folder `language` has homes of its own, for a language model's jobs on a cluster of two devices.
A recorder's settings and a names file have not changed since `release_0_1`.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import openai
import pytest
from safetensors.numpy import load_file

from cloud_recorder import history_file
from cloud_recorder.plugins.manifest import parse_manifest
from grt.debug.timeline import read_totals
from grt.home.folder import Home
from grt.hosted.standing_orders import StandingOrders
from grt_trust.jobs import documents
from grt_trust.jobs.approval import Approval, Attestations, Challenge
from support.host_operator import hosting
from support.hosting import UNCONFINED, listening
from support.machines import Machine
from support.narrow_models import narrow_model
from support.networks import oracle

KEPT = Path(__file__).with_name("release_0_2")
DEVICE = "36dd651878434ad561fe0b24dbd9514fd3aa1cf5"
APPROVALS = ("--approval", "alice.approval", "--approval", "bob.approval")


@pytest.fixture
def machines(tmp_path):
    """They have gone through the manual's steps for an upgrade."""
    folder = shutil.copytree(KEPT, tmp_path / "kept")
    maker, host, alice, bob = (Machine(folder, name) for name in ("maker", "host", "alice", "bob"))
    maker.run("trust", "endorse", "-o", "upgrade.json")
    host.run("trust", "add", "upgrade.json")
    return maker, host, alice, bob


def assert_is_the_models_output(outputs):
    expected = oracle(onnx.load(KEPT / "dense.onnx"), np.load(KEPT / "in.npz"))
    np.testing.assert_allclose(outputs["y"], expected["y"], rtol=1e-4, atol=1e-6)


def approve(job, host, parties, checkpoint=None):
    files = (f"{job}.json", "--recording", f"{job}.grt")
    challenges, resumes = [], ("--checkpoint", checkpoint) if checkpoint else ()
    for party in parties:
        challenges += ["--challenge", f"{party.home.name}.challenge"]
        party.run("job", "challenge", files[0], "-o", challenges[-1])
    host.run("job", "attest", *files, *challenges, "-o", "tee.report", *resumes)
    named = ()
    if checkpoint:
        named = ("--checkpoint", hashlib.sha256((host.folder / checkpoint).read_bytes()).hexdigest())
    for party in parties:
        party.run(
            "job",
            "approve",
            *files,
            "--attestation",
            "tee.report",
            *named,
            "--yes",
            "-o",
            f"{party.home.name}.approval",
        )


def test_the_files_of_trust_mean_the_same(machines):
    maker, host, alice, _ = machines
    stated, facts = json.loads((KEPT / "report.json").read_text()), host.report("trust", "list")
    assert (facts["policy"], facts["endorsed_only"]) == (stated["policy"], True)
    assert facts["this_device"] == {"engines": ["cpu", "numpy"]}
    assert [(each["ids"], each["measurements"]) for each in facts["revocations"]] == [
        (["d" * 40], ["f" * 64])
    ]
    for file in ("answer.json", "update.json", "revocations.json"):
        host.run("trust", "add", file)
    assert maker.report("trust", "certify", "request.csr", "--recorder", "-o", "again")["device"] == DEVICE
    assert maker.report("trust", "revocations", "-o", "next")["number"] == 2
    for file, nonce in (("report.json", "a nonce"), ("token.jwt", "a longer nonce")):
        proved = alice.report("attest", "--verify", file, "--nonce", nonce)
        assert (proved["device"], proved["parts"], proved["version"]) == (DEVICE, stated["parts"], "0.2.0")


def test_sealed_weights_replay_offline_from_the_cached_recording(machines):
    feeds = dict(np.load(KEPT / "in.npz"))
    assert_is_the_models_output(machines[1].outputs("run", "dense.weights", "--offline", feeds=feeds))


def test_a_jobs_results_and_receipt_open_and_its_request_runs_again(machines):
    maker, host, alice, bob = machines
    maker.run("job", "verify", "inference.json", "out.receipt", "out.npz", "--inputs", "shown.npz")
    approve("inference", host, (alice, bob))
    files = ("--model", "inference.sealed", "--request", "request.sealed")
    host.run("job", "run", "inference.json", *files, *APPROVALS, "-o", "again.sealed")
    for results in ("results.sealed", "again.sealed"):
        bob.run("job", "open", "inference.json", results, "-o", "opened.npz")
        assert_is_the_models_output(np.load(bob.folder / "opened.npz"))


def test_a_trained_model_opens_and_its_checkpoint_resumes_to_the_same(machines):
    maker, host, alice, bob = machines
    maker.run("job", "verify", "training.json", "trained.receipt", "trained.onnx")
    bob.run("job", "show", "training.json", "--architecture", "layers.onnx")
    approve("training", host, (alice, bob), "job.checkpoint")
    files = ("--model", "training.sealed", "--data", "bob.data", "--checkpoint", "job.checkpoint")
    host.run("job", "resume", "training.json", *files, *APPROVALS, "-o", "again.sealed")
    feeds = dict(np.load(KEPT / "in.npz"))
    expected = oracle(onnx.load(KEPT / "trained.onnx"), feeds)["y"]
    for result in ("trained.sealed", "again.sealed"):
        bob.run("job", "open", "training.json", result, "-o", "opened.onnx")
        np.testing.assert_allclose(
            oracle(onnx.load(bob.folder / "opened.onnx"), feeds)["y"], expected, rtol=1e-3
        )


@pytest.mark.slow
def test_a_hidden_model_and_its_adapter_are_served_from_the_kept_recording(machines):
    _, host, alice, bob = machines
    with hosting(host, "hosted.sealed", adapter="adapter.sealed", config="host.toml") as served:
        terms = ("release", served.url, UNCONFINED, "--admit", "bob", "--model")
        alice.run(*terms, "hosted.sealed", "--adapter-owner", "bob")
        bob.run(*terms, "adapter.sealed")
        with (
            listening(bob, "proxy", served.url, UNCONFINED) as (url, _),
            openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as api,
        ):
            asked = [{"role": "user", "content": "Why?"}]
            answer = api.chat.completions.create(model="any", messages=asked, max_tokens=12, temperature=0)
    assert (
        answer.choices[0].message.content == "\ufffdCx\ufffd\ufffd'\ufffd\ufffdk`\ufffd`"
    )  # by `grt generate`
    (recording,) = host.home.glob("recordings/hosted-*.grt")
    assert recording.read_bytes() == (KEPT / recording.relative_to(host.folder)).read_bytes()


@pytest.fixture
def language_machines(tmp_path):
    folder = shutil.copytree(KEPT / "language", tmp_path / "kept")
    return [Machine(folder, name) for name in ("host", "alice", "bob")]


def test_a_texts_receipt_and_an_adapters_hold(language_machines):
    _, alice, bob = language_machines
    words = ("--tokenizer", "hf")
    (bob.folder / "answer.txt").write_bytes(
        bob.run("job", "open", "inference.json", "results.sealed", *words).encode()
    )
    alice.run("job", "verify", "inference.json", "answer.receipt", "answer.txt", *words)
    bob.run("job", "open", "training.json", "trained.sealed", "-o", "adapter")
    for adapter in ("adapter", "expected_adapter"):
        alice.run("job", "verify", "training.json", "adapter.receipt", adapter)


def test_a_clusters_fine_tuning_resumes_on_one_device_to_the_same_adapter(language_machines):
    host, alice, bob = language_machines
    (host.folder / "recordings").rename(host.folder / "training.grt")
    approve("training", host, (alice, bob), "job.checkpoint")
    files = ("--model", "training.sealed", "--data", "bob.data", "--checkpoint", "job.checkpoint")
    host.run("job", "resume", "training.json", *files, *APPROVALS, "-o", "again.sealed")
    bob.run("job", "open", "training.json", "again.sealed", "-o", "adapter")
    resumed, expected = (
        load_file(bob.folder / name / "adapter_model.safetensors") for name in ("adapter", "expected_adapter")
    )
    assert resumed.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(resumed[name], tensor, rtol=1e-3, atol=1e-5)


def test_a_clusters_attestations_and_approval_are_read_whole():
    for name, kind in (("tees.report", Attestations), ("bob.approval", Approval)):
        stored = (KEPT / "language" / name).read_bytes()
        assert documents.decode(stored, kind).encode() == stored


def test_a_recording_of_narrow_weights_replays_and_its_timeline_is_read(language_machines):
    host = language_machines[0]
    model, feeds = narrow_model("per column")
    onnx.save(model, host.folder / "narrow.onnx")
    (output,) = host.outputs("replay", "narrow.grt", "--model", "narrow.onnx", feeds=feeds).values()
    np.testing.assert_allclose(output, *oracle(model, feeds).values(), rtol=1e-3, atol=1e-4)
    digest = hashlib.sha256((host.folder / "narrow.grt").read_bytes()).hexdigest()
    assert read_totals(host.folder / "timeline.json").recording_sha256 == digest


def test_the_smaller_files_are_read_whole():
    (history,) = history_file.decode("it", (KEPT / "g71.history").read_bytes())
    assert (history.driver, history.sku) == ("mali", "g71-mp8") and len(history.outcomes) > 100
    plugin = parse_manifest((KEPT / "driver.toml").read_bytes())
    assert plugin.name == "pico" and "g71-mp8" in plugin.device_trees()
    for name, kind in (("bob.challenge", Challenge), ("bob.approval", Approval)):
        assert documents.decode((KEPT / name).read_bytes(), kind).encode() == (KEPT / name).read_bytes()
    (model,) = (KEPT / "bob/party/releases").iterdir()
    order = StandingOrders(Home(KEPT / "bob"), model.name, "http://host").latest(DEVICE)
    assert order.terms.users["bob"].budget.requests == 5
