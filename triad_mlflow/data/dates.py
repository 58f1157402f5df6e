"""Parses dates in the formats that people and databases write, without guessing the field order."""

import re
from datetime import date, timedelta
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from triad_mlflow.core.arrays import Bools, Floats, Ints
from triad_mlflow.data.columns import Series
from triad_mlflow.data.text import InvalidValueError, format_value, normalize_text

DATE_ORDERS = ("dmy", "mdy", "ymd")
INVALID_DAY = -1
EPOCH = date(1970, 1, 1)
MINUTES_PER_DAY = 24 * 60

_MONTH_NAMES = (
    "january", "february", "march", "april", "may", "june", "july", "august", "september",
    "october", "november", "december",
)  # fmt: skip
# Systems write 1900, 1970 or 9999 for "no date".
_MIN_YEAR = 1971
_MAX_YEAR = 2099
_EXCEL_EPOCH = date(1899, 12, 30)
_EXCEL_SERIAL_RANGE = range(36_526, 73_051)  # 2000 to 2099
_TIME_PATTERN = (
    r"(?i)(?:T|,? +(?:at )?|:)(?P<hour>\d\d?):(?P<minute>\d\d)(?::\d\d(?:[.,]\d+)?)?"
    r"(?: ?(?P<half>[ap])m)?(?: ?(?P<zone>z|[a-z]{3,4}))?"
    r"(?: ?(?P<sign>[+-])(?P<offset_hour>\d\d):?(?P<offset_minute>\d*))?"
)
# Times without colons, and their rewriting: ISO 8601's basic format, then Oracle's and Db2's.
_TIME_REWRITES = (
    (r"^(\d{8})T?(\d\d)(\d\d)(\d\d)($|\D)", r"\1T\2:\3:\4\5"),
    (r"^(\d{8})T?(\d\d)(\d\d)($|[Z+-])", r"\1T\2:\3\4"),
    (r"(\d)[ T-](\d\d?)\.(\d\d)\.(\d\d)($|\D)", r"\1T\2:\3:\4\5"),
)
_UNIX_TIME_PATTERN = r"^\s*(?P<seconds>1\d{9})(?:\d{3})?(?:\.\d*)?\s*$"
_UTC_NAMES = ("Z", "UTC", "GMT")
_IGNORED_WORDS = re.compile(
    r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b|(?<=\d)(st|nd|rd|th)\b|\bof\b"
)
# The field order of each unambiguous layout: Y is a 4-digit year, n a short number and w a word.
_ORDER_BY_LAYOUT = {
    "Ynn": "ymd", "Ywn": "ymd", "nwY": "dmy", "wnY": "mdy", "wnn": "mdy",
    "Yn": "ym", "Yw": "ym", "nY": "my", "wY": "my",
}  # fmt: skip


class ParsedDate(NamedTuple):
    """The possible readings of a date such as 03/04/26."""

    days: tuple[int, ...]  # Since 1970 under each of `DATE_ORDERS`, or `INVALID_DAY`.
    unit: str = "day"  # Or "week", "month" or "quarter", which is represented by its first day.


class DateValues(NamedTuple):
    """A column of dates or timestamps, split into the date and the time."""

    indices: Ints  # Per row, into `texts`.
    texts: list[str]  # The distinct dates as written, without their times.
    # Per row, the minutes from 00:00 UTC on that date. NaN where no UTC offset is known.
    utc_minutes: Floats
    zone_names: set[str]  # Abbreviations such as EST, which do not determine an offset.


def split_dates(values: Series) -> DateValues:
    """Split a column of text, numbers or typed timestamps into dates and UTC times."""
    if values.dtype.kind == "M":
        return _split_typed_dates(pa.array(values))
    if values.dtype == pd.PeriodDtype("W-SUN"):
        values = values.dt.start_time.dt.strftime("%G-W%V")
    indices, distinct = pd.factorize(values, use_na_sentinel=False)
    text = pa.array(pd.Series(distinct).astype(pd.StringDtype("pyarrow")).fillna(""))
    text = _format_unix_times(text.cast(pa.string()))
    for pattern, replacement in _TIME_REWRITES:
        text = pc.replace_substring_regex(text, pattern, replacement)
    utc_minutes, zone_names = _parse_times(pc.extract_regex(text, _TIME_PATTERN))
    date_indices, texts = _factorize_dates(pc.replace_substring_regex(text, _TIME_PATTERN, ""))
    return DateValues(date_indices[indices], texts, utc_minutes[indices], zone_names)


def _split_typed_dates(timestamps: pa.Array) -> DateValues:
    has_zone = pa.types.is_timestamp(timestamps.type) and timestamps.type.tz is not None
    local_times = pc.local_timestamp(timestamps) if has_zone else timestamps
    days = pc.cast(local_times, pa.date32(), safe=False)
    utc_minutes = np.full(len(days), np.nan)
    if has_zone:
        instants = pc.cast(timestamps, pa.timestamp("s"), safe=False)
        minutes = pc.minutes_between(pc.cast(days, pa.timestamp("s")), instants)
        utc_minutes = np.asarray(minutes.cast(pa.float64()))
    return DateValues(*_factorize_dates(days), utc_minutes, set())


def _factorize_dates(dates: pa.Array) -> tuple[Ints, list[str]]:
    distinct = pc.unique(dates)
    texts = distinct.cast(pa.string()).fill_null("").to_pylist()
    return np.asarray(pc.index_in(dates, distinct), np.int64), texts


def _format_unix_times(text: pa.Array) -> pa.Array:
    """Rewrite seconds or milliseconds since 1970 as timestamps in UTC."""
    matches = pc.extract_regex(text, _UNIX_TIME_PATTERN)
    seconds = pc.struct_field(matches, "seconds").cast(pa.int64())
    return pc.coalesce(seconds.cast(pa.timestamp("s", "UTC")).cast(pa.string()), text)


def _parse_times(matches: pa.Array) -> tuple[Floats, set[str]]:
    """Return `utc_minutes` and `zone_names` of `DateValues`, from matches of `_TIME_PATTERN`."""

    def get_text(group: str) -> pa.Array:
        return pc.utf8_upper(pc.struct_field(matches, group)).fill_null("")

    def is_one_of(group: str, *values: str) -> Bools:
        return np.asarray(pc.is_in(get_text(group), pa.array(values)))

    def get_number(group: str) -> Floats:
        return np.asarray(pc.utf8_lpad(get_text(group), 1, "0").cast(pa.float64()))

    hour = get_number("hour")
    hour = np.where(is_one_of("half", ""), hour, hour % 12 + 12 * is_one_of("half", "P"))
    offset = 60 * get_number("offset_hour") + get_number("offset_minute")
    minutes = 60 * hour + get_number("minute") - np.where(is_one_of("sign", "-"), -offset, offset)
    has_offset = ~is_one_of("sign", "") | is_one_of("zone", *_UTC_NAMES)
    zone_names = set(pc.unique(get_text("zone").filter(~has_offset)).to_pylist()) - {""}
    return np.where(has_offset, minutes, np.nan), zone_names


@lru_cache(maxsize=1 << 14)
def parse_date(text: str) -> ParsedDate:
    """Parse a date, week, month or quarter. Raise InvalidValueError if no reading is valid."""
    normalized = _IGNORED_WORDS.sub("", normalize_text(text))
    if not normalized:
        raise InvalidValueError(text, "has no date in some rows. Fill it in, or remove those rows.")
    result = _parse_digits(normalized) or _parse_iso_week(normalized) or _parse_fields(normalized)
    if result is None or max(result.days) == INVALID_DAY:
        raise InvalidValueError(
            text,
            f"contains {format_value(text)}, which is not a recognized date between {_MIN_YEAR} "
            f"and {_MAX_YEAR}. Write dates like 2026-03-31, 31/03/2026 or 31 Mar 2026.",
        )
    return result


def _parse_digits(text: str) -> ParsedDate | None:
    """Parse 20260331, 202603, or a spreadsheet's serial day number."""
    if not (match := re.fullmatch(r"(\d+)(\.\d*)?", text)):
        return None
    digits = match[1]
    is_integer = not (match[2] or "").strip(".0")
    if len(digits) in (6, 8) and is_integer:
        unit = "month" if len(digits) == 6 else "day"
        return _create_unambiguous(int(digits[:4]), int(digits[4:6]), int(digits[6:] or 1), unit)
    if len(digits) != 5 or int(digits) not in _EXCEL_SERIAL_RANGE:
        return None
    day = _EXCEL_EPOCH + timedelta(int(digits))
    return _create_unambiguous(day.year, day.month, day.day)


def _parse_iso_week(text: str) -> ParsedDate | None:
    """Parse a week such as 2026-W14, or one of its days, such as 2026-W14-2."""
    if not (match := re.fullmatch(r"(\d{4})[- ]?w(\d\d?)(?:-?([1-7]))?", text)):
        return None
    try:
        day = date.fromisocalendar(int(match[1]), int(match[2]), int(match[3] or 1))
    except ValueError:
        return None
    return _create_unambiguous(day.year, day.month, day.day, "day" if match[3] else "week")


def _parse_fields(text: str) -> ParsedDate | None:
    """Parse a date whose fields are separated, such as 31/03/26, Mar 2026 or 2026-Q1."""
    if re.fullmatch(r"\d{4}[.,]1", text):  # A spreadsheet turns 2026.10 into 2026.1.
        raise InvalidValueError(
            text,
            f"contains {format_value(text)}, which may be January or October. Write 2026-01 or "
            "2026-10.",
        )
    fields = re.findall(r"\d+|[^\W\d_]+", text)
    layout = "".join(
        {1: "n", 2: "n", 4: "Y"}.get(len(field), "?") if field.isdecimal() else "w"
        for field in fields
    )
    values = [int(field) if field.isdecimal() else _parse_month_name(field) for field in fields]
    if "w" in layout and fields[layout.index("w")] == "q":
        if layout not in ("Ywn", "wnY"):
            return None
        first_month = 3 * values[layout.index("n")] - 2
        return _create_unambiguous(values[layout.index("Y")], first_month, 1, "quarter")

    def get_day_number(order: str) -> int:
        year = values[order.index("y")]
        if len(fields[order.index("y")]) != (4 if "Y" in layout else 2):
            return INVALID_DAY
        if "Y" not in layout:
            year += 1900 if year >= 70 else 2000
        day = values[order.index("d")] if "d" in order else 1
        return _to_day_number(year, values[order.index("m")], day)

    is_spreadsheet_month = layout == "wn" and re.search("[-']", text)  # Such as Mar-26.
    if order := "my" if is_spreadsheet_month else _ORDER_BY_LAYOUT.get(layout):
        unit = "day" if "d" in order else "month"
        return ParsedDate((get_day_number(order),) * len(DATE_ORDERS), unit)
    if layout == "nwn":  # Either number may be the year.
        return ParsedDate(tuple(map(get_day_number, ("dmy", "dmy", "ymd"))))
    return ParsedDate(tuple(map(get_day_number, DATE_ORDERS))) if layout in ("nnY", "nnn") else None


def _parse_month_name(word: str) -> int:
    """Return the month that starts with these three or more letters, or 0."""
    months = (number for number, name in enumerate(_MONTH_NAMES, 1) if name.startswith(word))
    return next(months, 0) if len(word) > 2 else 0


def _create_unambiguous(year: int, month: int, day: int, unit: str = "day") -> ParsedDate:
    return ParsedDate((_to_day_number(year, month, day),) * len(DATE_ORDERS), unit)


def _to_day_number(year: int, month: int, day: int) -> int:
    try:
        day_number = (date(year, month, day) - EPOCH).days
    except ValueError:
        return INVALID_DAY
    return day_number if _MIN_YEAR <= year <= _MAX_YEAR else INVALID_DAY


def format_day(day_number: int) -> str:
    """Return a number of days since 1970 as an ISO 8601 date."""
    return str(np.datetime64(day_number, "D"))
