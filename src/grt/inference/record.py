"""Records a model ahead of its use, for `grt.record` and for the command `grt record`.

This module imports onnx only once the TEE and the recorder are starting, so that the three overlap.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gpushim.messages import DEFAULT_DRIVER
from gpushim.modes import DEFAULT_MODE
from grt.errors import InputError
from grt.home.folder import Home
from grt.inference.progress import SILENT, ProgressListener
from grt.recordings.model_source import is_sealed, name_of
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import Recording, RecordOptions
from grt.recordings.remote.link import Link

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from grt.model import ModelSource


def record(
    model: ModelSource,
    shapes: Mapping[str, Sequence[int | range]] | None = None,
    *,
    dims: Mapping[str, int | range] | None = None,
    pin: Mapping[str, ArrayLike] | None = None,
    server: str | None = None,
    mode: str = DEFAULT_MODE,
    link: str | None = None,
    chain: int = 1,
    proxy: str | None = None,
    cold: bool = False,
    inject_mispredictions: int = 0,
    driver: str = DEFAULT_DRIVER,
    trace: bool = False,
    bounds: Mapping[str, int] | None = None,
) -> Recording:
    """Records a model anew, and returns the signed recording.

    Only the skeleton (the model without weights or names) leaves the device. The home's cache keeps a copy
    of the recording, which a `Session` will find. `model` may also be the path of a file from `seal_weights`,
    or of a sealed model. The shapes of both are already fixed, and a sealed model's recording is not cached.

    - `shapes` fixes the shapes of inputs, and `dims` the sizes of named dimensions. With a `range` for a
      size, such as `range(1, 513)`, the recording serves every size in it.
    - `bounds` limit the sizes and loops that depend on data, and for which no limit follows from the shapes.
      A bound has the name of its node's first output, and "*" stands for all of them.
    - `pin` fixes the values of inputs on which the model's structure depends. The recorder sees them.
    - `server` is the recorder's address. Without it, a recorder is started on loopback.
    - `proxy` is an HTTP proxy on the way to the recorder. The default is `$GRT_PROXY`.
    - `mode` is "pipelined", or for comparison one of the slower "naive", "m", "md" and "mds".
    - `link` emulates a network: "wifi", "cellular", or a round trip and a bandwidth such as "20ms,80mbps".
    - `chain` is the number of GPU jobs in each submission, or 0 for all of them.
    - `cold` ignores the history, from which the recorder predicts the GPU's answers.
    - `inject_mispredictions` makes that many predictions wrong, to test the recovery from them.
    - `driver` names the recorder's GPU driver.
    - `trace` adds a timeline for Perfetto to the result.
    """
    options = record_options(mode, link, chain, cold, inject_mispredictions, driver, trace)
    with RecordingProvider(Home.locate(), server, proxy=proxy) as provider:
        provider.recorder.warm_up()
        return record_model(
            provider, model, name_of(model), shapes or {}, dims or {}, pin or {}, bounds or {}, options
        )


def record_options(
    mode: str,
    link: str | None,
    chain: int,
    cold: bool,
    inject_mispredictions: int,
    driver: str,
    trace: bool = False,
) -> RecordOptions:
    """Checks the options for recording as users give them, in Python or on the command line."""
    return RecordOptions(
        mode,
        Link.parse(link) if link else None,
        operator.index(chain),
        bool(cold),
        operator.index(inject_mispredictions),
        driver,
        bool(trace),
    )


def record_model(
    provider: RecordingProvider,
    source: ModelSource,
    name: str,
    shapes: Mapping[str, Sequence[int | range]],
    dims: Mapping[str, int | range],
    pins: Mapping[str, ArrayLike],
    bounds: Mapping[str, int],
    options: RecordOptions,
    progress: ProgressListener = SILENT,
) -> Recording:
    """Records a model. Unless it is a sealed job's, the recording is cached, and listed under `name`."""
    if isinstance(source, str | os.PathLike) and is_sealed(os.fspath(source)):
        from grt.sealed import SealedModel

        if shapes or dims or pins or bounds:
            raise InputError(
                "a sealed model's shapes and pins were fixed when it was sealed; "
                "leave them out, or seal it again with `grt seal model`"
            )
        return provider.record(SealedModel(source).skeleton, options, progress.recorded)

    from grt.model.sealed_weights import open_model

    split = open_model(source).split(shapes, dims, pins, bounds=bounds)
    progress.stage("waiting for the recorder")
    return provider.record_and_keep(name, split, options, progress.recorded)
