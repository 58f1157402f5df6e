"""Accumulators: bounded-size statistics of a batch of rows, which merge in any order."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import reduce
from typing import Any, Self, TypeVar

Mergeable = TypeVar("Mergeable")


@dataclass(frozen=True)
class Accumulator:
    """A dataclass whose `+` applies `merge_values` to each field."""

    def __add__(self, other: Self) -> Self:
        names = [field.name for field in fields(self)]
        return type(self)(
            *(merge_values(getattr(self, name), getattr(other, name)) for name in names)
        )


class Maximum(float):
    """A float whose `+` returns the larger operand."""

    def __add__(self, other: float) -> "Maximum":
        return Maximum(max(self, other))


def merge_values(first: Any, second: Any) -> Any:
    """Return `first + second`, adding lists and dicts item by item and ignoring None."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, dict):
        return {key: merge_values(first.get(key), second.get(key)) for key in first | second}
    if isinstance(first, list):
        return [merge_values(*pair) for pair in zip(first, second, strict=True)]
    # A boolean describes the accumulator, and is the same in both.
    return first if isinstance(first, bool) else first + second


def merge_all(parts: Iterable[Mergeable | None]) -> Mergeable | None:
    """Merge all `parts` with `merge_values`. Return None if there are none."""
    merged: Mergeable | None = reduce(merge_values, parts, None)
    return merged
