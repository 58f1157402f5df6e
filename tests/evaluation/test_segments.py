"""Fairness metrics, the reference group, and what a group's metrics must not disclose."""

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics as fairlearn_metrics
from scipy import stats
from statsmodels.stats.proportion import confint_proportions_2indep

from tests.evaluation.helpers import (
    HOLDOUT,
    X,
    compute_delong_interval,
    compute_summary,
    get_alerts,
    get_credit_explainer,
    has_finding,
)
from tests.helpers import get_channel_matrix
from tests.monitoring.helpers import YEAR, get_survey_explainer, run_monitor
from triad_mlflow.evaluation.policy import Policy

DRAWS = np.random.default_rng(0).random(len(HOLDOUT))
FOUR_FIFTHS = {"impact_ratio": {"min": 0.8}}


def summarize_credit(frame, **options):
    return compute_summary(get_credit_explainer(), frame, **options)


def find_declined_rows():
    return get_credit_explainer().probability(HOLDOUT) >= 0.3


def assign_age_bands(is_declined, draws):
    """The middle band is the largest; the young are declined most, and the old least."""
    is_old = draws < np.where(is_declined, 0.06, 0.3)
    is_young = draws > np.where(is_declined, 0.7, 0.85)
    return np.select([is_old, is_young], ["old", "young"], "middle")


def assert_disparity_matches_rows(record, explanation, in_group, in_reference):
    is_approved = ~explanation.decisions["adverse"]
    in_either = in_group | in_reference
    parity = fairlearn_metrics.demographic_parity_ratio(
        HOLDOUT["bad"][in_either], is_approved[in_either], sensitive_features=in_group[in_either]
    )
    assert min(record["impact_ratio"], 1 / record["impact_ratio"]) == pytest.approx(parity)
    interval = confint_proportions_2indep(
        is_approved[in_group].sum(),
        in_group.sum(),
        is_approved[in_reference].sum(),
        in_reference.sum(),
        compare="ratio",
        method="log-adjusted",
    )
    assert (record["impact_ratio_low"], record["impact_ratio_high"]) == pytest.approx(interval)
    score = explanation.score
    welch = stats.ttest_ind(score[in_group], score[in_reference], equal_var=False)
    assert record["score_gap_z"] == pytest.approx(welch.statistic)

    gaps = pd.DataFrame(index=list(X))
    for channel in "IDM":
        values = get_channel_matrix(explanation, channel)
        gaps[channel] = values[in_group].mean(axis=0) - values[in_reference].mean(axis=0)
        assert record[f"score_gap_{channel}"] == pytest.approx(gaps[channel].sum())
    drivers = pd.DataFrame(record["gap_by_feature"]).set_index("feature")
    assert list(drivers.index) == list(gaps.sum(axis=1).abs().nlargest(6).index)
    np.testing.assert_allclose(drivers[[*"IDM"]], gaps.loc[drivers.index], atol=1e-12)


@pytest.mark.parametrize(("reference_name", "reference"), [(None, "married"), ("Single", "single")])
def test_group_metrics_equal_fairlearn_and_statsmodels(reference_name, reference):
    explainer = get_credit_explainer("lgbm")
    limits = FOUR_FIFTHS | ({"reference": reference_name} if reference_name else {})
    summary = compute_summary(explainer, HOLDOUT, policy={"segments": {"marital": limits}})
    (segment,) = summary["segments"]
    explanation = explainer.explain(HOLDOUT)
    marital = HOLDOUT["marital"].fillna("none")
    expected = fairlearn_metrics.MetricFrame(
        metrics={
            "adverse_rate": fairlearn_metrics.selection_rate,
            "false_adverse_rate": fairlearn_metrics.false_positive_rate,
            "false_pass_rate": fairlearn_metrics.false_negative_rate,
            "rows": fairlearn_metrics.count,
        },
        y_true=HOLDOUT["bad"],
        y_pred=explanation.decisions["adverse"] * 1,
        sensitive_features=marital,
    ).by_group
    records = {group["group"]: group for group in segment["groups"]}
    assert (segment["reference"], segment["is_feature"]) == (reference, False)
    for name in ("married", "single", "separated"):
        record = records[name]
        mask = (marital == name).to_numpy()
        assert [record[key] for key in expected] == pytest.approx(expected.loc[name].tolist())
        auc = compute_delong_interval(HOLDOUT["bad"][mask].to_numpy(), explanation.output[mask])
        assert [record[f"roc_auc{suffix}"] for suffix in ("", "_low", "_high")] == auc
        if name != reference:
            assert_disparity_matches_rows(
                record, explanation, mask, (marital == reference).to_numpy()
            )
    assert f"marital = {reference}" not in [check["subject"] for check in summary["checks"]]
    alerts = get_alerts(summary)
    assert any(text.startswith("By “marital”") and "impact ratio" in text for text in alerts)


def test_groups_match_their_rows_and_small_groups_are_pooled(explainers, holdout):
    explainer = explainers["gam"]
    holdout.loc[:4, "region"] = "hamlet"
    holdout.loc[5:30, "region"] = "village"
    holdout.loc[31:60, "region"] = " NORTH"
    (segment,) = compute_summary(explainer, holdout, segments=["REGION"])["segments"]
    groups = {group["group"].lower(): group for group in segment["groups"]}
    assert set(groups) == {"north", "south", "east", "west", "(small groups)"}
    assert (groups["(small groups)"]["rows"], segment["suppressed_groups"]) == (31, 2)
    expected = compute_summary(explainer, holdout[holdout["region"] == "east"])["metrics"]
    for name in ("mass_D", "adverse_rate", "group_b_rate"):
        assert groups["east"][name] == pytest.approx(expected[name])


def test_segment_too_many_groups_raises(explainers, holdout):
    with pytest.raises(ValueError, match="'annual_income' has more than 500 groups"):
        compute_summary(explainers["gam"], holdout, segments=["annual_income"])


def test_proxy_analysis_lists_associated_features_but_not_noise():
    frame = HOLDOUT.assign(owner=HOLDOUT["Home"] == "owner", coin=HOLDOUT.index % 2)
    summary = summarize_credit(frame, segments=["owner", "coin", "job"])
    housing, coin, job = summary["segments"]
    assert housing["predictors"][0] == {"feature": "Home", "v": pytest.approx(1, abs=0.01)}
    (actual,) = (proxy["v"] for proxy in housing["predictors"] if proxy["feature"] == "Job")
    table = pd.crosstab(frame["owner"], frame["Job"].fillna("none"))
    assert actual == pytest.approx(stats.contingency.association(table), abs=0.01)
    assert (coin["predictors"], job["is_feature"]) == ([], True)
    assert not has_finding(summary, "“coin”")


def test_reference_default_has_highest_approval_rate():
    is_declined = find_declined_rows()
    sex = np.where(np.where(is_declined, 0.97, 0.6) > DRAWS, "women", "men")
    approval_rates = {name: 1 - is_declined[sex == name].mean() for name in ("women", "men")}
    assert (sex == "women").mean() > 0.5
    summary = summarize_credit(HOLDOUT.assign(sex=sex), policy={"segments": {"sex": FOUR_FIFTHS}})
    check = summary["checks"][0]
    assert (summary["verdict"], check["subject"]) == ("breached", "sex = women")
    assert check["value"] == pytest.approx(approval_rates["women"] / approval_rates["men"])


def test_reference_group_under_min_group_size_is_not_selected():
    names = np.where(DRAWS < 0.5, "a", "b").astype(object)
    names[np.flatnonzero(~find_declined_rows())[:20]] = "all approved"
    summary = summarize_credit(HOLDOUT.assign(g=names), policy={"segments": {"g": FOUR_FIFTHS}})
    assert summary["verdict"] == "passed"
    assert summary["segments"][0]["reference"] in ("a", "b")


@pytest.mark.parametrize("reference", ["widow", "nobody"])
def test_reference_too_small_or_unknown_fails_check(reference):
    limits = {"reference": reference, "impact_ratio": {"min": 0}}
    policy = Policy.from_source({"segments": {"marital": limits}})
    summary = summarize_credit(HOLDOUT, policy=policy, min_group_size=60)
    assert (summary["verdict"], summary["checks"][0]["value"]) == ("breached", None)


@pytest.mark.slow
@pytest.mark.parametrize("reference", [None, "young"])
def test_disparity_alert_names_disadvantaged_group_and_approval_rates(reference):
    is_declined = find_declined_rows()
    bands = assign_age_bands(is_declined, DRAWS)
    young, old = (1 - is_declined[bands == name].mean() for name in ("young", "old"))
    limits = FOUR_FIFTHS | ({"reference": reference} if reference else {})
    frame = HOLDOUT.assign(**{"age band": bands})
    summary = summarize_credit(frame, policy={"segments": {"age band": limits}})
    expected = (
        f"By “age band”, “young” is approved at {young:.1%}, against {old:.1%} for “old” "
        f"(adverse impact ratio {young / old:.2f}, "
    )
    assert any(text.startswith(expected) for text in get_alerts(summary))


def test_disparity_finding_in_monitor_names_disadvantaged_group():
    frame = YEAR[:1500]
    bands = assign_age_bands(get_survey_explainer().probability(frame) >= 0.8, DRAWS[:1500])
    texts = run_monitor(frame.assign(band=bands), segments=["band"]).findings["text"]
    assert texts.str.contains("“young” is approved at .* for “old”").any()


@pytest.mark.slow
def test_findings_group_with_lower_auc_is_reported(explainers, holdout):
    frame = holdout.assign(group=np.where(holdout.index % 2, "a", "b"))
    summary = compute_summary(explainers["gam"], frame, segments=["group"])
    assert not has_finding(summary, "worse: AUC")
    frame.loc[::2, "bad"] = frame.loc[::2, "bad"].sample(frac=1, random_state=0).to_numpy()
    summary = compute_summary(explainers["gam"], frame, segments=["group"])
    assert has_finding(summary, "ranks “b” worse: AUC is 0.")


@pytest.mark.slow
def test_impact_ratio_hidden_group_fails_only_if_significant(explainers, holdout):
    def summarize_groups(names):
        policy = {"segments": {"group": FOUR_FIFTHS}}
        frame = holdout.assign(group=names)
        return compute_summary(explainers["gam"], frame, target=None, policy=policy)

    halves = pd.Series(np.where(holdout.index % 2, "a", "b"))
    declined_indices = np.flatnonzero(explainers["gam"].predict(holdout) == 1)
    summary = summarize_groups(halves.mask(halves.index.isin(declined_indices[:20]), "secret"))
    assert summary["verdict"] == "breached"
    assert "too small to show" in summary["checks"][0]["subject"]
    assert "secret" not in str(summary)
    # Among many small groups, some have a low approval rate by chance.
    many_groups = halves.mask(halves.index < 900, pd.Series(halves.index // 10).astype(str))
    assert summarize_groups(many_groups)["verdict"] == "passed"


def test_group_of_one_row_is_absorbed_with_warning():
    frame = HOLDOUT.assign(group=["single", *["few"] * 99, *["many"] * (len(HOLDOUT) - 100)])
    summary = summarize_credit(frame, policy={"segments": {"group": {"roc_auc": {"min": 0.5}}}})
    groups = summary["segments"][0]["groups"]
    assert [group["labelled_rows"] for group in groups] == [len(HOLDOUT) - 99, 99]
    assert summary["checks"][0]["warning"] == "1 group is too small to be assessed separately"


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(959, 40, 1), (957, 40, 3), (999, 0, 1)])
def test_hidden_group_cannot_be_recovered_by_subtraction(sizes):
    frame = HOLDOUT[:1000].assign(g=np.repeat(["A", "B", "C"], sizes))
    policy = {"segments": {"g": {"calibration_ratio": {"min": 0.99, "max": 1.01}}}}
    summary = summarize_credit(frame, policy=policy)
    (segment,) = summary["segments"]
    groups = pd.DataFrame(segment["groups"])
    assert groups["rows"].sum() == groups["labelled_rows"].sum() == 1000
    assert groups["adverse_rows"].sum() == summary["adverse_rows"]
    assert groups["observed"] @ groups["rows"] == pytest.approx(frame["bad"].sum())
    assert (segment["absorbing_groups"], segment["small_impact_ratio_high"]) == (["A"], None)
    ratios = dict(zip("g = " + groups["group"], groups["calibration_ratio"], strict=True))
    for check in summary["checks"]:
        if check["scope"] == "segment":
            assert check["value"] == ratios[check["subject"].partition(" (")[0]]


def test_few_outcomes_of_reported_group_cannot_be_recovered_by_subtraction():
    frame = HOLDOUT[:1000].assign(g=np.repeat(["A", "B"], [900, 100]))
    frame["bad"] = frame["bad"].mask(np.arange(1000) > 901)
    large, small = summarize_credit(frame, segments=["g"])["segments"][0]["groups"]
    assert "observed" not in small
    assert large["observed"] == pytest.approx(frame["bad"].mean())
