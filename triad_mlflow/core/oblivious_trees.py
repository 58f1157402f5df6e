"""Oblivious trees, which use one split per level, as tables of SHAP values by leaf."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triad_mlflow.core.arrays import Floats, Ints, compute_offsets
from triad_mlflow.core.runtime import kernel
from triad_mlflow.core.sweeps import GRID_SIZE, Probes, Sweeper, group_by_feature
from triad_mlflow.core.trees import SPLIT, Forest
from triad_mlflow.core.treeshap import TreeShap

Leaves = NDArray[np.integer[Any]]
"""The leaf index of each row in each tree, of shape (rows, trees)."""


class ObliviousTree(NamedTuple):
    """A tree in which bit k of a leaf index is the result of split k. The last is the root."""

    # The columns that each split uses. They are one Shapley player, and share its value equally.
    split_columns: Sequence[tuple[int, ...]]
    leaf_values: Floats
    leaf_weights: Floats


class LeafShapTables:
    """The SHAP values of every leaf of some oblivious trees, computed once."""

    def __init__(self, trees: Sequence[ObliviousTree]) -> None:
        tables: list[Floats] = [np.empty(0)] * len(trees)
        tree_columns = [sorted(set[int]().union(*tree.split_columns)) for tree in trees]
        depths = np.array([len(tree.split_columns) for tree in trees])
        for depth in set(depths.tolist()) - {0}:
            indices = np.flatnonzero(depths == depth).tolist()
            # The leaf index is passed as the categorical value of every player.
            leaves = np.tile(np.arange(2.0**depth), (depth, 1))
            shap = TreeShap([_to_forest(trees[index]) for index in indices])
            for index, by_player in zip(indices, shap.compute_contributions(leaves), strict=True):
                allocation = [
                    [(column in columns) / len(columns) for column in tree_columns[index]]
                    for columns in trees[index].split_columns
                ]
                tables[index] = (by_player.T @ np.array(allocation)).ravel()
        self._packed = (
            np.concatenate(tables),
            compute_offsets([len(table) for table in tables]),
            np.array([column for columns in tree_columns for column in columns], np.int64),
            compute_offsets([len(columns) for columns in tree_columns]),
        )

    def compute_contributions(self, leaves: Leaves, column_count: int) -> Floats:
        """Return the SHAP values of the rows in these `leaves`, of shape (column_count, rows)."""
        sums = np.zeros((len(leaves), column_count))
        _add_leaf_values(*self._packed, np.ascontiguousarray(leaves), sums)
        return sums.T


def create_leaf_sweeper(
    trees: Sequence[ObliviousTree], probes: Probes, probe_leaves: Leaves, feature_indices: Ints
) -> Sweeper:
    """Return a sweeper of `Leaves`, which replaces a feature's leaf bits with those of a probe."""
    # The last row is for the columns of no feature.
    bit_masks = np.zeros((len(probes.indices) + 1, len(trees)), np.int64)
    shares_a_split = np.zeros(len(bit_masks), bool)
    for index, tree in enumerate(trees):
        for bit, columns in enumerate(tree.split_columns):
            features = list({feature_indices[column] for column in columns})
            bit_masks[features, index] |= 1 << bit
            shares_a_split[features] |= len(features) > 1
    used_features, used_trees = np.nonzero(bit_masks)
    arrays = (
        np.concatenate([tree.leaf_values for tree in trees]),
        compute_offsets([len(tree.leaf_values) for tree in trees]),
        bit_masks,
        np.ascontiguousarray(probe_leaves.T, np.int64),
        probes.indices,
        *group_by_feature(used_features, used_trees, len(bit_masks)),
    )

    def compute_changes(leaves: Leaves, row_indices: Ints, features: Ints) -> Floats:
        changes = _compute_changes(*arrays, np.ascontiguousarray(leaves), row_indices, features)
        changes[shares_a_split[features]] = np.nan
        return changes

    return compute_changes


@cache
def _get_tree_template(depth: int) -> tuple[NDArray[np.void], Ints, Floats]:
    """Return a full tree's splits, the leaf bit that each tests, and its `category_left`."""
    nodes = np.arange(2**depth - 1)
    leaves = np.arange(2**depth)
    bits = depth - 1 - np.log2(nodes + 1).astype(np.int64)
    splits = np.zeros(len(nodes), SPLIT)
    splits["left"] = 2 * nodes + 1
    splits["right"] = 2 * nodes + 2
    splits["rule"] = bits * len(leaves)
    return splits, bits, (1.0 - (leaves >> np.arange(depth)[:, None] & 1)).ravel()


def _to_forest(tree: ObliviousTree) -> Forest:
    """Expand an oblivious tree into an ordinary one, on which TreeSHAP can run."""
    template, bits, category_left = _get_tree_template(len(tree.split_columns))
    level_weights = [tree.leaf_weights]
    while len(level_weights[0]) > 1:
        level_weights.insert(0, level_weights[0][::2] + level_weights[0][1::2])
    node_weights = np.concatenate(level_weights)
    split_weights = node_weights[: len(template)]
    left_weights = np.where(split_weights > 0, node_weights[1::2], 0.5)
    players = np.array([tree.split_columns.index(columns) for columns in tree.split_columns])
    splits = template.copy()
    splits["left_share"] = left_weights / np.where(split_weights, split_weights, 1)
    splits["feature"] = players[bits]
    offsets = compute_offsets([len(splits)])
    return Forest(splits, offsets, tree.leaf_values, tree.leaf_weights, category_left, 0.0)


@kernel
def _add_leaf_values(
    tables: Floats,
    table_offsets: Ints,
    columns: Ints,
    column_offsets: Ints,
    leaves: Leaves,
    sums: Floats,
) -> None:
    """Add the tabulated SHAP values of each row's leaves to `sums`, of shape (rows, columns)."""
    for tree in range(leaves.shape[1]):
        tree_columns = columns[column_offsets[tree] : column_offsets[tree + 1]]
        for row in range(len(leaves)):
            start = table_offsets[tree] + np.int64(leaves[row, tree]) * len(tree_columns)
            for k in range(len(tree_columns)):
                sums[row, np.uint64(tree_columns[k])] += tables[np.uint64(start + k)]


@kernel
def _compute_changes(
    leaf_values: Floats,
    leaf_offsets: Ints,
    bit_masks: Ints,
    probe_leaves: Ints,
    probe_indices: Ints,
    trees: Ints,
    tree_offsets: Ints,
    leaves: Leaves,
    row_indices: Ints,
    features: Ints,
) -> Floats:
    """Return the change in score of each (row, feature) pair at each grid value."""
    changes = np.zeros((len(row_indices), GRID_SIZE))
    for pair in range(len(row_indices)):
        feature = features[pair]
        for tree in trees[tree_offsets[feature] : tree_offsets[feature + 1]]:
            leaf = np.int64(leaves[row_indices[pair], tree])
            mask = bit_masks[feature, tree]
            start = leaf_offsets[tree] + (leaf & ~mask)
            original_value = leaf_values[leaf_offsets[tree] + leaf]
            for point in range(GRID_SIZE):
                bits = probe_leaves[tree, np.uint64(probe_indices[feature, point])] & mask
                changes[pair, point] += leaf_values[np.uint64(start + bits)] - original_value
    return changes
