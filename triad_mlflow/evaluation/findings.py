"""Key findings: the sentences that open a report, derived from its summary."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scipy.special import ndtri

from triad_mlflow.core.statistics import Z_95
from triad_mlflow.evaluation.features import (
    MAX_STABLE_PSI,
    MAX_STABLE_RATE_CHANGE,
    compute_rate_tolerance,
)
from triad_mlflow.evaluation.summary_types import (
    CommonSummary,
    FindingRecord,
    GateMeasurements,
    OutcomeSummary,
    Record,
    SegmentSummary,
)

MARGIN_FACTOR_999 = 1.68  # Widens a 95% confidence interval to 99.9%.
_MAX_NAMED_FEATURES = 3
_MIN_ROW_COUNT = 100
_MIN_DECLINE_COUNT = 10
_MIN_TRAINING_EVENT_COUNT = 100
_MAX_NATURAL_COMBINATION_RATE = 0.02
_MAX_DENSITY_FRACTION = 0.5
_MAX_UNSUPPORTED_IMPORTANCE = 0.15
_MAX_MISSINGNESS_FRACTION = 0.2
_MAX_REVERSED_DECLINE_RATE = 0.25
_MIN_REASON_STABILITY = 0.75
_MIN_CALIBRATION_SLOPE = 0.7
_MAX_AUC_LOSS = 0.1
_MAX_BAND_ERROR_FRACTION = 0.1
_MAX_CHANGED_DECISION_RATE = 0.1
_MAX_BASELINE_AUC_LOSS = 0.005
_MIN_STRONG_PROXY_V = 0.5
# A difference is material from this ratio, difference of rates, or number of standard deviations.
_MATERIAL_RATIO = 1.25
_MATERIAL_RATE_GAP = 0.02
_MATERIAL_OUTCOME_SDS = 0.2
_MATERIAL_SCORE_SDS = 0.25
_MATERIAL_AUC_GAP = 0.02  # Between the ends of two groups' confidence intervals.
_MATERIAL_DENSITY_GAP = 0.05


class Finding(NamedTuple):
    """One sentence about a summary."""

    section: str  # The report section that it links to.
    text: str
    is_alert: bool = False
    # For sorting: roughly the fraction of the rows, or of the model's value, that is affected.
    severity: float = 0.0
    # Identifies the same finding in different periods. Stored in monitor.json, so never reworded.
    key: str = ""


def collect_findings(summary: GateMeasurements) -> list[FindingRecord]:
    """Return the alerts and then the notes, each with the most severe first."""
    sources = (
        _report_proxy_sample,
        _report_feature_drift,
        report_score_drift,
        report_unseen_combinations,
        _report_few_training_events,
        _report_channel_mass,
        report_decisions,
        _report_reason_wording,
        _report_holdout_quality,
        _report_duplicate_rows,
        _report_training_mismatch,
        _report_discrimination,
        report_calibration,
        report_fairness,
        report_group_calibration,
        _report_group_discrimination,
        _report_baseline_changes,
    )
    findings = [finding for source in sources for finding in source(summary)]
    findings.sort(key=lambda finding: (not finding.is_alert, -round(finding.severity, 9)))
    return [
        {"tone": "alert" if is_alert else "note", "text": text, "section": section}
        for section, text, is_alert, _, _ in findings
    ]


# Population stability


def _report_proxy_sample(summary: CommonSummary) -> Iterator[Finding]:
    model = summary["model"]
    if model["reference"] == "stand-in":
        text = (
            f"The model was built on a proxy sample: “training data” here means "
            f"{model['reference_rows']:,} rows that resemble the roughly "
            f"{model['training_rows']:,} on which it was trained."
        )
        yield Finding("provenance", text, severity=0.2)


def _report_feature_drift(summary: CommonSummary) -> Iterator[Finding]:
    features = summary["features"]
    drifted = [(*_describe_drift(feature), feature) for feature in features if feature["drifted"]]
    drifted.sort(key=lambda item: -item[0] - item[2]["importance"])
    for rank, (fraction, description, feature) in enumerate(drifted[:_MAX_NAMED_FEATURES], 1):
        qualifier = "at least " if feature["psi"] is None else ""
        text = (
            f"“{feature['feature']}” has drifted: {description} "
            f"(PSI {qualifier}{feature['psi_at_least']:.2f})."
        )
        if rank == _MAX_NAMED_FEATURES and len(drifted) > rank:
            text += f" In total, {len(drifted)} features have drifted."
        yield Finding("drift", text, is_alert=True, severity=0.3 + fraction + feature["importance"])
    if without_psi := [feature for feature in features if feature["psi"] is None]:
        text = (
            f"PSI cannot be computed for {_list_features(without_psi)}: the stored bins are too "
            "coarse for deciles. Build the explainer again."
        )
        yield Finding("drift", text, severity=0.3)
    elif not drifted:
        yield Finding("drift", "No feature has drifted significantly from the training data.")


def _describe_drift(feature: Record) -> tuple[float, str]:
    """Return the fraction of rows that the feature's largest change affects, and a description."""
    rate = feature["missing_rate"]
    training_rate = feature["training_missing_rate"]
    missing = f"it is missing in {rate:.0%} of rows, against {training_rate:.0%} in training"
    changes = [
        (abs(rate - training_rate), missing),
        (feature["oov_rate"], f"{feature['oov_rate']:.0%} of rows have out-of-range values"),
        (feature["shifted_rate"], "its distribution differs from the training data"),
    ]
    return max(changes, key=lambda change: round(change[0], 9))


def report_score_drift(summary: CommonSummary) -> Iterator[Finding]:
    """Yield an alert if the score's PSI or the decline rate shows drift."""
    drift = summary["score_drift"]
    if drift is None:
        return
    rate = summary["metrics"].get("adverse_rate")
    training_rate = drift["training_adverse_rate"]
    change = 0 if rate is None or training_rate is None else abs(rate - training_rate)
    tolerance = compute_rate_tolerance(summary["effective_rows"])
    if drift["psi_sure"] > MAX_STABLE_PSI or change > tolerance:
        text = "The score has drifted"
        if change >= 0.01:
            text += f": the decline rate is {rate:.0%}, against {training_rate:.0%} in training"
        text += f" (PSI {drift['psi']:.2f})."
        severity = 0.2 + max(change, drift["shifted_rate"])
        yield Finding("drift", text, is_alert=True, severity=severity, key="score")


def report_unseen_combinations(summary: CommonSummary) -> Iterator[Finding]:
    """Yield a finding if many rows lie in sparse regions of the training data."""
    rate = summary["metrics"].get("combination_rate", 0)
    if rate > _MAX_NATURAL_COMBINATION_RATE + 0.45 / summary["effective_rows"] ** 0.5:
        top = summary["combinations"]["most_met"][0]
        text = (
            f"{rate:.0%} of rows have a combination of values that the training data lacks, most "
            f"often of “{top['feature']}” and “{top['other']}”."
        )
        is_alert = rate > MAX_STABLE_RATE_CHANGE
        yield Finding("doubts", text, is_alert, severity=rate, key="combinations")


# Data support, decisions and reasons


def _report_few_training_events(summary: CommonSummary) -> Iterator[Finding]:
    event_count = summary["model"]["training_events"]
    if event_count is not None and event_count < _MIN_TRAINING_EVENT_COUNT:
        text = (
            f"The training data had only {event_count} rows of the rarer outcome. With so few, the "
            "replicas repeat the model's sampling error, so D understates its uncertainty."
        )
        yield Finding("mass", text, is_alert=True, severity=0.3)


def _report_channel_mass(summary: CommonSummary) -> Iterator[Finding]:
    features = summary["features"]
    unsupported = [feature for feature in features if feature["mass_D"] > _MAX_DENSITY_FRACTION]
    unsupported.sort(key=lambda feature: -feature["mean_abs_D"])
    if unsupported:
        names = _list_names([f"“{item['feature']}” ({item['mass_D']:.0%})" for item in unsupported])
        importance = sum(feature["importance"] for feature in unsupported)
        subject = "They account" if len(unsupported) > 1 else "It accounts"
        amount = f"{importance:.0%}" if importance >= 0.01 else "under 1%"
        text = (
            f"Most of the contribution of {names} has low data support (D). {subject} for {amount} "
            "of the total contribution."
        )
        yield Finding("mass", text, importance > _MAX_UNSUPPORTED_IMPORTANCE, severity=importance)
    else:
        yield Finding("mass", "No feature's contribution mostly has low data support (D).")

    top = max(features, key=lambda feature: feature["mean_abs_M"])
    if top["mass_M"] > _MAX_MISSINGNESS_FRACTION:
        text = (
            f"Missing values matter most in “{top['feature']}”, where they account for "
            f"{top['mass_M']:.0%} of the contribution."
        )
        yield Finding("mass", text, severity=top["mass_M"] * top["importance"])


def report_decisions(summary: CommonSummary) -> Iterator[Finding]:
    """Yield findings on the decline rate, decision stability and the reasons for declines."""
    metrics = summary["metrics"]
    decline_count = summary["adverse_rows"]
    if metrics.get("adverse_rate") in (0, 1) and summary["rows"] >= _MIN_ROW_COUNT:
        quantifier = "Every" if decline_count else "No"
        text = f"{quantifier} row is declined. Check the cutoff."
        key = f"{quantifier} decision is adverse: check the cutoff."
        yield Finding("reasons", text, is_alert=True, severity=1.0, key=key)

    rate = metrics.get("fragile_rate")
    if rate is not None and decline_count >= _MIN_DECLINE_COUNT:
        text = (
            f"Retraining on another sample would reverse about {round(rate * decline_count):,} of "
            f"the {decline_count:,} declines ({rate:.0%})."
        )
        # A small number of declines may lie near the cutoff by chance.
        is_alert = rate > _MAX_REVERSED_DECLINE_RATE + 0.5 / decline_count**0.5
        yield Finding("reasons", text, is_alert, severity=rate / 2, key="fragile")

    if rate := metrics.get("no_adverse_factor_rate"):
        count = summary["no_adverse_factor_rows"]
        text = f"{count:,} declines have no adverse factor, so no reason can be given."
        yield Finding("reasons", text, is_alert=True, severity=0.1 + rate, key="no reason")

    stability = metrics.get("reason_stability")
    if stability is not None and stability < _MIN_REASON_STABILITY:
        text = (
            "Reasons are sensitive to the training sample: a retrained model repeats "
            f"{stability:.0%} of them."
        )
        yield Finding("reasons", text, severity=(1 - stability) / 2)


def _report_reason_wording(summary: GateMeasurements) -> Iterator[Finding]:
    model = summary["model"]
    reasons = summary["reasons"] or []
    if count := sum(reason["needs_review"] for reason in reasons):
        factor = max(reasons, key=lambda reason: reason["needs_review"])["factor"]
        problem = "no wording" if model["sides_checked"] else "unverified wording"
        if count == 1:
            text = f"1 reason has {problem} and needs review, for “{factor}”."
        else:
            text = f"{count:,} reasons have {problem} and need review, most often for “{factor}”."
        severity = 0.1 + summary["metrics"]["needs_review_rate"]
        yield Finding("reasons", text, is_alert=True, severity=severity)

    if model["codebook"] and not model["sides_checked"]:
        text = (
            "The code book was never checked against the directions that this model cites, so a "
            "notice may describe a low value as high. Run “triad-mlflow reword” to check it."
        )
        yield Finding("reasons", text, is_alert=True, severity=0.2)

    two_sided = [item for item in summary["directions"] if item["cited_low"] and item["cited_high"]]
    if two_sided:
        rarer_count = sum(min(item["cited_low"], item["cited_high"]) for item in two_sided)
        text = f"Reasons cite {_list_features(two_sided)} as low for some rows and high for others."
        severity = rarer_count / sum(reason["cited"] for reason in reasons)
        yield Finding("directions", text, severity=severity)


# Discrimination and calibration


def report_training_overlap(summary: CommonSummary) -> Iterator[Finding]:
    """Yield an alert if the evaluated rows include training rows."""
    overlap = summary["metrics"]["training_overlap"] or 0
    exceeds_limit = overlap > (summary["data"]["overlap_limit"] or 1)
    if summary["model"]["reference"] == "stand-in" and exceeds_limit:
        text = (
            f"About {overlap:.0%} of the rows are in the proxy sample, so they are not a holdout."
        )
    elif summary["data"]["is_training_data"]:
        text = "These are the model's own training rows, so every outcome metric is optimistic."
    elif exceeds_limit:
        subject = "rows with an outcome" if summary["outcomes"] else "rows"
        text = f"About {overlap:.0%} of the {subject} trained the model, so metrics are optimistic."
    else:
        return
    yield Finding("outcomes", text, is_alert=True, severity=0.5 + overlap, key="training rows")


def _report_holdout_quality(summary: CommonSummary) -> Iterator[Finding]:
    """Report training overlap, or else on the outcomes' coverage and calibration slope."""
    if overlap_findings := list(report_training_overlap(summary)):
        yield from overlap_findings
    elif outcomes := summary["outcomes"]:
        yield from _report_outcome_coverage(outcomes, summary["rows"])
        yield from _report_calibration_slope(outcomes, summary["metrics"].get("r2"))


def _report_outcome_coverage(outcomes: OutcomeSummary, row_count: int) -> Iterator[Finding]:
    labelled_count = outcomes["rows"]
    expected_count = max(row_count, _MIN_ROW_COUNT)
    if labelled_count < expected_count:
        amount = f"only {labelled_count:,}"
        if labelled_count < row_count:
            amount = f"the {labelled_count:,} of {row_count:,}"
        noun = "rows" if row_count > 1 else "row"
        yield Finding(
            "outcomes",
            f"Performance is measured on {amount} {noun} with an outcome.",
            is_alert=labelled_count < max(_MIN_ROW_COUNT, row_count / 2),
            severity=0.5 * (1 - labelled_count / expected_count),
        )
    if outcomes["lacks_declines"]:
        text = (
            "Few declined rows have an outcome, so performance is measured on approved rows. This "
            "understates discrimination, and error rates cannot be computed."
        )
        yield Finding("outcomes", text, severity=0.4)


def _report_calibration_slope(outcomes: OutcomeSummary, r2: float | None) -> Iterator[Finding]:
    fit = outcomes["holdout_check"]["supported"]
    is_too_flat = fit["high"] is not None and fit["high"] < _MIN_CALIBRATION_SLOPE
    # Sampling error alone can put a weak model's R² below 0.
    has_bias = is_too_flat or _measure_miscalibration(outcomes["overall"], outcomes["spread"])
    if has_bias and (r2 or 0) < 0:
        text = "The predictions are less accurate than the mean outcome. Check the target's units."
        yield Finding("outcomes", text, is_alert=True, severity=1.5)
    if is_too_flat:
        text = (
            f"The calibration slope of the supported part of the score is only {fit['slope']:.2f}, "
            "where 1 is ideal."
        )
        yield Finding("outcomes", text, is_alert=True, severity=1 - fit["slope"])


def _report_duplicate_rows(summary: GateMeasurements) -> Iterator[Finding]:
    row_count = summary["rows"]
    independent_count = summary["sample"]["rows"]
    if independent_count < row_count:
        text = (
            f"The {row_count:,} rows are copies of about {independent_count:,}. Limits count each "
            "once, and every confidence interval in this report is too narrow."
        )
        yield Finding("outcomes", text, is_alert=True, severity=1 - independent_count / row_count)


def _report_training_mismatch(summary: GateMeasurements) -> Iterator[Finding]:
    verification = summary["training_verification"]
    if verification and verification["cause"]:
        text = f"The model was packaged without its training labels, and {verification['cause']}."
        yield Finding("outcomes", text, is_alert=True, severity=1.0)


def _report_discrimination(summary: CommonSummary) -> Iterator[Finding]:
    outcomes = summary["outcomes"]
    if not outcomes or not (auc := outcomes["auc"]) or auc["high"] is None:
        return
    text = f"AUC is {auc['value']:.3f} (95% CI {auc['low']:.3f} to {auc['high']:.3f})"
    training_auc = summary["model"]["training_fit"]
    text += "." if training_auc is None else f", against {training_auc:.3f} on the training data."
    loss = (training_auc or 0) - auc["high"]
    if auc["low"] <= 0.5 and outcomes["rows"] >= _MIN_ROW_COUNT:
        yield Finding("outcomes", text, is_alert=True, severity=1.0)
    else:
        yield Finding("outcomes", text, loss > _MAX_AUC_LOSS, severity=0.25 + max(loss, 0))


def report_calibration(summary: CommonSummary) -> Iterator[Finding]:
    """Yield an alert if the model is miscalibrated overall, or else across score bands."""
    outcomes = summary["outcomes"]
    if not outcomes:
        return
    spread = outcomes["spread"]
    overall = outcomes["overall"]
    if error := _measure_miscalibration(overall, spread):
        verb = f"predicts “{outcomes['label']}” at" if spread is None else "predicts on average"
        text = f"The model is miscalibrated: it {verb} {_format_calibration(overall, spread)}."
        key = _get_bias_direction(overall)
        yield Finding("outcomes", text, is_alert=True, severity=0.3 + error, key=key)
        return

    bands = [band for band in outcomes["calibration"] if _measure_miscalibration(band, spread)]
    if not bands:
        return
    gaps = [band["weight_fraction"] * abs(band["predicted"] - band["observed"]) for band in bands]
    # The bands' errors cancel overall, so their sum is compared with the outcome's scale.
    error = sum(gaps) / (spread or max(overall["observed"], overall["predicted"]))
    if error > _MAX_BAND_ERROR_FRACTION:
        worst = bands[gaps.index(max(gaps))]
        text = (
            f"The model is miscalibrated in {len(bands)} of {len(outcomes['calibration'])} score "
            f"bands. In the worst, it predicts {_format_calibration(worst, spread)}."
        )
        yield Finding("outcomes", text, is_alert=True, severity=0.1 + error, key="bands")


def _measure_miscalibration(calibration: Record, spread: float | None) -> float:
    """Return a relative error from 0 to 1, which is 0 unless it is material and significant.

    `spread` is the standard deviation of a regression's outcome, and None for a classifier.
    """
    predicted = calibration["predicted"]
    observed = calibration["observed"]
    row_count = calibration["effective_rows"]
    bound = calibration["high" if predicted > observed else "low"]
    margin = 0 if bound is None else abs(bound - observed)
    # A few rows of a skewed outcome may all be small, which makes their interval too narrow.
    margin = max(margin, Z_95 * (spread or 0) / row_count**0.5)
    if row_count < 2 or abs(predicted - observed) <= MARGIN_FACTOR_999 * margin:
        return 0.0
    smaller, larger = sorted([predicted, observed])
    has_material_ratio = smaller >= 0 and larger >= _MATERIAL_RATIO * smaller
    relative_error = 1 - smaller / larger if has_material_ratio else 0.0
    if spread is None:
        return float(relative_error)
    error_in_sds = (larger - smaller) / (spread or larger - smaller)
    if error_in_sds > _MATERIAL_OUTCOME_SDS:
        return float(max(relative_error, min(error_in_sds, 1)))
    # A ratio means little for an outcome that averages about 0.
    return float(relative_error) if error_in_sds > _MATERIAL_OUTCOME_SDS / 10 else 0.0


def _get_bias_direction(calibration: Record) -> str:
    return "too high" if calibration["predicted"] > calibration["observed"] else "too low"


def _format_calibration(calibration: Record, spread: float | None) -> str:
    """Return text such as "33.0% where 6.1% was observed"."""
    predicted, observed = (
        f"{calibration[key]:.1%}" if spread is None else _format_amount(calibration[key])
        for key in ("predicted", "observed")
    )
    return f"{predicted} where {observed} was observed"


# Fairness


def report_fairness(summary: CommonSummary) -> Iterator[Finding]:
    """Yield findings on each segment's disparities, proxies and reference group."""
    for segment in summary["segments"]:
        column = segment["column"]
        yield from _report_disparity(summary["model"], segment)
        yield from _report_support_gap(segment)
        proxies = segment["predictors"]
        if segment["is_feature"]:
            yield Finding("segments", f"“{column}” is itself a feature of the model.", severity=0.3)
        elif proxies and proxies[0]["v"] >= _MIN_STRONG_PROXY_V:
            text = (
                f"The feature “{proxies[0]['feature']}” is a strong proxy for “{column}” "
                f"(Cramér's V {proxies[0]['v']:.2f})."
            )
            yield Finding("segments", text, severity=proxies[0]["v"] / 3)
        name = segment["named_reference"]
        if segment["reference"] is None and name is not None:
            text = f"By “{column}”, the reference group “{name}” is absent or too small."
            key = f"reference of {column}"
            yield Finding("segments", text, is_alert=True, severity=0.4, key=key)


def _report_disparity(model: Record, segment: SegmentSummary) -> Iterator[Finding]:
    """Report the largest disparity that is material, and significant among all comparisons."""
    column = segment["column"]
    compared = [group for group in segment["groups"] if "score_gap" in group]
    if not compared:
        return
    (reference,) = (group for group in segment["groups"] if group["group"] == segment["reference"])
    min_z = -ndtri(0.025 / len(compared))
    has_decisions = "adverse_rate" in reference

    def measure_disparity(group: Record) -> float:
        if abs(group["impact_z" if has_decisions else "score_gap_z"] or 0) <= min_z:
            return 0.0
        if not has_decisions:
            gap_in_sds = abs(group["score_gap"]) / (model["score_sd"] or 1)
            return float(min(gap_in_sds, 1)) if gap_in_sds > _MATERIAL_SCORE_SDS else 0.0
        low, high = sorted([group["adverse_rate"], reference["adverse_rate"]])
        # The larger relative gap, in the decline rate or in the approval rate.
        size = max(1 - low / (high or 1), 1 - (1 - high) / (1 - low or 1))
        is_material = high - low >= _MATERIAL_RATE_GAP and size >= 1 - 1 / _MATERIAL_RATIO
        return float(size) if is_material else 0.0

    disparate = list(filter(measure_disparity, compared))
    if not disparate:
        return
    worst = max(disparate, key=measure_disparity)
    if has_decisions:
        favored, disadvantaged = sorted([worst, reference], key=lambda group: group["adverse_rate"])
        text = _describe_approval_gap(disadvantaged, favored, worst)
        key = repr(("gap", column, disadvantaged["group"]))
    else:
        disadvantaged, favored, gap = _order_by_score(model, worst, reference)
        text = (
            f"“{disadvantaged['group']}” scores {_format_amount(gap, '+')} against "
            f"“{favored['group']}”, in {model['units']}"
        )
        key = repr(("gap", column, disadvantaged["group"], gap > 0))
    text = f"By “{column}”, {text}."
    if len(disparate) > 1:
        text += f" {len(disparate)} groups differ materially."
    yield Finding("segments", text, is_alert=True, severity=0.3 + measure_disparity(worst), key=key)


def _describe_approval_gap(disadvantaged: Record, favored: Record, compared: Record) -> str:
    """Describe two approval rates. `compared` is whichever group is not the reference."""
    text = (
        f"“{disadvantaged['group']}” is approved at {1 - disadvantaged['adverse_rate']:.1%}, "
        f"against {1 - favored['adverse_rate']:.1%} for “{favored['group']}”"
    )
    ratio, low, high = (compared[f"impact_ratio{suffix}"] for suffix in ("", "_low", "_high"))
    if low is None:
        return text
    if compared is favored:
        ratio, low, high = (1 / value for value in (ratio, high, low))
    return f"{text} (adverse impact ratio {ratio:.2f}, 95% CI {low:.2f} to {high:.2f})"


def _order_by_score(
    model: Record, group: Record, reference: Record
) -> tuple[Record, Record, float]:
    """Return the disadvantaged group, the other one, and the first's score minus the second's.

    Without a reason policy no direction is adverse, and `group` comes first.
    """
    policy = model["reason_policy"]
    gap = group["score_gap"]
    if policy and (gap > 0) != (policy["orientation"] == "lower_is_better"):
        return reference, group, -gap
    return group, reference, gap


def _report_support_gap(segment: SegmentSummary) -> Iterator[Finding]:
    groups = [group for group in segment["groups"] if group["mass_D"] is not None]
    if not groups:
        return
    groups.sort(key=lambda group: group["mass_D"])
    lowest = groups[0]
    highest = groups[-1]
    gap = highest["mass_D"] - lowest["mass_D"]
    if gap > _MATERIAL_DENSITY_GAP:
        yield Finding(
            "segments",
            f"By “{segment['column']}”, more of the contribution has low data support (D) for "
            f"“{highest['group']}” ({highest['mass_D']:.0%}) than for “{lowest['group']}” "
            f"({lowest['mass_D']:.0%}).",
            is_alert=highest["mass_D_gap"] > 2 * _MATERIAL_DENSITY_GAP,
            severity=gap,
            key=repr(("guessing", segment["column"], highest["group"])),
        )


def report_group_calibration(summary: CommonSummary) -> Iterator[Finding]:
    """Yield each segment's most miscalibrated group, if the model is calibrated overall."""
    outcomes = summary["outcomes"]
    if not outcomes or _measure_miscalibration(outcomes["overall"], outcomes["spread"]):
        return
    spread = outcomes["spread"]

    def measure_group(group: Record) -> float:
        interval = {"low": group["observed_low"], "high": group["observed_high"]}
        calibration = group | interval | {"effective_rows": group["effective_labelled_rows"]}
        return _measure_miscalibration(calibration, spread)

    for segment in summary["segments"]:
        groups = [group for group in segment["groups"] if "observed" in group]
        worst = max(groups, key=measure_group, default=None)
        if worst and (error := measure_group(worst)):
            text = (
                f"By “{segment['column']}”, the model is miscalibrated for “{worst['group']}”: it "
                f"predicts {_format_calibration(worst, spread)}."
            )
            key = repr((_get_bias_direction(worst), segment["column"], worst["group"]))
            yield Finding("segments", text, is_alert=True, severity=error, key=key)


def _report_group_discrimination(summary: CommonSummary) -> Iterator[Finding]:
    for segment in summary["segments"]:
        groups = [group for group in segment["groups"] if group.get("roc_auc_high") is not None]
        worst = min(groups, key=lambda group: group["roc_auc_high"], default=None)
        best = max(groups, key=lambda group: group["roc_auc_low"], default=None)
        if worst and best and worst["roc_auc_high"] + _MATERIAL_AUC_GAP < best["roc_auc_low"]:
            text = (
                f"By “{segment['column']}”, the model ranks “{worst['group']}” worse: AUC is "
                f"{worst['roc_auc']:.3f}, against {best['roc_auc']:.3f} for “{best['group']}”."
            )
            severity = 0.1 + best["roc_auc"] - worst["roc_auc"]
            yield Finding("segments", text, is_alert=True, severity=severity)


# Champion and challenger


def _report_baseline_changes(summary: CommonSummary) -> Iterator[Finding]:
    baseline = summary["baseline"]
    if not baseline:
        return
    if counts := baseline["counts"].get("flipped_rate"):
        rate = baseline["metrics"]["flipped_rate"]
        text = (
            f"{counts['rows']:,} of {counts['of']:,} decisions ({rate:.1%}) differ from the "
            "baseline's."
        )
        yield Finding("baseline", text, rate > _MAX_CHANGED_DECISION_RATE, severity=0.1 + rate)
    change = baseline["auc_change"]
    if change and change["high"] is not None:
        yield Finding(
            "baseline",
            f"Against the baseline, AUC changes by {change['value']:+.3f} (95% CI "
            f"{change['low']:+.3f} to {change['high']:+.3f}).",
            is_alert=change["high"] < 0 and change["value"] < -_MAX_BASELINE_AUC_LOSS,
            severity=0.2 + 2 * abs(change["value"]),
        )


def _list_names(names: Sequence[str]) -> str:
    """Join the first few `names`, and count the rest."""
    text = ", ".join(names[:_MAX_NAMED_FEATURES])
    omitted_count = len(names) - _MAX_NAMED_FEATURES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def _list_features(records: Sequence[Record]) -> str:
    return _list_names([f"“{record['feature']}”" for record in records])


def _format_amount(value: float, sign: str = "") -> str:
    return format(value, sign + (",.0f" if abs(value) >= 100 else ".3g"))
