"""Faults in L2 policy."""

import attrs

import tokenplane as tp
from tests.conformance_selftest.backends.registry import caught_by
from tests.support.low_precision import rounded
from tests.support.sound_backends import Plain, held
from tokenplane import hookimpl


def replace_top(backend, **fields):
    grants = backend._l2._grants
    grants[-1] = attrs.evolve(grants[-1], **fields)
    return grants[-1]


@caught_by("l2")
class NeverRestoresTheSetAside(Plain):
    @hookimpl
    def restore_l2_policy(self, grant):
        super().restore_l2_policy()
        replace_top(self, set_aside_bytes=grant.set_aside_bytes)


@caught_by("l2")
class ResetsInPlaceOfRestoringTheOuterPolicy(Plain):
    @hookimpl
    def restore_l2_policy(self):
        super().restore_l2_policy()
        self._l2._grants[-1] = tp.L2Grant()


@caught_by("l2")
class RestoresWhatAnEmptyGrantNeverChanged(Plain):
    @hookimpl
    def apply_l2_policy(self, policy):
        return tp.L2Grant() if policy.set_aside_bytes == 0 else super().apply_l2_policy(policy)

    @hookimpl
    def restore_l2_policy(self):
        if len(self._l2._grants) > 1:
            super().restore_l2_policy()


@caught_by("l2")
class LetsTheOutermostPolicyWin(Plain):
    @hookimpl
    def l2_state(self):
        outermost = self._l2._grants[:2][-1]
        return attrs.evolve(super().l2_state(), window_bytes=outermost.window_bytes, hit_ratio=outermost.hit_ratio)


@caught_by("l2")
class ReportsTheSetAsideThatWasAskedFor(Plain):
    @hookimpl
    def apply_l2_policy(self, policy):
        grant = super().apply_l2_policy(policy)
        return attrs.evolve(grant, set_aside_bytes=policy.set_aside_bytes or grant.set_aside_bytes)


@caught_by("l2")
class RunsItsWindowPastTheRows(Plain):
    @hookimpl
    def apply_l2_policy(self, policy):
        return super().apply_l2_policy(attrs.evolve(policy, start=0))


@caught_by("l2")
class TakesAutoForOne(Plain):
    @hookimpl
    def apply_l2_policy(self, policy):
        return super().apply_l2_policy(attrs.evolve(policy, hit_ratio=1) if policy.hit_ratio == "auto" else policy)


@caught_by("l2")
class TakesARatioOfZeroForTheDefault(Plain):
    @hookimpl
    def apply_l2_policy(self, policy):
        return super().apply_l2_policy(attrs.evolve(policy, hit_ratio=policy.hit_ratio or 0.8))


@caught_by("l2")
class NarrowsWhatItKeepsInFastMemory(Plain):
    @hookimpl
    def apply_l2_policy(self, policy):
        held(policy.buffer)[:] = rounded(held(policy.buffer), "float16")
        return super().apply_l2_policy(policy)


@caught_by("l2")
class NeverWritesFastMemoryBack(Plain):
    @hookimpl
    def apply_l2_policy(self, policy):
        return attrs.evolve(super().apply_l2_policy(policy), handle=held(policy.buffer).copy())

    @hookimpl
    def restore_l2_policy(self, policy, grant):
        held(policy.buffer)[:] = grant.handle
        super().restore_l2_policy()


@caught_by("l2")
class LosesItsWindowInACapture(Plain):
    @hookimpl
    def capture_trace(self, step):
        replace_top(self, window_bytes=0)
        return super().capture_trace(step)


@caught_by("l2")
class DeclaresFastMemoryAndGrantsNone(Plain):
    @hookimpl
    def apply_l2_policy(self, policy):
        return super().apply_l2_policy(attrs.evolve(policy, set_aside_bytes=0))
