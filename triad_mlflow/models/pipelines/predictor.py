"""The `Predictor` of every model, which runs its steps and scores with its own library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import sklearn

from triad_mlflow.core.arrays import Batch, Bools, Floats, Ints
from triad_mlflow.core.links import OutputTransform
from triad_mlflow.data.rows import Rows
from triad_mlflow.data.schema import FeatureMap
from triad_mlflow.data.text import format_value, format_values
from triad_mlflow.models.adapters.base import StandaloneAdapter
from triad_mlflow.models.contracts import ContributionProvider, ScoredRows
from triad_mlflow.models.pipelines.inputs import InputColumns
from triad_mlflow.models.pipelines.parts import Member, PipelineParts
from triad_mlflow.models.pipelines.runtime_lineage_check import (
    LineageViolation,
    TracedRange,
    find_lineage_violations,
)
from triad_mlflow.models.pipelines.steps import StepPath, apply_and_capture, as_2d
from triad_mlflow.models.table import Layout, Native, Table

_MAX_SEPARATE_GROUPS = 8


class DerivedSource(NamedTuple):
    """The step output from which a derived feature's value is read."""

    member_index: int
    path: StepPath
    output_index: int


@dataclass(frozen=True)
class PipelinePredictor:
    """Scores encoded rows, so that each gets the result that it would get in a batch of one."""

    columns: InputColumns
    parts: PipelineParts
    layouts: Sequence[Layout]  # Per member.
    features: FeatureMap
    examples: Rows
    transform_output: str = "default"  # scikit-learn's global setting when the model was built.
    derived_sources: Sequence[DerivedSource] = ()
    missing_codes: Mapping[int, Sequence[float]] = field(default_factory=dict)
    rounding_error: float = 0.0
    traced_range: TracedRange | None = None  # Set if a step runs the user's own code.

    @classmethod
    def from_standalone(cls, adapter: StandaloneAdapter) -> Self:
        """Return the predictor of an estimator that reads the input columns itself."""
        schema = adapter.schema
        parts = PipelineParts((), [Member((), adapter)])
        example = Rows(np.full((len(schema.columns), 1), np.nan))
        return cls(
            InputColumns.from_schema(schema), parts, [adapter.layout], FeatureMap(schema), example
        )

    @cached_property
    def output_transform(self) -> OutputTransform:
        """The function from scores to the served output."""
        return self.parts.output_transform

    def encode_rows(self, data: Any, enforce_limit: bool = False) -> Rows:
        """Encode any form of table. `enforce_limit` caps the rows per call."""
        return self.columns.encode_rows(data, enforce_limit)

    def predict_output(self, rows: Rows) -> Floats:
        """Return the served probability or value of each row."""
        return self.output_transform.compute_output(self.score_rows(rows).scores)

    def score_rows(self, rows: Rows) -> ScoredRows:
        """Score `rows`, or raise a ValueError that names the first row that fails."""
        if not len(rows):
            tables = [
                Table(layout, None, np.empty((layout.column_count, 0))) for layout in self.layouts
            ]
            x = np.empty((len(self.features.schema.columns), 0))
            return ScoredRows(Batch(x, tables), np.empty((len(tables), 0)))
        try:
            scored = self.score_probe_rows(rows)
        except Exception as error:  # A step may raise anything.
            raise self._create_scoring_error(rows, error) from error
        if self.traced_range is None:
            return scored
        return replace(scored, validate_lineage=partial(self._validate_lineage, rows, scored.batch))

    def score_probe_rows(self, rows: Rows) -> ScoredRows:
        """Score synthetic `rows`, letting any exception of the model propagate."""
        if not self.columns.restrictive_indices or len(groups := self._group_rows(rows)) == 1:
            return self._score_group(rows)
        results = [self._score_group(rows.take(group)) for group in groups]
        order = np.argsort(np.concatenate(groups))
        x = np.hstack([result.batch.x for result in results]).take(order, axis=1)
        tables = _concatenate_tables([result.batch.tables for result in results], order)
        scores = np.hstack([result.scores for result in results])[:, order]
        return ScoredRows(Batch(x, tables), scores)

    def can_score(self, rows: Rows) -> bool:
        """Return whether the model scores all `rows` without an error."""
        try:
            self.score_probe_rows(rows)
        except Exception:
            return False
        return True

    def create_providers(self) -> list[ContributionProvider]:
        """Return the contribution provider of each member."""
        members = zip(self.parts.members, self.layouts, strict=True)
        return [member.adapter.create_provider(layout) for member, layout in members]

    def run_steps(self, rows: Rows) -> tuple[list[Native], dict[int, Any]]:
        """Return each estimator's native input, and the values of each derived feature."""
        shared_count = len(self.parts.shared_steps)
        shared_captures = {}
        member_captures: list[dict[int, tuple[StepPath, int]]] = [{} for _ in self.parts.members]
        for key, (member_index, path, column) in enumerate(self.derived_sources):
            step_index = int(path[0]) - shared_count
            if step_index < 0:
                shared_captures[key] = path, column
            else:
                member_captures[member_index][key] = (step_index, *path[1:]), column

        natives = []
        with sklearn.config_context(transform_output=self.transform_output):
            data = self.columns.to_native(rows)
            data, derived = apply_and_capture(self.parts.shared_steps, data, shared_captures)
            for member, captures in zip(self.parts.members, member_captures, strict=True):
                native = data
                if member.steps:
                    native, captured = apply_and_capture(member.steps, data.copy(), captures)
                    derived |= captured
                natives.append(native)
        return natives, derived

    def find_lineage_violations(self, rows: Rows, batch: Batch) -> list[LineageViolation]:
        """Return the rows in which a transformed column depends on another feature's inputs."""
        assert self.traced_range is not None
        return find_lineage_violations(
            self.traced_range,
            rows,
            batch,
            self.examples,
            self._transform_synthetic_rows,
            self._get_mutable_feature_mask,
        )

    def _group_rows(self, rows: Rows) -> list[Ints]:
        """Return the groups of rows that can pass through the steps together."""
        groups = self.columns.group_by_dtype(rows)
        # An array has one dtype, so a value that does not fit changes the row's other values too.
        if not self.columns.is_frame and self.parts.prediction_steps and len(self.examples):
            for group in groups[:2]:
                row = rows.take(group[:1])
                if self.columns.has_unrepresentable_values(row) and not self._is_dtype_invariant(
                    row
                ):
                    raise ValueError("its steps take an array, whose dtype this row would change")
        # A library's steps treat all of a column's values alike, so a few rows show whether its
        # dtype matters. The user's own code may not.
        can_merge = len(groups) > _MAX_SEPARATE_GROUPS and self.traced_range is None
        if can_merge and self._is_dtype_invariant(rows.take([group[0] for group in groups])):
            return [groups[0], np.concatenate(groups[1:])]
        return groups

    def _is_dtype_invariant(self, rows: Rows) -> bool:
        """Return whether the examples and the last of `rows` keep their outputs beside `rows`."""
        if not len(self.examples):
            return False
        combined = self._transform_group(Rows.from_parts([self.examples, rows]))
        cases = [(self.examples, slice(len(self.examples))), (rows.take([-1]), slice(-1, None))]
        return all(
            np.allclose(alone.matrix, table.take(indices).matrix, 1e-12, 1e-12, equal_nan=True)
            for subset, indices in cases
            for alone, table in zip(self._transform_group(subset), combined, strict=True)
        )

    def _transform_group(self, rows: Rows) -> list[Table]:
        return self._to_tables(self.run_steps(rows)[0])

    def _to_tables(self, natives: Sequence[Native]) -> list[Table]:
        """Wrap each member's input. Members with the same input share one table."""
        tables: list[Table] = []
        for native, layout in zip(natives, self.layouts, strict=True):
            is_shared = tables and native is natives[0] and layout == self.layouts[0]
            tables.append(tables[0] if is_shared else Table.from_native(as_2d(native), layout))
        return tables

    def _score_group(self, rows: Rows) -> ScoredRows:
        """Run the steps and the estimators on rows that can be transformed together."""
        x = rows.x
        if self._takes_encoded_matrix:
            table = Table(self.layouts[0], partial(self.columns.to_native, rows), x)
            tables = [table] * len(self.layouts)
        else:
            natives, derived = self.run_steps(rows)
            tables = self._to_tables(natives)
            if self.derived_sources:
                features = enumerate(self.features.derived)
                x = np.vstack([x, [item.column.encode_values(derived[i]) for i, item in features]])
        members = zip(self.parts.members, tables, strict=True)
        scores = np.array([member.adapter.compute_score(table) for member, table in members], float)
        if not np.isfinite(scores).all():
            raise ValueError("its score is not finite")
        return ScoredRows(Batch(x, tables), scores)

    @cached_property
    def _takes_encoded_matrix(self) -> bool:
        """Whether there are no steps, and the estimators encode categories as the schema does."""
        encoded = Layout.from_schema(self.columns.schema)
        return not self.parts.prediction_steps and all(
            layout.column_count == encoded.column_count and layout.levels == encoded.levels
            for layout in self.layouts
        )

    def _validate_lineage(self, rows: Rows, batch: Batch) -> None:
        if violations := self.find_lineage_violations(rows, batch):
            row_index, input_indices, feature = violations[0]
            names = self.features.schema.names
            raise ValueError(
                f"In the row at position {row_index}, "
                f"{format_values([names[index] for index in input_indices])} makes a step change "
                f"{names[feature]!r}, which happened in no reference row, so a reason would name "
                "the wrong column. Build the explainer with such rows in X_ref."
            )

    def _transform_synthetic_rows(self, rows: Rows) -> list[Table]:
        """Transform rows that, unlike real ones, may cause a division by zero."""
        with sklearn.config_context(assume_finite=True), np.errstate(all="ignore"):
            groups = self.columns.group_by_dtype(rows)
            tables = [self._transform_group(rows.take(group)) for group in groups]
        return _concatenate_tables(tables, np.argsort(np.concatenate(groups)))

    def _get_mutable_feature_mask(self, x: Floats, is_replaced: Bools) -> Bools:
        """Return which features' columns may change, of shape (features + 1, rows).

        A missing value may be imputed from the others. The last row is for unmapped columns.
        """
        mask = is_replaced | np.isnan(x)
        for index, codes in self.missing_codes.items():
            mask[index] |= np.isin(x[index], codes)
        return np.vstack(
            [mask, self.features.propagate_to_derived(mask), np.ones(x.shape[1], bool)]
        )

    def _create_scoring_error(self, rows: Rows, error: Exception) -> ValueError:
        """Return an error that names the first row that fails, and the value that causes it."""
        first_line = str(error).strip().partition("\n")[0][:300]
        cause = f"{type(error).__name__}: {first_line}"
        if not len(self.examples) or not self.can_score(self.examples):
            return ValueError(f"The model cannot score these rows. {cause}")
        low = 0
        high = len(rows)
        while high - low > 1:
            middle = (low + high) // 2
            if self.can_score(rows.take(slice(low, middle))):
                low = middle
            else:
                high = middle
        return ValueError(
            f"The model itself cannot score the row at position {low}"
            f"{self._describe_invalid_value(rows.take([low]))}. Send a value that it can read, or "
            f"train it to handle this one. It raised {cause}"
        )

    def _describe_invalid_value(self, row: Rows) -> str:
        """Return a clause that names the value of `row` that makes an example fail, if any."""
        for index, column in enumerate(self.columns.schema.columns):
            x = self.examples.x[:, :1].copy()
            x[index] = row.x[index]
            unseen = {index: row.unseen[index]} if index in row.unseen else {}
            if not self.can_score(Rows(x, unseen)):
                value = column.format_encoded_value(x[index, 0])
                if unseen and x[index, 0] == column.n_levels:
                    value = f"the unseen category {format_value(unseen[index][0])}"
                return f", where {column.name!r} is {value}"
        return ""


def _concatenate_tables(groups: Sequence[Sequence[Table]], order: Ints) -> list[Table]:
    """Join each member's tables across row `groups`, and put the rows in this `order`."""
    if len(groups) == 1:
        return list(groups[0])
    return [Table.from_parts(tables, order) for tables in zip(*groups, strict=True)]
