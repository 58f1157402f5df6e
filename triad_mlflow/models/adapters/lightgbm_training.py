"""LightGBM's parameters, and training with them on resamples."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import lightgbm as lgb
import numpy as np

from triad_mlflow.core.arrays import Floats, Ints
from triad_mlflow.models.adapters.lightgbm_text import ModelText
from triad_mlflow.models.replicas import MAX_DUPLICATED_ROW_COUNT, count_duplicate_rows
from triad_mlflow.models.table import Native

DETERMINISTIC_PARAMS = {"deterministic": True, "force_col_wise": True, "verbosity": -1}
# These describe one training run or its machine, and not the model.
_RUN_PARAMS = {
    "metric", "early_stopping_round", "categorical_feature", "num_threads", "device_type",
    "tree_learner", "num_machines", "machines", "machine_list_filename", "pre_partition", "data",
    "valid", "label_column", "weight_column", "group_column", "ignore_column", "header",
    "local_listen_port", "time_out", "force_row_wise", "eval_at",
}  # fmt: skip


@cache
def _get_canonical_names() -> dict[str, str]:
    """Return the canonical name of every parameter alias. LightGBM has no public API for this."""
    aliases = lgb.basic._ConfigAliases._get_all_param_aliases()
    return {alias: name for name, group in aliases.items() for alias in group}


def resolve_param_aliases(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return `params` under their canonical names. LightGBM would ignore a misspelt one."""
    names = _get_canonical_names()
    resolved: dict[str, Any] = {}
    for alias, value in params.items():
        if alias not in names:
            hint = "".join(
                f" Did you mean {name!r}?" for name in get_close_matches(alias, names, 1)
            )
            raise ValueError(f"{alias!r} is not a LightGBM parameter.{hint}")
        if names[alias] in resolved:
            raise ValueError(
                f"The LightGBM parameter {names[alias]!r} is given twice, once as {alias!r}. "
                "Pass only one."
            )
        resolved[names[alias]] = value
    return resolved


def create_additive_constraints(column_count: int) -> dict[str, Any]:
    """Return the parameters that restrict each tree to one column."""
    return {"interaction_constraints": [[index] for index in range(column_count)]}


def create_refit_error(cause: str) -> ValueError:
    """Return the error for a model that its recorded parameters do not reproduce."""
    return ValueError(
        f"Replicas cannot be refitted from the model's parameters: {cause}. In Python, pass "
        "bag_boosters=fit_bagged(your_function, X, y) instead of y_ref."
    )


def get_refit_params(recorded: Mapping[str, Any], text: ModelText) -> dict[str, Any]:
    """Return a booster's `recorded` parameters for a refit, with as many rounds as it serves."""
    if "objective" not in recorded:
        raise create_refit_error("its file does not record them")
    for name in ("forcedsplits_filename", "forcedbins_filename"):
        if recorded.get(name) and not Path(recorded[name]).is_file():  # LightGBM ignores that.
            raise create_refit_error(f"its {name}, {recorded[name]!r}, does not exist. Restore it")
    # The file keeps only the last run's parameters, but its trees show whether there were others.
    leaf_counts = text.read_field("num_leaves")
    rates = text.read_field("shrinkage")[1:][leaf_counts[1:] > 1]  # Tree 0 holds the initial score.
    has_one_rate = recorded["boosting"] != "gbdt" or np.allclose(
        rates, recorded["learning_rate"], 1e-4, 0
    )
    if not has_one_rate or leaf_counts.max() > recorded["num_leaves"]:
        raise create_refit_error(
            "its trees were grown with several learning rates or sizes, as after init_model or a "
            "schedule"
        )
    params = {
        name: value
        for name, value in recorded.items()
        if name not in _RUN_PARAMS and not name.endswith("seed") and "gpu" not in name
    }
    return params | DETERMINISTIC_PARAMS | {"num_iterations": text.n_trees}


def is_training_deterministic(params: Mapping[str, Any]) -> bool:
    """Return whether training with `params` samples no rows, columns or thresholds."""
    fractions = [
        value
        for name, value in params.items()
        if "bagging_fraction" in name or "feature_fraction" in name
    ]
    return (
        min(fractions, default=1) == 1
        and params["boosting"] == "gbdt"
        and params.get("data_sample_strategy", "bagging") == "bagging"
        and not (params.get("extra_trees") or params.get("use_quantized_grad"))
    )


def scale_row_count_params(params: Mapping[str, Any], duplicate_counts: Floats) -> dict[str, Any]:
    """Adjust the parameters that count rows, for a resample whose duplicates became weights."""
    mean_count = duplicate_counts.mean()
    return {
        **params,
        "min_data_in_leaf": round(params.get("min_data_in_leaf", 20) / mean_count),
        "min_data_per_group": round(params.get("min_data_per_group", 100) / mean_count),
        "path_smooth": params.get("path_smooth", 0.0) / mean_count,
    }


@dataclass(frozen=True)
class LightGBMTrainer:
    """Trains boosters on one data set, or on resamples of it."""

    params: dict[str, Any]
    X: Native  # Shape (rows, columns), with LightGBM's category codes.
    y: Floats
    weights: Floats | None
    categorical_indices: list[int]
    pandas_categories: list[list[Any]]
    feature_names: list[str]

    def fit_booster(self, seed: int, row_indices: Ints | slice = slice(None)) -> lgb.Booster:
        """Train on the selected rows."""
        return self._train_booster(self._create_dataset(row_indices), self.params, seed)

    def prepare_fit(self, row_indices: Ints, seed: int) -> Callable[[], lgb.Booster]:
        """Implement `FitFunction`. Large resamples share one binning, and weight duplicates."""
        if len(row_indices) <= MAX_DUPLICATED_ROW_COUNT:
            return partial(self.fit_booster, seed, row_indices)
        first_positions, counts = count_duplicate_rows(row_indices)
        distinct = row_indices[first_positions]
        with _convert_errors():
            dataset = self._shared_dataset.subset(distinct.tolist()).construct()
        dataset.set_weight(counts if self.weights is None else counts * self.weights[distinct])
        params = scale_row_count_params(self._shared_params, counts)
        return partial(self._train_booster, dataset, params, seed)

    @property
    def _shared_params(self) -> dict[str, Any]:
        # Without the filter, the bins do not depend on min_data_in_leaf.
        return self.params | {"feature_pre_filter": False}

    @cached_property
    def _shared_dataset(self) -> lgb.Dataset:
        return self._create_dataset(slice(None), self._shared_params)

    def _create_dataset(
        self, row_indices: Ints | slice, params: dict[str, Any] | None = None
    ) -> lgb.Dataset:
        return lgb.Dataset(
            self.X[row_indices],
            self.y[row_indices],
            weight=None if self.weights is None else self.weights[row_indices],
            feature_name=self.feature_names,
            categorical_feature=self.categorical_indices,
            params=params,
        )

    def _train_booster(
        self, dataset: lgb.Dataset, params: dict[str, Any], seed: int
    ) -> lgb.Booster:
        params = params | {"seed": seed}
        round_count = params.pop("num_iterations")
        with _convert_errors():
            booster = lgb.train(params, dataset, round_count)
        booster.pandas_categorical = self.pandas_categories
        return booster


@contextmanager
def _convert_errors() -> Iterator[None]:
    """Re-raise a LightGBMError as a ValueError."""
    try:
        yield
    except lgb.basic.LightGBMError as error:
        raise ValueError(f"LightGBM could not train: {str(error).strip()}") from error
