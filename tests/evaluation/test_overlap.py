"""The fraction of evaluated rows that trained the model."""

import math
import struct

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import triad_mlflow as triad
from tests.evaluation.helpers import (
    CREDIT,
    X,
    Y,
    compute_summary,
    get_credit_explainer,
    get_failed_checks,
    has_alert,
)
from tests.helpers import ROOT
from tests.monitoring.helpers import TRAINING, YEAR, get_survey_explainer
from triad_mlflow.core.histogram import build_histogram
from triad_mlflow.core.overlap import OverlapAccumulator, TrainingFilter, hash_quantized_rows
from triad_mlflow.data.schema import Schema
from triad_mlflow.evaluation.checks import compute_overlap_limit

AUC_POLICY = {"limits": {"roc_auc": {"min": 0.5}}}


def build_filter(training):
    return TrainingFilter.from_rows(
        training, [build_histogram(values, (), None) for values in training]
    )


def estimate_overlap(training, x):
    training_filter = build_filter(training)
    return OverlapAccumulator.from_rows(
        training_filter, x, np.ones(x.shape[1], bool)
    ).estimate_overlap(training_filter)


def exceeds_limit(training, x):
    overlap = estimate_overlap(training, x)
    return overlap.fraction > compute_overlap_limit(overlap)


def split_credit_data(columns=slice(None), seed=0):
    """Return the training and the holdout feature matrix."""
    frame = CREDIT.drop(columns=["rownames", "Status"]).loc[:, columns]
    frame = frame.sample(frac=1, random_state=seed)
    return np.split(Schema.from_frame(frame).encode_rows(frame), [2900], axis=1)


def get_overlap_check(explainer, frame, policy=AUC_POLICY):
    checks = compute_summary(explainer, frame, policy=policy)["checks"]
    return next((check for check in checks if check["metric"] == "training_overlap"), None)


@pytest.mark.slow
@pytest.mark.parametrize("fraction", [0, 0.1, 0.3, 0.7, 1])
@pytest.mark.parametrize("copy_count", [1, 3])
def test_overlap_real_rows_with_oversampling_is_accurate(fraction, copy_count):
    count = int(1500 * fraction)
    errors = []
    for seed in range(10):
        training, holdout = split_credit_data(seed=seed)
        x = np.hstack([training[:, :count], holdout[:, count:1500]])
        errors.append(estimate_overlap(np.tile(training, copy_count), x).fraction - fraction)
    assert np.abs(errors).max() < 0.08
    assert abs(np.mean(errors)) < 0.025


@pytest.mark.slow
@pytest.mark.parametrize(
    "columns",
    [
        ["Job"],
        ["Home", "Job", "Time"],
        ["Seniority", "Home", "Job", "Time"],
        ["Amount"],
        ["Amount", "Time", "Expenses"],
    ],
    ids=str,
)
def test_overlap_low_cardinality_rows_pass(columns):
    assert not any(exceeds_limit(*split_credit_data(columns, seed)) for seed in range(20))


def test_overlap_many_all_missing_rows_neither_hide_nor_fake_it():
    training, holdout = split_credit_data()
    training[:, :900] = np.nan
    for missing_count in (0, 1000):
        x = np.where(np.arange(holdout.shape[1]) < missing_count, np.nan, holdout)
        assert not exceeds_limit(training, x)
    assert exceeds_limit(training, np.hstack([training[:, :1500], holdout[:, :900]]))


@pytest.mark.slow
def test_overlap_small_sample_fails_only_for_training_rows():
    for seed in range(30):
        training, holdout = split_credit_data(seed=seed)
        assert not exceeds_limit(training, holdout[:, :40])
        assert exceeds_limit(training, training[:, :40])


@pytest.mark.slow
def test_overlap_duplicated_rows_count_but_one_distinct_row_is_nan():
    for seed in range(10):
        training, holdout = split_credit_data(seed=seed)
        copies = np.tile(training[:, :200], 10)
        assert exceeds_limit(training, np.hstack([copies, holdout[:, :1000]]))
        copies = np.tile(holdout[:, :200], 10)
        assert not exceeds_limit(training, np.hstack([copies, holdout[:, 200:]]))
        assert np.isnan(estimate_overlap(training, np.tile(holdout[:, :1], 500)).fraction)


def test_training_filter_false_positive_rate_is_one_half():
    training, holdout = split_credit_data()
    training_filter = build_filter(training)
    indices = hash_quantized_rows(holdout, training_filter.grid_steps) % np.uint64(
        len(training_filter.bits)
    )
    assert training_filter.bits[indices].mean() == pytest.approx(0.5, abs=0.04)


def test_overlap_rounded_export_is_detected():
    training = np.random.default_rng(0).lognormal(size=(12, 3000)) * np.logspace(0, 4, 12)[:, None]
    assert estimate_overlap(training, training[:, :1000].round(2)).fraction > 0.8


@pytest.mark.slow
def test_overlap_many_rows_is_within_its_error():
    training, holdout = np.random.default_rng(0).normal(size=(2, 4, 200_000))
    overlap = estimate_overlap(training, np.hstack([training[:, :60_000], holdout[:, :140_000]]))
    assert overlap.fraction == pytest.approx(0.3, abs=3 * overlap.standard_error)


@given(st.lists(st.floats(-1e9, 1e9) | st.just(np.nan), min_size=1, max_size=5))
def test_row_hash_equals_splitmix64_of_quantized_values(values):
    state = 0
    modulus = 2**64
    for value in values:
        quantized = 0.5 if math.isnan(value) else math.floor(value / 0.25 + 0.4142)
        state = (
            state + int.from_bytes(struct.pack(">d", quantized)) + 0x9E3779B97F4A7C15
        ) % modulus
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % modulus
        state = (state ^ state >> 27) * 0x94D049BB133111EB % modulus
        state ^= state >> 31
    assert hash_quantized_rows(np.array(values)[:, None], [0.25] * len(values)).tolist() == [state]


@pytest.mark.slow
def test_overlap_check_unlabelled_rows_do_not_dilute_it(saved, kind, portfolio, holdout):
    explainer = triad.load_model(saved[kind])
    training = portfolio[0].assign(bad=portfolio[1])
    frame = pd.concat([training[:300], holdout.assign(bad=np.nan)])
    perturbed = frame.assign(debt_to_income=np.nextafter(frame["debt_to_income"], 9))
    check = get_overlap_check(explainer, perturbed)
    assert (check["value"], check["passed"]) == (1, False)
    assert get_overlap_check(explainer, frame, {"limits": {"mass_D": {"max": 1}}}) is None


@pytest.mark.slow
def test_overlap_check_without_filter_needs_trust_and_detects_exact_training_set(store):
    path = ROOT / "tests/fixtures/format_1/gam"
    explainer = triad.load_model(path)
    X, y, *_ = triad.synthetic.make_credit_portfolio(600)
    frame = X.assign(bad=np.where(y, "bad", "good"))
    with pytest.raises(ValueError, match=r"cannot tell its training rows.*trust_holdout: true"):
        triad.evaluate(str(path), frame[:500], target="bad", policy=AUC_POLICY)
    trusting_policy = AUC_POLICY | {"trust_holdout": True}
    assert not get_overlap_check(explainer, frame, trusting_policy)["passed"]
    assert not get_overlap_check(explainer, frame[:500])["passed"]
    check = get_overlap_check(explainer, frame[:500], trusting_policy)
    assert (check["value"], check["passed"], bool(check["warning"])) == (None, True, True)


@pytest.mark.parametrize("fraction", [0.1, 0.17])
def test_overlap_check_material_overlap_fails_with_alert(fraction):
    count = int(4000 * fraction)
    frame = pd.concat([TRAINING[:count], YEAR[: 4000 - count]])
    summary = compute_summary(get_survey_explainer(), frame, policy=AUC_POLICY)
    assert (summary["verdict"], summary["checks"][0]["metric"]) == ("breached", "training_overlap")
    assert has_alert(summary, "trained the model")


@pytest.mark.slow
def test_overlap_check_clean_holdouts_pass():
    for frame in (YEAR[:6000], YEAR[6000:12_000], YEAR[12_000:], YEAR):
        summary = compute_summary(get_survey_explainer(), frame, policy=AUC_POLICY)
        assert not get_failed_checks(summary)


def test_is_training_data_with_weights_is_true():
    frame = X.assign(bad=Y, w=np.arange(len(X)) + 1.0)
    assert compute_summary(get_credit_explainer(), frame, weight="w")["data"]["is_training_data"]
