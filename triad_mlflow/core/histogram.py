"""The stored summary of one feature's training values: counts in bins, never a row's value."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from triad_mlflow.core.arrays import Floats, Ints, sum_by_group
from triad_mlflow.core.binning import MIN_ANONYMOUS_COUNT, find_round_cut

DECILES = np.arange(1, 10) / 10
# Support counts the rows within 1/80 of the range, so bins of 1/160 resolve that window.
_BINS_PER_RANGE = 160
# In dense regions, bins are subdivided to this fraction of the radius that holds a quarter of the
# rows. They then follow the quantiles, and resolve the window on the local scale too.
_WIDTH_PER_RADIUS = 0.08
_MAX_SUBDIVISIONS = 60
_QUANTILE_LEVELS = np.linspace(0, 1, 257)
_LEVELS_PER_QUARTER = 64


class Deciles(NamedTuple):
    """Row counts in bins `cuts[k - 1] <= x < cuts[k]`, each of which ends at a decile."""

    cuts: Floats
    counts: Floats

    @classmethod
    def from_counts(cls, distinct_values: Floats, counts: Floats) -> Self:
        """Compute deciles from ascending `distinct_values` and the row count of each."""
        cumulative = np.cumsum(counts) / counts.sum()
        decile_indices = np.searchsorted(cumulative, DECILES - 1e-12)
        last_indices = np.union1d(decile_indices, find_index_before_majority(counts))
        cuts = []
        for index in last_indices[last_indices < len(counts) - 1]:
            low, high = distinct_values[index : index + 2]
            if counts[index] >= MIN_ANONYMOUS_COUNT:
                high = low + (high - low) / 100  # Just above a tie, allowing for rounding error.
            cuts.append(find_round_cut(low, high))
        bins = np.searchsorted(cuts, distinct_values, side="right")
        return cls(np.array(cuts, np.float64), sum_by_group(bins, counts))

    def count_values(self, values: Floats, weights: Floats) -> Floats:
        """Return the total weight of `values` in each bin."""
        bins = np.searchsorted(self.cuts, values, side="right")
        return sum_by_group(bins, weights, len(self.counts))


def find_index_before_majority(counts: Floats) -> Ints:
    """Return the index before a value held by half the rows, so that it can have its own bin."""
    return np.flatnonzero(counts[1:] >= counts.sum() / 2)


@dataclass(frozen=True)
class Histogram:
    """Row counts in the non-empty bins `lower <= x < upper`. Category k is the bin [k, k + 1)."""

    lower: Floats
    upper: Floats
    counts: Floats
    missing_count: float
    codes: Floats  # Encoded values that are declared to mean "missing". They are in no bin.
    code_counts: Floats
    n_levels: int | None = None  # None for a numeric feature.
    minimum: float = np.nan
    maximum: float = np.nan
    spread: float = np.nan  # The 1%-99% range, or the full range if that is 0.
    # The following are known only where a numeric feature's values were counted.
    single_values: Floats | None = None  # Per bin: its only value if enough rows have it, or NaN.
    decile_cuts: Floats | None = None
    decile_counts: Floats | None = None

    @property
    def total_count(self) -> float:
        """The number of rows, including those with a missing value or a missing code."""
        return float(self.counts.sum() + self.missing_count + self.code_counts.sum())

    @cached_property
    def round_values(self) -> Floats:
        """The number with the fewest digits in each bin. For an integer feature it is exact."""
        values = self.lower
        if len(values) and self.n_levels is None:
            default_digits = 3 - int(np.floor(np.log10(self.spread)))
            finest_digits = -int(np.floor(np.log10(np.min(self.upper - self.lower))))
            for digits in range(max(default_digits, finest_digits), default_digits - 6, -1):
                rounded = np.round((self.lower + self.upper) / 2, digits)
                values = np.where((rounded >= self.lower) & (rounded < self.upper), rounded, values)
        if self.single_values is None:
            return values
        return np.where(np.isnan(self.single_values), values, self.single_values)

    def round_to_bins(self, values: Floats) -> Floats:
        """Replace each value with the round value of its bin."""
        return np.where(np.isnan(values), np.nan, self.round_values[self._find_bins(values)])

    def sample_values(self, size: int, generator: np.random.Generator) -> Floats:
        """Draw `size` synthetic values with the training frequency of each bin."""
        values = self.round_values
        if self.n_levels is None:
            values = np.clip(values, self.minimum, self.maximum)
        counts = np.r_[self.counts, self.code_counts, self.missing_count]
        indices = generator.choice(len(counts), size, p=counts / counts.sum())
        return np.asarray(np.r_[values, self.codes, np.nan][indices])

    def can_contain(self, value: float) -> bool:
        """Return whether training had `value`, or a value in the same bin."""
        is_out_of_range = value < self.minimum or value > self.maximum
        is_in_bin = ((self.lower <= value) & (value < self.upper)).any() and not is_out_of_range
        return bool(is_in_bin or self.code_counts[self.codes == value].any())

    def count_below(self, values: Floats) -> Floats:
        """Return the number of rows below each value, interpolating linearly within a bin."""
        if not len(self.counts):
            return np.zeros(len(values))
        bins = self._find_bins(values)
        lower = self.lower[bins]
        upper = self.upper[bins]
        fraction_below = (np.clip(values, lower, upper) - lower) / (upper - lower)
        return np.asarray(np.cumsum(self.counts)[bins] - self.counts[bins] * (1 - fraction_below))

    def compute_local_range(self, values: Floats, locality: float) -> Floats:
        """Return `spread` for each value, reduced where a long tail dwarfs the nearby rows."""
        if self.n_levels is not None or not len(self.counts):
            return np.full(len(values), self.spread)
        cumulative = np.repeat(np.append(0, np.cumsum(self.counts)), 2)[1:-1]
        edges = np.column_stack([self.lower, self.upper]).ravel()
        with np.errstate(all="ignore"):
            quantiles = np.interp(_QUANTILE_LEVELS * cumulative[-1], cumulative, edges)
            radius = _compute_quarter_radius(quantiles, values)
            return np.asarray(self.spread / np.fmax(1, locality * self.spread / radius))

    def find_quantile_bins(self, fractions: Floats) -> Ints:
        """Return the distinct indices of the bins that contain these quantiles."""
        bins = np.unique(np.searchsorted(np.cumsum(self.counts), fractions * self.counts.sum()))
        return np.asarray(bins[bins < len(self.counts)], np.int64)

    def _find_bins(self, values: Floats) -> Ints:
        return np.asarray(np.maximum(np.searchsorted(self.lower, values, side="right") - 1, 0))


def build_histogram(
    values: Floats, codes: Sequence[float], n_levels: int | None, counts: Floats | None = None
) -> Histogram:
    """Return the histogram of an encoded column. Each value counts as `counts` rows, or as one."""
    counts = np.ones(len(values)) if counts is None else counts
    code_values = np.array(codes, np.float64)
    missing_fields = (
        float(counts[np.isnan(values)].sum()),
        code_values,
        np.array([counts[values == code].sum() for code in code_values], np.float64),
    )
    is_ordinary = np.isfinite(values) & ~np.isin(values, code_values) & (counts > 0)
    if n_levels is not None:
        is_ordinary &= values < n_levels
    distinct, indices = np.unique(values[is_ordinary], return_inverse=True)
    counts = sum_by_group(indices, counts[is_ordinary])
    if n_levels is not None or not len(distinct):
        return Histogram(distinct, distinct + 1, counts, *missing_fields, n_levels)

    cumulative = np.cumsum(counts)
    cumulative /= cumulative[-1]
    low, high = distinct[np.searchsorted(cumulative, [0.01, 0.99])]
    spread = _get_positive_spread(high - low, distinct[0], distinct[-1])
    quantiles = distinct[np.searchsorted(cumulative, _QUANTILE_LEVELS)]
    lower, upper = _compute_bin_edges(distinct, spread, _compute_max_widths(distinct, quantiles))
    first = np.unique(lower, return_index=True)[1]
    is_single_valued = np.diff(first, append=len(distinct)) == 1
    is_anonymous = sum_by_group(indices)[first] >= MIN_ANONYMOUS_COUNT
    deciles = Deciles.from_counts(distinct, counts)
    return Histogram(
        lower[first],
        upper[first],
        np.add.reduceat(counts, first),
        *missing_fields,
        minimum=float(distinct[0]),
        maximum=float(distinct[-1]),
        spread=spread,
        single_values=np.where(is_single_valued & is_anonymous, distinct[first], np.nan),
        decile_cuts=deciles.cuts,
        decile_counts=deciles.counts,
    )


def build_histogram_from_edges(edges: Floats, counts: Floats, missing_count: float) -> Histogram:
    """Return the histogram of a numeric feature from the row `counts` between `edges`."""
    low, high = np.interp([0.01, 0.99], np.append(0, np.cumsum(counts)) / counts.sum(), edges)
    lower = edges[:-1]
    upper = np.append(edges[1:-1], np.nextafter(edges[-1], np.inf))
    is_used = (counts > 0) & (upper > lower)
    return Histogram(
        lower[is_used],
        upper[is_used],
        counts[is_used],
        missing_count,
        codes=np.empty(0),
        code_counts=np.empty(0),
        minimum=float(edges[0]),
        maximum=float(edges[-1]),
        spread=_get_positive_spread(high - low, edges[0], edges[-1]),
    )


def _get_positive_spread(central_range: float, minimum: float, maximum: float) -> float:
    # A constant gets a tiny range, so that any other value is many ranges away.
    return float(central_range or float(maximum) - float(minimum) or 1e-6 * max(abs(minimum), 1.0))


def _compute_quarter_radius(quantiles: Floats, values: Floats) -> Floats:
    """Return the radius around each value that contains a quarter of the rows."""
    low = quantiles[:-_LEVELS_PER_QUARTER]
    high = quantiles[_LEVELS_PER_QUARTER:]
    next_window = np.searchsorted(low / 2 + high / 2, values)
    nearest = np.clip([next_window - 1, next_window], 0, len(low) - 1)
    return np.asarray(np.maximum(values - low[nearest], high[nearest] - values).min(axis=0))


def _compute_max_widths(distinct: Floats, quantiles: Floats) -> Floats:
    """Return the widest acceptable bin for each value. A frequent value need only be isolated."""
    with np.errstate(over="ignore"):
        gaps = np.diff(distinct, prepend=-np.inf, append=np.inf)
        nearest_gap = np.minimum(gaps[:-1], gaps[1:])
        radius = np.maximum(_compute_quarter_radius(quantiles, distinct), nearest_gap)
    return np.asarray(np.maximum(_WIDTH_PER_RADIUS * radius, 1e-9 * np.abs(distinct)))


def _compute_bin_edges(
    distinct: Floats, spread: float, max_widths: Floats
) -> tuple[Floats, Floats]:
    """Return each value's bin edges, dividing wide bins by 2 and 5 in turn to keep edges round."""
    digits = 1 - int(np.floor(np.log10(spread / _BINS_PER_RANGE)))
    width = round(spread / _BINS_PER_RANGE, digits)
    lower, upper = _compute_grid_edges(distinct, width, digits)
    for subdivision in range(_MAX_SUBDIVISIONS):
        is_wide = np.isin(lower, lower[width > max_widths])
        if not is_wide.any():
            break
        if subdivision % 2:
            width /= 5
        else:
            width /= 2
            digits += 1
        finer_edges = _compute_grid_edges(distinct[is_wide], width, digits)
        lower[is_wide], upper[is_wide] = np.clip(finer_edges, lower[is_wide], upper[is_wide])
    return lower, upper


def _compute_grid_edges(values: Floats, width: float, digits: int) -> tuple[Floats, Floats]:
    """Return each value's bin edges on a grid of round numbers, which reveal no training value."""

    def get_edge(index: Floats) -> Floats:
        with np.errstate(over="ignore"):
            edge = np.round(index * width, digits)
        return np.where(np.isfinite(edge), edge, values)

    with np.errstate(over="ignore"):
        index = np.floor(values / width)
    index += (get_edge(index + 1) <= values).astype(float) - (get_edge(index) > values)
    lower = np.minimum(get_edge(index), values)
    return lower, np.maximum(get_edge(index + 1), np.nextafter(values, np.inf))
