"""Exact path-dependent TreeSHAP for several forests at once, by Gauss-Legendre quadrature.

At a point t in (0, 1), a row goes left at a split with the soft probability

    p = left_share + z * t / u,        u = r + t * (1 - r),

where r is the fraction of training rows that passed the earlier splits on the same feature, and z
is (goes left) - left_share, or 0 if the row itself failed one of those splits. A feature's Shapley
value is the integral over t, summed over its splits, of

    P(arrive at the split) * z * r / u**2 * (left subtree's value - right subtree's value).

The sum is a polynomial in t of degree below d, the largest number of distinct features on a path,
so ceil(d / 2) points integrate it exactly. Each point costs one pass down the tree and one up.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triad_mlflow.core.arrays import Floats, Ints, compute_offsets
from triad_mlflow.core.runtime import kernel, map_blocks
from triad_mlflow.core.simd import (
    Vector,
    broadcast,
    compare_less_equal,
    count_lanes,
    load,
    store,
    zeros,
)
from triad_mlflow.core.trees import BY_THRESHOLD, SPLIT, Forest, evaluate_split

ROW_LANES = 32
_TAIL_LANES = 16  # For a last block of rows that fits.
_POINT_LANES = 4
# Up to this many rows, vectorizing across points beats a mostly empty vector of rows.
_MAX_ROWS_ACROSS_POINTS = 3
_MIN_WORK_PER_THREAD = 150_000  # Splits times rows.
_SCRATCH_BUFFER_COUNT = 6

_NODE = np.dtype(
    [
        *((name, SPLIT[name]) for name in SPLIT.names or ()),
        ("earlier_fraction", np.float64),  # r in the formula.
        # Slots for the flags that say whether a row passed a branch and all earlier ones on the
        # same feature: of the nearest such branch above, and of this split's two. Slot 0 is always
        # set, and slot 1 absorbs the flags that no later split reads, so few slots are touched.
        ("earlier_slot", np.int32),
        ("left_slot", np.int32),
        ("right_slot", np.int32),
        # The incoming branch, copied so that the downward pass reads one record per node.
        ("parent", np.int32),
        ("branch_sign", np.float64),  # +1 for left, -1 for right.
        ("branch_fraction", np.float64),
    ],
    align=True,
)


class _Quadrature(NamedTuple):
    """Concatenated quadrature rules, and the range of vectors in them that each tree uses."""

    points: Floats
    weights: Floats
    starts: Ints
    stops: Ints


class _PackedForests(NamedTuple):
    nodes: NDArray[np.void]
    split_offsets: Ints
    leaf_values: Floats
    category_left: Floats


class TreeShap:
    """Computes the SHAP values of every column under each of several forests."""

    def __init__(self, forests: Sequence[Forest]) -> None:
        self._round_to_zero = forests[0].round_to_zero
        self._tree_offsets = compute_offsets([forest.n_trees for forest in forests])
        split_counts = np.concatenate([forest.split_counts for forest in forests])
        self._max_node_count = 2 * int(split_counts.max()) + 2
        self._packed = _PackedForests(
            _concatenate_nodes(forests),
            compute_offsets(split_counts),
            np.concatenate([forest.leaf_values for forest in forests]),
            np.concatenate([forest.category_left for forest in forests]),
        )
        point_counts = (_link_ancestors(self._packed.nodes, self._packed.split_offsets) + 1) // 2
        self._scalar_quadrature = _build_quadrature(point_counts, 1)
        self._vector_quadrature = _build_quadrature(point_counts, _POINT_LANES)

    def compute_contributions(self, x: Floats) -> Floats:
        """Return the SHAP values of the matrix `x`, of shape (forests, columns, rows)."""
        x = self._round_to_zero(x)
        result = np.empty((len(self._tree_offsets) - 1, *x.shape))
        if x.shape[1] > _MAX_ROWS_ACROSS_POINTS:
            run_kernel = _run_across_rows
            quadrature = self._scalar_quadrature
            work_per_split = _TAIL_LANES // 2
        else:
            run_kernel = _run_across_points
            quadrature = self._vector_quadrature
            work_per_split = x.shape[1]

        def compute_forests(start: int, stop: int) -> None:
            scratch = _allocate_scratch(max(self._max_node_count, len(x)))
            tree_offsets = self._tree_offsets[start : stop + 1]
            run_kernel(self._packed, quadrature, tree_offsets, x, scratch, result[start:stop])

        # Callers parallelize large batches by row. A small batch is parallelized by forest.
        is_parallel = len(self._packed.nodes) * work_per_split >= _MIN_WORK_PER_THREAD
        map_blocks(compute_forests, len(result), 1 if is_parallel else len(result))
        return result


def _concatenate_nodes(forests: Sequence[Forest]) -> NDArray[np.void]:
    split_counts = [len(forest.splits) for forest in forests]
    nodes = np.zeros(sum(split_counts), _NODE)
    for name in SPLIT.names or ():
        nodes[name] = np.concatenate([forest.splits[name] for forest in forests])
    category_offsets = compute_offsets([len(forest.category_left) for forest in forests])[:-1]
    shift = np.repeat(category_offsets, split_counts)
    nodes["rule"] += np.where(nodes["rule"] >= 0, shift, 0).astype(np.int32)
    return nodes


@cache
def _get_gauss_legendre(point_count: int) -> tuple[Floats, Floats]:
    """Return the points and weights of the rule on (0, 1)."""
    points, weights = np.polynomial.legendre.leggauss(point_count)
    return (points + 1) / 2, weights / 2


def _build_quadrature(point_counts: Ints, lane_count: int) -> _Quadrature:
    """Return rules with at least `point_counts` points per tree, in whole vectors."""
    vector_counts = np.maximum((point_counts + lane_count - 1) // lane_count, 1)
    sizes, tree_rules = np.unique(vector_counts, return_inverse=True)
    rules = [_get_gauss_legendre(int(size) * lane_count) for size in sizes]
    points, weights = map(np.concatenate, zip(*rules, strict=True))
    offsets = compute_offsets(sizes)
    return _Quadrature(points, weights, offsets[tree_rules], offsets[tree_rules + 1])


def _allocate_scratch(vector_count: int) -> Floats:
    """Return buffers aligned to a cache line, since a vector that straddles two loads slowly."""
    size = _SCRATCH_BUFFER_COUNT * vector_count * ROW_LANES
    memory = np.empty(size + 8)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + size].reshape(_SCRATCH_BUFFER_COUNT, -1)


@kernel
def _link_ancestors(nodes: Any, split_offsets: Ints) -> Ints:
    """Fill in the fields that `_NODE` adds to `SPLIT`, and return the formula's d for each tree."""
    max_distinct_counts = np.zeros(len(split_offsets) - 1, np.int64)
    parents = np.zeros(2 * len(nodes) + 1, np.int64)
    distinct_counts = np.zeros(2 * len(nodes) + 1, np.int64)
    for tree in range(len(max_distinct_counts)):
        offset = split_offsets[tree]
        slot_count = 2
        for index in range(split_offsets[tree + 1] - offset):
            node = nodes[offset + index]
            node.parent = parents[index]
            parent = nodes[offset + node.parent]
            is_left = parent.left == index
            node.branch_sign = 1.0 if is_left else -1.0
            node.branch_fraction = parent.left_share if is_left else 1 - parent.left_share

            # Climb to the branch below the nearest split on the same feature, or to the root.
            branch = index
            while branch and nodes[offset + parents[branch]].feature != node.feature:
                branch = parents[branch]
            node.earlier_slot = 0
            node.left_slot = node.right_slot = 1
            node.earlier_fraction = 1.0
            if branch:
                earlier = nodes[offset + parents[branch]]
                is_left = earlier.left == branch
                fraction = earlier.left_share if is_left else 1 - earlier.left_share
                node.earlier_fraction = earlier.earlier_fraction * fraction
                if is_left and earlier.left_slot == 1:
                    earlier.left_slot = slot_count
                    slot_count += 1
                elif not is_left and earlier.right_slot == 1:
                    earlier.right_slot = slot_count
                    slot_count += 1
                node.earlier_slot = earlier.left_slot if is_left else earlier.right_slot

            distinct_count = distinct_counts[index] + (branch == 0)
            parents[node.left] = parents[node.right] = index
            distinct_counts[node.left] = distinct_counts[node.right] = distinct_count
            max_distinct_counts[tree] = max(max_distinct_counts[tree], distinct_count)
    return max_distinct_counts


@kernel
def _add_trees(
    forests: Any,
    quadrature: _Quadrature,
    start_tree: int,
    stop_tree: int,
    scratch: Floats,
    row_type: Vector,
    point_type: Vector,
) -> None:
    """Add the trees' SHAP values for the rows in `scratch[0]` to `scratch[1]`.

    `row_type` and `point_type` only carry types: one is a vector and the other a float.
    """
    nodes, split_offsets, leaf_values, category_left = forests
    points, weights, point_starts, point_stops = quadrature
    x = scratch[0]
    shap = scratch[1]
    passed = scratch[2]
    z_values = scratch[3]
    arrival = node_values = scratch[4]  # The upward pass overwrites each arrival probability.
    inverse_u = scratch[5]
    vector_type = row_type * point_type
    lane_count = count_lanes(row_type)
    store(passed, 0, broadcast(1.0, row_type))

    for tree in range(start_tree, stop_tree):
        offset = np.uint64(split_offsets[tree])
        split_count = split_offsets[tree + 1] - split_offsets[tree]
        for i in range(split_count):
            node = nodes[offset + np.uint64(i)]
            if node.rule == BY_THRESHOLD:
                values = load(x, node.feature, row_type)
                goes_left = compare_less_equal(values, node.threshold, node.missing_left)
            else:
                for lane in range(lane_count):
                    value = load(x, node.feature * lane_count + lane, 0.0)
                    result = evaluate_split(node, value, category_left)
                    store(z_values, i * lane_count + lane, result)
                goes_left = load(z_values, i, row_type)
            has_passed = load(passed, node.earlier_slot, row_type)
            store(z_values, i, has_passed * (goes_left - node.left_share))
            store(passed, node.left_slot, has_passed * goes_left)
            store(passed, node.right_slot, has_passed - has_passed * goes_left)
        for leaf in range(split_count + 1):
            leaf_value = load(leaf_values, split_offsets[tree] + tree + leaf, 0.0)
            store(node_values, split_count + leaf, broadcast(leaf_value, vector_type))

        for point in range(point_starts[tree], point_stops[tree]):
            t = load(points, point, point_type)
            weight = load(weights, point, point_type)
            store(arrival, 0, broadcast(1.0, vector_type))
            store(inverse_u, 0, broadcast(1.0, point_type))
            for i in range(1, split_count):
                node = nodes[offset + np.uint64(i)]
                store(inverse_u, i, 1.0 / (t + node.earlier_fraction * (1.0 - t)))
                z_scale = node.branch_sign * t * load(inverse_u, node.parent, point_type)
                p = node.branch_fraction + load(z_values, node.parent, row_type) * z_scale
                store(arrival, i, load(arrival, node.parent, vector_type) * p)
            for i in range(split_count - 1, -1, -1):
                node = nodes[offset + np.uint64(i)]
                inverse = load(inverse_u, i, point_type)
                z = load(z_values, i, row_type)
                right = load(node_values, node.right, vector_type)
                difference = load(node_values, node.left, vector_type) - right
                scale = weight * node.earlier_fraction * inverse * inverse
                total = load(shap, node.feature, vector_type)
                increment = load(arrival, i, vector_type) * difference * (z * scale)
                store(shap, node.feature, total + increment)
                store(node_values, i, right + difference * (node.left_share + z * (t * inverse)))


@kernel
def _run_across_rows(
    forests: Any, quadrature: Any, tree_offsets: Ints, x: Floats, scratch: Floats, result: Floats
) -> None:
    """Write each forest's SHAP values to `result`, with one row in each SIMD lane."""
    for forest in range(len(result)):
        trees = tree_offsets[forest], tree_offsets[forest + 1]
        shap = result[forest]
        for start in range(0, x.shape[1], ROW_LANES):
            if x.shape[1] - start > _TAIL_LANES:
                _run_block(forests, quadrature, trees, x, start, scratch, shap, zeros(ROW_LANES))
            else:
                _run_block(forests, quadrature, trees, x, start, scratch, shap, zeros(_TAIL_LANES))


@kernel
def _run_block(
    forests: Any,
    quadrature: _Quadrature,
    tree_range: tuple[int, int],
    x: Floats,
    start: int,
    scratch: Floats,
    shap: Floats,
    row_type: Vector,
) -> None:
    """Write one forest's SHAP values to `shap`, for one SIMD vector of rows from `start`."""
    lane_count = count_lanes(row_type)
    row_count = min(lane_count, x.shape[1] - start)
    for column in range(len(x)):
        for lane in range(lane_count):
            scratch[0, column * lane_count + lane] = x[column, start + min(lane, row_count - 1)]
            scratch[1, column * lane_count + lane] = 0.0
    _add_trees(forests, quadrature, tree_range[0], tree_range[1], scratch, row_type, 0.0)
    for column in range(len(x)):
        for lane in range(row_count):
            shap[column, start + lane] = scratch[1, column * lane_count + lane]


@kernel
def _run_across_points(
    forests: Any, quadrature: Any, tree_offsets: Ints, x: Floats, scratch: Floats, result: Floats
) -> None:
    """Write each forest's SHAP values to `result`, with one quadrature point in each SIMD lane."""
    column_count, row_count = x.shape
    for forest in range(len(result)):
        start_tree = tree_offsets[forest]
        stop_tree = tree_offsets[forest + 1]
        for row in range(row_count):
            for column in range(column_count):
                scratch[0, column] = x[column, row]
                store(scratch[1], column, zeros(_POINT_LANES))
            point_type = zeros(_POINT_LANES)
            _add_trees(forests, quadrature, start_tree, stop_tree, scratch, 0.0, point_type)
            for column in range(column_count):
                total = 0.0
                for lane in range(_POINT_LANES):
                    total += scratch[1, column * _POINT_LANES + lane]
                result[forest, column, row] = total
