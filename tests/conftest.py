import pytest

from support.commands import Device


@pytest.fixture(autouse=True)
def _never_the_users_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(tmp_path_factory.getbasetemp() / "home"))


@pytest.fixture
def device(tmp_path):
    """A scratch folder with a home of its own."""
    return Device(tmp_path)


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """A device, and the address of a `grt serve` that runs in its home."""
    device = Device(tmp_path_factory.mktemp("served"))
    with device.serving() as (url, _):
        yield device, url
