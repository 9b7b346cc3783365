"""How the general formats are stored. Nothing here is compiled."""

import struct

import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.cuda.general_formats import any_weight, every_format
from tokenplane_conformance.harness.formats import REAL_FORMATS
from tokenplane_cuda.layouts import layout_of
from tokenplane_cuda.planning.arguments import divisor


def weight_spec(format, *shape):
    return tp.BufferSpec(shape=shape, purpose=tp.Purpose.WEIGHT, quantization=format)


def test_every_feature_set_is_declared(device):
    assert device.capabilities.weight_features == tp.FORMAT_FEATURES


@pytest.mark.parametrize(("group_size", "column_orders"), [(16, 0), (32, 3)])
def test_every_format_is_written_copied_and_read_back_exactly(device, group_size, column_orders):
    rng = np.random.default_rng(0)
    for format in every_format(group_size, column_orders=column_orders):
        given = any_weight(rng, format, 9, 3 * format.block_size)
        spec = weight_spec(format, *given.shape)
        with device.allocate(spec) as source, device.allocate(spec) as target:
            device.write(source, given)
            device.copy(source, target)
            found = device.read_quantized(target).arrays
        assert all(found[name].tobytes() == array.tobytes() for name, array in given.arrays.items()), format


def test_a_matrix_takes_one_byte_for_each_row_more_than_its_packed_size():
    for format in REAL_FORMATS.values():
        spec = weight_spec(format, 64, 32 * format.block_size)
        assert 0 <= layout_of(spec).nbytes - spec.nbytes <= 64, format


def test_a_divisor_is_exact_on_both_sides_of_its_first_and_last_multiples():
    sizes = [*range(16, 20_000, 16), *(2**power + step for power in range(15, 29) for step in (-16, 0, 16))]
    for size in sizes:
        multiplier, shift = struct.unpack("2I", divisor(size))
        last = (2**31 - 1) // size * size
        for number in (size - 1, size, last - 1, last, 2**31 - 1):
            assert number * multiplier >> 32 + shift == number // size
