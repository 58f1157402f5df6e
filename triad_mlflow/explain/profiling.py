"""Aggregates the reference rows into the profile with which reasons and later rows are compared."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from triad_mlflow.core.arrays import Batch, Flags, Floats, Ints, sum_by_group
from triad_mlflow.core.attribution import Attribution
from triad_mlflow.core.binning import assign_bins, count_bins, get_level_cuts
from triad_mlflow.core.engines import (
    Moments,
    RowwiseEngine,
    TableEngine,
    TableSource,
    concatenate_blocks,
    iter_row_chunks,
)
from triad_mlflow.core.histogram import Deciles, Histogram
from triad_mlflow.core.overlap import TrainingFilter
from triad_mlflow.core.statistics import compute_auc_interval
from triad_mlflow.core.support import MISSING
from triad_mlflow.data.rows import OrderedDigest
from triad_mlflow.explain.state import ModelStatistics, OutputStatistics, TrainingProfile
from triad_mlflow.models.contracts import Model
from triad_mlflow.models.training import Reference
from triad_mlflow.reasons.policy import ReasonPolicy

MAX_SAMPLED_ROWS = 20_000
# The rows that "just passed" are this fraction of the training rows, and at least this many.
_NEAR_CUTOFF_FRACTION = 0.05
_MIN_NEAR_CUTOFF_ROWS = 30
# Weights that move the log-odds this far, and away from balance, undo a sampling by outcome.
_MIN_LOG_ODDS_SHIFT = 0.25


class ReplicaSample(NamedTuple):
    """The replicas' contributions to a sample of the reference rows."""

    row_indices: Ints
    weights: Floats  # They sum to 1.
    moments: Moments
    # By baseline: how much each replica's mean contributions exceed the deployed model's.
    baseline_offsets: dict[str, Floats]


class AttributionSummary(NamedTuple):
    """Every reference row's contributions and flags, and the channel means of `TrainingProfile`."""

    f: Floats
    flags: Flags
    mass: Floats
    channel_means: Floats


class Profiler:
    """Computes a `TrainingProfile`. Two kinds of row weights are involved.

    Baselines and channel mass use the sample weights. Drift is measured from the applicant
    population, in which each row counts once unless its weight undoes a sampling by outcome.
    """

    def __init__(self, model: Model, reference: Reference, policy: ReasonPolicy | None) -> None:
        self._model = model
        self._reference = reference
        self._policy = policy
        self._batch = reference.scored.batch
        self._score = reference.scored.score
        self._weights = reference.normalized_weights
        self._population_weights, self._is_reweighted = _get_population_weights(model, reference)
        self.output = model.output_transform.compute_output(reference.scored.scores)
        self._baseline_weights = self._compute_baseline_weights()

    def sample_replicas(
        self, compute_all: Callable[[Batch], Floats], variance_scale: float
    ) -> ReplicaSample:
        """Apply a function like `RowwiseSource.compute_all` to rows spread over the score range."""
        indices = np.flatnonzero(self._weights)
        if len(indices) > MAX_SAMPLED_ROWS:
            ranks = (np.arange(MAX_SAMPLED_ROWS) + 0.5) * len(indices) / MAX_SAMPLED_ROWS
            order = np.argsort(self._score[indices], kind="stable")
            indices = np.sort(indices[order[ranks.astype(np.int64)]])
        weights = _normalize_weights(self._weights[indices])
        # A baseline group that is too small to be in the sample gets the population's offsets.
        all_weights = [
            _normalize_weights(group[indices]) if group[indices].any() else weights
            for group in self._baseline_weights.values()
        ]
        batch = self._batch.take(indices)
        moments = []
        offsets = []
        for chunk in iter_row_chunks(*batch.x.shape):
            contributions = compute_all(batch.take(chunk))
            moments.append(Moments.from_contributions(contributions, variance_scale))
            differences = contributions[1:] - contributions[0]
            offsets.append([differences @ group[chunk] for group in all_weights])
        totals = dict(zip(self._baseline_weights, np.sum(offsets, axis=0), strict=True))
        return ReplicaSample(indices, weights, Moments(*concatenate_blocks(moments)), totals)

    def summarize_tables(self, engine: TableEngine) -> AttributionSummary:
        """Attribute every reference row."""
        shape = self._batch.x.shape
        f = np.empty(shape)
        flags = np.empty(shape, np.uint8)
        means = np.zeros((2, 3, shape[0]))
        population = _normalize_weights(self._population_weights)
        for chunk in iter_row_chunks(*shape):
            attribution = engine.compute_attribution(self._batch.take(chunk))
            f[:, chunk] = attribution.f
            flags[:, chunk] = attribution.flags
            means += _sum_channels(attribution, self._weights[chunk], population[chunk])
        return AttributionSummary(f, flags, *means)

    def summarize_rowwise(
        self, engine: RowwiseEngine, f: Floats, sample: ReplicaSample
    ) -> AttributionSummary:
        """Estimate the channels from `sample`, and make their means add up to the mean of `f`."""
        x = self._batch.x
        population = self._population_weights
        attribution = engine.compute_attribution_from_moments(
            x[:, sample.row_indices], sample.moments
        )
        mass, means = _sum_channels(
            attribution, sample.weights, _normalize_weights(population[sample.row_indices])
        )
        means[0] += f @ population / population.sum() - means.sum(axis=0)
        return AttributionSummary(f, engine.support.compute_support(x)[1], mass, means)

    def create_profile(
        self, histograms: Sequence[Histogram], sample: ReplicaSample, summary: AttributionSummary
    ) -> TrainingProfile:
        """Return the profile, still without reason statistics."""
        reference = self._reference
        digest = OrderedDigest(self._model.inputs)
        for chunk in iter_row_chunks(*self._batch.x.shape):
            digest.update(
                reference.x[:, chunk], None if reference.y is None else reference.y[chunk]
            )
        weighted_x = reference.drop_unweighted(reference.x)
        profile = TrainingProfile(
            row_count=reference.training_row_count,
            data_digest=digest.to_hex(),
            score_sd=float(
                np.sqrt(self._weights @ (self._score - self._weights @ self._score) ** 2)
            ),
            mass=summary.mass,
            baselines={
                name: summary.f @ weights
                + np.vstack([np.zeros(len(summary.f)), sample.baseline_offsets[name]])
                for name, weights in self._baseline_weights.items()
            },
            overlap_filter=TrainingFilter.from_rows(weighted_x, histograms[: len(weighted_x)]),
            reference_kind="verified" if reference.is_verified else "stand-in",
            reference_row_count=len(reference.rows),
            outputs=self._summarize_outputs(),
            channel_means=summary.channel_means,
            weighted_counts=self._count_values(summary.flags, histograms)
            if self._is_reweighted
            else None,
        )
        if not self._policy or self._policy.cutoff is None:
            return profile
        totals = sample.moments.replica_totals
        variances = (totals - (totals @ sample.weights)[:, None]).var(axis=0, ddof=1)
        variances *= self._model.replicas.variance_scale
        below_count = int(np.sum(self.output[sample.row_indices] < self._policy.cutoff))
        near_count = _count_near_cutoff(len(variances))
        order = np.argsort(self._score[sample.row_indices])
        nearest = order[max(below_count - near_count, 0) : below_count + near_count]
        return replace(
            profile,
            score_variance=float(variances @ sample.weights),
            cutoff_variance=float(variances[nearest].mean()),
        )

    def _compute_baseline_weights(self) -> dict[str, Floats]:
        """Return each row's weight in each baseline that exists."""
        baselines = {"population": self._weights}
        policy = self._policy
        if not policy or policy.cutoff is None:
            return baselines
        low, high = self.output.min(), self.output.max()
        if (
            self._model.target.classes is None
            and not 2 * low - high <= policy.cutoff <= 2 * high - low
        ):
            raise ValueError(
                f"The cutoff {policy.cutoff:g} is far from the model's predictions, which range "
                f"from {low:.4g} to {high:.4g} on its training rows. Give it in the same units."
            )
        has_passed = ~policy.is_adverse(self.output) & (self._weights > 0)
        if has_passed.any():
            risk = policy.adverse_sign * self._score
            min_risk = np.sort(risk[has_passed])[-_count_near_cutoff(len(risk)) :][0]
            baselines["near_cutoff"] = _normalize_weights(
                self._weights * (has_passed & (risk >= min_risk))
            )
        return baselines

    def _summarize_outputs(self) -> OutputStatistics:
        is_counted = self._population_weights > 0
        output = self.output[is_counted]
        weights = self._population_weights[is_counted]
        resolution = 1e-9 * (np.abs(output).max() or 1.0)  # Rounding error must not split a tie.
        distinct, groups = np.unique(
            np.round(output / resolution) * resolution, return_inverse=True
        )
        cuts = Deciles.from_counts(distinct, sum_by_group(groups, weights)).cuts
        performance = np.nan
        event_count = None
        if self._reference.y is not None:
            y = self._reference.y[is_counted]
            if self._model.target.classes:
                positives = sum_by_group(groups, weights * y)
                performance = compute_auc_interval(
                    positives, sum_by_group(groups, weights * (1 - y))
                ).value
                event_count = round(self._reference.scale * min(y.sum(), (1 - y).sum()))
            else:
                performance = np.sqrt(np.average((output - y) ** 2, weights=weights))
        adverse_rate = None
        if self._policy and self._policy.cutoff is not None:
            adverse_rate = float(weights @ self._policy.is_adverse(output) / weights.sum())
        return OutputStatistics(
            cuts.tolist(),
            sum_by_group(cuts.searchsorted(output, "right"), weights, len(cuts) + 1).tolist(),
            float(weights @ output / weights.sum()),
            adverse_rate,
            None if np.isnan(performance) else float(performance),
            event_count,
        )

    def _count_values(self, all_flags: Flags, histograms: Sequence[Histogram]) -> list[Floats]:
        """Return `TrainingProfile.weighted_counts`."""
        counts = []
        for values, flags, histogram in zip(self._batch.x, all_flags, histograms, strict=True):
            cuts = (
                histogram.decile_cuts
                if histogram.n_levels is None
                else get_level_cuts(histogram.n_levels)
            )
            cuts = np.empty(0) if cuts is None else cuts
            bins = assign_bins(cuts, values) * (flags & MISSING == 0)
            counts.append(sum_by_group(bins, self._population_weights, count_bins(cuts)))
        return counts


def create_profile_from_tables(model: Model, statistics: ModelStatistics) -> TrainingProfile:
    """Return what a model's own bin counts show of its training rows."""
    assert isinstance(model.contributions, TableSource)
    terms = statistics.terms or ()
    favor_missing = statistics.settings.pair_split == "aware"
    baseline = np.zeros((1 + model.replicas.count, len(statistics.histograms)))
    for means, shapes in zip(
        baseline, [terms, *model.contributions.get_replica_shapes()], strict=True
    ):
        for shape, term in zip(shapes, terms, strict=True):
            means[list(shape.features)] += shape.compute_feature_means(term.n, favor_missing)
    score_sd = float(np.sqrt(sum(term.average_bins(term.f**2) for term in terms)))
    row_count = round(statistics.histograms[0].total_count)
    return TrainingProfile(row_count, None, score_sd, None, {"population": baseline})


def _get_population_weights(model: Model, reference: Reference) -> tuple[Floats, bool]:
    """Return each row's weight in the applicant population, and whether those are unequal."""
    weights = reference.weights
    if weights is None:
        return np.ones(len(reference.rows)), False
    if model.target.classes and reference.y is not None:
        unweighted, weighted = (
            special.logit(w @ reference.y / w.sum()) for w in (np.sign(weights), weights)
        )
        if abs(weighted) > abs(unweighted) and abs(weighted - unweighted) > _MIN_LOG_ODDS_SHIFT:
            return weights * weights.sum() / (weights @ weights), True  # The effective sample size.
    return np.sign(weights), False


def _sum_channels(attribution: Attribution, weights: Floats, population_weights: Floats) -> Floats:
    channels = np.array(attribution.channels)
    return np.array([np.abs(channels) @ weights, channels @ population_weights])


def _normalize_weights(weights: Floats) -> Floats:
    return np.asarray(weights / weights.sum())


def _count_near_cutoff(row_count: int) -> int:
    return max(_MIN_NEAR_CUTOFF_ROWS, round(_NEAR_CUTOFF_FRACTION * row_count))
