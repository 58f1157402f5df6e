"""A reason's side, "high" or "low", implies the direction that would reduce the risk."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import triad_mlflow as triad
from tests.models import kinds
from tests.models.kinds import (
    CREDIT_FEATURES,
    IS_BAD,
    KINDS,
    TEST_ROWS,
    TRAINING_ROWS,
    custom_steps,
)
from tests.reasons.helpers import compute_risk_changes, tabulate_reasons

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

X_NUMERIC = kinds.select_numeric_columns(CREDIT_FEATURES)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_side_moving_value_as_implied_lowers_model_output(name):
    X_train = KINDS[name].typed(CREDIT_FEATURES[TRAINING_ROWS])
    X_test = KINDS[name].typed(CREDIT_FEATURES[2000:2600])
    reasons = tabulate_reasons(kinds.get_explainer(name).explain(X_test).reasons())
    reasons = reasons[reasons["member"].isin(list(X_NUMERIC)) & reasons["value"].notna()]
    predict = partial(kinds.predict_with_source, kinds.get_source_model(name))

    assert reasons["side"].notna().mean() > 0.7
    assert (compute_risk_changes(predict, X_train, X_test, reasons) < 0).mean() >= 0.995


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_sweep_matches_scoring_every_moved_row(name):
    explainer = kinds.get_explainer(name)
    explanation = explainer.explain(KINDS[name].typed(CREDIT_FEATURES[TEST_ROWS][:40]))
    finder = explainer.state.side_finder
    inputs = explanation.rows
    is_numeric = np.isin(explainer.input_names, list(X_NUMERIC))
    feature_indices, row_indices = np.nonzero(is_numeric[:, None] & ~np.isnan(inputs.x))
    actual = finder.compute_changes(
        inputs, explanation.scored.batch, explanation.attribution.f, row_indices, feature_indices
    )

    grid_size = actual.shape[1]
    moved = inputs.take(row_indices.repeat(grid_size))
    grid_values = finder.grid[feature_indices].ravel()
    moved.x[feature_indices.repeat(grid_size), np.arange(actual.size)] = grid_values
    scores = explainer.state.model.predictor.score_rows(moved).score.reshape(actual.shape)
    expected = scores - explanation.score[row_indices, None]
    np.testing.assert_allclose(actual, expected, atol=1e-5 * max(1, np.abs(scores).max()))


def compute_sides(risk_curve, values):
    """Return the sides of `values` in a model of one feature, with `risk_curve` at 0 to 9."""
    X = pd.DataFrame({"age": np.tile(np.arange(10), 100)})
    y = np.take(risk_curve, X["age"]) + np.random.default_rng(0).normal(0, 0.01, len(X))
    explainer = triad.TriadExplainer(triad.fit_lgbm_gam(X, y, objective="regression", n_bags=2))
    reasons_by_row = explainer.explain({"age": values}).reasons("lower_is_better")
    return [reason.side for (reason,) in reasons_by_row]


def test_side_monotonic_risk_is_same_at_every_quantile():
    decreasing_risk = [12, 11.8, 11.6, 11.4, 11.2, 11, 10.5, 10, 1, 0]
    assert compute_sides(decreasing_risk, [0, 5, 7]) == ["low"] * 3
    assert compute_sides(decreasing_risk[::-1], [2, 3, 9]) == ["high"] * 3


def test_side_mixed_risk_in_both_directions_is_none():
    assert compute_sides([0, 9, 9, 0, 6, 0, 9, 9, 0, 1], [4]) == [None]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_estimator", [kinds.make_logistic, kinds.make_lightgbm, kinds.make_catboost]
)
def test_side_derived_feature_is_reported(make_estimator):
    X = X_NUMERIC[["Income", "Assets", "Time"]][TRAINING_ROWS]
    y = IS_BAD[TRAINING_ROWS]
    steps = [FunctionTransformer(custom_steps.sum_means), SimpleImputer(), make_estimator()]
    explainer = triad.TriadExplainer(make_pipeline(*steps).fit(X, y), X_ref=X, y_ref=y, n_bags=2)

    explanation = explainer.explain({"Income": 50, "Assets": 0, "Time": 12})
    (reasons,) = explanation.reasons("lower_is_better")
    actual = [(reason.value, reason.side) for reason in reasons if reason.feature == "means"]
    assert actual == [(50, "low")]


@pytest.mark.slow
def test_side_step_rejecting_moved_row_does_not_affect_other_rows():
    X = X_NUMERIC.dropna()[TRAINING_ROWS]
    y = IS_BAD[X.index]
    model = make_pipeline(FunctionTransformer(custom_steps.add_instalment), kinds.make_lightgbm())
    explainer = triad.TriadExplainer(model.fit(X, y), X_ref=X, y_ref=y, n_bags=2)
    frame = X[:30].assign(Amount=2500.0 * 15, Time=[12, 120] * 15)

    batch_reasons = explainer.explain(frame).reasons("lower_is_better")
    assert len(batch_reasons) == len(frame)
    for row, reasons in enumerate(batch_reasons):
        (expected,) = explainer.explain(frame[row : row + 1]).reasons("lower_is_better")
        assert [reason.side for reason in reasons] == [reason.side for reason in expected]
    assert "high" in set(tabulate_reasons(batch_reasons).query("feature == 'Amount'")["side"])
