"""Shortcuts for the model that the `registered` fixture provides."""

import mlflow
import pytest
from mlflow import MlflowClient

import triad_mlflow as triad
from tests.helpers import ROOT

URI = "models:/credit/1"
STARTER_POLICY_PATH = ROOT / "examples/policy.yaml"
TRIVIAL_POLICY = {"limits": {"rows": {"min": 1}}}
LOOSE_POLICY = {"limits": {"roc_auc": {"min": 0.6}}}
TWO_APPROVALS_POLICY = LOOSE_POLICY | {"name": "retail", "approvals": 2}
IN_RANGE_POLICY = {"name": "range", "features": {"loan_amount": {"oov_rate": {"max": 0.02}}}}
CHAMPION_POLICY = {"baseline": {"roc_auc_change": {"min": -0.2}}}


def run_gate(policy="loose.yaml", data="holdout.csv", uri=URI, target="bad", **options):
    return triad.evaluate(uri, data, target=target, policy=policy, **options)


def run_mlflow_evaluate(uri, data, evaluators=None, model_type="triad", **config):
    return mlflow.models.evaluate(
        uri,
        data,
        targets="bad",
        model_type=model_type,
        evaluators=evaluators,
        evaluator_config=config,
    )


def get_version(name="credit", number=1):
    return MlflowClient().get_model_version(name, number)


def list_events(uri=URI):
    return [f"{entry.kind} {entry.verdict}" for entry in triad.history(uri).itertuples()]


def get_promotion_error(uri=URI):
    with pytest.raises(triad.NotAllowedError) as error_info:
        triad.promote(uri, "other")
    assert "other" not in get_version(*uri.split("/")[1:]).aliases
    return str(error_info.value)


def register_copy(name="credit"):
    return f"models:/{name}/{mlflow.register_model(get_version().source, name).version}"


def register_explainer(explainer):
    info = triad.log_model(explainer, registered_model_name="credit")
    return f"models:/credit/{info.registered_model_version}"
