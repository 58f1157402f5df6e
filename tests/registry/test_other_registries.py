"""Unity Catalog and a Databricks profile, as mocks.

Each is MLflow's SQL store, with the limits that its client's source and documentation state.
"""

import shutil
from pathlib import Path

import mlflow
import pytest
from mlflow import MlflowException
from mlflow.store._unity_catalog.registry.rest_store import UcModelRegistryStore
from mlflow.store._unity_catalog.registry.uc_oss_rest_store import UnityCatalogOssStore
from mlflow.store.artifact import models_artifact_repo
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.store.artifact.utils.models import get_model_name_and_version
from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore
from mlflow.tracking._model_registry import utils

import triad_mlflow as triad
from tests.helpers import run_cli

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_reports")]

NAME, POLICY = "risk.models.credit", {"approvals": 1, "limits": {"roc_auc": {"min": 0.6}}}


class Catalog(SqlAlchemyStore):
    get_latest_versions = UcModelRegistryStore.get_latest_versions

    def set_model_version_tag(self, name, version, tag):
        if set(tag.key) & set(".,-=/:") or len(tag.value) > 256:
            raise MlflowException.invalid_parameter_value(f"Tag {tag.key} is not valid.")
        super().set_model_version_tag(name, version, tag)

    def search_model_versions(self, filter_string=None, *arguments, **keywords):
        if not (filter_string or "").startswith("name"):
            raise MlflowException.invalid_parameter_value("Search by the model's name.")
        return super().search_model_versions(filter_string, *arguments, **keywords)


class OpenSourceCatalog(Catalog):
    search_model_versions = UnityCatalogOssStore.search_model_versions
    set_model_version_tag = UnityCatalogOssStore.set_model_version_tag
    delete_model_version_tag = UnityCatalogOssStore.delete_model_version_tag
    set_registered_model_alias = UnityCatalogOssStore.set_registered_model_alias


@pytest.fixture
def create_registry(store, explainers, holdout, empty_database, tmp_path, monkeypatch):
    """Return a function that creates a mock registry with one version, and returns its client."""

    def create_mock_registry(uri, store_class):
        mock = store_class(f"sqlite:///{shutil.copy(empty_database, tmp_path / 'registry.db')}")
        get_real_store = utils._get_store
        monkeypatch.setattr(
            utils,
            "_get_store",
            lambda store_uri=None, *args, **kwargs: (
                mock if store_uri == uri else get_real_store(store_uri, *args, **kwargs)
            ),
        )
        client = mlflow.MlflowClient(registry_uri=uri)

        class Download(LocalArtifactRepository):
            def __init__(self, artifact_uri, **_):
                self.model_name, self.model_version = get_model_name_and_version(
                    client, artifact_uri
                )
                super().__init__(
                    mock.get_model_version_download_uri(self.model_name, self.model_version)
                )

            def download_artifacts(self, artifact_path, dst_path=None, **_):
                return super().download_artifacts(artifact_path, dst_path)

        for name in ("UnityCatalog", "UnityCatalogOSS", "Databricks"):
            monkeypatch.setattr(models_artifact_repo, f"{name}ModelsArtifactRepository", Download)
        with mlflow.start_run():
            info = triad.log_model(explainers["gam"])
        mock.create_registered_model(NAME)
        mock.create_model_version(NAME, info.model_uri)
        store.set_logged_model_tags(
            info.model_id, {"mlflow.modelVersions": f'[{{"name": "{NAME}", "version": 1}}]'}
        )
        holdout.to_csv("holdout.csv")
        return client

    return create_mock_registry


def test_unity_catalog_tags_have_no_dots(create_registry, holdout, monkeypatch):
    client, uri = create_registry("databricks-uc", Catalog), f"models:/{NAME}/1"
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "databricks-uc")
    mlflow.models.evaluate(
        mlflow.pyfunc.load_model(uri),
        holdout,
        targets="bad",
        model_type="triad",
        evaluator_config={"policy": POLICY},
    )
    triad.approve(uri, "Fine", by="A" * 200)
    triad.approve(uri, "Fine", by="B" * 200)
    triad.promote(uri, "champion")
    assert client.get_model_version_by_alias(NAME, "champion").tags["triad_verdict"] == "passed"
    assert len(triad.history(f"models:/{NAME}")) == 4


def test_open_source_unity_catalog_allows_only_trials(create_registry, monkeypatch):
    create_registry("uc:mock", OpenSourceCatalog)
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "uc:mock")
    Path("policy.yaml").write_text("limits: {rows: {min: 1}}")
    command = ["evaluate", f"models:/{NAME}/1", "holdout.csv", "--policy=policy.yaml"]
    assert "no version tags or aliases" in run_cli(*command, "--promote=champion", code=2)
    assert len(mlflow.search_runs(search_all_experiments=True)) == 1  # The one that logged it.
    assert "Passed" in run_cli(*command, "--trial")
    logged = mlflow.models.get_model_info(f"models:/{NAME}/1").model_id
    assert triad.evaluate(f"models:/{logged}", "holdout.csv", policy="policy.yaml").passed


def test_profile_in_uri_selects_registry(create_registry, store):
    client = create_registry("databricks://prod", SqlAlchemyStore)
    client.set_registered_model_alias(NAME, "candidate", 1)
    result = triad.evaluate(
        f"models://prod@databricks/{NAME}@candidate", "holdout.csv", target="bad", policy=POLICY
    )
    uri = result.summary["model"]["name"]
    assert uri == f"models://prod@databricks/{NAME}/1"
    triad.approve(uri, "Fine", by="Ann")
    triad.promote(uri, "champion")
    assert client.get_model_version_by_alias(NAME, "champion").tags["triad.verdict"] == "passed"
    assert not store.search_registered_models()
