"""The summary that ends a run."""

from collections.abc import Mapping

from tokenplane_conformance.reporting.report import Report
from tokenplane_conformance.running.catalogue import FEATURES, STATUSES

_SHORTFALLS_SHOWN = 12
_NAME_WIDTH = max(map(len, FEATURES))


def summary(report: Report) -> str:
    if report["state"] != "usable":
        return f"{report['backend']} is {report['state']}, so no test ran: {report['reason']}"
    versions = report["versions"]
    about = ", ".join(filter(None, (versions["device"], versions["sdk"], versions["plugin"])))
    lines = [
        "",
        f"backend    {report['backend']} ({about})",
        f"ran on     {report['ran_on']}",
        f"chips      {chips_summary(report)}",
        f"precision  {report['precision']}",
        "",
        " " * _NAME_WIDTH + "".join(f"{status.replace('_', ' '):>13}" for status in STATUSES),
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
    lines += [f"envelope: {envelope_summary(report)}", *_shortfalls(report)]
    if report["known_failures"]:
        lines.append(f"known failures: {report['known_failures']}")
    lines.append(f"verdict: {report['verdict'] or 'none, since not every dense test ran'}")
    return "\n".join(lines)


def chips_summary(report: Report) -> str:
    """How many chips the tests ran on. For a run on one, it says what became of the tests of sharding."""
    chips = report["tensor_parallel_size"]
    if chips > 1:
        return f"{chips}, as one device"
    sharding = [test for test in report["tests"] if test["family"] == "sharding" and test["status"] != "not_run"]
    if not sharding:
        return "1"
    if all(test["status"] == "unsupported" for test in sharding):
        return f"1; tensor_parallel was not tested, since {sharding[0]['message']}"
    return "1, and 2 for tensor_parallel"


def envelope_summary(report: Report) -> str:
    envelope = report["envelope"]
    dimensions = envelope["dimensions"]
    if all(each["status"] == "not_run" for each in dimensions):
        return "not tested"
    if envelope["name"] == "small":
        return "small, so no dimension is proven at real sizes"
    ended = sum(each["status"] in ("passed", "fell_back") and each["proven"] == each["target"] for each in dimensions)
    return f"{ended} of {len(dimensions)} dimensions are proven to the end"


def _shortfalls(report: Report) -> list[str]:
    """A line for each dimension of the whole envelope that failed, or that the device could not finish."""
    if report["envelope"]["name"] != "whole":
        return []
    lines = []
    for each in report["envelope"]["dimensions"]:
        if each["status"] in ("failed", "partial"):
            reach = f"proven to {each['proven']:,} of {each['target']:,}" if each["target"] else "not proven"
            lines.append(f"  {each['subject']} {each['dimension']}: {reach}; {each['reason'] or 'failed'}")
    if len(lines) > _SHORTFALLS_SHOWN:
        lines[_SHORTFALLS_SHOWN:] = [f"  and {len(lines) - _SHORTFALLS_SHOWN} more: --report and --html show them all"]
    return lines


def _row(name: str, counts: Mapping[str, int], note: str) -> str:
    return (name.ljust(_NAME_WIDTH) + "".join(f"{counts[status]:13}" for status in STATUSES) + f"   {note}").rstrip()
