"""Recovers a booster's training parameters. Its file has none, but its trees reveal most."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import xgboost as xgb

from triad_mlflow.core.arrays import Floats, divide_or_nan
from triad_mlflow.models.adapters.xgboost_covers import (
    ROBUST_OBJECTIVES,
    Config,
    CoverComparison,
    get_objective_params,
    get_tree_booster,
    get_trees_per_round,
)
from triad_mlflow.models.training import TrainingSpec

_ALIASES = {
    "learning_rate": "eta",
    "reg_lambda": "lambda",
    "reg_alpha": "alpha",
    "min_split_loss": "gamma",
}
_MAX_FITTED_SPLITS = 3000
_MIN_MONOTONE_SPLITS = 20


def recover_params(
    config: Config, content: Mapping[str, Any], spec: TrainingSpec, covers: CoverComparison
) -> tuple[dict[str, Any], bool]:
    """Return the parameters of the JSON model `content`, and whether they were inferred."""
    splits = _SplitTable(content)
    dropout_params = _get_dropout_params(config, spec) if covers.has_dropout else {}
    user_params = _resolve_aliases(spec.params)
    user_params = {
        name: user_params[name] for name in user_params if name not in {*dropout_params, "missing"}
    }
    known = _merge_known_params(config, spec, user_params, splits)
    stated = _get_default_params() | known
    has_refitted_leaves = config["objective"]["name"] in ROBUST_OBJECTIVES
    fitted = None if has_refitted_leaves else splits.fit_leaf_params(get_trees_per_round(config))

    contradicted = [
        name
        for name, value in (fitted or {}).items()
        if not np.isclose(value, float(stated[name]), 0.02, 0.0 if name == "eta" else 0.02)
    ]
    if 0 < int(stated["max_depth"]) < splits.depth:
        contradicted.append("max_depth")
    for name in contradicted:
        if name in user_params:
            raise ValueError(
                f"The model's trees were not grown with {name}={user_params[name]}. Correct or "
                "omit that parameter."
            )

    saved = _get_saved_params(config) | dropout_params
    if covers.forest.is_additive:
        saved["interaction_constraints"] = str([[j] for j in range(splits.column_count)])
    # A clipped or refitted leaf reveals no learning rate, so the stated one must be trusted.
    is_plausible = fitted is not None or has_refitted_leaves or float(stated["max_delta_step"]) > 0
    has_depth = "max_depth" in known or splits.depth == int(stated["max_depth"])
    is_in_memory = bool(config["metrics"])  # Training sets its metric, and loading a file does not.
    is_complete = is_in_memory or (has_depth and bool(known.keys() - {"max_delta_step"}))
    if is_complete and is_plausible and not contradicted:
        return known | saved, False
    if fitted is None:
        raise ValueError(
            "Replicas cannot be refitted: XGBoost saves no training parameters, and these trees do "
            "not show one learning rate. Set max_depth and the others with --param or "
            "Booster.set_param; for a schedule, pass bag_boosters=fit_bagged(your_function, X, y)."
        )
    inferred = splits.infer_limits() | splits.infer_constraints() | {"subsample": covers.subsample}
    trusted = user_params if contradicted else known  # The run may have trained other models too.
    return inferred | fitted | {"max_depth": splits.depth} | trusted | saved, True


def _merge_known_params(
    config: Config, spec: TrainingSpec, user_params: dict[str, Any], splits: "_SplitTable"
) -> dict[str, Any]:
    """Return the booster's non-default parameters, overridden by its run's and then the user's."""
    defaults = _get_default_params()
    if unknown := sorted(user_params.keys() - defaults.keys()):
        raise ValueError(
            f"{unknown[0]!r} is not one of XGBoost's tree parameters. Check its spelling."
        )
    known = {
        name: value for name, value in _get_tree_params(config).items() if value != defaults[name]
    }
    has_named_constraints = False
    for name, value in _resolve_aliases(spec.logged_params).items():
        # A run logs constraints as the user wrote them, which may be by column name.
        if name in defaults and name.endswith("constraints") and "'" in str(value):
            has_named_constraints = True
        elif name in defaults:
            known[name] = value
    return known | (splits.infer_constraints() if has_named_constraints else {}) | user_params


def _get_dropout_params(config: Config, spec: TrainingSpec) -> dict[str, Any]:
    """Return the parameters of "dart". A saved model keeps the trees' weights, but not the rate."""
    stated = _resolve_aliases({**spec.logged_params, **spec.params})
    configured = config["gradient_booster"]["dart_train_param"]
    params = {name: stated.get(name, value) for name, value in configured.items()}
    if not float(params["rate_drop"]) and str(params["one_drop"]) in ("0", "False"):
        raise ValueError(
            "Replicas cannot be refitted: the model dropped trees in training, and XGBoost does "
            "not save how often. Set rate_drop with --param or Booster.set_param."
        )
    return params


def _get_saved_params(config: Config) -> dict[str, Any]:
    """Return the parameters that survive in a model file."""
    return {
        **get_objective_params(config),
        "objective": config["objective"]["name"],
        "base_score": json.loads(config["learner_model_param"]["base_score"]),
        "booster": config["gradient_booster"]["name"],
        "tree_method": get_tree_booster(config)["gbtree_train_param"]["tree_method"],
        "num_parallel_tree": get_trees_per_round(config),
    }


@cache
def _get_default_params() -> dict[str, str]:
    booster = xgb.train({"nthread": 1}, xgb.DMatrix(np.zeros((1, 1)), [0]), 1)
    return _get_tree_params(json.loads(booster.save_config())["learner"])


def _get_tree_params(config: Config) -> dict[str, str]:
    return _resolve_aliases(get_tree_booster(config)["tree_train_param"])


def _resolve_aliases(params: Mapping[str, Any]) -> dict[str, Any]:
    return {
        _ALIASES.get(name, name): value
        for name, value in params.items()
        if value not in (None, "None")
    }


class _SplitTable:
    """Every split of a JSON model, with its own and its children's weights and covers."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        self.column_count = int(content["learner"]["learner_model_param"]["num_feature"])
        self.depth = 1
        blocks = [np.empty((13, 0))]
        for index, tree in enumerate(get_tree_booster(content["learner"])["model"]["trees"]):
            fields = {
                name: np.array(value) for name, value in tree.items() if isinstance(value, list)
            }
            left = fields["left_children"]
            weights = np.where(left < 0, fields["split_conditions"], fields["base_weights"])
            level = np.array([0])
            depth = 0
            while len(parents := level[left[level] >= 0]):
                nodes = np.array([parents, left[parents], fields["right_children"][parents]])
                by_node = [weights[nodes], fields["sum_hessian"][nodes], left[nodes] < 0]
                by_split = [
                    fields[name][parents]
                    for name in ("loss_changes", "split_indices", "split_type")
                ]
                blocks.append(np.vstack([*by_node, *by_split, np.full(len(parents), index)]))
                level = nodes[1:].ravel()
                depth += 1
            self.depth = max(self.depth, depth)
        table = np.hstack(blocks)
        # These three have one row each for the split, its left child and its right child.
        self._weights = table[0:3]
        self._covers = table[3:6]
        self._is_leaf = table[6:9] == 1
        self._gains, self._columns, self._split_types, self._trees = table[9:]
        self._fitted = slice(None, None, 1 + len(self._gains) // _MAX_FITTED_SPLITS)

    def fit_leaf_params(self, trees_per_round: int) -> dict[str, float] | None:
        """Return the eta, lambda and alpha that explain the weights and gains, if any do."""
        from scipy.optimize import least_squares  # noqa: PLC0415  # Slow to import.

        if not self._is_leaf.any():
            return None
        # With the default penalties, this would be the learning rate at each split into two leaves.
        gradients = (self._weights * (self._covers + 1))[:, self._is_leaf[1] & self._is_leaf[2]]
        rates = divide_or_nan(gradients[1] + gradients[2], gradients[0])
        rate = np.clip(np.nan_to_num(np.nanmedian(np.append(rates, 0.1))), 1e-4, 2)
        params = np.array([rate, 1, 0.01])
        for scale in (0.03, 1e-3, 1e-5):
            params = least_squares(
                self._compute_residuals,
                params,
                bounds=([1e-5, 0, 0], np.inf),
                loss="cauchy",
                f_scale=scale,
                x_scale="jac",
            ).x
        if not self._fits_all_rounds(params):
            return None
        rate, l2, l1 = params
        fitted = {"eta": rate * trees_per_round, "lambda": round(l2, 3), "alpha": round(l1, 3)}
        return {name: float(f"{value:.3g}") for name, value in fitted.items()}

    def infer_limits(self) -> dict[str, Any]:
        """Return the size limits that the trees often reach."""
        limits: dict[str, Any] = {}
        child_covers = self._covers[1:].ravel()
        for name, values, default in [
            ("min_child_weight", child_covers, 1),
            ("gamma", self._gains, 0),
        ]:
            minimum = float(values.min())
            if minimum < default or (values < 1.1 * minimum).sum() >= 5:
                limits[name] = np.floor(minimum * 100) / 100
        leaf_counts = np.bincount(self._trees.astype(np.int64)) + 1
        if leaf_counts.max() < 2**self.depth and np.mean(leaf_counts == leaf_counts.max()) > 0.7:
            limits |= {"max_leaves": int(leaf_counts.max()), "grow_policy": "lossguide"}
        used_counts = np.bincount(
            np.unique([self._trees, self._columns], axis=1)[0].astype(np.int64)
        )
        max_used = used_counts.max()
        could_use_more = (
            max_used < len(np.unique(self._columns)) - 1 and np.median(leaf_counts) > 1.5 * max_used
        )
        if could_use_more and np.mean(used_counts == max_used) > 0.25:
            limits["colsample_bytree"] = round((max_used + 0.01) / self.column_count, 4)
        return limits

    def infer_constraints(self) -> dict[str, Any]:
        """Return monotone constraints for the columns whose many splits all step the same way."""
        signs = np.zeros(self.column_count, np.int64)
        is_comparable = (self._is_leaf[1] == self._is_leaf[2]) & (self._split_types == 0)
        differences = self._weights[2] - self._weights[1]
        for index in range(self.column_count):
            steps = differences[is_comparable & (self._columns == index)]
            if len(steps) >= _MIN_MONOTONE_SPLITS:
                signs[index] = int((steps >= 0).all()) - int((steps <= 0).all())
        return {"monotone_constraints": str(tuple(signs.tolist()))} if signs.any() else {}

    def _fits_all_rounds(self, params: Floats) -> bool:
        """Return whether `params` fit early and late trees. Constraints clip some weights."""
        is_fitted = np.abs(self._compute_residuals(params)).reshape(2, -1).max(axis=0) < 2e-3
        at_leaves = is_fitted[self._is_leaf[:, self._fitted].any(axis=0)]
        return all(part.mean() > 0.2 for part in np.array_split(at_leaves, min(3, len(at_leaves))))

    def _compute_residuals(self, params: Floats) -> Floats:
        """Return how far the children's gradients and gains are from the parent's."""
        rate, l2, l1 = params
        weights = np.where(self._is_leaf, self._weights / rate, self._weights)[:, self._fitted]
        hessians = self._covers[:, self._fitted] + l2
        gradients = weights * hessians + l1 * np.sign(weights)
        gains = weights**2 * hessians
        recorded = self._gains[self._fitted]
        return np.append(
            (gradients[1] + gradients[2] - gradients[0]) / (np.abs(gradients).sum(axis=0) + 1e-30),
            (gains[1] + gains[2] - gains[0] - recorded) / (gains.sum(axis=0) + recorded + 1e-30),
        )
