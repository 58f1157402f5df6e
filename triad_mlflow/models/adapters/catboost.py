"""The adapter of a CatBoost model, with or without categorical features."""

import json
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Self

import catboost
import numpy as np
from typing_extensions import override

from triad_mlflow.core.arrays import Floats
from triad_mlflow.core.links import Link
from triad_mlflow.models.adapters.base import (
    MULTICLASS_MESSAGE,
    EstimatorAdapter,
    RefitSpec,
    Sample,
    TrainingTraits,
    get_link,
)
from triad_mlflow.models.adapters.catboost_trees import (
    AsymmetricProvider,
    SymmetricProvider,
    get_pool,
    save_to_bytes,
    to_coded_input,
)
from triad_mlflow.models.adapters.forests import ForestProvider
from triad_mlflow.models.contracts import ContributionProvider, NamedArrays
from triad_mlflow.models.split_counts import SplitCounts
from triad_mlflow.models.table import Layout, Table
from triad_mlflow.models.training import TrainingSpec

_LINKS: dict[str, Link] = {
    **dict.fromkeys(["Logloss", "CrossEntropy"], "logit"),
    **dict.fromkeys(["Poisson", "Tweedie"], "log"),
    **dict.fromkeys(["RMSE", "MAE", "Quantile", "Expectile", "Huber", "Lq", "MAPE"], "identity"),
}
# These describe one training run, its machine or its columns, and not the model.
_RUN_PARAMS = {
    "cat_features", "class_names", "classes_count", "custom_loss", "custom_metric", "devices",
    "early_stopping_rounds", "eval_fraction", "eval_metric", "logging_level", "metric_period",
    "od_pval", "od_type", "od_wait", "random_seed", "random_state", "save_snapshot", "silent",
    "snapshot_file", "task_type", "thread_count", "train_dir", "verbose", "best_model_min_trees",
    "n_estimators", "num_boost_round", "num_trees", "eta",
}  # fmt: skip
# CatBoost derives these from the numbers of rows and rounds, which may differ in a replica.
_DERIVED_PARAMS = (
    "learning_rate",
    "max_ctr_complexity",
    "leaf_estimation_iterations",
    "boosting_type",
)


class CatBoostAdapter(EstimatorAdapter):
    """Holds a copy of the model. Its replicas are fitted on category codes."""

    library = "catboost"
    packages = ("catboost",)
    suffix = "cbm"
    description = "CatBoost"

    def __init__(self, model: Any) -> None:
        self._model = catboost.CatBoost().load_model(blob=save_to_bytes(model))
        self._params = self._model.get_all_params()
        loss = str(self._params.get("loss_function")).partition(":")[0]
        if loss.startswith("MultiClass"):
            raise ValueError(f"{MULTICLASS_MESSAGE} With two classes, use the loss Logloss.")
        if model.get_text_feature_indices() or model.get_embedding_feature_indices():
            raise ValueError("Text and embedding features are not supported. Train without them.")
        names = list(model.feature_names_)
        self.link = get_link(loss, _LINKS, "loss")
        self.is_classifier = self.link == "logit"
        self.column_count = len(names)
        self.feature_names = None if names == list(map(str, range(len(names)))) else names
        # It encodes a category with the labels of earlier rows.
        self.traits = TrainingTraits(
            is_sensitive_to_duplicates=bool(self.recorded_levels), can_hide_offset=True
        )

    @property
    @override
    def recorded_levels(self) -> Mapping[int, None]:
        return dict.fromkeys(self._model.get_cat_feature_indices())  # It keeps only their hashes.

    @override
    def as_predictor(self, model: Any) -> Any:
        if type(model) is not catboost.CatBoost:
            return model
        if self.is_classifier:
            return SimpleNamespace(predict=lambda X: model.predict(X, "Probability")[:, 1])
        prediction_type = "Exponent" if self.link == "log" else "RawFormulaVal"
        return SimpleNamespace(predict=lambda X: model.predict(X, prediction_type))

    @override
    def compute_score(self, table: Table) -> Floats:
        return np.asarray(self._model.predict(get_pool(table, is_coded=False), "RawFormulaVal"))

    @override
    def create_provider(self, layout: Layout) -> SymmetricProvider | AsymmetricProvider:
        return _create_provider(self._model, layout, is_coded=False)

    @override
    def create_refit_spec(self, sample: Sample, spec: TrainingSpec) -> RefitSpec:
        recorded = json.loads(self._model.get_metadata()["params"])["flat_params"]
        params = {name: value for name, value in recorded.items() if name not in _RUN_PARAMS}
        params |= {name: self._params[name] for name in _DERIVED_PARAMS if name in self._params}
        params |= {"iterations": self._model.tree_count_, "use_best_model": False}
        params["loss_function"] = self._params["loss_function"]
        if "class_weights" in params:
            params["class_weights"] = self._params["class_weights"]

        def fit_provider(rows: Sample, seed: int) -> ContributionProvider:
            seed = seed if seed >= 0 else self._params["random_seed"]
            run_params = {"random_seed": seed, "verbose": False, "allow_writing_files": False}
            layout = rows.table.layout
            pool = catboost.Pool(
                to_coded_input(rows.table), rows.y, list(layout.levels), weight=rows.weights
            )
            return _create_provider(
                catboost.CatBoost(params | run_params).fit(pool), layout, is_coded=True
            )

        return RefitSpec(fit_provider, params)

    @override
    def get_training_weights(self, sample: Sample) -> Floats:
        weights = np.ones(len(sample.y)) if sample.weights is None else sample.weights
        if not self.is_classifier:
            return weights
        negative, positive = self._params.get("class_weights") or [
            1,
            self._params.get("scale_pos_weight", 1),
        ]
        return np.asarray(weights * np.where(sample.y == 1, positive, negative))

    @override
    def count_splits(self, sample: Sample) -> SplitCounts:
        provider = self.create_provider(sample.table.layout)
        weights = self.get_training_weights(sample)
        weighted = provider.count_splits(sample.table, weights)
        if not self.recorded_levels or np.ptp(weights) == 0:
            return weighted
        # With categorical features, its leaves may record the weights in a permuted order.
        permuted = replace(
            provider.count_splits(sample.table, np.full(len(weights), weights.mean())),
            subsample=float(weights.mean() ** 2 / np.mean(weights**2)),
        )
        return min(
            weighted, permuted, key=lambda counts: float(counts.residuals @ counts.residuals)
        )

    @override
    def to_bytes(self) -> bytes:
        return save_to_bytes(self._model)

    @classmethod
    @override
    def from_bytes(cls, content: bytes) -> Self:
        return cls(catboost.CatBoost().load_model(blob=content))

    @override
    def load_provider(self, arrays: NamedArrays) -> ContributionProvider:
        if "cbm" not in arrays:
            return ForestProvider.from_arrays(arrays)
        model = catboost.CatBoost().load_model(blob=arrays["cbm"].tobytes())
        return SymmetricProvider(model, bool(arrays["coded"]))


def _create_provider(
    model: Any, layout: Layout, is_coded: bool
) -> SymmetricProvider | AsymmetricProvider:
    if model.get_all_params().get("grow_policy", "SymmetricTree") == "SymmetricTree":
        return SymmetricProvider(model, is_coded)
    return AsymmetricProvider(model, layout, is_coded)
