import os
import runpy
import shutil
import sys
from datetime import date
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
# Tests run side by side, and idle OpenMP threads would spin on each other's cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # LightGBM's scikit-learn wrappers use every core anyway.
# Servers, commands and Spark's workers would otherwise each compile the same modules.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["PYTHONPATH"] = str(Path(__file__).with_name("startup"))
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

import mlflow
import pytest
from hypothesis import HealthCheck, settings

import triad_mlflow as triad
from tests.helpers import KINDS, POLICY, fit_kind

runpy.run_path(str(Path(os.environ["PYTHONPATH"], "sitecustomize.py")))
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fixed_date(monkeypatch):
    """The age of a monitored period must not depend on when the tests run."""
    today = (date(2027, 1, 7) - date(1970, 1, 1)).days
    monkeypatch.setattr("triad_mlflow.monitoring.calendar.get_today", lambda: today)


@pytest.fixture(scope="session")
def portfolio():
    """Training rows with a text category, an integer category, a boolean and missing values."""
    X, y, *_ = triad.synthetic.make_credit_portfolio(2500, seed=0)
    return _add_column_types(X), y


@pytest.fixture(scope="session")
def _holdout():
    X, y, _, meta = triad.synthetic.make_credit_portfolio(1500, seed=1)
    return _add_column_types(X).assign(region=meta["region"], bad=y)


@pytest.fixture
def holdout(_holdout):
    return _holdout.copy()


def _add_column_types(X):
    grade = (X["card_utilization"] * 4).astype(int).clip(0, 3) * 5
    X = X.assign(grade=grade.astype("category"), late=X["late_payments_24m"] > 0)
    X["housing"] = X["housing"].replace("family", "None").mask(X.index % 25 == 0)
    X["purpose"] = X["purpose"].map({"consolidation": "001", "car": "007"}).fillna("020")
    return X.drop(columns=["card_utilization", "late_payments_24m"])


@pytest.fixture(scope="session")
def fits(portfolio):
    return {kind: fit_kind(kind, *portfolio) for kind in KINDS}


@pytest.fixture(scope="session")
def explainers(fits):
    return {kind: triad.TriadExplainer(fit, reasons=POLICY) for kind, fit in fits.items()}


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def explainer(explainers, kind):
    return explainers[kind]


@pytest.fixture(scope="session")
def saved(explainers, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    for kind, explainer in explainers.items():
        triad.save_model(explainer, directory / kind)
    return {kind: str(directory / kind) for kind in explainers}


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """Creating MLflow's tables takes seconds, so it is done once and the file is copied."""
    path = tmp_path_factory.mktemp("database") / "mlflow.db"
    mlflow.MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture
def store(empty_database, tmp_path, monkeypatch):
    """A private tracking store and registry, for this process and its children."""
    uri = f"sqlite:///{shutil.copy(empty_database, tmp_path)}"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
    mlflow.set_tracking_uri(uri)
    mlflow.set_registry_uri(None)
    mlflow.set_experiment(
        experiment_id=mlflow.create_experiment("tests", str(tmp_path / "artifacts"))
    )
    yield mlflow.MlflowClient()
    mlflow.end_run()
    mlflow.clear_active_model()


@pytest.fixture
def registered(store, explainers, holdout):
    """`credit` version 1, with holdout.csv and policies that it passes and fails."""
    with mlflow.start_run():
        triad.log_model(explainers["gam"], registered_model_name="credit")
    holdout.insert(0, "id", [f"{i:05}" for i in range(len(holdout))])
    holdout.to_csv("holdout.csv", index=False)
    Path("loose.yaml").write_text("limits: {mass_D: {max: 0.9}, roc_auc: {min: 0.6}}")
    Path("tight.yaml").write_text("limits: {mass_D: {max: 0.01}, roc_auc: {min: 0.6}}")
    return "models:/credit/1"


@pytest.fixture
def quick_reports(monkeypatch):
    """For tests that gate many times: drawing the waterfalls is most of a gate's time."""
    monkeypatch.setattr("triad_mlflow.reporting.artifacts._render_waterfall_png", lambda *_: b"")


@pytest.fixture
def no_reports(monkeypatch):
    """For tests of the audit log alone: a gate logs only its policy."""

    def write_evidence(evaluation, directory):
        directory.mkdir()
        (directory / "policy.yaml").write_bytes(evaluation.config.policy.yaml_bytes)

    monkeypatch.setattr("triad_mlflow.tracking.gate.write_gate_evidence", write_evidence)
    monkeypatch.setattr("triad_mlflow.tracking.gate.write_gate_report", lambda *_: None)
