"""The adapter of an XGBoost Booster and of its scikit-learn wrappers."""

import json
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import pandas as pd
import treelite
import xgboost as xgb
from typing_extensions import override

from triad_mlflow.core.arrays import Floats
from triad_mlflow.data.levels import Level
from triad_mlflow.models.adapters.base import (
    MULTI_OUTPUT_MESSAGE,
    MULTICLASS_MESSAGE,
    EstimatorAdapter,
    RefitSpec,
    Sample,
    TrainingTraits,
    get_link,
)
from triad_mlflow.models.adapters.forests import ForestProvider, from_treelite, get_identity_codes
from triad_mlflow.models.adapters.xgboost_covers import (
    LINKS,
    MISSING_ATTRIBUTE,
    CoverComparison,
    get_objective_params,
    get_tree_booster,
    has_dropped_trees,
    infer_missing_value,
)
from triad_mlflow.models.adapters.xgboost_params import recover_params
from triad_mlflow.models.contracts import NamedArrays
from triad_mlflow.models.refit_validation import (
    FIRST_TREE_COUNT,
    OFFSET_MESSAGE,
    has_same_first_trees,
)
from triad_mlflow.models.split_counts import SplitCounts
from triad_mlflow.models.table import Layout, Native, Table, get_column
from triad_mlflow.models.training import TrainingSpec

# Up to this size, one thread scores. OpenMP's threads would keep spinning on the kernel's cores.
_MAX_SINGLE_THREAD_ROWS = 256


class XGBoostAdapter(EstimatorAdapter):
    """Holds a copy of the rounds that the model serves."""

    library = "xgboost"
    packages = ("xgboost", "treelite")
    suffix = "ubj"
    is_float32 = True
    sparse_fill_value = np.nan
    loses_missing_value = True
    description = "XGBoost"
    traits = TrainingTraits(can_weight_duplicates=True, uses_openmp=True, can_hide_offset=True)

    def __init__(self, model: Any) -> None:
        booster = model.get_booster() if isinstance(model, xgb.XGBModel) else model
        self._config = json.loads(booster.save_config())["learner"]
        _validate_supported(self._config)
        # A wrapper serves the rounds up to its best one, and a Booster serves all of them.
        best_round = None if booster is model else booster.attr("best_iteration")
        served = booster if best_round is None else booster[: int(best_round) + 1]
        self._booster = xgb.Booster(model_file=served.save_raw("ubj"))
        recorded = booster.attr(MISSING_ATTRIBUTE)
        missing = float(getattr(model, "missing", np.nan))
        self._is_missing_value_known = recorded is not None or not np.isnan(missing)
        self._set_missing_value(float(recorded) if recorded and np.isnan(missing) else missing)
        self.link = get_link(self._config["objective"]["name"], LINKS)
        self.is_classifier = self._config["objective"]["name"] == "binary:logistic"
        self.feature_names = list(booster.feature_names or ()) or None
        self.column_count = booster.num_features()

    @property
    @override
    def recorded_levels(self) -> Mapping[int, Sequence[Level] | None]:
        types = self._booster.feature_types or ()
        if "c" not in types:
            return {}
        stored = self._booster.get_categories(export_to_arrow=True).to_arrow()
        levels = {
            j: values.to_pylist() for j, (_, values) in enumerate(stored) if values is not None
        }
        return {j: levels.get(j) for j, feature_type in enumerate(types) if feature_type == "c"}

    @override
    def get_levels(self, native: Native) -> Mapping[int, Sequence[Level]]:
        levels: dict[int, Sequence[Level]] = {}
        for index, recorded in self.recorded_levels.items():
            values = get_column(native, index)
            if recorded is not None:
                levels[index] = recorded
            elif isinstance(values.dtype, pd.CategoricalDtype):
                levels[index] = values.cat.categories.tolist()
            else:
                levels[index] = range(int(np.nanmax(np.append(values, 0))) + 1)
        return levels

    @override
    def as_predictor(self, model: Any) -> Any:
        missing = self._missing
        if isinstance(model, xgb.XGBModel):
            predictor = copy(model)
            predictor.missing = missing
            return predictor
        return SimpleNamespace(
            predict=lambda X: model.predict(
                xgb.DMatrix(X, missing=missing, enable_categorical=True)
            )
        )

    @override
    def compute_score(self, table: Table) -> Floats:
        X = table.to_library_input()
        booster = self._single_threaded if X.shape[0] <= _MAX_SINGLE_THREAD_ROWS else self._booster
        margin = booster.inplace_predict(
            X, predict_type="margin", missing=self._missing, validate_features=False
        )
        return np.asarray(margin, np.float64)

    @override
    def create_provider(self, layout: Layout) -> ForestProvider:
        return self._to_provider(self._booster, layout)

    @override
    def create_refit_spec(self, sample: Sample, spec: TrainingSpec) -> RefitSpec:
        deployed = self.create_provider(sample.table.layout)
        covers = self._compare_covers(deployed, sample)
        params, is_inferred = recover_params(self._config, _to_json(self._booster), spec, covers)
        round_count = self._booster.num_boosted_rounds()

        def validate_first_trees() -> None:
            refit = self._fit_provider(params, sample, 0, min(round_count, FIRST_TREE_COUNT))
            x = deployed.mask_missing_value(sample.table.matrix)
            if not has_same_first_trees(deployed.forest, refit.forest, x, sample.y):
                raise ValueError(
                    "Replicas cannot be refitted: XGBoost saves no training parameters, and those "
                    "inferred from its trees do not grow them again. Set the others, such as "
                    "colsample_bynode, with --param or Booster.set_param."
                )

        fractions = [
            float(params[name]) for name in params if name.startswith(("subsample", "colsample"))
        ]
        is_deterministic = not covers.has_dropout and min(fractions, default=1) == 1
        return RefitSpec(
            lambda rows, seed: self._fit_provider(params, rows, seed, round_count),
            params | {"num_boost_round": round_count},
            is_inferred,
            validate_first_trees if is_inferred and is_deterministic else None,
        )

    @override
    def get_training_weights(self, sample: Sample) -> Floats:
        positive_weight = float(get_objective_params(self._config).get("scale_pos_weight", 1))
        by_class = np.where(sample.y == 1, positive_weight, 1.0)
        return by_class if sample.weights is None else by_class * sample.weights

    @override
    def count_splits(self, sample: Sample) -> SplitCounts:
        covers = self._compare_covers(self.create_provider(sample.table.layout), sample)
        if covers.shows_offset:
            raise ValueError(OFFSET_MESSAGE)
        return covers.count_splits()

    @override
    def recover_missing_value(
        self, sample: Sample, candidates: Collection[float], spec: TrainingSpec
    ) -> bool:
        if "missing" in spec.params:
            missing = float(spec.params["missing"])
        elif self._is_missing_value_known:
            return False
        else:
            forest = self.create_provider(sample.table.layout).forest
            missing = infer_missing_value(
                lambda value: self._compare_covers(
                    ForestProvider(forest, value), sample
                ).count_splits(),
                candidates,
                self.feature_names or list(map(str, range(self.column_count))),
            )
        if np.isnan(missing) or missing == self.missing_value:
            return False
        self._set_missing_value(missing)
        return True

    @override
    def to_bytes(self) -> bytes:
        return bytes(self._booster.save_raw("ubj"))

    @classmethod
    @override
    def from_bytes(cls, content: bytes) -> Self:
        return cls(xgb.Booster(model_file=bytearray(content)))

    @override
    def load_provider(self, arrays: NamedArrays) -> ForestProvider:
        return ForestProvider.from_arrays(arrays, self.missing_value)

    def _set_missing_value(self, missing: float) -> None:
        self._missing = missing
        self.missing_value = None if np.isnan(missing) else missing
        self._booster.set_attr(**{MISSING_ATTRIBUTE: str(missing)})

    @cached_property
    def _single_threaded(self) -> xgb.Booster:
        return xgb.Booster({"nthread": 1}, model_file=self._booster.save_raw("ubj"))

    @cached_property
    def _has_dropout(self) -> bool:
        return has_dropped_trees(_to_json(self._booster))

    def _compare_covers(self, provider: ForestProvider, sample: Sample) -> CoverComparison:
        x = provider.mask_missing_value(sample.table.matrix)
        return CoverComparison(provider.forest, x, sample, self._config, self._has_dropout)

    def _fit_provider(
        self, params: dict[str, Any], sample: Sample, seed: int, round_count: int
    ) -> ForestProvider:
        layout = sample.table.layout
        data = xgb.DMatrix(
            sample.table.to_library_input(),
            sample.y,
            weight=sample.weight_duplicates(sample.weights),
            missing=self.missing_value,
            feature_types=["c" if j in layout.levels else "q" for j in range(layout.column_count)],
            enable_categorical=True,
        )
        booster = xgb.train(params | {"seed": max(seed, 0), "verbosity": 0}, data, round_count)
        return self._to_provider(booster, layout)

    def _to_provider(self, booster: xgb.Booster, layout: Layout) -> ForestProvider:
        content = _to_json(booster)
        get_tree_booster(content["learner"])["model"].pop(
            "cats", None
        )  # Treelite rejects this key.
        imported = treelite.frontend.from_xgboost_json(json.dumps(content))
        forest = from_treelite(imported, get_identity_codes(layout), is_float32=True)
        return ForestProvider(forest, self.missing_value)


def _to_json(booster: xgb.Booster) -> Any:
    return json.loads(booster.save_raw("json"))


def _validate_supported(config: Mapping[str, Any]) -> None:
    dimensions = config["learner_model_param"]
    if int(dimensions["num_class"]) > 1:
        raise ValueError(MULTICLASS_MESSAGE)
    if int(dimensions["num_target"]) > 1:
        raise ValueError(MULTI_OUTPUT_MESSAGE)
    if config["gradient_booster"]["name"] == "gblinear":
        raise ValueError("booster='gblinear' is not supported. Train a scikit-learn linear model.")
