"""The SVG charts of both reports, drawn from a summary alone."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
from markupsafe import Markup
from matplotlib.colors import LinearSegmentedColormap, to_hex

from triad_mlflow.evaluation.summary_types import Record
from triad_mlflow.monitoring.summary_types import PeriodResult
from triad_mlflow.reporting.formatting import truncate_names
from triad_mlflow.reporting.svg import DENSITY_COLOR, INFORMATION_COLOR, Canvas, Scale, format_tick

Series = Sequence[float | None]
"""A value per period. None leaves a gap."""

_TOP = 7
_RIGHT = 290
_EFFECT_RIGHT = 296
_EFFECT_BOTTOM = 156
_TREND_RIGHT = 294
_TREND_BOTTOM = 106
_SPECIAL_BAR_KINDS = ("code", "missing", "unseen")
_MAX_LARGE_DOTS = 60
_MIN_SUPPORTED_WEIGHT = 0.5
_LEGEND_STEP_COUNT = 20
_DIVERGING_COLORS = LinearSegmentedColormap.from_list("f", ["#1B7837", "#F7F7F7", "#762A83"])


def draw_knowledge_histogram(histogram: Record) -> Markup:
    """Draw the distribution of the knowledge ratio."""
    canvas = Canvas(174, "Distribution of the knowledge ratio")
    to_y = Scale(0, 1.05 * max(*histogram["rows"], 1), 138, _TOP)
    to_x = Scale(0, 1, canvas.draw_y_axis(to_y, _RIGHT) + 6, _RIGHT)
    boxes = [
        (to_x(lower) + 0.4, to_y(0), to_x(upper) - 0.4, to_y(count))
        for (lower, upper), count in zip(
            pairwise(histogram["edges"]), histogram["rows"], strict=True
        )
    ]
    canvas.draw_boxes("I", boxes)
    canvas.draw_x_axis(to_x, to_y(0) + 2)
    canvas.draw_text((to_x.start + to_x.stop) / 2, 169, "knowledge ratio")
    return canvas.to_markup()


def draw_calibration(bands: Sequence[Record], is_binary: bool) -> Markup:
    """Draw each score band's observed outcome and its interval against the prediction."""
    unit = 100 if is_binary else 1
    suffix = ", %" if is_binary else ""
    keys = ("predicted", "observed", "low", "high")
    points = [
        [unit * (band["observed"] if band[key] is None else band[key]) for key in keys]
        for band in bands
    ]
    padding = 0.06 * np.ptp(points) or 0.1
    low = np.min(points) - padding
    high = np.max(points) + padding
    canvas = Canvas(196, "Observed against predicted outcomes")
    to_y = Scale(low, high, 158, _TOP)
    to_x = Scale(low, high, canvas.draw_y_axis(to_y, _RIGHT, margin=14), _RIGHT)
    canvas.draw_lines("ideal", [(to_x(low), to_y(low), to_x(high), to_y(high))])
    whiskers = [
        (to_x(predicted), to_y(lower), to_x(predicted), to_y(upper))
        for predicted, _, lower, upper in points
    ]
    canvas.draw_lines("whisker", whiskers)
    for predicted, observed, _, _ in points:
        canvas.draw_dot(to_x(predicted), to_y(observed), 3.2, INFORMATION_COLOR)
    canvas.draw_x_axis(to_x, to_y(low) + 4)
    canvas.draw_text((to_x.start + to_x.stop) / 2, 191, f"predicted{suffix}")
    canvas.draw_text(10, 80, f"observed{suffix}", rotation=-90)
    return canvas.to_markup()


def draw_score_drift(drift: Record) -> Markup:
    """Draw the percentage of training rows and of evaluated rows in each training decile."""
    canvas = Canvas(166, "The rows in each training decile of the score")
    training = [100 * fraction for fraction in drift["training_shares"]]
    current = [100 * fraction for fraction in drift["shares"]]
    to_y = Scale(0, 1.05 * max(training + current), 140, _TOP)
    to_x = Scale(0, len(training), canvas.draw_y_axis(to_y, _RIGHT) + 2, _RIGHT)
    for style, offset, heights in (("rows", 0.1, training), ("now", 0.5, current)):
        boxes = [
            (to_x(index + offset), to_y(0), to_x(index + offset + 0.4), to_y(height))
            for index, height in enumerate(heights)
        ]
        canvas.draw_boxes(style, boxes)
    canvas.draw_text(to_x.start, 157, "lowest predictions", "start")
    canvas.draw_text(to_x.stop, 157, "highest", "end")
    return canvas.to_markup()


def draw_calibration_slopes(slopes: Mapping[str, Record]) -> Markup:
    """Draw the calibration slopes of the supported part and of D, with their intervals."""
    fits = {part: fit for part, fit in slopes.items() if fit["slope"] is not None}
    low = min([0, *(fit["low"] for fit in fits.values())])
    high = max([1, *(fit["high"] for fit in fits.values())])
    canvas = Canvas(112, "Holdout slopes with 95% intervals")
    to_x = Scale(low - 0.1, high + 0.1, 66, _RIGHT)
    canvas.draw_lines("ideal", [(to_x(slope), 14, to_x(slope), 92) for slope in (0, 1)])
    canvas.draw_text(to_x(0) - 2, 10, "not at all", "end")
    canvas.draw_text(min(to_x(1), _RIGHT - 24), 10, "in full", "start")
    for part, label, y, color in (
        ("supported", "supported", 36, INFORMATION_COLOR),
        ("D", "guessed", 68, DENSITY_COLOR),
    ):
        canvas.draw_text(58, y + 3, label, "end")
        if fit := fits.get(part):
            canvas.draw_lines("interval", [(to_x(fit["low"]), y, to_x(fit["high"]), y)])
            canvas.draw_dot(to_x(fit["slope"]), y, 4.5, color)
    canvas.draw_x_axis(to_x, 92)
    return canvas.to_markup()


def build_effect_scale(bars: Sequence[Record], start: float, stop: float) -> Scale:
    """Return a scale that covers 0 and every part of the bars."""
    values = [0.0]
    for bar in bars:
        if bar["f"] is not None:
            values += [bar["I"], bar["I"] + bar["M"], bar["least"], bar["most"], bar["f"]]
    padding = 0.05 * (max(values) - min(values)) or 1.0
    return Scale(min(values) - padding, max(values) + padding, start, stop)


def stack_channels(bar: Record, scale: Scale) -> list[tuple[str, float, float]]:
    """Return the name and the coordinates of each visible channel. D is last, beyond I and M."""
    ends = map(scale, accumulate([bar.get("start", 0), bar["I"], bar["M"], bar["D"]]))
    return [
        (channel, min(start, stop), max(start, stop))
        for channel, (start, stop) in zip("IMD", pairwise(ends), strict=True)
        if abs(start - stop) > 0.05
    ]


def draw_numeric_effect(name: str, bars: Sequence[Record]) -> Markup:
    """Draw a numeric feature's effect in bars of equal width, above their training row counts."""
    canvas = Canvas(204, f"Effect of {name}")
    to_y = build_effect_scale(bars, 126, _TOP)
    left = canvas.draw_y_axis(to_y, _EFFECT_RIGHT)
    special_count = sum(bar["kind"] in _SPECIAL_BAR_KINDS for bar in bars)
    value_bars = bars[:-special_count]
    special_width = min(15, 150 / special_count)
    axis_end = _EFFECT_RIGHT - special_width * special_count - 14
    edges = np.linspace(left + 4, axis_end, len(value_bars) + 1)
    starts = np.append(edges[:-1], axis_end + 14 + special_width * np.arange(special_count))
    widths = np.append(np.diff(edges), [special_width] * special_count)
    gaps = np.minimum(0.1 * widths, 10)
    slots = list(zip(bars, starts + gaps, starts + widths - gaps, strict=True))

    canvas.draw_lines("axis", [(left, to_y(0), _EFFECT_RIGHT, to_y(0))])
    _draw_effect_bars(canvas, slots, to_y)
    ticks = [
        ((x0 + x1) / 2 if bar["bins"] == 1 else x0, format_tick(bar["value"]))
        for bar, (x0, x1) in zip(value_bars, pairwise(edges), strict=True)
        if bar["bins"]
    ]
    canvas.draw_labelled_axis(ticks, edges[0], axis_end, _EFFECT_BOTTOM, max_x=axis_end + 12)
    labels = truncate_names([bar["label"] for bar in bars[-special_count:]], 8)
    labelled_slots = list(zip(labels, slots[-special_count:], strict=True))
    for label, (_, x0, x1) in labelled_slots[:: -math.ceil(13 / special_width)]:
        canvas.draw_text((x0 + x1) / 2 + 3, _EFFECT_BOTTOM + 3, label, "end", rotation=-90)
    return canvas.to_markup()


def _draw_effect_bars(
    canvas: Canvas, slots: Sequence[tuple[Record, float, float]], to_y: Scale
) -> None:
    """Draw each (bar, left, right)'s channels, its whisker and its training row count."""
    max_row_count = max(bar["training_rows"] for bar, _, _ in slots)
    boxes: dict[str, list[Sequence[float]]] = {channel: [] for channel in "IMD"}
    whiskers = []
    count_boxes = []
    for bar, x0, x1 in slots:
        if bar["training_rows"]:
            height = max(24 * bar["training_rows"] / max_row_count, 0.8)
            count_boxes.append((x0, _EFFECT_BOTTOM, x1, _EFFECT_BOTTOM - height))
        if bar["f"] is None:
            continue
        for channel, y0, y1 in stack_channels(bar, to_y):
            boxes[channel].append((x0, y0, x1, y1))
        if to_y(bar["least"]) - to_y(bar["most"]) > 0.5:
            center = (x0 + x1) / 2
            whiskers.append((center, to_y(bar["least"]), center, to_y(bar["most"])))
    for channel, corners in boxes.items():
        canvas.draw_boxes(channel, corners)
    canvas.draw_lines("whisker", whiskers)
    canvas.draw_boxes("rows", count_boxes)


def draw_interaction(pair: Record) -> Markup:
    """Draw a pair term as a heat map, in which tiles with low support are struck through."""
    f = np.array(pair["f"], float)
    w = np.array(pair["w"], float)
    canvas = Canvas(292, " with ".join(pair["features"]))
    left = 92
    bottom = 184
    width = (_EFFECT_RIGHT - left) / max(f.shape[1], 1)
    height = (bottom - 6) / max(len(f), 1)
    max_effect = np.abs(f).max(initial=0) or 1.0
    strokes = []
    for row, column in np.ndindex(f.shape):
        x0 = left + column * width
        y0 = bottom - (row + 1) * height
        color = to_hex(_DIVERGING_COLORS(0.5 + f[row, column] / max_effect / 2))
        canvas.draw_tile(x0, y0, width + 0.2, height + 0.2, color)
        if w[row, column] < _MIN_SUPPORTED_WEIGHT:
            strokes.append((x0, y0 + height, x0 + width, y0))
    canvas.draw_lines("struck", strokes)
    for index, label in _select_axis_labels(pair["rows"], height):
        canvas.draw_text(left - 3, bottom - (index + 0.5) * height + 3, label, "end")
    for index, label in _select_axis_labels(pair["columns"], width):
        canvas.draw_text(left + (index + 0.5) * width + 3, bottom + 3, label, "end", rotation=-90)
    for step in range(_LEGEND_STEP_COUNT):
        color = to_hex(_DIVERGING_COLORS(step / (_LEGEND_STEP_COUNT - 1)))
        canvas.draw_tile(left + 30 + 6 * step, 280, 6.2, 8, color)
    legend_end = float(f"{max_effect:.2g}")
    canvas.draw_text(left + 26, 287, format_tick(-legend_end), "end")
    canvas.draw_text(left + 154, 287, "+" + format_tick(legend_end), "start")
    return canvas.to_markup()


def _select_axis_labels(labels: Sequence[str], spacing: float) -> list[tuple[int, str]]:
    """Return as many shortened labels, with their indices, as fit without overlapping."""
    return list(enumerate(truncate_names(labels, 13)))[:: -math.ceil(12.5 / spacing)]


def draw_trend(
    periods: Sequence[PeriodResult],
    title: str,
    values: Series,
    *,
    unit: float = 1,
    ranges: Sequence[Series | None] = (),
    expected: Series = (),
    is_immature: Sequence[bool] = (),
    levels: Series = (),
    include_zero: bool = True,
) -> Markup:
    """Draw a metric over the periods.

    Args:
        periods: The periods on the horizontal axis.
        title: The chart's accessible label.
        values: The solid line.
        unit: A factor on all values, such as 100 for percentages.
        ranges: Each period's confidence interval.
        expected: A dashed line.
        is_immature: Which periods get an unfilled dot.
        levels: Horizontal lines, such as a policy's limits.
        include_zero: Whether the vertical axis must include 0.
    """
    range_ends = [end for ends in ranges for end in ends or ()]
    all_values = [*values, *expected, *range_ends, *levels, 0 if include_zero else None]
    scaled_values = [unit * value for value in all_values if value is not None]
    canvas, to_x, to_y = _draw_trend_axes(periods, title, scaled_values)

    def to_points(series: Series) -> list[tuple[float, float] | None]:
        return [
            None if value is None else (to_x(index), to_y(unit * value))
            for index, value in enumerate(series)
        ]

    heights = [to_y(unit * level) for level in levels if level is not None]
    canvas.draw_lines("mark", [(to_x.start, y, to_x.stop, y) for y in heights])
    for style, series in (("expected", expected), ("trend", values)):
        point_pairs = pairwise(to_points(series))
        canvas.draw_lines(style, [(*start, *end) for start, end in point_pairs if start and end])
    for index, ends in enumerate(ranges):
        low, high = ends or (None, None)
        if low is not None and high is not None:
            whisker = (to_x(index), to_y(unit * low), to_x(index), to_y(unit * high))
            canvas.draw_lines("whisker", [whisker])
    radius = 2.3 if len(periods) <= _MAX_LARGE_DOTS else 0.8
    for point in to_points(expected):
        if point:
            canvas.draw_dot(*point, radius * 0.7, "#98a2ad")
    for index, point in enumerate(to_points(values)):
        if point:
            color = "#fff" if is_immature and is_immature[index] else "#1f2933"
            canvas.draw_dot(*point, radius, color)
    return canvas.to_markup()


def draw_channel_trend(
    periods: Sequence[PeriodResult],
    title: str,
    channels: Sequence[Series],
    min_extent: Series = (),
    unit: float = 1,
) -> Markup:
    """Draw each period's I, D and M, stacked on both sides of 0.

    With `min_extent`, the vertical axis includes those values, and a tick marks each stack's sum.
    """
    stacks = [[unit * (value or 0) for value in values] for values in channels]
    ends = [sum(side(value, 0) for value in stack) for stack in stacks for side in (min, max)]
    canvas, to_x, to_y = _draw_trend_axes(periods, title, [0, *ends, *filter(None, min_extent)])
    boxes: dict[str, list[Sequence[float]]] = {channel: [] for channel in "IDM"}
    for index, stack in enumerate(stacks):
        base_by_sign = {True: 0.0, False: 0.0}
        for channel, value in zip("IDM", stack, strict=False):
            base = base_by_sign[value > 0]
            corners = (to_x(index - 0.38), to_y(base), to_x(index + 0.38), to_y(base + value))
            boxes[channel].append(corners)
            base_by_sign[value > 0] += value
    for channel, channel_boxes in boxes.items():
        canvas.draw_boxes(channel, channel_boxes)
    if min_extent:
        ticks = [
            (to_x(index - 0.46), to_y(sum(stack)), to_x(index + 0.46), to_y(sum(stack)))
            for index, stack in enumerate(stacks)
            if any(stack)
        ]
        canvas.draw_lines("interval", ticks)
    return canvas.to_markup()


def _draw_trend_axes(
    periods: Sequence[PeriodResult], title: str, values: Sequence[float]
) -> tuple[Canvas, Scale, Scale]:
    """Return a canvas with axes that cover `values` and mark breaches, and its x and y scales."""
    low = min(values, default=0)
    high = max(values, default=1)
    padding = 0.07 * (high - low) or 0.05 * abs(high) or 1
    canvas = Canvas(_TREND_BOTTOM + 22, title)
    to_y = Scale(low - padding if low else 0, high + padding, _TREND_BOTTOM, _TOP)
    left = canvas.draw_y_axis(to_y, _TREND_RIGHT, margin=8) + 2
    to_x = Scale(-0.5, len(periods) - 0.5, left, _TREND_RIGHT)
    breach_boxes = [
        (to_x(index - 0.5), _TREND_BOTTOM + 1, to_x(index + 0.5), _TREND_BOTTOM + 4)
        for index, period in enumerate(periods)
        if period["status"] == "breach"
    ]
    canvas.draw_boxes("breach", breach_boxes)
    max_label_count = 3 if len(periods[0]["period"]) > len("2026-01") else 4
    step = math.ceil(len(periods) / max_label_count)
    ticks = [(to_x(index), periods[index]["period"]) for index in range(0, len(periods), step)]
    canvas.draw_labelled_axis(ticks, to_x.start, to_x.stop, _TREND_BOTTOM + 4)
    return canvas, to_x, to_y
