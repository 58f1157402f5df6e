"""A pipeline's input columns, which reach its first step in their training dtypes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Bools, Floats, Ints, get_group_indices
from triad_mlflow.data.frames import Index, as_frame, from_arrays
from triad_mlflow.data.rows import Rows
from triad_mlflow.data.schema import Schema, has_column_names
from triad_mlflow.models.table import Native


class InputSlot(NamedTuple):
    """One column of the table on which the first step was fitted."""

    name: str | int
    dtype: str | None  # None for a column that no step reads, which is passed as NaN.
    null_is_none: bool = False  # An encoder treats None and NaN as different categories.
    is_ordered: bool = False


@dataclass(frozen=True)
class InputColumns:
    """Converts between users' tables, encoded rows and the first step's input."""

    schema: Schema  # The slots that are read.
    slots: Sequence[InputSlot]
    is_frame: bool  # The first step takes a DataFrame and not an array.

    @classmethod
    def from_schema(cls, schema: Schema) -> Self:
        """Return columns for an estimator that reads the encoded matrix, and so needs no dtypes."""
        slots = [
            InputSlot(column.label, "float64" if column.levels is None else "object")
            for column in schema.columns
        ]
        return cls(schema, slots, is_frame=True)

    def encode_rows(self, data: Any, enforce_limit: bool = False) -> Rows:
        """Encode any form of table. An array may include the columns that no step reads."""
        frame = as_frame(data)
        has_unread = frame.shape[1] == len(self.slots) > len(self.schema.columns)
        if has_unread and not has_column_names(frame.columns):
            frame = frame.iloc[:, [index for index, slot in enumerate(self.slots) if slot.dtype]]
        return Rows.from_frame(self.schema, frame, enforce_limit)

    def to_native(self, rows: Rows) -> Native:
        """Return the first step's input, as a new frame or array that it may modify."""
        if self._is_all_float64:
            array = rows.x.copy().T
            return pd.DataFrame(array, columns=self._names, copy=False) if self.is_frame else array
        decoded = (self._decode_column(index, rows) for index in range(len(self._read_slots)))
        arrays = [
            next(decoded) if slot.dtype else np.full(len(rows), np.nan) for slot in self.slots
        ]
        frame = from_arrays(arrays, self._names, pd.RangeIndex(len(rows)))
        return frame if self.is_frame else frame.to_numpy(copy=True)

    def group_by_dtype(self, rows: Rows) -> list[Ints]:
        """Partition the rows so that none changes the dtype in which another's values arrive.

        A null, a fraction or an unseen category can force its whole column out of the training
        dtype. Returns the row indices of each group, those that fit every dtype first.
        """
        all_codes = (self._classify_values(rows, index) for index in self.restrictive_indices)
        codes = [column_codes for column_codes in all_codes if column_codes.any()]
        if not codes:
            return [np.arange(len(rows))]
        return get_group_indices(np.unique(codes, axis=1, return_inverse=True)[1].ravel())

    def has_unrepresentable_values(self, rows: Rows) -> bool:
        """Return whether any value does not fit its column's training dtype."""
        return any(self._classify_values(rows, index).any() for index in self.restrictive_indices)

    @cached_property
    def restrictive_indices(self) -> list[int]:
        """The columns whose dtype cannot hold every value that they may receive."""
        indices = []
        for index, slot in enumerate(self._read_slots):
            dtype = pd.api.types.pandas_dtype(slot.dtype)
            holds_anything = dtype == np.dtype(object) or isinstance(dtype, pd.StringDtype)
            if not holds_anything and (index in self._typed_levels or dtype.kind != "f"):
                indices.append(index)
        return indices

    def _classify_values(self, rows: Rows, index: int) -> Ints:
        """Return 0 where a column's value fits its dtype, or else a code for the dtype it needs."""
        values = rows.x[index]
        if index not in self._typed_levels:
            return _find_unrepresentable(values, self._read_slots[index]).astype(np.int64)
        rejects_nulls = isinstance(self._typed_levels[index], np.ndarray)
        codes = (np.isnan(values) & rejects_nulls).astype(np.int64)
        if index in rows.unseen:
            # Each unseen value gets its own code, since it also adds a category.
            is_unseen = values == self.schema.columns[index].n_levels
            codes[is_unseen] = 2 + pd.factorize(rows.unseen[index][is_unseen])[0]
        return np.asarray(codes)

    def _decode_column(self, index: int, rows: Rows) -> Any:
        """Return one encoded column with the values and dtype that it had in training."""
        slot = self._read_slots[index]
        values = rows.x[index]
        known = self.schema.columns[index].levels
        if known is None:
            return _decode_numbers(values, slot)
        levels = self._typed_levels[index]
        codes = np.where(np.isnan(values), -1, values).astype(np.int64)
        if index in rows.unseen:
            is_unseen = codes == len(known)
            unseen_codes, unseen_levels = pd.factorize(rows.unseen[index][is_unseen])
            codes[is_unseen] += unseen_codes
            levels = _cast_levels([*known.values, *unseen_levels], slot)
        if slot.dtype == "category":
            return pd.Categorical.from_codes(codes, dtype=levels.dtype, validate=False)
        if not isinstance(levels, np.ndarray):
            return levels.take(codes, allow_fill=True)
        if levels.dtype == object or (codes < 0).any():
            levels = np.append(levels, np.array(None) if slot.null_is_none else np.nan)
        return levels[codes]

    @cached_property
    def _read_slots(self) -> list[InputSlot]:
        return [slot for slot in self.slots if slot.dtype is not None]

    @cached_property
    def _typed_levels(self) -> Mapping[int, Any]:
        """The levels of each categorical column, in its training dtype."""
        return {
            index: _cast_levels(column.levels.values, self._read_slots[index])
            for index, column in enumerate(self.schema.columns)
            if column.levels is not None
        }

    @cached_property
    def _is_all_float64(self) -> bool:
        return not self._typed_levels and all(slot.dtype == "float64" for slot in self.slots)

    @cached_property
    def _names(self) -> Index:
        return pd.Index([slot.name for slot in self.slots])


def _cast_levels(levels: Sequence[Any], slot: InputSlot) -> Any:
    """Return `levels` in the slot's dtype, or as objects if that would change one."""
    if slot.dtype == "category":
        return pd.Categorical([], pd.Index(list(levels)), slot.is_ordered)
    objects = pd.Series(levels, dtype=object)
    try:
        typed = objects.astype(pd.api.types.pandas_dtype(slot.dtype))
    except (TypeError, ValueError):
        return objects.values
    return typed.values if typed.tolist() == list(levels) else objects.values


def _decode_numbers(values: Floats, slot: InputSlot) -> Any:
    """Return `values` in the slot's dtype, or as floats if that would change one."""
    dtype = pd.api.types.pandas_dtype(slot.dtype)
    if dtype == np.dtype(object):
        if slot.null_is_none:
            return np.where(np.isnan(values), np.array(None), values)
        return values.astype(object)
    if dtype.kind != "f" and _find_unrepresentable(values, slot).any():
        return values.copy()
    if not isinstance(dtype, np.dtype):
        return pd.array(values, "Float64").astype(dtype)
    with np.errstate(over="ignore"):
        return values.astype(dtype)


def _find_unrepresentable(values: Floats, slot: InputSlot) -> Bools:
    """Return which values an integer or boolean column's dtype would change."""
    dtype = pd.api.types.pandas_dtype(slot.dtype)
    numpy_dtype: Any = getattr(dtype, "numpy_dtype", dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        is_changed = values.astype(numpy_dtype) != values
    return np.asarray(is_changed if numpy_dtype is dtype else is_changed & ~np.isnan(values))
