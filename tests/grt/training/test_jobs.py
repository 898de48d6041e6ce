"""Joint training through real TEEs, with a host that tries what it can."""

import io
import json

import numpy as np
import pytest

import grt
from client_tee.protocol import commands
from client_tee.protocol.commands import Done, Step, Stepped
from client_tee.protocol.job_events import Completed, NeedsExamples, NeedsWeights, StepTrained
from client_tee.protocol.shuffle import Shuffle
from grt.sealed import SealedData, describe, new_manifest
from grt.sealed.manifests import parse_manifest
from grt.sealed.results import open_trained
from grt.training import Plan
from support.networks import oracle
from support.training import examples_of, opened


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
            open_trained(
                parse_manifest(manifest), party._job_key(parse_manifest(manifest)), io.BytesIO(files["bob"])
            )
    with pytest.raises(grt.InputError, match="'dave' is not a party"):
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
            while not isinstance(asked := tee.invoke(Step(size), Stepped).event, Completed):
                size = weights.readinto1(tee.window) if isinstance(asked, NeedsWeights) else 0
                if isinstance(asked, StepTrained):
                    trained = asked.steps_done
                if isinstance(asked, NeedsExamples):
                    assert asked.examples == order.examples(len(asks))
                    given = b"".join(forge(len(asks), frames))
                    tee.window[: (size := len(given))] = given
                    asks.append(asked)
        except grt.TrustError as error:
            return trained, str(error)
    return trained, None


def order_of(manifest):
    job = parse_manifest(manifest)
    return Shuffle([card.examples for card in job.data], job.batch, job.plan.seed)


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
    with pytest.raises(grt.InputError, match="manifest is for training"):
        world.bob.seal_inputs(world.manifest(), [{}], world.folder / "request")
