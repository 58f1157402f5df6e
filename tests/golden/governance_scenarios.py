"""Run the gate, the audit log, the monitor and the commands on stored models."""

import json
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import mlflow
import numpy as np
import pandas as pd
import yaml

import triad_mlflow as triad
from tests.helpers import ROOT, run_cli
from tests.models import kinds

FIXTURES = ROOT / "tests/fixtures"
STARTER_POLICY = yaml.safe_load((ROOT / "examples/policy.yaml").read_text())
RANKING_POLICY = {"name": "ranking", "approvals": 1, "limits": {"roc_auc": {"min": 0.6}}}
VERSION_URI = "models:/credit/1"


def make_applications(row_count, seed):
    X, y, _, meta = triad.synthetic.make_credit_portfolio(row_count, seed)
    return X.assign(
        id=[f"{seed}{number:05}" for number in range(row_count)],
        bad=np.where(y, "bad", "good"),
        region=meta["region"],
        exposure=1.0 + np.arange(row_count) % 3,
        day=pd.date_range("2025-01-01", "2025-04-30", periods=row_count).normalize(),
    )


def register_model(fixture_name):
    client = mlflow.MlflowClient()
    if not client.search_registered_models():
        client.create_registered_model("credit")
    client.create_model_version("credit", str(FIXTURES / fixture_name))


def describe_run(run_id):
    run = mlflow.get_run(run_id)
    directory = Path(mlflow.artifacts.download_artifacts(run_id=run_id))
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    return {
        "metrics": run.data.metrics,
        "params": run.data.params,
        "tags": {key: value for key, value in run.data.tags.items() if key.startswith("triad.")},
        "files": ",".join(path.relative_to(directory).as_posix() for path in paths),
        "tables": {path.name: pd.read_csv(path) for path in paths if path.suffix == ".csv"},
    }


def describe_gate(fixture_name, frame, **options):
    register_model(fixture_name)
    result = triad.evaluate(VERSION_URI, frame, by="ci", **options)
    return {
        "verdict": result.verdict,
        "summary": result.summary,
        "run": describe_run(result.run_id),
        "version_tags": mlflow.MlflowClient().get_model_version("credit", "1").tags,
    }


def describe_portfolio_gate(fixture_name, **options):
    policy = STARTER_POLICY | {"segments": {"region": {"impact_ratio": {"min": 0.8}}}}
    policy["trust_holdout"] = fixture_name.startswith("format_1")
    frame = make_applications(2000, 1)
    frame.loc[frame.index % 9 == 0, "bureau_score"] += 400
    return describe_gate(fixture_name, frame, policy=policy, **options)


def describe_credit_gate(fixture_name, labels, **options):
    frame = kinds.CREDIT_FEATURES.assign(label=labels)[kinds.TEST_ROWS]
    return describe_gate(fixture_name, frame, target="label", segments=["Records"], **options)


def describe_mlflow_evaluate():
    frame = make_applications(600, 2)[["bureau_score", "late_payments_24m", "housing", "bad"]]
    with mlflow.start_run() as run:
        result = mlflow.models.evaluate(
            str(FIXTURES / "format_3/lgbm"),
            frame,
            targets="bad",
            model_type="triad",
            evaluators="triad",
            evaluator_config={"policy": RANKING_POLICY},
        )
    return {"metrics": result.metrics, "run": describe_run(run.info.run_id)}


def describe_audit_log():
    register_model("format_3/gam")
    register_model("format_3/lgbm")
    make_applications(500, 1).to_csv("rows.csv", index=False)
    Path("ranking.yaml").write_text(yaml.safe_dump(RANKING_POLICY))
    Path("strict.yaml").write_text("{name: ranking, limits: {roc_auc: {min: 0.99}}}")
    gate = ["evaluate", VERSION_URI, "rows.csv", "--target=bad"]
    commands = [
        (1, ["promote", VERSION_URI, "champion"]),
        (1, [*gate, "--policy=strict.yaml", "--junit=checks.xml", "--markdown=verdict.md"]),
        (1, [*gate, "--policy=ranking.yaml", "--promote=champion"]),
        (0, [*gate, "--policy=ranking.yaml", "--override=Recalibrated"]),
        (0, ["reject", VERSION_URI, "--note=Proxy"]),
        (1, ["promote", VERSION_URI, "champion"]),
        (0, ["withdraw", VERSION_URI, "--note=Resolved"]),
        (0, ["approve", VERSION_URI, "--note=Fine", "--by=validator"]),
        (0, ["promote", VERSION_URI, "champion"]),
        (0, ["evaluate", "models:/credit/2", *gate[2:], "--baseline=models:/credit@champion"]),
    ]
    client = mlflow.MlflowClient()
    version_tags = []
    for exit_code, (command, *arguments) in commands:
        run_cli(command, "--by=ci", *arguments, code=exit_code)
        version_tags.append(client.get_model_version("credit", "1").tags)
    history = triad.history("models:/credit")
    cases = ElementTree.parse("checks.xml").iter("testcase")
    return {
        "history": history.to_dict("records"),
        "run_tags": [describe_run(run_id)["tags"] for run_id in history["run_id"]],
        "version_tags": version_tags,
        "aliases": client.get_registered_model("credit").aliases,
        "junit": [[case.attrib["name"], len(case)] for case in cases],
    }


def describe_monitor(fixture_name, **options):
    register_model(fixture_name)
    frame = make_applications(3000, 3)
    frame.loc[frame["day"] >= "2025-04", "bureau_score"] *= 10
    outcomes = frame[["id", "bad"]][:2000]
    options |= {"time": "day", "policy": STARTER_POLICY, "segments": ["region"], "by": "ci"}
    triad.monitor(VERSION_URI, frame[frame["day"] < "2025-03"], **options)
    result = triad.monitor(
        VERSION_URI, frame.drop(columns="bad"), outcomes=outcomes, id_column="id", **options
    )
    return {
        "status": result.status,
        "verdict": result.verdict,
        "summary": result.summary,
        "tables": [result.periods, result.findings, result.features, result.reasons, result.groups],
        "run": describe_run(result.run_id),
        "version_tags": mlflow.MlflowClient().get_model_version("credit", "1").tags,
    }


def describe_decision_records():
    uri = str(FIXTURES / "format_3/gam")
    frame = make_applications(40, 4)
    frame.to_csv("rows.csv", sep=";", decimal=",", index=False)
    run_cli("explain", uri, "rows.csv", "--id=id", "--stability", "-o", "records.csv")
    run_cli("codebook", uri)
    served = mlflow.pyfunc.load_model(uri)
    outputs = ("prediction", "probability", "explanation", "channels")
    return {
        "file": pd.read_csv("records.csv"),
        "frame": triad.decision_records(uri, frame, id_columns=["id"]),
        "codebook": yaml.safe_load(Path("codebook.yaml").read_text()),
        "served": {name: served.predict(frame, {"output": name}) for name in outputs},
    }


def describe_registered_version(version):
    uri = f"models:/credit/{version}"
    directory = Path(mlflow.artifacts.download_artifacts(uri))
    manifest = json.loads((directory / "manifest.json").read_text())
    run = mlflow.get_run(mlflow.MlflowClient().get_model_version("credit", version).run_id)
    explanation = triad.load_model(uri).explain(kinds.CREDIT_FEATURES[kinds.TEST_ROWS][:100])
    return {
        "manifest": {key: manifest[key] for key in manifest.keys() - {"files", "source"}},
        "params": run.data.params,
        "contributions": explanation.contributions,
        "weighted": {"metrics": run.data.metrics, "channels": explanation.channels},
    }


def write_training_file():
    frame = kinds.CREDIT_FEATURES.assign(Status=np.where(kinds.IS_BAD, "bad", "good"))
    frame[kinds.TRAINING_ROWS].to_csv("training.csv", index=False)
    return ["training.csv", "--target=Status", "--bad=bad", "--register=credit"]


def describe_train_command(*options):
    run_cli("train", *write_training_file(), "--n-bags=3", *options)
    return describe_registered_version("1")


def describe_wrap_command(name):
    kind = kinds.KINDS[name]
    options = {"serialization_format": "cloudpickle"} if kind.flavor == "sklearn" else {}
    with mlflow.start_run():
        logged = getattr(mlflow, kind.flavor).log_model(
            kinds.get_source_model(name), name="source", pip_requirements=[], **options
        )
    kinds.CREDIT_FEATURES.assign(y=kind.y)[kinds.TRAINING_ROWS].to_csv("training.csv", index=False)
    arguments = ["training.csv", "--target=y", "--bad=1", "--register=credit", "--n-bags=3"]
    run_cli("wrap", logged.model_uri, *arguments, "--points=600,50,20")
    factors = {name: {"either": f"Your {name}"} for name in kinds.CREDIT_FEATURES}
    codebook = {"version": "2", "factors": factors}
    Path("codebook.yaml").write_text(yaml.safe_dump(codebook))
    run_cli("reword", VERSION_URI, "--codebook=codebook.yaml", "--register=credit")
    return [describe_registered_version("1"), describe_registered_version("2")]


STORED_MODEL_SCENARIOS = {
    "gate": partial(
        describe_portfolio_gate,
        "format_3/gam",
        target="bad",
        baseline=str(FIXTURES / "format_3/lgbm"),
        id_column="id",
        show_values=True,
    ),
    "gate, weights": partial(
        describe_portfolio_gate, "format_3/lgbm", target="bad", weight="exposure"
    ),
    "gate, no outcomes": partial(describe_portfolio_gate, "format_2/ebm"),
    "gate, format 1": partial(describe_portfolio_gate, "format_1/gam", target="bad"),
    "gate, calibrated": partial(
        describe_credit_gate,
        "format_3/calibrated",
        kinds.IS_BAD,
        baseline=str(FIXTURES / "format_3/scorecard"),
    ),
    "gate, regression": partial(describe_credit_gate, "format_3/transformed", kinds.PRICE),
    "mlflow evaluate": describe_mlflow_evaluate,
    "audit log": describe_audit_log,
    "monitor": partial(describe_monitor, "format_3/gam"),
    "monitor, weights, weeks": partial(
        describe_monitor, "format_1/lgbm", weight="exposure", period="week", on_conflict="replace"
    ),
    "decision records": describe_decision_records,
}

TRAINING_SCENARIOS = {
    "train gam": partial(
        describe_train_command, "--param=num_iterations=40", "--decreasing=Income"
    ),
    "train lgbm": partial(describe_train_command, "--model=lgbm", "--param=num_iterations=20"),
    "train ebm": partial(
        describe_train_command, "--model=ebm", "--param=max_rounds=30", "--param=interactions=0"
    ),
    "wrap lightgbm": partial(describe_wrap_command, "lightgbm"),
    "wrap pipeline": partial(describe_wrap_command, "one-hot, lightgbm"),
}
