"""Saving, logging and loading models, including damaged ones and earlier formats."""

import inspect
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from mlflow.models import infer_signature

import triad_mlflow as triad
from tests.helpers import POLICY, ROOT, assert_same, fit_kind
from triad_mlflow import synthetic
from triad_mlflow.tracking.serving import OUTPUTS

FIXTURES = ROOT / "tests" / "fixtures"


def test_load_model_without_refitting_gives_identical_outputs(
    explainer, saved, kind, holdout, monkeypatch
):
    monkeypatch.delattr(lightgbm, "train")
    loaded = triad.load_model(saved[kind])
    actual, expected = (
        model.explain(holdout).to_frame(channels=True, stability=True)
        for model in (loaded, explainer)
    )
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)
    pd.testing.assert_frame_equal(loaded.shrinkage, explainer.shrinkage, check_exact=True)
    assert loaded.policy == explainer.policy


def test_save_model_preserves_every_setting(fits, holdout, tmp_path):
    factors = {name: {"either": f"Über {name}"} for name in fits["ebm"].spec.X}
    factors["loan_amount"] |= {"high": {"code": "010", "text": "no"}, "always_cite": True}
    codebook = {"version": 1, "factors": factors}
    explainer = triad.TriadExplainer(
        fits["ebm"],
        weights="plain",
        tau_method="mle",
        pair_split="half",
        lam=0.2,
        missing_codes={"housing": ["None"], "years_employed": [0]},
        missing_markers=["?"],
        reasons=replace(
            POLICY, baseline="near_cutoff", codebook=codebook, k=2, theta_abs=0.1, theta_rel=0.3
        ),
    )
    triad.save_model(explainer, tmp_path / "m")
    rows = holdout.assign(loan_amount=holdout["loan_amount"] * 3, purpose="?")
    actual, expected = (
        model.explain(rows).to_frame(channels=True)
        for model in (triad.load_model(tmp_path / "m"), explainer)
    )
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


@pytest.mark.parametrize("output", OUTPUTS)
def test_pyfunc_each_output_matches_signature(explainers, holdout, tmp_path, output):
    explainer = explainers["gam"]
    triad.save_model(explainer, tmp_path / "m", output=output)
    model = mlflow.pyfunc.load_model(tmp_path / "m")
    result, probability = model.predict(holdout), explainer.explain(holdout).output
    if isinstance(result, pd.DataFrame):
        assert list(result) == model.metadata.get_output_schema().input_names()
        assert result.index.equals(holdout.index)
    else:
        np.testing.assert_array_equal(
            result, probability if output == "probability" else probability >= 0.3
        )
    with pytest.raises(ValueError, match="output must be one of"):
        model.predict(holdout, params={"output": "reasons"})


@pytest.mark.parametrize("key", ["ouput", "Output", "cutoff"])
def test_pyfunc_unknown_param_raises_with_name(saved, holdout, key):
    with pytest.raises(ValueError, match=repr(key)):
        mlflow.pyfunc.load_model(saved["gam"]).predict(holdout, {key: "probability"})


def test_log_model_has_every_keyword_of_mlflow():
    mlflow_keywords = set(inspect.signature(mlflow.models.Model.log).parameters)
    unsupported = mlflow_keywords - set(inspect.signature(triad.log_model).parameters)
    assert unsupported == {"artifact_path", "flavor", "kwargs"}


def test_log_model_accepts_standard_mlflow_keywords(store, explainers, holdout):
    rows = holdout[explainers["gam"].feature_names][:5].astype({"grade": int})
    info = triad.log_model(
        explainers["gam"],
        name="m",
        input_example=rows,
        extra_pip_requirements=["six==1.16.0"],
        metadata={"owner": "risk"},
        tags={"team": "a"},
        declare_inputs=True,
    )
    model = mlflow.pyfunc.load_model(info.model_uri)
    assert model.metadata.metadata == {"owner": "risk"}
    assert model.metadata.get_input_schema().input_names() == list(rows)
    np.testing.assert_array_equal(model.predict(rows), explainers["gam"].predict(rows))
    requirements = Path(mlflow.pyfunc.get_model_dependencies(info.model_uri)).read_text().split()
    assert {"six==1.16.0", f"lightgbm=={lightgbm.__version__}"} <= set(requirements)
    assert not [line for line in requirements if "triad" in line]  # The name is on no index.


def test_pyfunc_requested_probability_is_returned_or_raises(explainers, saved, holdout, tmp_path):
    explainer, params = explainers["gam"], {"output": "probability"}
    rows = holdout[explainer.feature_names].dropna().astype({"grade": int})
    expected, provided = explainer.probability(rows), infer_signature(rows)
    triad.save_model(explainer, tmp_path / "m", signature=provided)
    model = mlflow.pyfunc.load_model(tmp_path / "m")
    assert model.metadata.signature.inputs == provided.inputs
    np.testing.assert_array_equal(model.predict(rows, params), expected)
    configured = mlflow.pyfunc.load_model(saved["gam"], model_config=params)
    np.testing.assert_array_equal(configured.predict(rows), expected)
    np.testing.assert_array_equal(
        configured.predict(rows, {"output": "prediction"}), expected >= 0.3
    )
    with pytest.raises(ValueError, match="keyword output="):
        triad.save_model(explainer, tmp_path / "n", signature=infer_signature(rows, params=params))

    mlflow.models.set_signature(str(tmp_path / "m"), provided)
    with pytest.raises(ValueError, match="declares no params"):
        mlflow.pyfunc.load_model(tmp_path / "m").predict(rows, params)
    mlmodel_path = tmp_path / "m/MLmodel"
    mlmodel_path.write_text(mlmodel_path.read_text().partition("signature:")[0])
    with pytest.raises(ValueError, match="truncated"):
        mlflow.pyfunc.load_model(tmp_path / "m")


def test_save_model_keeps_constraints_and_omits_uv_project_files(explainers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pyproject.toml").write_text('[project]\nname = "other"\nversion = "1"\n')
    Path("uv.lock").write_text("version = 1\n")
    Path("limits.txt").write_text("six<2")
    triad.save_model(explainers["gam"], "m", extra_pip_requirements=["six", "-c limits.txt"])
    assert Path("m/constraints.txt").read_text() == "six<2"
    assert Path("m/requirements.txt").read_text().splitlines()[-2:] == ["six", "-c constraints.txt"]
    assert not {"uv.lock", "pyproject.toml"} & {path.name for path in Path("m").iterdir()}
    with pytest.raises(ValueError, match="only one of conda_env"):
        triad.save_model(explainers["gam"], "n", pip_requirements=[], extra_pip_requirements=[])


def test_lightgbm_flavor_loads_deployed_booster(saved, fits):
    assert (
        mlflow.lightgbm.load_model(saved["gam"]).dump_model()
        == lightgbm.Booster(model_str=fits["gam"].booster.model_to_string()).dump_model()
    )


def test_save_model_writes_no_pickle_or_training_rows(tmp_path):
    X, y, *_ = synthetic.make_additive(1000)
    triad.save_model(triad.TriadExplainer(fit_kind("gam", X, y)), tmp_path / "m")
    files = [path for path in (tmp_path / "m").rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {
        "",
        ".json",
        ".txt",
        ".yaml",
        ".parquet",
        ".whl",
        ".py",
    }
    assert [path.name for path in files if path.suffix == ".py"] == ["triad_mlflow_loader.py"]
    stored = {
        value
        for path in files
        if path.suffix == ".parquet"
        for value_array in pq.read_table(path).to_pandas().to_numpy().ravel()
        for value in np.hstack([*np.ravel(value_array), 0]).tolist()
    }
    assert stored & set(X.to_numpy().ravel()) == {*X.min(), *X.max()}


def test_load_model_damaged_or_missing_file_raises_with_name(saved, kind, tmp_path):
    directory = Path(shutil.copytree(saved[kind], tmp_path / "m"))
    for name in [
        *json.loads((directory / "manifest.json").read_text())["files"],
        "manifest.json",
        "MLmodel",
    ]:
        original = (directory / name).read_bytes()
        altered = [] if name == "MLmodel" else [original[:-1] + bytes([original[-1] ^ 1])]
        for damaged in (original[: len(original) // 10], *altered, None):
            (directory / name).write_bytes(damaged) if damaged else (directory / name).unlink()
            with pytest.raises(ValueError, match=Path(name).name):
                triad.load_model(directory)
        (directory / name).write_bytes(original)


def test_load_model_newer_format_raises(saved, tmp_path):
    mlmodel_path = Path(shutil.copytree(saved["gam"], tmp_path / "m"), "MLmodel")
    mlmodel_path.write_text(
        mlmodel_path.read_text().replace("format_version: 3", "format_version: 4")
    )
    with pytest.raises(ValueError, match=r"format 4.*Upgrade"):
        triad.load_model(mlmodel_path.parent)


@pytest.mark.slow
def test_load_model_runs_no_code_from_model(explainers, tmp_path):
    """Use a new process, since an imported module would not be searched for again."""
    (tmp_path / "code").mkdir()
    (exiting_module := tmp_path / "code" / "skops.py").write_text("import os; os._exit(7)")
    triad.save_model(explainers["ebm"], tmp_path / "m", code_paths=[str(exiting_module)])
    program = """
import sys, mlflow, triad_mlflow as triad
assert "skops" not in sys.modules
{}.load_model(sys.argv[1])
"""
    codes = [
        subprocess.run([sys.executable, "-c", program.format(module), tmp_path / "m"], check=False)
        for module in ("triad", "mlflow.pyfunc")
    ]
    assert [process.returncode for process in codes] == [0, 7]  # MLflow's loader imports it.


def test_save_model_to_nonempty_directory_raises(explainers, saved):
    with pytest.raises(ValueError, match="not empty"):
        triad.save_model(explainers["lgbm"], saved["gam"])
    assert triad.load_model(saved["gam"]).mode == "exact"


@pytest.mark.slow
def test_save_model_killed_leaves_no_model(saved, tmp_path):
    program = f"""
import os, triad_mlflow as triad, mlflow.models
mlflow.models.Model.save = lambda *_: os._exit(9)
triad.save_model(triad.load_model({saved["gam"]!r}), {str(tmp_path / "m")!r})
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 9
    assert not (tmp_path / "m").exists()
    assert not list(tmp_path.rglob("MLmodel"))


# "traits" has what format 1 gained later: a unit, 32-bit numbers, a guessed class and the filter.
@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    sorted(FIXTURES.glob("format_*/*.json")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_load_model_each_format_gives_recorded_outputs(path):
    recorded = json.loads(path.read_text())
    explanation = triad.load_model(path.with_suffix("")).explain(recorded["input"])
    actual = explanation.to_frame(channels=True, stability=True).to_dict("records")
    if path.parent.name == "format_1":
        remove_fields_added_after_format_1(actual)
    assert_same(actual, recorded["output"], 1e-10)


def remove_fields_added_after_format_1(records):
    for row in records:
        assert row.pop("n_combinations") == 0
        assert "adverse" not in row or 0 <= row.pop("flip_chance") <= 1
        flagged = [reason.pop("needs_review") for reason in row.get("reasons", ())]
        assert row.pop("needs_review", False) == any(flagged)
        for reason in row.get("reasons", ()):
            del reason["side"], reason["member"], reason["value"]
        assert all(bool(item.pop("cause")) == (item["w"] < 0.5) for item in row["channels"])


def test_package_import_loads_no_library():
    program = (
        "import sys, triad_mlflow; print(sorted({'numpy', 'mlflow', 'pandas'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
    assert all(hasattr(triad, name) for name in triad.__all__)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "unused_modules"),
    [
        ("cli.main", {"mlflow", "numpy", "pandas"}),
        ("tracking.evaluator", {"numba", "lightgbm", "triad_mlflow.tracking.flavor"}),
        ("tracking.flavor", {"matplotlib", "lightgbm", "triad_mlflow.registry.entries"}),
    ],
)
def test_entry_point_import_loads_no_unused_module(module, unused_modules):
    program = f"import sys, triad_mlflow.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not unused_modules.intersection(loaded)


def test_bundled_wheel_contains_every_template(saved):
    templates = (ROOT / "triad_mlflow/reporting/templates").rglob("*.*")
    expected = {path.relative_to(ROOT).as_posix() for path in templates}
    assert "triad_mlflow/reporting/templates/report.js" in expected
    with ZipFile(next(Path(saved["gam"]).glob("wheels/*/*.whl"))) as wheel:
        assert expected <= {*wheel.namelist()}
