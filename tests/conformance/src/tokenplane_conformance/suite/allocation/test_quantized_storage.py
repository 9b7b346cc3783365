import numpy as np
import pytest

from tokenplane import Purpose
from tokenplane_conformance.harness.quantized import each_width, formats, random_weight
from tokenplane_conformance.rules import expect


@pytest.mark.parametrize("purpose", ["weight", "embedding"])
@each_width
def test_a_quantized_buffer_round_trips_and_copies(rig, bits, purpose):
    for format in formats(rig, bits):
        given = random_weight(rig, format, 37, 3)
        source, target = (rig.buffer(data, Purpose(purpose)) for data in (given, random_weight(rig, format, 37, 3)))
        rig.device.copy(source, target)
        for buffer in (source, target):
            found = rig.device.read_quantized(buffer)
            for part in ("values", "scales", "zeros"):
                same = np.array_equal(getattr(found, part), getattr(given, part))
                expect(same, "a quantised buffer holds exactly what was written", f"other {part} in {buffer}")
