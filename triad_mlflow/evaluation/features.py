"""Per feature: importance by channel, and population stability against the training data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from triad_mlflow.core.arrays import Bools, Floats, Ints, divide_or_nan, sum_by_group
from triad_mlflow.core.attribution import Attribution
from triad_mlflow.core.binning import assign_bins, get_level_cuts
from triad_mlflow.core.histogram import DECILES, Histogram, find_index_before_majority
from triad_mlflow.core.statistics import PopulationStability, SampleSize
from triad_mlflow.evaluation.accumulator import Accumulator
from triad_mlflow.evaluation.summary_types import Record
from triad_mlflow.explain.explanation import TriadExplanation
from triad_mlflow.explain.state import ExplainerState

MISSING_BIN, OUT_OF_RANGE_BIN, FIRST_VALUE_BIN = range(3)
# By convention a PSI under 0.1 is stable, and one over 0.25 is a major shift.
MAX_STABLE_PSI = 0.1
MAX_STABLE_RATE_CHANGE = 0.05
_PSI_TOLERANCE = 1e-12
_MAX_RARE_FRACTION = 0.02
_POOL_FRACTION = 0.05


class BinnedValues(NamedTuple):
    """One feature's drift bin in each row."""

    indices: Ints
    bin_count: int


class DriftBins:
    """One feature's bins for the PSI: missing, out of range, and then deciles or categories."""

    def __init__(
        self, histogram: Histogram, has_quantile_bins: bool, weighted_counts: Floats | None
    ) -> None:
        """Derive the bins from a training histogram.

        Args:
            histogram: The feature's training histogram.
            has_quantile_bins: Whether it is an EBM's, in which a large bin consists of ties.
            weighted_counts: Counts that replace the histogram's, starting with missing values.
        """
        is_numeric = histogram.n_levels is None
        # Whether the bins are fine enough to give the PSI, and not only a lower bound.
        self.is_exact = True
        if histogram.n_levels is not None:
            self._cuts = get_level_cuts(histogram.n_levels)
        elif histogram.decile_cuts is not None:
            self._cuts = histogram.decile_cuts
        else:
            majority_edge = histogram.upper[find_index_before_majority(histogram.counts)]
            cuts = np.union1d(histogram.upper[histogram.find_quantile_bins(DECILES)], majority_edge)
            self._cuts = cuts[cuts <= histogram.maximum]
            self.is_exact = has_quantile_bins or _can_resolve_deciles(histogram)
        # The outer deciles include out-of-range values. A flag or a constant has no deciles.
        self.has_open_ends = is_numeric and len(self._cuts) > 1

        counts = histogram.decile_counts
        if counts is None:
            counts = np.diff(histogram.count_below(np.r_[-np.inf, self._cuts, np.inf]))
        missing_count = histogram.total_count - histogram.counts.sum()
        if weighted_counts is not None:
            missing_count = weighted_counts[0]
            counts = weighted_counts[1:]
        if is_numeric:
            value_bins = np.arange(len(counts))
        else:
            value_bins = _pool_rare_categories(counts / (missing_count + counts.sum()))
        self._bin_lookup = np.append(MISSING_BIN, FIRST_VALUE_BIN + value_bins)
        self.training_counts = sum_by_group(self._bin_lookup, np.append(missing_count, counts))

    def bin_values(self, values: Floats, is_oov: Bools, is_missing: Bools) -> BinnedValues:
        """Return the drift bin of each value."""
        indices = self._bin_lookup[assign_bins(self._cuts, values)]
        if not self.has_open_ends:
            indices[is_oov] = OUT_OF_RANGE_BIN
        indices[is_missing] = MISSING_BIN
        return BinnedValues(indices, len(self.training_counts))


def build_drift_bins(state: ExplainerState) -> list[DriftBins]:
    """Return the drift bins of each feature."""
    profile = state.profile
    return [
        DriftBins(
            histogram,
            has_quantile_bins=profile.data_digest is None,
            weighted_counts=profile.weighted_counts[index] if profile.weighted_counts else None,
        )
        for index, histogram in enumerate(state.statistics.histograms)
    ]


def assign_drift_bins(
    drift_bins: Sequence[DriftBins], explanation: TriadExplanation
) -> list[BinnedValues]:
    """Return the drift bins of the explained rows, for each feature."""
    attribution = explanation.attribution
    return [
        bins.bin_values(
            explanation.x[index], attribution.is_oov[index], attribution.is_missing[index]
        )
        for index, bins in enumerate(drift_bins)
    ]


def _can_resolve_deciles(histogram: Histogram) -> bool:
    """Return whether every equal-width bin has at most a tenth of the rows, or just one integer."""
    counts = histogram.counts
    if not len(counts):
        return True
    has_gap = histogram.lower[1:] > histogram.upper[:-1]
    is_isolated = np.r_[True, has_gap] & np.r_[has_gap, True]
    is_narrow = histogram.upper - histogram.lower < 1
    has_integer = np.ceil(histogram.lower) < histogram.upper
    return bool(np.all((counts <= counts.sum() / 10) | (is_isolated & is_narrow & has_integer)))


def _pool_rare_categories(fractions: Floats) -> Ints:
    """Return each category's bin. Rare ones share bins, or sampling noise would look like drift."""
    is_rare = fractions < _MAX_RARE_FRACTION
    pool_indices = (np.cumsum(fractions * is_rare) // _POOL_FRACTION).astype(np.int64)
    keys = np.where(is_rare, len(fractions) + pool_indices, np.arange(len(fractions)))
    return np.unique(keys, return_inverse=True)[1]


@dataclass(frozen=True)
class FeatureAccumulator(Accumulator):
    """Per-feature sums, which are weighted except for `bin_counts`."""

    size: SampleSize
    bin_weights: list[Floats]  # By feature and drift bin.
    bin_counts: list[Floats]
    abs_channel_sums: Floats  # (3, features): of |I|, |D| and |M|.
    oov_weights: Floats
    out_of_range_weights: Floats  # The part of `oov_weights` that is not missing.
    channel_sums: Floats  # (3, features)
    squared_sums: Floats  # Of the contributions.

    @classmethod
    def from_attribution(
        cls, attribution: Attribution, binned: Sequence[BinnedValues], weights: Floats
    ) -> Self:
        """Accumulate one batch."""
        size = SampleSize.from_weights(weights)
        bin_counts = [sum_by_group(indices, None, bin_count) for indices, bin_count in binned]
        bin_weights = bin_counts
        if size.is_weighted:
            bin_weights = [
                sum_by_group(indices, weights, bin_count) for indices, bin_count in binned
            ]

        def sum_rows(values: Floats | Bools) -> Floats:
            return np.asarray((values * weights if size.is_weighted else values).sum(axis=1))

        return cls(
            size=size,
            bin_weights=bin_weights,
            bin_counts=bin_counts,
            abs_channel_sums=np.array([sum_rows(np.abs(part)) for part in attribution.channels]),
            oov_weights=sum_rows(attribution.is_oov),
            out_of_range_weights=sum_rows(attribution.is_oov & ~attribution.is_missing),
            channel_sums=np.array([sum_rows(part) for part in attribution.channels]),
            squared_sums=sum_rows(attribution.f**2),
        )

    def matches_training(self, drift_bins: Sequence[DriftBins]) -> bool:
        """Return whether the rows fill every drift bin in the training rows' proportions."""
        return all(
            PopulationStability.from_counts(bins.training_counts, counts).psi < _PSI_TOLERANCE
            for bins, counts in zip(drift_bins, self.bin_counts, strict=True)
        )

    def build_summary(self, state: ExplainerState, drift_bins: Sequence[DriftBins]) -> list[Record]:
        """Return a record per feature, the most important first."""
        records = [self._summarize_feature(state, *item) for item in enumerate(drift_bins)]
        return sorted(records, key=lambda record: -record["importance"])

    def _summarize_feature(self, state: ExplainerState, index: int, bins: DriftBins) -> Record:
        schema = state.model.schema
        weights = self.bin_weights[index]
        total_weight = weights.sum()
        training_counts = bins.training_counts
        stability = PopulationStability.from_counts(
            training_counts, weights * self.size.effective_scale
        )
        mass = self.abs_channel_sums[:, index]
        fractions = _normalize_mass(mass)
        training_fractions = np.full(3, np.nan)
        if state.profile.mass is not None:
            training_fractions = _normalize_mass(state.profile.mass[:, index])
        missing_rate = weights[MISSING_BIN] / total_weight
        training_missing_rate = training_counts[MISSING_BIN] / training_counts.sum()
        return {
            "feature": schema.names[index],
            "is_category": schema.columns[index].levels is not None,
            "importance": np.nan_to_num(
                divide_or_nan(mass.sum(), self.abs_channel_sums.sum())
            ).item(),
            **label_channels("mass_", fractions),
            **label_channels("mean_abs_", mass / total_weight),
            **label_channels("training_mass_", training_fractions),
            "mass_D_change": fractions[1] - training_fractions[1],
            "psi": stability.psi if bins.is_exact else np.nan,
            "psi_at_least": stability.psi,  # Coarser bins can only hide drift.
            "psi_sure": stability.psi_lower_bound,
            "shifted_rate": _compute_shifted_weight(training_counts, weights) / total_weight,
            "missing_rate": missing_rate,
            "training_missing_rate": training_missing_rate,
            "missing_rate_change": missing_rate - training_missing_rate,
            "oov_rate": self.oov_weights[index] / total_weight,
        }


def label_channels(prefix: str, values: Floats) -> dict[str, float]:
    """Return three values under the keys `{prefix}I`, `{prefix}D` and `{prefix}M`."""
    return {prefix + channel: value for channel, value in zip("IDM", values, strict=True)}


def get_max_psi(features: Sequence[Record]) -> float:
    """Return the largest PSI, or NaN if any cannot be computed."""
    return float(np.max([feature["psi"] for feature in features]))


def compute_rate_tolerance(row_count: float) -> float:
    """Return the change in a rate that counts as drift, which allows for sampling error."""
    return float(MAX_STABLE_RATE_CHANGE + 1.5 / row_count**0.5)


def has_drifted(feature: Mapping[str, Any], row_count: float) -> bool:
    """Return whether a feature's PSI, out-of-range rate or missing rate shows material drift."""
    tolerance = compute_rate_tolerance(row_count)
    return bool(
        feature["psi_sure"] > MAX_STABLE_PSI
        or feature["oov_rate"] > tolerance
        or abs(feature["missing_rate_change"]) > tolerance
    )


def _compute_shifted_weight(training_counts: Floats, weights: Floats) -> float:
    """Return the weight of in-range values that would have to change bins to match training."""
    expected = training_counts[FIRST_VALUE_BIN:]
    actual = weights[FIRST_VALUE_BIN:]
    if not expected.any() or not actual.any():
        return 0.0
    return float(PopulationStability.from_counts(expected, actual).shifted_fraction * actual.sum())


def _normalize_mass(mass: Floats) -> Floats:
    """Return each channel's fraction of `mass`; all are 0 for an unused feature."""
    return np.nan_to_num(divide_or_nan(mass, mass.sum()))
