"""Splits the user's model into `PipelineParts`."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction import DictVectorizer
from sklearn.utils.validation import check_is_fitted

from triad_mlflow.models.adapters import get_adapter_class, get_library_name
from triad_mlflow.models.adapters.base import MULTICLASS_MESSAGE, EstimatorAdapter
from triad_mlflow.models.pipelines.optbinning_steps import as_pipeline
from triad_mlflow.models.pipelines.parts import Member, PipelineParts
from triad_mlflow.models.pipelines.steps import flatten_steps

AdapterFactory = Callable[[Any], EstimatorAdapter]


def decompose_pipeline(model: Any, create_adapter: AdapterFactory | None = None) -> PipelineParts:
    """Return copies of the parts of an estimator, pipeline, search, calibrator or scorecard.

    Without `create_adapter`, a model that cannot be explained raises ValueError.
    """
    *steps, estimator = flatten_steps(as_pipeline(model)) or [model]
    if create_adapter is None and any(isinstance(step, DictVectorizer) for step in steps):
        raise ValueError(
            "A DictVectorizer reads records, in which columns cannot be traced. Train with a "
            "OneHotEncoder in a ColumnTransformer, which produces the same columns."
        )
    if (best := getattr(estimator, "best_estimator_", None)) is not None:
        parts = decompose_pipeline(best, create_adapter)
    elif isinstance(estimator, CalibratedClassifierCV):
        parts = _decompose_calibrator(estimator, create_adapter)
    elif isinstance(estimator, TransformedTargetRegressor):
        _validate_fitted(estimator)
        parts = _decompose_inner_model(estimator.regressor_, create_adapter)
        parts = replace(parts, target_transformer=copy.deepcopy(estimator.transformer_))
    else:
        adapter = (create_adapter or _create_adapter)(estimator)
        parts = PipelineParts((), [Member((), adapter)], source_estimator=estimator)
    return replace(parts, shared_steps=[*copy.deepcopy(steps), *parts.shared_steps])


def _decompose_calibrator(model: Any, create_adapter: AdapterFactory | None) -> PipelineParts:
    _validate_fitted(model)
    if len(model.classes_) > 2:
        raise ValueError(MULTICLASS_MESSAGE)
    folds = model.calibrated_classifiers_
    fold_parts = [_decompose_inner_model(fold.estimator, create_adapter) for fold in folds]
    uses_margin = hasattr(folds[0].estimator, "decision_function")
    parts = replace(
        fold_parts[0],
        calibrators=[copy.deepcopy(fold.calibrators[0]) for fold in folds],
        margin_scale=fold_parts[0].adapter.margin_scale if uses_margin else None,
    )
    if len(folds) == 1:
        return parts
    members = [Member(fold.shared_steps, fold.adapter) for fold in fold_parts]
    return replace(parts, shared_steps=(), members=members, cv=model.cv)


def _decompose_inner_model(model: Any, create_adapter: AdapterFactory | None) -> PipelineParts:
    """Decompose the model inside a calibrator or a target transform."""
    parts = decompose_pipeline(model, create_adapter)
    if parts.calibrators or parts.target_transformer is not None:
        raise ValueError(
            "A calibrator or target transform inside another is not supported. Train with only one."
        )
    return parts


def _create_adapter(estimator: Any) -> EstimatorAdapter:
    name = type(estimator).__name__
    if hasattr(estimator, "response_method") and hasattr(estimator, "estimator"):
        raise ValueError(
            f"A {name} only moves the threshold. Pass the classifier inside it, with any steps "
            "before it, and give its threshold as the cutoff of the ReasonPolicy."
        )
    library = get_library_name(estimator)
    if library is None:
        raise ValueError(
            f"Cannot explain a {name}: its score is not a sum of readable trees or coefficients. "
            "Use LightGBM, XGBoost, CatBoost, an EBM, or a linear model, forest or gradient "
            "boosting of scikit-learn, alone or in a pipeline, search, calibrator or target "
            "transform."
        )
    _validate_fitted(estimator)
    return get_adapter_class(library)(estimator)


def _validate_fitted(model: Any) -> None:
    try:
        if hasattr(model, "is_fitted"):  # CatBoost.
            if not model.is_fitted():
                raise NotFittedError
        elif hasattr(model, "__sklearn_tags__"):
            check_is_fitted(model)
    except NotFittedError:
        raise ValueError(
            f"The {type(model).__name__} is not fitted. Call its fit method first."
        ) from None
