"""The monitor's options, and the accumulation of each period's rows, which come in any order."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Floats, get_group_indices
from triad_mlflow.core.runtime import run_in_pairs
from triad_mlflow.core.sketch import Sketch
from triad_mlflow.core.validation import validate_choice
from triad_mlflow.data.reading import get_batch_size
from triad_mlflow.evaluation.accumulator import Accumulator, merge_all, merge_values
from triad_mlflow.evaluation.common_metrics import CommonAccumulator
from triad_mlflow.evaluation.config import EvaluationConfig, ParsedBatch, get_column
from triad_mlflow.evaluation.outcomes import to_adverse_class, to_odds
from triad_mlflow.explain.explanation import TriadExplanation
from triad_mlflow.explain.reason_statistics import sample_synthetic_rows
from triad_mlflow.monitoring.calendar import Calendar, DateAccumulator, PeriodKey

DEFAULT_OUTCOME_MONTHS = 18
_MAX_BUFFERED_BATCHES = 3
_SYNTHETIC_ROW_COUNT = 20_000


@dataclass(frozen=True)
class MonitorConfig:
    """The options of a monitoring run, as documented on `monitor`."""

    evaluation: EvaluationConfig
    calendar: Calendar
    mature: float = 0.9
    outcome_months: float = DEFAULT_OUTCOME_MONTHS
    on_conflict: str = "ask"

    def __post_init__(self) -> None:
        if not (isinstance(self.mature, int | float) and 0 <= self.mature <= 1):
            raise ValueError(f"mature must be a fraction from 0 to 1; got {self.mature!r}.")
        if not (isinstance(self.outcome_months, int | float) and self.outcome_months >= 0):
            raise ValueError(f"outcome_months must be at least 0; got {self.outcome_months!r}.")
        validate_choice("on_conflict", self.on_conflict, ("ask", "keep", "replace"))

    @cached_property
    def training_channel_means(self) -> Floats:
        """The mean I, D and M of each feature in training, of shape (3, features).

        For a model that stores only their sum, D and M are estimated from its training counts.
        """
        state = self.evaluation.state
        if state.profile.channel_means is not None:
            return state.profile.channel_means
        batch = state.model.predictor.score_rows(
            sample_synthetic_rows(state, _SYNTHETIC_ROW_COUNT)
        ).batch
        means: Floats = np.mean(state.engine.compute_attribution(batch).channels, axis=2)
        means[0] += state.profile.baselines["population"][0] - means.sum(axis=0)
        return means


@dataclass(frozen=True)
class PeriodAccumulator(Accumulator):
    """The statistics of one period."""

    common: CommonAccumulator
    probabilities: Sketch | None  # A classifier's, of the adverse class.
    squared_epistemic_sum: float

    @classmethod
    def from_batch(cls, config: EvaluationConfig, batch: ParsedBatch) -> Self:
        """Explain and accumulate one batch."""
        explanation = TriadExplanation(config.state, batch.rows)
        weights = batch.weights
        probabilities = None
        if config.state.model.target.classes:
            output = to_adverse_class(config.state, explanation.output)
            probabilities = Sketch.from_values(to_odds(output), [output * weights], weights=weights)
        squared_sum = float((explanation.attribution.epistemic_score**2 * weights).sum())
        common = CommonAccumulator.from_batch(config, batch, explanation)
        return cls(common, probabilities, squared_sum)

    @property
    def row_count(self) -> int:
        """The number of rows, labelled or not."""
        return self.common.portfolio.size.row_count


@dataclass(frozen=True)
class MonitorAccumulator(Accumulator):
    """The statistics of every period, before the date order is resolved."""

    dates: DateAccumulator
    periods: dict[PeriodKey, PeriodAccumulator]

    @property
    def labelled_row_count(self) -> int:
        """The number of rows with an outcome, over all periods."""
        return sum(period.common.portfolio.outcomes.row_count for period in self.periods.values())

    def compute_data_digest(self, config: EvaluationConfig) -> str:
        """Return the digest of all periods' rows."""
        fingerprint = merge_all(period.common.fingerprint for period in self.periods.values())
        assert fingerprint is not None
        return fingerprint.to_hex(config.state.model.inputs)


def accumulate_periods(
    config: MonitorConfig,
    frames: Iterable[pd.DataFrame],
    look_up_outcomes: Callable[[pd.DataFrame], Floats] | None = None,
) -> MonitorAccumulator | None:
    """Accumulate the rows of positive weight by period, or return None if there are none.

    `look_up_outcomes` returns a frame's outcomes, in place of its target column.
    """
    evaluation = config.evaluation
    calendar = config.calendar
    parsing_config = replace(evaluation, target=None) if look_up_outcomes else evaluation
    dates = None

    def split_by_period() -> Iterator[tuple[PeriodKey, ParsedBatch]]:
        nonlocal dates
        for frame in filter(len, frames):
            key_indices, keys, new_dates = calendar.assign_periods(
                get_column(frame, calendar.column)
            )
            dates = merge_values(dates, new_dates)
            calendar.validate_period_count(dates)
            batch = parsing_config.parse_batch(frame)
            if look_up_outcomes:
                batch = replace(batch, y=look_up_outcomes(frame))
            for key, row_indices in zip(keys, get_group_indices(key_indices), strict=True):
                selected = row_indices[batch.weights[row_indices] > 0]
                if len(selected):
                    yield key, batch if len(selected) == len(batch) else batch.take(selected)

    def accumulate_parts(
        key: PeriodKey, parts: list[ParsedBatch]
    ) -> dict[PeriodKey, PeriodAccumulator]:
        return {key: PeriodAccumulator.from_batch(evaluation, ParsedBatch.from_parts(parts))}

    batch_size = get_batch_size(len(evaluation.state.model.inputs.names))
    groups = _group_into_batches(split_by_period(), batch_size)
    periods = merge_all(run_in_pairs(partial(accumulate_parts, *group) for group in groups))
    return None if dates is None or periods is None else MonitorAccumulator(dates, periods)


def _group_into_batches(
    parts: Iterable[tuple[PeriodKey, ParsedBatch]], batch_size: int
) -> Iterator[tuple[PeriodKey, list[ParsedBatch]]]:
    """Buffer each period's parts up to `batch_size` rows, since many small batches are slow."""
    buffers: dict[PeriodKey, list[ParsedBatch]] = defaultdict(list)
    row_counts: Counter[PeriodKey] = Counter()
    buffered_count = 0

    def flush_buffer(key: PeriodKey) -> tuple[PeriodKey, list[ParsedBatch]]:
        nonlocal buffered_count
        buffered_count -= row_counts.pop(key)
        return key, buffers.pop(key)

    for key, part in parts:
        if row_counts[key] and row_counts[key] + len(part) > batch_size:
            yield flush_buffer(key)
        buffers[key].append(part)
        row_counts[key] += len(part)
        buffered_count += len(part)
        while buffered_count > _MAX_BUFFERED_BATCHES * batch_size:
            yield flush_buffer(max(row_counts, key=row_counts.__getitem__))
    yield from map(flush_buffer, list(row_counts))
