"""Inputs as people save them, and outputs as they load them."""

import io
import random
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node

from grt.errors import InputError
from grt.model import Model
from grt.model.inputs import conform
from grt.tensors.npz import load_inputs, parse_pin, write_npz
from support.networks import graph_model

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("lr=0.1.npy", X)
    np.savez_compressed("both.npz", a=X, b=X + 1)
    np.savez("unnamed.npz", X)
    np.save("objects.npy", np.array([{}], object))
    Path("text.npy").write_text("1,2,3")
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-4])


@pytest.fixture
def split():
    model = graph_model([make_node("Reshape", ["x", "to"], ["y"])], {"x": X, "to": np.array([6])})
    return Model.load(model).split(pins={"to": 6})


@pytest.mark.parametrize(
    ("specs", "names"),
    [
        (["x.npy"], ["a"]),
        (["lr=0.1.npy"], ["a"]),
        (["unnamed.npz"], ["a"]),
        (["both.npz"], ["a", "b"]),
        (["a=lr=0.1.npy", "b=x.npy"], ["a", "b"]),
    ],
)
def test_inputs_load_in_every_form(specs, names):
    feeds = load_inputs(specs, names)
    assert list(feeds) == names
    assert np.array_equal(feeds["a"], X)


@pytest.mark.parametrize(
    ("specs", "cause"),
    [
        (["x.npy"], "NAME=FILE.npy"),
        (["both.npz", "a=x.npy"], "given twice"),
        (["a=both.npz"], "takes an .npy"),
        (["a=missing.npy"], "No such file"),
        (["."], "cannot read"),
        (["a=objects.npy"], "never unpickled"),
        (["a=text.npy"], "not an .npy"),
        (["a=cut.npy"], "damaged"),
    ],
)
def test_bad_input_files_are_refused(specs, cause):
    with pytest.raises(InputError, match=cause):
        load_inputs(specs, ["a", "b"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["x.npy", "both.npz"])
def test_a_file_with_a_byte_changed_loads_or_is_refused(name):
    original, rng, refused = Path(name).read_bytes(), random.Random(0), 0
    for _ in range(500):
        data = bytearray(original)
        data[rng.randrange(len(data))] = rng.randrange(256)
        Path(name).write_bytes(data)
        try:
            load_inputs([name], ["a"])
        except InputError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("text", "value"),
    [("n=3", 3), ("n=-0.5", -0.5), ("n=true", True), ("n=[[1, 2]]", [[1, 2]]), ("n=x.npy", X.tolist())],
)
def test_pins_parse(text, value):
    name, array = parse_pin(text)
    assert (name, array.tolist()) == ("n", value)


@pytest.mark.parametrize("text", ["n", "=3", "n=", "n=three", "n=[1,[2]]", 'n="3"', "n=null", "n=none.npy"])
def test_bad_pins_are_refused(text):
    with pytest.raises(InputError):
        parse_pin(text)


@pytest.mark.parametrize("x", [X, np.asfortranarray(X), X.astype(">f4"), X.astype(">f8"), X.tolist()])
@pytest.mark.parametrize("pinned", [{}, {"to": np.array([6])}])
def test_feeds_are_brought_to_the_gpus_layout(split, x, pinned):
    (array,) = conform({"x": x, **pinned}, split)
    assert bytes(array.data.cast("B")) == X.astype("<f4").tobytes()


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({}, "'x' is missing; expected float32 of shape 2x3"),
        ({"X": X}, "no input 'X'; it has 'x', 'to'"),
        ({"x": X.T}, "shape 3x2; expected float32 of shape 2x3"),
        ({"x": X.astype(np.int32)}, "is int32.*expected float32.*astype.*scale it"),
        ({"x": "text"}, "array of numbers"),
        ({"x": X, "to": [-1]}, r"pinned to \[6\]"),
    ],
)
def test_wrong_feeds_are_refused(split, feeds, cause):
    with pytest.raises(InputError, match=cause):
        conform(feeds, split)


def test_any_output_name_can_be_written():
    outputs = {"file": X, "allow_pickle": X.T, "/layer/0/out:0": np.array(True), "é.npy": X[:0]}
    file = io.BytesIO()
    write_npz(file, outputs)
    loaded = np.load(io.BytesIO(file.getvalue()))
    assert list(loaded) == list(outputs)
    assert all(np.array_equal(loaded[name], array) for name, array in outputs.items())


@pytest.mark.parametrize(
    ("given", "wanted", "fits", "overflows"),
    [
        (">i4", "int64", -5, None),
        ("int64", "int32", 2**31 - 1, 2**31),
        ("int8", "uint64", 0, -1),
        ("uint64", "int64", 2**63 - 1, 2**63),
        ("bool", "int64", 1, None),
        ("float64", "int64", 1, 0.5),
        ("float64", "int64", -3, np.nan),
        ("int64", "bool", 1, 2),
    ],
)
def test_whole_numbers_of_another_type_are_taken_if_they_fit(given, wanted, fits, overflows):
    split = Model.load(graph_model([make_node("Identity", ["x"], ["y"])], {"x": np.zeros(1, wanted)})).split()
    (array,) = conform({"x": np.array([fits], given)}, split)
    assert (array.dtype, array.tolist()) == (wanted, [fits])
    if overflows:
        with pytest.raises(InputError, match="values that do not fit"):
            conform({"x": np.array([overflows], given)}, split)


@pytest.mark.parametrize(
    ("shape", "mend"),
    [
        ((3, 4, 5), "x[None]"),
        ((2, 4, 5, 3), "x.transpose(0, 3, 1, 2)"),
        ((4, 5, 3), "x.transpose(2, 0, 1)[None]"),
    ],
)
def test_an_image_in_another_layout_is_refused_with_the_way_to_mend_it(shape, mend):
    model = graph_model([make_node("Relu", ["x"], ["y"])], {"x": np.zeros((1, 3, 4, 5), np.float32)})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    network, x = Model.load(model), np.zeros(shape)
    split = network.split(dims={"batch": range(1, 9)})
    for refused in (lambda: conform({"x": x}, split), lambda: network.split({"x": shape})):
        with pytest.raises(InputError) as caught:
            refused()
        assert str(caught.value).endswith(f"as in {mend}")
    assert conform({"x": eval(mend)}, split)[0].shape[1:] == (3, 4, 5)
