import pytest

from killcord.testing import MockProvider, Reply, Sidecar
from tests.proxy import proxy_for
from tests.sdk.conftest import no_certificates  # noqa: F401

POLICY = """
budgets:
  - {name: three, per: run, match: {plan: three}, limits: {steps: 3}}
  - {name: small, per: run, match: {plan: small}, limits: {tokens: 500}}
  - {name: brief, per: run, match: {plan: brief}, limits: {seconds: 0.5}}
  - {name: helpers, per: agent, match: {agent: helper}, limits: {steps: 1}}
  - {name: daily, per: tenant, window: day, limits: {steps: 2}}
"""


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    with Sidecar(tmp_path_factory.mktemp("proxy") / "data", policy=POLICY) as sidecar, MockProvider() as mock:
        upstreams = [f"--upstream={name}={mock.url}" for name in ("openai", "anthropic", "gemini", "other")]
        with proxy_for(sidecar.url, *upstreams, f"--upstream=deep={mock.url}/under/here/") as proxy:
            yield sidecar, mock, proxy


@pytest.fixture
def sidecar(stack, monkeypatch):
    monkeypatch.setenv("KILLCORD_URL", stack[0].url)
    return stack[0]


@pytest.fixture
def provider(stack):
    stack[1].script, stack[1].requests = Reply(), []
    return stack[1]


@pytest.fixture
def proxy(stack, provider, monkeypatch):
    """The providers' clients are pointed at it."""
    for name, value in provider.environment.items():
        upstream = {"OPENAI": "openai", "ANTHROPIC": "anthropic", "GOOGLE": "gemini"}.get(name.split("_")[0], "other")
        monkeypatch.setenv(name, value.replace(provider.url, f"{stack[2].url}/{upstream}"))
    return stack[2]
