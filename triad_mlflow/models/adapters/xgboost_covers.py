"""Compares reference rows with XGBoost's covers, the sums of hessians that it records per node."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xgboost as xgb
from packaging.version import Version
from scipy.special import expit

from triad_mlflow.core.arrays import Floats
from triad_mlflow.core.links import Link
from triad_mlflow.core.trees import Forest
from triad_mlflow.models.adapters.base import Sample
from triad_mlflow.models.split_counts import SplitCounts, count_splits, limit_trees

LINKS: dict[str, Link] = {
    **dict.fromkeys(["binary:logistic", "reg:logistic"], "logit"),
    **dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie"], "log"),
    **dict.fromkeys(
        ["reg:squarederror", "reg:absoluteerror", "reg:quantileerror", "reg:pseudohubererror"],
        "identity",
    ),
}
# Before `_SMOOTHING_VERSION`, these gave each row a hessian of 1 and then refitted the leaves.
ROBUST_OBJECTIVES = ("reg:absoluteerror", "reg:quantileerror")
# A saved booster does not record `missing`, so our copy keeps it in this attribute.
MISSING_ATTRIBUTE = "triad_missing"
_SMOOTHING_VERSION = Version("3.4")
_QUANTILE_BANDWIDTH = 0.04
_MIN_QUANTILE_CURVATURE = 3e-4
# Later trees fit their own rows so closely that the hessians of other rows differ.
_MAX_TREE_COUNT = 60
_MEDIAN_OF_SQUARED_NORMAL = 0.455
_EXACT_COUNT_TOLERANCE = 0.05
_MIN_DECISIVE_Z = 4

Config = Mapping[str, Any]
"""The "learner" section of a booster's configuration or of its JSON model."""


def get_tree_booster(config: Config) -> Any:
    """Return the gbtree section, which "dart" nests one level deeper."""
    booster = config["gradient_booster"]
    return booster.get("gbtree", booster)


def get_objective_params(config: Config) -> dict[str, str]:
    """Return the objective's own parameters, such as scale_pos_weight."""
    groups = (group for group in config["objective"].values() if isinstance(group, dict))
    return {name: value for group in groups for name, value in group.items()}


def get_trees_per_round(config: Config) -> int:
    """Return num_parallel_tree."""
    return int(get_tree_booster(config)["gbtree_model_param"]["num_parallel_tree"])


def has_dropped_trees(content: Mapping[str, Any]) -> bool:
    """Return whether a JSON model was trained with dropout. Its location depends on the version."""
    booster = content["learner"]["gradient_booster"]
    return any(weight != 1 for weight in booster.get("model", booster).get("weight_drop", ()))


class CoverComparison:
    """Recomputes the hessians of the reference rows `x` at each of the first trees."""

    def __init__(
        self, forest: Forest, x: Floats, sample: Sample, config: Config, has_dropout: bool
    ) -> None:
        self.forest = forest
        self.has_dropout = has_dropout
        self._x = forest.round_to_zero(x)
        self._sample = sample
        self._config = config
        self._objective = config["objective"]["name"]
        self._trees_per_round = get_trees_per_round(config)
        # Dropout changes the scores from which later rounds start. The last tree is the base score.
        tree_count = min(
            self._trees_per_round if has_dropout else _MAX_TREE_COUNT, forest.n_trees - 1
        )
        self._tree_mask = limit_trees(np.arange(forest.n_trees) < tree_count, len(sample.y))

    def count_splits(self) -> SplitCounts:
        """Return the hessian-weighted counts, with the training size that the covers imply."""
        row_count = len(self._sample.y)
        subsample = self.subsample
        ratio = float(self._cover_ratios[: 1 if subsample == 1 else 10].mean())
        training_count = row_count * ratio / subsample
        if (
            subsample < 1 and abs(training_count / row_count - 1) < 0.1
        ):  # The precision of `subsample`.
            subsample = min(subsample * training_count / row_count, 1.0)
            counts = self._count_with_size(row_count, subsample)
            if counts.is_training_set:
                return counts
        return self._count_with_size(round(training_count), subsample)

    @property
    def shows_offset(self) -> bool:
        """Whether the first tree's covers are not multiples of one hessian, without weights."""
        positive_weight = float(get_objective_params(self._config).get("scale_pos_weight", 1))
        if (
            self._sample.weights is not None
            or positive_weight != 1
            or LINKS[self._objective] != "logit"
        ):
            return False
        base_score = self.forest.leaf_values[-1]
        covers = self.forest.leaf_counts[: self.forest.split_counts[0] + 1]
        row_counts = covers / expit(base_score) / expit(-base_score)
        return bool(np.any(np.abs(row_counts - row_counts.round()) > 0.01 + 1e-5 * row_counts))

    @cached_property
    def subsample(self) -> float:
        """The configured subsample, or else an estimate from the noise in the trees' covers."""
        configured = float(get_tree_booster(self._config)["tree_train_param"]["subsample"])
        if configured < 1 or len(self._cover_ratios) < 8:
            return configured
        sums, squared_sums = self._hessian_sums
        effective_counts = self.forest.tree_counts[self._tree_mask] / squared_sums * sums
        noise = np.diff(np.log(self._cover_ratios), 2) ** 2 / 6 * effective_counts[1:-1]
        omitted = min(
            float(np.mean(noise)), 1.5 * float(np.median(noise)) / _MEDIAN_OF_SQUARED_NORMAL
        )
        return 1.0 if omitted < 0.05 else round(max(1 - omitted, 0.3), 2)

    def _count_with_size(self, training_count: float, subsample: float) -> SplitCounts:
        hessians = self._create_hessian_function()
        return count_splits(
            self.forest, self._x, self._tree_mask, training_count, subsample, hessians
        )

    @property
    def _cover_ratios(self) -> Floats:
        """Each tree's recorded cover divided by that of the reference rows."""
        return np.asarray(self.forest.tree_counts[self._tree_mask] / self._hessian_sums[0])

    @cached_property
    def _hessian_sums(self) -> Floats:
        """The sum and the sum of squares of the hessians at each tree, of shape (2, trees)."""
        by_tree = map(self._create_hessian_function(), np.flatnonzero(self._tree_mask).tolist())
        return np.array([(hessians.sum(), hessians @ hessians) for hessians in by_tree]).T

    @cached_property
    def _is_smoothed(self) -> bool:
        """Whether a robust objective was smoothed. Another version may have trained the model."""
        covers = self.forest.leaf_counts[:-1]
        if self._objective not in ROBUST_OBJECTIVES or np.array_equal(covers, covers.round()):
            return False
        if self._sample.weights is None:
            return True
        totals = self.forest.tree_counts[:-1]
        return not np.allclose(totals, totals[0]) and Version(xgb.__version__) >= _SMOOTHING_VERSION

    def _create_hessian_function(self) -> Callable[[int], Floats]:
        """Return a function from a tree's index to each row's hessian, to be called in order."""
        y = self._sample.y
        weights = self._sample.weights
        score = np.full(len(y), self.forest.leaf_values[-1])

        def compute_at_tree(tree: int) -> Floats:
            if tree and not tree % self._trees_per_round:
                score[:] += self.forest.score_trees(
                    np.arange(tree - self._trees_per_round, tree), self._x
                )
            if self._is_smoothed:
                hessians = _compute_smoothed_hessians(self._objective, score - y, weights)
            else:
                hessians = _compute_hessians(self._config, score, y)
            return hessians if weights is None else weights * hessians

        return compute_at_tree


def _compute_hessians(config: Config, score: Floats, y: Floats) -> Floats:
    objective = config["objective"]["name"]
    params = get_objective_params(config)
    class_weights = np.where(y == 1, float(params.get("scale_pos_weight", 1)), 1.0)
    if LINKS[objective] == "logit":
        return np.asarray(class_weights * np.maximum(expit(score) * expit(-score), 1e-16))
    if objective == "count:poisson":
        return np.exp(score + float(params["max_delta_step"]))
    if LINKS[objective] == "log":
        power = float(params.get("tweedie_variance_power", 2))
        return np.exp((1 - power) * score) * ((power - 1) * y + (2 - power) * np.exp(score))
    if objective == "reg:pseudohubererror":
        return (1 + ((score - y) / float(params["huber_slope"])) ** 2) ** -1.5
    return class_weights


def _compute_smoothed_hessians(objective: str, residuals: Floats, weights: Floats | None) -> Floats:
    scale = np.average(np.sqrt(np.abs(residuals)), weights=weights) ** 2 + 1e-300
    if objective == "reg:absoluteerror":
        return np.asarray(scale / np.hypot(scale, residuals))
    scaled = np.maximum(np.abs(residuals) / (_QUANTILE_BANDWIDTH * scale), 1e-12)
    curvature = np.maximum(np.tanh(scaled) / scaled, _MIN_QUANTILE_CURVATURE)
    return np.asarray(curvature / (2 * _QUANTILE_BANDWIDTH))


def infer_missing_value(
    count_with_missing: Callable[[float | None], SplitCounts],
    candidates: Collection[float],
    column_names: Sequence[str],
) -> float:
    """Return the number that must be read as missing for the rows to match the trees, or NaN.

    Args:
        count_with_missing: Counts the reference rows at each split, reading a number as missing.
        candidates: The values in those rows that may mean "missing". 0 is tried as well.
        column_names: The names to use in errors.

    Raises:
        ValueError: The rows are not the training rows, and so cannot decide it.
    """
    as_number = count_with_missing(None)
    if as_number.max_residual < _EXACT_COUNT_TOLERANCE:
        return np.nan
    variances = np.maximum(as_number.variances, 1)
    for value in sorted({*candidates, 0.0}, key=abs, reverse=True):
        as_missing = count_with_missing(value)
        shift = as_number.residuals - as_missing.residuals
        if np.abs(shift).max() < _EXACT_COUNT_TOLERANCE:
            continue
        # The projection is about 1 if training read the value as missing, and otherwise about 0.
        favors_missing = as_number.residuals @ (shift / variances) > shift @ (shift / variances) / 2
        likelier = as_missing if favors_missing else as_number
        if likelier.is_training_set:
            if favors_missing:
                return value
            continue
        is_decisive = np.abs(shift / np.sqrt(2 * variances)).max() > _MIN_DECISIVE_Z
        if favors_missing if is_decisive else value in candidates:
            likelier.match_reference(column_names)  # Another population is the more basic error.
            raise ValueError(
                f"XGBoost does not save `missing`, and these rows cannot show that the model read "
                f"{value:g} as a number. If it was trained with missing={value:g}, pass --param "
                f"missing={value:g}, or call Booster.set_attr({MISSING_ATTRIBUTE}='{value:g}'). "
                "Otherwise pass nan in the same way."
            )
    return np.nan
