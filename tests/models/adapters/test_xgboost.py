"""XGBoost models: their objectives, boosters, thresholds and missing value."""

import mlflow
import numpy as np
import pytest
import xgboost as xgb

from tests.helpers import get_channel_matrix
from tests.models import kinds
from tests.models.helpers import (
    NUMERIC_TEST,
    REFERENCE_MISMATCH,
    X_TEST,
    assert_reference_verified,
    build_explainer,
    load_wrapped_model,
    log_source_model,
    reload_explainer,
    run_wrap,
)
from tests.models.helpers import NUMERIC_TRAIN as X
from tests.models.helpers import Y_TRAIN as Y
from tests.models.kinds import CREDIT_FEATURES, IS_BAD, PRICE, TEST_ROWS, TRAINING_ROWS
from tests.models.reference_contributions import compute_expected_contributions

CODED = kinds.select_numeric_columns(CREDIT_FEATURES).fillna(-999)
MISSING_CODES = {"Income": [-999], "Assets": [-999]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "params",
    [
        {"booster": "dart", "rate_drop": 0.2},
        {"num_parallel_tree": 3, "subsample": 0.6},
        {"gamma": 8, "tree_method": "exact"},
        {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 9},
        {"scale_pos_weight": 4, "monotone_constraints": {"Seniority": -1}},
        {"missing": 0},
        {"objective": "count:poisson"},
        {"objective": "reg:tweedie"},
        {"objective": "reg:absoluteerror"},
        {"objective": "reg:squarederror"},
        {"objective": "reg:quantileerror", "quantile_alpha": 0.8},
        {"objective": "reg:pseudohubererror", "huber_slope": 20_000},
    ],
    ids=str,
)
def test_loaded_model_matches_source_and_is_verified(params, tmp_path):
    is_regressor = "objective" in params
    y = PRICE[TRAINING_ROWS] if is_regressor else Y
    model_class = xgb.XGBRegressor if is_regressor else xgb.XGBClassifier
    model = model_class(**{"n_estimators": 20, "max_depth": 3} | params).fit(X, y)
    explainer = reload_explainer(build_explainer(model, X, y), tmp_path)
    assert_reference_verified(explainer)
    explanation = explainer.explain(NUMERIC_TEST)
    np.testing.assert_allclose(
        explanation.output, kinds.predict_with_source(model, NUMERIC_TEST), rtol=1e-6
    )
    is_zero_missing = get_channel_matrix(explanation, "M")[NUMERIC_TEST["Seniority"] == 0, 0].any()
    assert is_zero_missing == ("missing" in params)


def test_explain_values_near_threshold_match_xgboost():
    model = kinds.make_xgboost().fit(X, Y)
    thresholds = model.get_booster().trees_to_dataframe().query("Feature == 'Amount'")["Split"]
    relative_offsets = np.array([-6e-8, -3e-8, -1e-12, 0, 1e-12, 3e-8])
    amounts = np.outer(thresholds, 1 + relative_offsets).ravel()
    frame = NUMERIC_TEST[: len(amounts)].assign(Amount=amounts)
    actual = build_explainer(model, X, Y).explain(frame).contributions
    expected = compute_expected_contributions(model, frame, list(X))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_explain_unseen_category_takes_missing_branch_and_is_flagged():
    name = "xgboost, categories, early stopping"
    frame = X_TEST[:50]
    explanation = kinds.get_explainer(name).explain(frame.assign(Job="pilot"))
    expected = kinds.predict_with_source(
        kinds.get_source_model(name), kinds.cast_to_categories(frame.assign(Job=None))
    )
    np.testing.assert_array_equal(explanation.output, expected)
    assert explanation.channels.query("feature == 'Job'")["oov"].all()


@pytest.mark.parametrize(
    ("params", "fit_options", "message"),
    [
        ({"booster": "gblinear", "max_depth": None}, {}, "gblinear"),
        ({"objective": "binary:hinge"}, {}, "binary:hinge"),
        ({}, {"base_margin": np.full(len(X), 2.0)}, f"offset|{REFERENCE_MISMATCH}"),
        ({}, {"sample_weight": 1 + 9 * Y}, f"weight|{REFERENCE_MISMATCH}"),
    ],
)
def test_explainer_unsupported_model_raises(params, fit_options, message):
    model = kinds.make_xgboost(**params).fit(X, Y, **fit_options)
    with pytest.raises(ValueError, match=message):
        build_explainer(model, X, Y)


def test_explainer_unfitted_model_raises():
    with pytest.raises(ValueError, match="not fitted"):
        build_explainer(kinds.make_xgboost(), X, Y)


def train_booster(frame, missing):
    """Train a Booster, which does not record the `missing` value of its DMatrix."""
    params = {"objective": "binary:logistic", "max_depth": 3}
    return xgb.train(
        params, xgb.DMatrix(frame[TRAINING_ROWS], Y, missing=missing), num_boost_round=20
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frame", "missing", "missing_codes"),
    [
        (CODED, -999, MISSING_CODES),
        (CODED, -999, {}),
        (CODED, np.nan, MISSING_CODES),
        (CODED.replace(-999, 0), 0, {}),
    ],
    ids=["declared", "undeclared", "read as a number", "zero"],
)
def test_booster_missing_value_is_recovered(frame, missing, missing_codes, tmp_path):
    booster = train_booster(frame, missing)
    explainer = build_explainer(booster, frame[TRAINING_ROWS], Y, missing_codes=missing_codes)
    assert_reference_verified(explainer)
    explanation = reload_explainer(explainer, tmp_path).explain(frame[TEST_ROWS])
    expected = booster.predict(xgb.DMatrix(frame[TEST_ROWS], missing=missing))
    np.testing.assert_allclose(explanation.output, expected, rtol=1e-6)
    income_missingness = get_channel_matrix(explanation, "M")[:, frame.columns.get_loc("Income")]
    np.testing.assert_array_equal(income_missingness != 0, X_TEST["Income"].isna())


@pytest.mark.slow
def test_wrap_logged_model_missing_value_is_recovered(store):
    model = kinds.make_xgboost(missing=-999).fit(CODED[TRAINING_ROWS], Y)
    run_wrap(log_source_model(mlflow.xgboost, model), CODED[TRAINING_ROWS], Y)
    explainer = load_wrapped_model()
    assert_reference_verified(explainer)
    expected = model.predict_proba(CODED[TEST_ROWS])[:, 1]
    np.testing.assert_allclose(explainer.probability(CODED[TEST_ROWS]), expected, rtol=1e-6)


def test_booster_with_proxy_sample_requires_declared_missing_value():
    booster = train_booster(CODED, -999)
    with pytest.raises(ValueError, match="--param missing=-999"):
        build_explainer(booster, CODED[TEST_ROWS], IS_BAD[TEST_ROWS], missing_codes=MISSING_CODES)
    booster.set_attr(triad_missing="-999")
    actual = build_explainer(booster, CODED[TEST_ROWS], IS_BAD[TEST_ROWS]).probability(CODED)
    np.testing.assert_allclose(actual, booster.predict(xgb.DMatrix(CODED, missing=-999)), rtol=1e-6)
