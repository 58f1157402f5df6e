"""Converts any form of table to a DataFrame without changing its values."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from triad_mlflow.data.levels import MissingKey
from triad_mlflow.data.text import format_value

Index: TypeAlias = "pd.Index[Any]"


def as_frame(data: Any) -> pd.DataFrame:
    """Convert one record, records, a mapping of columns, a 2-D array or an Arrow table."""
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, pd.Series):
        return data.to_frame().T
    if hasattr(data, "__arrow_c_stream__"):
        return from_arrow(pa.table(data))
    if hasattr(data, "to_pandas"):
        return pd.DataFrame(data.to_pandas())
    if isinstance(data, Mapping):
        return _from_mapping(data)
    if isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        keys = list(dict.fromkeys(key for record in data for key in record))
        rows = [[record.get(key, MissingKey) for key in keys] for record in data]
        return pd.DataFrame(rows, columns=keys, dtype=object)
    if isinstance(data, list | tuple) and _is_vector(data[0]):
        return from_rows(data)
    if isinstance(data, np.ndarray) and data.ndim == 2:
        return pd.DataFrame(data, copy=False)
    raise ValueError(
        "Expected a DataFrame, a record, a list of records, a mapping of columns or a "
        f"two-dimensional array; got {format_value(data)}."
    )


def from_rows(rows: Sequence[Any], columns: list[Any] | None = None) -> pd.DataFrame:
    """Return an object frame of `rows`. Reject a short row, which pandas would pad with nulls."""
    if columns is not None:
        column_count = len(columns)
    else:
        column_count = len(rows[0]) if rows and _is_vector(rows[0]) else 0
    for index, row in enumerate(rows):
        if not _is_vector(row) or len(row) != column_count:
            raise ValueError(
                f"The row at position {index} is not a list of {column_count} values. Send one "
                "value for every column, as null if it is unknown."
            )
    values = np.fromiter(chain.from_iterable(rows), object, len(rows) * column_count)
    values = values.reshape(len(rows), column_count)
    names = None if columns is None else _get_cached_index(*columns).view()
    return pd.DataFrame(values, columns=names, dtype=object, copy=False)


def from_arrow(table: pa.Table) -> pd.DataFrame:
    """Return a frame with Arrow dtypes, since NumPy's would round large integers beside a null."""
    # String views support few compute functions.
    fields = [
        field.with_type(pa.string()) if field.type == pa.string_view() else field
        for field in table.schema
    ]
    table = table.cast(pa.schema(fields, table.schema.metadata))
    frame: pd.DataFrame = table.to_pandas(types_mapper=_get_pandas_dtype)
    return frame


def _get_pandas_dtype(arrow_type: pa.DataType) -> pd.ArrowDtype | None:
    """Return None for categories, periods and intervals, which have pandas dtypes."""
    has_pandas_dtype = pa.types.is_dictionary(arrow_type) or isinstance(
        arrow_type, pa.ExtensionType
    )
    return None if has_pandas_dtype else pd.ArrowDtype(arrow_type)


def from_arrays(arrays: Sequence[Any], columns: Index, index: Index) -> pd.DataFrame:
    """Return a frame of column `arrays`, with their dtypes unchanged."""
    # The public constructor infers a dtype for each object column, and is several times slower.
    create_frame: Any = pd.DataFrame._from_arrays  # type: ignore[attr-defined]
    frame: pd.DataFrame = create_frame(list(arrays), columns.view(), index, verify_integrity=False)
    return frame


@lru_cache(maxsize=4, typed=True)
def _get_cached_index(*names: Any) -> Index:
    """Return an Index of `names`, cached because every request repeats them."""
    index: Index = pd.Index(names, dtype=object)
    return index


def _is_vector(values: Any) -> bool:
    return isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0


def _from_mapping(data: Mapping[Any, Any]) -> pd.DataFrame:
    lengths = [len(values) if _is_vector(values) else None for values in data.values()]
    common_length = max(lengths, key=lengths.count, default=None)
    for name, length in zip(data, lengths, strict=True):
        if length != common_length:
            raise ValueError(
                f"Column {name!r} does not have as many values as the other columns. Send one "
                "value for every column, or lists of equal length."
            )
    if common_length is None:
        return pd.DataFrame([dict(data)] if data else [], dtype=object)
    columns = {}
    for name, values in data.items():
        if getattr(values, "ndim", 0) == 1:
            columns[name] = pd.Series(values).reset_index(drop=True)
        else:
            columns[name] = pd.Series(list(values), dtype=object)
    return pd.DataFrame(columns)
