"""Calibrators and target transforms, which separate the explained score from the served output."""

import mlflow
import numpy as np
import pandas as pd
import pytest
import sklearn
from packaging.version import Version
from scipy.special import logit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier

import triad_mlflow as triad
from tests.helpers import run_cli
from tests.models import kinds
from tests.models.helpers import (
    NUMERIC_TEST,
    NUMERIC_TRAIN,
    PIPELINE_POLICY,
    X_TEST,
    Y_TRAIN,
    build_explainer,
)
from tests.models.kinds import IS_BAD, PRICE, TEST_ROWS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*converge")

CALIBRATED_KIND = "calibrated, three pipelines"
CALIBRATED_UNITS = "log-odds before calibration, mean of 3 models"
CALIBRATION_METHODS = ["sigmoid", "isotonic"]
if Version(sklearn.__version__) >= Version("1.8"):
    CALIBRATION_METHODS.append("temperature")


@pytest.mark.slow
@pytest.mark.parametrize("method", CALIBRATION_METHODS)
@pytest.mark.parametrize(
    ("make_estimator", "units"),
    [
        (kinds.make_lightgbm, "log-odds"),
        (kinds.make_xgboost, "log-odds"),
        (lambda: RandomForestClassifier(5, max_depth=4), "probability"),
    ],
    ids=["margin", "probability", "forest"],
)
def test_calibrated_model_decides_by_calibrated_probability(make_estimator, units, method):
    model = CalibratedClassifierCV(make_estimator(), method=method, cv=2)
    model.fit(NUMERIC_TRAIN, Y_TRAIN)
    explainer = build_explainer(model, NUMERIC_TRAIN, Y_TRAIN, reasons=PIPELINE_POLICY)
    frame = explainer.explain(NUMERIC_TEST).to_frame()
    probability = model.predict_proba(NUMERIC_TEST)[:, 1]
    np.testing.assert_allclose(frame["probability"], probability, rtol=1e-12, atol=1e-15)
    np.testing.assert_array_equal(frame["adverse"], probability >= PIPELINE_POLICY.cutoff)

    member_scores = [
        member.estimator.predict_proba(NUMERIC_TEST)[:, 1].astype(float)
        for member in model.calibrated_classifiers_
    ]
    if units == "log-odds":
        member_scores = logit(member_scores)
    np.testing.assert_allclose(frame["score"], np.mean(member_scores, axis=0), atol=1e-5)
    assert set(frame["score_units"]) == {f"{units} before calibration, mean of 2 models"}


@pytest.mark.slow
def test_calibrated_model_command_and_report_state_score_units(store):
    model_uri = triad.log_model(kinds.get_explainer(CALIBRATED_KIND)).model_uri
    X = X_TEST[:300]
    y = IS_BAD[TEST_ROWS][:300]
    X.assign(bad=y).to_csv("test.csv", index=False)
    output = run_cli("explain", model_uri, "test.csv", "--row=3", "-o", "output.csv")
    assert CALIBRATED_UNITS in " ".join(output.split())
    assert pd.read_csv("output.csv")["score_units"].item() == CALIBRATED_UNITS

    result = triad.evaluate(model_uri, "test.csv", target="bad", markdown="gate.md")
    probability = kinds.get_source_model(CALIBRATED_KIND).predict_proba(X)[:, 1]
    assert result.metrics["triad/brier"] == pytest.approx(np.mean((probability - y) ** 2))
    report = mlflow.artifacts.load_text(f"runs:/{result.run_id}/triad/report.html")
    assert CALIBRATED_UNITS in report.partition("</section>")[0]
    assert "reference: verified" in report


@pytest.mark.slow
def test_calibrated_model_waterfall_draws_cutoff_in_score_units():
    explanation = kinds.get_explainer(CALIBRATED_KIND).explain(X_TEST[:40])
    for row_index, is_adverse in enumerate(explanation.decisions["adverse"][:8]):
        axes = explanation.plot_waterfall(row_index)
        assert CALIBRATED_UNITS in axes.get_xlabel()
        cutoff_score = axes.lines[0].get_xdata()[0]
        assert (cutoff_score <= explanation.score[row_index]) == is_adverse


def test_transformed_target_calibration_slope_uses_score_units():
    explanation = kinds.get_explainer("transformed target").explain(X_TEST)
    assert explanation.score_units == "units of the target after log1p"
    slopes = triad.metrics.holdout_check(explanation, PRICE[TEST_ROWS])["slope"]
    assert slopes["supported"] == pytest.approx(1, abs=0.1)
