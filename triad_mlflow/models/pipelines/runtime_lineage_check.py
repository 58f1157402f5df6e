"""Checks the lineage of each row, since a custom step may have a rule that tracing never hit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, count, islice
from math import comb
from typing import NamedTuple, Self

import numpy as np

from triad_mlflow.core.arrays import Batch, Bools, Floats, Ints
from triad_mlflow.data.rows import Rows
from triad_mlflow.models.table import Table

_VALUES_PER_CHUNK = 2_000_000


@dataclass(frozen=True)
class TracedRange:
    """The input values for which the feature behind each transformed column is known."""

    low: Floats
    high: Floats
    has_nulls: Bools
    feature_indices: Sequence[Ints]  # Per member.

    @classmethod
    def from_rows(cls, x: Floats, feature_indices: Sequence[Ints]) -> Self:
        """Return the range of the reference matrix `x`."""
        finite = np.where(np.isfinite(x), x, np.nan)
        low = np.nan_to_num(np.fmin.reduce(finite, axis=1))
        high = np.nan_to_num(np.fmax.reduce(finite, axis=1))
        return cls(low, high, np.asarray(np.isnan(x).any(axis=1)), feature_indices)

    def is_outside(self, x: Floats) -> Bools:
        """Return which values are out of range. An unseen category's code is above the range."""
        is_out_of_range = (x < self.low[:, None]) | (x > self.high[:, None])
        return np.asarray(is_out_of_range | (np.isnan(x) & ~self.has_nulls[:, None]))


class LineageViolation(NamedTuple):
    """A row in which input columns change a transformed column of another feature."""

    row_index: int
    input_indices: list[int]
    feature: int


def find_lineage_violations(
    traced_range: TracedRange,
    rows: Rows,
    batch: Batch,
    examples: Rows,
    transform_rows: Callable[[Rows], Sequence[Table]],
    get_mutable_features: Callable[[Floats, Bools], Bools],
) -> list[LineageViolation]:
    """Transform each row again with some inputs replaced, and return the unexpected changes.

    Args:
        traced_range: The range and the lineage of the reference rows.
        rows: The rows to check.
        batch: Their transformed columns.
        examples: Synthetic rows that supply the replacement values.
        transform_rows: Returns each member's input for some rows.
        get_mutable_features: Maps the inputs and the mask of replaced ones to a mask, of shape
            (features + 1, rows), of the features whose columns may change.
    """

    def find_changes(row_indices: Ints, is_replaced: Bools, example_index: int) -> Bools:
        original = rows.take(row_indices)
        replaced = np.where(is_replaced, examples.x[:, [example_index]], original.x)
        changes = np.zeros((len(batch.x) + 1, len(row_indices)), bool)
        try:
            tables = transform_rows(Rows(replaced, original.unseen))
        except Exception:  # A step may reject a synthetic row, which then shows nothing.
            middle = len(row_indices) // 2
            if not middle:
                return changes
            first = find_changes(row_indices[:middle], is_replaced[:, :middle], example_index)
            second = find_changes(row_indices[middle:], is_replaced[:, middle:], example_index)
            return np.hstack([first, second])
        members = zip(
            traced_range.feature_indices, batch.take(row_indices).tables, tables, strict=True
        )
        for features, before, after in members:
            is_equal = np.isclose(before.matrix, after.matrix, 1e-5, 1e-9, equal_nan=True)
            columns, trials = np.nonzero(~is_equal)
            changes[features[columns], trials] = True
        return changes & ~get_mutable_features(original.x, is_replaced)

    violations: list[LineageViolation] = []
    if not len(examples):
        return violations
    input_count = len(rows.x)
    masks = _get_separating_masks(input_count)
    values_per_row = masks.shape[1] * max(map(len, traced_range.feature_indices))
    chunk_size = max(_VALUES_PER_CHUNK // values_per_row, 1)
    for start in range(0, len(rows), chunk_size):
        chunk = np.arange(start, min(start + chunk_size, len(rows)))
        is_outside = traced_range.is_outside(rows.x[:, chunk])
        has_outside = is_outside.any(axis=0)
        row_indices = np.concatenate([chunk[has_outside], np.repeat(chunk, masks.shape[1])])
        is_replaced = np.hstack([is_outside[:, has_outside], np.tile(masks, len(chunk))])
        changes = find_changes(row_indices, is_replaced, 0)
        is_suspect = changes.any(axis=0)
        if not is_suspect.any():
            continue
        # The example's values may have triggered a rule themselves, so another one must agree.
        row_indices = row_indices[is_suspect]
        is_replaced = is_replaced[:, is_suspect]
        changes = changes[:, is_suspect] & find_changes(row_indices, is_replaced, -1)
        for trial, feature in np.argwhere(changes.T).tolist():
            row = int(row_indices[trial])
            causes = is_replaced[:, trial]
            if not violations:  # The first is reported, so its causes are narrowed down.
                one_at_a_time = np.eye(input_count, dtype=bool)
                single_causes = find_changes(np.full(input_count, row), one_at_a_time, 0)[feature]
                causes = single_causes if single_causes.any() else causes
            violations.append(LineageViolation(row, np.flatnonzero(causes).tolist(), feature))
    return violations


@cache
def _get_separating_masks(column_count: int) -> Bools:
    """Return masks of shape (columns, trials) that replace each column without each other one."""
    trial_count = next(n for n in count(2) if comb(n, n // 2) >= column_count)
    subsets = islice(combinations(range(trial_count), trial_count // 2), column_count)
    return np.array([np.isin(np.arange(trial_count), subset) for subset in subsets])
