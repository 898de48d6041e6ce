"""The TEEs of a cluster against hosts who tamper with shares and approvals. Dask plays no part in that."""

import contextlib
import json
import random
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from client_tee.jobs.resident_step import Share
from client_tee.jobs.shares import ExchangedShares
from client_tee.protocol import commands
from client_tee.protocol.job_events import SHARE_INDEX, NeedsWeights, ResultBytes
from client_tee.protocol.training_loop import Batch, Round, TrainingLoop
from grt.cluster.replica import SealedReplica
from grt.errors import InputError, TrustError
from grt.sealed import Job, SealedModel, describe, describe_tees, model_file
from grt.sealed.job import opening_command
from grt.sealed.manifests import parse_manifest
from grt.tee.client import Tee
from grt.training import Plan
from grt_trust.errors import Refused
from grt_trust.jobs.approval import Attestations


@pytest.fixture(scope="module")
def tees(fleet):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Tee(home)) for home in fleet.homes[:2]]


def attest(fleet, tees, challenges, checkpoint=None):
    """Returns the attestation of each TEE, which is that of the device at the same position."""
    begin = [opening_command(fleet.manifest, it, challenges, checkpoint) for it in fleet.recordings.values()]
    return [tee.invoke(command, commands.Bytes).data for tee, command in zip(tees, begin, strict=False)]


def together(*reports):
    return Attestations(1, reports).encode()


class Hosts:
    """Two TEEs that are approved and loaded, and the sealed examples of each round."""

    def __init__(self, fleet, tees, monkeypatch, models=None):
        approvals = fleet.approvals(together(*attest(fleet, tees, fleet.challenges())))
        self.replicas = []
        for tee, model in zip(tees, models or [fleet.model] * 2, strict=True):
            lent = SimpleNamespace(invoke=tee.invoke, window=tee.window, close=lambda: None)
            monkeypatch.setattr("grt.tee.keepalive.AttachedTee", lambda *_, lent=lent: lent)
            self.replicas.append(replica := SealedReplica(fleet.manifest))
            for approval in approvals:
                replica.approve(commands.Approve(approval))
            with model.weights() as weights:
                piece = b""
                while isinstance(replica.load([piece]), NeedsWeights):
                    piece = weights.read1()
        loop = TrainingLoop.of(parse_manifest(fleet.manifest))
        self.rounds = [[examples(fleet, it) for it in each.batches] for each in loop.rounds_from(0)]

    def shares(self, number):
        return [self.replicas[n % 2].compute(n, batch) for n, batch in enumerate(self.rounds[number])]

    def play(self, number):
        shares = self.shares(number)
        for replica in self.replicas:
            replica.add(shares)
        return shares


def examples(fleet, batch):
    frames = []
    for dataset, position in batch.examples:
        with fleet.data[dataset].frames() as read:
            read(position, frame := memoryview(bytearray(fleet.data[dataset].frame_size)))
        frames.append(frame)
    return b"".join(frames)


def test_the_model_is_one_devices_wherever_and_however_often_the_shares_are_computed(
    fleet, tees, monkeypatch
):
    hosts, rng, result = Hosts(fleet, tees, monkeypatch), random.Random(0), b""
    for batches in hosts.rounds:
        order = rng.sample(range(len(batches)), len(batches)) * rng.randint(1, 2)
        shares = {n: rng.choice(hosts.replicas).compute(n, batches[n]) for n in order}
        for replica in hosts.replicas:
            more, given = replica.add([shares[n] for n in sorted(shares)]).more, []
            while more:
                events, more = replica.read()
                given += events
            result = b"".join(it.by_receiver["bob"] for it in given if isinstance(it, ResultBytes))
    assert fleet.opened(result) == fleet.alone


def test_a_share_shows_only_its_length(fleet, tees, monkeypatch):
    hosts = Hosts(fleet, tees, monkeypatch)
    hosts.play(0), hosts.play(1)  # the scores before training
    first, again = (np.frombuffer(hosts.replicas[0].compute(0, hosts.rounds[2][0]), "u1") for _ in range(2))
    assert {len(first), len(again)} == set(map(len, hosts.shares(2))) and len(first) > 1 << 20
    assert np.mean(first == again) < 0.01  # The same gradient never has the same key twice.


def flipped(share, at):
    return share[:at] + bytes([share[at] ^ 1]) + share[at + 1 :]


FORGERIES = {
    "dropped": lambda now, before, other: [now[0], b"", *now[2:]],
    "skipped": lambda now, before, other: [now[0], *now[2:], now[1]],
    "repeated": lambda now, before, other: [now[0], now[0], *now[2:]],
    "swapped": lambda now, before, other: [now[0], now[2], now[1], now[3]],
    "altered": lambda now, before, other: [now[0], flipped(now[1], 1_100_000), *now[2:]],
    "cut": lambda now, before, other: [now[0], now[1][:-25], *now[2:]],
    "of the step before": lambda now, before, other: [now[0], before[1], *now[2:]],
    "of another run": lambda now, before, other: [now[0], other[1], *now[2:]],
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_share_cannot_be_dropped_repeated_swapped_or_forged(fleet, tees, monkeypatch, forgery):
    def second_step():
        hosts = Hosts(fleet, tees, monkeypatch)
        *_, before = map(hosts.play, range(3))
        return hosts, hosts.shares(3), before

    other = second_step()[1] if "run" in forgery else None
    hosts, now, before = second_step()
    cheated, honest = hosts.replicas
    with pytest.raises(TrustError, match="share 2 of step 2 cannot be opened"):
        cheated.add(FORGERIES[forgery](now, before, other))
    with pytest.raises(TrustError, match="the sealed job is over"):
        cheated.add(now)
    assert honest.add(now).more  # its checkpoint


def test_a_share_is_computed_only_from_its_own_examples(fleet, tees, monkeypatch):
    hosts = Hosts(fleet, tees, monkeypatch)
    with pytest.raises(TrustError, match="was given an altered one or another"):
        hosts.replicas[0].compute(0, hosts.rounds[0][1])
    with pytest.raises(TrustError, match="no such share"):
        hosts.replicas[1].compute(4, hosts.rounds[0][1])


def test_an_owner_cannot_give_the_devices_different_models(fleet, tees, monkeypatch, tmp_path):
    step, card = fleet.step, fleet.model.card
    first, *others = step.split.weights()
    split = SimpleNamespace(skeleton=step.split.skeleton, weights=lambda: [first + 1, *others])
    rest = step.initial, np.frombuffer(step.template, "u1")
    model_file.write(tmp_path / "other", fleet.parties[0]._model_key(card.digest()), card, split, rest)
    hosts = Hosts(fleet, tees, monkeypatch, [fleet.model, SealedModel(tmp_path / "other")])
    with pytest.raises(TrustError, match="share 2 of step 1 has other weights than this one"):
        hosts.play(0)


def test_a_share_from_weights_that_have_drifted_is_refused():
    def device(checksum):
        step = SimpleNamespace(weights_checksum=lambda: checksum, put_batch=id, add=lambda *_: None)
        step.compute = lambda *_: Share(np.ones(4, "f4"), False)
        examples = SimpleNamespace(fetch=lambda _: iter(()), decrypt=lambda *_: b"")
        next(events := ExchangedShares(step, examples, None, bytes(32), bytes(32)).gather(one_share))
        return events

    one_share = Round(0, 0, [Batch(0, [], 0)], np.ones(1), True)
    sender, alike, drifted = device(7), device(7), device(8)
    share = sender.send(SHARE_INDEX.pack(0)).data + sender.send(b"").data
    for receiver, ending in ((alike, StopIteration), (drifted, Refused)):
        receiver.send(b"")
        with pytest.raises(ending):
            receiver.send(share)


def test_a_party_checks_every_device(fleet, tees, checkpoint):
    alice, challenges = fleet.parties[0], fleet.challenges()
    stale = attest(fleet, tees, challenges)
    challenges = fleet.challenges()
    first, second = attest(fleet, tees, challenges)
    with Tee(fleet.homes[1], "numpy") as other_engine:
        _, unlike = attest(fleet, [tees[0], other_engine], challenges)
    for reports, recordings, reason in [
        ((first, stale[1]), fleet.recordings, "stale"),
        ((first, flipped(second, len(second) - 1)), fleet.recordings, "signature"),
        ((first, first), fleet.recordings, "one device twice"),
        ((first, unlike), fleet.recordings, "different engines"),
        ((first, second), fleet.recordings[fleet.ids[0]], f"recording for device {fleet.ids[1]}"),
    ]:
        with pytest.raises(TrustError, match=reason):
            alice.approve(fleet.manifest, together(*reports), recordings)
    seen = alice.examine_all(fleet.manifest, together(first, second), fleet.recordings)
    text = describe_tees(fleet.manifest, seen)
    assert f"attested by 2 devices, {fleet.ids[0]}, {fleet.ids[1]}" in text
    assert f"device {fleet.ids[2]} has not attested, and gets no key" in text


def test_all_devices_must_resume_from_one_checkpoint(fleet, tees):
    assert fleet.alone
    challenges = fleet.challenges()
    (resuming,) = attest(fleet, tees[:1], challenges, fleet.folder / "alone.checkpoint")
    _, starting = attest(fleet, tees, challenges)
    with pytest.raises(TrustError, match="would not start from the same checkpoint"):
        fleet.approvals(together(starting, resuming))


def test_a_device_that_was_not_named_or_not_approved_gets_no_key(fleet, tees):
    two = fleet.draft([fleet.recordings[fleet.ids[0]], fleet.recordings[fleet.ids[2]]])
    challenges = [party.challenge(two) for party in fleet.parties]
    with pytest.raises(TrustError, match="not the one that the manifest names"):
        tees[1].invoke(opening_command(two, fleet.recordings[fleet.ids[1]], challenges, None), commands.Bytes)

    first, second = attest(fleet, tees, fleet.challenges())
    of_one, of_both = fleet.approvals(together(first)), fleet.approvals(together(first, second))
    jobs = [Job(fleet.manifest, tee) for tee in tees]
    with pytest.raises(TrustError, match="answers an earlier attestation"):
        jobs[1].add(of_one[0])
    jobs[0].add(of_one[0])
    with pytest.raises(TrustError, match="bob and alice have approved different sets of TEEs"):
        jobs[0].add(of_both[1])
    jobs[0].add(of_one[1])
    with pytest.raises(InputError, match="approved a cluster; give --cluster"):
        tees[0].invoke(commands.Approve(None), commands.Done)
    tees[0].invoke(commands.Approve(None, in_cluster=True), commands.Done)


def test_a_manifest_names_each_device_once_and_has_a_share_for_each(fleet):
    text = describe(fleet.draft(fleet.recordings, Plan(1, 0.1)))
    assert all(f"device {device} runs recording" in text for device in fleet.ids)
    assert "in 3 shares of 4" in text and "any of the devices" in text
    assert "stand by" not in text and "stand by" in describe(
        fleet.draft(fleet.recordings, Plan(1, 0.1, shares=2))
    )
    one = fleet.recordings[fleet.ids[0]]
    assert "more_devices" not in json.loads(fleet.draft([one]))
    for recordings, reason in [([one, one], "two of the recordings are for device"), ([], "from 1 to 256")]:
        with pytest.raises(InputError, match=reason):
            fleet.draft(recordings)
    job = parse_manifest(fleet.manifest)
    with pytest.raises(InputError, match="twice"):
        describe(msgspec.structs.replace(job, more_devices=job.recordings).encode())
