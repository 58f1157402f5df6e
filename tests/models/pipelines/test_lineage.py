"""Which feature each transformed column belongs to, and when that feature is missing."""

import numpy as np
import pandas as pd
import pytest
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.impute import IterativeImputer, MissingIndicator, SimpleImputer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import triad_mlflow as triad
from tests.helpers import get_channel_matrix
from tests.models import kinds
from tests.models.helpers import (
    DECIMAL_TRAIN,
    NUMERIC_TEST,
    NUMERIC_TRAIN,
    X_TEST,
    X_TRAIN,
    assert_output_matches_source,
    build_pipeline_explainer,
    reload_explainer,
)
from tests.models.kinds import custom_steps

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*converge")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["logistic", "one-hot, lightgbm"])
def test_reasons_name_input_columns_and_report_imputed_values_as_missing(name):
    explanation = kinds.get_explainer(name).explain(X_TEST)
    cited_features = set()
    for row_index, reasons in enumerate(explanation.reasons()):
        for reason in reasons:
            cited_features.add(reason.feature)
            is_missing = pd.isna(X_TEST.loc[row_index, reason.feature])
            assert (reason.subtype == "insufficient_missing") == is_missing
    assert {"Job", "Home"} <= cited_features <= set(X_TRAIN)
    assert triad.metrics.channel_mass(explanation, by_feature=True)["M"].idxmax() == "Income"


@pytest.mark.slow
def test_derived_ratio_is_missing_where_step_returns_null():
    explainer = kinds.get_explainer("own steps")
    explanation = explainer.explain(X_TEST)
    channels = explanation.channels.query("feature == 'burden'").reset_index()
    is_missing = X_TEST["Income"].isna()
    assert not channels["I"][is_missing].any()
    assert channels["M"][is_missing].all()
    np.testing.assert_array_equal(explanation.x[-1], X_TEST["Amount"] / X_TEST["Income"])
    assert explainer.input_names == list(X_TRAIN)


def test_derived_sum_that_skips_null_is_not_missing():
    _, explainer = build_pipeline_explainer(
        FunctionTransformer(custom_steps.sum_means),
        StandardScaler(),
        kinds.make_logistic(),
        X=X_TRAIN[["Income", "Assets", "Time"]],
    )
    explanation = explainer.explain(pd.DataFrame({"Income": [0, np.nan], "Assets": 50, "Time": 60}))
    reasons_with_zero, reasons_with_null = explanation.reasons("lower_is_better", cutoff=None)
    assert reasons_with_null == reasons_with_zero
    assert "means" in [reason.feature for reason in reasons_with_null]
    assert not explanation.channels["M"].any()


def test_derived_ratio_inside_branch_has_unscaled_value():
    ratio = make_pipeline(
        SimpleImputer(), FunctionTransformer(custom_steps.divide_columns), StandardScaler()
    )
    steps = ColumnTransformer(
        [("burden", ratio, ["Amount", "Income"]), ("rest", StandardScaler(), ["Time"])]
    )
    model, explainer = build_pipeline_explainer(
        steps, kinds.make_logistic(), missing_codes={"Income": [100]}
    )
    assert explainer.feature_names == ["Time", "Income", "Amount", "burden(Amount, Income)"]
    explanation = explainer.explain(X_TEST[["Amount", "Income", "Time"]])
    imputed_income = X_TEST["Income"].fillna(X_TRAIN["Income"].mean())
    np.testing.assert_allclose(explanation.x[-1], X_TEST["Amount"] / imputed_income)
    assert not explanation.contributions[["Income", "Amount"]].any(axis=None)
    assert_output_matches_source(explainer, model, X_TEST)


def test_crossed_categories_are_one_derived_feature():
    columns = ["Job", "Records"]
    model, explainer = build_pipeline_explainer(
        FunctionTransformer(custom_steps.combine_job_and_records),
        OneHotEncoder(handle_unknown="ignore"),
        kinds.make_logistic(),
        X=X_TRAIN[columns],
    )
    assert explainer.feature_names[2:] == ["job and records"]
    assert "fixed/yes" in explainer.bins["bin"].tolist()
    assert_output_matches_source(explainer, model, X_TEST[columns])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "derived_features"),
    [
        (preprocessing.PolynomialFeatures(2), ["Seniority Time"]),
        (PCA(1), ["pca0"]),
        (preprocessing.Normalizer(), ["Seniority (2)", "Time (2)"]),
        (preprocessing.SplineTransformer(), []),
        (preprocessing.PowerTransformer(), []),
        (preprocessing.QuantileTransformer(), []),
        (make_union(preprocessing.MinMaxScaler(), MissingIndicator(features="all")), []),
        (make_pipeline(StandardScaler(), RFE(kinds.make_logistic(), n_features_to_select=1)), []),
        (SelectFromModel(kinds.make_lightgbm()), []),
    ],
    ids=lambda value: type(value).__name__,
)
def test_library_step_outputs_map_to_input_or_derived_features(step, derived_features, tmp_path):
    columns = ["Seniority", "Time"]
    model, explainer = build_pipeline_explainer(step, kinds.make_logistic(), X=X_TRAIN[columns])
    assert explainer.feature_names == columns + derived_features
    assert_output_matches_source(reload_explainer(explainer, tmp_path), model, X_TEST[columns])


@pytest.mark.slow
def test_value_imputed_from_other_columns_belongs_to_imputed_column(tmp_path):
    model, explainer = build_pipeline_explainer(
        IterativeImputer(), StandardScaler(), kinds.make_logistic(), X=NUMERIC_TRAIN
    )
    assert explainer.feature_names == list(NUMERIC_TRAIN)
    assert_output_matches_source(reload_explainer(explainer, tmp_path), model, NUMERIC_TEST)
    is_missing = NUMERIC_TRAIN["Income"].isna().to_numpy()
    contributions = explainer.explain(NUMERIC_TRAIN).contributions["Income"][is_missing]
    missing_bin = explainer.bins.query("feature == 'Income'").iloc[0]
    assert missing_bin["f"] == pytest.approx(contributions.mean())
    assert missing_bin["sd"] == pytest.approx(contributions.std(ddof=0))


@pytest.mark.slow
def test_custom_step_receives_unseen_categories_and_its_codes_are_missing():
    def add_names_and_codes(X):
        return X[["Job", "Income", "Time"]].assign(
            Time=X["Time"].mask(X.index % 9 == 0, -9),
            name=[f"person {index}" for index in range(len(X))],
        )

    model, explainer = build_pipeline_explainer(
        custom_steps.IncomeByJobImputer(), kinds.make_lightgbm(), X=add_names_and_codes(X_TRAIN)
    )
    assert explainer.feature_names == ["Job", "Income", "Time"]
    jobs = np.resize(["farmer", "pilot", "fixed"], len(X_TEST))
    frame = add_names_and_codes(X_TEST).assign(Job=jobs)
    assert_output_matches_source(explainer, model, frame)
    explanation = explainer.explain(frame.drop(columns="name"))
    assert not get_channel_matrix(explanation, "I")[frame["Time"] == -9, 2].any()
    np.testing.assert_array_equal(get_channel_matrix(explanation, "oov")[:, 0], jobs != "fixed")


def test_outliers_masked_by_step_are_not_stored_as_missing_codes():
    X = DECIMAL_TRAIN
    assert 0 < (X["Amount"] > 3100).sum() < 20
    _, explainer = build_pipeline_explainer(
        FunctionTransformer(custom_steps.mask_amount_outliers),
        SimpleImputer(),
        kinds.make_logistic(),
        X=X,
    )
    assert not get_channel_matrix(explainer.explain(X), "M")[:, X.columns.get_loc("Amount")].any()
