"""Row hashing, to estimate duplicate rows and the overlap of a data set with the training rows.

Each distinct training row sets one bit of a filter that ends up half full. Half of all other rows
also hit a set bit, so one hit proves nothing about a person, while the excess of hits over many
rows estimates the overlap. Saved models depend on the hash functions, which must never change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

from triad_mlflow.core.arrays import Bools, Floats, Ints, sum_by_group
from triad_mlflow.core.histogram import Histogram
from triad_mlflow.core.runtime import kernel

Hashes = NDArray[np.uint64]

# One true holdout in 2,000 is this many standard errors above an overlap of 0.
OVERLAP_Z_THRESHOLD = 3.3

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)
_GRID_STEPS_PER_RANGE = 256
_GRID_OFFSET = 0.4142  # Keeps round numbers away from the grid's edges.

_MAX_SAMPLE_SIZE = 1 << 14
_MAX_TESTED_FACTOR = 100
_SIGNIFICANCE_LEVEL = 1e-6
_MAX_COPY_COUNT = 20
# The overlap is unknown if more new rows than this equal a training row by coincidence.
_MAX_COINCIDENCE_RATE = 0.8
_COINCIDENCE_ERROR = 0.05
_MAX_STANDARD_ERROR = 0.25
_MIN_DISTINCT_COUNT = 12


def hash_rows(x: Floats, nan_value: float, initial: Hashes | None = None) -> Hashes:
    """Return the SplitMix64 hash of each row, continuing from `initial`. NaN is `nan_value`."""
    hashes = np.zeros(x.shape[1], np.uint64) if initial is None else initial.copy()
    values = np.require(x, np.float64, ["C", "W"])
    _update_hashes(values, values.view(np.uint64), np.float64(nan_value).view(np.uint64), hashes)
    return hashes


@kernel
def _update_hashes(values: Floats, bits: Hashes, nan_bits: np.uint64, hashes: Hashes) -> None:
    """Mix every column of `values` into the row `hashes`, in place, with SplitMix64."""
    for column in range(len(values)):
        for i in range(len(hashes)):
            value_bits = nan_bits if np.isnan(values[column, i]) else bits[column, i]
            state = hashes[i] + value_bits + _INCREMENT
            state = (state ^ state >> np.uint64(30)) * _FIRST_MULTIPLIER
            state = (state ^ state >> np.uint64(27)) * _SECOND_MULTIPLIER
            hashes[i] = state ^ state >> np.uint64(31)


def hash_quantized_rows(x: Floats, grid_steps: Floats) -> Hashes:
    """Hash rows on a grid, so that rounding in an export does not change the hash."""
    with np.errstate(over="ignore"):
        positions = x / np.reshape(grid_steps, (-1, 1))
    positions += _GRID_OFFSET
    return hash_rows(np.floor(positions, out=positions), 0.5)


@dataclass(frozen=True)
class DistinctRowSample:
    """The distinct rows with the smallest hashes, which are a uniform sample. Merges with `+`."""

    row_count: int
    hashes: Hashes  # Ascending.
    copy_counts: Floats

    @classmethod
    def from_hashes(cls, hashes: Hashes) -> Self:
        """Sample from one hash per row."""
        distinct, copy_counts = np.unique(hashes, return_counts=True)
        copy_counts = copy_counts[:_MAX_SAMPLE_SIZE].astype(np.float64)
        return cls(len(hashes), distinct[:_MAX_SAMPLE_SIZE].copy(), copy_counts.astype(np.float64))

    def __add__(self, other: Self) -> Self:
        distinct, indices = np.unique(np.append(self.hashes, other.hashes), return_inverse=True)
        copy_counts = sum_by_group(indices, np.append(self.copy_counts, other.copy_counts))
        row_count = self.row_count + other.row_count
        return type(self)(row_count, distinct[:_MAX_SAMPLE_SIZE], copy_counts[:_MAX_SAMPLE_SIZE])

    @property
    def distinct_count(self) -> float:
        """The number of distinct rows: exact while all fit the sample, and then within about 1%."""
        if len(self.hashes) < _MAX_SAMPLE_SIZE:
            return len(self.hashes)
        return _MAX_SAMPLE_SIZE * 2.0**64 / float(self.hashes[-1])

    def estimate_min_distinct_count(self, row_count: int) -> float:
        """Return a lower bound on the distinct rows in another sample of `row_count` rows.

        Beyond this sample's size it is Chao's extrapolation, from the rows seen once and twice.
        """
        if row_count <= self.row_count:
            return self.distinct_count * row_count / self.row_count
        scale = self.distinct_count / len(self.hashes)
        once = scale * np.count_nonzero(self.copy_counts == 1)
        twice = scale * np.count_nonzero(self.copy_counts == 2)
        unseen = once**2 / (2 * (twice + scale))
        growth = (row_count / self.row_count - 1) * once / unseen if once else 0.0
        return float(self.distinct_count - unseen * np.expm1(-growth))

    def find_repetition_factor(self) -> int:
        """Return how many times the data set was repeated, or 1 if there is no sign of that.

        Independent rows can be equal, as when all features are categories. But for any k >= 2,
        at most half of the distinct ones are then expected to occur a multiple of k times.
        """
        if 2 * np.count_nonzero(self.copy_counts == 1) >= len(self.copy_counts):
            return 1
        median = int(np.median(self.copy_counts))
        for factor in sorted({*range(2, min(median, _MAX_TESTED_FACTOR)), median}, reverse=True):
            multiple_count = np.count_nonzero(self.copy_counts % factor == 0)
            p_value = special.bdtrc(multiple_count - 1, len(self.copy_counts), 0.5)
            if p_value < _SIGNIFICANCE_LEVEL:
                return factor
        return 1


class OverlapEstimate(NamedTuple):
    """The fraction of rows that are training rows. Both fields are NaN if it is unknown."""

    fraction: float = np.nan
    standard_error: float = np.nan


@dataclass(frozen=True)
class TrainingFilter:
    """A half-full Bloom filter of the training rows."""

    bits: Bools
    # `pattern_counts[k]` distinct training rows each occurred `multiplicities[k]` times by chance.
    multiplicities: Ints
    pattern_counts: Ints
    grid_steps: Floats  # Per feature: closer values usually hash alike.

    @classmethod
    def from_rows(cls, x: Floats, histograms: Sequence[Histogram]) -> Self:
        """Build the filter of the training matrix `x`."""
        spreads = np.array([histogram.spread for histogram in histograms])
        steps = np.nan_to_num(spreads / _GRID_STEPS_PER_RANGE, nan=1.0)
        all_hashes = hash_quantized_rows(x, steps)
        hashes, first_indices, counts = np.unique(all_hashes, return_index=True, return_counts=True)
        bits = np.zeros(int(np.ceil(len(hashes) / np.log(2))), bool)
        bits[hashes % np.uint64(len(bits))] = True

        # Copies from oversampling or joins say nothing about coincidences. A repeated row counts
        # as copied if each half of its features is unique, and if most are copied then all are.
        is_repeated = (counts > 1) & (counts <= _MAX_COPY_COUNT)
        is_copied = is_repeated.copy()
        if is_repeated.any():
            for half in (slice(0, None, 2), slice(1, None, 2)):
                halves = hash_quantized_rows(x[half][:, first_indices], steps[half])
                _, indices, half_counts = np.unique(halves, return_inverse=True, return_counts=True)
                is_copied &= half_counts[indices] == 1
        counts[is_repeated if is_copied.sum() > is_repeated.sum() / 2 else is_copied] = 1
        return cls(bits, *np.unique(counts, return_counts=True), steps)

    def estimate_coincidences(self, row_count: int) -> float:
        """Return how many distinct training rows would recur among `row_count` new rows."""
        once = self.pattern_counts[self.multiplicities == 1].sum()
        twice = self.pattern_counts[self.multiplicities == 2].sum()
        # The Good-Turing estimate of the true frequency of a row that was seen once.
        singleton_frequency = min(1.0, 2 * twice / max(once, 1))
        frequencies = np.where(self.multiplicities == 1, singleton_frequency, self.multiplicities)
        rates = frequencies / (self.multiplicities @ self.pattern_counts)
        return float(self.pattern_counts @ -np.expm1(-row_count * rates))


class OverlapAccumulator(DistinctRowSample):
    """A sample of the evaluated rows, hashed on the training filter's grid."""

    @classmethod
    def from_rows(cls, training: TrainingFilter | None, x: Floats, is_selected: Bools) -> Self:
        """Sample the selected rows of `x`. Without a filter the sample is empty."""
        if training is None or not is_selected.any():
            return cls.from_hashes(np.empty(0, np.uint64))
        return cls.from_hashes(hash_quantized_rows(x, training.grid_steps)[is_selected])

    def estimate_overlap(self, training: TrainingFilter | None) -> OverlapEstimate:
        """Estimate the fraction of the rows that are in the `training` filter."""
        if training is None or len(self.hashes) < _MIN_DISTINCT_COUNT:
            return OverlapEstimate()
        coincidence_rate = training.estimate_coincidences(self.row_count) / self.distinct_count
        fill_rate = float(training.bits.mean())
        if coincidence_rate > _MAX_COINCIDENCE_RATE or fill_rate == 1:
            return OverlapEstimate()
        null_rate = fill_rate + (1 - fill_rate) * coincidence_rate
        hits = training.bits[self.hashes % np.uint64(len(training.bits))]

        def estimate_weighted(weights: Floats) -> OverlapEstimate:
            excess = (weights @ hits / weights.sum() - null_rate) / (1 - null_rate)
            error = np.sqrt(null_rate * (1 - null_rate) * (weights @ weights)) / weights.sum()
            error += _COINCIDENCE_ERROR * (null_rate - fill_rate)
            return OverlapEstimate(max(0.0, float(excess)), float(error / (1 - null_rate)))

        distinct = estimate_weighted(np.ones(len(hits)))
        if coincidence_rate > _COINCIDENCE_ERROR:
            is_precise = distinct.standard_error <= _MAX_STANDARD_ERROR
            return distinct if is_precise else OverlapEstimate()
        # Equal rows are one observation, so copies count only if that is significantly higher.
        weighted = estimate_weighted(np.minimum(self.copy_counts, _MAX_COPY_COUNT))
        margin = OVERLAP_Z_THRESHOLD * (weighted.standard_error - distinct.standard_error)
        return weighted if weighted.fraction - distinct.fraction > margin else distinct
