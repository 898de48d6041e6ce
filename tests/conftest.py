import os

import pytest

from support.commands import Device

# The user's own recorder, host and proxy are nothing to the tests.
for _name in [name for name in os.environ if name.startswith(("GRT_SERVE_", "GRT_HOST_", "GRT_PROXY"))]:
    del os.environ[_name]
# Otherwise each of the hundreds of processes that import numpy spins a core for a while.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "10")
# Otherwise PyTorch's threads spin between its small operations, which is several times slower on busy cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# The files that take longest start first, so that the processes end together.
_SLOWEST = (
    *("commands", "trust", "bench", "worker", "language", "sanitizers", "manual", "operation"),
    *("cuda", "engines", "hostile", "digits", "faults", "limits", "panfrost", "modes"),
)


def pytest_collection_modifyitems(items):
    ranks = {f"test_{name}": rank for rank, name in enumerate(_SLOWEST)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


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
