"""A gate that fails, is killed or is raced at each of its writes.

On a SQLite store. A long run (TRIAD_FUZZ) uses a real tracking server, which is four times slower.
"""

import multiprocessing
import os
import signal
import socket
from contextlib import contextmanager
from itertools import count, cycle, product
from pathlib import Path

import mlflow
import pytest
from mlflow import MlflowException
from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

import triad_mlflow as triad
from tests.helpers import run_cli, run_tracking_server

pytestmark = [
    pytest.mark.usefixtures("quick_reports"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]

LOOSE_POLICY, STRICT_POLICY = (
    {"limits": {"roc_auc": {"min": 0.6}}},
    {"limits": {"roc_auc": {"min": 0.99}}},
)


IS_LONG_RUN = "TRIAD_FUZZ" in os.environ


@pytest.fixture
def real_server(store, empty_database, tmp_path_factory, monkeypatch):
    """Use a tracking server with workspaces."""
    directory = tmp_path_factory.mktemp("server")
    with run_tracking_server(directory, empty_database, "--enable-workspaces") as url:
        monkeypatch.setenv("MLFLOW_WORKSPACE", "risk")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        monkeypatch.delenv("MLFLOW_EXPERIMENT_ID")
        mlflow.set_tracking_uri(url)
        mlflow.create_workspace("risk")
        mlflow.set_experiment("gates")
        yield


@pytest.fixture
def register_model(store, saved, request):
    """Return a function that registers a new model with two versions, the first as champion."""
    if IS_LONG_RUN or "real_server" in request.fixturenames:
        request.getfixturevalue("real_server")
    explainer, client, numbers = triad.load_model(saved["gam"]), mlflow.MlflowClient(), count()

    def register_new_model():
        # Another source gives another digest, so that no breach carries over.
        name = f"credit{next(numbers)}"
        explainer.state.provenance["source"] = {"uri": name}
        with mlflow.start_run():
            source = triad.log_model(explainer)
        client.create_registered_model(name)
        for _ in range(2):
            client.create_model_version(name, source.model_uri, model_id=source.model_id)
        client.set_registered_model_alias(name, "champion", 1)
        return f"models:/{name}/2"

    return register_new_model


@pytest.fixture
def run_gate(_holdout, no_reports):
    return lambda uri, policy, **options: triad.evaluate(
        uri, _holdout[:300], target="bad", policy=policy, **options
    )


@contextmanager
def run_before_write(number, action):
    """Call `action` just before the write with this number, and yield the names of the writes."""
    client, writes = mlflow.MlflowClient(), []

    def wrap_write(name, write):
        def count_and_write(*arguments, **keywords):
            if len(writes) != number:
                writes.append(name)
                if len(writes) == number:
                    action()
            return write(*arguments, **keywords)

        return count_and_write

    stores = client._tracking_client.store, client._get_registry_client().store
    with pytest.MonkeyPatch.context() as patch:
        for store_class in [*map(type, stores), LocalArtifactRepository, HttpArtifactRepository]:
            for name in dir(store_class):
                if name.startswith(("create_", "set_", "log_", "update_", "delete_")):
                    patch.setattr(store_class, name, wrap_write(name, getattr(store_class, name)))
        yield writes


def get_champion(uri):
    return int(
        mlflow.MlflowClient().get_model_version_by_alias(uri.split("/")[1], "champion").version
    )


def get_runs(uri):
    client = mlflow.MlflowClient()
    return {
        run_id: client.get_run(run_id).to_dictionary() for run_id in triad.history(uri)["run_id"]
    }


def list_verdicts(uri):
    return triad.history(uri)["verdict"].tolist()


def raise_server_error():
    raise MlflowException("The server is unavailable.")


def run_interrupted(command, number, failure_mode):
    if failure_mode == "fails":
        with (
            run_before_write(number, raise_server_error),
            pytest.raises(MlflowException, match="unavailable"),
        ):
            command()
        return

    def run_until_killed():
        with run_before_write(number, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            command()

    (child := multiprocessing.get_context("fork").Process(target=run_until_killed)).start()
    child.join(60)
    assert child.exitcode == -signal.SIGKILL


def assign_failure_modes(numbers):
    """Alternate between failing and being killed. A long run does both at every write."""
    modes = ["fails", "is killed"]
    return product(numbers, modes) if IS_LONG_RUN else zip(numbers, cycle(modes))


def list_distinct_writes(command):
    """Return all writes, and their numbers without the middle ones of a series of tags."""
    with run_before_write(None, None) as writes:
        command()
    return writes, [
        number for number in range(1, len(writes) + 1)
        if len(set(writes[max(number - 2, 0) : number + 1])) > 1
    ]  # fmt: skip


@pytest.mark.slow
def test_promotion_interrupted_at_any_write_matches_log_and_can_be_rerun(register_model, run_gate):
    def run_promoting_gate(uri):
        return run_gate(uri, LOOSE_POLICY, promote="champion", override="Too tight")

    def register_breached_model():
        run_gate(uri := register_model(), STRICT_POLICY)
        return uri

    first = register_breached_model()
    writes, numbers = list_distinct_writes(lambda: run_promoting_gate(first))
    move_number = writes.index("set_registered_model_alias") + 1
    for number, failure_mode in assign_failure_modes(numbers):
        uri = register_breached_model()
        earlier = get_runs(uri)
        run_interrupted(lambda uri=uri: run_promoting_gate(uri), number, failure_mode)
        if failure_mode == "is killed" and number == move_number + 1:
            assert (get_champion(uri), list_verdicts(uri)[-1]) == (2, "incomplete")
        else:
            assert get_champion(uri) == (2 if "allowed" in list_verdicts(uri) else 1), writes[
                number - 1
            ]
        if "passed" not in list_verdicts(uri):
            with pytest.raises(triad.NotAllowedError):
                triad.promote(uri, "champion")
        earlier = get_runs(uri) | earlier
        assert (run_promoting_gate(uri).promoted, get_champion(uri)) == ("champion", 2)
        assert earlier.items() <= get_runs(uri).items()


@pytest.mark.slow
def test_breach_interrupted_after_run_creation_blocks_promotion(register_model, run_gate):
    def register_passed_model():
        run_gate(uri := register_model(), LOOSE_POLICY)
        return uri

    first = register_passed_model()
    for number, failure_mode in assign_failure_modes(
        list_distinct_writes(lambda: run_gate(first, STRICT_POLICY))[1][1:]
    ):
        uri = register_passed_model()
        earlier = get_runs(uri)
        run_interrupted(lambda uri=uri: run_gate(uri, STRICT_POLICY), number, failure_mode)
        with pytest.raises(triad.NotAllowedError, match="breach"):
            triad.promote(uri, "champion")
        assert not run_gate(uri, STRICT_POLICY).passed
        tags = mlflow.MlflowClient().get_model_version(*uri.split("/")[1:]).tags
        assert (tags["triad.verdict"], get_champion(uri)) == ("breached", 1)
        assert earlier.items() <= get_runs(uri).items()


@pytest.mark.slow
def test_breach_during_promotion_prevents_or_rolls_back_move(register_model, run_gate):
    run_gate(first := register_model(), LOOSE_POLICY)
    writes, numbers = list_distinct_writes(lambda: triad.promote(first, "champion"))
    for number in numbers[: numbers.index(writes.index("set_registered_model_alias") + 1) + 1]:
        run_gate(uri := register_model(), LOOSE_POLICY)
        with run_before_write(number, lambda uri=uri: run_gate(uri, STRICT_POLICY)):
            assert "breach" in run_cli("promote", uri, "champion", code=1)
        page = mlflow.MlflowClient().get_model_version(*uri.split("/")[1:])
        assert (get_champion(uri), list_verdicts(uri)[-1]) == (1, "not moved")
        assert page.description.startswith("Validation failed (TRIAD review)")
    # If the breach comes later, the gate reports the alias.
    assert list(run_gate(first, STRICT_POLICY).aliases) == ["champion"]


@pytest.mark.slow
def test_pass_does_not_resolve_concurrent_breach(register_model, holdout):
    uri, policy = register_model(), {"limits": {"rows": {"min": 100}}}

    def iter_batches():
        triad.evaluate(uri, holdout[:50], policy=policy)
        yield holdout

    result = triad.evaluate(uri, iter_batches(), policy=policy, promote="champion")
    assert (result.passed, result.promoted, get_champion(uri)) == (True, None, 1)


@pytest.mark.system
def test_links_on_server_with_workspaces_include_workspace(real_server, register_model, run_gate):
    result = run_gate(uri := register_model(), LOOSE_POLICY)
    assert result.report_url.endswith(f"{result.run_id}/artifacts/triad/report.html?workspace=risk")
    page = mlflow.MlflowClient().get_model_version(*uri.split("/")[1:]).description
    assert page.count("](#/") == page.count("?workspace=risk)") > 0


def test_evaluate_command_unreachable_server_removes_output_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    for name in ("j.xml", "rows.csv"):
        Path(name).write_text("Passed")
    before = mlflow.get_tracking_uri()
    with socket.socket() as closed:  # Bound by this test, and never listening.
        closed.bind(("127.0.0.1", 0))
        mlflow.set_tracking_uri(f"http://127.0.0.1:{closed.getsockname()[1]}")
        try:
            run_cli(
                "evaluate", "models:/a/1", "rows.csv", "--experiment=b", "--junit=j.xml", code=2
            )
        finally:
            mlflow.set_tracking_uri(before)
    assert not Path("j.xml").exists()
