"""The tables that a backend fills, and the kernels reading them."""

import numpy as np
import pytest

import tokenplane as tp
from tokenplane_conformance.harness.pages import Batch, Pool, block_size_near, filled_table, fitted
from tokenplane_conformance.rules import expect

USES = [use.value for use in tp.PageTableUse]


def resolve(rig, block, blocks):
    geometry = tp.PageGeometry(
        block_size=block, model_max_sequence_length=40 * block, physical_num_blocks=blocks, max_prefill_chunk_size=128
    )
    layout = rig.device.resolve_page_layout(geometry)
    return layout, range(blocks, blocks + rig.device.spare_blocks(geometry, layout))


def request_for(rig, use, layout, blocks, spans):
    """Every entry is a real id above 0, so a stale one cannot pass for padding."""
    ids = rig.rng.integers(1, blocks, (len(spans), layout.raw_capacity_width), np.int32)
    first, lengths = np.array(spans, np.int32).T
    return tp.PageTableRequest(
        use=tp.PageTableUse(use), layout=layout, blocks=ids, first_positions=first, lengths=lengths
    )


@pytest.mark.parametrize("blocks", [7, 100, 70_000])
@pytest.mark.parametrize("block", [1, 16, 96])
@pytest.mark.parametrize("use", USES)
def test_a_row_holds_its_own_blocks_and_then_padding(rig, use, block, blocks):
    block = block_size_near(rig.capabilities, block)
    layout, spare = resolve(rig, block, blocks)
    full = layout.raw_capacity_width * block
    lengths = sorted({1, block - 1, block, block + 1, 2 * block, 3 * block + 1, full - 1, full} - {0})
    if use == "decode":
        spans = [(length - 1, length) for length in lengths]
    else:
        alignment = rig.capabilities.chunk_alignment
        spans = [(max(0, n - rows) // alignment * alignment, n) for n in lengths for rows in (1, block, block + 1, 128)]
    spans.insert(2, (0, 0))
    size = min(len(spans), rig.capabilities.max_sequences or len(spans))
    for start in range(0, len(spans), size):
        filled_table(rig.device, request_for(rig, use, layout, blocks, spans[start : start + size]), spare)


@pytest.mark.parametrize("use", USES)
def test_a_table_owes_nothing_to_the_one_before(rig, use):
    block = rig.capabilities.default_block_size
    layout, spare = resolve(rig, block, 100)
    tables = []
    for length in (9 * block, 2 * block, 1, 0):
        first = max(0, length - 1) if use == "decode" else 0
        request = request_for(rig, use, layout, 100, [(first, length)])
        given = request.blocks.copy()
        table = filled_table(rig.device, request, spare)
        expect(np.array_equal(request.blocks, given), "filling a table leaves the caller's arrays as they were")
        tables.append((table, table.copy()))
    expect(all(np.array_equal(*pair) for pair in tables), "each call returns a table of its own")


@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_one_sequence_may_fill_a_pool_that_is_narrower_than_its_table(rig, phase):
    pool = Pool(rig, 100, kv_heads=1)
    alignment = rig.capabilities.chunk_alignment
    start = pool.capacity - 1 if phase == "decode" else (pool.capacity - 3) // alignment * alignment
    ((first, rows),) = fitted(rig.capabilities, [(start, pool.capacity - start)], decode=phase == "decode")
    batch = Batch(pool, [rows], decode=phase == "decode")
    batch.load([pool.filled(first, rows, first)])
    keys, values, queries = (batch.activations(pool.random(rows), name) for name in ("keys", "values", "queries"))
    rig.run(batch.kv_write(keys, values), batch.attention(queries))
