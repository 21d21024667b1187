from contextlib import closing

import openai
import pytest

from killcord.testing.plugin import provider, shared_sidecar, sidecar  # noqa: F401
from tests.sdk.clients import OTHER_WAYS, WAYS, Asker


@pytest.fixture(autouse=True)
def no_certificates(monkeypatch, tmp_path):
    """The mocks speak plain HTTP, and each new client would spend 30 ms loading certificates."""
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))


@pytest.fixture
def client(provider, sidecar):  # noqa: F811
    """An OpenAI client that was made before any run began."""
    with openai.OpenAI() as made:
        yield made


@pytest.fixture(params=[*WAYS, *OTHER_WAYS])
def ask(request, provider, sidecar):  # noqa: F811
    with closing(Asker(request.param)) as asker:
        yield asker
