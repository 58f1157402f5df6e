"""Real `mlflow server`s, one with proxied artifacts and one behind a prefix, and a real browser."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import requests
from playwright.sync_api import expect, sync_playwright

import triad_mlflow as triad
from tests.helpers import (
    POLICY,
    ROOT,
    fit_kind,
    run_cli,
    run_server,
    run_tracking_server,
    skip_unless,
)

pytestmark = pytest.mark.system

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
LEGIBILITY_SCRIPT = Path(__file__).with_name("legibility.js").read_text("utf-8")
LONG_NAME = "bureau_revolving_accounts_{}_in_the_last_twenty_four_months"


def make_long_named_data(rows):
    """Return 60 features whose names and categories share a long prefix and suffix."""
    random = np.random.default_rng(0)
    x = random.normal(size=(60, rows))
    X = pd.DataFrame(
        {LONG_NAME.format(j): np.exp(x[j] * (1 + j % 3)) * 10.0 ** (j % 9 - 3) for j in range(60)}
    )
    for j in (0, 1):
        X[LONG_NAME.format(j)] = [
            LONG_NAME.format(f"type{k}") for k in np.digitize(x[j], np.linspace(-2, 2, 6 + 30 * j))
        ]
    X[LONG_NAME.format(2)] = np.where(
        x[2] > 0.5, random.choice([-9, -8, -7], rows), np.round(x[2] * 3) + 20
    )
    X[LONG_NAME.format(3)] = X[LONG_NAME.format(3)].mask(x[4] > 1)
    risk = x[:8].sum(axis=0) / 2 + x[0] * x[5] - 1
    return X, (random.logistic(size=rows) < risk) * 1


@pytest.fixture(scope="module")
def model():
    X, y = make_long_named_data(3000)
    fit = fit_kind("ebm", X[:1500], y[:1500], max_rounds=30, interactions=[(0, 5), (1, 6), (2, 3)])
    explainer = triad.TriadExplainer(
        fit, reasons=POLICY, missing_codes={LONG_NAME.format(2): [-9, -8, -7]}
    )
    return explainer, X.assign(bad=y)[1500:]


@pytest.fixture(scope="module", params=["", "/teams/risk"])
def server_url(request, model, empty_database, tmp_path_factory):
    """Yield a server's URL, once `credit` version 1 is validated, approved and monitored."""
    directory, prefix = tmp_path_factory.mktemp("server"), request.param
    with (
        run_tracking_server(directory, empty_database, prefix=prefix) as url,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("MLFLOW_TRACKING_URI", url)
        patch.setenv("MLFLOW_EXPERIMENT_ID", "0")
        mlflow.set_tracking_uri(url)
        mlflow.set_registry_uri(None)
        direct = (directory / "direct").as_uri() if prefix else None
        experiment = mlflow.set_experiment(experiment_id=mlflow.create_experiment("review", direct))
        assert experiment.artifact_location.startswith("file:" if prefix else "mlflow-artifacts:")
        with mlflow.start_run():
            triad.log_model(model[0], registered_model_name="credit")
        model[1].to_parquet(directory / "holdout.parquet")
        (directory / "policy.yaml").write_text(
            "limits: {roc_auc: {min: 0.6}}\nfeatures: {'*': {psi: {max: 9}}}"
        )
        (directory / "card.yaml").write_text("owner: Retail risk\ndata_period: 2026")
        command = [
            "evaluate",
            "models:/credit/1",
            directory / "holdout.parquet",
            "--target=bad",
            "--policy",
            directory / "policy.yaml",
        ]
        run_cli(*command)
        triad.approve("models:/credit/1", "Fit for use", by="Ann")
        output = run_cli(
            *command,
            f"--segment={LONG_NAME.format(0)}",
            "--promote=champion",
            "--baseline=models:/credit/1",
            "--card",
            directory / "card.yaml",
        )
        assert f"Report: {url}/#/experiments/" in output
        year = pd.concat([model[1]] * 4, ignore_index=True)
        month = year.index * 12 // len(year) + 1
        year[LONG_NAME.format(4)] *= np.where(month > 8, 1e4, 1)
        year = year.assign(
            day=[f"2026-{number:02}" for number in month], bad=year["bad"].mask(month > 10)
        )
        options = {
            "target": "bad",
            "policy": ROOT / "examples/policy.yaml",
            "segments": LONG_NAME.format(0),
        }
        triad.monitor("models:/credit/1", year[month != 3], time="day", **options)
        yield url


@contextmanager
def open_browser_page(url):
    skip_unless(CHROMIUM, "Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.context.route(
            lambda address: address.startswith("http") and not address.startswith(url),
            lambda route: route.abort(),
        )
        yield page


def assert_legible(frame):
    page = frame.content_frame.locator("html")
    for width in (390, 514, 1100):
        frame.evaluate(
            f"x => x.style.cssText = 'width: {width}px; min-width: {width}px; height: 700px'"
        )
        expect(page).to_have_js_property("offsetWidth", width)
        assert page.evaluate(LEGIBILITY_SCRIPT) == []


@pytest.mark.parametrize("server_url", [""], indirect=True)
def test_promoted_model_is_served_from_tracking_server(server_url, model, tmp_path):
    command = [
        "mlflow",
        "models",
        "serve",
        "-m",
        "models:/credit@champion",
        "--env-manager",
        "local",
    ]
    with run_server(*command, cwd=tmp_path) as url:
        response = requests.post(
            f"{url}/invocations", model[1].to_csv(), headers={"Content-Type": "text/csv"}
        )
    assert response.json()["predictions"] == model[0].predict(model[1]).tolist()


def test_version_page_links_to_legible_validation_report(server_url):
    with open_browser_page(server_url) as page:
        page.goto(f"{server_url}/#/models/credit")
        expect(page.get_by_text("Monitoring in breach")).to_be_visible(timeout=60_000)
        page.goto(f"{server_url}/#/models/credit/versions/1")
        link = page.get_by_role("link", name="Open the report")
        expect(link).to_be_visible(timeout=60_000)
        expect(page.locator("body")).not_to_contain_text("<!--")
        with page.expect_popup() as opened:
            link.click()
        frame = opened.value.locator("iframe[class*=html]")
        report = frame.content_frame
        expect(report.locator(".verdict strong")).to_have_text("Passed", timeout=60_000)
        run = mlflow.MlflowClient().get_model_version("credit", "1").tags["triad.run_id"]
        for fact in (run, server_url, "Retail risk", "2026", "holdout.parquet", "approved by Ann"):
            expect(report.locator("#file")).to_contain_text(fact)

        last = report.get_by_text("Limits of the method")
        assert report.locator("nav a").count() == report.locator("h2").count() == 14
        opened.value.emulate_media(media="print")
        expect(last).to_be_visible()
        opened.value.emulate_media(media="screen")
        expect(last).to_be_hidden()
        report.locator("nav a").last.click()
        expect(report.locator("#provenance h2")).to_be_in_viewport()
        expect(last).to_be_visible()

        assert_legible(frame)
        assert report.locator("svg[role=img]").count() > 60
        assert report.locator(".fall").count() == 4

        report.locator("head").evaluate(
            "x => x.innerHTML += '<style>text, td {font-size: 60px !important}</style>'"
        )
        kinds = {
            fault.partition(":")[0] for fault in report.locator("html").evaluate(LEGIBILITY_SCRIPT)
        }
        assert {"clipped", "overlap", "broken"} <= kinds


def test_version_page_links_to_legible_monitoring_report(server_url):
    with open_browser_page(server_url) as page:
        page.goto(f"{server_url}/#/models/credit/versions/1")
        link = page.get_by_role("link", name="Monitored on")
        expect(link).to_be_visible(timeout=60_000)
        with page.expect_popup() as opened:
            link.click()
        frame = opened.value.locator("iframe[class*=html]")
        trends = frame.content_frame
        expect(trends.locator(".verdict strong")).to_have_text(
            "In breach since September 2026", timeout=60_000
        )
        expect(trends.locator(".findings")).to_contain_text(
            f"From September 2026, “{LONG_NAME.format(4)}” is out of range"
        )
        expect(trends.locator("#periods tr").nth(3)).to_contain_text("absent")
        trends.locator("nav a").last.click()
        expect(trends.get_by_text("Runs, newest first")).to_be_visible()
        assert_legible(frame)
        assert trends.locator("svg[role=img]").count() > 20
