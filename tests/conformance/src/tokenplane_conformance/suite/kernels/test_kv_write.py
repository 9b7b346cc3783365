import numpy as np
import pytest

import tokenplane as tp
from tokenplane_conformance.harness.pages import Batch, Pool
from tokenplane_conformance.harness.scenes import SCENES, before_write, stage
from tokenplane_conformance.oracle.precision import LARGEST

PHASES = ["decode_page_edges", "prefill_continued"]
ESSENTIAL = ("decode_one", "prefill_whole_pages")


def write(rig, scene, scale=1.0, **pool_options):
    pool, batch, _ = stage(rig, scene, before_write, **pool_options)
    rows = len(batch.live_rows())
    rig.run(batch.kv_write(*(batch.activations(pool.random(rows, scale), name) for name in ("keys", "values"))))


@pytest.mark.parametrize("scene", [pytest.param(s, marks=[pytest.mark.essential] * (s in ESSENTIAL)) for s in SCENES])
def test_each_live_row_goes_to_its_slot_and_nothing_else_changes(rig, scene):
    write(rig, scene)


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
@pytest.mark.parametrize("size", ["usual", "large", "small"])
def test_values_are_rounded_to_nearest(rig, size, dtype):
    scale = {"usual": 1, "large": min(LARGEST[dtype], rig.precision.largest) / 8, "small": 1e-5}[size]
    write(rig, "prefill_ragged", scale, dtype=dtype)


@pytest.mark.parametrize("block_size", [1, 5, 32, 64])
@pytest.mark.parametrize("scene", PHASES)
def test_block_sizes(rig, scene, block_size):
    write(rig, scene, block_size=block_size)


@pytest.mark.parametrize(("kv_heads", "head_size"), [(1, 2), (3, 20), (5, 32), (2, 80), (1, 256)])
@pytest.mark.parametrize("scene", PHASES)
def test_head_shapes(rig, scene, kv_heads, head_size):
    write(rig, scene, kv_heads=kv_heads, head_size=head_size)


@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_a_step_of_padding_alone_writes_nothing(rig, phase):
    pool = Pool(rig, 2)
    pool.filled(0, pool.capacity, pool.capacity)
    batch = Batch(pool, [1], decode=phase == "decode")
    batch.load([])
    keys, values = (rig.buffer(np.full((batch.rows, pool.kv_heads * pool.head_size), np.nan)) for _ in range(2))
    rig.run(batch.kv_write(keys, values), batch.attention(keys))
