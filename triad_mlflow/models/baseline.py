"""Predicts with a model that is only compared, and so need not be explainable."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from triad_mlflow.data.columns import Column
from triad_mlflow.models.adapters import get_adapter_class, get_library_name
from triad_mlflow.models.pipelines.decomposition import decompose_pipeline
from triad_mlflow.models.pipelines.schema_inference import infer_pipeline_inputs
from triad_mlflow.models.training import TrainingSpec


class _OpaqueAdapter:
    """The part of `EstimatorAdapter` that schema inference needs, for any estimator."""

    library = ""
    margin_scale = None

    def __init__(self, model: Any) -> None:
        self.feature_names = getattr(model, "feature_names_in_", None)
        self.column_count = getattr(model, "n_features_in_", None)
        self.recorded_levels: dict[int, None] = {}

    def as_predictor(self, model: Any) -> Any:
        return model


def get_input_names(model: Any) -> list[str]:
    """Return the columns that `model` reads, or an empty list if it does not record them."""
    if get_library_name(model) == "lightgbm":
        names = getattr(model, "booster_", model).feature_name()
        return [] if names[0] == "Column_0" else list(names)
    names = decompose_pipeline(model, _create_any_adapter).input_names
    return [] if names is None else list(map(str, names))


def create_output_function(
    model: Any, column_types: Mapping[str, str], missing_markers: Collection[str]
) -> Callable[[pd.DataFrame], Any]:
    """Return a function from a frame of any dtypes to the positive probability or prediction."""
    is_lightgbm = get_library_name(model) == "lightgbm"
    parts = None if is_lightgbm else decompose_pipeline(model, _create_any_adapter)

    def predict_output(frame: pd.DataFrame) -> Any:
        spec = TrainingSpec(
            parse_numeric_text(frame, column_types),
            missing_markers=sorted(missing_markers),
            origin="file",
            column_types=column_types,
        )
        if parts is None:
            return _predict_lightgbm(model, spec)
        inputs = infer_pipeline_inputs(parts, spec)
        X = inputs.restore_input_dtypes(parts, inputs.columns.encode_rows(inputs.frame), spec)
        predictor = parts.adapter.as_predictor(model) if model is parts.source_estimator else model
        if hasattr(predictor, "predict_proba"):
            return predictor.predict_proba(X)[:, 1]
        return np.ravel(predictor.predict(X))

    return predict_output


def parse_numeric_text(frame: pd.DataFrame, column_types: Mapping[str, str]) -> pd.DataFrame:
    """Parse each text column that holds only numbers, unless it is declared or looks like codes."""
    frame = frame.copy(deep=False)
    for name, values in frame.items():
        is_text = values.dtype.kind == "O" or values.dtype.type is str
        if not is_text or values.dtype == "category" or column_types.get(str(name)) == "text":
            continue
        if not values.astype(str).str.match(r"0\d|-?\d{16}").any():
            with suppress(ValueError):
                frame[name] = Column(str(name)).encode_values(values)
    return frame


def _create_any_adapter(estimator: Any) -> Any:
    """Return the library's adapter or, if that rejects the estimator, an opaque one."""
    with suppress(ValueError):
        if library := get_library_name(estimator):
            return get_adapter_class(library)(estimator)
    return _OpaqueAdapter(estimator)


def _predict_lightgbm(model: Any, spec: TrainingSpec) -> Any:
    """Predict with any LightGBM model, which does not record which columns were `category`."""
    from triad_mlflow.models.adapters import lightgbm_schema, lightgbm_text  # noqa: PLC0415  # Slow to import.

    text = lightgbm_text.ModelText.from_model(model)
    frame = lightgbm_schema.select_lightgbm_columns(text, spec.X)
    schema, pandas_columns = lightgbm_schema.infer_lightgbm_schema([text], frame, spec)
    X = schema.decode_rows(schema.encode_rows(frame))
    X = X.astype({name: float for index, name in enumerate(X) if index not in pandas_columns})
    return getattr(model, "booster_", model).predict(X)
