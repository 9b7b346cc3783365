"""Accounting, release and exhaustion."""

import numpy as np
import pytest

import tokenplane as tp
from tokenplane import Purpose, kernels
from tokenplane_conformance.harness.layer import Layer, LayerStep
from tokenplane_conformance.harness.memory import (
    MIB,
    exhaust,
    expect_declared_size,
    expect_launches_keep_nothing,
    expect_no_leak,
    needs_memory_info,
    shrink,
    spec_of,
)
from tokenplane_conformance.harness.pages import head_size_near
from tokenplane_conformance.rules import PartlyTried, RuleBroken, expect, needs


def test_free_memory_falls_by_what_is_allocated(rig):
    needs_memory_info(rig)
    before = rig.device.memory_info()
    expect(0 < before.free <= before.total, "free memory is from 1 to the total", before)
    wanted = min(64 * MIB, before.free // 4, rig.capabilities.max_buffer_bytes or before.free)
    size = rig.allocate(spec_of(wanted, rig)).spec.nbytes
    after = rig.device.memory_info()
    # Half, since a driver counts in large pages and other programs may free theirs.
    expect(before.free - after.free >= size // 2, "memory_info counts allocations", f"{before}, then {after}")


@pytest.mark.parametrize("purpose", ["weight", "paged_kv"])
def test_packed_buffers_take_the_declared_bits(rig, purpose):
    capabilities = rig.capabilities
    page = (2, capabilities.default_block_size, head_size_near(capabilities, 64))
    bits, shape, dtypes = {
        "weight": (capabilities.weight_bits, (4096, 4096), capabilities.weight_dtypes),
        "paged_kv": (capabilities.kv_bits, (4096, *page), capabilities.kv_dtypes),
    }[purpose]
    needs(bits, "it declares no packing")
    spec = tp.BufferSpec(shape=shape, dtype=dtypes[0], purpose=Purpose(purpose))
    expect_declared_size(rig, spec, "a packed buffer takes at most an eighth more than its declared bits")


@pytest.mark.parametrize("purpose", ["weight", "activation", "scratch", "paged_kv"])
def test_freeing_gives_the_memory_back(rig, purpose):
    capabilities = rig.capabilities
    page = (2, capabilities.default_block_size, head_size_near(capabilities, 64))
    spec = {
        "weight": tp.BufferSpec(shape=(515, 1030), dtype=capabilities.weight_dtypes[-1], purpose=Purpose.WEIGHT),
        "activation": tp.BufferSpec(shape=(515, 1030), dtype=capabilities.activation_dtype),
        "scratch": tp.BufferSpec(shape=(515, 1030), dtype=capabilities.activation_dtype, scratch=True),
        "paged_kv": tp.BufferSpec(shape=(259, *page), dtype=capabilities.kv_dtypes[0], purpose=Purpose.PAGED_KV),
    }[purpose]

    def cycle():
        with rig.allocate(spec) as buffer:
            rig.device.write(buffer, np.ones(spec.shape, spec.numpy_dtype))

    expect_no_leak(rig, cycle, "free gives back all that allocate took")


def test_launches_keep_no_memory(rig):
    rows = rig.rows(64)
    x, weight = rig.buffer(rig.normal(rows, 64)), rig.weight(rig.normal(64, 64))
    kernel = kernels.Linear(x=x, weight=weight, out=rig.output(rows, 64, scratch=True))
    expect_no_leak(rig, lambda: rig.device.launch(kernel), "a launch frees its temporaries and the scratch it replaces")


@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_no_kernel_of_a_layer_keeps_memory(rig, phase):
    layer, rows = Layer(rig, 4), 1 if phase == "decode" else 3
    step = LayerStep(layer, [rows], decode=phase == "decode")
    step.load([layer.pool.filled(0, rows, 0)])
    expect_launches_keep_nothing(rig, step.kernels)


def test_a_buffer_of_the_largest_declared_size_holds_data(rig):
    limit = rig.capabilities.max_buffer_bytes
    needs(limit, "it declares no largest buffer")
    spec = spec_of(limit, rig)
    try:
        rig.sparse(spec, np.array([spec.shape[0] - 1]), rig.normal(1, spec.shape[1]))
    except tp.OutOfMemoryError as error:
        raise PartlyTried(f"{spec} was not tried, as the device is too small: {error}") from error
    rig.verify_unchanged("a buffer of max_buffer_bytes holds what was written to it")


def test_live_buffers_never_overlap(rig):
    held = []
    for _ in range(40):
        if held and rig.rng.random() < 0.4:
            rig.device.free(held.pop(rig.rng.integers(len(held))))
        held.append(rig.buffer(rig.normal(*rig.rng.choice([1, 3, 8, 33], 2).tolist())))
    rig.verify_unchanged("each live buffer has storage of its own, also where freed memory is used again")


def test_freeing_an_input_leaves_queued_work_intact(rig):
    rows = rig.rows(32)
    x, zeros, out = rig.buffer(rig.normal(rows, 64)), rig.buffer(np.zeros((rows, 64))), rig.output(rows, 64)
    rig.device.launch(kernels.Add(x=x, y=zeros, out=out))
    rig.note(out, rig.contents(x))
    rig.device.free(x)
    rig.buffer(rig.normal(rows, 64))
    rig.verify_unchanged("free releases storage only once queued work no longer needs it")


def test_more_than_the_device_has_is_out_of_memory(rig):
    rig.buffer(rig.normal(8, 64))
    spec = spec_of(rig.device.memory_info().total + 64 * MIB, rig)

    def cycle():
        try:
            rig.allocate(spec)
        except tp.OutOfMemoryError:
            return
        raise RuleBroken(f"rule: more than the total memory raises OutOfMemoryError\nfound: {spec} was granted")

    expect_no_leak(rig, cycle, "a failed allocation leaves nothing allocated")
    rig.buffer(rig.normal(8, 64))
    rig.verify_unchanged("the device is usable after OutOfMemoryError")


def test_a_full_device_recovers_when_buffers_are_freed(rig):
    shrink(rig)
    x = rig.buffer(rig.normal(1, 64))
    add = kernels.Add(x=x, y=x, out=rig.output(1, 64))
    promised = rig.device.memory_info().free
    for _ in range(2):
        held = exhaust(rig, MIB // 4)
        taken = sum(buffer.spec.nbytes for buffer in held)
        expect(taken >= promised // 2, "the memory reported as free can be allocated", f"{taken:,} of {promised:,}")
        rig.verify_unchanged("running out of memory harms no buffer")
        for buffer in held:
            rig.device.free(buffer)
        rig.run(add)
