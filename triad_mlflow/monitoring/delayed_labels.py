"""Outcomes that arrive in a separate table, joined to the scored rows by id."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from triad_mlflow.core.arrays import Bools, Floats, Ints
from triad_mlflow.data.frames import as_frame
from triad_mlflow.data.reading import FileFormat, TableFile, iter_scoring_batches
from triad_mlflow.data.schema import find_column, normalize_name
from triad_mlflow.data.text import format_value, format_values
from triad_mlflow.evaluation.batches import split_into_batches
from triad_mlflow.evaluation.config import EvaluationConfig, get_column

BLANK_ID_KEY = 0
ID_CASES = ("exact", "ignore")
_NORMALIZATION_NOTE = "Ids are compared without outer spaces or leading zeros."


def hash_ids(ids: "pd.Series[Any]", ignore_case: bool = False) -> Ints:
    """Return 64-bit keys, which are the same however a spreadsheet has saved the ids."""
    if ids.dtype.kind == "f":
        if (ids.abs() >= 2.0**53).any():
            raise ValueError(
                "The ids are floats too long to keep all their digits (2**53 or more). Pass them "
                "as text."
            )
        ids = ids.astype("Float64").astype(object)
    text = pa.array(ids.astype(pd.StringDtype("pyarrow")).fillna(""))
    text = pc.utf8_trim_whitespace(pc.utf8_lower(text) if ignore_case else text)
    text = pc.replace_substring_regex(text, r"^0*(\d+?)(\.0*)?$", r"\1")
    keys = pd.util.hash_array(text.to_numpy(zero_copy_only=False), categorize=False)
    return np.where(np.asarray(pc.equal(text, "")), BLANK_ID_KEY, keys.view(np.int64))


def find_target_column(names: Sequence[str], id_column: str, target: str | None) -> str:
    """Return the outcome table's `target` column, or else its only column besides the ids."""
    try:
        find_column(id_column, names)
        if target is not None:
            return names[find_column(target, names)]
    except ValueError as error:
        raise ValueError(f"In the outcomes: {error}") from None
    candidates = [name for name in names if normalize_name(name) != normalize_name(id_column)]
    if len(candidates) != 1:
        raise ValueError(
            f"In the outcomes: set target (--target) to the outcome column, among "
            f"{format_values(candidates)}."
        )
    return candidates[0]


def build_conflict_error(example_id: object) -> ValueError:
    """Return the error for an id that has different outcomes."""
    return ValueError(
        f"The outcomes disagree about the id {format_value(example_id)}. Keep one outcome per id. "
        f"{_NORMALIZATION_NOTE}"
    )


def build_duplicate_id_error(example_id: object) -> ValueError:
    """Return the error for an outcome that matches several scored rows."""
    return ValueError(
        f"The id {format_value(example_id)} has one outcome but several rows in the data. Give "
        f"each scored row a unique id. {_NORMALIZATION_NOTE}"
    )


def build_blank_id_error() -> ValueError:
    """Return the error for an outcome without an id."""
    return ValueError("An outcome has no id. Fill it in, or remove the row if it is a total.")


def build_case_error(example_id: object) -> ValueError:
    """Return the error for ids that match only if letter case is ignored."""
    return ValueError(
        f"Some ids in the data, such as {format_value(example_id)}, differ from an id in the "
        "outcomes only in letter case. Pass --id-case ignore if they are the same applications, or "
        "--id-case exact if they are not (id_case in Python)."
    )


class CaseMismatchDetector:
    """Finds unmatched rows and unmatched outcomes whose ids differ only in letter case."""

    def __init__(self, folded_keys: Ints) -> None:
        """`folded_keys` has each outcome's key with letter case ignored."""
        self.folded_keys = folded_keys
        self._sorted_keys = np.sort(folded_keys)
        self._has_unmatched_row = np.zeros(len(folded_keys), bool)
        self._example_id: str | None = None

    def add_unmatched_rows(self, ids: "pd.Series[Any]") -> None:
        """Record the ids of rows that matched no outcome."""
        row_indices, key_indices = _find_keys(self._sorted_keys, hash_ids(ids, ignore_case=True))
        self._has_unmatched_row[key_indices] = True
        if len(row_indices) and self._example_id is None:
            self._example_id = str(ids.iloc[row_indices[0]])

    def raise_if_mismatched(self, is_matched: Bools) -> None:
        """Raise ValueError if an outcome that is not matched would match a recorded row."""
        if np.isin(self.folded_keys[~is_matched], self._sorted_keys[self._has_unmatched_row]).any():
            raise build_case_error(self._example_id)


@dataclass(frozen=True)
class DelayedLabels:
    """The known outcomes, sorted by the hashes of their ids."""

    id_column: str
    keys: Ints
    y: Floats
    is_matched: Bools
    ignore_case: bool
    case_detector: CaseMismatchDetector | None  # None if ids have no letters, or `id_case` is set.

    @classmethod
    def from_source(
        cls, source: object, config: EvaluationConfig, file_format: FileFormat, id_case: str | None
    ) -> Self:
        """Read a frame or a file. Raise ValueError for a blank id or conflicting outcomes."""
        id_column = config.id_column or ""
        ignore_case = id_case == "ignore"
        target, read_frames = _open_source(source, config, id_column, file_format)
        config = replace(config, target=target)

        key_parts = [np.empty(0, np.int64)]
        folded_parts = [np.empty(0, np.int64)]
        y_parts = [np.empty(0)]
        can_case_matter = False
        for frame in read_frames():
            y = config.parse_outcomes(frame)
            ids = get_column(frame, id_column)[~np.isnan(y)]
            keys = hash_ids(ids, ignore_case)
            needs_folding = id_case is None and _has_letters(ids)
            can_case_matter |= needs_folding
            key_parts.append(keys)
            folded_parts.append(hash_ids(ids, ignore_case=True) if needs_folding else keys)
            y_parts.append(y[~np.isnan(y)])

        keys = np.concatenate(key_parts)
        y = np.concatenate(y_parts)
        if BLANK_ID_KEY in keys:
            raise build_blank_id_error()
        order = np.argsort(keys)
        is_repeated = np.diff(keys[order]) == 0
        is_conflicting = is_repeated & (np.diff(y[order]) != 0)
        if is_conflicting.any():
            key = keys[order[is_conflicting.argmax()]]
            id_parts = (get_column(frame, id_column) for frame in read_frames())
            matches = (
                value for ids in id_parts for value in ids[hash_ids(ids, ignore_case) == key]
            )
            raise build_conflict_error(str(next(matches)))
        if is_repeated.any():
            order = order[np.append(True, ~is_repeated)]
        case_detector = None
        if can_case_matter:
            case_detector = CaseMismatchDetector(np.concatenate(folded_parts)[order])
        return cls(
            id_column=id_column,
            keys=keys[order],
            y=y[order],
            is_matched=np.zeros(len(order), bool),
            ignore_case=ignore_case,
            case_detector=case_detector,
        )

    def match_rows(self, frame: pd.DataFrame) -> Floats:
        """Return each row's outcome or NaN. Raise ValueError if an outcome is matched twice."""
        ids = get_column(frame, self.id_column)
        row_indices, key_indices = _find_keys(self.keys, hash_ids(ids, self.ignore_case))
        is_duplicate = self.is_matched[key_indices] | pd.Index(key_indices).duplicated()
        if is_duplicate.any():
            raise build_duplicate_id_error(str(ids.iloc[row_indices[is_duplicate.argmax()]]))
        self.is_matched[key_indices] = True
        y = np.full(len(ids), np.nan)
        y[row_indices] = self.y[key_indices]
        if self.case_detector:
            self.case_detector.add_unmatched_rows(ids[np.isnan(y)])
        return y

    def validate_matches(self) -> None:
        """Raise ValueError if letter case prevented a match. Call after the last `match_rows`."""
        if self.case_detector:
            self.case_detector.raise_if_mismatched(self.is_matched)


def _has_letters(ids: "pd.Series[Any]") -> bool:
    if ids.dtype.kind in "fiu":
        return False
    text = pa.array(ids.astype(pd.StringDtype("pyarrow")))
    return bool(pc.any(pc.not_equal(pc.utf8_lower(text), pc.utf8_upper(text))).as_py())


def _find_keys(sorted_keys: Ints, keys: Ints) -> tuple[Ints, Ints]:
    """Return the indices of the `keys` that are among `sorted_keys`, and their indices there."""
    key_indices = sorted_keys.searchsorted(keys)
    row_indices = np.flatnonzero(key_indices < len(sorted_keys))
    row_indices = row_indices[sorted_keys[key_indices[row_indices]] == keys[row_indices]]
    return row_indices, key_indices[row_indices]


def _open_source(
    source: object, config: EvaluationConfig, id_column: str, file_format: FileFormat
) -> tuple[str, Callable[[], Iterable[pd.DataFrame]]]:
    """Return the outcome column's name, and a function that reads the table from its start."""
    if not isinstance(source, str | PathLike):
        frame = as_frame(source)
        target = find_target_column(list(map(str, frame.columns)), id_column, config.target)
        return target, partial(split_into_batches, frame)
    expected_names = [id_column, config.target] if config.target else [id_column]
    file = TableFile.from_path(source, expected_names, replace(file_format, sheet=None))
    target = find_target_column(file.names, id_column, config.target)
    if config.state.model.target.classes:
        return target, partial(
            iter_scoring_batches, file, [[]], verbatim=[id_column], labels=[target]
        )
    return target, partial(iter_scoring_batches, file, [[]], verbatim=[id_column], numeric=[target])
