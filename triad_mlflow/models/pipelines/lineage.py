"""Finds the feature behind each output of a pipeline, by shuffling each step's inputs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
from scipy import sparse

from triad_mlflow.core.arrays import Bools, Floats, Ints
from triad_mlflow.data.schema import normalize_name
from triad_mlflow.models.pipelines.steps import (
    Step,
    StepPath,
    apply_steps,
    as_2d,
    find_differences,
    get_branch_input,
    get_branches,
    is_sampler,
    to_dense,
    to_numeric_matrix,
)
from triad_mlflow.models.table import Native, get_column, is_sparse, take_rows

# If a step nulls many different values, or rare ones, they are outliers and not missing codes.
_MAX_CODE_COUNT = 20
_MIN_CODE_FREQUENCY = 3


class DerivedOutput(NamedTuple):
    """A step output that depends on several input columns, and where it first occurs."""

    name: str
    source_indices: tuple[int, ...]
    member_index: int
    path: StepPath
    output_index: int


class Lineage:
    """Traces the rows `x` through steps.

    Feature indices number the input columns and then `derived`. A constant has the index -1.
    """

    def __init__(self, input_names: list[str], x: Floats, missing_codes: list[set[float]]) -> None:
        self.input_names = input_names
        self.x = x
        self.missing_codes = missing_codes  # Gains the values that a step nulls or imputes.
        self.derived: list[DerivedOutput] = []
        self.step_inputs: dict[StepPath, Ints] = {}  # The features of the first member's steps.
        self._derived_indices: dict[Any, int] = {}
        self._cache: dict[Any, tuple[Step, Ints]] = {}

    def trace_steps(
        self,
        steps: Sequence[Step],
        data: Native,
        features: Ints,
        member_index: int,
        path: StepPath = (),
    ) -> Ints:
        """Return the feature of each output of `steps`, from the `features` of `data`'s columns."""
        for index, step in enumerate(steps):
            if is_sampler(step):
                continue
            step_path = (*path, index)
            self.step_inputs.setdefault(step_path, features)
            output = apply_steps([step], data.copy())
            inner = getattr(step, "frozen_step", step)
            key = id(inner), features.tobytes()
            if key not in self._cache:
                traced = self._trace_step(inner, data, output, features, member_index, step_path)
                self._cache[key] = inner, traced  # Holding the step keeps its id from being reused.
            data = output
            features = self._cache[key][1]
        return features

    def get_feature_name(self, feature: int) -> str:
        """Return the name of the feature with this index."""
        return [*self.input_names, *(output.name for output in self.derived), "a constant"][feature]

    def add_missing_codes(self, feature: int, row_mask: Bools, min_frequency: int = 1) -> None:
        """Record an input column's values in these rows as missing codes, if there are few."""
        if 0 <= feature < len(self.input_names):
            values = self.x[feature][row_mask & np.isfinite(self.x[feature])]
            distinct, counts = np.unique(values, return_counts=True)
            if len(distinct) <= _MAX_CODE_COUNT:
                self.missing_codes[feature] |= set(distinct[counts >= min_frequency].tolist())

    def _trace_step(
        self,
        step: Step,
        data: Native,
        output: Native,
        features: Ints,
        member_index: int,
        path: StepPath,
    ) -> Ints:
        """Return the feature index of each output column of one step."""
        branches = get_branches(step)
        if branches is None:
            return self._trace_leaf(step, data, as_2d(output), features, member_index, path)
        traced = [np.empty(0, np.int64)]
        for name, steps, indices in branches:
            branch_data = get_branch_input(step, name, data)
            selected = features[indices] if indices else features
            traced.append(
                self.trace_steps(steps, branch_data, selected, member_index, (*path, name))
            )
        return np.concatenate(traced)

    def _trace_leaf(
        self,
        step: Step,
        data: Native,
        output: Native,
        features: Ints,
        member_index: int,
        path: StepPath,
    ) -> Ints:
        """Implement `_trace_step` for a step that is not a composite."""
        all_parents = _find_parents(step, data, features, self._get_missing_mask)
        input_names, output_names = self._get_column_names(step, as_2d(data), output, features)
        result = np.full(len(all_parents), -1)
        for index, parents in enumerate(all_parents):
            name = output_names[index] if output_names else None
            sources = tuple(sorted({j for parent in parents for j in self._get_sources(parent)}))
            if len(parents) == 1 or len(sources) == 1:
                result[index] = min(parents)
            elif parents:
                key = path, name if output_names else index, sources
                if key not in self._derived_indices:
                    self._derived_indices[key] = len(self.input_names) + len(self.derived)
                    ordered = [feature for feature in features.tolist() if feature in parents]
                    name = self._create_unique_name(name, ordered, path)
                    self.derived.append(DerivedOutput(name, sources, member_index, path, index))
                result[index] = self._derived_indices[key]
            elif name is not None:
                # Constant in these rows, such as the dummy of a category that they lack.
                matches = [j for j, input_name in enumerate(input_names) if input_name in name]
                if matches:
                    result[index] = features[max(matches, key=lambda j: len(input_names[j]))]
            elif len(all_parents) == len(features):
                result[index] = features[index]
        self._detect_missing_codes(step, as_2d(data), output, features, result)
        return result

    def _get_column_names(
        self, step: Step, data: Native, output: Native, features: Ints
    ) -> tuple[list[str], list[str] | None]:
        """Return the names of a step's inputs and, if they can be determined, of its outputs."""
        if isinstance(data, pd.DataFrame):
            input_names = list(map(str, data.columns))
        else:
            input_names = list(map(self.get_feature_name, features))
        if isinstance(output, pd.DataFrame) and all(isinstance(name, str) for name in output):
            return input_names, list(output.columns)
        with suppress(AttributeError, TypeError, ValueError):
            names = list(map(str, step.get_feature_names_out(input_names)))
            return input_names, names if len(names) == output.shape[1] else None
        return input_names, None

    def _create_unique_name(self, name: str | None, parents: Sequence[int], path: StepPath) -> str:
        """Name a derived feature. The order of `parents` distinguishes a ratio from its inverse."""
        branch = next((part for part in reversed(path) if isinstance(part, str)), None)
        if name:
            candidates = [name, f"{branch}__{name}"] if branch else [name]
        else:
            sources = dict.fromkeys(j for parent in parents for j in self._get_sources(parent))
            names = [self.input_names[j] for j in sources]
            arguments = ", ".join([*names[:3], "..."] if len(names) > 3 else names)
            candidates = [f"{branch or 'made'}({arguments})"]
        used = set(map(normalize_name, [*self.input_names, *(item.name for item in self.derived)]))
        candidates += [f"{candidates[0]} ({number})" for number in range(2, len(used) + 3)]
        return next(candidate for candidate in candidates if normalize_name(candidate) not in used)

    def _get_sources(self, feature: int) -> tuple[int, ...]:
        """Return the input columns on which a feature depends."""
        derived_index = feature - len(self.input_names)
        return (feature,) if derived_index < 0 else self.derived[derived_index].source_indices

    def _get_missing_mask(self, feature: int) -> Bools:
        """Return the rows in which any source of a feature is missing."""
        masks = [
            np.isnan(self.x[j]) | np.isin(self.x[j], list(self.missing_codes[j]))
            for j in self._get_sources(feature)
        ]
        return np.asarray(np.any(masks, axis=0))

    def _detect_missing_codes(
        self, step: Step, data: Native, output: Native, input_features: Ints, output_features: Ints
    ) -> None:
        """Record the values, such as -999 or "?", that a step imputes or turns into nulls."""
        marker = getattr(step, "missing_values", None)
        if isinstance(marker, str | int | float) and not pd.isna(marker):
            for index, feature in enumerate(input_features.tolist()):
                is_marker = pd.Series(get_column(data, index)).isin([marker]).to_numpy()
                self.add_missing_codes(feature, is_marker)
        if not is_sparse(output):
            is_null = np.isnan(to_numeric_matrix(output))
            for index in np.flatnonzero(is_null.any(axis=0)).tolist():
                self.add_missing_codes(
                    output_features[index], is_null[:, index], _MIN_CODE_FREQUENCY
                )


def _find_parents(
    step: Step, data: Native, features: Ints, get_missing_mask: Callable[[int], Bools]
) -> list[set[int]]:
    """Return, for each output of `step`, the features on which it depends in these rows.

    An output that uses other features only to impute a missing value belongs to that value.
    """
    candidates = np.unique(features[features >= 0])
    original = to_numeric_matrix(step.transform(data.copy()))
    output_count = original.shape[1]
    if len(candidates) < 2:
        return [set(candidates.tolist())] * output_count
    order = np.random.default_rng(0).permutation(data.shape[0])

    def find_changes(shuffled_features: Any) -> Native:
        shuffled = _shuffle_columns(data, np.isin(features, shuffled_features), order)
        return find_differences(original, to_numeric_matrix(step.transform(shuffled)))

    # Shuffling half of the features, and then the other half, reveals one bit of a single parent.
    parent_indices = np.zeros(output_count, np.int64)
    has_one_parent = np.ones(output_count, bool)
    varies = np.zeros(output_count, bool)
    for bit in range((len(candidates) - 1).bit_length()):
        has_bit = np.arange(len(candidates)) >> bit & 1 == 1
        with_bit = np.ravel(find_changes(candidates[has_bit]).sum(axis=0)) > 0
        without_bit = np.ravel(find_changes(candidates[~has_bit]).sum(axis=0)) > 0
        parent_indices |= with_bit << bit
        has_one_parent &= with_bit != without_bit
        varies |= with_bit | without_bit
    has_one_parent &= parent_indices < len(candidates)
    parents = [
        {int(candidates[index])} if is_single else set()
        for index, is_single in zip(parent_indices, has_one_parent, strict=True)
    ]

    mixed_outputs = np.flatnonzero(varies & ~has_one_parent)
    if len(mixed_outputs):
        changed_rows = {
            feature: np.packbits(to_dense(find_changes([feature])[:, mixed_outputs]).T, axis=1)
            for feature in candidates.tolist()
        }
        for index, output in enumerate(mixed_outputs):
            changes = {key: rows[index] for key, rows in changed_rows.items() if rows[index].any()}
            imputed = _find_imputed_feature(changes, get_missing_mask)
            parents[output] = set(changes) if imputed is None else {imputed}
    return parents


def _find_imputed_feature(
    changes: dict[int, Any], get_missing_mask: Callable[[int], Bools]
) -> int | None:
    """Return a feature such that the others change the output only where it is missing.

    `changes` holds, by feature, the packed bits of the rows that shuffling it changes.
    """
    for feature in changes:
        is_missing = get_missing_mask(feature)
        observed_bits = np.packbits(~is_missing)
        others = (rows for other, rows in changes.items() if other != feature)
        if is_missing.any() and not any((rows & observed_bits).any() for rows in others):
            return feature
    return None


def _shuffle_columns(data: Native, column_mask: Bools, order: Ints) -> Native:
    """Return a copy of `data` in which the masked columns have their rows in this `order`."""
    if is_sparse(data):
        shuffled = take_rows(data, order) @ sparse.diags(column_mask.astype(float))
        return (shuffled + data @ sparse.diags(1.0 - column_mask)).tocsr()
    data = data.copy()
    if isinstance(data, pd.DataFrame):
        for index in np.flatnonzero(column_mask).tolist():
            data.isetitem(index, cast(Any, data.iloc[order, index].set_axis(data.index)))
    else:
        data[:, column_mask] = data[:, column_mask][order]
    return data
