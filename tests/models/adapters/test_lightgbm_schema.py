"""How the columns and categories of a LightGBM model are matched with the reference data."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.models import infer_signature
from scipy.special import expit

from tests.helpers import get_channel_matrix
from tests.models.helpers import (
    CREDIT,
    SYNTHETIC_SCORE,
    SYNTHETIC_X,
    SYNTHETIC_Y,
    build_explainer,
    load_wrapped_model,
    log_source_model,
    reconstruct_score,
    reload_explainer,
    run_wrap,
    train_lightgbm,
)
from tests.models.helpers import CREDIT_X as X
from tests.models.helpers import CREDIT_Y as Y


@pytest.mark.slow
@pytest.mark.parametrize("is_additive", [False, True])
@pytest.mark.parametrize(
    "reference_dtypes",
    [{}, {"word": object, "ordered": int}, str],
    ids=["category", "text", "all text"],
)
def test_categories_of_any_dtype_are_matched_by_value(is_additive, reference_dtypes):
    words = np.array(["z", "a", "m", "k"])[np.digitize(SYNTHETIC_X["x1"], [-1, 0, 1])]
    grades = np.digitize(SYNTHETIC_SCORE, [-1, 1]) * 10
    frame = pd.DataFrame(
        {
            "integer": np.array([40, 3, 17, 0])[np.digitize(SYNTHETIC_X["x2"], [-2, 0, 2])],
            "x0": SYNTHETIC_X["x0"],
            "word": pd.Categorical(words, ["m", "z", "k", "a"]),
            "ordered": pd.Categorical(grades, [20, 10, 0], ordered=True),
        }
    )
    params = {"min_data_per_group": 5}
    if is_additive:
        params["interaction_constraints"] = [[0], [1], [2], [3]]
    booster = train_lightgbm(
        frame, SYNTHETIC_Y, params, round_count=60, categorical_feature=["integer", "word"]
    )
    assert booster.feature_importance().all()
    explainer = build_explainer(booster, frame.astype(reference_dtypes), SYNTHETIC_Y, n_bags=3)

    X_test = frame.astype({"word": object, "ordered": float})
    X_test.loc[:20, ["integer", "word", "ordered"]] = 99, "new", np.nan
    expected = booster.predict(X_test.astype({"word": "category", "ordered": "category"}))
    actual = expit(reconstruct_score(explainer.explain(X_test)))
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_reference_columns_are_matched_by_sanitized_name():
    frame = SYNTHETIC_X.set_axis(["loan amount", "x1", "x2"], axis=1)
    X_ref = frame.assign(extra=1).iloc[:, ::-1]
    explainer = build_explainer(train_lightgbm(frame, SYNTHETIC_Y), X_ref, SYNTHETIC_Y, n_bags=3)
    assert explainer.feature_names == ["loan amount", "x1", "x2"]


@pytest.mark.slow
def test_integer_categories_fractions_are_truncated_and_negatives_missing(tmp_path):
    frame = X.assign(job=CREDIT["Job"].factorize()[0], home=CREDIT["Home"].factorize()[0])
    booster = train_lightgbm(frame, Y, round_count=60, categorical_feature=["job", "home"])
    X_test = frame[:600].assign(home=np.resize([2.5, 0.9, -0.5, -1, -7.5, 99.5], 600))
    explanation = reload_explainer(build_explainer(booster, frame, Y), tmp_path).explain(X_test)
    np.testing.assert_array_equal(explanation.output, booster.predict(X_test))
    is_negative = (X_test["home"] <= -1).to_numpy()
    assert not get_channel_matrix(explanation, "I")[is_negative, -1].any()
    np.testing.assert_array_equal(get_channel_matrix(explanation, "M")[:, -1] != 0, is_negative)


def test_integer_array_is_rounded_to_float32_like_lightgbm(tmp_path):
    array = X.fillna(0).to_numpy(np.int64) + np.array([2**28, 0, 0, 2**30, 0])
    booster = train_lightgbm(array, Y)
    assert not np.array_equal(booster.predict(array), booster.predict(array.astype(float)))
    explainer = reload_explainer(build_explainer(booster, array, Y), tmp_path)
    np.testing.assert_array_equal(explainer.probability(array), booster.predict(array))
    assert build_explainer(booster, array.astype(float), Y).mode == "shap"


def make_count_and_band_frame(counts):
    """Return rows that end with a count and an ordered category of similar small integers."""
    band = pd.qcut(X["Seniority"], 7, labels=range(7))
    return X.drop(columns="Seniority").assign(count=counts, band=band)


@pytest.mark.slow
def test_wrap_ordered_category_is_identified_by_training_range(store):
    counts = CREDIT["Debt"].fillna(0) // 500 + Y * (X.index % 9 == 0) * 8
    frame = make_count_and_band_frame(counts.clip(0, 10))
    booster = train_lightgbm(frame, Y)
    assert booster.feature_importance()[-2:].all()
    run_wrap(log_source_model(mlflow.lightgbm, booster), frame, Y)
    np.testing.assert_array_equal(load_wrapped_model().probability(frame), booster.predict(frame))


@pytest.mark.slow
def test_wrap_ambiguous_category_requires_option_or_signature(store):
    frame = make_count_and_band_frame((X["Price"] // 400).clip(0, 6).astype(float))
    booster = train_lightgbm(frame, Y)
    unsigned_uri = log_source_model(mlflow.lightgbm, booster)
    signed_uri = log_source_model(mlflow.lightgbm, booster, signature=infer_signature(frame))
    assert "which of 'count', 'band'" in run_wrap(unsigned_uri, frame, Y, exit_code=2)

    X_test = frame.assign(count=9.0)
    for model_uri, options in [(unsigned_uri, ["--categorical=band"]), (signed_uri, [])]:
        run_wrap(model_uri, frame, Y, *options)
        actual = load_wrapped_model().probability(X_test)
        np.testing.assert_array_equal(actual, booster.predict(X_test))


@pytest.mark.slow
def test_wrap_parses_markers_percentages_and_long_integer_codes(store):
    codes = pd.array(2**60 + CREDIT["Job"].factorize()[0] % 4, "Int64")
    frame = X.assign(job=pd.Categorical(pd.Series(codes).mask(X.index % 50 == 0)))
    booster = train_lightgbm(frame, Y)
    formatted = frame.astype({"job": "Int64"}).assign(
        Income=X["Income"].fillna(-999), Time=X["Time"].astype(str) + "%"
    )
    run_wrap(log_source_model(mlflow.lightgbm, booster), formatted, Y, "--missing=-999")
    actual = load_wrapped_model().probability(formatted)
    np.testing.assert_array_equal(actual, booster.predict(frame))
