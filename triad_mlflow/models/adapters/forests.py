"""What all tree libraries share: the TreeSHAP provider, and import through Treelite."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
from typing_extensions import override

from triad_mlflow.core.arrays import Floats, Ints, compute_offsets
from triad_mlflow.core.binning import get_level_cuts
from triad_mlflow.core.runtime import kernel
from triad_mlflow.core.sweeps import Probes, Sweeper, create_forest_sweeper
from triad_mlflow.core.terms import Shape
from triad_mlflow.core.trees import BY_THRESHOLD, SPLIT, Forest
from triad_mlflow.core.treeshap import TreeShap
from triad_mlflow.models.contracts import ContributionProvider, NamedArrays
from triad_mlflow.models.table import Layout, Table

# The stored name of each field of `Forest`.
_STORED_NAMES = {
    "splits": "splits",
    "split_offsets": "first_split",
    "leaf_values": "leaf_value",
    "leaf_counts": "leaf_rows",
    "category_left": "category_left",
    "zero_threshold": "zero_band",
}
_TREELITE_CATEGORICAL_NODE = 2
_TREELITE_LESS_THAN = 2  # The other comparison in use is "less than or equal".


class ForestProvider(ContributionProvider):
    """Computes a forest's contributions with the TreeSHAP kernel."""

    can_share_kernel = True  # `forest` alone determines the contributions.
    missing_value: float | None = None

    def __init__(self, forest: Forest, missing_value: float | None = None) -> None:
        self.forest = forest
        self.missing_value = missing_value

    @classmethod
    def from_arrays(cls, arrays: NamedArrays, missing_value: float | None = None) -> Self:
        """Invert `to_arrays`."""
        fields: dict[str, Any] = {field: arrays[name] for field, name in _STORED_NAMES.items()}
        fields["zero_threshold"] = float(fields["zero_threshold"])
        return cls(Forest(**fields), missing_value)

    @cached_property
    def intercept(self) -> float:  # type: ignore[override]
        """The forest's expected value."""
        return self.forest.expected_value

    def mask_missing_value(self, matrix: Floats) -> Floats:
        """Return `matrix` with NaN in place of the number that the model reads as missing."""
        if self.missing_value is None:
            return matrix
        with np.errstate(over="ignore"):
            return np.where(matrix.astype(np.float32) == self.missing_value, np.nan, matrix)

    @override
    def compute_by_column(self, table: Table) -> Floats:
        return np.asarray(
            self._shap.compute_contributions(self.mask_missing_value(table.matrix))[0]
        )

    @override
    def is_additive(self, feature_indices: Ints) -> bool:
        return self.forest.has_one_value_per_tree(feature_indices[self.forest.splits["feature"]])

    @override
    def compute_shapes(self, layout: Layout) -> tuple[float, list[Shape]]:
        shapes = []
        for column in np.unique(self.forest.splits["feature"]).tolist():
            is_categorical = column in layout.levels
            if is_categorical:
                cuts = get_level_cuts(len(layout.levels[column]))
            else:
                cuts = self.forest.compute_cuts(column)
            bin_values = np.r_[np.nan, 0.0 if is_categorical else -np.inf, cuts]
            shapes.append(Shape((column,), (cuts,), self.forest.score_column(column, bin_values)))
        return self.forest.constant, shapes

    @override
    def create_sweeper(self, probes: Probes, table: Table, feature_indices: Ints) -> Sweeper:
        mask = self.mask_missing_value
        sweeper = create_forest_sweeper(self.forest, probes, mask(table.matrix), feature_indices)
        return lambda rows, row_indices, features: sweeper(mask(rows.matrix), row_indices, features)

    @override
    def estimate_float32_error(self) -> float:
        forest = self.forest
        first_leaves = forest.split_offsets[:-1] + np.arange(forest.n_trees)
        max_sum = np.maximum.reduceat(np.abs(forest.leaf_values), first_leaves).sum()
        return float(2.0**-22 * max_sum * np.sqrt(forest.n_trees))

    @override
    def to_arrays(self) -> NamedArrays:
        return {
            name: np.asarray(getattr(self.forest, field)) for field, name in _STORED_NAMES.items()
        }

    @cached_property
    def _shap(self) -> TreeShap:
        return TreeShap([self.forest])


def get_identity_codes(layout: Layout) -> dict[int, Floats]:
    """Return `level_codes` for a library that was given each level's index as its code."""
    return {
        column: np.append(np.arange(len(levels)), np.nan)
        for column, levels in layout.levels.items()
    }


def from_treelite(
    model: Any, level_codes: Mapping[int, Floats], *, is_float32: bool, scale: float = 1.0
) -> Forest:
    """Convert a Treelite model. If its leaves hold class probabilities, the last one is used.

    Args:
        model: The imported model.
        level_codes: For each categorical column, the library's code of each level and then of an
            unseen one. NaN means missing.
        is_float32: Whether the library rounds its input to 32 bits.
        scale: A factor on the score.
    """
    header = model.get_header_accessor()
    tree_scale = scale / (model.num_tree if header.get_field("average_tree_output")[0] else 1)
    all_splits = []
    leaf_values = []
    leaf_counts = []
    category_tables = [np.empty(0)]
    category_offset = 0
    for tree_index in range(model.num_tree):
        get_field = model.get_tree_accessor(tree_index).get_field
        left = get_field("cleft").astype(np.int64)
        right = get_field("cright").astype(np.int64)
        order = _sort_breadth_first(left, right)
        nodes = order[left[order] >= 0]
        leaves = order[left[order] < 0]
        new_ids = np.zeros(len(left), np.int64)
        new_ids[np.append(nodes, leaves)] = np.arange(len(order))
        # The library's own SHAP values are weighted by hessians, or else by weighted row counts.
        cover_name = "sum_hess" if len(get_field("sum_hess")) else "data_count"
        cover = get_field(cover_name).astype(np.float64)
        total = cover[left[nodes]] + cover[right[nodes]]

        splits = np.zeros(len(nodes), SPLIT)
        splits["feature"] = get_field("split_index")[nodes]
        splits["rule"] = BY_THRESHOLD
        is_strict = get_field("cmp")[nodes] == _TREELITE_LESS_THAN
        splits["threshold"] = to_inclusive_threshold(
            get_field("threshold")[nodes], is_strict, is_float32
        )
        splits["missing_left"] = get_field("default_left")[nodes]
        splits["left"] = new_ids[left[nodes]]
        splits["right"] = new_ids[right[nodes]]
        splits["left_share"] = np.where(total > 0, cover[left[nodes]], 0.5) / np.where(
            total, total, 1
        )
        if level_codes:
            for index in np.flatnonzero(np.isin(splits["feature"], list(level_codes))):
                codes = level_codes[int(splits["feature"][index])]
                category_tables.append(_route_levels(get_field, nodes[index], splits[index], codes))
                splits["rule"][index] = category_offset
                category_offset += len(codes)
        all_splits.append(splits)
        leaf_counts.append(cover[leaves])
        if len(probabilities := get_field("leaf_vector")):
            leaf_values.append(probabilities[get_field("leaf_vector_end")[leaves] - 1])
        else:
            leaf_values.append(get_field("leaf_value")[leaves])

    base_score = scale * header.get_field("base_scores")[-1:]  # Becomes a tree without splits.
    return Forest(
        np.concatenate(all_splits, dtype=SPLIT),
        compute_offsets([*map(len, all_splits), 0]),
        np.append(tree_scale * np.concatenate(leaf_values).astype(np.float64), base_score),
        np.append(np.concatenate(leaf_counts), 0.0),
        np.concatenate(category_tables),
        zero_threshold=0.0,
    )


def _route_levels(get_field: Any, node: int, split: Any, codes: Floats) -> Floats:
    """Return 1.0 for each of the level `codes` that goes left at a Treelite node, or else 0.0."""
    if get_field("node_type")[node] == _TREELITE_CATEGORICAL_NODE:
        span = slice(get_field("category_list_begin")[node], get_field("category_list_end")[node])
        is_listed = np.isin(codes, get_field("category_list")[span])
        goes_left = is_listed != bool(get_field("category_list_right_child")[node])
    else:
        goes_left = codes <= split["threshold"]
    return np.asarray(np.where(np.isnan(codes), split["missing_left"], goes_left))


@kernel
def _sort_breadth_first(left: Ints, right: Ints) -> Ints:
    """Return the nodes that are reachable from the root, parents first. Pruning leaves others."""
    order = np.zeros(len(left), np.int64)
    count = 1
    for index in range(len(left)):
        if index < count and left[order[index]] >= 0:
            order[count] = left[order[index]]
            order[count + 1] = right[order[index]]
            count += 2
    return order[:count]


def to_inclusive_threshold(threshold: Any, is_strict: Any, is_float32: bool) -> Floats:
    """Return the largest float64 that goes left at `x < threshold`, or `<=` unless `is_strict`.

    With `is_float32`, the library rounds `x` to 32 bits before it compares.
    """
    if not is_float32:
        return np.asarray(np.where(is_strict, np.nextafter(threshold, -np.inf), threshold))
    with np.errstate(over="ignore", invalid="ignore"):
        last = threshold.astype(np.float32)
        is_too_high = np.where(is_strict, last >= threshold, last > threshold)
        last = np.where(is_too_high, np.nextafter(last, np.float32(-np.inf)), last)
        following = np.nextafter(last, np.float32(np.inf)).astype(np.float64)
        midpoint = (last + np.minimum(following, 2.0**128)) / 2  # Rounding overflows beyond that.
        rounds_down = midpoint.astype(np.float32) == last
    return np.asarray(np.where(rounds_down, midpoint, np.nextafter(midpoint, -np.inf)))
