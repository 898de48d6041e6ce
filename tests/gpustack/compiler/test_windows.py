"""Convolutions and pools with random attributes, against onnxruntime."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from grt.errors import InputError
from support.layers import Node, examples, real
from support.single_nodes import assert_agrees, counting

PADDINGS = st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])


@st.composite
def windows(draw, dilated=True):
    """The lengths of an image, and the attributes of a window that fits in it."""
    rank, padding = draw(st.integers(1, 3)), draw(PADDINGS)
    size, strides = ([draw(st.integers(1, 4)) for _ in range(rank)] for _ in range(2))
    attributes = {"kernel_shape": size, "strides": strides, "auto_pad": padding}
    gaps = [1] * rank
    if dilated and not padding.startswith("SAME"):  # there, onnxruntime refuses or forgets them
        gaps = attributes["dilations"] = [draw(st.integers(1, 3)) for _ in size]
    if padding == "NOTSET":
        attributes["pads"] = [draw(st.integers(0, length - 1)) for length in size * 2]
    lengths = [length * gap + draw(st.integers(0, 4)) for length, gap in zip(size, gaps, strict=True)]
    return lengths, attributes


@examples(80)
@given(windows(), st.integers(1, 3), st.integers(1, 2))
def test_conv(window, groups, width):
    lengths, attributes = window
    filters = real(2 * groups, width, *attributes["kernel_shape"])
    Node(
        "Conv", real(2, groups * width, *lengths), filters, real(2 * groups), group=groups, **attributes
    ).check()


@examples(150)
@given(windows(), st.integers(1, 3), st.sampled_from([9, 11, 22]), st.data())
def test_conv_transpose(window, groups, opset, data):
    lengths, attributes = window
    extras = [data.draw(st.integers(0, stride - 1)) for stride in attributes["strides"]]
    inputs = real(2, 2 * groups, *lengths), real(2 * groups, 3, *attributes["kernel_shape"]), real(3 * groups)
    if not attributes["auto_pad"].startswith("SAME"):
        attributes["output_padding"] = extras
    if "pads" not in attributes and data.draw(st.booleans()):
        sizes = zip(lengths, attributes["strides"], extras, strict=True)
        attributes["output_shape"] = [(length - 1) * stride + 1 + extra for length, stride, extra in sizes]
    Node("ConvTranspose", *inputs, opset=opset, group=groups, **attributes).check()


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("stride", range(3, 8))
def test_same_with_strides_that_pass_the_window(padding, stride):
    x, window = real(1, 1, 2 * stride), {"kernel_shape": [2], "strides": [stride], "auto_pad": padding}
    Node("Conv", x, real(1, 1, 2), **window).check()
    Node("AveragePool", x, **window).check()


def test_conv_transpose_in_half_precision():
    inputs = [real(*shape, dtype=np.float16) for shape in ((1, 2, 4, 4), (2, 3, 3, 3), (3,))]
    (wanted,) = Node(
        "ConvTranspose", *(array.astype(np.float32) for array in inputs), strides=[2, 2]
    ).expected()
    Node("ConvTranspose", *inputs, strides=[2, 2]).check([wanted.astype(np.float16)])


def test_conv_transpose_takes_no_more_jobs_for_a_larger_stride():
    def jobs(stride):
        return Node(
            "ConvTranspose", real(1, 2, 3, 3), real(2, 2, 2 * stride, 2 * stride), strides=[stride] * 2
        ).jobs()

    assert jobs(32) == jobs(2) <= 6


@examples(100)
@given(windows(), st.booleans(), st.booleans(), st.sampled_from([np.float32, np.uint8, np.int8]))
def test_max_pool_and_its_indices(window, ceil, order, dtype):
    lengths, attributes = window
    if attributes["auto_pad"].startswith("SAME"):
        assume(all(np.less_equal(attributes["strides"], attributes["kernel_shape"])))
    x = (np.abs(real(2, 2, *lengths)) * 2 + 1).astype(dtype)
    Node("MaxPool", x, outputs=2, ceil_mode=ceil, storage_order=order, **attributes).check()


def test_max_pool_never_points_at_padding():
    x = np.zeros((1, 1, 3), np.uint8)
    _, indices = Node("MaxPool", x, outputs=2, kernel_shape=[3], pads=[1, 1]).run()
    assert indices.tolist() == [[[0, 0, 1]]]


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_same_pools_with_long_strides_start_at_the_edge_as_in_tensorflow(op):
    x = real(1, 2, 12)
    Node(op, x, opset=13, kernel_shape=[1], strides=[4], auto_pad="SAME_UPPER").check([x[..., ::4]])


@examples(100)
@given(windows(), st.booleans(), st.booleans())
def test_average_pool(window, ceil, count_pads):
    lengths, attributes = window
    Node(
        "AveragePool", real(1, 2, *lengths), ceil_mode=ceil, count_include_pad=count_pads, **attributes
    ).check()


@examples(50)
@given(windows(), st.booleans(), st.integers(1, 3))
def test_lp_pool(window, ceil, p):
    lengths, attributes = window
    Node("LpPool", real(1, 2, *lengths), ceil_mode=ceil, p=p, **attributes).check()


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_long_and_overhanging_windows(op):
    Node(op, real(1, 2, 3, 200), opset=11, kernel_shape=[2, 100], strides=[1, 7]).check()
    Node(op, real(1, 2, 6, 6), opset=11, kernel_shape=[7, 7], strides=[2, 2]).check()


def test_max_unpool_undoes_max_pool():
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    pooled = Node("MaxPool", real(2, 3, 4, 6), outputs=2, **window).run()
    Node("MaxUnpool", *pooled, **window).check()
    Node("MaxUnpool", *pooled, [2, 3, 5, 7], **window).check()


@pytest.mark.parametrize("bad", [-1, 2])
def test_max_unpool_flags_a_bad_index(bad):
    with pytest.raises(IndexError):
        Node("MaxUnpool", real(1, 1, 1), np.array([[[bad]]]), kernel_shape=[2]).run()


@pytest.mark.parametrize(
    ("filters", "attributes", "message"),
    [
        ((3, 1, 2), {}, "do not fit"),
        ((2, 1, 2), {"pads": [3, 3]}, "leave nothing"),
        ((2, 200, 2), {"strides": [2**30]}, "exceeds the limit"),
    ],
)
def test_conv_transpose_refuses(filters, attributes, message):
    with pytest.raises(InputError, match=message):
        Node("ConvTranspose", real(1, 2, 3), real(*filters), **attributes).run()


@pytest.mark.parametrize(
    ("image", "block", "blocks", "settings"),
    [
        ([5, 6], [2, 3], 16, {}),
        ([6, 8], [3, 2], 12, {"strides": [2, 3], "pads": [1, 0, 2, 2], "dilations": [1, 2]}),
        ([9, 9], [2, 2], 4, {"strides": [5, 4]}),
        ([3, 4, 5], [2, 1, 3], 24, {}),
    ],
)
def test_columns_are_folded_into_images(image, block, blocks, settings):
    columns = counting(2, 3 * int(np.prod(block)), blocks)
    assert_agrees("Col2Im", columns, image, block, **settings)
