"""The normalisations, against onnxruntime."""

import numpy as np
import pytest

from grt.errors import InputError
from support.layers import Node, real

X = real(2, 6, 3, 4)


def vectors(size, count, dtype=np.float32):
    return [np.abs(real(size, seed=seed, dtype=dtype)) for seed in range(count)]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("axis", [0, 2, -1])
def test_layer_and_rms(axis, dtype):
    x, scale, bias = X.astype(dtype), *(real(*X.shape[axis:], seed=seed, dtype=dtype) for seed in (1, 2))
    Node("LayerNormalization", x, scale, bias, opset=17, outputs=3, axis=axis, epsilon=0.1).check()
    Node("LayerNormalization", x, scale, axis=axis).check()
    Node("RMSNormalization", x, scale, opset=23, axis=axis).check()


def test_a_small_variance_survives_a_large_mean():
    x = real(2, 64) + 1000
    wide = x.astype(np.float64)
    wanted = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    Node("LayerNormalization", x, np.ones(64, np.float32)).check([wanted.astype(np.float32)])


def test_half_precision_squares_do_not_overflow():
    x, scale = 1000 * real(2, 8, dtype=np.float16), real(8, dtype=np.float16)
    Node("LayerNormalization", x, scale).check()
    Node("RMSNormalization", x, scale, opset=23).check()


@pytest.mark.parametrize("shape", [(2, 6, 5), (2, 6, 3, 4), (1, 6, 2, 3, 2)])
def test_instance_and_group(shape):
    Node("InstanceNormalization", real(*shape), *vectors(6, 2), opset=9, epsilon=0.01).check()
    Node("GroupNormalization", real(*shape), *vectors(6, 2), opset=21, num_groups=3).check()


def test_group_scales_whole_groups_in_opset_18():
    scale, bias = vectors(3, 2)
    wanted = Node("GroupNormalization", X, scale.repeat(2), bias.repeat(2), opset=21, num_groups=3).expected()
    Node("GroupNormalization", X, scale, bias, opset=18, num_groups=3).check(wanted)
    with pytest.raises(InputError, match="one value per channel"):
        Node("GroupNormalization", X, scale, bias, opset=21, num_groups=3).run()


def test_batch():
    Node("BatchNormalization", real(5), *vectors(1, 4), opset=15).check()
    Node("BatchNormalization", X, *vectors(6, 4), opset=15, outputs=3, training_mode=1, momentum=0.7).check()


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("axis", [0, -1])
def test_lp_leaves_zeros_alone(p, axis):
    x = real(3, 4)
    x[0] = x[:, 0] = 0
    Node("LpNormalization", x, opset=9, p=p, axis=axis).check()


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize("axes", [None, [2, 3], [1]])
def test_mean_variance(opset, axes):
    Node("MeanVarianceNormalization", X, opset=opset, axes=axes).check()
