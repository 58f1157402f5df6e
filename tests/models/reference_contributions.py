"""Expected contributions, computed by each library or by definition, without triad_mlflow."""

import json
import tempfile
import warnings
from pathlib import Path

import catboost as cb
import lightgbm as lgb
import numpy as np
import pandas as pd
import shap
import xgboost as xgb
from scipy import sparse
from scipy.special import comb
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline


def compute_expected_contributions(model, X, features, column_names=None):
    """Return a frame with a column per feature.

    A transformed column belongs to the longest feature name that its own name contains.
    """
    if column_names is None:
        column_names = list(X.columns)
    if wrapped_models := _get_wrapped_models(model):
        frames = [
            compute_expected_contributions(wrapped, X, features, column_names)
            for wrapped in wrapped_models
        ]
        return sum(frames) / len(frames)
    with warnings.catch_warnings(action="ignore"):
        if isinstance(model, Pipeline):
            X, column_names = _apply_steps(model, X, column_names)
            return compute_expected_contributions(model.steps[-1][1], X, features, column_names)
        by_column = pd.DataFrame(_compute_by_column(model, X))
    column_features = [
        max((feature for feature in features if feature in name), key=len) for name in column_names
    ]
    return by_column.T.groupby(column_features).sum().T.reindex(columns=features, fill_value=0)


def _get_wrapped_models(model):
    if hasattr(model, "best_estimator_"):
        return [model.best_estimator_]
    if isinstance(model, FrozenEstimator):
        return [model.estimator]
    if isinstance(model, TransformedTargetRegressor):
        return [model.regressor_]
    if isinstance(model, CalibratedClassifierCV):
        return [member.estimator for member in model.calibrated_classifiers_]
    return []


def _apply_steps(pipeline, X, column_names):
    """Return the input of the pipeline's estimator, and its column names."""
    for _, step in pipeline.steps[:-1]:
        if hasattr(step, "fit_resample"):
            continue
        X = step.transform(X.copy())
        if hasattr(X, "columns"):
            column_names = list(X.columns)
        else:
            column_names = list(step.get_feature_names_out(column_names))
    return X, column_names


def _compute_by_column(model, X):
    if isinstance(model, lgb.LGBMModel):
        return model.predict(X, pred_contrib=True)[:, :-1]
    if isinstance(model, xgb.Booster | xgb.XGBModel):
        booster = model if isinstance(model, xgb.Booster) else model.get_booster()
        served_rounds = (0, getattr(model, "best_iteration", -1) + 1)
        matrix = xgb.DMatrix(X, enable_categorical=True)
        return booster.predict(matrix, pred_contribs=True, iteration_range=served_rounds)[:, :-1]
    if isinstance(model, cb.CatBoost):
        if model.get_all_params()["grow_policy"] != "SymmetricTree":
            return _compute_asymmetric_catboost_shap(model, X)
        pool = cb.Pool(X, cat_features=model.get_cat_feature_indices())
        return model.get_feature_importance(pool, type="ShapValues")[:, :-1]
    if sparse.issparse(X):
        X = X.toarray()
    if hasattr(model, "coef_"):
        return np.asarray(X, float) * np.ravel(model.coef_)
    if hasattr(model, "eval_terms"):
        # Only valid for rows without nulls, since a pair term goes to its missing feature.
        return model.eval_terms(X) @ build_equal_split_matrix(model)
    if isinstance(model, HistGradientBoostingClassifier):
        return _compute_histogram_boosting_shap(model, X)
    values = shap.TreeExplainer(model).shap_values(X, check_additivity=False)
    return values[..., 1] if values.ndim == 3 else values


def build_equal_split_matrix(ebm):
    """Return a (terms, features) matrix that divides each term equally among its features."""
    matrix = np.zeros((len(ebm.term_features_), len(ebm.bins_)))
    for term_index, features in enumerate(ebm.term_features_):
        matrix[term_index, list(features)] = 1 / len(features)
    return matrix


def _compute_histogram_boosting_shap(model, X):
    """Return Shapley values by definition, because the shap library misreads categorical splits."""
    encoded = model._preprocess_X(X, reset=False)
    input_indices = np.argsort(~model.is_categorical_, kind="stable")

    def compute_expectation(tree, node_index, is_known):
        node = tree.nodes[node_index]
        if node["is_leaf"]:
            return node["value"]
        values = encoded[:, node["feature_idx"]]
        if node["is_categorical"]:
            bitset = tree.raw_left_cat_bitsets[node["bitset_idx"]]
            codes = np.nan_to_num(values).astype(int)
            goes_left = (bitset[codes // 32] >> (codes % 32)) & 1
        else:
            goes_left = values <= node["num_threshold"]
        goes_left = np.where(np.isnan(values), node["missing_go_to_left"], goes_left)
        left_fraction = tree.nodes[node["left"]]["count"] / node["count"]
        input_index = input_indices[node["feature_idx"]]
        left_probability = np.where(is_known[:, [input_index]], goes_left, left_fraction)
        left_value = compute_expectation(tree, node["left"], is_known)
        right_value = compute_expectation(tree, node["right"], is_known)
        return left_probability * left_value + (1 - left_probability) * right_value

    def sum_expectations(is_known):
        return sum(compute_expectation(tree, 0, is_known) for (tree,) in model._predictors)

    return _compute_shapley_values(sum_expectations, X.shape[1])


def _compute_asymmetric_catboost_shap(model, X):
    """Return Shapley values by definition, because CatBoost's do not add up for these trees.

    Only numeric columns are supported.
    """
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.json")
        model.save_model(str(path), format="json")
        trees = json.loads(path.read_text())["trees"]

    def compute_expectation(node, is_known):
        """Return the node's expected value and its training weight."""
        if "split" not in node:
            return node["value"], node["weight"]
        left_value, left_weight = compute_expectation(node["left"], is_known)
        right_value, right_weight = compute_expectation(node["right"], is_known)
        weight = left_weight + right_weight
        index = node["split"]["float_feature_index"]
        goes_right = X.iloc[:, index].to_numpy(np.float32) > np.float32(node["split"]["border"])
        right_fraction = right_weight / weight if weight else 0.5
        right_probability = np.where(is_known[:, [index]], goes_right, right_fraction)
        return right_probability * right_value + (1 - right_probability) * left_value, weight

    def sum_expectations(is_known):
        return sum(compute_expectation(tree, is_known)[0] for tree in trees)

    return _compute_shapley_values(sum_expectations, X.shape[1])


def _compute_shapley_values(value_function, column_count):
    """Return Shapley values of shape (rows, columns), by enumerating every subset of columns.

    `value_function` maps a (subsets, columns) mask of known columns to (subsets, rows) values.
    """
    subsets = np.arange(2**column_count)
    is_known = ((subsets[:, None] >> np.arange(column_count)) & 1).astype(bool)
    values = value_function(is_known)
    shapley_values = []
    for column in range(column_count):
        without_column = subsets[~is_known[:, column]]
        with_column = without_column | (1 << column)
        subset_sizes = is_known[without_column].sum(axis=1)
        weights = 1 / (column_count * comb(column_count - 1, subset_sizes))
        shapley_values.append(weights @ (values[with_column] - values[without_column]))
    return np.array(shapley_values).T


def compute_detrended_bag_variance(ebm, term_index):
    """Return a numeric term's variance per bin, after regressing each outer bag on the term."""
    scores = ebm.term_scores_[term_index][:-1]
    counts = ebm.bin_weights_[term_index][:-1]
    bag_scores = ebm.bagged_scores_[term_index][:, :-1]
    slope, intercept = np.polyfit(scores, bag_scores.T, 1, w=np.sqrt(counts))[:, :, None]
    residuals = bag_scores - intercept - slope * scores
    retained_trend = (slope - 1) * scores / np.sqrt(np.count_nonzero(counts) - 1)
    return np.mean((residuals + retained_trend) ** 2, axis=0)
