"""Saving a loaded model again, and the libraries that a saved model requires."""

import pandas as pd
import pytest

import triad_mlflow as triad
from tests.models import kinds
from tests.models.helpers import X_TEST, reload_explainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OPTIONAL_PACKAGES = {
    "catboost",
    "category-encoders",
    "interpret-core",
    "lightgbm",
    "optbinning",
    "treelite",
    "xgboost",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["calibrated, three pipelines", "smote, logistic", "catboost", "imputer, ebm"]
)
def test_save_model_loaded_model_saved_again_is_unchanged(name, get_saved_path, tmp_path):
    resaved = reload_explainer(triad.load_model(get_saved_path(name)), tmp_path)
    X = kinds.KINDS[name].typed(X_TEST[:50])
    expected = kinds.get_explainer(name).explain(X).channels
    pd.testing.assert_frame_equal(resaved.explain(X).channels, expected, check_exact=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("logistic", set()),
        ("ebm", {"interpret-core"}),
        ("one-hot, lightgbm", {"lightgbm"}),
        ("sparse, xgboost", {"xgboost", "treelite"}),
        ("catboost", {"catboost"}),
        ("optbinning scorecard", {"optbinning"}),
    ],
)
def test_save_model_pins_only_required_packages(name, expected, get_saved_path):
    requirements = (get_saved_path(name) / "requirements.txt").read_text().split()
    packages = {line.partition("==")[0].removesuffix("-cpu") for line in requirements}
    assert packages & OPTIONAL_PACKAGES == expected
    assert {"scikit-learn", "numba"} <= packages
