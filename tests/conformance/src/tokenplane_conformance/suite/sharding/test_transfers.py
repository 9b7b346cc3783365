"""A transfer is of the logical whole, whichever chips hold its rows."""

import numpy as np
import pytest

from tokenplane import Purpose
from tokenplane_conformance.harness.formats import FEATURE_IDS, declared_formats, describe, with_orders
from tokenplane_conformance.harness.pages import head_size_near
from tokenplane_conformance.harness.quantized import random_weight
from tokenplane_conformance.harness.shards import COLUMNS, ROWS, each_matrix_axis
from tokenplane_conformance.rules import expect, needs

pytestmark = pytest.mark.tensor_parallel

KEPT = "a sharded buffer holds exactly what was written to it, and a transfer touches only its own rows"
COPIED = "a copy of sharded buffers moves its rows and no others"
SHARD_ROWS, SHARD_COLUMNS = 19, 25
LAYOUTS = [
    ("weight", ROWS), ("weight", COLUMNS), ("embedding", ROWS), ("embedding", COLUMNS), ("activation", COLUMNS),
    ("paged_kv", COLUMNS),
]  # fmt: skip


def random_buffer(rig, purpose, axis, dtype=None, **spec):
    capabilities, shape = rig.capabilities, (rig.chips * SHARD_ROWS, rig.chips * SHARD_COLUMNS)
    if purpose == "paged_kv":
        shape = (shape[0], 2 * rig.chips, capabilities.default_block_size, head_size_near(capabilities, 32))
    dtype = dtype or declared_dtypes(rig, purpose)[0]
    return rig.buffer(rig.normal(*shape), Purpose(purpose), dtype, shard_axis=axis, **spec)


def declared_dtypes(rig, purpose):
    capabilities = rig.capabilities
    others = {"paged_kv": capabilities.kv_dtypes, "activation": [capabilities.activation_dtype]}
    return others.get(purpose, capabilities.weight_dtypes)


def copy(rig, source, target, source_start, target_start, count):
    rig.device.copy(source, target, source_start=source_start, target_start=target_start, count=count)
    rig.note(target, rig.contents(source)[source_start : source_start + count], target_start)
    rig.verify_unchanged(COPIED)


@pytest.mark.essential
@pytest.mark.parametrize(("purpose", "axis"), LAYOUTS)
def test_ranges_of_rows_round_trip(rig, purpose, axis):
    """The ranges lie in the first shard, in the last, across an edge, just past one, and in all."""
    rows = rig.chips * SHARD_ROWS
    ranges = [(0, 1), (rows - 1, rows), (SHARD_ROWS - 2, SHARD_ROWS + 3), (SHARD_ROWS, SHARD_ROWS + 1), (1, rows - 1)]
    for dtype in declared_dtypes(rig, purpose):
        buffer = random_buffer(rig, purpose, axis, dtype)
        rig.verify_unchanged(KEPT)
        for start, stop in ranges:
            rig.write(buffer, rig.normal(stop - start, *buffer.shape[1:]), start)
            rig.verify_unchanged(KEPT)
            part = rig.read(buffer, start, stop)
            expect(np.array_equal(part, rig.contents(buffer)[start:stop]), KEPT, f"rows {start} to {stop} of {buffer}")
        rig.free_all()


@pytest.mark.parametrize(("purpose", "axis"), LAYOUTS)
def test_a_copy_moves_just_its_rows(rig, purpose, axis):
    source, target = (random_buffer(rig, purpose, axis) for _ in range(2))
    copy(rig, source, target, 2, SHARD_ROWS - 1, SHARD_ROWS)
    copy(rig, source, source, source.shape[0] - 3, 1, 3)
    copy(rig, source, target, 0, 0, source.shape[0])


@pytest.mark.parametrize(("purpose", "axis"), LAYOUTS)
def test_a_copy_between_a_sharded_buffer_and_a_whole_one(rig, purpose, axis):
    sharded, whole = random_buffer(rig, purpose, axis), random_buffer(rig, purpose, None)
    copy(rig, sharded, whole, 2, SHARD_ROWS - 1, SHARD_ROWS)
    copy(rig, whole, sharded, 0, SHARD_ROWS - 4, 9)


@pytest.mark.parametrize("memory", ["host", "pinned"])
def test_blocks_move_to_another_memory_and_back(rig, memory):
    near, far = random_buffer(rig, "paged_kv", COLUMNS), random_buffer(rig, "paged_kv", COLUMNS, memory=memory)
    copy(rig, near, far, 3, 20, 15)
    copy(rig, far, near, 22, 1, 15)


@each_matrix_axis
def test_quantized_weights_are_written_copied_and_read(rig, axis):
    formats = [format for feature in FEATURE_IDS for format in declared_formats(rig, feature)]
    needs(formats, "it declares no quantised formats")
    if axis == ROWS:  # All the chips may share one column order, or each may have its own.
        formats += [with_orders(format, rig.chips) for format in formats if format.column_orders]
    else:
        formats = [format for format in formats if not format.column_orders]
    for format in formats:
        rig.failed_at = f"format: {describe(format)}"
        given, other = (random_weight(rig, format, rig.chips * SHARD_ROWS, rig.chips) for _ in range(2))
        source, target = rig.weight(given, shard_axis=axis), rig.weight(other, shard_axis=axis)
        rig.verify_unchanged(KEPT)
        rig.device.copy(source, target)
        rig.note_quantized(target, given)
        rig.verify_unchanged(COPIED)
        rig.free_all()
