"""Simulated applicants, and independent checks of reasons."""

import numpy as np
import pandas as pd

BUREAU_COLUMNS = ["accounts", "late", "inquiries"]
NO_FILE_CODE = -9


def make_applicants(row_count, seed, end_fraction=1 / 11):
    """Return features and labels, with high risk at both ends of `accounts`.

    Each end value has `end_fraction` of the rows. Every eighth applicant has no bureau file, which
    is also a high risk.
    """
    rng = np.random.default_rng(seed)
    middle_fraction = (1 - 2 * end_fraction) / 9
    account_fractions = [end_fraction, *[middle_fraction] * 9, end_fraction]
    X = pd.DataFrame(
        {
            "accounts": rng.choice(11, row_count, p=account_fractions),
            "late": rng.poisson(0.3, row_count),
            "inquiries": rng.poisson(0.4, row_count),
            "income": rng.choice([20.0, 50.0, 80.0], row_count, p=[0.2, 0.4, 0.4]),
            "home": rng.choice(["own", "rent"], row_count),
        }
    )
    risk = 0.07 * (X["accounts"] - 5) ** 2 + X["late"] + 0.3 * X["inquiries"] - 3
    risk += (X["income"] == 20) + 0.6 * (X["home"] == "rent")
    X.loc[X.index % 8 == 0, BUREAU_COLUMNS] = NO_FILE_CODE
    X["income"] = X["income"].mask(X.index % 15 == 1)
    risk = risk.mask(X["late"] == NO_FILE_CODE, 2.5) + 1.5 * X["income"].isna()
    return X, (rng.logistic(size=row_count) < risk).astype(int)


def tabulate_reasons(reasons_by_row):
    """Return a frame with one line per reason: its fields, and its row index as `row`."""
    return pd.DataFrame(
        {"row": row_index, **reason._asdict()}
        for row_index, reasons in enumerate(reasons_by_row)
        for reason in reasons
    )


def get_cited_factors(reasons):
    return [reason.feature for reason in reasons]


def compute_risk_changes(predict, X_train, X, reasons):
    """Return, per reason with a side, the mean output change when its value moves as implied.

    A "high" value moves to each lower training quantile, and a "low" value to each higher one.
    `reasons` is a result of `tabulate_reasons` for the rows of `X`.
    """
    output = np.asarray(predict(X))
    changes = []
    for feature, feature_reasons in reasons.dropna(subset="side").groupby("member"):
        grid = X_train[feature].quantile(np.linspace(0.01, 0.99, 50), "nearest").to_numpy()
        row_indices = feature_reasons["row"].to_numpy()
        values = X[feature].to_numpy()[row_indices, None]
        is_high = (feature_reasons["side"] == "high").to_numpy()
        is_implied = np.where(is_high[:, None], grid < values, grid > values)

        X_moved = X.iloc[row_indices.repeat(len(grid))]
        X_moved = X_moved.assign(**{feature: np.tile(grid, len(row_indices))})
        differences = np.reshape(predict(X_moved), is_implied.shape) - output[row_indices, None]
        means = (differences * is_implied).sum(axis=1) / np.maximum(is_implied.sum(axis=1), 1)
        changes.append(pd.Series(means, feature_reasons.index))
    return pd.concat(changes)
