"""A training job for three devices, with BatchNormalization, Dropout and held-out examples."""

import hashlib
import io
from functools import cached_property

import numpy as np

from grt.cluster.connection import local_homes
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.sealed import Job, SealedData, SealedModel, new_training_manifest, verify_receipt
from grt.sealed.local_parties import gather
from grt.training import Plan, TrainingStep
from support.training import examples_of, hash_of, network, node, opened


class Fleet:
    """Alice owns the model, and she and Bob have the data."""

    PLAN = Plan(2, 0.05, weight_decay=0.01, shares=4, clip_norm=1.0)  # of 3 steps each

    def __init__(self, folder):
        self.folder = folder
        self.host, self.parties = gather(folder, ["alice", "bob"])
        self.homes = local_homes(self.host, 3)
        self.ids = [home.device for home in self.homes]
        nodes = [
            node("Gemm", "x u", "a"),
            node("BatchNormalization", "a s b m v", "n"),
            node("Dropout", "n ratio training", "d"),
            node("Gemm", "d w"),
        ]
        # Its shares take two frames, and its checkpoints several.
        width = 30_000
        weights = {"u": (4, width), "w": (width, 3), "ratio": np.float32(0.25), "v": np.ones(width, "f4")}
        model = network(nodes, (4, 4), weights | {"training": np.True_} | dict.fromkeys("sbm", (width,)))
        self.step = TrainingStep(model, optimiser="adamw")
        self.parties[0].seal_step(self.step, folder / "model.sealed")
        self.model = SealedModel(folder / "model.sealed")
        self.data = []
        for label, party in enumerate(self.parties):
            path = folder / f"{party.name}.data"
            party.seal_data(self.model, [examples_of(label, 35)], path, hold_out=0.26)
            self.data.append(SealedData(path))
        self.recordings = {}
        for home in self.homes:
            with RecordingProvider(home) as provider:
                self.recordings[home.device] = provider.record(self.model.skeleton, RecordOptions(chain=0))
        self.manifest = self.draft(self.recordings)

    def draft(self, recordings, plan=PLAN):
        options = {"checkpoint_steps": 2, "allow_unconfined": True, "home": self.host}
        return new_training_manifest(self.model, recordings, self.data, plan, ["bob"], **options)

    def challenges(self):
        return [party.challenge(self.manifest) for party in self.parties]

    def approvals(self, attestation, checkpoint=None):
        named = checkpoint and hash_of(checkpoint)
        return [party.approve(self.manifest, attestation, self.recordings, named) for party in self.parties]

    def approved(self, cluster=None, checkpoint=None):
        if cluster:
            job = cluster.attest(self.manifest, self.recordings, self.challenges(), checkpoint=checkpoint)
        else:
            recording = self.recordings[self.ids[0]]
            job = Job.attest(
                self.manifest, recording, self.challenges(), home=self.host, checkpoint=checkpoint
            )
        for approval in self.approvals(job.attestation, checkpoint):
            job.add(approval)
        return job

    def train(self, job, checkpoint, resume=False, after_step=lambda _: None):
        file = io.BytesIO()
        with job:
            for progress in job.train(self.model, self.data, {"bob": file}, checkpoint, resume):
                after_step(progress.step)
        return self.opened(file.getvalue())

    def opened(self, sealed):
        """All that the receiver learns, in a form that compares bit for bit."""
        trained = opened(self.parties[1], self.manifest, sealed)
        assert trained.finite and len(trained.held_out) == 3
        self.trained = trained
        self.receipt = verify_receipt(self.manifest, trained.receipt(), trained.model, home=self.host)
        return hashlib.sha256(trained.model.SerializeToString()).hexdigest(), trained.losses, trained.held_out

    @cached_property
    def alone(self):
        """The result when one device computes every share."""
        return self.train(self.approved(), self.folder / "alone.checkpoint")
