"""Column type inference for the files that the `train` command reads."""

import numpy as np
import pandas as pd
import pytest

import triad_mlflow as triad
from triad_mlflow.data.reading import TableFile
from triad_mlflow.data.training_table import read_training_table

NUMERIC_TEXTS = [str(index * 1.5) for index in range(39)]
PERMUTATION = np.random.default_rng(0).permutation(40)


def open_table(path, target, missing=()):
    return TableFile.from_path(path, [target], triad.FileFormat(missing))


def infer_table(directory, values, name="x", suffix="csv", missing=(), **declared_types):
    """Save 40 `values` beside a numeric column `n` and a target, and read the training table."""
    frame = pd.DataFrame({name: values, "n": ["1.5", "N/A", *NUMERIC_TEXTS[1:]], "y": [0, 1] * 20})
    path = directory / f"t.{suffix}"
    writers = {"csv": frame.to_csv, "parquet": frame.to_parquet, "xlsx": frame.to_excel}
    writers[suffix](path, index=False)
    return read_training_table(open_table(path, "y", missing), "Y", **declared_types)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_training_table_any_file_type_infers_same_column_types(tmp_path, suffix):
    def infer_column(values, **options):
        return infer_table(tmp_path, values, suffix=suffix, **options).X["x"]

    assert infer_column([*NUMERIC_TEXTS, "?"], missing=["?"]).dtype == float
    assert infer_column([*NUMERIC_TEXTS, "-9.0"], missing=["-9"]).isna().sum() == 1
    assert infer_column([1.25, -9] * 20, missing=["-9"]).isna().sum() == 20
    assert set(infer_column(["007", "12"] * 20)) == {"007", "12"}
    assert set(infer_column(["None", "NA", " a", "a"] * 10)) == {"None", "NA", "a"}
    assert list(infer_column([3, 1] * 20, categorical=["X"]).cat.categories) == [1, 3]
    table = infer_table(tmp_path, PERMUTATION / 2, suffix=suffix)
    assert table.other_columns["Y"].tolist() == [0, 1] * 20


def test_training_table_marker_in_numeric_column_is_also_missing_in_text(tmp_path):
    values = ["N/A", "own"] * 20
    assert infer_table(tmp_path, values).X.isna().sum().tolist() == [20, 1]
    assert infer_table(tmp_path, values, categorical=["x"]).X["x"].notna().all()


def test_training_table_equivalent_spellings_are_merged(tmp_path):
    values = ["a b", "a  b", "a b", "Rent", "rent", "Rent", "RENT.", "café", "cafe\u0301", "café"]
    counts = infer_table(tmp_path, values * 4).X["x"].value_counts()
    assert counts.to_dict() == {"a b": 12, "Rent": 16, "café": 12}


def test_training_table_percent_and_currency_units_are_recorded(tmp_path):
    table = infer_table(tmp_path, ["13.56%", "0"] * 20)
    assert table.units["x"] == "%"
    assert table.X["x"].max() == 13.56
    assert infer_table(tmp_path, ["$9,500", "$12"] * 20).units["x"] == "$"


def test_training_table_large_integer_codes_keep_precision(tmp_path):
    values = [str(2**53 + 1), str(2**53), None, str(2**53 + 1)] * 10
    column = infer_table(tmp_path, values, categorical=["x"]).X["x"]
    assert list(column.cat.categories) == [2**53, 2**53 + 1]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", range(40)),
        ("x", [f"A{i}" for i in range(40)]),
        ("loan_id", range(7, 4007, 100)),
        ("ID", PERMUTATION),
        ("x", [f"{i * 9:05}" for i in range(40)]),
    ],
)
def test_training_table_identifier_is_dropped_and_reported(tmp_path, name, values):
    table = infer_table(tmp_path, values, name)
    assert table.identifier_names == [name]
    assert list(table.X) == ["n"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("amount_paid", range(1000, 41_000, 1000)),
        ("affordability_index", PERMUTATION**2),
        ("affordability_index", PERMUTATION),
    ],
)
def test_training_table_unique_amounts_remain_a_feature(tmp_path, name, values):
    assert infer_table(tmp_path, values, name).X[name].tolist() == list(values)


@pytest.mark.parametrize(("name", "values"), [("account_no", PERMUTATION**2), ("x", PERMUTATION)])
def test_training_table_possible_identifier_raises_unless_declared_numeric(tmp_path, name, values):
    with pytest.raises(ValueError, match=r"may be an identifier.*--drop.*--numeric"):
        infer_table(tmp_path, values, name)
    assert infer_table(tmp_path, values, name, numeric=[name]).X[name].tolist() == list(values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([*NUMERIC_TEXTS, "n.a."], "Line 41 .*'x' is mostly numbers, but contains 'n.a.'"),
        (["(12)", "(13)"] * 20, "'x' is mostly numbers"),
        ([f"2024-01-{1 + i % 9:02}" for i in range(40)], "'x' contains dates"),
        (["12%", "0.13"] * 20, "'x' has numbers with and without %"),
        ([f"C{i % 30}" for i in range(40)], "'x' .*like an identifier"),
        (["Aaa", "AAA"] * 20, "'x' .*may or may not be one category"),
        (["007", "7"] * 20, "'x' .*may or may not be one category"),
    ],
)
def test_training_table_ambiguous_column_raises_unless_categorical(tmp_path, values, message):
    with pytest.raises(ValueError, match=message):
        infer_table(tmp_path, values)
    assert infer_table(tmp_path, values, categorical=["x"]).X["x"].nunique() == len(set(values))


def test_header_detection_data_row_containing_target_name_is_not_header(tmp_path):
    path = tmp_path / "t.csv"
    frame = pd.DataFrame({"income": [4, 4, 2], "debt": [4, 3, 4], "bad": ["bad", "good", "bad"]})
    frame.to_csv(path)
    assert open_table(path, "bad").names == list(frame)

    frame.to_csv(path, header=False, index=False)
    for target in ("bad", "4", "outcome"):
        with pytest.raises(ValueError, match="no header"):
            open_table(path, target)


def test_header_detection_column_numbers_are_header(tmp_path):
    path = tmp_path / "t.csv"
    pd.DataFrame(np.eye(3, dtype=int)).to_csv(path, index=False)
    assert open_table(path, "1").names == ["0", "1", "2"]


def test_training_table_partition_columns_are_features(tmp_path):
    directory = tmp_path / "dataset"
    expected = pd.DataFrame({"term": [36, 60] * 20, "job": list("ab") * 20, "x": PERMUTATION / 2})
    expected.assign(y=1).to_parquet(directory, partition_cols=["term", "job"])
    actual = read_training_table(open_table(directory, "y"), "y").X[expected.columns]
    assert sorted(actual.to_numpy().tolist()) == sorted(expected.to_numpy().tolist())
