"""The oracle judges a row unless the declared precision could rightly change its choice of experts."""

from contextlib import closing

import numpy as np
import pytest

from tests.support.sound_backends import Plain, Tiled
from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.harness.experts import random_routing, showing_the_routing
from tokenplane_conformance.harness.rig import Rig

NEAR = 1 + 2**-7  # The next bfloat16 after 1.
GROUPS = {"groups": 3, "top_groups": 1}


def chosen_experts(backend, logits, **options):
    """None if the row's output is undefined."""
    with closing(Claim(backend, {})) as claim:
        rig = Rig(claim, [0])
        kernel = showing_the_routing(rig, random_routing(rig, 1, len(logits), top_k=2, **options))
        rig.write(kernel.routing.logits, [logits])
        expected = rig.expected(kernel)[kernel.out]
    return None if np.isinf(expected.slack).all() else np.flatnonzero(expected.value).tolist()


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("logits", "options", "in_float32", "in_bfloat16"),
    [
        ([3, 1, NEAR, -2], {}, [0, 2], None),
        ([1, -2, NEAR, -2], {}, [0, 2], [0, 2]),  # Both are chosen, in either order.
        ([3, 1, 1, -2], {}, [0, 1], [0, 1]),  # An exact tie.
        ([1, 1, NEAR, -2], {}, [0, 2], None),
        ([3, 1, -np.inf, -2], {}, None, None),
        ([1, 0, NEAR, 0, -2, -2], GROUPS, [2, 3], None),
        ([1, 0, 0, 1, -2, -2], GROUPS, [0, 1], [0, 1]),
        ([4, 3, 1, 0, NEAR, 0], GROUPS | {"top_groups": 2}, [0, 1], [0, 1]),  # The second group gives no expert.
    ],
)
def test_only_a_near_tie_that_matters_leaves_a_row_undefined(logits, options, scoring, in_float32, in_bfloat16):
    found = [chosen_experts(backend, logits, scoring=scoring, **options) for backend in (Plain, Tiled)]
    assert found == [in_float32, in_bfloat16]
