"""Champion and challenger: changed decisions, swap sets, and baselines with inverted labels."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import triad_mlflow as triad
from tests.evaluation.helpers import (
    HOLDOUT,
    X,
    Y,
    compute_delong_interval,
    compute_summary,
    get_credit_explainer,
)
from tests.helpers import assert_same
from triad_mlflow.evaluation.baseline_model import ExternalBaseline


def compare_models(candidate, baseline, frame=HOLDOUT, **options):
    return compute_summary(candidate, frame, baseline=baseline, **options)["baseline"]


def test_comparison_metrics_equal_independent_computations(explainers, holdout):
    new, old = (explainers[kind].explain(holdout).to_frame() for kind in ("lgbm", "gam"))
    actual = compare_models(explainers["lgbm"], explainers["gam"].state, holdout)["metrics"]
    is_declined_by_both = new["adverse"] & old["adverse"]
    new_top, old_top = (
        frame["reasons"][is_declined_by_both].map(lambda reasons: reasons[0]["feature"])
        for frame in (new, old)
    )
    y = holdout["bad"]
    expected = {
        "flipped_rate": (new["adverse"] != old["adverse"]).mean(),
        "score_shift": (new["score"] - old["score"]).mean(),
        "top_reason_changed_rate": (new_top != old_top).mean(),
        "roc_auc_change": roc_auc_score(y, new["score"]) - roc_auc_score(y, old["score"]),
    }
    assert_same({name: actual[name] for name in expected}, expected)


@pytest.mark.slow
@pytest.mark.parametrize("predicts_good", [False, True])
def test_comparison_has_cutoffs_swap_sets_and_paired_interval(predicts_good):
    candidate = get_credit_explainer("lgbm")
    if predicts_good:
        fit = triad.fit_lgbm_gam(X, Y, pos_label=0, n_bags=2, num_iterations=40)
        policy = triad.ReasonPolicy("higher_is_better", cutoff=0.6)
        baseline = triad.TriadExplainer(fit, reasons=policy)
    else:
        baseline = get_credit_explainer(cutoff=0.4)
    actual = compare_models(candidate, baseline.state)
    bad = HOLDOUT["bad"].to_numpy()
    risk = candidate.probability(HOLDOUT)
    baseline_risk = np.abs(predicts_good - baseline.probability(HOLDOUT))
    assert (actual["own_cutoff"], actual["cutoff"]) == (0.3, 0.4)
    assert list(actual["auc_change"].values()) == compute_delong_interval(bad, risk, baseline_risk)

    table = pd.Series(bad).groupby([baseline_risk >= 0.4, risk >= 0.3]).agg(["size", "sum"])
    table = table.reindex(pd.MultiIndex.from_product([[False, True]] * 2), fill_value=0)
    swaps = [[swap["all_rows"], swap["events"]] for swap in actual["swaps"]]
    assert swaps == table.to_numpy().tolist()
    flipped_count = table["size"].iloc[1:3].sum()
    assert actual["counts"]["flipped_rate"] == {"rows": flipped_count, "of": len(bad)}
    assert actual["counts"]["top_reason_changed_rate"]["of"] == table["size"].iloc[3]


def test_swap_set_of_few_rows_and_its_complement_hide_outcomes():
    candidate = get_credit_explainer()
    output = np.sort(candidate.probability(HOLDOUT))
    cutoff = float(output[np.searchsorted(output, 0.3) + 1 :][:2].mean())
    swaps = compare_models(candidate, get_credit_explainer(cutoff=cutoff).state)["swaps"]
    swap_out, still_declined = swaps[1::2]
    assert 0 < swap_out["rows"] < 5 <= still_declined["rows"]
    assert swap_out["observed"] is still_declined["observed"] is None


@pytest.mark.slow
def test_baseline_other_positive_class_is_inverted(explainers, portfolio, holdout):
    fit = triad.fit_lgbm_gam(
        *portfolio, pos_label=0, n_bags=2, num_iterations=80, learning_rate=0.15
    )
    baseline = triad.TriadExplainer(fit, reasons=triad.ReasonPolicy("higher_is_better", cutoff=0.7))
    metrics = compare_models(explainers["gam"], baseline.state, holdout)["metrics"]
    for name in ("score_shift_abs", "flipped_rate", "roc_auc_change", "top_reason_changed_rate"):
        assert metrics[name] == pytest.approx(0, abs=1e-6)


def test_baseline_opposite_labels_with_reason_policy_is_inverted():
    baseline = get_credit_explainer(predicts_good=True).state
    metrics = compare_models(get_credit_explainer(), baseline)["metrics"]
    for name in ("roc_auc_change", "flipped_rate", "calibration_ratio_change"):
        assert metrics[name] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(("target", "evidence"), [("bad", "outcomes"), (None, "model")])
def test_baseline_opposite_labels_without_reason_policy_raises(target, evidence):
    baseline = replace(get_credit_explainer(predicts_good=True).state, policy=None)
    with pytest.raises(ValueError, match=f"in the opposite order to the {evidence}"):
        compare_models(get_credit_explainer(), baseline, target=target)


def test_baseline_without_reason_policy_uses_candidates_adverse_class():
    candidate = get_credit_explainer(predicts_good=True)
    frame = HOLDOUT.assign(bad=1 - HOLDOUT["bad"])
    metrics = compare_models(candidate, replace(candidate.state, policy=None), frame)["metrics"]
    assert metrics["calibration_ratio_change"] == 0


@pytest.mark.parametrize(
    ("transform", "kind", "is_inverted"),
    [
        (lambda risk: risk, "outputs", False),
        (lambda risk: 1 - risk, "outputs", True),
        (lambda risk: 800 - 500 * risk, "scores", True),
    ],
)
def test_external_baseline_infers_kind_and_orientation(transform, kind, is_inverted):
    candidate = get_credit_explainer()
    baseline = ExternalBaseline(
        "copy", "0", {}, lambda frame: transform(candidate.probability(frame))
    )
    actual = compare_models(candidate, baseline)
    assert (actual["gives"], baseline.is_inverted) == (kind, is_inverted)
    assert actual["metrics"]["roc_auc_change"] == pytest.approx(0, abs=1e-4)
