"""The cuda engine's attention, in which each token sees a span of the keys.

The spans are data, which a graph's shapes cannot follow. So every key is scored, and a mask hides the rest.
"""

import math

import torch

from simgpu.engine.cuda.values import CudaValue, band_length, require


def attend(
    scale: float, queries: CudaValue, keys: CudaValue, values: CudaValue, spans: CudaValue
) -> CudaValue:
    tokens, heads, size = queries.tensor.shape
    groups, length, width = values.tensor.shape
    require(keys.tensor.shape == (groups, length, size) and spans.tensor.shape == (tokens, 2))
    require((queries.dtype, spans.dtype) == ("float32", "int64"))
    require(keys.dtype == values.dtype and keys.dtype in ("float16", "float32"))
    members = heads // groups
    grouped = (queries.tensor * scale).reshape(tokens, groups, members, size).transpose(0, 1)
    columns = keys.tensor.float().mT
    positions = torch.arange(length, device=columns.device)

    # A weight of 0 does not hide a NaN or an infinity, which an earlier request may have left in a cache.
    # So those are mixed apart, as marks of which way they pull. A NaN pulls both ways.
    finite = values.tensor.nan_to_num(0, 0, 0).float()
    marks = (~torch.cat([values.tensor < math.inf, values.tensor > -math.inf], -1)).float()

    results = []
    step = band_length(heads * length)
    for band, limits in zip(grouped.split(step, 1), spans.tensor.split(step), strict=True):
        by_token = (len(limits), members)
        seen = (limits[:, :1] <= positions) & (positions < limits[:, 1:])
        scores = (band.flatten(1, 2) @ columns).unflatten(1, by_token)
        weights = scores.masked_fill(~seen[:, None], -math.inf).softmax(-1)
        mixed = (weights.flatten(1, 2) @ finite).unflatten(1, by_token)
        pulled = (seen.float() @ marks)[:, :, None] > 0
        mixed = torch.where(pulled[..., :width], mixed + math.inf, mixed)
        mixed = torch.where(pulled[..., width:], mixed - math.inf, mixed)
        results.append(mixed.masked_fill(~seen.any(-1)[:, None, None], 0).transpose(0, 1))
    return CudaValue(torch.cat(results).flatten(1, 2), "float32")
