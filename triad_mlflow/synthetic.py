"""Generated data with known truth, to validate the method, and a credit portfolio for the demo."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from triad_mlflow.core.arrays import Floats, Ints
from triad_mlflow.core.validation import validate_choice


class Generated(NamedTuple):
    """A synthetic data set."""

    X: pd.DataFrame
    y: Ints
    eta: Floats  # The true log-odds.
    meta: dict[str, Any]


def true_shapes(X: pd.DataFrame) -> pd.DataFrame:
    """Return the additive effects that all generators share: a sine, a line and a parabola."""
    return pd.DataFrame(
        {"x0": 1.2 * np.sin(1.3 * X["x0"]), "x1": 0.8 * X["x1"], "x2": 0.3 * (X["x2"] ** 2 - 3)}
    )


def make_additive(n: int = 5000, seed: int = 0) -> Generated:
    """Generate the additive base: `x0` and `x2` uniform on (-3, 3), and `x1` standard normal.

    Args:
        n: The number of rows.
        seed: The random seed.

    Returns:
        The rows, their binary labels and their true log-odds.
    """
    generator = np.random.default_rng(seed)
    X = _sample_features(generator, n)
    return _sample_labels(generator, X, _compute_base_log_odds(X))


def make_density_gap(
    n: int = 5000, seed: int = 0, gap: tuple[float, float] = (1.0, 2.5), keep_frac: float = 0.02
) -> Generated:
    """Generate the base with few rows in one interval of `x0`.

    Args:
        n: The number of rows.
        seed: The random seed.
        gap: The interval of `x0` that is sparse, inside (-3, 3).
        keep_frac: The density inside `gap`, as a fraction of that outside.

    Returns:
        The rows, their binary labels and their true log-odds. `meta` holds `gap` and the
        mask `in_gap`.

    Raises:
        ValueError: `gap` or `keep_frac` is out of range.
    """
    generator = np.random.default_rng(seed)
    X = _sample_with_gap(generator, n, gap, keep_frac)
    return _sample_labels(
        generator, X, _compute_base_log_odds(X), gap=gap, in_gap=X["x0"].between(*gap).to_numpy()
    )


def make_missingness(
    n: int = 5000,
    seed: int = 0,
    mechanism: str = "MNAR",
    missing_rate: float = 0.3,
    missing_effect: float = 1.0,
) -> Generated:
    """Generate the base with missing values in `x0`.

    Args:
        n: The number of rows.
        seed: The random seed.
        mechanism: "MCAR" masks at random, "MAR" by `x1`, and "MNAR" by the value itself.
        missing_rate: The fraction of the rows that are masked.
        missing_effect: Under MNAR, what is added to the log-odds of a masked row.

    Returns:
        The rows, their binary labels and their true log-odds. `meta` holds the `mask`, and
        `eta_base`, the log-odds without `missing_effect`.

    Raises:
        ValueError: `mechanism` is unknown.
    """
    validate_choice("mechanism", mechanism, ("MCAR", "MAR", "MNAR"))
    generator = np.random.default_rng(seed)
    X = _sample_features(generator, n)
    base = _compute_base_log_odds(X)
    driver = {"MCAR": X["x0"] * 0, "MAR": X["x1"], "MNAR": X["x0"] / 2}[mechanism].to_numpy()
    propensity = driver + generator.logistic(size=n)
    mask = propensity > np.quantile(propensity, 1 - missing_rate)
    X.loc[mask, "x0"] = np.nan
    eta = base + missing_effect * mask * (mechanism == "MNAR")
    return _sample_labels(generator, X, eta, mechanism=mechanism, mask=mask, eta_base=base)


def make_noise_feature(n: int = 5000, seed: int = 0) -> Generated:
    """Generate the base with a column `noise` that has no effect.

    Args:
        n: The number of rows.
        seed: The random seed.

    Returns:
        The rows, their binary labels and their true log-odds.
    """
    generator = np.random.default_rng(seed)
    X = _sample_features(generator, n).assign(noise=generator.normal(size=n))
    return _sample_labels(generator, X, _compute_base_log_odds(X))


def make_interacting(
    n: int = 5000, seed: int = 0, gap: tuple[float, float] = (1.0, 2.5), keep_frac: float = 0.02
) -> Generated:
    """Generate the density gap with an interaction term, 0.5 * x0 * x1.

    Args:
        n: The number of rows.
        seed: The random seed.
        gap: The interval of `x0` that is sparse, inside (-3, 3).
        keep_frac: The density inside `gap`, as a fraction of that outside.

    Returns:
        The rows, their binary labels and their true log-odds. `meta` holds `gap` and the
        mask `in_gap`.

    Raises:
        ValueError: `gap` or `keep_frac` is out of range.
    """
    generator = np.random.default_rng(seed)
    X = _sample_with_gap(generator, n, gap, keep_frac)
    eta = _compute_base_log_odds(X) + 0.5 * (X["x0"] * X["x1"]).to_numpy()
    return _sample_labels(generator, X, eta, gap=gap, in_gap=X["x0"].between(*gap).to_numpy())


def make_credit_portfolio(n: int = 5000, seed: int = 0) -> Generated:
    """Generate loan applications, with y = 1 for a default.

    All three channels appear: a missing `bureau_score` or `years_employed` is informative (M),
    large loans and the purpose `business` are rare (D), and `branch_number` has no effect (D).

    Args:
        n: The number of rows.
        seed: The random seed.

    Returns:
        The rows, their binary labels and their true log-odds. `meta` holds each `region`.
    """
    generator = np.random.default_rng(seed)
    strength = generator.normal(size=n)
    income = np.round(np.exp(10.8 + 0.15 * strength + 0.42 * generator.normal(size=n)), -2)
    large = generator.random(n) < 0.012
    amount = np.where(large, generator.uniform(45e3, 120e3, n), 1000 + generator.gamma(3, 3400, n))
    X = pd.DataFrame(
        {
            "bureau_score": np.clip(
                690 + 48 * strength + 25 * generator.normal(size=n), 300, 850
            ).round(),
            "annual_income": income,
            "loan_amount": amount.round(-2),
            "debt_to_income": (generator.beta(3, 7, n) * 0.9).round(3),
            "card_utilization": expit(-0.4 - 0.5 * strength + generator.normal(size=n)).round(2),
            "late_payments_24m": generator.poisson(np.exp(-1.1 - 0.6 * strength)),
            "years_employed": generator.gamma(1.6, 4, n).round(),
            "housing": generator.choice(
                ["rent", "mortgage", "own", "family"], n, p=[0.42, 0.4, 0.14, 0.04]
            ),
            "purpose": generator.choice(
                ["consolidation", "car", "home_improvement", "medical", "business"],
                n,
                p=[0.48, 0.25, 0.18, 0.082, 0.008],
            ),
            "branch_number": generator.integers(100, 400, n),
        }
    )
    no_file = generator.random(n) < 0.09
    no_employer = generator.random(n) < 0.12
    effects = [
        np.where(no_file, 1.0, -0.013 * (X["bureau_score"] - 690)),
        np.where(no_employer, 0.6, 0.25 - 0.045 * np.minimum(X["years_employed"], 15)),
        -0.7 * np.log(income / 50_000),
        0.35 * np.log(amount / 10_000),
        3.2 * np.maximum(X["debt_to_income"] - 0.25, 0),
        1.3 * (X["card_utilization"] - 0.4),
        0.4 * np.minimum(X["late_payments_24m"], 4),
        X["housing"].map({"rent": 0.25, "mortgage": -0.15, "own": -0.35, "family": 0.1}),
        X["purpose"].map({"medical": 0.35, "business": 0.7, "car": -0.25}).fillna(0),
    ]
    X["bureau_score"] = X["bureau_score"].mask(no_file)
    X["years_employed"] = X["years_employed"].mask(no_employer)
    region = generator.choice(["north", "south", "east", "west"], n)
    return _sample_labels(generator, X, -2.45 + np.sum(effects, axis=0), region=region)


def _sample_features(generator: np.random.Generator, n: int) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "x0": generator.uniform(-3, 3, n),
            "x1": generator.normal(size=n),
            "x2": generator.uniform(-3, 3, n),
        }
    )


def _sample_with_gap(
    generator: np.random.Generator, n: int, gap: tuple[float, float], keep_frac: float
) -> pd.DataFrame:
    if not (-3 < gap[0] < gap[1] < 3 and 0 <= keep_frac <= 1):
        raise ValueError(
            f"gap must be (low, high) with -3 < low < high < 3, and keep_frac in [0, 1]; got "
            f"{gap} and {keep_frac}."
        )
    X = _sample_features(generator, n)
    edges = np.array([-3, *gap, 3])
    mass = np.append(0, np.cumsum(np.diff(edges) * [1, keep_frac, 1]))
    return X.assign(x0=np.interp((X["x0"] + 3) / 6 * mass[-1], mass, edges))


def _compute_base_log_odds(X: pd.DataFrame) -> Floats:
    return np.asarray(true_shapes(X).sum(axis=1), np.float64)


def _sample_labels(
    generator: np.random.Generator, X: pd.DataFrame, eta: Floats, **meta: Any
) -> Generated:
    return Generated(X, (generator.random(len(X)) < expit(eta)).astype(np.int64), eta, meta)
