"""Dates as people write them, and the periods that they fall in."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triad_mlflow.evaluation.accumulator import merge_all
from triad_mlflow.monitoring.calendar import Calendar

DAYS = pd.Series(pd.date_range("2025-12-20 23:30", "2026-03-10", freq="31h"))


def assign_labels(*batches, unit="day", order=None, timezone=None):
    """Return the period label of every value, as the monitor would after reading all batches."""
    calendar = Calendar("when", unit, order, timezone)
    assignments = [calendar.assign_periods(pd.Series(batch)) for batch in batches]
    order_index = calendar.resolve_order(merge_all(dates for _, _, dates in assignments))
    return [
        calendar.describe_period(keys[index][order_index])["period"]
        for key_indices, keys, _ in assignments
        for index in key_indices
    ]


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%-d.%-m.%Y", "%-m/%-d/%y",
        "%d/%m/%y", "%y-%m-%d", "%d-%b-%y", "%d%b%Y", "%B %-d, %Y", "%A, %-dth of %B %Y",
        "%Y-%m-%dT%H:%M:%S.%fZ", "%m/%d/%Y %-I:%M %p",
        "%d%b%Y:%H:%M:%S", " %d %b %Y at %H:%M GMT ", "%a %b %d %H:%M:%S %Y", "%a %d %b %Y",
        "%d-%b-%y %I.%M.%S.%f %p", "%Y-%m-%d-%H.%M.%S", "%Y-%m-%d-%H.%M.%S.%f", "%Y%m%d%H%M%S",
        "%Y%m%d%H%M", "%Y%m%dT%H%M%SZ", "%G-W%V-%u", "%y-%b-%d", "%a %d.%m.%y",
    ],
)  # fmt: skip
def test_calendar_any_date_format_gives_same_days(date_format):
    texts = DAYS.dt.strftime(date_format)
    assert (
        assign_labels(texts) == assign_labels(texts.str.upper()) == DAYS.dt.strftime("%F").tolist()
    )


@pytest.mark.parametrize(
    "values",
    [
        DAYS,
        DAYS.dt.tz_localize("UTC"),
        DAYS.dt.strftime("%Y%m%d%H%M%S").astype(int),
        DAYS.dt.date,
        DAYS.astype(object),
        DAYS.astype("timestamp[us][pyarrow]"),
        DAYS.dt.date.astype("date32[pyarrow]"),
        DAYS.dt.to_period("D"),
        DAYS.dt.strftime("%F").astype("category"),
        DAYS.dt.strftime("%Y%m%d").astype(int),
        DAYS.dt.strftime("%Y%m%d").astype(float),
        (DAYS - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D"),
        (DAYS - pd.Timestamp(0)) // pd.Timedelta("1s"),
        (DAYS - pd.Timestamp(0)) // pd.Timedelta("1ms"),
    ],
)
def test_calendar_any_dtype_gives_same_days(values):
    assert assign_labels(values) == DAYS.dt.strftime("%F").tolist()


@pytest.mark.parametrize(
    "text",
    ["2026-03", "202603", "03/2026", "Mar 2026", "March 2026", "Mar-26", "2026-Q1", "Q1 2026"],
)
def test_calendar_month_or_quarter_value_fits_only_containing_periods(text):
    assert assign_labels([text], unit="quarter") == ["2026-Q1"]
    with pytest.raises(ValueError, match="does not lie within one"):
        assign_labels([text], unit="month" if "Q" in text else "week")


@pytest.mark.slow
@given(st.lists(st.dates(date(2024, 1, 1), date(2027, 1, 7)), min_size=1, max_size=8))
def test_calendar_labels_equal_iso_weeks_and_calendar_quarters(days):
    assert assign_labels(days, unit="week") == [
        "{}-W{:02}".format(*day.isocalendar()) for day in days
    ]
    assert assign_labels(days, unit="quarter") == [
        f"{day.year}-Q{(day.month + 2) // 3}" for day in days
    ]


def test_calendar_date_order_is_required_only_if_ambiguous():
    ambiguous = ["01/02/2026", "01/03/2026"]
    with pytest.raises(ValueError, match=r"2026-02-01 \(dmy\) or 2026-01-02 \(mdy\).*--date-order"):
        assign_labels(ambiguous, unit="month")
    assert assign_labels(ambiguous, unit="month", order="mdy") == ["2026-01"] * 2
    assert assign_labels(ambiguous, ["13/03/2026"], unit="month") == [
        "2026-02",
        "2026-03",
        "2026-03",
    ]
    assert assign_labels(ambiguous, unit="quarter") == ["2026-Q1"] * 2
    with pytest.raises(ValueError, match=r"2001-03-26 \(dmy\) or 2026-03-01 \(ymd\)"):
        assign_labels(["26/03/01"], unit="month")


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([["13/01/2026"], ["01/13/2026"]], {}, "mixes orders.*'13/01/2026', '01/13/2026'"),
        ([["13/01/2026"]], {"order": "mdy"}, "'13/01/2026', which is not a date in the order mdy"),
        ([["2026-01-01", None]], {}, "no date in some rows"),
        ([pd.to_datetime(["2026-01-01", None])], {}, "no date in some rows"),
        ([["2026-02-30"]], {}, "'2026-02-30', which is not a recognized date"),
        ([["9999-12-31"]], {}, "recognized date between 1971"),
        ([[2026.09, 2026.10]], {"unit": "month"}, "January or October"),
        ([[20454]], {"unit": "month"}, "'20454', which is not a recognized date"),
        ([["26-Mar"]], {}, "'26-Mar', which is not a recognized date"),
        ([["3 März 2026"]], {}, "which is not a recognized date"),
        ([["2026-Q5"]], {"unit": "quarter"}, "which is not a recognized date"),
        ([np.arange(1, 13)], {}, "'1', which is not a recognized date"),
        ([["2026-01-01", "1999-01-01"]], {"unit": "month"}, "over 20 years"),
        ([["2026-01-01", "2020-01-01"]], {}, "2,193 days, more than the limit"),
        ([["2026-01-01", "2036-01-01"]], {"unit": "month"}, "2036-01-01, which is in the future"),
        ([["2026-W14"]], {"unit": "month"}, "a week, which does not lie within one month"),
        ([["2026-W54"]], {"unit": "week"}, "which is not a recognized date"),
        ([["2026-03-31 20:00 EST"]], {}, "zone 'EST', without a UTC offset.*--timezone"),
        ([["2026-03-31 20:00 CET"]], {"timezone": "Asia/Tokyo"}, "Convert them to Asia/Tokyo"),
        ([["2026-01-01"]], {"timezone": "New York"}, "timezone must be an IANA name"),
        ([["2026-01-01"]], {"unit": "year"}, "period must be"),
    ],
)
def test_calendar_invalid_date_raises_with_example(batches, options, message):
    with pytest.raises(ValueError, match=message):
        assign_labels(*batches, **options)


def test_calendar_iso_week_value_gives_that_week():
    assert assign_labels(["2026-W14", "2026W01", "2020-w53"], unit="week") == [
        "2026-W14",
        "2026-W01",
        "2020-W53",
    ]


def test_calendar_month_name_between_short_numbers_follows_date_order():
    assert assign_labels(["26-Mar-05"], order="ymd") == ["2026-03-05"]
    assert assign_labels(["26-Mar-05"], order="dmy") == ["2005-03-26"]
    assert assign_labels(["31-Mar-26"]) == ["2026-03-31"]  # 2031 is in the future.
    with pytest.raises(ValueError, match=r"2005-03-26 \(dmy\).*2026-03-05 \(ymd\)"):
        assign_labels(["26-Mar-05"])


INSTANTS = pd.Series(pd.date_range("2026-03-01", "2026-04-02", freq="97min", tz="UTC"))
NEW_YORK = INSTANTS.dt.tz_convert("America/New_York")
REPRESENTATIONS = {
    "typed in UTC": INSTANTS,
    "typed in New York": NEW_YORK,
    "Arrow": NEW_YORK.astype("timestamp[ns, tz=America/New_York][pyarrow]"),
    "objects": NEW_YORK.astype(object),
    "offset": NEW_YORK.astype(str),
    "Kolkata": INSTANTS.dt.tz_convert("Asia/Kolkata").dt.strftime("%d %b %Y %I:%M %p %z"),
    "Z": INSTANTS.dt.strftime("%Y%m%dT%H%M%SZ"),
    "Unix": (INSTANTS - pd.Timestamp(0, tz="UTC")) // pd.Timedelta("1ms"),
}


@pytest.mark.slow
@pytest.mark.parametrize("timezone", ["America/New_York", "Europe/Berlin", "Asia/Kathmandu"])
@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_calendar_timezone_gives_same_days_for_any_representation(representation, timezone):
    expected = INSTANTS.dt.tz_convert(timezone).dt.strftime("%F").tolist()
    assert assign_labels(REPRESENTATIONS[representation], timezone=timezone) == expected


@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_calendar_offsets_without_timezone_give_utc_or_raise(representation):
    if representation in ("typed in UTC", "Z", "Unix"):
        assert assign_labels(REPRESENTATIONS[representation]) == INSTANTS.dt.strftime("%F").tolist()
    else:
        with pytest.raises(ValueError, match=r"another month in UTC.*--timezone"):
            assign_labels(REPRESENTATIONS[representation], unit="month")


def test_calendar_abbreviations_of_timezone_are_local_times():
    texts = NEW_YORK.dt.strftime("%F %H:%M %Z")
    assert assign_labels(texts, timezone="America/New_York") == NEW_YORK.dt.strftime("%F").tolist()
