"""Verifies the reference rows, and obtains replicas: refitted, supplied or built in."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Batch, Floats, Ints
from triad_mlflow.core.validation import validate_replica_count
from triad_mlflow.data.rows import Rows
from triad_mlflow.data.target import Target
from triad_mlflow.models.adapters.base import ORIGINAL_SEED, RefitSpec, Sample
from triad_mlflow.models.contracts import ContributionProvider, ReplicaInfo
from triad_mlflow.models.contributions import (
    MemberProvider,
    Recoder,
    compute_in_chunks,
    get_mean_intercept,
)
from triad_mlflow.models.pipelines.decomposition import decompose_pipeline
from triad_mlflow.models.pipelines.fitted_statistics import match_fitted_statistics
from triad_mlflow.models.pipelines.refitting import FittedMember, LabeledRows, Refitter, Supervision
from triad_mlflow.models.pipelines.schema_inference import InferredInputs
from triad_mlflow.models.pipelines.steps import apply_steps, as_2d, is_sampler
from triad_mlflow.models.pipelines.tracing import Trace, create_predictor
from triad_mlflow.models.reference import (
    ReferenceMatch,
    apply_match,
    sample_row_indices,
    validate_labels,
)
from triad_mlflow.models.refit_validation import (
    is_same_fit,
    validate_no_offset,
    validate_replica_scores,
)
from triad_mlflow.models.replicas import create_bootstrap_config, fit_replicas
from triad_mlflow.models.table import Table
from triad_mlflow.models.training import Reference, TrainingSpec

COMPARED_ROW_COUNT = 1000
# A refit can verify the reference rows if their count is this close to the training count.
_MAX_SIZE_DIFFERENCE = 0.02


class Replica:
    """A replica during building, when it still has its own fitted steps.

    Its methods take `rows` together with the `batch` that the deployed model made of them.
    """

    def __init__(self, fitted_members: Sequence[FittedMember], trace: Trace) -> None:
        self._fitted_members = fitted_members
        self._predictor = trace.predictor
        self.members = [
            MemberProvider(member.provider, trace.trace_replica_steps(member.steps, index))
            for index, member in enumerate(fitted_members)
        ]

    def compute_contributions(self, rows: Rows, batch: Batch) -> Floats:
        """Return contributions of shape (features + 1, rows)."""
        return compute_in_chunks(self.members, Batch(batch.x, self._transform_rows(rows, batch)))

    def compute_score(self, rows: Rows, batch: Batch) -> Floats:
        """Return the replica's score of each row."""
        contributions = self.compute_contributions(rows, batch)
        return np.asarray(get_mean_intercept(self.members) + contributions.sum(axis=0))

    def replace_steps_with_tables(self, rows: Rows, batch: Batch) -> list[MemberProvider]:
        """Return the members, with a `Recoder` wherever their steps differ from the model's."""
        members = list(self.members)
        for index, table in enumerate(self._transform_rows(rows, batch)):
            if table is batch.tables[index]:
                continue
            if members[index].provider.needs_native_input:
                raise ValueError(
                    "Supplied CatBoost replicas with categorical features cannot have their own "
                    "pipeline steps. Pass y_ref instead of bag_boosters."
                )
            recoder = Recoder.from_tables(
                table,
                batch.tables[index],
                members[index].feature_indices,
                batch.x,
                self._predictor.features.schema.columns,
                self._predictor.missing_codes,
            )
            members[index] = replace(members[index], recoder=recoder)
        return members

    def _transform_rows(self, rows: Rows, batch: Batch) -> list[Table]:
        """Return each member's input, reusing the deployed model's where the steps are shared."""
        tables = []
        outputs = {}
        for index, member in enumerate(self._fitted_members):
            table = batch.tables[index]
            step_ids = _get_step_ids(member.steps)
            has_same_steps = step_ids == _get_step_ids(self._predictor.parts.get_steps(index))
            can_read_table = member.layout == table.layout or member.provider.needs_native_input
            if not (has_same_steps and can_read_table):
                if step_ids not in outputs:
                    native = self._predictor.columns.to_native(rows)
                    outputs[step_ids] = as_2d(apply_steps(member.steps, native))
                table = Table.from_native(outputs[step_ids], member.layout)
            tables.append(table)
        return tables


def _get_step_ids(steps: Sequence[object]) -> tuple[int, ...]:
    return tuple(id(step) for step in steps if not is_sampler(step))


@dataclass
class ReplicaBuilder:
    """Holds what verifying the reference rows and creating the replicas have in common."""

    trace: Trace
    reference: Reference
    target: Target
    inputs: InferredInputs
    spec: TrainingSpec

    def __post_init__(self) -> None:
        self._predictor = self.trace.predictor
        self._parts = self._predictor.parts
        self._adapter = self._parts.adapter

    def verify_reference(self) -> Reference:
        """Return the reference, marked as the training set or as a proxy sample.

        Raises:
            ValueError: The rows or labels are not from the training population, or the model was
                trained in a way that its replicas cannot repeat.
        """
        match = self._match_reference()
        # A standalone estimator records its ranges, which have already settled this.
        is_unsettled = not match.is_verified and not self._parts.standalone
        if is_unsettled and (marker := self.inputs.find_numeric_marker()):
            name, value = marker
            raise ValueError(
                f"Cannot verify that the model was trained with {value!r} in {name!r} as a null. "
                "If it was not, reading it as one would change its predictions. Use "
                f"--missing-code {name}={value} (missing_codes) if it was a number in training, "
                "or else replace it with nulls in the data."
            )
        reference = apply_match(self.reference, match, self.spec, self._is_refitted)
        is_in_sample = reference.is_verified and not self._supervision.cross_fitted_paths
        if reference.y is not None and self.spec.origin != "fitted" and not self._is_quantile_model:
            target = replace(self.target, link=self._predictor.output_transform.link)
            validate_labels(reference.scored.score, self._outcome, target, is_in_sample)

        is_estimator_sample = (
            is_in_sample
            and reference.y is not None
            and len(self._parts.members) == 1
            and not self._parts.has_sampler
        )
        self._adapter.validate_initial_score(self._sample if is_estimator_sample else None)
        if is_estimator_sample and match.has_training_weights:
            self._validate_against_refit()
        return reference

    def create_replicas(self, reference: Reference) -> tuple[list[Replica], ReplicaInfo]:
        """Return the replicas and their description, for the result of `verify_reference`."""
        standalone = self._parts.standalone
        has_random_fits = self._adapter.traits.has_random_fits
        if self._builtin_replicas:
            info = self._builtin_replicas
            fitted = list(map(self._as_members, info.providers))
        elif self.spec.replicas is None:
            fitted, config = self._refit_replicas(reference)
            info = ReplicaInfo(len(fitted), config, has_random_fits=has_random_fits)
        else:
            count = self.spec.replica_count
            validate_replica_count(count)
            fitted = list(self._load_supplied_replicas(self.spec.replicas))
            config = self.spec.training_config or {"replicas": "supplied", "n_bags": count}
            info = ReplicaInfo(count, config, has_random_fits=has_random_fits)
        providers = [members[0].provider for members in fitted] if standalone else []
        replicas = [Replica(members, self.trace) for members in fitted]

        is_fitted_here = self.spec.origin == "fitted" and self.spec.training_config
        if not is_fitted_here and not (standalone and self._builtin_replicas):
            indices = sample_row_indices(len(reference.rows), COMPARED_ROW_COUNT)
            rows = reference.rows.take(indices)
            batch = reference.scored.batch.take(indices)
            scores = [replica.compute_score(rows, batch) for replica in replicas]
            validate_replica_scores(reference.scored.score[indices], scores, reference)
            if standalone:
                standalone.validate_replicas(providers, reference, self.inputs.frame, self.spec)
        return replicas, replace(info, providers=providers)

    def _match_reference(self) -> ReferenceMatch:
        """Compare the rows with the model's statistics and, failing that, with a refit."""
        reference = self.reference
        row_count = len(reference.rows)
        if self._parts.standalone:
            match = self._parts.standalone.match_reference(reference, self.spec)
        else:
            match = match_fitted_statistics(self._refitter, self._rows, self._sample, self.trace)
        if self.spec.origin == "fit_function":
            return ReferenceMatch(True, row_count)
        size_difference = abs((match.training_row_count or row_count) / row_count - 1)
        if match.is_verified or not self._is_refitted or size_difference >= _MAX_SIZE_DIFFERENCE:
            return match
        is_verified = is_same_fit(
            reference.scored.score,
            self._score_refit(ORIGINAL_SEED),
            self._outcome,
            self.target.link,
            self._predictor.layouts[0].column_count,
        )
        return match._replace(is_verified=is_verified)

    def _validate_against_refit(self) -> None:
        """Check the first trees and the mean residual, for the estimator's own training rows."""
        if self._is_refitted and self._refit_spec.validate_first_trees:
            self._refit_spec.validate_first_trees()
        traits = self._adapter.traits
        if traits.can_hide_offset and (self._is_refitted or traits.matches_label_mean):
            validate_no_offset(
                self.reference.scored.score,
                self._outcome,
                self._adapter.get_training_weights(self._sample),
                self._adapter.link,
                self._score_refit if self._is_refitted else None,
            )

    def _refit_replicas(
        self, reference: Reference
    ) -> tuple[list[list[FittedMember]], dict[str, object]]:
        """Return each replica's members, and the training configuration to store."""
        traits = self._adapter.traits
        seed = self.spec.seed or 0
        has_leakage = self._supervision.cross_fitted_paths or traits.is_sensitive_to_duplicates
        fitted = fit_replicas(
            self._prepare_fit,
            reference.y,
            self.spec.replica_count,
            seed,
            size=reference.training_row_count,
            with_replacement=not has_leakage,
            in_pairs=traits.uses_openmp,
            progress=self.spec.progress,
        )
        config = create_bootstrap_config(len(fitted), seed, params=dict(self._refit_spec.params))
        if has_leakage:
            config["replicas"] = "half samples"
        if self._refit_spec.is_inferred:
            config["params_from"] = "trees"
        return fitted, config

    def _prepare_fit(self, row_indices: Ints, seed: int) -> Callable[[], list[FittedMember]]:
        """Implement `FitFunction`, with the library's own resampling where it has one."""
        if self._refit_spec.prepare_fit is None:
            rows = self._rows.take(row_indices)
            return self._refitter.prepare_fit(self._refit_spec, rows, row_indices, seed)
        job = self._refit_spec.prepare_fit(row_indices, seed)
        return lambda: self._as_members(job())

    def _score_refit(self, seed: int) -> Floats:
        """Refit the model on all reference rows, and return its scores of them."""
        members = self._prepare_fit(np.arange(len(self.reference.rows)), seed)()
        replica = Replica(members, self.trace)
        return replica.compute_score(self.reference.rows, self.reference.scored.batch)

    def _load_supplied_replicas(self, models: Sequence[object]) -> Iterator[list[FittedMember]]:
        deployed = self._parts
        for number, model in enumerate(models, 1):
            if deployed.standalone:
                yield self._as_members(deployed.standalone.load_replica(model))
                continue
            parts = decompose_pipeline(model)
            units = parts.output_transform.units
            if (
                parts.description != deployed.description
                or units != deployed.output_transform.units
            ):
                raise ValueError(
                    f"Replica {number} is a {parts.description} whose score is in {units}, unlike "
                    "the model. Fit replicas with the model's own training configuration, or pass "
                    "y_ref instead of bag_boosters."
                )
            predictor = create_predictor(parts, self._predictor.columns, self.reference.rows)
            yield [
                FittedMember(parts.get_steps(index), predictor.layouts[index], provider)
                for index, provider in enumerate(predictor.create_providers())
            ]

    def _as_members(self, provider: ContributionProvider) -> list[FittedMember]:
        """Return a replica that takes the same input as the deployed estimator."""
        return [FittedMember(self._parts.get_steps(0), self._predictor.layouts[0], provider)]

    @cached_property
    def _builtin_replicas(self) -> ReplicaInfo | None:
        """The estimator's own replicas. They share its steps, so no step may use the labels."""
        parts = self._parts
        uses_labels = self._supervision.paths or parts.has_sampler
        if self.spec.replicas or len(parts.members) > 1 or uses_labels:
            return None
        return self._adapter.get_builtin_replicas(self.spec)

    @property
    def _is_refitted(self) -> bool:
        return self.spec.replicas is None and self._builtin_replicas is None

    @property
    def _is_quantile_model(self) -> bool:
        """Whether the model predicts a quantile, which the mean label need not follow."""
        params = self._refit_spec.params if self._is_refitted else {}
        losses = " ".join(str(params.get(name)) for name in ("objective", "loss", "loss_function"))
        is_quantile_loss = "quantile" in params or "quantile" in losses.lower()
        return is_quantile_loss or self._adapter.traits.predicts_quantile

    @cached_property
    def _outcome(self) -> Floats:
        """The encoded labels, on the scale on which the estimator was fitted."""
        assert self.reference.y is not None
        outcome = self._predictor.output_transform.transform_target(self.reference.y)
        if not np.isfinite(outcome).all():
            raise ValueError(
                "The model's target transform gives non-finite values for y_ref. Pass the "
                "untransformed target."
            )
        return outcome

    @cached_property
    def _rows(self) -> LabeledRows:
        classes = self.target.classes
        labels = self._outcome if classes is None else np.array(classes)[self._outcome.astype(int)]
        native = self._predictor.columns.to_native(self.reference.rows)
        return LabeledRows(native, pd.Series(labels), self.reference.weights)

    @cached_property
    def _supervision(self) -> Supervision:
        steps = self._parts.get_steps(0)
        if not steps:
            return Supervision()
        return Supervision.from_steps(steps, self._rows.take(self.trace.probe_indices))

    @cached_property
    def _refitter(self) -> Refitter:
        return Refitter(self._parts, self._predictor.layouts, self._supervision, self.target)

    @cached_property
    def _sample(self) -> Sample:
        """The input on which the first estimator would be fitted."""
        if self._parts.get_steps(0):
            return self._refitter.transform_training_rows(self._rows)
        table = self.reference.scored.batch.tables[0]
        return Sample(table, self._outcome, self.reference.weights)

    @cached_property
    def _refit_spec(self) -> RefitSpec:
        return self._adapter.create_refit_spec(self._sample, self.spec)
