"""Reads delimited text, strictly parsed by the standard library's `csv`."""

import csv
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.io.common import get_handle

from triad_mlflow.data.header_detection import (
    MAX_HEADER_ROW,
    NumberedRow,
    find_header,
    iter_records,
    validate_header,
)

_DELIMITERS = ",;\t|"
# `RuntimeError` is raised for an encrypted archive or an unknown compression method.
_DECOMPRESSION_ERRORS = (
    OSError, EOFError, ImportError, RuntimeError,
    zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile,
)  # fmt: skip


@contextmanager
def open_text_file(path: Path, encoding: str) -> Iterator[Iterable[str]]:
    """Open a file as lines of text, decompressing it according to its suffix."""
    try:
        with get_handle(path.resolve(), "r", encoding=encoding, compression="infer") as handles:
            yield handles.handle
    except (UnicodeError, LookupError):
        raise ValueError(
            f"{path.name} is not {encoding} text. Save it as CSV in UTF-8, or set --encoding, "
            "for example to cp1252 or utf-16."
        ) from None
    except _DECOMPRESSION_ERRORS as error:
        raise ValueError(f"Cannot read {path.name}: {error}") from None


class DelimitedSource:
    """A `FileSource` whose delimiter is the one that yields the most `expected_names`."""

    row_count = None

    def __init__(
        self,
        file_name: str,
        open_lines: Callable[[], AbstractContextManager[Iterable[str]]],
        expected_names: Sequence[str],
        *,
        keep_sparse_rows: bool = False,
    ) -> None:
        self._file_name = file_name
        self._open_lines = open_lines
        self._keep_sparse_rows = keep_sparse_rows
        with open_lines() as all_lines:
            lines = list(islice(all_lines, MAX_HEADER_ROW))
        if lines:
            lines[0] = lines[0].lstrip("\N{BYTE ORDER MARK}")
        headers = {
            delimiter: find_header(_parse_from_each_line(lines, delimiter), expected_names)
            for delimiter in [mark for mark in _DELIMITERS if mark in "".join(lines)] or [","]
        }
        self._delimiter = max(headers, key=lambda delimiter: headers[delimiter][:2])
        self._header = header = headers[self._delimiter]
        if not header.filled_count:
            raise ValueError(
                f"{file_name} is empty, or has no header in its first {MAX_HEADER_ROW} lines."
            )
        top_rows = list(_parse_from_each_line(lines, self._delimiter))
        validate_header(header, top_rows, expected_names, self.format_location)
        reader = _create_reader(lines[header.row_index :], self._delimiter)
        next(reader)  # A quoted header may span several lines.
        self._skipped_line_count = header.row_index + reader.line_num
        self.names = self.untyped_names = [header.cells[index] for index in header.named_positions]
        # Files with decimal commas use another delimiter.
        self.prefers_point = self._delimiter == ","

    def format_location(self, row_number: int) -> str:
        """Return the line and the file name, for an error message."""
        return f"Line {row_number:,} of {self._file_name}"

    def iter_batches(self, positions: Sequence[int], batch_size: int) -> Iterator[pd.DataFrame]:
        """Yield text frames of the columns at `positions`, indexed by line number."""
        header = self._header
        with self._open_lines() as lines:
            rows = self._parse_rows(lines)
            records = iter_records(
                rows, header, self.format_location, keep_sparse_rows=self._keep_sparse_rows
            )
            while True:
                line_numbers: list[int] = []
                cells: list[str] = []  # One flat list, since many small ones slow the collector.
                for line_number, row in islice(records, batch_size):
                    line_numbers.append(line_number)
                    cells += row
                if not line_numbers:
                    return
                flat_values = pa.array(cells, pa.string())
                del cells
                row_starts = np.arange(0, len(flat_values), len(header.cells))
                arrays = {}
                for index, position in enumerate(positions):
                    values = flat_values.take(row_starts + header.named_positions[position])
                    values = pc.if_else(pc.equal(values, ""), None, values)
                    arrays[index] = pd.arrays.ArrowExtensionArray(values)
                yield pd.DataFrame(arrays, pd.Index(line_numbers), copy=False)

    def _parse_rows(self, lines: Iterable[str]) -> Iterator[NumberedRow]:
        first_number = line_number = self._skipped_line_count + 1
        reader = _create_reader(islice(lines, self._skipped_line_count, None), self._delimiter)
        try:
            for row in reader:
                next_number = first_number + reader.line_num
                if next_number > line_number + 1 and _has_embedded_rows(row, self._delimiter):
                    raise csv.Error(f"one cell contains the rows down to line {next_number - 1:,}")
                yield line_number, row
                line_number = next_number
        except csv.Error as error:
            raise ValueError(
                f"{self.format_location(line_number)} has a stray quote or an oversized cell "
                f"({error}). Remove the quote, or put the whole value in quotes and write a quote "
                'inside it as "".'
            ) from None


def _create_reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)


def _parse_from_each_line(lines: Sequence[str], delimiter: str) -> Iterator[list[str]]:
    """Yield the row that starts on each line, so that a quote in a title cannot hide the header."""
    for start in range(len(lines)):
        try:
            yield next(_create_reader(lines[start:], delimiter))
        except csv.Error:
            yield []


def _has_embedded_rows(row: Sequence[str], delimiter: str) -> bool:
    """Return whether a multi-line cell would be complete rows if its quotes were removed."""
    for position, cell in enumerate(row):
        counts = [line.count(delimiter) for line in re.split("\r\n?|\n", cell)]
        completes_rows = counts[0] >= len(row) - 1 - position and counts[-1] >= position
        if len(counts) > 1 and (completes_rows or len(row) - 1 in counts[1:-1]):
            return True
    return False
