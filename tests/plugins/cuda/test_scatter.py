"""Scatter, against a loop over its updates."""

import numpy as np
import pytest

from tokenplane import Purpose, kernels


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("bounds", [None, range(-1, 40)], ids=["unbounded", "bounded"])
@pytest.mark.parametrize("has_source", [False, True], ids=["values", "source"])
@pytest.mark.parametrize("shape", [(301,), (43, 7)], ids=str)
def test_only_the_valid_updates_are_stored(open_rig, capability, bounds, has_source, shape):
    rig = open_rig(capability=capability)
    before, source = rig.rng.integers(0, 40, 301), rig.rng.integers(-3, 43, 30)
    indices = [-1, -1, -(2**31), 2**31 - 1, *rig.rng.permutation(np.arange(-2, 303))]
    values = [*rig.rng.integers(-3, 43, len(indices) - 2), -(2**31), 2**31 - 1]
    expected = before.copy()
    for index, value in zip(indices, values, strict=True):
        if 0 <= index < len(before) and (not has_source or 0 <= value < len(source)):
            stored = source[value] if has_source else value
            if bounds is None or int(stored) in bounds:
                expected[index] = stored

    kernel = kernels.Scatter(
        out=rig.buffer(before.reshape(shape), Purpose.INPUT, "int32", bounds=bounds),
        updates=rig.buffer(np.transpose([indices, values]), Purpose.INPUT, "int32"),
        source=rig.buffer(source, dtype="int32") if has_source else None,
    )
    rig.device.launch(kernel)
    np.testing.assert_array_equal(rig.read(kernel.out).ravel(), expected)
    rig.verify_unchanged("a kernel changes nothing but its outputs", kernel.writes)
