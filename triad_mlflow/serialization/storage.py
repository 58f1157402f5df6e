"""Writes and reads an explainer's files, which a manifest lists with their SHA-256."""

import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from triad_mlflow import __version__
from triad_mlflow.core.engines import TableSource
from triad_mlflow.data.columns import Column
from triad_mlflow.data.levels import Level, Levels
from triad_mlflow.data.schema import DerivedFeature, FeatureMap, Schema
from triad_mlflow.data.target import Target
from triad_mlflow.explain.state import ExplainerState
from triad_mlflow.models.contracts import ModelMetadata, SerializedModel
from triad_mlflow.models.serializers import get_serializer
from triad_mlflow.reasons.policy import Points, ReasonPolicy
from triad_mlflow.serialization.manifest import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    Manifest,
    from_record,
    to_record,
)
from triad_mlflow.serialization.migrations import flag_unverified_wording, migrate_format
from triad_mlflow.serialization.tables import (
    read_tables,
    to_model_statistics,
    to_table_files,
    to_training_profile,
)

_MODEL_PREFIX = "models/"
_CODEBOOK_FILE = "codebook.yaml"


def write_state(
    state: ExplainerState,
    serialized: SerializedModel,
    directory: Path,
    extra_files: Mapping[str, bytes],
    versions: Mapping[str, str],
) -> str:
    """Write `state`, its model's files and `extra_files`, and return the manifest's digest."""
    files = {_MODEL_PREFIX + name: content for name, content in serialized.files.items()}
    files |= to_table_files(state)
    if state.codebook:
        files[_CODEBOOK_FILE] = state.codebook.to_yaml().encode()
    files |= extra_files
    manifest = _create_manifest(state, serialized.details, versions)
    manifest["files"] = {name: _compute_digest(content) for name, content in files.items()}
    files[MANIFEST_FILE] = json.dumps(
        manifest, indent=1, ensure_ascii=False, default=_to_json
    ).encode()
    Manifest.model_validate(json.loads(files[MANIFEST_FILE]))
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return _compute_digest(files[MANIFEST_FILE])


def read_verified_files(
    directory: Path, manifest_digest: str
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the manifest as it was written and every file that it lists, checking each digest."""
    manifest = json.loads(_read_verified_file(directory, MANIFEST_FILE, manifest_digest))
    validate_format_version(manifest["format_version"])
    digests = manifest["files"]
    return manifest, {name: _read_verified_file(directory, name, digests[name]) for name in digests}


def read_state(
    directory: Path, manifest_digest: str, trusted_types: Collection[str]
) -> ExplainerState:
    """Read what `write_state` wrote, in any released format. Nothing is refitted."""
    stored, files = read_verified_files(directory, manifest_digest)
    migrated, tables = migrate_format(stored, read_tables(files))
    manifest = Manifest.model_validate(migrated)
    model_files = {
        name.removeprefix(_MODEL_PREFIX): files[name]
        for name in files
        if name.startswith(_MODEL_PREFIX)
    }
    target = from_record(Target, dict(manifest.target))
    metadata = ModelMetadata(_to_feature_map(manifest), target, manifest.mode, manifest.recipe)
    model = get_serializer(manifest.library).deserialize_model(
        SerializedModel(model_files, manifest.model), metadata, trusted_types
    )
    policy = None
    if manifest.reason_policy:
        settings = manifest.reason_policy.model_dump()
        settings["points"] = settings["points"] and Points(**settings["points"])
        policy = ReasonPolicy(**settings, codebook=yaml.safe_load(files.get(_CODEBOOK_FILE, b"")))
    statistics = to_model_statistics(manifest, tables, isinstance(model.contributions, TableSource))
    provenance = {
        "digest": manifest_digest,
        "versions": manifest.versions,
        "source": manifest.source,
    }
    profile = to_training_profile(manifest, tables)
    state = ExplainerState(
        model, statistics, statistics.create_engine(model), profile, policy, provenance
    )
    return flag_unverified_wording(state)


def validate_format_version(version: int) -> None:
    """Raise ValueError if a model was written by a later release."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The model's {MANIFEST_FILE} has format {version}, but triad-mlflow {__version__} "
            f"reads up to format {FORMAT_VERSION}. Upgrade triad-mlflow, or serve with "
            "--env-manager uv."
        )


def _create_manifest(
    state: ExplainerState, model_details: Mapping[str, Any], versions: Mapping[str, str]
) -> dict[str, Any]:
    model = state.model
    profile = state.profile
    return {
        "format_version": FORMAT_VERSION,
        "versions": {"triad-mlflow": __version__, **versions},
        "library": model.serializer_name,
        "mode": model.mode,
        "target": to_record(model.target),
        "intercept": state.statistics.intercept,
        "settings": to_record(state.statistics.settings),
        "constants": to_record(state.statistics.constants),
        "reason_policy": state.policy and state.policy.settings,
        "codebook_digest": state.codebook and state.codebook.digest,
        "training": {
            "rows": profile.row_count,
            "digest": profile.data_digest,
            "score_sd": profile.score_sd,
            "reference": profile.reference_kind,
            "reference_rows": profile.reference_row_count,
            "pairs_searched": state.statistics.sparse_regions is not None,
            "score_variance": profile.score_variance,
            "cutoff_variance": profile.cutoff_variance,
            "cited_drawn": profile.has_synthetic_reasons,
            "outputs": profile.outputs and to_record(profile.outputs),
        },
        "source": state.provenance.get("source"),
        "recipe": model.replicas.training_config,
        "model": model_details,
        "inputs": [
            _describe_column(column) | {"unit": column.unit, "single": column.is_float32}
            for column in model.inputs.columns
        ],
        "derived": [
            _describe_column(feature.column) | {"made_from": feature.source_indices}
            for feature in model.features.derived
        ],
        "missing_markers": sorted(model.inputs.columns[0].missing.markers),
    }


def _describe_column(column: Column) -> dict[str, Any]:
    return {"name": column.label, "levels": None if column.levels is None else column.levels.values}


def _to_levels(values: list[Level] | None) -> Levels | None:
    return None if values is None else Levels(values)


def _to_feature_map(manifest: Manifest) -> FeatureMap:
    columns = (
        Column(item.name, _to_levels(item.levels), unit=item.unit, is_float32=item.single)
        for item in manifest.inputs
    )
    derived = (
        DerivedFeature(Column(item.name, _to_levels(item.levels)), item.made_from)
        for item in manifest.derived
    )
    return FeatureMap(
        Schema(tuple(columns)).with_missing_markers(manifest.missing_markers), tuple(derived)
    )


def _read_verified_file(directory: Path, name: str, digest: str) -> bytes:
    path = directory / name
    if Path(name).is_absolute() or ".." in Path(name).parts or not path.is_file():
        raise ValueError(f"The model lacks its file {name!r}. Download or copy the model again.")
    content = path.read_bytes()
    if _compute_digest(content) != digest:
        raise ValueError(
            f"The model's file {name!r} is truncated or altered: its SHA-256 is not the recorded "
            "one. Restore it from the original."
        )
    return content


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _to_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
