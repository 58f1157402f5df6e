"""Every undocumented name of MLflow that this package uses, each bound once, on first use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from importlib import import_module
from typing import Any

import mlflow

FLAVOR_NAME = "triad"

_EVALUATION = "mlflow.models.evaluation.base"
SCORING_SERVER_MODULE = "mlflow.pyfunc.scoring_server"

PRIVATE_NAMES = {
    # The public route, `pip_requirements=`, warns in every environment that has no pip.
    "parse_pip_requirements": "mlflow.utils.environment:_parse_pip_requirements",
    "deduplicate_requirements": "mlflow.utils.environment:_deduplicate_requirements",
    # `download_artifacts` misreads a "#" in a model's name when it is given one file's path.
    "get_artifact_repository": (
        "mlflow.store.artifact.artifact_repository_registry:get_artifact_repository"
    ),
    "get_workspace": "mlflow.utils.workspace_context:get_request_workspace",
    # `start_run` applies these two, but cannot set the start time that orders promotions.
    "get_experiment_id": "mlflow.tracking.fluent:_get_experiment_id",
    "resolve_run_tags": "mlflow.tracking.context.registry:resolve_tags",
    "ValidationFailedError": "mlflow.models.evaluation.validation:ModelValidationFailedException",
    "ParsedJsonInput": f"{SCORING_SERVER_MODULE}:ParsedJsonInput",
    "is_serving": "mlflow.environment_variables:_MLFLOW_IS_IN_SERVING_ENVIRONMENT.get",
    # Patched by `tracking.evaluator`.
    "parse_model_id": f"{_EVALUATION}:_parse_model_id_if_present",
    "load_model_or_server": "mlflow.pyfunc:_load_model_or_server",
    "resolve_evaluators": f"{_EVALUATION}:resolve_evaluators_and_configs",
    "run_evaluators": f"{_EVALUATION}:_evaluate",
    "convert_spark_dataset": "mlflow.data.spark_dataset:SparkDataset.to_evaluation_dataset",
    # Patched by `tracking.serving`.
    "validate_prediction_input": "mlflow.pyfunc:_validate_prediction_input",
    "initialize_pyfunc_model": "mlflow.pyfunc:PyFuncModel.__init__",
    "handle_request": f"{SCORING_SERVER_MODULE}:invocations",
    "parse_csv": f"{SCORING_SERVER_MODULE}:parse_csv_input",
    "parse_json": f"{SCORING_SERVER_MODULE}:_parse_json_data",
    "parse_parquet": f"{SCORING_SERVER_MODULE}:parse_parquet_input",
    "write_json": f"{SCORING_SERVER_MODULE}:predictions_to_json",
}


@dataclass(frozen=True)
class EvaluateCall:
    """The arguments of `mlflow.models.evaluate` that MLflow does not pass to a plugin."""

    model_uri: str | None  # None if the model was already loaded.
    evaluator_config: Mapping[str, Any]  # For all evaluators.
    spark_frame: Any  # The data, if it is a Spark DataFrame.


class IncompatibleMlflowError(RuntimeError):
    """The installed MLflow lacks a name that this package needs.

    It is neither an ImportError nor an AttributeError, which MLflow's plugin loader would turn
    into a warning, so that the gate would silently not run.
    """


def __getattr__(name: str) -> Any:
    if name not in PRIVATE_NAMES:
        raise AttributeError(name)
    return _import_object(PRIVATE_NAMES[name])


@cache
def _import_object(location: str) -> Any:
    """Return the object at "module:attribute.path", as it was before any patch."""
    module_name, _, path = location.partition(":")
    try:
        return reduce(getattr, filter(None, path.split(".")), import_module(module_name))
    except (ImportError, AttributeError) as error:
        raise IncompatibleMlflowError(
            f"MLflow {mlflow.__version__} no longer has {module_name}.{path}, which triad-mlflow "
            "needs. Upgrade triad-mlflow, or install the MLflow version in the model's "
            "requirements.txt."
        ) from error


def patch_functions(**replacements: Callable[..., Any]) -> None:
    """Replace MLflow's functions, by their keys in `PRIVATE_NAMES`: either all or none of them.

    A replacement calls the original as an attribute of this module.
    """
    for name in replacements:
        _import_object(PRIVATE_NAMES[name])
    for name, replacement in replacements.items():
        module_name, _, path = PRIVATE_NAMES[name].partition(":")
        parent_path, _, attribute = path.rpartition(".")
        setattr(_import_object(f"{module_name}:{parent_path}"), attribute, replacement)


def has_triad_flavor(model: object) -> bool:
    """Return whether `model` is a pyfunc model with this package's flavor."""
    # MLflow evaluates a plain function as a model without metadata.
    return FLAVOR_NAME in getattr(getattr(model, "metadata", None), "flavors", ())
