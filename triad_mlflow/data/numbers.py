"""Parses numbers that are written as text, in files, frames and request bodies."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from triad_mlflow.core.arrays import Floats
from triad_mlflow.data.text import BOOLEAN_WORDS, InvalidValueError, format_value

PERCENT = "%"
_CURRENCIES = "$£€¥₹₩₽₺₪₱₦"
_TRIAL_SIZE = 500
_GROUPING_MARK = {".": ",", ",": "."}  # By decimal mark.
_GROUPING_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"


def _build_number_pattern(decimal_mark: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{_GROUPING_MARK[decimal_mark]}{_GROUPING_SPACES}]\d{{3}})+"
    digits = rf"(?:(?:{grouped}|\d+)(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+)"
    currency = f"[{_CURRENCIES}]"
    suffix = rf"(?:e[+-]?\d+|\pZ?{PERCENT}|\pZ?{currency})?"
    prefix = rf"(?:[+-]?{currency}\pZ?|{currency}\pZ?[+-])"
    return f"^(?:[+-]?{digits}{suffix}|{prefix}{digits}|[+-]?inf(?:inity)?)$"


def normalize_number_text(values: pa.Array, null_words: Iterable[str] = ()) -> pa.Array:
    """Return trimmed lower-case text, with booleans as digits and `null_words` as null."""
    text = pc.utf8_lower(pc.utf8_trim_whitespace(values))
    is_null = pc.is_in(text, pa.array(null_words, text.type))
    text = pc.if_else(is_null, pa.scalar(None, text.type), text)
    for word, number in BOOLEAN_WORDS.items():
        text = pc.if_else(pc.equal(text, word), str(number), text)
    return pc.replace_substring(text, "\N{MINUS SIGN}", "-")


def is_number_text(text: pa.Array) -> pa.Array:
    """Return whether each normalized text is a number under either decimal mark."""
    patterns = map(_build_number_pattern, _GROUPING_MARK)
    return pc.or_(*(pc.match_substring_regex(text, pattern) for pattern in patterns))


def extract_units(text: pa.Array) -> pa.Array:
    """Return the percent or currency sign of each number, or an empty string."""
    return pc.replace_substring_regex(text, f"[^{PERCENT}{_CURRENCIES}]+", "")


class NumberParser:
    """Parses the numbers of one source, which has one decimal mark, specified or detected.

    Until the mark is known, a number that the two marks read differently is rejected. With
    `prefers_point`, as in a comma-separated file, 1.234 is not considered ambiguous.
    """

    def __init__(self, decimal_mark: str | None = None, *, prefers_point: bool = True) -> None:
        self._mark = decimal_mark
        self._is_mark_specified = decimal_mark is not None
        self._prefers_point = prefers_point
        self._deciding_value = ""
        self._column_currencies: dict[str, str] = {}

    def detect_decimal_mark(self, columns: Iterable[pa.Array]) -> None:
        """Set an unknown decimal mark from the first value that only one mark can read."""
        if self._mark:
            return
        for values in columns:
            text = normalize_number_text(values.filter(_has_mark(values)))
            for mark, other in _GROUPING_MARK.items():
                is_decisive = pc.and_not(self._is_valid(text, mark), self._is_valid(text, other))
                if len(decisive := text.filter(is_decisive)):
                    self._mark = mark
                    self._deciding_value = decisive[0].as_py()
                    return

    def parse_values(
        self, values: pa.Array, null_words: Iterable[str], column_name: str = "", unit: str = ""
    ) -> Floats:
        """Return floats for Arrow text, with NaN for nulls and `null_words`.

        "13.5%" is 13.5, and is accepted only if the column's `unit` is percent.
        """
        if (numbers := self._cast_plain_numbers(values)) is not None:
            return numbers
        text = normalize_number_text(values, null_words)
        if (numbers := self._cast_plain_numbers(text)) is not None:
            return numbers
        mark = self._mark or "."
        is_valid = self._is_valid(text, mark)
        if not self._mark:
            is_valid = pc.and_not(is_valid, pc.and_(_has_mark(text), self._is_valid(text, ",")))
        if not self._is_mark_specified:  # An amount such as €94.000 is probably in thousands.
            is_amount = pc.match_substring_regex(text, f"[{_CURRENCIES}]")
            is_grouped = pc.match_substring_regex(text, rf"^\D*[1-9]\d?\d?[{mark}]\d{{3}}\D*$")
            is_valid = pc.and_not(is_valid, pc.and_(is_amount, is_grouped))
        if (index := pc.index(is_valid, False).as_py()) >= 0:
            raise self._create_error(values[index].as_py(), text.slice(index, 1))
        self._validate_units(values, text, column_name, unit)
        ignored = rf"[{_GROUPING_MARK[mark]}{_GROUPING_SPACES}{PERCENT}{_CURRENCIES}\pZ]"
        digits = pc.replace_substring(pc.replace_substring_regex(text, ignored, ""), mark, ".")
        return np.asarray(pc.cast(digits, pa.float64()))

    def _cast_plain_numbers(self, values: pa.Array) -> Floats | None:
        """Parse with Arrow's much faster cast, or return None if that is not sufficient."""
        is_point_decimal = self._mark == "." if self._mark else self._prefers_point
        # A failing cast is slow, so a prefix is tried first.
        parts = [values.slice(0, _TRIAL_SIZE), values] if len(values) > _TRIAL_SIZE else [values]
        with suppress(pa.ArrowInvalid):
            for part in parts:
                if not is_point_decimal and pc.any(pc.match_substring(part, ".")).as_py():
                    return None
                digits = pc.replace_substring(part, ",", ".") if self._mark == "," else part
                numbers = np.asarray(pc.cast(digits, pa.float64()))
            if np.isfinite(numbers).sum() == len(values) - values.null_count:
                return numbers
        return None

    def _is_valid(self, text: pa.Array, decimal_mark: str) -> pa.Array:
        """Return whether each text is plausibly a number under `decimal_mark`."""
        is_valid = pc.match_substring_regex(text, _build_number_pattern(decimal_mark))
        if decimal_mark == "." or self._is_mark_specified:
            return is_valid
        implausible = r"^[+-]?[$£].*,\d{3}$"  # $9,500 never means nine and a half dollars.
        if self._prefers_point:
            implausible += rf"|^[^,.{_CURRENCIES}]*\.[^,.{_CURRENCIES}]*$"
        return pc.and_not(is_valid, pc.match_substring_regex(text, implausible))

    def _validate_units(
        self, values: pa.Array, text: pa.Array, column_name: str, training_unit: str
    ) -> None:
        if not pc.any(pc.match_substring_regex(text, f"[{PERCENT}{_CURRENCIES}]")).as_py():
            return
        units = extract_units(text)
        for unit in filter(None, pc.unique(units).to_pylist()):
            value = values[pc.index(units, unit).as_py()].as_py()
            if unit == PERCENT and not training_unit:
                raise InvalidValueError(
                    value,
                    f"contains the percentage {format_value(value)}, but the model does not "
                    "record whether its training data wrote 25% as 25 or as 0.25. Send a plain "
                    "number on the training data's scale.",
                )
            expected = training_unit or self._column_currencies.setdefault(column_name, unit)
            if unit != expected:
                raise InvalidValueError(
                    value,
                    f"has the unit {expected} but contains {format_value(value)}. Convert the "
                    f"value to {expected}.",
                )

    def _create_error(self, value: str, text: pa.Array) -> InvalidValueError:
        """Return the error for a value that cannot be parsed as a number."""
        if not is_number_text(text)[0].as_py():
            message = (
                f"is numeric but contains the text {format_value(value)}. Send a plain number, or "
                "null for a missing value. On the command line, declare a marker with --missing."
            )
        elif self._mark:
            source = f" (detected from {self._deciding_value!r})" if self._deciding_value else ""
            message = (
                f"is numeric with the decimal mark {self._mark!r}{source} but contains "
                f"{format_value(value)}. Use one number format throughout, or set --decimal."
            )
        else:
            message = (
                f"is numeric but contains {format_value(value)}, which is ambiguous because the "
                "decimal mark is unknown. Send a plain number or, for a file, set --decimal."
            )
        return InvalidValueError(value, message)


def parse_number(text: str) -> float | None:
    """Return the number that `text` represents, or None if it is invalid or ambiguous."""
    values = pa.array([text])
    parser = NumberParser()
    parser.detect_decimal_mark([values])
    try:
        return float(parser.parse_values(values, ())[0])
    except InvalidValueError:
        return None


def _has_mark(values: pa.Array) -> pa.Array:
    return pc.or_(pc.match_substring(values, "."), pc.match_substring(values, ","))
