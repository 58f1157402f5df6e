"""Discrimination and calibration on real data, against other libraries."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from statsmodels.stats.proportion import proportion_confint

import triad_mlflow as triad
from tests.evaluation.helpers import (
    HOLDOUT,
    X,
    Y,
    compute_delong_interval,
    compute_summary,
    get_alerts,
    get_credit_explainer,
    has_alert,
)
from tests.helpers import fit_kind
from tests.models import kinds


def test_auc_and_ks_tied_scores_equal_references(explainers, holdout):
    frame = holdout.iloc[np.arange(600) % 7].assign(bad=holdout["bad"][:600].to_numpy())
    y = frame["bad"]
    score = explainers["gam"].explain(frame).score
    metrics = compute_summary(explainers["gam"], frame)["metrics"]
    assert metrics["roc_auc"] == pytest.approx(roc_auc_score(y, score))
    assert metrics["ks"] == pytest.approx(stats.ks_2samp(score[y == 1], score[y == 0]).statistic)


@pytest.mark.parametrize("predicts_good", [False, True])
def test_outcomes_either_orientation_describe_adverse_class(predicts_good):
    explainer = get_credit_explainer(predicts_good=predicts_good)
    bad = HOLDOUT["bad"].to_numpy()
    summary = compute_summary(explainer, HOLDOUT.assign(bad=1 - bad if predicts_good else bad))
    outcomes = summary["outcomes"]
    risk = np.abs(predicts_good - explainer.probability(HOLDOUT))
    for record, mask in [
        (outcomes["overall"], risk >= 0),
        (outcomes["by_decision"]["adverse"], risk >= 0.3),
        (outcomes["by_decision"]["pass"], risk < 0.3),
        (outcomes["calibration"][-1], pd.qcut(risk, 10, labels=False) == 9),
    ]:
        row_count = mask.sum()
        event_count = bad[mask].sum()
        interval = proportion_confint(event_count, row_count, method="wilson")
        expected = [row_count, event_count, risk[mask].mean(), event_count / row_count, *interval]
        keys = ("rows", "events", "predicted", "observed", "low", "high")
        assert [record[key] for key in keys] == pytest.approx(expected)
    assert list(outcomes["auc"].values()) == compute_delong_interval(bad, risk)
    training_auc = roc_auc_score(Y, np.abs(predicts_good - explainer.probability(X)))
    assert summary["model"]["training_fit"] == pytest.approx(training_auc)
    assert not has_alert(summary, "miscalibrated")


@pytest.mark.slow
def test_miscalibration_without_policy_is_first_alert():
    pipeline = make_pipeline(
        kinds.make_scaling_preprocessor(), kinds.make_logistic(class_weight="balanced")
    ).fit(X, Y)
    explainer = triad.TriadExplainer(pipeline, X_ref=X, y_ref=Y, n_bags=2)
    predicted = pipeline.predict_proba(HOLDOUT)[:, 1].mean()
    expected = f"{predicted:.1%} where {HOLDOUT['bad'].mean():.1%}"
    assert expected in get_alerts(compute_summary(explainer, HOLDOUT))[0]


def test_miscalibration_that_cancels_overall_is_reported_by_band():
    shuffled = HOLDOUT.assign(bad=HOLDOUT["bad"].to_numpy()[::-1])
    assert has_alert(compute_summary(get_credit_explainer(), shuffled), "score bands")


def test_outcomes_regression_has_interval_and_miscalibration_alert():
    explainer = triad.TriadExplainer(fit_kind("gam", X, kinds.PRICE[:2000], objective="regression"))
    price = kinds.PRICE[2000:]
    summary = compute_summary(explainer, HOLDOUT.assign(bad=price))
    overall = summary["outcomes"]["overall"]
    expected = stats.ttest_1samp(price, 0).confidence_interval()
    assert (overall["low"], overall["high"]) == pytest.approx(expected)
    assert not has_alert(summary, "miscalibrated")
    assert has_alert(compute_summary(explainer, HOLDOUT.assign(bad=price * 1.3)), "miscalibrated")


def test_bands_tiny_sample_are_pooled_to_five_rows():
    summary = compute_summary(get_credit_explainer(), HOLDOUT[:12])
    score_bands = summary["outcomes"]["calibration"]
    bands = [*score_bands, *summary["outcomes"]["by_kr"], *summary["fragile_declines"]]
    assert min(band["rows"] for band in bands) >= 5
    assert sum(band["rows"] for band in score_bands) == 12


@pytest.mark.slow
def test_miscalibration_group_without_claims_raises_no_alert():
    random = np.random.default_rng(0)
    claims = random.poisson(0.05, len(kinds.CREDIT_FEATURES)) * random.lognormal(
        7, 1, len(kinds.CREDIT_FEATURES)
    )
    fit = triad.fit_lgbm_gam(X, claims[:2000], objective="tweedie", n_bags=2, num_iterations=3)
    frame = HOLDOUT.assign(bad=claims[2000:], branch=np.arange(len(HOLDOUT)) // 35)
    summary = compute_summary(triad.TriadExplainer(fit), frame, segments=["branch"])
    groups = summary["segments"][0]["groups"]
    assert {group["observed_high"] for group in groups if group.get("observed") == 0} == {None}
    assert not has_alert(summary, "predict")
