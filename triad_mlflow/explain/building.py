"""Computes an `ExplainerState` from a model and its reference data."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from triad_mlflow.core.arrays import Floats
from triad_mlflow.core.engines import (
    RowwiseEngine,
    RowwiseSource,
    TableEngine,
    TableSource,
    compute_in_parallel,
)
from triad_mlflow.core.histogram import Histogram, build_histogram
from triad_mlflow.core.settings import Constants, Settings
from triad_mlflow.core.shrinkage import estimate_tau2_by_likelihood, estimate_tau2_by_moments
from triad_mlflow.core.sparse_regions import find_sparse_regions
from triad_mlflow.explain.profiling import Profiler, ReplicaSample, create_profile_from_tables
from triad_mlflow.explain.reason_statistics import AttributedRows, add_reason_statistics
from triad_mlflow.explain.state import ExplainerState, ModelStatistics
from triad_mlflow.models.contracts import Model
from triad_mlflow.models.training import HistogramReference, Reference
from triad_mlflow.reasons.policy import ReasonPolicy


def build_state(
    model: Model,
    reference: Reference | HistogramReference,
    settings: Settings,
    policy: ReasonPolicy | None,
) -> ExplainerState:
    """Return the state for the result of `build_model`, after validating `policy` against it."""
    if policy:
        model.target.require_pos_label()
        policy.validate_link(model.output_transform.output_link)
    if isinstance(reference, HistogramReference):
        statistics = _compute_table_statistics(model, settings, reference.histograms)
        profile = create_profile_from_tables(model, statistics)
        state = add_reason_statistics(
            ExplainerState(model, statistics, statistics.create_engine(model), profile, policy)
        )
    else:
        state = _build_from_rows(model, reference, settings, policy)
    if policy:  # An unsuitable code book fails now, and not at a request.
        state.create_validated_ranker(policy)
    return state


def _build_from_rows(
    model: Model, reference: Reference, settings: Settings, policy: ReasonPolicy | None
) -> ExplainerState:
    profiler = Profiler(model, reference, policy)
    histograms = _build_histograms(model, reference)
    variance_scale = model.replicas.get_variance_scale(settings.is_calibrated)
    source = model.contributions
    if isinstance(source, TableSource):
        statistics = _compute_table_statistics(model, settings, histograms)
        statistics = _adjust_to_reference(statistics, model, reference)
        engine = statistics.create_engine(model)
        assert isinstance(engine, TableEngine)
        sample = profiler.sample_replicas(engine.compute_all_contributions, variance_scale)
        summary = profiler.summarize_tables(engine)
    else:
        _validate_rowwise_settings(model, settings)
        sample = profiler.sample_replicas(
            partial(compute_in_parallel, source.compute_all), variance_scale
        )
        f = _compute_deployed(source, reference, sample)
        if reference.is_suspect:
            _warn_if_uncentered(model, reference, f)
        tau2, mean_v = _estimate_rowwise_variances(reference, f, sample)
        statistics = ModelStatistics(
            settings, Constants(), source.intercept, histograms, tau2, mean_v, None
        )
        statistics = _adjust_to_reference(statistics, model, reference)
        engine = statistics.create_engine(model)
        assert isinstance(engine, RowwiseEngine)
        summary = profiler.summarize_rowwise(engine, f, sample)
    profile = profiler.create_profile(histograms, sample, summary)
    has_weight = reference.normalized_weights > 0
    rows = AttributedRows(
        reference.rows,
        reference.scored.batch,
        summary.f,
        summary.flags,
        profiler.output,
        has_weight,
    )
    return add_reason_statistics(ExplainerState(model, statistics, engine, profile, policy), rows)


def _build_histograms(model: Model, reference: Reference) -> list[Histogram]:
    """Return each feature's histogram, scaled to the number of training rows."""
    x = reference.scored.batch.x
    counts = reference.scale * (
        np.ones(x.shape[1]) if reference.weights is None else np.sign(reference.weights)
    )
    all_codes = [*reference.missing_codes, *[()] * len(model.features.derived)]
    return [
        build_histogram(values, sorted(codes), column.n_levels, counts)
        for values, codes, column in zip(x, all_codes, model.schema.columns, strict=True)
    ]


def _compute_table_statistics(
    model: Model, settings: Settings, histograms: Sequence[Histogram]
) -> ModelStatistics:
    """Return the terms of an exact model, with their signal and sampling variances."""
    assert isinstance(model.contributions, TableSource)
    intercept, terms = model.contributions.get_terms(settings.is_calibrated)
    variance_scale = model.replicas.get_variance_scale(settings.is_calibrated)
    terms = [replace(term, v=term.v * variance_scale) for term in terms]
    mean_v = np.array([term.average_bins(term.v) for term in terms])
    if settings.tau_method == "mle":
        tau2 = np.array(
            [estimate_tau2_by_likelihood(np.sqrt(term.f2), term.v, term.n) for term in terms]
        )
    else:
        tau2 = estimate_tau2_by_moments(
            np.array([term.average_bins(term.f2) for term in terms]), mean_v
        )
    return ModelStatistics(settings, Constants(), intercept, histograms, tau2, mean_v, terms)


def _adjust_to_reference(
    statistics: ModelStatistics, model: Model, reference: Reference
) -> ModelStatistics:
    """Add the sparse regions, and use a proxy sample's constants if the rows are unverified."""
    if statistics.terms is None:
        importance = statistics.tau2 + statistics.mean_v
    else:
        importance = np.zeros(len(statistics.histograms))
        for term in statistics.terms:
            importance[list(term.features)] += term.average_bins(term.f2)
    x = reference.drop_unweighted(reference.scored.batch.x)
    regions = find_sparse_regions(x, statistics.histograms, importance)
    constants = statistics.constants
    if not reference.is_verified:
        constants = constants.adjust_for_proxy_sample(model.replicas.has_random_fits)
    return replace(statistics, sparse_regions=regions, constants=constants)


def _validate_rowwise_settings(model: Model, settings: Settings) -> None:
    if settings.tau_method == "mle":
        raise ValueError(
            "tau_method='mle' needs the bin tables of exact mode, which this lacks. Use 'mom'."
        )
    if settings.pair_split == "half" and model.mode == "exact":
        raise ValueError("pair_split='half' applies only to an EBM outside a pipeline. Omit it.")


def _compute_deployed(source: RowwiseSource, reference: Reference, sample: ReplicaSample) -> Floats:
    if len(sample.row_indices) == len(reference.rows):
        return sample.moments.f
    return compute_in_parallel(source.compute_deployed, reference.scored.batch)


def _estimate_rowwise_variances(
    reference: Reference, f: Floats, sample: ReplicaSample
) -> tuple[Floats, Floats]:
    """Return each feature's signal variance and mean sampling variance."""
    mean_f2 = np.einsum("ij,ij,j->i", f, f, reference.normalized_weights)
    # A sample with too few of a rare value understates its variance as much as its effect.
    sample_f2 = sample.moments.f**2 @ sample.weights
    correction = np.divide(mean_f2, sample_f2, out=np.ones(len(f)), where=sample_f2 > 0)
    mean_v = (sample.moments.v @ sample.weights) * correction
    return estimate_tau2_by_moments(mean_f2, mean_v), mean_v


def _warn_if_uncentered(model: Model, reference: Reference, f: Floats) -> None:
    """Warn if contributions do not average to about 0, as they do over the training rows.

    Correlated features also cause that, so it counts only if the split counts differ too.
    """
    weights = reference.normalized_weights
    mean_f = f @ weights
    variance = np.maximum(np.einsum("ij,ij,j->i", f, f, weights) - mean_f**2, 0)
    excess = np.abs(mean_f) - (0.1 + 4 / np.sqrt(len(weights))) * np.sqrt(variance)
    if excess.max() > 1e-12:
        warnings.warn(
            "The reference rows may not be the training population: the contributions of "
            f"{model.schema.names[int(excess.argmax())]!r} do not average to zero over them. Pass "
            "the rows that the model was trained on.",
            stacklevel=5,
        )
