"""Evaluating a Spark DataFrame on its executors. Only one merged accumulator reaches the driver."""

# pyspark is an optional dependency, so it is imported on use.
# ruff: noqa: PLC0415

import io
import pickle
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import pyarrow as pa

from triad_mlflow.core.arrays import Floats
from triad_mlflow.data.frames import from_arrow
from triad_mlflow.data.reading import get_batch_size
from triad_mlflow.data.schema import find_column, find_columns, normalize_name
from triad_mlflow.evaluation.accumulator import merge_all
from triad_mlflow.evaluation.baseline_model import ExternalBaseline
from triad_mlflow.evaluation.batches import list_required_columns, split_into_batches
from triad_mlflow.evaluation.config import EvaluationConfig
from triad_mlflow.evaluation.summary import GateAccumulator, accumulate_batches
from triad_mlflow.models.skops_serialization import get_type_names
from triad_mlflow.monitoring import delayed_labels
from triad_mlflow.monitoring.accumulators import (
    MonitorAccumulator,
    MonitorConfig,
    accumulate_periods,
)
from triad_mlflow.monitoring.delayed_labels import DelayedLabels
from triad_mlflow.tracking.external_model import ExternalModel, load_baseline
from triad_mlflow.tracking.flavor import TrustedTypes, load_model

SparkFrame = Any
SparkColumn = Any

# Accumulators are merged by this many tasks and then by one, so that no task has them all.
_MERGE_TASK_COUNT = 8
_ACCUMULATOR_SCHEMA = "accumulator binary"
_MAX_ROWS_PER_PARTITION = 1 << 40
_BASELINE_STATE_FIELDS = ("prediction_kind", "is_inverted", "notes")
_KEY_COLUMN = "triad id hash"
_FOLDED_KEY_COLUMN = "triad id hash without case"
_OUTCOME_COLUMN = "triad outcome"
_INPUT_ERROR_PATTERN = re.compile(r"^(?:ValueError|\S+\.InvalidValueError): (.+)$", re.MULTILINE)


@dataclass(frozen=True)
class ModelArchive:
    """A model's files as a ZIP archive, so that executors need no access to the tracking server."""

    content: bytes

    @classmethod
    def from_directory(cls, directory: str | Path) -> Self:
        """Archive the files in `directory`."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for path in Path(directory).rglob("*"):
                archive.write(path, path.relative_to(directory))
        return cls(buffer.getvalue())

    @contextmanager
    def extract_files(self) -> Iterator[str]:
        """Yield a temporary directory with the files."""
        with tempfile.TemporaryDirectory() as directory:
            zipfile.ZipFile(io.BytesIO(self.content)).extractall(directory)
            yield directory


@dataclass(frozen=True)
class _SerializedConfig:
    """An evaluation's configuration, in a form that can be sent to executors."""

    model: ModelArchive
    baseline: ModelArchive | None
    trusted_types: list[str]
    options: dict[str, Any]
    # How to interpret the outputs of an external baseline.
    baseline_state: dict[str, Any] = field(default_factory=dict)

    @contextmanager
    def load_config(self) -> Iterator[EvaluationConfig]:
        """Yield the configuration, with its models loaded from temporary files."""
        with ExitStack() as stack:
            directory = stack.enter_context(self.model.extract_files())
            state = load_model(directory, trusted_types=self.trusted_types).state
            config = EvaluationConfig(state, **self.options)
            if self.baseline:
                directory = stack.enter_context(self.baseline.extract_files())
                cutoff = config.baseline_cutoff
                baseline = load_baseline(directory, cutoff, state, self.trusted_types)
                config = replace(config, baseline=replace(baseline, **self.baseline_state))
            yield config


@dataclass(frozen=True)
class SparkExecutor:
    """Accumulates each partition of a Spark DataFrame on an executor, and merges the results."""

    data: SparkFrame
    model_directory: str
    trusted_types: TrustedTypes

    def accumulate_evaluation(self, config: EvaluationConfig) -> GateAccumulator | None:
        """Return the gate's accumulator, or None if there are no rows."""
        data = _select_required_columns(self.data, config)
        serialized = self._serialize_config(config)
        if isinstance(config.baseline, ExternalBaseline):
            baseline_state = _infer_baseline_state(serialized, data)
            serialized = replace(serialized, baseline_state=baseline_state)
            vars(config.baseline).update(baseline_state)

        def accumulate_partition(frames: Iterator[pd.DataFrame], partition: int) -> list[Any]:
            row_counts = {partition: 0}

            def iter_counted_frames() -> Iterator[pd.DataFrame]:
                for frame in frames:
                    row_counts[partition] += len(frame)
                    yield frame

            with serialized.load_config() as loaded:
                start = partition * _MAX_ROWS_PER_PARTITION
                return [accumulate_batches(loaded, iter_counted_frames(), start), row_counts]

        accumulator, row_counts = _map_and_merge(data, accumulate_partition) or (None, {})

        def get_row_index(provisional_index: int) -> int:
            partition, offset = divmod(provisional_index, _MAX_ROWS_PER_PARTITION)
            return offset + sum(int(row_counts[other]) for other in row_counts if other < partition)

        return accumulator and accumulator.remap_positions(get_row_index)

    def accumulate_periods(
        self,
        monitor_config: MonitorConfig,
        outcomes: DelayedLabels | SparkFrame | None,
        id_case: str | None,
    ) -> tuple[MonitorAccumulator | None, int]:
        """Return the monitor's accumulator, and the number of `outcomes`."""
        config = monitor_config.evaluation
        calendar = monitor_config.calendar
        has_outcomes = outcomes is not None
        data_config = replace(config, target=None) if has_outcomes else config
        data = _select_required_columns(self.data, data_config, [calendar.column])
        if _get_column_type(data, calendar.column) == "timestamp":
            session_timezone = data.sparkSession.conf.get("spark.sql.session.timeZone")
            calendar = replace(calendar, timezone=calendar.timezone or session_timezone)
        outcome_count = 0
        if has_outcomes:
            data, outcome_count = _join_outcomes(data, outcomes, config, id_case)
        serialized = self._serialize_config(config)

        def accumulate_partition(frames: Iterator[pd.DataFrame], _: int) -> object:
            with serialized.load_config() as loaded:
                get_outcomes = _get_joined_outcomes if has_outcomes else None
                return accumulate_periods(MonitorConfig(loaded, calendar), frames, get_outcomes)

        return _map_and_merge(data, accumulate_partition), outcome_count

    def _serialize_config(self, config: EvaluationConfig) -> _SerializedConfig:
        baseline = None
        if config.baseline_name:
            external = ExternalModel.from_uri(config.baseline_name)
            baseline = ModelArchive.from_directory(external.directory)
        names = [item.name for item in fields(config) if item.name not in ("state", "baseline")]
        return _SerializedConfig(
            model=ModelArchive.from_directory(self.model_directory),
            baseline=baseline,
            trusted_types=get_type_names(self.trusted_types),
            options={name: getattr(config, name) for name in names},
        )


def quote_name(name: str) -> str:
    """Return a column name as a quoted Spark identifier."""
    return "`" + name.replace("`", "``") + "`"


def select_columns(data: SparkFrame, names: Iterable[str]) -> SparkFrame:
    """Return the columns of `data` that match `names`, in any spelling."""
    keys = set(map(normalize_name, names))
    return data.select([quote_name(name) for name in data.columns if normalize_name(name) in keys])


def map_frames(
    data: SparkFrame,
    function: Callable[[Iterator[pd.DataFrame]], Iterable[pa.RecordBatch]],
    schema: object,
) -> SparkFrame:
    """Apply `function` to each partition's pandas frames, and return its batches as `schema`."""
    names = data.columns
    # `mapInArrow` cannot take a name with a dot.
    numbered = data.toDF(*(f"column{index}" for index in range(len(names))))
    return numbered.mapInArrow(lambda batches: function(_iter_frames(batches, names)), schema)


def _iter_frames(batches: Iterable[pa.RecordBatch], names: list[str]) -> Iterator[pd.DataFrame]:
    """Combine Spark's small batches into frames of the size that is fastest to explain."""
    buffered: list[pa.RecordBatch] = []
    for batch in chain(batches, [None]):
        row_count = sum(map(len, buffered))
        if row_count and (
            batch is None or row_count + len(batch) > get_batch_size(batch.num_columns)
        ):
            table = pa.Table.from_batches(buffered).combine_chunks().rename_columns(names)
            yield from split_into_batches(from_arrow(table))
            buffered = []
        buffered.append(batch)


def _map_and_merge(
    data: SparkFrame, accumulate: Callable[[Iterator[pd.DataFrame], int], object]
) -> Any:
    """Return the sum of `accumulate(frames, partition)` over the non-empty partitions, or None."""

    def accumulate_partition(frames: Iterator[pd.DataFrame]) -> Iterator[pa.RecordBatch]:
        from pyspark import TaskContext

        task = TaskContext.get()
        if task and (first := next(frames, None)) is not None:
            yield from _pickle_accumulator(accumulate(chain([first], frames), task.partitionId()))

    accumulators = map_frames(data, accumulate_partition, _ACCUMULATOR_SCHEMA)
    for task_count in (_MERGE_TASK_COUNT, 1):
        accumulators = accumulators.repartition(task_count)
        accumulators = accumulators.mapInArrow(_merge_accumulators, _ACCUMULATOR_SCHEMA)
    row = _collect_first_row(accumulators)
    return pickle.loads(row[0]) if row else None


def _merge_accumulators(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    accumulators = (pickle.loads(value.as_py()) for batch in batches for value in batch[0])
    return _pickle_accumulator(merge_all(accumulators))


def _pickle_accumulator(accumulator: object) -> Iterator[pa.RecordBatch]:
    if accumulator is not None:
        yield pa.record_batch({"accumulator": pa.array([pickle.dumps(accumulator)], pa.binary())})


def _collect_first_row(data: SparkFrame) -> Any:
    """Return the first row or None, and raise an executor's input error as a plain ValueError."""
    from pyspark.errors import PySparkException

    try:
        return next(iter(data.collect()), None)
    except PySparkException as error:
        if messages := _INPUT_ERROR_PATTERN.findall(str(error)):
            raise ValueError(messages[-1]) from None
        raise


def _select_required_columns(
    data: SparkFrame, config: EvaluationConfig, extra_names: Sequence[str] = ()
) -> SparkFrame:
    """Return the columns that `config` reads. A missing one is reported here, on the driver."""
    find_columns(config.state.model.inputs.names, data.columns)
    names = [*list_required_columns(config), *extra_names]
    for name in names:
        find_column(name, data.columns)
    return select_columns(data, names)


def _infer_baseline_state(serialized: _SerializedConfig, data: SparkFrame) -> dict[str, Any]:
    """Interpret an external baseline's outputs on the first rows, so that all executors agree."""

    def read_state(frames: Iterator[pd.DataFrame], _: int) -> dict[str, Any]:
        with serialized.load_config() as config:
            accumulate_batches(config, [next(frames)])
        return {name: getattr(config.baseline, name) for name in _BASELINE_STATE_FIELDS}

    first_rows = data.limit(get_batch_size(len(data.columns))).repartition(1)
    return _map_and_merge(first_rows, read_state) or {}


def _get_column_type(data: SparkFrame, name: str) -> str:
    return str(data.dtypes[find_column(name, data.columns)][1])


def _cast_to_text(data: SparkFrame, name: str) -> SparkColumn:
    values = data[quote_name(data.columns[find_column(name, data.columns)])]
    if _get_column_type(data, name) in ("float", "double"):
        values = values.cast("decimal(38,9)")  # Spark would write a large double with an exponent.
    return values.cast("string")


def _join_outcomes(
    data: SparkFrame,
    outcomes: DelayedLabels | SparkFrame,
    config: EvaluationConfig,
    id_case: str | None,
) -> tuple[SparkFrame, int]:
    """Return `data` with a column of outcomes, joined by id, and the number of `outcomes`."""
    from pyspark.sql import functions

    id_column = config.id_column or ""
    ignores_case = id_case == "ignore"
    if isinstance(outcomes, DelayedLabels):
        checks_case = outcomes.case_detector is not None
        folded_keys = (
            outcomes.case_detector.folded_keys if outcomes.case_detector else outcomes.keys
        )
        columns = {
            _KEY_COLUMN: outcomes.keys,
            _OUTCOME_COLUMN: outcomes.y,
            _FOLDED_KEY_COLUMN: folded_keys,
        }
        table = data.sparkSession.createDataFrame(pa.table(columns))
    else:
        checks_case = id_case is None and _get_column_type(outcomes, id_column) == "string"
        table = _deduplicate_outcomes(_encode_outcomes(outcomes, config, ignores_case))
    data = data.withColumn(_KEY_COLUMN, _hash_ids(data, id_column, ignores_case))
    if checks_case:
        _validate_id_case(data, table, id_column)
    table = table.drop(_FOLDED_KEY_COLUMN)

    ids = data.select(_KEY_COLUMN, _cast_to_text(data, id_column).alias("id"))
    counts = ids.join(table, _KEY_COLUMN, "semi").groupBy(_KEY_COLUMN)
    counts = counts.agg(functions.count("*").alias("row_count"), functions.min("id").alias("id"))
    if row := _collect_first_row(counts.where("row_count > 1").limit(1)):
        raise delayed_labels.build_duplicate_id_error(row["id"])
    return data.join(table, _KEY_COLUMN, "left"), table.count()


def _get_joined_outcomes(frame: pd.DataFrame) -> Floats:
    return frame[_OUTCOME_COLUMN].to_numpy(np.float64, na_value=np.nan)


def _encode_outcomes(
    outcomes: SparkFrame, config: EvaluationConfig, ignores_case: bool
) -> SparkFrame:
    """Return the known outcomes as numbers, with their ids and the hashes of those."""
    id_column = config.id_column or ""
    target = config.state.model.target
    target_column = delayed_labels.find_target_column(outcomes.columns, id_column, config.target)

    def encode_frames(frames: Iterator[pd.DataFrame]) -> Iterator[pa.RecordBatch]:
        for frame in frames:
            y = target.encode_labels(frame["y"], len(frame), allow_missing=True)
            is_known = ~np.isnan(y)
            ids = frame["id"][is_known]
            keys = delayed_labels.hash_ids(ids, ignores_case)
            if delayed_labels.BLANK_ID_KEY in keys:
                raise delayed_labels.build_blank_id_error()
            yield pa.record_batch(
                {
                    _KEY_COLUMN: keys,
                    _OUTCOME_COLUMN: y[is_known],
                    _FOLDED_KEY_COLUMN: delayed_labels.hash_ids(ids, ignore_case=True),
                    "id": pa.array(ids, pa.string()),
                }
            )

    selected = outcomes.select(
        _cast_to_text(outcomes, id_column).alias("id"),
        outcomes[quote_name(target_column)].alias("y"),
    )
    schema = (
        f"`{_KEY_COLUMN}` long, `{_OUTCOME_COLUMN}` double, `{_FOLDED_KEY_COLUMN}` long, id string"
    )
    return map_frames(selected, encode_frames, schema)


def _deduplicate_outcomes(outcomes: SparkFrame) -> SparkFrame:
    """Return one row per id, or raise ValueError if an id has two different outcomes."""
    from pyspark.sql import functions

    by_id = outcomes.groupBy(_KEY_COLUMN, _FOLDED_KEY_COLUMN).agg(
        functions.min(_OUTCOME_COLUMN).alias(_OUTCOME_COLUMN),
        functions.max(_OUTCOME_COLUMN).alias("max_outcome"),
        functions.min("id").alias("id"),
    )
    conflicts = by_id.where(by_id[_OUTCOME_COLUMN] != by_id["max_outcome"])
    if row := _collect_first_row(conflicts.limit(1)):
        raise delayed_labels.build_conflict_error(row["id"])
    return by_id.select(_KEY_COLUMN, _OUTCOME_COLUMN, _FOLDED_KEY_COLUMN)


def _hash_ids(data: SparkFrame, id_column: str, ignores_case: bool) -> SparkColumn:
    from pyspark.sql.pandas.functions import pandas_udf

    def hash_batch(ids: pd.Series) -> pd.Series:  # Spark reads these annotations.
        return pd.Series(delayed_labels.hash_ids(ids, ignores_case))

    return cast(Any, pandas_udf)(hash_batch, "long")(_cast_to_text(data, id_column))


def _validate_id_case(data: SparkFrame, outcomes: SparkFrame, id_column: str) -> None:
    """Raise ValueError if an unmatched id differs from an unmatched outcome's only in case."""
    folded_key = _hash_ids(data, id_column, ignores_case=True).alias(_FOLDED_KEY_COLUMN)
    rows = data.select(_KEY_COLUMN, folded_key, _cast_to_text(data, id_column).alias("id"))
    unmatched_rows = rows.join(outcomes.select(_KEY_COLUMN), _KEY_COLUMN, "anti")
    unmatched_outcomes = outcomes.join(rows.select(_KEY_COLUMN), _KEY_COLUMN, "anti")
    mismatches = unmatched_rows.join(
        unmatched_outcomes.select(_FOLDED_KEY_COLUMN), _FOLDED_KEY_COLUMN
    )
    if row := _collect_first_row(mismatches.limit(1)):
        raise delayed_labels.build_case_error(row["id"])
