"""Row weights in the gate and the monitor, against scikit-learn, fairlearn and statsmodels."""

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics as fairlearn_metrics
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics
from statsmodels.stats.proportion import proportion_confint

import triad_mlflow as triad
from tests.evaluation.helpers import HOLDOUT, X, compute_summary, get_credit_explainer
from tests.helpers import assert_same, get_channel_matrix
from tests.monitoring.helpers import YEAR, get_survey_explainer, run_monitor

RANDOM = np.random.default_rng(0)
WEIGHTED = HOLDOUT.assign(
    w=np.where(HOLDOUT["bad"] == 1, 1.0, 4.0) * RANDOM.lognormal(0, 0.5, len(HOLDOUT)),
    side=np.where(HOLDOUT["Amount"] > 1000, "large", "small"),
)


def compute_reference_metrics(y, probability, weights, cutoff):
    false_positive_rate, true_positive_rate, _ = metrics.roc_curve(
        y, probability, sample_weight=weights
    )
    return {
        "roc_auc": metrics.roc_auc_score(y, probability, sample_weight=weights),
        "ks": np.abs(true_positive_rate - false_positive_rate).max(),
        "brier": metrics.brier_score_loss(y, probability, sample_weight=weights),
        "calibration_ratio": np.dot(probability, weights) / np.dot(y, weights),
        "adverse_rate": fairlearn_metrics.selection_rate(
            y, probability >= cutoff, sample_weight=weights
        ),
    }


def assert_matches_references(summary, y, probability, weights, groups, cutoff):
    expected = compute_reference_metrics(y, probability, weights, cutoff)
    assert_same({name: summary["metrics"][name] for name in expected}, expected, 1e-9)
    adverse = (probability >= cutoff).astype(int)
    functions = {
        "adverse_rate": fairlearn_metrics.selection_rate,
        "false_adverse_rate": fairlearn_metrics.false_positive_rate,
        "false_pass_rate": fairlearn_metrics.false_negative_rate,
    }
    by_group = fairlearn_metrics.MetricFrame(
        metrics=functions,
        y_true=y,
        y_pred=adverse,
        sensitive_features=groups,
        sample_params={name: {"sample_weight": weights} for name in functions},
    ).by_group
    actual = pd.DataFrame(summary["segments"][0]["groups"]).set_index("group")
    np.testing.assert_allclose(actual.loc[by_group.index, list(functions)], by_group, 1e-9)
    ratio = fairlearn_metrics.demographic_parity_ratio(
        y, 1 - adverse, sensitive_features=groups, sample_weight=weights
    )
    assert actual["impact_ratio"].min() == pytest.approx(ratio, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gam", "lgbm"])
def test_weighted_classifier_metrics_equal_scikit_learn_and_fairlearn(kind):
    explainer = get_credit_explainer(kind)
    baseline = get_credit_explainer("ebm")
    y = WEIGHTED["bad"]
    weights = WEIGHTED["w"]
    summary = compute_summary(
        explainer,
        WEIGHTED[:700],
        WEIGHTED[700:],
        weight="w",
        segments=["side"],
        baseline=baseline.state,
    )
    explanation = explainer.explain(WEIGHTED)
    assert_matches_references(summary, y, explanation.output, weights, WEIGHTED["side"], 0.3)

    mass = {
        channel: np.abs(get_channel_matrix(explanation, channel)).sum(axis=1) @ weights
        for channel in "IDM"
    }
    assert summary["metrics"]["mass_D"] == pytest.approx(mass["D"] / sum(mass.values()))
    baseline_probability = baseline.probability(WEIGHTED)
    changes = summary["baseline"]["metrics"]
    assert changes["roc_auc_change"] == pytest.approx(
        summary["metrics"]["roc_auc"]
        - metrics.roc_auc_score(y, baseline_probability, sample_weight=weights)
    )
    flipped = (baseline_probability >= 0.3) != (explanation.output >= 0.3)
    assert changes["flipped_rate"] == pytest.approx(np.average(flipped, weights=weights))
    assert summary["baseline"]["counts"]["flipped_rate"] == {"rows": flipped.sum(), "of": len(y)}


@pytest.mark.slow
def test_weighted_regression_metrics_equal_scikit_learn():
    features = X.drop(columns="Amount")
    fit = triad.fit_lgbm_gam(features, X["Amount"], objective="regression", n_bags=2)
    explainer = triad.TriadExplainer(fit)
    actual = compute_summary(explainer, WEIGHTED, target="Amount", weight="w")["metrics"]
    arguments = WEIGHTED["Amount"], explainer.predict(WEIGHTED)
    for name, function in {
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
    }.items():
        assert actual[name] == pytest.approx(function(*arguments, sample_weight=WEIGHTED["w"]))


def test_weighted_interval_uses_the_effective_sample_size():
    weights = WEIGHTED["w"]
    size = weights.sum() ** 2 / (weights**2).sum()
    rate = np.average(WEIGHTED["bad"], weights=weights)
    summary = compute_summary(get_credit_explainer(), WEIGHTED, weight="w")
    overall = summary["outcomes"]["overall"]
    expected = proportion_confint(rate * size, size, method="wilson")
    assert (overall["low"], overall["high"]) == pytest.approx(expected)
    assert summary["sample"]["effective_rows"] == round(size) < summary["metrics"]["rows"]


@pytest.mark.slow
def test_weighted_auc_interval_covers_the_population_value():
    probability = get_credit_explainer().probability(HOLDOUT)
    y = HOLDOUT["bad"].to_numpy()
    population_auc = metrics.roc_auc_score(y, probability)
    covered = []
    inclusion = np.where(HOLDOUT["Amount"] > 1000, 0.8, 0.2)
    for seed in range(40):
        random = np.random.default_rng(seed)
        row_indices = random.choice(len(HOLDOUT), 400, p=inclusion / inclusion.sum())
        sample = HOLDOUT.iloc[row_indices].assign(w=1 / inclusion[row_indices])
        auc = compute_summary(get_credit_explainer(), sample, weight="w")["outcomes"]["auc"]
        covered.append(auc["low"] <= population_auc <= auc["high"])
    assert np.mean(covered) >= 0.875


@pytest.mark.slow
@settings(max_examples=5)
@given(st.floats(1e-6, 1e6))
def test_weights_rescaled_change_no_metric(factor):
    frame = WEIGHTED[:600]
    options = {"weight": "w", "segments": ["side"]}
    expected = compute_summary(get_credit_explainer(), frame, **options)
    actual = compute_summary(get_credit_explainer(), frame.assign(w=frame["w"] * factor), **options)
    for key in ("metrics", "outcomes", "segments", "features", "reasons", "sample", "findings"):
        assert_same(actual[key], expected[key], 1e-7)


@pytest.mark.slow
def test_integer_weights_equal_repeated_rows_and_zero_drops_a_row():
    frame = WEIGHTED.assign(w=RANDOM.integers(0, 4, len(WEIGHTED)))
    actual = compute_summary(get_credit_explainer(), frame, weight="w")
    expected = compute_summary(get_credit_explainer(), frame.loc[frame.index.repeat(frame["w"])])[
        "metrics"
    ]
    # Counts are of rows, and quantiles are interpolated between rows.
    skipped = {"rows", "labelled_rows", "training_overlap", "kr_p05", "calibration_error"}
    for name in expected.keys() - skipped:
        assert actual["metrics"][name] == pytest.approx(expected[name], rel=2e-3), name
    assert actual["rows"] == (frame["w"] > 0).sum()
    assert all(frame["w"].iloc[case["position"]] > 0 for case in actual["cases"])


@pytest.mark.parametrize(
    ("weight", "message"),
    [(-1, "is -1"), (np.nan, "is missing"), (np.inf, "is inf"), (0, "no rows with 'w' above 0")],
)
def test_weights_invalid_value_raises(weight, message):
    with pytest.raises(ValueError, match=message):
        compute_summary(get_credit_explainer(), HOLDOUT.assign(w=weight), weight="w")


@pytest.mark.slow
def test_monitor_weighted_metrics_equal_scikit_learn():
    frame = YEAR[:3000].assign(w=RANDOM.integers(0, 9, 3000) / 7)
    periods = run_monitor(frame, weight="w").periods
    for label, month in frame.groupby(frame["day"].dt.strftime("%Y-%m")):
        probability = get_survey_explainer().probability(month)
        expected = compute_reference_metrics(month["bad"], probability, month["w"], 0.8)
        expected["expected_bad_rate"] = np.average(probability, weights=month["w"])
        assert_same(periods.loc[label, list(expected)].to_dict(), expected, 1e-9)
