"""Resolving model URIs, and validating alias names."""

import mlflow
import pytest

import triad_mlflow as triad
from triad_mlflow.registry.versions import resolve_model_uri


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_resolve_model_uri_replaces_alias_or_stage_with_number(store):
    store.create_registered_model("a@b")
    for _ in range(3):
        store.create_model_version("a@b", "unused")
    store.set_registered_model_alias("a@b", "champion", 1)
    store.transition_model_version_stage("a@b", 2, "Staging")
    for selector, number in {"@champion": 1, "/staging": 2, "/Latest": 3, "/2": 2}.items():
        assert resolve_model_uri(f"models:/a@b{selector}")[0] == f"models:/a@b/{number}"
    assert resolve_model_uri("models:/m-123") == ("models:/m-123", None)
    with pytest.raises(mlflow.MlflowException, match="no version for 'Production'"):
        resolve_model_uri("models:/a@b/Production")
    with pytest.raises(ValueError, match="Invalid model URI"):
        resolve_model_uri("models:/a/1/model")


@pytest.mark.parametrize("alias", ["", "Latest", "V12", "a b", "a'b", "a\n", "a" * 256, None])
def test_promote_invalid_alias_raises(alias):
    with pytest.raises(ValueError, match="Invalid alias"):
        triad.promote("models:/credit/1", alias)
