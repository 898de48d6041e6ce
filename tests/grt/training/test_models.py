"""What is trained of the models and data that people bring, and what is refused."""

import math
from collections import Counter

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import grt
import grt_models
from client_tee.protocol.shuffle import Shuffle
from grt.training import Plan, TrainingStep
from grt_trust.jobs.manifest import NamedTensor
from support.networks import oracle
from support.training import (
    assert_gradients,
    by_name,
    classifier,
    load_examples,
    network,
    node,
    random_batch,
    stored,
    take_steps,
)

ONES = np.ones(4, np.float32)


def dense(*nodes, opset=17, batch=2, **weights):
    """The nodes lead from "a", a batch of vectors of 4, to "y"."""
    return network([node("Gemm", "x w", "a"), *nodes], (batch, 4), {"w": (4, 4)} | weights, opset)


def trained_once(step):
    return take_steps(step, [random_batch(step)], Plan(1, 0.1))[1][0]


def test_equal_tensors_that_an_exporter_stored_once_part_ways():
    model = dense(
        node("Identity", "ones", "scale"),
        node("BatchNormalization", "a ones zeros zeros ones", "b"),
        node("BatchNormalization", "b scale zeros zeros ones", "c"),
        node("Tanh", "c", "d"),
        node("Mul", "d ones"),
        ones=ONES,
        zeros=0 * ONES,
    )
    step = TrainingStep(model, batch=6)
    assert (len(step.trained), len(step.statistics)) == (5, 4)
    result = stored(step.model(trained_once(step)))
    assert len({result[name].tobytes() for name in step.shapes}) == 9
    assert result["ones"].tolist() == [1] * 4  # the factor is no parameter
    feeds = {"x": np.eye(2, 4, dtype="f4")}
    assert np.array_equal(oracle(step.model(step.initial), feeds)["y"], oracle(model, feeds)["y"])


def test_a_layer_that_runs_twice_keeps_one_weight_and_one_bias():
    model = dense(node("Gemm", "a u b", "c"), node("Gemm", "c u b"), u=(4, 4), b=(4,))
    step = TrainingStep(model)
    assert (sorted(step.trained), step.tied, step.parted) == (["b", "u", "w"], ["u"], [])


def test_an_identity_is_an_alias_unless_its_tensor_is_read_directly_too():
    aliased = dense(node("Identity", "u", "same"), node("Gemm", "a same"), u=(4, 4))
    assert TrainingStep(aliased, freeze=["u"]).trained == ["w"]
    step = TrainingStep(dense(node("Identity", "w", "equal"), node("Gemm", "a equal")))
    assert (step.trained, step.parted) == (["equal", "w"], ["w"])


def test_a_bias_behind_a_view_is_trained_and_other_constants_only_if_asked():
    nodes = [node("Unsqueeze", "a one", "v"), node("Add", "v bias", "b"), node("Mul", "b gamma")]
    model = dense(*nodes, one=np.array([1]), bias=(4,), gamma=(4,))
    step = TrainingStep(model, loss="squared-error")
    assert (step.trained, step.fixed) == (["bias", "w"], ["gamma"])
    assert "gamma" in assert_gradients(model, also_train=["gam*"]).trained


def test_a_bias_that_an_exporter_spreads_from_a_zero_is_no_weight():
    nodes = [node("Shape", "u", "size", end=1), node("Expand", "zero size", "none"), node("Gemm", "a u none")]
    assert TrainingStep(dense(*nodes, u=(4, 4), zero=np.float32(0))).trained == ["u", "w"]


@pytest.mark.filterwarnings("ignore")
def test_a_module_as_pytorch_exports_it_trains_as_in_pytorch(tmp_path):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    nn = torch.nn

    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            self.tower = nn.Sequential(nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU())
            self.norm, self.plain = nn.BatchNorm2d(4), nn.BatchNorm1d(36, affine=False)
            self.head = nn.Linear(36, 3)

        def forward(self, x):
            both = self.norm(self.tower(x[:, :1]) - self.tower(x[:, 1:]))
            return self.head(self.plain(nn.functional.max_pool2d(both, 2).flatten(1)))

    torch.manual_seed(0)
    module, path = Twins(), tmp_path / "model.onnx"
    torch.onnx.export(
        module, torch.zeros(8, 2, 8, 8), path, input_names=["x"], dynamo=False, do_constant_folding=False
    )
    step, optimiser = TrainingStep(path), torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    batches = [random_batch(step, seed) for seed in range(3)]
    for x, labels in (map(torch.from_numpy, batch.values()) for batch in batches):
        optimiser.zero_grad()
        nn.functional.cross_entropy(module.train()(x), labels).backward()
        optimiser.step()
    result = step.model(take_steps(step, batches, Plan(1, 0.1, "constant"))[1][0])
    onnx.checker.check_model(result)
    for name, tensor in module.state_dict().items():
        if "num_batches" not in name:
            np.testing.assert_allclose(stored(result)[name], tensor, atol=1e-4, err_msg=name)


def test_weights_in_constants_functions_and_external_data_are_trained(tmp_path):
    value = numpy_helper.from_array(np.eye(4, dtype="f4"))
    model = dense(helper.make_node("Layer", ["a"], ["y"], domain="own"))
    body = [helper.make_node("Constant", [], ["k"], value=value), node("MatMul", "i k", "o")]
    model.functions.append(helper.make_function("own", "Layer", ["i"], ["o"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("own", 1))
    onnx.save(model, tmp_path / "é m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    step = TrainingStep(tmp_path / "é m.onnx")
    after = trained_once(step)
    assert len(after) == 32 and (after != step.initial).all()
    x, (last, first) = np.eye(2, 4, dtype="f4"), after.reshape(2, 4, 4)
    np.testing.assert_allclose(oracle(step.model(after), {"x": x})["y"], x @ first @ last, atol=1e-6)


def test_a_model_that_was_exported_in_training_mode_comes_back_for_inference():
    norm = node("BatchNormalization", "a s b m v", "y m2 v2", training_mode=1, momentum=0.75)
    step = TrainingStep(dense(norm, s=ONES, b=ONES, m=ONES, v=ONES, w=np.eye(4, dtype="f4")))
    x, after = random_batch(step)["x"], by_name(step, weights := trained_once(step))
    np.testing.assert_allclose(after["m"], 0.75 + x.mean(0) / 4, rtol=1e-5)
    np.testing.assert_allclose(after["v"], 0.75 + x.var(0, ddof=1) / 4, rtol=1e-5)
    wanted = (x @ after["w"] - after["m"]) / np.sqrt(after["v"] + 1e-5) * after["s"] + after["b"]
    np.testing.assert_allclose(oracle(step.model(weights), {"x": x})["y"], wanted, atol=1e-5)


def test_anything_can_come_before_the_trained_layers_if_it_is_frozen():
    nodes = [node("DequantizeLinear", "q norm.scale", "n"), node("Gemm", "n head")]
    model = dense(node("QuantizeLinear", "a norm.scale", "q"), *nodes, head=(4, 3), **{"norm.scale": (4,)})
    with pytest.raises(grt.InputError, match=r"QuantizeLinear that makes 'q'.* --freeze them"):
        TrainingStep(model)
    with pytest.raises(grt.InputError, match=r"weights 'norm\.scale' cannot be trained"):
        TrainingStep(model, freeze=["w"])
    step = TrainingStep(model, freeze=["w", "norm.*"])
    before, after = stored(model), stored(step.model(trained_once(step)))
    assert [name for name in before if not np.array_equal(before[name], after[name])] == ["head"]


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (dense(node("Dropout", "a r on"), r=np.float32(1), on=np.True_), {}, "ratio must be a constant"),
        (dense(node("Relu", "a")), {"also_train": ["a"]}, "no weights are called 'a'"),
        (
            dense(node("Cast", "a", "n", to=3), node("Cast", "n", to=1)),
            {},
            "'Cast' cannot be trained|no gradient",
        ),
        (dense(node("Tanh", "u", "t"), node("Gemm", "a t"), u=(4, 4)), {}, "weights 't' cannot be trained"),
        (dense(node("ReduceSum", "a", "s", keepdims=0), node("Clip", "a s")), {}, "input 's' cannot be"),
        (dense(node("Relu", "a")), {"freeze": ["w"]}, "nothing to train"),
        (dense(node("Relu", "a")), {"freeze": ["q*"]}, r"no weights are called 'q\*'"),
        (dense(node("Relu", "a")), {"batch": 0}, "from 1 to 65,536"),
        (dense(node("Relu", "a")), {"batch": 3, "shapes": {"x": (4, 4)}}, "given as 3 and 4"),
        (dense(node("Relu", "a")), {"loss": "hinge"}, "one of cross-entropy, token-cross"),
        (dense(node("Gemm", "a u"), u=(4, 1)), {}, "or squared-error"),
        (dense(node("Softmax", "a", axis=0)), {}, "not over the output's second axis"),
        (dense(node("Reshape", "a s"), batch=1, s=np.array([1, -1])), {}, "for batches of 1: export"),
        (dense(node("Cast", "a", to=onnx.TensorProto.DOUBLE)), {}, "output is float32"),
        (classifier(), {"batch": 1}, "one value for each channel"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(model, options, reason):
    with pytest.raises(grt.InputError, match=reason):
        TrainingStep(model, **options)


def test_the_skeleton_is_the_same_whatever_the_weights():
    first, second = (
        network([node("Gemm", "x w b")], (2, 4), {"w": (4, 3), "b": (3,)}, seed=n) for n in (1, 2)
    )
    assert TrainingStep(first).split.skeleton == TrainingStep(second).split.skeleton


@pytest.mark.parametrize(("depth", "parameters"), [(20, 272_474), (56, 855_770), (110, 1_730_714)])
def test_the_resnets_have_their_usual_sizes(depth, parameters):
    step = TrainingStep(grt_models.serialize(f"resnet{depth}"), batch=2)
    assert sum(math.prod(step.shapes[name]) for name in step.trained) == parameters


def test_schedules():
    def rates(plan):
        return [plan.settings(step, 2)[0] for step in range(6)]

    assert rates(Plan(3, 2.0, "constant", warmup_steps=4)) == [0.5, 1, 1.5, 2, 2, 2]
    assert rates(Plan(3, 1.0, "step", drops=(1, 2))) == pytest.approx([1, 1, 0.1, 0.1, 0.01, 0.01])
    assert rates(Plan(3, 1.0, warmup_steps=3)) == pytest.approx([1 / 3, 2 / 3, 1, 1, 0.75, 0.25])


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 90), min_size=1, max_size=4), st.integers(1, 20), st.integers(0, 2**53 - 1))
def test_an_epoch_takes_no_example_twice_and_leaves_out_less_than_a_batch(sizes, batch, seed):
    order = Shuffle(sizes, batch := min(batch, sum(sizes)), seed)
    taken = [each for step in range(order.epoch_steps) for each in order.examples(order.epoch_steps + step)]
    assert sum(sizes) - batch < len(taken) == len(set(taken))
    assert all(0 <= position < sizes[number] for number, position in taken)


def test_batches_mix_the_parties_and_epochs_differ_even_for_billions():
    order = Shuffle([2**32 - 1] * 3, 3000, 0)
    assert all(900 < count < 1100 for count in Counter(number for number, _ in order.examples(5)).values())
    assert set(order.examples(0)).isdisjoint(order.examples(order.epoch_steps))


FIELDS = (NamedTensor("input", "float32", (3, 32, 32)), NamedTensor("labels", "int64", ()))
X, Y = np.zeros((2, 3, 32, 32)), np.array([0, 9])


def test_cifars_binary_files(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3072), np.uint8)
    (path := tmp_path / "data_batch_1.bin").write_bytes(
        b"\7" + pixels[0].tobytes() + b"\2" + pixels[1].tobytes()
    )
    x, y = load_examples(path, FIELDS, 10)
    assert (x.dtype, y.dtype, y.tolist()) == ("float32", "int64", [7, 2])
    assert x[1, 2, 3, 4] == pytest.approx(pixels[1, 2 * 1024 + 3 * 32 + 4] / 255)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(grt.InputError, match="not a file of CIFAR-10"):
        load_examples(path, FIELDS, 10)


@pytest.mark.parametrize(
    ("arrays", "reason"),
    [
        ({"images": X, "y": Y}, "must hold 'input', 'labels', or 'x' and 'y'"),
        ({"x": X.transpose(0, 2, 3, 1), "y": Y}, "is 2x32x32x3; the model needs Nx3x32x32"),
        ({"x": X, "y": Y[:1]}, r"\[1, 2\] examples"),
        ({"x": X[:0], "y": Y[:0]}, "at least one"),
        ({"x": X, "y": Y + 1}, "labels from 1 to 10"),
        ({"x": X, "y": Y / 2}, "whole numbers"),
        ({"x": X + 1e300, "y": Y}, "infinite as float32"),
        ({"x": X, "y": np.array(["cat", "dog"])}, "save it as numbers"),
        ({"x": X, "y": Y.astype(object)}, "never unpickled"),
    ],
)
def test_data_that_does_not_fit_is_refused_at_home(tmp_path, arrays, reason):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(grt.InputError, match=reason):
        load_examples(tmp_path / "data.npz", FIELDS, 10)
