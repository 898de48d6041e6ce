"""Training data as people keep it: arrays, .npz files, and CIFAR-10's binary files."""

import os
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from grt.errors import InputError
from grt.files import StrPath, read_file
from grt.tensor_files import load_archive
from grt.tensors import Array, as_array, canonical, listing, shape_text
from trust.manifest import Port

DataSource = StrPath | Mapping[str, ArrayLike]

_CIFAR_SHAPE, _CIFAR_RECORD, _CIFAR_CLASSES = (3, 32, 32), 1 + 3 * 32 * 32, 10
_MAX_CIFAR_SIZE = 1 << 30


def load_examples(source: DataSource, fields: Sequence[Port], classes: int) -> list[Array]:
    """An array for each field, with the examples along its first axis. Labels must be below `classes`."""
    if isinstance(source, Mapping):
        title, arrays = "the data", {name: as_array(name, value) for name, value in source.items()}
    else:
        title = repr(path := os.fspath(source))
        arrays = _cifar(path) if path.lower().endswith(".bin") else load_archive(path)
    names = [field.name for field in fields]
    if len(names) == 2 and arrays.keys() == {"x", "y"} and names[0] != "y":
        arrays = dict(zip(names, (arrays["x"], arrays["y"]), strict=True))
    if arrays.keys() != set(names):
        alias = ", or 'x' and 'y'" * (len(names) == 2)
        raise InputError(f"{title} holds {listing(arrays)}; it must hold {listing(names)}{alias}")
    columns = [_conformed(f"{field.name!r} in {title}", arrays[field.name], field) for field in fields]
    if len(counts := set(map(len, columns))) > 1 or 0 in counts:
        raise InputError(
            f"the arrays in {title} have {sorted(counts)} examples; give all one number, above 0"
        )
    if classes and not 0 <= columns[-1].min() <= columns[-1].max() < classes:
        raise InputError(
            f"{title} has labels from {columns[-1].min()} to {columns[-1].max()}; "
            f"number the model's {classes} classes from 0 to {classes - 1}"
        )
    return columns


def _conformed(title: str, array: Array, field: Port) -> Array:
    """Axes of size 1 may be missing or extra."""
    if array.dtype.kind not in "biuf":
        raise InputError(f"{title} holds {array.dtype.name}; save it as numbers")
    if not array.ndim or [n for n in array.shape[1:] if n != 1] != [n for n in field.shape if n != 1]:
        wanted = "x".join(["N", *map(str, field.shape)])
        raise InputError(f"{title} is {shape_text(array.shape)}; the model needs {wanted}")
    converted = canonical(array, field.dtype)
    if converted.dtype.kind == "f" and not np.isfinite(converted).all():
        raise InputError(
            f"{title} holds a NaN, or a value that is infinite as {field.dtype}; mend or remove it"
        )
    if converted.dtype.kind != "f" and not np.array_equal(converted, array):
        raise InputError(f"{title} holds values that are not {field.dtype}; give whole numbers")
    return converted.reshape(len(array), *field.shape)


def _cifar(path: str) -> dict[str, Array]:
    """Each record is a label, and then a red, a green and a blue plane. Pixels are scaled to 0 to 1."""
    data = np.frombuffer(read_file(path, _MAX_CIFAR_SIZE, "CIFAR-10 file"), np.uint8)
    if len(data) % _CIFAR_RECORD or data[::_CIFAR_RECORD].max(initial=0) >= _CIFAR_CLASSES:
        raise InputError(
            f"{path!r} is not a file of CIFAR-10's binary version; give one such as data_batch_1.bin"
        )
    records = data.reshape(-1, _CIFAR_RECORD)
    return {"x": records[:, 1:].reshape(-1, *_CIFAR_SHAPE) / np.float32(255), "y": records[:, 0]}
