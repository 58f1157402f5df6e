"""The two `ModelSerializer` implementations. Every string key here is part of the stored format."""

import io
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from triad_mlflow.core.arrays import Ints
from triad_mlflow.core.engines import RowwiseSource, TableSource
from triad_mlflow.data.rows import Rows
from triad_mlflow.data.target import Target
from triad_mlflow.models import skops_serialization
from triad_mlflow.models.adapters import get_adapter_class
from triad_mlflow.models.adapters.base import (
    EstimatorAdapter,
    StandaloneAdapter,
    from_shape_arrays,
    to_shape_arrays,
)
from triad_mlflow.models.contracts import (
    Mode,
    Model,
    ModelMetadata,
    ModelSerializer,
    NamedArrays,
    ReplicaInfo,
    SerializedModel,
)
from triad_mlflow.models.contributions import MemberProvider, Recoder, RowwiseContributions
from triad_mlflow.models.pipelines.inputs import InputColumns, InputSlot
from triad_mlflow.models.pipelines.parts import Member, PipelineParts
from triad_mlflow.models.pipelines.predictor import DerivedSource, PipelinePredictor
from triad_mlflow.models.pipelines.runtime_lineage_check import TracedRange
from triad_mlflow.models.table import Layout
from triad_mlflow.models.tabulation import ProbedTables, create_standalone_tables

_PIPELINE = "pipeline"
_STEPS_FILE = "steps.skops"
_EXAMPLES_FILE = "examples.npz"
_SLOT_KEYS = ("name", "dtype", "null_is_none", "ordered")  # In the order of `InputSlot`.


def get_serializer(name: str) -> ModelSerializer:
    """Return the serializer that a `Model.serializer_name` refers to."""
    return _PipelineSerializer() if name == _PIPELINE else _NativeSerializer(name)


def serialize_model(model: Model) -> SerializedModel:
    """Return the files of `model` and its replicas."""
    return get_serializer(model.serializer_name).serialize_model(model)


def assemble_model(
    predictor: PipelinePredictor,
    target: Target,
    mode: Mode,
    contributions: TableSource | RowwiseSource,
    replicas: ReplicaInfo,
) -> Model:
    """Return a `Model` that no longer refers to the user's objects or to training rows."""
    parts = replace(predictor.parts, source_estimator=None, cv=None)
    predictor = replace(predictor, parts=parts.with_steps(parts.get_storable_steps()))
    standalone = parts.standalone
    return Model(
        standalone.library if standalone else _PIPELINE,
        standalone.describe_model(mode) if standalone else parts.description,
        predictor.features,
        target,
        mode,
        predictor,
        contributions,
        replicas,
        standalone.distinct_value_counts if standalone else None,
    )


class _NativeSerializer:
    """Stores a standalone estimator and its replicas in the library's own format."""

    def __init__(self, library: str) -> None:
        self._library = library

    def serialize_model(self, model: Model) -> SerializedModel:
        assert isinstance(model.predictor, PipelinePredictor)
        adapter = model.predictor.parts.standalone
        assert adapter is not None
        return adapter.serialize_with_replicas(model.replicas.providers)

    def deserialize_model(
        self, serialized: SerializedModel, metadata: ModelMetadata, trusted_types: Collection[str]
    ) -> Model:
        adapter_class = get_adapter_class(self._library)
        assert issubclass(adapter_class, StandaloneAdapter)
        adapter, replicas = adapter_class.deserialize_with_replicas(serialized, metadata)
        contributions: TableSource | RowwiseSource
        if metadata.mode == "exact":
            contributions = create_standalone_tables(adapter, replicas)
        else:
            indices = np.arange(adapter.column_count)
            provider = adapter.create_provider(adapter.layout)
            contributions = RowwiseContributions(
                [MemberProvider(provider, indices)],
                [[MemberProvider(replica, indices)] for replica in replicas.providers],
                provider.intercept,
            )
        predictor = PipelinePredictor.from_standalone(adapter)
        return assemble_model(predictor, metadata.target, metadata.mode, contributions, replicas)


class _PipelineSerializer:
    """Stores steps with skops, estimators in their library's format, and replicas as arrays."""

    def serialize_model(self, model: Model) -> SerializedModel:
        predictor = model.predictor
        source = model.contributions
        assert isinstance(predictor, PipelinePredictor)
        assert isinstance(source, ProbedTables | RowwiseContributions)
        parts = predictor.parts
        files = {_STEPS_FILE: skops_serialization.serialize_object(parts.get_storable_steps())}
        for index, member in enumerate(parts.members):
            files[_get_estimator_file(index, parts.adapter.suffix)] = member.adapter.to_bytes()
        output = predictor.predict_output(predictor.examples)
        files[_EXAMPLES_FILE] = _to_npz({"x": predictor.examples.x, "output": output})

        details: dict[str, Any]
        if isinstance(source, ProbedTables):
            details = {"centres": source.feature_means.tolist()}
            replica_arrays = list(map(to_shape_arrays, source.replica_shapes))
        else:
            details = {"intercept": source.intercept}
            replica_arrays = list(map(_to_member_arrays, source.replicas))
        for index, arrays in enumerate(replica_arrays):
            files[_get_replica_file(index)] = _to_npz(arrays)
        details |= _describe_predictor(predictor, source.deployed)
        details["replicas"] = model.replicas.count
        details["variance_scale"] = model.replicas.variance_scale

        types = skops_serialization.list_types(files[_STEPS_FILE])
        packages = {"sklearn", "skops", *parts.adapter.packages}
        packages |= {name.partition(".")[0] for name in types}
        custom_types = sorted(set(types) - skops_serialization.TRUSTED_TYPES)
        return SerializedModel(files, details, packages, custom_types)

    def deserialize_model(
        self, serialized: SerializedModel, metadata: ModelMetadata, trusted_types: Collection[str]
    ) -> Model:
        details = serialized.details
        indices = [np.array(member["owners"], np.int64) for member in details["members"]]
        predictor = _load_predictor(serialized, metadata, trusted_types, indices)
        deployed = list(map(MemberProvider, predictor.create_providers(), indices))
        replica_files = map(_get_replica_file, range(details["replicas"]))
        replica_arrays = [_from_npz(serialized.files[name]) for name in replica_files]
        source: TableSource | RowwiseSource
        if "centres" in details:
            replica_shapes = list(map(from_shape_arrays, replica_arrays))
            source = ProbedTables(deployed, np.array(details["centres"]), replica_shapes)
        else:
            adapters = [member.adapter for member in predictor.parts.members]
            replicas = [_from_member_arrays(arrays, adapters) for arrays in replica_arrays]
            source = RowwiseContributions(deployed, replicas, details["intercept"])
        info = ReplicaInfo(details["replicas"], metadata.training_config, details["variance_scale"])
        return assemble_model(predictor, metadata.target, metadata.mode, source, info)


def _describe_predictor(
    predictor: PipelinePredictor, deployed: Sequence[MemberProvider]
) -> dict[str, Any]:
    """Return the JSON that `_load_predictor` reads."""
    traced = predictor.traced_range
    traced_arrays = [traced.low, traced.high, traced.has_nulls] if traced else []
    return {
        "estimator": predictor.parts.adapter.library,
        "classifies": predictor.parts.adapter.is_classifier,
        "slots": [dict(zip(_SLOT_KEYS, slot, strict=True)) for slot in predictor.columns.slots],
        "as_frame": predictor.columns.is_frame,
        "transform_output": predictor.transform_output,
        "members": [
            {
                "owners": member.feature_indices.tolist(),
                "levels": [[index, list(levels)] for index, levels in layout.levels.items()],
            }
            for member, layout in zip(deployed, predictor.layouts, strict=True)
        ],
        "margin_scale": predictor.parts.margin_scale,
        "taps": predictor.derived_sources,
        "codes": [[index, list(codes)] for index, codes in predictor.missing_codes.items()],
        "rounding": predictor.rounding_error,
        "familiar": [array.tolist() for array in traced_arrays] or None,
    }


def _load_predictor(
    serialized: SerializedModel,
    metadata: ModelMetadata,
    trusted_types: Collection[str],
    feature_indices: Sequence[Ints],
) -> PipelinePredictor:
    """Load the steps and estimators, and check that they still give the saved outputs."""
    files = serialized.files
    details = serialized.details
    adapter_class = get_adapter_class(details["estimator"])
    steps = skops_serialization.deserialize_object(files[_STEPS_FILE], trusted_types)
    members = []
    layouts = []
    for index, member in enumerate(details["members"]):
        adapter = adapter_class.from_bytes(files[_get_estimator_file(index, adapter_class.suffix)])
        adapter.is_classifier = details["classifies"]  # A Booster's file does not record it.
        members.append(Member((), adapter))
        levels = dict(member["levels"])
        layouts.append(Layout(len(member["owners"]), levels, adapter.sparse_fill_value))
    slots = [InputSlot(*(slot[key] for key in _SLOT_KEYS)) for slot in details["slots"]]
    traced_range = None
    if details["familiar"]:
        low, high, has_nulls = map(np.array, details["familiar"])
        traced_range = TracedRange(low, high, has_nulls, feature_indices)
    examples = _from_npz(files[_EXAMPLES_FILE])
    predictor = PipelinePredictor(
        InputColumns(metadata.features.inputs, slots, details["as_frame"]),
        PipelineParts((), members, margin_scale=details["margin_scale"]).with_steps(steps),
        layouts,
        metadata.features,
        Rows(examples["x"]),
        details["transform_output"],
        derived_sources=[DerivedSource(i, tuple(path), j) for i, path, j in details["taps"]],
        missing_codes=dict(details["codes"]),
        rounding_error=details["rounding"],
        traced_range=traced_range,
    )
    # The steps are stored as data, and run whatever code is installed.
    output = predictor.predict_output(predictor.examples)
    if not np.allclose(output, examples["output"], rtol=1e-6, atol=1e-9):
        raise ValueError(
            "The model no longer gives the outputs that it gave when it was saved: a library, or "
            "the code of a custom step, has changed. Install the versions in its requirements.txt, "
            "and the code that was saved with it."
        )
    return predictor


def _to_member_arrays(members: Sequence[MemberProvider]) -> NamedArrays:
    """Flatten one replica's members into arrays whose names are paths."""
    arrays: dict[str, Any] = {}
    for index, member in enumerate(members):
        arrays[f"{index}/owners"] = member.feature_indices
        arrays |= _add_prefix(f"{index}/effects/", member.provider.to_arrays())
        if recoder := member.recoder:
            columns = {"copied": recoder.source_columns, "n_levels": recoder.level_counts}
            arrays |= _add_prefix(
                f"{index}/recoder/", {**to_shape_arrays(recoder.shapes), **columns}
            )
    return arrays


def _from_member_arrays(
    arrays: NamedArrays, adapters: Sequence[EstimatorAdapter]
) -> list[MemberProvider]:
    members = []
    for index, adapter in enumerate(adapters):
        provider = adapter.load_provider(_select_prefix(f"{index}/effects/", arrays))
        recoder = None
        if stored := _select_prefix(f"{index}/recoder/", arrays):
            recoder = Recoder(stored["copied"], from_shape_arrays(stored), stored["n_levels"])
        members.append(MemberProvider(provider, arrays[f"{index}/owners"], recoder))
    return members


def _add_prefix(prefix: str, arrays: NamedArrays) -> dict[str, Any]:
    return {prefix + name: array for name, array in arrays.items()}


def _select_prefix(prefix: str, arrays: NamedArrays) -> NamedArrays:
    """Return the arrays whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


def _to_npz(arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def _from_npz(content: bytes) -> NamedArrays:
    return dict(np.load(io.BytesIO(content), allow_pickle=False))


def _get_estimator_file(member_index: int, suffix: str) -> str:
    return f"model_{member_index + 1}.{suffix}" if member_index else f"model.{suffix}"


def _get_replica_file(replica_index: int) -> str:
    return f"replica_{replica_index + 1}.npz"
