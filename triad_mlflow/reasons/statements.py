"""A model's features grouped into factors, with every statement that a reason can make."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from triad_mlflow.core.arrays import Ints, compute_offsets
from triad_mlflow.core.histogram import Histogram
from triad_mlflow.core.ranking import (
    DEROGATORY,
    INSUFFICIENT_MISSING,
    NO_SIDE,
    SIDE_COUNT,
    STATEMENTS_PER_FEATURE,
    StatementIndex,
)
from triad_mlflow.data.decoding import ValueDecoder
from triad_mlflow.data.schema import Schema
from triad_mlflow.reasons.codebook import CodeBook, Wording
from triad_mlflow.reasons.wording import SIDE_NAMES, SUBTYPES, ReasonStatistics, select_wording

# By subtype. This wording is for review, never for notices.
_DEFAULT_TEXTS = (
    "{} weighs against {}, and the training data supports that",
    "{} weighs against {}, but on thin or uncertain evidence",
    "{} weighs against {}, but refits of the model disagree on that",
    "{} is missing, which weighs against {}",
)


class Statement(NamedTuple):
    """The fields of a `ReasonCode` that do not depend on the row."""

    feature: str | int
    group: str
    subtype: str
    text: str | None
    code: str | None
    side: str | None
    member: str | int
    needs_review: bool


class StatementCatalog:
    """All statements, in the order in which `core.ranking` numbers them.

    Each array that is indexed by statement has a last entry for -1, an unused slot.

    Args:
        schema: The explained features.
        codebook: The factors and their wording. Without one, each feature is a factor.
        histograms: Each feature's training histogram.
        statistics: None for format 1, in which statements may repeat and none is "unstable".
        subject: Whom the default texts are about, such as "the applicant".
        review_statistics: For format 1. A text that they contradict is flagged for review.
    """

    def __init__(
        self,
        schema: Schema,
        codebook: CodeBook | None,
        histograms: Sequence[Histogram],
        statistics: ReasonStatistics | None,
        subject: str,
        review_statistics: ReasonStatistics | None = None,
    ) -> None:
        groups = (
            codebook.get_members(schema.names)
            if codebook
            else {name: [j] for j, name in enumerate(schema.names)}
        )
        self.schema = schema
        self.factor_names = list(groups)
        self._codebook = codebook
        self._statistics = statistics
        self._review_statistics = None if statistics else review_statistics
        self._subject = subject
        self._labels = dict(zip(schema.names, schema.labels, strict=True))
        self._factor_by_feature = {
            j: factor for factor, group in enumerate(groups.values()) for j in group
        }

        codes = sorted(self._find_worded_codes(groups, histograms), key=lambda code: code[0])
        keys = [
            (j, *divmod(slot, SIDE_COUNT))
            for j in range(len(histograms))
            for slot in range(STATEMENTS_PER_FEATURE)
        ]
        self.statements = [self._create_statement(*key, None) for key in keys]
        for j, _, wording in codes:
            keys.append((j, INSUFFICIENT_MISSING, NO_SIDE))
            self.statements.append(self._create_statement(*keys[-1], wording))
        self.features, self.subtypes, self.sides = np.array([*keys, (-1, -1, -1)], np.int64).T
        self.factors: Ints = np.array(
            [self._factor_by_feature.get(j, -1) for j in self.features.tolist()]
        )
        self.needs_review = np.array(
            [*(statement.needs_review for statement in self.statements), False]
        )
        self.index = StatementIndex(
            members=np.concatenate(list(groups.values())).astype(np.int64),
            member_offsets=compute_offsets(list(map(len, groups.values()))),
            is_always_cited=np.array(
                [bool(codebook and codebook.factors[name].always_cite) for name in groups]
            ),
            is_numeric=np.array([column.levels is None for column in schema.columns]),
            missing_codes=np.array([value for _, value, _ in codes], np.float64),
            code_offsets=np.searchsorted([j for j, _, _ in codes], np.arange(len(histograms) + 1)),
            wording_ids=np.column_stack([self._assign_ids("code"), self._assign_ids("text")]),
            uses_unstable=statistics is not None,
        )

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        """The statements as dictionaries, with every name as text."""
        return [
            statement._asdict()
            | {"feature": str(statement.feature), "member": str(statement.member)}
            for statement in self.statements
        ]

    @cached_property
    def arrow_columns(self) -> dict[str, Any]:
        """The `records` as one Arrow array per field."""
        return {
            name: pa.array(
                [record[name] for record in self.records],
                pa.bool_() if name == "needs_review" else pa.string(),
            )
            for name in Statement._fields
        }

    @cached_property
    def value_decoder(self) -> ValueDecoder:
        """The decoder of the cited values."""
        return ValueDecoder(self.schema)

    def _create_statement(
        self, feature: int, subtype: int, side: int, wording: Wording | None
    ) -> Statement:
        name = self.factor_names[self._factor_by_feature[feature]]
        column = self.schema.columns[feature]
        text: str | None = _DEFAULT_TEXTS[subtype].format(name, self._subject)
        code = None
        is_contradicted = False
        if self._codebook:
            factor = self._codebook.factors[name]
            if not wording:
                is_numeric = column.levels is None
                sides = (
                    self._statistics.get_sides(feature) if self._statistics and is_numeric else None
                )
                wording = select_wording(factor, subtype, side, sides)
                if self._review_statistics and is_numeric:
                    sides = self._review_statistics.get_sides(feature)
                    is_contradicted = wording != select_wording(factor, subtype, side, sides)
            text = wording.text if wording else None
            code = (wording.code if wording else None) or factor.code
        return Statement(
            feature=self._labels.get(name, name),
            group="A" if subtype == DEROGATORY else "B",
            subtype=SUBTYPES[subtype],
            text=text,
            code=code,
            side=SIDE_NAMES.get(side),
            member=column.label,
            needs_review=text is None or is_contradicted,
        )

    def _assign_ids(self, field: str) -> Ints:
        """Return an id per statement that is equal where `field` is, or -1 if it may repeat."""
        values = [
            getattr(statement, field) if self._statistics else None for statement in self.statements
        ]
        ids = {value: index for index, value in enumerate(values)} | {None: -1}
        return np.array([ids[value] for value in values], np.int64)

    def _find_worded_codes(
        self, groups: dict[str, list[int]], histograms: Sequence[Histogram]
    ) -> Iterator[tuple[int, float, Wording]]:
        """Yield the feature, the encoded value and the wording of each worded missing code."""
        for name, factor in self._codebook.factors.items() if self._codebook else ():
            for code, wording in factor.missing_codes.items():
                values = {
                    j: self.schema.columns[j].encode_text(code)
                    for j in groups[name]
                    if len(histograms[j].codes)
                }
                declared = [
                    (j, value, wording)
                    for j, value in values.items()
                    if value in histograms[j].codes
                ]
                if not declared:
                    raise ValueError(
                        f"The code book has wording for the missing code {code!r} of {name!r}, but "
                        "none of that factor's features declares it. Add it to missing_codes, or "
                        "remove the wording."
                    )
                yield from declared
