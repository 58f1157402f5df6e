"""Regions in the joint distribution of two features that contain almost no training rows."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from triad_mlflow.core.arrays import Bools, Flags, Floats, Ints
from triad_mlflow.core.binning import assign_bins, find_round_cut, get_bin_starts
from triad_mlflow.core.histogram import Histogram
from triad_mlflow.core.runtime import inline_kernel, kernel, map_blocks
from triad_mlflow.core.support import BLOCK_ROW_COUNT, COMBINATION, MISSING

_MAX_SEARCHED_FEATURES = 50
_BIN_COUNT = 20
# A region is sparse if independence predicts this many rows, and it is within both maximums.
_MIN_EXPECTED_COUNT = 30
_MAX_OBSERVED_FRACTION = 0.01
_MAX_OBSERVED_COUNT = 9
# The fraction of training rows that may fall into a sparse region under leave-one-out.
_MAX_FALSE_POSITIVE_RATE = 0.009

_NO_MATCHES: Ints = np.empty((0, 2), np.int64)
_MAX_FLOAT = float(np.finfo(float).max)
_SCAN_LENGTH = 64


class SparseRegion(NamedTuple):
    """A rectangle `lower <= x < upper` in two features. NaN bounds select the missing value."""

    features: tuple[int, ...]
    lower: tuple[float, ...]
    upper: tuple[float, ...]
    row_count: float
    expected_count: float  # If the two features were independent.


class _Intervals(NamedTuple):
    """One feature's candidates: each bin, each run of bins to either end, and the missing value."""

    lower: Floats
    upper: Floats
    covers_bin: Bools  # Shape (intervals, bins).
    row_bins: Ints


def find_sparse_regions(
    x: Floats, histograms: Sequence[Histogram], importance: Floats
) -> list[SparseRegion]:
    """Search the training matrix `x` for sparse regions among the most important features."""
    features = np.argsort(-importance, kind="stable")[:_MAX_SEARCHED_FEATURES].tolist()
    intervals = {
        feature: _create_intervals(x[feature], histograms[feature])
        for feature in sorted(features)
        if importance[feature] > 0
    }
    candidates = [
        _search_pair(pair, intervals[pair[0]], intervals[pair[1]])
        for pair in combinations(intervals, 2)
    ]
    # Strongly correlated features have regions with soft edges, which would flag ordinary rows.
    is_flagged = np.zeros(x.shape[1], bool)
    regions = []
    for pair_regions, row_indices in sorted(candidates, key=lambda candidate: len(candidate[1])):
        flagged_count = is_flagged.sum() + np.sum(~is_flagged[row_indices])
        if pair_regions and flagged_count <= _MAX_FALSE_POSITIVE_RATE * len(is_flagged):
            is_flagged[row_indices] = True
            regions += pair_regions
    return sorted(regions, key=lambda region: (region.features, -region.expected_count))


def _create_intervals(values: Floats, histogram: Histogram) -> _Intervals:
    """Return the ranges or categories of one feature from which sparse regions are formed."""
    if histogram.n_levels is None:
        frequent = np.flatnonzero(histogram.counts > histogram.total_count / _BIN_COUNT)
        quantile_bins = histogram.find_quantile_bins(np.arange(1, _BIN_COUNT) / _BIN_COUNT)
        last = np.union1d(quantile_bins, frequent - 1)
        last = last[(last >= 0) & (last < len(histogram.counts) - 1)]
        # Round edges are readable, such as 0.5 between the counts 0 and 1.
        edges = np.array(
            list(map(find_round_cut, histogram.upper[last], histogram.lower[last + 1]))
        )
        infinities = np.full(len(edges), np.inf)
        lower = np.r_[edges[:-1], -infinities, edges] if len(edges) else [-np.inf]
        upper = np.r_[edges[1:], edges, infinities] if len(edges) else [np.inf]
    else:
        lower = histogram.lower[np.argsort(-histogram.counts, kind="stable")[:_BIN_COUNT]]
        upper = lower + 1
    lower = np.append(lower, np.nan)
    upper = np.append(upper, np.nan)
    bounds = np.append(lower, upper)
    cuts = np.unique(bounds[np.isfinite(bounds)])
    starts = get_bin_starts(cuts)
    covers_bin = (lower[:, None] <= starts) & (starts < upper[:, None])
    covers_bin[-1, 0] = True
    row_bins = np.where(np.isin(values, histogram.codes), 0, assign_bins(cuts, values))
    return _Intervals(lower, upper, covers_bin, row_bins)


def _search_pair(
    features: tuple[int, ...], first: _Intervals, second: _Intervals
) -> tuple[list[SparseRegion], Ints]:
    """Return the largest sparse region around each bin, and the rows flagged by leave-one-out."""
    shape = first.covers_bin.shape[1], second.covers_bin.shape[1]
    row_bins = first.row_bins * shape[1] + second.row_bins
    counts = np.bincount(row_bins, minlength=shape[0] * shape[1]).reshape(shape).astype(np.float64)
    observed = first.covers_bin @ counts @ second.covers_bin.T
    expected = np.outer(first.covers_bin @ counts.sum(1), second.covers_bin @ counts.sum(0))
    expected /= len(row_bins)
    max_observed = np.minimum(_MAX_OBSERVED_FRACTION * expected, _MAX_OBSERVED_COUNT)
    max_observed[expected < _MIN_EXPECTED_COUNT] = -np.inf
    rectangles = np.argwhere(observed <= max_observed)
    if not len(rectangles):
        return [], np.empty(0, np.int64)

    rectangles = rectangles[np.argsort(-expected[*rectangles.T], kind="stable")]
    covers = first.covers_bin[rectangles[:, 0], :, None] & second.covers_bin[rectangles[:, 1], None]
    largest_per_bin = covers.argmax(axis=0)[covers.any(axis=0)]
    regions = [
        SparseRegion(
            features,
            lower=(float(first.lower[i]), float(second.lower[j])),
            upper=(float(first.upper[i]), float(second.upper[j])),
            row_count=float(observed[i, j]),
            expected_count=float(expected[i, j]),
        )
        for i, j in rectangles[np.unique(largest_per_bin)]
    ]
    is_flagged_bin = first.covers_bin.T @ (observed - 1 <= max_observed) @ second.covers_bin
    return regions, np.flatnonzero(is_flagged_bin.ravel()[row_bins])


class _PackedRegions(NamedTuple):
    """Regions as arrays, in which a missing value is infinity."""

    features: Ints
    axes: Ints  # Shape (regions, 2): indices into `features`.
    bounds: Floats  # Shape (regions, 2, 2): the inclusive minimum and maximum along each axis.
    pair_ids: Ints


class SparseRegionMatcher:
    """Finds the rows that lie in sparse regions. A row matches only the first region of a pair."""

    def __init__(self, regions: Sequence[SparseRegion], support_factor: float) -> None:
        self._support_factor = support_factor
        pairs = np.array([region.features for region in regions], np.int64).reshape(-1, 2)
        features, axes = np.unique(pairs, return_inverse=True)
        lower = np.array([region.lower for region in regions]).reshape(-1, 2)
        upper = np.array([region.upper for region in regions]).reshape(-1, 2)
        bounds = np.stack([lower, np.nextafter(upper, -np.inf)], axis=2)
        self._packed = _PackedRegions(
            features,
            axes.reshape(-1, 2),
            np.where(np.isnan(bounds), np.inf, bounds),
            np.unique(pairs, axis=0, return_inverse=True)[1].ravel(),
        )

    def flag_rows(self, x: Floats, support: Floats, flags: Flags) -> Ints:
        """Reduce `support` and set `flags` in place, and return (row, region) index pairs."""
        if not len(self._packed.pair_ids) or not x.shape[1]:
            return _NO_MATCHES

        def flag_block(start: int, stop: int) -> Ints:
            return _flag_rows(self._packed, x, start, stop, self._support_factor, support, flags)

        matches = map_blocks(flag_block, x.shape[1], BLOCK_ROW_COUNT)
        return matches[0] if len(matches) == 1 else np.concatenate(matches)


@inline_kernel
def _is_within(value: float, low: float, high: float) -> bool:
    return (low <= value) & (value <= high)


@kernel
def _flag_rows(
    regions: _PackedRegions,
    x: Floats,
    start: int,
    stop: int,
    support_factor: float,
    support: Floats,
    flags: Flags,
) -> Ints:
    """Lower `support` and set `flags` in sparse regions, and return the (row, region) pairs."""
    row_count = stop - start
    values = np.empty((len(regions.features), row_count))
    for axis, feature in enumerate(regions.features):
        axis_values = values[axis]
        raw_values = x[feature, start:stop]
        row_flags = flags[feature, start:stop]
        for i in range(len(axis_values)):
            axis_values[i] = np.inf if row_flags[i] & MISSING else min(raw_values[i], _MAX_FLOAT)

    matches = [start][:0]  # An empty list whose type Numba can infer.
    last_pair_ids = np.full(row_count, -1)
    for region in range(len(regions.pair_ids)):
        first = values[regions.axes[region, 0]]
        second = values[regions.axes[region, 1]]
        low_1, high_1 = regions.bounds[region, 0, 0], regions.bounds[region, 0, 1]
        low_2, high_2 = regions.bounds[region, 1, 0], regions.bounds[region, 1, 1]
        for scan_start in range(0, row_count, _SCAN_LENGTH):
            # Matches are rare, so they are first counted in a loop that vectorizes.
            scan_stop = min(scan_start + _SCAN_LENGTH, row_count)
            count = 0
            for i in range(scan_start, scan_stop):
                k = np.uint64(i)
                count += _is_within(first[k], low_1, high_1) & _is_within(second[k], low_2, high_2)
            if not count:
                continue
            for i in range(scan_start, scan_stop):
                inside = _is_within(first[i], low_1, high_1) & _is_within(second[i], low_2, high_2)
                if inside and last_pair_ids[i] != regions.pair_ids[region]:
                    last_pair_ids[i] = regions.pair_ids[region]
                    matches.append(start + i)
                    matches.append(region)
                    for feature in regions.features[regions.axes[region]]:
                        if not flags[feature, start + i] & COMBINATION:
                            support[feature, start + i] *= support_factor
                            flags[feature, start + i] |= COMBINATION
    return np.array(matches).reshape(-1, 2)
