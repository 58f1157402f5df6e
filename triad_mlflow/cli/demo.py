"""`triad-mlflow demo`: a model's whole life cycle, on a local tracking store."""

import shlex
import sys
from pathlib import Path

import mlflow
import pandas as pd

import triad_mlflow as triad
from triad_mlflow.cli import commands
from triad_mlflow.cli.terminal import print_message, show_progress
from triad_mlflow.reporting.paths import MONITOR_REPORT_PATH, REPORT_PATH
from triad_mlflow.synthetic import make_credit_portfolio
from triad_mlflow.tracking.packaging import PackagedModel

_MODEL_NAME = "credit-demo"
_EXPERIMENT = "triad-demo"
_TEMPLATE_DIRECTORY = Path(__file__).with_name("demo_files")


def run_demo(*, directory: Path) -> None:
    """Train, validate, promote, explain and monitor a model, with all files in `directory`."""
    tracking_uri = _open_store(directory)
    training = _write_input_files(directory)
    holdout_path = directory / "holdout.csv"
    keywords = {"target": "default", "policy": directory / "policy.yaml"}

    print_message("1. Fit a model on 5,000 generated applications, and register it", "bold")
    with show_progress("Fitting the model") as progress:
        features = training.drop(columns=["application_id", "region", "default"])
        model = triad.fit_lgbm_gam(features, training["default"], progress=progress)
        codebook = directory / "codebook.yaml"
        reasons = triad.ReasonPolicy("lower_is_better", cutoff=0.3, codebook=codebook)
        explainer = triad.TriadExplainer(model, reasons=reasons)
    with commands.start_run(_EXPERIMENT, "holdout"):
        packaged = PackagedModel(explainer, run_params={}, save_options={})
        uri = commands.log_and_print(packaged, _MODEL_NAME)
        print_message("\n2. Validate it on a holdout, and promote it if it passes", "bold")
        gate = commands.evaluate_and_print(uri, holdout_path, promote="champion", **keywords)

    print_message("\n3. Evaluate next month's applications, in which a data feed failed", "bold")
    with commands.start_run(_EXPERIMENT, "next month"):
        commands.evaluate_and_print(uri, directory / "next_month.csv", trial=True, **keywords)

    print_message("\n4. Write decisions with reasons, and show one", "bold")
    ids = ["application_id"]
    records_path = directory / "decisions.csv"
    commands.run_explain(model_uri=uri, data=holdout_path, id_columns=ids, output=records_path)
    commands.run_explain(
        model_uri=uri,
        data=holdout_path,
        id_columns=ids,
        row=_select_example_id(pd.read_csv(records_path)),
        waterfall=directory / "waterfall.png",
    )

    print_message("\n5. Monitor a year, in which utilization is in percent from September", "bold")
    monitor = commands.monitor_and_print(uri, directory / "year.csv", time="applied", **keywords)

    print_message("\nResults", "bold")
    print_message(f"  Validation report: {_download_report(gate.run_id, REPORT_PATH, directory)}")
    print_message(
        f"  Monitoring report: {_download_report(monitor.run_id, MONITOR_REPORT_PATH, directory)}"
    )
    print_message(f"  Decision records:  {records_path}")
    _print_next_steps(directory, tracking_uri)


def _open_store(directory: Path) -> str:
    """Create or open the tracking store in `directory`, and return its URI."""
    directory.mkdir(parents=True, exist_ok=True)
    tracking_uri = f"sqlite:///{(directory / 'mlflow.db').resolve().as_posix()}"
    mlflow.set_tracking_uri(tracking_uri)
    mlflow.set_registry_uri(tracking_uri)
    with show_progress("Opening the tracking store"):
        if mlflow.get_experiment_by_name(_EXPERIMENT) is None:
            mlflow.create_experiment(_EXPERIMENT, (directory / "artifacts").resolve().as_uri())
    return tracking_uri


def _write_input_files(directory: Path) -> pd.DataFrame:
    """Write the data files, the policy and the code book, and return the training data."""
    next_month = _generate_applications(3000, seed=2)
    next_month["debt_to_income"] = next_month["debt_to_income"].mask(next_month.index % 5 < 2)
    frames = {
        "training": _generate_applications(5000, seed=0),
        "holdout": _generate_applications(3000, seed=1),
        "next_month": next_month,
        "year": _generate_year(),
    }
    for name, frame in frames.items():
        frame.to_csv(directory / f"{name}.csv", index=False)
    for template in _TEMPLATE_DIRECTORY.iterdir():
        if not (directory / template.name).exists():  # Keep the user's edits.
            (directory / template.name).write_bytes(template.read_bytes())
    return frames["training"]


def _generate_applications(row_count: int, seed: int) -> pd.DataFrame:
    X, y, _, meta = make_credit_portfolio(row_count, seed)
    X.insert(0, "application_id", [f"A{seed}{number:05}" for number in range(row_count)])
    return X.assign(region=meta["region"], default=y)


def _generate_year() -> pd.DataFrame:
    """Return a year with a change of unit in September, and no outcomes after October."""
    year = _generate_applications(12_000, seed=3)
    dates = pd.date_range("2026-01-01", "2026-12-31 18:00", periods=len(year))
    year.loc[dates.month >= 9, "card_utilization"] *= 100
    outcomes = year["default"].astype("Int64").mask(dates.month > 10)
    return year.assign(applied=dates.date, default=outcomes)


def _select_example_id(records: pd.DataFrame) -> str:
    """Return the id of a declined application to which both D and M contribute."""
    declined = records[records["decision"] == "adverse"]
    return str(declined["application_id"].iloc[(declined["M"] * declined["D"]).argmax()])


def _download_report(run_id: str, artifact_path: str, directory: Path) -> str:
    """Download a run's report into `directory`, and return its file URL."""
    uri = f"runs:/{run_id}/{artifact_path}"
    return (
        Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(directory))).resolve().as_uri()
    )


def _print_next_steps(directory: Path, tracking_uri: str) -> None:
    model_uri = f"models:/{_MODEL_NAME}@champion"
    bin_directory = shlex.quote(str(Path(sys.executable).parent))
    holdout = shlex.quote(str(directory / "holdout.csv"))
    policy = shlex.quote(str(directory / "policy.yaml"))
    print_message("\nNext steps", "bold")
    for line in (
        f"export PATH={bin_directory}:$PATH MLFLOW_TRACKING_URI={shlex.quote(tracking_uri)}",
        'mlflow server --backend-store-uri "$MLFLOW_TRACKING_URI"',
        f"    then open http://127.0.0.1:5000/#/models/{_MODEL_NAME}",
        f"mlflow models serve -m {model_uri} --env-manager local --port 5001",
        f"triad-mlflow evaluate {model_uri} {holdout} --target default --policy {policy}",
        f"triad-mlflow history {model_uri}",
    ):
        print_message(f"  {line}")
