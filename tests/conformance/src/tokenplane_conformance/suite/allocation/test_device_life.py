"""Probing, opening, threads and closing."""

from concurrent.futures import ThreadPoolExecutor

import tokenplane as tp
from tokenplane import kernels
from tokenplane_conformance.harness.layer import capture
from tokenplane_conformance.harness.memory import MIB, spec_of
from tokenplane_conformance.rules import expect


def doubling(rig):
    x = rig.buffer(rig.normal(1, 64))
    return kernels.Add(x=x, y=x, out=rig.output(1, 64))


def test_probing_does_not_disturb_an_open_device(rig):
    kernel = doubling(rig)
    probe = rig.claim.plugin.probe()
    expect(probe.devices > 0, "probing finds a device without claiming it", probe)
    rig.run(kernel)


def test_any_thread_may_call_the_hooks(rig):
    kernel = doubling(rig)
    with ThreadPoolExecutor(1) as other:
        other.submit(rig.run, kernel).result()
        (trace,) = other.submit(capture, rig, [kernel]).result()
    rig.write(kernel.x, rig.normal(1, 64))
    rig.replay(trace, [kernel])


def test_closing_gives_the_device_back_with_everything_in_it(rig):
    def cycle():
        device = rig.claim.reopen()
        expect(device.capabilities == rig.capabilities, "a device declares the same each time that it opens")
        kernel = doubling(rig)
        rig.allocate(spec_of(MIB, rig))
        rig.run(kernel)
        rig.cleanup.enter_context(device.l2_policy(tp.L2Policy(buffer=kernel.x)))
        device.replay(*capture(rig, [kernel]))

    before = rig.device.l2_state()
    for _ in range(3):
        cycle()
    after = rig.claim.reopen().l2_state()
    expect(after == before, "closing a device undoes its L2 policies", f"{before}, then {after}")
    rig.run(doubling(rig))
