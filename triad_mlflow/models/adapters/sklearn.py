"""The adapters of scikit-learn's linear models, forests and gradient boosting."""

import copy
import warnings
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import GammaRegressor, PoissonRegressor, TweedieRegressor
from sklearn.utils.class_weight import compute_sample_weight
from typing_extensions import override

from triad_mlflow.core.arrays import Floats, Ints, sum_by_feature
from triad_mlflow.core.links import Link, to_score
from triad_mlflow.core.trees import Forest
from triad_mlflow.data.levels import Level, to_builtin_value
from triad_mlflow.models.adapters.base import (
    MULTI_OUTPUT_MESSAGE,
    MULTICLASS_MESSAGE,
    EstimatorAdapter,
    RefitSpec,
    Sample,
    TrainingTraits,
    get_scalar_params,
)
from triad_mlflow.models.adapters.forests import ForestProvider, from_treelite
from triad_mlflow.models.contracts import ContributionProvider, NamedArrays
from triad_mlflow.models.skops_serialization import deserialize_object, serialize_object
from triad_mlflow.models.split_counts import SplitCounts, count_splits
from triad_mlflow.models.table import Layout, Native, Table, is_sparse
from triad_mlflow.models.training import TrainingSpec

# Each holds a value for every training row, and none is needed to predict.
_PER_ROW_ATTRIBUTES = ("oob_decision_function_", "oob_prediction_", "_sample_weight", "cv_results_")
_REPLICA_PARAMS = {"verbose": 0, "warm_start": False, "oob_score": False}


class _SklearnAdapter(EstimatorAdapter):
    """Holds a copy of scikit-learn's own class. A subclass's changes show in the predictions."""

    packages: ClassVar[Sequence[str]] = ("sklearn", "skops")
    suffix = "skops"

    def __init__(self, model: Any) -> None:
        if len(getattr(model, "classes_", ())) > 2:
            raise ValueError(MULTICLASS_MESSAGE)
        base: Any = next(
            base for base in type(model).__mro__ if base.__module__.startswith("sklearn.")
        )
        self._model = base.__new__(base)
        attributes = {
            name: value for name, value in vars(model).items() if name not in _PER_ROW_ATTRIBUTES
        }
        vars(self._model).update(copy.deepcopy(attributes))
        if not isinstance(getattr(model, "cv", None), int | None):
            self._model.cv = None  # It may list the rows of each fold.
        names = vars(self._model).pop("feature_names_in_", None)
        self.feature_names = None if names is None else list(names)
        self.description = base.__name__
        self.is_classifier = is_classifier(model)
        self.column_count = model.n_features_in_
        splits_rows = hasattr(model, "cv") or getattr(model, "early_stopping", None) is True
        self.traits = TrainingTraits(is_sensitive_to_duplicates=splits_rows)

    @override
    def create_refit_spec(self, sample: Sample, spec: TrainingSpec) -> RefitSpec:
        template = clone(self._model)
        params = {
            name: value for name, value in _REPLICA_PARAMS.items() if name in template.get_params()
        }
        template.set_params(**params, **self._get_fixed_params())
        return RefitSpec(
            lambda rows, seed: self._fit_provider(clone(template), rows, seed),
            get_scalar_params(template),
        )

    @override
    def to_bytes(self) -> bytes:
        return serialize_object(self._model)

    @classmethod
    @override
    def from_bytes(cls, content: bytes) -> Self:
        return cls(deserialize_object(content))

    def _get_fixed_params(self) -> dict[str, Any]:
        """Return the parameters that replace decisions made in training, such as early stopping."""
        return {}

    @abstractmethod
    def _fit_provider(self, model: Any, sample: Sample, seed: int) -> ContributionProvider: ...

    def _fit_model(self, model: Any, X: Native, sample: Sample, seed: int) -> Any:
        if seed >= 0 and "random_state" in model.get_params():
            model.set_params(random_state=seed)
        y = self._model.classes_[sample.y.astype(np.int64)] if self.is_classifier else sample.y
        options = {} if sample.weights is None else {"sample_weight": sample.weights}
        # The user has already seen this warning when fitting the model.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return model.fit(X, y, **options)


class _LinearProvider(ContributionProvider):
    def __init__(self, model: Any) -> None:
        coefficients = model.coef_.toarray() if is_sparse(model.coef_) else model.coef_
        self._coefficients = np.ravel(coefficients).astype(np.float64)
        self.intercept = float(np.ravel(model.intercept_)[0])

    @override
    def compute_by_column(self, table: Table) -> Floats:
        return np.asarray(self._coefficients[:, None] * table.matrix)

    @override
    def compute_by_feature(self, table: Table, feature_indices: Ints, x: Floats) -> Floats:
        if not table.is_sparse:
            return sum_by_feature(table.matrix, self._coefficients, feature_indices, len(x))
        column_count = len(feature_indices)
        positions = np.arange(column_count), feature_indices % (len(x) + 1)
        by_feature = sparse.csr_array((self._coefficients, positions), (column_count, len(x) + 1))
        return np.asarray((table.native @ by_feature).toarray(order="F").T)

    @override
    def is_additive(self, feature_indices: Ints) -> bool:
        return True


class LinearAdapter(_SklearnAdapter):
    """Logistic, linear and generalized linear models, and linear support vector machines."""

    library = "linear"
    has_trees = False

    def __init__(self, model: Any) -> None:
        if not hasattr(model, "coef_"):
            raise ValueError(
                f"This {type(model).__name__} has no coefficients (coef_). Pass a linear model "
                "whose score is a weighted sum of its columns."
            )
        super().__init__(model)
        if np.prod(model.coef_.shape) != self.column_count:
            raise ValueError(MULTI_OUTPUT_MESSAGE)
        self.link = "logit" if self.is_classifier else _get_regression_link(model)
        self.margin_scale = 1.0 if self.is_classifier else None
        has_odds = hasattr(model, "predict_proba") and "huber" not in str(
            getattr(model, "loss", "")
        )
        self.needs_calibrator = self.is_classifier and not has_odds

    @override
    def compute_score(self, table: Table) -> Floats:
        X = table.native.astype(np.float64, copy=False) if table.is_sparse else table.matrix.T
        if self.is_classifier:
            return np.asarray(self._model.decision_function(X))
        return to_score(self.link, np.ravel(self._model.predict(X)))

    @override
    def create_provider(self, layout: Layout) -> ContributionProvider:
        return _LinearProvider(self._model)

    @override
    def _fit_provider(self, model: Any, sample: Sample, seed: int) -> ContributionProvider:
        return _LinearProvider(self._fit_model(model, sample.table.native, sample, seed))


def _get_regression_link(model: Any) -> Link:
    """Return the link that scikit-learn documents for a linear regressor's parameters."""
    if isinstance(model, TweedieRegressor):
        return (
            "log"
            if model.link == "log" or (model.link == "auto" and model.power > 0)
            else "identity"
        )
    return "log" if isinstance(model, PoissonRegressor | GammaRegressor) else "identity"


class _EnsembleAdapter(_SklearnAdapter):
    packages = ("sklearn", "skops", "treelite")
    _holdout_fraction = 0.0  # The fraction of the rows that it reserved for early stopping.

    @override
    def compute_score(self, table: Table) -> Floats:
        X = table.native if table.is_sparse else table.matrix.T
        if not self.is_classifier:
            return to_score(self.link, self._model.predict(X))
        if self.margin_scale is None:
            return np.asarray(self._model.predict_proba(X)[:, 1])
        return np.asarray(self._model.decision_function(X) * self.margin_scale)

    @override
    def create_provider(self, layout: Layout) -> ForestProvider:
        return ForestProvider(self._to_forest(self._model, layout))

    @override
    def load_provider(self, arrays: NamedArrays) -> ContributionProvider:
        return ForestProvider.from_arrays(arrays)

    @override
    def count_splits(self, sample: Sample) -> SplitCounts:
        forest = self._to_forest(self._model, sample.table.layout)
        row_count, subsample = self._get_training_size()
        weights = self._get_count_weights(sample)
        counts = count_splits(
            forest, sample.table.matrix, forest.split_counts > 0, row_count, subsample, weights
        )
        return replace(counts, is_size_exact=not self._holdout_fraction)

    @abstractmethod
    def _get_training_size(self) -> tuple[float, float]:
        """Return the number of training rows, and the fraction of them in each tree."""

    def _get_count_weights(self, sample: Sample) -> Floats | None:
        """Return each row's weight in the counts that the trees recorded."""
        if not (class_weight := getattr(self._model, "class_weight", None)):
            return sample.weights
        class_weight = "balanced" if class_weight == "balanced_subsample" else class_weight
        by_class = compute_sample_weight(
            class_weight, self._model.classes_[sample.y.astype(np.int64)]
        )
        return np.asarray(by_class if sample.weights is None else by_class * sample.weights)

    def _to_forest(self, model: Any, layout: Layout) -> Forest:
        return from_treelite(
            _import_trees(model), {}, is_float32=True, scale=self.margin_scale or 1.0
        )

    @override
    def _fit_provider(self, model: Any, sample: Sample, seed: int) -> ForestProvider:
        layout = sample.table.layout
        sample = sample.take(slice(round(len(sample.y) * (1 - self._holdout_fraction))))
        X = sample.table.to_library_input()
        if layout.levels:
            model.set_params(categorical_features=list(layout.levels))
            codes = {index: range(len(levels)) for index, levels in layout.levels.items()}
            layout = replace(layout, levels=codes)
        return ForestProvider(self._to_forest(self._fit_model(model, X, sample, seed), layout))


class RandomForestAdapter(_EnsembleAdapter):
    """Random forests and extra trees. A classifier's score is its trees' mean probability."""

    library = "forest"

    def __init__(self, model: Any) -> None:
        if model.n_outputs_ > 1:
            raise ValueError(MULTI_OUTPUT_MESSAGE)
        super().__init__(model)
        self.link = "identity"
        self.traits = TrainingTraits(has_random_fits=True)

    @override
    def _get_training_size(self) -> tuple[float, float]:
        row_count = self._model._n_samples
        drawn_count = self._model._n_samples_bootstrap
        return row_count, drawn_count / (drawn_count + row_count) if self._model.bootstrap else 1.0


class GradientBoostingAdapter(_EnsembleAdapter):
    """GradientBoostingClassifier and GradientBoostingRegressor."""

    library = "boosting"

    def __init__(self, model: Any) -> None:
        if model.init is not None:
            raise ValueError(
                "With init=, the score starts from another estimator's prediction, which the trees "
                "do not describe. Train without it."
            )
        super().__init__(model)
        self.link = "logit" if self.is_classifier else "identity"
        if self.is_classifier:
            self.margin_scale = 2.0 if model.loss == "exponential" else 1.0
        self._holdout_fraction = model.validation_fraction if model.n_iter_no_change else 0.0

    @override
    def _get_training_size(self) -> tuple[float, float]:
        subsample = self._model.subsample * (1 - self._holdout_fraction)
        return self._model.estimators_[0, 0].tree_.n_node_samples[0] / subsample, subsample

    @override
    def _get_fixed_params(self) -> dict[str, Any]:
        return {"n_estimators": self._model.n_estimators_, "n_iter_no_change": None}


class HistBoostingAdapter(_EnsembleAdapter):
    """HistGradientBoostingClassifier and HistGradientBoostingRegressor."""

    library = "histogram"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.traits = TrainingTraits()  # Its replicas do not stop early.
        self.link = "log" if model.loss in ("poisson", "gamma") else "identity"
        if self.is_classifier:
            self.link = "logit"
            self.margin_scale = 1.0
        if model.do_early_stopping_ and (size := model.validation_fraction):
            self._holdout_fraction = size if size < 1 else size / (size + self._tree_row_count)
        # The bin edges are training values, and prediction needs only those of categories.
        mapper = self._model._bin_mapper
        mapper.bin_thresholds_ = [
            edges if is_categorical else edges[:0]
            for edges, is_categorical in zip(
                mapper.bin_thresholds_, mapper.is_categorical_, strict=True
            )
        ]
        self._coded_model, self._column_order = _remove_encoder(self._model)

    @property
    @override
    def recorded_levels(self) -> Mapping[int, Sequence[Level]]:
        return _get_encoder_levels(self._model)

    @override
    def compute_score(self, table: Table) -> Floats:
        X = table.layout.to_code_array(table.matrix)
        X = X[:, self._column_order] if table.layout.levels else X
        if self.is_classifier:
            return np.asarray(self._coded_model.decision_function(X))
        return to_score(self.link, self._coded_model.predict(X))

    @property
    def _tree_row_count(self) -> float:
        return float(self._model._predictors[0][0].nodes["count"][0])

    @override
    def _get_training_size(self) -> tuple[float, float]:
        subsample = 1 - self._holdout_fraction
        return self._tree_row_count / subsample, subsample

    @override
    def _get_count_weights(self, sample: Sample) -> None:
        return None

    @override
    def _get_fixed_params(self) -> dict[str, Any]:
        params = {
            "max_iter": self._model.n_iter_,
            "early_stopping": False,
            "categorical_features": None,
        }
        if isinstance(constraints := self._model.monotonic_cst, dict):
            params["monotonic_cst"] = [
                constraints.get(name, 0) for name in self.feature_names or ()
            ]
        return params

    @override
    def _fit_provider(self, model: Any, sample: Sample, seed: int) -> ForestProvider:
        provider = super()._fit_provider(model, sample, seed)
        # Its thresholds are training values, which a stored replica must not reveal.
        splits = provider.forest.splits
        for index in set(splits["feature"].tolist()) - set(sample.table.layout.levels):
            mask = splits["feature"] == index
            splits["threshold"][mask] = _move_to_midpoints(
                splits["threshold"][mask], sample.table.matrix[index]
            )
        return provider

    @override
    def _to_forest(self, model: Any, layout: Layout) -> Forest:
        # Treelite cannot read text categories, so it gets the model without its encoder.
        coded_model, order = _remove_encoder(model)
        level_codes = {}
        for index, known in _get_encoder_levels(model).items():
            codes = {level: code for code, level in enumerate(known)}
            level_codes[order.index(index)] = np.array(
                [*map(codes.get, layout.levels[index]), None], float
            )
        forest = from_treelite(_import_trees(coded_model), level_codes, is_float32=False)
        forest.splits["feature"] = np.array(order)[forest.splits["feature"]]
        return forest


def _import_trees(model: Any) -> Any:
    import treelite  # noqa: PLC0415  # A linear model's requirements do not include it.

    return treelite.sklearn.import_model(model)


def _get_encoder_levels(model: Any) -> dict[int, list[Level]]:
    """Return the levels of each categorical column of histogram gradient boosting."""
    if model.is_categorical_ is None:
        return {}
    all_levels = model._preprocessor.named_transformers_["encoder"].categories_
    return {
        index: [level for level in map(to_builtin_value, levels) if level is not None]
        for index, levels in zip(
            np.flatnonzero(model.is_categorical_).tolist(), all_levels, strict=True
        )
    }


def _remove_encoder(model: Any) -> tuple[Any, list[int]]:
    """Return a shallow copy that takes category codes, and the column order that it expects."""
    coded = copy.copy(model)
    coded._preprocessor = None
    if model.is_categorical_ is None:
        return coded, list(range(model.n_features_in_))
    return coded, np.argsort(~model.is_categorical_, kind="stable").tolist()


def _move_to_midpoints(thresholds: Floats, values: Floats) -> Floats:
    """Return thresholds that split `values` in the same way, but lie between them."""
    distinct = np.append(np.unique(values[np.isfinite(values)]), np.inf)
    following = distinct[
        np.minimum(np.searchsorted(distinct, thresholds, "right"), len(distinct) - 1)
    ]
    midpoints = thresholds / 2 + following / 2
    return np.where(midpoints < following, midpoints, thresholds)
