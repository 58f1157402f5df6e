"""Local support: a factor in [0, 1] for the amount of training data near each value."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from triad_mlflow.core.arrays import Bools, Flags, Floats, Ints, compute_offsets
from triad_mlflow.core.binning import assign_bins, get_bin_starts, get_level_cuts, search_bins
from triad_mlflow.core.histogram import Histogram
from triad_mlflow.core.runtime import kernel, map_blocks
from triad_mlflow.core.settings import Constants

# The bit flags that describe a value.
MISSING = 1
OOV = 2  # Out of the training range, or an unseen category.
SPARSE = 4
COMBINATION = 8  # In a sparse region, together with another feature's value.
LOW_DATA = OOV | SPARSE | COMBINATION

BLOCK_ROW_COUNT = 4096
# A value is SPARSE below this multiple of the row count that gives full support.
_SPARSE_MULTIPLE = 3

StepFunctions = Mapping[int, tuple[Floats, Floats]]
"""Cuts and a value per bin, by feature index. An omitted feature has the value 0."""


class SupportSteps(NamedTuple):
    """One feature's support, before any decay, and its flags in each bin."""

    cuts: Floats
    support: Floats
    flags: Flags


class _PackedSteps(NamedTuple):
    """All features' `SupportSteps`, concatenated."""

    cuts: Floats
    cut_offsets: Ints  # The bins of feature j start at cut_offsets[j] + 2 * j.
    support: Floats
    flags: Flags
    # Per feature: minimum, maximum, the decay rate beyond each, and the negative-value factor.
    decay: Floats


class Support:
    """Looks up support and flags in step functions that are built from the training histograms.

    Unless `is_local`, support is 1 for every seen value and only the out-of-range decay remains.
    """

    def __init__(
        self, histograms: Sequence[Histogram], constants: Constants, lam: float, is_local: bool
    ) -> None:
        self._histograms = histograms
        self._constants = constants
        self._lam = lam
        self._packed = _pack_steps(
            [_compute_steps(histogram, constants, is_local) for histogram in histograms],
            np.array([_compute_decay(histogram, constants, lam) for histogram in histograms]),
        )

    def compute_support(self, x: Floats) -> tuple[Floats, Flags]:
        """Return the support and the flags of each value in the feature matrix."""
        support = np.empty(x.shape)
        flags = np.empty(x.shape, np.uint8)
        map_blocks(
            lambda start, stop: _look_up_support(self._packed, x, start, stop, support, flags),
            x.shape[1],
            BLOCK_ROW_COUNT,
        )
        return support, flags

    def get_steps(self, feature: int) -> SupportSteps:
        """Return the step function of the feature with this index."""
        packed = self._packed
        start, stop = packed.cut_offsets[feature : feature + 2]
        bins = slice(start + 2 * feature, stop + 2 * feature + 2)
        return SupportSteps(packed.cuts[start:stop], packed.support[bins], packed.flags[bins])

    def to_decay_only(self) -> "Support":
        """Return the same support with `is_local=False`."""
        return Support(self._histograms, self._constants, self._lam, is_local=False)

    def relax_for_strong_effects(self, strong_fractions: StepFunctions) -> "Support":
        """Return a copy that does not discount these fractions, except for unseen values."""

        def relax_support(feature: int, support: Floats, flags: Flags, fraction: Floats) -> Floats:
            is_supported = _can_have_support(flags, self._packed.decay[feature, 0])
            return np.asarray(support + (1 - support) * fraction * is_supported)

        return self._combine_steps(strong_fractions, relax_support)

    def multiply_by(self, factors: StepFunctions) -> "Support":
        """Return a copy whose support is multiplied by `factors`."""
        return self._combine_steps(factors, lambda _, support, flags, factor: support * factor)

    def _combine_steps(
        self, functions: StepFunctions, combine: Callable[[int, Floats, Flags, Floats], Floats]
    ) -> "Support":
        """Return a copy in which each feature's support is combined with another step function."""
        all_steps = []
        for feature in range(len(self._histograms)):
            steps = self.get_steps(feature)
            other_cuts, other_values = functions.get(feature, (np.empty(0), np.zeros(2)))
            cuts = np.union1d(steps.cuts, other_cuts)
            bins = assign_bins(steps.cuts, get_bin_starts(cuts))
            values = other_values[assign_bins(other_cuts, get_bin_starts(cuts))]
            support = combine(feature, steps.support[bins], steps.flags[bins], values)
            all_steps.append(_merge_equal_steps(cuts, support, steps.flags[bins]))
        result = copy.copy(self)
        result._packed = _pack_steps(all_steps, self._packed.decay)
        return result


def _pack_steps(all_steps: Sequence[SupportSteps], decay: Floats) -> _PackedSteps:
    cuts, support, flags = map(np.concatenate, zip(*all_steps, strict=True))
    cut_offsets = compute_offsets([len(steps.cuts) for steps in all_steps])
    return _PackedSteps(cuts, cut_offsets, support, flags, decay)


def _compute_decay(histogram: Histogram, constants: Constants, lam: float) -> Floats:
    """Return one feature's row of `_PackedSteps.decay`."""
    ends = np.array([histogram.minimum, histogram.maximum])
    with np.errstate(all="ignore"):
        local_ranges = histogram.compute_local_range(ends, constants.locality)
        rates = constants.decay_per_range * lam / local_ranges
    return np.append([ends, rates], constants.negative_support if histogram.minimum >= 0 else 1.0)


def _compute_steps(histogram: Histogram, constants: Constants, is_local: bool) -> SupportSteps:
    """Return one feature's local support and flags, as a step function of its value."""
    cuts, counts, flags = _count_nearby_rows(histogram, constants)
    counts = np.append(histogram.missing_count, counts)
    flags = np.append(0, flags)
    code_bins = np.searchsorted(cuts, histogram.codes, side="right") + 1
    counts[code_bins] = histogram.code_counts
    missing_bins = np.append(0, code_bins)
    flags[missing_bins] = np.where(counts[missing_bins] > 0, MISSING, MISSING | OOV)

    relative_count = histogram.total_count / constants.full_support_divisor
    full_count = max(1.0, min(constants.full_support_count, relative_count))
    flags[(flags & OOV == 0) & (counts < _SPARSE_MULTIPLE * full_count)] |= SPARSE
    if is_local:
        support = np.minimum(1.0, np.round(counts, 9) / full_count)
    else:
        support = _can_have_support(flags, histogram.minimum).astype(np.float64)
    return _merge_equal_steps(cuts, support, flags)


def _count_nearby_rows(histogram: Histogram, constants: Constants) -> tuple[Floats, Floats, Flags]:
    """Return cuts, and the count of nearby rows and the OOV flag for each non-missing bin."""
    minimum = histogram.minimum
    maximum = histogram.maximum
    if histogram.n_levels is not None:
        cuts = get_level_cuts(histogram.n_levels)
        counts = np.diff(histogram.count_below(np.r_[0.0, cuts, np.inf]))
        return cuts, counts, np.where(counts > 0, 0, OOV)
    code_cuts = np.union1d(histogram.codes, np.nextafter(histogram.codes, np.inf))
    if not len(histogram.counts):
        return code_cuts, np.zeros(len(code_cuts) + 1), np.full(len(code_cuts) + 1, OOV)

    def compute_radius(values: Floats) -> Floats:
        local_range = histogram.compute_local_range(values, constants.locality)
        return local_range / constants.windows_per_range

    edges = np.concatenate([histogram.lower, histogram.upper])
    window_edges = (edges + np.outer([-1, 1], compute_radius(edges))).ravel()
    window_edges = window_edges[(window_edges > minimum) & (window_edges < maximum)]
    cuts = np.unique(np.r_[window_edges, minimum, np.nextafter(maximum, np.inf), code_cuts])
    starts = np.append(-np.inf, cuts)
    stops = np.append(cuts, np.inf)
    centers = np.clip(starts / 2 + stops / 2, minimum, maximum)
    radius = compute_radius(centers)
    counts = histogram.count_below(centers + radius) - histogram.count_below(centers - radius)
    return cuts, counts, np.where((stops <= minimum) | (starts > maximum), OOV, 0)


def _can_have_support(flags: Flags, minimum: float) -> Bools:
    """Return which bins were seen in training, or are out-of-range numbers whose support decays."""
    return np.asarray((flags & OOV == 0) | ((flags == OOV) & ~np.isnan(minimum)))


def _merge_equal_steps(cuts: Floats, support: Floats, flags: Flags) -> SupportSteps:
    """Merge equal adjacent bins, which shortens the binary search."""
    has_change = (np.diff(support[1:]) != 0) | (np.diff(flags[1:]) != 0)
    is_first = np.concatenate([[True, True], has_change])
    return SupportSteps(cuts[has_change], support[is_first], flags[is_first].astype(np.uint8))


@kernel
def _look_up_support(
    steps: _PackedSteps, x: Floats, start: int, stop: int, support: Floats, flags: Flags
) -> None:
    """Write the `support` and `flags` of the rows from `start` to `stop`."""
    bins = np.empty(stop - start, np.int64)
    for feature in range(len(x)):
        offset = steps.cut_offsets[feature]
        values = x[feature, start:stop]
        search_bins(steps.cuts[offset : steps.cut_offsets[feature + 1]], values, bins)
        bin_support = steps.support[offset + 2 * feature :]
        bin_flags = steps.flags[offset + 2 * feature :]
        minimum, maximum, rate_below, rate_above, negative_factor = steps.decay[feature]
        row_support = support[feature, start:stop]
        row_flags = flags[feature, start:stop]
        for i in range(len(bins)):
            row_support[i] = bin_support[np.uint64(bins[i])]
            row_flags[i] = bin_flags[np.uint64(bins[i])]
            if row_flags[i] == OOV and rate_below > 0:
                below = minimum - values[i]
                above = values[i] - maximum
                row_support[i] *= np.exp(-(rate_below * below if below > 0 else rate_above * above))
                row_support[i] *= negative_factor if values[i] < 0 else 1.0
