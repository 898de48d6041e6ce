"""Small models to train, and a training step run straight on the engine."""

import hashlib
import io
import itertools
import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

from grt.model import Model
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.sealed import Job, SealedData, SealedModel, new_training_manifest
from grt.sealed.local_parties import gather
from grt.training import Plan, TrainingStep
from grt.training.datasets import Dataset
from grt.training.readers.examples import ExampleKind
from grt_trust.jobs.training_manifest import LOSS, SETTINGS
from support.networks import graph_model, run_on_engine

IMAGES = (3, 4, 6, 5)


def node(op, inputs, output="y", **attributes):
    return helper.make_node(op, inputs.split(" "), output.split(), **attributes)


def network(nodes, shape, weights, opset=20, seed=0):
    """From "x" to "y". A weight that is a tuple is a shape, and is drawn at random."""
    rng = np.random.default_rng(seed)
    stored = {
        name: rng.standard_normal(it, np.float32) / 2 if isinstance(it, tuple) else it
        for name, it in weights.items()
    }
    return graph_model(nodes, {"x": np.empty(shape, np.float32)}, weights=stored, opset=opset)


def after_a_layer(*nodes, shape=IMAGES, opset=20, **weights):
    """The nodes lead from "a", which has the shape of the input, to "y"."""
    first = node("Conv", "x first", "a")
    return network(
        [first, *nodes], shape, {"first": (shape[1], shape[1], *[1] * len(shape[2:]))} | weights, opset
    )


def ints(*items):
    return np.array(items)


def floats(*items):
    return np.array(items, np.float32)


def random_batch(step, seed=1):
    rng, classes = np.random.default_rng(seed), step.recipe.classes
    shapes = {field.name: (step.batch, *field.shape) for field in step.fields}
    return {
        name: rng.integers(0, classes, shape) if name == "labels" else rng.standard_normal(shape, np.float32)
        for name, shape in shapes.items()
    }


def load_examples(source, fields, classes):
    return Dataset([source], ExampleKind(fields, classes)).load()


def take_steps(step, batches, plan):
    """Each one's loss, and the last state: the weights, and then the moments."""
    ports = step.split.inputs[len(step.stage.inputs) :]
    state = {port.name: np.zeros(port.shape, np.float32) for port in ports} | {ports[0].name: step.initial}
    losses = []
    for number, batch in enumerate(batches):
        settings = np.array([*plan.settings(number, len(batches)), plan.clip_norm or np.inf], np.float32)
        for stage in step.stages[:2]:  # the gradient, and then the update
            outputs = run_on_engine(step.split, batch | state | {SETTINGS: settings})
            state |= {target: outputs[source] for source, target in stage.state.items()}
        losses.append(float(outputs[LOSS]))
    return losses, list(state.values())[:-1]


def by_name(step, flat):
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in step.shapes.values()])
    parts = zip(step.shapes.items(), np.split(flat, ends[:-1]), strict=True)
    return {name: part.reshape(shape) for (name, shape), part in parts if part.size}


def stored(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def exact_loss(step, batch, training=True):
    """A function of the trained tensors, in double precision. It shares no code with the derivation."""
    model = step.model(step.initial)
    values = {name: it.astype("f8") if it.dtype == "f4" else it for name, it in stored(model).items()}
    for each in model.graph.node:
        if each.op_type == "BatchNormalization" and training:
            each.attribute.append(helper.make_attribute("training_mode", 1))
    feeds = {"x": batch["x"].astype("f8")} | {name: values.pop(name) for name in step.trained}
    split = Model.load(
        graph_model(model.graph.node, feeds, weights=values, opset=model.opset_import[0].version)
    ).split()
    probabilities = model.graph.node[-1].op_type == "Softmax"

    def loss(changes):
        y = run_on_engine(split, feeds | {name: feeds[name] + it for name, it in changes.items()})["y"]
        if "targets" in batch:
            return np.mean((y - batch["targets"]) ** 2)
        logs = np.log(y) if probabilities else y - np.log(np.exp(y).sum(1, keepdims=True))
        return -np.take_along_axis(logs, batch["labels"].reshape(len(y), 1, *y.shape[2:]), 1).mean()

    return loss


def assert_gradients(model, loss="squared-error", training=True, **options):
    """Against central differences, along a few random directions for each tensor."""
    step = TrainingStep(model, loss=loss, **options)
    batch, rng = random_batch(step), np.random.default_rng(2)
    (found,), (_, momentum) = take_steps(step, [batch], Plan(1, 0.1))  # the first momentum is the gradient
    exact, gradients = exact_loss(step, batch, training), by_name(step, momentum)
    np.testing.assert_allclose(found, exact({}), rtol=1e-4)
    assert np.abs(momentum).max() > 1e-4
    for name in step.trained * 2:
        direction = rng.standard_normal(step.shapes[name])
        slope = (exact({name: 1e-7 * direction}) - exact({name: -1e-7 * direction})) / 2e-7
        slack = 1e-4 * np.linalg.norm(gradients[name]) + 1e-6 * (np.linalg.norm(momentum) + found)
        assert abs(np.sum(gradients[name] * direction) - slope) <= slack, name
    return step


def operators(model: onnx.ModelProto):
    return {each.op_type for each in model.graph.node}


def classifier():
    """From 4 features to 3 classes."""
    nodes = [
        node("Gemm", "x secret_name", "a"),
        node("BatchNormalization", "a s b m v", "n"),
        node("Relu", "n", "r"),
        node("Gemm", "r w c"),
    ]
    norm = {"s": (8,), "b": (8,), "m": (8,), "v": np.ones(8, np.float32)}
    return network(nodes, (4, 4), {"secret_name": (4, 8), "w": (8, 3), "c": (3,)} | norm)


def examples_of(label, count):
    x = (
        np.random.default_rng(label).standard_normal((count, 4), np.float32) / 4
        + np.eye(4, dtype="f4")[label]
    )
    return {"x": x, "labels": np.full(count, label)}


class Venture:
    """Alice owns the model, and she, Bob and Carol each have one class. Dave is known to all of them."""

    PLAN = Plan(3, 0.1, warmup_steps=2, weight_decay=0.01)  # of 6 steps each

    def __init__(self, folder, model=None):
        self.folder = folder
        self.host, (*self.parties, self.dave) = gather(folder, ["alice", "bob", "carol", "dave"])
        self.alice, self.bob, self.carol = self.parties
        self.step = TrainingStep(model or classifier(), optimiser="adam")
        self.alice.seal_step(self.step, folder / "model.sealed")
        self.model = SealedModel(folder / "model.sealed")
        self.examples = [examples_of(label, count) for label, count in enumerate((9, 11, 6))]
        self.data = [
            self.seal(party, it, party.name) for party, it in zip(self.parties, self.examples, strict=True)
        ]
        with RecordingProvider(self.host) as provider:
            self.recording = provider.record(self.model.skeleton, RecordOptions(chain=0))
        self.recording.save(folder / "model.grt")

    def seal(self, party, examples, name):
        party.seal_data(self.model, [examples], self.folder / f"{name}.data")
        return SealedData(self.folder / f"{name}.data")

    def manifest(self, plan=PLAN, receivers=("alice", "bob"), **options):
        options = {"checkpoint_steps": 4, "allow_unconfined": True, "home": self.host} | options
        return new_training_manifest(self.model, self.recording, self.data, plan, receivers, **options)

    def attest(self, manifest, checkpoint=None):
        challenges = [party.challenge(manifest) for party in self.parties]
        return Job.attest(manifest, self.recording, challenges, home=self.host, checkpoint=checkpoint)

    def approved(self, manifest, checkpoint=None):
        job = self.attest(manifest, checkpoint)
        for party in self.parties:
            job.add(
                party.approve(manifest, job.attestation, self.recording, checkpoint and hash_of(checkpoint))
            )
        return job

    def train(self, manifest, checkpoint, resume=False, until=None, job=None, data=None):
        """Its progress, and each receiver's file."""
        job = job or self.approved(manifest, checkpoint if resume else None)
        files = {name: io.BytesIO() for name in json.loads(manifest)["receivers"]}
        progress = list(
            itertools.islice(job.train(self.model, data or self.data, files, checkpoint, resume), until)
        )
        return progress, {name: file.getvalue() for name, file in files.items()}


def hash_of(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def opened(party, manifest, data):
    return party.open_model(manifest, io.BytesIO(data))
