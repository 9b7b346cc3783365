"""Under `overlaps_steps`, the engine reads a step's results from a pinned buffer while the next step is queued."""

import numpy as np
import pytest

from tokenplane import kernels
from tokenplane_conformance.harness.layer import capture
from tokenplane_conformance.rules import needs

RULE = "a read of a pinned buffer gives what was copied to it, whatever has been queued since"


@pytest.mark.parametrize("overwritten_by", ["launch", "replay", "write"])
@pytest.mark.parametrize("result", ["tokens", "floats"])
def test_a_pinned_buffer_keeps_a_result_that_later_work_overwrites(rig, result, overwritten_by):
    needs(rig.capabilities.overlaps_steps, "it does not declare overlaps_steps")
    device, rows = rig.device, rig.rows(8)
    x = rig.buffer(rig.normal(rows, 64), name="x")
    if result == "tokens":
        kernel = kernels.Argmax(x=x, out=rig.output(rows, dtype="int32"))
    else:
        kernel = kernels.Add(x=x, y=x, out=rig.output(rows, 64))
    out = kernel.out
    pinned = [rig.buffer(np.zeros(out.shape), dtype=out.dtype, memory="pinned", name=name) for name in ("even", "odd")]
    (trace,) = capture(rig, [kernel])

    def submit(step):
        rig.write(x, rig.normal(rows, 64))
        expected = rig.expected(kernel)[out]
        if overwritten_by == "launch":
            device.launch(kernel)
        elif overwritten_by == "replay":
            device.replay(trace)
        else:
            device.write(out, expected.value.astype(out.spec.numpy_dtype))
        device.copy(out, pinned[step % 2])
        return expected

    earlier = submit(0)
    for step in range(1, 5):
        later = submit(step)
        buffer = pinned[(step - 1) % 2]
        earlier.check(rig.read(buffer), RULE, buffer)
        earlier = later
    earlier.check(rig.read(pinned[0]), RULE, pinned[0])
