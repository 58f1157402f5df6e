"""Score points, compared with their definition and with optbinning's scorecard."""

import numpy as np
import pandas as pd
import pytest
from optbinning import BinningProcess, Scorecard
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, StandardScaler

import triad_mlflow as triad
from tests.helpers import fit_kind, get_channel_matrix
from tests.models import kinds

SCALE = triad.Points(score=600, odds=50, pdo=20)
POLICY = triad.ReasonPolicy("lower_is_better", cutoff=0.3, points=SCALE)
X = kinds.CREDIT_FEATURES[:2500]
Y = kinds.IS_BAD[:2500]
X_TEST = kinds.CREDIT_FEATURES[2500:2900]


def compute_expected_points(bad_probability):
    good_odds = (1 - bad_probability) / bad_probability
    return 600 + 20 * np.log2(good_odds / 50)


def wrap_model(model, X_ref=X, **options):
    return triad.TriadExplainer(model, X_ref=X_ref, y_ref=Y, n_bags=2, reasons=POLICY, **options)


def make_logistic_pipeline(*numeric_steps):
    return make_pipeline(
        kinds.make_preprocessor(None, *numeric_steps, StandardScaler()), kinds.make_logistic()
    )


def build_logistic_explainer(*numeric_steps):
    return wrap_model(make_logistic_pipeline(*numeric_steps).fit(X, Y))


def build_calibrated_explainer(**options):
    return wrap_model(CalibratedClassifierCV(make_logistic_pipeline(), cv=2, **options).fit(X, Y))


def is_in_bin(values, label, lower, upper):
    if label == "(missing)":
        return values.isna()
    if pd.isna(lower):
        return values == label
    return (lower <= values) & (values < upper)


def sum_scorecard_points(scorecard, frame):
    """Return each row's points, as the sum over the lines of `scorecard` that apply to it."""
    total = np.zeros(len(frame))
    for line in scorecard.to_dict("records"):
        is_applicable = np.ones(len(frame), bool)
        for suffix in ("", "_2"):
            if pd.isna(line.get(f"feature{suffix}")):
                continue
            values = frame[line[f"feature{suffix}"]]
            is_applicable &= is_in_bin(
                values, line[f"bin{suffix}"], line[f"lower{suffix}"], line[f"upper{suffix}"]
            )
        points = line["points"]
        if slope := np.nan_to_num(line.get("per_unit", 0)):
            points = points + slope * frame[line["feature"]]
        total += np.where(is_applicable, points, 0)
    return total


EXPLAINER_FACTORIES = {
    "gam": lambda: triad.TriadExplainer(fit_kind("gam", X, Y), reasons=POLICY),
    "ebm": lambda: triad.TriadExplainer(fit_kind("ebm", X, Y), reasons=POLICY),
    "higher_is_better": lambda: triad.TriadExplainer(
        fit_kind("gam", X, 1 - Y),
        reasons=triad.ReasonPolicy("higher_is_better", cutoff=0.7, points=SCALE),
    ),
    "logistic": build_logistic_explainer,
    "platt": lambda: build_calibrated_explainer(ensemble=False),
    "lgbm": lambda: triad.TriadExplainer(fit_kind("lgbm", X, Y), reasons=POLICY),
    "calibrated_ensemble": build_calibrated_explainer,
    "clipped": lambda: build_logistic_explainer(MinMaxScaler(clip=True)),
    "logarithmic": lambda: build_logistic_explainer(FunctionTransformer(np.log1p)),
}
# These models have points, but no scorecard table.
SCORECARD_ERRORS = {
    "lgbm": "explained exactly",
    "calibrated_ensemble": "calibration is not linear",
    "clipped": "'Assets'.* neither",
    "logarithmic": "'Seniority'.* neither a straight line",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPLAINER_FACTORIES)
def test_points_in_every_output_match_served_odds(name, tmp_path):
    model_uri = str(tmp_path / "model")
    triad.save_model(EXPLAINER_FACTORIES[name](), model_uri)
    explainer = triad.load_model(model_uri)
    explanation = explainer.explain(X_TEST)
    bad_probability = explainer.probability(X_TEST)
    if name == "higher_is_better":
        bad_probability = 1 - bad_probability
    expected = compute_expected_points(bad_probability)
    np.testing.assert_allclose(explanation.to_frame()["points"], expected)
    np.testing.assert_allclose(triad.decision_records(model_uri, X_TEST)["points"], expected)

    axes = explanation.plot_waterfall(0)
    last_bar = axes.containers[-1][-1]
    cutoff_line = axes.lines[0]
    assert last_bar.get_x() + last_bar.get_width() == pytest.approx(expected[0])
    assert "in points; right is better" in axes.get_xlabel()
    assert cutoff_line.get_xdata()[0] == pytest.approx(compute_expected_points(0.3))
    if name == "gam":
        bar_widths = sorted(abs(bar.get_width()) for bar in axes.containers[0])
        information_points = np.abs(get_channel_matrix(explanation, "I")[0]) * 20 / np.log(2)
        np.testing.assert_allclose(bar_widths, np.sort(information_points))

    if name in SCORECARD_ERRORS:
        with pytest.raises(ValueError, match=SCORECARD_ERRORS[name]):
            explainer.scorecard()
    else:
        np.testing.assert_allclose(sum_scorecard_points(explainer.scorecard(), X_TEST), expected)


def test_scorecard_linear_term_is_exact_next_to_missing_code():
    X_ref = X[["Seniority", "Time"]].assign(Time=X["Time"].mask(X.index % 9 == 0, 999))
    X_ref.loc[X.index % 7 == 0, "Seniority"] = -9
    model = make_pipeline(SimpleImputer(missing_values=-9), kinds.make_logistic()).fit(X_ref, Y)
    scorecard = wrap_model(model, X_ref, missing_codes={"Time": [999]}).scorecard()

    frame = pd.DataFrame({"Seniority": [-10, -9, -8, 3, 200], "Time": [998, 700, 999, 1200, 0]})
    expected = compute_expected_points(model.predict_proba(frame)[:, 1])
    np.testing.assert_allclose(sum_scorecard_points(scorecard, frame), expected)


def test_waterfall_random_forest_uses_probability_axis_and_shows_points():
    forest = RandomForestClassifier(10, max_depth=4, random_state=0)
    model = make_pipeline(kinds.make_preprocessor(), forest).fit(X, Y)
    explanation = wrap_model(model).explain(X_TEST)
    expected = compute_expected_points(model.predict_proba(X_TEST)[:, 1])
    np.testing.assert_allclose(explanation.points, expected)

    axes = explanation.plot_waterfall(0)
    assert "in probability" in axes.get_xlabel()
    assert f"{explanation.points[0]:.0f} points" in axes.get_title("left")


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["empirical", 0])
def test_scorecard_with_special_and_missing_bins_matches_optbinning(metric):
    # -9 is frequent, 777 is rare and within the ordinary range, and -7 never occurs.
    special_codes = {"no file": [-9], "withheld": [777], "new": [-7]}
    has_no_file = ((Y == 1) & (X.index % 9 == 0)) | (X.index % 50 == 0)
    X_ref = X.assign(Income=X["Income"].mask(has_no_file, -9))
    X_ref.loc[:5, "Income"] = 777
    binning = BinningProcess(
        list(X_ref),
        categorical_variables=kinds.TEXT_COLUMNS,
        binning_fit_params={"Income": {"special_codes": special_codes}},
    )
    scaling = {"pdo": 20, "odds": 50, "scorecard_points": 600}
    model = Scorecard(binning, kinds.make_logistic(), "pdo_odds", scaling)
    model.fit(X_ref, Y, metric_special=metric, metric_missing=metric)
    scorecard = wrap_model(model, X_ref, missing_codes={"Income": []}).scorecard()

    probes = [X_TEST[:3].assign(Income=income) for income in (-9, 777, -7, -8, 778)]
    frame = pd.concat([X_TEST, *probes])
    np.testing.assert_allclose(sum_scorecard_points(scorecard, frame), model.score(frame))
    assert "[-9, -9]" in set(scorecard["bin"])

    # The tables distribute the intercept differently, so align them on the missing bin.
    for feature, expected_bins in model.table("detailed").groupby("Variable"):
        actual_points = scorecard[scorecard["term"] == feature].set_index("bin")["points"]
        offset = expected_bins["Points"].iloc[-1] - actual_points["(missing)"]
        expected_points = expected_bins["Points"][expected_bins["Count"] > 0].to_numpy()
        distances = np.abs(np.subtract.outer(actual_points.to_numpy() + offset, expected_points))
        assert distances.min(axis=0).max() < 1e-9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: triad.Points(600, 50, -20), "pdo of Points must be a positive"),
        (lambda: triad.Points("600", 50, 20), "score of Points"),
        (lambda: triad.ReasonPolicy("lower_is_better", points=600), "must be Points"),
        (lambda: triad.TriadExplainer(fit_kind("gam", X, Y)).scorecard(), "no score scale"),
        (
            lambda: triad.TriadExplainer(
                fit_kind("gam", X, Y * 2.5, objective="regression"), reasons=POLICY
            ),
            "model of a probability",
        ),
    ],
)
def test_points_invalid_or_missing_scale_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
