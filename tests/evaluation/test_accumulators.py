"""Accumulators give one summary however the rows are split and ordered, and stay small."""

import pickle
from functools import partial

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import ks_2samp
from sklearn.metrics import roc_auc_score

from tests.evaluation.helpers import (
    HOLDOUT,
    compute_summary,
    get_credit_explainer,
    split_shuffled_indices,
)
from tests.helpers import assert_same
from triad_mlflow.core.sketch import FINE_BIN_COUNT, Sketch
from triad_mlflow.core.statistics import fit_slopes
from triad_mlflow.evaluation.accumulator import merge_all
from triad_mlflow.evaluation.config import EvaluationConfig
from triad_mlflow.evaluation.outcomes import OutcomeAccumulator
from triad_mlflow.evaluation.summary import accumulate_batches, build_evaluation

ROWS = HOLDOUT[:900].assign(id=range(900))
ROWS["bad"] = ROWS["bad"].mask(ROWS["id"] % 7 == 0)
ROWS["marital"] = ROWS["marital"].mask(ROWS["id"] % 3 == 0, ROWS["marital"].str.upper())
SCORE_GENERATORS = {
    "skewed": lambda random: random.gamma(1.2, 1, 600_000) - 4,
    "nearly all good": lambda random: random.normal(7, 1.5, 600_000),
    "far outliers": lambda random: random.standard_t(1, 600_000).clip(-300, 300) / 10,
    "a third tied": lambda random: np.maximum(random.normal(-2, 1, 600_000), -2.4),
}


def summarize_without_positions(config, accumulator):
    summary = build_evaluation(config, accumulator).summary
    cases = [case | {"position": None} for case in summary["cases"]]
    return summary | {"evaluated_at": None, "cases": cases}


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(0, 99), st.lists(st.integers(0, 900), max_size=4))
@pytest.mark.parametrize(("kind", "baseline_kind"), [("gam", "lgbm"), ("lgbm", "gam")])
def test_merge_any_partition_and_order_gives_same_summary(kind, baseline_kind, seed, cuts):
    config = EvaluationConfig(
        get_credit_explainer(kind).state,
        "m",
        "bad",
        segments=["marital"],
        id_column="id",
        baseline=get_credit_explainer(baseline_kind).state,
    )
    parts = [
        pickle.dumps(accumulate_batches(config, [ROWS.iloc[indices]]))
        for indices in split_shuffled_indices(900, seed, cuts)
    ]
    assert not any(type(config.state).__name__.encode() in part for part in parts)
    actual = summarize_without_positions(config, merge_all(map(pickle.loads, parts)))
    expected = summarize_without_positions(config, accumulate_batches(config, [ROWS]))
    assert_same(actual, expected, 1e-9)


@pytest.mark.slow
def test_accumulate_batches_tiny_and_empty_batches_give_same_summary(
    explainer, explainers, holdout
):
    options = {"segments": ["region"], "baseline": explainers["lgbm"].state}
    batches = [holdout[:1], holdout[1:1], holdout[1:700], holdout[700:]]
    actual = compute_summary(explainer, *batches, **options)
    expected = compute_summary(explainer, holdout, **options)
    assert_same(actual | {"evaluated_at": 0}, expected | {"evaluated_at": 0}, 1e-7)


@pytest.mark.slow
def test_data_digest_changed_value_outcome_or_row_differs():
    frames = [
        ROWS,
        ROWS.assign(bad=np.roll(ROWS["bad"], 1)),
        ROWS.assign(Amount=ROWS["Amount"] + (ROWS["id"] == 5)),
        ROWS[1:],
    ]
    digests = {compute_summary(get_credit_explainer(), frame)["data"]["digest"] for frame in frames}
    assert len(digests) == 4


@pytest.mark.slow
@given(
    st.lists(st.floats(allow_nan=False) | st.integers(-3, 3), min_size=1, max_size=60),
    st.integers(1, 12),
    st.integers(0, 99),
    st.lists(st.integers(0, 60), max_size=4),
)
def test_sketch_when_full_merges_in_any_order_and_stays_sorted(values, max_bin_count, seed, cuts):
    values = np.array(values, float)
    ranks = np.unique(values, return_inverse=True)[1] * 1.0
    expected = Sketch.from_values(values, [ranks], max_bin_count)
    parts = [
        Sketch.from_values(values[indices], [ranks[indices]], max_bin_count)
        for indices in split_shuffled_indices(len(values), seed, cuts)
    ]
    assert_same(vars(merge_all(parts)), vars(expected))
    assert len(expected.keys) <= max_bin_count
    assert expected.weights.sum() == len(values)
    assert (np.diff(expected.compute_means()) > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("distribution", SCORE_GENERATORS)
def test_auc_many_rows_is_within_one_ten_thousandth(distribution):
    random = np.random.default_rng(0)
    output = expit(SCORE_GENERATORS[distribution](random))
    y = (random.random(len(output)) < output) * 1.0
    accumulate = partial(OutcomeAccumulator.from_outputs, get_credit_explainer().state)
    weights = np.ones((6, len(y) // 6))
    outcomes = merge_all(map(accumulate, np.split(output, 6), np.split(y, 6), weights))
    actual = outcomes.compute_discrimination()
    assert len(outcomes.by_prediction.keys) <= FINE_BIN_COUNT < len(np.unique(output))

    events, non_events = outcomes.class_counts
    ranks = np.unique(output, return_inverse=True)[1]
    false_tie_count = events @ non_events - np.bincount(ranks, y) @ np.bincount(ranks, 1 - y)
    max_error = false_tie_count / (2 * events.sum() * non_events.sum())
    assert abs(actual["roc_auc"] - roc_auc_score(y, output)) <= max_error < 1e-4
    expected_ks = ks_2samp(output[y == 1], output[y == 0], method="asymp").statistic
    assert actual["ks"] == pytest.approx(expected_ks, abs=5e-4)


@pytest.mark.slow
def test_fit_slopes_on_sketch_matches_fit_on_rows():
    random = np.random.default_rng(0)
    supported = random.gamma(2, 0.7, 200_000)
    density = random.standard_t(3, 200_000) / 10
    y = (random.random(200_000) < expit(supported + density / 2 - 3)) * 1.0
    sketch = Sketch.from_pairs(supported, density, [supported, density, y])
    row_counts, _, _, events = sketch.sums
    predictors = [sketch.compute_means(0), sketch.compute_means(1)]
    slopes, errors = fit_slopes(predictors, events, "logit", row_counts, events)
    expected = sm.Logit(y, sm.add_constant(np.c_[supported, density])).fit(disp=0, cov_type="HC0")
    assert (np.abs(slopes - expected.params[1:]) < 0.1 * expected.bse[1:]).all()
    assert errors == pytest.approx(expected.bse[1:], rel=0.01)
