"""For any saved or corrupted CSV file, the reader returns every record or raises ValueError.

To fuzz for longer: `TRIAD_FUZZ=100000 pytest tests/data/test_reading_properties.py`.
"""

import csv
import gzip
import io
import os
import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import read_file
from triad_mlflow.data import reading
from triad_mlflow.data.columns import Column
from triad_mlflow.data.levels import Levels
from triad_mlflow.data.numbers import NumberParser

CASE_COUNT = int(os.environ.get("TRIAD_FUZZ", "600"))
JOBS = ["Office", "None", "Self, employed", 'The "other"', "a;b", "Café"]
NOTES = ["", "ok", "called, twice", "two\nlines", '55" TV', "x|y", "a\tb"]
JOB_COLUMN = Column("job", Levels(JOBS))
COLUMNS = [Column("loan amount"), Column("ratio"), Column("count"), JOB_COLUMN]
FIELD_CORRUPTIONS = ["lost field", "extra field", "open quote", "stray quote pair", "line break"]
LINE_CORRUPTIONS = ["joined lines", "truncated", "repeated header", "moved header", "total", "note"]


def generate_record(rng, index):
    def mask_randomly(value):
        return None if rng.random() < 0.15 else value

    amount = mask_randomly(float(rng.choice([rng.randint(1, 999), rng.randint(1, 3_000_000)])))
    ratio = rng.uniform(-5, 2000) / rng.choice([1, 1000])
    return {
        "id": f"A{index}",
        "loan amount": amount,
        "ratio": mask_randomly(round(ratio, rng.randint(1, 3))),
        "count": mask_randomly(float(rng.randint(0, 3))),
        "job": mask_randomly(rng.choice(JOBS)),
        "note": rng.choice(NOTES[: rng.choice([2, 7])]),
    }


def format_csv_lines(rng, records):
    """Return a delimiter, and the header and record lines in a random CSV dialect."""
    delimiter = rng.choice(",,;\t|")
    names = rng.sample(list(records[0]), 6)
    has_decimal_comma = delimiter != "," and rng.random() < 0.5
    thousands_separator = rng.choice(["", ","])
    currency = rng.choice(["", "", "€"])
    padding = rng.choice(["", " "])
    missing_marker = rng.choice(["", "", "NA", "#N/A", "null"])
    trailing_fields = [""] * rng.choice([0, 0, 1, 2])
    format_name = rng.choice([str, str.upper, str.title, lambda name: name.replace(" ", "_")])
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])

    def format_field(name, value):
        if not isinstance(value, float):
            return missing_marker if value is None else value
        text = format(int(value) if value.is_integer() else value, thousands_separator)
        if has_decimal_comma:
            text = text.translate(str.maketrans(",.", ".,"))
        if name == "loan amount":
            text = currency + text
        return padding + text + padding

    def format_line(fields):
        buffer = io.StringIO()
        writer = csv.writer(buffer, delimiter=delimiter, quoting=quoting)
        writer.writerow([*fields, *trailing_fields])
        return buffer.getvalue().removesuffix("\r\n")

    header = [format_name(name) for name in names]
    rows = [[format_field(name, record[name]) for name in names] for record in records]
    return delimiter, [format_line(fields) for fields in [header, *rows]]


def corrupt_field(rng, corruption, delimiter, lines, unquoted_indices):
    """Apply one of `FIELD_CORRUPTIONS` in place, to a line that has no quotes."""
    line_index = rng.choice(unquoted_indices)
    fields = lines[line_index].split(delimiter)
    field_index = rng.randrange(len(fields))
    if corruption == "lost field":
        del fields[field_index]
    elif corruption == "extra field":
        fields[field_index : field_index + 1] = ["1", "180"]
    elif corruption == "line break":
        fields[field_index] += "\n"
    else:
        fields[field_index] = '"' + fields[field_index]
    lines[line_index] = delimiter.join(fields)

    later_indices = [index for index in unquoted_indices if index > line_index]
    if corruption == "stray quote pair" and later_indices:
        closing_index = rng.choice(later_indices)
        fields = lines[closing_index].split(delimiter)
        fields[rng.choice([field_index, rng.randrange(len(fields))])] += '"'
        lines[closing_index] = delimiter.join(fields)


def corrupt_lines(rng, delimiter, lines):
    """Apply one typical editing or export error in place. None of them changes a value."""
    index = rng.randrange(1, len(lines))
    unquoted_indices = [i for i in range(1, len(lines)) if '"' not in lines[i]]
    delimiter_count = lines[0].count(delimiter)
    corruption = rng.choice(FIELD_CORRUPTIONS + LINE_CORRUPTIONS)
    if corruption in FIELD_CORRUPTIONS and unquoted_indices:
        corrupt_field(rng, corruption, delimiter, lines, unquoted_indices)
    elif corruption == "joined lines" and {index - 1, index} <= set(unquoted_indices):
        lines[index - 1 : index + 1] = [lines[index - 1] + lines[index]]
    elif corruption == "truncated":
        lines[-1] = lines[-1][: lines[-1].rindex(delimiter)].removesuffix('"')
    elif corruption == "repeated header":
        lines.insert(index, lines[0])
    elif corruption == "moved header":
        lines.insert(index, lines.pop(0))
    elif corruption == "total":
        lines.append(f"Total{delimiter}12" + delimiter * (delimiter_count - 1))
    elif corruption == "note":
        lines.insert(index + 1, "Source: the bureau" + delimiter * rng.choice([0, delimiter_count]))


def write_lines(rng, directory, delimiter, lines):
    """Write `lines` with a random title, blank line and encoding. Return the path and encoding."""
    title = rng.choice([[], [], ["Loans, March 2026", ""], ['"Draft'], [f"Rows{delimiter}9"]])
    blank_index = rng.randint(1, len(lines))
    blank_lines = rng.choice([[], [""], [" "], [delimiter * 5]])
    line_ending = rng.choice(["\n", "\r\n", "\r"])
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    text = line_ending.join([*title, *lines[:blank_index], *blank_lines, *lines[blank_index:]])
    content = (text + rng.choice(["", line_ending])).encode(encoding)
    path = directory / rng.choice(["t.csv", "t.txt", "t.csv.gz"])
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path, encoding.removesuffix("-sig")


def normalize_jobs(values):
    """Return the category that each value is encoded as."""
    levels = [*JOBS, "unseen"]
    codes = JOB_COLUMN.encode_values(np.array(values, object))
    return [None if np.isnan(code) else levels[int(code)] for code in codes]


@pytest.mark.slow
@pytest.mark.parametrize("is_corrupted", [False, True])
def test_read_csv_random_file_returns_all_records_or_raises(tmp_path, monkeypatch, is_corrupted):
    error_messages = []
    for seed in range(CASE_COUNT):
        rng = random.Random(seed)
        records = [generate_record(rng, index) for index in range(rng.randint(1, 9))]
        delimiter, lines = format_csv_lines(rng, records)
        if is_corrupted:
            corrupt_lines(rng, delimiter, lines)
        path, encoding = write_lines(rng, tmp_path, delimiter, lines)
        monkeypatch.setattr(reading, "_VALUES_PER_BATCH", rng.choice([45, 1500]))
        try:
            actual = read_file(path, COLUMNS, ["id"], encoding=encoding)
        except ValueError as error:
            error_messages.append(str(error))
            continue
        actual["job"] = normalize_jobs(actual["job"])
        expected = {name: [record[name] for record in records] for name in actual}
        assert actual == expected, (seed, lines)

    if is_corrupted:
        assert len(error_messages) > CASE_COUNT / 2
    else:
        # A valid file is only rejected if its decimal mark is ambiguous.
        assert [message for message in error_messages if "--decimal" not in message] == []
        assert len(error_messages) < CASE_COUNT / 8


def parse_first_number(texts, decimal_mark=None):
    """Return the value of the first text, or None if the batch is rejected."""
    try:
        return NumberParser(decimal_mark).parse_values(pa.array(texts), ["", "nan"])[0]
    except ValueError:
        return None


@given(st.text("0123456789+-.eEinfatyx_ ,()", max_size=6) | st.floats().map(repr))
def test_parse_number_is_independent_of_batch(text):
    # A currency sign in the batch disables Arrow's fast cast.
    for decimal_mark in (None, ".", ","):
        expected = parse_first_number([text], decimal_mark)
        np.testing.assert_equal(parse_first_number([text, "$1"], decimal_mark), expected)

    number = parse_first_number([text])
    has_separator = bool({" ", ","} & set(text.strip()))
    if number is not None and text.strip() and not has_separator:
        np.testing.assert_equal(number, float(text))
