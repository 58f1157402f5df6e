"""A real `mlflow models serve`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import mlflow
import pandas as pd
import pytest
import requests
from click.testing import CliRunner
from mlflow.models import infer_signature
from mlflow.models.cli import commands

import triad_mlflow as triad
from tests.helpers import KINDS, assert_same, run_server
from tests.models import kinds

pytestmark = pytest.mark.system


def parse_predictions(response):
    assert response.status_code == 200, response.text
    return json.loads(response.text, parse_constant=pytest.fail)["predictions"]


def to_objects(frame):
    return frame.astype(object).where(frame.notna(), None)


JSON_FORMATS = {
    "dataframe_split": lambda frame: {"dataframe_split": to_objects(frame).to_dict("split")},
    "dataframe_records": lambda frame: {"dataframe_records": to_objects(frame).to_dict("records")},
    "inputs as columns": lambda frame: {"inputs": to_objects(frame).to_dict("list")},
    "inputs as records": lambda frame: {"inputs": to_objects(frame).to_dict("records")},
    "inputs as rows": lambda frame: {"inputs": to_objects(frame).to_numpy().tolist()},
    "instances": lambda frame: {"instances": to_objects(frame).to_dict("records")},
    "numbers as text": lambda frame: {
        "dataframe_records": to_objects(to_objects(frame).map(str).where(frame.notna())).to_dict(
            "records"
        )
    },
}


@pytest.fixture(scope="module", params=KINDS)
def served(request, explainers, empty_database, tmp_path_factory):
    """Serve a registered alias, and yield the URL and the explainer."""
    directory, explainer = tmp_path_factory.mktemp("served"), explainers[request.param]
    triad.save_model(explainer, directory / "model", output="channels")
    uri = f"sqlite:///{shutil.copy(empty_database, directory)}"
    client = mlflow.MlflowClient(uri, uri)
    client.create_registered_model("credit")
    client.set_registered_model_alias(
        "credit",
        "champion",
        client.create_model_version("credit", str(directory / "model")).version,
    )
    command = [
        "mlflow",
        "models",
        "serve",
        "-m",
        "models:/credit@champion",
        "--env-manager",
        "local",
    ]
    with run_server(*command, cwd=directory, env=os.environ | {"MLFLOW_TRACKING_URI": uri}) as url:
        yield f"{url}/invocations", explainer


@pytest.mark.parametrize("size", [1, 60])
def test_server_result_for_each_request_format_equals_local_result(served, holdout, size):
    url, explainer = served
    rows = holdout[explainer.feature_names][:size]  # With nulls, and categories "None" and "007".
    expected = explainer.explain(rows).to_frame(channels=True).to_dict("records")
    for build_body in JSON_FORMATS.values():
        assert_same(parse_predictions(requests.post(url, json=build_body(rows))), expected)
    for body, kind in [
        (rows.to_csv(), "text/csv"),
        ("\ufeffMarch\n" + rows.to_csv(sep=";", decimal=","), "text/csv"),
        (rows.to_parquet(), "application/vnd.apache.parquet"),
    ]:
        assert_same(
            parse_predictions(requests.post(url, body, headers={"Content-Type": kind})), expected
        )


def test_server_handles_each_output_one_record_no_rows_and_infinity(served, holdout):
    url, explainer = served
    record = to_objects(holdout).iloc[1].to_dict()

    def post_inputs(inputs, **params):
        return parse_predictions(requests.post(url, json={"inputs": inputs, "params": params}))

    assert post_inputs(record, output="prediction") == explainer.predict(record).tolist()
    assert post_inputs(record, output="probability") == explainer.probability(record).tolist()
    assert (
        post_inputs([])
        == parse_predictions(requests.post(url, json={"dataframe_records": []}))
        == []
    )
    (result,) = post_inputs(
        record | {"loan_amount": "inf", "bureau_score": 400}, output="explanation", stability=True
    )
    assert result["n_oov"] == 2
    assert 0 <= result["reasons"][0]["stability"] <= 1


def test_server_unknown_or_repeated_key_returns_400_with_key(served, holdout):
    url, _ = served
    records = to_objects(holdout[:1]).to_dict("records")
    repeated = json.dumps({"inputs": records}).replace("[{", '[{"housing": "own", ')
    for body, key in [
        *(
            (json.dumps({"inputs": records, "params": {key: "probability"}}), key)
            for key in ("ouput", "Output", "cutoff")
        ),
        (json.dumps({"inputs": records, "parameters": {"output": "probability"}}), "parameters"),
        (repeated, "housing"),
    ]:
        response = requests.post(url, body, headers={"Content-Type": "application/json"})
        assert response.status_code == 400
        assert repr(key) in response.json()["message"]


def test_server_invalid_input_returns_400_with_cause(served, holdout):
    url, _ = served
    rows = to_objects(holdout[:2])
    first = rows.to_dict("records")[0]
    duplicated = rows.rename(columns={"region": "housing"})
    for body, message in [
        (
            {"dataframe_records": rows.drop(columns="housing").to_dict("records")},
            "Missing column 'housing'",
        ),
        (
            {
                "dataframe_split": {
                    "columns": list(duplicated),
                    "data": duplicated.to_numpy().tolist(),
                }
            },
            "'housing' appears 2 times",
        ),
        (
            {"inputs": rows.assign(loan_amount="2024-01-02").to_dict("list")},
            "'loan_amount' is numeric",
        ),
        (
            {"inputs": rows.assign(housing=[[1], [2]]).to_dict("records")},
            "Column 'housing' contains [1] of type list",
        ),
        (
            {"dataframe_records": rows.assign(late=[{}, {}]).to_dict("records")},
            "Column 'late' contains {} of type dict",
        ),
        (
            {"dataframe_records": [first, {key: first[key] for key in first if key != "late"}]},
            "'late' is absent",
        ),
        (
            {"dataframe_records": [first, {key.upper(): first[key] for key in first}]},
            "appears 2 times",
        ),
        (duplicated.to_csv(), "'housing' appears 2 times"),
        (rows.to_csv() + "1,2\n", "Line 4 of the body has 2 cells"),
        (rows.to_csv() + '1,"2', "stray quote"),
        (
            {"dataframe_split": {"columns": list(rows), "data": [[*first.values()], [1, 2]]}},
            "position 1 is not a list of 12 values",
        ),
        (
            {"instances": [first, {key: first[key] for key in first if key != "late"}]},
            "'late' is absent",
        ),
        ({"dataframe_split": []}, "dataframe_split must have"),
    ]:
        content = (
            {"data": body, "headers": {"Content-Type": "text/csv"}}
            if isinstance(body, str)
            else {"json": body}
        )
        response = requests.post(url, **content)
        assert (response.status_code, message in response.json()["message"]) == (400, True), (
            response.text
        )


def serve_model(directory):
    return run_server("mlflow", "models", "serve", "-m", directory, "--env-manager", "local")


WRAPPER_MODEL = """
import mlflow

class Team(mlflow.pyfunc.PythonModel):
    def load_context(self, context):
        self.inner = mlflow.pyfunc.load_model(context.artifacts["inner"])

    def predict(self, context, model_input, params=None):
        rows = model_input.assign(loan_amount=model_input["first"] + model_input["second"])
        return self.inner.predict(rows, params={"output": "explanation"})[["score", "adverse"]]

mlflow.models.set_model(Team())
"""


def test_server_custom_model_around_triad_model_is_unaffected(saved, holdout, tmp_path):
    (tmp_path / "team.py").write_text(WRAPPER_MODEL)
    mlflow.pyfunc.save_model(
        tmp_path / "team",
        python_model=str(tmp_path / "team.py"),
        artifacts={"inner": saved["gam"]},
        pip_requirements=[],
    )
    rows = holdout[:300].assign(
        first=lambda frame: frame["loan_amount"] - 100, second=100, housing="own"
    )
    expected = mlflow.pyfunc.load_model(tmp_path / "team").predict(rows).to_dict("records")
    with serve_model(tmp_path / "team") as url:
        for content in (
            {"data": rows.to_csv(index=False), "headers": {"Content-Type": "text/csv"}},
            {"json": JSON_FORMATS["dataframe_records"](rows)},
            {"json": JSON_FORMATS["dataframe_split"](rows)},
        ):
            assert_same(parse_predictions(requests.post(f"{url}/invocations", **content)), expected)


def run_predict_command(directory, body, tmp_path, kind="json"):
    """Predict with `mlflow models predict`, which shares the server's parsers."""
    (tmp_path / "body").write_text(body if kind == "csv" else json.dumps(body))
    files = ["-i", tmp_path / "body", "-o", tmp_path / "answer.json"]
    arguments = ["predict", "-m", directory, "-t", kind, *files, "--env-manager", "local"]
    CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    return json.loads((tmp_path / "answer.json").read_text())["predictions"]


@pytest.mark.parametrize("declare_inputs", [False, True])
def test_predict_command_long_category_code_is_not_rounded(tmp_path, declare_inputs):
    X = pd.DataFrame({"code": pd.Categorical([2**53, 2**53 + 1] * 100), "x": 1.5})
    explainer = triad.TriadExplainer(
        triad.fit_lgbm(X, [0, 1] * 99 + [1, 0], n_bags=2, num_iterations=20)
    )
    triad.save_model(explainer, tmp_path / "m", output="probability", declare_inputs=declare_inputs)
    rows = pd.DataFrame({"code": pd.array([2**53 + 1, None]), "x": 1.5})
    expected = explainer.probability(rows).tolist()
    assert expected[0] > 0.7
    for name, build_body in JSON_FORMATS.items():
        if name not in ("numbers as text", "inputs as rows" if declare_inputs else None):
            records = to_objects(rows)
            assert run_predict_command(tmp_path / "m", build_body(records), tmp_path) == expected, (
                name
            )
    assert run_predict_command(tmp_path / "m", rows.to_csv(), tmp_path, "csv") == expected


def test_predict_command_empty_csv_row_gets_result(saved, explainers, holdout, tmp_path):
    rows = holdout[explainers["gam"].feature_names][:2].reindex([0, -1, 1, -2])
    expected = explainers["gam"].predict(rows).tolist()
    assert run_predict_command(saved["gam"], rows.to_csv(index=False), tmp_path, "csv") == expected


def test_predict_command_typed_signature_changes_no_value(tmp_path):
    X, y, *_ = triad.synthetic.make_additive(300)
    X = X.assign(x1=X["x1"].round().astype(int), x2=X["x2"] > 0)
    explainer = triad.TriadExplainer(triad.fit_lgbm_gam(X, y, n_bags=2, num_iterations=30))
    triad.save_model(explainer, tmp_path / "m", output="probability", signature=infer_signature(X))
    record = {"x0": 1, "x1": 2.0, "x2": "false"}
    assert (
        run_predict_command(tmp_path / "m", {"inputs": [record]}, tmp_path)
        == explainer.probability(record).tolist()
    )
    with pytest.raises(mlflow.MlflowException, match="x1"):
        run_predict_command(tmp_path / "m", {"inputs": [record | {"x1": 1.5}]}, tmp_path)


def test_predict_command_other_flavor_in_same_process_uses_mlflow_parser(saved, holdout, tmp_path):
    run_predict_command(saved["gam"], holdout.to_csv(), tmp_path, "csv")
    mlflow.pyfunc.save_model(
        tmp_path / "other", python_model=lambda rows: rows["a"] + rows["b"], pip_requirements=[]
    )
    assert run_predict_command(tmp_path / "other", "a,b\n1,2\n", tmp_path, "csv") == [{"0": 3}]


def test_docker_install_steps_produce_loadable_model(saved, explainers, holdout, tmp_path):
    model = shutil.copytree(saved["gam"], tmp_path / "model")
    mlflow.models.update_model_requirements(str(model), "add", ["six"])
    dockerfile = ["generate-dockerfile", "-m", str(model), "-d", str(tmp_path / "image")]
    CliRunner().invoke(commands, dockerfile, catch_exceptions=False)
    assert "libgomp1" in (tmp_path / "image/Dockerfile").read_text()

    # The image's install step, from outside the model's directory. uv only saves time.
    python = tmp_path / "env/bin/python"
    subprocess.run(["uv", "venv", "-q", "--python", sys.executable, tmp_path / "env"], check=True)
    install = ["uv", "pip", "install", "-q", "--python", python, "pip", "-r"]
    subprocess.run([*install, model / "requirements.txt"], check=True)
    holdout[:5].to_csv(tmp_path / "rows.csv")
    program = f"""
import mlflow, pandas, six
from mlflow.models import container
container._install_model_dependencies_to_env({str(model)!r}, "local")
rows = pandas.read_csv("../rows.csv", dtype=str, keep_default_na=False)
print(mlflow.pyfunc.load_model({str(model)!r}).predict(rows, {{"output": "probability"}}).tolist())
"""
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    printed = subprocess.check_output(
        [python, "-c", program], cwd=tmp_path / "image", env=os.environ | cache
    )
    assert_same(json.loads(printed.splitlines()[-1]), explainers["gam"].probability(holdout[:5]))


@pytest.mark.parametrize("name", ["imputer, ebm", "calibrated after fitting", "catboost"])
def test_server_in_new_environment_uses_bundled_wheel(name, tmp_path):
    explainer, rows = (
        kinds.get_explainer(name),
        kinds.KINDS[name].typed(kinds.CREDIT_FEATURES[-40:]),
    )
    triad.save_model(explainer, tmp_path / "m")
    command = ["mlflow", "models", "serve", "-m", tmp_path / "m", "--env-manager", "uv"]
    # uv must find this exact Python version, and not download one.
    path = [Path(sys.executable).parent, Path(sys.base_prefix, "bin"), os.environ["PATH"]]
    environment = os.environ | {
        "MLFLOW_ENV_ROOT": str(tmp_path / "envs"),
        "PATH": os.pathsep.join(map(str, path)),
        "UV_PYTHON_DOWNLOADS": "never",
    }
    with run_server(*command, seconds=900, cwd=tmp_path, env=environment) as url:
        body = JSON_FORMATS["dataframe_split"](rows) | {"params": {"output": "explanation"}}
        result = parse_predictions(requests.post(f"{url}/invocations", json=body))
    assert_same(result, explainer.explain(rows).to_frame().to_dict("records"))
    (python,) = (tmp_path / "envs").glob("**/bin/python")
    location = subprocess.check_output(
        [python, "-c", "import triad_mlflow as t; print(t.__file__)"], cwd=tmp_path, text=True
    )
    assert Path(location.strip()).is_relative_to(tmp_path)
    assert not (Path(location.strip()).parents[1] / "lightgbm").exists()
