"""Reduce outputs to small JSON values that do not depend on wording, time or run ids."""

import math
import re
from dataclasses import asdict, is_dataclass

import numpy as np
import pandas as pd

MAX_LISTED_VALUES = 12
MIN_PROSE_WORDS = 4
VOLATILE_KEYS = {"time", "url", "versions", "created", "evaluated_at", "triad.evaluated_at"}
VOLATILE_PATTERN = re.compile(r"\b(m-)?[0-9a-f]{32}\b|\b\d{13}\b|/\S*/(?=format_\d)|/tmp/\S+")


def take_snapshot(value):
    """Return a JSON value in which prose is masked and long lists are summarized."""
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("list")
    elif isinstance(value, pd.Series | np.ndarray | np.generic):
        value = value.tolist()
    elif is_dataclass(value):
        value = asdict(value)

    if isinstance(value, dict):
        return {
            str(key): take_snapshot(item) for key, item in value.items() if key not in VOLATILE_KEYS
        }
    if isinstance(value, list | tuple):
        items = [take_snapshot(item) for item in value]
        return items if len(items) <= MAX_LISTED_VALUES else _summarize_items(items)
    if isinstance(value, float):
        return float(f"{value:.10g}") if math.isfinite(value) else str(value)
    if value is None or isinstance(value, bool | int):
        return value
    text = VOLATILE_PATTERN.sub("*", str(value))
    return "<text>" if len(text.split()) >= MIN_PROSE_WORDS else text


def _summarize_items(items):
    """Return a position-weighted sum for each path of numbers, and for each distinct other leaf."""
    sums = {}
    for index, item in enumerate(items):
        weight = 1 + math.sin(index) / 2
        for path, leaf in _iter_leaves(item, ""):
            is_number = isinstance(leaf, int | float) and not isinstance(leaf, bool)
            key = path if is_number else f"{path}={leaf}"
            sums[key] = sums.get(key, 0.0) + weight * (leaf if is_number else 1)
    return {"length": len(items)} | {key: float(f"{total:.9g}") for key, total in sums.items()}


def _iter_leaves(value, path):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _iter_leaves(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _iter_leaves(item, f"{path}[]")
    else:
        yield path, value


def find_differences(actual, expected, path=""):
    """Yield a description of each difference between two snapshots."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in sorted(expected.keys() | actual.keys()):
            yield from find_differences(
                actual.get(key, "<no key>"), expected.get(key, "<no key>"), f"{path}/{key}"
            )
    elif isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            yield from find_differences(actual_item, expected_item, f"{path}/{index}")
    elif isinstance(expected, float) and isinstance(actual, float):
        if not math.isclose(actual, expected, rel_tol=1e-6, abs_tol=1e-8):
            yield f"{path}: expected {expected!r}, got {actual!r}"
    elif actual != expected:
        yield f"{path}: expected {expected!r}, got {actual!r}"
