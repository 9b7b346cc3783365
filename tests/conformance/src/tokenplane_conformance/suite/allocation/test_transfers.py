"""What is written to a buffer is what is read from it, whatever the backend does in between."""

import numpy as np
import pytest

import tokenplane as tp
from tokenplane import Purpose, kernels
from tokenplane_conformance.harness.pages import head_size_near
from tokenplane_conformance.rules import expect, needs

KEPT = "a buffer holds exactly what was written to it, and a transfer touches only its own rows"
SHAPES = {
    Purpose.WEIGHT: (37, 50),
    Purpose.EMBEDDING: (37, 50),
    Purpose.CONSTANT: (37,),
    Purpose.ACTIVATION: (37, 19),
    Purpose.INPUT: (37,),
    Purpose.LORA_PAGES: (37, 24),
    Purpose.RECURRENT_STATE: (37, 2, 8, 4),
    Purpose.CONV_STATE: (37, 6, 3),
}
PURPOSES = [purpose.value for purpose in Purpose]


def random_buffer(rig, purpose, dtype=None, **spec):
    capabilities = rig.capabilities
    page = (2, capabilities.default_block_size, head_size_near(capabilities, 32))
    usual = {"paged_kv": capabilities.kv_dtypes, "weight": capabilities.weight_dtypes}
    usual["embedding"] = capabilities.weight_dtypes
    dtype = dtype or usual.get(purpose, [None])[0]
    return rig.buffer(rig.normal(*SHAPES.get(Purpose(purpose), (37, *page))), Purpose(purpose), dtype, **spec)


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
@pytest.mark.parametrize("purpose", PURPOSES)
def test_ranges_of_rows_round_trip(rig, purpose, dtype):
    _, buffer, _ = (random_buffer(rig, purpose, dtype) for _ in range(3))
    rig.verify_unchanged(KEPT)
    for start, stop in ((0, 1), (36, 37), (15, 34), (3, 4)):
        rig.write(buffer, rig.normal(stop - start, *buffer.shape[1:]), start)
        rig.verify_unchanged(KEPT)
        part = rig.read(buffer, start, stop)
        expect(np.array_equal(part, rig.contents(buffer)[start:stop]), KEPT, f"rows {start} to {stop} of {buffer}")


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
def test_extreme_values_are_stored_as_they_are(rig, dtype):
    numpy_dtype = tp.DTYPES[dtype]
    bits = np.dtype(f"u{numpy_dtype.itemsize}")
    patterns = rig.rng.integers(0, np.iinfo(bits).max, (64, 32), bits).view(numpy_dtype)
    with np.errstate(invalid="ignore"):
        values = patterns.astype(np.float64)
    values[np.abs(values) < 2.0**-126] = 0
    values[0, :3] = np.inf, -np.inf, np.nan
    rig.buffer(values, dtype=dtype)
    rig.verify_unchanged(KEPT)


def test_integers_keep_all_their_bits(rig):
    rig.buffer([[-(2**31), 2**31 - 1, -1], [2**24 + 1, 2**16, 0]], Purpose.INPUT, "int32")
    rig.buffer([2**24 + 1, -1, 65537], Purpose.ACTIVATION, "int32")
    rig.verify_unchanged(KEPT)


@pytest.mark.parametrize("purpose", ["weight", "activation", "input", "paged_kv"])
def test_no_memory_is_shared_with_the_caller(rig, purpose):
    buffer = random_buffer(rig, purpose)
    data = rig.contents(buffer).copy()
    rig.device.write(buffer, data)
    data[...] = 0
    rig.verify_unchanged("a write has taken its data by the time that it returns")
    earlier, expected = rig.read(buffer), rig.contents(buffer).copy()
    rig.write(buffer, rig.normal(*buffer.shape))
    rig.verify_unchanged(KEPT)
    expect(np.array_equal(earlier, expected), "a read returns a copy", f"a later write to {buffer} changed it")


def test_read_only_data_can_be_written(rig):
    buffer = random_buffer(rig, "weight")
    data = rig.normal(*buffer.shape).astype(buffer.spec.numpy_dtype)
    data.flags.writeable = False
    rig.device.write(buffer, data)
    rig.note(buffer, data)
    rig.write(buffer, rig.normal(1, buffer.shape[1]), 5)
    rig.verify_unchanged(KEPT)


@pytest.mark.parametrize("purpose", PURPOSES)
def test_a_copy_moves_just_its_rows(rig, purpose):
    source, target = random_buffer(rig, purpose), random_buffer(rig, purpose)
    for to, source_start, target_start, count in ((target, 0, 0, 37), (source, 2, 20, 17), (target, 36, 0, 1),
                                                  (source, 21, 1, 3), (target, 19, 5, 18)):  # fmt: skip
        rig.device.copy(source, to, source_start=source_start, target_start=target_start, count=count)
        rig.note(to, rig.contents(source)[source_start : source_start + count], target_start)
        rig.write(source, rig.normal(*source.shape)[:19], 0)
        rig.verify_unchanged("a copy moves its rows and no others, in order with later writes")


@pytest.mark.parametrize("memory", ["host", "pinned"])
@pytest.mark.parametrize("purpose", ["paged_kv", "lora_pages"])
def test_pages_move_to_another_memory_and_back(rig, purpose, memory):
    near, far = random_buffer(rig, purpose), random_buffer(rig, purpose, memory=memory)
    for source, target, start in ((near, far, 3), (far, near, 7)):
        rig.device.copy(source, target, source_start=start, target_start=20, count=15)
        rig.note(target, rig.contents(source)[start : start + 15], 20)
        rig.verify_unchanged("a copy between two memories moves its rows and no others")


def test_every_declared_memory_holds_data(rig):
    for memory in rig.capabilities.memories:
        random_buffer(rig, "activation", memory=memory)
        info = rig.device.memory_info(memory)
        expect(0 <= info.free <= info.total, "free memory is from 0 to the total", f"{info} for {memory}")
    rig.verify_unchanged(KEPT)


def test_every_memory_declared_for_a_cache_holds_one(rig):
    needs(rig.capabilities.kv_memories, "it does not say which memories hold a cache")
    for memory in rig.capabilities.kv_memories:
        random_buffer(rig, "paged_kv", memory=memory)
    rig.verify_unchanged(KEPT)


def test_a_copy_on_a_stream_follows_queued_work_and_ends_at_its_event(rig):
    needs(rig.capabilities.copy_streams, "it declares no copy streams")
    device, rows = rig.device, rig.rows(32)
    for stream in {0, rig.capabilities.copy_streams - 1}:
        x, target = rig.buffer(rig.normal(rows, 64)), rig.output(rows, 64, name="target")
        add = kernels.Add(x=x, y=x, out=rig.output(rows, 64))
        device.launch(add)
        event = device.copy(add.out, target, stream=stream)
        device.wait(event)
        expect(device.is_done(event), "an event is done once it has been waited for")
        doubled = 2 * rig.contents(x).astype(np.float64)
        rig.note(add.out, doubled)
        rig.note(target, doubled)
        rig.verify_unchanged("a copy on a stream starts after the work that was queued before it")


def test_a_stream_past_the_declared_ones_is_refused(rig):
    source, target = random_buffer(rig, "activation"), random_buffer(rig, "activation")
    with pytest.raises(tp.UnsupportedError):
        rig.device.copy(source, target, stream=rig.capabilities.copy_streams)
    rig.verify_unchanged("a refused copy changes nothing")


def test_transfers_are_in_order_with_launches(rig):
    rows = rig.rows(32)
    x, y = rig.buffer(rig.normal(rows, 64)), rig.buffer(np.zeros((rows, 64)))
    outputs = [rig.output(rows, 64, name=f"output {index}") for index in range(3)]
    for out in outputs:  # Nothing waits until the end.
        rig.write(x, rig.normal(rows, 64))
        rig.device.launch(kernels.Add(x=x, y=y, out=out))
        rig.note(out, rig.contents(x))
    rig.device.copy(outputs[0], x)
    rig.note(x, rig.contents(outputs[0]))
    rig.verify_unchanged("writes, launches, copies and reads take effect in the order of their calls")
