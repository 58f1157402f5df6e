"""Rows for which a step mixes columns in a way that no reference row showed."""

import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from tests.helpers import POLICY
from tests.models import kinds
from tests.models.helpers import (
    X_TEST,
    ZERO_FILLED,
    assert_output_matches_source,
    build_explainer,
    build_pipeline_explainer,
    get_internal_model,
    reload_explainer,
)
from tests.models.kinds import IS_BAD, custom_steps

# Only the last row triggers `reset_seniority_if_amount_equals_assets`.
RULE_PROBES = ZERO_FILLED[:3].assign(
    Seniority=9, Amount=1000.0, Assets=[900, 1000, 1000], Time=[36, 12, 36]
)


def build_function_explainer(X, function, *steps):
    """Return a logistic pipeline that starts with `function` and `steps`, and its explainer."""
    model = make_pipeline(
        FunctionTransformer(function), *steps, StandardScaler(), kinds.make_logistic()
    )
    y = IS_BAD[X.index]
    return model, build_explainer(model.fit(X, y), X, y, reasons=POLICY)


@pytest.mark.slow
@pytest.mark.parametrize(("column", "value"), [("Job", "student"), ("Amount", 2e5)])
def test_explain_unseen_value_that_changes_other_column_raises(column, value, tmp_path):
    rule = custom_steps.reset_seniority_for_students_and_large_loans
    model, explainer = build_pipeline_explainer(
        FunctionTransformer(rule), kinds.make_scaling_preprocessor(), kinds.make_logistic()
    )
    loaded = reload_explainer(explainer, tmp_path, trusted_types=[rule])
    frame = X_TEST[:2].assign(Seniority=[0, 9])
    assert_output_matches_source(loaded, model, frame.assign(Job="pilot", Amount=9e4))
    with pytest.raises(ValueError, match=f"position 1.*'{column}'.*change 'Seniority'"):
        loaded.explain(frame.assign(**{column: value}))


def test_explain_unseen_combination_that_changes_other_column_raises():
    rule = custom_steps.reset_seniority_if_amount_equals_assets
    model, explainer = build_function_explainer(ZERO_FILLED, rule)
    explainer.explain(RULE_PROBES[:2])
    with pytest.raises(ValueError, match=r"position 2, .*'Assets'.* change 'Seniority'"):
        explainer.explain(RULE_PROBES)
    expected = model.predict_proba(RULE_PROBES)[:, 1]
    assert explainer.probability(RULE_PROBES) == pytest.approx(expected)


def test_explainer_combination_in_one_reference_row_creates_derived_feature(monkeypatch):
    # With this limit, the row is not among those that are traced first.
    monkeypatch.setattr("triad_mlflow.models.pipelines.tracing._SAMPLED_ROW_COUNT", 50)
    X = pd.concat([ZERO_FILLED[:-1], RULE_PROBES[2:]], ignore_index=True)
    _, explainer = build_function_explainer(X, custom_steps.reset_seniority_if_amount_equals_assets)
    (derived_feature,) = explainer.feature_names[X.shape[1] :]
    assert explainer.explain(RULE_PROBES).contributions[derived_feature].diff()[2] > 0.5


@pytest.mark.slow
def test_explain_probe_row_rejected_by_step_does_not_fail_real_rows():
    X = ZERO_FILLED.assign(
        Assets=ZERO_FILLED["Assets"].where(ZERO_FILLED["Income"] > 0, 0),
        Time=ZERO_FILLED["Time"].clip(12),
    )
    zero_income = X[X["Income"] == 0][:20]
    # Building scores each rejected probe separately, and a row without income causes many.
    X_ref = pd.concat([X[X["Income"] > 0], zero_income[:5]])
    model, explainer = build_function_explainer(
        X_ref, custom_steps.add_utilisation, SimpleImputer()
    )
    # The step raises for a probe that combines this synthetic Time with the Amount of 4500.
    get_internal_model(explainer).predictor.examples.x[X.columns.get_loc("Time")] = 6
    frame = pd.concat([zero_income, X[:1].assign(Amount=4500)])
    assert explainer.explain(frame).output == pytest.approx(model.predict_proba(frame)[:, 1])
