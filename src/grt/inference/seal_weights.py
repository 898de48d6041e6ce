"""Seals a model's weights to this device, for `grt.seal_weights` and for the command `grt seal weights`.

This module imports onnx only once the TEE is starting, so that the two overlap.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from grt.errors import InputError
from grt.files import StrPath, check_writable, whole_file
from grt.home.folder import Home
from grt.tee.client import Tee
from grt.tee.platforms import DEFAULT_PLATFORM

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from grt.model import Model, ModelSource, Split


def seal_weights(
    model: ModelSource,
    path: StrPath,
    shapes: Mapping[str, Sequence[int | range]] | None = None,
    *,
    dims: Mapping[str, int | range] | None = None,
    pin: Mapping[str, ArrayLike] | None = None,
    bounds: Mapping[str, int] | None = None,
    platform: str = DEFAULT_PLATFORM,
) -> Mapping[str, Any]:
    """Has this device's TEE encrypt a model's weights, and writes a file that takes the model's place.

    `Session` and `grt.record` accept the file's path as a model. Only this device's TEE can open the
    weights, and only into the GPU's locked memory. The model's structure and names are not encrypted.

    `shapes`, `dims`, `pin` and `bounds` are as for `grt.record`, and cannot be changed afterwards. The file
    opens on either `platform`, whichever has sealed it. The result has the keys of `grt seal weights --json`.
    """
    if isinstance(model, str | os.PathLike) and os.path.realpath(model) == os.path.realpath(path):
        raise InputError(f"the output would replace the model {os.fspath(model)}; choose another path")
    check_writable(path)
    with Tee(Home.locate(), platform=platform) as tee:
        from grt.model import Model

        network = Model.load(model)
        split = network.split(shapes or {}, dims or {}, pin or {}, bounds=bounds or {})
        return seal_split(tee, network, split, path)


def seal_split(tee: Tee, network: Model, split: Split, path: StrPath) -> Mapping[str, Any]:
    """Does the work of `seal_weights`, with a TEE and a split that the caller has made."""
    from grt.model.sealed_weights_file import ModelInterface, write_sealed_weights

    description = ModelInterface(
        network.inputs, network.outputs, dict(split.bounds), dict(split.check_origins), network.metadata
    )
    seal_id, chunks = tee.seal_weights(split)
    with whole_file(path) as file:
        size = write_sealed_weights(file, description, split.skeleton, split.weight_bytes, seal_id, chunks)
    return {
        "skeleton_hash": hashlib.sha256(split.skeleton).hexdigest(),
        "weight_bytes": split.weight_bytes,
        "bytes": size,
    }
