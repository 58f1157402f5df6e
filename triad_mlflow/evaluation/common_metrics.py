"""The accumulator of the metrics that both the gate and the monitor compute."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from triad_mlflow.core.overlap import (
    DistinctRowSample,
    OverlapAccumulator,
    OverlapEstimate,
    TrainingFilter,
    hash_rows,
)
from triad_mlflow.core.statistics import SampleSize
from triad_mlflow.data.rows import UnorderedDigest
from triad_mlflow.evaluation.accumulator import Accumulator
from triad_mlflow.evaluation.checks import compute_overlap_limit
from triad_mlflow.evaluation.config import EvaluationConfig, ParsedBatch
from triad_mlflow.evaluation.features import (
    FeatureAccumulator,
    assign_drift_bins,
    get_max_psi,
    has_drifted,
)
from triad_mlflow.evaluation.portfolio import (
    PortfolioAccumulator,
    ReasonAccumulator,
    compute_row_quantities,
)
from triad_mlflow.evaluation.segments import SegmentAccumulator
from triad_mlflow.evaluation.summary_types import CommonSummary, ConfigSummary, SampleSummary
from triad_mlflow.evaluation.uncertainty_causes import CombinationAccumulator
from triad_mlflow.explain.explanation import TriadExplanation

_MIN_DISTINCT_FRACTION = 0.8


@dataclass(frozen=True)
class CommonAccumulator(Accumulator):
    """The statistics behind every metric that a policy can limit without a baseline."""

    fingerprint: UnorderedDigest
    all_rows: DistinctRowSample
    labelled_rows: DistinctRowSample
    portfolio: PortfolioAccumulator
    features: FeatureAccumulator
    combinations: CombinationAccumulator
    # Unlabelled rows must not dilute the overlap, so theirs counts only if no row is labelled.
    labelled_overlap: OverlapAccumulator | None
    unlabelled_overlap: OverlapAccumulator | None
    reasons: ReasonAccumulator | None
    segments: dict[str, SegmentAccumulator]

    @classmethod
    def from_batch(
        cls, config: EvaluationConfig, batch: ParsedBatch, explanation: TriadExplanation
    ) -> Self:
        """Accumulate `batch`, whose rows `explanation` explains."""
        x = batch.rows.x
        y = batch.y
        weights = batch.weights
        quantities = compute_row_quantities(explanation)
        binned = assign_drift_bins(config.drift_bins, explanation)
        is_labelled = ~np.isnan(y)
        has_labels = is_labelled.any()
        overlap_mask = is_labelled if has_labels else ~is_labelled
        overlap = OverlapAccumulator.from_rows(config.state.profile.overlap_filter, x, overlap_mask)
        # In 32 bits, so that a row keeps its hash when an export drops its last digits.
        with np.errstate(over="ignore"):
            row_hashes = hash_rows(x.astype(np.float32).astype(np.float64), np.nan)
        reasons = None
        if config.state.ranker:
            reasons = ReasonAccumulator.from_table(
                explanation.get_reason_table(stability=True), weights
            )
        return cls(
            fingerprint=UnorderedDigest.from_rows(x, y, None if config.weight is None else weights),
            all_rows=DistinctRowSample.from_hashes(row_hashes),
            labelled_rows=DistinctRowSample.from_hashes(row_hashes[is_labelled]),
            portfolio=PortfolioAccumulator.from_explanation(explanation, quantities, y, weights),
            features=FeatureAccumulator.from_attribution(explanation.attribution, binned, weights),
            combinations=CombinationAccumulator.from_explanation(explanation),
            labelled_overlap=overlap if has_labels else None,
            unlabelled_overlap=None if has_labels else overlap,
            reasons=reasons,
            segments={
                column: SegmentAccumulator.from_explanation(
                    explanation, names, quantities, binned, y, weights
                )
                for column, names in batch.group_names.items()
            },
        )

    def build_summary(
        self, config: EvaluationConfig, config_summary: ConfigSummary
    ) -> CommonSummary:
        """Return the metrics, together with `config_summary`, which is `config.build_summary()`."""
        state = config.state
        portfolio = self.portfolio.build_summary(state)
        row_count = portfolio["rows"]
        features = self.features.build_summary(state, config.drift_bins)
        metrics = portfolio["metrics"] | {"psi_max": get_max_psi(features), "rows": row_count}
        reasons = None
        if self.reasons and state.ranker:
            metrics["reason_stability"] = self.reasons.mean_stability
            reasons = self.reasons.build_summary(state.ranker.catalog)

        # In any order, the training rows fill every drift bin exactly as they did in training.
        has_training_size = row_count == (
            state.profile.reference_row_count or state.profile.row_count
        )
        is_training_data = has_training_size and self.features.matches_training(config.drift_bins)
        overlap_counts = self.labelled_overlap or self.unlabelled_overlap
        assert overlap_counts is not None
        overlap = OverlapEstimate(1.0, 0.0)
        if not is_training_data:
            overlap = overlap_counts.estimate_overlap(state.profile.overlap_filter)
        metrics["training_overlap"] = overlap.fraction

        references = config.policy.references if config.policy else {}
        return {
            **portfolio,
            "metrics": metrics,
            "data": {
                "name": None,
                "digest": self.fingerprint.to_hex(state.model.inputs),
                "is_training_data": is_training_data,
                "overlap_limit": compute_overlap_limit(overlap),
            },
            "features": [
                feature | {"drifted": has_drifted(feature, portfolio["effective_rows"])}
                for feature in features
            ],
            "combinations": self.combinations.build_summary(state),
            "reasons": reasons,
            "segments": [
                segment.build_summary(
                    column=column,
                    feature_names=state.model.schema.names,
                    reference_name=references.get(column),
                    min_group_size=config.min_group_size,
                    overall_metrics=metrics,
                )
                for column, segment in self.segments.items()
            ],
            "baseline": None,
            **config_summary,
        }

    def summarize_sample(self, training: TrainingFilter | None) -> SampleSummary:
        """Return the counts of all and of labelled rows without duplicates, and effective sizes."""
        outcomes = self.portfolio.outcomes
        row_count = _count_independent_rows(self.all_rows, training)
        labelled_count = _count_independent_rows(self.labelled_rows, training)
        rarer_count = outcomes.rarer_class_count
        return {
            "rows": row_count,
            "labelled_rows": labelled_count,
            "effective_rows": _compute_effective_count(row_count, self.portfolio.size),
            "effective_labelled_rows": _compute_effective_count(labelled_count, outcomes.sums.size),
            "rarer_outcome_rows": rarer_count
            and rarer_count * labelled_count // outcomes.row_count,
        }


def _count_independent_rows(sample: DistinctRowSample, training: TrainingFilter | None) -> int:
    """Return the row count without copies. Rows that are equal by coincidence all count."""
    row_count = sample.row_count // sample.find_repetition_factor()
    if training is None:
        return row_count
    training_row_count = training.multiplicities @ training.pattern_counts
    training_fraction = training.pattern_counts.sum() / training_row_count
    # A sample that is no larger than the training set has no lower fraction of distinct rows.
    expected_count = training_fraction * min(row_count, training_row_count)
    if (
        training_fraction >= _MIN_DISTINCT_FRACTION
        and sample.distinct_count < _MIN_DISTINCT_FRACTION * expected_count
    ):
        return round(sample.distinct_count)
    return row_count


def _compute_effective_count(independent_count: int, size: SampleSize) -> int:
    return round(size.effective_row_count * independent_count / max(size.row_count, 1))
