"""The stored statistics as tables from which a reviewer can recompute an explanation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Floats
from triad_mlflow.core.binning import assign_bins, count_bins
from triad_mlflow.core.engines import TableEngine
from triad_mlflow.core.support import MISSING, OOV
from triad_mlflow.core.terms import Term
from triad_mlflow.data.columns import Column
from triad_mlflow.explain.state import ExplainerState

_BIN_COLUMNS = ["term", "feature", "bin", "lower", "upper", "n", "f", "v", "w"]


def create_shrinkage_table(state: ExplainerState) -> pd.DataFrame:
    """Return each term's variances. `k` = sigma2 / tau2 is the bin size at which w is 1/2."""
    statistics = state.statistics
    table = pd.DataFrame(
        {"term": state.term_names, "tau2": statistics.tau2, "mean_v": statistics.mean_v}
    )
    if statistics.terms is not None:
        table["sigma2"] = [term.average_bins(term.n * term.v) for term in statistics.terms]
        table["k"] = (table["sigma2"] / table["tau2"]).where(table["tau2"] > 0, np.inf)
    return table


def create_bin_table(state: ExplainerState) -> pd.DataFrame | None:
    """Return every bin of every term, or None in approximate mode.

    A numeric bin is `lower <= x < upper`. Pair terms add `feature_2` and so on. Within a bin, a
    smooth effect is about `f + slope * (x - at)`. If the effect differs among a bin's rows, `f` is
    their mean and `sd` their standard deviation.
    """
    if not isinstance(state.engine, TableEngine):
        return None
    frames = []
    for name, term, w in zip(
        state.term_names, state.engine.terms, compute_bin_weights(state), strict=True
    ):
        columns = {"term": name, **describe_bins(state, term.features, term.cuts)}
        columns |= {"n": term.n, "f": term.f, "v": term.v, "w": w}
        columns["r"] = term.f if term.r is None else term.r
        if term.centers is not None:
            columns |= {"at": np.append(np.nan, term.centers[1:]), "slope": term.slope}
        if (
            term.within_variance is not None
            and ((sd := np.sqrt(term.within_variance)) > 1e-9).any()
        ):
            columns["sd"] = np.where(sd > 1e-9, sd, 0.0)
        frames.append(pd.DataFrame(columns))
    table = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=_BIN_COLUMNS)
    return table[_BIN_COLUMNS + [name for name in table.columns if name not in _BIN_COLUMNS]]


def describe_bins(
    state: ExplainerState, features: Sequence[int], all_cuts: Sequence[Floats]
) -> dict[str, Any]:
    """Return the table columns that identify each bin of a term."""
    columns: dict[str, Any] = {}
    bins = np.indices(list(map(count_bins, all_cuts))).reshape(len(features), -1)
    for axis, (feature, cuts) in enumerate(zip(features, all_cuts, strict=True)):
        column = state.model.schema.columns[feature]
        suffix = f"_{axis + 1}" if axis else ""
        columns[f"feature{suffix}"] = column.label
        for key, values in _describe_axis(column, cuts).items():
            columns[key + suffix] = values.take(bins[axis])
    return columns


def compute_bin_weights(state: ExplainerState) -> list[Floats]:
    """Return each term's w per bin. Support varies within a numeric bin, so there it is 1."""
    engine = state.engine
    assert isinstance(engine, TableEngine)

    def compute_support(term: Term) -> Floats:
        joint = np.ones(1)
        for feature, cuts in zip(term.features, term.cuts, strict=True):
            steps = engine.relaxed_support.get_steps(feature)
            support = steps.support[assign_bins(steps.cuts, np.append([np.nan, 0], cuts))]
            if state.model.schema.columns[feature].levels is None:
                support[1:] = 1.0
            joint = np.minimum.outer(joint, support).ravel()
        return joint

    return [
        weights * compute_support(term)
        for term, weights in zip(engine.terms, engine.shrinkage_weights, strict=True)
    ]


def create_support_table(state: ExplainerState) -> pd.DataFrame:
    """Return the intervals of each numeric feature's training range where support is below 1.

    An empty edge means the training minimum or maximum, which is one applicant's own value.
    """
    engine = state.engine
    applied = engine.relaxed_support if isinstance(engine, TableEngine) else engine.support
    records = []
    for feature, (column, histogram) in enumerate(state.features):
        if histogram.n_levels is None:
            cuts, support, flags = applied.get_steps(feature)
            is_inside = (cuts > histogram.minimum) & (cuts <= histogram.maximum)
            edges = np.r_[np.nan, np.where(is_inside, cuts, np.nan), np.nan]
            sparse_bins = np.flatnonzero((support[1:] < 1) & (flags[1:] & (OOV | MISSING) == 0))
            records += [(column.label, edges[i], edges[i + 1], support[i + 1]) for i in sparse_bins]
    return pd.DataFrame(records, columns=["feature", "lower", "upper", "s"])


def create_combination_table(state: ExplainerState) -> pd.DataFrame:
    """Return the sparse regions. `expected` is their row count if the features were independent."""
    records = []
    for region in state.statistics.sparse_regions or ():
        record: list[Any] = []
        for feature, lower, upper in zip(region.features, region.lower, region.upper, strict=True):
            column = state.model.schema.columns[feature]
            record += [column.label, _format_range(column, lower, upper)]
        records.append([*record, round(region.row_count), region.expected_count])
    names = ["feature", "values", "other", "other_values", "rows", "expected"]
    return pd.DataFrame(records, columns=names).astype({"rows": int, "expected": float})


def create_baseline_table(state: ExplainerState) -> pd.DataFrame:
    """Return each feature's mean contribution in each group that an applicant is compared with."""
    means = {name: values[0] for name, values in state.profile.baselines.items()}
    return pd.DataFrame({"feature": state.model.schema.labels, **means})


def _describe_axis(column: Column, cuts: Floats) -> dict[str, "pd.Index[Any]"]:
    if column.levels is not None:
        names = [*map(str, column.levels.values), "(unseen)"]
        lower = upper = np.full(len(names), np.nan)
    else:
        lower = np.append(-np.inf, cuts)
        upper = np.append(cuts, np.inf)
        names = list(map(_format_interval, lower, upper))
    return {
        "bin": pd.Index(["(missing)", *names]),
        "lower": pd.Index(np.append(np.nan, lower)),
        "upper": pd.Index(np.append(np.nan, upper)),
    }


def _format_range(column: Column, lower: float, upper: float) -> str:
    if np.isnan(lower):
        return "(missing)"
    return (
        _format_interval(lower, upper)
        if column.levels is None
        else str(column.levels.values[int(lower)])
    )


def _format_interval(lower: float, upper: float) -> str:
    """Format `lower <= x < upper` with short numbers. An upper edge just above 5 becomes "5]"."""
    start, stop = (0.0 if abs(edge) < 1e-30 else float(f"{edge:.12g}") for edge in (lower, upper))
    opening = "(" if lower > start or np.isinf(lower) else "["
    return f"{opening}{start:.12g}, {stop:.12g}{']' if upper > stop else ')'}"
