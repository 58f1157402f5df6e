"""Compares how the reference rows pass through a model's splits with its training counts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from triad_mlflow.core.arrays import Bools, Floats, Ints, divide_or_nan, sum_by_group
from triad_mlflow.core.trees import Forest
from triad_mlflow.models.reference import (
    REFERENCE_MISMATCH,
    ReferenceMatch,
    compute_fraction_tolerance,
    validate_fraction,
)

# Counts that differ by less than this many rows are equal, up to rounding error.
COUNT_TOLERANCE = 0.01
# A count with this variance equals another sample's by chance about one time in sixteen.
_MIN_INFORMATIVE_VARIANCE = 20
# LightGBM's recorded counts are wrong at a few splits, because of its binning.
_MAX_MISCOUNTED_FRACTION = 0.03
# Fewer splits cannot distinguish the trees' own subsampling from a different sample.
_MIN_SUBSAMPLED_SPLITS = 50
# This many consecutive trees may have been grown on one subsample.
_TREES_PER_SUBSAMPLE = 10
# A limit on rows times trees. All rows are always used, since only they can match exactly.
_MAX_TRAVERSALS = 10_000_000
_MIN_TREE_COUNT = 10


@dataclass(frozen=True)
class SplitCounts:
    """For each split or bin edge: how many reference rows arrive, and how many go left."""

    columns: Ints
    total_counts: Floats
    left_counts: Floats
    training_left_fractions: Floats
    row_count: int
    training_row_count: float | None
    # The fraction of the training rows in each tree. A bootstrap sample varies like a half.
    subsample: float = 1.0
    parents: Ints | None = None  # The index of each split's parent, or of itself for a root.
    is_size_exact: bool = False  # `training_row_count` is exact despite subsampling.

    @property
    def residuals(self) -> Floats:
        """The observed minus the expected left count, conditional on arriving at the split."""
        return self.left_counts - self.total_counts * self.training_left_fractions

    @property
    def max_residual(self) -> float:
        """The largest absolute residual."""
        return float(np.abs(self.residuals).max(initial=0))

    @property
    def variances(self) -> Floats:
        """The binomial variance of each left count."""
        return self.total_counts * self.training_left_fractions * (1 - self.training_left_fractions)

    @property
    def is_training_set(self) -> bool:
        """Whether the counts are closer to the training counts than another sample's would be."""
        subsampling_misfit = 1 / self.subsample - 1
        size_difference = abs((self.training_row_count or self.row_count) - self.row_count)
        if size_difference > self._compute_size_tolerance(subsampling_misfit):
            return False
        misfit = divide_or_nan(self.residuals @ self.residuals, self.variances.sum())
        if not subsampling_misfit:
            return bool(misfit <= 0.02 or self.is_exact_match)
        # Another sample would add 2 to the misfit.
        max_misfit = subsampling_misfit + min(1.5 * subsampling_misfit, 0.8) + 0.02
        return bool(misfit <= max_misfit and self._has_no_column_bias(subsampling_misfit))

    @property
    def is_exact_match(self) -> bool:
        """Whether the counts are equal at all but a few splits, spread over several columns."""
        differs = (np.abs(self.residuals) > COUNT_TOLERANCE).astype(np.float64)
        column_differs = sum_by_group(self.columns, differs) > sum_by_group(self.columns) / 2
        is_rare = differs.sum() <= _MAX_MISCOUNTED_FRACTION * len(differs)
        return bool(is_rare and not column_differs.any())

    def drop_columns(self, column_mask: Bools) -> "SplitCounts":
        """Return a copy without the splits on these columns and the splits below them."""
        is_selected = ~column_mask[self.columns]
        parents = self.parents
        if parents is not None:
            while (is_selected > is_selected[parents]).any():
                is_selected = is_selected & is_selected[parents]
            parents = (np.cumsum(is_selected) - 1)[parents[is_selected]]
        return replace(
            self,
            columns=self.columns[is_selected],
            total_counts=self.total_counts[is_selected],
            left_counts=self.left_counts[is_selected],
            training_left_fractions=self.training_left_fractions[is_selected],
            parents=parents,
        )

    def scale_to_fold(self, fold_fraction: float) -> "SplitCounts":
        """Return a copy for an estimator that was fitted on this fraction of the training rows."""
        row_count = self.training_row_count and self.training_row_count / fold_fraction
        return replace(self, training_row_count=row_count, subsample=self.subsample * fold_fraction)

    def match_reference(self, column_names: Sequence[str]) -> ReferenceMatch:
        """Return the match, or raise ValueError for another population or other units."""
        if not len(self.columns):
            return ReferenceMatch(False, self.training_row_count)
        tree_row_count = self.subsample * (self.training_row_count or self.row_count)
        if self._is_modified_training_set():
            tolerance = 0.6 / self.row_count**0.5
        else:
            tolerance = compute_fraction_tolerance(min(self.row_count, tree_row_count))
        self.validate_worst_split(column_names, tolerance)
        self._validate_columns(column_names, self.variances * (1 + self.row_count / tree_row_count))
        return ReferenceMatch(self.is_training_set, self.training_row_count)

    def validate_worst_split(self, column_names: Sequence[str], tolerance: float) -> None:
        """Raise ValueError if the largest residual exceeds `tolerance`, as a fraction of rows."""
        worst = int(np.argmax(np.abs(self.residuals)))
        actual = self.left_counts[worst] / self.row_count
        expected = np.round(self.left_counts[worst] - self.residuals[worst], 6) / self.row_count
        validate_fraction(column_names[self.columns[worst]], actual, expected, tolerance)

    def _compute_size_tolerance(self, subsampling_misfit: float) -> float:
        """Return the uncertainty of `training_row_count`, in rows."""
        if self.is_size_exact:
            return 1 / self.subsample
        parents = self.parents
        tree_count = 1 if parents is None else np.sum(parents == np.arange(len(parents)))
        subsample_count = max(tree_count / _TREES_PER_SUBSAMPLE, 1)
        return float(1 + 4 * np.sqrt(subsampling_misfit * self.row_count / subsample_count))

    def _has_no_column_bias(self, subsampling_misfit: float) -> bool:
        """Return whether residuals cancel across trees, which another sample's would not."""
        if np.count_nonzero(self.variances >= 1) < _MIN_SUBSAMPLED_SPLITS:
            return False
        variances = sum_by_group(self.columns, self.variances)
        sums = sum_by_group(self.columns, self.residuals)[variances > 0]
        chi_squared = np.sum(sums**2 / variances[variances > 0])
        return bool(chi_squared <= (subsampling_misfit + 0.02) * special.chdtri(len(sums), 1e-4))

    def _is_modified_training_set(self) -> bool:
        """Return whether some split counts equal training's and others do not, as after an edit."""
        is_informative = self.variances >= _MIN_INFORMATIVE_VARIANCE
        is_equal = np.abs(self.residuals) < COUNT_TOLERANCE
        has_same_size = self.row_count == self.training_row_count
        if not has_same_size or not (is_informative & is_equal).any() or self.is_exact_match:
            return False
        if is_informative.sum() >= 10 and is_equal[is_informative].mean() > 1 / 3:
            return True
        is_root = is_informative & (np.abs(self.total_counts - self.row_count) < COUNT_TOLERANCE)
        for column in np.unique(self.columns[is_root & is_equal]):
            roots = is_root & (self.columns == column)
            if len(np.unique(self.left_counts[roots])) >= 3 and is_equal[roots].all():
                return True
        return False

    def _validate_columns(self, column_names: Sequence[str], variances: Floats) -> None:
        """Test all splits of each column together, which detects one that is split only deep."""
        deviations = sum_by_group(self.columns, np.abs(self.residuals))
        totals = sum_by_group(self.columns, self.total_counts)
        noise = sum_by_group(self.columns, np.sqrt(variances))
        split_counts = np.maximum(sum_by_group(self.columns), 1)
        tolerances = noise * (2 + 4 / np.sqrt(split_counts)) + 0.1 * totals
        if (deviations > tolerances + 5).any():
            worst = int(np.argmax(deviations - tolerances))
            raise ValueError(
                f"{REFERENCE_MISMATCH}: at the splits on {column_names[worst]!r}, "
                f"{deviations[worst] / totals[worst]:.0%} of the reference rows take a different "
                "branch than the training rows did. Pass rows from the training population, with "
                "the same units and missing values."
            )


def limit_trees(tree_mask: Bools, row_count: int) -> Bools:
    """Return the first trees of `tree_mask`, as many as `row_count` rows can traverse quickly."""
    max_tree_count = max(_MAX_TRAVERSALS // row_count, _MIN_TREE_COUNT)
    return np.asarray(tree_mask & (np.cumsum(tree_mask) <= max_tree_count))


def count_splits(
    forest: Forest,
    x: Floats,
    tree_mask: Bools,
    training_row_count: float | None,
    subsample: float = 1.0,
    weights: Floats | Callable[[int], Floats] | None = None,
) -> SplitCounts:
    """Count the rows of `x` that reach each split of the trees in `tree_mask`, and go left.

    `weights` are the row weights behind the recorded counts, or a function that returns them for
    each tree index in ascending order.
    """
    trees = np.flatnonzero(limit_trees(tree_mask, x.shape[1]))
    counts = np.zeros((2, len(forest.splits)))
    x = forest.round_to_zero(x)
    for tree in trees.tolist():
        tree_weights = weights(tree) if callable(weights) else weights
        normalized = None if tree_weights is None else tree_weights / tree_weights.mean()
        forest.score_trees(np.array([tree]), x, normalized, counts)

    is_counted = np.isin(np.repeat(np.arange(forest.n_trees), forest.split_counts), trees)
    splits = forest.splits[is_counted]
    sizes = forest.split_counts[trees]
    roots = np.repeat(np.cumsum(sizes) - sizes, sizes)
    parents = np.arange(len(splits))
    for side in ("left", "right"):
        has_split_child = splits[side] < np.repeat(sizes, sizes)
        parents[(roots + splits[side])[has_split_child]] = np.flatnonzero(has_split_child)
    return SplitCounts(
        splits["feature"].astype(np.int64),
        total_counts=counts[0, is_counted],
        left_counts=counts[1, is_counted],
        training_left_fractions=splits["left_share"],
        row_count=x.shape[1],
        training_row_count=training_row_count,
        subsample=subsample,
        parents=parents,
    )


def count_splits_with_class_mix(
    forest: Forest, x: Floats, tree_mask: Bools, y: Floats | None
) -> SplitCounts:
    """Return `count_splits` under the mix of the two classes that fits the training counts best."""
    if y is None or not np.array_equal(np.unique(y), [0, 1]):
        return count_splits(forest, x, tree_mask, None)
    negative = count_splits(forest, x, tree_mask, None, weights=1 - y)
    positive = count_splits(forest, x, tree_mask, None, weights=y)
    difference = negative.residuals - positive.residuals
    best_mix = divide_or_nan(negative.residuals @ difference, difference @ difference)
    mix = float(np.clip(np.nan_to_num(best_mix), 0, 1))
    return replace(
        negative,
        total_counts=negative.total_counts + mix * (positive.total_counts - negative.total_counts),
        left_counts=negative.left_counts + mix * (positive.left_counts - negative.left_counts),
    )
