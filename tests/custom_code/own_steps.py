"""Custom pipeline steps, as users write them.

Saved models import this module, so it must not import the tests. The golden outputs record its
file name.
"""

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin


class Burden(TransformerMixin, BaseEstimator):
    """Adds the ratio of amount to income, and caps the assets in place at a learned quantile."""

    def fit(self, X, y=None):
        self.cap_ = X["Assets"].quantile(0.95)
        return self

    def transform(self, X):
        X["Assets"] = X["Assets"].clip(upper=self.cap_)
        return X.assign(burden=X["Amount"] / X["Income"])


class Evidence:
    """A weight-of-evidence encoder of text columns, without scikit-learn's base classes."""

    def fit(self, X, y):
        is_bad = np.asarray(y) == np.max(np.asarray(y))
        self.tables = {}
        for name in X.select_dtypes(exclude="number"):
            bad_counts = X[name][is_bad].value_counts() + 0.5
            good_counts = X[name][~is_bad].value_counts() + 0.5
            odds = bad_counts.div(good_counts, fill_value=0.5) * (~is_bad).sum() / is_bad.sum()
            self.tables[name] = np.log(odds).to_dict()
        return self

    def transform(self, X):
        encoded = {
            name: X[name].map(table).astype(float).fillna(0) for name, table in self.tables.items()
        }
        return X.assign(**encoded)


class BatchMedianImputer(TransformerMixin, BaseEstimator):
    """Imputes the median of the batch, so that a row's output depends on the other rows."""

    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return X.fillna(X.median())


class RowRetainingImputer(TransformerMixin, BaseEstimator):
    """Stores its training rows in `training_rows_`, in the given layout."""

    def __init__(self, layout="frame"):
        self.layout = layout

    def fit(self, X, y=None):
        self.training_rows_ = {
            "frame": X.copy(),
            "records": X.to_dict("records"),
            "columns": X.to_dict("list"),
            "transposed": X.to_numpy().T,
            "subset": X.head(200),
        }[self.layout]
        return self

    def transform(self, X):
        return X.fillna(0)


class PercentileEncoder(TransformerMixin, BaseEstimator):
    """Replaces values with percentiles. Its edges are training values, but not training rows."""

    def fit(self, X, y=None):
        self.edges_ = X.quantile(np.linspace(0, 1, 101), interpolation="nearest")
        return self

    def transform(self, X):
        return X.apply(lambda column: np.searchsorted(self.edges_[column.name], column.fillna(0)))


class IncomeByJobImputer(TransformerMixin, BaseEstimator):
    """Imputes the income by job, reads a `Time` of -9 as missing, and drops the `name` column."""

    def fit(self, X, y=None):
        self.medians_ = X["Income"].groupby(X["Job"]).median()
        return self

    def transform(self, X):
        return X.drop(columns="name").assign(
            Income=X["Income"].fillna(X["Job"].map(self.medians_)).fillna(0),
            Job=X["Job"].str.startswith("f", na=False),
            Time=X["Time"].mask(X["Time"] == -9),
        )


def divide_columns(X):
    return X[:, [0]] / X[:, [1]]


def parse_last_digit_of_name(X):
    return X.assign(name=X["name"].str[-1].astype(float))


def combine_job_and_records(X):
    return (X["Job"].fillna("") + "/" + X["Records"]).to_frame("job and records")


def mutate_amount(X):
    X["Amount"] /= 1000
    return X


def reset_seniority_for_students_and_large_loans(X):
    is_reset = (X["Job"] == "student") | (X["Amount"] > 1e5)
    return X.assign(Seniority=X["Seniority"].mask(is_reset, 0))


def reset_seniority_if_amount_equals_assets(X):
    is_reset = (X["Amount"] == X["Assets"]) & (X["Time"] > 24)
    return X.assign(Seniority=X["Seniority"].mask(is_reset, 0))


def mask_amount_outliers(X):
    return X.assign(Amount=X["Amount"].mask(X["Amount"] > 3100))


def add_utilisation(X):
    if ((X["Time"] == 6) & (X["Amount"] > 4000)).any():
        raise ValueError("Amount must not exceed 4000 if Time is 6.")
    return X.assign(utilisation=X["Assets"] / X["Income"])


def cast_to_text(X):
    return X.astype(str)


def sum_means(X):
    """Return `Time` and the financial means, which are income plus assets, skipping nulls."""
    return X[["Time"]].assign(means=X[["Income", "Assets"]].sum(axis=1))


def add_instalment(X):
    if ((X["Time"] > 100) & (X["Amount"] < 500)).any():
        raise ValueError("No such loan.")
    return X.assign(instalment=X["Amount"] / X["Time"])
