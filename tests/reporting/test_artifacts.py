"""What the logged files show, and what they must not."""

import csv
import json
import re
from collections import Counter
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

import triad_mlflow as triad
from tests.evaluation.helpers import HOLDOUT, X, Y, compute_summary, run_evaluation
from tests.helpers import POLICY, fit_kind
from tests.monitoring.helpers import (
    DRAWS,
    FEATURES,
    STARTER_POLICY,
    TRAINING,
    YEAR,
    get_survey_explainer,
    run_monitor,
)
from triad_mlflow.evaluation.config import ModelCard
from triad_mlflow.reporting.artifacts import write_gate_evidence, write_gate_report
from triad_mlflow.reporting.ci_formats import render_junit, render_markdown
from triad_mlflow.reporting.html import render_monitor_report

MARKUP_NAMES = ["<script>alert(1)</script>", "=1+1", "$x^$", "收入|[a](b)*"]


class Page(HTMLParser):
    """The tag counts, the link targets and the text of an HTML document."""

    def __init__(self, html):
        super().__init__()
        self.tag_counts = Counter()
        self.links = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tag_counts[tag] += 1
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def write_artifacts(directory, explainer, frame, target=None, **options):
    evaluation = run_evaluation(explainer, frame, target=target, **options)
    write_gate_evidence(evaluation, directory)
    write_gate_report(evaluation.summary, directory)
    return evaluation.summary, Page((directory / "report.html").read_text(encoding="utf-8"))


@pytest.mark.slow
def test_gate_artifacts_markup_in_names_is_escaped(kind, tmp_path):
    X, y, *_ = triad.synthetic.make_additive(800)
    X["level"] = np.array(MARKUP_NAMES)[np.digitize(X["x1"], [-1, 0, 1])]
    X = X.set_axis(MARKUP_NAMES, axis=1)
    summary, page = write_artifacts(
        tmp_path,
        triad.TriadExplainer(fit_kind(kind, X, y), reasons=POLICY),
        X,
        policy={
            "features": {"*": {"psi": {"max": -1}}},
            "segments": {MARKUP_NAMES[3]: {"mass_D": {"max": 0}}},
        },
        show_values=True,
        id_column=MARKUP_NAMES[3],
        card=ModelCard(owner=MARKUP_NAMES[0], limitations=MARKUP_NAMES),
    )
    markdown = Page(MarkdownIt().enable("table").render(render_markdown(summary)))
    test_cases = ElementTree.fromstring(render_junit(summary)).iter("testcase")
    junit_names = " ".join(case.get("name") for case in test_cases)
    for name in MARKUP_NAMES:
        assert name in page.text
        assert name in markdown.text
        assert name in junit_names
    assert not {"script", "a", "em"} & markdown.tag_counts.keys()
    assert (page.tag_counts["script"], page.tag_counts["em"]) == (1, 0)  # The script is report.js.
    assert all(re.fullmatch("#[a-z]+", link) for link in page.links)
    values = {
        value
        for path in tmp_path.glob("*.csv")
        for row in csv.reader(path.read_text("utf-8").splitlines())
        for value in row
    }
    assert "'=1+1" in values
    assert not [value for value in values if value.startswith("=")]
    assert ("approximate" in page.text) == (kind == "lgbm")
    assert ("pair terms" in page.text) == (kind == "ebm")


def test_monitor_report_markup_in_names_is_escaped():
    name = "<img src=x onerror=alert(1)>"
    X = TRAINING[FEATURES].rename(columns={"husby": name})
    fit = triad.fit_lgbm_gam(X, TRAINING["bad"], n_bags=2)
    explainer = triad.TriadExplainer(fit, reasons=get_survey_explainer().policy)
    frame = YEAR[:3000].assign(**{name: np.nan}, race=np.where(DRAWS[:3000] < 0.4, name, "b"))
    result = run_monitor(frame, explainer=explainer, policy=STARTER_POLICY, segments=["race"])
    page = render_monitor_report(result.summary)
    assert "<img" not in page
    assert "&lt;img" in page


@pytest.mark.slow
def test_gate_artifacts_include_applicant_values_only_on_request(
    kind, portfolio, holdout, tmp_path
):
    X, y = portfolio
    X = X.assign(annual_income=X["annual_income"].mask(X.index == 0, 765_432))  # The maximum.
    explainer = triad.TriadExplainer(fit_kind(kind, X, y), reasons=POLICY)
    frame = holdout.assign(annual_income=987_654, housing="secret-castle", id="secret-id")
    frame.loc[:3, "region"] = "secret-island"

    def find_leaks(directory, **options):
        write_artifacts(directory, explainer, frame, target="bad", segments=["region"], **options)
        text = "".join(path.read_text("utf-8") for path in directory.glob("*.*"))
        return {
            value
            for value in ("987,654", "987654.", "765432.", "765432,", "765,432", "secret")
            if any(prefix + value in text for prefix in '" ,>')
        }

    assert not find_leaks(tmp_path / "default")
    leaks = find_leaks(tmp_path / "requested", show_values=True, id_column="id")
    assert leaks == {"987,654", "secret"}
    default, requested = (
        (tmp_path / name / "waterfalls/typical.png").read_bytes()
        for name in ("default", "requested")
    )
    assert default != requested


@pytest.mark.slow
@pytest.mark.usefixtures("quick_reports")
def test_gate_artifacts_omit_category_of_one_training_row(kind, tmp_path):
    training = X.assign(Job=X["Job"].astype(object).mask(X.index == X.index[0], "astronaut"))
    reasons = triad.ReasonPolicy("lower_is_better", cutoff=0.3, points=triad.Points(600, 50, 20))
    explainer = triad.TriadExplainer(fit_kind(kind, training, Y), reasons=reasons)
    summary, _ = write_artifacts(tmp_path, explainer, HOLDOUT, target="bad")
    assert "freelance" in json.dumps(summary["shapes"]["Job"])
    for path in tmp_path.rglob("*.*"):
        assert b"astronaut" not in path.read_bytes(), path.name


@pytest.mark.slow
@pytest.mark.parametrize("objective", [None, "regression"])
@pytest.mark.parametrize("row_count", [1, 300])
def test_gate_report_degenerate_data_renders_without_nan(kind, objective, row_count, tmp_path):
    X, y, *_ = triad.synthetic.make_additive(300)
    X = X.assign(
        empty=np.nan,
        constant=3,
        blank=pd.Series([None] * 300, dtype="category"),
        rare=(X.index == 0) * 1e12,
        many=(X.index % 40).astype(str),
        infinite=X["x1"].mask(X.index == 5, np.inf),
    )
    explainer = triad.TriadExplainer(fit_kind(kind, X, y, objective=objective))
    frame = X.assign(y=y)[:row_count]
    summary, page = write_artifacts(
        tmp_path, explainer, frame, target="y", baseline=explainer.state, baseline_name="old"
    )
    assert json.loads((tmp_path / "summary.json").read_text("utf-8")) == summary
    assert "No policy applied" in page.text
    assert not {"nan", "None", "nan%"} & set(page.text.split())


def test_gate_report_constant_model_renders(tmp_path):
    X = pd.DataFrame({"a": np.ones(40)})
    explainer = triad.TriadExplainer(fit_kind("gam", X, np.arange(40) % 3 == 0), reasons=POLICY)
    assert explainer.explain(X).to_frame()["KR"].tolist() == [None] * 40
    summary, _ = write_artifacts(tmp_path, explainer, X)
    assert (summary["metrics"]["mass_D"], summary["metrics"]["no_adverse_factor_rate"]) == (None, 1)


@pytest.mark.usefixtures("quick_reports")
def test_gate_report_verdict_lists_each_failure_with_enough_digits(explainers, holdout, tmp_path):
    auc = compute_summary(explainers["gam"], holdout)["metrics"]["roc_auc"]
    limit = round(auc + 2e-6, 6)
    policy = {"features": {"*": {"psi": {"max": -1}}}, "limits": {"roc_auc": {"min": limit}}}
    _, page = write_artifacts(tmp_path, explainers["gam"], holdout, target="bad", policy=policy)
    verdict = page.text[
        page.text.index("11 of 13 checks failed") : page.text.index("What stands out")
    ]
    assert "Drift (PSI) fails 10 times" in verdict
    value, bound = re.search(r"AUC: (\S+), and must be at least (\S+)\.", verdict).groups()
    assert float(value) < float(bound) == limit


@pytest.mark.slow
@pytest.mark.usefixtures("quick_reports")
def test_gate_report_regression_mentions_no_applicant(portfolio, holdout, tmp_path):
    X, _ = portfolio
    fit = fit_kind("gam", X.drop(columns="loan_amount"), X["loan_amount"], objective="regression")
    explainer = triad.TriadExplainer(fit, reasons=triad.ReasonPolicy("higher_is_better"))
    summary, page = write_artifacts(tmp_path, explainer, holdout, target="loan_amount")
    assert summary["reasons"]
    assert "applicant" not in page.text
