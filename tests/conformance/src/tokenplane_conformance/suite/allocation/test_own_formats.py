"""The formats to which a backend rounds float weights itself."""

import pytest

from tokenplane import kernels
from tokenplane_conformance.harness.memory import expect_declared_size
from tokenplane_conformance.harness.own_formats import accept_rounding, each_own_format, own_format_spec, rounded_weight


@pytest.mark.parametrize("largest", [0.015, 30.0])
def test_weights_are_kept_about_as_exactly_as_their_bits_allow(rig, largest):
    for name in each_own_format(rig):
        rounded_weight(rig, own_format_spec(rig, name, 37, 50), largest)


@pytest.mark.parametrize("rows", [1, 32])
def test_a_product_uses_the_weights_that_a_read_gives(rig, rows):
    for name in each_own_format(rig):
        weight = rounded_weight(rig, own_format_spec(rig, name, 96, 128))
        x = rig.buffer(rig.normal(rig.rows(rows), 128), name="x")
        rig.run(kernels.Linear(x=x, weight=weight, out=rig.output(x.shape[0], 96)))


def test_a_weight_is_copied_and_is_written_in_parts(rig):
    for name in each_own_format(rig):
        source, target = (rounded_weight(rig, own_format_spec(rig, name, 96, 64)) for _ in range(2))
        rig.device.copy(source, target)
        accept_rounding(rig, target, rig.contents(source))
        rig.write(target, rig.rng.uniform(-1, 1, (32, 64)), 32)
        accept_rounding(rig, target, rig.contents(target))
        rig.verify_unchanged("writing to a copy leaves its source as it is")


def test_a_weight_takes_the_declared_bits(rig):
    for name in each_own_format(rig):
        rule = "a weight in an own format takes at most an eighth more than its declared bits"
        expect_declared_size(rig, own_format_spec(rig, name, 4096, 4096), rule)
