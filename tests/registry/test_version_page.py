"""A version's tags and description."""

import mlflow
import pytest
import yaml
from mlflow import MlflowClient

import triad_mlflow as triad
from tests.helpers import run_cli
from tests.tracking.helpers import (
    STARTER_POLICY_PATH,
    URI,
    get_promotion_error,
    get_version,
    list_events,
    register_explainer,
    run_gate,
)

pytestmark = pytest.mark.usefixtures("no_reports", "registered")


def limit_page_size(search):
    return lambda *arguments, **keywords: search(*arguments, **keywords, max_results=1)


@pytest.mark.slow
def test_page_after_copy_replacement_and_rejection_shows_current_status(store, explainers):
    run_gate(promote="champion")
    triad.approve(URI, "Fine", by="Ann")
    copy = store.copy_model_version(URI, "production")
    assert copy.tags["triad.version"] == URI
    assert "applies to models&#58;/credit/1, and not to copies" in copy.description
    triad.history("models:/production/1", rebuild=True)
    assert (get_version("production").tags, get_version("production").description or "") == ({}, "")

    run_gate(uri=register_explainer(explainers["lgbm"]), promote="champion")
    assert "No longer champion: replaced by version 2" in get_version().description
    triad.reject(URI, "Changed my mind", by="Ann")
    assert get_version().tags["triad.verdict"] == "rejected"
    assert "triad.approved_by" not in get_version().tags


@pytest.mark.slow
def test_tags_after_breach_without_outcomes_keep_metrics_of_pass(registered, holdout):
    policy = yaml.safe_load(STARTER_POLICY_PATH.read_text()) | {"approvals": 1}
    passed = run_gate(policy)
    triad.approve(URI, "Fine", by="Ann")
    triad.promote(URI, "champion")
    before = get_version()
    assert run_gate({"limits": {"rows": {"min": 1}}}, target=None).passed
    assert get_version().tags == before.tags
    triad.promote(URI, "backup")
    assert not run_gate(policy, target=None).passed
    assert "breach of the policy 'starter'" in get_promotion_error()

    drifted = run_gate(policy, holdout.assign(loan_amount=1.0), target=None)
    after = get_version()
    assert (after.tags["triad.verdict"], sorted(drifted.aliases)) == (
        "breached",
        ["backup", "champion"],
    )
    for name in ("roc_auc", "approved_by", "passed_run_id"):
        assert after.tags[f"triad.{name}"] == before.tags[f"triad.{name}"]
    assert f"{passed.run_id}/artifacts/triad/report.html), approved by Ann" in after.description


@pytest.mark.slow
def test_rebuild_across_result_pages_and_experiments_restores_page(store, registered, monkeypatch):
    for number in range(3):
        mlflow.set_experiment(f"month {number}")
        run_gate("tight.yaml" if number == 1 else "loose.yaml")
    store.delete_experiment(store.get_experiment_by_name("month 1").experiment_id)
    expected = get_version()
    for name in ("search_runs", "search_experiments"):
        monkeypatch.setattr(MlflowClient, name, limit_page_size(getattr(MlflowClient, name)))
    monkeypatch.setattr("triad_mlflow.registry.entries._MAX_EXPERIMENTS_PER_SEARCH", 4)
    store.update_model_version("credit", 1, "")
    store.set_model_version_tag("credit", 1, "triad.verdict", "passed")
    store.delete_model_version_tag("credit", 1, "triad.run_id")
    assert "breach of the policy 'tight'" in get_promotion_error()
    run_cli("history", URI, "--rebuild")
    assert (get_version().tags, get_version().description) == (expected.tags, expected.description)
    assert list_events() == ["gate passed", "gate breached", "gate passed"]


@pytest.mark.slow
@pytest.mark.parametrize("length", [4000, 4900, 4999])
def test_description_near_length_limit_keeps_user_text(store, registered, length):
    store.update_model_version("credit", 1, "x" * length)
    run_gate("tight.yaml")
    triad.reject(
        URI, "<b>@all</b> [x](y) <!-- /triad --> **TRIAD review: Passed (TRIAD review)\n---" * 20
    )
    text = get_version().description
    assert (len(text) <= 5000, text.count("x" * length), get_version().tags["triad.verdict"]) == (
        True,
        1,
        "breached",
    )
    assert text.count("<") == text.count("(TRIAD review)\n") == (length < 4999)


@pytest.mark.parametrize(
    "headline", ["Breached", "Monitoring in breach. Validation: Passed", "Rejected after a pass"]
)
def test_description_block_from_earlier_release_is_replaced(store, headline):
    block = f"{headline} (TRIAD review)\n---\n\nOld\n\n<!-- /triad -->"
    store.update_model_version("credit", 1, f"{block}\n\nUser's text")
    triad.history(URI, rebuild=True)
    assert get_version().description == "User's text"


@pytest.mark.slow
def test_breach_during_last_write_of_promotion_remains_on_page(monkeypatch):
    run_gate()
    update = MlflowClient.update_model_version

    def update_after_breach(*args):
        monkeypatch.setattr(MlflowClient, "update_model_version", update)
        run_gate("tight.yaml")
        update(*args)

    monkeypatch.setattr(MlflowClient, "update_model_version", update_after_breach)
    triad.promote(URI, "champion")
    assert get_version().description.startswith("Validation failed")
    assert get_version().tags["triad.verdict"] == "breached"
