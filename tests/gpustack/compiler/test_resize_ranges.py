"""Resize and Upsample with lengths that vary and with computed scales, against onnxruntime."""

import numpy as np
import pytest
from onnx.helper import make_node

from gpuspec.size_formulas import Evaluator
from gpuspec.size_table import FIRST_SIZE
from grt.errors import BoundExceeded, SizeRefused
from support.networks import OnEngine
from support.ranges import RangedModel, Varying, ranged_node

IMAGES = Varying(1, 2, "h", "w")
SIDES = {"h": [1, 3, 10], "w": [1, 4, 7]}
TRANSFORMS = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]
METHODS = [
    *({"coordinate_transformation_mode": transform} for transform in [*TRANSFORMS, "tf_half_pixel_for_nn"]),
    *({"mode": "linear", "coordinate_transformation_mode": transform} for transform in TRANSFORMS),
    {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    {"mode": "cubic", "exclude_outside": 1},
    {"mode": "linear", "antialias": 1},
    {"mode": "cubic", "antialias": 1},
]
each_method = pytest.mark.parametrize(
    "method", METHODS, ids=lambda method: "-".join(map(str, method.values()))
)


def scales_input(count, scales):
    return Varying(count, fill=lambda _, sizes: scales(sizes))


@pytest.mark.parametrize("scale", [0.1, 0.3, 1 / 3, 0.7, 0.9, 1 / 300, 1 / 41, 1.1, 1.5, 2.3, 3.0, np.pi])
def test_the_length_is_rounded_in_single_precision(scale):
    lengths = np.arange(3001)
    (output,) = ranged_node("Resize", Varying("n"), None, [scale]).split(n=[0, 3000]).outputs
    found = [Evaluator({FIRST_SIZE: length})(output.shape[0]) for length in lengths.tolist()]
    assert found == (np.float32(scale) * lengths.astype(np.float32)).astype(int).tolist()


@each_method
def test_constant_scales(method):
    # With antialias, onnxruntime departs from ONNX and skips an axis that is scaled to its own length.
    for scales in ([2.0, 2.0], [1.5 if "antialias" in method else 1.1, 1.3], [0.7, 2.3]):
        ranged_node("Resize", IMAGES, None, [1.0, 1.0, *scales], **method).check(
            h=[2, 3, 10], w=[4 if "antialias" in method else 1, 7]
        )


@each_method
def test_sizes_from_another_shape(method):
    nodes = [
        make_node("Shape", ["like"], ["sizes"]),
        make_node("Resize", ["x", "", "", "sizes"], ["y"], **method),
    ]
    RangedModel(nodes, {"x": IMAGES, "like": Varying(1, 2, "rows", 4)}).check(rows=[1, 3, 8], **SIDES)


@each_method
def test_scales_from_data(method):
    scales = scales_input(4, lambda sizes: [1, 1, {1: 1.2, 3: 1, 10: 0.7}[sizes["h"]], 1.5])
    ranged_node("Resize", IMAGES, None, scales, **method).check(**SIDES)


@pytest.mark.parametrize(("op", "opset", "last"), [("Upsample", 9, 1.7), ("Resize", 10, 0.6)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_before_opset_11(op, opset, last, mode):
    for scales in ([1.0, 1.0, 2.0, last], scales_input(4, lambda _: [1, 1, 2, last])):
        ranged_node(op, IMAGES, scales, opset=opset, mode=mode).check(h=[1, 5], w=[2, 7])


def test_scales_from_shapes():
    nodes = [
        make_node("Shape", ["x"], ["sides"], start=2),
        make_node("Cast", ["sides"], ["lengths"], to=1),
        make_node("Div", ["wanted", "lengths"], ["ratios"]),
        make_node("Concat", ["ones", "ratios"], ["scales"], axis=0),
        make_node("Resize", ["x", "", "scales"], ["y"], mode="linear"),
    ]
    model = RangedModel(nodes, {"x": IMAGES, "wanted": [13.0, 64.0], "ones": [1.0, 1.0]})
    assert model.check(h=[1, 11, 23, 640], w=[1, 41, 640]).split.outputs[0].shape[:2] == (1, 2)


def test_sizes_and_a_region_from_data():
    sizes = Varying(4, dtype=np.int64, fill=lambda _, sizes: [1, 2, sizes["w"] + 1, 11 - sizes["h"]])
    ranged_node("Resize", IMAGES, None, None, sizes, mode="linear").check(**SIDES)
    region = [0.0, 0.0, 0.9, -0.2, 1.0, 1.0, 0.15, 1.3]
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    for given in (region, scales_input(8, lambda _: region)):
        ranged_node("Resize", IMAGES, given, None, sizes, mode="linear", **crop).check(h=[3, 10], w=[4, 7])


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_aspect_ratio(policy):
    options = {"mode": "linear", "axes": [3, 2], "keep_aspect_ratio_policy": policy}
    ranged_node("Resize", IMAGES, None, None, [8, 9], **options).check(**SIDES)


def test_empty_inputs_and_results():
    model = ranged_node("Resize", Varying("n", 1, "h", 3), None, [1.0, 1.0, 0.4, 2.0], mode="linear")
    model.check(n=[0, 2], h=[0, 1, 5])
    model = ranged_node("Resize", Varying("n"), None, None, [3])
    with pytest.raises(SizeRefused):
        OnEngine(model.split(n=[0, 2])).run(model.feeds(n=0))


@pytest.mark.parametrize(
    ("scale", "error", "message"),
    [(0, SizeRefused, "positive"), (np.nan, SizeRefused, "positive"), (1e6, BoundExceeded, "--bound out0")],
)
def test_a_bad_scale_is_refused(scale, error, message):
    model = ranged_node("Resize", Varying("n"), None, scales_input(1, lambda _: scale))
    with pytest.raises(error, match=message):
        OnEngine(model.split(n=[1, 4])).run(model.feeds(n=3))
