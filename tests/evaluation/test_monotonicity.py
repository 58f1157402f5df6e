"""Features whose effect is not monotonic."""

import pytest

import triad_mlflow as triad
from tests.evaluation.helpers import compute_summary
from tests.helpers import POLICY, fit_kind
from tests.reasons.helpers import make_applicants


@pytest.mark.slow
def test_monotonicity_u_shaped_effect_is_listed_with_cited_sides(kind):
    frame, y = make_applicants(8000, 0)
    frame = frame.assign(bad=y)[frame["late"] >= 0]
    frame["late"] = frame["late"].clip(upper=2)
    frame.loc[frame.index % 9 == 0, "late"] = 99  # A missing code is not part of the trend.
    X = frame[["accounts", "late", "home"]]
    fit = fit_kind(kind, X, frame["bad"], max_rounds=400, interactions=0)
    explainer = triad.TriadExplainer(fit, reasons=POLICY, missing_codes={"late": [99]})
    (record,) = compute_summary(explainer, frame[:3000], frame[3000:])["directions"]
    notices = explainer.explain(frame).reasons()
    sides = [reason.side for notice in notices for reason in notice if reason.feature == "accounts"]
    assert any(sides)
    assert record["feature"] == "accounts"
    assert (record["cited_low"], record["cited_high"]) == (sides.count("low"), sides.count("high"))
    assert [record["rise"], record["fall"]] == pytest.approx([1.75, 1.75], abs=0.6)
