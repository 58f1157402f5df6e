"""Checks reference rows and training history against what a booster recorded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from triad_mlflow.core.arrays import Bools, Floats
from triad_mlflow.core.links import to_score
from triad_mlflow.core.trees import Forest
from triad_mlflow.data.schema import Schema
from triad_mlflow.models.adapters.lightgbm_text import ModelText
from triad_mlflow.models.adapters.lightgbm_training import create_refit_error
from triad_mlflow.models.reference import (
    REFERENCE_MISMATCH,
    ReferenceMatch,
    compute_fraction_tolerance,
    sample_row_indices,
)
from triad_mlflow.models.refit_validation import FIRST_TREE_COUNT, OFFSET_MESSAGE
from triad_mlflow.models.split_counts import (
    COUNT_TOLERANCE,
    SplitCounts,
    count_splits,
    count_splits_with_class_mix,
)
from triad_mlflow.models.training import TrainingSpec

# A sample that should hold this many missing values does not lack them all by chance.
_MIN_EXPECTED_MISSING = 10


@dataclass(frozen=True)
class BoosterValidator:
    """One booster's text, parsed trees and recorded parameters."""

    text: ModelText
    forest: Forest
    params: Mapping[str, Any]

    def count_splits(self, x: Floats, y: Floats | None, is_weighted: bool) -> SplitCounts:
        """Pass the rows through the trees, allowing for the booster's bagging."""
        forest = self.forest
        params = self.params
        row_count = x.shape[1]
        subsample = params.get("bagging_fraction", 1) if params.get("bagging_freq", 0) > 0 else 1
        weights = None
        if self._bags_by_class and y is not None:
            weights = np.where(
                y > 0, params["pos_bagging_fraction"], params["neg_bagging_fraction"]
            )
            subsample = float(weights.mean())
        is_sampling_known = y is not None or not self._bags_by_class
        trees = self._get_representative_trees(is_weighted) & is_sampling_known
        # Each tree draws its own number of rows.
        tree_size = forest.tree_counts[trees].mean() if trees.any() else forest.tree_counts.max()
        training_count = float(tree_size / subsample) if is_sampling_known else row_count
        counts = count_splits(forest, x, trees, training_count, subsample, weights)
        if subsample == 1 and training_count == row_count and counts.max_residual > COUNT_TOLERANCE:
            with np.errstate(over="ignore"):  # Training may have read the values in 32 bits.
                rounded_x = x.astype(np.float32).astype(np.float64)
            rounded = count_splits(forest, rounded_x, trees, training_count)
            if rounded.max_residual <= COUNT_TOLERANCE:
                return rounded
        return counts

    def match_reference(
        self, schema: Schema, x: Floats, y: Floats | None, is_weighted: bool, spec: TrainingSpec
    ) -> ReferenceMatch:
        """Compare a bare booster's reference rows with its split counts, ranges and nulls."""
        row_count = x.shape[1]
        # Rows that went straight to a fit function were never rounded, so they must match exactly.
        is_claimed = spec.origin in ("fitted", "fit_function")
        if not len(self.forest.splits):
            return ReferenceMatch(is_claimed, row_count)
        counts = self.count_splits(x, y, is_weighted)
        has_same_size = counts.training_row_count == row_count
        has_exact_counts = has_same_size and counts.subsample == 1 and not self._is_distributed
        if not has_exact_counts and (
            is_claimed or (spec.replicas is None and self._is_distributed)
        ):
            self._validate_ranges(schema, x)
        if not has_exact_counts or counts.max_residual > COUNT_TOLERANCE:
            self._validate_missing_values(schema, x, counts.training_row_count or row_count)
        if not is_claimed:
            noise = 2 / min(row_count, self.forest.tree_counts.max()) ** 0.5
            is_suspect = bool(counts.max_residual / row_count > noise)
            return counts.match_reference(schema.names)._replace(is_suspect=is_suspect)
        if has_exact_counts and len(counts.columns):
            tolerance = compute_fraction_tolerance(row_count) if counts.is_exact_match else 0
            counts.validate_worst_split(schema.names, tolerance)
        else:
            indices = sample_row_indices(row_count)
            labels = None if y is None or has_same_size else y[indices]
            self.validate_resample(schema, x[:, indices], labels, is_weighted)
        return ReferenceMatch(True, row_count)

    def validate_resample(
        self, schema: Schema, x: Floats, y: Floats | None, is_weighted: bool
    ) -> None:
        """Raise ValueError unless the booster's rows could have been drawn from these."""
        trees = self._get_representative_trees(is_weighted)
        if trees.any() and not self._bags_by_class:
            tolerance = compute_fraction_tolerance(min(x.shape[1], self.forest.tree_counts.max()))
            counts = count_splits_with_class_mix(self.forest, x, trees, y)
            counts.validate_worst_split(schema.names, tolerance)

    def validate_equal_hessians(self) -> None:
        """Raise ValueError if tree 0 weighs rows unequally, as with weights or an offset."""
        leaf_count = self.forest.split_counts[0] + 1
        depends_only_on_score = self.text.objective in ("binary", "cross_entropy", "poisson")
        is_perturbed = self._has_class_weights or self.params.get("use_quantized_grad")
        if leaf_count > 1 and depends_only_on_score and not is_perturbed:
            leaf_weights = self.text.read_field("leaf_weight")[:leaf_count]
            hessians = leaf_weights / self.forest.leaf_counts[:leaf_count]
            if np.ptp(hessians) > 0.01 * hessians.mean():
                raise ValueError(OFFSET_MESSAGE)

    def validate_first_tree_sizes(self, refits: Sequence[Forest]) -> None:
        """Raise ValueError if the first trees are capped at a smaller size than the refits'."""
        sizes = self.forest.split_counts[:FIRST_TREE_COUNT] + 1
        is_pruned = self.params.get("min_gain_to_split") or self.params.get("lambda_l1")
        is_capped = len(sizes) == FIRST_TREE_COUNT and not np.ptp(sizes) and not is_pruned
        refit_size = min(refit.split_counts[:FIRST_TREE_COUNT].max() + 1 for refit in refits)
        if is_capped and refit_size > 1.5 * sizes[0]:
            raise create_refit_error(
                "its first trees are smaller than they allow, as after init_model"
            )

    def _get_representative_trees(self, is_weighted: bool) -> Bools:
        """Return the trees that split, and whose counts are of a random sample of the rows."""
        params = self.params
        indices = np.arange(self.forest.n_trees)
        mask = self.forest.tree_counts >= 0.9 * self.forest.tree_counts.max()
        if "goss" in (params.get("data_sample_strategy"), params.get("boosting")):
            # GOSS samples rows by their gradients, except in its first trees.
            mask &= indices < int(1 / params["learning_rate"])
        if self._is_distributed:
            # Counts are estimated from hessians, which are equal only at an unweighted start.
            mask &= (indices == 0) & (not is_weighted and not self._has_class_weights)
        return np.asarray(mask & (self.forest.split_counts > 0))

    def _validate_missing_values(
        self, schema: Schema, x: Floats, training_row_count: float
    ) -> None:
        """Raise ValueError if the rows have nulls in a feature that had none in training."""
        if not self.params.get("use_missing"):
            return
        binned_count = min(training_row_count, self.params["bin_construct_sample_cnt"])
        for index in self.text.never_missing_indices:
            missing_rate = np.isnan(x[index]).mean()
            if missing_rate * binned_count >= _MIN_EXPECTED_MISSING:
                raise ValueError(
                    f"{REFERENCE_MISMATCH}: {schema.names[index]!r} is missing in "
                    f"{missing_rate:.1%} of the reference rows, and in no training row. Pass the "
                    "rows as LightGBM received them, after any imputation."
                )

    def _validate_ranges(self, schema: Schema, x: Floats) -> None:
        """Raise ValueError unless each feature has its recorded extremes, and few values beyond."""
        for column, ends, values in zip(schema.columns, self.text.ranges, x, strict=True):
            if column.levels is not None or not ends or not np.isfinite(ends).all():
                continue
            distances = np.abs(values - np.clip(values, ends[0], ends[1]))
            outside_rate = np.mean(distances > 1e-5 * np.abs(values))
            # LightGBM may have read NaN as 0.
            has_ends = all(end == 0 or np.isclose(values, end, 1e-5, 0).any() for end in ends)
            if not has_ends or outside_rate > 0.01 + 30 / len(values):
                raise ValueError(
                    f"{REFERENCE_MISMATCH}: in training {column.name!r} ranged from {ends[0]:g} to "
                    f"{ends[1]:g}, and in the reference rows it does not. Pass the rows as "
                    "LightGBM received them, after any rescaling or clipping."
                )

    @property
    def _is_distributed(self) -> bool:
        return self.params.get("tree_learner") in ("data", "voting")

    @property
    def _bags_by_class(self) -> bool:
        fractions = [self.params.get(f"{name}_bagging_fraction", 1) for name in ("pos", "neg")]
        return bool(self.params.get("bagging_freq", 0) > 0 and min(fractions) < 1)

    @property
    def _has_class_weights(self) -> bool:
        return bool(self.params.get("is_unbalance") or self.params.get("scale_pos_weight", 1) != 1)


def validate_no_init_score(
    text: ModelText, params: Mapping[str, Any], y: Floats | None, weights: Floats | None
) -> None:
    """Raise ValueError if tree 0 lacks the initial average, which an init_score suppresses."""
    if not params.get("boost_from_average") or params.get("boosting") == "dart":
        return
    if text.read_field("shrinkage")[0] == 1:
        return
    # Tree 0 also lacks it if the average is exactly 0, as with perfectly balanced classes.
    objective = text.objective
    if y is None:
        average = text.read_field("internal_value")[:1].sum()
    elif objective in ("regression_l1", "quantile", "mape"):
        average = np.quantile(y, params["alpha"] if objective == "quantile" else 0.5)
    else:
        average = to_score(text.get_link(), np.array(np.average(y, weights=weights)))
    if abs(average) > 1e-6:
        raise ValueError(OFFSET_MESSAGE)
