import pytest


@pytest.fixture
def server(served, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(served[0].home))
    return served[1]
