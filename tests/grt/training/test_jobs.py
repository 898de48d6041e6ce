"""Joint training through real TEEs, with a host that tries what it can."""

import contextlib
import io
import json
import shutil

import msgspec
import numpy as np
import pytest

import grt
from client_tee import commands
from client_tee.commands import Done, Step, Stepped
from client_tee.order import Order
from grt.sealed import Party, SealedData, describe, new_manifest
from grt.sealed.manifests import parsed
from grt.sealed.results import open_trained
from grt.sealed.training import resumption
from grt.tee import Tee
from grt.training import Plan, Trainer
from support.commands import Device
from support.networks import oracle
from support.training import Venture, examples_of, hash_of
from trust import documents
from trust.approval import Approval, Secret
from trust.checkpoints import HEADING_SIZE, claimed_heading


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return Venture(tmp_path_factory.mktemp("venture"))


@pytest.fixture(scope="module")
def tee(world):
    with Tee(world.host) as tee:
        yield tee


@pytest.fixture
def venture(world, tee, monkeypatch):
    """One TEE process for many jobs, as a host may use it."""
    monkeypatch.setattr("grt.sealed.job.Tee", lambda *_: contextlib.nullcontext(tee))
    return world


@pytest.fixture(scope="module")
def plain(world):
    with Trainer(
        world.step, world.examples, world.PLAN, recording=world.recording, home=world.host
    ) as trainer:
        return list(trainer.run()), trainer.model()


@pytest.fixture
def checkpoint(tmp_path):
    return tmp_path / "checkpoint"


def opened(party, manifest, data):
    return party.open_model(manifest, io.BytesIO(data))


def test_the_receivers_get_the_plain_runs_model_and_the_host_nothing(venture, plain, checkpoint):
    manifest, (losses, model) = venture.manifest(), plain
    progress, files = venture.train(manifest, checkpoint)
    assert progress == [(step, 18, None, step % 4 == 0) for step in range(1, 19)]
    for party in (venture.alice, venture.bob):
        trained = opened(party, manifest, files[party.name])
        assert trained.model.SerializeToString() == model.SerializeToString() and trained.finite
        np.testing.assert_allclose(trained.losses, np.reshape(losses, (3, 6)).mean(1))
    assert oracle(model, {"x": np.eye(4, dtype="f4")})["y"][:3].argmax(1).tolist() == [0, 1, 2]

    seen = b"".join([manifest, *files.values(), checkpoint.read_bytes()])
    seen += b"".join(path.read_bytes() for path in venture.folder.glob("*.*"))
    secrets = (
        venture.step.initial[:2],
        venture.examples[1]["x"][0],
        np.frombuffer(model.graph.initializer[0].raw_data[:8]),
    )
    assert not any(secret in seen for secret in (b"secret_name", *(each.tobytes() for each in secrets)))


def test_the_host_sees_the_loss_if_the_manifest_says_so(venture, plain, checkpoint):
    manifest = venture.manifest(show_loss=True)
    assert [each.loss for each in venture.train(manifest, checkpoint)[0]] == plain[0]
    assert "THE HOST SEES" in describe(manifest) and "THE HOST SEES" not in describe(venture.manifest())


def test_a_receiver_who_is_not_in_the_manifest_gets_nothing(venture, checkpoint):
    manifest = venture.manifest()
    job = venture.approved(manifest)
    with pytest.raises(grt.InputError, match="check carol"):
        job.train(
            venture.model, venture.data, dict.fromkeys(["alice", "bob", "carol"], io.BytesIO()), checkpoint
        )
    _, files = venture.train(manifest, checkpoint, job=job)
    for party, reason in (
        (venture.carol, "does not give the trained model"),
        (venture.dave, "does not have"),
    ):
        with pytest.raises(grt.TrustError, match=reason):
            opened(party, manifest, files["bob"])
    for party in (venture.alice, venture.carol):  # nor do their keys open it
        with pytest.raises(grt.TrustError, match="cannot be opened"):
            open_trained(parsed(manifest), party._job_key(parsed(manifest)), io.BytesIO(files["bob"]))
    with pytest.raises(grt.InputError, match="'dave' is no party"):
        venture.manifest(receivers=["dave"])


def test_a_result_that_is_cut_or_altered_does_not_open(venture, checkpoint):
    manifest = venture.manifest()
    whole = venture.train(manifest, checkpoint)[1]["bob"]
    altered = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 97))
    for data in (*(whole[:end] for end in range(0, len(whole), 101)), whole[:-20], whole + b"\0", *altered):
        with pytest.raises(grt.Error):
            opened(venture.bob, manifest, data)


@pytest.mark.parametrize(
    "change",
    [
        lambda job: job["plan"].update(learning_rate=0.2),
        lambda job: job["plan"].update(seed=1),
        lambda job: job["plan"].update(epochs=4),
        lambda job: job["receivers"].append("carol"),
        lambda job: job["data"].pop(),
        lambda job: job.update(show_loss=True),
    ],
)
def test_a_changed_hyperparameter_or_receiver_is_refused(venture, checkpoint, change):
    manifest = venture.manifest()
    honest = venture.attest(manifest)
    approval = venture.bob.approve(manifest, honest.attestation, venture.recording)
    change(edited := json.loads(manifest))
    nonces = {party.name: json.loads(party.challenge(manifest))["nonce"] for party in venture.parties}
    begin = commands.BeginJob(json.dumps(edited).encode(), venture.recording.data, nonces)
    attestation = honest.tee.invoke(begin, commands.Bytes).data
    with pytest.raises(grt.TrustError, match="another manifest"):
        venture.bob.approve(manifest, attestation, venture.recording)
    with pytest.raises(grt.TrustError, match="another manifest"):
        honest.add(approval)
    with pytest.raises(grt.TrustError, match="lacks the approval"):
        honest.tee.invoke(Step(0), Stepped)


def drive(venture, manifest, forge):
    """As a host that gives `forge(step, frames)` for each batch. `frames(step)` is an honest one's."""
    tee, size, asks, trained = venture.approved(manifest).tee, 0, [], 0
    order = order_of(manifest)

    def frames(step, data=venture.data):
        found = []
        for number, position in order.examples(step):
            with data[number].frames() as read:
                read(position, frame := memoryview(bytearray(data[number].frame_size)))
            found.append(bytes(frame))
        return found

    with venture.model.weights() as weights:
        try:
            while not (asked := tee.invoke(Step(size), Stepped)).finished:
                size, trained = (
                    weights.readinto1(tee.window) if asked.needs_weights else 0,
                    asked.trained or trained,
                )
                if asked.needs_examples:
                    assert asked.needs_examples == order.examples(len(asks))
                    given = b"".join(forge(len(asks), frames))
                    tee.window[: (size := len(given))] = given
                    asks.append(asked)
        except grt.TrustError as error:
            return trained, str(error)
    return trained, None


def order_of(manifest):
    job = parsed(manifest)
    return Order([card.examples for card in job.data], job.batch, job.plan.seed)


FORGERIES = {
    "dropped": lambda frames: frames(4),
    "repeated": lambda frames: frames(2),
    "of the next epoch": lambda frames: frames(3 + 6),
    "reordered within": lambda frames: frames(3)[::-1],
    "one example twice": lambda frames: [*frames(3)[:-1], frames(3)[0]],
    "altered": lambda frames: [*frames(3)[:-1], b"\0" * 4 + frames(3)[-1][4:]],
    "short": lambda frames: frames(3)[1:],
    "withheld": lambda frames: [],
}


@pytest.mark.parametrize("forgery", [*FORGERIES, "reordered", "foreign"])
def test_a_wrong_batch_is_refused_before_it_is_used(venture, forgery):
    def forge(step, frames):
        if forgery == "reordered":
            return frames({3: 4, 4: 3}.get(step, step))
        if forgery == "foreign" and step == 3:  # the same parties' same examples, but not the sets named
            pairs = zip(venture.parties, venture.examples, strict=True)
            return frames(3, [venture.seal(party, it, f"other-{party.name}") for party, it in pairs])
        return FORGERIES[forgery](frames) if step == 3 else frames(step)

    trained, refusal = drive(venture, venture.manifest(), forge)
    assert trained <= 3 and ("step 4 needs example" in refusal or "not of the size" in refusal)


def test_the_same_host_can_be_honest(venture):
    assert drive(venture, venture.manifest(), lambda step, frames: frames(step)) == (18, None)


def test_a_slip_with_the_data_leaves_the_tee_waiting(venture, checkpoint):
    manifest, other = venture.manifest(), venture.seal(venture.carol, examples_of(2, 6), "other")
    job = venture.approved(manifest)
    with pytest.raises(grt.TrustError, match="not a data set that the manifest names"):
        venture.train(manifest, checkpoint, job=job, data=[*venture.data[:2], other])
    with pytest.raises(grt.InputError, match="data of carol"):
        venture.train(manifest, checkpoint, job=job, data=venture.data[:2])
    assert len(venture.train(manifest, checkpoint, job=job, data=venture.data[::-1])[0]) == 18
    with pytest.raises(grt.InputError, match="exists; resume"):
        venture.train(manifest, checkpoint)
    other.path.write_bytes(other.path.read_bytes()[:-1])
    with pytest.raises(grt.TrustError, match="does not hold the 6 examples"):
        SealedData(other.path)


def test_resuming_twice_changes_no_bit_and_reuses_no_key(venture, plain, checkpoint):
    manifest = venture.manifest()
    venture.train(manifest, checkpoint, until=9)
    straight = checkpoint.read_bytes()
    checkpoint.unlink()
    venture.train(manifest, checkpoint, until=7)
    assert [each.step for each in venture.train(manifest, checkpoint, True, until=5)[0]] == [5, 6, 7, 8, 9]
    first, second = (claimed_heading(data, "it") for data in (straight, checkpoint.read_bytes()))
    assert first[2:] == second[2:] == (1, 8) and first.run != second.run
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
    with pytest.raises(grt.TrustError, match="would start anew"):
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

    # A host need not ask first. It can also have a true hash attested beside another checkpoint's heading.
    monkeypatch.setattr("grt.sealed.job.Job._require_ready", lambda *_: None)
    with pytest.raises(grt.TrustError, match="checkpoint cannot be opened"):
        venture.train(manifest, earlier, True, job=venture.approved(manifest, checkpoint))
    lie = msgspec.structs.replace(resumption(parsed(manifest), earlier), checkpoint=hash_of(checkpoint))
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
    heading, rest = claimed_heading(data, "it"), data[HEADING_SIZE:]
    for job, forged in (
        (other, heading._replace(manifest=parsed(other).digest()).encode() + rest),
        (manifest, heading._replace(epoch=1, step=8).encode() + rest),
        (manifest, data[:-1] + bytes([data[-1] ^ 1])),
    ):
        earlier.write_bytes(forged)
        with pytest.raises(grt.TrustError, match="checkpoint cannot be opened"):
            venture.train(job, earlier, True)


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
            if getattr(answer, "checkpoint", None) and checkpoint.exists():
                job.tee.kill()
            return answer

        monkeypatch.setattr(job.tee, "invoke", dying)
        with pytest.raises(grt.GpuError):
            world.train(manifest, checkpoint, job=job)
    assert list(checkpoint.parent.iterdir()) == [checkpoint]
    assert claimed_heading(checkpoint.read_bytes(), "it").step == 4


def test_the_weights_cannot_be_read_in_the_middle(venture, checkpoint):
    job = venture.approved(manifest := venture.manifest())
    venture.train(manifest, checkpoint, job=job, until=2)
    with pytest.raises(grt.TrustError, match="takes no Get"):
        job.tee.invoke(commands.Get(0, 4, "state"), Done)


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        (Plan(0, 0.1), "epochs"),
        (Plan(1, float("nan")), "learning_rate"),
        (Plan(1, 0.1, momentum=1), "momentum"),
        (Plan(1, 0.1, "step"), "needs epochs after which"),
        (Plan(2, 0.1, "step", drops=(2,)), "after epoch 2 of 2"),
        (Plan(1, 0.1, warmup_steps=7), "longer than all 6 steps"),
    ],
)
def test_an_unusable_plan_is_refused(world, plan, reason):
    with pytest.raises(grt.InputError, match=reason):
        world.manifest(plan)


def test_a_model_for_training_serves_no_inference(world):
    with pytest.raises(grt.InputError, match="sealed for training"):
        new_manifest(world.model, world.recording, [world.bob.public], home=world.host)
    with pytest.raises(grt.InputError, match="manifest is of training"):
        world.bob.seal_inputs(world.manifest(), [{}], world.folder / "request")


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
