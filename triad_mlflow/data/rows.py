"""Encoded rows, and digests of them that ignore file format, column order and chunking."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from triad_mlflow.core.arrays import Floats, Ints
from triad_mlflow.core.overlap import Hashes, hash_rows
from triad_mlflow.data.columns import Column, factorize_values
from triad_mlflow.data.levels import get_match_key
from triad_mlflow.data.schema import Schema


@dataclass(frozen=True)
class Rows:
    """An encoded matrix of shape (columns, rows), with the unseen categories that it loses."""

    x: Floats
    # By column index: the original value in each row whose category is unseen, and None elsewhere.
    unseen: Mapping[int, NDArray[Any]] = field(default_factory=dict)

    @classmethod
    def from_frame(cls, schema: Schema, frame: pd.DataFrame, enforce_limit: bool = False) -> Self:
        """Encode `frame`. `enforce_limit` caps the rows per call."""
        x = schema.encode_rows(frame, enforce_limit=enforce_limit)
        categorical_indices, unseen_codes = schema.unseen_codes
        unseen = {}
        if len(categorical_indices) and (is_unseen := x[categorical_indices] == unseen_codes).any():
            positions = schema.find_positions(frame.columns)
            for index, row_mask in zip(categorical_indices.tolist(), is_unseen, strict=True):
                if row_mask.any():
                    indices, distinct = factorize_values(frame.iloc[row_mask, positions[index]])
                    values = [_to_level_type(value, schema.columns[index]) for value in distinct]
                    unseen[index] = np.full(len(frame), None)
                    unseen[index][row_mask] = np.array([*values, None], object)[indices]
        return cls(x, unseen)

    @classmethod
    def from_parts(cls, parts: Sequence["Rows"]) -> Self:
        """Concatenate the rows of `parts`."""
        unseen = {}
        for index in {index for part in parts for index in part.unseen}:
            values = [part.unseen.get(index, np.full(len(part), None)) for part in parts]
            unseen[index] = np.concatenate(values)
        return cls(np.hstack([part.x for part in parts]), unseen)

    def __len__(self) -> int:
        return int(self.x.shape[1])

    def take(self, row_indices: slice | Ints | list[int]) -> "Rows":
        """Return the selected rows."""
        unseen = {index: values[row_indices] for index, values in self.unseen.items()}
        return Rows(np.ascontiguousarray(self.x[:, row_indices]), unseen)


def _to_level_type(value: Any, column: Column) -> Any:
    """Convert an unseen category to text or a number, as the column's known categories are."""
    assert column.levels is not None
    if not len(column.levels) or isinstance(column.levels.values[0], str):
        if isinstance(value, float) and value.is_integer():  # A null elsewhere turns 7 into 7.0.
            value = int(value)
        return str(value) if len(column.levels) else value
    key = get_match_key(value)
    if isinstance(key, str):
        return value
    return int(key) if key.is_finite() and key == int(key) else float(key)


class OrderedDigest:
    """The SHA-256 of the encoded feature values and the label of each row, in order."""

    def __init__(self, schema: Schema) -> None:
        self._hash = hashlib.sha256(_serialize_schema(schema))

    def update(self, x: Floats, y: Floats | None) -> None:
        """Append the rows of `x` and their labels."""
        labels = np.full(x.shape[1], np.nan) if y is None else y
        self._hash.update(_to_canonical_rows(np.vstack([x, labels])).data)

    def to_hex(self) -> str:
        """Return the digest in hexadecimal."""
        return self._hash.hexdigest()


@dataclass(frozen=True)
class UnorderedDigest:
    """The sums of two 64-bit hashes of each row and its label. Merges with `+`.

    It distinguishes data sets, but unlike `OrderedDigest` it is not cryptographic.
    """

    sums: Hashes

    @classmethod
    def from_rows(cls, x: Floats, y: Floats, weights: Floats | None = None) -> Self:
        """Hash the rows of `x` with their labels and weights."""
        labels = y[None] if weights is None else np.array([y, weights])
        hashes = hash_rows(x, np.nan, hash_rows(labels, np.nan))
        return cls(np.array([hashes.sum(), hash_rows(x, np.nan, hashes).sum()]))

    def __add__(self, other: "UnorderedDigest") -> "UnorderedDigest":
        return UnorderedDigest(self.sums + other.sums)

    def to_hex(self, schema: Schema) -> str:
        """Return a hexadecimal digest of the rows and of the `schema` that encoded them."""
        content = _serialize_schema(schema) + repr(self.sums.tolist()).encode()
        return hashlib.sha256(content).hexdigest()


def compute_row_digests(x: Floats) -> list[str]:
    """Return the first 16 digits of the SHA-256 of each row's encoded feature values."""
    return [hashlib.sha256(row).hexdigest()[:16] for row in _to_canonical_rows(x)]


def _to_canonical_rows(x: Floats) -> Floats:
    """Return a row-major copy of `x` in which every NaN has the same bit pattern."""
    rows = np.array(x.T, order="C")
    rows[np.isnan(rows)] = np.nan
    return rows


def _serialize_schema(schema: Schema) -> bytes:
    columns = [
        (column.name, None if column.levels is None else column.levels.values)
        for column in schema.columns
    ]
    return repr(columns).encode()
