"""Which of a factor's sentences is true of a reason, and which sentences a code book needs."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import yaml

from triad_mlflow.core.arrays import Floats, Ints
from triad_mlflow.core.histogram import Histogram
from triad_mlflow.core.ranking import (
    DEROGATORY,
    HIGH,
    INSUFFICIENT_MISSING,
    LOW,
    NO_SIDE,
    SIDE_COUNT,
)
from triad_mlflow.data.columns import Column
from triad_mlflow.data.schema import Schema
from triad_mlflow.reasons.codebook import CodeBook, Factor, Wording

# In the order of the constants in `core.ranking`.
SUBTYPES = ("derogatory", "insufficient_density", "unstable", "insufficient_missing")
SIDE_NAMES = {LOW: "low", HIGH: "high"}
MISSING_SIDE = SIDE_COUNT  # The column of `ReasonStatistics` that counts missing values.
_MAX_LISTED_PROBLEMS = 8
_STARTER_HEADER = """\
# Write the approved wording between the quotes; a book with an empty one is refused. Each comment
# says how often {rows} got that reason, and about which values.
# To group features, list them under one factor. Any wording may be {{code: ..., text: ...}}.
#   high, low             lower, or higher, values would reduce this applicant's risk
#   either                true of any value, also one without a side or missing; it may stand alone
#   insufficient_missing  the value is missing
#   missing_codes: {{-9: ...}}  the value is this declared missing code
#   insufficient_density  the effect rests on sparse data; it must be true from both sides
#   unstable              the effect varies between refits; it must be true from both sides
#   always_cite: true     cite the factor whenever it is adverse, beyond the usual number
version: '1'
factors:
"""


@dataclass(frozen=True)
class ReasonStatistics:
    """How often the training rows cited each feature: without a side, low, high and missing.

    Each array has shape (features, 4).
    """

    counts: Ints
    # The range of the cited values, as the round values of their histogram bins.
    min_values: Floats
    max_values: Floats

    def get_sides(self, feature: int) -> list[int]:
        """Return those of LOW and HIGH from which a feature was cited, the more frequent first."""
        counts = self.counts[feature]
        return sorted((side for side in SIDE_NAMES if counts[side]), key=lambda side: -counts[side])

    def describe_count(self, feature: int, side: int) -> str:
        """Return a phrase such as "1,204 times as high (3 to 12)"."""
        count = int(self.counts[feature, side])
        times = "once" if count == 1 else f"{count:,} times"
        if side not in SIDE_NAMES:
            return f"{times} as missing" if side == MISSING_SIDE else times
        ends = [
            f"{values[feature, side] + 0:,.12g}" for values in (self.min_values, self.max_values)
        ]
        return f"{times} as {SIDE_NAMES[side]} ({' to '.join(dict.fromkeys(ends))})"

    def merge_with(self, other: "ReasonStatistics") -> "ReasonStatistics":
        """Combine the statistics of the same rows under two code books."""
        return ReasonStatistics(
            np.maximum(self.counts, other.counts),
            np.fmin(self.min_values, other.min_values),
            np.fmax(self.max_values, other.max_values),
        )


def select_wording(
    factor: Factor, subtype: int, side: int, cited_sides: Sequence[int] | None
) -> Wording | None:
    """Return the sentence for a reason, or None if no sentence is known to be true.

    `cited_sides` is the result of `ReasonStatistics.get_sides`. It is None for a category, and for
    a model that was saved without statistics, whose `text` is used as it was approved.
    """
    subtype_wording: Wording | None = getattr(factor, SUBTYPES[subtype])
    if subtype != DEROGATORY and subtype_wording:
        return subtype_wording
    # The members of a group may have opposite directions, so its sides hold only as measured.
    is_side_known = not factor.is_group or cited_sides is None or side in cited_sides
    if is_side_known and (side_wording := factor.sides.get(SIDE_NAMES.get(side, ""))):
        return side_wording
    # These do not name a side, so they are true only if the feature is cited from just one.
    if cited_sides is None or (list(cited_sides) == [side] and not factor.sides):
        if subtype == DEROGATORY and factor.derogatory:
            return factor.derogatory
        if factor.text:
            return Wording(text=factor.text)
    return factor.either


def validate_wording(
    codebook: CodeBook,
    schema: Schema,
    histograms: Sequence[Histogram],
    statistics: ReasonStatistics,
) -> None:
    """Reject wording that would be false or usually absent, and warn if it is rarely absent."""
    ambiguous = []
    usually_unworded: list[str] = []
    rarely_unworded: list[str] = []
    for name, members in codebook.get_members(schema.names).items():
        factor = codebook.factors[name]
        for j in members:
            column = schema.columns[j]
            subject = repr(name) if column.name == name else f"{name!r}, through {column.name!r},"
            sides = statistics.get_sides(j) if column.levels is None else None
            if (
                sides
                and len(sides) > 1
                and (factor.derogatory or not (factor.sides or factor.either))
            ):
                counts = " and ".join(statistics.describe_count(j, side) for side in sides)
                ambiguous.append(f"{subject} is cited {counts}")
                continue
            for side in _find_unworded_sides(factor, sides, column, histograms[j]):
                if statistics.counts[j, side]:
                    problems = (
                        usually_unworded
                        if side == (sides[0] if sides else NO_SIDE)
                        else rarely_unworded
                    )
                    suffix = " without a side" if side == NO_SIDE and sides is not None else ""
                    problems.append(
                        f"{subject} is cited {statistics.describe_count(j, side)}{suffix}"
                    )
    if ambiguous:
        raise ValueError(
            "The code book has one `text` for factors that are cited from both sides, so some "
            f"notices would be false:{_format_problems(ambiguous)}\nFor each, word both sides with "
            "`high` and `low`; or replace `text` and `derogatory` with `either`, in words that are "
            "true from both; or constrain the model (`train --increasing` or `--decreasing`)."
        )
    if usually_unworded:
        raise ValueError(
            "The code book has no wording for the usual reasons of some factors:"
            f"{_format_problems(usually_unworded)}\nWord that side, or add `either`. A category "
            "takes `text` or `either`."
        )
    if rarely_unworded:
        warnings.warn(
            "Some reasons will have no text, and be flagged with needs_review:"
            f"{_format_problems(rarely_unworded)}\nWord those with `high`, `low` or "
            "`insufficient_missing`, or add `either`, which a number without a side needs.",
            stacklevel=4,
        )


def _find_unworded_sides(
    factor: Factor, cited_sides: Sequence[int] | None, column: Column, histogram: Histogram
) -> Iterator[int]:
    """Yield each side, including MISSING_SIDE, for which `factor` has no true sentence."""
    for side in (NO_SIDE, *SIDE_NAMES):
        if not select_wording(factor, DEROGATORY, side, cited_sides):
            yield side
    worded_codes = set(
        map(column.encode_text, factor.missing_codes if len(histogram.codes) else ())
    )
    observed_codes = set(histogram.codes[histogram.code_counts > 0])
    needs_missing_wording = histogram.missing_count or not observed_codes <= worded_codes
    if needs_missing_wording and not select_wording(
        factor, INSUFFICIENT_MISSING, NO_SIDE, cited_sides
    ):
        yield MISSING_SIDE


def _format_problems(problems: list[str]) -> str:
    lines = problems[:_MAX_LISTED_PROBLEMS]
    if len(problems) > len(lines):
        lines.append(f"and {len(problems) - len(lines)} more; `triad-mlflow codebook` shows all")
    return "".join(f"\n  {line}" for line in lines)


def create_starter_codebook(
    schema: Schema, statistics: ReasonStatistics, is_synthetic: bool
) -> str:
    """Return YAML with an empty entry for each sentence that the model needs."""
    lines = []
    for j, column in enumerate(schema.columns):
        name = yaml.safe_dump(
            column.name, default_style='"', allow_unicode=True, width=2**30
        ).strip()
        lines += [f"  {name}:", f"    features: [{name}]", f"    code: R{j + 1:02}"]
        lines += [
            f"    {key}: ''  # {comment}"
            for key, comment in _list_required_keys(j, column, statistics)
        ]
    rows = "synthetic rows drawn from the training counts" if is_synthetic else "the training rows"
    return _STARTER_HEADER.format(rows=rows) + "\n".join(lines) + "\n"


def _list_required_keys(
    feature: int, column: Column, statistics: ReasonStatistics
) -> Iterator[tuple[str, str]]:
    """Yield each key that a feature's factor needs, with a comment on how often it is used."""
    without_side = statistics.describe_count(feature, NO_SIDE)
    if column.levels is not None:
        yield "text", f"a category, cited {without_side}"
    else:
        sides = statistics.get_sides(feature)
        for side in sides:
            yield SIDE_NAMES[side], f"cited {statistics.describe_count(feature, side)}"
        if statistics.counts[feature, NO_SIDE]:
            yield "either", f"cited {without_side} where neither direction clearly helps"
        elif not sides:
            yield "either", "never cited for a value"
    if statistics.counts[feature, MISSING_SIDE]:
        yield "insufficient_missing", f"cited {statistics.describe_count(feature, MISSING_SIDE)}"
