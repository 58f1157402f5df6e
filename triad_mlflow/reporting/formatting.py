"""Formatting numbers, names, checks and the gate's verdict, identically in every output."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from os.path import commonprefix

from triad_mlflow.evaluation.summary_types import CheckRecord, CommonSummary, GateSummary

CAUSE_LABELS = {
    "": "The minor part of contributions that are mostly supported",
    "outside": "A value outside the training range",
    "thin": "A value with few training rows",
    "combination": "A combination of values that the training data lacks",
    "unstable": "A common value whose contribution varies between replicas",
}
# Stored in version descriptions, which are recognized by them when they are updated.
VERDICT_HEADLINES = {"passed": "Passed", "breached": "Breached", "no policy": "No policy applied"}
NOT_COMPUTED = "cannot be computed"
_NO_VALUE = "\N{EN DASH}"


def format_number(value: float | None, sign: str = "") -> str:
    """Format a number with a precision that suits its magnitude. `sign` is "+" or ""."""
    if value is None:
        return _NO_VALUE
    magnitude = abs(value)
    if magnitude >= 1000 or isinstance(value, int):
        spec = ",.0f"
    elif magnitude >= 10:
        spec = ".1f"
    elif magnitude >= 0.01:
        spec = ".3f"
    else:
        spec = ".1e" if 0 < magnitude < 1e-4 else ".2g"
    return format(value, sign + spec)


def format_percent(value: float | None, digits: int = 0) -> str:
    """Format a fraction as a percentage, with text such as "<1%" if it would round to 0."""
    if value is None:
        return _NO_VALUE
    resolution = 10.0 ** -(digits + 2)
    return f"<{resolution:.{digits}%}" if 0 < value < resolution / 2 else f"{value:.{digits}%}"


def format_contribution(value: float | None, score_sd: float) -> str:
    """Format a signed contribution, with a number of decimals that depends only on `score_sd`."""
    digits = max(0, 2 - math.floor(math.log10(score_sd / 2 or 1)))
    return _NO_VALUE if value is None else f"{value:+z,.{digits}f}"


def format_number_near_bounds(value: float, bounds: Sequence[float | None]) -> str:
    """Format a number with enough digits to show on which side of each bound it lies."""
    for text in [format_number(value), *(f"{value:,.{digits}g}" for digits in range(4, 18))]:
        is_readable = "e+" not in text or abs(value) >= 1e15
        if is_readable and _is_on_same_side(float(text.replace(",", "")), value, bounds):
            return text
    return repr(value)


def format_percent_near_bound(value: float, bound: float | None) -> str:
    """Format a percentage with enough digits to show on which side of `bound` it lies."""
    for digits in range(1, 16):
        if _is_on_same_side(round(value, digits + 2), value, [bound]):
            break
    return f"{value:.{digits}%}"


def _is_on_same_side(rounded: float, value: float, bounds: Sequence[float | None]) -> bool:
    return all(
        (rounded > bound, rounded < bound) == (value > bound, value < bound)
        for bound in bounds
        if bound is not None
    )


def truncate_name(name: str, max_length: int) -> str:
    """Replace the middle of a name that exceeds `max_length` with an ellipsis."""
    half = max_length // 2
    return name if len(name) <= max_length else f"{name[:half]}…{name[half + 1 - max_length :]}"


def truncate_names(names: Sequence[str], max_length: int) -> list[str]:
    """Shorten names to `max_length` characters, keeping them distinct from each other."""
    names = [" ".join(name.split()) for name in names]
    collisions = defaultdict(list)
    for name in names:
        collisions[truncate_name(name, max_length)].append(name)
    labels = [
        _truncate_around_difference(name, collisions[truncate_name(name, max_length)], max_length)
        for name in names
    ]
    counts = Counter(labels)
    return [
        label if counts[label] == 1 else f"{label[: max_length - len(str(number)) - 2]} #{number}"
        for number, label in enumerate(labels, 1)
    ]


def _truncate_around_difference(name: str, similar_names: list[str], max_length: int) -> str:
    """Keep the start of `name`, and the part where it first differs from `similar_names`."""
    if len(similar_names) == 1 or len(name) <= max_length:
        return truncate_name(name, max_length)
    head_length = max_length // 4
    shared_length = len(commonprefix(similar_names))  # noqa: RUF071  # These are not paths.
    tail = name[max(shared_length - head_length, head_length) :]
    max_tail_length = max_length - head_length - 1
    if len(tail) > max_tail_length:
        tail = tail[: max_tail_length - 1] + "…"
    return f"{name[:head_length]}…{tail}"


def format_check_title(check: CheckRecord) -> str:
    """Return text such as "feature income: psi"."""
    subject = f"{check['scope']} {check['subject']}".strip()
    return f"{subject}: {check['metric']}"


def format_check_value(check: CheckRecord) -> str:
    """Return the value, with enough digits to tell it from the limit."""
    if check["value"] is None:
        return NOT_COMPUTED
    return format_number_near_bounds(check["value"], check["bounds"])


def format_check_limit(check: CheckRecord) -> str:
    """Return the limit, followed by the warning if there is one."""
    return "; ".join(filter(None, [check["limit"], check["warning"]]))


def get_check_result(check: CheckRecord) -> str:
    """Return "fail", "warn" or "pass"."""
    if not check["passed"]:
        return "fail"
    return "warn" if check["warning"] else "pass"


def group_failed_checks(checks: Sequence[CheckRecord]) -> list[list[CheckRecord]]:
    """Group the failed checks by scope and metric, keeping their order: the worst first."""
    groups = defaultdict(list)
    for check in checks:
        if not check["passed"]:
            groups[check["scope"], check["metric"]].append(check)
    return list(groups.values())


def format_failed_checks(checks: Sequence[CheckRecord], max_count: int = 5) -> list[str]:
    """Return a line each for up to `max_count` groups of failed checks, with its worst case."""
    groups = group_failed_checks(checks)
    lines = []
    for worst, *others in groups[:max_count]:
        value = NOT_COMPUTED if worst["value"] is None else f"is {format_check_value(worst)}"
        line = f"{format_check_title(worst)} {value}, and must be {worst['limit']}"
        lines.append(f"{line} (and {len(others)} more like it)" if others else line)
    if len(groups) > max_count:
        lines.append(f"{len(groups) - max_count} more kinds of limit")
    return lines


def format_channel_mass(summary: CommonSummary) -> str:
    """Return the percentages of the total contribution that are in I, D and M."""
    model = summary["model"]
    information, density, missingness = (
        format_percent(summary["metrics"][f"mass_{channel}"]) for channel in "IDM"
    )
    text = (
        f"{information} supported by training data, {density} with low support, "
        f"{missingness} from missing values"
    )
    if model["approximate"]:
        text += " (approximate)"
    return text if model["plain_score"] else f"{text}, in {model['units']}"


def format_verdict(summary: GateSummary) -> tuple[str, str]:
    """Return the gate's headline, and the sentences under it."""
    counts = Counter(map(get_check_result, summary["checks"]))
    if summary["verdict"] == "passed":
        warnings = f", {counts['warn']} with a warning" if counts["warn"] else ""
        text = f"All {counts.total()} checks passed{warnings}."
    elif summary["verdict"] == "breached":
        text = f"{counts['fail']} of {counts.total()} checks failed."
    else:
        text = "The explanations add up to the model's scores; no other limit was checked."
    for breach in summary["standing_breaches"]:
        policy = f" of “{breach['policy']}”" if breach["policy"] else ""
        text += f" An earlier breach{policy} is unresolved (run {breach['run_id']})."
    return VERDICT_HEADLINES[summary["verdict"]], text
