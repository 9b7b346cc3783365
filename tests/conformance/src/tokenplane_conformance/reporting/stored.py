"""Opens a JSON report that this release or an earlier one wrote."""

from pathlib import Path

import jinja2

from tokenplane import InvalidInputError, UnsupportedError, checks
from tokenplane_conformance.reporting.page import render_page
from tokenplane_conformance.reporting.report import FORMAT_VERSION, Report, count
from tokenplane_conformance.reporting.terminal import summary
from tokenplane_engine.files import read_json


def read_report(path: Path) -> Report:
    report = read_json(path)
    version = report.get("format_version")
    if not checks.is_integer(version) or version < 1:
        raise InvalidInputError(f"{path} is not a conformance report: it has no format_version")
    if version > FORMAT_VERSION:
        raise UnsupportedError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: upgrade Tokenplane"
        )
    try:  # Whatever the two renderings need is all that there is to it.
        if version == 1:
            _add_envelope(report)
        report.setdefault("tensor_parallel_size", 1)
        summary(report).encode(), render_page(report).encode()
        is_whole = report["counts"] == count(report["tests"]) and checks.is_integer(report["known_failures"])
        is_whole &= isinstance(report["envelope"]["is_whole"], bool)
    except (LookupError, TypeError, ValueError, AttributeError, jinja2.TemplateError) as error:
        raise InvalidInputError(f"the report {path} is damaged: {type(error).__name__}: {error!s:.80}") from error
    checks.require(is_whole, f"the report {path} is damaged: its counts are not those of its tests")
    return report


def _add_envelope(report: Report) -> None:
    """Format 1 had no envelope, so no test was partial and no dimension was proven."""
    for part in (report, *report["features"].values(), *report["families"].values()):
        part["counts"]["partial"] = 0
    report["envelope"] = {"name": None, "is_whole": False, "dimensions": []}
