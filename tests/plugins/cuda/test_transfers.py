"""Staging, the slab of inputs and copy streams, on a driver that runs work as late as it may."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tokenplane as tp
from tests.plugins.cuda.steps import doubling, filled
from tokenplane_cuda.driver import call

INPUT = {"dtype": "int32", "purpose": tp.Purpose.INPUT}


@pytest.mark.parametrize("memory", ["device", "pinned"])
def test_more_data_than_the_stages_hold_arrives_whole(device, memory):
    data = np.random.default_rng(0).standard_normal((3, 700, 1001), np.float32)
    buffers = [device.allocate(tp.BufferSpec(shape=part.shape, memory=memory)) for part in data]
    for buffer, part in zip(buffers, data, strict=True):
        device.write(buffer, part)
    np.testing.assert_array_equal([device.read(buffer) for buffer in buffers], data)


def test_a_copy_on_a_stream_does_not_wait_and_allocates_nothing(gpu, device):
    source, targets = filled(device, 7, memory="pinned"), [filled(device, 0) for _ in range(40)]
    gpu.calls.clear()
    first = device.copy(source, targets[0], stream=1)
    assert not any("Synchronize" in name for name in gpu.calls)
    assert [device.is_done(first), device.is_done(first)] == [False, True]
    events = [device.copy(source, target, stream=index % 4) for index, target in enumerate(targets)]
    assert not any("Create" in name or "Alloc" in name for name in gpu.calls)
    device.wait()
    assert all(map(device.is_done, events))
    assert all((device.read(target) == 7).all() for target in targets)


def test_an_upload_does_not_pass_over_an_input_that_a_kernel_wrote(device):
    before = filled(device, 0, **INPUT)
    kernel = doubling(device, purpose=tp.Purpose.INPUT)
    after = filled(device, 0, **INPUT)
    device.launch(kernel)
    for buffer in (before, after):
        device.write(buffer, np.ones(buffer.shape, int))
    assert (device.read(kernel.out) == 6).all()


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from(["write", "copy", "renew", "read"]), *[st.integers(0, 3)] * 2), max_size=30))
def test_inputs_behave_as_separate_arrays(device, actions):
    buffers, expected = [filled(device, 0, (4, 3), **INPUT) for _ in range(4)], np.zeros((4, 4, 3), int)
    for value, (action, index, other) in enumerate(actions, 1):
        if action == "write":
            device.write(buffers[index], [[value] * 3], start=other)
            expected[index, other] = value
        elif action == "copy" and index != other:
            device.copy(buffers[other], buffers[index])
            expected[index] = expected[other]
        elif action == "renew":
            device.free(buffers[index])
            buffers[index], expected[index] = filled(device, value, (4, 3), **INPUT), value
        elif action == "read":
            np.testing.assert_array_equal(device.read(buffers[index]), expected[index])
    np.testing.assert_array_equal([device.read(buffer) for buffer in buffers], expected)
    for buffer in buffers:
        device.free(buffer)


def test_inputs_past_the_slabs_size_get_memory_of_their_own(device):
    buffers = [filled(device, value, (16_000,), **INPUT) for value in range(20)]
    assert [set(device.read(buffer)) for buffer in buffers] == [{value} for value in range(20)]


def test_a_copy_between_a_padded_and_an_unpadded_layout(device):
    source, target = filled(device, 5, (3, 7), purpose=tp.Purpose.LORA_PAGES), filled(device, 0, (3, 7))
    device.copy(source, target, count=2)
    assert device.read(target).tolist() == [[5] * 7, [5] * 7, [0] * 7]


def test_native_handles_see_earlier_writes(device):
    source, target, backend = filled(device, 9, **INPUT), filled(device, 0, **INPUT), device.backend
    with backend.context:
        call("cuMemcpyAsync", backend.address(target), backend.address(source), source.spec.nbytes, backend.stream())
    assert (device.read(target) == 9).all()
    device.free(source)
    with pytest.raises(tp.InvalidInputError, match="freed"):
        backend.address(source)
