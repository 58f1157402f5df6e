"""The `triad` plugin for `mlflow.models.evaluate`, and the patches that it needs.

MLflow imports and calls the plugin for every model, so the gate is imported only for triad models.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from mlflow.models.evaluation import EvaluationResult, ModelEvaluator

from triad_mlflow import mlflow_compat
from triad_mlflow.mlflow_compat import FLAVOR_NAME, EvaluateCall, has_triad_flavor

_GATING_KEYS = ("policy", "limits", "promote", "override")
_OTHER_GATE_KEYS = (
    "trial",
    "version",
    "baseline",
    "baseline_cutoff",
    "junit",
    "markdown",
    "weight",
)
_BUILTIN_EVALUATORS = ("default", "classifier", "regressor", "shap")
# Attributes by which the patches pass on what MLflow discards.
_MODEL_URI_ATTRIBUTE = "triad_model_uri"
_SPARK_FRAME_ATTRIBUTE = "triad_spark_frame"

_load_error: ContextVar[BaseException | None] = ContextVar("load_error", default=None)


class TriadEvaluator(ModelEvaluator):
    """Runs the gate on a triad model, and ignores any other model."""

    call: EvaluateCall | None = None

    @classmethod
    def can_evaluate(cls, *, model_type: Any, evaluator_config: Any, **_: Any) -> bool:
        """Return whether the plugin applies to `model_type`. MLflow does not pass the model."""
        return model_type in ("classifier", "regressor", "triad")

    def evaluate(  # type: ignore[override]  # A keyword that MLflow renames must be an error.
        self, *, dataset: Any, evaluator_config: Any, model: Any, **_: Any
    ) -> EvaluationResult | None:
        """Return the gate's metrics and artifacts, or None for a model of another flavor."""
        if not has_triad_flavor(model):
            return None
        _patch_mlflow()
        if self.call is None:
            raise mlflow_compat.IncompatibleMlflowError(
                "The triad evaluator did not receive the arguments of mlflow.models.evaluate. Call "
                "triad_mlflow.evaluate instead, or upgrade triad-mlflow."
            )
        from triad_mlflow.tracking.evaluator_gate import evaluate_pyfunc  # noqa: PLC0415

        return evaluate_pyfunc(model, dataset, _flatten_config(evaluator_config), self.call)


class _ResolvedEvaluators(list[Any]):
    """MLflow's list of evaluators, with the whole `evaluator_config` that it was resolved from."""

    def __init__(self, evaluators: Iterable[Any], evaluator_config: object) -> None:
        super().__init__(evaluators)
        self.evaluator_config = evaluator_config if isinstance(evaluator_config, Mapping) else {}


@cache
def _patch_mlflow() -> None:
    """Patch the steps of `mlflow.models.evaluate`.

    The function itself cannot be wrapped, since its first call is what imports this module.
    """
    mlflow_compat.patch_functions(
        parse_model_id=partial(_defer_error, mlflow_compat.parse_model_id),
        load_model_or_server=partial(_defer_error, _load_model),
        resolve_evaluators=_resolve_evaluators,
        run_evaluators=_run_evaluators,
        convert_spark_dataset=_convert_spark_dataset,
    )


def _defer_error(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a loading step, and leave raising its error to `_resolve_evaluators`, the next step.

    That is the first step to receive `evaluator_config`, whose stale output files must be removed.
    """
    if _load_error.get() is None:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            _load_error.set(error)
    return None


def _load_model(model_uri: str, *args: Any, **kwargs: Any) -> Any:
    model = mlflow_compat.load_model_or_server(model_uri, *args, **kwargs)
    if has_triad_flavor(model):
        setattr(model, _MODEL_URI_ATTRIBUTE, model_uri)
    return model


def _resolve_evaluators(evaluators: Any, evaluator_config: Any, *args: Any, **kwargs: Any) -> Any:
    """Remove stale output files, raise any deferred error, and let MLflow resolve evaluators."""
    load_error = _load_error.get()
    _load_error.set(None)
    config = _flatten_config(evaluator_config)
    output_paths = [config.get("junit"), config.get("markdown")]
    if any(output_paths) and _requires_gate(evaluator_config):
        from triad_mlflow.data.writing import remove_stale_outputs  # noqa: PLC0415

        remove_stale_outputs(output_paths, [config.get("policy")])
    if load_error:
        raise load_error
    resolved = mlflow_compat.resolve_evaluators(evaluators, evaluator_config, *args, **kwargs)
    return _ResolvedEvaluators(resolved, evaluator_config)


def _convert_spark_dataset(spark_dataset: Any, *args: Any, **kwargs: Any) -> Any:
    dataset = mlflow_compat.convert_spark_dataset(spark_dataset, *args, **kwargs)
    setattr(dataset, _SPARK_FRAME_ATTRIBUTE, spark_dataset.df)
    return dataset


def _run_evaluators(*, model: Any, dataset: Any, evaluators: list[Any], **kwargs: Any) -> Any:
    """Run MLflow's evaluators, with the gate last and without SHAP for a triad model."""
    run = partial(mlflow_compat.run_evaluators, model=model, dataset=dataset, **kwargs)
    if not isinstance(evaluators, _ResolvedEvaluators):
        return run(evaluators=evaluators)
    config = evaluators.evaluator_config
    if not has_triad_flavor(model):
        if _requires_gate(config):
            raise ValueError(
                "evaluator_config has a triad policy, but the model is not a triad model, so no "
                "gate would run. Run `triad-mlflow wrap` first."
            )
        return run(evaluators=evaluators)

    _validate_config_nesting(config, {item.name: item.config for item in evaluators})
    model_uri = getattr(model, _MODEL_URI_ATTRIBUTE, None)
    selected = []
    # The gate runs last, so that no other evaluator can fail after an alias has moved.
    for item in sorted(evaluators, key=lambda item: item.name == FLAVOR_NAME):
        if item.name == FLAVOR_NAME:
            spark_frame = getattr(dataset, _SPARK_FRAME_ATTRIBUTE, None)
            item.evaluator.call = EvaluateCall(model_uri, config, spark_frame)
        # The SHAP evaluator crashes on text and category columns.
        if item.name != "shap" or item.config.get("log_model_explainability"):
            selected.append(item)
    return run(evaluators=selected)


def _flatten_config(config: object) -> dict[str, Any]:
    """Return the gate's options. MLflow unwraps the key "triad" only among several evaluators."""
    options = dict(config) if isinstance(config, Mapping) else {}
    nested = options.pop(FLAVOR_NAME, None)
    return options | dict(nested) if isinstance(nested, Mapping) else options


def _requires_gate(config: object) -> bool:
    """Return whether the configuration has a gating key for triad, or a triad `policy`."""
    if not isinstance(config, Mapping):
        return False
    nested = config.get(FLAVOR_NAME)
    if isinstance(nested, Mapping) and any(nested.get(key) is not None for key in _GATING_KEYS):
        return True
    if config.get("policy") is None:
        return False
    from triad_mlflow.evaluation.policy import is_policy  # noqa: PLC0415

    return is_policy(config["policy"])


def _validate_config_nesting(
    config: Mapping[str, Any], configs_by_evaluator: Mapping[str, Any]
) -> None:
    """Raise ValueError if `config` has an option of the gate that MLflow would not pass to it."""
    gate_config = _flatten_config(configs_by_evaluator.get(FLAVOR_NAME))
    keys = _GATING_KEYS + _OTHER_GATE_KEYS if FLAVOR_NAME in configs_by_evaluator else _GATING_KEYS
    plugin_configs = [
        section
        for name, section in configs_by_evaluator.items()
        if name not in (FLAVOR_NAME, *_BUILTIN_EVALUATORS)
    ]
    sections = [value for key, value in config.items() if key not in ("policy", "col_mapping")]
    for section in (config, *sections):
        # Another plugin may have options of the same names.
        is_for_plugin = not gate_config and any(section is other for other in plugin_configs)
        if is_for_plugin or not isinstance(section, Mapping):
            continue
        for key in keys:
            if section.get(key) is not None and gate_config.get(key) is not section[key]:
                raise ValueError(
                    f"evaluator_config has {key!r} where the gate would not receive it. Put all of "
                    "the gate's options under the key 'triad', and let that evaluator run, with "
                    "model_type 'classifier', 'regressor' or 'triad'."
                )


# A failure is raised in `TriadEvaluator.evaluate` instead, so that it affects only triad models.
with suppress(mlflow_compat.IncompatibleMlflowError):
    _patch_mlflow()
