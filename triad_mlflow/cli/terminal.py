"""The commands' output. Text from users is never interpreted as markup or control codes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from rich import box, progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from triad_mlflow.reporting import formatting
from triad_mlflow.reporting.paths import MONITOR_REPORT_PATH, REPORT_PATH

if TYPE_CHECKING:
    from triad_mlflow import GateResult, MonitorResult, TriadExplainer, TriadExplanation
    from triad_mlflow.tracking.batch import RecordStatistics

ALERT_STYLE = "bold red"
_VERDICT_STYLES = {"passed": "bold green", "breached": ALERT_STYLE, "no policy": "bold"}
_MAX_PERIODS = 24
_MAX_FINDINGS = 8
_MAX_OOV_FEATURES = 5
_DIGEST_LENGTH = 12
_MIN_REFERRAL_FLIP_PROBABILITY = 0.3


def print_message(text: str = "", style: str = "") -> None:
    """Print one message, without wrapping its lines."""
    Console(soft_wrap=True).print(_sanitize_text(text, style))


@contextmanager
def show_progress(
    label: str, *, is_deferred: bool = False
) -> Iterator[Callable[[int, int | None], None]]:
    """Show a progress bar, and yield a function that takes the completed and the total count.

    With `is_deferred`, nothing is shown until that function is first called.
    """
    console = Console(stderr=True)
    with progress.Progress(
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:

        def update_progress(completed: int, total: int | None) -> None:
            if not bar.task_ids:
                bar.add_task(label, total=None)
                if not console.is_terminal:
                    console.print(f"{label}...", highlight=False)
            bar.update(bar.task_ids[0], completed=completed, total=total)

        if not is_deferred:
            update_progress(0, None)
        yield update_progress


def print_logged_model(explainer: "TriadExplainer", uri: str) -> None:
    """Describe a newly logged model, and what was assumed in building it."""
    state = explainer.state
    classes = state.model.target.classes
    mode = "approximate" if state.is_approximate else "exact"
    print_message(
        f"Logged {uri}: {state.model.description}, {len(explainer.feature_names)} features, "
        f"{mode} mode."
    )
    if state.policy and state.cutoff is not None:
        output = f"the probability of {classes[1]!r}" if classes else "a value"
        side = "at or above" if state.policy.adverse_sign > 0 else "below"
        print_message(f"It predicts {output}, and declines {side} {state.cutoff:g}.")
    if state.profile.reference_kind == "stand-in":
        print_message(
            f"The {state.profile.reference_row_count:,} reference rows could not be verified as "
            "the training data, so they are a proxy sample for about "
            f"{state.profile.row_count:,} training rows."
        )
    if state.model.replicas.training_config.get("params_from"):
        print_message(
            "The model's file stores no training parameters, so those of the replicas were "
            "inferred from its trees."
        )


def print_gate_result(result: "GateResult", requested_alias: str | None) -> None:
    """Print the findings, the checks, the verdict and the state of the promotion."""
    summary = result.summary
    name = summary["model"]["name"]
    print_message(
        f"\n{name} on {summary['rows']:,} rows: {formatting.format_channel_mass(summary)}."
    )
    for finding in summary["findings"]:
        _print_finding(finding["text"], is_alert=finding["tone"] == "alert")
    rows = [
        [
            formatting.get_check_result(check).replace("fail", "FAIL"),
            formatting.format_check_title(check),
            formatting.format_check_value(check),
            formatting.format_check_limit(check),
        ]
        for check in summary["checks"]
    ]
    _print_table(["Result", "Check", "Value", "Limit"], rows, right_aligned=["Value"])
    headline, sentence = formatting.format_verdict(summary)
    print_message(f"{headline}. {sentence}", _VERDICT_STYLES[result.verdict])

    obstacles = "; ".join(result.obstacles)
    if result.promoted:
        print_message(f"Promoted {name} to {result.promoted!r}.")
    elif requested_alias:
        cause = obstacles if result.passed else "validation failed"
        print_message(f"Not promoted to {requested_alias!r}: {cause}.", "bold")
    elif obstacles and result.verdict == "passed":
        print_message(f"It cannot be promoted yet: {obstacles}.")
    if not result.passed and result.aliases:
        print_message(f"{name} still has the alias {', '.join(result.aliases)}.", ALERT_STYLE)
    _print_report_location(result.run_id, result.report_url, REPORT_PATH)


def print_monitor_result(result: "MonitorResult") -> None:
    """Print the latest periods, the findings, the status and the latest breach's failed limits."""
    from triad_mlflow.reporting import monitor_formatting  # noqa: PLC0415  # Slow to import.

    summary = result.summary
    columns = monitor_formatting.build_period_columns(summary)
    rows = [
        [period["period"], period["status"], *(render(period) for render in columns.values())]
        for period in summary["periods"][-_MAX_PERIODS:]
    ]
    _print_table(["Period", "Status", *columns], rows, right_aligned=list(columns))
    for finding in summary["findings"][:_MAX_FINDINGS]:
        _print_finding(finding["text"], is_alert=finding["ongoing"])
    for note in monitor_formatting.iter_run_notes(summary):
        _print_finding(note, is_alert=False)
    headline, sentence = monitor_formatting.format_status(summary)
    print_message(f"{headline}. {sentence}", ALERT_STYLE if result.status == "breach" else "bold")
    run_periods = monitor_formatting.get_latest_run_periods(summary)
    breaches = [period for period in run_periods if period["status"] == "breach"]
    if label := summary["status"]["breach_period"]:
        breaches.append(monitor_formatting.get_period(summary["periods"], label))
    if breaches:
        for line in formatting.format_failed_checks(breaches[-1]["checks"]):
            print_message(f"  {breaches[-1]['period']}: {line}")
    _print_report_location(result.run_id, result.report_url, MONITOR_REPORT_PATH)


def print_history(history: pd.DataFrame) -> None:
    """Print the entries of an audit log."""
    for entry in history.to_dict("records"):
        # Line breaks are removed, so that a note cannot look like another entry.
        actor, policy, note = (" ".join(entry[key].split()) for key in ("actor", "policy", "note"))
        print_message(
            f"{entry['time']:%Y-%m-%d %H:%M} UTC  version {entry['version']}  "
            f"{entry['kind']}: {entry['verdict']}, by {actor}",
            "bold",
        )
        if note:
            print_message(f"    {note}")
        digests = {f"policy {policy}".strip(): entry["policy_digest"], "data": entry["data_digest"]}
        details = [f"{name} ({text[:_DIGEST_LENGTH]})" for name, text in digests.items() if text]
        print_message("    " + ", ".join([*details, f"run {entry['run_id']}"]))


def print_record_statistics(statistics: "RecordStatistics", output_path: Path) -> None:
    """Print how many decision records were written, and how many need attention."""
    counts = statistics.flag_counts
    print_message(f"Wrote {statistics.row_count:,} records to {output_path}.")
    if count := statistics.repeated_id_count:
        print_message(f"{count:,} records repeat the --id of an earlier one.", ALERT_STYLE)
    if oov_counts := (+statistics.oov_counts).most_common(_MAX_OOV_FEATURES):
        features = ", ".join(f"{name} ({count:,})" for name, count in oov_counts)
        print_message(f"Rows with a value outside the training range (n_oov): {features}.")
    if count := counts["n_combinations"]:
        print_message(
            f"Rows with a pair of values that is rare in training (n_combinations): {count:,}."
        )
    if "adverse" in counts:
        print_message(
            f"{counts['adverse']:,} are declined. Retraining on another sample would reverse about "
            f"{statistics.expected_flip_count:,.0f} of these declines (flip_chance)."
        )
    if count := counts["no_adverse_factor"]:
        print_message(f"{count:,} declines have no reason (no_adverse_factor).", ALERT_STYLE)
    if count := counts["needs_review"]:
        print_message(
            f"{count:,} records have a reason without wording (needs_review).", ALERT_STYLE
        )


def print_explanation(explanation: "TriadExplanation", title: str) -> None:
    """Print the decision, the contributions and the reasons of a one-row explanation."""
    (record,) = explanation.to_records(channels=True, stability=True)
    _print_decision(explanation, record, title)
    columns = explanation.state.model.schema.columns
    values = {
        column.name: column.format_encoded_value(explanation.x[index, 0])
        for index, column in enumerate(columns)
    }
    rows = []
    for index in np.argsort(-np.abs(explanation.attribution.f[:, 0]), kind="stable"):
        name = columns[index].name
        channels = record["channels"][index]
        value = f"{values[name]} *" if channels["oov"] else values[name]
        contributions = [f"{channels[channel]:+.3f}" for channel in "IDM"]
        cause = channels["cause"] if channels["D"] else ""
        rows.append([name, value, *contributions, f"{channels['w']:.2f}", cause])
    _print_table(["Feature", "Value", *"IDMw", "Cause"], rows, right_aligned=list("IDMw"))
    if record["n_oov"]:
        print_message("* outside the training range")
    for pair in explanation.combinations.to_dict("records"):
        print_message(
            f"The training data had {pair['rows']} rows with this combination of {pair['feature']} "
            f"and {pair['other']}, where {pair['expected']:,.0f} were expected."
        )
    if record.get("reasons"):
        rows = [_format_reason(reason, values) for reason in record["reasons"]]
        headers = ["Code", "Reason", "Value", "Group", "Stability"]
        _print_table(headers, rows, right_aligned=["Stability"])


def _print_decision(explanation: "TriadExplanation", record: Mapping[str, Any], title: str) -> None:
    state = explanation.state
    if classes := state.model.target.classes:
        probability = formatting.format_percent_near_bound(record["probability"], state.cutoff)
        result = f"probability of {classes[1]!r} {probability}"
    else:
        value = formatting.format_number_near_bounds(record["prediction"], [state.cutoff])
        result = f"prediction {value}"
    if "adverse" in record:
        result = f"{'declined' if record['adverse'] else 'approved'}, {result}"
    if "points" in record:
        result += f", {record['points']:.0f} points"
    if record["approximate"]:
        result += " (approximate)"
    print_message(f"{title}: {result}", "bold")
    print_message(
        f"Score {record['score']:+.3f} from an intercept of {record['intercept']:+.3f} (training "
        f"average {state.mean_score:+.3f}), in {explanation.score_units}; "
        f"{formatting.format_percent(record['KR'])} of the total contribution is supported by "
        "training data."
    )
    if "flip_chance" in record:
        probability = formatting.format_percent(record["flip_chance"])
        message = (
            f"Probability that retraining on another sample reverses the decision: {probability}."
        )
        if record["adverse"] and record["flip_chance"] >= _MIN_REFERRAL_FLIP_PROBABILITY:
            print_message(f"{message} Consider a referral.", "bold")
        else:
            print_message(message)
    if record.get("no_adverse_factor"):
        print_message(
            "No factor is worse than the reason baseline, so there is no reason.", ALERT_STYLE
        )


def _format_reason(reason: Mapping[str, Any], values: Mapping[str, str]) -> list[str]:
    """Return a row of the table of reasons. `values` are the formatted values by feature."""
    text = reason["text"] or "NO WORDING"
    if reason["needs_review"]:
        text += ": needs review"
    if reason["side"]:
        value = f"{values[reason['member']]} ({reason['side']})"
    else:
        value = "missing" if reason["value"] is None else reason["value"]
    if reason["member"] != reason["feature"]:
        value = f"{reason['member']}: {value}"
    return [
        reason["code"] or "",
        text,
        value,
        reason["group"],
        formatting.format_percent(reason["stability"]),
    ]


def _print_finding(text: str, is_alert: bool) -> None:
    print_message(f" {'!' if is_alert else '-'} {text}", "bold" if is_alert else "")


def _print_report_location(run_id: str, url: str | None, artifact_path: str) -> None:
    print_message(f"Run: {run_id}\nReport: {url or f'{artifact_path} in that run'}")


def _print_table(
    headers: Sequence[str], rows: Sequence[Sequence[str]], right_aligned: Sequence[str]
) -> None:
    columns = (
        Column(header, justify="right" if header in right_aligned else "left", overflow="fold")
        for header in headers
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(
            *(_sanitize_text(text, ALERT_STYLE if text == "FAIL" else "") for text in row)
        )
    Console().print(table)


def _sanitize_text(text: str, style: str) -> Text:
    """Return `text` as styled plain text, with spaces for control characters."""
    return Text(
        "".join(char if char.isprintable() or char == "\n" else " " for char in text), style
    )
