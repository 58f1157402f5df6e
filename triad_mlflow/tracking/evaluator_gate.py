"""Running the gate on the model, data and configuration of `mlflow.models.evaluate`."""

from collections.abc import Mapping
from dataclasses import fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd
from mlflow.models.evaluation import EvaluationArtifact, EvaluationResult
from mlflow.pyfunc import PyFuncModel

from triad_mlflow import mlflow_compat
from triad_mlflow.data.frames import as_frame
from triad_mlflow.data.schema import Schema, normalize_name
from triad_mlflow.data.target import as_vector
from triad_mlflow.evaluation.config import get_column
from triad_mlflow.evaluation.policy import Policy
from triad_mlflow.mlflow_compat import EvaluateCall
from triad_mlflow.registry.versions import resolve_model_uri
from triad_mlflow.reporting.formatting import format_failed_checks
from triad_mlflow.tracking.execution import LocalExecutor, ModelContext
from triad_mlflow.tracking.flavor import TrustedTypes, load_model
from triad_mlflow.tracking.gate import Gate, GateOptions, guard_output_files
from triad_mlflow.tracking.serving import remove_generated_names

_OPTION_KEYS = [field.name for field in fields(GateOptions)]
_VALID_KEYS = [*_OPTION_KEYS, "trusted_types", "raise_on_breach", "version", "sample_weights"]
_MIN_TYPO_SIMILARITY = 0.75
_MAX_LISTED_LIMITS = 50


class FileArtifact(EvaluationArtifact):
    """A logged file, whose content is its bytes. Saved results refer to this class by name."""

    def _load_content_from_file(self, local_artifact_path: str) -> bytes:
        return Path(local_artifact_path).read_bytes()

    def _save(self, output_artifact_path: str) -> None:
        Path(output_artifact_path).write_bytes(self.content)


class _LoggedMetrics(dict[str, float]):
    """Metrics that MLflow copies into its result, but does not log a second time."""

    def items(self) -> Any:
        """Return no items. MLflow logs from this method, and copies with `dict.update`."""
        return ()


def evaluate_pyfunc(
    model: PyFuncModel, dataset: Any, config: dict[str, Any], call: EvaluateCall
) -> EvaluationResult:
    """Run the gate on MLflow's `EvaluationDataset`, with the options in `config`."""
    options = _parse_options(config)
    with guard_output_files(options.output_paths, options.input_paths):
        options.validate_values()
        if call.spark_frame is not None:
            _validate_row_count(call.spark_frame.count(), len(dataset.features_data))
        context = _build_context(
            model, call.model_uri, config.get("version"), config.get("trusted_types", ())
        )
        frame, target = _build_frame(dataset, context.state.model.inputs)
        if (weights := _find_sample_weights(call.evaluator_config)) is not None:
            frame, options = _apply_sample_weights(frame, options, weights)
        if options.policy is None:  # An exploratory evaluation leaves the registry unchanged.
            options = replace(options, trial=True)
        data_name = Path(dataset.path or dataset.name).name
        result = Gate(context, target, options).run(LocalExecutor(frame), data_name)

    if config.get("raise_on_breach", True):
        if not result.passed:
            failures = "\n".join(
                format_failed_checks(result.summary["checks"], max_count=_MAX_LISTED_LIMITS)
            )
            raise mlflow_compat.ValidationFailedError(
                f"Validation failed; the report is in run {result.run_id}.\n{failures}"
            )
        if options.promote and not result.promoted:
            obstacles = "; ".join(result.obstacles)
            raise mlflow_compat.ValidationFailedError(f"Not promoted: {obstacles}.")
    uris = {path: mlflow.get_artifact_uri(path) for path in result.artifacts}
    artifacts = {path: FileArtifact(uri) for path, uri in uris.items()}  # type: ignore[no-untyped-call]
    return EvaluationResult(_LoggedMetrics(result.metrics), artifacts, result.run_id)


def _parse_options(config: dict[str, Any]) -> GateOptions:
    """Return the gate's options. Other evaluators share `config`, so only typos are rejected."""
    policy_keys = Policy.model_fields.keys() - {*_VALID_KEYS, "name", "references"}
    if misplaced := sorted(config.keys() & policy_keys):
        raise ValueError(f"evaluator_config has {misplaced[0]!r}, which belongs inside 'policy'.")
    for key in config.keys() - set(_VALID_KEYS):
        normalized = "policy" if "policy" in str(key).lower() else str(key).lower()
        if closest := get_close_matches(normalized, _VALID_KEYS, 1, _MIN_TYPO_SIMILARITY):
            raise ValueError(
                f"evaluator_config has the unknown key {key!r}. Did you mean {closest[0]!r}?"
            )
    return GateOptions(**{key: config[key] for key in _OPTION_KEYS if key in config})


def _validate_row_count(spark_row_count: int, collected_row_count: int) -> None:
    if spark_row_count > collected_row_count:
        raise ValueError(
            f"MLflow dropped {spark_row_count - collected_row_count:,} rows of the Spark "
            "DataFrame, so the metrics would not describe it. Pass it to triad_mlflow.evaluate, "
            "which runs on the executors."
        )


def _build_context(
    model: PyFuncModel, model_uri: str | None, version_uri: str | None, trusted_types: TrustedTypes
) -> ModelContext:
    model_id = model.metadata.model_id
    default_uri = f"models:/{model_id}" if model_id else "a loaded model"
    uri, version = resolve_model_uri(model_uri or default_uri)
    if version_uri is not None:
        uri, named_version = resolve_model_uri(version_uri)
        if named_version is None or version not in (None, named_version):
            raise ValueError(
                f"evaluator_config has version={version_uri!r}, which is not the registered "
                "version that is being evaluated."
            )
        version = named_version
    try:
        explainer = model.get_raw_model()
    except (NotImplementedError, AttributeError):
        # With another env_manager, MLflow passes a proxy for a scoring server.
        assert model_uri is not None
        explainer = load_model(model_uri, trusted_types=trusted_types)
    return ModelContext(explainer, uri, version, model_id, trusted_types)


def _build_frame(dataset: Any, schema: Schema) -> tuple[pd.DataFrame, str | None]:
    """Return the features and the target in one frame, and the name of the target column."""
    frame = as_frame(dataset.features_data)
    if not isinstance(dataset.features_data, pd.DataFrame):
        frame = frame.set_axis(dataset.feature_names, axis=1)
    frame = schema.label_columns(remove_generated_names(frame, schema.labels))
    if not dataset.has_targets:
        return frame, None
    target = _choose_unused_name(dataset.targets_name or "target", frame, "outcome")
    return frame.assign(**{target: dataset.labels_data}), target


def _choose_unused_name(name: str, frame: pd.DataFrame, suffix: str) -> str:
    while normalize_name(name) in map(normalize_name, map(str, frame.columns)):
        name += f" ({suffix})"
    return name


def _find_sample_weights(config: Mapping[str, Any]) -> Any:
    """Return MLflow's `sample_weights` from any evaluator's section of `config`, or None."""
    for section in (config.get("triad"), config, *config.values()):
        if isinstance(section, Mapping) and section.get("sample_weights") is not None:
            return section["sample_weights"]
    return None


def _apply_sample_weights(
    frame: pd.DataFrame, options: GateOptions, weights: Any
) -> tuple[pd.DataFrame, GateOptions]:
    values = np.asarray(as_vector(weights, len(frame), "sample_weights"))
    if options.weight is None:
        name = _choose_unused_name("sample_weights", frame, "provided")
        return frame.assign(**{name: values}), replace(options, weight=name)
    if not np.array_equal(values, get_column(frame, options.weight)):
        raise ValueError(
            "evaluator_config has sample_weights that differ from the weight column "
            f"{options.weight!r}. Pass only one of the two."
        )
    return frame, options
