"""MLflow's private names are all in one module, and a missing one raises an error."""

import ast
import subprocess
import sys

import pytest

from tests.helpers import ROOT
from triad_mlflow import mlflow_compat

DOCUMENTED_MODULES = {
    "mlflow", "mlflow.data", "mlflow.entities", "mlflow.entities.model_registry",
    "mlflow.exceptions", "mlflow.models", "mlflow.models.evaluation", "mlflow.models.model",
    "mlflow.pyfunc", "mlflow.types", "mlflow.types.schema",
}  # fmt: skip
FRAME_ATTRIBUTES = {"currentframe", "_getframe", "f_back", "f_locals", "tb_frame"}


def iter_source_nodes():
    for path in ROOT.glob("triad_mlflow/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            yield path, node


@pytest.mark.parametrize("name", mlflow_compat.PRIVATE_NAMES)
def test_private_name_exists_and_raises_if_renamed(name, monkeypatch):
    names = mlflow_compat.PRIVATE_NAMES
    assert getattr(mlflow_compat, name)
    monkeypatch.setitem(names, name, names[name] + "_renamed")
    with pytest.raises(mlflow_compat.IncompatibleMlflowError, match="no longer has"):
        getattr(mlflow_compat, name)


def test_source_imports_only_documented_mlflow_names_and_reads_no_stack_frame():
    for path, node in iter_source_nodes():
        if isinstance(node, ast.Attribute):
            assert node.attr not in FRAME_ATTRIBUTES, path
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.name for alias in node.names]
            modules = [node.module] if isinstance(node, ast.ImportFrom) else names
            if used := {module for module in modules if module.partition(".")[0] == "mlflow"}:
                assert used <= DOCUMENTED_MODULES, path
                assert not any(name.startswith("_") for name in names), path


@pytest.mark.slow
def test_renamed_private_name_stops_only_triad_evaluations(store, saved, holdout):
    holdout.to_parquet("rows.parquet")
    program = f"""
import mlflow, pandas, pytest
from triad_mlflow import mlflow_compat
mlflow_compat.PRIVATE_NAMES["run_evaluators"] += "_renamed"
rows = pandas.read_parquet("rows.parquet")
same = rows[["bad"]].assign(p=rows["bad"], x=1.0)
other = mlflow.models.evaluate(data=same, predictions="p", targets="bad", model_type="regressor",
    evaluator_config={{"log_model_explainability": False}})
assert other.metrics["r2_score"] == 1
with pytest.raises(mlflow_compat.IncompatibleMlflowError):
    mlflow.models.evaluate({saved["gam"]!r}, rows, model_type="triad")
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_first_mlflow_evaluate_call_removes_stale_output_if_loading_fails(store, tmp_path):
    (tmp_path / "j.xml").write_text("Passed")
    program = """
import mlflow, pytest
config = {"policy": {"limits": {"rows": {"min": 1}}}, "junit": "j.xml"}
with pytest.raises(mlflow.MlflowException, match="nothing"):
    mlflow.models.evaluate("models:/nothing/1", [[1]], model_type="triad", evaluator_config=config)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert not (tmp_path / "j.xml").exists()
