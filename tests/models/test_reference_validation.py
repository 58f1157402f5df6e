"""Reference rows and labels are checked against the model, and its predictions against ours."""

import warnings

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest

import triad_mlflow as triad
from tests.helpers import POLICY, ROOT, get_channel_matrix
from tests.models import kinds
from tests.models.helpers import (
    CREDIT_X,
    CREDIT_Y,
    SYNTHETIC_SCORE,
    ZERO_FILLED,
    build_explainer,
    train_lightgbm,
)
from tests.models.helpers import SYNTHETIC_X as X
from tests.models.helpers import SYNTHETIC_Y as Y
from tests.models.kinds import IS_BAD


@pytest.mark.parametrize(
    ("X_ref", "y_ref", "message"),
    [
        (X.assign(x1=X["x1"] * 100 + 300), Y, "a range of 'x1'"),
        (X.fillna(-1), Y, "a range of 'x0'"),
        (X[:300], Y[:300], "it has 300 rows"),
        (X, np.random.default_rng(0).permutation(Y), "labels do not follow"),
        (X, 1 - Y, "probability of 0; if so"),
        (X.drop(columns="x2"), Y, "Missing column 'x2'"),
        (X, Y[:10], "one value for each"),
        (X, None, "needs X_ref"),
    ],
)
def test_reference_that_differs_from_training_data_raises(X_ref, y_ref, message):
    with pytest.raises(ValueError, match=message):
        build_explainer(train_lightgbm(X, Y), X_ref, y_ref, n_bags=3)


def test_reference_shifted_population_warns_and_subsample_does_not():
    X, y, *_ = triad.synthetic.make_additive(20_000)
    fit = triad.fit_lgbm(X, y, n_bags=2, num_iterations=40)
    with warnings.catch_warnings(action="error"):
        triad.TriadExplainer(fit.booster, X_ref=X[:1000], bag_boosters=fit)
    shifted = X.assign(x1=X["x1"] + 0.15)[1:]
    with pytest.warns(UserWarning, match="may not be the training population.*'x1'"):
        triad.TriadExplainer(fit.booster, X_ref=shifted, bag_boosters=fit)


def test_reference_array_with_swapped_columns_raises():
    noise = np.random.default_rng(1).uniform(-3, 3, len(X))
    array = X[["x2", "x1"]].assign(x3=noise).to_numpy()
    booster = train_lightgbm(array, Y)
    assert build_explainer(booster, array, Y, n_bags=3).mode == "shap"
    with pytest.raises(ValueError, match="column order"):
        build_explainer(booster, array[:, ::-1], Y, n_bags=3)


def test_reference_with_nulls_for_bagged_model_trained_on_imputed_rows_raises():
    params = {"bagging_freq": 1, "bagging_fraction": 0.8}
    booster = train_lightgbm(CREDIT_X.fillna(150), CREDIT_Y, params)
    with pytest.raises(ValueError, match=r"'Income' is missing in 8\.6% of the reference rows"):
        build_explainer(booster, CREDIT_X, CREDIT_Y)


def test_reference_for_data_parallel_model_must_be_its_training_rows():
    # Trained with tree_learner=data on two machines, each of which had every second row of X.
    booster = lgb.Booster(model_file=ROOT / "tests/fixtures/data_parallel.txt")
    np.testing.assert_array_equal(build_explainer(booster, X, Y).probability(X), booster.predict(X))
    for name in X:
        with pytest.raises(ValueError, match=f"'{name}'"):
            build_explainer(booster, X.assign(**{name: X[name] * 0.9}), Y)


def test_reference_array_of_category_codes_raises():
    frame = CREDIT_X.assign(Time=pd.Categorical(CREDIT_X["Time"] // 12 + 1))
    codes = frame.assign(Time=frame["Time"].cat.codes).to_numpy(float)
    with pytest.raises(ValueError, match="own predictions differ"):
        build_explainer(train_lightgbm(frame, CREDIT_Y), codes, CREDIT_Y)


def test_reference_without_negative_values_gives_them_zero_weight():
    frame = ZERO_FILLED.assign(Income=ZERO_FILLED["Income"] - 50)
    model = kinds.make_lightgbm(num_leaves=6).fit(frame, IS_BAD)
    explainer = build_explainer(model, frame, IS_BAD, reasons=POLICY)
    # The first row is at each column's minimum and the second just below it.
    probes = frame[:2].assign(Assets=[0, -1], Income=[-50, -51])
    weights = pd.DataFrame(
        get_channel_matrix(explainer.explain(probes), "w"), columns=frame.columns
    )
    assert weights["Assets"][0] > 0.5
    assert weights["Assets"][1] == 0
    assert weights["Income"][1] == pytest.approx(weights["Income"][0], abs=0.1)


def test_cutoff_far_from_reference_predictions_raises():
    booster = train_lightgbm(X, SYNTHETIC_SCORE, {"objective": "regression"})
    policy = triad.ReasonPolicy("higher_is_better", cutoff=120_000)
    with pytest.raises(ValueError, match="same units"):
        build_explainer(booster, X, SYNTHETIC_SCORE, n_bags=3, reasons=policy)


class ClippedProbabilityClassifier(lgb.LGBMClassifier):
    def predict_proba(self, X, **options):
        return super().predict_proba(X, **options).clip(0.12, 0.88)


class LowThresholdClassifier(lgb.LGBMClassifier):
    def predict(self, X, **options):
        return (self.predict_proba(X)[:, 1] > 0.2).astype(int)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lgb.LGBMClassifier(pred_early_stop=True), "pred_early_stop=False"),
        (ClippedProbabilityClassifier(), "own predictions differ"),
        (LowThresholdClassifier(), "threshold as the cutoff of the ReasonPolicy"),
    ],
)
def test_explainer_predictions_that_differ_from_score_raise(model, message):
    model.set_params(n_estimators=25, verbose=-1).fit(CREDIT_X, CREDIT_Y)
    with pytest.raises(ValueError, match=message):
        build_explainer(model, CREDIT_X, CREDIT_Y)
