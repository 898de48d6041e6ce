"""Resize, Upsample and GridSample with random attributes, against onnxruntime."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from grt.errors import InputError
from support.layers import Node, examples, real

TRANSFORMS = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]
ROUNDINGS = st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
SCALES = st.sampled_from([0.3, 1 / 3, 0.5, 0.6, 0.7, 1.0, 1.1, 1.5, 2.0, 2.3, 3.0, 7.0])
LENGTHS = st.integers(1, 30)


@st.composite
def resizings(draw):
    """The inputs of a Resize."""
    x = real(1, 2, draw(LENGTHS), draw(LENGTHS))
    if draw(st.booleans()):
        return x, None, None, [1, 2, draw(LENGTHS), draw(LENGTHS)]
    scales = [1.0, 1.0, draw(SCALES), draw(SCALES)]
    assume(min(np.multiply(scales, x.shape)) >= 1)
    return x, None, scales


@examples(250)
@given(resizings(), st.sampled_from([*TRANSFORMS, "tf_half_pixel_for_nn"]), ROUNDINGS)
def test_nearest(inputs, transform, rounding):
    Node("Resize", *inputs, coordinate_transformation_mode=transform, nearest_mode=rounding).check(
        tolerance=0
    )


@examples(200)
@given(
    resizings(),
    st.sampled_from(TRANSFORMS),
    st.sampled_from(["linear", "cubic"]),
    st.booleans(),
    st.booleans(),
)
def test_interpolation(inputs, transform, mode, antialias, exclude):
    Node(
        "Resize",
        *inputs,
        mode=mode,
        coordinate_transformation_mode=transform,
        antialias=antialias,
        exclude_outside=exclude and (antialias or mode == "cubic"),
        cubic_coeff_a=-0.5 if exclude else None,
    ).check()


@examples(60)
@given(SCALES, SCALES, st.sampled_from(["nearest", "linear"]))
def test_before_opset_11(down, across, mode):
    x, scales = real(1, 2, 7, 10), [1.0, 1.0, down, across]
    Node("Resize", x, scales, opset=10, mode=mode).check()
    if min(scales) >= 1:
        Node("Upsample", x, scales, opset=9, mode=mode).check()


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("sizes", [[1, 2, 4, 9], [1, 2, 1, 3]])
def test_crop_and_resize(mode, sizes):
    region = [0.0, 0.0, 0.9, -0.2, 1.0, 1.0, 0.15, 1.3]
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    Node("Resize", real(1, 2, 6, 7), region, None, sizes, mode=mode, **crop).check()


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_axes_and_aspect_ratio(policy):
    x = real(1, 2, 6, 11)
    Node("Resize", x, None, None, [8, 9], mode="linear", axes=[3, 2], keep_aspect_ratio_policy=policy).check()


def test_axes_may_count_from_the_end():
    Node("Resize", real(2, 6, 11), None, None, [8, 9], axes=[-1, -2]).check_with_reference()


def test_other_ranks_layouts_and_empty_inputs():
    Node("Resize", real(1, 2, 5), [], [1.0, 1.0, 2.5], opset=11, mode="linear").check()
    Node("Resize", real(1, 2, 3, 4, 5), [], [], [1, 2, 5, 3, 9], opset=11, mode="linear").check()
    Node("Resize", real(1, 4, 5, 3), None, [1.0, 2.0, 2.0, 1.0], opset=13, mode="linear").check()
    Node("Resize", real(0, 1, 2, 2), None, [1.0, 1.0, 2.0, 2.0]).check()


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.float16])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_other_types(dtype, mode):
    Node("Resize", np.abs(40 * real(1, 2, 4, 5)).astype(dtype), None, [1.0, 1.0, 2.0, 2.0], mode=mode).check()


def test_cubic_saturates_integers():
    x = np.array([[0, 0, 255, 255]], np.uint8)
    Node("Resize", x, None, [1.0, 3.0], mode="cubic").check_with_reference()


@pytest.mark.parametrize(
    "attributes", [{}, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}]
)
def test_nearest_by_a_whole_factor_is_one_copy(attributes):
    assert Node("Resize", real(1, 2, 4, 5), None, [1.0, 1.0, 2.0, 3.0], **attributes).jobs() == 1


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (([1.0, 2.0], [2, 4]), "exactly one"),
        (([2.0],), "2 positive numbers"),
        (([1.0, float("nan")],), "2 positive numbers"),
        (([1e6, 1e6],), "exceeds the limit"),
        ((None, [2, -1]), "none negative"),
    ],
)
def test_resize_refuses(inputs, message):
    with pytest.raises(InputError, match=message):
        Node("Resize", real(2, 2), None, *inputs).run()


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_grid_sample(mode, padding, corners):
    options = {"padding_mode": padding, "align_corners": corners}
    old_name = mode if mode == "nearest" else f"bi{mode}"
    Node("GridSample", real(2, 3, 4, 5), 2 * real(2, 6, 7, 2), opset=16, mode=old_name, **options).check()
    if mode != "cubic":
        Node("GridSample", real(1, 2, 3, 4, 5), real(1, 2, 3, 4, 3), mode=mode, **options).check()


def test_grid_sample_stays_in_its_image_whatever_the_grid_holds():
    grid = np.array([[[[np.nan, 0], [np.inf, 0], [-1e30, 0]]]], np.float32)
    (y,) = Node("GridSample", real(1, 1, 3, 3), grid).run()
    assert not y.any()
