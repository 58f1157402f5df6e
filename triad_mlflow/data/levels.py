"""Matches a value, regardless of its type and spelling, to a category or a missing marker."""

import math
import numbers
import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Floats
from triad_mlflow.data.numbers import parse_number
from triad_mlflow.data.text import BOOLEAN_WORDS, InvalidValueError, format_value, normalize_text

Level: TypeAlias = str | int | float | bool

# A plain numeral, with an exponent short enough for Decimal.
NUMERAL_PATTERN = r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,8})?|[iI]nf(?:inity)?)"
_is_numeral = re.compile(NUMERAL_PATTERN).fullmatch
# What `pandas.read_csv` reads as missing, since most models' training data was read that way.
_DEFAULT_NULL_WORDS = frozenset(
    {"", "na", "n/a", "#na", "#n/a", "#n/a n/a", "<na>", "nan", "-nan", "null", "none"}
    | {"1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"}
)


class MissingKey:
    """The placeholder for a key that one record of a batch lacks and others have."""


def to_builtin_value(value: Any) -> Level | None:
    """Return a scalar as a built-in type, or None if it is null. Reject dates and containers."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    if value is MissingKey:
        raise ValueError(
            "is absent from some records. Include it in every record, as null if it is unknown."
        )
    if isinstance(value, str | pd.Interval):
        return str(value)
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, np.timedelta64):
        return int(value)
    if isinstance(value, float | np.floating | Decimal):
        return None if math.isnan(value) else float(value)
    raise InvalidValueError(
        value,
        f"contains {format_value(value)} of type {type(value).__name__}. Only numbers, text, "
        "booleans and nulls are supported. Convert a date to a number, such as an age in days, "
        "and flatten nested values.",
    )


def get_match_key(value: Level) -> str | Decimal:
    """Return a key that is equal for 5, 5.0, "5" and "005", and for "Rent" and " rent"."""
    if not isinstance(value, str):
        return Decimal(repr(value * 1))  # Multiplying turns a bool into an int.
    text = normalize_text(value).removesuffix(".")
    if text in BOOLEAN_WORDS:
        return Decimal(BOOLEAN_WORDS[text])
    # Long codes that differ in their last digits would be equal as floats.
    return Decimal(text) if _is_numeral(text) else text


class Levels:
    """An ordered set of categories."""

    def __init__(self, values: Iterable[Level]) -> None:
        self.values = tuple(values)
        self._index_by_value = {value: index for index, value in enumerate(self.values)}
        self._indices_by_key: dict[str | Decimal, list[int]] = {}
        for index, value in enumerate(self.values):
            self._indices_by_key.setdefault(get_match_key(value), []).append(index)

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def is_text(self) -> bool:
        """Whether there are categories, and none of them can be read as a number."""
        return bool(self.values) and all(isinstance(key, str) for key in self._indices_by_key)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether every category can be read as a number."""
        return not any(isinstance(key, str) for key in self._indices_by_key)

    def has_match(self, value: Level) -> bool:
        """Return whether `value` matches any category."""
        return get_match_key(value) in self._indices_by_key

    def find_index(self, value: Level) -> int | None:
        """Return the index of the category that `value` matches, or None. Raise if ambiguous."""
        if value in self._index_by_value:
            return self._index_by_value[value]
        indices = self._indices_by_key.get(get_match_key(value), [])
        if len(indices) > 1:
            options = " or ".join(format_value(self.values[index]) for index in indices)
            raise InvalidValueError(
                value,
                f"contains {format_value(value)}, which could mean the category {options}. Send "
                "one of them exactly.",
            )
        return indices[0] if indices else None


@dataclass(frozen=True)
class MissingValues:
    """The default null words and the user's `markers`. A category of that name takes priority."""

    markers: frozenset[str] = frozenset()

    @classmethod
    def from_markers(cls, markers: Iterable[object]) -> Self:
        """Normalize one marker, or an iterable of them."""
        markers = [markers] if isinstance(markers, str) else markers
        return cls(frozenset(map(normalize_text, markers)))

    def __or__(self, other: "MissingValues") -> "MissingValues":
        return MissingValues(self.markers | other.markers)

    @cached_property
    def null_words(self) -> frozenset[str]:
        """Every normalized text that means a missing value."""
        return _DEFAULT_NULL_WORDS | self.markers

    @cached_property
    def numeric_markers(self) -> dict[str, float]:
        """The markers that are numbers, which are missing in any notation."""
        parsed = {marker: parse_number(marker) for marker in sorted(self.markers)}
        return {marker: number for marker, number in parsed.items() if number is not None}

    @property
    def text_only(self) -> "MissingValues":
        """A copy without the numeric markers."""
        return MissingValues(self.markers.difference(self.numeric_markers))

    def is_marker(self, value: Level) -> bool:
        """Return whether `value` is one of the user's markers."""
        return self._marker_levels.has_match(value)

    def is_missing(self, value: Level) -> bool:
        """Return whether `value` is a default null word or one of the user's markers."""
        return normalize_text(value) in _DEFAULT_NULL_WORDS or self.is_marker(value)

    def mask_numeric_markers(self, values: Floats) -> Floats:
        """Return `values` with NaN in place of the numeric markers."""
        if not self.numeric_markers:
            return values
        return np.where(np.isin(values, list(self.numeric_markers.values())), np.nan, values)

    @cached_property
    def _marker_levels(self) -> Levels:
        return Levels([*self.markers, *self.numeric_markers.values()])
