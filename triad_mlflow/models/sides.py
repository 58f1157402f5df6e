"""Determines whether lower or higher values of a feature would reduce one row's risk."""

from collections.abc import Sequence

import numpy as np

from triad_mlflow.core.arrays import Batch, Floats, Ints
from triad_mlflow.core.engines import Engine, RowwiseSource, TableEngine
from triad_mlflow.core.histogram import Histogram
from triad_mlflow.core.ranking import NO_SIDE
from triad_mlflow.core.sweeps import (
    GRID_SIZE,
    Probes,
    Sweeper,
    classify_sides,
    create_shape_sweeper,
)
from triad_mlflow.data.rows import Rows
from triad_mlflow.models.contracts import Model

_QUANTILES = np.linspace(0.01, 0.99, GRID_SIZE)
_ROUNDING_IN_SCORE_SDS = 1e-9


class SideFinder:
    """Moves a feature through quantiles of its training values, in the deployed model."""

    def __init__(
        self, model: Model, engine: Engine, histograms: Sequence[Histogram], score_sd: float
    ) -> None:
        self._predictor = model.predictor
        self._tolerance = _ROUNDING_IN_SCORE_SDS * score_sd + model.predictor.rounding_error
        # A derived feature moves with its sources, so their effect requires running the steps.
        self._is_source = np.zeros(len(histograms), bool)
        for feature in model.features.derived:
            self._is_source[list(feature.source_indices)] = True
        self._curves: Floats | None = None
        self._has_probes = len(model.predictor.examples) > 0  # Steps may reject synthetic rows.
        if not self._has_probes:
            return
        probes = self._create_probes(histograms)
        self.grid = np.take_along_axis(probes.batch.x, probes.indices, axis=1)
        if isinstance(engine, TableEngine) and not engine.has_interactions:
            f = engine.compute_attribution(probes.batch).f
            self._curves = np.take_along_axis(f, probes.indices, axis=1)
        else:
            self._sweeper = _create_sweeper(model, engine, probes)

    def find_sides(
        self,
        inputs: Rows,
        batch: Batch,
        f: Floats,
        adverse_sign: float,
        row_indices: Ints,
        features: Ints,
    ) -> Ints:
        """Return the side of each pair of a row and a numeric feature that is observed in it.

        `batch` and `f` are the scored `inputs` and their contributions.
        """
        if not self._has_probes:
            return np.full(len(row_indices), NO_SIDE)
        changes = self.compute_changes(inputs, batch, f, row_indices, features)
        values = batch.x[features, row_indices]
        return classify_sides(changes, adverse_sign, self._tolerance, self.grid, features, values)

    def compute_changes(
        self, inputs: Rows, batch: Batch, f: Floats, row_indices: Ints, features: Ints
    ) -> Floats:
        """Return each pair's change in score at each value of its feature's `grid`."""
        if self._curves is not None:
            changes = self._curves[features] - f[features, row_indices][:, None]
        else:
            distinct, indices = np.unique(row_indices, return_inverse=True)
            changes = self._sweeper(batch.take(distinct), indices, features)
        is_unknown = np.isnan(changes[:, 0]) | self._is_source[features]
        needs_steps = is_unknown & (features < len(inputs.x))
        if needs_steps.any():
            changes[needs_steps] = self._score_grid(
                inputs, row_indices[needs_steps], features[needs_steps]
            )
        return changes

    def _score_grid(self, inputs: Rows, row_indices: Ints, features: Ints) -> Floats:
        """Return the changes by scoring each modified row, with NaN where the model fails."""
        values = np.column_stack([inputs.x[features, row_indices], self.grid[features]])
        is_new = np.diff(values, prepend=np.nan) != 0
        pairs = np.nonzero(is_new)[0]
        modified = inputs.take(row_indices[pairs])
        modified.x[features[pairs], np.arange(len(pairs))] = values[is_new]
        scores = self._score_or_nan(modified)[np.cumsum(is_new).reshape(values.shape) - 1]
        return np.asarray(scores[:, 1:] - scores[:, :1])

    def _score_or_nan(self, rows: Rows) -> Floats:
        """Score synthetic rows, with NaN for each one that a step rejects."""
        try:
            with np.errstate(all="ignore"):
                return self._predictor.score_probe_rows(rows).score
        except Exception:  # A step may raise anything.
            if len(rows) == 1:
                return np.array([np.nan])
        halves = slice(len(rows) // 2), slice(len(rows) // 2, None)
        return np.concatenate([self._score_or_nan(rows.take(half)) for half in halves])

    def _create_probes(self, histograms: Sequence[Histogram]) -> Probes:
        """Sweep each source of a derived feature separately, and all other inputs together."""
        example = self._predictor.examples.x[:, :1]
        quantiles = np.array(list(map(_compute_quantiles, histograms)))
        input_quantiles = quantiles[: len(example)]
        is_source = self._is_source[: len(example)]
        swept_masks = np.vstack([~is_source, np.eye(len(example), dtype=bool)[is_source]])
        is_swept = swept_masks[:, :, None] & ~np.isnan(input_quantiles)
        x = np.hstack(list(np.where(is_swept, input_quantiles, example)))
        x = np.hstack([example, x[:, ~np.isnan(self._score_or_nan(Rows(x)))]])
        with np.errstate(all="ignore"):
            batch = self._predictor.score_rows(Rows(np.ascontiguousarray(x))).batch
            nearest = [
                np.nan_to_num(np.abs(values - targets[:, None]), nan=np.inf).argmin(axis=1)
                for values, targets in zip(batch.x, quantiles, strict=True)
            ]
        return Probes(batch, np.array(nearest))


def _compute_quantiles(histogram: Histogram) -> Floats:
    """Return a feature's grid, which is NaN if it is categorical or was always missing."""
    if histogram.n_levels is not None or not len(histogram.counts):
        return np.full(GRID_SIZE, np.nan)
    bins = np.searchsorted(np.cumsum(histogram.counts), _QUANTILES * histogram.counts.sum())
    return np.asarray(np.clip(histogram.round_values[bins], histogram.minimum, histogram.maximum))


def _create_sweeper(model: Model, engine: Engine, probes: Probes) -> Sweeper:
    if isinstance(model.contributions, RowwiseSource):
        return model.contributions.create_sweeper(probes)
    assert isinstance(engine, TableEngine)
    x = probes.batch.x
    sweeper = create_shape_sweeper(engine.terms, probes, x, np.arange(len(x)))
    return lambda batch, row_indices, features: sweeper(batch.x, row_indices, features)
