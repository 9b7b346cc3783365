"""Runs the suite with no worker and no pytest session, which is quick enough for a hundred backends."""

import functools
from contextlib import closing
from unittest import mock

from tokenplane_conformance.reporting.report import build_report
from tokenplane_conformance.running import execution
from tokenplane_conformance.running.catalogue import FEATURES, selects
from tokenplane_conformance.running.messages import Envelope, Target
from tokenplane_conformance.running.session import Session

WHOLE, SMALL = Envelope(name="whole"), Envelope(name="small")
ONE_CHIP_FEATURES = tuple(feature for feature in FEATURES if feature != "tensor_parallel")


@functools.cache
def all_cases():
    session = Session("any")
    session.collect()
    return session.cases


def run_suite(backend, *selectors, stop_at_failure=False, envelope=None, seed=0, chips=None, **options):
    """The report of the tests that `selectors` name, in the whole envelope; or of all, in the small one."""
    envelope = envelope or (WHOLE if selectors else SMALL)
    name = getattr(backend, "__name__", backend)
    target = Target(backend=name, options=options, tensor_parallel_size=chips, envelope=envelope, seed=seed)
    outcomes = {}
    with (
        mock.patch.object(execution, "load_backend", return_value=backend),
        closing(execution.Executor(target)) as executor,
    ):
        opening = executor.open()
        assert opening.state == "usable", opening.reason
        for case in all_cases():
            if not selectors or any(selects(selector, case.id) for selector in selectors):
                outcomes[case.id] = executor.run(case)
                if stop_at_failure and outcomes[case.id].status == "failed":
                    break
    return build_report(target, opening, all_cases(), outcomes, lambda case: False)


def failures(report):
    return {test["id"]: test["message"] for test in report["tests"] if test["status"] == "failed"}


def verdicts(report):
    return {name: feature["verdict"] for name, feature in report["features"].items()}
