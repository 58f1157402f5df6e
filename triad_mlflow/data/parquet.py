"""Reads a Parquet file, or a directory of them with Hive's `column=value` partitions."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from triad_mlflow.data.frames import from_arrow
from triad_mlflow.data.text import format_values

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
# pandas' documentation names the codec after the suffix, as in rows.parquet.gzip.
_CODEC_SUFFIXES = (".gzip", ".gz", ".snappy", ".zstd", ".zst", ".brotli", ".br", ".lz4")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# A directory with such a log also holds files that were superseded or never committed.
_TRANSACTION_LOGS = {
    "_delta_log": "a Delta table",
    "metadata/*.metadata.json": "an Iceberg table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "a Spark stream's output",
}


def is_parquet(path: Path) -> bool:
    """Return whether `path` is a directory or has a Parquet suffix."""
    name = Path(path.stem) if path.suffix.lower() in _CODEC_SUFFIXES else path
    return path.is_dir() or name.suffix.lower() in PARQUET_SUFFIXES


class ParquetSource:
    """A `FileSource` for Parquet files that all have the same columns."""

    prefers_point = True

    def __init__(self, path: Path) -> None:
        self._path = path
        pa.array(pd.PeriodIndex([], freq="D"))  # Makes pandas register its Arrow extension types.
        if path.is_dir():
            _reject_transactional_table(path.resolve())
        try:
            self._files = sorted(map(Path, ds.dataset(path, format="parquet").files))
            all_metadata = [pq.read_metadata(file) for file in self._files]
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"Cannot read {path.name} as Parquet: {error}") from None
        if not all_metadata:
            raise ValueError(f"{path.name} contains no Parquet file.")
        self.row_count: int | None = sum(metadata.num_rows for metadata in all_metadata)

        schemas = [metadata.schema.to_arrow_schema() for metadata in all_metadata]
        stored_names = [[*schema.names, *_get_range_indexes(schema)] for schema in schemas]
        partition = self._parse_partition(self._files[0])
        self.untyped_names = [name for name in partition if name not in stored_names[0]]
        self.names = _drop_unnamed_index([*stored_names[0], *self.untyped_names])
        for file, names in zip(self._files, stored_names, strict=True):
            file_names = _drop_unnamed_index([*names, *self._parse_partition(file)])
            if mismatched := set(file_names) ^ set(self.names):
                raise ValueError(
                    f"In {path.name}, only one of {self._files[0].name} and {file.name} has "
                    f"{format_values(sorted(mismatched))}. Give every file the same columns."
                )

    def format_location(self, row_number: int) -> str:
        """Return the row and the file name, for an error message."""
        return f"Row {row_number:,} of {self._path.name}"

    def iter_batches(self, positions: Sequence[int], batch_size: int) -> Iterator[pd.DataFrame]:
        """Yield frames of the columns at `positions`, indexed by row number."""
        names = [self.names[position] for position in positions]
        start = 1
        for file in self._files:
            try:
                for frame in map(from_arrow, self._read_tables(file, names, batch_size)):
                    yield frame.set_axis(pd.RangeIndex(start, start + len(frame)))
                    start += len(frame)
            except (pa.ArrowException, OSError) as error:
                raise ValueError(f"Cannot read {file.name} as Parquet: {error}") from None

    def _read_tables(self, path: Path, names: list[str], batch_size: int) -> Iterator[pa.Table]:
        partition = self._parse_partition(path)
        # Buffered, so that a file with one huge row group is not read at once.
        with pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
            stored_names = [name for name in names if name in file.schema_arrow.names]
            range_indexes = _get_range_indexes(file.schema_arrow)
            start = 0
            for batch in file.iter_batches(batch_size, columns=stored_names):
                columns = {
                    name: pa.repeat(pa.scalar(value, pa.string()), len(batch))
                    for name, value in partition.items()
                }
                for name, index in range_indexes.items():
                    columns[name] = pa.array(index[start : start + len(batch)])
                columns |= {name: batch[name] for name in stored_names}
                yield pa.table({name: columns[name] for name in names})
                start += len(batch)

    def _parse_partition(self, file: Path) -> dict[str, str | None]:
        """Return a file's partition values as text, since pyarrow would turn 007 into 7."""
        directories = file.relative_to(self._path).parts[:-1]
        pairs = (map(unquote, name.split("=", 1)) for name in directories if "=" in name)
        return {name: None if value == _NULL_PARTITION else value for name, value in pairs}


def _drop_unnamed_index(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith("__index_level_")]


def _get_range_indexes(schema: pa.Schema) -> dict[str, range]:
    """Return the named RangeIndexes, which pandas stores only in the file's metadata."""
    return {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index["name"] not in (None, *schema.names)
    }


def _reject_transactional_table(directory: Path) -> None:
    """Raise ValueError if `directory` contains, or is a partition of, a table with a log."""
    ancestors = [directory, *directory.parents]
    partitions = takewhile(lambda path: "=" in path.name or path.name == "data", ancestors)
    roots = [path.parent for path in partitions]
    for pattern, description in _TRANSACTION_LOGS.items():
        if any(directory.rglob(pattern)) or any(any(root.glob(pattern)) for root in roots):
            raise ValueError(
                f"{directory.name} belongs to {description}, whose files include deleted or "
                "superseded rows. Read it with its own library, and save it as plain Parquet."
            )
