"""The adapter of an Explainable Boosting Machine, whose outer bags are its replicas."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import skops.io
from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor
from sklearn.base import clone
from typing_extensions import override

from triad_mlflow.core.arrays import Floats, Ints, sum_by_feature
from triad_mlflow.core.histogram import Histogram
from triad_mlflow.core.links import to_output, to_score
from triad_mlflow.core.runtime import get_thread_count
from triad_mlflow.core.sweeps import Probes, Sweeper, create_shape_sweeper
from triad_mlflow.core.terms import Shape, TableLookup
from triad_mlflow.core.validation import validate_replica_count
from triad_mlflow.data.columns import Column, get_distinct_values, infer_column
from triad_mlflow.data.levels import Level, Levels
from triad_mlflow.data.schema import Schema, as_label
from triad_mlflow.data.target import Target, encode_weights, get_distinct_labels, order_classes
from triad_mlflow.models.adapters.base import (
    RefitSpec,
    Sample,
    StandaloneAdapter,
    TrainingTraits,
    from_shape_arrays,
    get_scalar_params,
    to_shape_arrays,
)
from triad_mlflow.models.adapters.ebm_tables import EBMTables, get_holdout_fraction
from triad_mlflow.models.contracts import (
    ContributionProvider,
    ModelMetadata,
    NamedArrays,
    ReplicaInfo,
    SerializedModel,
)
from triad_mlflow.models.reference import (
    ReferenceMatch,
    has_marker,
    select_model_columns,
    validate_markers,
    validate_predictions,
)
from triad_mlflow.models.replicas import BaggedFit
from triad_mlflow.models.skops_serialization import dump_reproducibly
from triad_mlflow.models.split_counts import SplitCounts
from triad_mlflow.models.table import Layout, Native, Table, get_column
from triad_mlflow.models.training import DEFAULT_REPLICA_COUNT, Reference, TrainingSpec

_EBM_TYPES = (ExplainableBoostingClassifier, ExplainableBoostingRegressor)
_MODEL_FILE = "model.skops"
# With these objectives, training ends by moving the intercept until the mean residual is 0.
_MEAN_MATCHING_OBJECTIVES = ("log_loss", "rmse", "poisson_deviance")
# By LightGBM's names, so that --objective means the same for every kind of model.
_OBJECTIVES = {
    "regression": "rmse",
    "poisson": "poisson_deviance",
    "gamma": "gamma_deviance",
    "tweedie": "tweedie_deviance",
}


class _ShapeProvider(ContributionProvider):
    """Looks up contributions in term tables."""

    def __init__(self, intercept: float, shapes: Sequence[Shape]) -> None:
        self.intercept = intercept
        self._shapes = shapes
        self._lookup = TableLookup(shapes)

    @override
    def compute_by_column(self, table: Table) -> Floats:
        return self._look_up_columns(table, np.zeros(table.matrix.shape, bool))

    @override
    def compute_by_feature(self, table: Table, feature_indices: Ints, x: Floats) -> Floats:
        # A pair term goes to the feature that is missing, even if a step imputed it.
        is_missing = np.isnan(x)[feature_indices] & (feature_indices >= 0)[:, None]
        by_column = self._look_up_columns(table, is_missing)
        return sum_by_feature(by_column, np.ones(len(feature_indices)), feature_indices, len(x))

    @override
    def is_additive(self, feature_indices: Ints) -> bool:
        return all(len(set(feature_indices[list(shape.features)])) == 1 for shape in self._shapes)

    @override
    def create_sweeper(self, probes: Probes, table: Table, feature_indices: Ints) -> Sweeper:
        sweeper = create_shape_sweeper(self._shapes, probes, table.matrix, feature_indices)
        return lambda rows, row_indices, features: sweeper(rows.matrix, row_indices, features)

    @override
    def to_arrays(self) -> NamedArrays:
        return {**to_shape_arrays(self._shapes), "intercept": np.array(self.intercept)}

    def _look_up_columns(self, table: Table, is_missing: Any) -> Floats:
        matrix = np.array(table.matrix, order="C")
        flags = is_missing.astype(np.uint8)
        return self._lookup.look_up_features(matrix, np.ones(matrix.shape), flags, True)[0]


class EBMAdapter(StandaloneAdapter):
    """Holds a copy of the EBM that has no subclass and no callback, and so no custom code."""

    library = "interpret"
    packages = ("interpret", "sklearn", "skops")
    suffix = "skops"
    has_trees = False
    description = "Explainable Boosting Machine"

    def __init__(self, model: Any) -> None:
        _validate_supported(model)
        ebm = next(base for base in _EBM_TYPES if isinstance(model, base))()
        attributes = {name: value for name, value in vars(model).items() if name != "callback"}
        vars(ebm).update(copy.deepcopy(attributes))
        self._ebm = ebm
        # Read from the original, since the copy has defaults for the parameters that a merge drops.
        self._variance_problem = _find_variance_problem(model)
        self._tables = _create_tables(ebm)
        self._coded_ebm = _rename_levels_to_codes(ebm)
        self.link = ebm.link_
        self.is_classifier = ebm.link_ == "logit"
        self.column_count = len(ebm.bins_)
        self.margin_scale = 1.0 if self.is_classifier else None
        self.traits = TrainingTraits(
            is_sensitive_to_duplicates=True,  # It stops early on a split of its rows.
            can_hide_offset=True,
            matches_label_mean=ebm.objective in _MEAN_MATCHING_OBJECTIVES,
        )

    @override
    def get_levels(self, native: Native) -> Mapping[int, Sequence[Level]]:
        # The EBM records its categories as text, whatever their type in the rows.
        levels: dict[int, list[Level]] = {}
        for index, column in enumerate(self._tables.schema.columns):
            if column.levels is not None:
                levels[index] = list(column.levels.values)
                for value in get_distinct_values(get_column(native, index)):
                    position = None if isinstance(value, str) else column.levels.find_index(value)
                    if position is not None:
                        levels[index][position] = value
            elif self._ebm.feature_types_in_[index] != "continuous":
                levels[index] = []  # No term uses it.
        return levels

    @override
    def compute_score(self, table: Table) -> Floats:
        X = table.matrix.T
        if not len(X):
            return np.empty(0)
        if self.is_classifier:
            return np.asarray(self._coded_ebm.decision_function(X))
        return to_score(self.link, self._coded_ebm.predict(X))

    @override
    def create_provider(self, layout: Layout) -> ContributionProvider:
        return _ShapeProvider(*self._tables.get_shapes())

    @override
    def create_refit_spec(self, sample: Sample, spec: TrainingSpec) -> RefitSpec:
        return RefitSpec(self._fit_provider, get_scalar_params(self._ebm))

    @override
    def get_builtin_replicas(self, spec: TrainingSpec) -> ReplicaInfo | None:
        ebm = self._ebm
        if _find_variance_problem(ebm):
            return None
        count = len(ebm.bag_weights_)
        config: dict[str, Any] = {"replicas": "outer bags", "n_bags": count}
        providers: list[ContributionProvider] = []
        if self.is_standalone:
            config["params"] = get_scalar_params(ebm)
            config |= {"seed": ebm.random_state} if spec.origin == "fitted" else {}
        else:
            intercepts = np.ravel(ebm.bagged_intercept_).tolist()
            providers += map(_ShapeProvider, intercepts, self._tables.get_adjusted_bags())
        return ReplicaInfo(count, config, self._tables.variance_scale, providers=providers)

    @override
    def count_splits(self, sample: Sample) -> SplitCounts:
        return self._tables.count_splits(sample.table.matrix, sample.weights)

    @override
    def to_bytes(self) -> bytes:
        return dump_reproducibly(self._ebm)

    @classmethod
    @override
    def from_bytes(cls, content: bytes) -> Self:
        return cls(skops.io.loads(content, trusted=list(_EBM_TYPES)))

    @override
    def load_provider(self, arrays: NamedArrays) -> ContributionProvider:
        return _ShapeProvider(float(arrays["intercept"]), from_shape_arrays(arrays))

    @override
    def bind_inputs(self, source: Any, spec: TrainingSpec) -> pd.DataFrame:
        ebm = self._ebm
        if problem := self._variance_problem:
            raise ValueError(f"This EBM has no usable variance, so D would be 0: {problem}.")
        validate_replica_count(len(ebm.bag_weights_))
        if spec.replicas:
            raise ValueError("An EBM's replicas are its own outer bags. Omit bag_boosters.")
        names = list(ebm.feature_names_in_)
        frame = None
        if spec.X is not None:
            has_names = names != [f"feature_{index:04}" for index in range(len(names))]
            frame = select_model_columns(spec.X, names, has_names)
        schema = Schema(tuple(self._infer_column(index, frame) for index in range(len(names))))
        self._bind_schema(schema.with_missing_markers(spec.missing_markers).with_units(spec.units))
        validate_markers(self.schema, ebm.feature_bounds_, frame)
        self._validate_every_bin(source)
        return pd.DataFrame() if frame is None else frame

    @override
    def restore_input_dtypes(self, frame: pd.DataFrame, x: Floats, spec: TrainingSpec) -> Native:
        X = self.schema.decode_rows(x)
        for index, column in enumerate(self.schema.columns):
            values = frame.iloc[:, index]
            is_readable = column.levels is not None or values.dtype.kind in "fiub"
            has_user_dtype = spec.origin != "file" and not isinstance(values.dtype, pd.ArrowDtype)
            if is_readable and has_user_dtype and not has_marker(column, values):
                X[column.label] = values.reset_index(drop=True)
        return X.set_axis(self._ebm.feature_names_in_, axis=1)

    @override
    def match_reference(self, reference: Reference, spec: TrainingSpec) -> ReferenceMatch:
        counts = self._tables.count_splits(reference.x, reference.weights)
        match = counts.match_reference(self.schema.names)
        if self._tables.has_same_distinct_values(reference.x):  # Even without the sample weights.
            return ReferenceMatch(True, len(reference.rows), has_training_weights=match.is_verified)
        return match

    @override
    def build_histograms(self) -> list[Histogram]:
        return self._tables.build_histograms()

    @override
    def serialize_with_replicas(self, replicas: Sequence[ContributionProvider]) -> SerializedModel:
        return SerializedModel({_MODEL_FILE: self.to_bytes()}, {}, self.packages)

    @classmethod
    @override
    def deserialize_with_replicas(
        cls, serialized: SerializedModel, metadata: ModelMetadata
    ) -> tuple[Self, ReplicaInfo]:
        adapter = cls.from_bytes(serialized.files[_MODEL_FILE])
        adapter._bind_schema(metadata.features.inputs)
        count = len(adapter._ebm.bag_weights_)
        return adapter, ReplicaInfo(count, metadata.training_config, adapter._tables.variance_scale)

    def _bind_schema(self, schema: Schema) -> None:
        self.schema = schema
        self.builtin_tables = self._tables = EBMTables(self._ebm, schema)
        self.distinct_value_counts = self._ebm.unique_val_counts_.tolist()

    def _infer_column(self, index: int, frame: pd.DataFrame | None) -> Column:
        ebm = self._ebm
        label = as_label((ebm.feature_names_in_ if frame is None else frame.columns)[index])
        if ebm.feature_types_in_[index] == "continuous":
            return Column(label)
        if ebm.bins_[index]:
            return Column(label, Levels(ebm.bins_[index][0]))
        if frame is None:
            raise ValueError(
                f"The EBM has no term for {label!r}, so it does not record its categories. Pass "
                "its training rows as X_ref."
            )
        return infer_column(label, frame.iloc[:, index].astype("category"))

    def _validate_every_bin(self, source: Any) -> None:
        """Compare with the user's own EBM, given real category values, on a value of every bin."""
        probes = []
        for index, column in enumerate(self.schema.columns):
            values = np.append([np.nan, 0], self._tables.get_marginal(index)[0])
            probes.append(values if column.levels is None else values[:-1])
        x = np.array([np.resize(values, max(map(len, probes))) for values in probes])
        output = to_output(self.link, self.compute_score(Table(self.layout, None, x)))
        X = self.schema.decode_rows(x).set_axis(self._ebm.feature_names_in_, axis=1)
        validate_predictions(output, source, X)

    def _fit_provider(self, sample: Sample, seed: int) -> ContributionProvider:
        layout = sample.table.layout
        columns = range(layout.column_count)
        ebm = clone(self._ebm).set_params(
            feature_types=["nominal" if j in layout.levels else "continuous" for j in columns],
            feature_names=self._ebm.feature_names_in_
            if len(columns) == self.column_count
            else None,
            random_state=max(seed, 0),
        )
        ebm.fit(layout.to_code_array(sample.table.matrix), sample.y, sample_weight=sample.weights)
        for (
            index,
            levels,
        ) in layout.levels.items():  # One entry per code, in the order of the codes.
            keys = list(map(str, range(len(levels))))
            ebm.bins_[index] = [
                {key: bins.get(key, -1) for key in keys} for bins in ebm.bins_[index]
            ]
        return _ShapeProvider(*_create_tables(ebm).get_shapes())


def fit_ebm(
    X: Any,
    y: Any,
    *,
    n_bags: int = DEFAULT_REPLICA_COUNT,
    seed: int = 0,
    sample_weight: Any = None,
    pos_label: Any = None,
    objective: str | None = None,
    **ebm_params: Any,
) -> BaggedFit:
    """Fit an EBM with `n_bags` outer bags. The arguments are as in `fit_lgbm`."""
    validate_replica_count(n_bags)
    schema = Schema.from_frame(X)
    frame = schema.decode_rows(schema.encode_rows(X))
    weights = encode_weights(sample_weight, len(X))
    classes = None
    if objective is None:
        classes = order_classes(get_distinct_labels(y, len(X)), pos_label)
        ebm = ExplainableBoostingClassifier()
    else:
        ebm = ExplainableBoostingRegressor(objective=_OBJECTIVES.get(objective, objective))
    types = ["continuous" if column.levels is None else "nominal" for column in schema.columns]
    ebm.set_params(
        feature_types=types, outer_bags=n_bags, random_state=seed, n_jobs=get_thread_count()
    )
    ebm.set_params(**ebm_params)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Missing values detected")  # About its own plots.
        warnings.filterwarnings("ignore", "All-NaN slice")
        ebm.fit(frame, Target("identity", classes).encode_labels(y, len(X)), sample_weight=weights)
    if classes is not None:
        # It was fitted on 0 and 1, because an EBM sorts the labels and makes the last one positive.
        ebm.classes_ = np.array(classes)
    return BaggedFit(ebm, [], TrainingSpec(frame, y, weights, pos_label=pos_label, origin="fitted"))


def _validate_supported(model: Any) -> None:
    if not isinstance(model, _EBM_TYPES):
        raise ValueError(
            f"Cannot explain a {type(model).__name__}: a differentially private EBM has no usable "
            "variance, and interpret's other models have no term tables. Use "
            "ExplainableBoostingClassifier or ExplainableBoostingRegressor."
        )
    if model.link_ not in ("logit", "log", "identity"):
        raise ValueError(
            f"The EBM's link is {model.link_!r}. Multiclass and one-class models are not "
            "supported; train a binary model for the adverse class."
        )


def _find_variance_problem(ebm: Any) -> str | None:
    """Return why the outer bags cannot serve as replicas, with the fix, or None if they can."""
    deviations = getattr(ebm, "standard_deviations_", None)
    if not hasattr(ebm, "validation_size"):
        return "merge_ebms drops validation_size. Train with more outer_bags"
    if deviations is None or any(table is None for table in deviations):
        return "monotonize or another edit dropped its deviations. Train with monotone_constraints"
    if len(getattr(ebm, "bag_weights_", ())) < 2:
        return "it has one outer bag. Train with outer_bags=14"
    if get_holdout_fraction(ebm) < 1e-9:
        return "no bag leaves rows out, as with validation_size=0. Train with validation_size=0.15"
    return None


def _create_tables(ebm: Any) -> EBMTables:
    """Return the tables of an EBM whose columns are known only by position."""
    columns = (
        Column(index, Levels(bins[0]) if bins and isinstance(bins[0], dict) else None)
        for index, bins in enumerate(ebm.bins_)
    )
    return EBMTables(ebm, Schema(tuple(columns)))


def _rename_levels_to_codes(ebm: Any) -> Any:
    """Return a shallow copy of `ebm` that scores the encoded matrix."""
    coded = copy.copy(ebm)
    coded.bins_ = [
        [
            {str(code): bins[level] for code, level in enumerate(resolutions[0]) if level in bins}
            if isinstance(bins, dict)
            else bins
            for bins in resolutions
        ]
        for resolutions in ebm.bins_
    ]
    return coded
