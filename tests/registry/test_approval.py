"""Approvals, rejections and withdrawals."""

import subprocess

import mlflow
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import triad_mlflow as triad
from tests.helpers import run_cli
from tests.models import kinds
from tests.tracking.helpers import (
    LOOSE_POLICY,
    TRIVIAL_POLICY,
    TWO_APPROVALS_POLICY,
    URI,
    get_promotion_error,
    get_version,
    list_events,
    register_copy,
    run_gate,
)

pytestmark = pytest.mark.usefixtures("no_reports", "registered")


@pytest.mark.slow
def test_reject_survives_new_gate_override_and_new_version():
    run_gate(by="ci")
    triad.reject(URI, "Uses a proxy for sex", by="Model risk")
    for uri in (URI, register_copy(), register_copy("production")):
        for options in ({}, {"override": "Retry"}):
            result = run_gate(uri=uri, by="ci", promote="champion", **options)
            assert (result.passed, result.promoted) == (True, None)
            assert "Model risk rejected it" in result.obstacles[0]
    assert "Rejected as models&#58;/credit/1 by Model risk" in get_version("production").description


@pytest.mark.slow
def test_reject_survives_wrapping_same_source_in_another_process():
    rows = (
        kinds.select_numeric_columns(kinds.CREDIT_FEATURES)
        .dropna()
        .assign(bad=lambda frame: kinds.IS_BAD[frame.index])
    )
    rows[:2000].to_csv("training.csv", index=False)
    model = make_pipeline(StandardScaler(), kinds.make_logistic())
    model.fit(rows[:2000].drop(columns="bad"), rows["bad"][:2000])
    source = mlflow.sklearn.log_model(model, name="source", pip_requirements=[]).model_uri
    mlflow.end_run()
    command = ["wrap", source, "training.csv", "--target=bad", "--bad=1", "--register=wrapped"]
    run_cli(*command)
    triad.evaluate("models:/wrapped/1", rows[2000:], policy=TRIVIAL_POLICY)
    triad.reject("models:/wrapped/1", "Uses a proxy for sex", by="Model risk")
    subprocess.run(["triad-mlflow", *command], check=True, capture_output=True)
    result = triad.evaluate(
        "models:/wrapped/2", rows[2000:], policy=TRIVIAL_POLICY, promote="champion"
    )
    assert "Model risk rejected it" in result.obstacles[0]


def test_withdraw_requires_author_or_independent_reviewer():
    run_gate(by="ci")
    rejection = triad.reject(URI, "No", by="Ann")
    second = triad.reject(URI, "No", by="Cy")
    assert "no open rejection" in run_cli("withdraw", URI, "--note=Yes", "--by=Bo", code=1)
    with pytest.raises(triad.NotAllowedError, match="ci ran its gate"):
        triad.withdraw(URI, "Yes", by="ci", run=rejection)
    triad.withdraw(URI, "Resolved", by="ann")
    assert second in get_promotion_error()
    output = run_cli("withdraw", URI, "--note=Cy has left", "--by=Bo", f"--run={second}")
    assert "can be promoted" in output
    assert (list_events()[-1], get_version().tags["triad.verdict"]) == (
        "withdrawal withdrawn",
        "passed",
    )


@pytest.mark.slow
def test_reject_survives_purge_of_its_run(store):
    run_gate()
    rejection = triad.reject(URI, "No", by="Ann")
    store._tracking_client.store._hard_delete_run(rejection)  # What `mlflow gc` does.
    assert run_gate(promote="champion").promoted is None
    triad.withdraw(URI, "Reviewed again", by="Bo", run=rejection)
    assert run_gate(promote="champion").promoted == "champion"


@pytest.mark.slow
def test_required_approvals_are_not_lowered_by_policy_or_override(holdout):
    official = {"name": "official", "approvals": 2, "limits": {"labelled_rows": {"min": 1000}}}
    run_gate(TRIVIAL_POLICY, holdout[:5], target=None)
    assert not run_gate(official, holdout[:150]).passed
    assert "breach of the policy 'official'" in get_promotion_error()
    assert run_gate(override="Looser", promote="champion").promoted is None
    assert "0 of the 2 approvals that the policy 'official' requires" in get_promotion_error()
    assert run_gate(uri=register_copy(), promote="champion").promoted is None
    for name in ("Ann", "Bo"):
        triad.approve(URI, "Fine", by=name)
    triad.promote(URI, "champion")


@pytest.mark.slow
def test_approve_by_person_who_ran_gate_raises():
    policy = LOOSE_POLICY | {"approvals": 1}
    run_gate(policy, by="Dev Eloper")
    assert "ran its gate" in run_cli("approve", URI, "--note=Mine", "--by=dev eloper", code=1)
    run_gate(TRIVIAL_POLICY | {"approvals": 1}, by="Colleague")
    with pytest.raises(triad.NotAllowedError, match="ran its gate"):
        triad.approve(URI, "Mine", by="Dev Eloper")
    triad.approve(URI, "Fine", by="Ann")
    triad.promote(URI, "champion", by="Dev Eloper")


@pytest.mark.slow
def test_approve_applies_to_one_gate_run_and_counts_each_person_once(registered):
    assert "has not passed" in run_cli("approve", URI, "--note=Early", code=1)
    first = run_gate(TWO_APPROVALS_POLICY).run_id
    for name in ("Ann Lee", " ann  LEE"):
        triad.approve(URI, "Fine", by=name)
    assert "1 of the 2 approvals" in get_promotion_error()
    run_gate()
    assert (
        "1 of the 2 approvals" in get_promotion_error()
    )  # A policy that requires none does not lower them.
    triad.approve(URI, "Fine", by="Bo", run=first)
    triad.promote(URI, "champion")
    run_gate(TWO_APPROVALS_POLICY)
    assert "0 of the 2 approvals" in get_promotion_error()
    with pytest.raises(triad.NotAllowedError, match=f"not {first}"):
        triad.approve(URI, "Fine", by="Bo", run=first)
    with pytest.raises(ValueError, match="note is stored"):
        triad.approve(URI, " ")


@pytest.mark.slow
def test_reject_is_closed_by_its_authors_approval(registered):
    run_gate()
    run_cli("reject", URI, "--note=The holdout is stale", "--by=Ann")
    triad.approve(URI, "Fine by me", by="Bo")
    assert "Ann rejected it" in get_promotion_error()
    assert get_version().description.startswith("Rejected by a reviewer (TRIAD review)\n")
    triad.approve(URI, "It is not stale", by="ann")
    triad.promote(URI, "champion")
    assert "still has the alias champion" in run_cli("reject", URI, "--note=It is", "--by=Ann")
