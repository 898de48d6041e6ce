"""Defines `grt.record`, which records a model ahead of its use."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gpushim.modes import DEFAULT_MODE
from grt.errors import InputError
from grt.home.folder import Home
from grt.recordings.model_source import is_sealed, name_of
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import Recording, RecordOptions
from grt.recordings.remote.link_emulator import Link

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from grt.model import ModelSource


def record(
    model: ModelSource,
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    pin: Mapping[str, ArrayLike] | None = None,
    server: str | None = None,
    mode: str = DEFAULT_MODE,
    link: str | None = None,
    chain: int = 1,
    proxy: str | None = None,
) -> Recording:
    """Records `model` for these input shapes. Only its skeleton leaves the device.

    `dims` gives values to named dimensions, and `pin` fixes inputs on which the model's structure
    depends. With no `server`, a recorder is started on loopback. The home keeps a copy, for `Session`.
    """
    options = RecordOptions(mode, Link.parse(link) if link else None, chain)
    with RecordingProvider(Home.locate(), server, proxy=proxy) as device:
        device.recorder.warm_up()
        if isinstance(model, str | os.PathLike) and is_sealed(os.fspath(model)):
            from grt.sealed import SealedModel

            if shapes or dims or pin:
                raise InputError("a sealed model's shapes are fixed; give them when it is sealed")
            return device.record(SealedModel(model).skeleton, options)
        from grt.model import Model

        split = Model.load(model).split(shapes or {}, dims or {}, pin or {})
        return device.record_and_keep(name_of(model), split, options)
