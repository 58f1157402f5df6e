"""The input columns of a pipeline: their dtypes, categories and missing markers."""

import category_encoders as ce
import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import triad_mlflow as triad
from tests.helpers import get_channel_matrix
from tests.models import kinds
from tests.models.helpers import (
    DECIMAL_TRAIN,
    NUMERIC_TRAIN,
    X_TEST,
    X_TRAIN,
    Y_TRAIN,
    assert_output_matches_source,
    build_pipeline_explainer,
    load_wrapped_model,
    log_source_model,
    reload_explainer,
    run_wrap,
)
from tests.models.kinds import custom_steps

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*converge")


def make_one_hot_transformer(columns):
    encoder = OneHotEncoder(handle_unknown="ignore")
    return make_column_transformer((encoder, columns), remainder="passthrough")


def make_text_marker_frame():
    """Return two text columns in which "?" stands for a missing value."""
    frame = X_TRAIN[["Job", "Home"]].fillna("?")
    frame.loc[::20, "Job"] = "?"
    return frame


def test_imputer_numeric_marker_is_missing():
    X = NUMERIC_TRAIN.fillna(-999)
    imputer = SimpleImputer(missing_values=-999, add_indicator=True)
    _, explainer = build_pipeline_explainer(imputer, kinds.make_lightgbm(), X=X)
    income_missingness = get_channel_matrix(explainer.explain(X), "M")[
        :, X.columns.get_loc("Income")
    ]
    np.testing.assert_array_equal(income_missingness != 0, NUMERIC_TRAIN["Income"].isna())


def test_imputer_text_marker_is_missing():
    X = make_text_marker_frame()
    imputer = SimpleImputer(missing_values="?", strategy="most_frequent")
    encoder = OneHotEncoder(handle_unknown="ignore")
    _, explainer = build_pipeline_explainer(imputer, encoder, kinds.make_logistic(), X=X)
    explanation = explainer.explain(X)
    np.testing.assert_array_equal(get_channel_matrix(explanation, "M") != 0, X == "?")
    assert not get_channel_matrix(explanation, "oov").any()


def test_explainer_undeclared_text_marker_in_reference_raises():
    X = make_text_marker_frame()
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), kinds.make_logistic())
    model.fit(X.mask(X == "?"), Y_TRAIN)
    with pytest.raises(ValueError, match=r"'Job' is '\?' in 10\d reference rows.*missing_markers"):
        triad.TriadExplainer(model, X_ref=X, y_ref=Y_TRAIN)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "X"),
    [
        ([SimpleImputer()], NUMERIC_TRAIN.astype({"Income": "Int64"})),
        ([make_column_transformer((SimpleImputer(), [0, 2, 4]))], NUMERIC_TRAIN.to_numpy()),
        (
            [FunctionTransformer(custom_steps.mutate_amount), SimpleImputer()],
            NUMERIC_TRAIN.astype(float),
        ),
        ([custom_steps.PercentileEncoder()], DECIMAL_TRAIN),
    ],
    ids=["nullable", "array with unused columns", "in place", "percentiles"],
)
def test_explain_common_preprocessing_matches_source_and_preserves_input(steps, X):
    original = X.copy()
    model, explainer = build_pipeline_explainer(*steps, kinds.make_lightgbm(), X=X)
    np.testing.assert_array_equal(explainer.explain(X).output, model.predict_proba(X.copy())[:, 1])
    assert pd.DataFrame(X).equals(pd.DataFrame(original))


def test_encoded_integer_column_is_categorical():
    X = X_TRAIN[["Job", "Time"]].assign(Job=X_TRAIN["Job"].factorize()[0] * 10)
    steps = make_one_hot_transformer(["Job"])
    model, explainer = build_pipeline_explainer(steps, kinds.make_logistic(), X=X)
    frame = X[:3].assign(Job=[10, 15, 20])
    assert get_channel_matrix(explainer.explain(frame), "oov")[:, 0].tolist() == [
        False,
        True,
        False,
    ]
    assert_output_matches_source(explainer, model, frame)


@pytest.mark.slow
@pytest.mark.parametrize("has_signature", [False, True])
def test_wrap_restores_category_types_that_encoder_learned(store, has_signature):
    has_home = X_TRAIN["Home"].notna() & (X_TRAIN.index % 9 > 0)
    X = X_TRAIN[["Time"]].assign(
        Home=X_TRAIN["Home"].astype(object).where(has_home, None),
        grade=(X_TRAIN["Seniority"] // 8).astype(str),
        late=X_TRAIN["Records"] == "yes",
    )
    model = make_pipeline(
        make_one_hot_transformer(["Home", "grade", "late"]), kinds.make_logistic()
    )
    model_uri = log_source_model(
        mlflow.sklearn,
        model.fit(X, Y_TRAIN),
        signature=mlflow.models.infer_signature(X) if has_signature else None,
        serialization_format="cloudpickle",
    )
    run_wrap(model_uri, X.assign(note="x"), Y_TRAIN)
    assert_output_matches_source(load_wrapped_model(), model, X)


def test_pipeline_fitted_on_array_matches_source():
    array = NUMERIC_TRAIN.to_numpy()
    model, explainer = build_pipeline_explainer(SimpleImputer(), kinds.make_xgboost(), X=array)
    assert_output_matches_source(explainer, model, array)


@pytest.mark.slow
def test_pipeline_fitted_with_global_pandas_output_loads_without_it(tmp_path):
    scaler = make_column_transformer((StandardScaler(), ["Income"]), remainder="passthrough")
    with config_context(transform_output="pandas"):
        model, explainer = build_pipeline_explainer(
            SimpleImputer(), scaler, kinds.make_logistic(), X=NUMERIC_TRAIN
        )
        expected = model.predict_proba(NUMERIC_TRAIN)[:, 1]
    actual = reload_explainer(explainer, tmp_path).probability(NUMERIC_TRAIN)
    np.testing.assert_allclose(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_estimator",
    [kinds.make_lightgbm, lambda: kinds.make_xgboost(enable_categorical=True), kinds.make_ebm],
    ids=["lightgbm", "xgboost", "ebm"],
)
def test_category_columns_pass_through_to_estimator(make_estimator, tmp_path):
    steps = make_column_transformer(
        (SimpleImputer(), kinds.NUMERIC_SELECTOR),
        (ce.WOEEncoder(), ["Home"]),
        remainder="passthrough",
    )
    model, explainer = build_pipeline_explainer(
        steps.set_output(transform="pandas"), make_estimator(), X=kinds.cast_to_categories(X_TRAIN)
    )
    loaded = reload_explainer(explainer, tmp_path)
    assert_output_matches_source(loaded, model, kinds.cast_to_categories(X_TEST))
    mass = triad.metrics.channel_mass(explainer.explain(X_TEST), by_feature=True)
    assert mass.loc["Job", "I"] > 0.7


def test_explain_row_that_source_cannot_score_raises_with_position_and_column():
    steps = make_column_transformer((OneHotEncoder(), ["Records"]), ("passthrough", ["Time"]))
    _, explainer = build_pipeline_explainer(steps, kinds.make_logistic())
    for column, value, description in [
        ("Time", np.nan, "missing"),
        ("Records", "maybe", "the unseen category 'maybe'"),
    ]:
        frame = X_TEST.assign(**{column: X_TEST[column].mask(X_TEST.index == 77, value)})
        with pytest.raises(ValueError, match=f"position 77, where '{column}' is {description}"):
            explainer.explain(frame)
    assert np.isnan(explainer.bins.query("bin == '(unseen)'")["f"].item())
