"""Rejects, before any replica is fitted, steps that could not be stored or served correctly."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Floats
from triad_mlflow.data.rows import Rows
from triad_mlflow.models import skops_serialization
from triad_mlflow.models.pipelines.predictor import PipelinePredictor
from triad_mlflow.models.pipelines.steps import Step

_MIN_RETAINED_ROWS = 100
_MIN_RECOGNIZED_ROWS = 20
# Learned statistics, although they may be as long as a small training set.
_LEARNED_ATTRIBUTES = ("quantiles_", "references_", "X_thresholds_", "y_thresholds_")
_KNOWN_LIBRARIES = ("sklearn.", "category_encoders.", "optbinning.")


def validate_storable(
    predictor: PipelinePredictor,
    probe_rows: Rows,
    reference_x: Floats,
    trusted_types: Collection[str] | None,
) -> set[str]:
    """Store and reload the steps, and return the names of the user's own types in them."""
    steps = predictor.parts.get_storable_steps()
    member_steps = [step for member in steps["members"] for step in member]
    _validate_no_training_rows([*steps["shared"], *member_steps], reference_x)
    try:
        content = skops_serialization.serialize_object(steps)
        types = skops_serialization.list_types(content)
        has_lambda = any("<" in name for name in types)
        script_types = [name for name in types if name.startswith("__main__.")]
        if not has_lambda and not script_types:
            steps = skops_serialization.deserialize_object(content, types)
    except Exception as error:  # A library may raise anything.
        raise ValueError(
            f"A step of this model cannot be stored without pickle ({error!r:.200}). Define your "
            "own classes and functions at the top level of a module, and let them hold only "
            "numbers, text, arrays, frames and scikit-learn objects."
        ) from error
    if has_lambda:
        raise ValueError(
            "A lambda cannot be stored without pickle. Replace it with a named function at the "
            "top level of a module; the model need not be trained again."
        )
    if script_types:
        raise ValueError(
            f"{script_types[0].removeprefix('__main__.')!r} is defined in a script or a notebook, "
            "from which a saved model cannot import it. Move it to a module such as steps.py, "
            "build the pipeline with that, and list the module in code_paths when logging."
        )
    custom_types = set(types) - skops_serialization.TRUSTED_TYPES
    if trusted_types is not None:
        skops_serialization.validate_trusted(custom_types, trusted_types)
    reloaded = replace(predictor, parts=predictor.parts.with_steps(steps))
    expected = predictor.predict_output(probe_rows)
    if not np.allclose(expected, reloaded.predict_output(probe_rows), rtol=1e-12, atol=1e-15):
        raise ValueError(
            "A step of this model gives different results on each call, or after it is stored and "
            "loaded. Make its transform depend only on the row and on what it learned in fit."
        )
    return custom_types


def validate_batch_independence(predictor: PipelinePredictor, rows: Rows) -> None:
    """Raise ValueError if a step computes a statistic, such as a median or rank, of its batch."""
    expected = predictor.score_rows(rows).score
    null_rows = np.unique(np.isnan(rows.x).argmax(axis=1))[:4].tolist()
    lowest_quarter = np.argsort(expected)[: len(rows) // 4 + 1].tolist()
    for row_indices in [*([index] for index in {0, *null_rows}), lowest_quarter]:
        try:
            actual = predictor.score_rows(rows.take(row_indices)).score
        except ValueError:
            actual = np.full(len(row_indices), np.nan)
        if not np.allclose(actual, expected[row_indices], 1e-6, 1e-6 + predictor.rounding_error):
            raise ValueError(
                "This model's score for a row depends on the other rows of the batch, or is "
                "random, so no reason for it would be true. Make each step learn its statistics "
                "and categories in fit, and only apply them in transform; then train it again."
            )


def _validate_no_training_rows(steps: Iterable[Step], x: Floats) -> None:
    """Raise ValueError if a step holds the rows `x`, or anything about as long as them."""
    min_row_count = max(_MIN_RETAINED_ROWS, 0.6 * x.shape[1])
    custom_values: dict[tuple[type, str], list[Any]] = {}
    for step in steps:
        for parent, name, value in skops_serialization.walk_attributes(step):
            shape = value.shape if isinstance(value, np.ndarray | pd.DataFrame | pd.Series) else ()
            if type(parent).__module__.startswith(_KNOWN_LIBRARIES):
                length = shape[0] if shape else 0
                if name == "_fit_X" or (
                    name not in _LEARNED_ATTRIBUTES and length >= min_row_count
                ):
                    raise _create_retention_error(type(parent), name, f"{length:,}")
                continue
            is_container = isinstance(value, list | tuple | dict | set)
            length = len(value) if is_container else max(shape, default=0)
            if length >= min_row_count or (len(shape) == 2 and length > max(1000, 10 * min(shape))):
                raise _create_retention_error(type(parent), name, f"{length:,}")
            items = np.ravel(value).tolist() if shape else [value]
            custom_values.setdefault((type(parent), name), []).extend(items)
    if not custom_values:
        return

    # A shorter sample is recognized by the values that only one training row has.
    unique_x = np.where([pd.Series(values).duplicated(keep=False) for values in x], np.nan, x)
    for (step_type, name), items in custom_values.items():
        is_held = np.isin(unique_x, [float(item) for item in items if isinstance(item, Real)])
        is_row_held = (is_held | np.isnan(unique_x)).all(axis=0) & (is_held.sum(axis=0) > 1)
        if is_row_held.sum() >= _MIN_RECOGNIZED_ROWS:
            raise _create_retention_error(step_type, name, f"at least {is_row_held.sum():,}")


def _create_retention_error(step_type: type, attribute: str, row_count: str) -> ValueError:
    return ValueError(
        f"The step {step_type.__name__} keeps {row_count} rows in its attribute {attribute!r}, and "
        "no training row may be stored. Delete the attribute if transform does not use it; "
        "otherwise train with a step that keeps only statistics, such as SimpleImputer or "
        "IterativeImputer."
    )
