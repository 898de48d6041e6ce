"""A scratch device and a recorder on loopback, for measurements that leave the user's home alone."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import grt_models
from grt.home.folder import Home
from grt.model import Model
from grt.recordings.recording import Recording, RecordOptions, record_skeleton
from grt.recordings.remote.endpoint import RecorderEndpoint
from grt.tee.client import Tee

_TEACHER_JOBS = 8
_LESSONS = ("mds", "mds", "mds", "pipelined")  # the paper predicts after three equal outcomes


class _ForgetfulHome(Home):
    """Every measurement starts from the same history, so no network has been seen before."""

    def write_history(self, data: bytes, driver: str = "") -> None:
        pass


class ScratchDevice:
    def __init__(self, home: Home, recorder: RecorderEndpoint) -> None:
        self.home = home
        self._recorder = recorder

    def record(self, tee: Tee, skeleton: bytes, options: RecordOptions, learn: bool = False) -> Recording:
        """Threads may record at once, each on a TEE of its own."""
        home = self.home if learn else _ForgetfulHome(self.home.folder)
        return record_skeleton(home, tee, self._recorder, skeleton, options)


@contextlib.contextmanager
def warm_rig() -> Iterator[ScratchDevice]:
    """Its history comes from a tiny network that is none of the benchmarks."""
    with tempfile.TemporaryDirectory(prefix="grt-bench-") as folder:
        home = Home(Path(folder, "home"))
        with RecorderEndpoint(home) as recorder:
            recorder.warm_up()
            rig = ScratchDevice(home, recorder)
            with Tee(home) as tee:
                for mode in _LESSONS:
                    rig.record(tee, chain_skeleton(_TEACHER_JOBS), RecordOptions(mode), learn=True)
            yield rig


def zoo_skeleton(name: str) -> bytes:
    return Model.load(grt_models.serialize(name)).split().skeleton


def chain_skeleton(jobs: int) -> bytes:
    return Model.load(grt_models.chain(jobs)).split().skeleton
