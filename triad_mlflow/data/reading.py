"""Reads a table in batches, for every command and for CSV request bodies."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from triad_mlflow.core.arrays import Floats
from triad_mlflow.core.histogram import Histogram
from triad_mlflow.data.columns import (
    Column,
    Series,
    get_distinct_values,
    is_string_dtype,
    map_values,
)
from triad_mlflow.data.delimited import DelimitedSource, open_text_file
from triad_mlflow.data.levels import MissingValues, get_match_key
from triad_mlflow.data.numbers import PERCENT, NumberParser, is_number_text, normalize_number_text
from triad_mlflow.data.parquet import ParquetSource, is_parquet
from triad_mlflow.data.schema import find_column, find_columns
from triad_mlflow.data.text import InvalidValueError, format_value
from triad_mlflow.data.workbook import WORKBOOK_SUFFIXES, SheetSource

ModelInputs = Sequence[tuple[Column, Histogram]]
"""A model's input columns, each with the histogram of its training values."""

_VALUES_PER_BATCH = 1_500_000
_MAX_BATCH_SIZE = 100_000


@dataclass(frozen=True)
class FileFormat:
    """The properties of a data file that cannot be detected from it.

    Attributes:
        missing: Additional texts that mean a missing value, such as "?".
        decimal: The decimal mark, "." or ",". By default it is detected.
        encoding: The text encoding of a CSV file.
        sheet: The sheet of a workbook. By default, the only one that has the required columns.
    """

    missing: Sequence[str] = ()
    decimal: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"The decimal mark must be '.' or ','; got {self.decimal!r}.")


class FileSource(Protocol):
    """The reader of one file format."""

    names: list[str]
    untyped_names: list[str]  # The columns that the format stores as text, even if numeric.
    prefers_point: bool  # See `NumberParser`.

    @property
    def row_count(self) -> int | None:
        """The number of rows, if the format records it."""

    def format_location(self, row_number: int) -> str:
        """Return the location of a row, for an error message."""

    def iter_batches(self, positions: Sequence[int], batch_size: int) -> Iterator[pd.DataFrame]:
        """Yield frames of the columns at `positions`, indexed by row number."""


def get_batch_size(column_count: int) -> int:
    """Return the number of rows to process at once for a table of this width."""
    return min(max(_VALUES_PER_BATCH // max(column_count, 1), 1), _MAX_BATCH_SIZE)


class TableFile:
    """A table source, with the decimal mark and the missing markers of its file."""

    def __init__(self, source: FileSource, file_format: FileFormat) -> None:
        self.source = source
        self.names = source.names
        self.missing = MissingValues.from_markers(file_format.missing)
        self._parser = NumberParser(file_format.decimal, prefers_point=source.prefers_point)

    @classmethod
    def from_path(
        cls, path: str | PathLike[str], expected_names: Sequence[str], file_format: FileFormat
    ) -> Self:
        """Open CSV, a workbook or Parquet. `expected_names` identifies the header and sheet."""
        path = Path(path)
        if not path.exists():
            raise ValueError(f"There is no file {str(path)!r}.")
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            return cls(SheetSource(path, file_format.sheet, expected_names), file_format)
        if file_format.sheet is not None:
            raise ValueError(
                f"{path.name} is not a workbook, so it has no sheet {file_format.sheet!r}. "
                "Omit --sheet."
            )
        if is_parquet(path):
            return cls(ParquetSource(path), file_format)
        open_lines = partial(open_text_file, path, file_format.encoding)
        return cls(DelimitedSource(path.name, open_lines, expected_names), file_format)

    def iter_batches(
        self, feature_names: Sequence[str], other_names: Sequence[str] = ()
    ) -> Iterator[pd.DataFrame]:
        """Yield unparsed frames of the named columns. An empty file yields one empty frame."""
        positions = dict(zip(feature_names, find_columns(feature_names, self.names), strict=True))
        for name in other_names:
            if name not in positions:
                positions[name] = find_column(name, self.names)
        batch_size = get_batch_size(len(self.names))
        frame = None
        for frame in self.source.iter_batches(list(positions.values()), batch_size):
            yield frame.set_axis(list(positions), axis=1)
        if frame is None:
            yield pd.DataFrame(columns=list(positions), dtype=pd.ArrowDtype(pa.string()))

    def parse_numbers(
        self, frame: pd.DataFrame, columns: Mapping[str, Column]
    ) -> dict[str, Floats]:
        """Return the numeric `columns` of `frame`, parsed with the file's decimal mark."""
        self._parser.detect_decimal_mark(get_text_values(frame[name]) for name in columns)
        return {name: self._parse_column(frame[name], column) for name, column in columns.items()}

    def mask_markers(self, values: Series) -> Series:
        """Return `values` with null in place of the file's missing markers."""
        if not self.missing.markers:
            return values
        values = values.mask(map_values(values, self.missing.is_marker) == 1)
        is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
        return values.cat.remove_unused_categories() if is_categorical else values

    def locate_value(self, values: Series, value: object) -> str:
        """Return the location of the first row in which `values` has `value`."""
        row_numbers = values.index[values.astype(object).isin([value])]
        return self.source.format_location(int([*row_numbers[:1], values.index[0]][0]))

    def _parse_column(self, values: Series, column: Column) -> Floats:
        try:
            numbers = column.encode_values(values, self._parser)
        except InvalidValueError as error:
            raise ValueError(f"{self.locate_value(values, error.value)}: {error}") from None
        if column.unit == PERCENT and isinstance(self.source, SheetSource):
            magnitudes = np.abs(numbers[np.asarray(get_text_values(values).is_null())])
            magnitudes = magnitudes[magnitudes > 0]
            if len(magnitudes) and np.median(magnitudes) < 2:
                raise ValueError(
                    f"The model takes {column.name!r} in percent, but a workbook stores a cell "
                    "that shows 25% as 0.25, so the scale of these small numbers is ambiguous. "
                    "Save the sheet as CSV."
                )
        return numbers


def get_text_values(values: Series) -> pa.Array:
    """Return `values` as Arrow text, with null for each value of another type."""
    if is_string_dtype(values.dtype):
        return pa.array(values)
    if values.dtype.kind != "O":
        return pa.nulls(len(values), pa.string())
    return pa.array([value if isinstance(value, str) else None for value in values], pa.string())


def iter_scoring_batches(
    file: TableFile,
    models: Sequence[ModelInputs],
    *,
    verbatim: Sequence[str] = (),
    labels: Sequence[str] = (),
    numeric: Sequence[str] = (),
) -> Iterator[pd.DataFrame]:
    """Yield frames that every one of `models` can score, with additional named columns.

    Args:
        file: The table to read.
        models: The inputs of each model.
        verbatim: Columns to pass through unchanged, such as identifiers.
        labels: Columns of groups or classes, in which missing markers become null.
        numeric: Columns to parse as numbers, such as weights.
    """
    inputs = [model_input for model in models for model_input in model]
    categorical = [column for column, _ in inputs if column.levels is not None]
    # A column that any model reads as categories is left unparsed, which every model accepts.
    categorical_names = {column.name for column in categorical}
    label_names = [*categorical_names, *labels]
    text_markers = file.missing.text_only
    numeric_columns = {
        column.name: replace(column, missing=column.missing | text_markers, is_float32=False)
        for column in [*map(Column, numeric), *(column for column, _ in reversed(inputs))]
        if column.name not in categorical_names
    }
    feature_names = [column.name for column, _ in models[0]]
    for frame in file.iter_batches(feature_names, [*numeric_columns, *label_names, *verbatim]):
        data: dict[Any, Any] = dict(frame.items()) | file.parse_numbers(frame, numeric_columns)
        for column in categorical:
            data[column.name] = _parse_numeric_categories(file, frame[column.name], column)
        if file.missing.markers:
            for column, histogram in inputs:
                values = pd.Series(data[column.name], frame.index)
                _validate_markers(file, values, column, histogram)
            for name in numeric_columns:
                data[name] = file.missing.mask_numeric_markers(data[name])
            for name in set(label_names) - set(numeric_columns):
                data[name] = file.mask_markers(data[name])
        yield pd.DataFrame(data, frame.index, copy=False)


def _parse_numeric_categories(file: TableFile, values: Series, column: Column) -> Series:
    """Parse numeric categories that use the file's number format, such as 2,5 or 1.000."""
    assert column.levels is not None
    if not column.levels.is_numeric:
        return values
    distinct = values.drop_duplicates()
    is_number = is_number_text(normalize_number_text(get_text_values(distinct))).fill_null(False)
    texts = distinct[np.asarray(is_number)]
    texts = texts[[text not in column.levels.values and not _is_integer(text) for text in texts]]
    if texts.empty:
        return values
    numbers = file.parse_numbers(texts.to_frame(column.name), {column.name: Column(column.label)})
    replacements = dict(zip(texts, numbers[column.name].tolist(), strict=True))
    return values.astype(object).replace(replacements)


def _is_integer(text: str) -> bool:
    return "." not in text and not isinstance(get_match_key(text), str)


def _validate_markers(
    file: TableFile, values: Series, column: Column, histogram: Histogram
) -> None:
    """Raise ValueError if a missing marker in `values` was an ordinary value in training."""
    if values.dtype == np.float64:
        markers = get_distinct_values(values[values.isin(file.missing.numeric_markers.values())])
    else:
        markers = list(filter(file.missing.is_marker, get_distinct_values(values)))
    for marker in markers:
        is_valid = column.levels.has_match(marker) if column.levels else not isinstance(marker, str)
        if is_valid and histogram.can_contain(column.encode_values(np.array([marker], object))[0]):
            raise ValueError(
                f"{file.locate_value(values, marker)}: the model was trained on values such as "
                f"{format_value(marker)} in {column.name!r}, so reading it as missing would "
                "change its predictions. Remove it from --missing, and leave missing cells empty."
            )
