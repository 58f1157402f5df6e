"""The summary's metrics, cases and findings, against independent computations."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp
from sklearn.metrics import brier_score_loss, roc_auc_score

import triad_mlflow as triad
from tests.evaluation.helpers import compute_summary, has_alert, has_finding, run_evaluation
from tests.helpers import assert_same, fit_kind, get_channel_matrix
from triad_mlflow.evaluation.summary_types import GateSummary


def test_summary_keys_equal_declared_type(explainers, holdout):
    assert compute_summary(explainers["gam"], holdout).keys() == GateSummary.__required_keys__


def test_attach_audit_details_leaves_original_summary_unchanged(explainers, holdout):
    original = run_evaluation(explainers["gam"], holdout)
    extended = original.attach_audit_details(data_name="d", unresolved_breaches=[], sign_offs=[])
    summary = extended.attach_run(run_id="r", url=None, actor="Ann").summary
    assert (summary["data"]["name"], summary["run"]["id"], summary["sign_offs"]) == ("d", "r", [])
    assert original.summary["data"]["name"] is original.summary["run"] is None


def test_metrics_equal_independent_computations(explainer, holdout):
    summary = compute_summary(explainer, holdout)
    explanation = explainer.explain(holdout)
    served = explanation.to_frame(stability=True)
    declines = served[served["adverse"]]
    y = holdout["bad"]
    reasons = pd.DataFrame(served["reasons"].explode().dropna().tolist())
    mass = {channel: np.abs(get_channel_matrix(explanation, channel)).sum() for channel in "IDM"}
    expected = {
        **{f"mass_{channel}": value / sum(mass.values()) for channel, value in mass.items()},
        "kr_mean": served["KR"].mean(),
        "kr_p05": served["KR"].quantile(0.05),
        "es_mean": served["ES"].mean(),
        "oov_rate": (served["n_oov"] > 0).mean(),
        "adverse_rate": served["adverse"].mean(),
        "fragile_rate": declines["flip_chance"].mean(),
        "combination_rate": (served["n_combinations"] > 0).mean(),
        "guess_decided_rate": declines["guess_decided"].mean(),
        "group_b_rate": (reasons["group"] == "B").mean(),
        "reason_stability": reasons["stability"].mean(),
        "roc_auc": roc_auc_score(y, served["score"]),
        "brier": brier_score_loss(y, served["probability"]),
        "ks": ks_2samp(served["score"][y == 1], served["score"][y == 0]).statistic,
    }
    assert_same({name: summary["metrics"][name] for name in expected}, expected)
    cited_counts = {reason["factor"]: reason["cited"] for reason in summary["reasons"]}
    assert cited_counts == reasons["feature"].value_counts().to_dict()


@pytest.mark.slow
def test_cases_are_the_typical_and_extreme_rows(explainer, holdout):
    cases = compute_summary(explainer, holdout)["cases"]
    positions = {case["kind"]: case["position"] for case in cases}
    explanation = explainer.explain(holdout)
    score = explanation.score
    assert (
        positions["most_guessed"]
        == np.abs(get_channel_matrix(explanation, "D")).sum(axis=1).argmax()
    )
    missingness = np.abs(get_channel_matrix(explanation, "M")).sum(
        axis=1
    )  # Several rows may have the maximum.
    assert missingness[positions["most_missing"]] == missingness.max()
    assert positions["closest_to_cutoff"] == np.abs(score - np.log(0.3 / 0.7)).argmin()
    assert abs(score[positions["typical"]] - np.median(score)) < 0.2


def test_needs_review_rate_missing_wording_breaches_with_finding(explainers, holdout):
    factors = {name: {"either": name} for name in explainers["gam"].feature_names}
    factors["bureau_score"] = {"low": "Low", "high": "High"}
    with pytest.warns(UserWarning, match="bureau_score"):
        explainer = explainers["gam"].with_codebook({"version": 1, "factors": factors})
    needs_review = explainer.explain(holdout).to_frame().query("adverse")["needs_review"]
    policy = {"limits": {"needs_review_rate": {"max": 0}}}
    summary = compute_summary(explainer, holdout, policy=policy)
    assert summary["metrics"]["needs_review_rate"] == needs_review.mean() > 0
    assert summary["verdict"] == "breached"
    prefix = f"{needs_review.sum()} reasons have no wording"
    assert any(finding["text"].startswith(prefix) for finding in summary["findings"])


@pytest.mark.slow
def test_uncertainty_causes_and_decline_bands_match_rows(explainer, holdout):
    summary = compute_summary(explainer, holdout)
    explanation = explainer.explain(holdout)
    channels = explanation.channels
    sums = channels["D"].abs().groupby(channels["cause"], observed=False).sum()
    fractions = {record["cause"]: record["share"] for record in summary["causes"]}
    assert_same(fractions, (sums / sums.sum()).to_dict())

    declines = explanation.to_frame().assign(bad=holdout["bad"]).query("adverse")
    assert sum(band["rows"] for band in summary["fragile_declines"]) == len(declines)
    for band in summary["fragile_declines"]:
        selected = declines[declines["flip_chance"].between(band["from"], band["to"])]
        assert_same(
            [band["rows"], band["predicted"], band["observed"]],
            [len(selected), selected["probability"].mean(), selected["bad"].mean()],
        )


@pytest.mark.slow
def test_combinations_rows_excluded_from_training_raise_alert(portfolio, holdout):
    X, y = portfolio
    max_score = X["bureau_score"].quantile(0.35)
    min_debt = X["debt_to_income"].quantile(0.65)

    def is_approved(frame):
        return ~((frame["bureau_score"] < max_score) & (frame["debt_to_income"] > min_debt))

    explainer = triad.TriadExplainer(fit_kind("gam", X[is_approved(X)], y[is_approved(X)]))
    summary = compute_summary(explainer, holdout)
    top = summary["combinations"]["most_met"][0]
    assert {top["feature"], top["other"]} == {"bureau_score", "debt_to_income"}
    assert has_alert(summary, "combination")
    assert not has_finding(compute_summary(explainer, holdout[is_approved(holdout)]), "combination")


def test_findings_reordered_training_rows_are_reported(explainers, portfolio):
    X, y = portfolio
    assert has_finding(
        compute_summary(explainers["gam"], X.assign(bad=y)[::-1]), "own training rows"
    )


def test_summary_partly_labelled_data_counts_both(explainers, holdout):
    frame = holdout.assign(bad=holdout["bad"].mask(holdout.index < 500))
    summary = compute_summary(explainers["gam"], frame)
    assert (summary["rows"], summary["outcomes"]["rows"]) == (1500, 1000)
    assert summary["data"]["is_training_data"] is False


@pytest.mark.slow
def test_findings_few_training_events_are_reported(explainers, portfolio, holdout):
    X, y = (part[:300] for part in portfolio)
    summary = compute_summary(triad.TriadExplainer(fit_kind("gam", X, y)), holdout, target=None)
    assert has_finding(summary, f"only {y.sum()} rows of the rarer")
    assert not has_finding(compute_summary(explainers["gam"], holdout, target=None), "of the rarer")
