"""The result of explaining a batch of rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Bools, Floats, Ints
from triad_mlflow.core.attribution import CAUSES, Attribution, find_causes_with_interactions
from triad_mlflow.core.engines import TableEngine, iter_row_chunks
from triad_mlflow.core.runtime import disable_gc
from triad_mlflow.data.frames import from_arrays
from triad_mlflow.data.rows import Rows
from triad_mlflow.explain.audit import create_combination_table
from triad_mlflow.explain.state import ExplainerState
from triad_mlflow.explain.waterfall import compute_waterfall
from triad_mlflow.reasons.policy import ReasonPolicy
from triad_mlflow.reasons.ranking import FindSides, Ranker
from triad_mlflow.reasons.table import ReasonCode, ReasonTable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RECONCILIATION_TOLERANCE = 1e-6


class TriadExplanation:
    """The channels of each row and feature, in `score_units`. `TriadExplainer.explain` creates it.

    Results are held in arrays. Frames and records are created when they are requested.

    Attributes:
        score: The library's own additive score, of shape (rows,).
        intercept: The part of the score that belongs to no feature.
    """

    def __init__(
        self, state: ExplainerState, rows: Rows, index: "pd.Index[Any] | None" = None
    ) -> None:
        self.state = state
        self.rows = rows
        self.index = pd.RangeIndex(len(rows)) if index is None else index
        self.intercept = state.engine.intercept
        self.scored = state.model.predictor.score_rows(rows)
        if self.scored.validate_lineage:
            self.scored.validate_lineage()
        self.x = self.scored.batch.x
        self.score = self.scored.score
        self.attribution = state.engine.compute_attribution(self.scored.batch)
        self._validate_reconciliation()

    def __len__(self) -> int:
        return len(self.score)

    def __repr__(self) -> str:
        kind = "approximate" if self.approximate else "exact"
        return f"TriadExplanation({len(self)} rows, {len(self.x)} features, {kind})"

    @property
    def approximate(self) -> bool:
        """Whether the mode is "shap"."""
        return self.state.is_approximate

    @property
    def mode(self) -> str:
        """The mode in use: "exact" or "shap"."""
        return self.state.model.mode

    @property
    def score_units(self) -> str:
        """The units of the score and the channels, such as "log-odds before calibration"."""
        return self.state.model.output_transform.units

    @cached_property
    def output(self) -> Floats:
        """The served probability or value, of shape (rows,)."""
        return self.state.model.output_transform.compute_output(self.scored.scores)

    @property
    def points(self) -> Floats | None:
        """The output in points, of shape (rows,), or None if the policy has no scale."""
        scale = self.state.point_scale
        return scale.convert_rows(self.score, self.output) if scale else None

    @property
    def contributions(self) -> pd.DataFrame:
        """I + D + M, of shape (rows, features), with the input's index."""
        return pd.DataFrame(
            self.attribution.f.T, self.index, self.state.model.schema.labels, copy=True
        )

    @cached_property
    def channels(self) -> pd.DataFrame:
        """Per input row and feature: `instance`, `feature`, `I`, `D`, `M`, `w`, `oov`, `cause`."""
        return self._to_long_frame(
            self.attribution, self.causes, "feature", self.state.model.schema.labels
        )

    @cached_property
    def term_channels(self) -> pd.DataFrame | None:
        """The `channels` per `term`, before pair terms are divided. None in approximate mode."""
        engine = self.state.engine
        if not isinstance(engine, TableEngine):
            return None
        by_term = engine.compute_term_attribution(self.x)
        features = [j for term in engine.terms for j in term.features]
        if len(set(features)) == len(features) == len(engine.terms):
            # A pipeline's terms only approximate its contributions.
            by_term = replace(by_term, f=self.attribution.f[features])
        return self._to_long_frame(by_term, by_term.find_causes(), "term", self.state.term_names)

    @cached_property
    def combinations(self) -> pd.DataFrame:
        """Each `instance`'s pairs of values, of `feature` and `other`, that are rare in training.

        Training had `rows` such rows, where independent features would have given `expected`.
        """
        row_indices, regions = self.region_matches[np.lexsort(self.region_matches.T[::-1])].T
        table = create_combination_table(self.state)[["feature", "other", "rows", "expected"]]
        matches = table.take(regions).reset_index(drop=True)
        matches.insert(0, "instance", row_indices)
        return matches

    @property
    def region_matches(self) -> Ints:
        """Pairs of a row index and the index of a sparse region that contains the row."""
        assert self.attribution.region_matches is not None
        return self.attribution.region_matches

    @property
    def n_combinations(self) -> Ints:
        """The number of sparse regions that contain each row."""
        return np.bincount(self.region_matches[:, 0], minlength=len(self))

    @cached_property
    def causes(self) -> Ints:
        """The cause of each D as an index into `CAUSES`, of shape (features, rows)."""
        engine = self.state.engine
        if not isinstance(engine, TableEngine):
            return self.attribution.find_causes()
        return find_causes_with_interactions(
            self.attribution, self.x, engine.terms, engine.compute_term_attribution
        )

    @cached_property
    def flip_chance(self) -> Floats | None:
        """The probability that retraining on another sample reverses each row's decision.

        It has shape (rows,), and is None without a cutoff.
        """
        return self._compute_flip_chance(slice(None))

    @cached_property
    def adverse_flip_chance(self) -> Floats | None:
        """The `flip_chance` of the adverse rows alone, which is faster."""
        return self._compute_flip_chance(self.decisions["adverse"]) if self.decisions else None

    @cached_property
    def decisions(self) -> dict[str, Bools]:
        """Masks of the rows under the stored cutoff, or an empty dictionary without one.

        `guess_decided` rows are `adverse`, but would pass without D. `no_adverse_factor` rows are
        adverse although no factor is worse than the baseline, so they have no reason.
        """
        policy = self.state.policy
        if policy is None or policy.cutoff is None:
            return {}
        is_adverse = policy.is_adverse(self.output)
        scores_without_d = self.scored.scores - self.attribution.totals[1]
        output_without_d = self.state.model.output_transform.compute_output(scores_without_d)
        return {
            "adverse": is_adverse,
            "guess_decided": is_adverse & ~policy.is_adverse(output_without_d),
            "no_adverse_factor": is_adverse & (self._stored_reasons.statement_ids[:, 0] < 0),
        }

    @property
    def find_sides(self) -> FindSides:
        """The function that gives the side of a value in these rows."""
        return partial(
            self.state.side_finder.find_sides, self.rows, self.scored.batch, self.attribution.f
        )

    def epistemic_score(self) -> pd.DataFrame:
        """Summarize how much of each row's score is unsupported.

        Returns:
            One row per input, with `ES` = sum(|D| + |M|), `ES_signed` = sum(D + M), and the
            knowledge ratio `KR` = sum|I| / (sum|I| + ES), which is NaN if nothing contributes.
        """
        return pd.DataFrame(self._get_epistemic_columns(), self.index)

    def reasons(
        self, orientation: str | None = None, *, stability: bool = False, **overrides: Any
    ) -> list[list[ReasonCode]]:
        """Select the adverse-action reasons.

        Args:
            orientation: As in `ReasonPolicy`. It is required if no policy is stored.
            stability: Whether to compute the fraction of the replicas that cite each reason.
            **overrides: Fields that replace those of the stored `ReasonPolicy`.

        Returns:
            A list per row, with the most adverse reason first.

        Raises:
            ValueError: There is no orientation, or the overrides do not suit the model.
        """
        overrides |= {} if orientation is None else {"orientation": orientation}
        return self.get_reason_table(stability=stability, **overrides).to_reason_codes()

    def get_reason_table(self, *, stability: bool = False, **overrides: Any) -> ReasonTable:
        """Return the `reasons` as arrays."""
        ranker = self._get_ranker(overrides)
        table = self._rank_reasons(ranker) if overrides else self._stored_reasons
        if not stability:
            return table
        fractions = np.full(table.statement_ids.shape, np.nan)
        row_indices = np.flatnonzero(table.statement_ids[:, 0] >= 0)
        batch = self.scored.batch.take(row_indices)
        for chunk in iter_row_chunks(*batch.x.shape):
            replica_f = self.state.engine.compute_replica_contributions(batch.take(chunk))
            indices = row_indices[chunk]
            fractions[indices] = ranker.compute_stability(
                table, self.attribution, indices, replica_f, self.find_sides
            )
        return replace(table, stability=fractions)

    def get_row_columns(self) -> dict[str, Any]:
        """Return the per-row arrays that every output format has, in their served order."""
        state = self.state
        row_count = len(self)
        has_custom_units = not state.model.output_transform.is_canonical
        columns = {
            "prediction": state.to_prediction(self.output),
            "probability": self.output if state.model.target.classes else None,
            "points": self.points,
            "score": self.score,
            "intercept": np.full(row_count, self.intercept),
            **dict(zip("IDM", self.attribution.totals, strict=True)),
            **self._get_epistemic_columns(),
            "score_units": np.full(row_count, self.score_units, object)
            if has_custom_units
            else None,
            "n_oov": self.attribution.is_oov.sum(axis=0),
            "n_combinations": self.n_combinations,
            "approximate": np.full(row_count, self.approximate),
            **self.decisions,
            "flip_chance": self.flip_chance,
            "needs_review": self._stored_reasons.needs_review if state.codebook else None,
        }
        return {name: values for name, values in columns.items() if values is not None}

    def to_frame(self, *, channels: bool = False, stability: bool = False) -> pd.DataFrame:
        """Return the result as it is served.

        Args:
            channels: Whether to add a column with each feature's channels.
            stability: Whether to add `stability` to each reason.

        Returns:
            One row per input, with its prediction, channel totals, decision and `reasons`.
        """
        columns = self._get_served_columns(channels, stability)
        for name in ("prediction", "score_units"):
            if name in columns and columns[name].dtype == object:
                columns[name] = pd.Index(columns[name]).values  # In pandas' own dtype for text.
        return from_arrays(
            list(columns.values()), _get_column_index(tuple(columns)), self.index.view()
        )

    @disable_gc()
    def to_records(
        self, *, channels: bool = False, stability: bool = False
    ) -> list[dict[str, Any]]:
        """Return the rows of `to_frame` as plain Python values.

        Args:
            channels: Whether to add each feature's channels.
            stability: Whether to add `stability` to each reason.

        Returns:
            One dictionary per input, ready for JSON.
        """
        columns = self._get_served_columns(channels, stability)
        rows = zip(*(values.tolist() for values in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def get_waterfall(
        self,
        row: int,
        max_features: int = 10,
        channel: str | None = None,
        show_values: bool = False,
    ) -> dict[str, Any]:
        """Return the data that `plot_waterfall` draws."""
        return compute_waterfall(
            self.state, self.scored, self.attribution, row, max_features, channel, show_values
        )

    def plot_waterfall(
        self,
        i: int,
        max_features: int = 10,
        ax: "Axes | None" = None,
        *,
        show_values: bool = True,
        title: str | None = None,
        channel: str | None = None,
    ) -> "Axes":
        """Draw one row's path from the intercept to its score. It needs no display.

        Args:
            i: The row's position.
            max_features: The number of features that get their own bar.
            ax: The Matplotlib axes to draw on. By default, those of a new figure.
            show_values: Whether to label each bar with the row's value.
            title: The title. By default, the row's position.
            channel: "I", "D" or "M", to give half of the bars to the features with most of it.

        Returns:
            The axes.

        Raises:
            ValueError: `i`, `max_features` or `channel` is out of range.
        """
        from triad_mlflow.reporting.waterfall import draw_waterfall  # noqa: PLC0415  # Serving never plots.

        if not -len(self) <= i < len(self):
            raise ValueError(f"Row position {i} is outside the {len(self)} explained rows.")
        row = i % len(self)
        waterfall = self.get_waterfall(row, max_features, channel, show_values)
        return draw_waterfall(waterfall, title or f"Row {row}", ax)

    def _validate_reconciliation(self) -> None:
        total = self.attribution.f.sum(axis=0) + self.intercept
        tolerance = RECONCILIATION_TOLERANCE * np.maximum(1.0, np.abs(self.score))
        is_close = (
            np.abs(total - self.score) <= tolerance + self.state.model.predictor.rounding_error
        )
        if not is_close.all():
            row = int(is_close.argmin())
            raise RuntimeError(
                f"The channels do not reconcile: at row position {row} they add up to "
                f"{total[row]:.9g}, but the model's own score is {self.score[row]:.9g}. The "
                "explanation would be wrong, so none is given. Build the explainer again."
            )

    def _compute_flip_chance(self, row_selection: slice | Bools) -> Floats | None:
        state = self.state
        if state.flip_model is None or state.cutoff is None:
            return None
        totals = state.engine.compute_replica_totals(
            self.scored.batch, self.attribution, row_selection
        )
        is_above = self.output[row_selection] >= state.cutoff
        return state.flip_model.compute_flip_probability(
            self.score[row_selection], totals, is_above
        )

    def _get_ranker(self, overrides: dict[str, Any]) -> Ranker:
        if stored := self.state.ranker:
            if not overrides:
                return stored
            return self.state.create_validated_ranker(replace(stored.policy, **overrides))
        if "orientation" not in overrides:
            raise ValueError(
                "Reasons need an orientation, and it has no default. Pass "
                "orientation='lower_is_better' if the output is a risk, else 'higher_is_better'."
            )
        return self.state.create_validated_ranker(ReasonPolicy(**overrides))

    @cached_property
    def _stored_reasons(self) -> ReasonTable:
        return self._rank_reasons(self._get_ranker({}))

    def _rank_reasons(self, ranker: Ranker) -> ReasonTable:
        return ranker.rank_reasons(
            Rows(self.x, self.rows.unseen), self.attribution, self.output, self.find_sides
        )

    def _get_served_columns(self, channels: bool, stability: bool) -> dict[str, Any]:
        columns = self.get_row_columns()
        if np.isnan(columns["KR"]).any():  # JSON has no NaN.
            columns["KR"] = np.where(np.isnan(columns["KR"]), np.array(None), columns["KR"])
        if self.state.policy:
            reasons = self.get_reason_table(stability=stability).to_records()
            columns["reasons"] = np.fromiter(reasons, object, len(self))
        if channels:
            columns["channels"] = np.fromiter(self._to_channel_records(), object, len(self))
        return columns

    def _get_epistemic_columns(self) -> dict[str, Floats]:
        return {
            "ES": self.attribution.epistemic_score,
            "ES_signed": self.attribution.signed_epistemic_score,
            "KR": self.attribution.knowledge_ratio,
        }

    def _to_long_frame(
        self, attribution: Attribution, causes: Ints, key: str, names: Sequence[str | int]
    ) -> pd.DataFrame:
        columns = {
            "instance": np.repeat(np.arange(len(self)), len(names)),
            key: pd.Index(names).take(np.tile(np.arange(len(names)), len(self))),
            **{name: values.T.ravel() for name, values in _get_channel_arrays(attribution).items()},
            "cause": pd.Categorical.from_codes(causes.T.ravel(), pd.Index(CAUSES)),
        }
        return pd.DataFrame(columns, copy=False)

    @disable_gc()
    def _to_channel_records(self) -> list[list[dict[str, Any]]]:
        names = self.state.model.schema.names
        arrays = [
            *_get_channel_arrays(self.attribution).values(),
            np.array(CAUSES, object)[self.causes],
        ]
        return [
            [
                {"feature": name, "I": i, "D": d, "M": m, "w": w, "oov": oov, "cause": cause}
                for name, i, d, m, w, oov, cause in zip(names, *row, strict=True)
            ]
            for row in zip(*(array.T.tolist() for array in arrays), strict=True)
        ]


def _get_channel_arrays(attribution: Attribution) -> dict[str, Any]:
    return {**attribution.channels._asdict(), "w": attribution.w, "oov": attribution.is_oov}


@cache
def _get_column_index(names: tuple[str, ...]) -> "pd.Index[Any]":
    return pd.Index(names)
