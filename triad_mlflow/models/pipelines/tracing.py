"""Creates a model's predictor, and assigns each transformed column to a feature."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import sklearn

from triad_mlflow.core.arrays import Floats, Ints
from triad_mlflow.core.validation import MAX_TRANSFORMED_COLUMNS
from triad_mlflow.data.columns import Column, infer_column
from triad_mlflow.data.rows import Rows
from triad_mlflow.data.schema import DerivedFeature, FeatureMap, find_column
from triad_mlflow.models.pipelines.inputs import InputColumns
from triad_mlflow.models.pipelines.lineage import Lineage
from triad_mlflow.models.pipelines.optbinning_steps import (
    get_numeric_special_codes,
    iter_numeric_binnings,
)
from triad_mlflow.models.pipelines.parts import PipelineParts
from triad_mlflow.models.pipelines.predictor import DerivedSource, PipelinePredictor
from triad_mlflow.models.pipelines.runtime_lineage_check import TracedRange
from triad_mlflow.models.pipelines.step_validation import (
    validate_batch_independence,
    validate_storable,
)
from triad_mlflow.models.pipelines.steps import Step, as_2d, iter_leaf_steps
from triad_mlflow.models.reference import sample_row_indices
from triad_mlflow.models.table import Layout, Native
from triad_mlflow.models.training import Reference, TrainingSpec

_SAMPLED_ROW_COUNT = 5000
_EXAMPLE_COUNT = 16
_MAX_RETRACE_COUNT = 3
_RETRACED_ROW_COUNT = 200


@dataclass(frozen=True)
class Trace:
    """A predictor with the feature of each transformed column, and the means to trace replicas."""

    predictor: PipelinePredictor
    feature_indices: Sequence[Ints]  # Per member.
    lineage: Lineage
    probe_indices: Ints  # The reference rows that were traced.
    probe_data: Native
    slot_features: Ints
    # Maps the lineage's indices, which include derived values that no estimator receives.
    final_indices: Ints

    def trace_replica_steps(self, steps: Sequence[Step], member_index: int) -> Ints:
        """Return the feature of each output. A value that only the replica derives has none."""
        indices = self.lineage.trace_steps(steps, self.probe_data, self.slot_features, member_index)
        return self.final_indices[np.where(indices < len(self.final_indices), indices, -1)]

    def get_feature_name(self, feature: int) -> str:
        """Return the name of the feature with this index."""
        return [*self.predictor.features.schema.names, "a constant"][feature]


def create_predictor(parts: PipelineParts, columns: InputColumns, rows: Rows) -> PipelinePredictor:
    """Return a predictor that can score rows, but knows no derived features yet."""
    if parts.standalone:
        return replace(PipelinePredictor.from_standalone(parts.standalone), parts=parts)
    transform_output = sklearn.get_config()["transform_output"]
    features = FeatureMap(columns.schema)
    predictor = PipelinePredictor(columns, parts, (), features, rows.take([]), transform_output)
    try:
        natives = list(map(as_2d, predictor.run_steps(rows)[0]))
    except Exception as error:  # A step may raise anything.
        raise ValueError(
            f"The model cannot transform the reference rows: {error!r:.400}. Pass the "
            "untransformed columns, with the dtypes that it was trained on."
        ) from error
    layouts = []
    for native, member in zip(natives, parts.members, strict=True):
        if native.shape[1] > MAX_TRANSFORMED_COLUMNS:
            raise ValueError(
                f"The steps produce {native.shape[1]:,} columns, more than the limit of "
                f"{MAX_TRANSFORMED_COLUMNS:,}. Train with fewer, for example by grouping rare "
                "categories."
            )
        levels = member.adapter.get_levels(native)
        layouts.append(Layout.from_native(native, levels, member.adapter.sparse_fill_value))
    predictor = replace(predictor, layouts=layouts)
    examples = Rows(_generate_synthetic_rows(rows.x, columns.schema.columns))
    if not predictor.can_score(examples):
        valid = [i for i in range(_EXAMPLE_COUNT) if predictor.can_score(examples.take([i]))]
        examples = examples.take(valid)
    return replace(predictor, examples=examples)


def trace_features(
    predictor: PipelinePredictor, reference: Reference, spec: TrainingSpec
) -> tuple[Trace, Reference]:
    """Return the trace, and `reference` with its derived features and detected missing codes.

    Raises:
        ValueError: A step cannot be stored, or its output depends on the batch.
    """
    schema = predictor.columns.schema
    if standalone := predictor.parts.standalone:
        identity = np.arange(len(schema.columns))
        lineage = Lineage(schema.names, reference.x[:, :0], [])
        trace = Trace(predictor, [identity], lineage, identity[:0], None, identity, identity)
        return trace, reference.with_missing_codes(standalone.get_missing_codes())

    rows = reference.rows
    declared = {find_column(str(name), schema.names) for name in spec.missing_codes}
    probe_indices = _select_probe_rows(rows.x, schema.columns)
    trace = _trace_rows(predictor, reference, probe_indices, declared)
    scored = (
        trace.predictor.score_rows(rows) if trace.predictor.derived_sources else reference.scored
    )
    probe_rows = rows.take(probe_indices)
    validate_batch_independence(trace.predictor, probe_rows)
    custom_types = validate_storable(trace.predictor, probe_rows, rows.x, spec.trusted_types)

    # A rare rule in the user's own code may apply only to rows that were not traced.
    retrace_count = 0
    while custom_types:
        traced_range = TracedRange.from_rows(rows.x, trace.feature_indices)
        trace = replace(trace, predictor=replace(trace.predictor, traced_range=traced_range))
        if retrace_count == _MAX_RETRACE_COUNT:
            break
        violations = trace.predictor.find_lineage_violations(rows, scored.batch)
        if not violations:
            break
        # Each copy of a row is shuffled differently, so that each condition of the rule fails once.
        missed = np.unique([violation.row_index for violation in violations])
        probe_indices = np.append(probe_indices, np.resize(missed, _RETRACED_ROW_COUNT))
        trace = _trace_rows(predictor, reference, probe_indices, declared)
        scored = trace.predictor.score_rows(rows)
        retrace_count += 1
    return trace, replace(reference, scored=scored).with_missing_codes(
        trace.predictor.missing_codes
    )


def _trace_rows(
    predictor: PipelinePredictor,
    reference: Reference,
    probe_indices: Ints,
    declared: Collection[int],
) -> Trace:
    """Trace the reference rows at `probe_indices`. `declared` are the columns with user codes."""
    columns = predictor.columns
    parts = predictor.parts
    input_count = len(columns.schema.columns)
    probe_rows = reference.rows.take(probe_indices)
    data = columns.to_native(probe_rows)
    is_read = np.array([slot.dtype is not None for slot in columns.slots])
    slot_features = np.where(is_read, np.cumsum(is_read) - 1, -1)
    lineage = Lineage(columns.schema.names, probe_rows.x, list(map(set, reference.missing_codes)))
    member_features = [
        lineage.trace_steps(parts.get_steps(index), data, slot_features, index)
        for index in range(len(parts.members))
    ]
    _add_special_codes(lineage, parts.get_steps(0), data, reference.x, declared)
    if (missing_value := parts.adapter.missing_value) is not None:
        matrix = predictor.layouts[0].to_matrix(as_2d(predictor.run_steps(probe_rows)[0][0]))
        for feature, is_missing in zip(member_features[0], matrix == missing_value, strict=True):
            is_input = 0 <= feature < input_count
            if is_input and np.array_equal(is_missing, probe_rows.x[feature] == missing_value):
                lineage.add_missing_codes(feature, is_missing)

    used = np.unique(np.concatenate(member_features))
    used = used[used >= input_count]
    outputs = [lineage.derived[index - input_count] for index in used]
    final_indices = np.r_[np.arange(input_count), np.full(len(lineage.derived) + 1, -1)]
    final_indices[used] = input_count + np.arange(len(used))
    sources = [DerivedSource(item.member_index, item.path, item.output_index) for item in outputs]
    predictor = replace(predictor, derived_sources=sources)
    values = predictor.run_steps(reference.rows)[1] if outputs else {}
    derived = tuple(
        DerivedFeature(
            infer_column(item.name, pd.Series(values[i]).infer_objects()), item.source_indices
        )
        for i, item in enumerate(outputs)
    )
    missing_codes = {}
    for index, column in enumerate(columns.schema.columns):
        if codes := sorted(lineage.missing_codes[index] - {column.n_levels}):
            missing_codes[index] = codes
    features = FeatureMap(columns.schema, derived)
    predictor = replace(predictor, features=features, missing_codes=missing_codes)
    feature_indices = [final_indices[indices] for indices in member_features]
    return Trace(
        predictor, feature_indices, lineage, probe_indices, data, slot_features, final_indices
    )


def _add_special_codes(
    lineage: Lineage, steps: Sequence[Step], data: Native, x: Floats, declared: Collection[int]
) -> None:
    """Record optbinning's nonzero special codes as missing, if they lie beyond the other values."""
    for path, step, _ in iter_leaf_steps(steps, data):
        for column_index, binning in iter_numeric_binnings(step):
            feature = int(lineage.step_inputs[path][column_index])
            if feature in declared or not 0 <= feature < len(x):
                continue
            codes = get_numeric_special_codes(binning)
            ordinary = x[feature][~np.isnan(x[feature]) & ~np.isin(x[feature], codes)]
            for code in set(codes) - {0} - lineage.missing_codes[feature]:
                if not ordinary.min(initial=np.inf) < code < ordinary.max(initial=-np.inf):
                    lineage.missing_codes[feature].add(code)
                elif code in x[feature]:
                    name = lineage.input_names[feature]
                    raise ValueError(
                        f"The special code {code:g} lies among the ordinary values of {name!r}, so "
                        "it is not known whether a reason may cite it as an amount. List that "
                        "column's codes for a missing value in missing_codes (--missing-code "
                        f"{name}={code:g}), or pass missing_codes={{{name!r}: []}} if it has none."
                    )


def _select_probe_rows(x: Floats, columns: Sequence[Column]) -> Ints:
    """Return a sample of rows that includes each column's categories, extremes and modes."""
    selected = [sample_row_indices(x.shape[1], _SAMPLED_ROW_COUNT)]
    for values, column in zip(x, columns, strict=True):
        _, first, counts = np.unique(values, return_index=True, return_counts=True)
        if column.levels is None:
            first = np.r_[first[:10], first[-10:], first[np.argsort(-counts)[:20]]]
        selected.append(first)
    return np.unique(np.concatenate(selected))


def _generate_synthetic_rows(x: Floats, columns: Sequence[Column]) -> Floats:
    """Return rows of common or rounded central values. The first row holds the medians."""
    generator = np.random.default_rng(0)
    rows = np.full((len(x), _EXAMPLE_COUNT), np.nan)
    for index, (values, column) in enumerate(zip(x, columns, strict=True)):
        observed = values[np.isfinite(values) & (values != column.n_levels)]
        fractions = np.r_[0.5, generator.uniform(0.1, 0.9, _EXAMPLE_COUNT - 1)]
        if len(observed):
            for row, value in enumerate(np.quantile(observed, fractions, method="nearest")):
                is_common = column.levels is not None or np.mean(observed == value) > 0.01
                rows[index, row] = value if is_common else float(f"{value:.3g}")
        if np.isnan(values).any():
            rows[index, 1 + index % (_EXAMPLE_COUNT - 1)] = np.nan
    return rows
