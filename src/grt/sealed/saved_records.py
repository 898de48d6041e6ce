"""Turns a sealed job's records into the arrays of an .npz file, and those arrays back into the same records.

A record is one party's tensors for one run of the model. A receipt has the hash of the records, and whoever
checks it has only the file.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from client_tee.protocol.record_layout import RecordLayout
from grt.errors import InputError
from grt.tensors.arrays import Array, listing, little_endian
from grt.tensors.npz import storable
from grt_trust.jobs.manifest import NamedTensor


def by_name(records: Iterable[Mapping[str, Array]]) -> dict[str, list[Array]]:
    """Returns each tensor's values, in the order of the records."""
    steps: dict[str, list[Array]] = {}
    for record in records:
        for name, array in record.items():
            steps.setdefault(name, []).append(array)
    return steps


def arrays_to_save(
    tensors: Sequence[NamedTensor], steps: Mapping[str, Sequence[Array]], stacked: bool = False
) -> dict[str, Array]:
    """Stacks each tensor's steps, if there are several. Where shapes can vary, it numbers them instead.

    The card's `tensors` decide that, and not the shapes at hand, so that scripts always find the same names.
    """
    if not stacked and all(len(arrays) == 1 for arrays in steps.values()):
        return {name: arrays[0] for name, arrays in steps.items()}
    if not stacked and any(tensor.capacity is not None for tensor in tensors if tensor.name in steps):
        return {f"{name}.{n}": array for name, arrays in steps.items() for n, array in enumerate(arrays)}
    for name, arrays in steps.items():
        if len({array.shape for array in arrays}) > 1:
            raise InputError(f"the records of output {name!r} differ in shape; leave out --stacked")
    return {
        name: np.stack(arrays) if stacked or len(arrays) > 1 else arrays[0] for name, arrays in steps.items()
    }


def saved_steps(
    tensors: Sequence[NamedTensor], arrays: Mapping[str, Array]
) -> Mapping[str, Sequence[Array] | Array]:
    """Undoes `arrays_to_save`. Raises ValueError unless the arrays are those of exactly these tensors."""
    ranks = {tensor.name: len(tensor.shape) for tensor in tensors}
    if arrays.keys() == ranks.keys():
        return {name: array if array.ndim > ranks[name] else [array] for name, array in arrays.items()}
    steps = {
        name: [
            arrays[key]
            for key in itertools.takewhile(arrays.__contains__, (f"{name}.{n}" for n in itertools.count()))
        ]
        for name in ranks
    }
    if not all(steps.values()) or sum(map(len, steps.values())) != len(arrays):
        raise ValueError(f"it has the arrays {listing(arrays)}, and the manifest has {listing(ranks)}")
    return steps


def packed(layout: RecordLayout, steps: Mapping[str, Sequence[Array] | Array], limit: int) -> Iterator[bytes]:
    """Yields up to `limit` records of the layout's tensors. Raises ValueError if the steps do not fit it."""
    columns = [steps.get(tensor.name, ()) for tensor in layout.tensors]
    if len(counts := set(map(len, columns))) > 1 or max(counts, default=0) > limit:
        raise ValueError("its numbers of steps do not fit the manifest")
    for row in zip(*columns, strict=True):
        arrays = list(map(_as_in_a_record, layout.tensors, row))
        shapes = [array.shape for array in arrays]
        if misfit := layout.misfit(shapes):
            raise ValueError(misfit)
        yield layout.pack(shapes, b"".join(array.tobytes() for array in arrays))


def _as_in_a_record(tensor: NamedTensor, saved: Array) -> Array:
    """Undoes `storable`, and no more, since a cast could make other values pass for the true ones."""
    saved = storable(saved)
    dtype = little_endian(tensor.dtype)
    if saved.dtype != storable(np.empty(0, dtype)).dtype or saved.ndim != len(tensor.shape):
        raise ValueError(f"{tensor.name!a} has another type or rank than in the manifest")
    array = saved.astype(dtype, copy=False)
    if array is not saved and storable(array).tobytes() != saved.tobytes():
        raise ValueError(f"{tensor.name!a} has values that are not {tensor.dtype}")
    return array
