"""`explain` on a DataFrame, compared with other libraries on the same thread count."""

import importlib.util
import io
from contextlib import redirect_stderr, redirect_stdout
from functools import partial

import numpy as np

import triad_mlflow as triad
from benchmarks.harness import (
    ROW_COUNT_LABELS,
    ROW_COUNTS,
    format_boolean,
    format_duration,
    get_model_path,
    load_boosters,
    make_dataset,
    measure_seconds,
    print_header,
    print_row,
)

_BATCH_SIZES = (2, 7, 10, 20, 33, 50, 10_000)
# `pred_contrib` takes constant time per row, so larger batches are extrapolated from this size.
_MAX_PEER_ROW_COUNT = 400
# The feature count, the leaf count and `is_mixed`.
_APPROXIMATE_CASES = [
    (30, 31, False),
    (30, 31, True),
    (10, 31, False),
    (200, 31, True),
    (30, 8, False),
    (30, 8, True),
    (30, 255, True),
]
_EXACT_CASES = [
    (30, 31, False),
    (30, 31, True),
    (30, 4, False),
    (30, 4, True),
    (10, 4, False),
    (200, 4, True),
]
_CASE_COLUMNS = ("Features", "Leaves", "Categories and missing")


def _predict_contributions(boosters, X):
    return [booster.predict(X, pred_contrib=True) for booster in boosters]


def measure_approximate_mode():
    """Compare approximate mode with `pred_contrib` on the model and its eight replicas."""
    print_header(
        "Approximate mode: time, and times faster than `pred_contrib` on the nine boosters",
        [*_CASE_COLUMNS, *ROW_COUNT_LABELS, "Largest difference"],
    )
    for feature_count, leaf_count, is_mixed in _APPROXIMATE_CASES:
        path = get_model_path("lgbm", feature_count, leaf_count, is_mixed)
        explainer = triad.load_model(path)
        boosters = load_boosters(path)
        X, _ = make_dataset(max(ROW_COUNTS), feature_count, is_mixed)
        actual = explainer.explain(X[:200]).contributions
        expected = boosters[0].predict(X[:200], pred_contrib=True)[:, :-1]
        max_difference = np.abs(actual - expected).max(axis=None)

        peer_seconds_per_row = {
            count: measure_seconds(_predict_contributions, boosters, X[:count]) / count
            for count in {min(row_count, _MAX_PEER_ROW_COUNT) for row_count in ROW_COUNTS}
        }
        cells = []
        for row_count in ROW_COUNTS:
            seconds = measure_seconds(explainer.explain, X[:row_count].copy())
            peer_seconds = row_count * peer_seconds_per_row[min(row_count, _MAX_PEER_ROW_COUNT)]
            cells.append(f"{format_duration(seconds)}, **{peer_seconds / seconds:.0f}x**")
        print_row(
            feature_count, leaf_count, format_boolean(is_mixed), *cells, f"{max_difference:.0e}"
        )


def _measure_speedup(explainer, boosters, X):
    X_peer = X[:_MAX_PEER_ROW_COUNT]
    seconds = measure_seconds(explainer.explain, X, budget_seconds=0.1)
    peer_seconds = measure_seconds(_predict_contributions, boosters, X_peer, budget_seconds=0.1)
    return peer_seconds * len(X) / len(X_peer) / seconds


def measure_batch_sizes():
    """Measure the speedup over `pred_contrib` by batch size."""
    print_header(
        "Approximate mode by batch size",
        ["Leaves", "Categories and missing", *(f"{size:,} rows" for size in _BATCH_SIZES)],
    )
    for leaf_count, is_mixed in [(31, False), (31, True), (8, True)]:
        path = get_model_path("lgbm", leaf_count=leaf_count, is_mixed=is_mixed)
        X, _ = make_dataset(max(_BATCH_SIZES), is_mixed=is_mixed)
        explainer = triad.load_model(path)
        boosters = load_boosters(path)
        for warmup_size in (1, 100):
            explainer.explain(X[:warmup_size])

        cells = []
        for size in _BATCH_SIZES:
            # Short alternating measurements spread changes in machine load over both sides.
            speedups = [_measure_speedup(explainer, boosters, X[:size].copy()) for _ in range(5)]
            cells.append(f"**{np.median(speedups):.0f}x**")
        print_row(leaf_count, format_boolean(is_mixed), *cells)


def _explain_with_woodelf(booster, X):
    from woodelf import WoodelfExplainer  # noqa: PLC0415

    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return WoodelfExplainer(booster, feature_perturbation="tree_path_dependent").shap_values(X)


def _make_shapiq_function(booster):
    from shapiq import TreeExplainer  # noqa: PLC0415

    explainer = TreeExplainer(booster, max_order=1, index="SV")
    return lambda X: explainer.explain_X(X.to_numpy())


def compare_treeshap_libraries():
    """Compare approximate mode with woodelf, and with shapiq if it is installed."""
    path = get_model_path("lgbm")
    explainer = triad.load_model(path)
    booster = load_boosters(path)[0]
    X, _ = make_dataset(max(ROW_COUNTS))
    peers = [("woodelf-explainer", partial(_explain_with_woodelf, booster), [1, 10_000, 100_000])]
    if importlib.util.find_spec("shapiq"):
        peers.append(("shapiq", _make_shapiq_function(booster), [1, 100]))

    print_header(
        "Approximate mode beside other TreeSHAP libraries (one booster's time, times nine)",
        ["Peer", "Rows", "Peer's time", "Ours", "Faster"],
    )
    for name, explain_with_peer, row_counts in peers:
        for row_count in row_counts:
            batch = X[:row_count]
            peer_seconds = 9 * measure_seconds(explain_with_peer, batch)
            seconds = measure_seconds(explainer.explain, batch)
            print_row(
                name,
                f"{row_count:,}",
                format_duration(peer_seconds),
                format_duration(seconds),
                f"**{peer_seconds / seconds:,.0f}x**",
            )


def measure_exact_mode():
    """Compare exact mode on additive LightGBM models with the booster's `predict`."""
    print_header(
        "Additive LightGBM: time, and its ratio to the booster's plain `predict`",
        [*_CASE_COLUMNS, *ROW_COUNT_LABELS],
    )
    for feature_count, leaf_count, is_mixed in _EXACT_CASES:
        path = get_model_path("gam", feature_count, leaf_count, is_mixed)
        explainer = triad.load_model(path)
        booster = load_boosters(path)[0]
        X, _ = make_dataset(max(ROW_COUNTS), feature_count, is_mixed)
        cells = []
        for row_count in ROW_COUNTS:
            batch = X[:row_count].copy()
            seconds = measure_seconds(explainer.explain, batch)
            predict_seconds = measure_seconds(booster.predict, batch)
            cells.append(f"{format_duration(seconds)}, **{seconds / predict_seconds:.2f}**")
        print_row(feature_count, leaf_count, format_boolean(is_mixed), *cells)


def measure_ebm():
    """Compare exact mode on EBMs with interpret's `explain_local` and `eval_terms`."""
    print_header(
        "EBM",
        [
            "Features",
            "Terms",
            "Rows",
            "Time",
            "Faster than `explain_local`",
            "Ratio to `eval_terms`",
        ],
    )
    for feature_count, is_mixed in [(30, False), (10, True)]:
        path = get_model_path("ebm", feature_count, leaf_count=0, is_mixed=is_mixed)
        explainer = triad.load_model(path)
        X, _ = make_dataset(10_000, feature_count, is_mixed)
        (member,) = explainer.state.model.predictor.parts.members
        model = member.adapter._ebm
        for row_count in ROW_COUNTS[:3]:
            batch = X[:row_count].copy()
            seconds = measure_seconds(explainer.explain, batch)
            explain_local_seconds = measure_seconds(model.explain_local, batch)
            eval_terms_seconds = measure_seconds(model.eval_terms, batch)
            print_row(
                feature_count,
                len(model.term_features_),
                f"{row_count:,}",
                format_duration(seconds),
                f"**{explain_local_seconds / seconds:.1f}x**",
                f"{seconds / eval_terms_seconds:.1f}",
            )
