"""Binning of one feature, and the choice of cuts for a function known only by its values.

Bin 0 holds missing values, and bin k holds `cuts[k - 2] <= x < cuts[k - 1]`.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from triad_mlflow.core.arrays import Floats, Ints, divide_or_nan, sum_by_group
from triad_mlflow.core.runtime import kernel

# A value or a mean is stored only if this many rows share it, so that it identifies nobody.
MIN_ANONYMOUS_COUNT = 5
_MAX_STEP_COUNT = 1024
_QUANTILE_BIN_COUNT = 64
_INITIAL_PROBE_COUNT = 256
_SUBDIVISION_COUNT = 8


def get_level_cuts(n_levels: int) -> Floats:
    """Return cuts that give each category a bin, followed by a bin for unseen categories."""
    return np.arange(1.0, n_levels + 1)


def count_bins(cuts: Floats) -> int:
    """Return the number of bins that `cuts` defines, including the missing bin."""
    return len(cuts) + 2


def get_bin_starts(cuts: Floats) -> Floats:
    """Return the lowest value of each bin, which is NaN for the missing bin."""
    return np.append([np.nan, -np.inf], cuts)


def assign_bins(cuts: Floats, values: Floats) -> Ints:
    """Return the bin index of each value."""
    bins = np.empty(len(values), np.int64)
    search_bins(np.array(cuts, np.float64), np.require(values, np.float64, ["C", "W"]), bins)
    return bins


@kernel
def search_bins(cuts: Floats, values: Floats, bins: Ints) -> None:
    """Write the bin index of each value into `bins`."""
    # With the rows in the inner loop, the binary search is branch-free and vectorizes.
    row_count = len(values)
    remaining = len(cuts) + 1
    for i in range(row_count):
        bins[i] = 0
    while remaining > 1:
        half = remaining // 2
        for i in range(row_count):
            bins[i] += half * (cuts[np.uint64(bins[i] + half - 1)] <= values[i])
        remaining -= half
    for i in range(row_count):
        bins[i] = (bins[i] + 1) * (values[i] == values[i])


@dataclass(frozen=True)
class BinnedRows:
    """Weighted rows in the bins of one feature, for computing a mean and a slope per bin."""

    cuts: Floats
    bins: Ints  # Per row.
    weights: Floats  # Per row.
    bin_weights: Floats
    centers: Floats  # The mean feature value per bin; NaN if the bin is empty.
    deviations: Floats  # Each row's feature value minus its bin's center.

    @classmethod
    def from_values(cls, cuts: Floats, values: Floats, weights: Floats) -> Self:
        """Bin the feature `values` of rows that have the provided `weights`."""
        bins = assign_bins(cuts, values)
        bin_weights = sum_by_group(bins, weights, count_bins(cuts))
        finite_values = np.where(np.isfinite(values), values, 0.0)
        centers = _average_by_bin(bins, finite_values, weights, bin_weights)
        deviations = np.nan_to_num(finite_values - centers[bins])
        return cls(cuts, bins, weights, bin_weights, centers, deviations)

    def compute_means(self, responses: Floats) -> Floats:
        """Return the weighted mean of the per-row `responses` in each bin; NaN if it is empty."""
        return _average_by_bin(self.bins, responses, self.weights, self.bin_weights)

    def compute_slopes(self, responses: Floats, means: Floats) -> Floats:
        """Return each bin's least-squares slope; NaN where it has under two distinct values."""
        weighted_deviations = self.weights * self.deviations
        residuals = np.nan_to_num(responses - means[self.bins])
        return divide_or_nan(
            sum_by_group(self.bins, weighted_deviations * residuals, len(means)),
            sum_by_group(self.bins, weighted_deviations * self.deviations, len(means)),
        )


def _average_by_bin(bins: Ints, values: Floats, weights: Floats, bin_weights: Floats) -> Floats:
    # Averaging differences from one of the bin's values keeps a constant bin's mean exact.
    pivots = np.zeros(len(bin_weights))
    pivots[bins] = values
    sums = sum_by_group(bins, weights * (values - pivots[bins]), len(bin_weights))
    return pivots + divide_or_nan(sums, bin_weights)


def add_point_bins(cuts: Floats, points: Collection[float]) -> Floats:
    """Return `cuts` with a separate bin for each of `points`."""
    values = np.array(sorted(points), np.float64)
    return np.unique(np.r_[cuts, values, np.nextafter(values, np.inf)])


def find_round_cut(low: float, high: float) -> float:
    """Return the midpoint of (low, high], rounded to as few digits as keep it in that interval."""
    if not np.isfinite([low, high]).all():
        return float(np.nextafter(low, np.inf) if np.isinf(high) else high)
    for digit_count in range(1, 18):
        midpoint = float(f"{low / 2 + high / 2:.{digit_count}g}")
        if low < midpoint <= high:
            return midpoint
    return float(high)


def compute_quantile_cuts(values: Floats) -> Floats:
    """Return round cuts at evenly spaced quantiles, with finer bins in both tails."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    row_count = int(counts.sum())
    if not row_count:
        return distinct
    rows_per_bin = row_count / _QUANTILE_BIN_COUNT
    doubling_count = max(np.log2(1 + rows_per_bin / MIN_ANONYMOUS_COUNT), 1)
    tail_ranks = MIN_ANONYMOUS_COUNT * 2 ** np.arange(doubling_count)
    even_ranks = np.linspace(0, row_count, _QUANTILE_BIN_COUNT + 1)
    ranks = np.r_[even_ranks, tail_ranks, row_count - tail_ranks]
    cumulative = np.cumsum(counts)
    last_indices = np.minimum(np.searchsorted(cumulative, ranks), len(counts) - 1)
    frequent_indices = last_indices[counts[last_indices] > rows_per_bin]

    cuts = []
    binned_count = 0
    for index in np.unique(np.r_[last_indices, frequent_indices - 1]).tolist():
        smaller_side = min(cumulative[index] - binned_count, row_count - cumulative[index])
        if index >= 0 and smaller_side >= MIN_ANONYMOUS_COUNT:
            cuts.append(find_round_cut(distinct[index], distinct[index + 1]))
            binned_count = cumulative[index]
    return np.array(cuts, np.float64)


def find_step_intervals(values: Floats, responses: Floats) -> Floats | None:
    """Return the pairs of adjacent `values` whose `responses` differ; None for a smooth curve."""
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    values = values[order]
    responses = np.nan_to_num(responses[order], nan=np.inf)
    changes = np.flatnonzero((responses[1:] != responses[:-1]) & (values[1:] > values[:-1]))
    if len(changes) > min(_MAX_STEP_COUNT, len(values) / 10):
        return None
    return np.column_stack([values[changes], values[changes + 1]])


def find_observed_steps(values: Floats, responses: Floats) -> Floats | None:
    """Return a round cut inside each of `find_step_intervals`; None for a smooth curve."""
    intervals = find_step_intervals(values, responses)
    if intervals is None:
        return None
    return np.array([find_round_cut(*interval) for interval in intervals], np.float64)


def find_exact_steps(
    function: Callable[[Mapping[int, Floats]], Mapping[int, Floats]],
    values: Mapping[int, Floats],
    hints: Mapping[int, Floats],
    extrapolation: float,
) -> dict[int, Floats]:
    """Return the exact cuts of each feature whose response is a step function.

    Args:
        function: Maps each feature's probe values to its responses.
        values: The training values, by feature index.
        hints: Values near which a step is likely, by feature index.
        extrapolation: How far to search beyond the training range, as a multiple of that range.
    """
    probes = {
        feature: _create_initial_probes(feature_values, hints[feature], extrapolation)[None]
        for feature, feature_values in values.items()
        if np.isfinite(feature_values).any()
    }
    cuts = {feature: [np.empty(0)] for feature in probes}
    tolerances: dict[int, float] = {}
    while probes:
        flat_probes = {feature: points.ravel() for feature, points in probes.items()}
        for feature, responses in function(flat_probes).items():
            points = probes.pop(feature)
            tolerance = tolerances.setdefault(feature, 1e-11 * float(np.abs(responses).max()))
            has_change = np.abs(np.diff(responses.reshape(points.shape))) > tolerance
            low = _to_ordinal(points[:, :-1][has_change])
            high = _to_ordinal(points[:, 1:][has_change])
            is_adjacent = high <= low + 1
            cuts[feature].append(_from_ordinal(high[is_adjacent]))
            if len(low) > _MAX_STEP_COUNT:  # A smooth curve changes in every interval.
                del cuts[feature]
            elif not is_adjacent.all():
                ordinals = _split_intervals(low[~is_adjacent], high[~is_adjacent])
                probes[feature] = _from_ordinal(ordinals)
    return {feature: np.unique(np.concatenate(parts)) for feature, parts in cuts.items()}


def _create_initial_probes(values: Floats, hints: Floats, extrapolation: float) -> Floats:
    """Return the sorted values at which the search for steps first evaluates a function."""
    values = values[np.isfinite(values)]
    distinct = np.unique(values)
    hints = np.unique(hints[np.isfinite(hints)])
    if not extrapolation:
        hints = hints[(distinct[0] <= hints) & (hints <= distinct[-1])]
    hints = np.append(hints, hints[1:] / 2 + hints[:-1] / 2)
    extremes = np.r_[distinct[[0, -1]], hints]
    margin = extrapolation * (np.ptp(distinct) or 1.0)
    probes = [
        np.array([extremes.min() - margin, extremes.max() + margin]),
        np.quantile(distinct, np.linspace(0, 1, _INITIAL_PROBE_COUNT), method="nearest"),
        np.quantile(values, np.linspace(0, 1, 201), method="nearest"),
        hints,
    ]
    return np.unique(np.hstack(probes))


def _to_ordinal(values: Floats) -> Ints:
    """Map floats to consecutive integers, so that bisection ends at adjacent floats."""
    return np.asarray(np.where(values < 0, -1, 1) * np.abs(values).view(np.int64))


def _from_ordinal(ordinals: Ints) -> Floats:
    return np.asarray(np.sign(ordinals) * np.abs(ordinals).view(np.float64))


def _split_intervals(low: Ints, high: Ints) -> Ints:
    step = np.maximum(high // _SUBDIVISION_COUNT - low // _SUBDIVISION_COUNT, 1)
    starts = low[:, None] + step[:, None] * np.arange(_SUBDIVISION_COUNT)
    return np.column_stack([np.minimum(starts, high[:, None]), high])
