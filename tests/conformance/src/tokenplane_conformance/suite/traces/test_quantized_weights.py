"""A trace reads every array of a quantised weight when it is replayed, and not when it is captured."""

import pytest

from tokenplane_conformance.harness.formats import each_feature, each_format
from tokenplane_conformance.harness.layer import capture
from tokenplane_conformance.harness.quantized import random_weight
from tokenplane_conformance.harness.quantized_kernels import multi_linear


@pytest.mark.parametrize("rows", [1, 17])
@each_feature
def test_a_replay_follows_new_inputs_and_a_new_weight(rig, feature, rows):
    """The two weights are equal during the capture, so they have one column order until the second is replaced."""
    for format in each_format(rig, feature):
        weight = random_weight(rig, format, 32, 2)
        kernel = multi_linear(rig, rig.normal(rows, weight.shape[1]), [weight, weight])
        (trace,), last = capture(rig, [kernel]), kernel.linears[-1]
        rig.replay(trace, [kernel])
        rig.write(last.x, rig.normal(*last.x.shape))
        rig.write(last.weight, random_weight(rig, format, 32, 2))
        rig.replay(trace, [kernel])
