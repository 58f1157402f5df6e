"""How often the audit log is read, and which experiments are searched."""

from collections import Counter
from contextlib import contextmanager

import mlflow
import pytest
from mlflow import MlflowClient

import triad_mlflow as triad
from tests.fixtures.record_audit_log import MODEL, make_applications
from tests.tracking.helpers import (
    TRIVIAL_POLICY,
    URI,
    get_promotion_error,
    get_version,
    register_copy,
    register_explainer,
    run_gate,
)
from triad_mlflow.registry import audit_log, entries

pytestmark = pytest.mark.usefixtures("no_reports")


@contextmanager
def count_searches():
    """Yield the counts of audit log reads, of search requests, and of the experiments in them."""
    counts = Counter()
    search_runs = MlflowClient.search_runs
    search_experiments = MlflowClient.search_experiments

    def count_read(*args):
        counts["reads"] += 1
        return entries.search_entries(*args)

    def count_run_search(client, experiment_ids, *args, **kwargs):
        counts.update(requests=1, searched_experiments=len(experiment_ids))
        return search_runs(client, experiment_ids, *args, **kwargs)

    def count_experiment_search(*args, **kwargs):
        page = search_experiments(*args, **kwargs)
        counts.update(requests=1, listed_experiments=len(page))
        return page

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(audit_log, "search_entries", count_read)
        patch.setattr(MlflowClient, "search_runs", count_run_search)
        patch.setattr(MlflowClient, "search_experiments", count_experiment_search)
        yield counts


def count_promotion_searches(uri=URI, **options):
    with count_searches() as counts:
        assert run_gate(uri=uri, promote="champion", **options).promoted
    return counts


@contextmanager
def write_without_index():
    """Write entries as earlier releases did, into a new experiment."""
    experiment_id = mlflow.get_experiment_by_name("tests").experiment_id
    mlflow.set_experiment("unindexed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(entries, "add_to_index", lambda *_: None)
        search = entries.search_entries
        patch.setattr(audit_log, "search_entries", lambda filters, _: search(filters, None))
        yield
    mlflow.set_experiment(experiment_id=experiment_id)


def test_evaluate_with_promotion_reads_audit_log_three_times(registered, explainers):
    assert count_promotion_searches()["reads"] == 3
    challenger = register_explainer(explainers["lgbm"])
    assert count_promotion_searches(challenger)["reads"] == 3
    assert "No longer champion" in get_version().description


@pytest.mark.slow
def test_evaluate_with_promotion_that_updates_a_copy_reads_three_times(registered):
    assert not run_gate("tight.yaml", uri=register_copy("copy")).passed
    assert count_promotion_searches(override="The limit was wrong")["reads"] == 3
    assert "triad.verdict" in get_version("copy").tags
    assert "Failed" not in get_version("copy").description


@pytest.mark.slow
def test_evaluate_cost_is_independent_of_other_experiments(store, registered, explainers):
    run_gate(promote="champion")
    expected = count_promotion_searches()
    for index in range(150):
        store.create_experiment(f"unrelated {index}")
    mlflow.end_run()
    mlflow.set_experiment("another team")
    with mlflow.start_run():
        triad.log_model(explainers["lgbm"], registered_model_name="other")
    run_gate(uri="models:/other/1", promote="champion")
    mlflow.set_experiment("tests")
    assert count_promotion_searches() == expected


@pytest.mark.slow
def test_unindexed_rejection_of_model_from_earlier_release_blocks_new_version(store):
    rows = make_applications(200, 1)
    for name in ("deleted", "credit"):
        store.create_registered_model(name)
        store.create_model_version(name, MODEL)
    with write_without_index():
        run_gate(TRIVIAL_POLICY, rows, uri="models:/deleted/1")
        triad.reject("models:/deleted/1", "Uses a proxy", by="Ann")
    store.delete_registered_model("deleted")
    store.delete_experiment(store.get_experiment_by_name("unindexed").experiment_id)
    with count_searches() as counts:
        result = run_gate(TRIVIAL_POLICY, rows, promote="champion")
    assert "Ann rejected it" in result.obstacles[0]
    assert counts["reads"] == 3


@pytest.mark.slow
def test_unindexed_entries_named_by_tags_are_found_and_then_indexed(registered):
    with write_without_index():
        run_gate(TRIVIAL_POLICY | {"approvals": 2})
        run_gate("tight.yaml")
    assert "0 of the 2 approvals" in get_promotion_error()
    run_gate(override="The limit was wrong")
    with count_searches() as counts:
        assert "0 of the 2 approvals" in get_promotion_error()
    assert counts["reads"] == 1
