"""Assigning rows to periods, in one pass, before the order of day and month is known.

Each date is parsed under every order in `ORDERS`. The order is resolved once all rows are read.
"""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from triad_mlflow.core.arrays import Bools, Floats, Ints
from triad_mlflow.core.validation import validate_choice
from triad_mlflow.data.dates import (
    DATE_ORDERS,
    EPOCH,
    INVALID_DAY,
    MINUTES_PER_DAY,
    DateValues,
    format_day,
    parse_date,
    split_dates,
)
from triad_mlflow.data.text import InvalidValueError, format_value, format_values
from triad_mlflow.evaluation.accumulator import Accumulator
from triad_mlflow.monitoring.summary_types import PeriodResult

_FREQUENCIES = {"day": "D", "week": "W-SUN", "month": "M", "quarter": "Q"}
# By the unit that a value names, the units that contain it. A week can span two months.
_CONTAINING_UNITS = {
    "day": tuple(_FREQUENCIES),
    "week": ("week",),
    "month": ("month", "quarter"),
    "quarter": ("quarter",),
}
_DAYS_PER_MONTH = 365.25 / 12
_MAX_PERIOD_COUNT = 1500
_MAX_SPAN_YEARS = 20
_MAX_SPAN_DAYS = 366 * _MAX_SPAN_YEARS
_OFFSET_STEP_MINUTES = 15  # Every UTC offset in use is a multiple of this.
_STEPS_PER_DATE = 1000
_NO_OFFSET_STEP = -_STEPS_PER_DATE // 2
_TIMEZONE_HINT = "Name the time zone of the periods with --timezone, or timezone in Python."

PeriodKey = tuple[int | None, ...]
"""A period's number under each date order, or None where that order is ruled out."""


@dataclass(frozen=True)
class DaySpan:
    """The first and the last day of some rows, in days since 1970. `+` gives their union."""

    first: int
    last: int

    def __add__(self, other: "DaySpan") -> "DaySpan":
        return DaySpan(min(self.first, other.first), max(self.last, other.last))


class _Example(str):
    """A value to quote in an error. `+` keeps the smaller, so the row order does not matter."""

    def __add__(self, other: str) -> "_Example":
        return _Example(min(self, other))


@dataclass(frozen=True)
class DateAccumulator(Accumulator):
    """The dates that were read, and example values for each kind of ambiguity."""

    spans: dict[PeriodKey, list[DaySpan | None]]  # Under each date order.
    invalid_examples: dict[str, _Example]  # By the date order that they rule out.
    ambiguous_example: _Example | None  # Its day depends on the date order.
    utc_example: _Example | None  # It has a UTC offset, and no time zone was provided.
    zone_dependent_examples: dict[str, _Example]  # By date order: it is in another period in UTC.

    @property
    def has_assumed_utc(self) -> bool:
        """Whether timestamps were assigned to periods in UTC for lack of a time zone."""
        return self.utc_example is not None

    def find_valid_orders(self) -> list[int]:
        """Return the indices in `ORDERS` under which all dates are valid and plausibly close."""
        indices = []
        for index in range(len(DATE_ORDERS)):
            if all(key[index] is not None for key in self.spans):
                span = self.get_span(index)
                if span.last - span.first <= _MAX_SPAN_DAYS:
                    indices.append(index)
        return indices

    def get_span(self, order_index: int) -> DaySpan:
        """Return the first and the last day of all rows under a valid date order."""
        return reduce(add, filter(None, (spans[order_index] for spans in self.spans.values())))

    def has_future_date(self, order_index: int) -> bool:
        """Return whether any date is after tomorrow, which it can be in the data's time zone."""
        return self.get_span(order_index).last > get_today() + 1


def get_today() -> int:
    """Return today's date in UTC, in days since 1970."""
    return (datetime.now(UTC).date() - EPOCH).days


@dataclass(frozen=True)
class Calendar:
    """The time column, the length of a period, and how to interpret the dates."""

    column: str
    unit: str = "month"
    date_order: str | None = None
    timezone: str | None = None

    def __post_init__(self) -> None:
        validate_choice("period", self.unit, tuple(_FREQUENCIES))
        if self.date_order is not None:
            validate_choice("date_order", self.date_order, DATE_ORDERS)
        if self.timezone is not None:
            _validate_timezone(self.timezone)

    def assign_periods(
        self, values: "pd.Series[Any]"
    ) -> tuple[Ints, list[PeriodKey], DateAccumulator]:
        """Return each row's index into a list of period keys, that list, and the dates read."""
        dates = split_dates(values)
        self._validate_zone_names(dates.zone_names)
        group_indices, text_list, utc_minutes = _group_by_time(dates)
        texts = np.array(text_list, object)
        days = np.array([self._parse_days(text) for text in texts]).T  # (orders, groups)

        utc_example = None
        zone_dependent_examples = {}
        if not np.isnan(utc_minutes).all():
            written_days = days
            days = _convert_days(written_days, utc_minutes, self.timezone or "UTC")
            if self.timezone is None:
                utc_example = _Example(min(texts))
                has_moved = self._to_period_numbers(written_days) != self._to_period_numbers(days)
                zone_dependent_examples = _select_examples(texts, has_moved)

        invalid_examples = _select_examples(texts, days == INVALID_DAY)
        is_valid = np.array(
            [
                order not in invalid_examples and self.date_order in (None, order)
                for order in DATE_ORDERS
            ]
        )
        is_valid &= np.ptp(days, axis=1) <= _MAX_SPAN_DAYS
        if not is_valid.any():
            raise self._build_order_error(invalid_examples)
        is_ambiguous = np.ptp(days[is_valid], axis=0) > 0

        numbers = np.where(is_valid[:, None], self._to_period_numbers(days), INVALID_DAY)
        distinct_numbers, key_indices = np.unique(numbers, axis=1, return_inverse=True)
        spans: dict[PeriodKey, list[DaySpan | None]] = {}
        for index, key_numbers in enumerate(distinct_numbers.T.tolist()):
            key = tuple(None if number == INVALID_DAY else number for number in key_numbers)
            spans[key] = [
                None if number is None else DaySpan(int(key_days.min()), int(key_days.max()))
                for number, key_days in zip(key, days[:, key_indices == index], strict=True)
            ]
        accumulator = DateAccumulator(
            spans=spans,
            invalid_examples=invalid_examples,
            ambiguous_example=_Example(min(texts[is_ambiguous])) if is_ambiguous.any() else None,
            utc_example=utc_example,
            zone_dependent_examples=zone_dependent_examples,
        )
        return key_indices[group_indices], list(spans), accumulator

    def resolve_order(self, dates: DateAccumulator) -> int:
        """Return the index in `ORDERS` that fits all dates. Raise ValueError if it is unclear."""
        indices = dates.find_valid_orders()
        if not indices:
            raise self._build_order_error(dates.invalid_examples)
        # 31-Mar-26 is not in 2031. Day and month are never swapped to avoid a future date.
        if (
            len(indices) > 1
            and DATE_ORDERS[indices[-1]] == "ymd"
            and dates.has_future_date(indices[-1])
        ):
            indices.pop()
        if any(len({key[index] for index in indices}) > 1 for key in dates.spans):
            example = str(dates.ambiguous_example)
            days = parse_date(example).days
            meanings = " or ".join(f"{format_day(days[i])} ({DATE_ORDERS[i]})" for i in indices)
            raise ValueError(
                f"In {self.column!r}, {format_value(example)} may be {meanings}, and no other date "
                "resolves the order. Specify it with --date-order, or date_order in Python."
            )
        self.validate_period_count(dates)
        index = indices[0]
        if moved := dates.zone_dependent_examples.get(DATE_ORDERS[index]):
            raise ValueError(
                f"In {self.column!r}, a timestamp on {format_value(str(moved))} is in another "
                f"{self.unit} in UTC than in its own zone. {_TIMEZONE_HINT}"
            )
        if dates.has_future_date(index):
            raise ValueError(
                f"The time column {self.column!r} holds {format_day(dates.get_span(index).last)}, "
                "which is in the future. Correct that date, or remove the row."
            )
        return index

    def validate_period_count(self, dates: DateAccumulator) -> None:
        """Raise ValueError if the dates span too many periods under every valid order."""
        counts = [
            np.ptp([key[index] or 0 for key in dates.spans]) + 1
            for index in dates.find_valid_orders()
        ]
        if min(counts, default=0) > _MAX_PERIOD_COUNT:
            raise ValueError(
                f"The dates in {self.column!r} span {min(counts):,} {self.unit}s, more than the "
                f"limit of {_MAX_PERIOD_COUNT:,}. Choose a longer period, or correct a wrong date."
            )

    def get_age_in_months(self, number: int) -> float:
        """Return the time since the end of the period with this number."""
        next_start = self._get_start(number + 1).date()
        return (get_today() - (next_start - EPOCH).days) / _DAYS_PER_MONTH

    def describe_period(self, number: int) -> PeriodResult:
        """Return the label, the name and the start date of the period with this number."""
        start = self._get_start(number)
        month = f"{start.month_name()} {start.year}"
        label, name = {
            "day": (f"{start:%Y-%m-%d}", f"{start.day} {month}"),
            "week": (f"{start:%G-W%V}", f"the week of {start.day} {month}"),
            "month": (f"{start:%Y-%m}", month),
            "quarter": (f"{start.year}-Q{start.quarter}", f"Q{start.quarter} {start.year}"),
        }[self.unit]
        return {"period": label, "number": number, "name": name, "start": f"{start:%Y-%m-%d}"}

    def _get_start(self, number: int) -> pd.Timestamp:
        return pd.Period(ordinal=number, freq=_FREQUENCIES[self.unit]).start_time

    def _to_period_numbers(self, days: Ints) -> Ints:
        index = pd.DatetimeIndex(days.ravel().astype("datetime64[D]"))
        return np.reshape(index.to_period(_FREQUENCIES[self.unit]).asi8, days.shape)

    def _parse_days(self, text: str) -> tuple[int, ...]:
        """Return the day that `text` names under each date order."""
        try:
            days, unit = parse_date(text)
        except InvalidValueError as error:
            raise ValueError(f"The time column {self.column!r} {error}") from None
        if self.unit not in _CONTAINING_UNITS[unit]:
            raise ValueError(
                f"The time column {self.column!r} holds {format_value(text)}, a {unit}, which does "
                f"not lie within one {self.unit}. Choose the period {unit!r}."
            )
        return days

    def _validate_zone_names(self, names: Collection[str]) -> None:
        """Accept zone abbreviations only if they are those of `timezone`, as many are ambiguous."""
        if not names:
            return
        winter_and_summer = pd.to_datetime(["2020-01-01", "2020-07-01"]).tz_localize(self.timezone)
        if unknown := sorted(set(names) - {moment.tzname() for moment in winter_and_summer}):
            fix = _TIMEZONE_HINT if self.timezone is None else f"Convert them to {self.timezone}."
            raise ValueError(
                f"The time column {self.column!r} has times in the zone {format_values(unknown)}, "
                f"without a UTC offset. {fix}"
            )

    def _build_order_error(self, invalid_examples: dict[str, _Example]) -> ValueError:
        """Return the error for dates that fit no date order."""
        subject = f"The time column {self.column!r}"
        if self.date_order in invalid_examples:
            example = format_value(str(invalid_examples[self.date_order]))
            return ValueError(
                f"{subject} holds {example}, which is not a date in the order {self.date_order}. "
                "Correct the date, or date_order (--date-order)."
            )
        if self.date_order is None and {"dmy", "mdy"} <= invalid_examples.keys():
            examples = format_values([str(invalid_examples[order]) for order in ("mdy", "dmy")])
            return ValueError(
                f"{subject} mixes orders of day and month: {examples}. Use one date format."
            )
        return ValueError(
            f"{subject} spans over {_MAX_SPAN_YEARS} years. Correct or remove the outlying dates."
        )


def _validate_timezone(timezone: str) -> None:
    try:
        pd.Timestamp(0, tz=timezone)
    except (KeyError, TypeError, ValueError, OSError):
        raise ValueError(
            "timezone must be an IANA name such as 'America/New_York'; "
            f"got {format_value(timezone)}."
        ) from None


def _select_examples(texts: NDArray[np.object_], masks: Bools) -> dict[str, _Example]:
    """Return, by date order, the smallest of the `texts` that its row of `masks` selects."""
    return {
        order: _Example(min(texts[mask]))
        for order, mask in zip(DATE_ORDERS, masks, strict=True)
        if mask.any()
    }


def _group_by_time(dates: DateValues) -> tuple[Ints, list[str], Floats]:
    """Group the rows that have the same date in every time zone.

    Returns each row's group index, and each group's date text and `utc_minutes`.
    """
    if np.isnan(dates.utc_minutes).all():
        return dates.indices, dates.texts, np.full(len(dates.texts), np.nan)
    steps = np.nan_to_num(dates.utc_minutes // _OFFSET_STEP_MINUTES, nan=_NO_OFFSET_STEP)
    _, first_rows, group_indices = np.unique(
        dates.indices * _STEPS_PER_DATE + steps, return_index=True, return_inverse=True
    )
    texts = [dates.texts[index] for index in dates.indices[first_rows]]
    return group_indices, texts, dates.utc_minutes[first_rows]


def _convert_days(written_days: Ints, utc_minutes: Floats, timezone: str) -> Ints:
    """Return the days since 1970 in `timezone`. Those without a UTC offset stay as written.

    `written_days` has the shape (date orders, groups), and `utc_minutes` an entry per group.
    """
    has_offset = ~np.isnan(utc_minutes) & (written_days != INVALID_DAY)
    minutes: Ints = (written_days * MINUTES_PER_DAY + utc_minutes)[has_offset].astype(np.int64)
    local = pd.to_datetime(60 * minutes, unit="s", utc=True).tz_convert(timezone).tz_localize(None)
    days = written_days.copy()
    days[has_offset] = local.to_numpy().astype("datetime64[D]").astype(np.int64)
    return days
