"""Opens a backend and runs tests on it, in this process."""

import importlib
import json
import pkgutil
import runpy
import time
import traceback
import zlib
from collections import Counter
from collections.abc import Callable

import attrs
import importlib_metadata

import tokenplane as tp
from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.oracle.precision import Precision
from tokenplane_conformance.rules import NotDeclared, PartlyTried, RuleBroken
from tokenplane_conformance.running.claims import Claims
from tokenplane_conformance.running.messages import Case, Opening, Outcome, Target

_NOT_RAISED = "a hook does not raise on input within the declared limits"
_NOT_LOST = "a device is not lost on input within the declared limits"
_OPENS_CHIPS = "a device closes, and then opens with another tensor_parallel_size or raises UnsupportedError"
_FAMILY_HOOKS = {"page_tables": "fill_page_table", "traces": "capture_trace", "l2": "apply_l2_policy"}


class Executor:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._claims: Claims | None = None
        self._is_fresh = True

    def open(self, *, stand_in: bool = False) -> Opening:
        try:
            if stand_in:
                runpy.run_path(str(self._target.stand_in))
            backend = load_backend(self._target.backend)
            name = backend.partition(":")[0] if isinstance(backend, str) else ""
            if absence := _absence(backend, name):
                return absence
            self._claims = Claims(backend, self._target.options, self._target.tensor_parallel_size)
        except tp.InvalidInputError as error:
            return Opening(state="refused", reason=str(error))
        except Exception as error:
            if isinstance(error, tp.UnsupportedError) and (self._target.tensor_parallel_size or 1) > 1:
                return Opening(state="unavailable", reason=str(error))
            plain = isinstance(error, tp.TokenplaneError)
            return Opening(state="broken", reason=str(error) if plain else traceback.format_exc(limit=-3))
        claim = self._claims.main
        points = importlib_metadata.entry_points(group="tokenplane.backends", name=name)
        return Opening(
            state="usable",
            capabilities=json.loads(json.dumps(attrs.asdict(claim.capabilities), default=str)),
            precision=str(Precision.of(claim.capabilities)),
            distribution=", ".join(f"{point.dist.name} {point.dist.version}" for point in points if point.dist),
            contract_version=claim.plugin.contract_version,
            uses_the_host=_uses_the_host(claim),
            core_defaults=tuple(family for family, hook in _FAMILY_HOOKS.items() if not hasattr(claim.plugin, hook)),
        )

    def run(self, case: Case) -> Outcome:
        start, was_fresh = time.perf_counter(), self._is_fresh
        outcome = self._attempt(case)
        # A test of the envelope may have used much of its time, and is not repeated.
        if outcome.status == "failed" and not (was_fresh or outcome.needs_new_process or case.family == "envelope"):
            again = self._attempt(case)
            outcome = attrs.evolve(outcome, needs_new_process=again.needs_new_process)
            if again.status != "failed":
                note = "\nnote: it passes on a device that was just opened, so run the tests before it too"
                outcome = attrs.evolve(outcome, message=outcome.message + note)
        return attrs.evolve(outcome, seconds=time.perf_counter() - start)

    def close(self) -> None:
        if self._claims is not None:
            self._claims.close()

    def _attempt(self, case: Case) -> Outcome:
        assert self._claims is not None
        try:
            claim = self._claims.for_test(case)
        except NotDeclared as reason:
            return Outcome(status="unsupported", message=str(reason))
        except Exception as error:
            message = f"rule: {_OPENS_CHIPS}\n{traceback.format_exc(limit=-4)}"
            return Outcome(status="failed", cause="error", message=message, needs_new_process=_is_loss(error))
        test = getattr(importlib.import_module(case.module), case.function)
        rig = Rig(claim, [self._target.seed, zlib.crc32(case.id.encode())], self._target.envelope)
        self._is_fresh = False
        try:
            outcome = _judge(test, rig, case)
            if not claim.is_shared:
                claim.close()
            return attrs.evolve(outcome, reach=rig.reach)
        except RuleBroken as error:
            cause, message, lost = "rule", str(error), _is_loss(error)
        except (Exception, SystemExit) as error:
            lost = _is_loss(error)
            cause, rule = ("lost", _NOT_LOST) if lost else ("error", _NOT_RAISED)
            message = f"rule: {rule}\n{traceback.format_exc(limit=-4)}"
        try:
            claim.close()
        except Exception as error:  # The failure that led here is the one to report.
            lost = lost or _is_loss(error)
        self._is_fresh = True
        message = "\n".join(filter(None, (message.rstrip(), rig.failed_at)))
        return Outcome(status="failed", cause=cause, message=message, reach=rig.reach, needs_new_process=lost)


def _uses_the_host(claim: Claim) -> bool:
    capabilities = claim.capabilities
    return capabilities.lazy_memory and capabilities.ran_on == "hardware" and claim.plugin.cluster_resource is None


def _is_loss(error: BaseException | None) -> bool:
    """Whether a `DeviceLostError` is this error, or led to it."""
    return error is not None and (isinstance(error, tp.DeviceLostError) or _is_loss(error.__context__))


def _judge(test: Callable[..., None], rig: Rig, case: Case) -> Outcome:
    device = rig.device
    before = Counter(device.fallbacks)
    try:
        with rig.cleanup:
            test(rig=rig, **case.parameters)
    except NotDeclared as reason:
        return Outcome(status="unsupported", message=str(reason))
    except PartlyTried as reason:
        return Outcome(status="partial", message=str(reason), fallbacks=tuple(sorted(rig.fallbacks)))
    fallbacks = rig.fallbacks + (Counter(device.fallbacks) - before)
    if not rig.claim.is_shared:
        fallbacks.update(rig.claim.fallbacks())
    return Outcome(status="fell_back" if fallbacks else "passed", fallbacks=tuple(sorted(fallbacks)))


def load_backend(name: str) -> str | type[tp.Backend]:
    """The class that MODULE:CLASS or FILE.py:CLASS names. Any other name is an installed backend's."""
    source, _, member = name.rpartition(":")
    if not source or not member.isidentifier():
        return name
    try:
        found = runpy.run_path(source)[member] if source.endswith(".py") else pkgutil.resolve_name(name)
    except (ImportError, OSError, AttributeError, KeyError, ValueError, SyntaxError) as error:
        raise tp.InvalidInputError(f"backend {name} cannot be loaded: {type(error).__name__}: {error}") from error
    tp.checks.require(isinstance(found, type) and issubclass(found, tp.Backend), f"{name} is not a tokenplane.Backend")
    return found  # type: ignore[no-any-return]


def _absence(backend: str | type[tp.Backend], name: str) -> Opening | None:
    """Why there is nothing to open, if that is so."""
    if not isinstance(backend, str):
        probe = backend.probe()
        return None if probe.devices else Opening(state="unavailable", reason=probe.reason)
    info, index = tp.inspect_backend(name), backend.partition(":")[2]
    if info.state != "usable":
        return Opening(state="refused" if info.state == "missing" else info.state, reason=info.reason)
    if index.isdecimal() and int(index) >= info.devices:
        return Opening(state="unavailable", reason=f"it has {info.devices} devices, numbered from 0")
    return None
