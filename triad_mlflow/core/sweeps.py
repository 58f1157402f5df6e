"""Sweeps: the change in a row's score as one feature moves through a grid and the others stay.

These are individual conditional expectation curves. Each costs about one prediction instead of one
per grid value, because the parts of the model that do not use the feature are evaluated once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from triad_mlflow.core.arrays import Batch, Floats, Ints, compute_offsets
from triad_mlflow.core.ranking import HIGH, LOW, NO_SIDE
from triad_mlflow.core.runtime import inline_kernel, kernel
from triad_mlflow.core.terms import Axes, Shape, pack_axes, search_axis_bins
from triad_mlflow.core.trees import Forest, evaluate_split

# With the row's original value, a grid fills a 32-bit mask.
GRID_SIZE = 31
_ORIGINAL_BIT = 1 << GRID_SIZE
_ALL_BITS = 2 * _ORIGINAL_BIT - 1
# Tree models are noisy: allowing no increase would leave up to a third of reasons without a side.
_MAX_INCREASE_RATIO = 0.02
_MIN_DECREASING_FRACTION = 2 / 3

Sweeper: TypeAlias = Callable[[Any, Ints, Ints], Floats]
"""Maps a model input, row indices and feature indices to each pair's change in score.

The result has shape (pairs, GRID_SIZE). A pair's changes are NaN if they cannot be computed
without scoring the row again.
"""


class Probes(NamedTuple):
    """Synthetic rows that show the estimator's input for each grid value."""

    batch: Batch
    indices: Ints  # Shape (features, GRID_SIZE): the row of `batch` that has each grid value.

    def gather_columns(self, matrix: Floats, feature_indices: Ints) -> Floats:
        """Return each column of the probes' `matrix` at the grid values of its feature."""
        return np.take_along_axis(matrix, self.indices[feature_indices], axis=1)


def group_by_feature(features: Ints, items: Ints, feature_count: int) -> tuple[Ints, Ints]:
    """Return the distinct `items` of each feature, concatenated, and each feature's offset."""
    features, items = np.unique([features[features >= 0], items[features >= 0]], axis=1)
    offsets = compute_offsets(np.bincount(features, minlength=feature_count))
    return np.ascontiguousarray(items), offsets


def create_forest_sweeper(
    forest: Forest, probes: Probes, matrix: Floats, feature_indices: Ints
) -> Sweeper:
    """Return a sweeper of a forest's input matrix. `matrix` is that input for the probes."""
    grid = forest.round_to_zero(probes.gather_columns(matrix, feature_indices))
    split_features = feature_indices[forest.splits["feature"]]
    split_trees = np.repeat(np.arange(forest.n_trees), forest.split_counts)
    arrays = (
        *(forest.splits, forest.split_offsets, forest.leaf_values, forest.category_left),
        _compute_left_masks(forest.splits, forest.category_left, grid),
        split_features,
        *group_by_feature(split_features, split_trees, len(probes.indices)),
    )

    def compute_changes(x: Floats, row_indices: Ints, features: Ints) -> Floats:
        return _compute_forest_changes(*arrays, forest.round_to_zero(x.T), row_indices, features)

    return compute_changes


def create_shape_sweeper(
    shapes: Sequence[Shape], probes: Probes, matrix: Floats, feature_indices: Ints
) -> Sweeper:
    """Return a sweeper like `create_forest_sweeper`'s, for a sum of bin tables such as an EBM."""
    axes = pack_axes(shapes)
    grid = np.ascontiguousarray(probes.gather_columns(matrix, feature_indices))
    axis_features = feature_indices[axes.features]
    terms = np.repeat(np.arange(len(shapes)), np.diff(axes.term_offsets))
    arrays = (
        axes,
        np.concatenate([shape.f for shape in shapes]),
        compute_offsets([len(shape.f) for shape in shapes]),
        search_axis_bins(axes, grid, 0, GRID_SIZE),
        axis_features,
        *group_by_feature(axis_features[axes.term_axes], terms, len(probes.indices)),
    )

    def compute_changes(x: Floats, row_indices: Ints, features: Ints) -> Floats:
        row_bins = search_axis_bins(axes, np.require(x, requirements=["C", "W"]), 0, x.shape[1])
        return _compute_shape_changes(*arrays, row_bins, row_indices, features)

    return compute_changes


@kernel
def classify_sides(
    changes: Floats,
    adverse_sign: float,
    tolerance: float,
    grid: Floats,
    features: Ints,
    values: Floats,
) -> Ints:
    """Return HIGH where lower values reduce the risk, LOW where higher ones do, or else NO_SIDE.

    `changes` is a sweep of each of `values` through its feature's ascending `grid`. Where both
    directions reduce the risk, the larger reduction decides.
    """
    sides = np.empty(len(values), np.int64)
    last = grid.shape[1] - 1
    for pair, value in enumerate(values):
        feature = features[pair]
        down = _sum_reduction(changes, pair, adverse_sign, tolerance, grid, feature, value, 0, 1)
        up = _sum_reduction(changes, pair, adverse_sign, tolerance, grid, feature, value, last, -1)
        side = HIGH if down[0] > up[0] else LOW
        is_consistent = down[1] if side == HIGH else up[1]
        sides[pair] = side if is_consistent else NO_SIDE
    return sides


@inline_kernel
def _sum_reduction(
    changes: Floats,
    pair: int,
    adverse_sign: float,
    tolerance: float,
    grid: Floats,
    feature: int,
    value: float,
    start: int,
    step: int,
) -> tuple[float, bool]:
    """Return the net risk reduction from one end of the grid to `value`, and its consistency."""
    decrease = increase = 0.0
    point_count = decreasing_count = 0
    for index in range(start, start + step * grid.shape[1], step):
        if step * grid[feature, index] >= step * value:
            break
        change = adverse_sign * changes[pair, index]
        decrease -= change if change < -tolerance else 0.0
        increase += change if change > tolerance else 0.0
        point_count += 1
        decreasing_count += change < -tolerance
    is_consistent = (
        adverse_sign * changes[pair, start] < -tolerance
        and decreasing_count >= _MIN_DECREASING_FRACTION * point_count
        and increase < _MAX_INCREASE_RATIO * decrease
    )
    return decrease - increase, is_consistent


@kernel
def _compute_left_masks(splits: Any, category_left: Floats, grid: Floats) -> Ints:
    """Return, for each split, a bit mask of the grid values that go left."""
    masks = np.zeros(len(splits), np.int64)
    for index, split in enumerate(splits):
        for point in range(GRID_SIZE):
            goes_left = evaluate_split(split, grid[split.feature, point], category_left)
            masks[index] |= int(goes_left) << point
    return masks


@kernel
def _compute_forest_changes(
    splits: Any,
    split_offsets: Ints,
    leaf_values: Floats,
    category_left: Floats,
    left_masks: Ints,
    split_features: Ints,
    trees: Ints,
    tree_offsets: Ints,
    x_by_row: Floats,
    row_indices: Ints,
    features: Ints,
) -> Floats:
    """Traverse each tree with all grid values as one mask, which forks at the feature's splits."""
    sums = np.zeros((len(row_indices), GRID_SIZE + 1))
    node_stack, mask_stack = np.empty((2, GRID_SIZE + 1), np.int64)
    for pair in range(len(row_indices)):
        row = row_indices[pair]
        feature = features[pair]
        for tree in trees[tree_offsets[feature] : tree_offsets[feature + 1]]:
            offset = split_offsets[tree]
            split_count = split_offsets[tree + 1] - offset
            node_stack[0] = 0
            mask_stack[0] = _ALL_BITS
            depth = 1
            while depth:
                depth -= 1
                node = node_stack[depth]
                mask = mask_stack[depth]
                while node < split_count:
                    split = splits[offset + node]
                    is_left = evaluate_split(split, x_by_row[row, split.feature], category_left) > 0
                    if split_features[offset + node] == feature:
                        left_mask = mask & (left_masks[offset + node] | _ORIGINAL_BIT * is_left)
                        is_left = left_mask != 0
                        if is_left and left_mask != mask:
                            node_stack[depth] = split.right
                            mask_stack[depth] = mask ^ left_mask
                            depth += 1
                            mask = left_mask
                    node = split.left if is_left else split.right
                if mask != _ALL_BITS:
                    value = leaf_values[offset + tree + node - split_count]
                    for point in range(GRID_SIZE + 1):
                        sums[pair, point] += value if mask >> point & 1 else 0.0
    return sums[:, :GRID_SIZE] - sums[:, GRID_SIZE:]


@kernel
def _compute_shape_changes(
    axes: Axes,
    values: Floats,
    value_offsets: Ints,
    grid_bins: Ints,
    axis_features: Ints,
    terms: Ints,
    term_offsets: Ints,
    row_bins: Ints,
    row_indices: Ints,
    features: Ints,
) -> Floats:
    """Return the change in score of each (row, feature) pair at each grid value."""
    changes = np.zeros((len(row_indices), GRID_SIZE))
    flat_bins = np.empty(GRID_SIZE, np.int64)
    for pair in range(len(row_indices)):
        feature = features[pair]
        for term in terms[term_offsets[feature] : term_offsets[feature + 1]]:
            original_bin = 0
            flat_bins[:] = 0
            for index in range(axes.term_offsets[term], axes.term_offsets[term + 1]):
                axis = axes.term_axes[index]
                bin_count = axes.cut_offsets[axis + 1] - axes.cut_offsets[axis] + 2
                row_bin = row_bins[axis, row_indices[pair]]
                original_bin = original_bin * bin_count + row_bin
                is_swept = axis_features[axis] == feature
                for point in range(GRID_SIZE):
                    axis_bin = grid_bins[axis, point] if is_swept else row_bin
                    flat_bins[point] = flat_bins[point] * bin_count + axis_bin
            offset = value_offsets[term]
            original_value = values[offset + original_bin]
            for point in range(GRID_SIZE):
                changes[pair, point] += values[offset + flat_bins[point]] - original_value
    return changes
