"""Training offsets, which a model does not store and its contributions cannot describe."""

import numpy as np
import pytest
import xgboost as xgb
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.helpers import POLICY
from tests.models import kinds
from tests.models.helpers import (
    SYNTHETIC_X,
    SYNTHETIC_Y,
    ZERO_FILLED,
    assert_reference_verified,
    build_explainer,
    train_lightgbm,
)
from tests.models.kinds import CREDIT_FEATURES, IS_BAD

# Each name has a function that returns the unfitted model, and the `fit` keyword of its offset.
OFFSET_MODELS = {
    "lightgbm in a pipeline": (
        lambda: make_pipeline(StandardScaler(), kinds.make_lightgbm(num_leaves=6)),
        "lgbmclassifier__init_score",
    ),
    "xgboost": (lambda: xgb.XGBClassifier(n_estimators=20, max_depth=3), "base_margin"),
    "catboost": (lambda: kinds.make_catboost(depth=3), "baseline"),
    "catboost, class weights": (
        lambda: kinds.make_catboost(depth=3, scale_pos_weight=3),
        "baseline",
    ),
    "ebm": (lambda: kinds.make_ebm(interactions=0), "init_score"),
    "ebm in a pipeline": (
        lambda: make_pipeline(StandardScaler(), kinds.make_ebm(interactions=0)),
        "explainableboostingclassifier__init_score",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OFFSET_MODELS)
def test_explainer_model_trained_with_offset_raises(name):
    make_model, offset_keyword = OFFSET_MODELS[name]
    options = {"n_bags": None if "ebm" in name else 2, "reasons": POLICY}
    model = make_model().fit(ZERO_FILLED, IS_BAD)
    assert_reference_verified(build_explainer(model, ZERO_FILLED, IS_BAD, **options))

    offset = np.where(CREDIT_FEATURES["Records"] == "yes", 1.5, 0)
    model = make_model().fit(ZERO_FILLED, IS_BAD, **{offset_keyword: offset})
    with pytest.raises(ValueError, match="trained with an offset"):
        build_explainer(model, ZERO_FILLED, IS_BAD, **options)


@pytest.mark.parametrize(
    ("params", "offset"),
    [
        ({}, SYNTHETIC_X["x1"] - 1),
        ({"boosting": "dart"}, np.full(len(SYNTHETIC_X), -3.0)),
        ({"boosting": "dart"}, SYNTHETIC_X["x1"]),
        ({"boost_from_average": False}, SYNTHETIC_X["x1"]),
    ],
    ids=["default", "dart, constant", "dart, zero mean", "no initial average, zero mean"],
)
def test_explainer_booster_trained_with_init_score_raises(params, offset):
    booster = train_lightgbm(SYNTHETIC_X, SYNTHETIC_Y, params, init_score=offset)
    with pytest.raises(ValueError, match="init_score"):
        build_explainer(booster, SYNTHETIC_X, SYNTHETIC_Y, n_bags=3)


def test_explainer_exactly_balanced_classes_are_not_read_as_offset():
    indices = np.concatenate([np.flatnonzero(label == SYNTHETIC_Y)[:400] for label in (0, 1)])
    X = SYNTHETIC_X.iloc[indices]
    y = SYNTHETIC_Y[indices]
    booster = train_lightgbm(X, y, {"bagging_freq": 1, "bagging_fraction": 0.6})
    assert build_explainer(booster, X, y, n_bags=3).mode == "shap"
