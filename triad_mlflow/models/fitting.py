"""Fits a new LightGBM model or EBM together with its replicas."""

import re
from typing import Any

import pandas as pd

from triad_mlflow.core.validation import validate_replica_count
from triad_mlflow.data.frames import as_frame
from triad_mlflow.data.levels import to_builtin_value
from triad_mlflow.data.schema import Schema
from triad_mlflow.data.target import (
    Classes,
    Target,
    encode_weights,
    get_distinct_labels,
    order_classes,
)
from triad_mlflow.models.adapters.lightgbm_text import ModelText, get_default_names
from triad_mlflow.models.adapters.lightgbm_training import (
    DETERMINISTIC_PARAMS,
    LightGBMTrainer,
    create_additive_constraints,
    resolve_param_aliases,
)
from triad_mlflow.models.replicas import BaggedFit, create_bootstrap_config, fit_replicas
from triad_mlflow.models.table import Layout
from triad_mlflow.models.training import DEFAULT_REPLICA_COUNT, Progress, TrainingSpec

_DEFAULT_PARAMS = {
    "objective": "binary",
    "num_iterations": 300,
    "learning_rate": 0.05,
    "num_leaves": 4,
}
_RESERVED_PARAMS = {
    "seed": "Use the seed keyword.",
    "categorical_feature": "Convert those columns with astype('category').",
    "early_stopping_round": "It needs a validation set: use fit_bagged with your own function.",
}


def fit_lgbm(
    X: Any,
    y: Any,
    *,
    n_bags: int = DEFAULT_REPLICA_COUNT,
    seed: int = 0,
    sample_weight: Any = None,
    pos_label: Any = None,
    progress: Progress | None = None,
    **lgbm_params: Any,
) -> BaggedFit:
    """Fit LightGBM on all rows and on bootstrap resamples.

    Args:
        X: The training rows, of shape (rows, columns). Text and `category` columns are
            categorical, and nulls are missing values.
        y: The labels, of shape (rows,). Two distinct values mean a classifier; for more, pass
            `objective`.
        n_bags: The number of replicas.
        seed: The seed of the model and of the resamples.
        sample_weight: Non-negative row weights, of shape (rows,).
        pos_label: The class whose probability is predicted. By default, the larger label.
        progress: A callback that receives the number of fitted replicas and their total.
        **lgbm_params: LightGBM parameters. The defaults are 300 rounds, a learning rate of 0.05
            and 4 leaves.

    Returns:
        The booster with its replicas and a copy of the training rows.

    Raises:
        ValueError: The data or a parameter is invalid, or the model cannot be explained.
    """
    validate_replica_count(n_bags)
    params = _DEFAULT_PARAMS | DETERMINISTIC_PARAMS | resolve_param_aliases(lgbm_params)
    for name, fix in _RESERVED_PARAMS.items():
        if name in params:
            raise ValueError(f"LightGBM's {name} cannot be set here. {fix}")
    if params.get("force_row_wise"):
        params["force_col_wise"] = False

    frame = as_frame(X)
    schema = Schema.from_frame(frame)
    x = schema.encode_rows(frame)
    classes = _infer_classes(y, len(frame), params["objective"], pos_label)
    levels = Layout.from_schema(schema).levels
    trainer = LightGBMTrainer(
        params,
        x.T,
        Target("logit" if classes else "identity", classes).encode_labels(y, len(frame)),
        encode_weights(sample_weight, len(frame)),
        categorical_indices=list(levels),
        pandas_categories=[list(values) for values in levels.values()],
        feature_names=_get_safe_names(schema.names),
    )
    booster = trainer.fit_booster(seed)
    ModelText.from_model(booster).get_link()  # Rejects a model that cannot be explained.
    replicas = fit_replicas(
        trainer.prepare_fit, trainer.y, n_bags, seed, in_pairs=True, progress=progress
    )
    spec = TrainingSpec(
        _with_category_dtypes(frame, list(levels)),
        trainer.y if classes is None else [classes[int(value)] for value in trainer.y],
        trainer.weights,
        pos_label=pos_label,
        training_config=create_bootstrap_config(n_bags, seed, params=params),
        origin="fitted",
        classes=classes,
    )
    return BaggedFit(booster, replicas, spec)


def fit_lgbm_gam(
    X: Any,
    y: Any,
    *,
    n_bags: int = DEFAULT_REPLICA_COUNT,
    seed: int = 0,
    sample_weight: Any = None,
    pos_label: Any = None,
    progress: Progress | None = None,
    **lgbm_params: Any,
) -> BaggedFit:
    """Fit an additive LightGBM model, in which each tree uses one feature, and its replicas.

    The result is explained in exact mode.

    Args:
        X: The training rows, of shape (rows, columns). Text and `category` columns are
            categorical, and nulls are missing values.
        y: The labels, of shape (rows,). Two distinct values mean a classifier; for more, pass
            `objective`.
        n_bags: The number of replicas.
        seed: The seed of the model and of the resamples.
        sample_weight: Non-negative row weights, of shape (rows,).
        pos_label: The class whose probability is predicted. By default, the larger label.
        progress: A callback that receives the number of fitted replicas and their total.
        **lgbm_params: LightGBM parameters other than `interaction_constraints`, as in `fit_lgbm`.

    Returns:
        The booster with its replicas and a copy of the training rows.

    Raises:
        ValueError: The data or a parameter is invalid, or the model cannot be explained.
    """
    if "interaction_constraints" in lgbm_params:
        raise ValueError("fit_lgbm_gam sets interaction_constraints itself. Use fit_lgbm instead.")
    frame = as_frame(X)
    return fit_lgbm(
        frame,
        y,
        n_bags=n_bags,
        seed=seed,
        sample_weight=sample_weight,
        pos_label=pos_label,
        progress=progress,
        **create_additive_constraints(frame.shape[1]),
        **lgbm_params,
    )


def is_additive(booster: Any) -> bool:
    """Return whether each served tree of a LightGBM model splits on only one feature.

    Args:
        booster: A LightGBM Booster, one of its scikit-learn wrappers, or a `BaggedFit` of one.

    Returns:
        True if exact mode applies to the model.

    Raises:
        ValueError: `booster` is not a fitted LightGBM model.
    """
    model = booster.booster if isinstance(booster, BaggedFit) else booster
    return ModelText.from_model(model).to_forest({}).is_additive


def fit_model(
    kind: str,
    X: Any,
    y: Any,
    *,
    classes: Classes | None,
    objective: str | None,
    params: dict[str, Any],
    n_bags: int = DEFAULT_REPLICA_COUNT,
    seed: int = 0,
    sample_weight: Any = None,
    progress: Progress | None = None,
) -> BaggedFit:
    """Fit a model of `kind` "gam", "lgbm" or "ebm", with `params` passed to its library."""
    options: dict[str, Any] = {
        "n_bags": n_bags,
        "seed": seed,
        "sample_weight": sample_weight,
        "pos_label": classes and classes[1],
    }
    if duplicates := sorted(params.keys() & {*options, "progress"}):
        raise ValueError(f"{duplicates[0]} has its own option, so it cannot be set with --param.")
    options |= params | ({"objective": objective} if objective else {})
    if kind == "ebm":
        from triad_mlflow.models.adapters.ebm import fit_ebm  # noqa: PLC0415  # Slow to import.

        return fit_ebm(X, y, **options)
    return {"gam": fit_lgbm_gam, "lgbm": fit_lgbm}[kind](X, y, progress=progress, **options)


def _infer_classes(y: Any, row_count: int, objective: object, pos_label: Any) -> Classes | None:
    """Return the two classes if `objective` and `y` define a classifier, and otherwise None."""
    labels = get_distinct_labels(y, row_count)
    if objective == "binary" or (objective in ("cross_entropy", "xentropy") and len(labels) == 2):
        return order_classes(labels, pos_label)
    if pos_label is not None:
        raise ValueError(f"pos_label applies to classifiers, not to objective={objective!r}.")
    return None


def _with_category_dtypes(frame: pd.DataFrame, column_indices: list[int]) -> pd.DataFrame:
    """Return a copy of `frame` with these columns as `category`, as a booster takes them."""
    result = frame.copy()
    for name in frame.columns[column_indices]:
        result[name] = frame[name].astype("category").cat.rename_categories(to_builtin_value)
    return result


def _get_safe_names(names: list[str]) -> list[str]:
    """Return `names`, or LightGBM's positional names if it would rewrite or reject any of them."""
    is_safe = all(re.fullmatch(r"[\w.-]+", name, re.ASCII) for name in names)
    return names if is_safe else get_default_names(len(names))
