"""What core checks and decides for a device of several chips."""

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tokenplane import BufferSpec, Purpose, QuantFormat, hookimpl, kernels
from tokenplane_reference import ReferenceBackend

INT4 = QuantFormat(bits=4, group_size=32)


@pytest.fixture
def device():
    with tp.open_device("reference", tensor_parallel_size=2) as device:
        yield device


def weight(rows, columns, axis, **more):
    return BufferSpec(shape=(rows, columns), purpose=Purpose.WEIGHT, shard_axis=axis, **more)


@pytest.mark.parametrize(
    "fields",
    [
        {"shape": (4, 4), "shard_axis": 0},
        {"shape": (4,), "shard_axis": 1},
        {"shape": (4, 4), "shard_axis": 1, "dtype": "int32"},
        {"shape": (4, 4), "shard_axis": 1, "purpose": Purpose.CONSTANT},
        {"shape": (4, 4), "shard_axis": 2, "purpose": Purpose.WEIGHT},
        {"shape": (4, 4, 4, 4), "shard_axis": 0, "purpose": Purpose.PAGED_KV},
    ],
)
def test_only_matrices_kv_heads_and_columns_of_floats_are_sharded(fields):
    with pytest.raises(tp.InvalidInputError, match="cannot have the shard_axis"):
        BufferSpec(**fields)


@pytest.mark.parametrize(
    "spec",
    [
        weight(3, 64, 0),
        weight(4, 96, 1, quantization=INT4),
        weight(4, 64, 1, quantization=attrs.evolve(INT4, column_orders=1)),
        weight(6, 64, 0, quantization=attrs.evolve(INT4, column_orders=3)),
    ],
)
def test_shards_are_equal_and_cut_no_group(device, spec):
    with pytest.raises(tp.InvalidInputError, match="cannot be cut into 2 equal shards"):
        device.allocate(spec)


def test_a_device_of_one_chip_refuses_a_shard_axis():
    with tp.open_device("reference") as device, pytest.raises(tp.UnsupportedError, match="tensor_parallel_size of 1"):
        device.allocate(weight(4, 4, 0))


def test_memory_is_counted_for_one_chip(device):
    before = device.memory_info().free
    device.allocate(weight(8, 100, 1))
    assert before - device.memory_info().free == 8 * 50 * 4
    assert device.capabilities.stored_bytes(weight(8, 100, None)) == 8 * 100 * 4


def test_each_reference_chip_holds_only_its_shard(device):
    data = np.arange(24, dtype=np.float32).reshape(4, 6)
    for axis, second in ((0, data[2:]), (1, data[:, 3:]), (None, data)):
        buffer = device.allocate(weight(4, 6, axis))
        device.write(buffer, data)
        np.testing.assert_array_equal(buffer.handle.on_chip[1].array, second)


def test_a_copy_in_which_rows_change_chips_does_not_reach_the_hook():
    class Copies:
        contract_version = 2
        count = 0

        @hookimpl
        def copy(self):
            self.count += 1

    data = np.arange(16, dtype=np.float32).reshape(4, 4)
    with tp.open_device("reference", tensor_parallel_size=2, extensions=[copies := Copies()]) as device:
        source, by_rows, by_columns = (device.allocate(weight(4, 4, axis)) for axis in (0, 0, 1))
        device.write(source, data)
        device.copy(source, by_columns)
        device.copy(source, by_rows, source_start=1, count=2)
        np.testing.assert_array_equal(device.read(by_columns), data)
        np.testing.assert_array_equal(device.read(by_rows, stop=2), data[1:3])
        assert copies.count == 0
        device.copy(source, by_rows)
        assert copies.count == 1


def test_a_kernel_that_cannot_use_its_weights_shards_is_refused(device):
    x, out = (device.allocate(BufferSpec(shape=(1, 12))) for _ in range(2))
    three_heads = device.allocate(weight(12, 4, 0))
    with pytest.raises(tp.InvalidInputError, match="needs each of 2 chips to hold whole heads"):
        device.launch(kernels.HeadLinear(x=x, weight=three_heads, out=out))


@pytest.mark.parametrize("size", [0, -1, 2.0, True, "2"])
def test_the_size_is_a_positive_integer(size):
    with pytest.raises(tp.InvalidInputError, match="tensor_parallel_size must be 1 or more"):
        tp.open_device("reference", tensor_parallel_size=size)


def test_the_size_is_given_once():
    with pytest.raises(tp.InvalidInputError, match="given twice, as 2 and 3"):
        tp.open_device("reference", tensor_parallel_size=2, options={"tensor_parallel_size": 3})


def test_a_backend_that_opens_other_than_it_was_asked_is_broken():
    class Deaf(ReferenceBackend):
        @hookimpl
        def capabilities(self):
            return tp.Capabilities()

    with pytest.raises(tp.PluginError, match="asked for a tensor_parallel_size of 2, and has 1"):
        tp.open_device(Deaf, tensor_parallel_size=2)


def test_an_own_format_is_one_that_the_backend_declares(device):
    with pytest.raises(tp.UnsupportedError, match="own_format narrow is not supported by reference, which has none"):
        device.allocate(weight(4, 4, None, own_format="narrow"))
    assert tp.Capabilities(own_formats={"narrow": 4.5}).stored_bytes(weight(4, 16, None, own_format="narrow")) == 36
