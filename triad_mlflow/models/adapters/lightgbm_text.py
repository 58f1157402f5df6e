"""Parses LightGBM's text model format."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import lightgbm as lgb
import numpy as np

from triad_mlflow.core.arrays import Bools, Floats, Ints, compute_offsets
from triad_mlflow.core.links import Link
from triad_mlflow.core.trees import BY_THRESHOLD, SPLIT, ZERO_IS_MISSING, Forest
from triad_mlflow.models.adapters.base import MULTICLASS_MESSAGE, get_link

_LINKS: dict[str, Link] = {
    **dict.fromkeys(["binary", "cross_entropy"], "logit"),
    **dict.fromkeys(["poisson", "gamma", "tweedie"], "log"),
    **dict.fromkeys(
        ["regression", "regression_l1", "huber", "fair", "quantile", "mape"], "identity"
    ),
}
_ZERO_THRESHOLD = float(np.float32(1e-35))  # LightGBM's kZeroThreshold.
# In a split's decision_type, bit 0 is "categorical", bit 1 "default left", bits 2-3 one of these.
_MISSING_TYPE_NONE = 0
_MISSING_TYPE_ZERO = 1


def get_default_names(column_count: int) -> list[str]:
    """Return the names that LightGBM gives to the columns of an array."""
    return [f"Column_{index}" for index in range(column_count)]


class ModelText:
    """One booster as `Booster.model_to_string` writes it, with only the trees that it serves."""

    def __init__(self, text: str) -> None:
        self.text = text
        header, separator, rest = text.partition("\nTree=0\n")
        if not separator:
            raise ValueError("The LightGBM model has no trees. Train it first.")
        self._trees = "\n" + rest[: rest.index("\nend of trees")]
        self._header = dict(line.partition("=")[::2] for line in header.split("\n"))
        self.feature_names = self._header["feature_names"].split(" ")
        self.objective, *self._objective_options = self._header.get("objective", "custom").split(
            " "
        )

    @classmethod
    def from_model(cls, model: Any) -> Self:
        """Read a Booster or one of LightGBM's scikit-learn wrappers."""
        booster = model.booster_ if isinstance(model, lgb.LGBMModel) else model
        if not isinstance(booster, lgb.Booster):
            raise ValueError(
                "Expected a LightGBM Booster, LGBMClassifier or LGBMRegressor; got "
                f"{type(model).__name__}."
            )
        if isinstance(model, lgb.LGBMModel) and model.get_params().get("pred_early_stop"):
            raise ValueError(
                "With pred_early_stop a prediction uses only some of the trees, so contributions "
                "do not describe it. Call set_params(pred_early_stop=False)."
            )
        return cls(booster.model_to_string())

    @cached_property
    def n_trees(self) -> int:
        """The number of served trees."""
        return len(self.read_field("num_leaves"))

    @cached_property
    def score_scale(self) -> float:
        """The factor that turns LightGBM's raw score into the score on the link scale."""
        options = dict(option.split(":") for option in self._objective_options if ":" in option)
        averaged_count = self.n_trees if "average_output" in self._header else 1
        return float(options.get("sigmoid", 1.0)) / averaged_count

    @property
    def category_codes(self) -> dict[int, list[int]]:
        """The integer codes of each categorical feature that training used."""
        return {
            feature: [code for code in map(int, info.split(":")) if code >= 0]
            for feature, info in enumerate(self._header["feature_infos"].split(" "))
            if info != "none" and not info.startswith("[")
        }

    @property
    def categorical_indices(self) -> list[int]:
        """The features that training treated as categorical, whether or not it used them."""
        indices = self.text.rpartition("\n[categorical_feature: ")[2].partition("]")[0].split(",")
        return sorted({*(int(index) for index in indices if index.isdigit()), *self.category_codes})

    @property
    def never_missing_indices(self) -> list[int]:
        """The features that are split by threshold, and had no missing value in training."""
        decision = self._read_integers("decision_type")
        has_no_missing = (decision & 1 == 0) & (decision >> 2 & 3 == _MISSING_TYPE_NONE)
        return list(np.unique(self._read_integers("split_feature")[has_no_missing]).tolist())

    @property
    def ranges(self) -> list[list[float]]:
        """Each numeric feature's training minimum and maximum, and an empty list for the others."""
        return [
            list(map(float, info[1:-1].split(":"))) if info.startswith("[") else []
            for info in self._header["feature_infos"].split(" ")
        ]

    @cached_property
    def pandas_categories(self) -> list[list[Any]]:
        """The levels of each `category` column of the training frame, in column order."""
        _, separator, content = self.text.rpartition("\npandas_categorical:")
        return (json.loads(content) or []) if separator else []

    def get_link(self) -> Link:
        """Return the link, or raise ValueError if contributions would not describe predictions."""
        if int(self._header["num_class"]) > 1:
            raise ValueError(MULTICLASS_MESSAGE)
        if self.read_field("is_linear").any():
            raise ValueError(
                "With linear_tree, leaves hold linear models that contributions do not describe. "
                "Train with linear_tree=False."
            )
        if "sqrt" in self._objective_options:
            raise ValueError(
                "With reg_sqrt the prediction is the square of the score, so contributions do not "
                "add up to it. Train without reg_sqrt, or with a log link such as "
                "objective='gamma'."
            )
        return get_link(self.objective, _LINKS)

    def read_field(self, name: str, dtype: Any = np.float64) -> Any:
        """Return one field of every tree, concatenated."""
        values = " ".join(re.findall(rf"\n{name}=(.*)", self._trees))
        return np.fromstring(values, dtype, sep=" ") if values.strip() else np.empty(0, dtype)

    def to_forest(self, level_codes: Mapping[int, Floats]) -> Forest:
        """Return the trees, with categorical splits translated to level indices.

        `level_codes` gives, per categorical feature, this booster's code of each level (NaN if it
        has none), followed by NaN for unseen values.
        """
        split_counts = self._read_integers("num_leaves") - 1
        offsets = compute_offsets(split_counts)
        trees = np.repeat(np.arange(len(split_counts)), split_counts)
        decision = self._read_integers("decision_type")
        missing_type = decision >> 2 & 3
        left = self._read_integers("left_child")
        right = self._read_integers("right_child")

        splits = np.zeros(len(trees), SPLIT)
        splits["feature"] = self._read_integers("split_feature")
        splits["threshold"] = self.read_field("threshold")
        splits["rule"] = np.where(missing_type == _MISSING_TYPE_ZERO, ZERO_IS_MISSING, BY_THRESHOLD)
        # If training had no missing value, LightGBM scores NaN as 0.0.
        scores_nan_as_zero = missing_type == _MISSING_TYPE_NONE
        splits["missing_left"] = np.where(
            scores_nan_as_zero, splits["threshold"] >= 0, decision >> 1 & 1
        )
        # A negative child is the bitwise complement of a leaf index.
        splits["left"] = np.where(left < 0, split_counts[trees] + ~left, left)
        splits["right"] = np.where(right < 0, split_counts[trees] + ~right, right)

        node_counts = self._read_integers("internal_count")
        leaf_counts = self._read_leaf_counts(split_counts)
        left_indices = offsets[trees] + np.where(left < 0, len(trees) + trees + ~left, left)
        splits["left_share"] = np.append(node_counts, leaf_counts)[left_indices] / node_counts
        category_left = self._translate_categories(splits, trees, decision & 1 == 1, level_codes)
        leaf_values = self.read_field("leaf_value") * self.score_scale
        return Forest(splits, offsets, leaf_values, leaf_counts, category_left, _ZERO_THRESHOLD)

    def _read_integers(self, name: str) -> Ints:
        return np.asarray(self.read_field(name, np.int64))

    def _read_leaf_counts(self, split_counts: Ints) -> Floats:
        # Older versions write no count for a tree without splits.
        lines = re.findall(r"\nleaf_count=(.*)", self._trees)
        counts = (line if size else "0" for line, size in zip(lines, split_counts, strict=True))
        return np.fromstring(" ".join(counts), np.int64, sep=" ").astype(np.float64)

    def _translate_categories(
        self, splits: Any, trees: Ints, is_bitset: Bools, level_codes: Mapping[int, Floats]
    ) -> Floats:
        """Return `Forest.category_left`, and set each categorical split's `rule` to its offset."""
        set_counts = self._read_integers("num_cat")
        boundaries = self._read_integers("cat_boundaries")
        words = np.append(self._read_integers("cat_threshold"), 0)  # Index -1 is an empty word.
        boundary_offsets = compute_offsets(np.where(set_counts > 0, set_counts + 1, 0))
        word_counts = np.where(set_counts > 0, np.append(0, boundaries)[boundary_offsets[1:]], 0)
        word_offsets = compute_offsets(word_counts)

        tables: list[Any] = [np.empty(0)]
        offset = 0
        for feature, codes in level_codes.items():
            # An ordered `category` column is split by threshold, on its codes.
            ordered_indices = np.flatnonzero((splits["feature"] == feature) & ~is_bitset)
            ordered = splits[ordered_indices][:, None]
            is_missing = np.isnan(codes) | ((ordered["rule"] == ZERO_IS_MISSING) & (codes == 0))
            by_threshold = np.where(
                is_missing, ordered["missing_left"], codes <= ordered["threshold"]
            )

            set_indices = np.flatnonzero((splits["feature"] == feature) & is_bitset)[:, None]
            set_trees = trees[set_indices]
            boundary = boundary_offsets[set_trees] + splits["threshold"][set_indices].astype(
                np.int64
            )
            integer_codes = np.nan_to_num(codes, nan=-1).astype(np.int64)
            word = boundaries[boundary] + integer_codes // 32
            has_word = (integer_codes >= 0) & (word < boundaries[boundary + 1])
            by_set = (
                words[np.where(has_word, word_offsets[set_trees] + word, -1)] >> integer_codes % 32
                & 1
            )
            splits["missing_left"][set_indices] = 0.0

            indices = np.append(ordered_indices, set_indices)
            splits["rule"][indices] = offset + len(codes) * np.arange(len(indices))
            offset += len(codes) * len(indices)
            tables += [by_threshold.ravel(), by_set.ravel()]
        return np.concatenate(tables).astype(np.float64)
