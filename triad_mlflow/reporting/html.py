"""The self-contained HTML reports of the gate and the monitor."""

import base64
import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, Literal

import jinja2
from markupsafe import Markup

from triad_mlflow.evaluation.metric_registry import get_metric
from triad_mlflow.evaluation.summary_types import GateSummary, Record
from triad_mlflow.monitoring.summary_types import (
    MonitorSummary,
    PeriodResult,
    get_outcome_metric_names,
)
from triad_mlflow.reporting import charts, formatting, monitor_formatting, svg, waterfall

# The keys name templates, and are the `section` of findings.
_GATE_SECTIONS = {
    "file": "The model file",
    "checks": "Checks",
    "outcomes": "Did the score come true?",
    "segments": "Groups",
    "baseline": "Against the baseline",
    "drift": "Drift since training",
    "mass": "Where effects come from",
    "doubts": "Why does the model guess?",
    "reasons": "Reasons",
    "directions": "Effects that change direction",
    "cases": "Rows to look at",
    "shapes": "What each feature does",
    "audit": "Reconciliation and shrinkage",
    "provenance": "Provenance and limits",
}
_MONITOR_SECTIONS = {
    "periods": "Period by period",
    "causes": "What moved the score",
    "score": "Scores and decisions",
    "outcomes": "Outcomes",
    "reasons": "Reasons",
    "groups": "Groups",
    "checks": "Breaches and warnings",
    "runs": "Runs and provenance",
}
_MAX_SHORT_NAME_LENGTH = 14
_MAX_PERIODS = 120
_MAX_CHARTS = 6
_MAX_GROUPS = 9


def render_gate_report(summary: GateSummary) -> str:
    """Return report.html."""
    optional_content = {
        "segments": summary["segments"],
        "baseline": summary["baseline"],
        "reasons": summary["model"]["reason_policy"],
    }
    names = list(summary["shapes"])
    names += [group["group"] for segment in summary["segments"] for group in segment["groups"]]
    names += [reason["factor"] for reason in summary["reasons"] or ()]
    sections = _select_sections(_GATE_SECTIONS, optional_content)
    return _render_page("report.html", {**summary, "summary": summary, "sections": sections}, names)


def render_monitor_report(summary: MonitorSummary) -> str:
    """Return monitor.html, which displays the latest periods."""
    periods = summary["periods"][-_MAX_PERIODS:]
    features = _build_feature_series(periods, summary["feature_figures"])
    reasons = _build_reason_series(periods)
    groups = _build_group_series(periods)
    checks = _collect_flagged_checks(periods)
    optional_content = {"reasons": reasons, "groups": groups, "checks": checks}
    factors = sorted(reasons, key=lambda factor: -_compute_range(reasons[factor]))
    context = {
        **summary,
        "summary": summary,
        "periods": periods,
        "sections": _select_sections(_MONITOR_SECTIONS, optional_content),
        "latest": next((period for period in reversed(periods) if "signals" in period), None),
        "features": features,
        "top_features": _rank_features(summary, features)[:_MAX_CHARTS],
        "reasons": reasons,
        "top_factors": factors[:_MAX_CHARTS],
        "groups": groups,
        "max_groups": _MAX_GROUPS,
        "checks": checks,
        "outcome_names": get_outcome_metric_names(bool(summary["model"]["classes"])),
    }
    names = [*features, *reasons, *(name for series in groups.values() for name in series)]
    return _render_page("monitor/page.html", context, names)


def _select_sections(
    titles: dict[str, str], optional_content: Mapping[str, object]
) -> dict[str, str]:
    """Return `titles` without the sections whose entry in `optional_content` is empty."""
    return {name: title for name, title in titles.items() if optional_content.get(name, True)}


def _render_page(template: str, context: Mapping[str, object], names: Sequence[str]) -> str:
    """Render a template. The length of the `names` in its tables decides its narrow layout."""
    has_long_names = any(len(name) > _MAX_SHORT_NAME_LENGTH for name in names)
    page = _get_environment().get_template(template).render(context, long_names=has_long_names)
    return re.sub(r"\n\s*\n", "\n", page)


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("triad_mlflow.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    script = Markup(files(__package__).joinpath("templates/report.js").read_text("utf-8"))
    environment.globals |= {
        "charts": charts,
        "formatting": formatting,
        "monitor_formatting": monitor_formatting,
        "waterfall": waterfall,
        "svg": svg,
        "get_metric": get_metric,
        "get_series": _get_series,
        "script": script,
        # The page's content security policy allows only this script.
        "script_digest": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    environment.filters |= {
        "number": formatting.format_number,
        "percent": formatting.format_percent,
        "effect": formatting.format_contribution,
        "name": _insert_word_breaks,
        "metric_name": lambda name: get_metric(name).label,
    }
    return environment


def _insert_word_breaks(text: object) -> Markup:
    """Escape `text`, and allow line breaks between the words of a long identifier."""
    words = re.split(r"(?<=[_./:])(?=[^\W\d]|\d\D*[_.])|(?<=[a-z])(?=[A-Z])", str(text))
    return Markup("<wbr>").join(words)


def _get_series(records: Sequence[Mapping[str, Any]], *keys: str) -> list[Any]:
    """Return each record's value at the nested `keys`, or None where there is none."""
    values: list[Any] = list(records)
    for key in keys:
        values = [value.get(key) if value else None for value in values]
    return values


def _list_names(periods: Sequence[PeriodResult], key: Literal["features", "reasons"]) -> list[str]:
    """Return the distinct features or factors, in the order of the latest period that has each."""
    return list(dict.fromkeys(name for period in reversed(periods) for name in period.get(key, ())))


def _build_feature_series(
    periods: Sequence[PeriodResult], columns: Sequence[str]
) -> dict[str, list[Record]]:
    """Return each feature's record in every period, with None for the values that it lacks."""
    return {
        name: [
            dict(zip(columns, values, strict=True)) if values else dict.fromkeys(columns)
            for values in _get_series(periods, "features", name)
        ]
        for name in _list_names(periods, "features")
    }


def _build_reason_series(periods: Sequence[PeriodResult]) -> dict[str, list[float | None]]:
    """Return each factor's `cited_rate` in every period, or None where a period has no metrics."""
    return {
        factor: [
            period["reasons"].get(factor, [0])[0] if "reasons" in period else None
            for period in periods
        ]
        for factor in _list_names(periods, "reasons")
    }


def _build_group_series(periods: Sequence[PeriodResult]) -> dict[str, dict[str, list[Record]]]:
    """Return, by column and group, a record per period, which is empty where it is unreported."""
    series: dict[str, dict[str, list[Record]]] = defaultdict(dict)
    for index in reversed(range(len(periods))):
        for group in periods[index].get("groups", ()):
            series[group["column"]].setdefault(group["group"], [{}] * len(periods))[index] = group
    return series


def _rank_features(summary: MonitorSummary, series: Mapping[str, Sequence[Record]]) -> list[str]:
    """Return the features that have a finding, and then the rest by their largest score shift."""
    with_findings = [
        str(item["feature"]) for item in summary["findings"] if item["feature"] in series
    ]
    shifts = {name: max(abs(item["shift"] or 0) for item in series[name]) for name in series}
    return list(dict.fromkeys(with_findings + sorted(shifts, key=lambda name: -shifts[name])))


def _compute_range(values: Sequence[float | None]) -> float:
    known = [value for value in values if value is not None]
    return max(known) - min(known)


def _collect_flagged_checks(periods: Sequence[PeriodResult]) -> list[Record]:
    """Return each check that ever failed or warned, the most recent first.

    A record has the latest such `check`, and under "fail" and "warn" the first and last period of
    each consecutive run with that result.
    """
    records: dict[tuple[str, str, str], Record] = {}
    for index, period in enumerate(periods):
        for check in period["checks"]:
            result = formatting.get_check_result(check)
            if result == "pass":
                continue
            key = (check["scope"], check["subject"], check["metric"])
            record = records.setdefault(key, {"fail": [], "warn": []})
            record |= {"check": check, "period_index": index}
            runs = record[result]
            if runs and runs[-1][1] == periods[index - 1]["period"]:
                runs[-1] = (runs[-1][0], period["period"])
            else:
                runs.append((period["period"], period["period"]))
    return sorted(
        records.values(), key=lambda record: (-record["period_index"], not record["fail"])
    )
