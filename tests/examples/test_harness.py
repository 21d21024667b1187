"""A quick subset of `python -m examples.replacement_parts.harness`."""

import pytest

from examples.replacement_parts.harness.runner import run_trials
from killcord.testing import Sidecar

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    with Sidecar(tmp_path_factory.mktemp("harness") / "data") as running:
        yield running


def test_the_services_records_show_no_damage(own):
    found = run_trials([own], own.operator_token, runs=16, seed=66, sidecar_kills=0.08)
    assert +found.damage == {}
    assert (found.faulted_runs, found.exported_duplicate_labels) == (16, 0)
    assert found.resumed_stages > 0
    met = " / ".join(found.faults)
    for kind in ("worker, before", "worker, after", "worker, checkpoint", "sidecar, after", "cancel", "expired token"):
        assert kind in met
    assert {"competing workers", "duplicate delivery", "repeated compensation"} <= found.faults.keys()


def test_blind_retries_make_duplicates_and_each_reported_one_is_exported(own):
    found = run_trials([own.url], own.operator_token, runs=16, seed=66, naively=True)
    assert found.damage["second labels"] > found.reported_duplicate_labels == found.exported_duplicate_labels > 0
    assert found.damage["parts out of count"] > 0
