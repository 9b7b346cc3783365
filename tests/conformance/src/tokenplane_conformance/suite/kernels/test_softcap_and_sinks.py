"""Attention whose scores are capped, or whose softmax has a sink. A kernel with both belongs to `sinks`."""

import attrs
import numpy as np
import pytest

from tokenplane import Purpose
from tokenplane_conformance.harness.invariance import attend_in_any_chunks
from tokenplane_conformance.harness.layer import capture
from tokenplane_conformance.harness.scenes import after_write, one_column_for_each_position, stage

SOFTCAP, SINKS = pytest.param("softcap", marks=pytest.mark.softcap), pytest.param("sinks", marks=pytest.mark.sinks)
BOTH = pytest.param("both", marks=pytest.mark.sinks)
each_option = pytest.mark.parametrize("option", [SOFTCAP, SINKS])
each_phase = pytest.mark.parametrize("scene", ["decode_page_edges", "prefill_continued"])


def fields_for(rig, option, heads):
    """A cap that most scores feel, and sinks that take from little to nearly all of a head's weight."""
    fields = {}
    if option != "sinks":
        fields["softcap"] = 1.5
    if option != "softcap":
        fields["sinks"] = rig.constant(rig.rng.permutation(np.linspace(7, 1, heads)))
    return fields


def attention(rig, option, scene, group=2, query_scale=2.0, fill=after_write, window=None, **pool_options):
    pool, batch, _ = stage(rig, scene, fill, **pool_options)
    heads = group * pool.kv_heads
    queries = rig.normal(len(batch.live_rows()), heads * pool.head_size, scale=query_scale)
    return batch.attention(batch.activations(queries, "queries"), window=window, **fields_for(rig, option, heads))


@pytest.mark.essential
@pytest.mark.parametrize("scene", ["decode_one", "prefill_whole_pages"])
@each_option
def test_attention_over_scattered_pages(rig, option, scene):
    rig.run(attention(rig, option, scene, group=3))


@pytest.mark.parametrize("scene", ["decode_first_token", "decode_idle_rows", "prefill_with_decode"])
@each_option
def test_short_and_idle_sequences(rig, option, scene):
    rig.run(attention(rig, option, scene))


@pytest.mark.parametrize("scene", ["decode_long", "prefill_long"])
@pytest.mark.parametrize("option", [SOFTCAP, SINKS, BOTH])
def test_long_sequences(rig, option, scene):
    """A backend that splits a long context must count the sink once."""
    rig.run(attention(rig, option, scene, kv_heads=1))


@each_phase
@pytest.mark.parametrize("option", [SOFTCAP, SINKS, BOTH])
def test_a_window_at_any_precision(rig, option, scene):
    """What the window hides must stay hidden, though the cap would bring a score of minus infinity back."""
    rig.run(attention(rig, option, scene, window=5, fill=one_column_for_each_position))


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("option", [SOFTCAP, BOTH])
def test_a_mask(rig, option, window):
    kernel = attention(rig, option, "prefill_continued", window=window, fill=one_column_for_each_position)
    mask = rig.buffer(rig.rng.integers(0, 2, (kernel.out.shape[0], 32)), Purpose.INPUT, "int32", name="mask")
    rig.run(attrs.evolve(kernel, mask=mask))


@pytest.mark.parametrize(("kv_heads", "group", "head_size"), [(3, 1, 20), (2, 9, 64), (1, 2, 256)])
@each_phase
@each_option
def test_head_shapes(rig, option, scene, kv_heads, group, head_size):
    rig.run(attention(rig, option, scene, group, kv_heads=kv_heads, head_size=head_size))


@pytest.mark.softcap
@pytest.mark.parametrize(("softcap", "query_scale"), [(50.0, 20.0), (2.0, 300.0), (1e4, 1.0)])
@each_phase
def test_scores_near_far_above_and_far_below_the_cap(rig, scene, softcap, query_scale):
    rig.run(attrs.evolve(attention(rig, "softcap", scene, query_scale=query_scale), softcap=softcap))


@pytest.mark.sinks
@each_phase
def test_sinks_that_overflow_a_plain_exponential(rig, scene):
    """In the first head the scores are as high as the sink. In the others the sink takes all, nothing or some."""

    def fill(pool, first, rows):
        keys = pool.random(first + rows)
        keys[..., 0] = 100
        return pool.span(first, rows, keys, pool.random(first + rows))

    pool, batch, _ = stage(rig, scene, fill)
    queries = rig.normal(len(batch.live_rows()), 4, pool.head_size, scale=0.1)
    queries[..., 0] = [1, 0, 0, -1]
    sinks = rig.constant(np.array([103, 200, -20_000, -97]))
    rig.run(batch.attention(batch.activations(queries, "queries"), scale=1.0, sinks=sinks))


@pytest.mark.sinks
@each_phase
def test_a_trace_reads_the_present_sinks(rig, scene):
    kernel = attention(rig, "both", scene)
    (trace,) = capture(rig, [kernel])
    rig.write(kernel.sinks, rig.contents(kernel.sinks)[::-1])
    rig.replay(trace, [kernel])


@each_option
def test_a_row_has_the_same_bits_in_any_chunks_and_pages(rig, option):
    attend_in_any_chunks(rig, **fields_for(rig, option, 2))
