import pytest

from grt.home.folder import Home
from grt.optee.build import build
from grt.optee.debian import FetchFailed


@pytest.fixture(scope="session")
def machine():
    """The platform, which is built if it is not in the cache."""
    try:
        return build({}, lambda _: None)[0]
    except FetchFailed as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("optee") / "home")
    home.ensure()
    return home
