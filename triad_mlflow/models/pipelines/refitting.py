"""Refits a pipeline for a replica: each supervised step, all later steps, and the estimators."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.compose import ColumnTransformer
from sklearn.model_selection import KFold, StratifiedKFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if

from triad_mlflow.core.arrays import Floats, Ints
from triad_mlflow.data.columns import Series
from triad_mlflow.data.target import Target
from triad_mlflow.models.adapters.base import ORIGINAL_SEED, RefitSpec, Sample
from triad_mlflow.models.contracts import ContributionProvider
from triad_mlflow.models.pipelines.parts import PipelineParts
from triad_mlflow.models.pipelines.steps import (
    Step,
    StepPath,
    apply_steps,
    as_2d,
    get_branches,
    is_same_output,
    is_sampler,
    iter_leaf_steps,
)
from triad_mlflow.models.replicas import MAX_DUPLICATED_ROW_COUNT, count_duplicate_rows
from triad_mlflow.models.table import Layout, Native, Table, take_rows


class LabeledRows(NamedTuple):
    """Rows at some point in the pipeline, with the labels in their original type."""

    data: Native
    labels: Series
    weights: Floats | None

    def take(self, row_indices: Ints) -> "LabeledRows":
        """Return the selected rows."""
        weights = None if self.weights is None else self.weights[row_indices]
        return LabeledRows(
            take_rows(self.data, row_indices), take_rows(self.labels, row_indices), weights
        )


class FittedMember(NamedTuple):
    """One estimator of a replica, with all steps before it."""

    steps: list[Step]
    layout: Layout
    provider: ContributionProvider


@dataclass(frozen=True)
class Supervision:
    """The paths of the steps that use the labels."""

    paths: frozenset[StepPath] = frozenset()
    # Those that encode a training row from other rows' labels, or tune themselves on folds.
    cross_fitted_paths: frozenset[StepPath] = frozenset()

    @classmethod
    def from_steps(cls, steps: Sequence[Step], rows: LabeledRows) -> Self:
        """Classify every leaf step, by refitting it on `rows` where its tags do not say."""
        paths = set()
        cross_fitted_paths = set()
        for path, step, data in iter_leaf_steps(steps, rows.data):
            if not is_sampler(step) and _is_supervised_step(step, data, rows.labels):
                paths.add(path)
                refit = _clone_step(step, 0)
                training_output = _fit_transform(refit, data.copy(), rows.labels)
                if hasattr(step, "cv") or not is_same_output(
                    training_output, refit.transform(data.copy())
                ):
                    cross_fitted_paths.add(path)
        return cls(frozenset(paths), frozenset(cross_fitted_paths))

    def is_supervised(self, path: StepPath) -> bool:
        """Return whether the step at `path` is, or contains, a step that uses the labels."""
        return any(supervised[: len(path)] == path for supervised in self.paths)


@dataclass(frozen=True)
class Refitter:
    """Fits a model's parts again on other rows."""

    parts: PipelineParts
    layouts: Sequence[Layout]
    supervision: Supervision
    target: Target

    def transform_training_rows(self, rows: LabeledRows) -> Sample:
        """Return the first estimator's training input, computed with the deployed steps."""
        for step in self.parts.get_steps(0):
            if is_sampler(step):
                rows = _apply_sampler(step, rows, ORIGINAL_SEED)
            else:
                rows = rows._replace(data=step.transform(rows.data.copy()))
        return self._to_sample(rows, self.layouts[0])

    def prepare_fit(
        self, refit_spec: RefitSpec, rows: LabeledRows, row_ids: Ints, seed: int
    ) -> Callable[[], list[FittedMember]]:
        """Fit the steps, and return the job that fits the estimators. Equal ids are duplicates."""
        shared_steps, rows, is_changed = self._fit_steps(
            self.parts.shared_steps, rows, 0, False, seed
        )
        weighs_duplicates = (
            self.parts.adapter.traits.can_weight_duplicates
            and len(row_ids) > MAX_DUPLICATED_ROW_COUNT
            and np.bincount(row_ids).max() > 1
            and not self.parts.has_sampler
        )
        jobs = []
        for index, row_indices in enumerate(self._iter_member_rows(rows, row_ids, seed)):
            member_seed = seed if seed == ORIGINAL_SEED else (seed + index) % (2**31 - 1)
            steps, member_rows, has_new_columns = self._fit_steps(
                self.parts.members[index].steps,
                rows.take(row_indices),
                len(shared_steps),
                is_changed,
                member_seed,
            )
            layout = self.layouts[index]
            if has_new_columns:
                layout = _infer_layout(as_2d(member_rows.data), layout)
            counts = None
            if weighs_duplicates:
                first_positions, counts = count_duplicate_rows(row_ids[row_indices])
                member_rows = member_rows.take(first_positions)
            sample = replace(self._to_sample(member_rows, layout), duplicate_counts=counts)
            jobs.append(
                ([*shared_steps, *steps], layout, partial(refit_spec.fit, sample, member_seed))
            )
        return lambda: [FittedMember(steps, layout, job()) for steps, layout, job in jobs]

    def compute_fold_fraction(self, rows: LabeledRows) -> float:
        """Return the fraction of the training rows on which each member was fitted."""
        member_count = len(self.parts.members)
        if member_count == 1:
            return 1.0
        folds = self.get_folds(rows)
        if len(folds) != member_count:
            return 1 - 1 / member_count
        row_count = 1 + max(np.max(indices) for fold in folds for indices in fold)
        return float(np.mean([len(training) for training, _ in folds]) / row_count)

    def get_folds(self, rows: LabeledRows) -> list[tuple[Ints, Ints]]:
        """Return the calibrator's training and test indices, or none if they need groups."""
        with suppress(ValueError):
            splitter = check_cv(self.parts.cv, rows.labels, classifier=True)
            return list(splitter.split(rows.labels, rows.labels))
        return []

    def _iter_member_rows(self, rows: LabeledRows, row_ids: Ints, seed: int) -> Iterator[Ints]:
        """Yield each member's random fold, in which the duplicates of a row stay together."""
        if len(row_ids) != len(rows.labels):  # A sampler has changed the rows.
            row_ids = np.arange(len(rows.labels))
        draws = np.random.default_rng(max(seed, 0)).random(row_ids.max() + 1)[row_ids]
        fraction = self.compute_fold_fraction(rows)
        member_count = len(self.parts.members)
        for index in range(member_count):
            yield np.flatnonzero((draws + index / member_count) % 1 < fraction)

    def _fit_steps(
        self,
        steps: Sequence[Step],
        rows: LabeledRows,
        first_index: int,
        is_changed: bool,
        seed: int,
    ) -> tuple[list[Step], LabeledRows, bool]:
        """Return the fitted steps, their output, and whether any step so far was refitted."""
        fitted = []
        for index, deployed_step in enumerate(steps, first_index):
            step = deployed_step
            if is_sampler(step):
                rows = _apply_sampler(step, rows, seed)
            elif is_changed or self.supervision.is_supervised((index,)):
                step = self._create_template(step, (index,), is_changed, seed)
                rows = rows._replace(data=_fit_transform(step, rows.data.copy(), rows.labels))
                is_changed = True  # Its columns may differ, so all later steps are refitted too.
            else:
                rows = rows._replace(data=apply_steps([step], rows.data.copy()))
            fitted.append(step)
        return fitted, rows, is_changed

    def _create_template(self, step: Step, path: StepPath, is_changed: bool, seed: int) -> Step:
        """Return an unfitted copy of `step`, in which the parts that need no refit are frozen."""
        branches = get_branches(step)
        if is_changed or path in self.supervision.paths:
            return _clone_step(step, seed)
        if branches is None:
            return _FrozenStep(step)
        replacements = {}
        for name, inner_steps, _ in branches:
            templates = []
            is_branch_changed = False
            for index, inner in enumerate(inner_steps):
                inner_path = (*path, name, index)
                template = self._create_template(inner, inner_path, is_branch_changed, seed)
                templates.append((str(index), template))
                is_branch_changed = is_branch_changed or self.supervision.is_supervised(inner_path)
            replacements[name] = _BranchPipeline(templates) if templates else "passthrough"
        template = clone(step)
        if isinstance(step, ColumnTransformer):
            # A resample may fall on the other side of the threshold for sparse output.
            template.sparse_threshold = float(step.sparse_output_)
        return template.set_params(**replacements)

    def _to_sample(self, rows: LabeledRows, layout: Layout) -> Sample:
        y = self.target.encode_labels(rows.labels, len(rows.labels))
        return Sample(Table.from_native(as_2d(rows.data), layout), y, rows.weights)


class _FrozenStep(BaseEstimator):  # type: ignore[misc]
    """A fitted step that `fit` leaves unchanged. Unlike `FrozenEstimator`, it takes any object."""

    def __init__(self, frozen_step: Step) -> None:
        self.frozen_step = frozen_step

    def __sklearn_clone__(self) -> Self:
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def fit(self, X: Any, y: Any = None) -> Self:
        return self

    def transform(self, X: Any) -> Any:
        return self.frozen_step.transform(X)

    def set_output(self, *, transform: Any = None) -> Self:
        return self

    @available_if(lambda self: hasattr(self.frozen_step, "get_feature_names_out"))  # type: ignore[untyped-decorator]
    def get_feature_names_out(self, names: Any = None) -> Any:
        return self.frozen_step.get_feature_names_out(names)


class _BranchPipeline(Pipeline):  # type: ignore[misc]
    """A pipeline that always counts as fitted, since not every step follows that convention."""

    def __sklearn_is_fitted__(self) -> bool:
        return True


def refit_step(step: Step, data: Native, labels: Series, seed: int = ORIGINAL_SEED) -> Step:
    """Return a copy of `step` that is fitted on `data` and `labels`."""
    refit = _clone_step(step, seed)
    _fit_transform(refit, data.copy(), labels)
    return refit


def _is_supervised_step(step: Step, data: Native, labels: Series) -> bool:
    """Return whether a step's tags require labels, or shuffled labels change its output."""
    has_tags = hasattr(step, "__sklearn_tags__") and isinstance(step, BaseEstimator)
    if has_tags and get_tags(step).target_tags.required:
        return True
    if type(step).__module__.startswith("sklearn.") and not hasattr(step, "estimator"):
        return False
    shuffled = labels.sample(frac=1, random_state=0).set_axis(labels.index)
    return not is_same_output(
        refit_step(step, data, labels, 0).transform(data.copy()),
        refit_step(step, data, shuffled, 0).transform(data.copy()),
    )


def _clone_step(step: Step, seed: int) -> Step:
    """Return an unfitted, seeded copy of `step` that accepts categories which it has not seen."""
    try:
        result = clone(step)
    except (TypeError, RuntimeError, AttributeError):  # It does not follow the conventions.
        return copy.deepcopy(step)
    params = result.get_params()
    for name, value in params.items():
        # A resample may lack a rare category that the replica must later score.
        is_one_hot = hasattr(params.get(name.rpartition("__")[0], result), "sparse_output")
        if name.endswith("handle_unknown") and value == "error" and is_one_hot:
            result.set_params(**{name: "ignore"})
        if name.endswith("random_state") and seed != ORIGINAL_SEED and not isinstance(value, str):
            result.set_params(**{name: seed})
    # From scikit-learn 1.9, its folds take a seed only through a splitter.
    if isinstance(step, TargetEncoder) and seed != ORIGINAL_SEED:
        is_unseeded = isinstance(step.cv, int) and step.random_state == step.shuffle == "deprecated"
        if is_unseeded:
            splitter = KFold if step.target_type_ == "continuous" else StratifiedKFold
            result.set_params(cv=splitter(step.cv, shuffle=True, random_state=seed))
    return result


def _fit_transform(step: Step, data: Native, labels: Series) -> Native:
    try:
        if hasattr(step, "fit_transform"):
            return step.fit_transform(data, labels)
        step.fit(data, labels)
        return step.transform(data)
    except Exception as error:  # A step may raise anything.
        raise ValueError(
            f"Replicas need to fit the step {type(step).__name__} again from only rows and labels, "
            f"which failed: {error!r}. Pass bag_boosters=fit_bagged(your_function, X, y) instead."
        ) from error


def _apply_sampler(sampler: Step, rows: LabeledRows, seed: int) -> LabeledRows:
    if rows.weights is not None:
        raise ValueError("A sampler step does not preserve row weights. Omit sample_weight.")
    data, labels = _clone_step(sampler, seed).fit_resample(rows.data, rows.labels)
    return LabeledRows(take_rows(data, np.arange(len(labels))), pd.Series(np.asarray(labels)), None)


def _infer_layout(native: Native, deployed: Layout) -> Layout:
    """Return the layout of refitted steps' output, which a selector may have given new columns."""
    dtypes = native.dtypes if isinstance(native, pd.DataFrame) else ()
    categorical = [index for index, dtype in enumerate(dtypes) if dtype.kind not in "fiub"]
    has_same_columns = native.shape[1] == deployed.column_count and set(categorical) <= set(
        deployed.levels
    )
    if has_same_columns or not deployed.levels:
        categorical = list(deployed.levels)
    return Layout.from_native(native, dict.fromkeys(categorical), deployed.sparse_fill_value)
