"""Aligns reference rows with a model, and validates them and their labels against it."""

import warnings
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Floats, Ints
from triad_mlflow.core.statistics import fit_slopes
from triad_mlflow.data.columns import Column, Series, map_values
from triad_mlflow.data.frames import as_frame
from triad_mlflow.data.schema import Schema, find_columns, has_column_names
from triad_mlflow.data.target import Target
from triad_mlflow.data.text import format_values
from triad_mlflow.models.table import Native
from triad_mlflow.models.training import Reference, TrainingSpec

REFERENCE_MISMATCH = "The reference data does not match the model's training data"
# The calibration slope is about 1 or more on the training labels, and 0 on unrelated ones.
_MIN_LABEL_SLOPE = 0.3
# Replicas drawn from a smaller fraction of the training size repeat rows so often that D grows.
_MIN_REFERENCE_FRACTION = 0.25
_MIN_SIZE_RATIO = 0.75


class ReferenceMatch(NamedTuple):
    """The result of comparing the reference rows with the statistics that a model recorded."""

    is_verified: bool  # They are the training rows.
    training_row_count: float | None
    is_suspect: bool = False  # See `Reference`.
    has_training_weights: bool = True  # If they are verified, so are their sample weights.


def select_model_columns(
    data: Any, names: Sequence[str], has_names: bool, to_model_name: Callable[[str], str] = str
) -> pd.DataFrame:
    """Return the model's columns of `data` in the model's order, under the user's labels.

    `has_names` says whether the model was fitted on named columns, and `to_model_name` is how its
    library rewrites a name.
    """
    frame = as_frame(data)
    available = [to_model_name(str(name)) for name in frame.columns]
    if (has_names and has_column_names(frame.columns)) or set(names) <= set(available):
        return frame.iloc[:, find_columns(names, available)]
    validate_column_count(frame, len(names))
    return frame if has_column_names(frame.columns) else frame.set_axis(list(names), axis=1)


def validate_column_count(frame: pd.DataFrame, expected_count: int) -> None:
    """Raise ValueError unless a model that reads columns by position gets `expected_count`."""
    if frame.shape[1] != expected_count:
        raise ValueError(
            f"The model takes {expected_count} columns by position, but the reference data has "
            f"{frame.shape[1]}: {format_values(list(map(str, frame.columns)))}. Pass exactly the "
            "training columns, in their order."
        )


def apply_match(
    reference: Reference, match: ReferenceMatch, spec: TrainingSpec, is_refitted: bool
) -> Reference:
    """Return `reference` as the training set, or as a proxy sample with its scale."""
    row_count = len(reference.rows)
    stated = spec.training_rows
    recorded = row_count if match.is_verified else match.training_row_count
    if stated is not None and not (isinstance(stated, Integral) and stated >= 2):
        raise ValueError(f"training_rows must be an integer of at least 2; got {stated!r}.")
    if stated and recorded and not _MIN_SIZE_RATIO <= stated / recorded <= 1 / _MIN_SIZE_RATIO:
        raise ValueError(
            f"training_rows is {stated:,}, but the model records that it was trained on about "
            f"{recorded:,.0f} rows. Omit training_rows."
        )
    training_count = row_count if match.is_verified else stated or recorded
    if training_count is None:
        raise ValueError(
            f"Cannot determine the training row count, on which D depends: X_ref ({row_count:,} "
            "rows) could not be verified as the training set. Pass the training rows with their "
            "labels and weights, or set training_rows (--training-rows)."
        )
    min_count = _MIN_REFERENCE_FRACTION * training_count
    if is_refitted and row_count < min_count:
        raise ValueError(
            f"{REFERENCE_MISMATCH}, and is too small for a proxy sample: it has {row_count:,} "
            f"rows, and the model was trained on about {training_count:,.0f}. Pass at least "
            f"{min_count:,.0f} rows."
        )
    return replace(
        reference,
        is_verified=match.is_verified,
        scale=training_count / row_count,
        is_suspect=match.is_suspect,
    )


def sample_row_indices(row_count: int, max_count: int = 20_000) -> Ints:
    """Return all row indices, or a reproducible random sample of `max_count` of them."""
    if row_count <= max_count:
        return np.arange(row_count)
    return np.random.default_rng(0).choice(row_count, max_count)


def compute_fraction_tolerance(row_count: float) -> float:
    """Return a difference in fractions that sampling `row_count` rows would not produce."""
    return float(0.05 + 2.5 / np.sqrt(row_count))


def validate_fraction(feature_name: str, actual: float, expected: float, tolerance: float) -> None:
    """Raise ValueError if a range holds different fractions of the reference and training rows."""
    if abs(actual - expected) > tolerance:
        raise ValueError(
            f"{REFERENCE_MISMATCH}: a range of {feature_name!r} that held {expected:.1%} of the "
            f"training rows holds {actual:.1%} of the reference rows. Pass rows from the training "
            "population, with the same columns, column order, units and missing values."
        )


def validate_markers(
    schema: Schema, ranges: Sequence[Sequence[float]], frame: pd.DataFrame | None
) -> None:
    """Raise ValueError if a missing marker is a value on which the model may have been trained.

    `ranges` holds each numeric feature's training minimum and maximum, if known. A marker in that
    range is accepted only if `frame` is provided and does not contain it.
    """
    for index, (column, ends) in enumerate(zip(schema.columns, ranges, strict=True)):
        missing = column.missing
        conflicts = []
        if column.levels is not None:
            conflicts = [str(level) for level in column.levels.values if missing.is_marker(level)]
        elif len(ends):
            numbers = missing.numeric_markers
            conflicts = [marker for marker in numbers if ends[0] <= numbers[marker] <= ends[1]]
            if conflicts and frame is not None:
                values = np.append(encode_unmasked(column, frame.iloc[:, index]), ends)
                conflicts = [marker for marker in conflicts if numbers[marker] in values]
        if conflicts:
            raise ValueError(
                f"The model was trained on values such as {conflicts[0]!r} in {column.name!r}, so "
                "reading it as a null would change its predictions. Declare it as a missing code "
                f"instead (missing_codes, or --missing-code {column.name}={conflicts[0]})."
            )


def encode_unmasked(column: Column, values: Series) -> Floats:
    """Encode `values`, keeping the column's numeric missing markers as numbers."""
    return replace(column, missing=column.missing.text_only).encode_values(values)


def has_marker(column: Column, values: Series) -> bool:
    """Return whether `values` contains one of the column's missing markers."""
    return bool(column.missing.markers) and 1 in map_values(values, column.missing.is_marker)


def validate_labels(score: Floats, y: Floats, target: Target, is_in_sample: bool) -> None:
    """Raise ValueError if the labels `y` are unrelated to the model's `score`, or reversed."""
    if np.ptp(score) == 0:
        return
    (slope,), (error,) = fit_slopes([score], y, target.link)
    if np.isnan(slope):  # One class, or perfect separation in either direction.
        slope = np.sign(np.cov(score, y)[0, 1])
    # Out of sample, an overfitted model has a small slope, but it is still significant.
    if slope < _MIN_LABEL_SLOPE and (is_in_sample or not slope > 4 * error):
        fix = "Pass the training labels, in the order of the rows."
        if slope < -_MIN_LABEL_SLOPE and target.classes is not None:
            fix = (
                f"The model seems to give the probability of {target.classes[0]!r}; if so, pass "
                "that as pos_label (--positive on the command line)."
            )
        raise ValueError(
            f"{REFERENCE_MISMATCH}: the labels do not follow its scores (calibration slope "
            f"{slope:.2f}, expected about 1). {fix}"
        )


def validate_predictions(output: Floats, source: Any, X: Native, tolerance: float = 1e-9) -> None:
    """Raise ValueError unless `output` equals what the user's `source` model predicts for `X`."""
    is_classifier = hasattr(source, "predict_proba")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X (does not have valid|has) feature names")
        # Each call gets a copy, because a step may modify its input.
        predictions = np.asarray(source.predict(copy(X)))
        expected = np.asarray(source.predict_proba(copy(X))[:, 1]) if is_classifier else predictions
    differs = ~np.isclose(output, expected, rtol=tolerance, atol=tolerance / 1000)
    if differs.any():
        row = int(differs.argmax())
        raise ValueError(
            f"The model's own predictions differ from those computed from its score in "
            f"{differs.sum():,} of {len(output):,} rows: at position {row} it predicts "
            f"{expected[row]:.6g}, and its score gives {output[row]:.6g}. Pass the rows with the "
            "dtypes that it was trained on, and use a standard objective and no prediction-time "
            "options."
        )
    if is_classifier:
        is_inconsistent = (predictions == source.classes_[1]) != (expected > 0.5)
        if is_inconsistent[expected != 0.5].any():
            raise ValueError(
                "The model's predict method does not return the more probable class. Pass the "
                "plain classifier, and give its threshold as the cutoff of the ReasonPolicy."
            )
