"""One row's score as a waterfall chart. It avoids pyplot, so it works in a server thread."""

import textwrap
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from triad_mlflow.reporting.formatting import (
    format_number_near_bounds,
    format_percent_near_bound,
    truncate_name,
    truncate_names,
)
from triad_mlflow.reporting.svg import DENSITY_COLOR, INFORMATION_COLOR, MISSINGNESS_COLOR

Waterfall = Mapping[str, Any]
"""The data of one chart, as `TriadExplanation.get_waterfall` builds it."""

_TEXT_COLOR = "#1F2933"
_MUTED_COLOR = "#66707A"
_CHANNEL_STYLES: dict[str, dict[str, Any]] = {
    "I": {"label": "I: supported by data", "facecolor": INFORMATION_COLOR, "linewidth": 0},
    "D": {
        "label": "D: low data support",
        "facecolor": to_rgba(DENSITY_COLOR, 0.35),
        "edgecolor": "#B87800",
        "hatch": "////",
        "linewidth": 0,
    },
    "M": {"label": "M: missing value", "facecolor": MISSINGNESS_COLOR, "linewidth": 0},
}
_WIDE_COVERAGE_FONTS = (
    "Noto Sans CJK SC", "Noto Sans CJK JP", "Source Han Sans SC", "PingFang SC",
    "Microsoft YaHei", "WenQuanYi Zen Hei", "Arial Unicode MS",
)  # fmt: skip
_MAX_LABEL_LENGTH = 38
_BAR_HEIGHT = 0.64


def draw_waterfall(waterfall: Waterfall, title: str, ax: Axes | None = None) -> Axes:
    """Draw the chart on `ax`, or else on a new figure, and return the axes."""
    labels = _format_step_labels(waterfall["steps"])
    if ax is None:
        row_height = 0.3 + 0.12 * max(label.count("\n") for label in labels)
        figure = Figure((7.2, 2.2 + row_height * len(labels)), dpi=150, layout="constrained")
        ax = figure.add_subplot()
    _draw_steps(ax, waterfall)
    _draw_score_marks(ax, waterfall)
    ax.set(xlim=compute_extent(waterfall, 0.16), ylim=(len(labels) + 0.55, -1.5))
    ax.set_yticks(np.arange(len(labels)), labels, fontsize=9, **_get_text_style())
    _draw_frame(ax, waterfall, title)
    return ax


def compute_extent(waterfall: Waterfall, margin: float) -> tuple[float, float]:
    """Return the range of scores that is drawn, widened by the fraction `margin` at each end."""
    scores = [waterfall["start"]]
    if waterfall["cutoff"] is not None:
        scores.append(waterfall["cutoff"])
    for step in waterfall["steps"]:
        scores += [step["end"], step["start"] + step["I"], step["start"] + step["I"] + step["M"]]
    padding = margin * (max(scores) - min(scores) or 1.0)
    return min(scores) - padding, max(scores) + padding


def format_score(waterfall: Waterfall, value: float, sign: str = "") -> str:
    """Format a score or a contribution in the chart's units. `sign` is "+" or ""."""
    if waterfall["units"] == "points":
        spec = "z.1f"
    elif abs(value) >= 1000:
        spec = ",.0f"
    else:
        spec = ".1g" if 0 < abs(value) < 0.01 else ".2f"
    return format(value, sign + spec).replace("-", "\N{MINUS SIGN}")


def format_prediction(waterfall: Waterfall) -> str:
    """Return text such as "Probability of bad: 31.2%, 510 points"."""
    output = waterfall["output"]
    cutoff = waterfall["output_cutoff"]
    if waterfall["label"] is None:
        text = f"Prediction {format_number_near_bounds(output, [cutoff])}"
    else:
        label = _truncate_label(waterfall["label"])
        text = f"Probability of {label}: {_format_probability(output, cutoff)}"
    if waterfall["points"] is not None:
        text += f", {waterfall['points']:.0f} points"
    return f"{text} (approximate)" if waterfall["approximate"] else text


def format_axis_title(waterfall: Waterfall) -> str:
    """Return the score's units and, with a reason policy, which direction is adverse."""
    title = f"Score, in {waterfall['units']}"
    if waterfall["right_is_worse"] is None:
        return title
    direction = "worse" if waterfall["right_is_worse"] else "better"
    subject = "the row" if waterfall["label"] is None else "the applicant"
    return f"{title}; right is {direction} for {subject}"


def _format_step_labels(steps: Sequence[Mapping[str, Any]]) -> list[str]:
    labels = []
    names = truncate_names([step["name"] for step in steps], _MAX_LABEL_LENGTH)
    for name, step in zip(names, steps, strict=True):
        label = name
        if step["value"] is not None:
            value = f"= {_truncate_label(step['value'], line_count=2)}"
            separator = "\n" if len(name + value) > _MAX_LABEL_LENGTH else " "
            label += separator + textwrap.fill(value, _MAX_LABEL_LENGTH + 2)
        labels.append(f"{label} *" if step["unseen"] else label)
    return labels


def _draw_steps(ax: Axes, waterfall: Waterfall) -> None:
    """Draw each step's channels, the connectors between steps, and each step's size."""
    steps = waterfall["steps"]
    positions = np.arange(len(steps))
    starts = np.array([step["start"] for step in steps])
    ends = np.array([step["end"] for step in steps])
    left = starts
    for channel in "IMD":  # D is last, so that it extends the bar beyond the supported part.
        widths = [step[channel] for step in steps]
        ax.barh(positions, widths, _BAR_HEIGHT, left, zorder=2, **_CHANNEL_STYLES[channel])
        left = left + widths
    if steps[-1]["kind"] == "calibration":
        outline: dict[str, Any] = {"fill": False, "edgecolor": _MUTED_COLOR, "zorder": 2}
        ax.barh(positions[-1], ends[-1] - starts[-1], _BAR_HEIGHT, starts[-1], **outline)
    ax.vlines(ends[:-1], positions[:-1] + 0.32, positions[:-1] + 0.68, _MUTED_COLOR, linewidth=0.8)
    for position, start, end in zip(positions, starts, ends, strict=True):
        ax.annotate(
            format_score(waterfall, end - start, "+"),
            (end, position),
            (4 if end >= start else -4, 0),
            textcoords="offset points",
            ha="left" if end >= start else "right",
            va="center",
            fontsize=8.5,
            zorder=3,
            bbox={"fc": "white", "ec": "none", "pad": 0.6},
            **_get_text_style(),
        )


def _draw_score_marks(ax: Axes, waterfall: Waterfall) -> None:
    """Mark the intercept, the final score and the cutoff."""
    start = waterfall["start"]
    end = waterfall["end"]
    step_count = len(waterfall["steps"])
    style = {"fontsize": 8.5, "ha": "center", **_get_text_style()}
    boxed: dict[str, Any] = {"bbox": {"fc": "white", "ec": "none", "pad": 1}, "zorder": 3, **style}
    tops = [-0.6, step_count - 0.68]
    bottoms = [-0.32, step_count - 0.3]
    ax.vlines([start, end], tops, bottoms, _TEXT_COLOR, linewidth=0.8)
    ax.text(start, -0.7, f"start {format_score(waterfall, start)}", va="bottom", **boxed)
    end_label = f"score {format_score(waterfall, end)}"
    ax.text(end, step_count - 0.2, end_label, va="top", weight="bold", **boxed)
    if (cutoff := waterfall["cutoff"]) is not None:
        ax.axvline(cutoff, color=_MUTED_COLOR, linestyle=(0, (4, 3)), linewidth=0.9, zorder=1)
        ax.text(cutoff, 1.0, "cutoff", va="bottom", transform=ax.get_xaxis_transform(), **style)


def _draw_frame(ax: Axes, waterfall: Waterfall, title: str) -> None:
    """Draw the title, the horizontal axis and the legend."""
    heading = f"{_truncate_label(title)}\n{format_prediction(waterfall)}"
    ax.set_title(heading, loc="left", pad=16, fontsize=10, weight="bold", **_get_text_style())
    has_footnote = any(step["unseen"] for step in waterfall["steps"])
    footnote = "\n* outside the training data" if has_footnote else ""
    ax.set_xlabel(format_axis_title(waterfall) + footnote, fontsize=8.5, **_get_text_style())
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.spines["bottom"].set_color(_MUTED_COLOR)
    ax.tick_params("y", length=0)
    ax.tick_params("x", labelsize=8.5, colors=_MUTED_COLOR)
    ax.legend(
        handles=[Patch(**style) for style in _CHANNEL_STYLES.values()],
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=5.2 if has_footnote else 4.0,
        ncols=3,
        frameon=False,
        fontsize=8.5,
        columnspacing=1.2,
        handlelength=1.5,
    )


@cache
def _get_text_style() -> Mapping[str, Any]:
    """Return text options that cover many scripts, and never parse a user's name as math."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    families = ["DejaVu Sans", *(name for name in _WIDE_COVERAGE_FONTS if name in installed)]
    return {"parse_math": False, "fontfamily": families, "color": _TEXT_COLOR}


def _format_probability(value: float, cutoff: float | None) -> str:
    if not 0.001 <= value <= 0.999 and 0.001 <= (cutoff or 0.5) <= 0.999:
        return "over 99.9%" if value > 0.5 else "under 0.1%"
    return format_percent_near_bound(value, cutoff)


def _truncate_label(label: str, line_count: int = 1) -> str:
    return truncate_name(" ".join(label.split()), line_count * _MAX_LABEL_LENGTH)
