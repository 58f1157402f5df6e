"""Each period's metrics, checks and status, on real rows with injected faults."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import triad_mlflow as triad
from tests.evaluation.helpers import compute_summary, split_shuffled_indices
from tests.helpers import ROOT, assert_same, get_channel_matrix
from tests.monitoring.helpers import (
    DRAWS,
    FEATURES,
    MONTH,
    SHUFFLED_OUTCOMES,
    STARTER_POLICY,
    TRAINING,
    YEAR,
    build_config,
    build_result,
    get_regression_explainer,
    get_statuses,
    get_survey_explainer,
    run_monitor,
)
from triad_mlflow.evaluation.accumulator import merge_all
from triad_mlflow.monitoring.accumulators import accumulate_periods
from triad_mlflow.monitoring.periods import pool_periods
from triad_mlflow.reporting.html import render_monitor_report
from triad_mlflow.reporting.monitor_formatting import iter_run_notes

AUC_POLICY = {"limits": {"roc_auc": {"min": 0.7}}}
CORRUPTED = YEAR.assign(experience=YEAR["experience"] * 100)


@pytest.mark.slow
@pytest.mark.parametrize("fit", [triad.fit_lgbm_gam, triad.fit_lgbm], ids=["gam", "lgbm"])
def test_period_metrics_equal_gate_and_score_shift_adds_up(fit):
    explainer = get_survey_explainer(fit)
    frame = YEAR.assign(husby=YEAR["husby"].mask(DRAWS < 0.2))
    march = frame[MONTH == 3]
    result = run_monitor(frame[:4500], explainer=explainer, segments=["race"])
    period = result.periods.loc["2026-03"]
    gate = compute_summary(explainer, march, segments=["race"])
    assert_same({name: period[name] for name in gate["metrics"]}, gate["metrics"], 1e-9)
    rates = result.reasons.query("period == '2026-03'").set_index("factor")["cited_rate"]
    assert rates.to_dict() == {reason["factor"]: reason["cited_rate"] for reason in gate["reasons"]}
    groups = result.groups.query("period == '2026-03'").set_index("group")
    gate_groups = pd.DataFrame(gate["segments"][0]["groups"]).set_index("group")
    assert groups["adverse_rate"]["black"] == gate_groups["adverse_rate"]["black"]
    ratios = gate_groups["impact_ratio"].dropna().to_dict()
    assert groups["impact_ratio"].dropna().to_dict() == ratios != {}

    current = explainer.explain(march)
    training = explainer.explain(TRAINING)
    expected_shift = current.score.mean() - training.score.mean()
    assert period["score_shift"] == pytest.approx(expected_shift, abs=1e-12)
    shifts = result.features.query("period == '2026-03'").set_index("feature").loc[FEATURES]
    for channel in "IDM":
        expected = get_channel_matrix(current, channel).mean(axis=0) - get_channel_matrix(
            training, channel
        ).mean(axis=0)
        np.testing.assert_allclose(shifts[f"shift_{channel}"], expected, atol=1e-12)


def test_period_without_outcomes_has_expected_bad_rate_and_auc():
    period = run_monitor(YEAR[:1500], target=None, policy=STARTER_POLICY).periods.iloc[0]
    risk = get_survey_explainer().probability(YEAR[:1500])
    expected_auc = roc_auc_score(
        np.repeat([1, 0], 1500), np.tile(risk, 2), sample_weight=np.append(risk, 1 - risk)
    )
    assert period["expected_bad_rate"] == pytest.approx(risk.mean())
    assert period["expected_roc_auc"] == pytest.approx(expected_auc)
    assert (period["status"], period["maturity"], "roc_auc" in period) == ("not assessed", 0, False)


@pytest.mark.parametrize(("error_count", "status"), [(-1, "pass"), (1, "warn"), (3, "breach")])
def test_limit_breaches_only_beyond_sampling_error(error_count, status):
    rate = np.mean(get_survey_explainer().probability(YEAR[:1500]) >= 0.8)
    limit = {"max": float(rate - error_count * np.sqrt(rate * (1 - rate) / 1500))}
    result = run_monitor(YEAR[:1500], policy={"limits": {"adverse_rate": limit}})
    assert get_statuses(result) == [status]


@pytest.mark.slow
def test_intervals_of_small_periods_cover_population_metrics():
    population = run_monitor(YEAR.assign(day=YEAR["day"][0])).summary["periods"][0]["metrics"]
    days = pd.Timestamp("2026-01-01") + pd.to_timedelta(np.arange(18_000) // 400, "D")
    periods = run_monitor(YEAR.assign(day=days), unit="day").summary["periods"]
    names = periods[0]["ranges"].keys() - {"psi_max", "score_psi", "slope_D"}
    assert {"mass_D", "es_mean", "adverse_rate", "roc_auc", "calibration_ratio"} <= names
    for name in names:
        intervals = [period["ranges"][name] for period in periods]
        assert np.mean([low <= population[name] <= high for low, high in intervals]) > 0.84, name


def test_auc_limit_breaches_once_half_of_outcomes_are_known():
    outcomes = SHUFFLED_OUTCOMES.mask(np.where(MONTH == 1, 0.2, 0.7) > DRAWS)
    result = run_monitor(YEAR.assign(bad=outcomes)[MONTH <= 2], policy=AUC_POLICY)
    assert get_statuses(result) == ["breach", "warn"]
    assert result.periods["mature"].tolist() == [False, False]


@pytest.mark.slow
@pytest.mark.parametrize(("years_ago", "status"), [(0, "warn"), (1, "breach"), (4, "breach")])
def test_period_with_few_outcomes_matures_with_age(years_ago, status):
    frame = YEAR.assign(bad=SHUFFLED_OUTCOMES.mask(DRAWS > 0.45))[:1500]
    frame["day"] -= pd.DateOffset(years=years_ago)
    assert get_statuses(run_monitor(frame, policy=AUC_POLICY)) == [status]


@pytest.mark.slow
def test_unlabelled_declines_turn_error_rate_and_auc_failures_into_warnings():
    frame = YEAR[:1500].assign(side=np.where(DRAWS[:1500] < 0.5, "a", "b"))
    frame["bad"] = frame["bad"].mask(get_survey_explainer().probability(frame) >= 0.8)
    error_policy = {"segments": {"side": {"false_adverse_rate": {"max": 0.05}}}}
    auc_policy = {"limits": {"roc_auc": {"min": 0.85}}}
    gate = compute_summary(get_survey_explainer(), frame, policy=error_policy)
    assert gate["verdict"] == "breached"
    for policy in (error_policy, auc_policy):
        (period,) = run_monitor(frame, policy=policy).summary["periods"]
        assert (period["status"], period["mature"]) == ("warn", True)
        assert "declined rows have no outcome" in period["checks"][0]["warning"]
    assert not run_monitor(frame.assign(bad=1 - frame["bad"]), policy=auc_policy).passed


@pytest.mark.parametrize(
    "frame",
    [YEAR[:1500].assign(bad=0), YEAR.assign(bad=1 - YEAR["bad"])[:190]],
    ids=["no events", "small period"],
)
def test_degenerate_outcomes_still_breach(frame):
    assert not run_monitor(frame, policy=STARTER_POLICY).passed


@pytest.mark.slow
@pytest.mark.parametrize(
    "limits", [{"rmse": {"max": 30}}, {"mae": {"max": 30}}, {"calibration_ratio": {"min": 0.8}}]
)
def test_extreme_outlier_does_not_excuse_breach(limits):
    frame = YEAR.assign(bad=YEAR["whrswk"].mask(YEAR.index == 7, 999_999_999))[:1500]
    result = run_monitor(frame, explainer=get_regression_explainer(), policy={"limits": limits})
    assert not result.passed


@pytest.mark.slow
def test_format_1_model_fails_score_psi_and_estimates_channel_shifts():
    explainer = triad.load_model(ROOT / "tests/fixtures/format_1/gam")
    training = explainer.explain(triad.synthetic.make_credit_portfolio(600, 0)[0]).to_frame()
    frame = triad.synthetic.make_credit_portfolio(900, 3)[0].assign(day="2026-01-05")
    current = explainer.explain(frame).to_frame()
    result = run_monitor(frame, explainer=explainer, target=None, policy=STARTER_POLICY)
    checks = result.summary["periods"][0]["checks"]
    failures = [(check["metric"], check["value"]) for check in checks if not check["passed"]]
    assert ("score_psi", None) in failures
    period = result.periods.iloc[0]
    assert period["score_shift"] == pytest.approx(
        current["score"].mean() - training["score"].mean()
    )
    for channel in "DM":
        expected = current[channel].mean() - training[channel].mean()
        assert period[f"score_shift_{channel}"] == pytest.approx(expected, abs=0.01)
    assert "its split is estimated" in render_monitor_report(result.summary)


@pytest.mark.slow
def test_regression_is_monitored_in_target_units():
    frame = YEAR.assign(bad=YEAR["whrswk"] * np.where(MONTH == 2, 1.5, 1))[:4500]
    result = run_monitor(frame, explainer=get_regression_explainer(), segments=["race"])
    means = frame.groupby(MONTH[:4500])["bad"].mean()
    assert result.periods["observed_mean"].tolist() == pytest.approx(means.tolist())
    assert result.findings["text"].str.startswith("In February 2026, the model is miscal").any()
    assert "RMSE" in render_monitor_report(result.summary)


@pytest.mark.slow
@settings(max_examples=10)
@given(st.integers(0, 99), st.lists(st.integers(0, 1125), max_size=5))
def test_accumulate_periods_any_partition_and_order_gives_same_summary(seed, cuts):
    frame = YEAR.assign(day=YEAR["day"].dt.strftime("%d/%m/%Y"))[:4500:4]
    config = build_config(policy=STARTER_POLICY, segments=["race"])
    parts = []
    for indices in split_shuffled_indices(len(frame), seed, cuts):
        part = frame.iloc[indices]
        is_ambiguous = part["day"] < "13"  # These dates do not show the order of day and month.
        parts += [part[is_ambiguous], part[~is_ambiguous]]
    serialized = [pickle.dumps(accumulate_periods(config, [part])) for part in parts]
    accumulators = (
        accumulate_periods(config, [frame]),
        accumulate_periods(config, parts),
        merge_all(map(pickle.loads, serialized)),
    )
    expected, *actual = (
        build_result(config, accumulator).summary | {"evaluated_at": None}
        for accumulator in accumulators
    )
    assert_same(actual, [expected, expected], 1e-9)


@pytest.mark.slow
def test_accumulate_periods_buffered_rows_are_counted_once(monkeypatch):
    frame = YEAR.sample(frac=1, random_state=0)[:6000]
    expected = run_monitor(frame)
    monkeypatch.setattr("triad_mlflow.monitoring.accumulators.get_batch_size", lambda _: 300)
    actual = run_monitor(*(frame[start : start + 300] for start in range(0, 6000, 300)))
    pd.testing.assert_frame_equal(actual.periods, expected.periods)


def test_small_and_empty_periods_have_no_metrics():
    frame = pd.concat([YEAR[MONTH == 1], YEAR[MONTH == 3][:40], YEAR[MONTH == 4]])
    result = run_monitor(frame, policy=STARTER_POLICY)
    assert get_statuses(result) == ["pass", "absent", "thin", "pass"]
    columns = result.periods.loc["2026-03"].dropna().index.tolist()
    assert columns == ["start", "status", "rows", "mature", "run_id"]
    result = run_monitor(frame, policy={"limits": {"rows": {"min": 500}}})
    assert get_statuses(result) == ["pass", "breach", "breach", "pass"]


def test_monitor_under_100_rows_in_total_raises():
    with pytest.raises(
        ValueError, match=r"has 99 rows. They show no breach, but a pass requires 100"
    ):
        run_monitor(YEAR[:99], policy=STARTER_POLICY)


def test_small_periods_are_pooled_and_can_breach():
    small_periods = [CORRUPTED[month == MONTH][:95] for month in range(2, 13)]
    result = run_monitor(pd.concat([YEAR[:300], *small_periods]), policy=STARTER_POLICY)
    assert get_statuses(result) == ["pass"] + ["breach"] * 11
    assert result.periods["rows"].tolist() == [300] + [95] * 11
    assert result.periods["pooled_rows"].tolist()[1:] == [285] * 3 + [190] * 8
    assert result.findings["text"][0].startswith("From February 2026, “experience” is out of")
    clean = run_monitor(YEAR.groupby(MONTH).head(95), policy=STARTER_POLICY)
    assert set(get_statuses(clean)) <= {"pass", "warn"}


def test_single_small_period_can_breach_but_not_pass():
    assert run_monitor(CORRUPTED[:40], policy=STARTER_POLICY).status == "breach"
    result = run_monitor(YEAR[:1540], policy=STARTER_POLICY)
    assert get_statuses(result) == ["pass", "thin"]
    assert any("40 rows of 2026-02 are too few" in note for note in iter_run_notes(result.summary))


def test_period_under_five_rows_discloses_nothing():
    frame = pd.concat([YEAR[:1500], CORRUPTED[1500:1504]])
    period = run_monitor(frame, policy=STARTER_POLICY).summary["periods"][1]
    assert (period["metrics"], period["checks"]) == ({"rows": 4}, [])
    assert period["coverage"]["rows"]["signature"] is None


@given(st.dictionaries(st.integers(0, 40), st.integers(1, 160)))
def test_pool_periods_partitions_with_max_one_small_pool(row_counts):
    pools = pool_periods(row_counts)
    assert sorted(number for pool in pools for number in pool) == sorted(row_counts)
    assert sum(sum(map(row_counts.get, pool)) < 100 for pool in pools) <= 1
    assert all(row_counts[number] < 100 for pool in pools if len(pool) > 1 for number in pool)


@pytest.mark.slow
def test_reference_group_has_highest_approval_rate_at_any_size_and_must_exist():
    frame = YEAR.assign(side=np.where(YEAR["whrswk"] > 30, "a", "b"))[:4500]
    frame = frame[(MONTH[:4500] == 1) | (frame["side"] == "b") | (DRAWS[:4500] < 0.3)]
    limits = {"impact_ratio": {"min": 0.8}}
    policy = {"segments": {"side": limits}}
    first = run_monitor(frame[:1500], policy=policy)
    second = run_monitor(frame[1500:], policy=policy, after=first)
    assert set(second.groups["reference"]) == {"a"}
    assert get_statuses(second) == ["breach"] * 3
    with pytest.raises(ValueError, match="reference group 'c' is not in 'side'"):
        run_monitor(frame, policy={"segments": {"side": limits | {"reference": "c"}}})
    assert not run_monitor(frame.assign(side=None), policy=policy).passed


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.concat([YEAR[:500]] * 4), "rows of 2026-01 occur 4 times each"),
        (
            YEAR[:500].assign(day=["2036-01-01"] + ["2026-01-01"] * 499),
            "2036-01-01, which is in the",
        ),
        (
            YEAR[:500].assign(day=["2016-01-01"] + ["2026-01-01"] * 499),
            "2016-01-01, which is over a",
        ),
    ],
    ids=["loaded four times", "future date", "outlying date"],
)
def test_monitor_invalid_data_raises_with_cause(frame, message):
    with pytest.raises(ValueError, match=message):
        run_monitor(frame)
