"""The plugin, through `mlflow.models.evaluate`."""

from pathlib import Path
from unittest.mock import Mock

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from mlflow.models import MetricThreshold
from mlflow.models.evaluation import EvaluationResult
from mlflow.models.evaluation.evaluators.shap import ShapEvaluator
from mlflow.models.evaluation.validation import ModelValidationFailedException
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import triad_mlflow as triad
from tests.helpers import fit_kind
from tests.tracking.helpers import (
    LOOSE_POLICY,
    TWO_APPROVALS_POLICY,
    URI,
    get_version,
    list_events,
    run_gate,
    run_mlflow_evaluate,
)

pytestmark = pytest.mark.usefixtures("quick_reports")

TRIAD_METRICS = [
    "mass_I",
    "mass_D",
    "mass_M",
    "reconciliation_error",
    "kr_mean",
    "kr_p05",
    "es_mean",
    "oov_rate",
    "group_b_rate",
    "guess_decided_rate",
    "fragile_rate",
    "combination_rate",
    "roc_auc",
    "slope_supported",
    "slope_D",
]
REPORT_FILES = [
    "report.html",
    "summary.json",
    "channel_mass.csv",
    "shrinkage.csv",
    "bins.csv",
    "waterfalls/typical.png",
]


@pytest.fixture
def logged(store, explainers):
    with mlflow.start_run():
        info = triad.log_model(explainers["gam"], name="model", registered_model_name="credit")
    store.set_registered_model_alias("credit", "champion", 1)
    return info


@pytest.mark.slow
@pytest.mark.parametrize("uri_form", ["alias", "version", "logged", "run", "loaded"])
def test_mlflow_evaluate_for_each_uri_form_logs_every_metric_once(store, logged, holdout, uri_form):
    model = {
        "alias": "models:/credit@champion",
        "version": "models:/credit/1",
        "logged": logged.model_uri,
        "run": f"runs:/{logged.run_id}/model",
        "loaded": mlflow.pyfunc.load_model("models:/credit/1"),
    }[uri_form]
    result = mlflow.models.evaluate(model, holdout, targets="bad", model_type="classifier")
    for name in ["accuracy_score", *(f"triad/{suffix}" for suffix in TRIAD_METRICS)]:
        assert [metric.value for metric in store.get_metric_history(result.run_id, name)] == [
            result.metrics[name]
        ]
    assert {f"triad/{name}" for name in REPORT_FILES} <= set(result.artifacts)
    assert not store.get_model_version("credit", 1).tags


def test_validate_evaluation_results_accepts_triad_metrics(logged, holdout, tmp_path):
    result = mlflow.models.evaluate(logged.model_uri, holdout, model_type="triad")
    assert "triad/roc_auc" not in result.metrics
    result.save(tmp_path / "result")
    result = EvaluationResult.load(tmp_path / "result")
    assert result.artifacts["triad/report.html"].content.startswith(b"<!DOCTYPE html>")
    mlflow.validate_evaluation_results(
        {"triad/mass_D": MetricThreshold(0.9, greater_is_better=False)}, result
    )
    with pytest.raises(ModelValidationFailedException, match="triad/mass_D"):
        mlflow.validate_evaluation_results(
            {"triad/mass_D": MetricThreshold(0.01, greater_is_better=False)}, result
        )


@pytest.mark.slow
def test_mlflow_evaluate_other_flavor_is_unaffected(store, monkeypatch):
    X, y, *_ = triad.synthetic.make_additive(200)
    info = mlflow.sklearn.log_model(LogisticRegression().fit(X, y), name="m", pip_requirements=[])
    shap_calls = []
    monkeypatch.setattr(ShapEvaluator, "_evaluate", lambda *_, **__: shap_calls.append(1))
    with_plugin, builtin = (
        mlflow.models.evaluate(
            info.model_uri, X.assign(y=y), targets="y", model_type="classifier", evaluators=name
        )
        for name in (None, "default")
    )
    assert (with_plugin.metrics, with_plugin.artifacts.keys()) == (
        builtin.metrics,
        builtin.artifacts.keys(),
    )
    assert len(shap_calls) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [{"limits": 3}, {"policy": "strict", "override": True}, {"other": {"promote": "x"}}]
)
def test_mlflow_evaluate_other_flavor_with_same_config_keys_is_unaffected(store, config):
    rows = pd.DataFrame({"y": [0, 1, 1, 0], "predicted": [0, 1, 0, 0]})
    result = mlflow.models.evaluate(
        data=rows, targets="y", predictions="predicted", model_type="classifier",
        evaluator_config=config,
    )  # fmt: skip
    assert result.metrics["accuracy_score"] == 0.75


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, "default"])
def test_mlflow_evaluate_sample_weights_apply_to_triad_metrics(logged, explainers, holdout, key):
    weights = np.where(holdout["bad"] == 1, 1.0, 4.0)
    config = {"sample_weights": weights}
    metrics = mlflow.models.evaluate(
        logged.model_uri, holdout, targets="bad", model_type="classifier",
        evaluator_config={key: config} if key else config,
    ).metrics  # fmt: skip
    probability = explainers["gam"].probability(holdout)
    expected = probability @ weights / (holdout["bad"] @ weights)
    assert metrics["triad/calibration_ratio"] == pytest.approx(expected)
    assert metrics["accuracy_score"] == pytest.approx(
        np.average((probability >= 0.3) == holdout["bad"], weights=weights)
    )


def test_mlflow_evaluate_plain_function_is_unaffected(store):
    X, y, *_ = triad.synthetic.make_additive(100)
    result = mlflow.models.evaluate(
        lambda rows: y, X.assign(y=y), targets="y", model_type="classifier",
        evaluator_config={"log_model_explainability": False},
    )  # fmt: skip
    assert result.metrics["accuracy_score"] == 1


@pytest.mark.slow
def test_mlflow_evaluate_regressor_on_array_matches_builtin_metrics(store):
    X, _, eta, _ = triad.synthetic.make_additive(600)
    info = triad.log_model(triad.TriadExplainer(fit_kind("lgbm", X, eta, objective="regression")))
    result = mlflow.models.evaluate(
        info.model_uri, X.to_numpy(), targets=eta, model_type="regressor"
    )
    for triad_name, mlflow_name in [
        ("rmse", "root_mean_squared_error"),
        ("mae", "mean_absolute_error"),
        ("r2", "r2_score"),
    ]:
        np.testing.assert_allclose(
            result.metrics[f"triad/{triad_name}"], result.metrics[mlflow_name]
        )


@pytest.mark.slow
def test_mlflow_evaluate_array_uses_feature_names_even_if_one_is_target(store):
    X, y, *_ = triad.synthetic.make_additive(600)
    X = X.rename(columns={"x0": "target"})
    explainer = triad.TriadExplainer(fit_kind("gam", X, y))
    result = mlflow.models.evaluate(
        triad.log_model(explainer).model_uri,
        X.to_numpy()[:, ::-1],
        targets=y,
        feature_names=list(X)[::-1],
        model_type="classifier",
    )
    assert result.metrics["triad/roc_auc"] == pytest.approx(
        roc_auc_score(y, explainer.probability(X))
    )


@pytest.mark.slow
def test_mlflow_evaluate_with_policy_runs_gate(store, logged, holdout):
    def evaluate_with_limit(max_mass, **options):
        config = {
            "policy": {"limits": {"mass_D": {"max": max_mass}}},
            "promote": "next",
            "segments": ["region"],
            **options,
        }
        return mlflow.models.evaluate(
            logged.model_uri, holdout, targets="bad", model_type="triad", evaluator_config=config
        )

    with mlflow.start_run() as run, pytest.raises(ModelValidationFailedException, match="mass_D"):
        evaluate_with_limit(0.01)
    assert [
        metric.value for metric in store.get_metric_history(run.info.run_id, "triad/gate_passed")
    ] == [0]
    assert "triad/report.html" in [
        file.path for file in store.list_artifacts(run.info.run_id, "triad")
    ]
    assert evaluate_with_limit(0.01, raise_on_breach=False).metrics["triad/gate_passed"] == 0
    assert list(store.get_model_version("credit", 1).aliases) == ["champion"]
    assert evaluate_with_limit(0.9, override="Too tight").metrics["triad/gate_passed"] == 1
    assert store.get_model_version_by_alias("credit", "next").tags["triad.verdict"] == "passed"
    with pytest.raises(ValueError, match="Did you mean 'baseline'"):
        evaluate_with_limit(0.9, basline="models:/credit/1")


@pytest.mark.slow
@pytest.mark.parametrize("method_name", ["search_model_versions", "get_model_version_download_uri"])
def test_mlflow_evaluate_server_error_during_version_lookup_is_raised(
    registered, holdout, monkeypatch, method_name
):
    loaded = mlflow.pyfunc.load_model(URI)
    monkeypatch.setattr(MlflowClient, method_name, Mock(side_effect=mlflow.MlflowException("Away")))
    with pytest.raises(mlflow.MlflowException, match="Away"):
        run_mlflow_evaluate(loaded, holdout, policy=LOOSE_POLICY)


@pytest.mark.slow
def test_mlflow_evaluate_other_failure_moves_no_alias_and_removes_outputs(registered, holdout):
    def raise_error(predictions, targets):
        raise ZeroDivisionError

    config = {"triad": {"policy": LOOSE_POLICY, "promote": "champion", "junit": "j.xml"}}
    for uri in (URI, "models:/nothing/1"):
        run_gate(trial=True, junit="j.xml")
        with pytest.raises(mlflow.MlflowException):
            mlflow.models.evaluate(
                uri,
                holdout,
                targets="bad",
                model_type="classifier",
                evaluators=["triad", "default"],
                evaluator_config=config,
                extra_metrics=[
                    mlflow.models.make_metric(eval_fn=raise_error, greater_is_better=True)
                ],
            )
        assert (Path("j.xml").exists(), list(get_version().aliases)) == (False, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("evaluators", "config"),
    [
        (None, {"policy": LOOSE_POLICY, "triad": {"promote": "champion"}}),
        (None, {"limits": LOOSE_POLICY["limits"], "promote": "champion"}),
        (None, {"limits": LOOSE_POLICY["limits"]}),
        (None, {"default": {"policy": LOOSE_POLICY}}),
        (None, {"policy": LOOSE_POLICY, "classifier": {}}),
        (None, {"trial": True, "triad": {"policy": LOOSE_POLICY}}),
        (None, {"Policy": LOOSE_POLICY}),
        (None, {"policy_path": "loose.yaml"}),
        (None, {"gate": {"policy": LOOSE_POLICY}}),
        (None, {"default": {}, "traid": {"policy": LOOSE_POLICY}}),
        (None, {"policy": LOOSE_POLICY, "approvals": 1}),
        ("default", {"policy": LOOSE_POLICY}),
        (["default", "triad"], {"default": {"policy": LOOSE_POLICY}}),
    ],
    ids=str,
)
def test_mlflow_evaluate_misplaced_gate_option_raises(registered, holdout, evaluators, config):
    model_type = "triad" if evaluators is None else "classifier"
    with pytest.raises(ValueError, match="evaluator_config has"):
        run_mlflow_evaluate(URI, holdout, evaluators, model_type, **config)
    assert (list_events(), list(get_version().aliases)) == ([], [])


def test_mlflow_evaluate_policy_on_other_flavor_raises(store, holdout):
    rows = holdout[["loan_amount", "bad"]]
    model = LogisticRegression().fit(rows[["loan_amount"]], rows["bad"])
    uri = mlflow.sklearn.log_model(model, name="m", pip_requirements=[]).model_uri
    with pytest.raises(ValueError, match="not a triad model"):
        run_mlflow_evaluate(uri, rows, policy=LOOSE_POLICY)


@pytest.mark.slow
def test_mlflow_evaluate_blocked_promotion_raises(registered, holdout):
    with pytest.raises(ModelValidationFailedException, match="0 of the 2 approvals"):
        run_mlflow_evaluate(URI, holdout, policy=TWO_APPROVALS_POLICY, promote="champion")
