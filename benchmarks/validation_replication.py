"""Fit each model on disjoint real samples, and measure which part of its answers replicates."""

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks import validation_datasets as datasets
from benchmarks.validation_output import format_frame


def _explain_with_disjoint_fits(kind, X, y):
    """Return one explanation of the same test rows per training sample."""
    test_indices, samples = datasets.split_disjoint_samples(len(X))
    return [
        datasets.build_explainer(kind, X, y, training_indices, seed).explain(X.iloc[test_indices])
        for seed, training_indices in enumerate(samples)
    ]


def _measure_replication(explanations):
    """Compare each fit's contributions `f` and channels with `g`, the mean of the other fits."""
    contributions = np.array([result.contributions.to_numpy().ravel() for result in explanations])
    results = []
    for index, explanation in enumerate(explanations):
        f = contributions[index]
        others = np.delete(contributions, index, axis=0)
        g = others.mean(axis=0)
        g_variance = others.var(axis=0, ddof=1).mean() / len(others)
        density = explanation.channels["D"].to_numpy()
        supported = f - density
        supported_slope, density_slope = np.linalg.lstsq(np.column_stack([supported, density]), g)[
            0
        ]
        results.append(
            {
                "repeats": f @ g / (f @ f),
                "claim": supported @ f / (f @ f),
                "slope of I + M": supported_slope,
                "slope of D": density_slope,
                "supported_error": np.mean((g - supported) ** 2) - g_variance,
                "total_error": np.mean((g - f) ** 2) - g_variance,
            }
        )
    means = pd.DataFrame(results).mean(skipna=False)
    remaining_fraction = means.pop("supported_error") / means.pop("total_error")
    means["error removed"] = 1 - remaining_fraction
    return means


def _measure_reversals(explanations):
    """Compare each fit's `flip_chance` for its declines with the decisions of the other fits."""
    decisions = np.array([explanation.decisions["adverse"] for explanation in explanations])
    frames = []
    for index, explanation in enumerate(explanations):
        is_declined = decisions[index]
        for is_declined_by_other in np.delete(decisions, index, axis=0):
            columns = {
                "probability": explanation.flip_chance[is_declined],
                "cutoff_proximity": -explanation.output[is_declined],
                "is_reversed": ~is_declined_by_other[is_declined],
            }
            frames.append(pd.DataFrame(columns))
    pooled = pd.concat(frames, ignore_index=True)
    deciles = pooled.groupby(pd.qcut(pooled["probability"].rank(method="first"), 10)).mean()
    return pd.Series(
        {
            "reversed": pooled["is_reversed"].mean(),
            "mean flip_chance": pooled["probability"].mean(),
            "calibration error": (deciles["probability"] - deciles["is_reversed"]).abs().mean(),
            "AUROC": roc_auc_score(pooled["is_reversed"], pooled["probability"]),
            "margin's AUROC": roc_auc_score(pooled["is_reversed"], pooled["cutoff_proximity"]),
        }
    )


def _average_by_dataset(results):
    return results.groupby(level=0, sort=False).mean().rename(index="`{}`".format)


def _format_replication(results):
    held_out = results.loc[list(datasets.HELD_OUT_DATASETS)].groupby(level=1, sort=False).mean()
    has_accurate_claim = (results["claim"] - results["repeats"]).abs() <= 0.08
    is_calibrated = has_accurate_claim & results["slope of I + M"].between(0.85, 1.1)
    exceptions = results[~is_calibrated]
    exceptions = exceptions.set_axis([f"`{name}`, {kind}" for name, kind in exceptions.index])
    lower_slope_count = (results["slope of D"] < results["slope of I + M"]).sum()
    reduced_error_count = (results["error removed"] > 0).sum()
    return [
        format_frame(held_out, "Mean of the three held-out sets"),
        format_frame(_average_by_dataset(results), f"Mean of the {len(held_out)} kinds"),
        f"D repeats less than I + M in {lower_slope_count} of the {len(results)} cases, and "
        f"removes error in {reduced_error_count}. In {is_calibrated.sum()} the claim is within "
        "0.08 of what repeats, with a slope of I + M between 0.85 and 1.1. These are the others:",
        format_frame(exceptions, "Case"),
    ]


def _format_reversals(results):
    errors = results["calibration error"]
    table = _average_by_dataset(results)
    table["largest error"] = errors.groupby(level=0, sort=False).max().to_numpy()
    better_ranking_count = (results["AUROC"] > results["margin's AUROC"]).sum()
    return [
        "### Which declines another fit reverses",
        format_frame(table, "Mean of the kinds"),
        f"The calibration error is at most 0.05 in {(errors <= 0.05).sum()} of the {len(results)} "
        f"cases, and `flip_chance` ranks better than the margin in {better_ranking_count}.",
    ]


def run_study():
    """Return the Markdown sections, over every data set and model kind."""
    replication = {}
    reversals = {}
    for name in datasets.DATASETS:
        X, y = datasets.load_dataset(name)
        for kind in datasets.MODEL_KINDS:
            explanations = _explain_with_disjoint_fits(kind, X, y)
            replication[name, kind] = _measure_replication(explanations)
            reversals[name, kind] = _measure_reversals(explanations)
    return [
        *_format_replication(pd.DataFrame(replication).T),
        *_format_reversals(pd.DataFrame(reversals).T),
    ]
