"""Experiments on synthetic data with a known truth.

Each `_measure_*` function takes a model kind and a seed, and yields (weighting, measure, value).
"""

import warnings
from functools import cache, partial

import numpy as np
import pandas as pd
from interpret.glassbox import ExplainableBoostingClassifier
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score

import triad_mlflow as triad
from benchmarks.validation_output import IMAGE_DIRECTORY, format_table
from triad_mlflow import synthetic
from triad_mlflow.reporting.svg import DENSITY_COLOR, INFORMATION_COLOR, MISSINGNESS_COLOR

MODEL_KINDS = ("Additive LightGBM", "EBM", "Approximate")
_WEIGHTINGS = ("plain", "calibrated")
_GAP = (1.0, 2.5)


def build_explainers(kind, X, y, seed, **ebm_params):
    """Fit one of `MODEL_KINDS` with default parameters, and return an explainer per weighting."""
    if kind == "EBM":
        model = ExplainableBoostingClassifier(random_state=seed, n_jobs=-1, **ebm_params)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            model.fit(X, y)
        return {name: triad.TriadExplainer(model, X_ref=X, weights=name) for name in _WEIGHTINGS}
    fit_model = triad.fit_lgbm if kind == "Approximate" else triad.fit_lgbm_gam
    bagged_fit = fit_model(X, y, seed=seed)
    return {name: triad.TriadExplainer(bagged_fit, weights=name) for name in _WEIGHTINGS}


def _compute_feature_channels(explainer, X, feature):
    channels = explainer.explain(X).channels
    return channels[channels["feature"] == feature].reset_index(drop=True)


@cache
def _compute_gap_channels(kind, seed, generator=synthetic.make_density_gap, keep_frac=0.02):
    """Return, by weighting, the channels of `x0` on test rows that cover the gap uniformly."""
    X, y, *_ = generator(seed=seed, keep_frac=keep_frac)
    X_test = synthetic.make_additive(seed=1000 + seed).X
    return {
        weighting: _compute_feature_channels(explainer, X_test, "x0").assign(
            x0=X_test["x0"], is_in_gap=X_test["x0"].between(*_GAP)
        )
        for weighting, explainer in build_explainers(kind, X, y, seed).items()
    }


def _measure_density_gap(kind, seed):
    empty_gap_channels = _compute_gap_channels(kind, seed, keep_frac=0.0)
    for weighting, channels in _compute_gap_channels(kind, seed).items():
        w = channels["w"]
        empty_gap_w = empty_gap_channels[weighting]["w"]
        is_in_gap = channels["is_in_gap"]
        yield weighting, "mean w inside the 2% gap", w[is_in_gap].mean()
        yield weighting, "mean w inside an empty gap", empty_gap_w[is_in_gap].mean()
        yield weighting, "mean w outside the gap", w[~is_in_gap].mean()
        yield weighting, "AUROC of 1 - w for the gap's rows", roc_auc_score(is_in_gap, 1 - w)


def _measure_interaction(kind, seed):
    channels_by_weighting = _compute_gap_channels(kind, seed, synthetic.make_interacting)
    for weighting, channels in channels_by_weighting.items():
        is_in_gap = channels["is_in_gap"]
        yield weighting, "mean w inside the gap", channels["w"][is_in_gap].mean()
        yield weighting, "mean w outside the gap", channels["w"][~is_in_gap].mean()


def _measure_unseen_values(kind, seed):
    X, y, *_ = synthetic.make_additive(seed=seed)
    X = X.assign(x1=np.select([X["x1"] < -0.5, X["x1"] < 0.5], ["low", "middle"], "high"))
    cases = [
        ("w ten ranges past the maximum", "x0", 63.0),
        ("w for an unseen category", "x1", "new"),
        ("w for a first-ever missing value", "x2", np.nan),
    ]
    for weighting, explainer in build_explainers(kind, X, y, seed).items():
        oov_flags = []
        for measure, feature, value in cases:
            X_test = X[:500].assign(**{feature: value})
            channels = _compute_feature_channels(explainer, X_test, feature)
            oov_flags.append(channels["oov"])
            yield weighting, measure, channels["w"].mean()
        yield weighting, "share flagged `oov`", pd.concat(oov_flags).mean()


def _measure_missingness(kind, seed):
    for mechanism in ("MCAR", "MAR", "MNAR"):
        X, y, _, meta = synthetic.make_missingness(seed=seed, mechanism=mechanism)
        for weighting, explainer in build_explainers(kind, X, y, seed).items():
            channels = _compute_feature_channels(explainer, X[meta["mask"]], "x0")
            yield weighting, f"mean M of masked rows, {mechanism}", channels["M"].mean()


def _measure_noise_feature(kind, seed):
    X, y, *_ = synthetic.make_noise_feature(seed=seed)
    for weighting, explainer in build_explainers(kind, X, y, seed).items():
        mass = triad.metrics.channel_mass(explainer.explain(X), by_feature=True)
        fraction = np.nan_to_num(mass.loc["noise", "I"])
        yield weighting, "share of the noise feature's mass in I", fraction


def _measure_sample_size(kind, seed):
    X_test = synthetic.make_additive(seed=1000 + seed).X
    for row_count in (1_000, 5_000, 25_000):
        X, y, *_ = synthetic.make_additive(row_count, seed)
        for weighting, explainer in build_explainers(kind, X, y, seed).items():
            mass = triad.metrics.channel_mass(explainer.explain(X_test))
            yield weighting, f"mass of D with {row_count:,} training rows", mass["D"]


def _measure_stability(kind, seed):
    X, y, *_ = synthetic.make_missingness(seed=seed)
    explainers_by_seed = {}  # Both weightings use the same resamples, so each is fitted once.

    def get_explainer(weighting, X_resampled, y_resampled, resample_seed):
        if resample_seed not in explainers_by_seed:
            # Duplicate rows in a resample prevent an EBM's early stopping, so limit its rounds.
            explainers_by_seed[resample_seed] = build_explainers(
                kind, X_resampled, y_resampled, resample_seed, max_rounds=300
            )
        return explainers_by_seed[resample_seed][weighting]

    for weighting in _WEIGHTINGS:
        build = partial(get_explainer, weighting)
        spread = triad.metrics.bootstrap_stability(build, X, y, n_boot=6, seed=seed)
        for channel in "IDM":
            yield weighting, f"largest sd of a feature's mean {channel}", spread[channel].max()


# The title, the experiment and the number of seeds.
_EXPERIMENTS = [
    ("Density gap", _measure_density_gap, 3),
    ("The gap, with an interaction", _measure_interaction, 3),
    ("Values that training never saw", _measure_unseen_values, 3),
    ("Missingness", _measure_missingness, 3),
    ("Noise feature", _measure_noise_feature, 20),
    ("Training rows", _measure_sample_size, 3),
    ("Bootstrap stability, six refits of the whole pipeline", _measure_stability, 3),
]


def _tabulate_experiment(run_experiment, seed_count):
    records = [
        (measure, kind, weighting, value)
        for kind in MODEL_KINDS
        for seed in range(seed_count)
        for weighting, measure, value in run_experiment(kind, seed)
    ]
    results = pd.DataFrame(records, columns=["measure", "kind", "weighting", "value"])
    means = results.groupby(["measure", "kind", "weighting"])["value"].mean()
    rows = []
    for measure in results["measure"].unique():
        cells = [
            f"{means[measure, kind, 'plain']:.2f} / **{means[measure, kind, 'calibrated']:.2f}**"
            for kind in MODEL_KINDS
        ]
        rows.append([measure, *cells])
    return format_table([f"Mean of {seed_count} data sets", *MODEL_KINDS], rows)


def _draw_gap_panels(kind, contribution_axes, weight_axes):
    channels_by_weighting = _compute_gap_channels(kind, 0)
    channels = channels_by_weighting["calibrated"].sort_values("x0")
    x0 = channels["x0"]
    I = channels["I"]
    truth = synthetic.true_shapes(channels.assign(x1=0, x2=0))["x0"]
    centered_truth = truth - truth[~channels["is_in_gap"]].mean()
    contribution_axes.fill_between(x0, 0, I, color=INFORMATION_COLOR, linewidth=0, label="I")
    contribution_axes.fill_between(
        x0, I, I + channels["D"], color=DENSITY_COLOR, alpha=0.6, linewidth=0, label="D"
    )
    contribution_axes.plot(x0, centered_truth, "k--", linewidth=1, label="truth")
    contribution_axes.set_title(kind)

    for weighting, color in zip(_WEIGHTINGS, (MISSINGNESS_COLOR, INFORMATION_COLOR), strict=True):
        binned_weights = channels_by_weighting[weighting].groupby(x0.round(1))["w"].mean()
        weight_axes.plot(binned_weights, color=color, label=weighting)
    weight_axes.set_xlabel("x0 (the gap is shaded)")

    for axes in (contribution_axes, weight_axes):
        axes.axvspan(*_GAP, color="0.93", zorder=0)
        axes.spines[["top", "right"]].set_visible(False)


def _plot_gap():
    figure = Figure((9, 4.6), dpi=130, layout="constrained")
    grid = figure.subplots(2, 3, sharex=True, sharey="row")
    for kind, (contribution_axes, weight_axes) in zip(MODEL_KINDS, grid.T, strict=True):
        _draw_gap_panels(kind, contribution_axes, weight_axes)
    for axes, label in zip(grid[:, 0], ("contribution of x0", "support weight w"), strict=True):
        axes.set_ylabel(label)
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(IMAGE_DIRECTORY / "gap.png")


def run_study():
    """Save the plot of the density gap, and return a Markdown section per experiment."""
    sections = [
        f"### {title}\n\n{_tabulate_experiment(run_experiment, seed_count)}"
        for title, run_experiment, seed_count in _EXPERIMENTS
    ]
    _plot_gap()
    return sections
