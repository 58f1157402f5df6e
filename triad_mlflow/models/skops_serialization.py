"""Stores fitted objects with skops, as data and type names but no code."""

import copy
import io
import json
from collections.abc import Callable, Collection, Iterator
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import numpy as np
import pandas as pd

# In addition to what skops itself trusts: scikit-learn's estimators and NumPy's arrays.
_TRUSTED_NAMES_BY_MODULE = {
    "builtins": "bytearray",
    "collections": "OrderedDict defaultdict",
    "functools": "partial",  # The function inside must be trusted as well.
    "numpy": "dtype exp expm1 log log1p sqrt",
    "sklearn._loss._loss": "CyHalfBinomialLoss CyHalfPoissonLoss CyHalfSquaredError",
    "scipy.interpolate._bsplines": "BSpline _BSpline",
    "scipy._lib.array_api_compat.numpy._aliases": "asarray",
    "sklearn.calibration": "_SigmoidCalibration _TemperatureScaling",
    "sklearn.compose._column_transformer": "make_column_selector _RemainderColsList",
    "sklearn.ensemble._hist_gradient_boosting.predictor": "TreePredictor",
    "sklearn.feature_selection._mutual_info": "mutual_info_classif mutual_info_regression",
    "sklearn.feature_selection._univariate_selection": "chi2 f_classif f_regression r_regression",
    "sklearn.frozen._frozen": "FrozenEstimator",
    "sklearn.impute._iterative": "IterativeImputer _ImputerTriplet",
    "sklearn.model_selection._split": "KFold StratifiedKFold",
    "sklearn.tree._tree": "Tree",
    "sklearn.utils._bunch": "Bunch",
    "sklearn.utils.validation": "check_array",
    "category_encoders.basen": "BaseNEncoder",
    "category_encoders.binary": "BinaryEncoder",
    "category_encoders.cat_boost": "CatBoostEncoder",
    "category_encoders.count": "CountEncoder",
    "category_encoders.james_stein": "JamesSteinEncoder",
    "category_encoders.leave_one_out": "LeaveOneOutEncoder",
    "category_encoders.m_estimate": "MEstimateEncoder",
    "category_encoders.one_hot": "OneHotEncoder",
    "category_encoders.ordinal": "OrdinalEncoder",
    "category_encoders.target_encoder": "TargetEncoder",
    "category_encoders.woe": "WOEEncoder",
    "optbinning.binning.binning": "OptimalBinning",
    "optbinning.binning.binning_process": "BinningProcess",
    "optbinning.binning.binning_statistics": "BinningTable ContinuousBinningTable",
    "optbinning.binning.continuous_binning": "ContinuousOptimalBinning",
    "lightgbm.basic": "Booster",
    "lightgbm.sklearn": "LGBMClassifier LGBMRegressor",
    "xgboost.core": "Booster",
    "xgboost.sklearn": "XGBClassifier XGBRegressor",
}
TRUSTED_TYPES = frozenset(
    f"{module}.{name}"
    for module, names in _TRUSTED_NAMES_BY_MODULE.items()
    for name in names.split()
)
_PANDAS_TAG = "triad_mlflow.pandas"
_SCHEMA_FILE = "schema.json"


def _import_skops() -> Any:
    """Import skops on first use, because that takes a second and LightGBM models never need it."""
    return import_module("skops.io")


def get_type_names(types: Any) -> list[str]:
    """Return the full names of one or more classes or functions, which may already be names."""
    types = [types] if isinstance(types, str) or callable(types) else types or ()
    return [
        item if isinstance(item, str) else f"{item.__module__}.{item.__name__}" for item in types
    ]


def validate_trusted(custom_types: Collection[str], trusted_types: Collection[str]) -> None:
    """Raise ValueError unless all `custom_types` are among the user's `trusted_types`."""
    if untrusted := sorted(set(custom_types) - set(trusted_types)):
        raise ValueError(
            f"The model uses code that is not on the trusted list: {', '.join(untrusted)}. Loading "
            f"it runs that code. If you trust it, pass trusted_types={untrusted}, or on the "
            "command line --trusted-type for each."
        )


def serialize_object(fitted: Any) -> bytes:
    """Return skops bytes, with pandas objects, which skops cannot store, as tagged lists."""
    return dump_reproducibly(_map_recursively(copy.deepcopy(fitted), _encode_pandas, set()))


def list_types(content: bytes) -> list[str]:
    """Return the types in skops bytes that skops does not trust by default."""
    return list(_import_skops().get_untrusted_types(data=content))


def deserialize_object(content: bytes, trusted_types: Collection[str] = ()) -> Any:
    """Invert `serialize_object`, after checking that every type is trusted."""
    types = list_types(content)
    validate_trusted(set(types) - TRUSTED_TYPES, trusted_types)
    try:
        return _map_recursively(
            _import_skops().loads(content, trusted=types), _decode_pandas, set()
        )
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"The model's steps need code that cannot be imported: {error}. Install its "
            "requirements.txt. Your own modules must be importable, or saved with code_paths."
        ) from error


def dump_reproducibly(value: Any) -> bytes:
    """Return skops bytes that depend only on the content of `value`.

    skops names objects by memory address and dates its zip entries. A model would then get a new
    digest each time that it is saved, and so escape its recorded breaches and rejections.
    """
    ids: dict[object, int] = {}
    file_names: dict[str, str] = {}

    def renumber_node(node: dict[str, Any]) -> dict[str, Any]:
        if isinstance(node.get("__id__"), int):
            # Whether equal numbers or strings are one object is up to the interpreter.
            key = object() if node.get("is_json") else node["__id__"]
            node["__id__"] = ids.setdefault(key, len(ids) + 1)
            if "file" in node:
                node["file"] = file_names.setdefault(node["file"], str(len(file_names)))
        return node

    source = ZipFile(io.BytesIO(_import_skops().dumps(value)))
    schema = json.loads(source.read(_SCHEMA_FILE), object_hook=renumber_node)
    output = io.BytesIO()
    with ZipFile(output, "w") as archive:
        archive.writestr(ZipInfo(_SCHEMA_FILE), json.dumps(schema), ZIP_DEFLATED)
        for old_name, new_name in file_names.items():
            content = source.read(old_name)
            content = _clear_padding(content) if old_name.endswith(".npy") else content
            archive.writestr(ZipInfo(new_name), content, ZIP_DEFLATED)
    return output.getvalue()


def _clear_padding(content: bytes) -> bytes:
    """Zero the uninitialized bytes between the fields of a structured array in a .npy file."""
    array = np.load(io.BytesIO(content))
    if not array.dtype.names:
        return content
    zeroed = np.zeros(array.shape, array.dtype)
    for name in array.dtype.names:
        zeroed[name] = array[name]
    output = io.BytesIO()
    np.save(output, zeroed)
    return output.getvalue()


def walk_attributes(root: Any, visited: set[int] | None = None) -> Iterator[tuple[Any, str, Any]]:
    """Yield (object, attribute name, value) for every value that is reachable from `root`."""
    visited = set() if visited is None else visited
    if id(root) not in visited and _has_attributes(root):
        visited.add(id(root))
        for name, value in vars(root).items():
            for item in _walk_containers(value):
                yield root, name, item
                yield from walk_attributes(item, visited)


def _walk_containers(value: Any) -> Iterator[Any]:
    """Yield `value` and, recursively, the items of dictionaries, lists and tuples."""
    yield value
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _walk_containers(item)


def _has_attributes(value: Any) -> bool:
    is_opaque = isinstance(value, type | FunctionType | ModuleType | pd.Series | pd.DataFrame)
    return hasattr(value, "__dict__") and not is_opaque


def _map_recursively(value: Any, convert: Callable[[Any], Any], visited: set[int]) -> Any:
    """Apply `convert` to `value` and everything that it holds, in place where possible."""
    if (converted := convert(value)) is not value:
        return converted
    if type(value) is tuple:
        return tuple(_map_recursively(item, convert, visited) for item in value)
    if id(value) in visited:
        return value
    is_object_vector = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    if isinstance(value, list) or is_object_vector:
        visited.add(id(value))
        for index, item in enumerate(value):
            value[index] = _map_recursively(item, convert, visited)
    elif isinstance(value, dict) or _has_attributes(value):
        visited.add(id(value))
        items = value if isinstance(value, dict) else vars(value)
        items.update({key: _map_recursively(item, convert, visited) for key, item in items.items()})
    return value


def _encode_pandas(value: Any) -> Any:
    """Return a pandas object as a tagged dictionary, and any other value unchanged."""

    def tag_parts(kind: str, *parts: Any) -> dict[str, Any]:
        return {_PANDAS_TAG: kind, "parts": [_encode_pandas(part) for part in parts]}

    if value is pd.NA:
        return tag_parts("NA")
    if isinstance(value, pd.DataFrame):
        arrays = (column.array for _, column in value.items())
        return tag_parts("frame", value.columns, value.index, *arrays)
    if isinstance(value, pd.Series):
        return tag_parts("series", value.array, value.index, value.name)
    if isinstance(value, pd.Index):
        return tag_parts("index", value.array, value.name)
    if isinstance(value, pd.Interval):
        return tag_parts("interval", value.left, value.right, value.closed)
    if isinstance(value, pd.CategoricalDtype):
        return tag_parts("categories", value.categories, value.ordered)
    if isinstance(value, pd.api.extensions.ExtensionDtype):
        return tag_parts("type", str(value))
    if isinstance(value, pd.api.extensions.ExtensionArray):
        is_numpy = isinstance(value, pd.arrays.NumpyExtensionArray) and value.dtype.name != "str"
        return tag_parts("array", str(value.dtype) if is_numpy else value.dtype, *value.tolist())
    return value


def _decode_frame(columns: Any, index: Any, *arrays: Any) -> pd.DataFrame:
    data = {position: pd.Series(array, index, array.dtype) for position, array in enumerate(arrays)}
    return pd.DataFrame(data, index).set_axis(columns, axis=1)


_PANDAS_DECODERS: dict[str, Callable[..., Any]] = {
    "NA": lambda: pd.NA,
    "frame": _decode_frame,
    "series": lambda array, index, name: pd.Series(array, index, array.dtype, name),
    "index": lambda array, name: pd.Index(array, array.dtype, name=name),
    "interval": pd.Interval,
    "categories": pd.CategoricalDtype,
    "type": pd.api.types.pandas_dtype,
    "array": lambda dtype, *items: pd.Series(items, dtype=dtype).values,
}


def _decode_pandas(value: Any) -> Any:
    """Invert `_encode_pandas`."""
    if isinstance(value, dict) and _PANDAS_TAG in value:
        return _PANDAS_DECODERS[value[_PANDAS_TAG]](*map(_decode_pandas, value["parts"]))
    return value
