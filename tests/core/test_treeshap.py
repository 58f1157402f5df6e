"""The TreeSHAP kernel, compared with LightGBM's `pred_contrib`."""

import lightgbm as lgb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import triad_mlflow as triad
from tests.helpers import get_channel_matrix
from triad_mlflow.core.treeshap import TreeShap
from triad_mlflow.models.adapters.lightgbm_text import ModelText

LEVEL_COUNT = 70  # Spans three words of LightGBM's bit sets.
ZERO_THRESHOLD = float(np.float32(1e-35))  # LightGBM treats smaller magnitudes as zero.
SPECIAL_VALUES = [np.inf, -np.inf, ZERO_THRESHOLD, -ZERO_THRESHOLD, 1e-40, -0.0]


def compute_shap_values(booster, X, categorical_count=0):
    """Return the kernel's values in the layout of `pred_contrib`, with the intercept last."""
    codes = dict.fromkeys(range(categorical_count), np.append(np.arange(LEVEL_COUNT), np.nan))
    forest = ModelText(booster.model_to_string()).to_forest(codes)
    contributions = TreeShap([forest]).compute_contributions(X.T)[0].T
    return np.column_stack([contributions, np.full(len(X), forest.expected_value)])


def assert_matches_pred_contrib(booster, X, categorical_count=0):
    actual = compute_shap_values(booster, X, categorical_count)
    np.testing.assert_allclose(actual, booster.predict(X, pred_contrib=True), rtol=0, atol=1e-10)


@settings(max_examples=120)
@given(
    seed=st.integers(0, 10_000),
    feature_count=st.integers(1, 12),
    leaf_count=st.sampled_from([2, 3, 8, 31, 100]),
    categorical_count=st.integers(0, 2),
    missing_fraction=st.sampled_from([0.0, 0.2]),
    split_params=st.sampled_from(
        [{}, {"zero_as_missing": True}, {"use_missing": False}, {"extra_trees": True}]
    ),
    row_count=st.sampled_from([1, 6, 7, 33, 70]),
)
def test_treeshap_random_models_matches_pred_contrib(
    seed, feature_count, leaf_count, categorical_count, missing_fraction, split_params, row_count
):
    rng = np.random.default_rng(seed)
    categorical_count = min(categorical_count, feature_count)

    def sample_features(row_count, missing_fraction):
        shape = (row_count, feature_count)
        X = rng.normal(size=shape).round(1) * (rng.random(shape) > 0.2)
        X[:, :categorical_count] = rng.integers(0, LEVEL_COUNT, (row_count, categorical_count))
        return np.where(rng.random(shape) < missing_fraction, np.nan, X)

    X = sample_features(500, missing_fraction)
    signal = np.sin(np.nan_to_num(X, nan=2)).sum(axis=1) * np.nan_to_num(X[:, -1])
    y = signal + rng.normal(size=500)
    params = {
        "num_leaves": leaf_count,
        "min_data_in_leaf": 2,
        "min_data_per_group": 2,
        "cat_smooth": 1,
        "verbosity": -1,
        "seed": seed,
    }
    dataset = lgb.Dataset(X, y, categorical_feature=list(range(categorical_count)))
    booster = lgb.train(params | split_params, dataset, num_boost_round=6)

    X_test = sample_features(row_count, missing_fraction=0.15)
    thresholds = ModelText(booster.model_to_string()).read_field("threshold")
    boundary_values = np.append(thresholds, SPECIAL_VALUES)
    numeric = X_test[:, categorical_count:]
    is_replaced = rng.random(numeric.shape) < 0.3
    numeric[:] = np.where(is_replaced, rng.choice(boundary_values, numeric.shape), numeric)
    X_test[0, :categorical_count] = LEVEL_COUNT  # An unseen category.
    assert_matches_pred_contrib(booster, X_test, categorical_count)


@pytest.mark.parametrize("row_count", [1, 40])
def test_treeshap_more_quadrature_points_than_simd_lanes_matches_pred_contrib(row_count):
    X = np.repeat(np.eye(22), 5, axis=0)
    y = X @ 1.3 ** np.arange(22)
    params = {"num_leaves": 22, "min_data_in_leaf": 1, "learning_rate": 0.01, "verbosity": -1}
    booster = lgb.train(params, lgb.Dataset(X, y), num_boost_round=2)
    assert booster.trees_to_dataframe()["node_depth"].max() > 20

    X_test = np.random.default_rng(0).integers(0, 2, (row_count, 22)).astype(float)
    assert_matches_pred_contrib(booster, X_test)


def test_treeshap_constant_tree_returns_only_intercept():
    X = np.ones((50, 2))
    booster = lgb.train({"verbosity": -1}, lgb.Dataset(X, np.arange(50.0)), num_boost_round=3)
    np.testing.assert_allclose(compute_shap_values(booster, X[:5]), [[0, 0, 24.5]] * 5)


def test_treeshap_plain_weights_use_variance_of_replica_contributions(fits):
    bagged_fit = fits["lgbm"]
    frame = bagged_fit.spec.X[:200]
    explainer = triad.TriadExplainer(bagged_fit, weights="plain")

    contributions = [
        replica.predict(frame, pred_contrib=True)[:, :-1] for replica in bagged_fit.bag_boosters
    ]
    variance = np.var(contributions, axis=0, ddof=1)
    tau2 = explainer.shrinkage["tau2"].to_numpy()
    expected = np.divide(tau2, tau2 + variance, out=np.zeros_like(variance), where=tau2 > 0)
    np.testing.assert_allclose(
        get_channel_matrix(explainer.explain(frame), "w"), expected, atol=1e-9
    )
