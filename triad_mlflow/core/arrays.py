"""Array type aliases, the row batch, and grouped sums."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from triad_mlflow.core.runtime import kernel

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Bools: TypeAlias = NDArray[np.bool_]
Flags: TypeAlias = NDArray[np.uint8]

# Small enough that a row-major matrix stays in the CPU cache while its columns are read.
_TILE_ROW_COUNT = 256


@dataclass(frozen=True)
class Batch:
    """Rows in the form that the attribution engines take."""

    x: Floats  # The feature matrix, from which support and missingness are computed.
    tables: Sequence[Any] = ()  # The input table of each estimator in the model.

    def take(self, row_indices: slice | Ints) -> "Batch":
        """Return a batch of the selected rows."""
        tables = [table.take(row_indices) for table in self.tables]
        return Batch(np.ascontiguousarray(self.x[:, row_indices]), tables)


def compute_offsets(sizes: "list[int] | Ints") -> Ints:
    """Return the start index of each concatenated segment, followed by the total length."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


def sum_by_group(groups: Ints, values: "Floats | None" = None, min_group_count: int = 0) -> Floats:
    """Return the sum of `values` for each group index, or the counts if `values` is None."""
    return np.bincount(groups, values, min_group_count).astype(np.float64, copy=False)


def get_group_indices(groups: Ints) -> list[Ints]:
    """Return, for each group index, the indices at which it occurs in `groups`."""
    return np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])


def divide_or_nan(numerator: "Floats | float", denominator: "Floats | float") -> Floats:
    """Return `numerator / denominator`, with NaN where the denominator is zero."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(np.not_equal(denominator, 0), np.divide(numerator, denominator), np.nan)


def sum_by_feature(
    values: Floats, coefficients: Floats, feature_indices: Ints, feature_count: int
) -> Floats:
    """Sum the columns that belong to each feature, each multiplied by its coefficient.

    `values` has shape (columns, rows). The result has shape (feature_count + 1, rows), and its
    last row is the sum of the columns whose feature index is -1.
    """
    sums = np.empty((feature_count + 1, values.shape[1]))
    values = values.view()
    values.flags.writeable = False  # Avoids compiling the kernel for a second array type.
    _add_columns(values, coefficients, feature_indices, sums)
    return sums


@kernel
def _add_columns(values: Floats, coefficients: Floats, feature_indices: Ints, sums: Floats) -> None:
    """Overwrite each row of `sums` with the weighted sum of its feature's rows of `values`."""
    for start in range(0, values.shape[1], _TILE_ROW_COUNT):
        stop = min(start + _TILE_ROW_COUNT, values.shape[1])
        sums[:, start:stop] = 0.0
        for column in range(len(feature_indices)):
            source = values[column, start:stop]
            total = sums[feature_indices[column], start:stop]
            coefficient = coefficients[column]
            for i in range(stop - start):
                total[i] += coefficient * source[i]
