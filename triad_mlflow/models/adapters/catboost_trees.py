"""The contribution providers of CatBoost's symmetric and asymmetric trees.

`is_coded` means that the model was fitted on category codes, and not on the categories themselves.
"""

import json
import tempfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import catboost
import numpy as np
import pandas as pd
from typing_extensions import override

from triad_mlflow.core.arrays import Floats, Ints, compute_offsets
from triad_mlflow.core.oblivious_trees import LeafShapTables, ObliviousTree, create_leaf_sweeper
from triad_mlflow.core.sweeps import Probes, Sweeper
from triad_mlflow.core.trees import BY_THRESHOLD, SPLIT, Forest
from triad_mlflow.models.adapters.forests import ForestProvider, to_inclusive_threshold
from triad_mlflow.models.contracts import ContributionProvider, NamedArrays
from triad_mlflow.models.split_counts import SplitCounts, count_splits, limit_trees
from triad_mlflow.models.table import Layout, Native, Table

_MAX_TABULATED_DEPTH = 10  # Computing a tree's tables takes 4**depth steps.
# These differ between two fits of the same replica, and would change the model's digest.
_RUN_METADATA = {"model_guid", "train_finish_time", "training", "output_options", "params"}


def save_to_bytes(model: Any, file_format: str = "cbm") -> bytes:
    """Return the content of the model's file. CatBoost can only save to a path."""
    with tempfile.TemporaryDirectory() as directory:
        model.save_model(f"{directory}/model", format=file_format)
        return Path(directory, "model").read_bytes()


def get_pool(table: Table, is_coded: bool) -> Any:
    """Return the table as a `catboost.Pool`, which the model and its replicas share."""
    is_coded = is_coded or not table.layout.levels
    if (key := f"catboost {is_coded}") not in table.cache:
        data = to_coded_input(table) if is_coded else table.native
        table.cache[key] = catboost.Pool(
            data, cat_features=list(table.layout.levels), thread_count=1
        )
    return table.cache[key]


def to_coded_input(table: Table) -> Native:
    """Return the table with integer category codes, of which -1 means missing."""
    if not (levels := table.layout.levels):
        with np.errstate(over="ignore"):
            return table.matrix.T.astype(np.float32)
    columns = {
        index: np.nan_to_num(values, nan=-1).astype(np.int64) if index in levels else values
        for index, values in enumerate(table.matrix)
    }
    return pd.DataFrame(columns, copy=False)


class _JsonModel:
    """A model in CatBoost's JSON format."""

    def __init__(self, model: Any) -> None:
        self.content = json.loads(save_to_bytes(model, "json"))
        info = self.content["features_info"]
        self.numeric_features = info.get("float_features", [])
        categorical_features = info.get("categorical_features", [])
        self._column_indices = {
            f"{kind}_feature_index": {
                item["feature_index"]: item["flat_feature_index"] for item in features
            }
            for kind, features in [("cat", categorical_features), ("float", self.numeric_features)]
        }
        # Split indices run through the numeric borders, the one-hot values and then the counters.
        self._counter_offset = sum(len(item.get("borders") or ()) for item in self.numeric_features)
        self._counter_offset += sum(len(item.get("values", ())) for item in categorical_features)
        self._counters = [
            counter["elements"] for counter in info.get("ctrs", ()) for _ in counter["borders"]
        ]

    def get_split_columns(self, split: dict[str, Any]) -> tuple[int, ...]:
        """Return the columns that a split reads. A label counter (CTR) may combine several."""
        is_counter = split["split_type"] == "OnlineCtr"
        elements = (
            self._counters[split["split_index"] - self._counter_offset] if is_counter else [split]
        )
        columns = {
            indices[element[key]]
            for element in elements
            for key, indices in self._column_indices.items()
            if key in element
        }
        return tuple(sorted(columns))

    def create_stump_model(self, splits: list[dict[str, Any]]) -> Any:
        """Return a model with one tree per split, whose leaf index is 1 where a row goes right."""
        trees = [
            {"splits": [split], "leaf_values": [0, 1], "leaf_weights": [1, 1]} for split in splits
        ]
        content = {key: value for key, value in self.content.items() if key != "trees"}
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "model").write_text(
                json.dumps(content | {"oblivious_trees": trees}), "utf-8"
            )
            return catboost.CatBoost().load_model(f"{directory}/model", "json")


class SymmetricProvider(ContributionProvider):
    """Looks up SHAP values by leaf, or asks CatBoost for them if the trees are too deep."""

    def __init__(self, model: Any, is_coded: bool) -> None:
        self._model = model
        self._is_coded = is_coded
        self.needs_native_input = not is_coded and bool(model.get_cat_feature_indices())
        parsed = _JsonModel(model)
        scale, bias = model.get_scale_and_bias()
        self._splits = [tree["splits"] or [] for tree in parsed.content["oblivious_trees"]]
        self._trees = [
            ObliviousTree(
                list(map(parsed.get_split_columns, splits)),
                scale * np.array(tree["leaf_values"], np.float64),
                np.array(tree["leaf_weights"], np.float64),
            )
            for tree, splits in zip(parsed.content["oblivious_trees"], self._splits, strict=True)
        ]
        means = (np.average(tree.leaf_values, weights=tree.leaf_weights) for tree in self._trees)
        self.intercept = float(sum(means) + np.sum(bias))

    @override
    def compute_by_column(self, table: Table) -> Floats:
        if self._tables is not None:
            return self._tables.compute_contributions(
                self._find_leaves(table), table.layout.column_count
            )
        pool = get_pool(table, self._is_coded)
        shap = self._model.get_feature_importance(
            pool, type="ShapValues", shap_mode="NoPreCalc", thread_count=1
        )
        return np.asarray(shap[:, :-1].T)

    @override
    def is_additive(self, feature_indices: Ints) -> bool:
        return all(
            len({feature_indices[j] for columns in tree.split_columns for j in columns}) <= 1
            for tree in self._trees
        )

    @override
    def create_sweeper(self, probes: Probes, table: Table, feature_indices: Ints) -> Sweeper:
        sweeper = create_leaf_sweeper(
            self._trees, probes, self._find_leaves(table), feature_indices
        )
        return lambda rows, row_indices, features: sweeper(
            self._find_leaves(rows), row_indices, features
        )

    @override
    def to_arrays(self) -> NamedArrays:
        metadata = self._model.get_metadata()
        for key in _RUN_METADATA & set(metadata):
            del metadata[key]
        return {
            "cbm": np.frombuffer(save_to_bytes(self._model), np.uint8),
            "coded": np.array(self._is_coded),
        }

    def count_splits(self, table: Table, weights: Floats) -> SplitCounts:
        """Count rows at each level, except at counters, which had other values in training."""
        row_count = len(weights)
        tree_count = int(limit_trees(np.ones(len(self._trees), bool), row_count).sum())
        all_leaves = self._model.calc_leaf_indexes(get_pool(table, self._is_coded), 0, tree_count).T
        records = []
        for tree, splits, leaves in zip(self._trees, self._splits, all_leaves, strict=False):
            leaf_count = len(tree.leaf_values)
            counts = np.array([np.bincount(leaves, weights, leaf_count), tree.leaf_weights])
            for level, split in enumerate(splits):
                is_left = np.arange(leaf_count) >> level & 1 == 0
                if split["split_type"] != "OnlineCtr":
                    records.append(
                        (tree.split_columns[level][0], *(counts @ is_left / counts.sum(axis=1)))
                    )
        columns, fractions, training_fractions = np.reshape(records, (-1, 3)).T
        return SplitCounts(
            columns.astype(np.int64),
            np.full(len(columns), float(row_count)),
            row_count * fractions,
            training_fractions,
            row_count,
            round(self._trees[0].leaf_weights.sum() / weights.mean()),
        )

    def _find_leaves(self, table: Table) -> Any:
        return self._model.calc_leaf_indexes(get_pool(table, self._is_coded), thread_count=1)

    @cached_property
    def _tables(self) -> LeafShapTables | None:
        is_shallow = all(len(tree.split_columns) <= _MAX_TABULATED_DEPTH for tree in self._trees)
        return LeafShapTables(self._trees) if is_shallow else None


class AsymmetricProvider(ForestProvider):
    """Converts Depthwise and Lossguide trees, for which CatBoost's SHAP values do not add up."""

    can_share_kernel = False

    def __init__(self, model: Any, layout: Layout, is_coded: bool) -> None:
        parsed = _JsonModel(model)
        self._is_coded = is_coded
        self._numeric_forest, splits = _to_numeric_forest(parsed, *model.get_scale_and_bias())
        is_categorical = np.isin(self._numeric_forest.splits["feature"], list(layout.levels))
        self._categorical_indices = np.flatnonzero(is_categorical)
        categorical_splits = [splits[index] for index in self._categorical_indices]
        self._stumps = parsed.create_stump_model(categorical_splits) if categorical_splits else None
        super().__init__(self._route_levels(layout))

    @override
    def compute_by_column(self, table: Table) -> Floats:
        layout = table.layout
        unseen = [j for j, levels in layout.levels.items() if len(levels) in table.matrix[j]]
        if self._is_coded or self._stumps is None or not unseen:
            return super().compute_by_column(table)
        # The model may know a category that a proxy sample lacked.
        levels = {**layout.levels, **dict.fromkeys(unseen)}
        layout = Layout.from_native(table.native, levels, layout.sparse_fill_value)
        provider = ForestProvider(self._route_levels(layout))
        return provider.compute_by_column(Table.from_native(table.native, layout))

    def count_splits(self, table: Table, weights: Floats) -> SplitCounts:
        """Count rows at the numeric splits that are not below a categorical one."""
        forest = self.forest
        size = round(forest.tree_counts[0] / weights.mean())
        counts = count_splits(forest, table.matrix, forest.split_counts > 0, size, weights=weights)
        return counts.drop_columns(
            np.isin(np.arange(table.layout.column_count), list(table.layout.levels))
        )

    def _route_levels(self, layout: Layout) -> Forest:
        """Return the forest, after asking CatBoost which way each level and an unseen one go."""
        if self._stumps is None:
            return self._numeric_forest
        row_count = 1 + max(map(len, layout.levels.values()))
        data = np.zeros((row_count, layout.column_count), object)
        for index, levels in layout.levels.items():
            data[:, index] = "(unseen)"
            data[: len(levels), index] = range(len(levels)) if self._is_coded else levels
        leaves = self._stumps.calc_leaf_indexes(
            catboost.Pool(data, cat_features=list(layout.levels))
        )
        splits = self._numeric_forest.splits.copy()
        splits["rule"][self._categorical_indices] = row_count * np.arange(
            len(self._categorical_indices)
        )
        return replace(self._numeric_forest, splits=splits, category_left=1.0 - leaves.T.ravel())


def _to_numeric_forest(parsed: _JsonModel, scale: float, bias: Any) -> tuple[Forest, list[Any]]:
    """Return the trees with every split treated as numeric, and each split's JSON description."""
    descriptions = []
    children = []
    leaves = []
    split_counts = []
    for root in parsed.content["trees"]:
        nodes = [root]
        for node in nodes:  # Breadth first, so that parents precede their children.
            nodes += [node["left"], node["right"]] if "split" in node else []
        for node in reversed(nodes):
            node["cover"] = (
                node["left"]["cover"] + node["right"]["cover"]
                if "split" in node
                else node["weight"]
            )
        split_nodes = [node for node in nodes if "split" in node]
        leaf_nodes = [node for node in nodes if "split" not in node]
        indices = {id(node): index for index, node in enumerate(split_nodes + leaf_nodes)}
        for node in split_nodes:
            left_fraction = node["left"]["cover"] / node["cover"] if node["cover"] else 0.5
            children.append((indices[id(node["left"])], indices[id(node["right"])], left_fraction))
            descriptions.append(node["split"])
        leaves += [(scale * node["value"], node["cover"]) for node in leaf_nodes]
        split_counts.append(len(split_nodes))

    splits = np.zeros(len(descriptions), SPLIT)
    splits["left"], splits["right"], splits["left_share"] = np.reshape(children, (-1, 3)).T
    splits["feature"] = [parsed.get_split_columns(split)[0] for split in descriptions]
    splits["rule"] = BY_THRESHOLD
    borders = np.array([split.get("border", 0) for split in descriptions], np.float32)
    splits["threshold"] = to_inclusive_threshold(borders, is_strict=False, is_float32=True)
    nan_goes_right = [
        item["flat_feature_index"]
        for item in parsed.numeric_features
        if item["nan_value_treatment"] == "AsTrue"
    ]
    splits["missing_left"] = ~np.isin(splits["feature"], nan_goes_right)
    values, covers = np.array([*leaves, (np.sum(bias), 0.0)]).T.copy()
    forest = Forest(splits, compute_offsets([*split_counts, 0]), values, covers, np.empty(0), 0.0)
    return forest, descriptions
