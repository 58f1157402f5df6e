"""Replicas that the user supplies, or fits with `fit_bagged`."""

import numpy as np
import pytest

import triad_mlflow as triad
from tests.helpers import get_channel_matrix
from tests.models.helpers import CREDIT_X as X
from tests.models.helpers import CREDIT_Y as Y
from tests.models.helpers import (
    REFERENCE_MISMATCH,
    SYNTHETIC_X,
    SYNTHETIC_Y,
    build_explainer,
    get_internal_model,
    get_training_config,
    train_lightgbm,
)
from tests.models.kinds import custom_steps


def assert_probability_matches_booster(fit):
    np.testing.assert_array_equal(triad.TriadExplainer(fit).probability(X), fit.booster.predict(X))


def test_fit_bagged_every_resample_contains_rare_class():
    positive_counts = []

    def record_positive_count(X, y, seed):
        positive_counts.append(y.sum())

    triad.fit_bagged(record_positive_count, SYNTHETIC_X[:40], np.array([1] + [0] * 39), n_bags=30)
    assert min(positive_counts) >= 1


@pytest.mark.parametrize("training_fraction", [1, 0.8])
@pytest.mark.parametrize(
    "transform_rows",
    [
        lambda X: X.assign(Amount=X["Amount"] / 1000),
        lambda X: X.assign(Amount=X["Amount"] * 0.99),
        lambda X: X.assign(Amount=np.log(X["Amount"])),
        custom_steps.mutate_amount,
    ],
    ids=["thousands", "one percent", "logarithm", "in place"],
)
def test_fit_bagged_function_that_transforms_rows_raises(transform_rows, training_fraction):
    def fit_model(X, y, seed):
        row_count = int(training_fraction * len(X))
        return train_lightgbm(transform_rows(X)[:row_count], y[:row_count])

    with pytest.raises(ValueError, match=f"{REFERENCE_MISMATCH}.*'Amount'"):
        triad.TriadExplainer(triad.fit_bagged(fit_model, X.copy(), Y, n_bags=2))


def test_fit_bagged_function_that_imputes_rare_nulls_raises():
    def fit_model(X, y, seed):
        return train_lightgbm(X.fillna(150), y)

    frame = X.assign(Income=X["Income"].fillna(100).mask(X.index % 300 == 0))
    with pytest.raises(ValueError, match="'Income'"):
        triad.TriadExplainer(triad.fit_bagged(fit_model, frame, Y, n_bags=2))


def test_fit_bagged_function_that_holds_out_rows_is_accepted():
    def fit_model(X, y, seed):
        return train_lightgbm(X[500:], y[500:])

    assert_probability_matches_booster(triad.fit_bagged(fit_model, X, Y, n_bags=2))


def fit_undersampled(time_scale):
    """Return a bagged fit on a tenth of the negative rows, with `Time` times `time_scale`."""

    def fit_model(X, y, seed):
        is_selected = (y == 1) | (np.random.default_rng(seed).random(len(y)) < 0.1)
        return train_lightgbm(X.assign(Time=X["Time"] * time_scale)[is_selected], y[is_selected])

    return triad.fit_bagged(fit_model, X, Y, n_bags=2)


def test_fit_bagged_function_that_undersamples_is_accepted():
    assert_probability_matches_booster(fit_undersampled(time_scale=1))


def test_fit_bagged_function_that_undersamples_and_rescales_raises():
    fit = fit_undersampled(time_scale=2)
    with pytest.raises(ValueError, match="'Time'"):
        triad.TriadExplainer(fit)


def test_fit_bagged_replicas_with_other_category_order_are_realigned():
    letters = np.array(list("abcd"))[np.digitize(SYNTHETIC_X["x1"], [-1, 0, 1])]
    frame = SYNTHETIC_X.assign(x1=letters)

    def compute_weights(replica_categories):
        def fit_model(X, y, seed):
            categories = list("abcd") if seed == 0 else replica_categories
            X = X.assign(x1=X["x1"].astype("category").cat.set_categories(categories))
            return train_lightgbm(X, y, {"max_cat_to_onehot": 8})

        fit = triad.fit_bagged(fit_model, frame, SYNTHETIC_Y, n_bags=3)
        return get_channel_matrix(triad.TriadExplainer(fit).explain(frame), "w")

    expected = compute_weights(list("abcd"))
    np.testing.assert_allclose(compute_weights(list("dbca")), expected, atol=1e-6)


@pytest.fixture(scope="module")
def lightgbm_fit():
    return triad.fit_lgbm(X, Y, n_bags=2, num_iterations=25)


@pytest.fixture(scope="module")
def valid_replicas():
    return triad.fit_bagged(lambda X, y, seed: train_lightgbm(X, y), X, Y, n_bags=4).bag_boosters


def test_bag_boosters_override_fit_and_are_recorded_as_supplied(lightgbm_fit, valid_replicas):
    explainer = triad.TriadExplainer(lightgbm_fit, bag_boosters=valid_replicas)
    assert get_training_config(explainer) == {"replicas": "supplied", "n_bags": 4}


def test_bag_boosters_trained_on_inverted_labels_raise(lightgbm_fit, valid_replicas):
    inverted = [train_lightgbm(X, 1 - Y), train_lightgbm(X, 1 - Y, round_count=20)]
    for replicas in (inverted, [*valid_replicas, inverted[0]]):
        with pytest.raises(ValueError, match="do not resemble"):
            triad.TriadExplainer(lightgbm_fit, bag_boosters=replicas)


@pytest.mark.parametrize("seed", range(4))
def test_bag_boosters_trained_on_shuffled_labels_raise(lightgbm_fit, seed):
    replicas = [
        train_lightgbm(X, Y.sample(frac=1, random_state=replica_seed).to_numpy())
        for replica_seed in (seed, seed + 9)
    ]
    with pytest.raises(ValueError, match="do not resemble"):
        triad.TriadExplainer(lightgbm_fit, bag_boosters=replicas)


def test_bag_boosters_one_trained_in_other_units_raises(lightgbm_fit, valid_replicas):
    rescaled = train_lightgbm(X.assign(Amount=X["Amount"] / 2), Y)
    with pytest.raises(ValueError, match=r"Replica 5 .*'Amount'"):
        triad.TriadExplainer(lightgbm_fit, bag_boosters=[*valid_replicas, rescaled])


def test_bag_boosters_single_identical_or_inverted_raise():
    booster = train_lightgbm(SYNTHETIC_X, SYNTHETIC_Y)
    inverted = [train_lightgbm(SYNTHETIC_X, 1 - SYNTHETIC_Y, round_count=n) for n in (25, 20)]
    for replicas, message in [
        ([booster], "2 to 200 replicas"),
        ([booster] * 3, "replicas are identical"),
        (inverted, "do not resemble"),
    ]:
        with pytest.raises(ValueError, match=message):
            build_explainer(booster, SYNTHETIC_X, SYNTHETIC_Y, n_bags=3, bag_boosters=replicas)


def test_explainer_fit_with_inverted_y_ref_raises(lightgbm_fit):
    with pytest.raises(ValueError, match="labels do not follow"):
        triad.TriadExplainer(lightgbm_fit, y_ref=1 - Y)


def test_explainer_n_bags_or_seed_conflicting_with_existing_replicas_raises(fits, kind):
    for options in ({"n_bags": 30}, {"seed": 5}):
        with pytest.raises(ValueError, match="cannot be applied, because 4 replicas already exist"):
            triad.TriadExplainer(fits[kind], **options)
    explainer = triad.TriadExplainer(fits[kind], n_bags=4, seed=0)
    assert get_internal_model(explainer).replicas.count == 4
