"""Models that MLflow's autologging logged, and replicas that it must not log."""

from contextlib import contextmanager

import mlflow
import numpy as np
import pytest
import xgboost as xgb
from sklearn.pipeline import make_pipeline

import triad_mlflow as triad
from tests.models import kinds
from tests.models.helpers import (
    NUMERIC_TRAIN,
    X_TRAIN,
    Y_TRAIN,
    build_explainer,
    get_training_config,
    load_wrapped_model,
    run_wrap,
)
from tests.models.kinds import CREDIT_FEATURES, IS_BAD

pytestmark = pytest.mark.slow


@contextmanager
def enable_autologging(flavor, **options):
    flavor.autolog(silent=True, **options)
    try:
        yield
    finally:
        flavor.autolog(disable=True)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "sklearn"])
def test_wrap_autologged_model_uses_logged_parameters(library, store):
    X = X_TRAIN if library == "sklearn" else NUMERIC_TRAIN
    model = {
        "xgboost": kinds.make_xgboost(
            colsample_bylevel=0.7, monotone_constraints={"Seniority": -1}
        ),
        "lightgbm": kinds.make_lightgbm(),
        "sklearn": make_pipeline(kinds.make_scaling_preprocessor(), kinds.make_logistic()),
    }[library]
    with enable_autologging(getattr(mlflow, library)), pytest.MonkeyPatch.context() as patch:
        # Inferring the requirements takes ten seconds.
        patch.setattr(mlflow.models, "infer_pip_requirements", lambda *_, **__: [])
        model.fit(X, Y_TRAIN)
    (logged_model,) = mlflow.search_logged_models(output_format="list")
    run_wrap(logged_model.model_uri, X, Y_TRAIN)

    explainer = load_wrapped_model()
    np.testing.assert_allclose(
        explainer.probability(X), kinds.predict_with_source(model, X), rtol=1e-12
    )
    training_config = get_training_config(explainer)
    assert "params_from" not in training_config
    if library == "xgboost":
        assert float(training_config["params"]["colsample_bylevel"]) == 0.7


def test_autologging_logs_model_but_no_replica(store):
    def fit_xgboost(X, y, seed=0):
        return xgb.XGBClassifier(n_estimators=3).fit(X, y)

    X = kinds.select_numeric_columns(CREDIT_FEATURES)
    with (
        enable_autologging(mlflow.lightgbm, log_models=False),
        enable_autologging(mlflow.xgboost, log_models=False),
    ):
        build_explainer(fit_xgboost(X, IS_BAD), X, IS_BAD)
        assert len(mlflow.search_runs()) == 1
        triad.fit_lgbm(X, IS_BAD, n_bags=2, num_iterations=3)
        triad.fit_bagged(fit_xgboost, X, IS_BAD)
        assert len(mlflow.search_runs()) == 3
