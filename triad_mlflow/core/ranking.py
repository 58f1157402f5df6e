"""Kernels that select each row's most adverse factors, and the statement for each.

Statements are numbered by feature, then subtype, then side. Each feature has one more statement
for a missing value, and the statements for individual missing codes follow those of all features.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triad_mlflow.core.arrays import Bools, Flags, Floats, Ints
from triad_mlflow.core.runtime import inline_kernel, kernel
from triad_mlflow.core.support import LOW_DATA, MISSING

DEROGATORY, INSUFFICIENT_DENSITY, UNSTABLE, INSUFFICIENT_MISSING = range(4)
NO_SIDE, LOW, HIGH = range(3)
SIDE_COUNT = 3
STATEMENTS_PER_FEATURE = SIDE_COUNT * INSUFFICIENT_MISSING + 1
# Sides are expensive, so one is computed only after `select_reasons` has requested it.
UNKNOWN_SIDE = -1
REQUESTED_SIDE = -2

Sides = NDArray[np.int8]
"""The side of each value, of shape (rows, features)."""


class StatementIndex(NamedTuple):
    """The arrays from which the kernels select a statement and detect repeated ones."""

    members: Ints  # The feature indices of each factor, concatenated.
    member_offsets: Ints
    is_always_cited: Bools  # Per factor.
    is_numeric: Bools  # Per feature.
    missing_codes: Floats  # The codes of each feature that have a statement, concatenated.
    code_offsets: Ints
    wording_ids: Ints  # Per statement: an id for its code and one for its text, or -1.
    uses_unstable: bool  # Whether an unsupported effect of a common value is called unstable.


class SelectionRule(NamedTuple):
    """The parameters of reason selection. Each `min_` field is a threshold on the shortfall."""

    max_reason_count: int
    theta_rel: float
    adverse_sign: float
    min_shortfall: float
    min_first_shortfall: float
    min_always_cited_shortfall: float


@inline_kernel
def _select_statement(
    index: StatementIndex,
    factor: int,
    shortfalls: Floats,
    row: int,
    x: Floats,
    f: Floats,
    information: Floats,
    flags: Flags,
    sides: Sides,
    theta_rel: float,
) -> int:
    """Return the statement of a factor's most adverse member, or -1 after requesting its side."""
    total = missing_total = unsupported_total = 0.0
    worst_observed = worst_missing = -1
    for position in range(index.member_offsets[factor], index.member_offsets[factor + 1]):
        feature = index.members[position]
        shortfall = shortfalls[feature]
        if shortfall <= 0:
            continue
        total += shortfall
        if flags[feature, row] & MISSING:
            missing_total += shortfall
            unsupported_total += shortfall
            if worst_missing < 0 or shortfall > shortfalls[worst_missing]:
                worst_missing = feature
        else:
            contribution = f[feature, row]
            fraction = abs(1 - information[feature, row] / contribution) if contribution else 1
            unsupported_total += shortfall * fraction
            if worst_observed < 0 or shortfall > shortfalls[worst_observed]:
                worst_observed = feature

    if missing_total > total / 2:
        for code in range(index.code_offsets[worst_missing], index.code_offsets[worst_missing + 1]):
            if index.missing_codes[code] == x[worst_missing, row]:
                return len(x) * STATEMENTS_PER_FEATURE + code
        return worst_missing * STATEMENTS_PER_FEATURE + SIDE_COUNT * INSUFFICIENT_MISSING

    subtype = DEROGATORY
    if unsupported_total >= theta_rel * total:
        is_unstable = index.uses_unstable and not flags[worst_observed, row] & LOW_DATA
        subtype = UNSTABLE if is_unstable else INSUFFICIENT_DENSITY
    side = sides[row, worst_observed] if index.is_numeric[worst_observed] else NO_SIDE
    if side < 0:
        sides[row, worst_observed] = REQUESTED_SIDE
        return -1
    return worst_observed * STATEMENTS_PER_FEATURE + SIDE_COUNT * subtype + side


@inline_kernel
def _is_repeated(
    wording_ids: Ints, statement: int, selected: Ints, row: int, count: int, ignore_code: bool
) -> bool:
    """Return whether `statement` has the code or text of one of the row's first `count` reasons."""
    for slot in range(count):
        for part in range(1 if ignore_code else 0, 2):
            wording_id = wording_ids[statement, part]
            if wording_id >= 0 and wording_id == wording_ids[selected[row, slot], part]:
                return True
    return False


@kernel
def select_reasons(
    index: StatementIndex,
    rule: SelectionRule,
    baseline: Floats,
    ranked_f: Floats,
    x: Floats,
    f: Floats,
    information: Floats,
    flags: Flags,
    sides: Sides,
    row_indices: Ints,
    selected: Ints,
    amounts: Floats,
) -> None:
    """Write the rows' statements into `selected`, and contribution and shortfall into `amounts`.

    Factors are ranked by the shortfall of `ranked_f` from `baseline`, and ties go to the earlier
    one. A row that requests a side is left empty, and must be passed again once `sides` has it.
    """
    factor_count = len(index.is_always_cited)
    feature_shortfalls = np.empty(len(x))
    shortfalls = np.empty(factor_count)
    candidates = np.empty(factor_count, np.int64)
    has_always_cited = index.is_always_cited.any()
    members = index.members
    offsets = index.member_offsets
    for row in row_indices:
        candidate_count = selected_count = pending_count = 0
        for feature in range(len(feature_shortfalls)):
            difference = ranked_f[feature, row] - baseline[feature]
            feature_shortfalls[feature] = rule.adverse_sign * difference
        for factor in range(factor_count):
            shortfall = 0.0
            for position in range(offsets[factor], offsets[factor + 1]):
                shortfall += feature_shortfalls[members[position]]
            shortfalls[candidate_count] = shortfall
            candidates[candidate_count] = factor
            candidate_count += shortfall >= rule.min_always_cited_shortfall

        for _ in range(candidate_count):
            best = 0
            shortfall = shortfalls[0]
            for position in range(1, candidate_count):  # Faster than slicing for np.argmax.
                best = position if shortfalls[position] > shortfall else best
                shortfall = max(shortfall, shortfalls[position])
            factor = candidates[best]
            shortfalls[best] = 0.0
            used_count = selected_count + pending_count
            threshold = rule.min_shortfall if used_count else rule.min_first_shortfall
            if used_count >= rule.max_reason_count or shortfall < threshold:
                if not has_always_cited:
                    break
                if not index.is_always_cited[factor]:
                    continue
            statement = _select_statement(
                index,
                factor,
                feature_shortfalls,
                row,
                x,
                f,
                information,
                flags,
                sides,
                rule.theta_rel,
            )
            if statement < 0:
                pending_count += 1
                continue
            # An always-cited factor is dropped for a repeated text, but not for a shared code.
            is_required = index.is_always_cited[factor]
            if _is_repeated(
                index.wording_ids, statement, selected, row, selected_count, is_required
            ):
                continue
            contribution = 0.0
            for position in range(offsets[factor], offsets[factor + 1]):
                contribution += ranked_f[members[position], row]
            selected[row, selected_count] = statement
            amounts[0, row, selected_count] = contribution
            amounts[1, row, selected_count] = shortfall
            selected_count += 1

        if pending_count:
            for slot in range(selected_count):
                selected[row, slot] = -1
                amounts[0, row, slot] = amounts[1, row, slot] = np.nan


@kernel
def count_agreements(keys: Ints, selected: Ints, other_selected: Ints, counts: Floats) -> None:
    """Add 1 to `counts` where a statement shares one of its `keys` with another of its row."""
    for row in range(len(selected)):
        for slot in range(selected.shape[1]):
            agrees = False
            for part in range(keys.shape[1]):
                key = keys[selected[row, slot], part]
                for other_slot in range(other_selected.shape[1]):
                    agrees |= (key >= 0) & (key == keys[other_selected[row, other_slot], part])
            counts[row, slot] += agrees
