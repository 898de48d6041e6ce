"""Fourier transforms, against numpy's and onnxruntime's."""

import numpy as np
import pytest

from grt.errors import InputError
from support.layers import Node
from support.single_nodes import assert_agrees, computed


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("length", [None, 4, 7, 12])
@pytest.mark.parametrize(
    ("transform", "parts", "inverse", "onesided"),
    [("fft", 1, 0, 0), ("fft", 2, 0, 0), ("ifft", 2, 1, 0), ("rfft", 1, 0, 1), ("irfft", 2, 1, 1)],
)
def test_a_transform(transform, parts, inverse, onesided, length):
    x = noise(2, 6, 3, parts)
    want = getattr(np.fft, transform)(x @ [1, 1j] if parts == 2 else x[..., 0], length, axis=1)
    want = np.stack([want.real, want.imag] if np.iscomplexobj(want) else [want], -1)
    settings, length = {"inverse": inverse, "onesided": onesided}, length and np.int64(length)
    np.testing.assert_allclose(computed("DFT", x, length, opset=17, **settings), want, atol=1e-5)
    np.testing.assert_allclose(
        computed("DFT", x, length, np.int64(-3), opset=20, **settings), want, atol=1e-5
    )


def test_short_time_transforms():
    assert_agrees("STFT", noise(2, 50, 1), np.int64(7), noise(16))
    assert_agrees("STFT", noise(2, 50), np.int64(20), None, np.int64(9), onesided=0)
    assert_agrees("STFT", noise(1, 50, 2), np.int64(3), None, np.int64(8), onesided=0)


def test_a_frame_longer_than_the_signal_is_refused():
    with pytest.raises(InputError, match="do not fit"):
        computed("STFT", noise(1, 8, 1), np.int64(2), noise(16))


def test_a_negative_real_bin_has_the_phase_pi():
    (y,) = Node("STFT", noise(1, 400, 1), [5], np.hanning(20).astype(np.float32), opset=17).run()
    edges = y[0, :, [0, -1]]
    negative = edges[edges[..., 0] < 0]
    assert len(negative) > 20
    assert (negative[:, 1] > 0).all()
