"""Reads optbinning's scorecards, binnings and special codes, without importing the library."""

import copy
from collections.abc import Iterator, Sequence
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from triad_mlflow.models.pipelines.steps import Step
from triad_mlflow.models.skops_serialization import walk_attributes


def as_pipeline(model: Any) -> Any:
    """Return a fitted `Scorecard` as an equivalent pipeline, and any other model unchanged."""
    if not _is_scorecard(model):
        return model
    binning = copy.deepcopy(model.binning_process_)
    # A scorecard passes these with every call, and a variable's own setting overrides them.
    defaults = {"metric_special": model._metric_special, "metric_missing": model._metric_missing}
    overrides = binning.binning_transform_params or {}
    binning.binning_transform_params = {
        name: defaults | overrides.get(name, {}) for name in binning.variable_names
    }
    return Pipeline([("binning", binning), ("estimator", model.estimator_)])


def as_predictor(model: Any) -> Any:
    """Give a `Scorecard` the usual `classes_`, and `predict_proba` only if it is a classifier."""
    if not _is_scorecard(model):
        return model
    classes = getattr(model.estimator_, "classes_", None)
    if classes is None:
        return SimpleNamespace(predict=model.predict)
    return SimpleNamespace(
        predict=model.predict, predict_proba=model.predict_proba, classes_=classes
    )


def get_special_codes(binning: Any) -> list[Any]:
    """Return a binning's special codes as one list, even if it holds them in named groups."""
    groups = binning.special_codes
    if groups is None:
        return []
    groups = groups.values() if isinstance(groups, dict) else groups
    return [code for group in groups for code in np.ravel(group).tolist()]


def get_numeric_special_codes(binning: Any) -> list[float]:
    """Return those of a binning's special codes that are numbers."""
    return [float(code) for code in get_special_codes(binning) if isinstance(code, Real)]


def find_all_special_codes(steps: Sequence[Step]) -> list[float]:
    """Return the numeric special codes of every binning that `steps` contain, at any depth."""
    objects = {id(item): item for step in steps for item, _, _ in walk_attributes(step)}.values()
    binnings = [item for item in objects if _is_optbinning(item) and hasattr(item, "special_codes")]
    return sorted({code for binning in binnings for code in get_numeric_special_codes(binning)})


def iter_numeric_binnings(step: Step) -> Iterator[tuple[int, Any]]:
    """Yield the column index and the binning of each numeric variable of an optbinning step."""
    if _is_optbinning(step):
        binnings = getattr(step, "_binned_variables", {"": step})
        for index, name in enumerate(getattr(step, "variable_names", [""])):
            if getattr(binnings[name], "dtype", None) == "numerical":
                yield index, binnings[name]


def _is_optbinning(value: Any) -> bool:
    return type(value).__module__.startswith("optbinning.")


def _is_scorecard(model: Any) -> bool:
    return _is_optbinning(model) and getattr(model, "estimator_", None) is not None
