"""Scorecards and binning steps of optbinning, and their special codes."""

import numpy as np
import pytest
from optbinning import BinningProcess, OptimalBinning, Scorecard
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from tests.helpers import POLICY, get_channel_matrix
from tests.models import kinds
from tests.models.helpers import (
    X_TEST,
    X_TRAIN,
    Y_TRAIN,
    ZERO_FILLED,
    assert_output_matches_source,
    assert_reference_verified,
    build_explainer,
    build_pipeline_explainer,
    reload_explainer,
)
from tests.models.kinds import IS_BAD, PRICE, TEXT_COLUMNS, TRAINING_ROWS


@pytest.mark.slow
def test_bins_match_binning_process_including_special_and_missing():
    X = X_TRAIN.assign(Assets=X_TRAIN["Assets"].mask(X_TRAIN.index % 7 == 0, -9))
    binning = BinningProcess(
        list(X),
        categorical_variables=TEXT_COLUMNS,
        special_codes=[-9],
        binning_transform_params={"Assets": {"metric_special": "empirical", "metric_missing": 0.3}},
    )
    model, explainer = build_pipeline_explainer(
        binning, kinds.make_logistic(), X=X, missing_codes={"Assets": [-9]}
    )
    splits = binning.get_binned_variable("Assets").splits
    bins = explainer.bins.query("feature == 'Assets'")
    assert set(bins["lower"].dropna()) == {*splits, -np.inf, -9, np.nextafter(-9, 0)}
    assert bins["n"].sum() == len(X)
    one_row_per_bin = X.loc[[0] * len(bins)].assign(Assets=bins["lower"].clip(-99).to_numpy())
    expected_steps = np.diff(model.decision_function(one_row_per_bin))
    np.testing.assert_allclose(np.diff(bins["f"]), expected_steps, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_estimator", "y"),
    [(kinds.make_logistic, Y_TRAIN), (Ridge, np.log(PRICE[TRAINING_ROWS]))],
    ids=["classifier", "regressor"],
)
def test_scorecard_class_is_exact_and_matches_source(make_estimator, y, tmp_path):
    binning = BinningProcess(list(X_TRAIN), categorical_variables=TEXT_COLUMNS)
    scorecard = Scorecard(binning, make_estimator())
    scorecard.fit(X_TRAIN, y, metric_missing="empirical")
    explainer = reload_explainer(build_explainer(scorecard, X_TRAIN, y), tmp_path)
    expected = scorecard.predict_proba(X_TEST)[:, 1] if y is Y_TRAIN else scorecard.predict(X_TEST)
    np.testing.assert_allclose(explainer.explain(X_TEST).output, expected, rtol=1e-12)
    assert explainer.mode == "exact"
    assert_reference_verified(explainer)


@pytest.mark.slow
def test_binning_process_inside_branch_matches_source():
    binning = BinningProcess(TEXT_COLUMNS, categorical_variables=TEXT_COLUMNS)
    steps = make_column_transformer((binning, TEXT_COLUMNS), remainder=SimpleImputer())
    model, explainer = build_pipeline_explainer(steps, kinds.make_lightgbm())
    assert_output_matches_source(explainer, model, X_TEST)


def test_single_column_binning_matches_source():
    binning = make_pipeline(
        OptimalBinning(), FunctionTransformer(np.atleast_2d), FunctionTransformer(np.transpose)
    )
    steps = make_column_transformer((binning, "Income"), (StandardScaler(), ["Time"]))
    model, explainer = build_pipeline_explainer(steps, kinds.make_logistic())
    assert_output_matches_source(explainer, model, X_TEST)


def fit_scorecard(X, special_codes):
    params = {name: {"metric_special": "empirical"} for name in X}
    binning = BinningProcess(list(X), special_codes=special_codes, binning_transform_params=params)
    return make_pipeline(binning, kinds.make_logistic()).fit(X, IS_BAD)


@pytest.mark.slow
def test_special_code_outside_value_range_is_missing_but_zero_is_not():
    X = ZERO_FILLED.assign(Income=ZERO_FILLED["Income"].replace(0, -9))
    model = fit_scorecard(X, special_codes=[-9, 0])
    explanation = build_explainer(model, X, IS_BAD, reasons=POLICY).explain(X)
    np.testing.assert_array_equal(get_channel_matrix(explanation, "M") != 0, X == -9)
    subtypes = {
        reason.subtype
        for reasons in explanation.reasons()
        for reason in reasons
        if reason.feature == "Income" and reason.value in (None, -9)
    }
    assert subtypes == {"insufficient_missing"}

    without_codes = build_explainer(model, X, IS_BAD, reasons=POLICY, missing_codes={"Income": []})
    assert not get_channel_matrix(without_codes.explain(X), "M").any()


@pytest.mark.slow
def test_special_code_inside_value_range_must_be_declared():
    X = ZERO_FILLED.assign(Income=ZERO_FILLED["Income"].replace(0, 777))
    model = fit_scorecard(X, special_codes=[777])
    with pytest.raises(ValueError, match=r"777 lies among.*--missing-code Income=777"):
        build_explainer(model, X, IS_BAD, reasons=POLICY)
    explainer = build_explainer(model, X, IS_BAD, reasons=POLICY, missing_codes={"Income": [777]})
    np.testing.assert_array_equal(
        get_channel_matrix(explainer.explain(X), "M").any(axis=1), X["Income"] == 777
    )
