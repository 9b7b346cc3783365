"""The report, as the plain data that its JSON holds, and the verdicts in it."""

import platform
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any, TypeAlias

import importlib_metadata

from tokenplane import CONTRACT_VERSION
from tokenplane_conformance.running.catalogue import FAMILIES, FEATURES, STATUSES
from tokenplane_conformance.running.messages import Case, Opening, Outcome, Target

FORMAT_VERSION = 2

_NOT_RUN = Outcome(status="not_run")

Report: TypeAlias = dict[str, Any]
Tests: TypeAlias = Sequence[Mapping[str, Any]]


def verdict(tests: Tests) -> str | None:
    """Of one feature set's tests. There is none if some did not run, unless another failed."""
    statuses = {test["status"] for test in tests}
    if "failed" in statuses:
        return "failed"
    if "not_run" in statuses or not tests:
        return None
    essential = {test["status"] for test in tests if test["essential"]}
    return "native" if essential == {"passed"} else "fallback"


def count(tests: Tests) -> dict[str, int]:
    return {status: sum(test["status"] == status for test in tests) for status in STATUSES}


def build_report(
    target: Target,
    opening: Opening,
    cases: Sequence[Case],
    outcomes: Mapping[str, Outcome],
    is_known: Callable[[Case], bool],
) -> Report:
    tests = [_entry(target, case, outcomes.get(case.id, _NOT_RUN), is_known(case)) for case in cases]
    features = {}
    for feature in FEATURES:
        own = [test for test in tests if test["feature"] == feature]
        fallbacks = sorted({kernel for test in own for kernel in test["fallbacks"]})
        features[feature] = {"verdict": verdict(own), "counts": count(own), "fallbacks": fallbacks}
    counts, capabilities = count(tests), opening.capabilities
    return {
        "format_version": FORMAT_VERSION,
        "backend": target.backend,
        "options": dict(target.options),
        "tensor_parallel_size": capabilities.get("tensor_parallel_size", target.tensor_parallel_size or 1),
        "seed": target.seed,
        "state": opening.state,
        "reason": opening.reason,
        "ran_on": capabilities.get("ran_on"),
        "verdict": "failed" if counts["failed"] or opening.state == "broken" else features["dense"]["verdict"],
        "counts": counts,
        "known_failures": sum(test["known_failure"] for test in tests),
        "features": features,
        "families": {
            family: {
                "counts": count([test for test in tests if test["family"] == family]),
                "core_default": family in opening.core_defaults,
            }
            for family in FAMILIES
        },
        "envelope": _envelope(target, cases, outcomes),
        "precision": opening.precision,
        "capabilities": capabilities,
        "versions": {
            "suite": importlib_metadata.version("tokenplane-conformance"),
            "core": importlib_metadata.version("tokenplane"),
            "contract": CONTRACT_VERSION,
            "plugin": opening.distribution,
            "plugin_contract": opening.contract_version,
            "sdk": capabilities.get("sdk_version"),
            "device": capabilities.get("device_name"),
            "python": platform.python_version(),
            "numpy": importlib_metadata.version("numpy"),
            "platform": platform.platform(),
        },
        "finished": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "seconds": round(sum(outcome.seconds for outcome in outcomes.values()), 2),
        "tests": tests,
    }


def _envelope(target: Target, cases: Sequence[Case], outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
    own = {case.id: outcomes.get(case.id, _NOT_RUN) for case in cases if case.family == "envelope"}
    statuses = {outcome.status for outcome in own.values()}
    return {
        "name": target.envelope.name,
        "is_whole": bool(own) and not target.envelope.is_small and not statuses & {"failed", "partial", "not_run"},
        "dimensions": [_dimension(case, own[case.id]) for case in cases if "dimension" in case.parameters],
    }


def _dimension(case: Case, outcome: Outcome) -> dict[str, Any]:
    reach = outcome.reach
    return {
        "id": case.id,
        "subject": case.parameters["subject"],
        "dimension": case.parameters["dimension"],
        "status": outcome.status,
        "target": reach.target if reach else None,
        "proven": reach.proven if reach else 0,
        "declined": list(reach.declined) if reach else [],
        "reason": outcome.message if outcome.status in ("partial", "unsupported") else "",
    }


def _entry(target: Target, case: Case, outcome: Outcome, is_known: bool) -> dict[str, Any]:
    failed = outcome.status == "failed"
    return {
        "id": case.id,
        "family": case.family,
        "feature": case.feature,
        "essential": case.essential,
        "status": outcome.status,
        "cause": outcome.cause,
        "message": outcome.message,
        "fallbacks": list(outcome.fallbacks),
        "known_failure": failed and is_known,
        "reproduce": target.command(case.id) if failed else "",
        "seconds": round(outcome.seconds, 3),
    }
