"""Serving through `mlflow.pyfunc`: the outputs, the model wrapper and the request parsers.

MLflow's parsers let pandas and NumPy infer one type for a whole batch. That pads a short row, turns
the category "None" into a null and "007" into 7, and rounds a long code next to a null. So requests
to a triad model use the parsers here.
"""

import io
import json
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from mlflow.exceptions import MlflowException
from mlflow.models import Model
from mlflow.pyfunc import PyFuncModel
from mlflow.types import DataType, Schema
from pydantic_core import to_json

from triad_mlflow import mlflow_compat
from triad_mlflow.core.treeshap import ROW_LANES
from triad_mlflow.core.validation import validate_choice, validate_keys
from triad_mlflow.data.columns import Column
from triad_mlflow.data.delimited import DelimitedSource
from triad_mlflow.data.frames import as_frame, from_arrow, from_rows
from triad_mlflow.data.reading import FileFormat, TableFile, iter_scoring_batches
from triad_mlflow.explain.explainer import TriadExplainer
from triad_mlflow.explain.explanation import TriadExplanation
from triad_mlflow.explain.state import ExplainerState
from triad_mlflow.tracking.environment import LOADER_MODULE

OUTPUTS = ("prediction", "probability", "explanation", "channels")

FieldType = DataType | dict[str, DataType]
"""The type of an output column. A mapping gives the fields of a list of records."""

# Models in format 1 may name the flavor's module as their loader.
_LOADER_MODULES = (LOADER_MODULE, "triad_mlflow.tracking.flavor")
_JSON_FORMATS = ("dataframe_records", "dataframe_split", "inputs", "instances")
_PARAMS = ("output", "stability")
_MAX_EXACT_FLOAT_INTEGER = 2**53
_LABEL_TYPES = {
    bool: DataType.boolean,
    int: DataType.long,
    float: DataType.double,
    str: DataType.string,
}
_REASON_FIELDS = {
    **dict.fromkeys(["feature", "group", "subtype", "text", "code"], DataType.string),
    **dict.fromkeys(["side", "member", "value"], DataType.string),
    "needs_review": DataType.boolean,
    **dict.fromkeys(["contribution", "shortfall"], DataType.double),
}
_CHANNEL_FIELDS = {
    "feature": DataType.string,
    **dict.fromkeys(["I", "D", "M", "w"], DataType.double),
    "oov": DataType.boolean,
    "cause": DataType.string,
}


class InputError(MlflowException, ValueError):
    """Invalid input. The scoring server shows the message only of an MlflowException."""


class _RequestState(threading.local):
    """The model that this thread's request is for, which MLflow does not pass to its parsers."""

    model: PyFuncModel | None = None  # None for a model of another flavor.
    is_http = False
    # `mlflow models predict` parses its input for the model that it has just loaded.
    last_loaded_model: PyFuncModel | None = None


_request = _RequestState()


class TriadPyfunc:
    """The object behind `mlflow.pyfunc.load_model` and `mlflow models serve`."""

    def __init__(self, explainer: TriadExplainer, default_output: str) -> None:
        get_output_fields(explainer.state, default_output)
        self._explainer = explainer
        self._default_output = default_output
        _warm_up_kernels(explainer.state)

    def get_raw_model(self) -> TriadExplainer:
        """Return the explainer."""
        return self._explainer

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        """Return the output that `params` selects, or else the default output."""
        explainer = self._explainer
        try:
            if params is not None and "output" not in params:
                # MLflow passes every declared param, and none of the others.
                raise ValueError(
                    "This model's signature declares no params, so MLflow dropped them. Save it "
                    "again with triad_mlflow.save_model(triad_mlflow.load_model(uri), path)."
                )
            params = params or {}
            output = self._default_output if params.get("output") is None else params["output"]
            validate_choice("output", output, OUTPUTS)
            data = remove_generated_names(data, explainer.state.model.inputs.labels)
            if output == "prediction":
                return explainer.predict(data)
            if output == "probability":
                return explainer.probability(data)
            explanation = explainer.explain(data)
            # The server would only convert a frame back to records.
            is_served = _request.is_http and _request.model is not None
            convert = explanation.to_records if is_served else explanation.to_frame
            return convert(channels=output == "channels", stability=bool(params.get("stability")))
        except ValueError as error:
            raise InputError.invalid_parameter_value(str(error)) from error
        except RuntimeError as error:  # A failed reconciliation is the model's fault.
            raise MlflowException(str(error)) from error


def _warm_up_kernels(state: ExplainerState) -> None:
    """Load the compiled kernels, so that no request waits for them."""
    examples = state.model.predictor.examples
    if not len(examples):
        return
    for row_count in (1, ROW_LANES):
        explanation = TriadExplanation(state, examples.take([0] * row_count))
        explanation.to_frame()
        if state.policy:  # The example itself may have no reason with a side.
            explanation.find_sides(state.policy.adverse_sign, *np.zeros((2, 1), np.int64))


def get_output_fields(state: ExplainerState, output: str) -> dict[str, FieldType]:
    """Return the type of each column of `output`, or raise ValueError if the model lacks it."""
    validate_choice("output", output, OUTPUTS)
    classes = state.model.target.classes
    if output == "probability" and not classes:
        raise ValueError("A regression model has no probability. Use output='prediction'.")
    fields: dict[str, FieldType] = {
        "prediction": _LABEL_TYPES[type(classes[1]) if classes else float]
    }
    if classes:
        fields["probability"] = DataType.double
    if output in ("prediction", "probability"):
        return {output: fields[output]}
    if state.point_scale:
        fields["points"] = DataType.double
    fields |= dict.fromkeys(
        ["score", "intercept", *"IDM", "ES", "ES_signed", "KR"], DataType.double
    )
    if not state.model.output_transform.is_canonical:
        fields["score_units"] = DataType.string
    fields |= dict.fromkeys(["n_oov", "n_combinations"], DataType.long)
    fields["approximate"] = DataType.boolean
    if state.cutoff is not None:
        fields |= dict.fromkeys(["adverse", "guess_decided", "no_adverse_factor"], DataType.boolean)
        fields["flip_chance"] = DataType.double
    if state.codebook:
        fields["needs_review"] = DataType.boolean
    if state.policy:
        fields["reasons"] = _REASON_FIELDS
    if output == "channels":
        fields["channels"] = _CHANNEL_FIELDS
    return fields


def remove_generated_names(data: Any, features: list[str | int]) -> Any:
    """Number the columns again if MLflow's evaluators named them feature_1, feature_2 and so on."""
    if not isinstance(data, pd.DataFrame) or data.shape[1] != len(features):
        return data
    width = len(str(len(features)))
    is_generated = all(
        name == f"feature_{number:0{width}}" for number, name in enumerate(data.columns, 1)
    )
    if is_generated and set(data.columns).isdisjoint(features):
        return data.set_axis(range(len(features)), axis=1)
    return data


def cast_to_signature(frame: pd.DataFrame, schema: Schema | None) -> pd.DataFrame:
    """Cast columns to the input types of a signature, wherever that changes no value."""
    if schema is None:
        return frame
    if schema.has_input_names():
        types = {spec.name: spec.type for spec in schema}
    else:  # Columns by position, or one tensor.
        specs = schema.inputs * frame.shape[1] if schema.is_tensor_spec() else schema.inputs
        types = dict(zip(frame.columns, (spec.type for spec in specs), strict=False))
    result = frame.copy(deep=False)
    for index, (name, values) in enumerate(frame.items()):
        result.isetitem(index, _cast_column(str(name), values, types.get(name)))
    return result


def _cast_column(name: str, values: "pd.Series[Any]", declared_type: object) -> Any:
    """Return a column in the type that a signature declares for it."""
    dtype = declared_type.to_numpy() if isinstance(declared_type, DataType) else declared_type
    objects = np.where(values.isna(), np.array(None), values.astype(object))
    if not isinstance(dtype, np.dtype) or dtype.kind not in "fiub":
        # MLflow's check of an untyped column would round a long code next to a null.
        is_long = [
            isinstance(value, int) and abs(value) >= _MAX_EXACT_FLOAT_INTEGER for value in objects
        ]
        if any(is_long):
            objects = np.where(is_long, objects.astype(str), objects)
        return pd.Series(objects, values.index, object)
    if dtype == np.int64 and all(type(value) is int and abs(value) < 2**63 for value in objects):
        return objects.astype(dtype)
    numbers = Column(name).encode_values(values)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = numbers.astype(dtype)
    return cast if dtype.kind == "f" or (cast == numbers).all() else numbers


@contextmanager
def _convert_to_input_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError.invalid_parameter_value(str(error)) from error


def _parse_json(
    model: PyFuncModel, data: str | bytes, metadata: Model, input_schema: Schema | None
) -> object:
    """Parse a JSON body. Unlike MLflow's parser, it rejects unknown and repeated keys."""
    try:
        body = json.loads(data, object_pairs_hook=_build_json_object)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"The request body is not valid JSON: {error}") from None
    if isinstance(body, dict):
        validate_keys(body, (*_JSON_FORMATS, "params"), "key")
    if not isinstance(body, dict) or len(body.keys() - {"params"}) != 1:
        raise ValueError(f"The request body needs exactly one of {', '.join(_JSON_FORMATS)}.")
    params = body.pop("params", None)
    ((json_format, content),) = body.items()
    frame = _parse_split_frame(content) if json_format == "dataframe_split" else as_frame(content)
    return mlflow_compat.ParsedJsonInput(cast_to_signature(frame, input_schema), params, False)


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"The key {key!r} appears more than once in one JSON object. Keep one.")
    return result


def _parse_split_frame(content: object) -> pd.DataFrame:
    parts = content if isinstance(content, dict) else {}
    rows = parts.get("data")
    names = parts.get("columns")
    if (
        parts.keys() - {"columns", "data", "index"}
        or not isinstance(rows, list)
        or not isinstance(names, list | None)
        or any(isinstance(name, list | dict) for name in names or ())
    ):
        raise ValueError("dataframe_split must have the list 'data' and, optionally, 'columns'.")
    return from_rows(rows, names)


def _parse_csv(
    model: PyFuncModel, csv_input: TextIO | str, schema: Schema | None = None
) -> pd.DataFrame:
    """Parse a CSV body like a data file. `mlflow models predict` passes a path."""
    text = Path(csv_input).read_text("utf-8") if isinstance(csv_input, str) else csv_input.read()
    state = model.get_raw_model().state

    def open_text() -> AbstractContextManager[TextIO]:
        return nullcontext(io.StringIO(text, newline=""))

    # Results are matched to rows by position, so a row without any value must get one too.
    source = DelimitedSource("the body", open_text, state.model.inputs.names, keep_sparse_rows=True)
    batches = list(iter_scoring_batches(TableFile(source, FileFormat()), [state.input_features]))
    return cast_to_signature(pd.concat(batches) if len(batches) > 1 else batches[0], schema)


def _parse_parquet(model: PyFuncModel, parquet_input: BinaryIO) -> pd.DataFrame:
    try:
        table = pq.read_table(parquet_input)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"The request body is not valid Parquet: {error}") from None
    return cast_to_signature(from_arrow(table), model.metadata.get_input_schema())


def patch_mlflow() -> None:
    """Route triad models' params and requests through this module. Other models are unaffected."""
    mlflow_compat.patch_functions(validate_prediction_input=_validate_prediction_input)
    if mlflow_compat.SCORING_SERVER_MODULE in sys.modules:
        mlflow_compat.patch_functions(
            initialize_pyfunc_model=_track_loaded_models(mlflow_compat.initialize_pyfunc_model),
            handle_request=_handle_request,
            parse_csv=partial(_dispatch_parser, _parse_csv, mlflow_compat.parse_csv),
            parse_json=partial(_dispatch_parser, _parse_json, mlflow_compat.parse_json),
            parse_parquet=partial(_dispatch_parser, _parse_parquet, mlflow_compat.parse_parquet),
            write_json=_write_json,
        )


def _validate_prediction_input(
    data: Any, params: Any, input_schema: Any, params_schema: Any, flavor: str | None = None
) -> Any:
    """Reject unknown params before MLflow drops them: a misspelt `output` would give labels."""
    if flavor in _LOADER_MODULES and isinstance(params, Mapping):
        with _convert_to_input_error():
            validate_keys(params, _PARAMS, "param")
    validate = mlflow_compat.validate_prediction_input
    return validate(data, params, input_schema, params_schema, flavor)


def _track_loaded_models(initialize: Callable[..., None]) -> Callable[..., None]:
    @wraps(initialize)
    def initialize_model(model: PyFuncModel, *args: Any, **kwargs: Any) -> None:
        initialize(model, *args, **kwargs)
        # A custom model that loads a triad model is initialized after it.
        is_served = mlflow_compat.is_serving() and mlflow_compat.has_triad_flavor(model)
        _request.last_loaded_model = model if is_served else None

    return initialize_model


def _handle_request(data: Any, content_type: str, model: PyFuncModel, input_schema: Any) -> Any:
    _request.model = model if mlflow_compat.has_triad_flavor(model) else None
    _request.is_http = True
    try:
        return mlflow_compat.handle_request(data, content_type, model, input_schema)
    finally:
        _request.model = None
        _request.is_http = False


def _dispatch_parser(
    triad_parser: Callable[..., Any], mlflow_parser: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if not _request.is_http:
        _request.model = _request.last_loaded_model
        _request.last_loaded_model = None
    if _request.model is None:
        return mlflow_parser(*args, **kwargs)
    with _convert_to_input_error():
        return triad_parser(_request.model, *args, **kwargs)


def _write_json(predictions: Any, output: TextIO, metadata: dict[str, Any] | None = None) -> None:
    """Write strict JSON in one call. MLflow's streaming writer is slower than the explanation."""
    if _request.model is None:
        mlflow_compat.write_json(predictions, output, metadata)
        return
    _request.model = None
    if isinstance(predictions, pd.DataFrame):
        predictions = predictions.to_dict("records")
    elif not isinstance(predictions, list):
        predictions = predictions.tolist()
    response = {"predictions": predictions, **(metadata or {})}
    output.write(to_json(response, ensure_ascii=True, inf_nan_mode="null").decode())
