"""A model's prediction task, and the encoding of labels and sample weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Floats
from triad_mlflow.core.links import Link
from triad_mlflow.data.columns import Column, Series, get_distinct_values, map_values
from triad_mlflow.data.levels import Level, Levels, MissingValues, get_match_key, to_builtin_value
from triad_mlflow.data.text import format_value, format_values

Classes: TypeAlias = tuple[Level, Level]
"""The negative label, then the positive one."""


@dataclass(frozen=True)
class Target:
    """What a model predicts: its link and, for a classifier, its two labels."""

    link: Link
    classes: Classes | None = None
    # The user did not name the positive class, and the labels are not 0 and 1.
    is_pos_label_guessed: bool = False

    @classmethod
    def from_classes(cls, link: Link, classes: Classes | None, pos_label: object) -> Self:
        """Return the target of a model for which the user passed this `pos_label`, or None."""
        is_implied = classes is None or [get_match_key(label) for label in classes] == [0, 1]
        return cls(link, classes, pos_label is None and not is_implied)

    def require_pos_label(self) -> None:
        """Raise ValueError if the positive class was guessed, which could reverse every reason."""
        if self.is_pos_label_guessed and self.classes:
            raise ValueError(
                f"Reasons require pos_label, because the labels {format_values(self.classes)} do "
                "not show which class the orientation refers to. Pass pos_label when you fit. An "
                f"already fitted model gives the probability of {self.classes[1]!r}: pass that as "
                "pos_label, with the orientation 'higher_is_better' if it is the good outcome."
            )

    def encode_labels(self, labels: Any, row_count: int, *, allow_missing: bool = False) -> Floats:
        """Return outcomes as floats, with 1.0 for the positive class and NaN for a missing one."""
        values = as_vector(labels, row_count, "The target")
        if self.classes is None:
            y = np.array(Column("target").encode_values(values))
        else:
            y = _encode_classes(values, Levels(self.classes))
        is_invalid = np.isinf(y) if allow_missing else ~np.isfinite(y)
        if is_invalid.any():
            raise ValueError(
                f"The target is missing or infinite in {is_invalid.sum():,} rows, first at row "
                f"position {is_invalid.argmax()}. Remove those rows."
            )
        return y


def _encode_classes(labels: Series, classes: Levels) -> Floats:
    def encode_label(label: Level) -> float:
        index = classes.find_index(label)
        if index is None and not MissingValues().is_missing(label):
            raise ValueError(
                f"The target contains {format_value(label)}, but the model's classes are "
                f"{format_values(classes.values)}. Use the labels that it was trained with."
            )
        return np.nan if index is None else index

    return map_values(labels, encode_label)


def as_vector(values: Any, row_count: int, name: str) -> Series:
    """Return `values` as a Series of length `row_count`. `name` is the subject of the error."""
    if np.ndim(values) == 2 and np.shape(values)[1] == 1:
        values = np.asarray(values)[:, 0]
    if np.ndim(values) != 1 or len(values) != row_count:
        raise ValueError(
            f"{name} needs one value for each of the {row_count:,} rows; got shape "
            f"{np.shape(values)}."
        )
    return pd.Series(values)


def get_distinct_labels(labels: Any, row_count: int) -> list[Level]:
    """Return the sorted distinct values of a target vector."""
    return get_distinct_values(as_vector(labels, row_count, "The target"))


def order_classes(labels: list[Level], pos_label: object) -> Classes:
    """Order two sorted labels as (negative, positive). By default the last is positive."""
    if len(labels) != 2:
        raise ValueError(
            f"A classifier needs exactly two target values; found {len(labels):,}: "
            f"{format_values(labels)}. Multiclass is not supported. For regression, pass an "
            "objective, such as objective='regression'."
        )
    positive = 1 if pos_label is None else find_class_index(labels, pos_label)
    return labels[1 - positive], labels[positive]


def get_fitted_classes(labels: Any, pos_label: object) -> Classes:
    """Return a classifier's `classes_`, after checking that `pos_label` is the second of them."""
    negative, positive = map(to_builtin_value, labels)
    assert negative is not None
    assert positive is not None
    if pos_label is not None and find_class_index((negative, positive), pos_label) == 0:
        raise ValueError(
            f"This classifier gives the probability of {positive!r}, not {negative!r}. Pass "
            f"pos_label={positive!r}, and choose the orientation for that probability."
        )
    return negative, positive


def find_class_index(classes: Sequence[Level], label: object) -> int:
    """Return the index of `label` in `classes`, or raise ValueError."""
    value = to_builtin_value(label)
    index = None if value is None else Levels(classes).find_index(value)
    if index is None:
        raise ValueError(
            f"{format_value(label)} is not a value of the target, which has "
            f"{format_values(classes)}."
        )
    return index


def encode_weights(sample_weight: Any, row_count: int) -> Floats | None:
    """Return validated sample weights as floats, or None if there are none."""
    if sample_weight is None:
        return None
    values = as_vector(sample_weight, row_count, "sample_weight")
    weights = np.array(Column("sample_weight").encode_values(values))
    if not np.isfinite(weights).all() or (weights < 0).any() or not weights.any():
        raise ValueError("sample_weight must be finite, not negative, and not all zero.")
    return weights
