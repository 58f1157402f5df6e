"""Formatting a monitor's summary, identically in its report and in a terminal."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from triad_mlflow.monitoring.summary_types import (
    MonitorStatus,
    MonitorSummary,
    PeriodResult,
    get_outcome_metric_names,
)
from triad_mlflow.reporting.formatting import (
    format_contribution,
    format_failed_checks,
    format_number,
    format_percent,
)

STATUS_HEADLINES = {
    "breach": "In breach",
    "warn": "Within limits, with a warning",
    "not assessed": "Performance not yet assessed",
    "pass": "Within limits",
    "no policy": "No policy applied",
}
_STATUS_PHRASES = {
    "breach": "in breach",
    "warn": "with a warning",
    "not assessed": "awaiting outcomes",
    "pass": "within limits",
    "no policy": "without a policy",
    "thin": "with insufficient volume",
    "absent": "without rows",
}
_SET_ASIDE_PHRASES = {
    "outcomes": "without their outcomes",
    "policy": "without a policy",
    "pool": "without the other periods of their pool",
}
_MAX_CAUSE_LENGTH = 250


def get_period(periods: Sequence[PeriodResult], label: str) -> PeriodResult:
    """Return the period with a label such as "2026-03"."""
    return next(period for period in periods if period["period"] == label)


def get_latest_run_periods(summary: MonitorSummary) -> list[PeriodResult]:
    """Return the latest run's results in order, including those that were set aside."""
    run_id = summary["runs"][-1]["id"]
    periods = [period for period in summary["periods"] if period["run_id"] == run_id]
    return sorted(periods + summary["set_aside"], key=lambda period: period["number"])


def format_status(summary: MonitorSummary) -> tuple[str, str]:
    """Return the version's status as a headline, and the sentences under it."""
    status = summary["status"]
    periods = summary["periods"]
    latest = get_period(periods, status["period"])
    headline = STATUS_HEADLINES[status["status"]]
    if status["since"]:
        headline += f" since {get_period(periods, status['since'])['name']}"

    sentences = [f"The latest period is {latest['name']}."]
    if latest.get("awaits_outcomes") and status["assessed_period"]:
        assessed = get_period(periods, status["assessed_period"])
        sentences.append(f"Performance was last assessed for {assessed['name']}.")
    elif latest.get("awaits_outcomes"):
        sentences.append("No period has enough outcomes to assess performance.")
    counts = Counter(period["status"] for period in get_latest_run_periods(summary))
    parts = [f"{counts[key]} {phrase}" for key, phrase in _STATUS_PHRASES.items() if counts[key]]
    span = " to ".join(dict.fromkeys(summary["runs"][-1]["periods"]))
    sentences.append(f"This run covers {span}: {', '.join(parts)}.")
    return headline, " ".join(sentences)


def describe_breach_cause(periods: Sequence[PeriodResult], status: MonitorStatus) -> str | None:
    """Return the first failed limit of the latest period in breach, if the status is a breach."""
    if status["breach_period"] is None:
        return None
    first_failure = format_failed_checks(get_period(periods, status["breach_period"])["checks"])[0]
    return first_failure.removeprefix("overall: ")[:_MAX_CAUSE_LENGTH]


def build_period_columns(summary: MonitorSummary) -> dict[str, Callable[[PeriodResult], str]]:
    """Return, by title, a formatter for each headline metric that some period has."""
    is_classifier = bool(summary["model"]["classes"])
    expected_name, _, observed_name = get_outcome_metric_names(is_classifier)
    format_rate = partial(format_percent, digits=1)
    format_shift = partial(format_contribution, score_sd=summary["model"]["score_sd"])
    columns: dict[str, tuple[str, Callable[..., str]]] = {
        "Rows": ("rows", format_number),
        "Score shift": ("score_shift", format_shift),
        "Guessed": ("mass_D", format_percent),
        "Adverse": ("adverse_rate", format_rate),
        "Expected": (expected_name, format_rate if is_classifier else format_number),
        "Observed": (observed_name, format_rate if is_classifier else format_number),
    }

    def format_metric(name: str, format_value: Callable[..., str], period: PeriodResult) -> str:
        """Mark the outcome of an immature period with *, and a pooled period's rows with †."""
        value = period["metrics"].get(name)
        text = format_value(value)
        if name == observed_name and value is not None and not period["mature"]:
            return f"{text}*"
        return f"{text}†" if name == "rows" and "pool" in period else text

    return {
        title: partial(format_metric, name, format_value)
        for title, (name, format_value) in columns.items()
        if any(name in period["metrics"] for period in summary["periods"])
    }


def iter_run_notes(summary: MonitorSummary) -> Iterator[str]:
    """Yield the caveats on the latest run and on the history."""
    run = summary["runs"][-1]
    run_periods = get_latest_run_periods(summary)
    evaluated = [period for period in summary["periods"] if "signals" in period]
    if join := run["outcomes"]:
        yield (
            f"{join['matched']:,} of the {join['known']:,} outcomes in {join['name']} matched one "
            f"of the {sum(period['rows'] for period in run_periods):,} rows."
        )
    if immature := [period for period in evaluated if not period["mature"]]:
        yield (
            f"Outcomes are incomplete for {_format_periods(immature)}. Limits on outcomes only "
            "warn there, except that AUC and KS can breach once half of the outcomes are known."
        )
    if pooled := [period for period in evaluated if "pool" in period]:
        yield (
            f"† Periods of under {summary['thin_rows']} rows are pooled with other small periods, "
            f"and show the pool's metrics: {_format_periods(pooled)}."
        )
    if thin := [period for period in summary["periods"] if period["status"] == "thin"]:
        yield (
            f"The {sum(period['rows'] for period in thin):,} rows of {_format_periods(thin)} are "
            "too few to pass. Run them again with other small periods, or with a longer period."
        )
    if run.get("assumed_utc"):
        yield "Timestamps were assigned to periods in UTC. For another zone, pass --timezone."
    if any(period["metrics"].get("observed_bad_rate") == 1 for period in run_periods):
        yield "In some periods every outcome is bad. Include the good outcomes, not only defaults."
    yield from _iter_rerun_notes(summary["periods"], run["id"])
    if (summary["policy"] or {}).get("baseline"):
        yield "The policy's baseline limits apply only to the gate, and were not checked."
    for run_id in summary["lost_runs"]:
        yield f"The artifacts of run {run_id} are gone, so periods that only it held are not shown."


def _iter_rerun_notes(periods: Sequence[PeriodResult], run_id: str) -> Iterator[str]:
    """Yield a note on the periods that both the run `run_id` and another run evaluated."""
    by_reason: dict[str, list[PeriodResult]] = defaultdict(list)
    for period in periods:
        other = period.get("other_view")
        if not other or run_id not in (period["run_id"], other["run_id"]):
            continue
        if other["why"] == "replaced" or not other["replaced"]:
            by_reason[other["why"]].append(period)

    for period in by_reason["part"]:
        other = period["other_view"]
        yield (
            f"{period['period']} was monitored in parts, and shows only the {period['rows']:,} "
            f"rows of {' to '.join(period['days'] or ())}. Another run had {other['rows']:,} of "
            f"{' to '.join(other['days'])}, with the status “{other['status']}”. Run it again "
            "with all its rows and outcomes."
        )
    for reason, phrase in _SET_ASIDE_PHRASES.items():
        if by_reason[reason]:
            span = _format_periods(by_reason[reason])
            yield f"The same rows were passed {phrase}, so the earlier result of {span} is kept."
    if replaced := by_reason["replaced"]:
        yield f"As requested, this run replaced the earlier result of {_format_periods(replaced)}."


def _format_periods(periods: Sequence[PeriodResult]) -> str:
    if len(periods) == 1:
        return periods[0]["period"]
    return f"{len(periods)} periods from {periods[0]['period']} to {periods[-1]['period']}"
