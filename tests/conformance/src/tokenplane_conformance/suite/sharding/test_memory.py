"""Every size in bytes is that of one chip."""

import numpy as np
import pytest

from tokenplane import DTYPES, BufferSpec, Purpose
from tokenplane_conformance.harness.layer import Layer, LayerStep
from tokenplane_conformance.harness.memory import (
    MIB,
    bytes_taken,
    expect_declared_size,
    expect_launches_keep_nothing,
    expect_no_leak,
)
from tokenplane_conformance.harness.pages import head_size_near
from tokenplane_conformance.harness.shards import COLUMNS, ROWS
from tokenplane_conformance.rules import expect

pytestmark = pytest.mark.tensor_parallel

LAYOUTS = [("weight", ROWS), ("weight", COLUMNS), ("embedding", ROWS), ("activation", COLUMNS), ("paged_kv", COLUMNS)]


def sharded_spec(rig, purpose, axis, shard_bytes):
    """A buffer of which each chip holds about so many bytes."""
    capabilities = rig.capabilities
    row, dtype = [1024], capabilities.weight_dtypes[0]
    if purpose == "activation":
        dtype = capabilities.activation_dtype
    elif purpose == "paged_kv":
        row, dtype = [2, capabilities.default_block_size, head_size_near(capabilities, 64)], capabilities.kv_dtypes[0]
    shard_bytes = min(shard_bytes, capabilities.max_buffer_bytes or shard_bytes)
    shape = [max(1, shard_bytes // DTYPES[dtype].itemsize // int(np.prod(row))), *row]
    shape[axis] *= rig.chips
    return BufferSpec(shape=tuple(shape), dtype=dtype, purpose=Purpose(purpose), shard_axis=axis)


@pytest.mark.parametrize(("purpose", "axis"), LAYOUTS)
def test_a_chip_holds_only_its_shard(rig, purpose, axis):
    spec = sharded_spec(rig, purpose, axis, 32 * MIB)
    taken, expected = bytes_taken(rig, spec), bytes_taken(rig, spec.shard(rig.chips))
    rule = "a sharded buffer takes what a whole buffer in the shape of one shard takes, to within a quarter"
    expect(abs(taken - expected) <= expected // 4, rule, f"{spec} took {taken:,} bytes, and its shard {expected:,}")


def test_memory_info_counts_one_chip(rig):
    """The engine sizes the KV cache by these figures."""
    sharded = sharded_spec(rig, "paged_kv", COLUMNS, 32 * MIB)
    for spec in (sharded, sharded.shard(rig.chips)):
        expect_declared_size(rig, spec, "memory_info counts one chip, on which a cache takes about its stored_bytes")


@pytest.mark.parametrize(("purpose", "axis"), LAYOUTS)
def test_freeing_gives_the_memory_back(rig, purpose, axis):
    spec = sharded_spec(rig, purpose, axis, MIB)

    def cycle():
        with rig.allocate(spec) as buffer:
            rig.device.write(buffer, np.ones(spec.shape, spec.numpy_dtype))

    expect_no_leak(rig, cycle, "free gives back all that a sharded buffer took")


@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_no_kernel_of_a_sharded_layer_keeps_memory(rig, phase):
    layer, rows = Layer(rig, 4, sharded=True), 1 if phase == "decode" else 3
    step = LayerStep(layer, [rows], decode=phase == "decode")
    step.load([layer.pool.filled(0, rows, 0)])
    expect_launches_keep_nothing(rig, step.kernels)
