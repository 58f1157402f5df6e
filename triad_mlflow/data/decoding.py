"""Converts encoded values back to the values that the caller sent, at full precision."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from triad_mlflow.core.arrays import Bools, Floats, Ints, compute_offsets
from triad_mlflow.data.levels import Level
from triad_mlflow.data.rows import Rows
from triad_mlflow.data.schema import Schema

_CAST_TO_STRING = pc.CastOptions(pa.string())


class ValueDecoder:
    """Decodes selected values of `Rows`, each given by a column index and a row index."""

    def __init__(self, schema: Schema) -> None:
        columns = schema.columns
        all_levels = [
            () if column.levels is None else (*column.levels.values, "(unseen)")
            for column in columns
        ]
        self._level_offsets = compute_offsets(list(map(len, all_levels)))
        self._levels = np.array([level for levels in all_levels for level in levels], object)
        self._is_categorical = np.array(list(map(bool, all_levels)))
        self._is_float32 = (
            np.array([column.is_float32 for column in columns]) & ~self._is_categorical
        )

    def to_values(self, rows: Rows, column_indices: Ints, row_indices: Ints) -> list[Level | None]:
        """Return Python values, with None for a missing one."""
        numbers = self._get_numbers(rows, column_indices, row_indices)
        values = np.where(np.isnan(numbers), np.array(None), numbers)
        for mask, levels in self._iter_categories(rows, column_indices, row_indices, numbers):
            values[mask] = levels
        return list(values)

    def to_strings(self, rows: Rows, column_indices: Ints, row_indices: Ints) -> Any:
        """Return an Arrow string array. A number gets the fewest digits that round-trip."""
        numbers = self._get_numbers(rows, column_indices, row_indices)
        strings = pc.call_function("cast", [pa.array(numbers, from_pandas=True)], _CAST_TO_STRING)
        for mask, levels in self._iter_categories(rows, column_indices, row_indices, numbers):
            strings = pc.replace_with_mask(strings, mask, pa.array(map(str, levels), pa.string()))
        return strings

    def _get_numbers(self, rows: Rows, column_indices: Ints, row_indices: Ints) -> Floats:
        """Return the encoded values, with a float32 0.1 as 0.1 and not as 0.10000000149."""
        numbers = rows.x[column_indices, row_indices]
        with np.errstate(all="ignore"):  # A float64 that fits 32 bits is almost always round.
            was_float32 = (numbers.astype(np.float32) == numbers) & (numbers * 64 % 1 > 0)
        if (mask := self._is_float32[column_indices] | was_float32).any():
            shortest = pa.array(numbers[mask].astype(np.float32)).cast(pa.string())
            numbers[mask] = shortest.cast(pa.float64())
        return numbers

    def _iter_categories(
        self, rows: Rows, column_indices: Ints, row_indices: Ints, numbers: Floats
    ) -> Iterator[tuple[Bools, Any]]:
        """Yield a mask and its values: first for all categories, then for each column's unseen."""
        if (mask := self._is_categorical[column_indices] & ~np.isnan(numbers)).any():
            offsets = self._level_offsets[column_indices[mask]]
            yield mask, self._levels[offsets + numbers[mask].astype(np.int64)]
        for j, values in rows.unseen.items():
            unseen_code = self._level_offsets[j + 1] - self._level_offsets[j] - 1
            mask = (column_indices == j) & (numbers == unseen_code)
            yield mask, values[row_indices[mask]]
