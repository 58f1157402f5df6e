"""Atomic output files, and protection of input files."""

import pandas as pd
import pyarrow as pa
import pytest

from triad_mlflow.data.writing import validate_output_paths, write_table


def test_write_table_failure_keeps_previous_escaped_output(tmp_path):
    def generate_failing_batches():
        yield pa.table({"a": [2]})
        raise ValueError("second batch failed")

    path = tmp_path / "out.csv"
    write_table(path, [pa.table({"@a": ["=cmd", "-1", "+x", "a=b"]})])
    with pytest.raises(ValueError, match="second batch failed"):
        write_table(path, generate_failing_batches())

    assert list(tmp_path.iterdir()) == [path]
    # Text that a spreadsheet would evaluate as a formula is escaped.
    assert pd.read_csv(path).to_dict("list") == {"'@a": ["'=cmd", "-1", "'+x", "a=b"]}


def test_output_path_inside_or_linked_from_input_raises(tmp_path):
    input_directory = tmp_path / "in"
    input_directory.mkdir()
    link_target = tmp_path / "real.parquet"
    link_target.touch()
    (input_directory / "part.parquet").symlink_to(link_target)

    for output_path in (input_directory / "new.parquet", link_target):
        with pytest.raises(ValueError, match="overwrite or change the input"):
            validate_output_paths([output_path], [input_directory])
    validate_output_paths(
        [tmp_path / "in.parquet", None], [input_directory, "models:/credit/1", {}]
    )
