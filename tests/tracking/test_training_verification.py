"""An EBM that was packaged without its labels is checked at the gate."""

import numpy as np
import pytest

import triad_mlflow as triad
from tests.helpers import POLICY
from tests.models import kinds
from tests.models.kinds import CREDIT_FEATURES, IS_BAD, TEST_ROWS, TRAINING_ROWS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("store", "no_reports")]

X, Y = CREDIT_FEATURES[["Seniority", "Time", "Amount", "Job"]], IS_BAD[TRAINING_ROWS]
HOLDOUT = X.assign(bad=IS_BAD)[TEST_ROWS]
LIMITS = {"limits": {"rows": {"min": 1}}}


def register_ebm(has_labels=False, **fit_options):
    model = kinds.make_ebm(interactions=0).fit(X[TRAINING_ROWS], Y, **fit_options)
    rows = {"X_ref": X[TRAINING_ROWS], "y_ref": Y} if has_labels else {}
    triad.log_model(triad.TriadExplainer(model, reasons=POLICY, **rows), registered_model_name="m")


def run_gate(data, **options):
    return triad.evaluate("models:/m/1", data, policy=LIMITS, promote="champion", **options)


def test_unverified_ebm_needs_enough_labelled_rows_for_promotion():
    register_ebm()
    for result in (run_gate(X[TEST_ROWS]), run_gate(HOLDOUT[:600], target="bad")):
        assert (result.passed, result.promoted) == (True, None)
        assert "without its training labels" in result.obstacles[0]
    assert run_gate(HOLDOUT, target="bad").promoted


def test_ebm_built_with_labels_needs_no_verification():
    register_ebm(has_labels=True)
    assert run_gate(X[TEST_ROWS]).promoted


@pytest.mark.parametrize(
    "fit_options",
    [
        {"init_score": 1.5 * (CREDIT_FEATURES["Records"][TRAINING_ROWS] == "yes").to_numpy() + 0.3},
        {"init_score": -0.08 * (X["Seniority"][TRAINING_ROWS].to_numpy() - 8)},
        {"sample_weight": np.where(Y == 0, 10, 1)},
        {"sample_weight": np.random.default_rng(0).integers(1, 6, len(Y))},
    ],
    ids=["offset", "centred offset", "class weights", "frequency weights"],
)
def test_ebm_trained_with_offset_or_weights_breaches(fit_options):
    register_ebm(**fit_options)
    result = run_gate(HOLDOUT, target="bad")
    assert (result.passed, result.promoted) == (False, None)
    (failed,) = [check for check in result.summary["checks"] if not check["passed"]]
    assert failed["metric"] == "training_mismatch"
    assert "X_ref and y_ref" in failed["limit"]


def test_ebm_trained_with_equal_weights_raises_when_building():
    with pytest.raises(ValueError, match="trained with sample weights"):
        register_ebm(sample_weight=np.full(len(Y), 10))
