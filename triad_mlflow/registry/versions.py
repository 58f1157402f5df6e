"""Registered model versions: resolving URIs and aliases, and identifying the model in a version."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlsplit

import mlflow
from mlflow import MlflowClient, MlflowException
from mlflow.entities import LoggedModel
from mlflow.entities.model_registry import ModelVersion
from mlflow.models import Model
from mlflow.models.model import MLMODEL_FILE_NAME

from triad_mlflow import mlflow_compat
from triad_mlflow.mlflow_compat import FLAVOR_NAME
from triad_mlflow.serialization import storage

# A key of the flavor: every release that can evaluate the model maintains the audit log's index.
INDEXED_FLAVOR_KEY = "audit_log_indexed"

_LOGGED_MODEL_VERSIONS_TAG = "mlflow.modelVersions"
_MODEL_PATH_PATTERN = re.compile(r"([^/]+)/([^/]+)|([^/]+)@([^/@]+)")

Item = TypeVar("Item")


class ModelIdentity(NamedTuple):
    """What a version's MLmodel file says about its model. Other flavors have an empty digest."""

    model_id: str | None = None
    digest: str = ""
    is_indexed: bool = False


@dataclass(frozen=True)
class Version:
    """The address of one registered model version."""

    name: str
    number: str
    profile: str = ""  # The `profile@databricks` of a URI that names its registry.

    @property
    def uri(self) -> str:
        """The version's `models:/` URI."""
        return _format_model_uri(self.profile, f"{self.name}/{self.number}")

    @property
    def client(self) -> MlflowClient:
        """A client for the version's registry."""
        return create_client(self.uri)

    @property
    def supports_tags(self) -> bool:
        """False on Unity Catalog's open-source server, which has no version tags or aliases."""
        return self._registry_scheme != "uc"

    @property
    def _registry_scheme(self) -> str:
        return _get_registry_uri(self.uri).partition(":")[0]

    def fetch_entity(self) -> ModelVersion:
        """Return MLflow's record of the version, with its tags, description and aliases."""
        return self.client.get_model_version(self.name, self.number)

    def fetch_version_id(self) -> str:
        """Return an id that survives a rename, and differs for a copy or a model of equal name."""
        model_key = fetch_model_key(self.client, self.name)
        return f"{model_key}-{self.number}-{self.fetch_entity().creation_timestamp}"

    def fetch_model_identity(self) -> ModelIdentity:
        """Return the identity of the model that the version's files contain now."""
        repository = mlflow_compat.get_artifact_repository(self.uri)
        with tempfile.TemporaryDirectory() as directory:
            mlmodel = Model.load(repository.download_artifacts(MLMODEL_FILE_NAME, directory))
        flavor = mlmodel.flavors.get(FLAVOR_NAME) or {}
        digest = str(flavor.get("manifest_sha256", ""))
        return ModelIdentity(mlmodel.model_id, digest, bool(flavor.get(INDEXED_FLAVOR_KEY)))

    def find_model_identity(self) -> ModelIdentity:
        """Like `fetch_model_identity`, but empty if the version or its files are unavailable."""
        try:
            return self.fetch_model_identity()
        except MlflowException as error:
            raise_if_server_error(error)
        except FileNotFoundError:
            pass
        return ModelIdentity()

    def fetch_aliases(self) -> dict[str, str]:
        """Return the version number of each alias of the registered model."""
        aliases = self.client.get_registered_model(self.name).aliases
        return {alias: str(number) for alias, number in aliases.items()}

    def get_tag_key(self, name: str) -> str:
        """Return the key of this package's version tag `name`. Unity Catalog reserves the dot."""
        return f"triad_{name}" if self._registry_scheme == "databricks-uc" else f"triad.{name}"

    def set_tag(self, name: str, value: str) -> None:
        """Set this package's version tag `name`."""
        self.client.set_model_version_tag(self.name, self.number, self.get_tag_key(name), value)

    def clear_tag(self, name: str) -> None:
        """Delete a tag, or empty it: under basic-auth, deleting needs MANAGE and emptying EDIT."""
        try:
            self.client.delete_model_version_tag(self.name, self.number, self.get_tag_key(name))
        except MlflowException as error:
            if error.error_code != "PERMISSION_DENIED":
                raise
            self.set_tag(name, "")


def create_client(model_uri: str) -> MlflowClient:
    """Return a client for the registry that `model_uri` names, or else the current registry."""
    return MlflowClient(registry_uri=_get_registry_uri(model_uri))


def _get_registry_uri(model_uri: str) -> str:
    address = urlsplit(model_uri)
    if address.hostname not in ("databricks", "databricks-uc"):
        return mlflow.get_registry_uri()
    profile = address.netloc.rpartition("@")[0]
    return f"{address.hostname}://{profile}" if profile else address.hostname


def _format_model_uri(profile: str, path: str) -> str:
    return f"models://{profile}/{path}" if profile else f"models:/{path}"


def parse_model_uri(model_uri: str) -> tuple[str, str]:
    """Return the path of a `models:/` URI, such as "credit@champion", and its registry profile."""
    address = urlsplit(model_uri, allow_fragments=False)
    if address.scheme != "models":
        raise ValueError(f"{model_uri} is not a registered model. Use models:/NAME/VERSION.")
    return address.path.strip("/"), address.netloc


def resolve_model_uri(model_uri: str | PathLike[str]) -> tuple[str, Version | None]:
    """Return the URI with any alias or stage replaced by a number, and the version if it is one.

    A command resolves its URI once, because an alias may move while it runs.
    """
    uri = str(model_uri)
    if not uri.startswith("models:/"):
        return uri, None
    path, profile = parse_model_uri(uri)
    if path and "/" not in path and "@" not in path:  # A logged model's id.
        return uri, None
    match = _MODEL_PATH_PATTERN.fullmatch(path)
    if match is None:
        raise ValueError(
            f"Invalid model URI {uri}. Use models:/NAME/VERSION or models:/NAME@ALIAS."
        )
    name = match[1] or match[3]
    if match[4]:
        number = create_client(uri).get_model_version_by_alias(name, match[4]).version
    elif match[2].isdigit():
        number = match[2]
    else:
        number = _fetch_latest_number(create_client(uri), name, stage=match[2])
    version = Version(name, str(number), profile)
    return version.uri, version


def _fetch_latest_number(client: MlflowClient, name: str, stage: str) -> str:
    """Return the highest version number in `stage`, or in any stage if that is "latest"."""
    numbers = [
        int(version.version)
        for version in client.get_registered_model(name).latest_versions or ()
        if stage.lower() in ("latest", version.current_stage.lower())
    ]
    if not numbers:
        raise MlflowException.invalid_parameter_value(
            f"The registered model {name!r} has no version for {stage!r}. Use a number or an alias."
        )
    return str(max(numbers))


def resolve_version(model_uri: str | PathLike[str]) -> Version:
    """Return the version that `model_uri` names, or raise ValueError if it names none."""
    version = resolve_model_uri(model_uri)[1]
    if version is None:
        raise ValueError(f"{model_uri} is not a registered version. Use models:/NAME/VERSION.")
    return version


def fetch_model_key(client: MlflowClient, name: str) -> str:
    """Return a registered model's creation time, which identifies it across renames."""
    return str(client.get_registered_model(name).creation_timestamp)


def find_renamed_version(version: Version, model_key: str) -> Version | None:
    """Return `version` under its registered model's current name, or None if that is deleted."""
    try:
        if fetch_model_key(version.client, version.name) == model_key:
            return version
    except MlflowException as error:
        raise_if_server_error(error)
    for model in iter_search_results(version.client.search_registered_models):
        if str(model.creation_timestamp) == model_key:
            return replace(version, name=model.name)
    return None


def describe_alias(model_uri: str, version: Version | None) -> dict[str, str]:
    """Return the stored form of the alias or stage in `model_uri`, or {} if it has none.

    `version` is the version that `model_uri` resolved to.
    """
    if version is None:
        return {}
    selector = parse_model_uri(model_uri)[0].removeprefix(version.name)
    if re.fullmatch(r"/\d+", selector):
        return {}
    return {
        "model": version.name,
        "model_key": fetch_model_key(version.client, version.name),
        "profile": version.profile,
        "selector": selector,
        "version": version.number,
    }


def find_alias_target(alias: Mapping[str, str]) -> Version | None:
    """Return the version that a result of `describe_alias` points to now, if any."""
    original = Version(alias["model"], alias["version"], alias["profile"])
    renamed = find_renamed_version(original, alias["model_key"])
    if renamed is None:
        return None
    try:
        return resolve_version(_format_model_uri(renamed.profile, renamed.name + alias["selector"]))
    except MlflowException as error:
        raise_if_server_error(error)
        return None


def list_versions(name: str, profile: str) -> list[Version]:
    """Return every version of the registered model `name`."""
    # MLflow never unescapes a filter, so a wildcard replaces each special character.
    pattern = re.sub(r"[^A-Za-z0-9_. -]", "%", name)
    query = f"name LIKE '{pattern}'" if "%" in pattern else f"name = '{name}'"
    client = create_client(_format_model_uri(profile, name))
    entities = iter_search_results(client.search_model_versions, query)
    return [
        Version(name, str(entity.version), profile) for entity in entities if entity.name == name
    ]


def find_versions_of_model(model_id: str, digest: str) -> list[Version]:
    """Return the registered versions, including copies, with both this `model_id` and `digest`."""
    client = MlflowClient()
    logged_model = client.get_logged_model(model_id)
    if mlflow.get_registry_uri().partition(":")[0] in ("uc", "databricks-uc"):
        # Unity Catalog searches one model at a time, so use MLflow's list, which may be stale.
        listed = json.loads(logged_model.tags.get(_LOGGED_MODEL_VERSIONS_TAG, "[]"))
        candidates = {Version(item["name"], str(item["version"])) for item in listed}
    else:
        candidates = {
            Version(entity.name, str(entity.version))
            for entity in iter_search_results(client.search_model_versions)
            if _can_contain_model(entity, logged_model)
        }
    return [
        version
        for version in sorted(candidates, key=str)
        if version.find_model_identity()[:2] == (model_id, digest)
    ]


def _can_contain_model(entity: ModelVersion, logged_model: LoggedModel) -> bool:
    source = entity.source or ""
    if logged_model.model_id in source or entity.model_id == logged_model.model_id:
        return True
    if entity.run_id:
        return bool(entity.run_id == logged_model.source_run_id)
    # The source of a copy is only the version that it was copied from.
    return source.startswith("models:/") and not source.startswith("models:/m-")


def find_logged_model_id(model_id: str | None) -> str | None:
    """Return `model_id`, or None if the model was logged to another tracking server."""
    try:
        return model_id and MlflowClient().get_logged_model(model_id).model_id
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def read_flavor_config(model_directory: Path) -> dict[str, Any]:
    """Return the triad flavor's section of MLmodel, or raise ValueError if it is unusable."""
    try:
        mlmodel = Model.load(str(model_directory / MLMODEL_FILE_NAME))
    except Exception as error:  # MLflow raises many types for a damaged file.
        raise ValueError(
            f"The model's file {MLMODEL_FILE_NAME!r} is missing or damaged: {error}"
        ) from error
    if FLAVOR_NAME not in mlmodel.flavors:
        raise ValueError(
            f"The model's {MLMODEL_FILE_NAME} has the flavors {sorted(mlmodel.flavors)}, but not "
            f"{FLAVOR_NAME!r}. Run `triad-mlflow wrap` first."
        )
    config = mlmodel.flavors[FLAVOR_NAME] or {}
    storage.validate_format_version(config.get("format_version", 0))
    if not {"manifest_sha256", "output"} <= set(config) or mlmodel.signature is None:
        raise ValueError(
            f"The model's file {MLMODEL_FILE_NAME!r} is truncated. Restore it from the original."
        )
    return dict(config)


def verify_model_files(model_uri: str) -> str:
    """Check every file of a model against its hash, and return its digest. Runs no model code."""
    model_directory = Path(mlflow.artifacts.download_artifacts(model_uri))
    digest: str = read_flavor_config(model_directory)["manifest_sha256"]
    storage.read_verified_files(model_directory, digest)
    return digest


def raise_if_server_error(error: MlflowException) -> None:
    """Re-raise `error` if its HTTP status is 500 or above, so it is not handled as not found."""
    if error.get_http_status_code() >= 500:
        raise error


def iter_search_results(
    search: Callable[..., list[Item]], *args: Any, **kwargs: Any
) -> Iterator[Item]:
    """Yield the items of every page of one of MLflow's search methods."""
    page: Any = search(*args, **kwargs)
    yield from page
    while page.token:
        page = search(*args, **kwargs, page_token=page.token)
        yield from page


def format_run_link(experiment_id: str, run_id: str, artifact_path: str = "") -> str:
    """Return a link to a run or to one of its artifacts, relative to the tracking UI."""
    link = f"#/experiments/{experiment_id}/runs/{run_id}"
    if artifact_path:
        link += f"/artifacts/{artifact_path}"
    if workspace := mlflow_compat.get_workspace():
        link += f"?workspace={quote(workspace, safe='')}"
    return link


def format_run_url(experiment_id: str, run_id: str, artifact_path: str) -> str | None:
    """Return the absolute URL of a run's artifact, or None if the tracking URI is not HTTP."""
    address = urlsplit(mlflow.get_tracking_uri())
    if address.scheme not in ("http", "https"):
        return None
    host = address.netloc.rpartition("@")[2]  # Without a user name and password.
    link = format_run_link(experiment_id, run_id, artifact_path)
    return f"{address.scheme}://{host}{address.path.rstrip('/')}/{link}"
