"""LightGBM models that were trained elsewhere: their objectives, boosting modes and limits."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import triad_mlflow as triad
from tests.helpers import get_channel_matrix
from tests.models.helpers import (
    SYNTHETIC_SCORE,
    build_explainer,
    reconstruct_score,
    train_lightgbm,
)
from tests.models.helpers import SYNTHETIC_X as X
from tests.models.helpers import SYNTHETIC_Y as Y

BAGGING = {"bagging_freq": 1, "bagging_fraction": 0.6}
ZERO_THRESHOLD = float(np.float32(1e-35))  # LightGBM reads any magnitude up to this as zero.


@pytest.mark.slow
@pytest.mark.parametrize("is_additive", [False, True])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"boosting": "rf", **BAGGING},
        {"boosting": "dart"},
        {"sigmoid": 2.0},
        BAGGING,
        {"data_sample_strategy": "goss"},
        {"monotone_constraints": [0, 1, 0]},
        {"is_unbalance": True},
        {"objective": "cross_entropy"},
        {"use_missing": False},
        {"boost_from_average": False},
        {"bagging_freq": 1, "neg_bagging_fraction": 0.3},
        {"zero_as_missing": True},
    ],
    ids=str,
)
def test_classifier_channels_sum_to_predicted_probability(params, is_additive):
    if is_additive:
        params = params | {"interaction_constraints": [[0], [1], [2]]}
    booster = train_lightgbm(X, Y, params)
    original_text = booster.model_to_string()
    explainer = build_explainer(booster, X, Y, n_bags=3)
    assert triad.is_additive(booster) == is_additive
    assert explainer.mode == ("exact" if is_additive else "shap")

    zeros = X[:9] * 0
    frame = pd.concat([X, zeros, zeros * np.nan, zeros - ZERO_THRESHOLD])
    actual = expit(reconstruct_score(explainer.explain(frame)))
    np.testing.assert_allclose(actual, booster.predict(frame), atol=1e-12)
    assert booster.model_to_string() == original_text


@pytest.mark.slow
@pytest.mark.parametrize(
    "objective", ["regression", "l1", "huber", "quantile", "mape", "poisson", "gamma", "tweedie"]
)
def test_regressor_channels_sum_to_prediction_through_link(objective):
    y = np.random.default_rng(0).gamma(2, np.exp(SYNTHETIC_SCORE / 2))
    model = lgb.LGBMRegressor(objective=objective, n_estimators=25, verbose=-1).fit(X, y)
    explainer = build_explainer(model, X, y, n_bags=3)
    actual = reconstruct_score(explainer.explain(X))
    if objective in ("poisson", "gamma", "tweedie"):
        actual = np.exp(actual)
    np.testing.assert_allclose(actual, model.predict(X), rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(explainer.predict(X), model.predict(X), rtol=1e-15)


def test_explain_zero_as_missing_attributes_zeros_to_missingness():
    frame = X.fillna(0)
    booster = train_lightgbm(frame, Y, {"zero_as_missing": True})
    explanation = build_explainer(booster, frame, Y, n_bags=3).explain(frame)
    np.testing.assert_array_equal(get_channel_matrix(explanation, "M")[:, 0] != 0, frame["x0"] == 0)


def test_explain_float32_values_at_thresholds_match_lightgbm():
    booster = train_lightgbm(X, Y)
    thresholds = booster.trees_to_dataframe()["threshold"].dropna()
    frame = pd.DataFrame(dict.fromkeys(X, thresholds)).astype(np.float32)
    explanation = build_explainer(booster, X, Y, n_bags=3).explain(frame)
    actual = expit(reconstruct_score(explanation))
    np.testing.assert_allclose(actual, booster.predict(frame), atol=1e-12)


def test_explainer_search_over_single_step_pipeline_is_unwrapped():
    pipeline = make_pipeline(lgb.LGBMClassifier(n_estimators=10, verbose=-1))
    search = GridSearchCV(pipeline, {}, cv=2).fit(X, Y)
    actual = build_explainer(search, X, Y, n_bags=3).probability(X)
    np.testing.assert_array_equal(actual, search.predict_proba(X)[:, 1])


def compute_squared_error_derivatives(predictions, dataset):
    return predictions - dataset.get_label(), np.ones(len(predictions))


@pytest.mark.parametrize(
    ("params", "dataset_options", "message"),
    [
        ({"linear_tree": True}, {}, "linear_tree=False"),
        ({"objective": "regression", "reg_sqrt": True}, {}, "reg_sqrt"),
        ({"objective": compute_squared_error_derivatives}, {}, "'custom'"),
        ({"objective": "lambdarank"}, {"group": [750, 750]}, "'lambdarank'"),
        ({"objective": "multiclass", "num_class": 3}, {}, "Multiclass"),
        ({"objective": "cross_entropy_lambda"}, {}, "cross_entropy_lambda"),
    ],
)
def test_explainer_unsupported_booster_raises(params, dataset_options, message):
    booster = train_lightgbm(X, Y, params, **dataset_options)
    with pytest.raises(ValueError, match=message):
        build_explainer(booster, X, Y)


def test_explainer_object_that_is_no_model_raises():
    with pytest.raises(ValueError, match="Cannot explain a str"):
        build_explainer("a model", X, Y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "exact"}, "each split on one feature"),
        ({"tau_method": "mle"}, "exact mode"),
        ({"weights": "flat"}, "weights must be one of"),
    ],
)
def test_explainer_inapplicable_option_raises(options, message):
    with pytest.raises(ValueError, match=message):
        build_explainer(train_lightgbm(X, Y), X, Y, n_bags=3, **options)
