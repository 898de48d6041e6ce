"""Model files, as exporters write them and as accidents leave them."""

import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import grt_models
from grt.errors import InputError
from grt.model import Model
from support.networks import assert_matches_oracle, graph_model, small_network


def weights_of(source):
    return [weight.tolist() for weight in Model.load(source).split().weights()]


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "modèle à part" / "model.onnx"
    path.parent.mkdir()
    onnx.save(small_network(0), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = str(location)
    path.write_bytes(model.SerializeToString())


def test_every_kind_of_source_gives_the_same_weights(tmp_path, external):
    model = small_network(0)
    onnx.save(model, tmp_path / "model.onnx")
    wanted = [onnx.numpy_helper.to_array(tensor).tolist() for tensor in model.graph.initializer]
    for source in (model, model.SerializeToString(), str(tmp_path / "model.onnx"), external):
        assert weights_of(source) == wanted


def test_weights_in_typed_fields_and_listed_as_inputs():
    feeds = {"x": np.ones(2, np.float16)}
    model = graph_model([helper.make_node("Add", ["x", "w"], ["y"])], feeds)
    model.graph.initializer.append(helper.make_tensor("w", TensorProto.FLOAT16, [2], [0.5, -3]))
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT16, [2]))
    assert [port.name for port in assert_matches_oracle(model.SerializeToString(), feeds).inputs] == ["x"]


def test_weights_are_not_copied_out_of_the_models_bytes():
    data = grt_models.serialize("mnist")
    weights = Model.load(data).split().weights()
    assert [np.shares_memory(weight, np.frombuffer(data, np.uint8)) for weight in weights] == [True] * 8


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not an ONNX model"),
        (small_network(0).SerializeToString()[:5000], "damaged"),
        (onnx.ModelProto(ir_version=8).SerializeToString(), "no outputs"),
    ],
    ids=["empty", "text", "cut", "hollow"],
)
def test_a_bad_file_is_refused(tmp_path, contents, cause):
    (tmp_path / "bad.onnx").write_bytes(contents)
    with pytest.raises(InputError, match=rf"bad\.onnx.*{cause}"):
        Model.load(tmp_path / "bad.onnx")


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        Model.load(tmp_path / "missing.onnx")
    with pytest.raises(InputError, match="is a folder"):
        Model.load(tmp_path)


def test_a_short_weight_is_refused():
    model = small_network(0)
    model.graph.initializer[0].raw_data = b"1234"
    for source in (model, model.SerializeToString()):
        with pytest.raises(InputError, match="'k1' does not hold"):
            weights_of(source)


def test_a_model_with_a_byte_changed_loads_or_gives_one_line():
    original, rng, refused = grt_models.chain(1).SerializeToString(), random.Random(0), 0
    for _ in range(2000):
        data = bytearray(original)
        data[rng.randrange(300)] = rng.randrange(256)
        try:
            weights_of(bytes(data))
        except InputError as error:
            assert "\n" not in str(error)
            refused += 1
    assert refused > 500


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_external_data_outside_the_models_folder_is_refused(tmp_path, external, how):
    outside = (external.parent / "weights.bin").rename(tmp_path / "weights.bin")
    if how == "link":
        (external.parent / "weights.bin").symlink_to(outside)
    else:
        relocate(external, outside if how == "absolute" else "../weights.bin")
    with pytest.raises(InputError, match="outside the model's folder"):
        Model.load(external)


def test_a_model_and_its_data_may_both_be_links_into_one_store(tmp_path, external):
    for file in external.parent.iterdir():
        (tmp_path / file.name).symlink_to(file)
    assert weights_of(tmp_path / "model.onnx") == weights_of(small_network(0))


def test_external_data_that_cannot_be_had_is_refused(external):
    with pytest.raises(InputError, match="by its path"):
        Model.load(external.read_bytes())
    (external.parent / "weights.bin").write_bytes(b"short")
    with pytest.raises(InputError, match="does not hold all"):
        Model.load(external)
    (external.parent / "weights.bin").unlink()
    with pytest.raises(InputError, match="missing"):
        Model.load(external)


def test_external_data_is_found_from_any_working_folder(external, monkeypatch):
    monkeypatch.chdir(external.parent)
    split = Model.load("model.onnx").split()
    monkeypatch.chdir("/")
    assert [weight.tolist() for weight in split.weights()] == weights_of(small_network(0))


def test_constant_nodes_in_a_branch_may_keep_their_data_outside(tmp_path):
    weight = onnx.numpy_helper.from_array(np.arange(3, dtype=np.float32), "w")
    nodes = [
        helper.make_node("Constant", [], ["w"], value=weight),
        helper.make_node("Add", ["x", "w"], ["r"]),
    ]
    branch = helper.make_graph(nodes, "branch", [], [onnx.ValueInfoProto(name="r")])
    node = helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch)
    model = graph_model([node], {"x": np.ones(3, np.float32)}, weights={"c": True})
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True
    )
    assert weights_of(tmp_path / "m.onnx") == [[0, 1, 2]]


def sparse_model(indices):
    values = onnx.numpy_helper.from_array(np.array([5, 7], np.float32), "w")
    model = graph_model([helper.make_node("Add", ["x", "w"], ["y"])], {"x": np.ones(3, np.float32)})
    positions = onnx.numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, positions, [2, 3]))
    return model.SerializeToString()


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer_becomes_dense(indices):
    assert weights_of(sparse_model(indices)) == [[[0, 5, 0], [0, 0, 7]]]


@pytest.mark.parametrize("indices", [[1, 6], [-1, 2], [[0, 1], [0, 3]], [1], [0.0, 1.0]])
def test_a_sparse_initializer_with_bad_indices_is_refused(indices):
    with pytest.raises(InputError, match="indices of sparse tensor 'w'"):
        weights_of(sparse_model(indices))


def test_unused_opset_imports_are_ignored():
    model = small_network(0)
    model.opset_import.extend(helper.make_opsetid(*each) for each in (("ai.onnx.ml", 99), ("vendor", 1)))
    assert Model.load(model).split().skeleton == Model.load(small_network(0)).split().skeleton


@pytest.mark.parametrize("opset", [7, 8])
def test_opsets_7_and_8_keep_their_meaning(opset):
    feeds = {"x": np.arange(8, dtype=np.float32).reshape(1, 2, 2, 2)}
    nodes = [
        helper.make_node("BatchNormalization", ["x", "w", "w", "w", "w"], ["t"], spatial=1),
        helper.make_node("Upsample", ["t"], ["y"], scales=[1.0, 1.0, 2.0, 3.0]),
    ]
    assert_matches_oracle(graph_model(nodes, feeds, weights={"w": np.float32([2, 3])}, opset=opset), feeds)


@pytest.mark.parametrize("opset", [6, 30])
def test_other_opsets_are_refused(opset):
    model = small_network(0)
    model.opset_import[0].version = opset
    with pytest.raises(InputError, match=f"^opset {opset} is not supported.*from 7 to 29"):
        Model.load(model).split()
