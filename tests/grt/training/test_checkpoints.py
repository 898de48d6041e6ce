"""Checkpoints and resuming, through real TEEs, with a host that tries what it can."""

import io
import json
import shutil
import warnings

import msgspec
import numpy as np
import pytest

import grt
from client_tee.protocol.job_events import CheckpointBytes
from grt.sealed import BuildChanged, Job, Party, describe_tee
from grt.sealed.manifests import parse_manifest
from grt.sealed.training_host import resumption
from grt_trust.jobs import documents
from grt_trust.jobs.approval import Approval, Secret, claimed_build
from grt_trust.jobs.checkpoints import HEADER_SIZE, Build, claimed_header
from support.commands import Device
from support.training import hash_of, opened


def test_resuming_twice_changes_no_bit_and_reuses_no_key(venture, plain, checkpoint):
    manifest = venture.manifest()
    venture.train(manifest, checkpoint, until=9)
    straight = checkpoint.read_bytes()
    checkpoint.unlink()
    venture.train(manifest, checkpoint, until=7)
    assert [each.step for each in venture.train(manifest, checkpoint, True, until=5)[0]] == [5, 6, 7, 8, 9]
    first, second = (claimed_header(data, "it") for data in (straight, checkpoint.read_bytes()))
    assert first[2:] == second[2:] == (1, 8, claimed_build(venture.attest(manifest).attestation))
    assert first.run != second.run
    assert sum(a == b for a, b in zip(straight, checkpoint.read_bytes(), strict=True)) < 150
    trained = opened(venture.bob, manifest, venture.train(manifest, checkpoint, True)[1]["bob"])
    assert trained.model.SerializeToString() == plain[1].SerializeToString()
    np.testing.assert_allclose(trained.losses, np.reshape(plain[0], (3, 6)).mean(1))


@pytest.fixture
def rewound(venture, checkpoint):
    """A manifest, and an earlier checkpoint than the latest, of the same run."""
    manifest, earlier = venture.manifest(), checkpoint.with_name("earlier")
    files = dict.fromkeys(["alice", "bob"], io.BytesIO())
    for progress in venture.approved(manifest).train(venture.model, venture.data, files, checkpoint):
        if progress.step == 4:
            shutil.copy(checkpoint, earlier)
    return manifest, earlier


def test_each_party_must_name_the_checkpoint(venture, rewound, checkpoint):
    manifest, earlier = rewound
    job = venture.attest(manifest, earlier)
    for named in (None, hash_of(checkpoint), hash_of(earlier)[:16], ""):
        with pytest.raises(grt.TrustError, match=f"after step 4, from checkpoint {hash_of(earlier)}"):
            venture.bob.approve(manifest, job.attestation, venture.recording, named)
    approvals = [
        party.approve(manifest, job.attestation, venture.recording, hash_of(earlier))
        for party in venture.parties
    ]
    assert documents.decode(approvals[0], Approval).checkpoint == hash_of(earlier)
    for approval in approvals[:2]:
        job.add(approval)
    with pytest.raises(grt.TrustError, match="lacks the approval of carol"):
        venture.train(manifest, earlier, True, job=job)
    with pytest.raises(grt.TrustError, match="earlier attestation"):  # it served one TEE
        venture.attest(manifest, earlier).add(approvals[0])
    with pytest.raises(grt.TrustError, match="does not name the checkpoint"):
        venture.attest(manifest, checkpoint).add(approvals[0])
    with pytest.raises(grt.TrustError, match="would start from the beginning"):
        venture.bob.approve(
            manifest, venture.attest(manifest).attestation, venture.recording, hash_of(earlier)
        )


def test_the_tee_takes_no_checkpoint_but_the_approved_one(venture, rewound, checkpoint, monkeypatch):
    manifest, earlier = rewound
    job = venture.approved(manifest, checkpoint)
    for path, resume in ((earlier, True), (earlier.with_name("new"), False)):
        with pytest.raises(grt.TrustError, match="approved only resuming from checkpoint"):
            venture.train(manifest, path, resume, job=job)
    with pytest.raises(grt.TrustError, match="approved only a new start"):
        venture.train(manifest, earlier, True, job=venture.approved(manifest))

    # A host need not ask first. It can also have a true hash attested beside another checkpoint's header.
    monkeypatch.setattr("grt.sealed.job.Job._require_ready", lambda *_: None)
    with pytest.raises(grt.TrustError, match="checkpoint cannot be opened"):
        venture.train(manifest, earlier, True, job=venture.approved(manifest, checkpoint))
    lie = msgspec.structs.replace(
        resumption(parse_manifest(manifest), earlier), checkpoint=hash_of(checkpoint)
    )
    monkeypatch.setattr("grt.sealed.job.resumption", lambda *_: lie)
    with pytest.raises(grt.TrustError, match="not the one that the parties approved"):
        venture.train(manifest, earlier, True, job=venture.approved(manifest, checkpoint))


def test_a_checkpoint_is_bound_to_its_manifest_and_step_even_if_approved(venture, rewound):
    (manifest, earlier), other = rewound, venture.manifest()
    with pytest.raises(grt.TrustError, match="of another manifest"):
        venture.attest(other, earlier)
    data = earlier.read_bytes()
    for cut in (data[:-1], data[:-20], data[:500], data + b"\0"):
        earlier.write_bytes(cut)
        with pytest.raises(grt.TrustError, match="altered or cut short"):
            venture.attest(manifest, earlier)
    header, rest = claimed_header(data, "it"), data[HEADER_SIZE:]
    for job, forged in (
        (other, header._replace(manifest=parse_manifest(other).digest()).encode() + rest),
        (manifest, header._replace(epoch=1, step=8).encode() + rest),
        (manifest, data[:-1] + bytes([data[-1] ^ 1])),
    ):
        earlier.write_bytes(forged)
        with pytest.raises(grt.TrustError, match="checkpoint cannot be opened"):
            venture.train(job, earlier, True)


def words_for(world, manifest, job, checkpoint):
    return describe_tee(*world.bob.examine(manifest, job.attestation, world.recording, hash_of(checkpoint)))


def test_resuming_on_another_engine_is_said_before_anyone_approves(world, checkpoint):
    manifest, bob = world.manifest(), Device(checkpoint.parent)
    with world.approved(manifest) as job:
        world.train(manifest, checkpoint, job=job, until=4)
    with world.attest(manifest, checkpoint) as job:
        assert "bit for bit" not in words_for(world, manifest, job, checkpoint)
    first = job.tee.engine.name
    other = "cpu" if first == "numpy" else "numpy"
    change = f"THE ENGINE CHANGES: the checkpoint is from the {first} engine, and this TEE has the {other}"
    challenges = [party.challenge(manifest) for party in world.parties]
    options = {"home": world.host, "checkpoint": checkpoint, "engine": other}
    with Job.attest(manifest, world.recording, challenges, **options) as job:
        with pytest.warns(BuildChanged, match=change):
            world.bob.approve(manifest, job.attestation, world.recording, hash_of(checkpoint))
        (bob.folder / "report").write_bytes(job.attestation)
    (bob.folder / "job.json").write_bytes(manifest)
    bob.home, evidence = (
        world.folder / "bob",
        ("--attestation=report", "--recording", world.folder / "model.grt"),
    )
    asked = bob.attempt(
        "job", "approve", "job.json", *evidence, "--checkpoint", hash_of(checkpoint), "-o", "yes"
    )
    assert change in asked.stdout and not (bob.folder / "yes").exists()


def test_a_host_cannot_misstate_or_hide_the_build_of_a_checkpoint(venture, rewound):
    manifest, earlier = rewound
    header, rest = claimed_header(data := earlier.read_bytes(), "it"), data[HEADER_SIZE:]
    for build, words in (
        (Build(header.build.engine, "0" * 64), "THE BUILD CHANGES"),
        (None, "does not name"),
    ):
        earlier.write_bytes(header._replace(build=build).encode() + rest)
        assert words in words_for(venture, manifest, venture.attest(manifest, earlier), earlier)
        with (
            warnings.catch_warnings(action="ignore", category=BuildChanged),
            pytest.raises(grt.TrustError, match="checkpoint cannot be opened"),
        ):
            venture.train(manifest, earlier, True)


def test_the_joint_key_needs_every_partys_nonce(venture, rewound, checkpoint, monkeypatch):
    release = Party._release
    for name in ("alice", "bob", "carol"):

        def forgetful(party, secret, *rest, name=name):
            return (
                bytes(32)
                if (party.name, secret) == (name, Secret.EARLIER_NONCE)
                else release(party, secret, *rest)
            )

        monkeypatch.setattr(Party, "_release", forgetful)
        with pytest.raises(grt.TrustError, match="checkpoint cannot be opened"):
            venture.train(rewound[0], checkpoint, True)


def test_a_tee_that_dies_while_saving_leaves_the_last_checkpoint(world, checkpoint, monkeypatch):
    manifest = world.manifest()
    with world.approved(manifest) as job:
        invoke = job.tee.invoke

        def dying(*arguments):
            answer = invoke(*arguments)
            if isinstance(getattr(answer, "event", None), CheckpointBytes) and checkpoint.exists():
                job.tee.kill()
            return answer

        monkeypatch.setattr(job.tee, "invoke", dying)
        with pytest.raises(grt.GpuError):
            world.train(manifest, checkpoint, job=job)
    assert list(checkpoint.parent.iterdir()) == [checkpoint]
    assert claimed_header(checkpoint.read_bytes(), "it").step == 4


def test_the_commands_resume_a_job(world, plain, tmp_path):
    host, bob = Device(world.folder), Device(world.folder)
    host.home, bob.home = world.host.folder, world.folder / "bob"
    files = ["--model", "model.sealed", *(f"--data={party.name}.data" for party in world.parties)]
    new = ["job", "new", *files, "--recording=model.grt", "--receiver=bob", "-o", tmp_path / "job.json"]
    plan = [
        "--epochs=3",
        "--learning-rate=0.1",
        "--warmup-steps=2",
        "--weight-decay=0.01",
        "--allow-unconfined",
    ]
    assert "after a warm-up of 2 steps, and falls to 0" in host.run(*new, *plan, "--show-loss")
    assert "--max-steps is not for training" in host.refusal(2, *new, *plan, "--max-steps=3")
    manifest, checkpoint = (path := tmp_path / "job.json").read_bytes(), tmp_path / "checkpoint"
    with world.approved(manifest) as job:
        world.train(manifest, checkpoint, job=job, until=8)

    def written(option, make, parties=world.parties):
        for party in parties:
            (tmp_path / party.name).write_bytes(make(party))
        return [f"{option}={tmp_path / party.name}" for party in world.parties]

    evidence = [path, "--recording=model.grt"]
    challenges = written("--challenge", lambda party: party.challenge(manifest))
    said = host.run(
        "job", "attest", *evidence, *challenges, "--checkpoint", checkpoint, "-o", tmp_path / "report"
    )
    assert f"{hash_of(checkpoint)} is of step 6" in said
    report, digest = (tmp_path / "report").read_bytes(), hash_of(checkpoint)
    approvals = written("--approval", lambda party: party.approve(manifest, report, world.recording, digest))
    approve = [
        "job",
        "approve",
        *evidence,
        "--attestation",
        tmp_path / "report",
        "--yes",
        "-o",
        tmp_path / "bob",
    ]
    assert "IT RESUMES after step 6" in bob.run(*approve, "--checkpoint", digest)
    rest = [path, *files, *approvals, "--checkpoint", checkpoint, "-o", tmp_path / "result"]
    assert "resume from it" in host.refusal(2, "job", "run", *rest)
    done = host.attempt("job", "resume", *rest, "--json")
    assert json.loads(done.stdout) == {
        "steps": 18,
        "resumed_after": 6,
        "loss": pytest.approx(np.mean(plain[0][12:])),
    }
    assert "epoch 2 of 3, step 12 of 18, mean loss" in done.stderr and " left" in done.stderr
    assert opened(world.bob, manifest, (tmp_path / "result").read_bytes()).model == plain[1]
