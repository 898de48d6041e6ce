"""A party derives the training step from its architecture, and no dishonest step passes for that one."""

import copy
import json

import msgspec
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from grt.errors import InputError, TrustError
from grt.sealed import SealedModel, check_step, model_file, step_check
from grt.training import LoraStep, TrainingStep
from grt.training.architecture import STEP_KEY, derive_from, disclosed_values
from grt_models.language import build_for_lora
from support.commands import Device
from support.language_models import like_smollm
from support.training import classifier, network, node, opened, stored
from support.transformers_models import FAMILIES, export, tiny_transformer


@pytest.fixture
def checkable(venture, tmp_path):
    """The venture, with its step sealed for the parties to check."""
    venture = copy.copy(venture)
    venture.architecture = venture.step.architecture()
    venture.alice.seal_step(venture.step, tmp_path / "model", venture.architecture)
    venture.model = SealedModel(tmp_path / "model")
    return venture


def assert_derives(step):
    """Also checks that each open weight is the sealed one, and returns the architecture."""
    architecture = step.architecture()
    derived = derive_from(architecture).derived
    assert derived.split.skeleton == step.split.skeleton
    positions, sealed = step_check._open_weights(derived).positions, list(step.split.weights())
    readers = derived.split.weight_readers()
    assert positions and all(readers[at]().tobytes() == sealed[at].tobytes() for at in positions)
    return architecture


def test_a_checked_step_trains_as_any_other(checkable, plain, checkpoint):
    manifest = checkable.manifest()
    assert "it trains 75 parameters in 5 tensors" in check_step(manifest, checkable.architecture)
    job = checkable.attest(manifest)
    for party in checkable.parties:
        job.add(
            party.approve(manifest, job.attestation, checkable.recording, architecture=checkable.architecture)
        )
    _, files = checkable.train(manifest, checkpoint, job=job)
    assert opened(checkable.bob, manifest, files["bob"]).model == plain[1]


def test_the_architecture_holds_no_weight_wherever_the_model_keeps_it():
    secrets = np.random.default_rng(0).standard_normal((7, 4)).astype("f4")
    inner = [
        node("Constant", "", "c", value_floats=secrets[0].tolist()),
        node("Mul", "a c", "m"),
        node("Add", "m k", "r"),
    ]
    del inner[0].input[:]
    result = [helper.make_tensor_value_info("r", onnx.TensorProto.FLOAT, None)]
    branch = helper.make_graph(inner, "branch", [], result, [numpy_helper.from_array(secrets[1], "k")])
    nodes = [
        helper.make_node("Constant", [], ["gain"], value=numpy_helper.from_array(secrets[2])),
        helper.make_node("Constant", [], ["shift"], value_float=float(secrets[3, 0])),
        helper.make_node("MatMul", ["x", "w"], ["a"], doc_string="the exporter's source code"),
        node("If", "yes", "b", then_branch=branch, else_branch=branch),
        node("Gather", "table at", "row"),
        node("Sum", "b gain shift row", "d"),
        node("Reshape", "d shape"),
    ]
    weights = {
        "w": (4, 4),
        "table": secrets[4:6],
        "at": np.array(1),
        "yes": np.True_,
        "shape": np.array([-1, 4]),
    }
    model = network(nodes, (2, 4), weights)
    given = helper.make_node("Constant", [], ["c"])
    given.attribute.add(name="value", ref_attr_name="k", type=onnx.AttributeProto.TENSOR)
    default = helper.make_attribute("k", numpy_helper.from_array(secrets[6]))
    body, opsets = [given, node("Mul", "i c", "o")], [helper.make_opsetid("", 17)]
    model.functions.append(
        helper.make_function("own", "F", ["i"], ["o"], body, opsets, [], [default], "source code")
    )
    model.opset_import.append(helper.make_opsetid("own", 1))
    model.graph.node[-1].output[0] = "e"
    model.graph.node.append(helper.make_node("F", ["e"], ["y"], domain="own"))
    architecture = assert_derives(TrainingStep(model, freeze=["table", "gain"]))
    numbers = [*secrets.ravel(), *stored(model)["w"].ravel()]
    assert not any(number.tobytes() in architecture for number in numbers)
    assert b"source code" not in architecture and disclosed_values(architecture) == 3  # `shape` and `yes`


@pytest.mark.parametrize("quantise", [None, "q8_0"])
def test_a_lora_step_follows_from_an_architecture_without_the_base(tmp_path, quantise):
    step = LoraStep(build_for_lora(like_smollm(tmp_path / "base"), 4, length=8, quantise=quantise))
    kept = [it for it in onnx.load_from_string(assert_derives(step)).graph.initializer if it.raw_data]
    assert kept and all(it.data_type == onnx.TensorProto.INT64 for it in kept)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_an_exported_transformers_step_follows_from_its_architecture(family, tmp_path):
    module, inputs = tiny_transformer(family)
    training = pytest.importorskip("torch").onnx.TrainingMode.TRAINING
    path = export(
        module, inputs, tmp_path / "m.onnx", dynamo=False, do_constant_folding=False, training=training
    )
    step = TrainingStep(path, optimiser="adamw")
    kept = onnx.load_from_string(assert_derives(step)).graph.initializer
    assert not {it.name for it in kept if it.raw_data} & set(step.trained)


def forged(venture, path, split=None, weights=None, **changes):
    """Alice signs a card with these changes, and seals these weights under it."""
    step, alice = venture.step, venture.alice
    card = alice._sign(msgspec.structs.replace(venture.model.card, **changes))
    split = copy.copy(split or step.split)
    if weights is not None:
        split.weights = lambda: iter(weights)
    rest = step.initial, np.frombuffer(step.template, "u1")
    model_file.write(path, alice._model_key(card.digest()), card, split, rest)
    venture.model = SealedModel(path)
    return venture.manifest()


def test_a_step_that_is_not_its_architectures_is_refused(checkable, tmp_path):
    leaky = classifier()
    leaky.graph.node[2].op_type = "Identity"
    manifest = checkable.manifest()
    for model, options, part in [
        (leaky, {"optimiser": "adam"}, "operators"),
        (classifier(), {"optimiser": "adamw"}, "loss or optimiser"),
        (classifier(), {"optimiser": "adam", "freeze": ["c"]}, "inputs"),
    ]:
        other = TrainingStep(model, **options).architecture()
        with pytest.raises(TrustError, match=f"does not have the {part}"):
            check_step(manifest, other)
        with pytest.raises(InputError, match=f"gives other {part}"):
            checkable.alice.seal_step(checkable.step, tmp_path / "unwritten", other)
    job = checkable.attest(manifest)
    with pytest.raises(TrustError, match="does not have the inputs"):
        checkable.bob.approve(manifest, job.attestation, checkable.recording, architecture=other)
    # The owner's card and architecture both claim AdamW, and the skeleton is still Adam's.
    recipe = msgspec.structs.replace(checkable.step.recipe, optimiser="adamw")
    with pytest.raises(TrustError, match="does not have the operators"):
        claimed = TrainingStep(classifier(), optimiser="adamw").architecture()
        check_step(forged(checkable, tmp_path / "forged", recipe=recipe), claimed)


def test_the_owner_cannot_change_a_constant_of_the_step(checkable, checkpoint, tmp_path):
    stated, weights = checkable.model.card.open_weights, list(checkable.step.split.weights())
    weights[stated.positions[-1]] = weights[stated.positions[-1]] + 1
    manifest = forged(checkable, tmp_path / "same card", weights=weights)
    check_step(manifest, checkable.architecture)
    with pytest.raises(TrustError, match="constants are not those that its card states"):
        checkable.train(manifest, checkpoint)
    for claim, reason in [
        (msgspec.structs.replace(stated, positions=stated.positions[:-1]), "does not have the constants"),
        (msgspec.structs.replace(stated, digest="0" * 64), "does not have the constants"),
        (None, "sealed without --architecture"),
    ]:
        with pytest.raises(TrustError, match=reason):
            check_step(
                forged(checkable, tmp_path / "card", weights=weights, open_weights=claim),
                checkable.architecture,
            )


def test_approve_says_whether_the_step_was_checked(checkable, tmp_path):
    alice, bob = Device(tmp_path), Device(tmp_path)
    alice.home, bob.home = checkable.folder / "alice", checkable.folder / "bob"
    onnx.save(classifier(), tmp_path / "model.onnx")
    sealing = ("seal", "model", "model.onnx", "--train", "--optimiser", "adam", "-o", "sealed")
    assert alice.report(*sealing, "--architecture", "layers.onnx")["disclosed_values"] == 0
    checkable.model = SealedModel(tmp_path / "sealed")
    (tmp_path / "job").write_bytes(manifest := checkable.manifest())
    (tmp_path / "report").write_bytes(checkable.attest(manifest).attestation)
    approving = (
        "job",
        "approve",
        "job",
        "--attestation",
        "report",
        "--recording",
        checkable.folder / "model.grt",
    )
    approving += ("--yes", "-o", "approval")
    assert "not a training step's architecture" in bob.refusal(2, *approving, "--architecture", "model.onnx")
    assert "THE STEP WAS NOT CHECKED" in bob.run(*approving)
    said = bob.run(*approving, "--architecture", "layers.onnx")
    assert "the step was derived here" in said and "NOT CHECKED" not in said


@given(st.data())
@settings(max_examples=60, deadline=None, derandomize=True)
def test_a_damaged_architecture_is_refused_in_words(world, data):
    model = onnx.load_from_string(world.step.architecture())
    described = json.loads(model.metadata_props[0].value)
    names = st.lists(st.sampled_from(["w", "m", "v", "x", "a", "", "secret_name"]), max_size=3)
    key = data.draw(st.sampled_from([*described, "unknown"]))
    described[key] = data.draw(names | st.integers(0, 2) | st.none() | st.just(described.get(key)))
    helper.set_model_props(model, {STEP_KEY: json.dumps(described)})
    encoded = bytearray(model.SerializeToString())
    for at in data.draw(st.lists(st.integers(0, encoded.index(STEP_KEY.encode())), max_size=1)):
        encoded[at] ^= 1 << data.draw(st.integers(0, 7))
    try:
        assert derive_from(bytes(encoded)).derived.split.skeleton
    except InputError as error:
        assert "\n" not in str(error)
