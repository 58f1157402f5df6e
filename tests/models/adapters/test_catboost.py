"""CatBoost models: their tree shapes, categorical features and losses."""

import catboost as cb
import numpy as np
import pytest

from tests.models import kinds
from tests.models.helpers import (
    NUMERIC_TEST,
    assert_output_matches_source,
    build_explainer,
    reload_explainer,
)
from tests.models.helpers import NUMERIC_TRAIN as X
from tests.models.helpers import Y_TRAIN as Y
from tests.models.kinds import CREDIT_FEATURES, IS_BAD, PRICE, TRAINING_ROWS
from tests.models.reference_contributions import compute_expected_contributions

PROXY = slice(2000, 3400)


@pytest.mark.slow
@pytest.mark.parametrize(
    "params",
    [
        {"depth": 11, "iterations": 2},
        {"depth": 1},
        {"one_hot_max_size": 4, "nan_mode": "Max", "auto_class_weights": "Balanced"},
        {"grow_policy": "Lossguide", "one_hot_max_size": 3, "nan_mode": "Max"},
    ],
    ids=str,
)
@pytest.mark.parametrize("reference_rows", [TRAINING_ROWS, PROXY], ids=["training", "proxy"])
def test_loaded_model_matches_source_for_category_not_in_proxy(params, reference_rows, tmp_path):
    frame = kinds.fill_missing_text(CREDIT_FEATURES)
    is_outside_proxy = (frame.index < PROXY.start) | (frame.index > PROXY.stop)
    frame.loc[(frame.index % 20 == 0) & (IS_BAD == 1) & is_outside_proxy, "Home"] = "boat"
    model = kinds.make_catboost(cat_features=kinds.TEXT_COLUMNS, **params).fit(
        frame[TRAINING_ROWS], Y
    )
    explainer = build_explainer(model, frame[reference_rows], IS_BAD[reference_rows])
    explainer = reload_explainer(explainer, tmp_path)
    assert explainer.mode == ("exact" if params.get("depth") == 1 else "shap")

    X_test = frame[PROXY.stop :]
    explanation = explainer.explain(X_test)
    np.testing.assert_allclose(
        explanation.output, kinds.predict_with_source(model, X_test), rtol=1e-12
    )
    if explainer.mode == "shap" and "grow_policy" not in params:
        expected = compute_expected_contributions(model, X_test, list(X_test))
        np.testing.assert_allclose(explanation.contributions, expected, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["RMSE", "Poisson", "Quantile:alpha=0.7"])
def test_regressor_output_matches_source(loss):
    y = PRICE[TRAINING_ROWS] / 500
    model = cb.CatBoostRegressor(30, loss_function=loss, verbose=False, allow_writing_files=False)
    explainer = build_explainer(model.fit(X, y), X, y)
    assert_output_matches_source(explainer, model, NUMERIC_TEST, rtol=1e-7)


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda: kinds.make_catboost().fit(X, Y, baseline=np.full(len(X), 2.0)), "offset"),
        (lambda: kinds.make_catboost(loss_function="MultiClass").fit(X, Y), "Logloss"),
        (kinds.make_catboost, "not fitted"),
    ],
)
def test_explainer_unsupported_model_raises(make_model, message):
    model = make_model()
    with pytest.raises(ValueError, match=message):
        build_explainer(model, X, Y)
