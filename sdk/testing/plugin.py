"""Pytest fixtures. Load them with `pytest_plugins = ["killcord.testing.plugin"]`."""

from collections.abc import Iterator

import pytest

from killcord.testing import MockProvider, Sidecar


@pytest.fixture(scope="session")
def shared_sidecar(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Sidecar]:
    """The one sidecar behind `sidecar`. Override this fixture to give it a policy."""
    with Sidecar(tmp_path_factory.mktemp("killcord") / "data") as running:
        yield running


@pytest.fixture
def sidecar(shared_sidecar: Sidecar, monkeypatch: pytest.MonkeyPatch) -> Sidecar:
    """A running sidecar, which `killcord.run` uses during the test."""
    monkeypatch.setenv("KILLCORD_URL", shared_sidecar.url)
    return shared_sidecar


@pytest.fixture
def provider(monkeypatch: pytest.MonkeyPatch) -> Iterator[MockProvider]:
    """A mock provider, which the providers' own clients use if they are made during the test."""
    with MockProvider() as mock:
        for name, value in mock.environment.items():
            monkeypatch.setenv(name, value)
        yield mock
