"""Everything that is computed once and stored, and that explaining a row needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from triad_mlflow.core.arrays import Bools, Floats
from triad_mlflow.core.engines import Engine, RowwiseEngine, TableEngine, TableSource
from triad_mlflow.core.histogram import Histogram
from triad_mlflow.core.overlap import TrainingFilter
from triad_mlflow.core.settings import Constants, Settings
from triad_mlflow.core.shrinkage import FlipModel, Shrinkage
from triad_mlflow.core.sparse_regions import SparseRegion, SparseRegionMatcher
from triad_mlflow.core.support import Support
from triad_mlflow.core.terms import Term
from triad_mlflow.data.columns import Column
from triad_mlflow.models.contracts import Model
from triad_mlflow.models.sides import SideFinder
from triad_mlflow.reasons.codebook import CodeBook
from triad_mlflow.reasons.policy import PointScale, ReasonPolicy
from triad_mlflow.reasons.ranking import Ranker
from triad_mlflow.reasons.statements import StatementCatalog
from triad_mlflow.reasons.wording import ReasonStatistics, validate_wording

ReferenceKind = Literal["verified", "stand-in"]


@dataclass(frozen=True)
class OutputStatistics:
    """The distribution of the model's output on its training rows."""

    decile_cuts: list[float]
    decile_counts: list[float]
    mean: float
    adverse_rate: float | None
    performance: float | None  # The AUC, or the RMSE of a regression. None without labels.
    event_count: int | None  # The number of training rows in a classifier's rarer class.


@dataclass(frozen=True)
class TrainingProfile:
    """Aggregates of the training population. A field is None if it could not be measured."""

    row_count: int
    data_digest: str | None
    score_sd: float
    mass: Floats | None  # The mean |I|, |D| and |M|, of shape (3, features).
    baselines: dict[str, Floats]  # Mean contributions, of shape (1 + replicas, features).
    overlap_filter: TrainingFilter | None = None
    # The rows from which the digest, the filter and all counts were computed.
    reference_kind: ReferenceKind | None = None
    reference_row_count: int | None = None
    # With a cutoff: the mean variance of a row's score across refits, overall and near the cutoff.
    score_variance: float | None = None
    cutoff_variance: float | None = None
    reason_statistics: dict[str, ReasonStatistics] | None = None  # By orientation. Not in format 1.
    has_synthetic_reasons: bool = False  # They are of rows that were sampled from the histograms.
    outputs: OutputStatistics | None = None
    channel_means: Floats | None = None  # The mean I, D and M, of shape (3, features).
    # If sample weights undo a sampling by outcome, the two fields above are weighted, and these are
    # each feature's weighted counts: of missing values, and then of its deciles or categories.
    weighted_counts: Sequence[Floats] | None = None
    review_statistics: ReasonStatistics | None = None  # See `StatementCatalog`. It is not stored.


@dataclass(frozen=True)
class ModelStatistics:
    """The settings and statistics from which an engine is created."""

    settings: Settings
    constants: Constants
    intercept: float
    histograms: Sequence[Histogram]
    tau2: Floats
    mean_v: Floats
    terms: Sequence[Term] | None  # None if the replicas are evaluated for each row.
    sparse_regions: Sequence[SparseRegion] | None = None  # None if there was no search for them.

    def create_engine(self, model: Model) -> Engine:
        """Return the engine that suits the model's source of contributions."""
        settings = self.settings
        constants = self.constants if settings.is_calibrated else self.constants.to_plain()
        is_local = settings.is_calibrated or self.terms is None
        common = (
            self.intercept,
            Shrinkage(self.tau2, self.mean_v, model.replicas.count, constants),
            Support(self.histograms, constants, settings.lam, is_local),
            SparseRegionMatcher(self.sparse_regions or (), constants.combination_support),
            settings,
        )
        if isinstance(model.contributions, TableSource):
            return TableEngine(*common, model.contributions, self.terms or ())
        variance_scale = model.replicas.get_variance_scale(settings.is_calibrated)
        return RowwiseEngine(*common, model.contributions, variance_scale)


@dataclass(frozen=True)
class ExplainerState:
    """The immutable state of a `TriadExplainer`, which is also what a saved model holds."""

    model: Model
    statistics: ModelStatistics
    engine: Engine
    profile: TrainingProfile
    policy: ReasonPolicy | None
    # Once saved: the manifest's digest, the library versions, and the source of a wrapped model.
    provenance: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.provenance["reference"] = self.profile.reference_kind

    @property
    def is_approximate(self) -> bool:
        """Whether the mode is "shap"."""
        return self.model.mode == "shap"

    @property
    def cutoff(self) -> float | None:
        """The policy's cutoff, if any."""
        return self.policy.cutoff if self.policy else None

    @property
    def codebook(self) -> CodeBook | None:
        """The policy's code book, if any."""
        return self.policy.parsed_codebook if self.policy else None

    @property
    def features(self) -> list[tuple[Column, Histogram]]:
        """Each explained feature with its training histogram."""
        return list(zip(self.model.schema.columns, self.statistics.histograms, strict=True))

    @property
    def input_features(self) -> list[tuple[Column, Histogram]]:
        """The `features` that a caller sends."""
        return self.features[: len(self.model.inputs.columns)]

    @cached_property
    def term_names(self) -> list[str | int]:
        """The name of each term in exact mode, and otherwise of each feature."""
        labels = self.model.schema.labels
        if self.statistics.terms is None:
            return labels
        groups = ([labels[j] for j in term.features] for term in self.statistics.terms)
        return [group[0] if len(group) == 1 else " & ".join(map(str, group)) for group in groups]

    @property
    def mean_score(self) -> float:
        """The mean training score. XGBoost's intercept differs, as it weights rows by hessians."""
        return self.engine.intercept + math.fsum(self.profile.baselines["population"][0])

    @property
    def min_shortfall(self) -> float:
        """The default of `ReasonPolicy.theta_abs`."""
        unit = self.profile.score_sd if self.model.target.link == "identity" else 1.0
        return self.statistics.constants.min_shortfall * unit

    @cached_property
    def flip_model(self) -> FlipModel | None:
        """The model behind `flip_chance`, or None without a cutoff."""
        if self.cutoff is None:
            return None
        transform = self.model.output_transform
        profile = self.profile
        search_range = abs(self.engine.intercept) + 10 * profile.score_sd
        # Without training rows to measure it on, the terms are assumed to vary independently.
        variance = profile.score_variance or float(self.statistics.mean_v.sum())
        return FlipModel(
            mean_score=self.mean_score,
            replica_means=np.array(list(map(math.fsum, profile.baselines["population"][1:]))),
            threshold=transform.invert_output(
                self.cutoff, np.full((transform.member_count, 1), search_range)
            ),
            reliability=max(0.0, 1 - variance / profile.score_sd**2) if profile.score_sd else 0.0,
            variance_scale=self.model.replicas.variance_scale,
            prior_variance=profile.cutoff_variance or variance,
            constants=self.statistics.constants,
        )

    @cached_property
    def ranker(self) -> Ranker | None:
        """The ranker of the stored policy, if any."""
        if not self.policy:
            return None
        self.model.target.require_pos_label()
        return self.create_ranker(self.policy)

    @cached_property
    def side_finder(self) -> SideFinder:
        """Determines whether a cited value is too high or too low."""
        return SideFinder(
            self.model, self.engine, self.statistics.histograms, self.profile.score_sd
        )

    @cached_property
    def point_scale(self) -> PointScale | None:
        """The conversion to points, if the policy has a scale."""
        if not self.policy or not self.policy.points:
            return None
        return PointScale(self.policy.points, self.policy.adverse_sign, self.model.output_transform)

    def create_ranker(self, policy: ReasonPolicy) -> Ranker:
        """Return a ranker for `policy`, without validating its wording."""
        profile = self.profile
        policy.validate_link(self.model.output_transform.output_link)
        if policy.baseline == "near_cutoff":
            self._validate_near_cutoff(policy)
        reasons = (
            profile.reason_statistics[policy.orientation] if profile.reason_statistics else None
        )
        subject = "this row" if reasons and not self.model.target.classes else "the applicant"
        catalog = StatementCatalog(
            self.model.schema,
            policy.parsed_codebook,
            self.statistics.histograms,
            reasons,
            subject,
            profile.review_statistics,
        )
        theta_abs = self.min_shortfall if policy.theta_abs is None else policy.theta_abs
        return Ranker(
            policy, catalog, profile.baselines[policy.baseline], theta_abs, profile.score_sd
        )

    def create_validated_ranker(self, policy: ReasonPolicy) -> Ranker:
        """Return a ranker for a new `policy`, whose code book must suit what the model cites."""
        self.model.target.require_pos_label()
        ranker = self.ranker if policy is self.policy else self.create_ranker(policy)
        assert ranker is not None
        if policy.parsed_codebook and self.profile.reason_statistics:
            reasons = self.profile.reason_statistics[policy.orientation]
            validate_wording(
                policy.parsed_codebook, self.model.schema, self.statistics.histograms, reasons
            )
        return ranker

    def is_positive(self, probability: Floats) -> Bools:
        """Return whether a classifier serves its positive label for each probability."""
        return probability > 0.5 if self.cutoff is None else probability >= self.cutoff

    def to_prediction(self, output: Floats) -> Any:
        """Return a classifier's labels, as in the training target, or a regression's values."""
        classes = self.model.target.classes
        if classes is None:
            return output
        has_text = any(isinstance(label, str) for label in classes)
        return np.array(classes, object if has_text else None)[
            self.is_positive(output).astype(np.intp)
        ]

    def _validate_near_cutoff(self, policy: ReasonPolicy) -> None:
        stored = self.policy
        if not stored or (stored.orientation, stored.cutoff) != (policy.orientation, policy.cutoff):
            raise ValueError(
                "The near_cutoff baseline is computed from the training rows, for the stored "
                "cutoff and orientation. Build the explainer with this ReasonPolicy."
            )
        if "near_cutoff" not in self.profile.baselines:
            raise ValueError(
                "The near_cutoff baseline needs training rows that pass the cutoff, and there are "
                "none. Pass X_ref, and check the cutoff and the orientation."
            )
