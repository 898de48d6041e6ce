import pytest

from support.fleet import Fleet


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    return Fleet(tmp_path_factory.mktemp("fleet"))


@pytest.fixture
def checkpoint(tmp_path):
    return tmp_path / "checkpoint"
