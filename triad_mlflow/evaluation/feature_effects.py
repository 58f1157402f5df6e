"""The data of the charts of feature effects and interactions."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from triad_mlflow.core.arrays import Floats, Ints, divide_or_nan, sum_by_group
from triad_mlflow.core.attribution import Attribution
from triad_mlflow.core.binning import MIN_ANONYMOUS_COUNT, assign_bins, get_level_cuts
from triad_mlflow.core.engines import TableEngine
from triad_mlflow.core.histogram import Histogram
from triad_mlflow.core.terms import Term
from triad_mlflow.data.columns import Column
from triad_mlflow.data.levels import Levels
from triad_mlflow.data.schema import FeatureMap, Schema
from triad_mlflow.evaluation.accumulator import Accumulator
from triad_mlflow.evaluation.summary_types import Record
from triad_mlflow.explain.explanation import TriadExplanation
from triad_mlflow.explain.state import ExplainerState

_MAX_CATEGORY_BARS = 30
_MAX_VALUE_BARS = 40
_BAR_QUANTILES = np.array([0.002, 0.01, 0.04, *np.arange(1, 10) / 10, 0.96, 0.99, 0.998])
_EVEN_STEP_COUNT = 12
_MIN_FREQUENT_FRACTION = 0.04
_MAX_INTERACTIONS = 6
_MAX_INTERACTION_CATEGORIES = 13
_INTERACTION_STEP_COUNT = 24
_BAR_SUM_COUNT = 7  # The sums of 1, f, f², I, D, M and w.


@dataclass(frozen=True)
class _BarLayout:
    """A feature's bars: its categories, values or ranges; then each code, missing and unseen."""

    bars: list[Record]
    cuts: Floats
    bar_lookup: Ints  # The bar index of each bin of `cuts`.
    codes: Floats
    # Values that represent the training rows and the empty bars, with their training row counts.
    probes: Floats
    probe_counts: Floats

    @classmethod
    def from_histogram(cls, column: Column, histogram: Histogram) -> Self:
        bars: list[Record]
        if column.levels is not None:
            values = histogram.lower
            bars = [
                {"kind": "level", "label": column.format_encoded_value(level)} for level in values
            ]
            cuts = get_level_cuts(len(column.levels))
            empty_bar_probes = np.array([float(len(cuts))])
            bar_lookup = np.zeros(len(cuts) + 2, np.int64)
            bar_lookup[values.astype(np.int64) + 1] = np.arange(len(bars))
        else:
            values = np.clip(histogram.round_values, histogram.minimum, histogram.maximum)
            edges = _compute_bar_edges(histogram)
            starts = np.searchsorted(histogram.lower, edges)
            bars = [
                _describe_numeric_bar(histogram, *edges[i : i + 2], *starts[i : i + 2])
                for i in range(len(edges) - 1)
            ]
            cuts = edges[1:-1]
            midpoints = edges[1:] / 2 + edges[:-1] / 2
            empty_bar_probes = np.append(midpoints[np.diff(starts) == 0], np.inf)
            bar_lookup = np.append(0, np.arange(len(cuts) + 1))

        special_counts = np.r_[histogram.code_counts, histogram.missing_count]
        value_counts = sum_by_group(
            bar_lookup[assign_bins(cuts, values)], histogram.counts, len(bars)
        )
        for code in histogram.codes:
            bars.append({"kind": "code", "label": column.format_encoded_value(code), "value": code})
        bars += [{"kind": "missing", "label": "missing"}, {"kind": "unseen", "label": "unseen"}]
        counts = np.r_[value_counts, special_counts, 0]
        return cls(
            bars=[bar | {"training_rows": count} for bar, count in zip(bars, counts, strict=True)],
            cuts=cuts,
            bar_lookup=bar_lookup,
            codes=histogram.codes,
            probes=np.r_[values, histogram.codes, np.nan, empty_bar_probes],
            probe_counts=np.r_[histogram.counts, special_counts, np.zeros(len(empty_bar_probes))],
        )

    def sum_by_bar(
        self, values: Floats, attribution: Attribution, index: int, weights: Floats | float = 1.0
    ) -> Floats:
        """Return sums of shape (_BAR_SUM_COUNT, bars) for feature or term `index`."""
        bar_count = len(self.bars)
        bar_indices = self.bar_lookup[assign_bins(self.cuts, values)]
        bar_indices[attribution.is_oov[index]] = bar_count - 1
        bar_indices[attribution.is_missing[index]] = bar_count - 2
        for bar_index, code in enumerate(self.codes, bar_count - 2 - len(self.codes)):
            bar_indices[values == code] = bar_index
        f = attribution.f[index]
        channels = [channel[index] for channel in attribution.channels]
        return np.array(
            [
                np.bincount(bar_indices, np.where(weights > 0, part, 0.0) * weights, bar_count)
                for part in (np.ones(len(f)), f, f * f, *channels, attribution.w[index])
            ]
        )


@dataclass(frozen=True)
class EffectAccumulator(Accumulator):
    """Sums by feature and bar. Empty in exact mode, where effects are read from the tables."""

    sums: list[Floats]

    @classmethod
    def from_explanation(cls, explanation: TriadExplanation) -> Self:
        """Accumulate one batch."""
        if isinstance(explanation.state.engine, TableEngine):
            return cls([])
        return cls(
            [
                layout.sum_by_bar(explanation.x[index], explanation.attribution, index)
                for index, layout in enumerate(_build_layouts(explanation.state))
            ]
        )

    def build_summary(self, state: ExplainerState) -> dict[str, list[Record]]:
        """Return the bars of each feature.

        A bar's `least` and `most` span its bins in exact mode, and otherwise one standard deviation
        on each side of the mean over the evaluated rows.
        """
        engine = state.engine
        layouts = _build_layouts(state)
        is_exact = isinstance(engine, TableEngine)
        sums = _probe_main_terms(engine, layouts) if isinstance(engine, TableEngine) else self.sums
        terms = state.statistics.terms or ()
        main_terms = {term.features[0]: term for term in terms if len(term.features) == 1}
        bars_by_feature = {}
        for index, (name, layout) in enumerate(zip(state.model.schema.names, layouts, strict=True)):
            bars = [
                bar | _summarize_bar(bar_sums, is_exact)
                for bar, bar_sums in zip(layout.bars, sums[index].T, strict=True)
            ]
            if index in main_terms:
                bars = [bar | _find_extremes(bar, main_terms[index], layout.codes) for bar in bars]
            bars_by_feature[name] = _pool_excess_categories(bars, sums[index], is_exact)
        return bars_by_feature


def summarize_interactions(state: ExplainerState) -> list[Record]:
    """Return a grid of values for each of the largest pair terms; none in approximate mode."""
    engine = state.engine
    if not isinstance(engine, TableEngine):
        return []
    names = state.model.schema.names
    sizes = {
        index: term.average_bins(np.abs(term.f))
        for index, term in enumerate(engine.terms)
        if len(term.features) == 2
    }
    records = []
    for index in sorted(sizes, key=lambda index: -sizes[index])[:_MAX_INTERACTIONS]:
        first, second = engine.terms[index].features
        column_values, column_labels = _build_interaction_axis(*state.features[first])
        row_values, row_labels = _build_interaction_axis(*state.features[second])
        x = np.full((len(names), len(column_values) * len(row_values)), np.nan)
        x[[first, second]] = np.reshape(np.meshgrid(column_values, row_values), (2, -1))
        attribution = engine.compute_term_attribution(x, match_regions=False)
        records.append(
            {
                "features": [names[first], names[second]],
                "mean_abs_f": sizes[index],
                "columns": column_labels,
                "rows": row_labels,
                "f": attribution.f[index].reshape(len(row_values), -1),
                "w": attribution.w[index].reshape(len(row_values), -1),
            }
        )
    return records


def mask_rare_categories(state: ExplainerState) -> ExplainerState:
    """Return a copy for display, with a placeholder for each category of under five rows."""
    profile = state.profile
    features = state.model.features
    # A proxy sample's counts are scaled to the size of the training set.
    scale = profile.row_count / (profile.reference_row_count or profile.row_count)
    columns = [_mask_column(column, histogram, scale) for column, histogram in state.features]
    input_count = len(features.inputs.columns)
    derived = tuple(
        replace(feature, column=column)
        for feature, column in zip(features.derived, columns[input_count:], strict=True)
    )
    masked = FeatureMap(Schema(tuple(columns[:input_count])), derived)
    return replace(state, model=replace(state.model, features=masked))


def _mask_column(column: Column, histogram: Histogram, scale: float) -> Column:
    if column.levels is None:
        return column
    is_common = (histogram.counts / scale).round() >= MIN_ANONYMOUS_COUNT
    visible_indices = {*histogram.lower[is_common], *histogram.codes}
    levels = Levels(
        level if index in visible_indices else f"(rare category {index + 1})"
        for index, level in enumerate(column.levels.values)
    )
    return replace(column, levels=levels)


def _build_layouts(state: ExplainerState) -> list[_BarLayout]:
    return [_BarLayout.from_histogram(column, histogram) for column, histogram in state.features]


def _compute_bar_edges(histogram: Histogram) -> Floats:
    """Give each bin a bar, or else cut at quantiles, even steps, frequent values and wide gaps."""
    counts = histogram.counts
    lower = histogram.lower
    upper = histogram.upper
    if len(counts) <= _MAX_VALUE_BARS:
        return np.append(lower, upper[-1:] if len(counts) else 0.0)
    frequent_bins = np.flatnonzero(counts >= _MIN_FREQUENT_FRACTION * counts.sum())
    first, last = histogram.find_quantile_bins(np.array([0.01, 0.99]))[[0, -1]]
    even_edges, step = np.linspace(lower[first], lower[last], _EVEN_STEP_COUNT + 1, retstep=True)
    gaps = lower[first + 1 : last + 1] - upper[first:last]
    max_gap = max(step, 3 * np.median(gaps)) if len(gaps) else np.inf
    bins_before_gaps = first + np.flatnonzero(gaps > max_gap)
    starts = np.r_[
        0,
        histogram.find_quantile_bins(_BAR_QUANTILES) + 1,
        frequent_bins,
        frequent_bins + 1,
        np.searchsorted(lower, even_edges),
        bins_before_gaps + 1,
    ]
    return np.unique(np.r_[lower[starts[starts < len(counts)]], upper[bins_before_gaps], upper[-1]])


def _describe_numeric_bar(
    histogram: Histogram, lower: float, upper: float, start: int, stop: int
) -> Record:
    """Describe the bar of the histogram's bins `start:stop`, labelled by the first one's value."""
    bin_count = stop - start
    shared = histogram.single_values
    is_single_value = bin_count == 1 and shared is not None and not np.isnan(shared[start])
    return {
        "kind": "value" if is_single_value else "range",
        "lower": lower,
        "upper": upper,
        "value": histogram.round_values[start] if bin_count > 0 else np.nan,
        "bins": bin_count,
    }


def _probe_main_terms(engine: TableEngine, layouts: list[_BarLayout]) -> list[Floats]:
    """Return each feature's sums by bar, from its main term at the layout's probe values."""
    probe_count = max(len(layout.probes) for layout in layouts)
    x = np.array([np.resize(layout.probes, probe_count) for layout in layouts])
    attribution = engine.compute_term_attribution(x, match_regions=False)
    # A feature without a term has a count of 1 and an effect of 0 in every bar.
    sums = [np.zeros((_BAR_SUM_COUNT, len(layout.bars))) for layout in layouts]
    for feature_sums in sums:
        feature_sums[0] = 1
    for term_index, term in enumerate(engine.terms):
        if len(term.features) == 1:
            index = term.features[0]
            layout = layouts[index]
            weights = np.pad(layout.probe_counts + 1e-9, (0, probe_count - len(layout.probes)))
            sums[index] = layout.sum_by_bar(x[index], attribution, term_index, weights)
    return sums


def _summarize_bar(sums: Floats, is_exact: bool) -> Record:
    f, mean_square, information, density, missingness, w = divide_or_nan(sums[1:], sums[0]).tolist()
    deviation = 0.0 if is_exact else max(mean_square - f * f, 0.0) ** 0.5
    record = {"f": f, "I": information, "D": density, "M": missingness, "w": w}
    record |= {"least": f - deviation, "most": f + deviation}
    return record if is_exact else record | {"rows": sums[0]}


def _find_extremes(bar: Record, term: Term, codes: Floats) -> Record:
    """Return the term's minimum and maximum within a bar that covers a range of training rows."""
    if bar["kind"] != "range" or not bar["training_rows"]:
        return {}
    ends = np.array([bar["lower"], np.nextafter(bar["upper"], -np.inf)])
    first, last = assign_bins(term.cuts[0], ends)
    bins = np.arange(first, last + 1)
    bins = bins[term.n[bins] > 0]
    if term.slope is not None:
        assert term.centers is not None
        bins = bins[(ends[0] <= term.centers[bins]) & (term.centers[bins] <= ends[1])]
    if term.within_variance is not None:  # A pipeline's missing codes have separate bins.
        bins = np.setdiff1d(bins, assign_bins(term.cuts[0], codes))
    effects = np.append(term.f[bins], bar["f"])
    return {"least": effects.min(), "most": effects.max()}


def _pool_excess_categories(bars: list[Record], sums: Floats, is_exact: bool) -> list[Record]:
    """Keep the most frequent categories and the largest effects, and pool the rest in one bar."""
    category_count = sum(bar["kind"] == "level" for bar in bars)
    if category_count <= _MAX_CATEGORY_BARS:
        return bars
    effects = np.array([bar["f"] for bar in bars[:category_count]])
    row_counts = np.array([bar["training_rows"] for bar in bars[:category_count]])
    frequent = np.argsort(-row_counts, kind="stable")[: _MAX_CATEGORY_BARS // 2]
    largest = np.argsort(-np.nan_to_num(np.abs(effects)).round(9), kind="stable")
    selected = np.sort(list(dict.fromkeys([*frequent, *largest]))[: _MAX_CATEGORY_BARS - 1])
    pooled = np.setdiff1d(np.arange(category_count), selected)
    pooled_bar = {
        "kind": "others",
        "label": f"({len(pooled):,} others)",
        "training_rows": row_counts[pooled].sum(),
        **_summarize_bar(sums[:, pooled].sum(axis=1), is_exact),
        "least": np.fmin.reduce(effects[pooled]),
        "most": np.fmax.reduce(effects[pooled]),
    }
    return [*(bars[index] for index in selected), pooled_bar, *bars[category_count:]]


def _build_interaction_axis(column: Column, histogram: Histogram) -> tuple[Floats, list[str]]:
    """Return values and labels at even quantiles of the training rows, and missing if it occurs."""
    if histogram.n_levels is not None:
        frequent = np.argsort(-histogram.counts, kind="stable")[:_MAX_INTERACTION_CATEGORIES]
        values = np.sort(histogram.lower[frequent])
        labels = list(map(column.format_encoded_value, values))
    else:
        quantiles = (np.arange(_INTERACTION_STEP_COUNT) + 0.5) / _INTERACTION_STEP_COUNT
        values = histogram.round_values[histogram.find_quantile_bins(quantiles)]
        labels = list(map(column.format_encoded_value, values))
        values = np.clip(values, histogram.minimum, histogram.maximum)
    if histogram.missing_count:
        return np.append(values, np.nan), [*labels, "missing"]
    return values, labels
