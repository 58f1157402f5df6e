"""Replicas that are refitted from the parameters that a LightGBM model records."""

import json

import lightgbm as lgb
import numpy as np
import pytest
from scipy.special import expit

import triad_mlflow as triad
from tests.helpers import POLICY
from tests.models.helpers import CREDIT_X as X
from tests.models.helpers import CREDIT_Y as Y
from tests.models.helpers import (
    SYNTHETIC_X,
    SYNTHETIC_Y,
    ZERO_FILLED,
    build_explainer,
    reconstruct_score,
    save_explainer,
    train_lightgbm,
)
from tests.models.kinds import IS_BAD


def load_replica_boosters(explainer, directory):
    """Save `explainer` below `directory`, and return its stored replicas."""
    model_path = save_explainer(explainer, directory / "model")
    return [lgb.Booster(model_file=path) for path in sorted(model_path.glob("models/replica_*"))]


def test_replicas_use_model_parameters_and_best_iteration(tmp_path):
    params = {
        "objective": "binary",
        "verbosity": -1,
        "learning_rate": 0.4,
        "num_leaves": 20,
        "early_stopping_round": 10,
    }
    X_valid, y_valid, *_ = triad.synthetic.make_missingness(500, seed=1)
    booster = lgb.train(
        params,
        lgb.Dataset(SYNTHETIC_X, SYNTHETIC_Y),
        num_boost_round=200,
        valid_sets=[lgb.Dataset(X_valid, y_valid)],
        keep_training_booster=True,
    )
    assert booster.best_iteration < booster.num_trees()
    explainer = build_explainer(booster, SYNTHETIC_X, SYNTHETIC_Y, n_bags=3)
    actual = expit(reconstruct_score(explainer.explain(SYNTHETIC_X)))
    np.testing.assert_allclose(actual, booster.predict(SYNTHETIC_X), atol=1e-12)

    replicas = load_replica_boosters(explainer, tmp_path)
    assert len({replica.params["bagging_seed"] for replica in replicas}) == 3
    for replica in replicas:
        assert replica.num_trees() == booster.best_iteration
        assert replica.params["learning_rate"] == 0.4
        assert replica.params["num_leaves"] == 20


def test_continued_model_with_same_parameters_is_refitted_in_full(tmp_path):
    booster = train_lightgbm(X, Y, init_model=train_lightgbm(X, Y))
    assert load_replica_boosters(build_explainer(booster, X, Y), tmp_path)[0].num_trees() == 50


@pytest.mark.slow
@pytest.mark.parametrize(
    "initial_params", [{"learning_rate": 0.5}, {"num_leaves": 31}, {"num_leaves": 2}], ids=str
)
def test_continued_model_with_other_parameters_requires_supplied_replicas(initial_params):
    def fit_model(X, y, seed):
        initial_model = train_lightgbm(X, y, initial_params)
        return train_lightgbm(X, y, round_count=10, init_model=initial_model)

    fit = triad.fit_bagged(fit_model, X, Y, n_bags=2)
    with pytest.raises(ValueError, match=r"init_model.*fit_bagged"):
        build_explainer(fit.booster, X, Y)
    explainer = build_explainer(fit.booster, X, None, bag_boosters=fit)
    np.testing.assert_array_equal(explainer.probability(X), fit.booster.predict(X))


def test_continued_model_with_other_penalty_raises():
    initial_model = train_lightgbm(ZERO_FILLED, IS_BAD, {"num_leaves": 8}, round_count=20)

    def train_continued_model(**params):
        params["num_leaves"] = 8
        return train_lightgbm(ZERO_FILLED, IS_BAD, params, round_count=5, init_model=initial_model)

    build_explainer(train_continued_model(), ZERO_FILLED, IS_BAD, reasons=POLICY)
    with pytest.raises(ValueError, match=r"do not grow its first trees.*bag_boosters"):
        build_explainer(train_continued_model(lambda_l2=300), ZERO_FILLED, IS_BAD, reasons=POLICY)


def test_forced_splits_file_applies_to_replicas_and_must_exist(tmp_path):
    path = tmp_path / "splits.json"
    path.write_text(json.dumps({"feature": 1, "threshold": 30}))
    booster = train_lightgbm(X, Y, {"forcedsplits_filename": str(path)})
    replica = load_replica_boosters(build_explainer(booster, X, Y), tmp_path)[0]
    assert replica.dump_model()["tree_info"][0]["tree_structure"]["split_feature"] == 1
    path.unlink()
    with pytest.raises(ValueError, match=r"splits\.json', does not exist"):
        build_explainer(booster, X, Y)
