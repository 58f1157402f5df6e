"""The adapter of a LightGBM Booster and of its scikit-learn wrappers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self, cast

import lightgbm as lgb
import numpy as np
import pandas as pd
from sklearn.utils.class_weight import compute_sample_weight
from typing_extensions import override

from triad_mlflow.core.arrays import Floats, Ints
from triad_mlflow.core.links import to_output
from triad_mlflow.core.trees import ZERO_IS_MISSING, Forest
from triad_mlflow.data.levels import Level, Levels
from triad_mlflow.data.schema import Schema
from triad_mlflow.data.target import get_distinct_labels
from triad_mlflow.models.adapters.base import RefitSpec, Sample, StandaloneAdapter, TrainingTraits
from triad_mlflow.models.adapters.forests import ForestProvider, get_identity_codes
from triad_mlflow.models.adapters.lightgbm_schema import (
    infer_lightgbm_schema,
    restore_lightgbm_dtypes,
    select_lightgbm_columns,
)
from triad_mlflow.models.adapters.lightgbm_text import ModelText, get_default_names
from triad_mlflow.models.adapters.lightgbm_training import (
    LightGBMTrainer,
    create_additive_constraints,
    create_refit_error,
    get_refit_params,
    is_training_deterministic,
    scale_row_count_params,
)
from triad_mlflow.models.adapters.lightgbm_validation import (
    BoosterValidator,
    validate_no_init_score,
)
from triad_mlflow.models.contracts import (
    ContributionProvider,
    Mode,
    ModelMetadata,
    NamedArrays,
    ReplicaInfo,
    SerializedModel,
)
from triad_mlflow.models.reference import (
    ReferenceMatch,
    sample_row_indices,
    validate_markers,
    validate_predictions,
)
from triad_mlflow.models.refit_validation import FIRST_TREE_COUNT, has_same_first_trees
from triad_mlflow.models.split_counts import SplitCounts
from triad_mlflow.models.table import Layout, Native, Table, take_rows
from triad_mlflow.models.training import Reference, TrainingSpec

# Up to this size, one thread scores. OpenMP's threads would keep spinning on the kernel's cores.
_MAX_SINGLE_THREAD_ROWS = 64
_REPLICA_CHECK_ROW_COUNT = 2000


class _BoosterProvider(ForestProvider):
    """Parses a booster's trees on first use, since exact mode seldom needs the replicas'."""

    def __init__(
        self, text: ModelText, get_level_codes: Callable[[], Mapping[int, Floats]]
    ) -> None:
        self.text = text
        self._get_level_codes = get_level_codes

    @cached_property
    def forest(self) -> Forest:  # type: ignore[override]
        return self.text.to_forest(self._get_level_codes())


class LightGBMAdapter(StandaloneAdapter):
    """Holds the booster as text, so that further training of the user's model changes nothing."""

    library = "lightgbm"
    packages = ("lightgbm",)
    suffix = "txt"
    description = "LightGBM"

    _pandas_columns: list[int]  # If standalone: the columns that were `category` in training.

    def __init__(self, model: Any) -> None:
        self._text = model if isinstance(model, ModelText) else ModelText.from_model(model)
        self._booster = lgb.Booster(model_str=self._text.text)
        self.link = self._text.get_link()
        self.column_count = len(self._text.feature_names)
        self.is_classifier = isinstance(model, lgb.LGBMClassifier)
        self._class_weight = model.class_weight if self.is_classifier else None
        self._classes = model.classes_ if self.is_classifier else None
        self.margin_scale = self._text.score_scale if hasattr(model, "decision_function") else None
        self.missing_value = 0.0 if self._booster.params.get("zero_as_missing") else None
        self.traits = TrainingTraits(
            can_weight_duplicates=True,
            uses_openmp=True,
            predicts_quantile=self._text.objective == "quantile",
        )

    @override
    def get_levels(self, native: Native) -> Mapping[int, Sequence[Level]]:
        text = self._text
        dtypes = native.dtypes if isinstance(native, pd.DataFrame) else ()
        typed = [index for index, dtype in enumerate(dtypes) if dtype == "category"]
        if len(typed) != len(text.pandas_categories):
            raise ValueError(
                f"LightGBM was given {len(text.pandas_categories)} `category` columns in training, "
                f"and these rows give it {len(typed)}. Pass the rows with the dtypes that it was "
                "trained on; on the command line, name those columns with --categorical."
            )
        coded = {j: range(max(codes, default=0) + 1) for j, codes in text.category_codes.items()}
        return coded | dict(zip(typed, text.pandas_categories, strict=True))

    @override
    def compute_score(self, table: Table) -> Floats:
        X = self._to_library_input(table)
        if not X.shape[0]:
            return np.empty(0)
        options: dict[str, Any] = (
            {"num_threads": 1} if X.shape[0] <= _MAX_SINGLE_THREAD_ROWS else {}
        )
        raw_score = self._booster.predict(X, raw_score=True, **options)
        return np.asarray(raw_score, np.float64) * self._text.score_scale

    @override
    def create_provider(self, layout: Layout) -> _BoosterProvider:
        return self._deployed if self.is_standalone else self._wrap_text(self._text, layout)

    @override
    def create_refit_spec(self, sample: Sample, spec: TrainingSpec) -> RefitSpec:
        layout = sample.table.layout
        validator = self._create_validator(layout)
        if self.is_standalone and self.get_training_weights(sample) is None:
            validator.validate_equal_hessians()
        params = get_refit_params(self._booster.params, self._text)
        is_additive = validator.forest.is_additive
        if is_additive and self.is_standalone:
            params |= create_additive_constraints(layout.column_count)

        def fit_provider(rows: Sample, seed: int) -> ContributionProvider:
            booster = self._create_trainer(params, rows, is_additive).fit_booster(max(seed, 0))
            return self._wrap_text(ModelText.from_model(booster), rows.table.layout)

        def validate_first_trees() -> None:
            first_params = params | {"num_iterations": FIRST_TREE_COUNT}
            trainer = self._create_trainer(first_params, sample, is_additive)
            for dtype in (np.float64, np.float32):  # Training may have been given either.
                with np.errstate(over="ignore"):
                    booster = replace(trainer, X=trainer.X.astype(dtype)).fit_booster(0)
                refit = self._wrap_text(ModelText.from_model(booster), layout).forest
                if has_same_first_trees(validator.forest, refit, sample.table.matrix, sample.y):
                    return
            raise create_refit_error(
                "they do not grow its first trees, as after init_model or with other weights"
            )

        refit_spec = RefitSpec(fit_provider, params)
        if is_training_deterministic(params):
            refit_spec = replace(refit_spec, validate_first_trees=validate_first_trees)
        if self.is_standalone:
            trainer = self._create_trainer(params, sample, is_additive)
            refit_spec = replace(refit_spec, prepare_fit=partial(self._prepare_fit, trainer))
        return refit_spec

    @override
    def get_training_weights(self, sample: Sample) -> Floats | None:
        return self._apply_class_weights(sample.y, sample.weights)

    @override
    def count_splits(self, sample: Sample) -> SplitCounts:
        is_weighted = self.get_training_weights(sample) is not None
        validator = self._create_validator(sample.table.layout)
        return validator.count_splits(sample.table.matrix, sample.y, is_weighted)

    @override
    def validate_initial_score(self, training_sample: Sample | None) -> None:
        y = training_sample.y if training_sample else None
        weights = self.get_training_weights(training_sample) if training_sample else None
        validate_no_init_score(self._text, self._booster.params, y, weights)

    @override
    def to_bytes(self) -> bytes:
        return self._text.text.encode()

    @classmethod
    @override
    def from_bytes(cls, content: bytes) -> Self:
        return cls(ModelText(content.decode()))

    @override
    def load_provider(self, arrays: NamedArrays) -> ContributionProvider:
        return ForestProvider.from_arrays(arrays)

    @override
    def describe_model(self, mode: Mode) -> str:
        is_additive = mode == "exact" or self._deployed.forest.is_additive
        return "Additive LightGBM" if is_additive else "LightGBM"

    @override
    def bind_inputs(self, source: Any, spec: TrainingSpec) -> pd.DataFrame:
        if spec.X is None or (spec.replicas is None and spec.y is None):
            raise ValueError(
                "A bare LightGBM model needs X_ref, its training rows, and either y_ref, its "
                "training labels, or bag_boosters."
            )
        texts = [self._text, *map(self._read_replica, spec.replicas or ())]
        frame = select_lightgbm_columns(self._text, spec.X)
        self._bind_schema(*infer_lightgbm_schema(texts, frame, spec))
        validate_markers(self.schema, self._text.ranges, frame)
        # With cross_entropy the labels may be fractions instead of classes.
        may_fit_fractions = self._text.objective == "cross_entropy" and spec.y is not None
        fits_fractions = may_fit_fractions and len(get_distinct_labels(spec.y, len(frame))) > 2
        self.is_classifier = self.link == "logit" and not fits_fractions
        return frame

    @override
    def restore_input_dtypes(self, frame: pd.DataFrame, x: Floats, spec: TrainingSpec) -> Native:
        return restore_lightgbm_dtypes(self.schema, self._pandas_columns, frame, x, spec.X)

    @override
    def match_reference(self, reference: Reference, spec: TrainingSpec) -> ReferenceMatch:
        is_weighted = self._apply_class_weights(reference.y, reference.weights) is not None
        validator = self._create_validator(self.layout)
        return validator.match_reference(self.schema, reference.x, reference.y, is_weighted, spec)

    @override
    def get_missing_codes(self) -> Mapping[int, Collection[float]]:
        if self.missing_value is not None:
            indices = set(range(self.column_count)) - set(self.layout.levels)
        else:
            splits = self._deployed.forest.splits
            indices = set(splits["feature"][splits["rule"] == ZERO_IS_MISSING].tolist())
        return dict.fromkeys(indices, (0.0,))

    @override
    def load_replica(self, model: Any) -> ContributionProvider:
        return self._wrap_text(ModelText.from_model(model), self.layout)

    @override
    def validate_replicas(
        self,
        providers: Sequence[ContributionProvider],
        reference: Reference,
        frame: pd.DataFrame,
        spec: TrainingSpec,
    ) -> None:
        boosters = _as_booster_providers(providers)
        if spec.replicas is None:
            refits = [booster.forest for booster in boosters]
            self._create_validator(self.layout).validate_first_tree_sizes(refits)
            return
        indices = sample_row_indices(len(frame), _REPLICA_CHECK_ROW_COUNT)
        X = take_rows(self.restore_input_dtypes(frame, reference.x, spec), indices)
        x = np.ascontiguousarray(reference.x[:, indices])
        y = None if reference.y is None else reference.y[indices]
        for number, (model, booster) in enumerate(zip(spec.replicas, boosters, strict=True), 1):
            forest = booster.forest
            score = forest.score_trees(np.arange(forest.n_trees), forest.round_to_zero(x))
            replica = LightGBMAdapter(model)
            is_weighted = replica._apply_class_weights(reference.y, reference.weights) is not None
            try:
                validate_predictions(to_output(self.link, score), model, X)
                validator = BoosterValidator(booster.text, forest, replica._booster.params)
                validator.validate_resample(self.schema, x, y, is_weighted)
            except ValueError as error:
                raise ValueError(
                    f"Replica {number} does not belong to this model. {error}"
                ) from None

    @override
    def serialize_with_replicas(self, replicas: Sequence[ContributionProvider]) -> SerializedModel:
        boosters = [self._deployed, *_as_booster_providers(replicas)]
        files = {
            _get_file_name(i): booster.text.text.encode() for i, booster in enumerate(boosters)
        }
        return SerializedModel(files, {"pandas_columns": self._pandas_columns}, self.packages)

    @classmethod
    @override
    def deserialize_with_replicas(
        cls, serialized: SerializedModel, metadata: ModelMetadata
    ) -> tuple[Self, ReplicaInfo]:
        contents = [serialized.files[_get_file_name(i)] for i in range(len(serialized.files))]
        adapter = cls.from_bytes(contents[0])
        adapter._bind_schema(metadata.features.inputs, list(serialized.details["pandas_columns"]))
        adapter.is_classifier = metadata.target.classes is not None
        texts = [ModelText(content.decode()) for content in contents[1:]]
        providers = [adapter._wrap_text(text, adapter.layout) for text in texts]
        return adapter, ReplicaInfo(len(providers), metadata.training_config, providers=providers)

    def _bind_schema(self, schema: Schema, pandas_columns: list[int]) -> None:
        self._pandas_columns = pandas_columns
        columns = (
            replace(column, is_integer_coded=column.levels is not None and j not in pandas_columns)
            for j, column in enumerate(schema.columns)
        )
        self.schema = Schema(tuple(columns))

    @cached_property
    def _deployed(self) -> _BoosterProvider:
        return self._wrap_text(self._text, self.layout)

    @cached_property
    def _level_codes(self) -> dict[int, Floats]:
        return self._get_level_codes(self._text)

    def _wrap_text(self, text: ModelText, layout: Layout) -> _BoosterProvider:
        if self.is_standalone:
            return _BoosterProvider(text, partial(self._get_level_codes, text))
        return _BoosterProvider(text, partial(get_identity_codes, layout))

    def _get_level_codes(self, text: ModelText) -> dict[int, Floats]:
        """Return a booster's own code of each level of the schema. A resample may lack some."""
        categories = dict(zip(self._pandas_columns, text.pandas_categories, strict=True))
        codes = {}
        for index, levels in self.layout.levels.items():
            known: Sequence[Any] = levels
            if index in categories:
                known = list(map(Levels(categories[index]).find_index, levels))
            codes[index] = np.array([*known, None], np.float64)
        return codes

    def _to_library_input(self, table: Table) -> Native:
        if not self.is_standalone:
            return table.to_library_input()
        x = table.matrix.copy() if self._level_codes else table.matrix
        for index, codes in self._level_codes.items():
            x[index] = codes[np.fmin(x[index], len(codes) - 1).astype(np.int64)]
        return x.T

    def _create_validator(self, layout: Layout) -> BoosterValidator:
        return BoosterValidator(
            self._text, self.create_provider(layout).forest, self._booster.params
        )

    def _create_trainer(
        self, params: dict[str, Any], sample: Sample, is_additive: bool
    ) -> LightGBMTrainer:
        layout = sample.table.layout
        text = self._text
        if sample.duplicate_counts is not None:
            params = scale_row_count_params(params, sample.duplicate_counts)
        if is_additive:  # Refitted steps may produce another number of columns.
            params = params | create_additive_constraints(layout.column_count)
        declared = text.categorical_indices
        has_same_columns = layout.column_count == self.column_count
        return LightGBMTrainer(
            params,
            self._to_library_input(sample.table),
            sample.y,
            sample.weight_duplicates(self.get_training_weights(sample)),
            [index for index in layout.levels if index in declared or not has_same_columns],
            text.pandas_categories if self.is_standalone else [],
            text.feature_names if self.is_standalone else get_default_names(layout.column_count),
        )

    def _prepare_fit(
        self, trainer: LightGBMTrainer, row_indices: Ints, seed: int
    ) -> Callable[[], ContributionProvider]:
        job = trainer.prepare_fit(row_indices, max(seed, 0))
        return lambda: self.load_replica(job())

    def _apply_class_weights(self, y: Floats | None, weights: Floats | None) -> Floats | None:
        """Return `weights` times the class weights, which only a scikit-learn wrapper records."""
        if self._class_weight is None or self._classes is None or y is None:
            return weights
        by_class = compute_sample_weight(self._class_weight, self._classes[y.astype(np.int64)])
        return np.asarray(by_class if weights is None else by_class * weights)

    def _read_replica(self, model: Any) -> ModelText:
        """Return a supplied replica's text, or raise ValueError if it is another kind of model."""
        text = ModelText.from_model(model)
        text.get_link()
        deployed = self._text
        for name, actual, expected in [
            ("objective", text.objective, deployed.objective),
            ("features", text.feature_names, deployed.feature_names),
            (
                "number of category columns",
                len(text.pandas_categories),
                len(deployed.pandas_categories),
            ),
        ]:
            if actual != expected:
                raise ValueError(
                    f"A replica differs from the model in its {name}: {actual}, expected "
                    f"{expected}. Fit replicas with the model's own training configuration and "
                    "columns, or pass y_ref instead."
                )
        return text


def _as_booster_providers(providers: Sequence[ContributionProvider]) -> Sequence[_BoosterProvider]:
    return cast("Sequence[_BoosterProvider]", providers)


def _get_file_name(index: int) -> str:
    return f"replica_{index}.txt" if index else "model.txt"
