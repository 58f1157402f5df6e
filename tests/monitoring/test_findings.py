"""The monitor's findings, on real rows with injected faults."""

import numpy as np
import pytest

import triad_mlflow as triad
from tests.monitoring.helpers import (
    DRAWS,
    FEATURES,
    MONTH,
    STARTER_POLICY,
    TRAINING,
    YEAR,
    get_statuses,
    get_survey_explainer,
    run_monitor,
)

BOTH_MODES = pytest.mark.parametrize(
    "fit", [triad.fit_lgbm_gam, triad.fit_lgbm], ids=["gam", "lgbm"]
)
ONE_PERIOD = YEAR[:3000].assign(day="2026-01-01")


def collect_texts(frame, **options):
    return run_monitor(frame, **options).findings["text"].tolist()


def get_feature_finding(result):
    (finding,) = result.findings.dropna(subset="feature").to_dict("records")
    return finding


@pytest.mark.slow
@BOTH_MODES
def test_twelve_clean_periods_have_no_finding_or_breach(fit):
    result = run_monitor(YEAR, explainer=get_survey_explainer(fit), policy=STARTER_POLICY)
    assert result.periods["rows"].tolist() == [1500] * 12
    assert set(get_statuses(result)) <= {"pass", "warn"}
    assert get_statuses(result).count("warn") <= 1
    assert (result.verdict, len(result.findings)) == ("passed", 0)


@pytest.mark.slow
@BOTH_MODES
@pytest.mark.parametrize(
    ("feature", "change", "channel", "text"),
    [
        ("experience", lambda values: values * 12, "D", "is out of range in"),
        ("husby", lambda values: values * np.nan, "M", "is missing in 100% of rows"),
        ("whrswk", lambda values: values.mask(DRAWS < 0.5), "D", "is missing in 5"),
        (
            "education",
            lambda values: values.mask(DRAWS < 0.3, "online"),
            "D",
            "has a new category in 3",
        ),
    ],
    ids=["units", "missing", "missing for the first time", "category"],
)
def test_sudden_fault_finding_has_period_feature_and_channel(fit, feature, change, channel, text):
    frame = YEAR.assign(**{feature: YEAR[feature].mask(MONTH >= 9, change(YEAR[feature]))})
    result = run_monitor(frame, explainer=get_survey_explainer(fit), policy=STARTER_POLICY)
    finding = get_feature_finding(result)
    assert (finding["period"], finding["feature"], finding["channel"]) == (
        "2026-09",
        feature,
        channel,
    )
    assert finding["text"].startswith(f"From September 2026, “{feature}” {text}")
    assert (result.periods["status"] == "breach").tolist() == [False] * 8 + [True] * 4


@pytest.mark.slow
@BOTH_MODES
def test_gradual_shift_is_reported_before_psi_breaches(fit):
    hours = YEAR["whrswk"].mask(DRAWS < 0.03 * (MONTH - 4), 0)
    result = run_monitor(YEAR.assign(whrswk=hours), explainer=get_survey_explainer(fit))
    finding = get_feature_finding(result)
    assert (finding["feature"], finding["channel"], finding["ongoing"]) == ("whrswk", "I", True)
    assert "is lower than in training" in finding["text"]
    assert "2026-05" <= finding["period"] <= "2026-09"
    assert result.periods["psi_max"][finding["period"]] < 0.15


@pytest.mark.slow
def test_outcome_change_without_drift_breaches_and_names_no_feature():
    frame = YEAR.assign(bad=YEAR["bad"].mask((MONTH >= 10) & (DRAWS < 0.5), 0))
    result = run_monitor(frame, policy=STARTER_POLICY)
    assert (result.periods["status"] == "breach").tolist() == [False] * 9 + [True] * 3
    assert result.findings["feature"].isna().all()
    assert set(result.findings["period"]) == {"2026-10"}
    assert result.findings["text"].str.contains("miscalibrated.*No input has drifted").any()


@pytest.mark.slow
def test_early_bad_outcomes_warn_and_are_reported_as_too_early():
    is_pending = (MONTH == 11) & (YEAR["bad"] == 0) & (DRAWS < 0.97) | (MONTH == 12)
    result = run_monitor(YEAR.assign(bad=YEAR["bad"].mask(is_pending)), policy=STARTER_POLICY)
    assert get_statuses(result)[-2:] == ["warn", "not assessed"]
    assert result.periods["mature"].tolist()[-2:] == [False, False]
    texts = result.findings["text"]
    assert set(texts.str.contains(r"In November.*Only \d+% of approved rows.*too early")) == {True}
    assert not texts.str.contains("is miscalibrated").any()


def test_feature_finding_names_every_change():
    is_missing = DRAWS[:3000] < 0.15
    halved = (ONE_PERIOD["whrswk"] / 2).mask(is_missing)
    expected = "(0% in training), and is otherwise lower than in training. In total it raises"
    assert expected in collect_texts(ONE_PERIOD.assign(whrswk=halved))[0]

    extreme = ONE_PERIOD["whrswk"].mask(DRAWS[:3000] > 0.8, 500).mask(is_missing)
    texts = collect_texts(ONE_PERIOD.assign(whrswk=extreme))
    (text,) = (text for text in texts if "“whrswk” is" in text)
    assert f"is missing in {is_missing.mean():.0%}" in text
    assert f"is out of range in {np.mean(extreme == 500):.0%} of rows. In total" in text


@pytest.mark.slow
def test_feature_finding_nan_instead_of_missing_code_is_named():
    coded = TRAINING.fillna({"husby": -9})
    fit = triad.fit_lgbm_gam(coded[FEATURES], coded["bad"], n_bags=2, num_iterations=100)
    explainer = triad.TriadExplainer(fit, missing_codes={"husby": [-9]})
    text = collect_texts(ONE_PERIOD, explainer=explainer)[0]
    assert "a kind of missing value that is not in the training data" in text


def test_episodes_other_group_or_direction_are_separate():
    frame = YEAR[:3000]
    is_january = MONTH[:3000] == 1
    minority_area = np.where((frame["whrswk"] == 0) == is_january, 2, 3)
    area = np.where(DRAWS[:3000] < 0.6, 1, minority_area)
    bad = frame["bad"].mask(DRAWS[-3000:] < 0.6, is_january * 1)
    texts = collect_texts(frame.assign(area=area, bad=bad), segments=["area"])
    assert all(text.startswith(("In January", "In February")) for text in texts)
    assert sum("is miscalibrated: it" in text for text in texts) == 2
