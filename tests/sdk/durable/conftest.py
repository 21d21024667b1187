import uuid

import pytest

from killcord.sidecar.cli.operator import Operator


@pytest.fixture
def key():
    """A run's id, or an operation's key, that the shared sidecar has not seen."""
    return uuid.uuid4().hex


@pytest.fixture
def operator(sidecar):
    return Operator(sidecar.data, sidecar.url)


@pytest.fixture
def progress(operator, key):
    return lambda run=key: operator.get("/v1/progress", run_id=run)
