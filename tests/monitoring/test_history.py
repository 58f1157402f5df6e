"""The status of a monitoring history, and runs that repeat a period."""

import json

import pandas as pd
import pytest

from tests.monitoring.helpers import (
    DRAWS,
    MONTH,
    SHUFFLED_OUTCOMES,
    STARTER_POLICY,
    YEAR,
    get_statuses,
    run_monitor,
)
from triad_mlflow.monitoring.summary_types import MonitorSummary, PeriodResult
from triad_mlflow.reporting.html import render_monitor_report
from triad_mlflow.reporting.monitor_formatting import iter_run_notes

AUC_POLICY = {"limits": {"roc_auc": {"min": 0.7}}}
CORRUPTED = YEAR.assign(experience=YEAR["experience"] * 100)


def get_banner(result):
    page = render_monitor_report(result.summary)
    return page.partition('<div class="verdict ')[2].partition("</div>")[0]


def test_summary_is_strict_json_with_declared_keys():
    summary = run_monitor(YEAR[:1540], policy=STARTER_POLICY).summary
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    assert summary.keys() == MonitorSummary.__required_keys__
    assert all(period.keys() <= PeriodResult.__optional_keys__ for period in summary["periods"])


@pytest.mark.slow
def test_status_rerun_of_early_period_keeps_current_breach():
    frame = pd.concat([YEAR[MONTH <= 2], CORRUPTED[(MONTH == 3) | (MONTH == 4)]])
    first = run_monitor(frame, policy=STARTER_POLICY)
    result = run_monitor(YEAR[MONTH == 1], policy=STARTER_POLICY, after=first)
    assert (result.verdict, result.status) == ("passed", "breach")
    assert get_banner(result).startswith('breached"><strong>In breach since March 2026')
    assert "experience" in get_banner(result)
    assert run_monitor(YEAR[MONTH == 5], policy=STARTER_POLICY, after=result).status == "pass"


def test_status_performance_breach_persists_while_later_periods_await_outcomes():
    frame = YEAR.assign(bad=SHUFFLED_OUTCOMES.mask(MONTH > 2))[MONTH <= 4]
    result = run_monitor(frame, policy=AUC_POLICY)
    assert get_statuses(result) == ["breach"] * 2 + ["not assessed"] * 2
    assert (result.status, result.summary["status"]["since"]) == ("breach", "2026-01")


def test_status_outcome_limit_without_outcomes_is_not_assessed():
    result = run_monitor(YEAR[:3000], policy=AUC_POLICY, target=None)
    assert (result.verdict, result.status, result.passed) == ("not assessed", "not assessed", True)
    assert get_banner(result).startswith('open"><strong>Performance not yet assessed')
    assert run_monitor(YEAR[:3000], policy={"limits": {"mass_D": {"max": 0.9}}}).status == "pass"


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (YEAR[1000:1150], "1,000 rows that are not all among this run's 150"),
        (YEAR[300:1500], "1,000 rows that are not all among this run's 1,200"),
        (
            CORRUPTED[:1000].assign(bad=SHUFFLED_OUTCOMES.mask(DRAWS > 0.02)),
            "1,000 outcomes that are not all",
        ),
    ],
    ids=["smaller file", "larger file", "fewer outcomes"],
)
def test_rerun_other_part_of_period_does_not_erase_breach(frame, message):
    first = run_monitor(CORRUPTED[:1000], policy=STARTER_POLICY)
    options = {"policy": STARTER_POLICY, "after": first}
    with pytest.raises(ValueError, match=f"2026-01 was already monitored in run r, with {message}"):
        run_monitor(frame, **options)

    merged = run_monitor(frame, on_conflict="keep", **options)
    assert (merged.status, merged.periods["rows"].tolist()) == ("breach", [1000])
    notes = list(iter_run_notes(merged.summary))
    assert any("2026-01 was monitored in parts" in note for note in notes)
    (period,) = merged.summary["periods"]
    assert {period["run_id"], period["other_view"]["run_id"]} == {first.run_id, merged.run_id}

    replaced = run_monitor(frame, on_conflict="replace", **options)
    assert replaced.periods["run_id"].tolist() == [replaced.run_id]


def test_rerun_same_rows_with_less_evidence_keeps_breach():
    frame = YEAR.assign(bad=SHUFFLED_OUTCOMES)[:1500]
    first = run_monitor(frame, policy=AUC_POLICY)
    assert run_monitor(frame, policy=AUC_POLICY, target=None, after=first).status == "breach"
    assert run_monitor(frame, after=first).status == "breach"
    with pytest.raises(ValueError, match="in breach under another policy"):
        run_monitor(frame, policy={"limits": {"roc_auc": {"min": 0.1}}}, after=first)


def test_rerun_with_more_rows_and_outcomes_replaces_period():
    partial = YEAR[:700].assign(bad=YEAR["bad"].mask(DRAWS > 0.3))
    first = run_monitor(partial, policy=STARTER_POLICY)
    complete = YEAR[:1500].sample(frac=1, random_state=0)
    result = run_monitor(complete, policy=STARTER_POLICY, after=first)
    assert result.periods[["rows", "labelled_rows"]].to_numpy().tolist() == [[1500, 1500]]
