"""Infers a model's input columns, dtypes and categories, from it and from its reference rows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import FunctionTransformer

from triad_mlflow.core.validation import MAX_CATEGORIES
from triad_mlflow.data.columns import (
    Column,
    Series,
    get_distinct_values,
    infer_column,
    map_values,
    validate_category_count,
)
from triad_mlflow.data.frames import as_frame
from triad_mlflow.data.levels import Level, Levels, MissingValues, get_match_key, to_builtin_value
from triad_mlflow.data.rows import Rows
from triad_mlflow.data.schema import Schema, as_label, has_column_names, normalize_name
from triad_mlflow.data.text import BOOLEAN_WORDS, format_value, format_values, normalize_text
from triad_mlflow.models.adapters.base import StandaloneAdapter
from triad_mlflow.models.pipelines.inputs import InputColumns, InputSlot
from triad_mlflow.models.pipelines.optbinning_steps import get_special_codes
from triad_mlflow.models.pipelines.parts import PipelineParts
from triad_mlflow.models.pipelines.steps import Step, get_branches, is_sampler
from triad_mlflow.models.reference import (
    REFERENCE_MISMATCH,
    encode_unmasked,
    has_marker,
    select_model_columns,
    validate_column_count,
    validate_markers,
)
from triad_mlflow.models.table import Native
from triad_mlflow.models.training import TrainingSpec

_MIN_ROW_COUNT = 100
_MAX_UNKNOWN_FRACTION = 0.25
# Training would have seen a category that occurs this often in the reference rows.
_MIN_EXPECTED_COUNT = 10


@dataclass(frozen=True)
class InferredInputs:
    """A model's input columns, and the reference rows with one column per slot."""

    columns: InputColumns
    frame: pd.DataFrame
    # Identifier-like text and dates, which are left out on the assumption that no step reads them.
    excluded_names: Sequence[str] = ()

    def restore_input_dtypes(self, parts: PipelineParts, rows: Rows, spec: TrainingSpec) -> Native:
        """Return the user's own rows, changed only where they had markers or lost their dtypes."""
        if parts.standalone:
            return parts.standalone.restore_input_dtypes(self.frame, rows.x, spec)
        native = replace(self.columns, is_frame=True).to_native(rows)
        read_columns = iter(self.columns.schema.columns)
        for index, slot in enumerate(self.columns.slots):
            values = self.frame.iloc[:, index]
            has_lost_dtype = spec.origin == "file" or isinstance(values.dtype, pd.ArrowDtype)
            column = next(read_columns) if slot.dtype else None
            if column is None or not (has_lost_dtype or has_marker(column, values)):
                native.isetitem(index, values.reset_index(drop=True).copy())
        return native if self.columns.is_frame else native.to_numpy()

    def find_numeric_marker(self) -> tuple[str, str] | None:
        """Return the first column name and numeric missing marker that the rows contain."""
        indices = [index for index, slot in enumerate(self.columns.slots) if slot.dtype]
        for index, column in zip(indices, self.columns.schema.columns, strict=True):
            if column.levels is None and column.missing.numeric_markers:
                values = encode_unmasked(column, self.frame.iloc[:, index])
                for marker, number in column.missing.numeric_markers.items():
                    if number in values:
                        return column.name, marker
        return None


def infer_inputs(parts: PipelineParts, source: Any, spec: TrainingSpec) -> InferredInputs:
    """Infer the inputs of `source`, using the library's own records if it is standalone."""
    if parts.is_bare and isinstance(parts.adapter, StandaloneAdapter):
        frame = parts.adapter.bind_inputs(source, spec)
        return InferredInputs(InputColumns.from_schema(parts.adapter.schema), frame)
    if spec.X is None or spec.y is None:
        raise ValueError(
            f"A {parts.description} needs X_ref, its untransformed training rows or a sample like "
            "them, and y_ref, their labels."
        )
    return infer_pipeline_inputs(parts, spec)


def infer_pipeline_inputs(parts: PipelineParts, spec: TrainingSpec) -> InferredInputs:
    """Infer the inputs from the model's encoders, its logged signature and the reference rows."""
    frame, is_frame = _select_input_columns(parts, spec)
    names = list(map(str, frame.columns))
    all_encodings = _find_encodings(parts, names)
    unread_indices = _find_unread_columns(parts, len(names))
    missing = MissingValues.from_markers(spec.missing_markers)
    columns = []
    slots = []
    excluded_names = []
    for index, (name, values) in enumerate(frame.items()):
        encodings = [encoding for encoding in all_encodings if encoding.input_index == index]
        if index in unread_indices or (not encodings and _is_date_or_identifier(values)):
            slots.append(InputSlot(as_label(name), None))
            if index not in unread_indices:
                excluded_names.append(str(name))
            continue
        column = Column(as_label(name), missing=missing)
        logged_type = spec.column_types.get(str(name)) if spec.origin == "file" else None
        levels = _infer_levels(column, values, encodings, logged_type, spec)
        if levels is not None:
            validate_category_count(column.label, len(levels))
            column = replace(column, levels=Levels(levels))
        columns.append(column)
        if spec.origin == "file":
            slots.append(_infer_slot(column, values, encodings, logged_type, parts.adapter.library))
        else:
            slots.append(_describe_slot(column, values))
    schema = Schema(tuple(columns)).with_units(spec.units)
    if spec.y is not None:  # A baseline, which has no labels, keeps its own categories.
        validate_markers(schema, [()] * len(columns), None)
    return InferredInputs(InputColumns(schema, slots, is_frame), frame, excluded_names)


def _select_input_columns(parts: PipelineParts, spec: TrainingSpec) -> tuple[pd.DataFrame, bool]:
    """Return the model's columns of the reference rows, and whether it takes them as a frame."""
    frame = as_frame(spec.X)
    if parts.input_names is not None:
        names = list(map(str, parts.input_names))
        if has_column_names(frame.columns):  # A column that no step reads need not be provided.
            available = set(map(normalize_name, map(str, frame.columns)))
            unread = [names[index] for index in _find_unread_columns(parts, len(names))]
            placeholders = {
                name: np.nan for name in unread if normalize_name(name) not in available
            }
            frame = frame.assign(**placeholders)
        return select_model_columns(frame, names, has_names=True).set_axis(names, axis=1), True
    if spec.column_types and has_column_names(frame.columns):
        frame = select_model_columns(frame, list(spec.column_types), has_names=True)
    steps = parts.prediction_steps
    column_count = (
        getattr(steps[0], "n_features_in_", None) if steps else parts.adapter.column_count
    )
    if column_count is not None:
        validate_column_count(frame, column_count)
    # A scikit-learn step that recorded no names was fitted on an array.
    takes_array = not steps or (column_count and type(steps[0]).__module__.startswith("sklearn."))
    return frame, has_column_names(frame.columns) and not takes_array


def _find_unread_columns(parts: PipelineParts, column_count: int) -> set[int]:
    """Return the input columns that a composite first step passes to none of its branches."""
    unread = set(range(column_count))
    for member_index in range(len(parts.members)):
        steps = [step for step in parts.get_steps(member_index) if not is_sampler(step)]
        branches = get_branches(steps[0]) if steps else None
        read = {index for branch in branches or () for index in branch.input_indices}
        unread = unread - read if read else set()
    return unread


def _is_date_or_identifier(values: Series) -> bool:
    if values.dtype.kind in "fiubmM":
        return values.dtype.kind in "mM"
    try:
        text_count = sum(isinstance(value, str) for value in get_distinct_values(values))
    except ValueError:
        return True
    return text_count > min(max(_MIN_ROW_COUNT, len(values) / 2), MAX_CATEGORIES)


class _Encoding(NamedTuple):
    """An encoder or estimator that treats an input column as categorical."""

    input_index: int
    levels: list[Any] | None  # As it recorded them, including nulls, or None if it did not.
    is_direct: bool  # Only imputers came before it, so `levels` are the input's own values.
    is_estimator: bool = False


class _ColumnOrigin(NamedTuple):
    """The input column behind an intermediate column, as far as names and positions show."""

    input_index: int | None = None
    is_direct: bool = False
    imputed_markers: tuple[Any, ...] = ()  # Input values, such as "?", that an imputer replaced.

    def get_input_levels(self, levels: Sequence[Any] | None) -> list[Any] | None:
        return [*levels, *self.imputed_markers] if levels else None


def _find_encodings(parts: PipelineParts, input_names: Sequence[str]) -> list[_Encoding]:
    """Return the input columns that a step or an estimator treats as categorical."""
    encodings: list[_Encoding] = []
    for member_index, member in enumerate(parts.members):
        origins = [_ColumnOrigin(index, is_direct=True) for index in range(len(input_names))]
        origins = _trace_origins(parts.get_steps(member_index), origins, input_names, encodings)
        if len(origins) != member.adapter.column_count:
            continue
        for index, levels in member.adapter.recorded_levels.items():
            origin = origins[index]
            if origin.input_index is not None:
                input_levels = origin.get_input_levels(levels)
                encodings.append(
                    _Encoding(origin.input_index, input_levels, origin.is_direct, True)
                )
    return encodings


def _trace_origins(
    steps: Sequence[Step],
    origins: list[_ColumnOrigin],
    input_names: Sequence[str],
    encodings: list[_Encoding],
) -> list[_ColumnOrigin]:
    """Return the origin of each output of `steps`, and append their encoders to `encodings`."""
    for step in steps:
        if is_sampler(step):
            continue
        origins = _align_origins(step, origins, input_names)
        branches = get_branches(step)
        if branches is None:
            origins = _trace_leaf_origins(step, origins, encodings)
            continue
        outputs = []
        for name, inner_steps, indices in branches:
            selected = [origins[index] for index in indices] if indices else origins
            traced = _trace_origins(inner_steps, selected, input_names, encodings)
            span = getattr(step, "output_indices_", {}).get(name, slice(0, len(traced)))
            width = span.stop - span.start
            outputs += traced if len(traced) == width else [_ColumnOrigin()] * width
        origins = outputs
    return origins


def _trace_leaf_origins(
    step: Step, origins: list[_ColumnOrigin], encodings: list[_Encoding]
) -> list[_ColumnOrigin]:
    """Implement `_trace_origins` for one step that is not a composite."""
    encoded = dict(_iter_encoder_levels(step, len(origins)))
    # Categories that the user listed need not be all that the rows had.
    is_learned = isinstance(getattr(step, "categories", "auto"), str)
    is_imputer = isinstance(step, SimpleImputer)
    preserves_values = is_imputer or (type(step) is FunctionTransformer and step.func is None)
    markers = (step.missing_values,) if is_imputer and not pd.isna(step.missing_values) else ()
    outputs = []
    for index, origin in enumerate(origins):
        if index in encoded and origin.input_index is not None:
            levels = origin.get_input_levels(encoded[index])
            encodings.append(_Encoding(origin.input_index, levels, origin.is_direct and is_learned))
        input_index = None if index in encoded else origin.input_index
        is_direct = origin.is_direct and preserves_values
        outputs.append(_ColumnOrigin(input_index, is_direct, origin.imputed_markers + markers))
    if getattr(step, "indicator_", None) is not None:
        outputs += [_ColumnOrigin()] * len(step.indicator_.features_)
    return outputs


def _align_origins(
    step: Step, origins: list[_ColumnOrigin], input_names: Sequence[str]
) -> list[_ColumnOrigin]:
    """Return the origins of a step's inputs, by name if an earlier step may have moved them."""
    names = getattr(step, "feature_names_in_", None)
    column_count = getattr(step, "n_features_in_", len(origins) if names is None else len(names))
    is_unchanged = all(origin.is_direct or origin.input_index is None for origin in origins)
    if column_count == len(origins) and (names is None or is_unchanged):
        return origins
    if names is None:
        return [_ColumnOrigin()] * column_count
    index_by_name = {name: index for index, name in enumerate(input_names)}
    return [_ColumnOrigin(index_by_name.get(str(name).rpartition("__")[2])) for name in names]


def _iter_encoder_levels(step: Step, column_count: int) -> Iterator[tuple[int, list[Any] | None]]:
    """Yield the column indices and levels of scikit-learn, category-encoders or optbinning."""
    default_names = getattr(step, "variable_names", range(column_count))
    names = list(getattr(step, "feature_names_in_", default_names))
    if len(names) != column_count:
        return
    with suppress(AttributeError):
        yield from enumerate([np.asarray(levels).tolist() for levels in step.categories_])
    if type(step).__module__.startswith("category_encoders."):
        ordinal = getattr(step, "ordinal_encoder", None) or step
        mappings = ordinal.mapping if isinstance(ordinal.mapping, list) else ()
        levels = {mapping["col"]: list(mapping["mapping"].keys()) for mapping in mappings}
        yield from ((names.index(name), levels.get(name)) for name in step.cols if name in names)
    for name, binning in getattr(step, "_binned_variables", {names[0]: step}).items():
        if getattr(binning, "dtype", None) == "categorical" and hasattr(binning, "_cat_others"):
            categories = [*binning._categories, *binning._cat_others, *get_special_codes(binning)]
            yield names.index(name), categories


def _infer_levels(
    column: Column,
    values: Series,
    encodings: Sequence[_Encoding],
    logged_type: str | None,
    spec: TrainingSpec,
) -> list[Level] | None:
    """Return the categories of an input column, or None if it is numeric."""
    is_declared = bool(encodings) or logged_type == "text"
    if not is_declared and infer_column(column.label, values).levels is None:
        return None
    is_from_file = spec.origin == "file"
    has_category_dtype = values.dtype == "category"
    observed = (
        _drop_duplicates(values.cat.categories.tolist())
        if has_category_dtype
        else get_distinct_values(values)
    )
    observed = [value for value in observed if not column.missing.is_marker(value)]
    if is_from_file:
        observed = [value for value in observed if not column.missing.is_missing(value)]
        observed = _convert_like_read_csv(observed, logged_type)
    looks_categorical = has_category_dtype or any(isinstance(value, str) for value in observed)
    if is_from_file and not is_declared and not looks_categorical:
        return None

    for encoding in encodings:
        nulls = {
            value is None for value in encoding.levels or () if to_builtin_value(value) is None
        }
        if len(nulls) > 1:
            raise ValueError(
                f"The model has None and NaN as two categories of {column.name!r}, which no file "
                "or request can distinguish. Train it with one kind of null."
            )
    recorded = _drop_duplicates(
        [value for encoding in encodings for value in encoding.levels or ()]
    )
    if not recorded:
        return observed
    levels = Levels(recorded)
    non_null = values[map_values(values, column.missing.is_missing) == 0]
    is_known = map_values(non_null, levels.has_match)
    if all(encoding.is_direct and encoding.levels for encoding in encodings):
        if spec.y is not None:
            _validate_known_categories(
                column.name, recorded, non_null[is_known == 0], len(non_null)
            )
        # A `category` column keeps its order, on which an estimator may rely.
        reaches_estimator = any(encoding.is_estimator for encoding in encodings)
        if has_category_dtype and not is_from_file and not reaches_estimator:
            return _drop_duplicates(
                [*(value for value in observed if value in recorded), *recorded]
            )
        return recorded
    if not len(is_known) or is_known.mean() < 0.9:  # The encoder received a function of the column.
        return observed if looks_categorical else None
    if is_from_file:  # Give each number the type that it had in training.
        for position, value in enumerate(observed):
            index = levels.find_index(value)
            if index is not None and not isinstance(value, str):
                observed[position] = recorded[index]
    return observed


def _validate_known_categories(
    name: str, recorded: list[Level], unknown: Series, row_count: int
) -> None:
    """Raise ValueError if the reference has too many `unknown` values, which no encoder saw."""
    if row_count >= _MIN_ROW_COUNT and len(unknown) > _MAX_UNKNOWN_FRACTION * row_count:
        raise ValueError(
            f"{REFERENCE_MISMATCH}: in training {name!r} had the categories "
            f"{format_values(recorded)}, and {len(unknown) / row_count:.0%} of the reference rows "
            "have others. Pass rows from the training population, with the same codes."
        )
    counts = unknown.value_counts()
    if len(unknown) and counts.iloc[0] >= max(_MIN_EXPECTED_COUNT, 0.01 * row_count):
        raise ValueError(
            f"{REFERENCE_MISMATCH}: {name!r} is {format_value(counts.index[0])} in "
            f"{counts.iloc[0]:,} reference rows, and in no training row. If training read that as "
            "a null, list it in missing_markers (--missing); otherwise pass rows with the "
            "training categories."
        )


def _drop_duplicates(values: Sequence[Any]) -> list[Level]:
    """Return the distinct non-null `values` as built-in types, in their order."""
    return [value for value in dict.fromkeys(map(to_builtin_value, values)) if value is not None]


def _convert_like_read_csv(values: list[Level], logged_type: str | None) -> list[Level]:
    """Type a file's values as `pandas.read_csv` would, unless the signature says text."""
    if all(isinstance(value, float) and value.is_integer() for value in values):
        values = [int(value) for value in values]
    if logged_type == "text":
        return list(map(str, values))
    if all(normalize_text(value) in BOOLEAN_WORDS for value in values):
        return _drop_duplicates([bool(BOOLEAN_WORDS[normalize_text(value)]) for value in values])
    if all(isinstance(value, str) and value.strip().isdigit() for value in values):
        return _drop_duplicates([int(get_match_key(value)) for value in values])
    return values


def _describe_slot(column: Column, values: Series) -> InputSlot:
    """Return the slot of a column whose dtype the user provided."""
    if isinstance(values.dtype, pd.ArrowDtype):
        return _infer_slot(column, values)
    is_object = values.dtype == object
    is_numeric_text = column.levels is None and values.dtype.kind not in "fiub" and not is_object
    return InputSlot(
        column.label,
        "float64" if is_numeric_text else str(values.dtype),
        null_is_none=bool(is_object) and any(null is None for null in values[values.isna()][:1]),
        is_ordered=bool(getattr(values.dtype, "ordered", False)),
    )


def _infer_slot(
    column: Column,
    values: Series,
    encodings: Sequence[_Encoding] = (),
    logged_type: str | None = None,
    library: str = "",
) -> InputSlot:
    """Return the slot of a column whose dtype is lost, as `pandas.read_csv` would have typed it."""
    if column.levels is None:
        if logged_type == "boolean":
            return InputSlot(column.label, "bool")
        is_integer = logged_type != "float" and (column.encode_values(values) % 1 == 0).all()
        return InputSlot(column.label, "int64" if is_integer else "float64")
    # These libraries recognize categorical columns by their dtype.
    needs_dtype = library in ("lightgbm", "xgboost")
    if values.dtype == "category" or (needs_dtype and any(item.is_estimator for item in encodings)):
        return InputSlot(column.label, "category")
    if any(level is None for encoding in encodings for level in encoding.levels or ()):
        return InputSlot(column.label, "object", null_is_none=True)
    return InputSlot(column.label, str(pd.Series(column.levels.values).dtype))
