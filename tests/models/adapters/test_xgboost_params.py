"""The training parameters of a saved XGBoost model, which its file does not record."""

import mlflow
import numpy as np
import pytest
import xgboost as xgb

import triad_mlflow as triad
from tests.helpers import POLICY
from tests.models import kinds
from tests.models.helpers import (
    NUMERIC_TEST,
    ZERO_FILLED,
    assert_reference_verified,
    build_explainer,
    get_training_config,
    load_wrapped_model,
    log_source_model,
    run_wrap,
)
from tests.models.helpers import NUMERIC_TRAIN as X
from tests.models.helpers import Y_TRAIN as Y
from tests.models.kinds import IS_BAD


def fit_and_reload_booster(X, y, **params):
    """Return a Booster without its training parameters, as MLflow's flavor saves it."""
    model = xgb.XGBClassifier(**{"n_estimators": 20, "max_depth": 3} | params).fit(X, y)
    return xgb.Booster(model_file=model.get_booster().save_raw("ubj"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "params",
    [
        {"eta": 0.3, "max_depth": 6, "lambda": 1},
        {"eta": 0.05, "max_depth": 4, "lambda": 7, "alpha": 0.5, "min_child_weight": 12},
        {"eta": 0.1, "max_depth": 1, "lambda": 0},
        {"eta": 0.08, "max_depth": 5, "subsample": 0.7, "colsample_bytree": 0.6, "gamma": 1},
        {"eta": 0.1, "max_depth": 4, "monotone_constraints": "(-1, 0, -1, 0, 1)"},
    ],
    ids=str,
)
def test_saved_booster_parameters_are_inferred_from_trees(params):
    explainer = build_explainer(fit_and_reload_booster(X, Y, n_estimators=80, **params), X, Y)
    assert_reference_verified(explainer)
    training_config = get_training_config(explainer)
    assert training_config["params_from"] == "trees"
    for name, value in params.items():
        expected = value if isinstance(value, str) else pytest.approx(value, rel=0.1, abs=0.005)
        assert training_config["params"][name] == expected


@pytest.mark.slow
def test_saved_booster_colsample_bynode_must_be_provided():
    build_explainer(
        fit_and_reload_booster(ZERO_FILLED, IS_BAD), ZERO_FILLED, IS_BAD, reasons=POLICY
    )
    booster = fit_and_reload_booster(ZERO_FILLED, IS_BAD, colsample_bynode=0.2)
    with pytest.raises(ValueError, match=r"colsample_bynode, with --param"):
        build_explainer(booster, ZERO_FILLED, IS_BAD, reasons=POLICY)
    booster.set_param({"colsample_bynode": 0.2, "max_depth": 3})
    explainer = build_explainer(booster, ZERO_FILLED, IS_BAD, reasons=POLICY)
    assert get_training_config(explainer)["params"]["colsample_bynode"]


@pytest.mark.filterwarnings("ignore:.*dart")
def test_saved_dart_booster_rate_drop_must_be_provided():
    booster = fit_and_reload_booster(ZERO_FILLED, IS_BAD, booster="dart", rate_drop=0.2)
    with pytest.raises(ValueError, match="Set rate_drop"):
        build_explainer(booster, ZERO_FILLED, IS_BAD, reasons=POLICY)
    booster.set_param({"rate_drop": 0.2})
    explainer = build_explainer(booster, ZERO_FILLED, IS_BAD, reasons=POLICY)
    assert float(get_training_config(explainer)["params"]["rate_drop"]) == pytest.approx(0.2)


def test_booster_with_learning_rate_schedule_requires_supplied_replicas():
    def fit_model(X, y, seed):
        schedule = xgb.callback.LearningRateScheduler(lambda round_index: 0.5 * 0.9**round_index)
        params = {"objective": "binary:logistic"}
        return xgb.train(params, xgb.DMatrix(X, y), num_boost_round=30, callbacks=[schedule])

    fit = triad.fit_bagged(fit_model, X, Y, n_bags=2)
    with pytest.raises(ValueError, match=r"one learning rate.*fit_bagged"):
        build_explainer(fit.booster, X, Y)
    actual = triad.TriadExplainer(fit).probability(NUMERIC_TEST)
    np.testing.assert_array_equal(actual, kinds.predict_with_source(fit.booster, NUMERIC_TEST))


@pytest.mark.slow
def test_wrap_param_option_is_validated_against_trees(store):
    model_uri = log_source_model(mlflow.xgboost, kinds.make_xgboost().fit(X, Y))
    output = run_wrap(model_uri, X, Y, "--param=learning_rate=0.5", exit_code=2)
    assert "not grown with eta=0.5" in output
    output = run_wrap(model_uri, X, Y, "--param=subsampel=0.5", exit_code=2)
    assert "'subsampel' is not one" in output
    assert "inferred from its trees" in run_wrap(model_uri, X, Y, "--param=colsample_bynode=0.8")
    params = get_training_config(load_wrapped_model())["params"]
    assert params["eta"] == 0.2
    assert params["colsample_bynode"] == "0.8"
