"""Policy checks: limits, warning levels, and samples that are too small or repeat rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import triad_mlflow as triad
from tests.evaluation.helpers import (
    HOLDOUT,
    STARTER_POLICY,
    compute_summary,
    get_credit_explainer,
    get_failed_checks,
    has_alert,
)
from tests.helpers import fit_kind
from tests.monitoring.helpers import TRAINING, YEAR
from triad_mlflow.core.overlap import DistinctRowSample, hash_rows
from triad_mlflow.evaluation.checks import run_checks
from triad_mlflow.reporting.ci_formats import render_junit, render_markdown

AUC_POLICY = {"limits": {"roc_auc": {"min": 0.5}}}
GOODS = HOLDOUT[HOLDOUT["bad"] == 0]
BADS = HOLDOUT[HOLDOUT["bad"] == 1]


def find_failed_limits(frame, policy, **options):
    summary = compute_summary(get_credit_explainer(), frame, policy=policy, **options)
    return {check["metric"]: check["limit"] for check in get_failed_checks(summary)}


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        ({"limits": {"roc_auc": {"min": 0}}}, {"target": None}),
        ({"limits": {"rmse": {"max": 9}}}, {}),
        ({"baseline": {"flipped_rate": {"max": 1}}}, {}),
        ({"segments": {"region": {"mass_D": {"max": 1}}}}, {"min_group_size": 5000}),
        ({"segments": {"region": {"mass_D_gap": {"max": 1}}}}, {"min_group_size": 1000}),
    ],
)
def test_check_uncomputable_metric_fails(explainers, holdout, policy, options):
    summary = compute_summary(explainers["gam"], holdout, policy=policy, **options)
    assert (summary["verdict"], summary["checks"][0]["value"]) == ("breached", None)


def test_feature_limit_named_feature_overrides_wildcard(explainers, holdout):
    policy = {"features": {"*": {"psi": {"max": 0.25}}, "Annual_Income": {"psi": {"max": 99}}}}
    summary = compute_summary(explainers["gam"], holdout.assign(annual_income=1e6), policy=policy)
    assert summary["verdict"] == "passed"
    assert summary["checks"][0]["metric"] == "reconciliation_error"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "warning"),
    [
        ({"max": 2000, "warn": 1499}, "should be at most 1499"),
        ({"min": 10, "warn": 1501}, "should be at least 1501"),
        ({"min": 10, "max": 2000, "warn": {"min": 1501}}, "should be at least 1501"),
        ({"max": 2000, "warn": 1500}, ""),
    ],
)
def test_check_beyond_warn_level_passes_with_warning(explainers, holdout, limit, warning):
    summary = compute_summary(explainers["gam"], holdout, policy={"limits": {"rows": limit}})
    assert (summary["verdict"], summary["checks"][0]["warning"]) == ("passed", warning)
    assert ("1 with a warning" in render_markdown(summary)) == bool(warning)
    assert ("Warning" in render_junit(summary)) == bool(warning)
    assert "<failure" not in render_junit(summary)


@pytest.mark.slow
def test_reconciliation_error_is_largest_gap_to_library_score(fits, holdout):
    exact = triad.TriadExplainer(fits["gam"])
    shifted = triad.TriadExplainer(fits["gam"])
    shifted.state.engine.intercept += 3e-7  # Too little for `explain` to raise.
    summary = compute_summary(shifted, holdout[:200], target=None, baseline=exact.state)
    assert summary["checks"][0]["value"] == pytest.approx(3e-7, rel=1e-6)
    change = summary["baseline"]["metrics"]["reconciliation_error_change"]
    assert change == pytest.approx(3e-7, rel=1e-6)


@pytest.mark.parametrize(("error", "passed"), [(1.86e-5, True), (1.88e-5, False)])
def test_reconciliation_limit_includes_rounding_and_has_three_digits(error, passed):
    summary = {
        "largest_score": 12.0,
        "model": {"rounding": 8.6704976208e-06},
        "metrics": {"reconciliation_error": error},
    }
    (check,) = run_checks(summary, None)
    assert (check.passed, check.limit) == (passed, "at most 1.87e-05")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pos_label", "orientation"), [(1, "lower_is_better"), (0, "higher_is_better")]
)
@pytest.mark.parametrize(("bad_weight", "expected"), [(1, []), (0.4, ["calibration_ratio"])])
def test_starter_policy_wrong_bad_rate_fails_calibration(
    portfolio, holdout, pos_label, orientation, bad_weight, expected
):
    X, y = portfolio
    weights = np.where(y, bad_weight, 1)
    fit = triad.fit_lgbm_gam(
        X, y, pos_label=pos_label, sample_weight=weights, n_bags=4, num_iterations=100
    )
    reasons = triad.ReasonPolicy(orientation, cutoff=abs(1 - pos_label - 0.3 * bad_weight))
    explainer = triad.TriadExplainer(fit, reasons=reasons)
    summary = compute_summary(explainer, holdout, policy=STARTER_POLICY)
    assert [check["metric"] for check in get_failed_checks(summary)] == expected


def test_starter_policy_few_outcomes_among_many_rows_fails(explainers, holdout):
    frame = holdout.assign(bad=holdout["bad"].mask(holdout.index >= 40))
    summary = compute_summary(explainers["gam"], frame, policy=STARTER_POLICY)
    assert "labelled_rows" in [check["metric"] for check in get_failed_checks(summary)]
    text = "Performance is measured on the 40 of 1,500 rows with an outcome."
    assert {"tone": "alert", "text": text, "section": "outcomes"} in summary["findings"]


def test_limit_too_small_sample_fails():
    assert find_failed_limits(HOLDOUT[:99], {"limits": {"mass_D": {"max": 0.9}}}) == {
        "mass_D": "at most 0.9; the test requires 100 rows"
    }
    assert "100 rows with an outcome" in find_failed_limits(HOLDOUT[:40], AUC_POLICY)["roc_auc"]
    few_bads = pd.concat([GOODS[:500], BADS[:19]])
    assert "20 rows of each outcome" in find_failed_limits(few_bads, AUC_POLICY)["roc_auc"]
    dominated = HOLDOUT.assign(w=np.where(np.arange(len(HOLDOUT)) < 40, 1e6, 1))
    assert "roc_auc" in find_failed_limits(dominated, AUC_POLICY, weight="w")


def test_limit_smallest_sufficient_sample_passes():
    assert not find_failed_limits(pd.concat([GOODS[:80], BADS[:20]]), AUC_POLICY)
    assert not find_failed_limits(HOLDOUT[:5], {"limits": {"rows": {"min": 1}}})


def test_group_limit_too_few_of_one_outcome_fails():
    frame = pd.concat([GOODS[:60], BADS[:2], GOODS[60:], BADS[2:]])
    frame["g"] = np.where(np.arange(len(frame)) < 62, "small", "large")
    policy = {"segments": {"g": {"roc_auc": {"min": 0.01}}}}
    assert "10 rows of each outcome in the group" in find_failed_limits(frame, policy)["roc_auc"]


@pytest.mark.parametrize(
    "frame",
    [pd.concat([HOLDOUT[:25]] * 10), HOLDOUT[:25].sample(250, replace=True, random_state=0)],
    ids=["concatenated", "resampled"],
)
def test_row_count_duplicated_rows_count_once(frame):
    policy = {"limits": {"labelled_rows": {"min": 200}}}
    summary = compute_summary(get_credit_explainer(), frame, policy=policy)
    assert (summary["verdict"], summary["metrics"]["labelled_rows"]) == ("breached", 25)
    assert has_alert(summary, "250 rows are copies of about 25")


@pytest.mark.slow
@pytest.mark.parametrize(
    "columns", [["hhi"], ["education", "region"], ["whrswk", "kidslt6", "kids618", "region"]]
)
def test_row_count_coincidentally_equal_rows_all_count(columns):
    explainer = triad.TriadExplainer(fit_kind("gam", TRAINING[columns], TRAINING["bad"], n_bags=2))
    for row_count in (150, 3000, 18_000):
        assert compute_summary(explainer, YEAR[:row_count])["metrics"]["labelled_rows"] == row_count


@pytest.mark.slow
@given(st.integers(0, 999), st.integers(1, 400), st.integers(1, 3000), st.integers(1, 12))
def test_repetition_factor_any_cardinality_is_detected(seed, cardinality, row_count, factor):
    values = np.random.default_rng(seed).zipf(1.3, row_count) % cardinality * 1.0
    sample = DistinctRowSample.from_hashes(hash_rows(np.tile(values, factor)[None], np.nan))
    is_detectable = len(set(values)) >= 20
    assert sample.find_repetition_factor() == (factor if is_detectable else 1)
