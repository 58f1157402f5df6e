"""The registry of adapters. To add a library, subclass `EstimatorAdapter` and list it here."""

from importlib import import_module
from typing import Any

from triad_mlflow.models.adapters.base import EstimatorAdapter

# By stored library name: the adapter's module and class, and the prefixes of the full names of the
# classes that it takes. Each is imported on first use, since a library takes a second or more.
_ADAPTERS = {
    "lightgbm": ("lightgbm", "LightGBMAdapter", ("lightgbm.",)),
    "interpret": ("ebm", "EBMAdapter", ("interpret.",)),
    "xgboost": ("xgboost", "XGBoostAdapter", ("xgboost.sklearn.", "xgboost.core.Booster")),
    "catboost": ("catboost", "CatBoostAdapter", ("catboost.core.",)),
    "forest": (
        "sklearn",
        "RandomForestAdapter",
        ("sklearn.ensemble._forest.RandomForest", "sklearn.ensemble._forest.ExtraTrees"),
    ),
    "boosting": ("sklearn", "GradientBoostingAdapter", ("sklearn.ensemble._gb.",)),
    "histogram": ("sklearn", "HistBoostingAdapter", ("sklearn.ensemble._hist_gradient_boosting.",)),
    "linear": (
        "sklearn",
        "LinearAdapter",
        ("sklearn.linear_model.", "sklearn.svm._classes.Linear"),
    ),
}


def get_adapter_class(library: str) -> type[EstimatorAdapter]:
    """Import and return the adapter of a library, or raise ValueError if that is not installed."""
    module_name, class_name, _ = _ADAPTERS[library]
    try:
        module = import_module(f"{__name__}.{module_name}")
    except ModuleNotFoundError as error:
        raise ValueError(
            f"This model needs {error.name}. Install the libraries in its requirements.txt, or "
            f"this package with its extra, as in pip install '.[{error.name}]'."
        ) from error
    adapter_class: type[EstimatorAdapter] = getattr(module, class_name)
    return adapter_class


def get_library_name(estimator: Any) -> str | None:
    """Return the registry key for the estimator's class or its nearest base, or None."""
    for base in type(estimator).__mro__:
        for library, (_, _, prefixes) in _ADAPTERS.items():
            if f"{base.__module__}.{base.__name__}".startswith(prefixes):
                return library
    return None
