"""Encoding of model input: equivalent formats give one result, and invalid input is rejected."""

import datetime
from decimal import Decimal

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas._libs.parsers import STR_NA_VALUES

import triad_mlflow as triad
from tests.helpers import assert_same
from triad_mlflow.data.columns import Column
from triad_mlflow.data.levels import Levels
from triad_mlflow.data.schema import Schema


def to_objects(frame):
    """Return `frame` with object columns, and None for missing values."""
    return frame.astype(object).where(frame.notna(), None)


def to_padded_text(frame):
    return to_objects(frame).map(lambda value: "" if value is None else f" {value} ")


def to_upper_case(frame):
    return frame.assign(housing=frame["housing"].str.upper()).rename(columns=str.upper)


def to_decimals(frame):
    return frame.assign(debt_to_income=[Decimal(str(value)) for value in frame["debt_to_income"]])


def append_incomplete_record(frame):
    return [*frame.to_dict("records"), frame.drop(columns="late").iloc[0].to_dict()]


CONVERTERS = {
    "objects": to_objects,
    "nullable": lambda frame: frame.astype({"grade": int}).convert_dtypes(),
    "arrow": lambda frame: frame.astype({"grade": int}).convert_dtypes(dtype_backend="pyarrow"),
    "categories": lambda frame: frame.astype("category"),
    "text": lambda frame: to_objects(frame).map(str).where(frame.notna()).astype("string"),
    "padded text": to_padded_text,
    "upper case": to_upper_case,
    "reordered and extra": lambda frame: frame.iloc[:, ::-1].assign(note=[{}] * len(frame)),
    "duplicate index": lambda frame: frame.set_axis(["same"] * len(frame)),
    "integers for floats": lambda frame: frame.astype({"annual_income": np.int32, "late": int}),
    "floats for codes": lambda frame: frame.astype({"grade": float, "purpose": float}),
    "decimals": to_decimals,
    "records": lambda frame: to_objects(frame).to_dict("records"),
    "columns": lambda frame: to_objects(frame).to_dict("list"),
    "array": lambda frame: frame.to_numpy(),
    "nested lists": lambda frame: to_objects(frame).to_numpy().tolist(),
    "arrow table": pa.Table.from_pandas,
}
MIXED_VALUES = st.sampled_from(
    [None, np.nan, "", "NA", 1, 1.0, True, "1", "true", 2.5, "2.5", " 2.50", "$2.5", "1,234.5",
     "1,5", "1.234", 2**53 + 1, "rent", "Rent\0", "rent\0x", "007", 7]
)  # fmt: skip


@pytest.fixture(scope="module")
def pyfunc_models(saved):
    return {kind: mlflow.pyfunc.load_model(path) for kind, path in saved.items()}


@pytest.mark.parametrize("input_format", CONVERTERS)
def test_predict_any_input_format_gives_same_result(
    explainer, pyfunc_models, kind, holdout, input_format
):
    frame = holdout[explainer.feature_names][:60]
    assert frame["housing"].isna().any()
    assert (frame["housing"] == "None").any()
    expected = explainer.explain(frame).to_frame(channels=True).to_dict("records")

    # In the batch of one row, the `housing` column is entirely null.
    for row_count in (60, 1):
        model_input = CONVERTERS[input_format](frame[:row_count])
        actual = pyfunc_models[kind].predict(model_input, params={"output": "channels"})
        assert_same(actual.to_dict("records"), expected[:row_count])


def test_explain_single_record_or_empty_input_matches_frame_output(explainer, holdout):
    expected = explainer.explain(holdout[:1]).to_frame()
    for record in (holdout.iloc[0], holdout.iloc[0].to_dict()):
        actual = explainer.explain(record).to_frame()
        assert_same(actual.to_dict("records"), expected.to_dict("records"))

    for empty_input in (holdout[:0], []):
        explanation = explainer.explain(empty_input)
        assert explanation.to_frame().columns.equals(expected.columns)
        assert len(explanation.reasons(stability=True)) == 0
        assert len(explainer.predict(empty_input)) == 0


def test_explain_frame_is_not_modified(explainer, holdout):
    original = holdout.copy(deep=True)
    explanation = explainer.explain(holdout)
    pd.testing.assert_frame_equal(holdout, original)
    assert explanation.to_frame().index.equals(holdout.index)


@pytest.mark.parametrize("row_count", [1, 40])
@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("loan_amount", "lots", "'loan_amount' is numeric but contains the text 'lots'"),
        ("loan_amount", "1,5", "'loan_amount' is numeric"),
        ("loan_amount", "1_000", "'loan_amount' is numeric"),
        ("loan_amount", "94.000 €", "the decimal mark is unknown"),
        ("loan_amount", "12%", "25% as 25 or as 0.25"),
        ("loan_amount", pd.Timestamp("2024-01-02"), "'loan_amount' contains Timestamp"),
        ("loan_amount", pd.Timedelta(days=1), "'loan_amount' contains Timedelta"),
        ("housing", datetime.date(2024, 1, 2), "'housing' contains datetime.date"),
        ("housing", 2, "'housing' has text categories such as .* not a numeric code"),
        ("Housing", "own", "'housing' appears 2 times"),
    ],
)
def test_predict_invalid_column_raises(pyfunc_models, holdout, column, value, message, row_count):
    with pytest.raises(ValueError, match=message):
        pyfunc_models["gam"].predict(holdout[:row_count].assign(**{column: value}))


@pytest.mark.parametrize("row_count", [1, 40])
@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        pytest.param("loan_amount", 10**400, "'loan_amount'", id="overflow"),
        ("loan_amount", {"a": 1}, "'loan_amount' contains {'a': 1}"),
        ("housing", ["rent"], r"'housing' contains \['rent'\] of type list"),
    ],
)
def test_predict_unsupported_object_raises(
    pyfunc_models, holdout, column, value, message, row_count
):
    values = pd.Series([value] * row_count, dtype=object)
    with pytest.raises(ValueError, match=message):
        pyfunc_models["gam"].predict(holdout[:row_count].assign(**{column: values}))


@pytest.mark.parametrize("row_count", [1, 40])
@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        (lambda frame: frame.drop(columns="housing"), "Missing column 'housing'"),
        (
            lambda frame: pd.concat([frame, frame["loan_amount"]], axis=1),
            "'loan_amount' appears 2 times",
        ),
        (lambda frame: frame.to_numpy(), "exactly the model's 10 columns"),
        (append_incomplete_record, "'late' is absent"),
        (lambda _: [[1] * 10, [1] * 9], "position 1 is not a list of 10 values"),
        (lambda _: "text", "Expected a DataFrame"),
    ],
)
def test_predict_invalid_structure_raises(
    pyfunc_models, holdout, corrupt_input, message, row_count
):
    with pytest.raises(ValueError, match=message):
        pyfunc_models["gam"].predict(corrupt_input(holdout[:row_count]))


def test_encode_value_matching_two_categories_raises():
    column = Column("code", Levels(["07", "007", "Rent", "rent", "12345678901234567891"]))
    assert column.encode_values(np.array(["007", "rent", "12345678901234567892"])).tolist() == [
        1,
        3,
        5,
    ]
    for value in (7, "RENT"):
        with pytest.raises(ValueError, match=r"'code' contains .* which could mean"):
            column.encode_values(np.array([value]))


def test_explain_declared_missing_markers_are_missing(fits, holdout):
    explainer = triad.TriadExplainer(fits["gam"], missing_markers=["?", "-999"])
    expected = explainer.explain(holdout.assign(housing=None, bureau_score=None)).channels
    for housing, bureau_score in [("?", "?"), (-999.0, -999)]:
        frame = holdout.assign(housing=housing, bureau_score=bureau_score)
        pd.testing.assert_frame_equal(explainer.explain(frame).channels, expected)


@pytest.mark.parametrize("marker", sorted(STR_NA_VALUES))
def test_encode_pandas_na_marker_is_missing_unless_it_is_a_category(marker):
    values = pd.Series([marker, "1"] * 10, dtype=object)
    for column in (Column("x"), Column("x", Levels(["1", "rent"]))):
        for batch in (values, values[:2], values.astype("string")):
            assert np.isnan(column.encode_values(batch)).tolist() == [True, False] * (
                len(batch) // 2
            )
    assert Column("x", Levels(["1", marker])).encode_values(values[:2]).tolist() == [1, 0]


def test_encode_large_integer_code_with_null_keeps_precision_or_raises():
    code = 2**53 + 1
    schema = Schema((Column("code", Levels([code - 1, code])),))
    for model_input in (
        {"code": [code, None]},
        {"code": pd.Series([code, None], dtype="Int64")},
        [{"code": code}, {"code": None}],
        [[code], [np.nan]],
        pa.table({"code": [code, None]}),
    ):
        np.testing.assert_array_equal(schema.encode_rows(model_input), [[1, np.nan]])

    with pytest.raises(ValueError, match="send the codes as text or Int64"):
        schema.encode_rows(pd.DataFrame({"code": [code, None]}))
    with pytest.raises(ValueError, match="cannot represent all its digits"):
        Column("code", Levels([2**24, 2**24 + 1])).encode_values(np.float32([2**24 + 1]))


def try_encode(column, values):
    """Return the encoded values, or None if `column` rejects them."""
    try:
        return column.encode_values(pd.Series(values, dtype=object))
    except ValueError:
        return None


@given(st.lists(MIXED_VALUES, min_size=1, max_size=40))
def test_encode_value_is_independent_of_batch(values):
    for column in (Column("x"), Column("x", Levels([1, 2.5, "rent", "007", 2**53 + 1]))):
        single_results = [try_encode(column, [value]) for value in values]
        batch_result = try_encode(column, values)
        if any(result is None for result in single_results):
            assert batch_result is None
        else:
            assert batch_result is not None
            np.testing.assert_array_equal(batch_result, np.concatenate(single_results))


def test_fit_text_in_numeric_column_raises():
    with pytest.raises(ValueError, match=r"'a' mixes numbers with text such as 'n.a.'"):
        triad.fit_lgbm_gam(pd.DataFrame({"a": [1.5, 2, "n.a.", 4]}), [0, 1, 0, 1])


def test_input_above_size_limit_raises(explainers):
    with pytest.raises(ValueError, match="limit of 2,000,000 per call"):
        explainers["gam"].explain(np.broadcast_to(0.0, (2_000_001, 10)))
    with pytest.raises(ValueError, match="1 to 2,000 features"):
        triad.fit_lgbm(np.zeros((2, 2001)), [0, 1])
    with pytest.raises(ValueError, match="'id' has 10,001 categories"):
        triad.fit_lgbm(pd.DataFrame({"id": np.arange(10_001).astype(str)}), np.arange(10_001) % 2)
