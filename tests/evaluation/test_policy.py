"""Parsing and validating policies, and the other YAML documents."""

import pytest
import yaml

from triad_mlflow.evaluation.config import EvaluationConfig, ModelCard
from triad_mlflow.evaluation.metric_registry import list_metric_names
from triad_mlflow.evaluation.policy import Policy
from triad_mlflow.reasons.codebook import CodeBook, Factor

LIMIT = {"min": 0, "max": 0.9, "warn": {"min": 0.1, "max": 0.8}}
POLICY = {
    "name": "retail",
    "approvals": 2,
    "trust_holdout": True,
    "limits": dict.fromkeys(list_metric_names("overall"), LIMIT),
    "features": {
        "*": dict.fromkeys(list_metric_names("feature"), LIMIT),
        "age": {"psi": {"max": 1, "warn": 0.1}},
    },
    "segments": {
        "region": {"reference": "north"} | dict.fromkeys(list_metric_names("segment"), LIMIT)
    },
    "baseline": dict.fromkeys(list_metric_names("baseline"), LIMIT),
}
WORDING = {"code": "010", "text": "Some words"}
SUBTYPES = ("either", "insufficient_density", "unstable", "insufficient_missing")
FACTORS = {
    "sided": {"high": WORDING, "low": "Too few", "always_cite": True, "features": ["a", "b"]},
    "plain": WORDING | {"derogatory": WORDING, "missing_codes": {"-9": WORDING}},
    "subtypes": dict.fromkeys(SUBTYPES, WORDING),
}
CARD = {"intended_use": "Loans", "owner": "Risk", "limitations": ["None"], "data_period": "2026"}


def test_document_fields_equal_stored_keys():
    assert POLICY.keys() == Policy.model_fields.keys() - {"references"}
    assert {key for factor in FACTORS.values() for key in factor} == Factor.model_fields.keys()
    assert CARD.keys() == ModelCard.model_fields.keys()


@pytest.mark.parametrize(
    ("parse", "content"),
    [
        (Policy.from_source, POLICY),
        (CodeBook.from_source, {"version": "1.10", "factors": FACTORS}),
        (ModelCard.from_source, CARD),
    ],
    ids=["policy", "code book", "card"],
)
def test_document_from_yaml_file_equals_from_mapping(parse, content, tmp_path):
    path = tmp_path / "document.yaml"
    path.write_text(yaml.safe_dump(content))
    assert parse(path).model_dump() == parse(content).model_dump()


def test_policy_digest_survives_round_trip_through_content():
    policy = Policy.from_source(POLICY)
    assert Policy.from_source(policy.content).digest == policy.digest


@pytest.mark.parametrize(("text", "expected"), [("true", True), ("False", False), ("no", False)])
def test_trust_holdout_from_file_is_boolean(text, expected, tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text(f"trust_holdout: {text}\nlimits: {{roc_auc: {{min: 0.7}}}}")
    assert Policy.from_source(path).trust_holdout is expected


@pytest.mark.parametrize(
    "text",
    [
        "limits: {mass_D: {max: 35}}",
        "limits: {brier: {min: 0.1, max: 20}}",
        "limits: {roc_auc: {min: -70}}",
        "features: {age: {missing_rate_change: {min: -10, max: 0.1}}}",
        "segments: {region: {adverse_rate_gap: {max: 5}}}",
        "baseline: {roc_auc_change: {min: -2}}",
        "baseline: {flipped_rate: {max: 10}}",
    ],
)
def test_policy_bound_outside_metric_range_raises(text):
    with pytest.raises(ValueError, match=r"can never fail.*as a fraction"):
        Policy.from_source(yaml.safe_load(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("limit: {mass_D: {max: 1}}", "limit: unknown key"),
        ("limits: {mass_d: {max: 1}}", "Did you mean 'mass_"),
        ("limits: {mass_D: {maximum: 1}}", "maximum: unknown key"),
        ("limits: {mass_D: {}}", "needs min or max"),
        ("limits: {mass_D: {max: nan}}", "finite"),
        ("limits: {mass_D: {max: 35%}}", "valid number"),
        ("limits: {mass_D: {max: 1}}\nlimits: {ks: {min: 0}}", "'limits' is repeated"),
        ("baseline: {roc_auc: {min: 0}}", "Did you mean 'roc_auc_change'"),
        ("features: {incom: {psi: {max: 1}}}", "'incom', which is not a feature"),
        ("limits: {}", "no limit"),
        ("", "keys and values"),
    ],
)
def test_policy_invalid_file_raises(explainers, tmp_path, text, message):
    path = tmp_path / "policy.yaml"
    path.write_text(text)
    with pytest.raises(ValueError, match=message):
        EvaluationConfig(explainers["gam"].state, "m", policy=Policy.from_source(path))


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"max": 1, "warn": 2}, "could never warn"),
        ({"min": 0, "max": 2, "warn": 1}, "its own min or max"),
    ],
)
def test_policy_unusable_warn_level_raises(limit, message):
    with pytest.raises(ValueError, match=message):
        Policy.from_source({"limits": {"rows": limit}})
