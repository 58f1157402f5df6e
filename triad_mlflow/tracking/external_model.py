"""MLflow models of other flavors, as the source for `wrap` or as the gate's baseline."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import mlflow
import mlflow.pyfunc
import numpy as np
import pandas as pd
from mlflow.models import Model
from mlflow.types import ColSpec

from triad_mlflow.data.levels import Level, Levels
from triad_mlflow.data.schema import find_columns
from triad_mlflow.data.target import get_fitted_classes
from triad_mlflow.evaluation.baseline_model import ExternalBaseline, apply_baseline_cutoff
from triad_mlflow.explain.state import ExplainerState
from triad_mlflow.mlflow_compat import FLAVOR_NAME
from triad_mlflow.registry.versions import resolve_model_uri
from triad_mlflow.tracking.environment import list_code_paths
from triad_mlflow.tracking.flavor import TrustedTypes, load_model
from triad_mlflow.tracking.serving import cast_to_signature

_NATIVE_FLAVORS = ("lightgbm", "xgboost", "catboost", "sklearn")
_COLUMN_TYPES = {
    "double": "float",
    "float": "float",
    "long": "integer",
    "integer": "integer",
    "boolean": "boolean",
    "string": "text",
}
# MLflow adds these when it runs or registers a model.
_GENERATED_FILES = {"__pycache__", "registered_model_meta"}
_NO_COLUMN_NAMES_NOTE = (
    "The baseline stores no column names, so it received the evaluated model's columns, in order. "
    "If it needs others, log it with a signature."
)


@dataclass(frozen=True)
class ExternalModel:
    """A downloaded MLflow model of any flavor."""

    uri: str
    directory: Path
    mlmodel: Model

    @classmethod
    def from_uri(cls, model_uri: str) -> Self:
        """Resolve `model_uri` and download the model."""
        uri = resolve_model_uri(model_uri)[0]
        directory = mlflow.artifacts.download_artifacts(uri)
        return cls(uri, Path(directory), Model.load(directory))

    @property
    def flavor(self) -> str | None:
        """The first supported library flavor that the model has."""
        return next((name for name in _NATIVE_FLAVORS if name in self.mlmodel.flavors), None)

    @cached_property
    def native_model(self) -> Any:
        """The library's model object. Its flavor loads it, which may unpickle it."""
        if self.flavor is None:
            raise ValueError(
                f"{self.uri} has the flavors {sorted(self.mlmodel.flavors)}, but wrap needs one of "
                f"{', '.join(_NATIVE_FLAVORS)}. Log the whole served pipeline with mlflow.sklearn."
            )
        return import_module(f"mlflow.{self.flavor}").load_model(str(self.directory))

    @property
    def source(self) -> dict[str, str]:
        """The model's origin, for the provenance of a model that wraps it."""
        values = {
            "uri": self.uri,
            "flavor": self.flavor,
            "model_id": self.mlmodel.model_id,
            "run_id": self.mlmodel.run_id,
        }
        return {key: value for key, value in values.items() if value}

    @property
    def column_types(self) -> dict[str, str]:
        """The type of each named input of the signature; "" for an unsupported type."""
        return {
            str(spec.name): _COLUMN_TYPES.get(getattr(spec.type, "name", ""), "")
            for spec in self.mlmodel.get_input_schema() or ()
            if isinstance(spec, ColSpec) and spec.name is not None
        }

    @property
    def code_paths(self) -> list[str]:
        """The custom code that was logged with the model."""
        code_directory = self._flavor_config.get("code")
        return list_code_paths(self.directory / code_directory) if code_directory else []

    @property
    def trusted_types(self) -> list[str]:
        """The custom types that were declared as trusted when the model was logged."""
        return list(self._flavor_config.get("skops_trusted_types") or ())

    @property
    def _flavor_config(self) -> Mapping[str, Any]:
        return self.mlmodel.flavors.get(self.flavor) or {}

    def fetch_run_params(self) -> dict[str, str]:
        """Return the params of the model's run, or {} if that run is not on this server."""
        with suppress(mlflow.MlflowException):
            if self.mlmodel.run_id:
                return dict(mlflow.get_run(self.mlmodel.run_id).data.params)
        return {}

    def compute_digest(self) -> str:
        """Return the SHA-256 of the model's files."""
        digest = hashlib.sha256()
        for path in sorted(self.directory.rglob("*")):
            is_generated = not _GENERATED_FILES.isdisjoint(path.relative_to(self.directory).parts)
            if path.is_file() and not is_generated:
                digest.update(hashlib.sha256(path.read_bytes()).digest())
        return digest.hexdigest()


def load_baseline(
    uri: str, cutoff: float | None, candidate: ExplainerState, trusted_types: TrustedTypes
) -> ExplainerState | ExternalBaseline:
    """Load the model to compare `candidate` with. Another flavor's loader may run its code."""
    external = ExternalModel.from_uri(uri)
    if FLAVOR_NAME in external.mlmodel.flavors:
        state = load_model(external.directory, trusted_types=trusted_types).state
        return state if cutoff is None else apply_baseline_cutoff(state, cutoff, candidate)
    predictor = _NativePredictor if external.flavor else _PyfuncPredictor
    return predictor(external, candidate).to_baseline(cutoff)


class _BaselinePredictor:
    """Gives one value or label per row from a model of another flavor."""

    description = "a Python function"
    classes: tuple[Level, Level] | None = None  # Set if the value is the second's probability.

    def __init__(
        self, external: ExternalModel, candidate: ExplainerState, names: list[str]
    ) -> None:
        self._external = external
        has_names = bool(external.column_types or names)
        self._notes = [] if has_names else [_NO_COLUMN_NAMES_NOTE]
        default_types = dict.fromkeys(names or candidate.model.inputs.names, "")
        self._columns = external.column_types or default_types

    def to_baseline(self, cutoff: float | None) -> ExternalBaseline:
        """Return the baseline in the form that the evaluation compares with."""
        digest = self._external.compute_digest()
        notes = list(self._notes)
        return ExternalBaseline(
            self.description, digest, self._columns, self.predict, self.classes, cutoff, notes
        )

    def predict(self, frame: pd.DataFrame) -> Any:
        """Return the outputs for the model's columns of `frame`."""
        names = list(self._columns)
        try:
            inputs = frame.iloc[:, find_columns(names, list(frame.columns))].set_axis(names, axis=1)
            return np.asarray(self._predict_inputs(inputs.reset_index(drop=True)))
        except Exception as error:  # A model may raise anything.
            cause = " ".join([f"{error!s:.600}", *self._notes])
            raise ValueError(f"The baseline cannot score these rows: {cause}") from error

    def _predict_inputs(self, inputs: pd.DataFrame) -> Any:
        raise NotImplementedError


class _NativePredictor(_BaselinePredictor):
    """Calls the library's model, which unlike its pyfunc wrapper gives probabilities."""

    def __init__(self, external: ExternalModel, candidate: ExplainerState) -> None:
        from triad_mlflow.models import baseline  # noqa: PLC0415  # Slow to import.
        from triad_mlflow.models.pipelines import optbinning_steps  # noqa: PLC0415

        model = optbinning_steps.as_pipeline(external.native_model)
        super().__init__(external, candidate, baseline.get_input_names(model))
        self.description = type(external.native_model).__name__
        # The rows are written for the candidate, and so use its missing markers.
        columns = candidate.model.inputs.columns
        markers = {marker for column in columns for marker in column.missing.markers}
        self._compute_output = baseline.create_output_function(
            model, external.column_types, markers
        )
        if hasattr(model, "predict_proba"):
            if len(model.classes_) != 2:
                raise ValueError(
                    f"The baseline has {len(model.classes_)} classes. Use a binary classifier."
                )
            classes = get_fitted_classes(model.classes_, None)
            # Under other labels, the outcomes must show which class is which.
            candidate_classes = candidate.model.target.classes
            if candidate_classes is None or all(map(Levels(candidate_classes).has_match, classes)):
                self.classes = classes

    def _predict_inputs(self, inputs: pd.DataFrame) -> Any:
        return self._compute_output(inputs)


class _PyfuncPredictor(_BaselinePredictor):
    """Calls any model through `mlflow.pyfunc`."""

    def __init__(self, external: ExternalModel, candidate: ExplainerState) -> None:
        super().__init__(external, candidate, names=[])
        self._model = mlflow.pyfunc.load_model(str(external.directory))

    def _predict_inputs(self, inputs: pd.DataFrame) -> Any:
        from triad_mlflow.models import baseline  # noqa: PLC0415  # Slow to import.

        inputs = baseline.parse_numeric_text(inputs, self._external.column_types)
        text_columns = [name for name, values in inputs.items() if values.dtype.kind not in "fiub"]
        inputs = inputs.astype(dict.fromkeys(text_columns, object)).replace({pd.NA: np.nan})
        inputs = cast_to_signature(inputs, self._model.metadata.get_input_schema())
        outputs = pd.DataFrame(self._model.predict(inputs))
        if outputs.shape[1] == 1 or "probability" in outputs:
            return outputs.get("probability", outputs.iloc[:, 0])
        is_float_pair = [dtype.kind for dtype in outputs.dtypes] == ["f", "f"]
        if is_float_pair and np.allclose(outputs.sum(axis=1), 1):
            return outputs.iloc[:, 1]
        raise ValueError(
            f"it returns the columns {list(outputs)[:8]}, and none is named 'probability'."
        )
