"""A recurrent kernel is not idempotent, so a trace must run it exactly once in a replay, and never in a capture."""

import attrs
import pytest

from tokenplane import Buffer, kernels
from tokenplane_conformance.harness.layer import AddsOnTheHost, capture
from tokenplane_conformance.harness.states import Recurrence, each_kind

pytestmark = pytest.mark.recurrent


@pytest.mark.essential
@each_kind
def test_a_capture_advances_no_state_and_each_replay_advances_it_once(rig, kind):
    layer = Recurrence(rig, kind)
    full = layer.turns([(3, 1), (1, 1), (9, 1)], decode=True)
    step = layer.step(full, decode=True)
    (trace,) = capture(rig, [step.kernel])
    rig.device.wait()
    rig.verify_unchanged("a capture records a step without running it")
    for turns in (full, full[::-1], full[-1:], [], [turn._replace(first=0) for turn in full[:2]], full):
        step.load(turns)
        rig.replay(trace, [step.kernel])


@each_kind
def test_a_prefill_trace_captured_on_padding_reads_the_present_lengths_and_constants(rig, kind):
    layer = Recurrence(rig, kind)
    full = layer.turns([(0, 6), (64, 6)], decode=False)
    step = layer.step(full, decode=False)
    step.load([])
    (trace,) = capture(rig, [step.kernel])
    for turns in (full, [turn._replace(rows=2) for turn in full[::-1]]):
        step.load(turns)
        rig.replay(trace, [step.kernel])
        for constant in (field for field in layer.fields.values() if isinstance(field, Buffer)):
            rig.write(constant, rig.normal(*constant.shape))


@pytest.mark.parametrize("kind", ["delta", "scan"])
@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
def test_a_convolution_feeds_a_recurrence_through_scratch(rig, kind, split):
    if split:
        rig.claim.reopen(extensions=[AddsOnTheHost()])
    layer = Recurrence(rig, kind)
    before = Recurrence(rig, "conv", (layer.widths["x"], 4))
    turns = layer.turns([(0, 1), (0, 1)], decode=True)
    first, second = (each.step(turns, decode=True) for each in (before, layer))
    mixed = rig.output(*first.kernel.out.shape, name="convolved", scratch=True)
    step = [
        attrs.evolve(first.kernel, out=mixed),
        kernels.Add(x=mixed, y=mixed, out=mixed, live=first.live),
        attrs.evolve(second.kernel, x=mixed),
    ]
    (trace,) = capture(rig, step)
    for position in range(3):
        for each in (first, second):
            each.load([turn._replace(first=position) for turn in turns])
        rig.replay(trace, step)
