"""The widths and the spare blocks that a backend resolves."""

import pytest

import tokenplane as tp
from tokenplane_conformance.harness.pages import block_size_near
from tokenplane_conformance.rules import expect

GEOMETRIES = [  # Block size, longest sequence, blocks in the pool, longest chunk.
    (32, 4096, 100, 2048), (32, 4096, 128, 2048), (32, 3000, 1000, 2048), (16, 1000, 7, 1), (1, 1, 1, 1),
    (32, 257, 1000, 32), (32, 256, 1000, 34), (64, 131072, 100_000, 512), (128, 100, 3, 128), (7, 57, 50, 9),
]  # fmt: skip


@pytest.mark.parametrize(("block", "length", "blocks", "chunk"), GEOMETRIES)
def test_widths_hold_every_sequence_that_fits_the_pool(rig, block, length, blocks, chunk):
    block = block_size_near(rig.capabilities, block)
    geometry = tp.PageGeometry(
        block_size=block, model_max_sequence_length=length, physical_num_blocks=blocks, max_prefill_chunk_size=chunk
    )
    layout = rig.device.resolve_page_layout(geometry)
    found = f"{layout} for {geometry}"
    expect(layout.block_size == block, "a layout keeps the block size", found)
    raw = min(len(range(0, length, block)), blocks)
    expect(layout.raw_capacity_width == raw, f"the raw width is what one sequence can own, here {raw}", found)
    if not rig.capabilities.mixed_steps:  # The last chunk may hold one real token, and is padded to its full length.
        last_start = (
            (min(length, raw * block) - 1) // rig.capabilities.chunk_alignment * rig.capabilities.chunk_alignment
        )
        columns = len(range(0, last_start + chunk, block))
        expect(layout.prefill_width >= columns, f"a prefill table has the {columns} columns of a padded chunk", found)
    expect(rig.device.resolve_page_layout(geometry) == layout, "one geometry always has the same layout", found)
    spare = rig.device.spare_blocks(geometry, layout)
    widest = max(layout.prefill_width, layout.decode_width)
    expect(0 <= spare <= widest, "spare blocks number from 0 to the widest table", f"{spare} with {found}")
