"""Building an explainer to log: by training a model, wrapping a logged one, or rewording one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Bools, Floats
from triad_mlflow.core.settings import Settings
from triad_mlflow.data.columns import infer_column
from triad_mlflow.data.reading import TableFile
from triad_mlflow.data.schema import find_column, normalize_name
from triad_mlflow.data.target import Target, find_class_index, get_distinct_labels, order_classes
from triad_mlflow.data.text import format_values, normalize_text
from triad_mlflow.data.training_table import read_reference_table, read_training_table
from triad_mlflow.evaluation.policy import Policy
from triad_mlflow.explain.building import build_state
from triad_mlflow.explain.explainer import TriadExplainer
from triad_mlflow.models.builder import build_model, has_builtin_replicas
from triad_mlflow.models.column_validation import find_sentinels, raise_for_sentinels
from triad_mlflow.models.fitting import fit_model
from triad_mlflow.models.table import as_floats
from triad_mlflow.models.training import DEFAULT_REPLICA_COUNT, TrainingSpec
from triad_mlflow.reasons.policy import Baseline, Points, ReasonPolicy
from triad_mlflow.registry.versions import Version, resolve_model_uri
from triad_mlflow.tracking.external_model import ExternalModel
from triad_mlflow.tracking.flavor import load_model, log_model, read_save_options

_DEFAULT_CUTOFF = 0.5
_MIN_TRAINING_ROWS = 20

Notify = Callable[[str], object]
Progress = Callable[[int, int], object]


@dataclass(frozen=True, kw_only=True)
class PackagingOptions:
    """The options that `train_model` and `wrap_model` share, named as in the commands."""

    target: str
    bad: str | None = None
    cutoff: float | None = None
    codebook: str | None = None
    reason_baseline: Baseline = "population"
    points: Points | None = None
    categorical: Sequence[str] = ()
    drop: Sequence[str] = ()
    missing_markers: Sequence[str] = ()
    missing_codes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    weight: str | None = None
    n_bags: int | None = None
    seed: int = 0
    output: str = "prediction"

    @property
    def weight_columns(self) -> list[str]:
        """The column of sample weights, as a list of zero or one names."""
        return [self.weight] if self.weight else []

    def require_bad_value(self) -> str:
        """Return `bad`, or raise ValueError if it is not set."""
        if self.bad is None:
            raise ValueError(
                "Name the adverse outcome with --bad; with the wrong one, every reason would be a "
                "favourable factor. For regression, pass --objective."
            )
        return self.bad

    def build_reason_policy(self, target: Target) -> ReasonPolicy | None:
        """Return the reason policy, or None for a regression without any option for reasons."""
        cutoff = self.cutoff
        if target.classes is None:
            if self.bad is None and cutoff is None and not (self.codebook or self.points):
                return None
            if normalize_text(self.bad) not in ("high", "low"):
                raise ValueError(
                    "For regression, --bad is the adverse direction, 'high' or 'low'; got "
                    f"{self.bad!r}."
                )
            is_high_bad = normalize_text(self.bad) == "high"
        else:
            is_high_bad = find_class_index(target.classes, self.require_bad_value()) == 1
            cutoff = _DEFAULT_CUTOFF if cutoff is None else cutoff
            if not 0 < cutoff < 1:
                raise ValueError(f"--cutoff must be a probability between 0 and 1; got {cutoff}.")
            if not is_high_bad:  # The option is a probability of the bad value.
                cutoff = round(1 - cutoff, 15)
        return ReasonPolicy(
            "lower_is_better" if is_high_bad else "higher_is_better",
            cutoff=cutoff,
            baseline=self.reason_baseline,
            codebook=self.codebook,
            points=self.points,
        )


@dataclass(frozen=True)
class PackagedModel:
    """An explainer, with everything that is logged with it."""

    explainer: TriadExplainer
    run_params: Mapping[str, object]
    save_options: Mapping[str, Any]  # Keywords of `save_model`.
    source_uri: str | None = None

    def log_to_run(self, registered_name: str | None) -> str:
        """Log the model to the active run, optionally register it, and return its URI."""
        mlflow.log_params({f"triad.{name}": value for name, value in self.run_params.items()})
        info = log_model(self.explainer, registered_model_name=registered_name, **self.save_options)
        if not registered_name:
            return str(info.model_uri)
        version = Version(registered_name, str(info.registered_model_version))
        if self.source_uri and version.supports_tags:
            version.set_tag("source", self.source_uri)
        return version.uri


@dataclass(frozen=True)
class Holdout:
    """The rows that `train_model` did not train on, and the weight column to evaluate them with."""

    frame: pd.DataFrame
    weight: str | None


def train_model(
    file: TableFile,
    options: PackagingOptions,
    *,
    data_name: str,
    kind: str = "gam",
    objective: str | None = None,
    numeric: Sequence[str] = (),
    features: Sequence[str] = (),
    increasing: Sequence[str] = (),
    decreasing: Sequence[str] = (),
    params: Mapping[str, Any] | None = None,
    holdout_fraction: float = 0.2,
    policy: Policy | None = None,
    segments: Sequence[str] = (),
    notify: Notify = print,
    progress: Progress | None = None,
) -> tuple[PackagedModel, Holdout]:
    """Fit a model and its replicas on part of a data file, and return it with the other rows.

    Args:
        file: The training data.
        options: The target, the reason policy and the columns' roles.
        data_name: The name of the data in the run's params.
        kind: "gam", "lgbm" or "ebm".
        objective: The objective of a regression.
        numeric: Numeric features that look like identifiers.
        features: Segment columns to train on too.
        increasing: Features with which risk may only rise.
        decreasing: Features with which risk may only fall.
        params: Parameters for LightGBM or the EBM.
        holdout_fraction: The fraction of the rows to hold out.
        policy: The policy that the holdout will be evaluated with.
        segments: Columns that the holdout will be grouped by.
        notify: Called with each notice for the user.
        progress: Called with the number of fitted models and their total.
    """
    is_regression = objective not in (None, "binary")
    segment_columns = [*segments, *(policy.segments if policy else ())]
    # Segments are often protected attributes, which must not become reasons by default.
    excluded = _remove_columns(_match_columns(segment_columns, file), features, file)
    if excluded:
        notify(f"Excluded {format_values(excluded)}: a segment is a feature only with --feature.")
    table = read_training_table(
        file,
        options.target,
        drop=[*options.drop, *options.weight_columns, *excluded],
        categorical=_remove_columns(options.categorical, excluded, file),
        numeric=_remove_columns(numeric, excluded, file),
        keep=[*segment_columns, *options.weight_columns],
        amounts=[*options.weight_columns, *([options.target] if is_regression else [])],
    )
    if table.identifier_names:
        notify(
            f"Excluded {format_values(table.identifier_names)}, whose values look like row "
            "identifiers. To keep such a column, pass --numeric or --categorical."
        )
    X = table.X
    labels = table.other_columns[options.target]
    target = Target("identity")
    if not is_regression:
        classes = order_classes(get_distinct_labels(labels, len(X)), options.require_bad_value())
        target = Target("logit", classes)
    reasons = options.build_reason_policy(target)
    _validate_before_fitting(X, options, reasons, policy, is_regression)
    y = target.encode_labels(labels, len(X))
    is_holdout = _select_holdout(y, holdout_fraction, options.seed, stratify=not is_regression)

    params = dict(params or {})
    run_params: dict[str, object] = {
        "model": kind,
        "data": data_name,
        "holdout": holdout_fraction,
        "seed": options.seed,
    }
    directions = {"increasing": increasing, "decreasing": decreasing}
    run_params |= {name: ", ".join(columns) for name, columns in directions.items() if columns}
    run_params |= params
    if increasing or decreasing:
        if "monotone_constraints" in params:
            raise ValueError(
                "Pass either --param monotone_constraints, or --increasing and --decreasing."
            )
        signs = _build_constraints(
            X, increasing, decreasing, reasons.adverse_sign if reasons else 1.0
        )
        params["monotone_constraints"] = signs
        coded = [name for name, codes in options.missing_codes.items() if codes]
        if constrained := [name for name in coded if signs[find_column(name, list(X))]]:
            notify(
                f"The missing codes of {format_values(constrained)} are constrained as numbers, so "
                "a low code scores like the lowest values. To avoid that, leave them empty."
            )
    n_bags = DEFAULT_REPLICA_COUNT if options.n_bags is None else options.n_bags
    if progress:
        progress(0, n_bags)  # An EBM reports no progress of its own.
    model = fit_model(
        kind,
        X[~is_holdout],
        labels[~is_holdout],
        classes=target.classes,
        objective=objective if is_regression else None,
        sample_weight=table.other_columns[options.weight][~is_holdout] if options.weight else None,
        n_bags=n_bags,
        seed=options.seed,
        progress=progress,
        params=params,
    )
    explainer = TriadExplainer(
        replace(model, spec=replace(model.spec, units=table.units)),
        reasons=reasons,
        missing_markers=options.missing_markers,
        missing_codes=options.missing_codes,
    )
    frame = pd.concat([X, table.other_columns.drop(columns=X.columns, errors="ignore")], axis=1)
    # Weights that only balance the classes would hide the miscalibration that they cause.
    restores_population = explainer.state.profile.weighted_counts is not None
    holdout = Holdout(frame[is_holdout], options.weight if restores_population else None)
    return PackagedModel(explainer, run_params, {"output": options.output}), holdout


def wrap_model(
    model_uri: str,
    file: TableFile,
    options: PackagingOptions,
    *,
    data_name: str,
    positive: str | None = None,
    training_rows: int | None = None,
    params: Mapping[str, str] | None = None,
    trusted_types: Sequence[str] = (),
    notify: Notify = print,
    progress: Progress | None = None,
) -> PackagedModel:
    """Fit replicas for a logged model of another flavor, which is neither refitted nor changed.

    Args:
        model_uri: The logged model or pipeline.
        file: Its training data, or a proxy sample.
        options: The target, the reason policy and the columns' roles.
        data_name: The name of the data in the run's params.
        positive: The label whose probability a Booster gives, if that is not 1.
        training_rows: The number of training rows, if `file` is a proxy sample.
        params: The training parameters of an XGBoost model.
        trusted_types: The full names of the custom classes and functions in the pipeline.
        notify: Called with each notice for the user.
        progress: Called with the number of fitted replicas and their total.
    """
    external = ExternalModel.from_uri(model_uri)
    source_model = external.native_model
    trusted_types = [*trusted_types, *external.trusted_types]
    table = read_reference_table(
        file, options.target, drop=options.drop, weights=options.weight_columns
    )
    category_indices = [find_column(name, list(table.X)) for name in options.categorical]
    if params and external.flavor != "xgboost":
        raise ValueError(
            f"--param applies only to the xgboost flavor. A {external.flavor} model stores its "
            "parameters, so omit the option."
        )
    has_bags = has_builtin_replicas(source_model)
    if has_bags and options.n_bags:
        notify("An EBM's replicas are its outer bags, so --n-bags does not apply.")
    spec = TrainingSpec(
        X=table.X.astype(dict.fromkeys(table.X.columns[category_indices], "category")),
        y=table.other_columns[options.target],
        sample_weight=table.other_columns[options.weight] if options.weight else None,
        pos_label=positive,
        n_bags=None if has_bags else options.n_bags,
        seed=None if has_bags else options.seed or None,
        missing_markers=options.missing_markers,
        progress=progress,
        origin="file",
        units=table.units,
        column_types=external.column_types,
        training_rows=training_rows,
        params=dict(params or {}),
        logged_params=external.fetch_run_params(),
        trusted_types=trusted_types,
        missing_codes=options.missing_codes,
    )
    # In two steps, because the reason policy depends on the model's positive class.
    model, reference = build_model(source_model, spec)
    model = replace(
        model, target=replace(model.target, is_pos_label_guessed=False)
    )  # `bad` names a class.
    state = build_state(model, reference, Settings(), options.build_reason_policy(model.target))
    return PackagedModel(
        TriadExplainer.from_state(replace(state, provenance={"source": external.source})),
        run_params={"source": external.uri, "data": data_name},
        save_options={
            "output": options.output,
            "trusted_types": trusted_types,
            "code_paths": external.code_paths or None,
        },
        source_uri=external.uri,
    )


def reword_model(model_uri: str, codebook: str, trusted_types: Sequence[str]) -> PackagedModel:
    """Return a logged triad model with another code book, to be saved as the original was."""
    uri = resolve_model_uri(model_uri)[0]
    directory = Path(mlflow.artifacts.download_artifacts(uri))
    explainer = load_model(directory, trusted_types=trusted_types).with_codebook(codebook)
    return PackagedModel(explainer, {"source": uri}, read_save_options(directory), uri)


def _match_columns(names: Sequence[str], file: TableFile) -> list[str]:
    """Return the distinct columns that `names` refer to, spelt as in the file."""
    return list(dict.fromkeys(file.names[find_column(name, file.names)] for name in names))


def _remove_columns(names: Sequence[str], removed: Sequence[str], file: TableFile) -> list[str]:
    """Return the `names` that refer to none of the `removed` columns."""
    removed_indices = {find_column(name, file.names) for name in removed}
    return [name for name in names if find_column(name, file.names) not in removed_indices]


def _validate_before_fitting(
    X: pd.DataFrame,
    options: PackagingOptions,
    reasons: ReasonPolicy | None,
    policy: Policy | None,
    is_regression: bool,
) -> None:
    """Raise the errors that would otherwise follow the fitting, which can take long."""
    if reasons and reasons.parsed_codebook:
        reasons.parsed_codebook.get_members(list(X.columns))
    if reasons and reasons.points and is_regression:
        reasons.validate_link("identity")
    if policy:
        policy.resolve_feature_limits(list(X.columns))
    coded_keys = set(map(normalize_name, options.missing_codes))
    names = [
        name for name in X.select_dtypes("number").columns if normalize_name(name) not in coded_keys
    ]
    raise_for_sentinels({name: find_sentinels(as_floats(X[[name]])[:, 0]) for name in names})


def _select_holdout(y: Floats, fraction: float, seed: int, stratify: bool) -> Bools:
    """Return a mask of random rows. Each stratum has at least one row on either side."""
    if len(y) < _MIN_TRAINING_ROWS:
        raise ValueError(
            f"Training needs at least {_MIN_TRAINING_ROWS} rows; the file has {len(y)}."
        )
    # Not `train_test_split`, which would select other rows than earlier releases for one seed.
    order = np.random.default_rng(seed).permutation(len(y))
    strata = [order[y[order] == label] for label in (0, 1)] if stratify else [order]
    is_holdout = np.zeros(len(y), bool)
    for row_indices in strata:
        holdout_count = min(max(round(fraction * len(row_indices)), 1), len(row_indices) - 1)
        is_holdout[row_indices[:holdout_count]] = True
    return is_holdout


def _build_constraints(
    X: pd.DataFrame, increasing: Sequence[str], decreasing: Sequence[str], adverse_sign: float
) -> list[int]:
    """Return per column 1 if the score must rise with it, -1 if it must fall, and otherwise 0."""
    signs = [0] * X.shape[1]
    directions = [("--increasing", increasing, 1), ("--decreasing", decreasing, -1)]
    for option, names, direction in directions:
        sign = int(direction * adverse_sign)
        for name in names:
            try:
                index = find_column(name, list(X))
            except ValueError:
                raise ValueError(f"{option} names {name!r}, which is not a feature.") from None
            if infer_column(name, X.iloc[:, index]).levels is not None:
                raise ValueError(
                    f"{option} names {name!r}, whose categories have no order. Use numbers."
                )
            if signs[index] == -sign:
                raise ValueError(f"{name!r} is in both --increasing and --decreasing. Keep one.")
            signs[index] = sign
    return signs
