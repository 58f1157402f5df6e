"""Measures from which sides a model cites each feature, so that any code book can be validated."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, get_args

import numpy as np

from triad_mlflow.core.arrays import Batch, Bools, Flags, Floats
from triad_mlflow.core.attribution import Attribution, Channels
from triad_mlflow.core.ranking import INSUFFICIENT_MISSING
from triad_mlflow.data.rows import Rows
from triad_mlflow.explain.state import ExplainerState
from triad_mlflow.models.sides import SideFinder
from triad_mlflow.reasons.policy import Orientation, ReasonPolicy
from triad_mlflow.reasons.wording import MISSING_SIDE, SIDE_NAMES, ReasonStatistics

_SYNTHETIC_ROW_COUNT = 5000
_MAX_MEASURED_ROWS = 20_000


class AttributedRows(NamedTuple):
    """The parts of an explanation that decide which features its rows cite."""

    inputs: Rows
    batch: Batch
    f: Floats
    flags: Flags
    output: Floats
    has_weight: Bools


def add_reason_statistics(
    state: ExplainerState, rows: AttributedRows | None = None
) -> ExplainerState:
    """Return `state` with statistics for both orientations, of `rows` or else of synthetic ones."""
    is_synthetic = rows is None
    rows = rows or _attribute_synthetic_rows(state)
    stored = state.policy
    finder = state.side_finder
    statistics = {}
    for orientation in get_args(Orientation):
        policy = (
            stored if stored and stored.orientation == orientation else ReasonPolicy(orientation)
        )
        statistics[orientation] = _count_reasons(
            state, finder, replace(policy, codebook=None), rows
        )
    profile = replace(
        state.profile, reason_statistics=statistics, has_synthetic_reasons=is_synthetic
    )
    if stored and stored.codebook:
        # Groups and shared statements free slots for features that are otherwise never cited.
        grouped = _count_reasons(replace(state, profile=profile), finder, stored, rows)
        merged = statistics[stored.orientation].merge_with(grouped)
        profile = replace(profile, reason_statistics=statistics | {stored.orientation: merged})
    return replace(state, profile=profile)


def ensure_reason_statistics(state: ExplainerState) -> ExplainerState:
    """Return `state`, or for format 1 a copy that has statistics and no code book."""
    if state.profile.reason_statistics is not None:
        return state
    policy = state.policy and replace(state.policy, codebook=None)
    return add_reason_statistics(replace(state, policy=policy))


def sample_synthetic_rows(state: ExplainerState, row_count: int) -> Rows:
    """Return reproducible rows, with each input sampled independently from its histogram."""
    generator = np.random.default_rng(0)
    return Rows(
        np.array(
            [histogram.sample_values(row_count, generator) for _, histogram in state.input_features]
        )
    )


def _attribute_synthetic_rows(state: ExplainerState) -> AttributedRows:
    inputs = sample_synthetic_rows(state, _SYNTHETIC_ROW_COUNT)
    scored = state.model.predictor.score_rows(inputs)
    attribution = state.engine.compute_attribution(scored.batch)
    output = state.model.output_transform.compute_output(scored.scores)
    return AttributedRows(
        inputs, scored.batch, attribution.f, attribution.flags, output, np.ones(len(output), bool)
    )


def _count_reasons(
    state: ExplainerState, finder: SideFinder, policy: ReasonPolicy, rows: AttributedRows
) -> ReasonStatistics:
    """Return how often `rows` cite each feature from each side under `policy`."""
    indices = policy.select_rows(rows.output)
    indices = indices[rows.has_weight[indices]]
    if len(indices) > _MAX_MEASURED_ROWS:
        indices = np.sort(
            np.random.default_rng(0).choice(indices, _MAX_MEASURED_ROWS, replace=False)
        )
    batch = rows.batch.take(indices)
    f = rows.f.take(indices, axis=1)
    # The channels decide only the subtype, which is not counted.
    attribution = Attribution(f, f, rows.flags.take(indices, axis=1), Channels(f, f, f))
    find_sides = partial(finder.find_sides, rows.inputs.take(indices), batch, f)
    table = state.create_ranker(policy).rank_reasons(
        Rows(batch.x), attribution, rows.output[indices], find_sides
    )

    row_indices, statement_ids, features = table.flat_indices
    is_missing = table.catalog.subtypes[statement_ids] == INSUFFICIENT_MISSING
    keys = features, np.where(is_missing, MISSING_SIDE, table.catalog.sides[statement_ids])
    counts = np.zeros((len(f), MISSING_SIDE + 1), np.int64)
    np.add.at(counts, keys, 1)
    extremes = np.full((2, *counts.shape), np.nan)
    np.fmin.at(extremes[0], keys, batch.x[features, row_indices])
    np.fmax.at(extremes[1], keys, batch.x[features, row_indices])
    # The extremes are applicants' own values, so only their bins are stored.
    rounded = np.full(extremes.shape, np.nan)
    sides = list(SIDE_NAMES)
    for j in np.flatnonzero(counts[:, sides].any(axis=1)).tolist():
        rounded[:, j, sides] = state.statistics.histograms[j].round_to_bins(extremes[:, j, sides])
    return ReasonStatistics(counts, *rounded)
