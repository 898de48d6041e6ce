"""Holds the gradient rules of DFT and STFT.

A transform is linear, and its transpose is the opposite transform, scaled. The last axis holds real and
imaginary parts, so cropping it to one element leaves the gradient of a real signal.
"""

import numpy as np

from gpustack.compiler.call import one_axis, required
from grt.training.autodiff.forward_node import ForwardNode, Gradients, Rule
from grt.training.autodiff.symbols import Symbol


def _cropped(x: Symbol, *last_sizes: int) -> Symbol:
    """Crops the last axes at their ends, or pads them there with zeros."""
    return x.pad_to([0] * len(last_sizes), last_sizes)


def _of_signal(of_spectrum: Symbol, axis: int, length: int) -> Symbol:
    """Returns the gradient of a complex signal of `length` points, given that of its first bins."""
    every_bin = _cropped(of_spectrum, length, *of_spectrum.shape[axis + 1 :])
    return every_bin.op("DFT", axis=axis, inverse=1) * length


def fourier(node: ForwardNode, g: Symbol) -> Gradients:
    call, x = node.call, node.x
    (given,) = (call.integer_list("axis", 2) or [-2]) if node.opset >= 20 else [call.integer("axis", 1)]
    axis = one_axis(given, x.rank)
    if not call.flag("inverse"):
        (length,) = call.size_list("dft_length", 1) or [x.shape[axis]]
        return [_cropped(_of_signal(g, axis, length), *x.shape[axis:])]
    length, onesided = g.shape[axis], call.flag("onesided")
    spectrum = g.op("DFT", axis=axis, onesided=int(onesided)) / length
    if onesided:  # a bin stands for its mirror image too, unless it is its own
        counts = np.where(np.arange(spectrum.shape[axis]) * 2 % length, 2, 1)
        spectrum *= g.constant(counts.reshape(-1, *[1] * (x.rank - axis - 1)))
    return [_cropped(spectrum, *x.shape[axis:])]


def short_time_fourier(node: ForwardNode, g: Symbol) -> Gradients:
    """Returns the signal's gradient, in which the frames overlap and are added up."""
    (batch, samples, *_), window = node.x.shape, node.optional(2)
    parts = node.x.shape[2] if node.x.rank == 3 else 1
    (step,) = required("frame_step", node.call.size_list("frame_step", 1))
    (length,) = node.call.size_list("frame_length", 3) or [window.count if window else samples]
    frames = _cropped(_of_signal(g, 2, length), parts).swap(1, 3)
    if window:
        frames *= window.reshape(length, 1)
    signal = frames.reshape(batch, parts * length, -1).op("Col2Im", [samples], [length], strides=(step,))
    return [signal.swap(1, 2).reshape(*node.x.shape)]


RULES: dict[str, Rule] = {"DFT": fourier, "STFT": short_time_fourier}
