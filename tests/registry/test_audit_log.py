"""Writing, finding and listing the audit log's entries."""

import os
import shutil
from pathlib import Path

import mlflow
import pytest
import yaml
from mlflow import MlflowClient
from mlflow.server.auth.client import AuthServiceClient

import triad_mlflow as triad
from tests.helpers import run_cli, run_tracking_server
from tests.tracking.helpers import (
    LOOSE_POLICY,
    URI,
    get_promotion_error,
    get_version,
    list_events,
    register_copy,
    register_explainer,
    run_gate,
    run_mlflow_evaluate,
)

pytestmark = pytest.mark.usefixtures("quick_reports")


@pytest.mark.slow
@pytest.mark.usefixtures("registered", "no_reports")
def test_history_includes_deleted_versions_and_versions_without_files(store, explainers):
    for uri in (URI, *(register_explainer(explainers[kind]) for kind in ("lgbm", "ebm"))):
        run_gate(uri=uri, promote="champion")
    store.delete_model_version("credit", 1)
    shutil.rmtree(store.get_model_version_download_uri("credit", 2).removeprefix("file://"))
    assert triad.history("models:/credit", rebuild=True)["version"].tolist() == list("112233")
    assert list_events() == list_events("models:/credit/2") == ["gate passed", "promotion allowed"]
    with pytest.raises(ValueError, match="has no version 9"):
        triad.history("models:/credit/9")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pd\u00a0v2", "pd\\retail", 'lender\'s "pd"', "pd #2", "pd 5%"])
@pytest.mark.usefixtures("registered", "no_reports")
def test_history_for_model_name_with_special_characters_is_complete(store, name):
    result = run_gate(uri=register_copy(name), promote="champion")
    store.delete_model_version_tag(name, 1, "triad.verdict")
    assert result.promoted == "champion"
    assert len(triad.history(f"models:/{name}", rebuild=True)) == 2
    assert get_version(name).tags["triad.verdict"] == "passed"


@pytest.mark.system
@pytest.mark.usefixtures("registered", "no_reports")
def test_audit_log_under_basic_auth_needs_only_edit_permission(
    empty_database, explainers, tmp_path_factory, monkeypatch
):
    password = os.urandom(12).hex()
    monkeypatch.setenv("MLFLOW_AUTH_ADMIN_PASSWORD", password)
    monkeypatch.setenv("MLFLOW_FLASK_SERVER_SECRET_KEY", os.urandom(20).hex())
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "admin")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", password)
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID")
    directory = tmp_path_factory.mktemp("server")
    # Without its cache, the server hashes the password on every request.
    config = Path(mlflow.server.auth.__file__).with_name("basic_auth.ini").read_text()
    (directory / "auth.ini").write_text(f"{config}\nauth_cache_ttl_seconds = 600\n")
    monkeypatch.setenv("MLFLOW_AUTH_CONFIG_PATH", str(directory / "auth.ini"))
    with run_tracking_server(directory, empty_database, "--app-name", "basic-auth") as url:
        mlflow.set_tracking_uri(url)
        experiment_id = mlflow.set_experiment("gates").experiment_id
        triad.log_model(explainers["gam"], registered_model_name="credit")
        auth = AuthServiceClient(url)
        auth.create_user("editor", password)
        auth.grant_user_permission("editor", "registered_model", "credit", "EDIT")
        auth.grant_user_permission("editor", "experiment", experiment_id, "EDIT")
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "editor")
        assert run_gate(promote="champion").promoted
        triad.approve(URI, "Fine", by="Ann")
        assert run_gate().passed
        assert not run_gate("tight.yaml").passed
        page = get_version()
    assert page.description.startswith("Validation failed")
    assert (page.tags["triad.verdict"], page.tags["triad.approved_by"]) == ("breached", "")


@pytest.mark.slow
def test_entry_run_stores_actor_model_policy_and_data(store, registered, explainers):
    Path("retail.yaml").write_text(
        "# Agreed in March\napprovals: 1\n" + yaml.safe_dump(LOOSE_POLICY)
    )
    run_gate(promote="champion")
    with mlflow.start_run() as caller_run:
        info = triad.log_model(explainers["lgbm"], registered_model_name="credit")
        result = run_gate("retail.yaml", uri="models:/credit/2", promote="champion", by="CI")
    assert (result.passed, result.promoted) == (True, None)
    assert "0 of the 1 approvals" in run_cli("promote", "models:/credit/2", "champion", code=1)
    assert "can be promoted" in run_cli("approve", "models:/credit/2", "--note=Read it", "--by=Ann")
    run_cli("promote", "models:/credit/2", "champion", "--by=Ops")

    rows = triad.history("models:/credit@champion")
    assert (
        " ".join(rows)
        == "time kind version verdict policy policy_digest data_digest actor note run_id"
    )
    assert rows[["kind", "actor", "note"]].to_numpy().tolist() == [
        ["gate", "CI", ""],
        ["approval", "Ann", "Read it"],
        ["promotion", "Ops", "champion, replacing version 1"],
    ]
    assert len({*rows["run_id"], caller_run.info.run_id}) == 4
    for run in map(store.get_run, rows["run_id"]):
        expected = {
            "version": "2",
            "model_digest": triad.load_model(info.model_uri).state.provenance["digest"],
            "policy": "retail",
            "policy_digest": result.summary["policy_digest"],
            "data": "holdout.csv",
            "data_digest": result.summary["data"]["digest"],
        }
        assert {name: run.data.tags[f"triad.{name}"] for name in expected} == expected
        assert [item.dataset.name for item in run.inputs.dataset_inputs] == ["holdout.csv"]
        assert [item.model_id for item in run.inputs.model_inputs] == [info.model_id]
        text = mlflow.artifacts.load_text(f"runs:/{run.info.run_id}/triad/policy.yaml")
        assert (text, run.info.status) == (Path("retail.yaml").read_text(), "FINISHED")
    assert triad.history("models:/credit")["version"].tolist() == list("11222")


@pytest.mark.slow
def test_audit_log_follows_rename_and_excludes_copies_and_reused_names(
    store, registered, explainers, holdout
):
    run_gate()
    store.copy_model_version(URI, "copy")
    store.rename_registered_model("credit", "credit_old")
    with mlflow.start_run():
        triad.log_model(explainers["lgbm"], registered_model_name="credit")
    loaded = mlflow.pyfunc.load_model("models:/credit_old/1")
    store.create_registered_model("prod")
    store.create_model_version("prod", f"models:/{loaded.model_id}")
    assert (list_events("models:/credit_old/1"), list_events()) == (["gate passed"], [])
    for uri in (URI, "models:/copy/1"):
        assert "has not passed" in get_promotion_error(uri)

    for name in ("credit_old", "prod"):
        run_mlflow_evaluate(f"models:/{name}/1", holdout, policy=LOOSE_POLICY, promote="champion")
        assert list(get_version(name).aliases) == ["champion"]
    assert (get_version().tags, list(get_version().aliases), list(get_version("copy").aliases)) == (
        {},
        [],
        [],
    )
    with pytest.raises(ValueError, match="matches 3 registered versions"):
        run_mlflow_evaluate(loaded, holdout, policy=LOOSE_POLICY)
    with pytest.raises(ValueError, match="digest mismatch"):
        run_mlflow_evaluate(loaded, holdout, policy=LOOSE_POLICY, version=URI)
    run_mlflow_evaluate(
        loaded,
        holdout,
        "triad",
        triad={"policy": LOOSE_POLICY, "promote": "live", "version": "models:/copy/1"},
    )
    assert list(get_version("copy").aliases) == ["live"]


def test_breach_missed_by_search_is_recovered_from_tags(registered, monkeypatch):
    run_gate()
    hidden_run_id = run_gate("tight.yaml").run_id
    search = MlflowClient.search_runs

    def search_without_breach(*arguments, **keywords):
        page = search(*arguments, **keywords)
        page[:] = [run for run in page if run.info.run_id != hidden_run_id]
        return page

    monkeypatch.setattr(MlflowClient, "search_runs", search_without_breach)
    assert hidden_run_id in get_promotion_error()
