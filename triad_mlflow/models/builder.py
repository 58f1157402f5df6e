"""The one path from a user's fitted model to a `Model`. The user's object is never changed.

1. Decompose the model into steps, estimators and an output transform.
2. Infer its input columns, and check that our predictions equal its own.
3. Trace each transformed column to a feature.
4. Verify the reference rows, and obtain replicas.
5. Tabulate the contributions of an additive model, or compute them row by row.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Floats
from triad_mlflow.core.engines import RowwiseSource, TableSource
from triad_mlflow.data.columns import map_values
from triad_mlflow.data.levels import Levels
from triad_mlflow.data.rows import Rows
from triad_mlflow.data.target import (
    Classes,
    Target,
    as_vector,
    get_distinct_labels,
    get_fitted_classes,
    order_classes,
)
from triad_mlflow.data.text import format_values
from triad_mlflow.models.adapters import get_library_name
from triad_mlflow.models.adapters.base import Sample
from triad_mlflow.models.column_validation import find_sentinels, validate_columns
from triad_mlflow.models.contracts import Mode, Model, ScoredRows
from triad_mlflow.models.contributions import (
    MemberProvider,
    RowwiseContributions,
    compute_in_chunks,
    get_mean_intercept,
)
from triad_mlflow.models.pipelines.decomposition import decompose_pipeline
from triad_mlflow.models.pipelines.optbinning_steps import as_predictor
from triad_mlflow.models.pipelines.parts import PipelineParts
from triad_mlflow.models.pipelines.predictor import PipelinePredictor
from triad_mlflow.models.pipelines.schema_inference import InferredInputs, infer_inputs
from triad_mlflow.models.pipelines.steps import flatten_steps
from triad_mlflow.models.pipelines.tracing import Trace, create_predictor, trace_features
from triad_mlflow.models.reference import sample_row_indices, validate_predictions
from triad_mlflow.models.replica_builder import COMPARED_ROW_COUNT, Replica, ReplicaBuilder
from triad_mlflow.models.replicas import BaggedFit, disable_autologging
from triad_mlflow.models.serializers import assemble_model
from triad_mlflow.models.tabulation import create_standalone_tables, tabulate_contributions
from triad_mlflow.models.training import HistogramReference, Reference, TrainingSpec

_RECODED_ROW_COUNT = 50_000


def build_model(source: Any, spec: TrainingSpec) -> tuple[Model, Reference | HistogramReference]:
    """Return the `Model` of the user's fitted `source`, and its validated reference data."""
    if isinstance(source, BaggedFit):
        spec = source.merge_spec(spec)
        source = source.booster
    parts = decompose_pipeline(source)
    source = as_predictor(source)
    reference: Reference | HistogramReference
    # The steps are run many times, also on synthetic values, and would repeat their warnings.
    with disable_autologging(), warnings.catch_warnings(action="ignore"):
        inputs = infer_inputs(parts, source, spec)
        if spec.X is None:
            model, reference = _build_without_rows(parts, source, spec)
        else:
            model, reference = _build_from_rows(parts, source, inputs, spec)
    spec.validate_replica_options(model.replicas.training_config)
    validate_columns(model.inputs, reference, spec)
    return model, reference


def has_builtin_replicas(source: Any) -> bool:
    """Return whether `source` is a bare EBM, whose outer bags are always its replicas."""
    *steps, estimator = flatten_steps(source) or [source]
    if hasattr(estimator, "best_estimator_"):
        return not steps and has_builtin_replicas(estimator.best_estimator_)
    return not steps and get_library_name(estimator) == "interpret"


def _build_from_rows(
    parts: PipelineParts, source: Any, inputs: InferredInputs, spec: TrainingSpec
) -> tuple[Model, Reference]:
    rows = inputs.columns.encode_rows(inputs.frame)
    if len(rows) < 2:
        raise ValueError(
            f"X_ref has {len(rows)} rows, but needs at least 2. Pass the training rows."
        )
    predictor, scored = _create_validated_predictor(parts, source, inputs, rows, spec)
    target = _infer_target(parts, source, scored.score, spec)
    reference = Reference.from_spec(spec, inputs.columns.schema, target, rows, scored)
    if source is parts.source_estimator and _recover_missing_value(parts, reference, spec):
        predictor, scored = _create_validated_predictor(parts, source, inputs, rows, spec)
        reference = replace(reference, scored=scored)

    providers = predictor.create_providers()
    if parts.adapter.is_float32:
        error = max(provider.estimate_float32_error() for provider in providers)
        predictor = replace(predictor, rounding_error=error)
    trace, reference = trace_features(predictor, reference, spec)
    deployed = list(map(MemberProvider, providers, trace.feature_indices))
    _validate_increasing_output(trace.predictor, reference.scored)
    _resolve_mode(parts, deployed, spec)  # Fails before the replicas are fitted, if it can.

    builder = ReplicaBuilder(trace, reference, target, inputs, spec)
    reference = builder.verify_reference()
    replicas, replica_info = builder.create_replicas(reference)
    members = [*deployed, *(member for replica in replicas for member in replica.members)]
    mode = _resolve_mode(parts, members, spec)

    contributions: TableSource | RowwiseSource
    if mode == "exact" and parts.standalone:
        contributions = create_standalone_tables(parts.standalone, replica_info, reference)
    elif mode == "exact" and all(member.is_additive for member in members):
        batch = reference.scored.batch
        replica_f = (replica.compute_contributions(rows, batch) for replica in replicas)
        contributions = tabulate_contributions(trace.predictor, deployed, replica_f, reference)
    else:
        contributions = _create_rowwise_source(trace, deployed, replicas, reference)
    return assemble_model(trace.predictor, target, mode, contributions, replica_info), reference


def _build_without_rows(
    parts: PipelineParts, source: Any, spec: TrainingSpec
) -> tuple[Model, HistogramReference]:
    """Build an estimator that stores its own replicas and training counts, as an EBM does."""
    adapter = parts.standalone
    assert adapter is not None
    replicas = adapter.get_builtin_replicas(spec)
    assert replicas is not None
    if any(map(np.size, spec.missing_codes.values())):
        raise ValueError("missing_codes needs X_ref, the training rows, to count each code.")
    model = assemble_model(
        PipelinePredictor.from_standalone(adapter),
        _infer_target(parts, source, np.empty(0), spec),
        spec.resolve_mode(is_additive=True, has_trees=adapter.has_trees),
        create_standalone_tables(adapter, replicas),
        replicas,
    )
    return model, HistogramReference(adapter.build_histograms())


def _create_validated_predictor(
    parts: PipelineParts, source: Any, inputs: InferredInputs, rows: Rows, spec: TrainingSpec
) -> tuple[PipelinePredictor, ScoredRows]:
    """Return a predictor and its scores for `rows`, after comparing them with those of `source`."""
    adapter = parts.adapter
    try:
        predictor = create_predictor(parts, inputs.columns, rows)
        scored = predictor.score_rows(rows)
        if adapter.needs_calibrator and not parts.calibrators:
            raise ValueError(
                f"This {adapter.description} gives no probability on which to set a cutoff. Serve "
                "it inside a CalibratedClassifierCV, and pass that."
            )
        is_float32 = adapter.is_float32
        if not parts.standalone:
            native = scored.batch.tables[0].native
            dtypes = native.dtypes.tolist() if isinstance(native, pd.DataFrame) else [native.dtype]
            is_float32 = is_float32 or np.float32 in dtypes
        validate_predictions(
            predictor.output_transform.compute_output(scored.scores),
            adapter.as_predictor(source) if source is parts.source_estimator else source,
            inputs.restore_input_dtypes(parts, rows, spec),
            tolerance=1e-5 if is_float32 else 1e-9,
        )
    except ValueError as error:
        if not inputs.excluded_names:
            raise
        raise ValueError(
            f"The model seems to read {format_values(inputs.excluded_names)}, which contains "
            "dates or identifier-like text. Such a column cannot be a feature: convert it to "
            "numbers or a few categories before the pipeline, and train on those. Without it: "
            f"{error}"
        ) from error
    return predictor, scored


def _infer_target(parts: PipelineParts, source: Any, score: Floats, spec: TrainingSpec) -> Target:
    classes = None
    if parts.adapter.is_classifier and (spec.classes or hasattr(source, "predict_proba")):
        classes = get_fitted_classes(spec.classes or source.classes_, spec.pos_label)
    elif parts.adapter.is_classifier:
        classes = _infer_booster_classes(score, spec)
    return Target.from_classes(parts.adapter.link, classes, spec.pos_label)


def _infer_booster_classes(score: Floats, spec: TrainingSpec) -> Classes:
    """Order the labels by the mean score, since a Booster does not record which one was 1."""
    if spec.y is None:
        return order_classes([0, 1], spec.pos_label)
    classes = order_classes(get_distinct_labels(spec.y, len(score)), spec.pos_label)
    if spec.pos_label is None and classes != (0, 1):
        levels = Levels(classes)
        labels = as_vector(spec.y, len(score), "y_ref")
        y = map_values(labels, lambda label: levels.find_index(label) or 0)
        if score[y == 1].mean() < score[y == 0].mean():
            return classes[1], classes[0]
    return classes


def _recover_missing_value(parts: PipelineParts, reference: Reference, spec: TrainingSpec) -> bool:
    """Let an estimator recover the number that it read as missing. Return whether it changed."""
    if reference.y is None or not parts.adapter.loses_missing_value:
        return False
    table = reference.scored.batch.tables[0]
    candidates: set[float] = set()
    for index, values in enumerate(reference.x):
        if index not in table.layout.levels:
            candidates |= {*reference.missing_codes[index], *find_sentinels(values)}
    sample = Sample(table, reference.y, reference.weights)
    return parts.adapter.recover_missing_value(sample, candidates, spec)


def _validate_increasing_output(predictor: PipelinePredictor, scored: ScoredRows) -> None:
    scores = np.quantile(scored.score, np.linspace(0, 1, 50))
    output = predictor.output_transform.compute_output(np.tile(scores, (len(scored.scores), 1)))
    if (np.diff(output) < -1e-6 * np.abs(output).max()).any():
        raise ValueError(
            "This model's output decreases where its score increases, so every reason would be "
            "reversed. Train it with a calibrator or target transform that preserves the order."
        )


def _resolve_mode(
    parts: PipelineParts, members: Sequence[MemberProvider], spec: TrainingSpec
) -> Mode:
    """Return the mode for these estimators. An EBM is exact even if it has interaction terms."""
    has_trees = parts.adapter.has_trees
    is_exact = not has_trees or all(member.is_additive for member in members)
    return spec.resolve_mode(is_exact, has_trees)


def _create_rowwise_source(
    trace: Trace, deployed: list[MemberProvider], replicas: Sequence[Replica], reference: Reference
) -> RowwiseContributions:
    batch = reference.scored.batch
    row_count = len(reference.rows)
    indices = np.union1d(trace.probe_indices, sample_row_indices(row_count, _RECODED_ROW_COUNT))
    rows = reference.rows.take(indices)
    sample = batch.take(indices)
    recoded = [replica.replace_steps_with_tables(rows, sample) for replica in replicas]
    intercept = get_mean_intercept(deployed)
    if any((member.feature_indices < 0).any() for member in deployed):
        # The columns of no feature are constant, so their contributions join the intercept.
        sample = batch.take(sample_row_indices(row_count, COMPARED_ROW_COUNT))
        intercept += float(compute_in_chunks(deployed, sample)[-1].mean())
    return RowwiseContributions(deployed, recoded, intercept)
