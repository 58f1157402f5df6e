"""Summaries of an explanation, compared with their definitions."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import triad_mlflow as triad
from tests.helpers import fit_kind, get_channel_matrix
from triad_mlflow import metrics, synthetic


def test_epistemic_score_and_channel_mass_match_definitions(explainer, holdout):
    reversed_index = holdout.index[::-1]
    explanation = explainer.explain(holdout.set_axis(reversed_index))
    I, D, M = (get_channel_matrix(explanation, channel) for channel in "IDM")

    information = abs(I).sum(axis=1)
    epistemic_score = (abs(D) + abs(M)).sum(axis=1)
    expected = {
        "ES": epistemic_score,
        "ES_signed": (D + M).sum(axis=1),
        "KR": information / (information + epistemic_score),
    }
    pd.testing.assert_frame_equal(
        explanation.epistemic_score(), pd.DataFrame(expected, reversed_index)
    )
    magnitudes = np.array([abs(channel).mean() for channel in (I, D, M)])
    np.testing.assert_allclose(metrics.channel_mass(explanation), magnitudes / magnitudes.sum())
    assert metrics.reconciliation_error(explanation) < 1e-12
    assert metrics.reconciliation_error(explanation, explanation.score + 0.5) == pytest.approx(0.5)


def test_holdout_check_matches_logistic_regression(explainers, holdout):
    explanation = explainers["gam"].explain(holdout)
    I, D, M = (get_channel_matrix(explanation, channel).sum(axis=1) for channel in "IDM")
    reference = LogisticRegression(C=1e12, tol=1e-12, max_iter=1000)
    reference.fit(np.column_stack([I + M, D]), holdout["bad"])

    slopes = metrics.holdout_check(explanation, holdout["bad"])["slope"]
    np.testing.assert_allclose(slopes, reference.coef_[0], atol=1e-5)
    assert metrics.holdout_check(explanation, np.zeros(len(holdout))).isna().all(axis=None)


@pytest.mark.slow
def test_bootstrap_stability_more_rows_reduce_spread():
    def build_explainer(X, y, seed):
        return triad.TriadExplainer(fit_kind("gam", X, y, seed))

    def compute_spread(row_count):
        X, y, *_ = synthetic.make_additive(row_count)
        return metrics.bootstrap_stability(build_explainer, X, y, n_boot=5)

    small_sample = compute_spread(300)
    large_sample = compute_spread(5000)
    assert list(small_sample.index) == ["x0", "x1", "x2"]
    assert 0 < large_sample["I"].mean() < small_sample["I"].mean()
    assert not small_sample["M"].any()
