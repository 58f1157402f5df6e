"""A model's columns, which encode any input as the feature matrix, and column lookup by name."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Bools, Floats, Ints
from triad_mlflow.core.validation import validate_batch_size, validate_feature_count
from triad_mlflow.data.columns import PLAIN_NUMBER_TYPES, Column, infer_column
from triad_mlflow.data.frames import Index, as_frame
from triad_mlflow.data.levels import MissingValues
from triad_mlflow.data.text import format_values, normalize_text

_MAX_SMALL_REQUEST_ROWS = 64


@dataclass(frozen=True)
class Schema:
    """An ordered set of columns with distinct names."""

    columns: tuple[Column, ...]

    def __post_init__(self) -> None:
        validate_feature_count(len(self.columns))
        find_columns(self.names, self.names)  # Rejects duplicate names.

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        """Infer each column from its dtype and values."""
        validate_feature_count(frame.shape[1])
        return cls(tuple(infer_column(as_label(name), values) for name, values in frame.items()))

    @cached_property
    def names(self) -> list[str]:
        """The column labels as text."""
        return [column.name for column in self.columns]

    @cached_property
    def labels(self) -> list[str | int]:
        """The column labels as the user provided them."""
        return [column.label for column in self.columns]

    @cached_property
    def unseen_codes(self) -> tuple[Ints, Floats]:
        """The indices of the categorical columns, and a column vector of their unseen codes."""
        indices = [index for index, column in enumerate(self.columns) if column.levels is not None]
        codes = [self.columns[index].n_levels for index in indices]
        return np.array(indices, np.int64), np.array(codes, float)[:, None]

    def with_missing_markers(self, markers: Iterable[str]) -> "Schema":
        """Return a copy in which every column reads `markers` as missing."""
        missing = MissingValues.from_markers(markers)
        return Schema(tuple(replace(column, missing=missing) for column in self.columns))

    def with_units(self, units: Mapping[str, str]) -> "Schema":
        """Return a copy with these percent or currency signs, by column name."""
        columns = (
            replace(column, unit=units.get(column.name, column.unit)) for column in self.columns
        )
        return Schema(tuple(columns))

    def encode_rows(self, data: Any, *, enforce_limit: bool = False) -> Floats:
        """Return a new matrix of shape (columns, rows). `enforce_limit` caps the rows per call."""
        frame = as_frame(data)
        if enforce_limit:
            validate_batch_size(len(frame), len(self.columns))
        x = np.empty((len(self.columns), len(frame)))
        if frame.shape == (0, 0):
            return x
        positions = self.find_positions(frame.columns)
        # The public accessors build a Series per column, which is most of a one-row request's time.
        get_values: Any = frame._get_column_array
        encoded_indices = self._encode_plain_numbers(frame, positions, x)
        for index, column in enumerate(self.columns):
            if index not in encoded_indices:
                x[index] = column.encode_values(get_values(positions[index]))
        return x

    def _encode_plain_numbers(self, frame: Any, positions: Sequence[int], x: Floats) -> set[int]:
        """Copy a small request's plain numeric columns into `x` at once; return their indices."""
        if len(frame) <= _MAX_SMALL_REQUEST_ROWS and frame._mgr.nblocks == 1:
            values = frame.values[:, [positions[index] for index in self._plain_indices]]
            value_types = map(type, values.ravel().tolist())
            if values.dtype.kind in "fO" and PLAIN_NUMBER_TYPES.issuperset(value_types):
                with suppress(OverflowError):
                    x[self._plain_indices] = values.T
                    return set(self._plain_indices)
        return set()

    @cached_property
    def _plain_indices(self) -> list[int]:
        """The indices of the columns whose numbers are encoded unchanged."""
        return [
            index
            for index, column in enumerate(self.columns)
            if column.levels is None and not (column.is_float32 or column.missing.numeric_markers)
        ]

    def decode_rows(self, x: Floats) -> pd.DataFrame:
        """Invert `encode_rows`, with `category` columns in which unseen values become null."""
        data: dict[str | int, Any] = {}
        for column, values in zip(self.columns, x, strict=True):
            data[column.label] = values
            if column.levels is not None:
                codes = np.where(values < len(column.levels), values, -1).astype(np.int64)
                levels = pd.Index(list(column.levels.values))
                data[column.label] = pd.Categorical.from_codes(codes, categories=levels)
        return pd.DataFrame(data)

    def label_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return `frame`, with this schema's labels if its columns are only numbered."""
        if has_column_names(frame.columns):
            return frame
        return frame.iloc[:, list(self.find_positions(frame.columns))].set_axis(self.labels, axis=1)

    def find_positions(self, frame_columns: Index) -> Sequence[int]:
        """Return the position in `frame_columns` of each column: by name, or else in order."""
        names = frame_columns.tolist()
        if names == self.labels:
            return range(len(names))
        if has_column_names(frame_columns) or set(self.names) == set(map(str, names)):
            return find_columns(self.names, names)
        if len(names) != len(self.names):
            raise ValueError(
                f"Data without column names needs exactly the model's {len(self.names)} "
                f"columns, in order ({format_values(self.names)}); got {len(names)}."
            )
        return range(len(names))


@dataclass(frozen=True)
class DerivedFeature:
    """A feature that a pipeline computes from several input columns."""

    column: Column
    source_indices: tuple[int, ...]


@dataclass(frozen=True)
class FeatureMap:
    """The explained features: the input columns, followed by the derived features."""

    inputs: Schema
    derived: tuple[DerivedFeature, ...] = ()

    @cached_property
    def schema(self) -> Schema:
        """The columns of all features."""
        if not self.derived:
            return self.inputs
        return Schema((*self.inputs.columns, *(feature.column for feature in self.derived)))

    def propagate_to_derived(self, input_mask: Bools) -> Bools:
        """Return, per derived feature and row, whether any of its sources is in `input_mask`."""
        masks = [input_mask[list(feature.source_indices)].any(axis=0) for feature in self.derived]
        return np.array(masks, bool).reshape(-1, input_mask.shape[1])


def as_label(name: Hashable) -> str | int:
    """Return a column name as a built-in `int` or `str`."""
    return int(name) if isinstance(name, int | np.integer) else str(name)


def has_column_names(columns: Index) -> bool:
    """Return False for the default labels 0, 1, 2... that pandas gives to an array."""
    return columns.tolist() != list(range(len(columns)))


def normalize_name(name: str) -> str:
    """Return a key that is equal for "loan_amount" and " Loan Amount"."""
    return normalize_text(name.replace("_", " "))


def find_columns(required: Sequence[str], available: Sequence[Hashable]) -> list[int]:
    """Return the position of each required column, ignoring letter case and spacing.

    Raises:
        ValueError: A column is absent, or is matched more than once.
    """
    by_name: dict[str, list[int]] = {}
    by_key: dict[str, list[int]] = {}
    required_names = set(required)
    for position, name in enumerate(map(str, available)):
        by_name.setdefault(name, []).append(position)
        if name not in required_names:
            by_key.setdefault(normalize_name(name), []).append(position)
    matches = [by_name.get(name, []) + by_key.get(normalize_name(name), []) for name in required]
    unmatched = [name for name, positions in zip(required, matches, strict=True) if not positions]
    if unmatched:
        noun = "columns" if len(unmatched) > 1 else "column"
        raise ValueError(
            f"Missing {noun} {format_values(unmatched)}. The data has {format_values(available)}. "
            f"Add the {noun}, with nulls where the value is unknown."
        )
    for name, positions in zip(required, matches, strict=True):
        if len(positions) > 1:
            spellings = format_values([available[position] for position in positions])
            raise ValueError(
                f"Column {name!r} appears {len(positions)} times, as {spellings}. Keep only one."
            )
    if len({positions[0] for positions in matches}) < len(matches):
        raise ValueError(
            "Some feature names differ only in case or spacing, and match the same input column. "
            "Spell the column names exactly as the model does."
        )
    return [positions[0] for positions in matches]


def find_column(name: str, available: Sequence[Hashable]) -> int:
    """Return the index of `name`: its exact match, or else as `find_columns` matches it."""
    names = list(map(str, available))
    return names.index(name) if names.count(name) == 1 else find_columns([name], available)[0]
