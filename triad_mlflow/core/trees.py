"""A tree ensemble in flat arrays, over an encoded matrix of shape (columns, rows)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triad_mlflow.core.arrays import Bools, Floats, Ints, sum_by_group
from triad_mlflow.core.runtime import inline_kernel, kernel

# The rules of a numeric split. A categorical split's rule is an offset into `category_left`.
BY_THRESHOLD = -1
ZERO_IS_MISSING = -2

# Saved models hold arrays of this type, so its field names and order are part of the format.
SPLIT = np.dtype(
    [
        ("threshold", np.float64),  # Values up to and including it go left.
        ("missing_left", np.float64),  # 1.0 or 0.0
        ("left_share", np.float64),  # The fraction of the split's training rows that went left.
        ("feature", np.int32),
        ("rule", np.int32),
        # A tree of m splits numbers them 0..m-1, parents first, and its leaves m..2m.
        ("left", np.int32),
        ("right", np.int32),
    ],
    align=True,
)


@dataclass(frozen=True)
class Forest:
    """Trees whose leaf values add up to the score, on the link scale."""

    splits: NDArray[np.void]
    split_offsets: Ints  # Per tree, then the total. Tree t's leaves start at split_offsets[t] + t.
    leaf_values: Floats
    leaf_counts: Floats  # The training rows, or their weight, in each leaf.
    category_left: Floats  # Per categorical split: 1.0 or 0.0 for each level, then for unseen.
    zero_threshold: float  # Magnitudes up to this are read as zero.

    @property
    def n_trees(self) -> int:
        """The number of trees, including constant ones."""
        return len(self.split_offsets) - 1

    @property
    def split_counts(self) -> Ints:
        """The number of splits in each tree."""
        return np.diff(self.split_offsets)

    @property
    def tree_counts(self) -> Floats:
        """The sum of `leaf_counts` in each tree."""
        return sum_by_group(self._leaf_trees, self.leaf_counts)

    @property
    def is_additive(self) -> bool:
        """Whether each tree splits on only one column."""
        return self.has_one_value_per_tree(self.splits["feature"])

    @property
    def constant(self) -> float:
        """The sum of the trees that have no split."""
        return float(self.leaf_values[self._is_constant_leaf].sum())

    @property
    def expected_value(self) -> float:
        """The mean score over the rows on which each tree was grown."""
        is_grown = ~self._is_constant_leaf
        fractions = self.leaf_counts[is_grown] / self.tree_counts[self._leaf_trees[is_grown]]
        return self.constant + float(fractions @ self.leaf_values[is_grown])

    @property
    def _leaf_trees(self) -> Ints:
        return np.repeat(np.arange(self.n_trees), self.split_counts + 1)

    @property
    def _is_constant_leaf(self) -> Bools:
        return np.asarray(self.split_counts[self._leaf_trees] == 0)

    def has_one_value_per_tree(self, split_values: NDArray[Any]) -> bool:
        """Return whether `split_values`, one per split, is constant within each tree."""
        roots = np.repeat(self.split_offsets[:-1], self.split_counts)
        return bool(np.all(split_values == split_values[roots]))

    def compute_cuts(self, column: int) -> Floats:
        """Return cuts such that every split on a numeric column is constant within each bin."""
        splits = self.splits[self.splits["feature"] == column]
        thresholds = splits["threshold"]
        zero_start = -self.zero_threshold
        if np.any(splits["rule"] == ZERO_IS_MISSING):
            thresholds = np.append(thresholds, [zero_start, self.zero_threshold])
        cuts = np.nextafter(thresholds[np.isfinite(thresholds)], np.inf)
        # `zero_start` is itself read as zero, so it lies above a split at that exact value.
        return np.unique(np.where(cuts == np.nextafter(zero_start, 0), zero_start, cuts))

    def score_column(self, column: int, values: Floats) -> Floats:
        """Return the sum, at `values`, of an additive forest's trees that split on `column`."""
        trees = np.flatnonzero(self.split_counts)
        trees = trees[self.splits["feature"][self.split_offsets[trees]] == column]
        x = np.broadcast_to(values, (column + 1, len(values)))
        return self.score_trees(trees, self.round_to_zero(x))

    def round_to_zero(self, x: Floats) -> Floats:
        """Return a contiguous copy of `x` with magnitudes up to `zero_threshold` set to 0."""
        return np.ascontiguousarray(np.where(np.abs(x) <= self.zero_threshold, 0.0, x))

    def score_trees(
        self, trees: Ints, x: Floats, weights: Floats | None = None, counts: Floats | None = None
    ) -> Floats:
        """Return the sum of the trees with these indices, for an `x` from `round_to_zero`.

        `counts`, of shape (2, splits), accumulates the row `weights` that arrive at each split and
        those that go left.
        """
        weights = np.ones(x.shape[1]) if weights is None else weights
        counts = np.zeros((2, len(self.splits))) if counts is None else counts
        arrays = self.splits, self.split_offsets, self.leaf_values, self.category_left
        return _score_trees(*arrays, trees, x, weights, counts)


@inline_kernel
def evaluate_split(split: Any, value: float, category_left: Floats) -> float:
    """Return 1.0 if `value` takes the left branch of `split`, and otherwise 0.0."""
    if np.isnan(value) or (split.rule == ZERO_IS_MISSING and value == 0.0):
        return split.missing_left  # type: ignore[no-any-return]
    if split.rule >= 0:
        return category_left[split.rule + int(value)]  # type: ignore[no-any-return]
    return 1.0 if value <= split.threshold else 0.0


@kernel
def _score_trees(
    splits: Any,
    split_offsets: Ints,
    leaf_values: Floats,
    category_left: Floats,
    trees: Ints,
    x: Floats,
    weights: Floats,
    counts: Floats,
) -> Floats:
    """Return each row's summed leaf values. Add the weights that arrive and go left to `counts`."""
    score = np.zeros(x.shape[1])
    for tree in trees:
        offset = split_offsets[tree]
        split_count = split_offsets[tree + 1] - offset
        for row in range(x.shape[1]):
            node = 0
            while node < split_count:
                split = splits[offset + node]
                goes_left = evaluate_split(split, x[split.feature, row], category_left)
                counts[0, offset + node] += weights[row]
                counts[1, offset + node] += weights[row] * goes_left
                node = split.left if goes_left else split.right
            score[row] += leaf_values[offset + tree + node - split_count]
    return score
