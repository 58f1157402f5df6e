"""Writes files atomically, without overwriting inputs or letting text become a formula."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from os import PathLike
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from triad_mlflow.data.levels import NUMERAL_PATTERN
from triad_mlflow.data.parquet import PARQUET_SUFFIXES


@contextmanager
def write_atomically(destination: str | PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, which replaces `destination` if the block raises no exception."""
    destination = Path(destination).resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=destination.parent) as directory:
        temporary_path = Path(directory, destination.name)
        yield temporary_path
        temporary_path.replace(destination)


def validate_output_paths(outputs: Iterable[object], inputs: Iterable[object]) -> None:
    """Raise ValueError if an output is, or is inside, an input. Non-path items are ignored."""
    output_paths = [Path(path) for path in outputs if isinstance(path, str | PathLike)]
    input_paths = [Path(path) for path in inputs if isinstance(path, str | PathLike)]
    for output, source in product(output_paths, filter(Path.exists, input_paths)):
        files = filter(Path.exists, source.rglob("*") if source.is_dir() else [source])
        is_inside = output.resolve().is_relative_to(source.resolve())
        if is_inside or (output.exists() and any(map(output.samefile, files))):
            raise ValueError(
                f"Writing {output} would overwrite or change the input {source}. Choose another "
                "output path."
            )


def remove_stale_outputs(
    outputs: Sequence[str | PathLike[str] | None], inputs: Iterable[object]
) -> None:
    """Delete existing `outputs`, after checking that none is one of the `inputs`."""
    validate_output_paths(outputs, inputs)
    for path in filter(None, outputs):
        Path(path).unlink(missing_ok=True)


def write_text(destination: str | PathLike[str], text: str) -> None:
    """Write UTF-8 text atomically."""
    with write_atomically(destination) as path:
        path.write_text(text, encoding="utf-8")


def write_table(destination: Path, batches: Iterable[pa.Table]) -> None:
    """Write one or more batches atomically, as CSV or Parquet according to the suffix."""
    is_parquet = destination.suffix.lower() in PARQUET_SUFFIXES
    if not is_parquet and destination.suffix.lower() != ".csv":
        raise ValueError(f"The output {destination.name!r} must end in .csv or .parquet.")
    writer_type = pq.ParquetWriter if is_parquet else pyarrow.csv.CSVWriter
    tables = iter(batches if is_parquet else map(_escape_table, batches))
    with write_atomically(destination) as path:
        first = next(tables)
        with writer_type(str(path), first.schema) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)


def _escape_table(table: pa.Table) -> pa.Table:
    """Escape formulas in the names and values of all columns."""
    names = _escape_formulas(pa.array(table.column_names, pa.string())).to_pylist()
    return pa.table([_escape_formulas(values) for values in table.columns], names=names)


def _escape_formulas(values: pa.Array) -> pa.Array:
    """Prefix an apostrophe to each text that a spreadsheet would run as a formula."""
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if values.type not in (pa.string(), pa.large_string()):
        return values
    is_formula = pc.match_substring_regex(values, r"^\s*[=+\-@]")
    if not pc.any(is_formula).as_py():
        return values
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(values, f"^{NUMERAL_PATTERN}$"))
    return pc.if_else(is_formula, pc.utf8_replace_slice(values, 0, 0, "'"), values)
