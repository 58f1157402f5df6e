"""Infers which input columns of a bare booster are categorical, and their levels."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Floats
from triad_mlflow.data.columns import Column, Series, map_values
from triad_mlflow.data.levels import Levels, MissingValues
from triad_mlflow.data.schema import Schema, as_label
from triad_mlflow.data.text import format_values
from triad_mlflow.models.adapters.lightgbm_text import ModelText, get_default_names
from triad_mlflow.models.reference import REFERENCE_MISMATCH, has_marker, select_model_columns
from triad_mlflow.models.table import Native
from triad_mlflow.models.training import TrainingSpec


def select_lightgbm_columns(text: ModelText, data: Any) -> pd.DataFrame:
    """Return the booster's columns of `data`. LightGBM replaces spaces in names."""
    names = text.feature_names
    has_names = names != get_default_names(len(names))
    return select_model_columns(data, names, has_names, lambda name: name.replace(" ", "_"))


def infer_lightgbm_schema(
    texts: Sequence[ModelText], frame: pd.DataFrame, spec: TrainingSpec
) -> tuple[Schema, list[int]]:
    """Return the schema of a model and its replicas, and the indices of its `category` columns."""
    deployed = texts[0]
    missing = MissingValues.from_markers(spec.missing_markers)
    float_names = [
        name for name, logged_type in spec.column_types.items() if logged_type == "float"
    ]
    pandas_columns = _locate_pandas_columns(deployed, frame, float_names)
    levels = dict(zip(pandas_columns, deployed.pandas_categories, strict=True))
    columns = [Column(as_label(name), missing=missing) for name in frame.columns]
    for index in set(deployed.categorical_indices) - set(levels):
        values = np.trunc(columns[index].encode_values(frame.iloc[:, index]))
        codes = set(map(int, np.unique(values[(values >= 0) & (values < 2**31)])))
        levels[index] = sorted(codes.union(*(text.category_codes.get(index, ()) for text in texts)))
    # LightGBM reads an integer array as 32-bit floats, which rounds values above 2**24.
    is_integer_array = isinstance(spec.X, np.ndarray) and spec.X.dtype.kind in "iu"
    for index, column in enumerate(columns):
        if index in levels:
            columns[index] = replace(column, levels=Levels(levels[index]))
        elif is_integer_array and np.abs(frame.iloc[:, index]).max() > 2**24:
            columns[index] = replace(column, is_float32=True)
    return Schema(tuple(columns)).with_units(spec.units), pandas_columns


def restore_lightgbm_dtypes(
    schema: Schema, pandas_columns: Collection[int], frame: pd.DataFrame, x: Floats, original: Any
) -> Native:
    """Return `frame`, replacing only columns with markers or a dtype that LightGBM rejects."""
    decoded = schema.decode_rows(x)
    is_array = isinstance(original, np.ndarray) and original.dtype.kind in "fiub"
    result = frame.copy(deep=False)
    for index, column in enumerate(schema.columns):
        values = frame.iloc[:, index]
        is_numeric = isinstance(values.dtype, np.dtype) and values.dtype.kind in "fiub"
        if index in pandas_columns and not is_array:
            if values.dtype != "category" or has_marker(column, values):
                result.isetitem(index, decoded[column.label].array)
        elif not is_numeric or has_marker(column, values):
            result.isetitem(index, replace(column, levels=None).encode_values(values))
    return result.to_numpy() if is_array else result


def _locate_pandas_columns(
    text: ModelText, frame: pd.DataFrame, float_names: Collection[str]
) -> list[int]:
    """Return the index of each `category` column, whose levels LightGBM saves without it.

    Of the assignments that the recorded ranges and the data allow, the one with the most evidence
    is taken. A tie raises ValueError.
    """
    all_levels = text.pandas_categories
    if not all_levels:
        return []
    codes = text.category_codes
    recorded = [codes.get(index, ends) for index, ends in enumerate(text.ranges)]
    typed = [index for index, dtype in enumerate(frame.dtypes) if dtype == "category"]
    typed_recorded = [recorded[index] for index in typed]
    if len(typed) == len(all_levels) and all(map(_can_be_codes, typed_recorded, all_levels)):
        return typed

    declared = text.categorical_indices
    value_counts = [values.value_counts() for _, values in frame.items()]
    # best[j] holds the two best (evidence, indices) assignments that use only columns before j.
    best: list[list[tuple[int, list[int]]]] = [[(0, [])]] * (len(value_counts) + 1)
    for values in all_levels:
        levels = Levels(values)
        has_floats = any(isinstance(value, float) for value in values)
        previous = best
        best = [[]]
        for index, name in enumerate(frame.columns):
            extended = []
            is_possible = previous[index] and _can_be_codes(recorded[index], values)
            if is_possible and _has_mostly_levels(value_counts[index], levels):
                is_logged_as_float = name in float_names and not has_floats
                evidence = 4 * (index in typed) + 2 * (index in declared) - is_logged_as_float
                extended = [(total + evidence, [*used, index]) for total, used in previous[index]]
            best.append(sorted([*best[-1], *extended], reverse=True)[:2])
        if not best[-1]:
            raise ValueError(
                f"{REFERENCE_MISMATCH}: no column contains its categories {format_values(values)}. "
                "Pass the training rows, with those columns as text or `category`."
            )
    (evidence, indices), *others = best[-1]
    if others and others[0][0] == evidence:
        candidates = frame.columns[sorted(set(indices) ^ set(others[0][1]))].tolist()
        raise ValueError(
            "The model had a `category` column, but neither it nor the data shows which of "
            f"{format_values(candidates)} that was. Name it with --categorical, or in Python pass "
            "it with astype('category')."
        )
    return indices


def _can_be_codes(recorded_values: Sequence[float], levels: Sequence[Any]) -> bool:
    """Return whether the values that the model recorded can be indices into `levels`."""
    return all(value % 1 == 0 and 0 <= value < len(levels) for value in recorded_values)


def _has_mostly_levels(value_counts: Series, levels: Levels) -> bool:
    """Return whether at least half of a column's non-missing values match `levels`."""
    if len(value_counts) > 2 * len(levels) + 20:
        return False
    values = value_counts.index.to_series()
    is_known = map_values(values, levels.has_match) == 1
    is_observed = map_values(values, MissingValues().is_missing) == 0
    return bool(value_counts[is_known].sum() >= 0.5 * value_counts[is_known | is_observed].sum())
