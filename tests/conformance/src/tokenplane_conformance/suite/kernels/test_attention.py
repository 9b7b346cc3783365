import numpy as np
import pytest

import tokenplane as tp
from tokenplane_conformance.harness.pages import Batch, Pool, Span, fitted
from tokenplane_conformance.harness.scenes import SCENES, after_write, one_column_for_each_position, stage

PHASES = ["decode_page_edges", "prefill_continued"]
ESSENTIAL = ("decode_one", "prefill_whole_pages")


def attend(rig, scene, group=2, query_scale=1.0, scale=None, window=None, fill=after_write, **pool_options):
    pool, batch, _ = stage(rig, scene, fill, **pool_options)
    queries = rig.normal(len(batch.live_rows()), group * pool.kv_heads * pool.head_size, scale=query_scale)
    rig.run(batch.attention(batch.activations(queries, "queries"), scale=scale, window=window))


@pytest.mark.parametrize("scene", [pytest.param(s, marks=[pytest.mark.essential] * (s in ESSENTIAL)) for s in SCENES])
def test_attention_over_scattered_pages(rig, scene):
    attend(rig, scene, group=3)


@pytest.mark.parametrize("window", [None, 1, 2, "page", "page_and_one", 100_000])
@pytest.mark.parametrize("scene", [*PHASES, "prefill_with_decode"])
def test_a_row_sees_exactly_its_positions_at_any_precision(rig, scene, window):
    page = rig.capabilities.default_block_size
    window = {"page": page, "page_and_one": page + 1}.get(window, window)
    attend(rig, scene, query_scale=0, window=window, fill=one_column_for_each_position)


@pytest.mark.parametrize("scene", ["decode_long", "prefill_long"])
def test_a_window_far_into_a_sequence(rig, scene):
    attend(rig, scene, window=45)


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
@pytest.mark.parametrize("scene", PHASES)
def test_cache_dtypes(rig, scene, dtype):
    attend(rig, scene, dtype=dtype)


@pytest.mark.parametrize("block_size", [1, 5, 32, 64])
@pytest.mark.parametrize("scene", PHASES)
def test_block_sizes(rig, scene, block_size):
    attend(rig, scene, block_size=block_size)


@pytest.mark.parametrize(
    ("kv_heads", "group", "head_size"),
    [(1, 1, 2), (3, 1, 20), (4, 2, 32), (1, 7, 64), (2, 9, 80), (2, 4, 128), (1, 2, 256)],
)
@pytest.mark.parametrize("scene", PHASES)
def test_head_shapes(rig, scene, kv_heads, group, head_size):
    attend(rig, scene, group, kv_heads=kv_heads, head_size=head_size)


@pytest.mark.parametrize(("group", "head_size"), [(8, 512), (16, 576)])
@pytest.mark.parametrize("scene", ["decode_idle_rows", "prefill_ragged"])
def test_wide_heads_that_share_one_kv_head(rig, scene, group, head_size):
    attend(rig, scene, group, kv_heads=1, head_size=head_size)


@pytest.mark.parametrize("scale", [0.01, 0.3])
def test_the_scale_is_the_kernels_own(rig, scale):
    attend(rig, "prefill_ragged", scale=scale)


@pytest.mark.parametrize("scores", ["sharp", "all_high", "all_low", "rising"])
@pytest.mark.parametrize("scene", ["decode_page_edges", "prefill_long"])
def test_scores_that_overflow_a_plain_exponential(rig, scene, scores):
    def fill(pool, first, rows):
        keys = pool.random(first + rows)
        offsets = {"sharp": 0, "all_high": 200, "all_low": -20_000, "rising": 2 * np.arange(first + rows)[:, None]}
        keys[..., 0] += offsets[scores]
        return pool.span(first, rows, keys, pool.random(first + rows))

    pool, batch, _ = stage(rig, scene, fill)
    queries = pool.random(len(batch.live_rows()), 40 if scores == "sharp" else 0.1)
    queries[..., 0] = 1
    rig.run(batch.attention(batch.activations(queries, "queries"), scale=1.0))


@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_sequences_share_the_pages_of_a_prefix(rig, phase):
    pool = Pool(rig, 12 + 3 * rig.capabilities.chunk_alignment // rig.capabilities.default_block_size)
    decode, shared = phase == "decode", 2
    chunks = [(shared * pool.block_size + extra, 1 if decode else 3) for extra in (0, 0, 5 * decode)]
    spans = [pool.filled(first, rows, first + rows) for first, rows in fitted(rig.capabilities, chunks, decode=decode)]
    batch = Batch(pool, [span.rows for span in spans], decode=decode)
    batch.load([Span(spans[0].blocks[:shared] + span.blocks[shared:], span.first, span.rows) for span in spans])
    rig.run(batch.attention(batch.activations(pool.random(len(batch.live_rows())), "queries")))


@pytest.mark.parametrize("scene", PHASES)
def test_a_sequence_that_is_not_finite_spoils_no_other(rig, scene):
    made = []

    def fill(pool, first, rows):
        made.append(first)
        keys, values = (pool.random(first + rows, np.nan if len(made) == 2 else 1) for _ in range(2))
        return pool.span(first, rows, keys, values)

    attend(rig, scene, fill=fill)
