"""The report as one HTML page that needs no other file."""

from collections import defaultdict
from typing import Any

import jinja2

from tokenplane_conformance.reporting.report import Report
from tokenplane_conformance.reporting.terminal import chips_summary, envelope_summary
from tokenplane_conformance.running.catalogue import FAMILIES, STATUSES


def render_page(report: Report) -> str:
    matrix: dict[str, dict[str, list[Any]]] = {family: defaultdict(list) for family in report["families"]}
    for test in report["tests"]:
        file = test["id"].partition("/test_")[2].partition(".py")[0]
        matrix[test["family"]][file.replace("_", " ")].append(test)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tokenplane_conformance.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    template = environment.get_template("page.html.jinja")
    subjects = defaultdict(list)
    for dimension in report["envelope"]["dimensions"]:
        subjects[dimension["subject"]].append(dimension)
    return template.render(
        report=report,
        matrix=matrix,
        families=FAMILIES,
        statuses=STATUSES,
        subjects=subjects,
        chips_summary=chips_summary(report),
        envelope_summary=envelope_summary(report),
    )
