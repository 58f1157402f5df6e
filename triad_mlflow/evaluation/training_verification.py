"""Checking, on labelled rows, a model that was packaged without its training labels.

An EBM records neither an offset (`init_score`) nor whole-number sample weights. The first makes
its scores wrong, and the second its support counts, so it is not promoted until this check passes.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from triad_mlflow.core.arrays import Floats, divide_or_nan
from triad_mlflow.core.histogram import Histogram
from triad_mlflow.core.links import compute_glm_variance
from triad_mlflow.core.overlap import DistinctRowSample, hash_rows
from triad_mlflow.evaluation.accumulator import Accumulator
from triad_mlflow.evaluation.checks import Check
from triad_mlflow.evaluation.summary_types import VerificationSummary
from triad_mlflow.explain.explanation import TriadExplanation
from triad_mlflow.explain.state import ExplainerState

# On fewer rows, an offset that changes a tenth of the decisions often goes undetected.
_MIN_VERIFIED_ROW_COUNT = 2000
_MIN_TESTABLE_ROW_COUNT = 500
_MIN_Z = 3.5
_MIN_SHIFT_IN_SCORE_SDS = 0.15
_MIN_DISTINCT_RATIO = 0.6
_FIX = "build the explainer again with X_ref and y_ref"


def needs_verification(state: ExplainerState) -> bool:
    """Return whether the model is an EBM that was never compared with its training labels."""
    outputs = state.profile.outputs
    has_seen_labels = outputs is not None and outputs.performance is not None
    return state.model.distinct_value_counts is not None and not has_seen_labels


@dataclass(frozen=True)
class VerificationAccumulator(Accumulator):
    """Score tests for a shifted intercept, and for each feature a rescaled effect and a trend."""

    # Each has an entry for the intercept, one per feature's effect and one per feature's rank.
    gradients: Floats
    information: Floats
    gradient_variances: Floats
    squared_sums: Floats
    distinct_values: DistinctRowSample  # Of the input with the highest cardinality.

    @classmethod
    def from_explanation(cls, explanation: TriadExplanation, y: Floats, weights: Floats) -> Self:
        """Accumulate one batch."""
        state = explanation.state
        is_labelled = ~np.isnan(y)
        # D is excluded, since it is not expected to be calibrated.
        supported = explanation.attribution.f - explanation.attribution.channels.D
        # An offset can replace a feature's whole effect, which leaves nothing to rescale.
        ranks = list(map(_compute_centered_ranks, state.statistics.histograms, explanation.x))
        design = np.vstack([np.ones(len(y)), supported, ranks])[:, is_labelled]
        squared_design = design**2
        output = explanation.output[is_labelled]
        weights = weights[is_labelled]
        residuals = weights * (y[is_labelled] - output)
        values = explanation.rows.x[_find_max_cardinality_input(state)]
        hashes = hash_rows(values[None, ~np.isnan(values)], np.nan)
        return cls(
            gradients=design @ residuals,
            information=squared_design
            @ (weights * compute_glm_variance(state.model.output_transform.link, output)),
            gradient_variances=squared_design @ residuals**2,
            squared_sums=squared_design @ weights,
            distinct_values=DistinctRowSample.from_hashes(hashes),
        )

    def build_summary(self, state: ExplainerState, labelled_count: int) -> VerificationSummary:
        """Return the status, which is "pending" if too few labelled rows show no mismatch."""
        cause = self._describe_inflated_counts(state)
        if not cause and labelled_count >= _MIN_TESTABLE_ROW_COUNT:
            cause = self._describe_score_shift(state, labelled_count)
        if cause:
            return {"status": "failed", "cause": cause}
        is_verified = labelled_count >= _MIN_VERIFIED_ROW_COUNT
        return {"status": "verified" if is_verified else "pending", "cause": None}

    def _describe_score_shift(self, state: ExplainerState, labelled_count: int) -> str | None:
        """Describe the largest significant and material miscalibration, if there is one."""
        # The model's estimates also have the sampling error of its training rows.
        errors = np.sqrt(self.gradient_variances * (1 + labelled_count / state.profile.row_count))
        scales = np.sqrt(self.squared_sums / self.squared_sums[0])
        shifts = divide_or_nan(self.gradients, self.information) * scales
        is_significant = np.abs(self.gradients) > _MIN_Z * errors
        sizes = np.where(is_significant, np.abs(shifts), 0)
        if sizes.max() <= _MIN_SHIFT_IN_SCORE_SDS * state.profile.score_sd:
            return None
        index = int(sizes.argmax())
        names = state.model.schema.names
        name = names[(index - 1) % len(names)]
        subject = f"the effect of {name!r}" if index else "the mean score"
        return f"{subject} does not match the outcomes, as after training with an offset or weights"

    def _describe_inflated_counts(self, state: ExplainerState) -> str | None:
        """Describe training counts that are too large for their number of distinct values."""
        counts = state.model.distinct_value_counts
        # Counts that were taken from X_ref need no check.
        if counts is None or state.profile.reference_kind is not None:
            return None
        if not self.distinct_values.row_count:
            return None
        index = _find_max_cardinality_input(state)
        histogram = state.statistics.histograms[index]
        row_count = round(histogram.total_count - histogram.missing_count)
        expected_count = self.distinct_values.estimate_min_distinct_count(row_count)
        if counts[index] >= _MIN_DISTINCT_RATIO * expected_count:
            return None
        return (
            f"its bins count {row_count:,} rows but only {counts[index]:,} distinct values of "
            f"{state.model.inputs.names[index]!r}, as after training with weights"
        )


def build_verification_check(verification: VerificationSummary) -> Check:
    """Return the check. If pending it only warns; the audit log then blocks the promotion."""
    check = Check("overall", "", "training_mismatch", 0.0, "at most 0", passed=True)
    if verification["status"] == "failed":
        limit = f"{check.limit}; {verification['cause']}, so {_FIX}"
        return replace(check, value=1.0, limit=limit, passed=False)
    if verification["status"] == "pending":
        fix = f"gate on {_MIN_VERIFIED_ROW_COUNT:,} rows with an outcome, or {_FIX}"
        return replace(check, value=None, warning=f"before promotion, {fix}")
    return check


def _find_max_cardinality_input(state: ExplainerState) -> int:
    """Return the index of the input with the most distinct training values."""
    return int(np.argmax(state.model.distinct_value_counts or [0]))


def _compute_centered_ranks(histogram: Histogram, values: Floats) -> Floats:
    ranks = divide_or_nan(histogram.count_below(values), histogram.counts.sum())
    return np.nan_to_num(ranks - 0.5)
