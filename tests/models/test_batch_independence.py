"""A row has the same explanation alone and in any batch, for every kind of model and interface."""

import json
from functools import cache

import category_encoders as ce
import mlflow
import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from tests.helpers import POLICY, assert_same, run_cli
from tests.models import kinds
from tests.models.helpers import (
    X_TEST,
    X_TRAIN,
    Y_TRAIN,
    build_explainer,
    format_trust_options,
    save_explainer,
)
from tests.models.kinds import CREDIT_FEATURES, KINDS, TEXT_COLUMNS, custom_steps

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RECORDS = json.loads(X_TEST[:300].to_json(orient="records", double_precision=15))
NUMBER_EDITS = [None, 36.5, 37, "48", 48.0, True, 3000]
TEXT_EDITS = [None, "astronaut", "7", "Rent"]
EDITS = [
    (name, value)
    for name in CREDIT_FEATURES
    for value in (TEXT_EDITS if name in TEXT_COLUMNS else NUMBER_EDITS)
]
EDITED_RECORDS = st.builds(
    lambda record, edits: record | dict(edits),
    st.sampled_from(RECORDS),
    st.lists(st.sampled_from(EDITS), max_size=3),
)
# This batch has more combinations of dtypes than the predictor scores separately without a check.
ONE_RECORD_PER_EDIT = [
    record | {name: value} for record, (name, value) in zip(RECORDS, EDITS, strict=False)
]


def make_text_cast_encoder():
    """Return an encoder that depends on the column's dtype, since it tells 60 from 60.0."""
    cast = FunctionTransformer(custom_steps.cast_to_text)
    return make_pipeline(cast, OneHotEncoder(handle_unknown="ignore"))


@cache
def build_text_cast_explainer():
    """Return a model that encodes the integer column `Time` as text, and its explainer."""
    scaler = make_pipeline(SimpleImputer(), StandardScaler())
    steps = make_column_transformer(
        (make_text_cast_encoder(), ["Time"]), (scaler, ["Seniority", "Income", "Assets", "Amount"])
    )
    model = make_pipeline(steps, kinds.make_logistic()).fit(X_TRAIN, Y_TRAIN)
    return model, build_explainer(model, X_TRAIN, Y_TRAIN, reasons=POLICY)


def explain_individually(explainer, records):
    """Return the records that the model accepts, and their results from one call each."""
    accepted_records = []
    results = []
    for record in records:
        try:
            results += explainer.explain([record]).to_records(channels=True)
        except ValueError:
            continue
        accepted_records.append(record)
    return accepted_records, results


def assert_file_matches(path, expected_results):
    rows = pd.read_parquet(path).to_dict("records")
    for row, expected in zip(rows, expected_results, strict=True):
        for key in ("score", "I", "D", "M"):
            assert row[key] == pytest.approx(expected[key], rel=1e-9, abs=1e-9)
        features = [row[f"reason_{rank}_feature"] for rank in range(1, 5)]
        expected_features = [reason["feature"] for reason in expected["reasons"]]
        assert list(filter(pd.notna, features)) == expected_features
        for rank, reason in enumerate(expected["reasons"], 1):
            for key in ("subtype", "side", "value"):
                actual = row[f"reason_{rank}_{key}"]
                assert (None if pd.isna(actual) else actual) == reason[key]


def assert_batch_independent(explainer, model_path, trusted_types, directory):
    """Compare single rows with batches given to `explain`, the pyfunc and the command."""
    pyfunc = mlflow.pyfunc.load_model(model_path)
    trust_options = format_trust_options(trusted_types)
    input_path = directory / "rows.csv"
    output_path = directory / "output.parquet"

    @settings(max_examples=3)
    @given(st.lists(EDITED_RECORDS, min_size=2, max_size=6))
    @example(ONE_RECORD_PER_EDIT)
    def check_batch(edited_records):
        records, expected = explain_individually(explainer, [*RECORDS[-3:], *edited_records])
        assert len(records) >= 3
        frame = pd.DataFrame(records)
        for batch in (records, frame):
            assert_same(explainer.explain(batch).to_records(channels=True), expected, 1e-9)
        response = pyfunc.predict(records, {"output": "channels"})
        assert_same(response.to_dict("records"), expected, 1e-9)
        frame.to_csv(input_path, index=False)
        run_cli("explain", model_path, input_path, "-o", output_path, *trust_options)
        assert_file_matches(output_path, expected)

    check_batch()


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_explain_any_kind_is_batch_independent(name, get_saved_path, tmp_path):
    explainer = kinds.get_explainer(name)
    assert_batch_independent(explainer, get_saved_path(name), KINDS[name].custom_types, tmp_path)


@pytest.mark.slow
def test_explain_integers_cast_to_text_is_batch_independent(tmp_path):
    _, explainer = build_text_cast_explainer()
    trusted_types = [custom_steps.cast_to_text]
    path = save_explainer(explainer, tmp_path / "model", trusted_types)
    assert_batch_independent(explainer, path, trusted_types, tmp_path)


@pytest.mark.slow
def test_explain_target_encoded_integers_is_batch_independent(tmp_path):
    model = make_pipeline(
        ce.TargetEncoder(cols=["Time", *TEXT_COLUMNS]), SimpleImputer(), kinds.make_lightgbm()
    )
    explainer = build_explainer(model.fit(X_TRAIN, Y_TRAIN), X_TRAIN, Y_TRAIN, reasons=POLICY)
    path = save_explainer(explainer, tmp_path / "model")
    assert_batch_independent(explainer, path, (), tmp_path)


@pytest.mark.parametrize("non_integer", [None, 36.5])
def test_probability_non_integer_row_keeps_other_rows_integer(non_integer):
    model, explainer = build_text_cast_explainer()
    actual = explainer.probability([*RECORDS, RECORDS[0] | {"Time": non_integer}])
    expected = model.predict_proba(X_TEST[: len(RECORDS)])[:, 1]
    np.testing.assert_allclose(actual[:-1], expected, rtol=1e-12)


def test_probability_row_that_changes_array_dtype_raises():
    X = X_TRAIN[["Time", "Seniority"]].to_numpy()
    model = make_pipeline(*make_text_cast_encoder(), kinds.make_logistic()).fit(X, Y_TRAIN)
    explainer = build_explainer(model, X, Y_TRAIN)
    np.testing.assert_allclose(explainer.probability(X.astype(float)), model.predict_proba(X)[:, 1])
    with pytest.raises(ValueError, match="cannot score the row at position 1"):
        explainer.probability(np.array([[60, 5], [60, np.nan]]))
