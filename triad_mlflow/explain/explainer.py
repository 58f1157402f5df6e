"""The public entry point: a model that is ready to explain rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast, get_args

import pandas as pd

from triad_mlflow.core.arrays import Floats
from triad_mlflow.core.settings import PairSplit, Settings, TauMethod, Weights
from triad_mlflow.core.validation import validate_choice
from triad_mlflow.data.frames import as_frame
from triad_mlflow.data.yaml_config import ConfigSource
from triad_mlflow.explain.audit import create_bin_table, create_shrinkage_table
from triad_mlflow.explain.building import build_state
from triad_mlflow.explain.explanation import TriadExplanation
from triad_mlflow.explain.reason_statistics import ensure_reason_statistics
from triad_mlflow.explain.scorecard import create_scorecard
from triad_mlflow.explain.state import ExplainerState
from triad_mlflow.models.contracts import Mode
from triad_mlflow.models.training import Progress, TrainingSpec
from triad_mlflow.reasons.policy import ReasonPolicy
from triad_mlflow.reasons.wording import create_starter_codebook


class TriadExplainer:
    """Splits each feature's contribution into Information, Density and Missingness.

    The model is never refitted or changed, and no training row is kept.

    Args:
        model: The fitted model that is served: an estimator, a pipeline, a search, a calibrated
            classifier, or a `BaggedFit`.
        mode: "exact", or "shap" for approximate mode. By default, exact if the model is additive.
        X_ref: The untransformed training rows or a sample like them, of shape (rows, columns).
            Only a bare EBM and a `BaggedFit` can do without them.
        y_ref: Their labels, of shape (rows,), to refit replicas with the model's own parameters.
        sample_weight: The weights that the model was trained with, of shape (rows,).
        bag_boosters: Replicas that are already fitted, instead of refitting them from `y_ref`.
        weights: "calibrated", or "plain" for the basic support weight without local support.
        tau_method: How the signal variance is estimated: "mom", or "mle" in exact mode.
        pair_split: "aware" gives a pair term to its missing feature; "half" divides it equally.
        lam: The rate at which support decays outside the training range.
        missing_codes: Values that mean "missing", such as `{"months_since_default": [-9]}`.
        reasons: The reason policy, which is stored with the model.
        n_bags: The number of replicas to refit from `y_ref`. By default 8.
        seed: The seed of their resamples. By default 0.
        pos_label: The label whose probability the model gives. Reasons need it, unless the labels
            are 0 and 1 or booleans.
        missing_markers: Strings that mean a null in any column, such as "?".
        training_rows: The number of training rows, if `X_ref` is a proxy sample and the model does
            not record it.
        progress: A callback that receives the number of fitted replicas and their total.

    Raises:
        ValueError: The model cannot be explained, the reference data does not match its training
            data, or an argument is invalid.
    """

    def __init__(
        self,
        model: Any,
        *,
        mode: str | None = None,
        X_ref: Any = None,
        y_ref: Any = None,
        sample_weight: Any = None,
        bag_boosters: Sequence[Any] | None = None,
        weights: Weights = "calibrated",
        tau_method: TauMethod = "mom",
        pair_split: PairSplit = "aware",
        lam: float = 1.0,
        missing_codes: Mapping[Any, Any] | None = None,
        reasons: ReasonPolicy | None = None,
        n_bags: int | None = None,
        seed: int | None = None,
        pos_label: Any = None,
        missing_markers: Sequence[str] = (),
        training_rows: int | None = None,
        progress: Progress | None = None,
    ) -> None:
        from triad_mlflow.models.builder import build_model  # noqa: PLC0415  # Unused in serving.

        settings = Settings(weights, tau_method, pair_split, float(lam))
        if not isinstance(reasons, ReasonPolicy | None):
            raise ValueError(f"reasons must be a ReasonPolicy; got {reasons!r}.")
        if mode not in (None, "auto"):
            validate_choice("mode", mode, get_args(Mode))
        spec = TrainingSpec(
            X=X_ref,
            y=y_ref,
            sample_weight=sample_weight,
            replicas=bag_boosters,
            pos_label=pos_label,
            n_bags=n_bags,
            seed=seed,
            missing_markers=missing_markers,
            progress=progress,
            missing_codes=missing_codes or {},
            training_rows=training_rows,
            mode=None if mode == "auto" else cast(Mode | None, mode),
        )
        self.state = build_state(*build_model(model, spec), settings, reasons)

    @classmethod
    def from_state(cls, state: ExplainerState) -> "TriadExplainer":
        """Wrap a state that was already built or loaded."""
        explainer = cls.__new__(cls)
        explainer.state = state
        return explainer

    def __repr__(self) -> str:
        model = self.state.model
        kind = "approximate" if self.state.is_approximate else "exact"
        return (
            f"TriadExplainer({model.description}, {len(self.feature_names)} features, "
            f"{model.replicas.count} replicas, {kind})"
        )

    @property
    def mode(self) -> str:
        """The mode in use: "exact" or "shap"."""
        return self.state.model.mode

    @property
    def feature_names(self) -> list[str | int]:
        """The explained features: the input columns, and then any that a pipeline derives."""
        return list(self.state.model.schema.labels)

    @property
    def input_names(self) -> list[str | int]:
        """The columns to send."""
        return list(self.state.model.inputs.labels)

    @property
    def policy(self) -> ReasonPolicy | None:
        """The stored reason policy, if any."""
        return self.state.policy

    @property
    def provenance(self) -> dict[str, Any]:
        """`reference`, "verified" or "stand-in"; once saved, `digest`, `versions` and `source`."""
        return dict(self.state.provenance)

    @property
    def shrinkage(self) -> pd.DataFrame:
        """One row per term, with `tau2` and `mean_v`, and in exact mode `sigma2` and `k`."""
        return create_shrinkage_table(self.state)

    @property
    def bins(self) -> pd.DataFrame | None:
        """One row per bin, with its edges, `n`, `f`, `v` and `w`. None in approximate mode."""
        return create_bin_table(self.state)

    def with_codebook(self, codebook: ConfigSource | None) -> "TriadExplainer":
        """Return the same explainer with other factors and wording. It needs no training rows.

        Args:
            codebook: A YAML path, the same structure as a mapping, `{feature: text}`, or None.

        Returns:
            A new explainer.

        Raises:
            ValueError: There is no reason policy, or the code book does not suit the model.
        """
        if self.policy is None:
            raise ValueError(
                "The model has no reason policy, so it cannot take a code book. Build it with "
                "reasons=ReasonPolicy(...)."
            )
        policy = replace(self.policy, codebook=codebook)
        provenance = {"source": self.state.provenance.get("source")}
        state = replace(ensure_reason_statistics(self.state), policy=policy, provenance=provenance)
        state.create_validated_ranker(policy)
        return self.from_state(state)

    def starter_codebook(self) -> str:
        """Create a code book to fill in.

        Returns:
            YAML with an empty entry for each sentence that the model needs, and a comment on how
            often and for which values it is cited.

        Raises:
            ValueError: There is no reason policy.
        """
        if self.policy is None:
            raise ValueError(
                "The model has no reason policy, so it is not known which values are adverse. "
                "Build it with reasons=ReasonPolicy(...)."
            )
        profile = ensure_reason_statistics(self.state).profile
        assert profile.reason_statistics is not None
        statistics = profile.reason_statistics[self.policy.orientation]
        return create_starter_codebook(
            self.state.model.schema, statistics, profile.has_synthetic_reasons
        )

    def scorecard(self) -> pd.DataFrame:
        """Create the table of points.

        Returns:
            The `points` of each `bin` of each `term`, which with the base points add up to a
            row's. A linear term adds `per_unit` times the value.

        Raises:
            ValueError: The policy has no `points`, or no table gives the points exactly.
        """
        return create_scorecard(self.state)

    def explain(self, X: Any) -> TriadExplanation:
        """Explain rows.

        Args:
            X: A table of shape (rows, columns). Columns are matched by name, and extra ones are
                ignored.

        Returns:
            The channels of each row and feature.

        Raises:
            ValueError: A column is missing or repeated, or holds a value that cannot be read.
            RuntimeError: A row's channels do not add up to the library's own score.
        """
        frame = as_frame(X)
        rows = self.state.model.encode_rows(frame, enforce_limit=True)
        return TriadExplanation(self.state, rows, frame.index)

    def predict(self, X: Any) -> Any:
        """Predict without explaining.

        Args:
            X: A table of shape (rows, columns), as for `explain`.

        Returns:
            An array of shape (rows,): a regression's values, or a classifier's labels, which
            follow the policy's cutoff if it has one.

        Raises:
            ValueError: A column is missing or repeated, or holds a value that cannot be read.
        """
        return self.state.to_prediction(self._predict_output(X))

    def probability(self, X: Any) -> Floats:
        """Predict the probability of the positive class.

        Args:
            X: A table of shape (rows, columns), as for `explain`.

        Returns:
            An array of shape (rows,).

        Raises:
            ValueError: The model is a regression, or `X` cannot be read.
        """
        if self.state.model.target.classes is None:
            raise ValueError("A regression model has no probability. Ask for its prediction.")
        return self._predict_output(X)

    def _predict_output(self, X: Any) -> Floats:
        model = self.state.model
        return model.predictor.predict_output(model.encode_rows(X, enforce_limit=True))
