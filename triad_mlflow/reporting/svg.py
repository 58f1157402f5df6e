"""A minimal canvas that writes inline SVG. All text is escaped."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from markupsafe import Markup
from matplotlib.ticker import MaxNLocator

WIDTH = 300
# From the Okabe-Ito palette, which color-blind readers can tell apart.
INFORMATION_COLOR = "#0072B2"
DENSITY_COLOR = "#E69F00"
MISSINGNESS_COLOR = "#8C8C8C"
_MAX_DIGIT_WIDTH = 6.5  # In a 10 px font of the usual families.
_LABEL_GAP = 4


@dataclass(frozen=True)
class Scale:
    """A linear map from the values `low` to `high` onto the coordinates `start` to `stop`."""

    low: float
    high: float
    start: float
    stop: float

    def __call__(self, value: float) -> float:
        """Return the coordinate of `value`."""
        fraction = (value - self.low) / (self.high - self.low or 1)
        return self.start + fraction * (self.stop - self.start)

    def compute_ticks(self, max_interval_count: int = 5) -> list[float]:
        """Return round values within the range."""
        locator = MaxNLocator(max_interval_count, steps=[1, 2, 5, 10])
        tolerance = 1e-9 * (self.high - self.low)
        return [
            float(tick) if abs(tick) > tolerance else 0.0
            for tick in locator.tick_values(self.low, self.high)
            if self.low - tolerance <= tick <= self.high + tolerance
        ]


def format_tick(value: float) -> str:
    """Format an axis label, with k, M or B from 10,000."""
    if 1e4 <= abs(value) < 1e13:
        for unit, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
            if abs(value) >= unit:
                return format_tick(value / unit) + suffix
    return f"{value:z.6g}".replace("-", "\N{MINUS SIGN}")


class Canvas:
    """One chart. A `style` is a CSS class of report.css, and y increases downwards."""

    def __init__(self, height: float, label: str) -> None:
        self._parts: list[Markup] = []
        self._add_markup(
            '<svg viewBox="0 0 {:g} {:g}" role="img" aria-label="{}">', WIDTH, height, label
        )

    def draw_boxes(self, style: str, corners: Iterable[Sequence[float]]) -> None:
        """Draw rectangles, each as (x0, y0, x1, y1). Those of height 0 are skipped."""
        segments = (
            f"M{x0:.1f} {y0:.1f}H{x1:.1f}V{y1:.1f}H{x0:.1f}z"
            for x0, y0, x1, y1 in corners
            if y0 != y1
        )
        self._add_path(style, segments)

    def draw_lines(self, style: str, ends: Iterable[Sequence[float]]) -> None:
        """Draw line segments, each as (x0, y0, x1, y1)."""
        self._add_path(style, (f"M{x0:.1f} {y0:.1f}L{x1:.1f} {y1:.1f}" for x0, y0, x1, y1 in ends))

    def draw_dot(self, x: float, y: float, radius: float, color: str) -> None:
        """Draw a filled circle."""
        self._add_markup(
            '<circle cx="{:.1f}" cy="{:.1f}" r="{:g}" fill="{}"/>', x, y, radius, color
        )

    def draw_tile(self, x: float, y: float, width: float, height: float, color: str) -> None:
        """Draw a filled rectangle from its top left corner."""
        path = f"M{x:.1f} {y:.1f}h{width:.1f}v{height:.1f}h-{width:.1f}z"
        self._add_markup('<path d="{}" fill="{}"/>', path, color)

    def draw_text(
        self, x: float, y: float, text: str, anchor: str = "middle", rotation: int = 0
    ) -> None:
        """Draw text, rotated clockwise by `rotation` degrees."""
        position = f'x="{x:.1f}" y="{y:.1f}"'
        if rotation:
            position = f'transform="translate({x:.1f} {y:.1f}) rotate({rotation:d})"'
        self._add_markup('<text {} text-anchor="{}">{}</text>', Markup(position), anchor, text)

    def draw_y_axis(self, scale: Scale, right: float, margin: float = 0) -> float:
        """Draw grid lines and their labels, and return the x at which the plot can start."""
        labels = {tick: format_tick(tick) for tick in scale.compute_ticks(4)}
        left = margin + 6 + _MAX_DIGIT_WIDTH * max(map(len, labels.values()), default=0)
        self.draw_lines("grid", [(left, scale(tick), right, scale(tick)) for tick in labels])
        for tick, label in labels.items():
            self.draw_text(left - 4, scale(tick) + 3, label, "end")
        return left

    def draw_x_axis(self, scale: Scale, y: float) -> None:
        """Draw a numeric axis at height `y`."""
        ticks = [(scale(tick), format_tick(tick)) for tick in scale.compute_ticks()]
        self.draw_labelled_axis(ticks, scale.start, scale.stop, y)

    def draw_labelled_axis(
        self,
        ticks: Sequence[tuple[float, str]],
        start: float,
        stop: float,
        y: float,
        max_x: float = WIDTH,
    ) -> None:
        """Draw an axis with those (x, label) `ticks` that fit side by side, up to `max_x`."""
        x_by_label: dict[str, float] = {}
        min_x = 0.0
        for x, label in ticks:
            half_width = _MAX_DIGIT_WIDTH * len(label) / 2
            if min_x <= x - half_width and x + half_width <= max_x and label not in x_by_label:
                x_by_label[label] = x
                min_x = x + half_width + _LABEL_GAP
        tick_lines = [(x, y, x, y + 3) for x in x_by_label.values()]
        self.draw_lines("axis", [(start, y, stop, y), *tick_lines])
        for label, x in x_by_label.items():
            self.draw_text(x, y + 14, label)

    def to_markup(self) -> Markup:
        """Return the `<svg>` element."""
        return Markup().join(self._parts) + Markup("</svg>")

    def _add_path(self, style: str, segments: Iterable[str]) -> None:
        if path := "".join(segments):
            self._add_markup('<path class="{}" d="{}"/>', style, path)

    def _add_markup(self, template: str, *values: object) -> None:
        self._parts.append(Markup(template).format(*values))
