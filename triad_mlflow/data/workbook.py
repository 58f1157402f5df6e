"""Reads one sheet of a workbook with calamine."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree
from zipfile import ZipFile

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook, CellError

from triad_mlflow.data.header_detection import (
    MAX_HEADER_ROW,
    find_header,
    iter_records,
    validate_header,
)
from triad_mlflow.data.text import format_values, normalize_text

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_MAX_EXACT_INTEGER = 1e15  # A spreadsheet keeps 15 digits.
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"
_MERGED = "a merged cell, which would read as empty. Unmerge it, and fill in each row"
_UNCALCULATED = (
    "a formula that was never calculated. Open the workbook in a spreadsheet program and save it, "
    "or write values instead"
)


class _UnreadableCells(NamedTuple):
    """Cells that look filled in a spreadsheet program, but that calamine reads as empty or 0."""

    row_index: int
    column_indices: range
    problem: str


class SheetSource:
    """A `FileSource` for the named sheet, or else the only one with the `expected_names`."""

    row_count = None
    prefers_point = False

    def __init__(self, path: Path, sheet_name: str | None, expected_names: Sequence[str]) -> None:
        sheets = _read_sheets(path, sheet_name)
        # Without `preserve_errors`, #DIV/0! would read as an empty cell.
        rows = {
            name: sheet.to_python(skip_empty_area=False, preserve_errors=True)
            for name, sheet in sheets.items()
        }
        top_rows = {name: list(map(_to_text_row, rows[name][:MAX_HEADER_ROW])) for name in sheets}
        headers = {name: find_header(top_rows[name], expected_names) for name in sheets}
        selected = max(headers, key=lambda name: headers[name][:2], default="")
        if not selected or not headers[selected].filled_count:
            raise ValueError(f"{path.name} is empty.")
        self._header = header = headers[selected]
        self._rows = rows[selected]
        self._description = f"sheet {selected!r} in {path.name}"
        self._unreadable = list(_find_unreadable_cells(path, sheets[selected]))
        matching = [name for name in headers if headers[name].match_count == header.match_count > 0]
        if len(matching) > 1:
            raise ValueError(
                f"In {path.name}, the sheets {format_values(matching)} all have the required "
                "columns. Choose one with --sheet."
            )
        validate_header(header, top_rows[selected], expected_names, self.format_location)
        self.names = self.untyped_names = [header.cells[index] for index in header.named_positions]

    def format_location(self, row_number: int) -> str:
        """Return the row, the sheet and the file name, for an error message."""
        return f"Row {row_number:,} of {self._description}"

    def iter_batches(self, positions: Sequence[int], batch_size: int) -> Iterator[pd.DataFrame]:
        """Yield frames of the columns at `positions`, indexed by row number."""
        first_index = self._header.row_index + 1
        text_rows = enumerate(map(_to_text_row, self._rows[first_index:]), first_index + 1)
        records = iter_records(text_rows, self._header, self.format_location)
        row_numbers = [number for number, _ in records]
        columns = [self._header.named_positions[position] for position in positions]
        for row_index, column_indices, problem in self._unreadable:
            if row_index >= first_index and any(column in column_indices for column in columns):
                raise ValueError(f"{self.format_location(row_index + 1)} has {problem}.")
        cells = [[self._rows[number - 1][column] for column in columns] for number in row_numbers]
        frame = pd.DataFrame(cells, row_numbers, dtype=object).map(_to_value).convert_dtypes()
        for start in range(0, len(frame), batch_size):
            yield frame.iloc[start : start + batch_size]


def _read_sheets(path: Path, sheet_name: str | None) -> dict[str, Any]:
    """Return the sheet with this name, in any letter case, or all sheets."""
    has_merges = path.suffix.lower() != ".ods"  # Calamine cannot read them from that format.
    try:
        with CalamineWorkbook.from_path(path) as book:
            names = book.sheet_names
            if sheet_name is not None:
                key = normalize_text(sheet_name)
                names = [name for name in names if normalize_text(name) == key]
            if not names:
                raise ValueError(
                    f"{path.name} has no sheet {sheet_name!r}. Its sheets are "
                    f"{format_values(book.sheet_names)}."
                )
            return {
                name: book.get_sheet_by_name(name, load_merged_cells=has_merges) for name in names
            }
    except CalamineError as error:
        raise ValueError(f"Cannot read {path.name} as a workbook: {error}") from None


def _to_value(cell: Any) -> Any:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < _MAX_EXACT_INTEGER:
        return int(cell)
    if isinstance(cell, CellError):
        return cell.value
    return None if cell == "" else cell


def _to_text_row(row: Sequence[Any]) -> list[str]:
    return [cell if isinstance(cell, str) else str(_to_value(cell)) for cell in row]


def _find_unreadable_cells(path: Path, sheet: Any) -> Iterator[_UnreadableCells]:
    """Yield merged cells and uncalculated formulas. The binary formats are always calculated."""
    suffix = path.suffix.lower()
    if suffix == ".ods":
        with ZipFile(path) as archive:
            yield from _scan_ods(archive, sheet.name)
        return
    if suffix in (".xlsx", ".xlsm"):
        with ZipFile(path) as archive:
            yield from _scan_xlsx(archive, sheet.name)
    for (_, first_column), (last_row, last_column) in sheet.merged_cell_ranges:
        yield _UnreadableCells(last_row, range(first_column, last_column + 1), _MERGED)


def _scan_xlsx(archive: ZipFile, sheet_name: str) -> Iterator[_UnreadableCells]:
    """Yield the cells of an Excel sheet whose formulas have no usable saved result."""
    book = _parse_xml(archive.read("xl/workbook.xml"))
    sheet = next(node for node in book.iterfind(".//{*}sheet") if node.get("name") == sheet_name)
    relation_id = next(value for name, value in sheet.items() if name.endswith("}id"))
    relations = _parse_xml(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(node.get("Target") for node in relations if node.get("Id") == relation_id)
    content = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
    if not re.search(rb"[<:]f[ >/]", content):
        return
    # A library that cannot calculate requests it on load, and may write 0 as a placeholder.
    settings = book.iterfind("{*}calcPr")
    is_stale = any(node.get("fullCalcOnLoad") in ("1", "true") for node in settings)
    for cell in _parse_xml(content).iterfind(".//{*}c[@r]"):
        value = cell.findtext("{*}v") or ""
        has_no_result = (not value and cell.get("t") != "str") or (is_stale and value in ("", "0"))
        if has_no_result and cell.find("{*}f") is not None:
            letters = cell.get("r").rstrip("0123456789")
            column_number = 0
            for letter in letters:
                column_number = 26 * column_number + ord(letter) - ord("A") + 1
            row_index = int(cell.get("r").removeprefix(letters)) - 1
            yield _UnreadableCells(
                row_index, range(column_number - 1, column_number), _UNCALCULATED
            )


def _scan_ods(archive: ZipFile, sheet_name: str) -> Iterator[_UnreadableCells]:
    """Yield the merged cells of an OpenDocument sheet, and formulas without a usable result."""
    content = archive.read("content.xml")
    if b"covered-table-cell" not in content and b":formula=" not in content:
        return
    tables = _parse_xml(content).iter(f"{_ODS_TABLE}table")
    table = next(node for node in tables if node.get(f"{_ODS_TABLE}name") == sheet_name)
    row_index = -1
    for row in table.iter(f"{_ODS_TABLE}table-row"):
        row_index += int(row.get(f"{_ODS_TABLE}number-rows-repeated", 1))
        columns = range(0)
        for cell in row:
            width = int(cell.get(f"{_ODS_TABLE}number-columns-repeated", 1))
            columns = range(columns.stop, columns.stop + width)
            if cell.tag == f"{_ODS_TABLE}covered-table-cell":
                yield _UnreadableCells(row_index, columns, _MERGED)
            elif cell.get(f"{_ODS_TABLE}formula") and not (cell.get(_ODS_VALUE_TYPE) or len(cell)):
                yield _UnreadableCells(row_index, columns, _UNCALCULATED)


def _parse_xml(content: bytes) -> Any:
    return ElementTree.fromstring(content)
