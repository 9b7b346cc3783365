"""Quantised buffers, in each format that the backend declares."""

import pytest

from tokenplane import BufferSpec, Purpose
from tokenplane_conformance.harness.formats import declared_formats, each_feature, each_format, with_orders
from tokenplane_conformance.harness.memory import MIB, expect_no_leak, needs_memory_info
from tokenplane_conformance.harness.quantized import random_weight
from tokenplane_conformance.harness.quantized_kernels import try_storage
from tokenplane_conformance.rules import expect, needs


def spec_of(rig, format, shape):
    return BufferSpec(shape=shape, dtype=rig.capabilities.weight_dtypes[0], purpose=Purpose.WEIGHT, quantization=format)


@pytest.mark.parametrize("purpose", ["weight", "embedding"])
@each_feature
def test_a_quantized_buffer_round_trips_and_copies(rig, feature, purpose):
    needs((feature, purpose) != ("reordered", "embedding"), "no embedding is reordered")
    for format in each_format(rig, feature):
        try_storage(rig, format, Purpose(purpose))


@pytest.mark.reordered
def test_a_buffer_keeps_each_of_several_column_orders(rig):
    for format in each_format(rig, "reordered"):
        try_storage(rig, with_orders(format, 3), Purpose.WEIGHT)


@each_feature
def test_free_memory_falls_by_a_quantized_buffer(rig, feature):
    needs(declared_formats(rig, feature), "it declares no such format")
    needs_memory_info(rig)
    for format in each_format(rig, feature):
        before, columns = rig.device.memory_info(), 16 * format.block_size
        wanted = min(16 * MIB, before.free // 64, (rig.capabilities.max_buffer_bytes or before.free) // 2)
        spec = spec_of(rig, format, (max(1, wanted // format.nbytes((1, columns))), columns))
        with rig.allocate(spec):
            after = rig.device.memory_info()
        # Half, since a driver counts in large pages and other programs may free theirs.
        is_counted = before.free - after.free >= spec.nbytes // 2
        expect(is_counted, "memory_info counts allocations", f"{before}, then {after} with {spec}")


@each_feature
def test_freeing_a_quantized_buffer_gives_all_its_arrays_back(rig, feature):
    needs(declared_formats(rig, feature), "it declares no such format")
    for format in each_format(rig, feature):
        weight = random_weight(rig, format, 37, 3)

        def cycle(weight=weight):
            with rig.allocate(spec_of(rig, weight.format, weight.shape)) as buffer:
                rig.device.write(buffer, weight)

        expect_no_leak(rig, cycle, "free gives back all that allocate and write took")
