import contextlib

import pytest

from grt.tee.client import Tee
from grt.training import Trainer
from support.training import Venture


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    return Venture(tmp_path_factory.mktemp("venture"))


@pytest.fixture(scope="module")
def tee(world):
    with Tee(world.host) as tee:
        yield tee


@pytest.fixture
def venture(world, tee, monkeypatch):
    """One TEE process for many jobs, as a host may use it."""
    monkeypatch.setattr("grt.sealed.job.Tee", lambda *_: contextlib.nullcontext(tee))
    return world


@pytest.fixture(scope="module")
def plain(world):
    with Trainer(
        world.step, world.examples, world.PLAN, recording=world.recording, home=world.host
    ) as trainer:
        return list(trainer.run()), trainer.model()


@pytest.fixture
def checkpoint(tmp_path):
    return tmp_path / "checkpoint"
