"""Runs, navigates and compares fitted scikit-learn steps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils import _safe_indexing  # Documented as public, despite its name.

from triad_mlflow.models.table import Native, as_floats, get_column, is_sparse

Step: TypeAlias = Any
StepPath: TypeAlias = tuple[int | str, ...]
"""Locates a nested step: an index in a sequence of steps, then a branch name, then an index..."""


class Branch(NamedTuple):
    """One branch of a ColumnTransformer or a FeatureUnion."""

    name: str
    steps: list[Step]
    input_indices: list[int]


def flatten_steps(step: Step) -> list[Step]:
    """Return the sequential steps inside `step`, without passthroughs."""
    step = step.estimator if isinstance(step, FrozenEstimator) else step
    if isinstance(step, Pipeline):
        return [leaf for _, inner in step.steps for leaf in flatten_steps(inner)]
    return [] if step is None or isinstance(step, str) else [step]


def is_sampler(step: Step) -> bool:
    """Return whether `step` only resamples the training rows. A stored sampler is None."""
    return step is None or hasattr(step, "fit_resample")


def get_branches(step: Step) -> list[Branch] | None:
    """Return the branches that produce output, or None if `step` is not a composite."""
    if isinstance(step, FeatureUnion):
        indices = list(range(getattr(step, "n_features_in_", 0)))
        return [
            Branch(name, flatten_steps(inner), indices)
            for name, inner in step.transformer_list
            if not _is_drop(inner)
        ]
    if not isinstance(step, ColumnTransformer):
        return None
    names = getattr(step, "feature_names_in_", None)
    positions = pd.DataFrame([np.arange(step.n_features_in_)], columns=names)
    branches = [
        Branch(name, flatten_steps(inner), np.ravel(_select_columns(positions, columns)).tolist())
        for name, inner, columns in step.transformers_
        if not _is_drop(inner)
    ]
    return [branch for branch in branches if branch.input_indices]


def get_branch_input(step: Step, branch_name: str, data: Native) -> Native:
    """Return the part of a composite step's input that one branch receives."""
    if isinstance(step, FeatureUnion):
        return data
    columns = next(columns for name, _, columns in step.transformers_ if name == branch_name)
    return _select_columns(data, columns)


def apply_steps(steps: Sequence[Step], data: Native) -> Native:
    """Transform `data`, which may be modified in place, with all `steps` except samplers."""
    for step in steps:
        if not is_sampler(step):
            data = step.transform(data)
    return data


def apply_and_capture(
    steps: Sequence[Step], data: Native, captures: Mapping[int, tuple[StepPath, int]]
) -> tuple[Native, dict[int, Any]]:
    """Return `apply_steps`, and for each key of `captures` that output column of that step."""
    captured: dict[int, Any] = {}
    for index, step in enumerate(steps):
        in_step = _descend_paths(captures, index)
        if any(path for path, _ in in_step.values()):
            for name, inner_steps, _ in get_branches(step) or ():
                if in_branch := _descend_paths({k: v for k, v in in_step.items() if v[0]}, name):
                    last = max(int(path[0]) for path, _ in in_branch.values())
                    branch_data = get_branch_input(step, name, data).copy()
                    captured |= apply_and_capture(inner_steps[: last + 1], branch_data, in_branch)[
                        1
                    ]
        data = apply_steps([step], data)
        for key, (path, column) in in_step.items():
            if not path:
                captured[key] = get_column(as_2d(data), column).copy()
    return data, captured


def _descend_paths(
    captures: Mapping[int, tuple[StepPath, int]], head: int | str
) -> dict[int, tuple[StepPath, int]]:
    """Return the captures whose path starts with `head`, with that element removed."""
    return {key: (path[1:], column) for key, (path, column) in captures.items() if path[0] == head}


def iter_leaf_steps(
    steps: Sequence[Step], data: Native, path: StepPath = ()
) -> Iterator[tuple[StepPath, Step, Native]]:
    """Yield the path, the step and the input of every step that is not a composite."""
    for index, step in enumerate(steps):
        branches = get_branches(step)
        if branches is None:
            yield (*path, index), step, data
        for name, inner_steps, _ in branches or ():
            branch_data = get_branch_input(step, name, data)
            yield from iter_leaf_steps(inner_steps, branch_data, (*path, index, name))
        if index + 1 < len(steps):
            data = apply_steps([step], data.copy())


def as_2d(data: Any) -> Native:
    """Return a step's output with two dimensions, even if it is a single column."""
    if isinstance(data, pd.Series):
        return data.to_frame()
    if isinstance(data, pd.DataFrame) or is_sparse(data):
        return data
    array = np.asarray(data)
    return array[:, None] if array.ndim == 1 else array


def to_numeric_matrix(output: Any) -> Native:
    """Return a step's output as floats for comparison, with a hash for each non-numeric value."""
    output = as_2d(output)
    if is_sparse(output):
        return sparse.csr_array(output)
    dtypes = output.dtypes if isinstance(output, pd.DataFrame) else [output.dtype]
    if all(dtype.kind in "fiub" for dtype in dtypes):
        return as_floats(output)
    columns = []
    for index in range(output.shape[1]):
        values = pd.Series(get_column(output, index)).infer_objects()
        if values.dtype.kind in "fiub":
            columns.append(values.to_numpy(np.float64, na_value=np.nan))
        else:
            hashes = pd.util.hash_array(values.to_numpy(object)) % 1_000_003
            columns.append(np.where(values.isna(), np.nan, hashes))
    return np.column_stack(columns)


def find_differences(first: Native, second: Native, tolerance: float = 1e-9) -> Native:
    """Return a mask of the entries in which two results of `to_numeric_matrix` differ."""
    if is_sparse(first) and is_sparse(second):
        difference = abs(first - second)
        difference.data = np.nan_to_num(difference.data)
        return difference > tolerance
    return ~np.isclose(
        to_dense(first), to_dense(second), tolerance, tolerance / 1000, equal_nan=True
    )


def is_same_output(first: Any, second: Any) -> bool:
    """Return whether two outputs of a step are equal, up to rounding error."""
    first = to_numeric_matrix(first)
    second = to_numeric_matrix(second)
    return bool(first.shape == second.shape and not find_differences(first, second).sum())


def to_dense(matrix: Native) -> Native:
    """Return a sparse matrix as an array, and anything else unchanged."""
    return matrix.toarray() if is_sparse(matrix) else matrix


def _is_drop(step: Step) -> bool:
    return isinstance(step, str) and step == "drop"


def _select_columns(data: Native, columns: Any) -> Native:
    key = columns if isinstance(columns, str | int | slice) else list(columns)
    return _safe_indexing(data, key, axis=1)
