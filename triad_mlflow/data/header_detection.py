"""Classifies the rows of a CSV file or a sheet as title, header, record or blank.

Any other row, such as a note or a total, is an error that names its number.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from triad_mlflow.data.numbers import is_number_text, normalize_number_text
from triad_mlflow.data.schema import normalize_name
from triad_mlflow.data.text import format_value, format_values

MAX_HEADER_ROW = 100
_TOTAL_PATTERN = re.compile(r"\b(sub)?totals?\b|^sum:?$", re.IGNORECASE)
_WORD_PATTERN = re.compile(r"[^\W\d_]{3}")
_IDENTIFIER_PATTERN = re.compile(r"\S*\d\S*")

LocationFormatter: TypeAlias = Callable[[int], str]
"""Maps a row number, counted from 1, to text such as "Line 7 of march.csv"."""
NumberedRow: TypeAlias = tuple[int, list[str]]


class Header(NamedTuple):
    """A candidate header row. Better candidates compare as greater."""

    match_count: int  # How many of the expected names it contains.
    filled_count: int
    row_index: int
    cells: list[str]

    @property
    def named_positions(self) -> list[int]:
        """The positions of the non-empty cells."""
        return [position for position, name in enumerate(self.cells) if name]


def find_header(top_rows: Iterable[Sequence[str]], expected_names: Sequence[str]) -> Header:
    """Return the first mostly filled row among those that contain the most `expected_names`."""
    expected_keys = set(map(normalize_name, expected_names))
    candidates = []
    for row_index, row in enumerate(top_rows):
        cells = [cell.strip() for cell in row]
        match_count = len(expected_keys.intersection(map(normalize_name, cells)))
        candidates.append(Header(match_count, sum(map(bool, cells)), row_index, cells))
        if match_count == len(expected_keys) > 1:
            break
    best = max(candidates, default=Header(0, 0, 0, []))
    # A record can rank first if the target's name is also one of its values.
    for header in candidates:
        if header.match_count == best.match_count and header.filled_count > best.filled_count / 2:
            return header
    return best


def validate_header(
    header: Header,
    top_rows: Sequence[Sequence[str]],
    expected_names: Sequence[str],
    format_location: LocationFormatter,
) -> None:
    """Raise ValueError if the header or a row above it is a record, which would be lost."""
    if header.match_count > 1 and header.row_index == 0:
        return
    width = len(header.cells)
    rows_below = [row for row in top_rows[header.row_index + 1 :] if len(row) == width]
    column_patterns = [{_mask_digits(row[index]) for row in rows_below} for index in range(width)]
    text = pa.array({cell.strip() for row in top_rows for cell in row}, pa.string())
    numbers = set(text.filter(is_number_text(normalize_number_text(text))).to_pylist())

    def get_value_cells(cells: Sequence[str]) -> list[str]:
        """Return the cells that are numbers, or resemble those below them."""
        return [
            cell
            for cell, patterns in zip(map(str.strip, cells), column_patterns, strict=False)
            if cell and (cell in numbers or _mask_digits(cell) in patterns)
        ]

    header_values = get_value_cells(header.cells)
    is_numbered = list(filter(None, header.cells)) == list(map(str, range(header.filled_count)))
    matched_keys = set(map(normalize_name, expected_names)) & set(map(normalize_name, header.cells))
    if (
        header.match_count < 2
        and len(header_values) > header.filled_count / 2
        and matched_keys <= set(map(normalize_name, header_values))
        and not is_numbered
    ):
        raise ValueError(
            f"{format_location(header.row_index + 1)} is a record, and there is no header above "
            f"it that names {format_values(expected_names)}. Add a row with the column names."
        )
    for number, cells in enumerate(top_rows[: header.row_index], 1):
        filled_count = sum(bool(cell.strip()) for cell in cells)
        value_count = len(get_value_cells(cells))
        # One label with one value, such as "Rows,900", is a title.
        is_record = value_count > min(filled_count / 2, 1) or (value_count and not rows_below)
        if len(cells) == width and is_record:
            raise ValueError(
                f"{format_location(number)} looks like a record, but is above the header. Move "
                "the header to the top, or remove the row."
            )


def iter_records(
    rows: Iterable[NumberedRow],
    header: Header,
    format_location: LocationFormatter,
    *,
    keep_sparse_rows: bool = False,
) -> Iterator[NumberedRow]:
    """Yield the non-blank `rows` below the header, raising ValueError for a malformed one.

    With `keep_sparse_rows`, every row of the header's width is a record, even if it is empty.
    """
    width = len(header.cells)
    # Columns before the first name are an index, as pandas and R write it.
    first = header.named_positions[0]
    unnamed_positions = [index for index in range(first, width) if not header.cells[index]]
    total_rows = _TotalRowDetector()
    record_count = last_number = 0
    for number, row in rows:
        label = row[first].strip() if len(row) == width else ""
        # Three cells are enough to show that most rows are neither blank nor a note.
        if not label or (width > 2 and not row[(first + 1) % width] and not row[-1]):
            filled = [cell.strip() for cell in row if cell.strip()]
            if not filled and not (keep_sparse_rows and len(row) == width):
                continue
            if len(row) != width:
                raise ValueError(
                    f"{format_location(number)} has {len(row)} cells, but the header has {width}, "
                    "so its values may be in the wrong columns. Remove or complete the row, and "
                    "put quotes around values that contain the separator."
                )
            is_note = filled == [label] and not _IDENTIFIER_PATTERN.fullmatch(label)
            if is_note and not keep_sparse_rows:
                raise ValueError(
                    f"{format_location(number)} contains only {format_value(label)}, so it looks "
                    "like a note and not a record. Remove it."
                )
            label = filled[0] if filled else ""
        if unnamed_positions and any(row[index].strip() for index in unnamed_positions):
            raise ValueError(
                f"{format_location(number)} has a value in a column without a name, so its values "
                "may be in the wrong columns. Correct the row, or name the column."
            )
        if label == header.cells[first] and [cell.strip() for cell in row] == header.cells:
            raise ValueError(f"{format_location(number)} repeats the header. Remove it.")
        if "total" in (lower_label := label.lower()) or lower_label.startswith("sum"):
            total_rows.add_row(number, label, row[first : header.named_positions[-1] + 1])
        record_count += 1
        last_number = number
        yield number, row
    if record_count > 1:
        total_rows.raise_for_totals(last_number, format_location)


class _TotalRowDetector:
    """Finds total rows. A label such as "Total" is a category if an ordinary record has it."""

    def __init__(self) -> None:
        self._first_numbers: dict[str, int] = {}
        # The first row with that label that may be a record; 0 if its other words prove that it is.
        self._first_record_numbers: dict[str, int] = {}

    def add_row(self, number: int, label: str, cells: Sequence[str]) -> None:
        if _TOTAL_PATTERN.search(label):
            self._first_numbers.setdefault(label, number)
            has_words = any(_WORD_PATTERN.search(cell) and cell.strip() != label for cell in cells)
            if has_words or all(map(str.strip, cells)):
                self._first_record_numbers.setdefault(label, 0 if has_words else number)

    def raise_for_totals(self, last_number: int, format_location: LocationFormatter) -> None:
        for label, number in self._first_numbers.items():
            if self._first_record_numbers.get(label, last_number) == last_number:
                raise ValueError(f"{format_location(number)} is a {label!r} row. Remove it.")


def _mask_digits(cell: str) -> str:
    return re.sub(r"\d+", "0", cell.strip())
