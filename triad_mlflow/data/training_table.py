"""Reads a whole training file, and infers whether each column is numeric, categorical or an id."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from triad_mlflow.data.columns import Column, Series, get_distinct_values
from triad_mlflow.data.header_detection import LocationFormatter
from triad_mlflow.data.levels import Levels, MissingValues, get_match_key
from triad_mlflow.data.numbers import PERCENT, extract_units, is_number_text, normalize_number_text
from triad_mlflow.data.reading import TableFile, get_text_values
from triad_mlflow.data.schema import find_column
from triad_mlflow.data.text import (
    BOOLEAN_WORDS,
    format_value,
    format_values,
    normalize_spacing,
    normalize_text,
)

_TEXT_DTYPE = pd.StringDtype("pyarrow")
# A Parquet text column with at most this many distinct numbers holds category codes.
_MAX_CODE_COUNT = 20
_MIN_IDENTIFIER_ROWS = 20
# In codes this short, letter case may be significant, as in the ratings Aaa and AAA.
_MAX_CASE_SENSITIVE_LENGTH = 3
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|key|no|nr|number|uuid|rownames|row)$|^index$)|[a-z]I[Dd]$"
)
_MEASURE_NAME = re.compile(r"(?i).(index|score|rank)$")
_DATE_PATTERN = (
    r"^(\d{4}[-/.]\d\d?([-/.]\d\d?)?|\d\d?[-/. ](\d\d?|[a-z]{3,9})[-/. ]\d{2,4}"
    r"|[a-z]{3,9} \d\d?,? \d{4})([ t]\d.*)?$"
)
_ACCOUNTING_PATTERN = r"^\(\p{Sc}?\d[\d., ]*\)$|^\p{Sc} ?-?\d[\d., ]*$|^-?\d[\d., ]*\p{Sc}$"


@dataclass(frozen=True)
class TrainingTable:
    """The typed contents of a training file."""

    X: pd.DataFrame
    other_columns: pd.DataFrame  # The target, and the columns that are needed for evaluation.
    units: dict[str, str]
    identifier_names: list[str] = field(default_factory=list)  # Dropped from `X`.


def read_training_table(
    file: TableFile,
    target: str,
    *,
    drop: Sequence[str] = (),
    categorical: Sequence[str] = (),
    numeric: Sequence[str] = (),
    keep: Sequence[str] = (),
    amounts: Sequence[str] = (),
) -> TrainingTable:
    """Read a file in which every column is a feature, except `target`, `drop` and identifiers.

    Args:
        file: The table to read.
        target: The outcome column.
        drop: Columns that are not features.
        categorical: Features that are categorical, whatever their values look like.
        numeric: Features that are numeric, even if they look like identifiers.
        keep: Columns to return in `other_columns`, even if they are dropped.
        amounts: The columns among `keep` and `target` that must be numeric.
    """
    frame, other_columns = _read_all_rows(file, target, drop, keep)
    categorical = _resolve_names(file, categorical)
    numeric = _resolve_names(file, numeric)
    declared = [*categorical, *numeric]
    conflicts = set(categorical) & set(numeric)
    if invalid := [name for name in declared if name not in frame or name in conflicts]:
        raise ValueError(
            f"--categorical or --numeric names {format_values(invalid)}, which is dropped, is the "
            "target, or is named by both options. Name each feature in at most one of them."
        )
    profiles = _profile_columns(file, frame)
    identifiers = [name for name in profiles if name not in declared and profiles[name].is_id()]
    numeric_profiles = {}
    for name, profile in profiles.items():
        is_typed_text = name not in file.source.untyped_names and frame[name].dtype.type is str
        has_codes = is_typed_text and 0 < profile.distinct_count <= _MAX_CODE_COUNT
        is_excluded = name in categorical or name in identifiers or has_codes
        if name in numeric or (not is_excluded and profile.is_numeric):
            numeric_profiles[name] = profile
    frame = frame.drop(columns=identifiers)
    X, units = _parse_numeric_columns(file, frame, numeric_profiles, file.missing)

    # `NA` is a category, unless the same file uses it for missing numbers.
    null_words = [word for profile in numeric_profiles.values() for word in profile.null_words]
    missing = file.missing | MissingValues.from_markers(null_words)
    for name in X.columns.drop(list(numeric_profiles)):
        is_text = X[name].dtype != "category" and get_text_values(X[name]).null_count < len(X)
        if name in categorical:
            values = _merge_spellings(X[name]) if is_text else X[name]
            X[name] = _to_categorical(file.mask_markers(values))
        elif is_text:
            profiles[name].validate_categories(file.source.format_location)
            X[name] = _merge_spellings(X[name], missing)
        else:
            X[name] = file.mask_markers(X[name])
    other_columns = _parse_other_columns(file, target, other_columns, amounts)
    return TrainingTable(X, other_columns, units, identifiers)


def read_reference_table(
    file: TableFile, target: str, *, drop: Sequence[str], weights: Sequence[str]
) -> TrainingTable:
    """Read the reference rows of an existing model, which decides what is categorical.

    Numeric missing markers are kept as numbers, so that they can be checked against the model.
    """
    frame, other_columns = _read_all_rows(file, target, [*drop, *weights], weights)
    numeric_profiles = {
        name: profile
        for name, profile in _profile_columns(file, frame).items()
        if profile.is_numeric and not profile.has_long_integers
    }
    X, units = _parse_numeric_columns(file, frame, numeric_profiles, file.missing.text_only)
    return TrainingTable(X, _parse_other_columns(file, target, other_columns, weights), units)


class _ColumnProfile:
    """One column's values as text, with the tests that infer its type."""

    def __init__(self, name: str, values: Series, missing: MissingValues) -> None:
        self._name = name
        self._row_numbers = values.index
        self._raw_text = pa.array(values.astype(_TEXT_DTYPE), pa.string())
        self._text = normalize_number_text(self._raw_text, missing.null_words)
        self._is_number = is_number_text(self._text)
        self.is_parsable = pc.all(self._is_number).as_py() is not False

    @property
    def is_numeric(self) -> bool:
        """Whether every value is a number, and none has the leading zeros of a code."""
        return self.is_parsable and not self._compute_match_rate(r"^0\d+$")

    @property
    def has_long_integers(self) -> bool:
        """Whether the values are integers that would lose digits as floats."""
        is_integer = self._compute_match_rate(r"^-?\d+$") == 1
        return is_integer and self._compute_match_rate(r"^-?\d{16}") > 0

    @property
    def is_boolean(self) -> bool:
        distinct = pc.unique(self._raw_text.drop_null()).to_pylist()
        return set(map(normalize_text, distinct)) <= {"", *BOOLEAN_WORDS}

    @property
    def distinct_count(self) -> int:
        return int(pc.count_distinct(self._text).as_py())

    @property
    def null_words(self) -> list[str]:
        """The texts in this column that were read as missing."""
        return list(pc.unique(self._raw_text.filter(self._text.is_null()).drop_null()).to_pylist())

    def detect_unit(self) -> str:
        """Return the percent or currency sign of a numeric column, or an empty string."""
        nonzero = self._text.filter(pc.not_equal(self._text, "0"))
        units = pc.unique(extract_units(nonzero)).to_pylist()
        if PERCENT in units and "" in units:
            raise ValueError(
                f"Column {self._name!r} has numbers with and without {PERCENT}, which may be on "
                "different scales. Use one format for the whole column."
            )
        return str(max(units, default=""))

    def is_id(self) -> bool:
        """Return whether the column identifies rows. Raise ValueError if that is ambiguous."""
        row_count = len(self._text)
        has_id_name = bool(_IDENTIFIER_NAME.search(self._name))
        min_distinct_count = (0.5 if has_id_name else 0.98) * row_count
        if row_count < _MIN_IDENTIFIER_ROWS or self.distinct_count < min_distinct_count:
            return False
        if self._compute_match_rate(r"^\d+$") < 1:
            formatted_rate = self._compute_match_rate(f"{_DATE_PATTERN}|{_ACCOUNTING_PATTERN}")
            return bool(pc.mean(self._is_number).as_py() < 0.5 and formatted_rate < 0.5)
        if _MEASURE_NAME.search(self._name):
            return False

        numbers = np.asarray(pc.cast(self._text.drop_null(), pa.float64()))
        steps = np.diff(numbers)
        is_dense = np.ptp(numbers) < 1.05 * len(numbers)
        is_sequence = is_dense and ((steps > 0).all() or (steps < 0).all())
        if not self.is_numeric or is_sequence or (has_id_name and (is_dense or not np.ptp(steps))):
            return True
        if has_id_name or is_dense:
            raise ValueError(
                f"Column {self._name!r} has a different integer in most rows, so it may be an "
                f"identifier. Exclude it with --drop {self._name!r}, or keep it with --numeric."
            )
        return False

    def validate_categories(self, format_location: LocationFormatter) -> None:
        """Raise ValueError if the text is probably malformed numbers, dates or identifiers."""
        name = self._name
        alternative = f"or declare it with --categorical {name!r}."
        if self._compute_match_rate(_DATE_PATTERN) >= 0.5:
            example = format_value(self._raw_text.filter(self._text.is_valid())[0].as_py())
            raise ValueError(
                f"Column {name!r} contains dates such as {example}. Convert it to a number, "
                f"exclude it with --drop, {alternative}"
            )
        is_amount = pc.match_substring_regex(self._text, _ACCOUNTING_PATTERN)
        if not self.is_parsable and pc.mean(pc.or_(is_amount, self._is_number)).as_py() >= 0.5:
            index = pc.index(self._is_number, False).as_py()
            raise ValueError(
                f"{format_location(self._row_numbers[index])}: column {name!r} is mostly numbers, "
                f"but contains {format_value(self._raw_text[index].as_py())}. Correct the value, "
                f"list it in --missing, {alternative}"
            )
        if self.distinct_count > max(_MIN_IDENTIFIER_ROWS, 0.5 * len(self._text)):
            raise ValueError(
                f"Column {name!r} has {self.distinct_count:,} different texts in "
                f"{len(self._text):,} rows, like an identifier. Exclude it with --drop, "
                f"{alternative}"
            )

    def _compute_match_rate(self, pattern: str) -> float:
        """Return the fraction of the non-null values that match a regular expression."""
        return float(pc.mean(pc.match_substring_regex(self._text, pattern)).as_py() or 0.0)


def _profile_columns(file: TableFile, frame: pd.DataFrame) -> dict[str, _ColumnProfile]:
    """Profile each column, except those that the file types as categories, dates or lists."""
    return {
        name: _ColumnProfile(name, frame[name], file.missing)
        for name, dtype in zip(frame.columns, frame.dtypes, strict=True)
        if dtype != "category" and dtype.kind != "M" and dtype.type is not list
    }


def _resolve_names(file: TableFile, names: Sequence[str]) -> list[str]:
    """Return `names` as the file spells them."""
    return [file.names[find_column(name, file.names)] for name in names]


def _read_all_rows(
    file: TableFile, target: str, drop: Sequence[str], keep: Sequence[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the candidate features, and the `target` and `keep` columns under those names."""
    other_names = dict(zip([target, *keep], _resolve_names(file, [target, *keep]), strict=True))
    excluded = _resolve_names(file, [target, *drop])
    feature_names = [name for name in file.names if name not in excluded]
    batches = list(file.iter_batches(feature_names, list(other_names.values())))
    frame = pd.concat(batches)
    if not len(frame):
        raise ValueError("The file has no rows below its header.")
    # Concatenation loses the dtype if the batches have different categories.
    frame = frame.astype(dict.fromkeys(batches[0].select_dtypes("category"), "category"))
    other_columns = frame[list(other_names.values())].set_axis(list(other_names), axis=1)
    return frame[feature_names], other_columns


def _parse_numeric_columns(
    file: TableFile,
    frame: pd.DataFrame,
    profiles: dict[str, _ColumnProfile],
    missing: MissingValues,
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return `frame` with the profiled columns parsed as numbers, and their units."""
    units = {name: profile.detect_unit() for name, profile in profiles.items()}
    columns = {name: Column(name, missing=missing, unit=unit) for name, unit in units.items()}
    data: dict[Any, Any] = dict(frame.items()) | file.parse_numbers(frame, columns)
    return pd.DataFrame(data, frame.index), units


def _parse_other_columns(
    file: TableFile, target: str, frame: pd.DataFrame, amounts: Sequence[str]
) -> pd.DataFrame:
    """Parse `amounts` as numbers, and the target as numbers, booleans or text labels."""
    profile = _ColumnProfile(target, frame[target], file.missing)
    numeric_names = (
        [*amounts, target] if profile.is_parsable and not profile.is_boolean else amounts
    )
    columns = {name: Column(name, missing=file.missing) for name in numeric_names}
    labels = {name: file.mask_markers(frame[name]) for name in frame.columns if name not in columns}
    result = pd.DataFrame(labels | file.parse_numbers(frame, columns), frame.index)
    if target not in columns:
        result[target] = _normalize_labels(result[target])
    elif target not in amounts and (result[target] % 1 == 0).all():
        result[target] = result[target].astype(np.int64)
    return result


def _merge_spellings(values: Series, missing: MissingValues | None = None) -> Series:
    """Replace the texts that serving reads as one category with their most frequent spelling.

    Without `missing`, only differences of spacing are merged, and no word becomes null.
    """
    text = values.astype(_TEXT_DTYPE)
    counts = text.value_counts()
    spelling_by_key: dict[object, str] = {}
    replacements: dict[str, str | None] = {}
    for value in sorted(counts.index, key=lambda value: (-counts[value], value)):
        spelling = normalize_spacing(value)
        key = spelling if missing is None else get_match_key(spelling)
        preferred = spelling_by_key.setdefault(key, spelling)
        is_code = len(spelling) <= _MAX_CASE_SENSITIVE_LENGTH or Levels([spelling]).is_numeric
        if preferred != spelling and is_code:
            raise ValueError(
                f"Column {values.name!r} contains {format_values([preferred, spelling])}, which "
                "may or may not be one category. Use one spelling, or keep both with "
                f"--categorical {values.name!r}."
            )
        is_null = not spelling or (missing is not None and missing.is_marker(spelling))
        replacements[value] = None if is_null else preferred
    return text.astype(object).map(replacements).astype(_TEXT_DTYPE)


def _to_categorical(values: Series) -> Series:
    """Return a `category` column with integer codes as integers, whatever the file format."""
    distinct = get_distinct_values(values)
    if all(re.fullmatch(r"-?(0|[1-9]\d{0,17})(\.0*)?", str(value)) for value in distinct):
        codes = {value: int(str(value).partition(".")[0]) for value in distinct}
        integers = pd.array([codes.get(value) for value in values.astype(object)], "Int64")
        values = pd.Series(integers, values.index)
    return values.astype("category")


def _normalize_labels(values: Series) -> Series:
    """Give each class its most frequent spelling, and convert "true" and "false" to booleans."""
    text = values.astype(_TEXT_DTYPE).str.strip()
    labels = {normalize_text(value): value for value in reversed(text.value_counts().index)}
    labels.pop("", None)
    if set(labels) <= set(BOOLEAN_WORDS):
        labels = {word: bool(BOOLEAN_WORDS[word]) for word in labels}
    replacements = {value: labels.get(normalize_text(value)) for value in text.dropna().unique()}
    return text.astype(object).map(replacements)
