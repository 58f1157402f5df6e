"""The monitor's findings: score drift by feature, each period's signals, and their episodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from triad_mlflow.core.arrays import Floats, divide_or_nan
from triad_mlflow.core.attribution import CHANNELS
from triad_mlflow.core.statistics import PopulationStability
from triad_mlflow.evaluation.features import (
    FIRST_VALUE_BIN,
    FeatureAccumulator,
    compute_rate_tolerance,
    label_channels,
)
from triad_mlflow.evaluation.findings import (
    MARGIN_FACTOR_999,
    Finding,
    report_calibration,
    report_decisions,
    report_fairness,
    report_group_calibration,
    report_score_drift,
    report_training_overlap,
    report_unseen_combinations,
)
from triad_mlflow.evaluation.summary_types import Record
from triad_mlflow.monitoring.accumulators import MonitorConfig
from triad_mlflow.monitoring.summary_types import MonitorFinding, PeriodResult, PoolSummary, Signal

# Shifts of the mean score, in its standard deviations.
_MIN_QUOTED_SHIFT = 0.02
_MIN_MATERIAL_SHIFT = 0.1
_SIGNIFICANT_Z = 4
_MIN_OOV_RATE = 0.01
_MIN_SECONDARY_PSI = 0.02  # For a distribution shift to be named next to another change.
_MIN_RANK_SHIFT = 0.02
_MIN_CHANNEL_INCREASE = 0.05
_MAX_AUC_SHORTFALL = 0.03
# A feature's cause has at least this severity, and so comes before the score drift it explains.
_CAUSE_SEVERITY = 0.5
_IMMATURE_SEVERITY = 0.1
_CHANNEL_PHRASES = {
    "I": "supported by data (I)",
    "D": "with low data support (D)",
    "M": "from missing values (M)",
}
# The sections of the monitoring page that correspond to those of the validation report.
_SECTIONS = {"drift": "score", "doubts": "score", "segments": "groups"}


def attach_score_shifts(
    features: Sequence[Record], accumulator: FeatureAccumulator, config: MonitorConfig
) -> list[Record]:
    """Return the records with each feature's `shift` of the mean score, and its `cause` or None."""
    state = config.evaluation.state
    size = accumulator.size
    means = accumulator.channel_sums / size.weight
    variances = np.maximum(accumulator.squared_sums / size.weight - means.sum(axis=0) ** 2, 0)
    errors = np.sqrt(variances * (1 / size.effective_row_count + 1 / state.profile.row_count))
    index_by_name = {name: index for index, name in enumerate(state.model.schema.names)}

    records = []
    for feature in features:
        index = index_by_name[feature["feature"]]
        shifts = means[:, index] - config.training_channel_means[:, index]
        shift = shifts.sum()
        is_significant = abs(shift) > _SIGNIFICANT_Z * errors[index]
        shift_in_sds = abs(shift) / (state.profile.score_sd or 1) if is_significant else 0.0
        # In approximate mode, a contribution also shifts when only interacting features do.
        has_changed = feature["psi_sure"] > 0 or feature["oov_rate"] > _MIN_OOV_RATE
        cause = None
        if feature["drifted"] or (shift_in_sds > _MIN_MATERIAL_SHIFT and has_changed):
            changes = _describe_changes(
                feature,
                training_counts=config.evaluation.drift_bins[index].training_counts,
                counts=accumulator.bin_weights[index] * size.effective_scale,
                out_of_range_rate=accumulator.out_of_range_weights[index] / size.weight,
            )
            cause = _build_cause(feature, changes, shifts, shift_in_sds)
        records.append(
            {**feature, "shift": shift, **label_channels("shift_", shifts), "cause": cause}
        )
    return records


def _build_cause(
    feature: Record, changes: dict[str, str], shifts: Floats, shift_in_sds: float
) -> Signal:
    """Return the signal that says how a feature changed and how that moved the score."""
    kind = " ".join(changes)
    if shift_in_sds > _MIN_QUOTED_SHIFT:
        channel, effect = _describe_score_shift(shifts)
    else:
        channel, effect = _describe_channel_change(feature, kind)
    conjunction = ". In total it" if len(changes) > 1 else " and"
    return {
        "key": repr((feature["feature"], kind)),
        "section": "causes",
        "feature": feature["feature"],
        "channel": channel,
        "text": f"“{feature['feature']}” {', and '.join(changes.values())}{conjunction} {effect}.",
        "weight": _CAUSE_SEVERITY + shift_in_sds,
    }


def _describe_changes(
    feature: Record, training_counts: Floats, counts: Floats, out_of_range_rate: float
) -> dict[str, str]:
    """Describe each material change in a feature's values. The keys are stored in `Signal.key`."""
    rate = feature["missing_rate"]
    training_rate = feature["training_missing_rate"]
    row_count = counts.sum()
    tolerance = min(compute_rate_tolerance(row_count), feature["shifted_rate"] / 2 + 0.01)
    margin = _SIGNIFICANT_Z * np.sqrt(training_rate * (1 - training_rate) / row_count)
    new_missing_rate = feature["oov_rate"] - out_of_range_rate

    changes = {}
    if abs(rate - training_rate) > max(tolerance, margin):
        kind = "missing more" if rate > training_rate else "missing less"
        changes[kind] = f"is missing in {rate:.0%} of rows ({training_rate:.0%} in training)"
    elif new_missing_rate > tolerance:
        changes["missing anew"] = (
            f"has a kind of missing value that is not in the training data in "
            f"{new_missing_rate:.0%} of rows"
        )
    if out_of_range_rate > tolerance:
        problem = "has a new category" if feature["is_category"] else "is out of range"
        changes["unseen"] = f"{problem} in {out_of_range_rate:.0%} of rows"

    expected = training_counts[FIRST_VALUE_BIN:]
    actual = counts[FIRST_VALUE_BIN:]
    if changes:
        # Out-of-range numbers fill the outer bins, which is not a separate change.
        explained_rate = 0 if feature["is_category"] else out_of_range_rate
        if (
            not expected.any()
            or not actual.any()
            or PopulationStability.from_counts(expected, actual).psi_lower_bound
            < _MIN_SECONDARY_PSI
            or feature["shifted_rate"] < explained_rate + tolerance
        ):
            return changes
    kind, text = _describe_distribution_shift(feature, expected, actual, bool(changes))
    return changes | {kind: text}


def _describe_distribution_shift(
    feature: Record, expected: Floats, actual: Floats, is_secondary: bool
) -> tuple[str, str]:
    """Return the kind and the description of a shift among the in-range values."""
    qualifier = "at least " if np.isnan(feature["psi"]) else ""
    psi = "" if is_secondary else f" (PSI {qualifier}{feature['psi_at_least']:.2f})"
    if feature["is_category"]:
        return "mix", f"has a different mix of categories{psi}"
    differences = divide_or_nan(actual, actual.sum()) - divide_or_nan(expected, expected.sum())
    rank_shift = differences @ np.linspace(0, 1, len(actual))
    kind = "spread differently"
    if abs(rank_shift) > _MIN_RANK_SHIFT:
        kind = "higher" if rank_shift > 0 else "lower"
    return kind, f"is {'otherwise ' if is_secondary else ''}{kind} than in training{psi}"


def _describe_score_shift(shifts: Floats) -> tuple[str, str]:
    """Return the channel with the largest part of a shift in the mean score, and a description."""
    shift = shifts.sum()
    fractions = shifts / shift
    channel = CHANNELS[int(fractions.argmax())]
    amount = format(abs(shift), ",.0f" if abs(shift) >= 10 else ".2g")
    verb = "raises" if shift > 0 else "lowers"
    largest = fractions.max()
    extent = "nearly all" if largest >= 0.85 else "mostly" if largest > 0.5 else "in large part"
    return channel, f"{verb} the mean score by {amount}, {extent} {_CHANNEL_PHRASES[channel]}"


def _describe_channel_change(feature: Record, kind: str) -> tuple[str, str]:
    """Return the channel and a description for a change whose contributions cancel in the mean."""
    text = "hardly changes the mean score"
    if "unseen" in kind or ("missing" in kind and feature["oov_rate"] > _MIN_OOV_RATE):
        channel = "D"
    elif "missing" in kind:
        channel = "M"
    else:
        return "I", text
    fraction = feature[f"mass_{channel}"]
    training_fraction = feature[f"training_mass_{channel}"]
    if fraction - training_fraction > _MIN_CHANNEL_INCREASE:
        text += (
            f", but now makes {fraction:.0%} of its contribution {_CHANNEL_PHRASES[channel]}, "
            f"against {training_fraction:.0%} in training"
        )
    return channel, text


def collect_signals(summary: PoolSummary) -> list[Signal]:
    """Return one period's causes of score drift, followed by its other alerts."""
    causes = [feature["cause"] for feature in summary["features"] if feature["cause"]]
    sources = (report_score_drift, report_unseen_combinations, report_decisions, report_fairness)
    alerts = [finding for source in sources for finding in source(summary) if finding.is_alert]
    has_drift = bool(causes) or any(alert.section in ("drift", "doubts") for alert in alerts)
    alerts += report_training_overlap(summary)
    alerts += _report_outcomes(summary, has_drift)
    return causes + list(map(_to_signal, alerts))


def _to_signal(finding: Finding) -> Signal:
    """Convert a finding, whose text will follow a phrase such as "In March 2026, "."""
    text = finding.text
    severity = finding.severity
    return {
        "key": finding.key,
        "section": _SECTIONS.get(finding.section, finding.section),
        "feature": None,
        "channel": None,
        "text": text if text.startswith("AUC") else text[0].lower() + text[1:],
        "weight": min(severity, _CAUSE_SEVERITY) if finding.section == "drift" else severity,
    }


def _report_outcomes(summary: PoolSummary, has_drift: bool) -> list[Finding]:
    if not summary["outcomes"]:
        return []
    metrics = summary["metrics"]
    findings = [*report_calibration(summary), *report_group_calibration(summary)]
    auc = summary["outcomes"]["auc"]
    predicted_auc = metrics.get("predicted_roc_auc")
    if auc and auc["high"] is not None and predicted_auc is not None:
        shortfall = predicted_auc - auc["value"]
        if shortfall > MARGIN_FACTOR_999 * (auc["high"] - auc["value"]) + _MAX_AUC_SHORTFALL:
            text = f"AUC is {auc['value']:.3f}, against {predicted_auc:.3f} predicted."
            severity = 0.3 + 2 * shortfall
            findings.append(Finding("outcomes", text, is_alert=True, severity=severity, key="AUC"))

    if summary["mature"]:
        note = "" if has_drift else " No input has drifted."
        return [finding._replace(text=finding.text + note) for finding in findings]
    subject = "approved rows" if "adverse_rate" in metrics else "rows"
    note = (
        f" Only {metrics['maturity']:.0%} of {subject} have an outcome, and bad outcomes often "
        "arrive first, so it is too early to assess the rates."
    )
    return [
        finding._replace(
            text=finding.text.replace("is miscalibrated", "so far appears miscalibrated") + note,
            severity=min(finding.severity, _IMMATURE_SEVERITY),
            key=f"{finding.key} so far",
        )
        for finding in findings
    ]


@dataclass
class _Episode:
    """The periods in which one signal occurs."""

    signal: Signal  # Its latest occurrence.
    first: PeriodResult
    last: PeriodResult
    period_count: int = 1
    is_ongoing: bool = True


def collect_episodes(periods: Sequence[PeriodResult]) -> list[MonitorFinding]:
    """Merge each signal's occurrences into findings: the ongoing first, and then by severity.

    An episode continues over periods that could not have shown it: thin or immature ones. A
    disparity between groups that is only intermittently significant is also one episode.
    """
    episodes: list[_Episode] = []
    latest_by_key: dict[str, _Episode] = {}
    assessed_periods = [period for period in periods if "signals" in period]
    for period in assessed_periods:
        signals = {signal["key"]: signal for signal in period["signals"]}
        for key in latest_by_key.keys() - signals.keys():
            if period["mature"] or latest_by_key[key].signal["section"] != "outcomes":
                latest_by_key[key].is_ongoing = False
        for key, signal in signals.items():
            episode = latest_by_key.get(key)
            if episode and (episode.is_ongoing or episode.signal["section"] == "groups"):
                episode.signal = signal
                episode.last = period
                episode.period_count += 1
                episode.is_ongoing = True
            else:
                latest_by_key[key] = _Episode(signal, first=period, last=period)
                episodes.append(latest_by_key[key])

    def get_sort_key(episode: _Episode) -> tuple[bool, float, str]:
        return not episode.is_ongoing, -round(episode.signal["weight"], 9), episode.signal["key"]

    return [
        {
            "text": _describe_episode(episode, len(assessed_periods)),
            "period": episode.first["period"],
            "last_period": episode.last["period"],
            "ongoing": episode.is_ongoing,
            "feature": episode.signal["feature"],
            "channel": episode.signal["channel"],
            "section": episode.signal["section"],
        }
        for episode in sorted(episodes, key=get_sort_key)
    ]


def _describe_episode(episode: _Episode, assessed_count: int) -> str:
    """Return the sentence for a signal that lasted one or more periods."""
    first = episode.first["name"]
    last = episode.last["name"]
    # A disparity may have existed before it became significant, so it is given no start date.
    is_disparity = episode.signal["section"] == "groups"
    if first == last:
        timing = f"On {first}" if first[0].isdigit() else f"In {first}"
    elif is_disparity:
        timing = f"In {episode.period_count} periods up to {last}"
    else:
        timing = f"From {first}" if episode.is_ongoing else f"From {first} to {last}"
    text = f"{timing}, {episode.signal['text']}"
    if first != last:
        text += f" Figures are for {last}."
    if is_disparity and episode.period_count < assessed_count:
        text += " Other periods may have the same gap, with too few rows to detect it."
    return text
