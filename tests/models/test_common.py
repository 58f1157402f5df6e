"""The checks that every kind of model must pass."""

import pickle
import pickletools
import zipfile

import mlflow
import numpy as np
import pandas as pd
import pytest

import triad_mlflow as triad
from tests.helpers import get_channel_matrix, run_cli, sum_channels
from tests.models import kinds
from tests.models.helpers import (
    X_TRAIN,
    assert_reference_verified,
    format_trust_options,
    log_source_model,
    mark_slow_kinds,
    reconstruct_score,
    save_explainer,
)
from tests.models.kinds import (
    CREDIT_FEATURES,
    CUSTOM_STEPS_PATH,
    IS_BAD,
    KINDS,
    TEST_ROWS,
    TRAINING_ROWS,
)
from tests.models.reference_contributions import compute_expected_contributions
from triad_mlflow.tracking.serving import get_output_fields

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module", params=mark_slow_kinds(KINDS))
def name(request):
    return request.param


@pytest.fixture(scope="module")
def explainer(name):
    return kinds.get_explainer(name)


@pytest.fixture(scope="module")
def X(name):
    """Test rows with some nulls, some amounts far out of range and some unseen categories."""
    X = CREDIT_FEATURES[TEST_ROWS][:400].copy()
    is_missing, is_outlier, is_unseen = np.random.default_rng(0).random((3, len(X))) < 0.05
    X.loc[is_missing, "Seniority"] = np.nan
    X.loc[is_outlier, "Amount"] *= 30
    # A `category` column cannot hold a value that is not among its categories.
    X.loc[is_unseen, "Job"] = (
        np.nan if KINDS[name].typed is kinds.cast_to_categories else "astronaut"
    )
    return KINDS[name].typed(X)


@pytest.fixture(scope="module")
def explanation(explainer, X):
    return explainer.explain(X)


def test_explainer_reports_features_mode_and_verified_reference(name, explainer, X):
    assert explainer.feature_names == [*X, *KINDS[name].derived_features]
    assert explainer.mode == KINDS[name].mode
    assert_reference_verified(explainer)


def test_explain_output_matches_source(name, explainer, X, explanation):
    expected = kinds.predict_with_source(kinds.get_source_model(name), X)
    is_float32_regressor = expected.dtype == np.float32 and KINDS[name].y is not IS_BAD
    tolerance = 2e-7 if is_float32_regressor else 1e-12
    np.testing.assert_allclose(explanation.output, expected, rtol=tolerance)
    is_adverse = expected >= explainer.policy.cutoff
    np.testing.assert_array_equal(explanation.decisions["adverse"], is_adverse)
    assert explainer.explain(X[5:6]).output == pytest.approx(explanation.output[5], rel=1e-12)
    assert len(explainer.explain(X[:0]).to_frame(channels=True)) == 0


def test_replica_totals_equal_sum_of_replica_contributions(explainer, explanation):
    engine = explainer.state.engine
    batch = explanation.scored.batch
    actual = engine.compute_replica_totals(batch, explanation.attribution, slice(None))
    np.testing.assert_allclose(
        actual, engine.compute_replica_contributions(batch).sum(axis=1), atol=1e-9
    )


def test_flip_probability_is_highest_near_cutoff(explainer, explanation):
    probability = explanation.flip_chance
    assert ((probability >= 0) & (probability <= 1)).all()
    by_distance = probability[np.argsort(np.abs(explanation.output - explainer.policy.cutoff))]
    assert by_distance[:10].mean() > 0.15
    assert np.median(by_distance[200:]) < 0.15


def test_channels_sum_to_contributions_and_score(explanation):
    contributions = explanation.contributions.to_numpy()
    scale = max(1, np.abs(explanation.score).max())
    np.testing.assert_allclose(sum_channels(explanation), contributions, rtol=0, atol=1e-12 * scale)
    np.testing.assert_allclose(reconstruct_score(explanation), explanation.score, atol=1e-5 * scale)
    for channel in "IDM":
        assert (get_channel_matrix(explanation, channel) * np.sign(contributions) >= 0).all()


def test_channels_null_has_no_information_and_value_no_missingness(X, explanation):
    is_missing = X.isna().to_numpy()
    input_count = X.shape[1]
    assert not get_channel_matrix(explanation, "I")[:, :input_count][is_missing].any()
    assert not get_channel_matrix(explanation, "M")[:, :input_count][~is_missing].any()


def test_shrinkage_weight_is_bounded_and_near_zero_out_of_range(X, explanation):
    weights = get_channel_matrix(explanation, "w")
    assert ((weights >= 0) & (weights <= 1)).all()
    is_outlier = (X["Amount"] > 3 * CREDIT_FEATURES["Amount"].max()).to_numpy()
    assert weights[is_outlier, X.columns.get_loc("Amount")].max() < 0.01


def test_density_mass_on_unmodified_rows_is_moderate(name, explainer):
    explanation = explainer.explain(KINDS[name].typed(CREDIT_FEATURES[TEST_ROWS]))
    assert 0.02 < triad.metrics.channel_mass(explanation)["D"] < 0.4


def test_contributions_match_library(name, explainer, X):
    if "ebm" in name:
        X = X.dropna()
    X = X[:150]
    actual = sum_channels(explainer.explain(X))
    source = kinds.get_source_model(name)
    expected = compute_expected_contributions(source, X, explainer.feature_names).to_numpy()
    if explainer.mode == "exact":
        # Exact terms are centred on the training rows, so only differences are comparable.
        actual = actual - actual[0]
        expected = expected - expected[0]
    tolerance = 5e-6 if "XGBoost" in repr(explainer) else 1e-9
    scale = max(1, np.abs(actual).max())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def test_pyfunc_output_matches_explainer_and_signature(name, X, explanation, get_saved_path):
    pyfunc = mlflow.pyfunc.load_model(get_saved_path(name))
    actual = pyfunc.predict(X, {"output": "channels", "stability": True})
    expected = explanation.to_frame(channels=True, stability=True)
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)
    assert list(actual) == list(get_output_fields(pyfunc.get_raw_model().state, "channels"))


@pytest.mark.slow
def test_save_model_rebuilt_explainer_has_same_manifest(name, get_saved_path, tmp_path):
    rebuilt = kinds.build_kind_explainer(name)
    path = save_explainer(rebuilt, tmp_path / "model", KINDS[name].custom_types)
    expected = (get_saved_path(name) / "manifest.json").read_text()
    assert (path / "manifest.json").read_text() == expected


def read_decoded_contents(path):
    """Return a file's content as searchable byte strings, with one per member of an archive."""
    if path.suffix == ".parquet":
        values = pd.read_parquet(path).to_numpy().ravel()
        return [repr([np.hstack([*np.ravel(value), 0]).tolist() for value in values]).encode()]
    if path.suffix in (".skops", ".npz"):
        with zipfile.ZipFile(path) as archive:
            return [archive.read(member) for member in archive.namelist()]
    return [path.read_bytes()]


def contains_pickle(content):
    """Return whether `content` is a pickle, or a NumPy array of objects, which embeds one."""
    if content.startswith(b"\x93NUMPY"):
        return b"|O" in content[:99]
    try:
        return content.startswith(pickle.PROTO) and bool(list(pickletools.genops(content)))
    except ValueError:
        return False


def test_save_model_stores_no_pickle_and_no_training_row(name, get_saved_path):
    contents = []
    for path in get_saved_path(name).rglob("*"):
        if path.is_file() and path.suffix != ".whl":
            contents += read_decoded_contents(path)
    assert not any(map(contains_pickle, contents))

    all_bytes = b"".join(contents)
    stored_amounts = {
        amount
        for amount in X_TRAIN["Amount"][:300]
        if np.float64(amount).tobytes() in all_bytes or repr(amount)[:13].encode() in all_bytes
    }
    # The thresholds of histogram boosting are training values.
    for (tree,) in getattr(kinds.get_source_model(name), "_predictors", ()):
        stored_amounts -= set(tree.nodes["num_threshold"])
    assert len(stored_amounts) <= 2  # A minimum, a maximum or a median may be stored.


def log_kind(name):
    """Log the library's model of this kind with its own flavor, and return the URI."""
    kind = KINDS[name]
    options = {}
    if kind.flavor == "sklearn":
        options["serialization_format"] = "cloudpickle"
    if kind.custom_types:
        options["code_paths"] = [str(CUSTOM_STEPS_PATH)]
    return log_source_model(getattr(mlflow, kind.flavor), kinds.get_source_model(name), **options)


@pytest.mark.slow
def test_wrap_logged_model_matches_source(name, X, store, quick_reports):
    kind = KINDS[name]
    source_uri = log_kind(name)
    kind.typed(X_TRAIN).assign(y=kind.y[TRAINING_ROWS]).to_csv("rows.csv", index=False)
    trust_options = format_trust_options(kind.custom_types)
    options = ["--bad=1"] if kind.y is IS_BAD else ["--bad=high", "--cutoff=1500"]
    if "ebm" not in name:
        options.append("--n-bags=2")
    run_cli("wrap", source_uri, "rows.csv", "--target=y", "--register=m", *options, *trust_options)

    X.assign(y=kind.y[TEST_ROWS][: len(X)]).to_csv("test.csv", index=False)
    run_cli("explain", "models:/m/1", "test.csv", "-o", "output.parquet", *trust_options)
    records = pd.read_parquet("output.parquet")
    actual = records["probability" if "probability" in records else "prediction"]
    np.testing.assert_allclose(
        actual, kinds.predict_with_source(kinds.get_source_model(name), X), rtol=2e-7
    )

    result = triad.evaluate(
        "models:/m/1",
        "test.csv",
        target="y",
        baseline=source_uri,
        trial=True,
        trusted_types=kind.custom_types,
    )
    assert result.summary["model"]["reference"] == "verified"
    assert result.metrics["triad/baseline/score_shift_abs"] < 1e-6 * max(1, actual.max())
    assert result.metrics["triad/baseline/flipped_rate"] == 0
