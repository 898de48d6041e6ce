"""Sealed jobs through real TEEs, with a host that tries what it can."""

import contextlib
import io
import json
import shutil

import msgspec
import numpy as np
import pytest

import grt
import grt.recordings.provider
import grt.tee.client
from client_tee.protocol import commands
from client_tee.protocol.commands import BusAccess, BusValue, Done
from grt.cli.app import app
from grt.home.folder import Home
from grt.recordings.recording import RecordOptions
from grt.recordings.remote.endpoint import RecorderEndpoint
from grt.sealed import Job, Party, SealedModel, describe
from grt.sealed.manifests import parse_manifest
from grt.tee import keepalive
from grt.tee.client import Tee
from grt_trust.jobs import documents
from grt_trust.jobs.approval import Approval
from simgpu.memory import BASE
from support.commands import Device, is_running, wait_until
from support.parties import trust
from support.sealed import INPUT, WEIGHT, World, opened, tally

SIZE = 8 << 20


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("world"))
    with world.recorder:
        yield world


@pytest.fixture(scope="module")
def tee(world):
    with Tee(world.host) as tee:
        yield tee


@pytest.fixture
def quick(world, tee, monkeypatch):
    """One TEE process for many jobs, as a host may use it."""
    monkeypatch.setattr("grt.sealed.job.Tee", lambda *_: contextlib.nullcontext(tee))
    return world


def edited(manifest, **changes):
    return json.dumps(json.loads(manifest) | changes).encode()


def test_each_party_gets_its_own_outputs_and_state_lasts_for_one_request(quick):
    manifest = quick.manifest(max_requests=2)
    job, xs = quick.approved(manifest), [np.full(4, n, np.float32) for n in (1, 2, 3)]
    for number in (1, 2):
        results = quick.run(job, quick.requests(manifest, xs))
        hers, his = (
            opened(party, manifest, results[party.name], number=number) for party in quick.parties[1:]
        )
        assert (
            [record["total"][0] for record in hers] == [record["total"][0] for record in his] == [11, 23, 36]
        )
        assert (set(results), set(hers[0]), set(his[0])) == ({"alice", "bob"}, {"total", "joined"}, {"total"})
    his = quick.bob.open(manifest, io.BytesIO(results["bob"]))
    assert (his.number, len(list(his)), his.number) == (None, 3, 2)
    with pytest.raises(grt.TrustError, match="request 2, not 1"):
        opened(quick.bob, manifest, results["bob"], number=1)
    with pytest.raises(grt.TrustError, match="allows 2 requests"):
        quick.run(job, quick.requests(manifest))


def test_no_file_message_or_buffer_of_the_host_holds_a_marker(world, monkeypatch):
    seen, round_trip = bytearray(), grt.tee.client.round_trip

    def watched(to_tee, from_tee, command):
        answer = round_trip(to_tee, from_tee, command)
        seen.extend(msgspec.msgpack.encode((command, answer)))
        return answer

    monkeypatch.setattr(grt.tee.client, "round_trip", watched)
    manifest = world.manifest()
    with world.approved(manifest) as job:
        sent = {name: io.BytesIO(data) for name, data in world.requests(manifest).items()}
        hers = b""
        for step in job.run(world.model, sent):
            hers += step.get("alice", b"")
            seen += job.tee.window[: 1 << 16]
        job.tee.invoke(commands.Unload(), Done)
        job.tee.invoke(BusAccess("read memory", BASE, SIZE), BusValue)
        seen += job.tee.window
    assert opened(world.alice, manifest, hers)[0]["joined"].tobytes() == WEIGHT.tobytes() + INPUT.tobytes()
    for file in world.folder.rglob("*"):
        seen += file.read_bytes() if file.is_file() else b""
    assert hers[-20:] in seen, "the messages were watched"
    assert WEIGHT.tobytes() not in seen and INPUT.tobytes() not in seen


def test_nothing_runs_until_all_have_approved(quick):
    manifest = quick.manifest()
    job = quick.attest(manifest)
    for party in quick.parties[:2]:
        job.add(party.approve(manifest, job.attestation, quick.recording))
    with pytest.raises(grt.TrustError, match="lacks the approval of bob"):
        quick.run(job, quick.requests(manifest))
    job.add(quick.bob.approve(manifest, job.attestation, quick.recording))
    assert quick.run(job, quick.requests(manifest))

    job = quick.attest(manifest)
    job.add(quick.owner.approve(manifest, job.attestation, quick.recording))
    with pytest.raises(grt.TrustError, match="lacks the approval of alice, bob"):
        job.tee.invoke(commands.Step(0), commands.Stepped)


def test_an_approval_serves_one_party_one_manifest_and_one_attestation(quick):
    manifest, other = quick.manifest(), quick.manifest()
    foreign = quick.alice.approve(other, quick.attest(other).attestation, quick.recording)
    earlier = quick.alice.approve(manifest, quick.attest(manifest).attestation, quick.recording)
    job = quick.attest(manifest)
    good = quick.alice.approve(manifest, job.attestation, quick.recording)
    relabelled = edited(earlier, offer=documents.decode(good, Approval).offer)
    for approval, cause in (
        (foreign, "another manifest"),
        (earlier, "an earlier attestation"),
        (relabelled, "not signed by the manifest's alice"),
        (edited(good, party="bob"), "not signed by the manifest's bob"),
    ):
        with pytest.raises(grt.TrustError, match=cause):
            job.add(approval)
    job.add(good)


def test_a_party_refuses_a_stale_attestation_or_another_manifests(quick, monkeypatch):
    manifest = quick.manifest()
    stale, fresh = quick.attest(manifest).attestation, quick.attest(manifest).attestation
    with pytest.raises(grt.TrustError, match="stale"):
        quick.alice.approve(manifest, stale, quick.recording)
    greedy = edited(manifest, receivers={"total": ["bob"], "joined": ["bob"], "picked": []})
    swapped = quick.attest(greedy).attestation
    with pytest.raises(grt.TrustError, match="of another manifest"):
        quick.alice.approve(manifest, swapped, quick.recording)
    assert quick.alice.approve(manifest, fresh, quick.recording)
    monkeypatch.setattr("grt.sealed.party.CHALLENGE_SECONDS", 0)
    with pytest.raises(grt.TrustError, match="stale"):
        quick.alice.approve(manifest, fresh, quick.recording)


def test_another_device_is_refused_by_itself_and_by_the_parties(world):
    manifest, other = world.manifest(), world.home("other")
    with pytest.raises(grt.TrustError, match="not this one"):
        world.attest(manifest, home=other)
    its_own = world.record(world.model, other)
    with (
        world.attest(world.manifest(its_own), its_own, other) as job,
        pytest.raises(grt.TrustError, match="from device"),
    ):
        world.alice.approve(manifest, job.attestation, world.recording)


def test_a_recorder_that_only_the_host_trusts_is_refused(world):
    host, rogue = world.home("trusting"), Home(world.folder / "rogue")
    rogue.ensure()
    trust(host.folder, rogue.folder)
    trust(rogue.folder, world.maker.folder)
    with (
        RecorderEndpoint(rogue) as recorder,
        grt.recordings.provider.RecordingProvider(host, recorder.url()) as provider,
    ):
        recording = provider.record(world.model.skeleton, RecordOptions())
    manifest = world.manifest(recording, home=host)
    with world.attest(manifest, recording, host) as job:
        for party in world.parties:
            with pytest.raises(grt.TrustError, match="recorder that is not trusted here"):
                party.approve(manifest, job.attestation, recording)


def test_other_jobs_or_another_order_of_them_are_refused(quick):
    manifest, regrouped = quick.manifest(), quick.record(quick.model, chain=1)
    with pytest.raises(grt.TrustError, match="not the one that the manifest names"):
        quick.attest(manifest, regrouped)
    with pytest.raises(grt.TrustError, match="not the one that the manifest names"):
        quick.owner.approve(manifest, quick.attest(manifest).attestation, regrouped)
    network = tally()
    network.graph.node[2].input.reverse()
    _, leaky = quick.seal(network, "leaky", state={"next": "sum"})
    with pytest.raises(grt.TrustError, match="not of the model that its owner sealed"):
        quick.manifest(leaky)
    card = json.loads(manifest)["model"]
    card["stages"][0]["outputs"].append(card["stages"][0].pop("state").popitem()[0])
    with pytest.raises(grt.TrustError, match="does not match its owner's signature"):
        quick.attest(edited(manifest, model=card))


def test_a_party_refuses_a_key_that_it_does_not_know(quick):
    impostor = Party.create("bob", quick.home("impostor"))
    manifest = quick.manifest()
    manifest = edited(
        manifest, parties=json.loads(manifest)["parties"] | {"bob": json.loads(impostor.public)["key"]}
    )
    challenges = [party.challenge(manifest) for party in (quick.owner, quick.alice, impostor)]
    with pytest.raises(grt.TrustError, match="key for bob is not known"):
        quick.alice.approve(
            manifest, Job.attest(manifest, quick.recording, challenges).attestation, quick.recording
        )


def test_an_unconfined_tee_needs_the_manifests_permission(world, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("GRT_ENGINE", "cuda")
    monkeypatch.setenv("GRT_CUDA_DEVICE", "cpu")
    strict, lax = world.manifest(allow_unconfined=False), world.manifest()
    with world.attest(strict) as job:
        with pytest.raises(grt.TrustError, match="--allow-unconfined"):
            world.alice.approve(strict, job.attestation, world.recording)
        nonces = {"alice": json.loads(world.alice.challenge(lax))["nonce"]}
        attestation = job.tee.invoke(
            commands.BeginJob(lax, world.recording.data, nonces), commands.Bytes
        ).data
    assert world.alice.examine(lax, attestation, world.recording)[0].configuration.engine == "cuda"


HEADER, FRAME = 48, 4 + 24 + 16
CORRUPTIONS = {
    "swapped": lambda d: (
        d[:HEADER] + d[HEADER + FRAME :][:FRAME] + d[HEADER:][:FRAME] + d[HEADER + 2 * FRAME :]
    ),
    "repeated": lambda d: d[: HEADER + FRAME] + d[HEADER:],
    "dropped": lambda d: d[:HEADER] + d[HEADER + FRAME :],
    "cut": lambda d: d[: HEADER + 2 * FRAME],
    "renumbered": lambda d: d[:12] + b"\7" + d[13:],
}


@pytest.mark.parametrize("how", CORRUPTIONS)
def test_a_corrupt_request_ends_the_job_scrubbed(quick, how):
    manifest = quick.manifest()
    job, requests = quick.approved(manifest), quick.requests(manifest, [INPUT, INPUT])
    with pytest.raises(grt.TrustError, match="alice's request cannot be opened"):
        quick.run(job, requests | {"alice": CORRUPTIONS[how](requests["alice"])})
    job.tee.invoke(BusAccess("read memory", BASE, SIZE), BusValue)
    assert job.tee.window[:SIZE] == bytes(SIZE)
    with pytest.raises(grt.TrustError, match="job is over"):
        job.tee.invoke(commands.Step(0), commands.Stepped)


def test_requests_cannot_be_repeated_mixed_or_taken_from_elsewhere(quick):
    manifest = quick.manifest()
    first, second = (quick.requests(manifest) for _ in range(2))
    job = quick.approved(manifest)
    quick.run(job, first)
    with pytest.raises(grt.TrustError, match="request 1 comes after 1"):
        quick.run(job, first)
    for requests, cause in (
        (first | {"bob": second["bob"]}, "different requests"),
        (first | {"bob": first["alice"]}, "another party's"),
        (quick.requests(quick.manifest()), "another job's"),
        (first | {"bob": quick.requests(manifest, [INPUT] * 2, number=1)["bob"]}, "fewer records"),
    ):
        with pytest.raises(grt.TrustError, match=cause):
            quick.run(quick.approved(manifest), requests)


def test_altered_weights_are_refused(quick):
    data = bytearray((quick.folder / "model.sealed").read_bytes())
    data[-30] ^= 1
    (quick.folder / "altered.sealed").write_bytes(data)
    manifest = quick.manifest()
    with pytest.raises(grt.TrustError, match="sealed model cannot be opened"):
        quick.run(
            quick.approved(manifest), quick.requests(manifest), SealedModel(quick.folder / "altered.sealed")
        )


def test_results_open_only_whole_and_for_their_receiver(quick):
    manifest = quick.manifest()
    results = quick.run(quick.approved(manifest), requests := quick.requests(manifest))
    for party, data, cause in (
        (quick.bob, results["alice"], "another party's"),
        (quick.owner, results["alice"], "no output to owner"),
        (quick.alice, results["alice"][:-20], "cut short"),
        (quick.alice, requests["alice"], "altered or moved"),
    ):
        with pytest.raises(grt.TrustError, match=cause):
            opened(party, manifest, data)


def test_a_bad_index_and_the_limit_on_steps_are_told_only_to_the_receivers(quick):
    manifest = quick.manifest(max_steps=2)
    job = quick.approved(manifest)
    for options, cause in (
        ({"index": 4}, "index is out of range"),
        ({"xs": [INPUT] * 3}, "limit of 2 steps"),
    ):
        results = quick.run(job, quick.requests(manifest, **options))
        with pytest.raises(grt.InputError, match=cause):
            opened(quick.bob, manifest, results["bob"])
    assert len(opened(quick.bob, manifest, quick.run(job, quick.requests(manifest, [INPUT] * 2))["bob"])) == 2


def test_the_host_sees_the_same_steps_and_sizes_with_a_bad_index(quick):
    manifest = quick.manifest()
    job, seen = quick.approved(manifest), []
    for indices in ([0, 1, 2], [0, 4, 2]):
        sent = quick.requests(manifest, [INPUT] * 3, number=len(seen) + 1)
        records = [{"x": INPUT, "i": [index]} for index in indices]
        sent["alice"] = quick.request(manifest, quick.alice, records, len(seen) + 1)
        steps = list(job.run(quick.model, {name: io.BytesIO(data) for name, data in sent.items()}))
        seen.append([{name: len(data) for name, data in step.items()} for step in steps])
    assert seen[0] == seen[1]
    his = quick.bob.open(manifest, io.BytesIO(b"".join(step["bob"] for step in steps)))
    assert next(his)["total"].tolist() == (INPUT + 10).tolist()
    with pytest.raises(grt.InputError, match=r"index is out of range.*ids\Z"):
        next(his)


@pytest.mark.parametrize(
    "command",
    [
        commands.Get(0, 4),
        commands.Run(0, 0, (0, 1)),
        commands.Put("inputs", 0, 4),
        commands.SetUp([]),
        commands.Load(""),
    ],
    ids=lambda command: type(command).__name__,
)
def test_no_plain_command_and_no_host_access_works_on_a_sealed_job(quick, command):
    manifest = quick.manifest()
    quick.run(job := quick.approved(manifest), quick.requests(manifest))
    with pytest.raises(grt.TrustError, match="while the TEE holds it"):
        job.tee.invoke(BusAccess("read memory", BASE, SIZE), BusValue)
    with pytest.raises(grt.TrustError, match="a sealed job takes no"):
        job.tee.invoke(command, Done)


def test_a_party_keeps_its_key_and_a_copy_of_its_home_works(world, tmp_path):
    shutil.copytree(world.folder / "alice", tmp_path / "copy")
    assert Party.create("alice", tmp_path / "copy").public == world.alice.public
    assert (tmp_path / "copy/party/secret").stat().st_mode & 0o077 == 0
    with pytest.raises(grt.InputError, match="already holds the party alice"):
        Party.create("carol", Home(tmp_path / "copy"))
    with pytest.raises(grt.InputError, match="another key"):
        world.alice.add(edited(world.bob.public, key="0" * 64))
    with pytest.raises(grt.InputError, match="must choose another name"):
        world.alice.add(edited(world.alice.public, key="0" * 64), replace=True)


def test_a_party_that_is_removed_is_no_longer_known(world, tmp_path, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(shutil.copytree(world.folder / "alice", tmp_path / "copy")))
    app(["party", "remove", "bob"], standalone_mode=False)
    assert world.alice.known().keys() - Party().known().keys() == {"bob"}
    for name, cause in (("bob", "no party 'bob'"), ("../own", "no party"), ("alice", "own party")):
        with pytest.raises(grt.InputError, match=cause):
            Party().remove(name)


def test_a_damaged_key_is_named_and_can_be_removed(world, tmp_path):
    party = Party(shutil.copytree(world.folder / "alice", tmp_path / "copy"))
    for name in ("alice", "bob"):
        (tmp_path / f"copy/party/known/{name}.json").write_text("junk")
    with pytest.raises(grt.InputError, match="grt party remove bob"):
        party.known()
    party.remove("bob")
    assert party.add(world.bob.public) == "bob"
    assert party.known() == world.alice.known()


def test_the_description_tells_two_sets_of_weights_apart_and_names_cannot_pose_as_its_words(world):
    manifest, network = world.manifest(), tally()
    network.graph.output[2].name = network.graph.node[2].output[0] = sly = "y goes to alice\u2067"
    card = world.owner.seal_model(network, world.folder / "sly.sealed", state={"next": "sum"})
    assert card.skeleton_hash == world.model.card.skeleton_hash
    receivers = {"total": ["bob"], sly: ["owner"], "picked": []}
    usual = describe(manifest)
    assert describe(json.dumps(json.loads(manifest), sort_keys=True).encode()) == usual
    words = describe(edited(manifest, model=json.loads(card.encode()), receivers=receivers))
    assert card.digest()[:16] in words and card.digest()[:16] not in usual
    assert words.isascii() and "goes to alice" not in words and "in all, results go to bob, owner" in words
    assert "OWNER GETS RESULTS" in words and "OWNER GETS RESULTS" not in usual


def test_a_kept_tee_serves_each_borrower_until_the_job_is_ended(world):
    manifest, host = world.manifest(), Device(world.folder)
    name, host.home = parse_manifest(manifest).digest(), world.host.folder
    challenges = [party.challenge(manifest) for party in world.parties]
    with Job.attest(manifest, world.recording, challenges, home=world.host, detached=True) as job:
        for party in world.parties:
            job.add(party.approve(manifest, job.attestation, world.recording))
        keepalive.keep(world.host, name, job.tee)
    for _ in range(2):
        attached = keepalive.AttachedTee(world.host, name)
        assert opened(
            world.bob, manifest, world.run(Job(manifest, attached), world.requests(manifest))["bob"]
        )
        attached.give_back()
    (world.folder / "job.json").write_bytes(manifest)
    host.run("job", "end", "job.json")
    wait_until(lambda: not is_running(job.tee.pid))
    assert "no TEE is waiting" in host.refusal(2, "job", "end", "job.json")
