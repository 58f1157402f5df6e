"""Saving and loading the code of custom steps."""

import subprocess
import sys
from importlib import import_module

import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import triad_mlflow as triad
from tests.helpers import POLICY
from tests.models import kinds
from tests.models.helpers import NUMERIC_TRAIN, Y_TRAIN, ZERO_FILLED, build_explainer
from tests.models.kinds import CUSTOM_STEPS_PATH, IS_BAD, custom_steps

pytestmark = pytest.mark.slow

# Runs in another process, so that the test's process has not imported `lender`.
SAVE_SCRIPT = """
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline

import lender
import triad_mlflow as triad

X = pd.read_csv("rows.csv")
y = X.pop("bad")
model = make_pipeline(lender.Burden(), HistGradientBoostingClassifier(max_iter=5))
explainer = triad.TriadExplainer(model.fit(X.copy(), y), X_ref=X, y_ref=y, n_bags=2)
with pytest.raises(ValueError, match="trusted_types=..lender.Burden"):
    triad.save_model(explainer, "model")
triad.save_model(explainer, "model", trusted_types=[lender.Burden], code_paths=["lender.py"])
"""


def test_load_model_custom_code_runs_only_if_trusted_and_unchanged(tmp_path):
    (tmp_path / "lender.py").write_text(CUSTOM_STEPS_PATH.read_text())
    NUMERIC_TRAIN.assign(bad=Y_TRAIN).to_csv(tmp_path / "rows.csv", index=False)
    subprocess.run([sys.executable, "-c", SAVE_SCRIPT], cwd=tmp_path, check=True)
    (tmp_path / "lender.py").unlink()
    model_path = tmp_path / "model"
    with pytest.raises(ValueError, match=r"lender\.Burden.*--trusted-type"):
        triad.load_model(model_path)
    assert "lender" not in sys.modules

    code_path = model_path / "code/lender.py"
    original_code = code_path.read_text()
    code_path.write_text(original_code + "raise SystemExit")
    with pytest.raises(ValueError, match=r"lender\.py.*altered"):
        triad.load_model(model_path, trusted_types=["lender.Burden"])
    code_path.write_text(original_code)
    explainer = triad.load_model(model_path, trusted_types="lender.Burden")
    assert explainer.feature_names[-1] == "burden"

    sys.modules["lender"].Burden.transform = lambda self, X: X.assign(burden=0.0)
    with pytest.raises(ValueError, match="no longer gives the outputs"):
        triad.load_model(model_path, trusted_types="lender.Burden")
    del sys.modules["lender"]


def test_load_model_runs_saved_code_instead_of_edited_module(tmp_path, monkeypatch):
    X = ZERO_FILLED.assign(Income=ZERO_FILLED["Income"] + 1)
    model = make_pipeline(custom_steps.Burden(), StandardScaler(), kinds.make_logistic())
    explainer = build_explainer(model.fit(X.copy(), IS_BAD), X, IS_BAD, reasons=POLICY)
    model_path = tmp_path / "model"
    trusted_types = [custom_steps.Burden]
    with pytest.raises(ValueError, match=r"'own_steps'.*code_paths"):
        triad.save_model(explainer, model_path, trusted_types=trusted_types)
    triad.save_model(
        explainer, model_path, trusted_types=trusted_types, code_paths=[CUSTOM_STEPS_PATH]
    )

    def sum_ratios(module):
        return module.Burden().fit(X).transform(X.copy())["burden"].sum()

    # The edit affects only rare rows, so the comparison of outputs on loading would not detect it.
    edited_code = CUSTOM_STEPS_PATH.read_text().replace(
        'X["Income"])', 'X["Income"].clip(upper=400))', 1
    )
    (tmp_path / "own_steps.py").write_text(edited_code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "own_steps")
    edited_module = import_module("own_steps")
    assert sum_ratios(edited_module) > sum_ratios(custom_steps)

    loaded = triad.load_model(model_path, trusted_types=trusted_types)
    assert loaded.probability(X).tolist() == explainer.probability(X).tolist()
    assert sys.modules["own_steps"] is edited_module
