"""Experts across the cpu backend's own boundaries: its panels of outputs, its waves of rows and its threads."""

from contextlib import closing

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.harness.experts import mixture, random_matrices, random_routing
from tokenplane_conformance.harness.rig import Rig
from tokenplane_cpu.native import usable_isas

INT4 = tp.QuantFormat(bits=4, group_size=32)
INT8 = tp.QuantFormat(bits=8, group_size=32)


@pytest.mark.parametrize("isa", usable_isas())
@pytest.mark.parametrize(
    ("width", "inner", "up", "gate", "down"),
    [(24, 43, "bfloat16", "float16", "float32"), (64, 43, INT4, INT8, "float16"), (45, 32, "float32", "float32", INT8)],
    ids=["floats", "quantised-up", "quantised-down"],
)
def test_a_row_has_the_same_bits_in_any_wave_on_any_number_of_threads(isa, width, inner, up, gate, down):
    # Each expert gets about 300 rows, which is more than one thread's wave and less than five threads'.
    rows, experts, results = 400, 4, set()
    for threads in (1, 5):
        with closing(Claim("cpu", {"isa": isa, "threads": threads})) as claim:
            rig = Rig(claim, [0])
            routing = random_routing(rig, rows, experts, top_k=3)
            kernel = mixture(rig, routing, width, inner, storage=up, down_storage=down, biases=("up", "down"))
            kernel = attrs.evolve(kernel, gate=random_matrices(rig, experts * inner, width, gate))
            rig.run(kernel)
            together = rig.contents(kernel.out)
            results.add(together.tobytes())

            last = attrs.evolve(
                kernel,
                x=rig.buffer(rig.contents(kernel.x)[-1:]),
                routing=attrs.evolve(routing, logits=rig.buffer(rig.contents(routing.logits)[-1:])),
                out=rig.output(1, width),
            )
            rig.run(last)
            np.testing.assert_array_equal(rig.contents(last.out), together[-1:])
    assert len(results) == 1


def test_a_trace_survives_a_later_kernel_that_needs_a_larger_workspace():
    with closing(Claim("cpu", {"threads": 2})) as claim:
        rig = Rig(claim, [0])
        small = mixture(rig, random_routing(rig, 2, 4, top_k=2))
        trace = rig.device.capture([small])
        rig.run(mixture(rig, random_routing(rig, 100, 4, top_k=2), 256, 128))
        rig.replay(trace, [small])
