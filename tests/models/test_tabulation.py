"""The bin tables of additive models."""

import lightgbm as lgb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import triad_mlflow as triad
from tests.models import kinds
from tests.models.helpers import NUMERIC_TRAIN, X_TRAIN

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.slow
@settings(max_examples=40)
@given(
    name=st.sampled_from(["logistic", "xgboost stumps", "bins and dummies", "weight of evidence"]),
    feature=st.sampled_from(list(NUMERIC_TRAIN)),
    range_fraction=st.floats(0, 1),
)
def test_bin_table_reproduces_contribution(name, feature, range_fraction):
    explainer = kinds.get_explainer(name)
    values = X_TRAIN[feature]
    value = values.min() + range_fraction * (values.max() - values.min())
    bin_row = explainer.bins.query("feature == @feature and lower <= @value < upper").squeeze()
    linear_part = bin_row.get("slope", 0) * (value - bin_row.get("at", 0))
    expected = bin_row["f"] + np.nan_to_num(linear_part)

    frame = kinds.KINDS[name].typed(X_TRAIN.dropna()[:1]).assign(**{feature: value})
    actual = explainer.explain(frame).contributions[feature].item()
    assert actual == pytest.approx(expected, abs=1e-9)


def test_support_weights_of_bare_model_equal_those_in_pipeline(portfolio):
    X, y = portfolio
    X = X.select_dtypes("number")
    constraints = [[index] for index in range(X.shape[1])]
    model = lgb.LGBMClassifier(
        n_estimators=60, num_leaves=4, interaction_constraints=constraints, verbose=-1
    )
    pipeline = make_pipeline(FunctionTransformer(), model).fit(X, y)

    bare, piped = (
        triad.TriadExplainer(source, X_ref=X, y_ref=y, n_bags=4).explain(X).channels["w"]
        for source in (model, pipeline)
    )
    assert bare.between(0.1, 0.9).any()
    np.testing.assert_allclose(bare, piped, atol=1e-9)
