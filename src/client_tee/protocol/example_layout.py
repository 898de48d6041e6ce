"""Locates the fields of a training example, such as its image and its label, in a sealed data set.

A field may be stored in a narrower type than the model takes, such as uint8 for float32, and is widened here.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuspec.shaders import ITEM_SIZES
from grt_trust.errors import Malformed
from grt_trust.jobs.sealed_streams import TAG_SIZE
from grt_trust.jobs.training_manifest import DataCard, Storage


class ExampleLayout:
    """The fields lie end to end, each in the model's type unless the data set's card gives it a `Storage`."""

    def __init__(self, card: DataCard) -> None:
        self._fields: list[tuple[slice, str, Storage | None]] = []
        stored = {storage.field: storage for storage in card.stored}
        size = 0
        for field in card.fields:
            storage = stored.get(field.name)
            if field.dtype not in ITEM_SIZES or (storage and not _widens(storage, field.dtype)):
                raise Malformed(
                    f"{card.owner.name}'s data is stored in a type that the model cannot take; "
                    "have it sealed again"
                )
            start = size
            size += math.prod(field.shape) * ITEM_SIZES[storage.dtype if storage else field.dtype]
            self._fields.append((slice(start, size), field.dtype, storage))
        self.frame_size = size + TAG_SIZE

    def fields(self, example: bytes) -> list[memoryview]:
        """Returns the bytes of each field, as the model takes them."""
        view = memoryview(example)
        return [
            widened(np.frombuffer(view[place], storage.dtype), dtype, storage.divisor).data
            if storage
            else view[place]
            for place, dtype, storage in self._fields
        ]


def widened(stored: NDArray[Any], dtype: str, divisor: int) -> NDArray[Any]:
    """Casts to `dtype` and divides. Training on plain data uses this too, so that it gives the same bits."""
    array = stored.astype(dtype, copy=False)
    return array if divisor == 1 else array / array.dtype.type(divisor)


def is_narrower(stored: str, dtype: str) -> bool:
    """Returns whether `stored` takes less room than `dtype`, and `dtype` can hold each of its values."""
    return stored in ITEM_SIZES and ITEM_SIZES[stored] < ITEM_SIZES[dtype] and np.can_cast(stored, dtype)


def _widens(storage: Storage, dtype: str) -> bool:
    return is_narrower(storage.dtype, dtype) and (storage.divisor == 1 or dtype.startswith("float"))
