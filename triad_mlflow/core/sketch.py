"""A mergeable histogram of bounded size, whose bins do not depend on the order of the rows.

Each value becomes a 64-bit key with the same order. A bin is the keys that share their leading
bits, and as few bits are dropped as keep the bin count within its limit. While the distinct values
fit, each has its own bin and every result is exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from triad_mlflow.core.arrays import Floats

Keys = NDArray[np.uint64]

FINE_BIN_COUNT = 1 << 16
COARSE_BIN_COUNT = 1 << 14
_SIGN_BIT = np.uint64(1 << 63)
_ROUNDING_BITS = np.uint64(12)  # Always dropped, so that rounding error does not split a tie.
_RANK_DECIMALS = 5
_INTERLEAVE_STEPS = [
    (16, 0x0000FFFF0000FFFF),
    (8, 0x00FF00FF00FF00FF),
    (4, 0x0F0F0F0F0F0F0F0F),
    (2, 0x3333333333333333),
    (1, 0x5555555555555555),
]


@dataclass(frozen=True)
class Sketch:
    """The sums of some columns in the bins of a value. Merges with `+`."""

    keys: Keys  # The smallest key in each bin, ascending.
    sums: Floats  # Shape (1 + columns, bins). The first row is the sum of the row weights.
    max_bin_count: int
    dropped_bits: int
    row_count: int

    @classmethod
    def from_values(
        cls,
        values: Floats,
        columns: Sequence[Floats],
        max_bin_count: int = COARSE_BIN_COUNT,
        weights: Floats | None = None,
    ) -> "Sketch":
        """Sum `columns` in bins of `values` whose widths are proportional to the value.

        `columns` are not multiplied by `weights`, so do that first to get weighted means.
        """
        bits = (values + 0.0).view(np.uint64)
        keys = np.where(bits & _SIGN_BIT, ~bits, bits | _SIGN_BIT) >> _ROUNDING_BITS
        return cls._from_keys(keys, columns, max_bin_count, weights)

    @classmethod
    def from_pairs(
        cls, first: Floats, second: Floats, columns: Sequence[Floats], weights: Floats | None = None
    ) -> "Sketch":
        """Sum `columns` in near-square bins of two values, each of order 1."""
        keys = _to_alternate_bits(first) << np.uint64(1) | _to_alternate_bits(second)
        return cls._from_keys(keys, columns, COARSE_BIN_COUNT, weights)

    @classmethod
    def _from_keys(
        cls, keys: Keys, columns: Sequence[Floats], max_bin_count: int, weights: Floats | None
    ) -> "Sketch":
        sums = np.array([np.ones(len(keys)) if weights is None else weights, *columns])
        return cls(keys, sums, max_bin_count, 0, len(keys))._merge_bins(np.argsort(keys))

    def __add__(self, other: "Sketch") -> "Sketch":
        keys = np.append(self.keys, other.keys)
        return Sketch(
            keys,
            np.hstack([self.sums, other.sums]),
            self.max_bin_count,
            max(self.dropped_bits, other.dropped_bits),
            self.row_count + other.row_count,
        )._merge_bins(np.argsort(keys, kind="stable"))

    @property
    def weights(self) -> Floats:
        """The total row weight in each bin."""
        return np.asarray(self.sums[0])

    def compute_means(self, column: int = 0) -> Floats:
        """Return the sum of a column in each bin, divided by the bin's weight."""
        return np.asarray(self.sums[1 + column] / self.weights)

    def compute_quantiles(self, fractions: Sequence[float] | Floats) -> Floats:
        """Return quantiles of the first column, which must increase with the binned value."""
        if not len(self.keys):
            return np.full(len(fractions), np.nan)
        # Rescaled to sum to `row_count`, so that the unit of the weights has no effect.
        cumulative = np.cumsum(self.weights)
        cumulative = np.round(cumulative * (self.row_count / cumulative[-1]), _RANK_DECIMALS)
        means = self.compute_means()
        ranks = np.clip(fractions, 0, 1) * (self.row_count - 1)
        low = means[cumulative.searchsorted(np.floor(ranks), "right")]
        high = means[cumulative.searchsorted(np.ceil(ranks), "right")]
        return np.asarray(low + (high - low) * (ranks % 1))

    def _merge_bins(self, order: NDArray[np.intp]) -> "Sketch":
        """Sort the bins by `order`, and drop key bits until at most `max_bin_count` remain."""
        if not len(order):
            return self
        keys = self.keys[order]
        dropped_bits = self.dropped_bits
        differences = keys[1:] ^ keys[:-1]
        if len(differences) >= self.max_bin_count:
            largest_merged = np.partition(differences, -self.max_bin_count)[-self.max_bin_count]
            dropped_bits = max(dropped_bits, int(largest_merged).bit_length())
        starts = np.flatnonzero(np.append(True, differences >> np.uint64(dropped_bits)))
        sums = np.add.reduceat(self.sums.take(order, axis=1), starts, axis=1)
        return replace(self, keys=keys[starts], sums=sums, dropped_bits=dropped_bits)


def _to_alternate_bits(values: Floats) -> Keys:
    """Quantize `values` to 32 bits, spread over the even bits of a Morton code."""
    bits = ((np.clip(np.arcsinh(values), -31, 31) + 32) * 2.0**26).astype(np.uint64)
    for shift, mask in _INTERLEAVE_STEPS:
        bits = (bits | bits << np.uint64(shift)) & np.uint64(mask)
    return np.asarray(bits)
