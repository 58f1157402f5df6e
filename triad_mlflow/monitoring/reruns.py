"""Choosing a period's result when several runs have rows of it.

Runs are compared without storing any row. A *signature* holds, for each of 256 buckets of row
hashes, the rounded logarithm of the smallest hash, as HyperLogLog does. More rows can only raise an
entry, so a lower one proves a missing row.
"""

import base64
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from triad_mlflow.core.binning import MIN_ANONYMOUS_COUNT
from triad_mlflow.core.overlap import DistinctRowSample
from triad_mlflow.monitoring.summary_types import (
    STATUSES,
    Coverage,
    MonitorSummary,
    PeriodResult,
    RowSet,
)

_ROW_SET_NOUNS: dict[RowSet, str] = {"rows": "rows", "labelled_rows": "outcomes"}
_BUCKET_COUNT = 256
_STEPS_PER_BIT = 2
# Beyond this ratio of row counts, signatures may not show that the smaller set is missing.
_MAX_VERIFIABLE_RATIO = 10


def compute_coverage(sample: DistinctRowSample) -> Coverage:
    """Return the count and the signature, which is None if it would identify individuals."""
    if sample.row_count < MIN_ANONYMOUS_COUNT:
        return {"count": sample.row_count, "signature": None}
    steps = _STEPS_PER_BIT * (64 - np.log2(sample.hashes + 1.0))
    buckets = (sample.hashes % np.uint64(_BUCKET_COUNT)).astype(np.int64)
    signature = np.zeros(_BUCKET_COUNT, np.uint8)
    np.maximum.at(signature, buckets, 1 + steps.astype(np.uint8))
    return {"count": sample.row_count, "signature": _encode_signature(signature)}


def merge_results(old: PeriodResult | None, new: PeriodResult, on_conflict: str) -> PeriodResult:
    """Return the result to display, whose `other_view` describes the other one.

    `new` replaces `old` if it has all of its rows and outcomes, and is set aside if it has the
    same rows and less evidence on them. Anything else is a conflict.

    Args:
        old: The period's result in the history.
        new: Its result in the current run.
        on_conflict: "keep" displays the result with the worse status, or else the larger one.
            "replace" displays `new`. "ask" raises.

    Raises:
        ValueError: There is a conflict, and `on_conflict` is "ask".
    """
    if old is None or not old["rows"]:
        return new
    if not new["rows"]:
        return old
    if on_conflict != "replace" and (missing := _find_missing_evidence(old, new)):
        return _attach_other_result(old, new, reason=missing, is_replaced=False)
    conflict = _describe_conflict(old, new)
    if conflict is None:
        return _attach_other_result(new, old, reason="rerun", is_replaced=True)
    if on_conflict == "replace":
        return _attach_other_result(new, old, reason="replaced", is_replaced=True)
    if on_conflict == "ask":
        raise ValueError(
            f"{old['period']} was already monitored in run {old['run_id']}, {conflict}. Pass all "
            "of that period's rows and outcomes in one run. Or pass --on-conflict keep to keep "
            "both results, or --on-conflict replace if this data corrects the earlier data."
        )
    displayed, other = sorted([new, old], key=_get_display_priority)
    result = _attach_other_result(displayed, other, reason="part", is_replaced=False)
    result["coverage"] = {
        row_set: _merge_coverage(_get_coverage(old, row_set), _get_coverage(new, row_set))
        for row_set in _ROW_SET_NOUNS
    }
    return result


def collect_earlier_results(summaries: Sequence[MonitorSummary]) -> dict[int, PeriodResult]:
    """Return the results by period number, from the summaries of runs that may have raced."""
    candidates: dict[int, list[tuple[PeriodResult, set[str]]]] = defaultdict(list)
    for summary in summaries:
        known_run_ids = {run["id"] for run in summary["runs"]}
        for period in summary["periods"]:
            if period["run_id"]:
                candidates[period["number"]].append((period, known_run_ids))

    results = {}
    for number, pairs in candidates.items():
        result, known_run_ids = pairs[0]
        for other, other_run_ids in pairs[1:]:
            # A summary that knew the other result's run has already chosen between the two.
            if result["run_id"] in other_run_ids:
                result = other
            elif other["run_id"] not in known_run_ids:
                result = merge_results(result, other, "keep")
            known_run_ids = known_run_ids | other_run_ids
        results[number] = result
    return results


def _find_missing_evidence(old: PeriodResult, new: PeriodResult) -> str | None:
    """Return what `new` lacks if it only repeats the rows of `old`: outcomes, policy or pool."""

    def has_same_rows(row_set: RowSet) -> bool:
        return _contains_rows(old, new, row_set) and _contains_rows(new, old, row_set)

    def has_outcomes(result: PeriodResult) -> bool:
        return _get_coverage(result, "labelled_rows")["count"] > 0

    if not has_same_rows("rows"):
        return None
    if has_outcomes(old) and not has_outcomes(new):
        return "outcomes"
    if not has_same_rows("labelled_rows"):
        return None
    if new["status"] == "no policy" and old["status"] not in ("no policy", "thin"):
        return "policy"
    return "pool" if _get_evaluated_row_count(new) < _get_evaluated_row_count(old) else None


def _describe_conflict(old: PeriodResult, new: PeriodResult) -> str | None:
    """Return why `new` cannot silently replace `old`, or None if it can."""
    for row_set, noun in _ROW_SET_NOUNS.items():
        if not _contains_rows(new, old, row_set):
            old_count = _get_coverage(old, row_set)["count"]
            new_count = _get_coverage(new, row_set)["count"]
            return f"with {old_count:,} {noun} that are not all among this run's {new_count:,}"
    if old["status"] != "breach" or new["status"] == "breach":
        return None
    if "settings" in old and old["settings"] != new.get("settings"):
        return "and was in breach under another policy or other options"
    if _get_evaluated_row_count(new) < _get_evaluated_row_count(old):
        return f"and was in breach in a pool of {_get_evaluated_row_count(old):,} rows"
    if new["rows"] > _MAX_VERIFIABLE_RATIO * old["rows"]:
        return f"and was in breach on {old['rows']:,} rows that may not be among this run's"
    return None


def _contains_rows(outer: PeriodResult, inner: PeriodResult, row_set: RowSet) -> bool:
    """Return False if the counts, the signatures or else the dates show a row only in `inner`."""
    outer_rows = _get_coverage(outer, row_set)
    inner_rows = _get_coverage(inner, row_set)
    if outer_rows["count"] < inner_rows["count"]:
        return False
    if outer_rows["signature"] and inner_rows["signature"]:
        outer_signature = _decode_signature(outer_rows["signature"])
        return bool((outer_signature >= _decode_signature(inner_rows["signature"])).all())
    if not inner_rows["count"]:
        return True
    assert outer["days"] is not None
    assert inner["days"] is not None
    return outer["days"][0] <= inner["days"][0] and inner["days"][1] <= outer["days"][1]


def _get_coverage(result: PeriodResult, row_set: RowSet) -> Coverage:
    if row_set in result.get("coverage", {}):
        return result["coverage"][row_set]
    # Release 0.2 stored only the counts.
    return {"count": result["metrics"].get(row_set, 0), "signature": None}


def _merge_coverage(first: Coverage, second: Coverage) -> Coverage:
    """Return the coverage of the union. Its count is a lower bound, as the parts may overlap."""
    encoded = filter(None, [first["signature"], second["signature"]])
    signatures = list(map(_decode_signature, encoded))
    return {
        "count": max(first["count"], second["count"]),
        "signature": _encode_signature(np.max(signatures, axis=0)) if signatures else None,
    }


def _encode_signature(signature: NDArray[np.uint8]) -> str:
    return base64.b64encode(signature.tobytes()).decode()


def _decode_signature(text: str) -> NDArray[np.uint8]:
    return np.frombuffer(base64.b64decode(text), np.uint8)


def _get_evaluated_row_count(result: PeriodResult) -> int:
    return int(result["metrics"].get("pooled_rows", result["rows"]))


def _get_display_priority(result: PeriodResult) -> tuple[int, int, int]:
    """Return a sort key: breaches, then warnings, then the most rows and outcomes."""
    severity = min(STATUSES.index(result["status"]), STATUSES.index("warn") + 1)
    return severity, -result["rows"], -result["metrics"].get("labelled_rows", 0)


def _attach_other_result(
    displayed: PeriodResult, other: PeriodResult, *, reason: str, is_replaced: bool
) -> PeriodResult:
    other_view = {
        "run_id": other["run_id"],
        "rows": other["rows"],
        "days": other["days"],
        "status": other["status"],
        "why": reason,
        "replaced": is_replaced,
    }
    return {**displayed, "other_view": other_view}
