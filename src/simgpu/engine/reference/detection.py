"""The numpy engine's main ops for object detectors: non-maximum suppression and the alignment of regions.

Both follow onnxruntime where ONNX's specification leaves a choice. Like any main op, they never fault on
data.
"""

from typing import NamedTuple

import numpy as np

from gpuspec.shaders import AlignRegions, Shape
from simgpu.engine.reference.elementwise import Array
from simgpu.engine.reference.indexing import clamped

# Along each side of one output element, when the region's size decides. A region that needs more samples
# sets the job's flag, like a bad index.
MAX_ADAPTIVE_SAMPLES = 1024


class _Samples(NamedTuple):
    """The samples along one axis of a region that fall on the image.

    The others count as zeros. Leaving them out keeps the work on a huge region within the image's size.
    """

    positions: Array  # of each sample's two neighbours, in turn
    weights: Array  # of those
    bins: Array  # the output elements that have any such sample
    starts: Array  # where each one's neighbours begin in `positions`
    complete: Array  # whether it has all its samples
    per_bin: int  # the samples in a complete one


def suppress_boxes(
    centred: bool, boxes: Array, scores: Array, most: Array, overlap: Array, least_score: Array, *, count: int
) -> Array:
    """Returns, for each image and class, the positions of the boxes that are kept and then -1s."""
    if centred:
        lows, highs = boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2
    else:  # The corners may be any two opposite ones.
        lows, highs = np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])
    areas = np.prod(highs - lows, -1)
    kept = np.full((*scores.shape[:2], count), -1, np.int64)
    for image, category in np.ndindex(*scores.shape[:2]):
        own = scores[image, category]
        left = np.argsort(-own, kind="stable")
        left = left[(own[left] > least_score) | (least_score == -np.inf)]
        low, high, area = lows[image, left], highs[image, left], areas[image, left]
        for place in range(min(count, int(most))):
            if not left.size:
                break
            kept[image, category, place] = left[0]
            sides = np.maximum(np.minimum(high[0], high) - np.maximum(low[0], low), 0)
            shared = sides[:, 0] * sides[:, 1]
            survives = ~(shared / (area[0] + area - shared) > overlap)
            survives[0] = False
            left, low, high, area = left[survives], low[survives], high[survives], area[survives]
    return kept


def align_regions(
    main_op: AlignRegions, images: Array, chosen: Array, flag: Array, regions: Array, *, shape: Shape
) -> Array:
    """Returns [R, C, height, width]: each region, sampled bilinearly on a grid and pooled."""
    dtype = np.result_type(images.dtype, np.float32)
    result = np.zeros(shape, dtype)
    corners = regions.astype(dtype) * dtype.type(main_op.scale) - dtype.type(0.5 * main_op.half_pixel)
    sources = clamped(np.where(chosen < 0, len(images), chosen), len(images), flag)
    combine: np.ufunc = np.maximum if main_op.op == "max" else np.add
    for number, (source, (left, top, right, bottom)) in enumerate(zip(sources, corners, strict=True)):
        rows = _samples(main_op, top, bottom - top, shape[2], images.shape[2], flag)
        columns = _samples(main_op, left, right - left, shape[3], images.shape[3], flag)
        if not (rows.bins.size and columns.bins.size):
            continue
        pixels = images[source][:, rows.positions[:, None], columns.positions]
        weighted = pixels * (rows.weights[:, None] * columns.weights)
        pooled = _pool(combine, _pool(combine, weighted, rows, 1), columns, 2)
        if main_op.op == "max":
            pooled = np.where(rows.complete[:, None] & columns.complete, pooled, np.maximum(pooled, 0))
        else:
            pooled /= rows.per_bin * columns.per_bin
        result[number][:, rows.bins[:, None], columns.bins] = pooled
    return result


def _pool(combine: np.ufunc, weighted: Array, samples: _Samples, axis: int) -> Array:
    """Combines the neighbours of each output element's samples along one axis."""
    if not samples.complete.all():
        return combine.reduceat(weighted, samples.starts, axis)
    by_bin = (*weighted.shape[:axis], len(samples.bins), 2 * samples.per_bin, *weighted.shape[axis + 1 :])
    return np.asarray(combine.reduce(weighted.reshape(by_bin), axis + 1))  # This is several times faster.


def _samples(
    main_op: AlignRegions, start: Array, extent: Array, bins: int, length: int, flag: Array
) -> _Samples:
    real = start.dtype.type
    step = (extent if main_op.half_pixel else np.maximum(extent, real(1))) / real(bins)
    count = main_op.samples
    if not count:
        if not np.ceil(step) <= MAX_ADAPTIVE_SAMPLES:
            flag[...] = 1
        count = int(np.ceil(step)) if 0 < step <= MAX_ADAPTIVE_SAMPLES else 0
    within_bin = (np.arange(count, dtype=real) + real(0.5)) * step / real(max(count, 1))
    places = start + np.arange(bins, dtype=real)[:, None] * step + within_bin
    inside = (places >= -1) & (places <= length)
    places = np.clip(places[inside], 0, length - 1)
    below = np.floor(places)
    positions = np.minimum(below.astype(np.int64)[:, None] + (0, 1), length - 1)
    weights = np.stack([1 - (places - below), places - below], -1)
    used = np.flatnonzero(inside.any(1))
    counts = inside[used].sum(1)
    starts = 2 * (np.cumsum(counts) - counts)
    return _Samples(positions.ravel(), weights.ravel(), used, starts, counts == count, count)
