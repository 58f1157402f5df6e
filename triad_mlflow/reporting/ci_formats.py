"""The gate's result for CI systems: Markdown for a pull request, and JUnit XML for a test view."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from triad_mlflow.evaluation.summary_types import GateSummary
from triad_mlflow.reporting.formatting import (
    format_channel_mass,
    format_check_limit,
    format_check_title,
    format_check_value,
    format_verdict,
    get_check_result,
)

_MAX_MARKDOWN_CHECKS = 50
_MARKDOWN_RESULTS = {"pass": "pass", "warn": "**warn**", "fail": "**FAIL**"}
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def escape_markdown(value: object) -> str:
    """Return text that renders literally, without markup, links, mentions or table breaks."""
    text = " ".join(str(value).split())
    # Entities for these, because MLflow's renderer does not support their backslash forms.
    text = re.sub(r"[$&<@]|:(?=\S)", lambda match: f"&#{ord(match[0])};", text)
    text = re.sub(r"[!*>\[-`|~]|(?<!&)#", r"\\\g<0>", text)
    return re.sub(r"&#64;|(?<=www)(?=\.)", r"\g<0>&#8203;", text)


def render_markdown(
    summary: GateSummary, report_url: str | None = None, promotion_blockers: Sequence[str] = ()
) -> str:
    """Return the verdict, the findings and the checks as Markdown."""
    headline, sentence = format_verdict(summary)
    name = escape_markdown(summary["model"]["name"])
    checks = summary["checks"]
    table = ["| Result | Check | Value | Limit |", "| --- | --- | ---: | --- |"]
    for check in checks[:_MAX_MARKDOWN_CHECKS]:
        result = _MARKDOWN_RESULTS[get_check_result(check)]
        title = escape_markdown(format_check_title(check))
        table.append(
            f"| {result} | {title} | {format_check_value(check)} | {format_check_limit(check)} |"
        )

    paragraphs = [
        f"### TRIAD gate: {headline}",
        f"{name} on {summary['rows']:,} rows. {escape_markdown(sentence)}",
    ]
    if promotion_blockers:
        paragraphs.append(f"**Not promoted:** {escape_markdown('; '.join(promotion_blockers))}.")
    paragraphs += [
        f"Contributions to the score: {escape_markdown(format_channel_mass(summary))}.",
        "\n".join(f"- {escape_markdown(finding['text'])}" for finding in summary["findings"]),
        "\n".join(table),
    ]
    if len(checks) > _MAX_MARKDOWN_CHECKS:
        paragraphs.append(f"{len(checks) - _MAX_MARKDOWN_CHECKS} more checks are in the report.")
    if report_url:
        paragraphs.append(f"[Full report]({report_url})")
    return "\n\n".join(paragraphs) + "\n"


def render_junit(summary: GateSummary, promotion_blockers: Sequence[str] = ()) -> str:
    """Return a test case per check, and a failed one if a requested promotion was blocked."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=f"triad: {summary['model']['name']}")
    for check in summary["checks"]:
        name = f"{format_check_title(check)} {check['limit']}"
        value = format_check_value(check)
        case = ElementTree.SubElement(
            suite, "testcase", classname=f"triad.{check['scope']}", name=name
        )
        if not check["passed"]:
            message = f"Value: {value}. Limit: {check['limit']}."
            ElementTree.SubElement(case, "failure", message=message)
        elif check["warning"]:
            output = ElementTree.SubElement(case, "system-out")
            output.text = f"Warning. Value: {value}; {check['warning']}."
    if promotion_blockers:
        case = ElementTree.SubElement(suite, "testcase", classname="triad.record", name="promotion")
        ElementTree.SubElement(case, "failure", message="; ".join(promotion_blockers))
    failure_count = len(suite.findall("testcase/failure"))
    suite.attrib |= {"tests": str(len(suite)), "failures": str(failure_count), "errors": "0"}
    ElementTree.indent(root)
    xml = ElementTree.tostring(root, "unicode", xml_declaration=True)
    return _INVALID_XML_CHARACTERS.sub("?", xml) + "\n"
