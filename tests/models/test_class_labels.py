"""Which class a model's probability refers to."""

import lightgbm as lgb
import numpy as np
import pytest

import triad_mlflow as triad
from tests.helpers import POLICY, fit_kind
from tests.models.helpers import (
    CREDIT_X,
    CREDIT_Y,
    build_explainer,
    get_internal_model,
    reload_explainer,
    train_lightgbm,
)
from tests.models.helpers import SYNTHETIC_X as X
from tests.models.helpers import SYNTHETIC_Y as Y

TEXT_LABELS = np.where(Y == 1, "bad", "good")


def test_predict_text_labels_with_class_weights_matches_source():
    model = lgb.LGBMClassifier(n_estimators=25, class_weight={"bad": 8, "good": 1}, verbose=-1)
    explainer = build_explainer(model.fit(X, TEXT_LABELS), X, TEXT_LABELS, n_bags=3)
    np.testing.assert_array_equal(explainer.predict(X), model.predict(X))
    np.testing.assert_array_equal(explainer.probability(X), model.predict_proba(X)[:, 1])


def test_explainer_booster_positive_class_is_inferred_from_scores():
    explainer = build_explainer(train_lightgbm(X, Y), X, TEXT_LABELS, n_bags=3)
    assert get_internal_model(explainer).target.classes == ("good", "bad")


def test_explainer_fit_function_that_inverts_labels_requires_pos_label():
    fit = triad.fit_bagged(lambda X, y, seed: train_lightgbm(X, 1 - y), X, Y, n_bags=2)
    with pytest.raises(ValueError, match="pos_label"):
        triad.TriadExplainer(fit)
    explainer = triad.TriadExplainer(fit.booster, X_ref=X, bag_boosters=fit, pos_label=0)
    assert (explainer.predict(X) == Y).mean() > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("classes", [("Good", "Bad"), (1, 2), (-1, 1)], ids=str)
def test_reasons_labels_other_than_zero_and_one_require_pos_label(classes, kind, tmp_path):
    y = np.array(classes)[CREDIT_Y]
    fit = fit_kind(kind, CREDIT_X, y, n_bags=2)
    loaded = reload_explainer(triad.TriadExplainer(fit), tmp_path)
    with pytest.raises(ValueError, match="pos_label"):
        triad.TriadExplainer(fit, reasons=POLICY)
    with pytest.raises(ValueError, match="pos_label"):
        triad.TriadExplainer(fit.booster, X_ref=CREDIT_X, y_ref=y, reasons=POLICY)
    with pytest.raises(ValueError, match="pos_label"):
        loaded.explain(CREDIT_X).reasons("lower_is_better")
    with pytest.raises(ValueError, match="gives the probability of"):
        triad.TriadExplainer(fit, pos_label=min(classes), reasons=POLICY)

    explainer = triad.TriadExplainer(fit, pos_label=max(classes), reasons=POLICY)
    is_positive = y == max(classes)
    assert explainer.probability(CREDIT_X)[is_positive].mean() > is_positive.mean()


@pytest.mark.parametrize("dtype", [bool, float, str])
def test_reasons_zero_and_one_of_any_dtype_need_no_pos_label(dtype):
    fit = triad.fit_lgbm_gam(CREDIT_X, CREDIT_Y.astype(dtype), n_bags=2, num_iterations=20)
    is_adverse = triad.TriadExplainer(fit, reasons=POLICY).explain(CREDIT_X).decisions["adverse"]
    assert CREDIT_Y[is_adverse].mean() > CREDIT_Y[~is_adverse].mean()
