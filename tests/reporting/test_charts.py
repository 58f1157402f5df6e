"""The geometry of the SVG charts."""

import re
from collections import defaultdict

import numpy as np
import pytest

from tests.evaluation.helpers import build_irregular_explainer, compute_summary, make_irregular_data
from triad_mlflow.reporting.charts import draw_numeric_effect


def test_draw_numeric_effect_bar_heights_match_axis_labels():
    X, y = make_irregular_data(0)
    explainer = build_irregular_explainer("gam", X, y)
    bars = compute_summary(explainer, X, target=None)["shapes"]["months"]
    svg = str(draw_numeric_effect("months", bars))
    ticks = re.findall(r'y="(\S+)" text-anchor="end">([^<]+)<', svg.replace("\N{MINUS SIGN}", "-"))
    (bottom, low), *_, (top, high) = np.array(ticks, float)
    pixels_per_unit = (bottom - top) / (high - low)

    heights = defaultdict(float)
    for path in re.findall(r'class="[IDM]" d="([^"]*)"', svg):
        for left, top, bottom in re.findall(r"M(\S+) (\S+?)H\S+?V(\S+?)H", path):
            heights[float(left)] += float(bottom) - float(top)
    expected = [abs(bar["f"]) * pixels_per_unit for bar in bars]
    visible = [height for height in expected if height > 0.1]
    assert [heights[left] for left in sorted(heights)] == pytest.approx(visible, abs=0.3)
    assert {">-9<", ">-8<", ">-7<", ">missing<"} <= set(re.findall(">[^<>]*<", svg))
