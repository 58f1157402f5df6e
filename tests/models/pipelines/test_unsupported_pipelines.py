"""Pipelines that cannot be explained or stored are rejected before any replica is fitted."""

import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import LinearSVC

from tests.models import kinds
from tests.models.helpers import DECIMAL_TRAIN, NUMERIC_TRAIN, build_pipeline_explainer
from tests.models.kinds import PRICE, TRAINING_ROWS, custom_steps

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*converge")


def assert_raises_before_replicas(steps, message, X=NUMERIC_TRAIN, **options):
    progress_calls = []
    with pytest.raises(ValueError, match=message):
        build_pipeline_explainer(
            *steps, X=X, progress=lambda *counts: progress_calls.append(counts), **options
        )
    assert not progress_calls


def make_local_class_step():
    class LocalStep(custom_steps.Burden):
        pass

    return LocalStep()


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (
            [FunctionTransformer(lambda X: X.fillna(0)), kinds.make_logistic()],
            "lambda.*Replace it with a named function",
        ),
        ([make_local_class_step(), kinds.make_lightgbm()], "top level of a module"),
        ([KNNImputer(), kinds.make_logistic()], "KNNImputer keeps 2,000 rows.*SimpleImputer"),
        (
            [
                FunctionTransformer(pd.DataFrame.to_dict, kw_args={"orient": "records"}),
                DictVectorizer(),
                kinds.make_lightgbm(),
            ],
            "DictVectorizer.*OneHotEncoder",
        ),
        ([custom_steps.BatchMedianImputer(), kinds.make_logistic()], "depends on the other rows"),
    ],
)
def test_explainer_unsupported_step_raises(steps, message):
    assert_raises_before_replicas(steps, message)


@pytest.mark.parametrize("layout", ["frame", "records", "columns", "transposed", "subset"])
def test_explainer_step_that_retains_training_rows_raises(layout):
    steps = [custom_steps.RowRetainingImputer(layout), kinds.make_logistic()]
    assert_raises_before_replicas(steps, "'training_rows_'.*Delete the attr", X=DECIMAL_TRAIN)


def test_explainer_step_defined_in_script_raises(monkeypatch):
    namespace = {"__name__": "__main__"}
    exec("def halve_values(X): return X / 2", namespace)
    function = namespace["halve_values"]
    monkeypatch.setattr(sys.modules["__main__"], "halve_values", function, raising=False)
    steps = [
        FunctionTransformer(function),
        kinds.make_scaling_preprocessor(),
        kinds.make_logistic(),
    ]
    assert_raises_before_replicas(steps, r"^'halve_values' is defined in a script.*code_paths")


def test_explainer_step_that_reads_identifier_column_raises():
    X = NUMERIC_TRAIN.assign(name=[f"person {index}" for index in NUMERIC_TRAIN.index])
    steps = [FunctionTransformer(custom_steps.parse_last_digit_of_name), kinds.make_lightgbm()]
    assert_raises_before_replicas(steps, "seems to read 'name'", X=X)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (MLPClassifier(max_iter=2), "Cannot explain a MLPClassifier.*not a sum of readable trees"),
        (LinearSVC(), "inside a CalibratedClassifierCV"),
        (GradientBoostingClassifier(n_estimators=2, init=kinds.make_logistic()), "init="),
    ],
)
def test_explainer_unsupported_estimator_raises(estimator, message):
    assert_raises_before_replicas([SimpleImputer(), estimator], message)


def test_explainer_fixed_threshold_classifier_raises():
    estimator = FixedThresholdClassifier(kinds.make_lightgbm(), threshold=0.2)
    assert_raises_before_replicas([estimator], "threshold as the cutoff of the ReasonPolicy")


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimator",
    [
        kinds.make_logistic(),
        kinds.make_lightgbm(),
        kinds.make_xgboost(),
        kinds.make_catboost(),
        RandomForestClassifier(2),
        CalibratedClassifierCV(kinds.make_logistic()),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_explainer_multiclass_model_raises(estimator):
    steps = [SimpleImputer(), estimator]
    y = NUMERIC_TRAIN["Time"] % 7 % 3
    assert_raises_before_replicas(steps, "binary model for the adverse class", y=y)


def test_explainer_decreasing_target_transform_raises():
    estimator = TransformedTargetRegressor(func=np.reciprocal, inverse_func=np.reciprocal)
    message = "decreases where its score increases"
    assert_raises_before_replicas([SimpleImputer(), estimator], message, y=PRICE[TRAINING_ROWS])


@pytest.mark.parametrize(
    ("make_estimator", "options", "message"),
    [
        (kinds.make_logistic, {"mode": "shap"}, "explained exactly"),
        (kinds.make_xgboost, {"mode": "exact"}, "each split on one feature"),
        (kinds.make_logistic, {"missing_markers": ["0"]}, "--missing-code"),
    ],
)
def test_explainer_inapplicable_option_raises(make_estimator, options, message):
    assert_raises_before_replicas([SimpleImputer(), make_estimator()], message, **options)
