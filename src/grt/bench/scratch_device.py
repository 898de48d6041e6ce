"""A temporary device with a recorder on loopback, for benchmarks that must leave the user's home alone.

The history, from which the recorder predicts register values, normally grows with each recording. Here it is
warmed up once and then frozen, so that every measurement starts from the same one.
"""

import contextlib
from collections.abc import Iterator

import grt_models
from grt.bench.environment import scratch_folder
from grt.home.folder import Home
from grt.model import Model
from grt.recordings.recording import Recording, RecordOptions, record_skeleton
from grt.recordings.remote.endpoint import RecorderEndpoint
from grt.tee.client import Tee

_WARM_UP_JOBS = 8
_WARM_UP_MODES = ("mds", "mds", "mds", "pipelined")  # the paper predicts after three equal outcomes


class _FrozenHistoryHome(Home):
    """A home that discards updates to its history, so that no measured network has been seen before."""

    def write_history(self, data: bytes, driver: str = "") -> None:
        pass


class ScratchDevice:
    """A temporary home, and the recorder that it records with."""

    def __init__(self, home: Home, recorder: RecorderEndpoint) -> None:
        self.home = home
        self._recorder = recorder

    def record(self, tee: Tee, skeleton: bytes, options: RecordOptions, learn: bool = False) -> Recording:
        """Records a skeleton, and updates the history only with `learn`.

        Several threads may record at once, each on a TEE of its own.
        """
        home = self.home if learn else _FrozenHistoryHome(self.home.folder)
        return record_skeleton(home, tee, self._recorder, skeleton, options)


@contextlib.contextmanager
def warm_device() -> Iterator[ScratchDevice]:
    """Yields a scratch device whose history comes from a tiny network that is none of the benchmarks."""
    with scratch_folder() as folder:
        home = Home(folder / "home")
        with RecorderEndpoint(home) as recorder:
            recorder.warm_up()
            device = ScratchDevice(home, recorder)
            with Tee(home) as tee:
                for mode in _WARM_UP_MODES:
                    device.record(tee, chain_skeleton(_WARM_UP_JOBS), RecordOptions(mode), learn=True)
            yield device


def zoo_skeleton(name: str) -> bytes:
    """Returns the skeleton (the model without its weights) of a benchmark network."""
    return Model.load(grt_models.serialize(name)).split().skeleton


def chain_skeleton(jobs: int) -> bytes:
    """Returns the skeleton of a synthetic network with this many GPU jobs."""
    return Model.load(grt_models.chain(jobs)).split().skeleton
