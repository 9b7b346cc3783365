"""The summary that ends a run."""

from collections.abc import Mapping

from tokenplane_conformance.reporting.report import Report
from tokenplane_conformance.running.catalogue import STATUSES


def summary(report: Report) -> str:
    if report["state"] != "usable":
        return f"{report['backend']} is {report['state']}, so no test ran: {report['reason']}"
    versions = report["versions"]
    about = ", ".join(filter(None, (versions["device"], versions["sdk"], versions["plugin"])))
    lines = [
        "",
        f"backend    {report['backend']} ({about})",
        f"ran on     {report['ran_on']}",
        f"precision  {report['precision']}",
        "",
        " " * 12 + "".join(f"{status.replace('_', ' '):>13}" for status in STATUSES),
    ]
    for name, family in report["families"].items():
        lines.append(_row(name, family["counts"], "core's default" if family["core_default"] else ""))
    lines.append("")
    for name, feature in report["features"].items():
        lines.append(_row(name, feature["counts"], feature["verdict"] or "not judged"))
    lines += [_row("all", report["counts"], ""), ""]
    for name, feature in report["features"].items():
        if feature["fallbacks"]:
            lines.append(f"fell back in {name}: {', '.join(feature['fallbacks'])}")
    if report["known_failures"]:
        lines.append(f"known failures: {report['known_failures']}")
    lines.append(f"verdict: {report['verdict'] or 'none, since not every dense test ran'}")
    return "\n".join(lines)


def _row(name: str, counts: Mapping[str, int], note: str) -> str:
    return (f"{name:12}" + "".join(f"{counts[status]:13}" for status in STATUSES) + f"   {note}").rstrip()
