"""A version's page in the registry: its status as tags and as a Markdown description."""

import re
from collections.abc import Callable, Mapping

from triad_mlflow.registry.entries import HEADLINE_METRICS, Entry
from triad_mlflow.registry.version_status import VersionStatus
from triad_mlflow.reporting.ci_formats import escape_markdown
from triad_mlflow.reporting.monitor_formatting import STATUS_HEADLINES

TAG_NAMES = (
    *HEADLINE_METRICS, "mode", "policy", "approved_by", "passed_run_id", "run_id",
    "rejection_run_id", "verdict", "version", "monitoring", "monitoring_since", "monitoring_cause",
)  # fmt: skip
VERDICT_HEADLINES = {
    "passed": "Validation passed",
    "breached": "Validation failed",
    "rejected": "Rejected by a reviewer",
    "no policy": "No policy applied",
}
_NO_VERDICT_HEADLINE = "Not validated"
_MONITORING_BREACH_PREFIX = "Monitoring in breach. "
_EVENT_TITLES = {
    "passed": "validation passed",
    "breached": "validation failed",
    "no policy": "evaluated without a policy",
    "approved": "approved",
    "rejected": "rejected",
    "withdrawn": "rejection withdrawn",
    "allowed": "promoted",
}

_MAX_DESCRIPTION_LENGTH = 5000  # The registry's limit.
_MAX_TAG_LENGTH = 250
_MAX_NOTE_LENGTH = 120
_MAX_LISTED_OBSTACLES = 2  # Breaches, and rejections.
_MAX_LISTED_EVENTS = 6

# The generated block must be recognized in descriptions that any release has written.
_TITLE_SUFFIX = " (TRIAD review)\n---"
_BLOCK_END = "<!-- /triad -->"
_EARLIER_HEADLINES = ("Passed", "Breached", "Rejected after a pass", "Not gated")
_ANY_HEADLINE = "|".join([*VERDICT_HEADLINES.values(), _NO_VERDICT_HEADLINE, *_EARLIER_HEADLINES])
_BLOCK_START = (
    rf"(?:(?:{re.escape(_MONITORING_BREACH_PREFIX)}(?:Validation: )?)?(?:{_ANY_HEADLINE})"
    r" \(TRIAD review\)\r?\n---|\*\*TRIAD review:)"
)
_BLOCK_PATTERN = re.compile(
    rf"(?:<!-- triad -->\s*)?{_BLOCK_START}(?:(?!{_BLOCK_START}).)*?{_BLOCK_END}(?:\n\n)?",
    re.DOTALL,
)

LinkFormatter = Callable[[Entry], str]


def build_version_tags(status: VersionStatus, version_uri: str) -> dict[str, str]:
    """Return the tags by name. A metric that the current gate lacks comes from the passing one."""
    tags = {"verdict": status.verdict or "", "approved_by": ", ".join(status.approvers)}
    if passing_gate := status.passing_gate:
        tags |= passing_gate.page_values | {"passed_run_id": passing_gate.entry_id}
    if gate := status.current_gate:
        tags |= gate.page_values | {"policy": gate.policy_name, "run_id": gate.entry_id}
    if status.rejections:
        tags["rejection_run_id"] = status.rejections[-1].entry_id
    if monitor := _select_monitor_entry(status):
        tags["monitoring"] = monitor.page_values.get("status", "")
        tags["monitoring_since"] = monitor.page_values.get("since", "")
        tags["monitoring_cause"] = monitor.page_values.get("cause", "")
    if any(tags.values()):
        tags["version"] = version_uri
    return {name: value[:_MAX_TAG_LENGTH] for name, value in tags.items() if value}


def render_description(
    description: str,
    status: VersionStatus,
    version_uri: str,
    aliases: Mapping[str, str],
    format_link: LinkFormatter,
) -> str:
    """Return `description` with a new generated block before the user's text, which is never cut.

    `aliases` gives the version number of each alias of the registered model.
    """
    user_text = _BLOCK_PATTERN.sub("", description)
    sections = _render_sections(status, version_uri, aliases, format_link)
    while sections:
        text = "\n\n".join(filter(None, [*sections, _BLOCK_END, user_text]))
        if len(text) <= _MAX_DESCRIPTION_LENGTH:
            return text
        sections.pop()
    return user_text


def _render_sections(
    status: VersionStatus, version_uri: str, aliases: Mapping[str, str], format_link: LinkFormatter
) -> list[str]:
    """Return the sections of the generated block, most important first."""
    gate = status.current_gate
    monitor = _select_monitor_entry(status)
    if status.verdict is None and monitor is None:
        return []
    # The list of versions shows only the first few characters, without Markdown.
    headline = VERDICT_HEADLINES[status.verdict] if status.verdict else _NO_VERDICT_HEADLINE
    if monitor and monitor.page_values.get("status") == "breach":
        headline = _MONITORING_BREACH_PREFIX + headline
    subject = f"This status applies to {escape_markdown(version_uri)}, and not to copies of it."
    if gate and gate.policy_name:
        subject += f" Policy: {escape_markdown(gate.policy_name)}."
    if gate:
        subject += f" [Open the report]({format_link(gate)})"
    status_lines = _describe_status(status, format_link) + _describe_lost_aliases(status, aliases)
    if monitor:
        status_lines.append(_describe_monitoring(monitor, format_link))
    sections = [
        headline + _TITLE_SUFFIX,
        subject,
        _render_list("", status_lines),
        _render_list("Audit trail, newest first:", _describe_events(status, format_link)),
        _render_list("Key findings:", list(map(escape_markdown, gate.highlights if gate else []))),
    ]
    return list(filter(None, sections))


def _describe_status(status: VersionStatus, format_link: LinkFormatter) -> list[str]:
    """Return lines on the latest breaches and rejections, and on the approvals."""

    def describe_origin(entry: Entry) -> str:
        return (
            ""
            if entry.version_id == status.version_id
            else f" as {escape_markdown(entry.model_uri)}"
        )

    lines = []
    for breach in reversed(status.breaches[-_MAX_LISTED_OBSTACLES:]):
        prefix = f"Failed{describe_origin(breach)}"
        if breach is not status.current_gate:
            prefix += f" under {escape_markdown(breach.policy_name)}"
        for limit in breach.failed_limits:
            lines.append(f"{prefix}: {escape_markdown(limit.removeprefix('overall: '))}")
    for rejection in status.rejections[-_MAX_LISTED_OBSTACLES:]:
        prefix = f"Rejected{describe_origin(rejection)} by {escape_markdown(rejection.actor)}"
        lines.append(f"{prefix}: {_format_note(rejection)}")

    gate = status.passing_gate
    names = escape_markdown(", ".join(status.approvers)[:_MAX_TAG_LENGTH])
    if gate and (names or status.required_approvals or gate is not status.current_gate):
        approval = f"approved by {names}" if names else "not approved"
        if status.required_approvals:
            approval += f" ({len(status.approvers)} of {status.required_approvals} approvals)"
        lines.append(f"[Passed on {gate.date}]({format_link(gate)}), {approval}")
    return lines


def _describe_lost_aliases(status: VersionStatus, aliases: Mapping[str, str]) -> list[str]:
    """Return a line for each alias that was promoted to this version and has since moved."""
    promotions = {
        entry.alias: entry for entry in status.entries if entry.effective_verdict == "allowed"
    }
    lines = []
    for alias, promotion in promotions.items():
        if alias not in aliases:
            lines.append(f"No longer {escape_markdown(alias)}: the alias was removed")
        elif aliases[alias] != promotion.version_number:
            lines.append(
                f"No longer {escape_markdown(alias)}: replaced by version {aliases[alias]}"
            )
    return lines


def _select_monitor_entry(status: VersionStatus) -> Entry | None:
    """Return the monitoring run with the latest data. Each period unit has a separate history."""
    by_period = sorted(status.monitor_entries, key=lambda run: run.page_values.get("period", ""))
    latest_by_unit = {entry.page_values["unit"]: entry for entry in by_period}

    def get_sort_key(entry: Entry) -> tuple[str, bool, int]:
        return entry.page_values.get("last_day", ""), "since" in entry.page_values, entry.sequence

    return max(latest_by_unit.values(), key=get_sort_key, default=None)


def _describe_monitoring(monitor: Entry, format_link: LinkFormatter) -> str:
    prefix = f"[Monitored on {monitor.date}]({format_link(monitor)})"
    values = monitor.page_values
    if "status" not in values:  # Release 0.2 stored only a note on the run's periods.
        return f"{prefix}, {_format_note(monitor)}"
    headline = STATUS_HEADLINES[values["status"]].lower()
    if "since" in values:
        headline += f" since {values['since']}: {escape_markdown(values['cause'])}"
    return f"{prefix}, up to {values['period']}: {headline}"


def _describe_events(status: VersionStatus, format_link: LinkFormatter) -> list[str]:
    """Return a line per recent decision. The many monitoring runs are omitted."""
    decisions = [entry for entry in status.entries if entry.kind != "monitor"]
    lines = []
    for entry in reversed(decisions[-_MAX_LISTED_EVENTS:]):
        verdict = entry.effective_verdict
        title = _EVENT_TITLES.get(verdict, f"{entry.kind} {verdict}")
        basis = ""
        if entry.kind == "gate" and entry.policy_name:
            basis += f" under {entry.policy_name}"
        if entry.kind == "gate" and entry.data_name:
            basis += f" on {entry.data_name}"
        details = f"{basis}, by {entry.actor}" if basis else f"by {entry.actor}"
        line = f"{entry.date} [{title}]({format_link(entry)}) {escape_markdown(details)}"
        lines.append(f"{line}: {_format_note(entry)}" if entry.note else line)
    if omitted_count := len(decisions) - len(lines):
        lines.append(f"{omitted_count} earlier entries: run `triad-mlflow history`")
    return lines


def _render_list(title: str, lines: list[str]) -> str:
    return "\n".join([title, "", *(f"- {line}" for line in lines)]).strip() if lines else ""


def _format_note(entry: Entry) -> str:
    text = escape_markdown(entry.note[:_MAX_NOTE_LENGTH])
    return f"{text}…" if len(entry.note) > _MAX_NOTE_LENGTH else text
