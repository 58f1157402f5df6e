"""An estimator's input, both in its library's native form and as one numeric matrix."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from triad_mlflow.core.arrays import Floats, Ints
from triad_mlflow.data.columns import get_distinct_values, map_values
from triad_mlflow.data.levels import Level
from triad_mlflow.data.schema import Schema

Native: TypeAlias = Any
"""A DataFrame, an array or a sparse matrix of shape (rows, columns)."""


@dataclass(frozen=True)
class Layout:
    """The columns of an estimator's input, and the levels of those that are categorical."""

    column_count: int
    levels: Mapping[int, Sequence[Level]]
    sparse_fill_value: float = 0.0  # What the estimator reads where a sparse matrix has no entry.

    @classmethod
    def from_native(
        cls, native: Native, levels: Mapping[int, Sequence[Level] | None], sparse_fill_value: float
    ) -> Self:
        """Describe `native`. Where `levels` has None, they are the column's distinct values."""
        all_levels = {
            index: get_distinct_values(get_column(native, index)) if known is None else list(known)
            for index, known in levels.items()
        }
        return cls(native.shape[1], all_levels, sparse_fill_value)

    @classmethod
    def from_schema(cls, schema: Schema) -> Self:
        """Describe the encoded matrix of `schema`."""
        levels = {
            index: list(column.levels.values)
            for index, column in enumerate(schema.columns)
            if column.levels is not None
        }
        return cls(len(schema.columns), levels)

    def to_matrix(self, native: Native) -> Floats:
        """Return a matrix of shape (columns, rows), encoded as `Column` encodes values."""
        if is_sparse(native):
            entries = native.tocoo()
            native = np.full(native.shape, self.sparse_fill_value)
            native[entries.row, entries.col] = entries.data
        if not self.levels:
            return as_floats(native).T
        matrix = np.empty(native.shape[::-1])
        indexer = native.iloc if isinstance(native, pd.DataFrame) else native
        matrix[self._numeric_indices] = as_floats(indexer[:, self._numeric_indices]).T
        for index, codes in self._level_codes.items():
            matrix[index] = map_values(get_column(native, index), partial(_get_code, codes))
        return matrix

    def to_code_array(self, matrix: Floats) -> Floats:
        """Return `matrix` transposed, with NaN for unseen categories, as libraries take it."""
        matrix = matrix.copy() if self.levels else matrix
        for index, levels in self.levels.items():
            matrix[index, matrix[index] == len(levels)] = np.nan
        return matrix.T

    @cached_property
    def _numeric_indices(self) -> list[int]:
        return [index for index in range(self.column_count) if index not in self.levels]

    @cached_property
    def _level_codes(self) -> dict[int, dict[Level, int]]:
        # Matched exactly, as the libraries do. The input columns were already matched leniently.
        return {
            index: {level: code for code, level in enumerate(levels)}
            for index, levels in self.levels.items()
        }


class Table:
    """Rows of an estimator's input. Each form is computed when it is first used."""

    def __init__(
        self, layout: Layout, get_native: Callable[[], Native] | None, matrix: Floats | None = None
    ) -> None:
        self.layout = layout
        self._get_native = get_native
        self.cache: dict[str, Any] = {}  # For a library's own form, which replicas share.
        if matrix is not None:
            self.matrix = matrix

    @classmethod
    def from_native(cls, native: Native, layout: Layout) -> Self:
        """Wrap the output of the last pipeline step."""
        return cls(layout, lambda: native)

    @classmethod
    def from_parts(cls, parts: Sequence["Table"], order: Ints) -> Self:
        """Concatenate the rows of `parts`, and take them in this `order`."""

        def concatenate_natives() -> Native:
            natives = [part.native for part in parts]
            if isinstance(natives[0], pd.DataFrame):
                return take_rows(pd.concat(natives), order)
            if is_sparse(natives[0]):
                return take_rows(sparse.vstack(natives), order)
            return take_rows(np.vstack(natives), order)

        if all(part.is_sparse for part in parts):
            return cls(parts[0].layout, concatenate_natives)
        matrix = np.hstack([part.matrix for part in parts]).take(order, axis=1)
        return cls(parts[0].layout, concatenate_natives, matrix)

    @cached_property
    def native(self) -> Native:
        """The rows as the estimator would receive them in the user's pipeline."""
        return self.matrix.T if self._get_native is None else self._get_native()

    @cached_property
    def matrix(self) -> Floats:
        """The encoded rows, of shape (columns, rows)."""
        return self.layout.to_matrix(self.native)

    @property
    def is_sparse(self) -> bool:
        """Whether the rows are a sparse matrix that has not been made dense."""
        return "matrix" not in vars(self) and is_sparse(self.native)

    def to_library_input(self) -> Native:
        """Return a CSR matrix if the rows are sparse, and otherwise `Layout.to_code_array`."""
        return self.native.tocsr() if self.is_sparse else self.layout.to_code_array(self.matrix)

    def take(self, row_indices: slice | Ints) -> "Table":
        """Return the selected rows. A sparse matrix stays sparse."""
        get_native = self._get_native and (lambda: take_rows(self.native, row_indices))
        matrix = None if self.is_sparse else self.matrix[:, row_indices]
        return Table(self.layout, get_native, matrix)


def _get_code(codes: Mapping[Level, int], value: Level) -> int:
    return codes.get(value, len(codes))


def is_sparse(data: Native) -> bool:
    """Return whether `data` is a SciPy sparse matrix or array."""
    return sparse.issparse(data)


def as_floats(native: Native) -> Floats:
    """Return a dense frame or array as floats, with NaN for nulls."""
    if isinstance(native, pd.DataFrame):
        return native.to_numpy(np.float64, na_value=np.nan)
    return np.asarray(native, np.float64)


def get_column(native: Native, index: int) -> Any:
    """Return one column as a Series or a dense vector."""
    if isinstance(native, pd.DataFrame):
        return native.iloc[:, index]
    return native[:, [index]].toarray()[:, 0] if is_sparse(native) else native[:, index]


def take_rows(data: Native, row_indices: slice | Ints) -> Native:
    """Return the rows at these positions of any table or vector. A pandas index is reset."""
    if isinstance(data, pd.DataFrame | pd.Series):
        return data.iloc[row_indices].reset_index(drop=True)
    return (data.tocsr() if is_sparse(data) else np.asarray(data))[row_indices]
