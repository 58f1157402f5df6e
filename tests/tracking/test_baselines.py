"""Any MLflow model as the baseline."""

from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from optbinning import BinningProcess, Scorecard
from scipy.special import logit
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import triad_mlflow as triad
from tests.helpers import run_cli
from tests.models import kinds

pytestmark = pytest.mark.usefixtures("quick_reports")
URI = "models:/credit/1"

PYFUNC_TEMPLATE = """
import mlflow, numpy as np, pandas as pd

class Old(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        risk = (850 - model_input["bureau_score"].fillna(650)) / 600
        return {}

mlflow.models.set_model(Old())
"""


def save_pyfunc_baseline(expression):
    Path("old.py").write_text(PYFUNC_TEMPLATE.format(expression))
    mlflow.pyfunc.save_model("old", python_model="old.py", pip_requirements=[])
    return "old"


def compare_with_baseline(baseline, data="holdout.csv", **options):
    result = triad.evaluate(URI, data, target="bad", baseline=baseline, trial=True, **options)
    return result.summary["baseline"]


@pytest.mark.slow
def test_baseline_of_unsupported_type_is_compared_on_scores_and_decisions(
    registered, portfolio, holdout, explainers
):
    X, y = portfolio
    columns = ["bureau_score", "purpose", "housing", "region"]
    rows, labels = X.assign(region=np.resize(["north", "south"], len(X)))[columns], 1 - y
    old = make_pipeline(kinds.make_scaling_preprocessor(), KNeighborsClassifier(40)).fit(
        rows, np.where(labels, 0, 1)
    )
    mlflow.sklearn.save_model(old, "old", pip_requirements=[], serialization_format="cloudpickle")
    before, now = old.predict_proba(holdout[columns])[:, 1], explainers["gam"].probability(holdout)
    for data in ("holdout.csv", holdout):
        actual = compare_with_baseline("old", data, baseline_cutoff=0.21)["metrics"]
        assert actual["flipped_rate"] == pytest.approx(np.mean((before >= 0.21) != (now >= 0.3)))
        assert actual["score_shift"] == pytest.approx(
            np.mean(logit(now) - logit(before.clip(1e-6)))
        )
        change = roc_auc_score(holdout["bad"], now) - roc_auc_score(holdout["bad"], before)
        assert actual["roc_auc_change"] == pytest.approx(change)
    output = run_cli("evaluate", URI, "holdout.csv", "--baseline=old", "--trial")
    report = mlflow.artifacts.load_text(
        f"runs:/{output.partition('Run: ')[2].split()[0]}/triad/report.html"
    )
    assert "No cutoff was given for it, so it takes this model" in report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expression", "options", "output_kind"),
    [
        ("risk", {}, "outputs"),
        ("1 - risk", {}, "outputs"),
        ("np.column_stack([1 - risk, risk])", {}, "outputs"),
        ("(risk >= 0.3) * 1", {}, "labels"),
        ("850 - 600 * risk", {"baseline_cutoff": 670.5}, "scores"),
    ],
)
def test_pyfunc_baseline_output_kind_is_inferred(
    registered, holdout, explainers, expression, options, output_kind
):
    actual, score = (
        compare_with_baseline(save_pyfunc_baseline(expression), **options),
        holdout["bureau_score"].fillna(650),
    )
    assert actual["gives"] == output_kind
    flipped = (score <= 670) != explainers["gam"].explain(holdout).decisions["adverse"]
    assert actual["metrics"]["flipped_rate"] == pytest.approx(
        flipped.mean(), abs=(score == 670).mean() * (expression == "1 - risk")
    )
    expected = (
        None if output_kind == "labels" else pytest.approx(roc_auc_score(holdout["bad"], -score))
    )
    assert actual["own_metrics"].get("roc_auc") == expected


def save_sklearn_baseline(model):
    mlflow.sklearn.save_model(model, "old", pip_requirements=[], serialization_format="cloudpickle")
    return "old"


@pytest.mark.slow
@pytest.mark.parametrize("labels", [(1, 0), ("repaid", "default")], ids=["1 is good", "words"])
@pytest.mark.parametrize("is_scorecard", [False, True], ids=["pipeline", "scorecard"])
def test_baseline_with_other_labels_is_oriented_by_outcomes(
    registered, portfolio, holdout, labels, is_scorecard
):
    X, y = portfolio[0][["bureau_score"]], np.array(labels)[np.asarray(portfolio[1], int)]
    old = make_pipeline(kinds.make_scaling_preprocessor(), kinds.make_logistic())
    if is_scorecard:
        old, y = Scorecard(BinningProcess(list(X)), kinds.make_logistic()), (y == labels[0]) * 1
    risk = old.fit(X, y).predict_proba(holdout[list(X)])[:, 0]
    actual = compare_with_baseline(save_sklearn_baseline(old))
    assert actual["own_metrics"]["roc_auc"] == pytest.approx(roc_auc_score(holdout["bad"], risk))
    assert actual["own_metrics"]["adverse_rate"] == pytest.approx(np.mean(risk >= 0.3))
    if 1 in y:
        assert "predictions were inverted" in actual["notes"][0]
        with pytest.raises(ValueError, match=r"opposite order.*outcomes"):
            compare_with_baseline("old", holdout.assign(bad=np.nan))


@pytest.mark.slow
def test_baseline_uses_missing_markers_of_candidate(store):
    X, y = kinds.CREDIT_FEATURES[["Job", "Income"]], kinds.IS_BAD
    X = X.assign(Job=X["Job"].mask(X.index % 4 == y))
    model, with_markers = (
        make_pipeline(kinds.make_scaling_preprocessor(), kinds.make_logistic()).fit(X, y),
        X.fillna({"Job": "?"}),
    )
    explainer = triad.TriadExplainer(
        model, X_ref=with_markers, y_ref=y, missing_markers=["?"], n_bags=2
    )
    triad.save_model(explainer, "new")
    with_markers.to_csv("rows.csv", index=False)
    for data in ("rows.csv", with_markers):
        actual = triad.evaluate(
            "new", data, baseline="old" if data is with_markers else save_sklearn_baseline(model)
        )
        assert actual.summary["baseline"]["metrics"]["score_shift_abs"] < 1e-9


def test_baseline_without_column_names_error_states_assumption(registered, portfolio):
    old = kinds.make_logistic().fit(
        portfolio[0][["bureau_score"]].fillna(650).to_numpy(), portfolio[1]
    )
    with pytest.raises(ValueError, match=r"stores no column names.*signature"):
        compare_with_baseline(save_sklearn_baseline(old))


@pytest.mark.slow
def test_baseline_uncomputable_limit_fails_and_cutoff_is_a_condition(registered):
    old, policy = save_pyfunc_baseline("risk"), {"baseline": {"flipped_rate": {"max": 0.2}}}
    reasons = {"baseline": {"top_reason_changed_rate": {"max": 1}}}
    assert not triad.evaluate(URI, "holdout.csv", baseline=old, policy=reasons, trial=True).passed
    assert not triad.evaluate(
        URI, "holdout.csv", baseline=old, policy=policy, baseline_cutoff=0.1
    ).passed
    easier = triad.evaluate(URI, "holdout.csv", baseline=old, policy=policy, baseline_cutoff=0.4)
    assert easier.passed
    assert "with the same baseline" in easier.obstacles[0]


def test_triad_baseline_uses_baseline_cutoff(registered, explainers, holdout):
    actual, output = (
        compare_with_baseline(URI, baseline_cutoff=0.5),
        explainers["gam"].probability(holdout),
    )
    assert actual["metrics"]["newly_adverse_rate"] == pytest.approx(
        pd.Series(output).between(0.3, 0.5).mean()
    )
    assert actual["own_metrics"]["adverse_rate"] == pytest.approx(np.mean(output >= 0.5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expression", "options", "message"),
    [
        ("np.where(risk > 0.3, 'refer', 'accept')", {}, "neither a number nor"),
        ("pd.DataFrame({'a': risk, 'b': risk})", {}, "none is named 'probability'"),
        ("model_input['absent']", {}, "cannot score these rows.*absent"),
        ("risk[:3]", {}, "one value for each row"),
        ("risk", {"baseline_cutoff": 30}, "between 0 and 1"),
        ("(risk > 0.3) * 1", {"baseline_cutoff": 0.2}, "gives only labels"),
    ],
)
def test_incomparable_baseline_raises_with_cause(registered, expression, options, message):
    with pytest.raises(ValueError, match=message):
        compare_with_baseline(save_pyfunc_baseline(expression), **options)
