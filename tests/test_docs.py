"""Run the manual's examples, verify its worked example, and check its links."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import lightgbm as lgb
import mlflow
import pandas as pd
import pytest
import yaml
from scipy.special import expit

import triad_mlflow as triad
from tests.helpers import ROOT, run_cli
from triad_mlflow.cli.main import main
from triad_mlflow.evaluation.config import ModelCard
from triad_mlflow.evaluation.policy import Policy
from triad_mlflow.reasons.codebook import CodeBook

DOCS_DIRECTORY = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS_DIRECTORY.glob("*.md"))]
# The worked example prints three decimals.
ROUNDING_TOLERANCE = 5e-4


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def read_tables(page):
    """Return each Markdown table of `page` as a list of rows, without its header."""
    return [
        [[value.strip() for value in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
        for table in re.findall(r"(?:^\|.*\n)+", page.read_text("utf-8"), re.MULTILINE)
    ]


def parse_commands(script):
    """Return the arguments of each `triad-mlflow` command in a shell script."""
    lines = script.replace("\\\n", " ").splitlines()
    return [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("triad-mlflow ")
    ]


def run_python_blocks(page):
    """Run the Python blocks of `page` in order, and return their shared namespace."""
    namespace = {}
    for code in read_code_blocks(page, "python"):
        exec(code, namespace)
    return namespace


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", ["README.md", "docs/wrapping-a-model.md", "docs/gate.md", "docs/monitoring.md"]
)
def test_python_blocks_log_a_loadable_model(store, path):
    run_python_blocks(ROOT / path)
    (model,) = mlflow.search_logged_models(output_format="list")
    assert triad.load_model(model.model_uri).feature_names


@pytest.mark.slow
def test_readme_commands_run_in_order_and_write_decisions(store):
    X, y, *_ = triad.synthetic.make_credit_portfolio(8000)
    X = X.astype({"housing": "category", "purpose": "category"})
    model = lgb.LGBMClassifier(num_leaves=4, verbose=-1).fit(X[:5000], y[:5000])
    model_uri = mlflow.lightgbm.log_model(model, name="m", pip_requirements=[]).model_uri
    for _ in range(3):
        mlflow.register_model(model_uri, "pd")
    X.assign(bad=y)[:5000].to_csv("training.csv", index=False)
    X.assign(bad=y)[5000:].to_csv("holdout.csv", index=False)
    X[5000:].to_csv("march.csv", index_label="application_id")
    X[5000:].assign(applied=["2026-01-31", "2026-02-28"] * 1500).to_parquet("2026.parquet")
    shutil.copytree(ROOT / "examples", "examples")

    for arguments in parse_commands("".join(read_code_blocks(ROOT / "README.md", "sh"))):
        run_cli(*arguments)

    assert pd.read_csv("decisions.csv")["application_id"].tolist() == list(range(5000, 8000))


@pytest.mark.slow
def test_tutorial_outputs_match_its_text(store, quick_reports, capsys):
    namespace = {}
    outputs = {}
    text = (DOCS_DIRECTORY / "tutorial.md").read_text("utf-8")
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, namespace)
        elif language == "yaml":
            Path("policy.yaml").write_text(code)
        elif language == "sh":
            for command, *arguments in parse_commands(code):
                if command == "approve":
                    run_cli("promote", "models:/credit/1", "champion", code=1)
                expected_exit_code = 1 if command == "monitor" else 0
                outputs[command] = run_cli(command, *arguments, code=expected_exit_code)

    assert re.search("Most of the contribution of .*“Time”", outputs["evaluate"])
    assert re.search("Most of the contribution of .*“Debt”", outputs["evaluate"])
    assert re.search(
        r"! From May 2026, “Income” is out of range.*low data support", outputs["monitor"]
    )
    features = namespace["production"][namespace["X"].columns]
    probabilities = namespace["model"].predict_proba(features)[:, 1]
    assert namespace["decisions"]["adverse"].tolist() == (probabilities >= 0.4).tolist()
    entry_kinds = triad.history("models:/credit@champion")["kind"].tolist()
    assert entry_kinds == ["gate", "approval", "promotion", "monitor"]


def test_documented_commands_use_existing_options():
    script = "".join(block for page in PAGES for block in read_code_blocks(page, "sh"))
    documented_options = [
        (command, argument)
        for command, *arguments in parse_commands(script)
        for argument in arguments
        if argument.startswith("-")
    ]
    assert ("evaluate", "--markdown") in documented_options
    for command, option in documented_options:
        parameters = main.commands[command].params
        assert any(option in parameter.opts for parameter in parameters), (command, option)


@pytest.mark.system
def test_github_workflow_promotes_only_after_approval(store, registered, holdout):
    jobs = yaml.safe_load((ROOT / "examples/github_gate.yml").read_text())["jobs"]
    assert jobs["promote"]["needs"] == "gate"
    assert "environment" in jobs["promote"]
    holdout.to_parquet("holdout.parquet")
    Path("policy.yaml").write_text("approvals: 1\n" + Path("loose.yaml").read_text())
    environment = os.environ | {
        "MODEL": registered,
        "BASELINE": registered,
        "GITHUB_ACTOR": "actor",
        "GITHUB_OUTPUT": "outputs",
        "GITHUB_REPOSITORY": "repository",
        "GITHUB_RUN_ID": "run_id",
        "GITHUB_STEP_SUMMARY": "step_summary",
    }

    def run_job(name, **variables):
        steps = [step["run"] for step in jobs[name]["steps"] if "name" in step]
        script = "\n".join(["gh() { echo reviewer; }", *steps])
        subprocess.run(
            ["bash", "-eo", "pipefail", "-c", script], env=environment | variables, check=True
        )

    run_job("gate")
    assert "Passed" in Path("step_summary").read_text("utf-8")
    run_cli("promote", registered, "champion", code=1)
    run_job("promote", GATE_RUN=Path("outputs").read_text().strip().removeprefix("run="))
    actors = triad.history("models:/credit@champion")["actor"].tolist()
    assert actors == ["actor", "reviewer", "actor"]


def test_documented_policy_card_and_codebook_are_valid():
    (policy,) = read_code_blocks(DOCS_DIRECTORY / "gate.md", "yaml")
    (card,) = read_code_blocks(DOCS_DIRECTORY / "report.md", "yaml")
    (codebook,) = read_code_blocks(DOCS_DIRECTORY / "reasons.md", "yaml")
    assert Policy.from_source(yaml.safe_load(policy)).baseline
    assert ModelCard.from_source(yaml.safe_load(card)).limitations
    assert CodeBook.from_source(yaml.safe_load(codebook)).factors["payment_history"].missing_codes


@pytest.mark.slow
def test_credit_example_passes_gate_and_is_promoted(store, capsys):
    runpy.run_path(str(ROOT / "examples/credit_data.py"))
    assert "passed:" in capsys.readouterr().out
    assert store.get_model_version_by_alias("credit", "champion").tags["triad.verdict"] == "passed"


@pytest.mark.slow
def test_worked_example_matches_logged_tables_and_explanation(store):
    page = DOCS_DIRECTORY / "worked-example.md"
    namespace = run_python_blocks(page)
    lookup_table, score_table, reason_table = read_tables(page)
    bins, support, baselines = (
        pd.read_csv(Path(namespace["tables"], f"{name}.csv"))
        for name in ("bins", "support", "baselines")
    )
    explanation = namespace["explainer"].explain(namespace["applicant"])

    total_contribution = 0.0
    total_density = 0.0
    for (feature, bin_label, *documented_values), channels in zip(
        lookup_table, explanation.channels.itertuples(), strict=True
    ):
        value = namespace["applicant"][feature]
        bin_row = bins[(bins["feature"] == feature) & (bins["bin"] == bin_label)].squeeze()
        local_support = 1.0
        if isinstance(value, int):
            assert bin_row["lower"] <= value < bin_row["upper"]
            ranges = support.query("feature == @feature and lower <= @value < upper")
            local_support = min([1.0, *ranges["s"]])
        supported = local_support * bin_row["w"] * bin_row["f"]
        density = bin_row["f"] - supported
        expected = [0.0, density, supported] if value is None else [supported, density, 0.0]
        assert [float(text) for text in documented_values] == pytest.approx(
            [bin_row["f"], bin_row["w"], local_support, *expected], abs=ROUNDING_TOLERANCE
        )
        assert expected == pytest.approx([channels.I, channels.D, channels.M], abs=1e-12)
        total_contribution += bin_row["f"]
        total_density += density

    intercept = namespace["result"].summary["model"]["intercept"]
    score = intercept + total_contribution
    assert [float(text) for _, text in score_table] == pytest.approx(
        [intercept, score, expit(score), expit(score - total_density)], abs=ROUNDING_TOLERANCE
    )
    assert baselines["population"].abs().max() < 1e-12
    assert [row[:3] for row in reason_table] == [
        [reason.feature, f"{reason.shortfall:.3f}", reason.subtype]
        for reason in explanation.reasons()[0]
    ]


def test_api_page_lists_exactly_the_public_names():
    text = (DOCS_DIRECTORY / "api.md").read_text("utf-8")
    names = re.findall(r"^::: triad_mlflow\.(\S+)", text, re.MULTILINE)
    assert sorted(names) == sorted(triad.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for link in re.findall(r'(?:\]\(|src=")([^)"\s]+)[)"]', page.read_text("utf-8")):
        path, _, anchor = link.partition("#")
        assert (page.parent / path).exists(), link
        if anchor:
            text = (page.parent / (path or page.name)).read_text("utf-8")
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], link
