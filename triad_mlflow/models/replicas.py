"""Resampling, and the one loop that fits replicas."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import ThreadpoolController

from triad_mlflow.core.arrays import Floats, Ints
from triad_mlflow.core.runtime import Result, get_thread_count, run_in_pairs
from triad_mlflow.core.validation import validate_replica_count
from triad_mlflow.data.target import as_vector
from triad_mlflow.models.contracts import FitFunction
from triad_mlflow.models.table import take_rows
from triad_mlflow.models.training import DEFAULT_REPLICA_COUNT, Progress, TrainingSpec

# In larger resamples, a weight replaces the duplicates of a row. That saves a third of each fit,
# and the small differences that it causes in bins and leaf counts no longer matter.
MAX_DUPLICATED_ROW_COUNT = 20_000
_MAX_RESAMPLE_ATTEMPTS = 50


@dataclass(frozen=True, repr=False, eq=False)
class BaggedFit(Sequence[Any]):
    """A fitted model with its replicas and training rows, ready for `TriadExplainer`.

    It is also a sequence of the replicas, so it can be passed as `bag_boosters`.

    Attributes:
        booster: The model that was fitted on all rows.
        bag_boosters: The replicas.
    """

    booster: Any
    bag_boosters: list[Any]
    spec: TrainingSpec

    def __len__(self) -> int:
        return len(self.bag_boosters)

    def __getitem__(self, index: Any) -> Any:
        return self.bag_boosters[index]

    def __repr__(self) -> str:
        return f"BaggedFit({type(self.booster).__name__}, {len(self)} replicas)"

    def merge_spec(self, provided: TrainingSpec) -> TrainingSpec:
        """Return the `provided` specification, with this fit's values where it has none."""
        fitted = self.spec
        uses_these_replicas = provided.replicas is None or provided.replicas is self
        merged = replace(
            provided,
            replicas=self.bag_boosters if provided.replicas is None else provided.replicas,
            training_config=fitted.training_config if uses_these_replicas else {},
            pos_label=fitted.pos_label if provided.pos_label is None else provided.pos_label,
            classes=fitted.classes,
            units=fitted.units,
        )
        if provided.X is not None:
            return merged
        weights = provided.sample_weight
        return replace(
            merged,
            X=fitted.X,
            y=fitted.y if provided.y is None else provided.y,
            sample_weight=fitted.sample_weight if weights is None else weights,
            origin=fitted.origin if provided.y is None and weights is None else "fit_function",
        )


def fit_bagged(
    fit_fn: Callable[[Any, Any, int], Any],
    X: Any,
    y: Any,
    *,
    n_bags: int = DEFAULT_REPLICA_COUNT,
    seed: int = 0,
) -> BaggedFit:
    """Fit a model on all rows and on bootstrap resamples, with your own function.

    Args:
        fit_fn: A function `fit_fn(X, y, seed)` that returns a fitted model: any model that
            `TriadExplainer` takes, except a bare EBM.
        X: The training rows, of shape (rows, columns).
        y: The labels, of shape (rows,).
        n_bags: The number of replicas.
        seed: The seed of the model and of the resamples.

    Returns:
        The model with its replicas and a copy of the training rows.

    Raises:
        ValueError: `n_bags` is out of range, or `y` does not have one label per row.
    """
    replicas = fit_with_function(fit_fn, X, y, n_bags, seed)
    function_name = getattr(fit_fn, "__name__", "callable")
    config = create_bootstrap_config(n_bags, seed, function=function_name)
    # The function gets copies, so that it cannot change the stored training rows.
    model = fit_fn(deepcopy(X), deepcopy(y), seed)
    spec = TrainingSpec(X.copy(), y.copy(), training_config=config, origin="fit_function")
    return BaggedFit(model, replicas, spec)


def fit_with_function(
    function: Callable[[Any, Any, int], Result], X: Any, y: Any, n_bags: int, seed: int
) -> list[Result]:
    """Return the results of `function(X, y, seed)` on `n_bags` bootstrap resamples."""

    def prepare_fit(row_indices: Ints, replica_seed: int) -> Callable[[], Result]:
        return partial(function, take_rows(X, row_indices), take_rows(y, row_indices), replica_seed)

    return fit_replicas(prepare_fit, as_vector(y, len(X), "The target"), n_bags, seed)


def fit_replicas(
    fit_function: FitFunction[Result],
    y: Any,
    n_bags: int,
    seed: int,
    *,
    size: int | None = None,
    with_replacement: bool = True,
    in_pairs: bool = False,
    progress: Progress | None = None,
) -> list[Result]:
    """Fit one replica on each of `draw_resamples`, with MLflow's autologging disabled.

    With `in_pairs`, two replicas are fitted at once on half of the OpenMP threads each, which
    reduces the time that those threads wait for each other.
    """
    validate_replica_count(n_bags)
    resamples = draw_resamples(y, n_bags, seed, size, with_replacement)
    jobs = (fit_function(row_indices, replica_seed) for row_indices, replica_seed in resamples)
    pools = ThreadpoolController().select(user_api="openmp")
    thread_count = min((pool["num_threads"] for pool in pools.info()), default=1)

    def run_on_half(job: Callable[[], Result]) -> Result:
        with pools.limit(limits=thread_count // 2):  # Applies to the calling thread alone.
            return job()

    if in_pairs and min(thread_count, get_thread_count()) > 1:
        results = run_in_pairs(partial(run_on_half, job) for job in jobs)
    else:
        results = (job() for job in jobs)
    report_progress = progress or (lambda *_: None)
    replicas: list[Result] = []
    with disable_autologging():
        report_progress(0, n_bags)
        for result in results:
            replicas.append(result)
            report_progress(len(replicas), n_bags)
    return replicas


def draw_resamples(
    y: Any, n_bags: int, seed: int, size: int | None = None, with_replacement: bool = True
) -> Iterator[tuple[Ints, int]]:
    """Yield the row indices and the seed of each replica. A binary `y` keeps both its classes.

    The resamples vary as much as bootstrap samples of `size` rows. Without replacement that takes
    fewer rows: half of them, if there are `size`.
    """
    labels, classes = pd.factorize(pd.Series(y))
    size = size or len(labels)
    # Trees vary more on resamples than on new rows, so a larger pool is first cut to `size`.
    pool = np.arange(len(labels))
    if len(labels) > size:
        pool = np.random.default_rng(seed).permutation(pool)[:size]
    subsample_size = round(size * len(pool) / (size + len(pool)))
    for seed_sequence in np.random.SeedSequence(seed).spawn(n_bags):
        generator = np.random.default_rng(seed_sequence)
        for _ in range(_MAX_RESAMPLE_ATTEMPTS):
            if with_replacement:
                row_indices = pool[generator.integers(len(pool), size=size)]
            else:
                row_indices = generator.permutation(pool)[:subsample_size]
            if len(classes) != 2 or np.ptp(labels[row_indices]):
                break
        else:
            raise ValueError(
                f"{_MAX_RESAMPLE_ATTEMPTS} consecutive resamples contained only one class. Add "
                "rows of the rarer class."
            )
        yield row_indices, int(generator.integers(2**31 - 1))


def count_duplicate_rows(row_indices: Ints) -> tuple[Ints, Floats]:
    """Return the first position and the count of each unique value in `row_indices`."""
    _, first_positions, counts = np.unique(row_indices, return_index=True, return_counts=True)
    return first_positions, counts.astype(np.float64)


def create_bootstrap_config(n_bags: int, seed: int, **details: Any) -> dict[str, Any]:
    """Return the stored description of bootstrap replicas, with any further JSON `details`."""
    return {"replicas": "bootstrap", "n_bags": n_bags, "seed": seed, **details}


def disable_autologging() -> AbstractContextManager[Any]:
    """Return a context in which MLflow does not log or register each replica as a model."""
    # Nothing is patched unless the user has imported MLflow, which takes seconds.
    autologging = sys.modules.get("mlflow.utils.autologging_utils")
    return autologging.disable_autologging() if autologging else nullcontext()
