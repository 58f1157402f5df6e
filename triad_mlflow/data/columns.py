"""One input column: its name, its categories if it has any, and the encoding of its values."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from triad_mlflow.core.arrays import Floats
from triad_mlflow.core.validation import MAX_CATEGORIES
from triad_mlflow.data.levels import Level, Levels, MissingValues, get_match_key, to_builtin_value
from triad_mlflow.data.numbers import NumberParser
from triad_mlflow.data.text import InvalidValueError, format_value, normalize_text

Series: TypeAlias = "pd.Series[Any]"

PLAIN_NUMBER_TYPES = frozenset({float, int, np.float64, np.int64, type(None)})
# Up to this length, converting each value is faster than finding the distinct ones first.
_MAX_UNFACTORIZED_LENGTH = 16


@dataclass(frozen=True)
class Column:
    """Encodes a number as itself, and a category as its index (`n_levels` if it is unseen)."""

    label: str | int
    levels: Levels | None = None
    missing: MissingValues = field(default_factory=MissingValues)
    unit: str = ""  # The percent or currency sign of the numbers in the training file.
    # The categories are integer codes, which the model truncates and reads as missing if negative.
    is_integer_coded: bool = False
    is_float32: bool = False  # The model rounds these numbers to 32 bits.

    @property
    def name(self) -> str:
        """The label as text."""
        return str(self.label)

    @property
    def n_levels(self) -> int | None:
        """The number of categories, or None for a numeric column."""
        return None if self.levels is None else len(self.levels)

    def encode_values(self, values: Any, parser: NumberParser | None = None) -> Floats:
        """Return floats for a Series or a one-dimensional array, with NaN for missing values."""
        try:
            if self.levels is not None:
                return map_values(values, lambda value: self._encode_category(value, values.dtype))
            numbers = self.missing.mask_numeric_markers(self._to_floats(values, parser))
        except (ValueError, OverflowError) as error:
            invalid_value = getattr(error, "value", None)
            raise InvalidValueError(invalid_value, f"Column {self.label!r} {error}") from None
        if self.is_float32:
            with np.errstate(over="ignore"):
                return numbers.astype(np.float32).astype(np.float64)
        return numbers

    def encode_text(self, text: str) -> float:
        """Return the encoding of one value that is written as text."""
        return float(self.encode_values(np.array([text]))[0])

    def format_encoded_value(self, value: float) -> str:
        """Return an encoded value as short text for display."""
        if np.isnan(value):
            return "missing"
        if self.levels is None:
            return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
        return str(self.levels.values[int(value)]) if value < len(self.levels) else "unseen"

    def _to_floats(self, values: Any, parser: NumberParser | None) -> Floats:
        dtype = values.dtype
        if isinstance(dtype, np.dtype):
            array = getattr(values, "values", values)
            if dtype.kind in "fiub" or PLAIN_NUMBER_TYPES.issuperset(map(type, array)):
                return np.asarray(array, np.float64)
        if dtype.kind in "fiub":
            return np.asarray(values.to_numpy(np.float64, na_value=np.nan))
        if is_string_dtype(dtype):
            return self._parse_text(pa.array(values), parser)
        indices, distinct = factorize_values(values)
        non_texts = [None if isinstance(value, str) else value for value in distinct]
        numbers = np.array([*non_texts, None], float)
        texts = {index: value for index, value in enumerate(distinct) if isinstance(value, str)}
        if texts:
            numbers[list(texts)] = self._parse_text(pa.array(texts.values()), parser)
        return np.asarray(numbers[indices])

    def _parse_text(self, text: pa.Array, parser: NumberParser | None) -> Floats:
        parser = parser or NumberParser()
        return parser.parse_values(text, self.missing.null_words, self.name, self.unit)

    def _encode_category(self, value: Level, dtype: Any) -> float:
        """Return a category's level index: NaN if it is missing, and `n_levels` if it is unseen."""
        assert self.levels is not None
        if isinstance(value, float) and _is_rounded_code(value, dtype, self.levels):
            raise InvalidValueError(
                value,
                f"contains the code {value!r} as a float, which cannot represent all its digits. "
                "A null turns an integer column into floats, so send the codes as text or Int64.",
            )
        if (index := self.levels.find_index(value)) is not None:
            return index
        if self.missing.is_missing(value):
            return np.nan
        number = get_match_key(value)
        if self.is_integer_coded and not isinstance(number, str) and abs(number) < 2**31:
            code = math.trunc(number)
            if (index := self.levels.find_index(code)) is not None:
                return index
            if code < 0:
                return np.nan
        if self.levels.is_text and not isinstance(value, str):
            raise InvalidValueError(
                value,
                f"has text categories such as {format_value(self.levels.values[0])} but contains "
                f"{format_value(value)}. Send the category itself, not a numeric code.",
            )
        return len(self.levels)


def _is_rounded_code(value: float, dtype: Any, levels: Levels) -> bool:
    """Return whether a float represents several integers, one of which is a category."""
    if abs(value) < 2**24:
        return False
    float_type = np.float32 if dtype.kind == "f" and dtype.itemsize == 4 else np.float64
    codes = (get_match_key(level) for level in levels.values if not isinstance(level, float))
    return abs(value) >= 2 ** (np.finfo(float_type).nmant + 1) and any(
        not isinstance(code, str) and code.is_finite() and float_type(code) == value
        for code in codes
    )


def is_string_dtype(dtype: Any) -> bool:
    """Return whether `dtype` is a pandas extension type that can hold only text."""
    return isinstance(dtype, pd.StringDtype | pd.ArrowDtype) and dtype.type is str


def map_values(values: Any, function: Callable[[Level], float]) -> Floats:
    """Apply `function` once to each distinct value, and return the results with NaN for nulls."""
    indices, distinct = factorize_values(values)
    results = [np.nan if value is None else function(value) for value in distinct]
    return np.asarray(np.array([*results, np.nan], np.float64)[indices])


def factorize_values(values: Any) -> tuple[Any, list[Level | None]]:
    """Return `indices` and built-in `distinct`, such that `[*distinct, None][indices]` is `values`.

    A short input is not deduplicated, and its `indices` is a slice.
    """
    if len(values) > _MAX_UNFACTORIZED_LENGTH:
        try:
            indices, distinct = pd.factorize(values)
            return indices, [to_builtin_value(value) for value in distinct]
        except (TypeError, pa.ArrowNotImplementedError):
            pass  # Nested values are unhashable, which `to_builtin_value` reports below.
    values = getattr(values, "array", values)
    if isinstance(values, pd.Categorical):  # Iterating over one converts all of its categories.
        values = [None if code < 0 else values.categories[code] for code in values.codes.tolist()]
    return slice(-1), [to_builtin_value(value) for value in values]


def get_distinct_values(values: Any) -> list[Level]:
    """Return the distinct non-null values, sorted, with numbers before text."""
    distinct = {value for value in factorize_values(values)[1] if value is not None}
    return sorted(distinct, key=lambda value: (isinstance(value, str), value))


def infer_column(label: str | int, values: Series) -> Column:
    """Return a categorical column for text or the `category` dtype, and otherwise a numeric one."""
    is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
    if values.dtype.kind in "fiub" and not is_categorical:
        return Column(label)
    try:
        distinct = get_distinct_values(values)
    except ValueError as error:
        raise ValueError(f"Column {label!r} {error}") from None
    texts = [value for value in distinct if isinstance(value, str)]
    if not is_categorical and not texts:
        return Column(label)
    if not is_categorical and len(texts) < len(distinct):
        raise ValueError(
            f"Column {label!r} mixes numbers with text such as {format_value(texts[0])}. Replace "
            "the text with a number or a null, or convert the column with astype('category')."
        )
    validate_category_count(label, len(distinct))
    return Column(label, Levels(value for value in distinct if normalize_text(value)))


def validate_category_count(label: str | int, category_count: int) -> None:
    """Raise ValueError if a column has more than `MAX_CATEGORIES` categories."""
    if category_count > MAX_CATEGORIES:
        raise ValueError(
            f"Column {label!r} has {category_count:,} categories, more than the limit of "
            f"{MAX_CATEGORIES:,}. Drop it if it is an identifier, or group its values."
        )
