"""The int8 KV cache: how it rounds, that its blocks travel with nothing lost, and every kernel over it."""

import numpy as np
import pytest

from tokenplane import BufferSpec, Purpose, kernels
from tokenplane_conformance.harness.invariance import attend_in_any_chunks
from tokenplane_conformance.harness.layer import rotary_tables
from tokenplane_conformance.harness.pages import Pool, block_size_near, head_size_near
from tokenplane_conformance.harness.scenes import SCENES, before_write, stage
from tokenplane_conformance.oracle import int8_kv
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_conformance.rules import expect, needs

pytestmark = pytest.mark.int8_kv

PHASES = ["decode_page_edges", "prefill_continued"]
ESSENTIAL = ("decode_one", "prefill_whole_pages")
each_scene = pytest.mark.parametrize(
    "scene", [pytest.param(scene, marks=pytest.mark.essential) if scene in ESSENTIAL else scene for scene in SCENES]
)


def uneven(pool, positions):
    """Keys or values whose size differs between tokens and between heads, so that a misplaced scale shows."""
    return pool.random(positions) * 2 ** pool.rig.rng.uniform(-3, 1, (positions, pool.kv_heads, 1))


def after_uneven_write(pool, first, rows):
    return pool.span(first, rows, uneven(pool, first + rows), uneven(pool, first + rows))


def full_pool(rig, **shape):
    pool = Pool(rig, 6, dtype="int8", **shape)
    after_uneven_write(pool, 0, pool.capacity)
    return pool


def odd_vectors(rig, head_size):
    """Zeros, values near the ends of the range, an outlier of either sign, and one element that is not finite."""
    vectors = rig.normal(11, head_size)
    vectors[0] = 0
    vectors[1:4] *= np.array([1e-30, 1e-6, rig.precision.largest / 8])[:, None]
    vectors[4, 0], vectors[5, -1] = 300, -300
    vectors[6, 0], vectors[7, -1], vectors[8, 1], vectors[9, -2] = np.nan, np.nan, np.inf, -np.inf
    return vectors


# Transfers


@pytest.mark.essential
def test_a_write_rounds_each_head_of_each_token(rig):
    shape = (5, 3, rig.capabilities.default_block_size, head_size_near(rig.capabilities, 64))
    cache = rig.allocate(BufferSpec(shape=shape, dtype="int8", purpose=Purpose.PAGED_KV))
    data = rig.normal(*shape).astype(np.float32)
    data.reshape(-1, shape[-1])[:11] = odd_vectors(rig, shape[-1])
    rig.device.write(cache, data)
    with np.errstate(all="ignore"):
        expected = Estimate(*int8_kv.written(*Estimate.exactly(data)[...]))
    expected.check(rig.read(cache), "a write to an int8 cache rounds as quantize_kv does", cache)


@pytest.mark.essential
def test_blocks_are_read_written_back_and_copied_with_nothing_lost(rig):
    pool = full_pool(rig)
    rig.verify_unchanged("an int8 cache holds exactly what is already rounded")
    blocks = rig.read(pool.keys, 1, 3)
    rig.device.write(pool.values, blocks, start=3)
    rig.note(pool.values, blocks, 3)
    rig.device.wait(rig.device.copy(pool.keys, pool.keys, source_start=1, target_start=4, count=2))
    rig.note(pool.keys, blocks, 4)
    rig.verify_unchanged("a transfer moves the integers and the scales of its blocks, and no others")


def test_blocks_go_to_each_other_memory_and_back(rig):
    capabilities, pool = rig.capabilities, full_pool(rig)
    memories = [memory for memory in capabilities.kv_memories or capabilities.memories if memory != "device"]
    needs(memories, "it keeps a KV cache in only one memory")
    stream = 0 if capabilities.copy_streams else None
    for memory in memories:
        outside = rig.allocate(BufferSpec(shape=(3, *pool.page), dtype="int8", purpose=Purpose.PAGED_KV, memory=memory))
        rig.device.wait(rig.device.copy(pool.keys, outside, source_start=4, target_start=1, count=2, stream=stream))
        rig.device.wait(rig.device.copy(outside, pool.values, source_start=1, target_start=2, stream=stream))
        rig.note(pool.values, rig.contents(pool.keys)[4:6], 2)
        rig.verify_unchanged("a copy moves the integers and the scales of its blocks, and no others")


def test_it_takes_less_memory_than_16_bits_would(rig):
    needs(rig.device.reports_memory, "it has no memory_info")
    page = (2, rig.capabilities.default_block_size, head_size_near(rig.capabilities, 64))
    before = rig.device.memory_info().free
    spec = rig.allocate(BufferSpec(shape=(4096, *page), dtype="int8", purpose=Purpose.PAGED_KV)).spec
    taken = before - rig.device.memory_info().free
    expect(2 * taken <= 3 * spec.nbytes, "an int8 cache takes at most half more than nbytes", f"{spec} took {taken:,}")


# Kernels that write it


def write(rig, scene, make=uneven, **pool_options):
    pool, batch, _ = stage(rig, scene, before_write, dtype="int8", **pool_options)
    rows = len(batch.live_rows())
    rig.run(batch.kv_write(*(batch.activations(make(pool, rows), name) for name in ("keys", "values"))))


@each_scene
def test_each_live_row_is_rounded_into_its_slot(rig, scene):
    write(rig, scene)


@pytest.mark.parametrize("scene", PHASES)
def test_zeros_extremes_and_what_is_not_finite(rig, scene):
    def make(pool, rows):
        return np.resize(odd_vectors(rig, pool.head_size), (rows, pool.kv_heads, pool.head_size))

    write(rig, scene, make)


@pytest.mark.parametrize(("kv_heads", "block_size", "head_size"), [(1, 1, 2), (3, 5, 20), (2, 32, 80), (1, 64, 576)])
@pytest.mark.parametrize("scene", PHASES)
def test_writes_of_any_shape(rig, scene, kv_heads, block_size, head_size):
    write(rig, scene, kv_heads=kv_heads, block_size=block_size, head_size=head_size)


@pytest.mark.parametrize("rotated", ["whole", "half"])
@pytest.mark.parametrize("scene", ["decode_idle_rows", "prefill_with_decode"])
def test_rope_and_kv_write(rig, scene, rotated):
    pool, batch, _ = stage(rig, scene, before_write, dtype="int8")
    rows, size = len(batch.live_rows()), pool.head_size
    queries = batch.activations(rig.normal(rows, 3 * pool.kv_heads * size), "queries")
    keys, values = (batch.activations(uneven(pool, rows), name) for name in ("keys", "values"))
    tables = rotary_tables(rig, pool.capacity, size // (2 if rotated == "whole" else 4))
    ropes = [
        kernels.Rope(x=x, out=x, positions=batch.positions, head_size=size, live=batch.live, **tables)
        for x in (queries, keys)
    ]
    rig.run(kernels.RopeKVWrite(queries=ropes[0], keys=ropes[1], write=batch.kv_write(keys, values)))


@pytest.mark.parametrize(("block_size", "head_size"), [(16, 64), (5, 20)])
def test_moves_take_the_scales_along(rig, block_size, head_size):
    pool = full_pool(rig, block_size=block_size_near(rig.capabilities, block_size), kv_heads=3, head_size=head_size)
    slots = range(pool.capacity)
    sources, targets = (rig.indices(rig.rng.choice(slots, 43), slots, name) for name in ("sources", "targets"))
    caches = {"key_cache": pool.keys, "value_cache": pool.values}
    rig.run(kernels.KVMove(sources=sources, targets=targets, live=rig.live(40, 43), **caches))


# Attention


def attention(rig, scene, group=2, fill=after_uneven_write, options=lambda batch: {}, **pool_options):
    pool, batch, _ = stage(rig, scene, fill, dtype="int8", **pool_options)
    queries = rig.normal(len(batch.live_rows()), group * pool.kv_heads * pool.head_size)
    return batch.attention(batch.activations(queries, "queries"), **options(batch))


@each_scene
def test_attention_over_scattered_pages(rig, scene):
    rig.run(attention(rig, scene, group=3))


@pytest.mark.parametrize(
    ("kv_heads", "group", "block_size", "head_size"),
    [(1, 1, 1, 2), (3, 1, 5, 20), (2, 9, 32, 80), (2, 4, 64, 128), (1, 2, 16, 256), (1, 16, 16, 576)],
)
@pytest.mark.parametrize("scene", PHASES)
def test_attention_of_any_shape(rig, scene, kv_heads, group, block_size, head_size):
    rig.run(attention(rig, scene, group, kv_heads=kv_heads, block_size=block_size, head_size=head_size))


@pytest.mark.parametrize("option", ["window", "mask", "softcap", "sinks", "all"])
@pytest.mark.parametrize("scene", PHASES)
def test_attention_with_each_option(rig, scene, option):
    def options(batch):
        every = {
            "window": rig.capabilities.default_block_size + 1,
            "mask": rig.buffer(rig.rng.integers(0, 2, (batch.rows, 9)), Purpose.INPUT, "int32", name="mask"),
            "softcap": 0.75,
            "sinks": rig.constant(np.linspace(4, 1, 4)),
        }
        return every if option == "all" else {option: every[option]}

    rig.run(attention(rig, scene, options=options))


@pytest.mark.parametrize("size", [2e-3, 2e3])
@pytest.mark.parametrize("scene", PHASES)
def test_attention_over_small_and_large_values(rig, scene, size):
    def fill(pool, first, rows):
        return pool.span(first, rows, uneven(pool, first + rows), size * uneven(pool, first + rows))

    rig.run(attention(rig, scene, fill=fill))


@pytest.mark.parametrize("scene", PHASES)
def test_a_sequence_that_is_not_finite_spoils_no_other(rig, scene):
    made = []

    def fill(pool, first, rows):
        made.append(first)
        keys, values = (pool.random(first + rows, np.nan if len(made) == 2 else 1) for _ in range(2))
        return pool.span(first, rows, keys, values)

    rig.run(attention(rig, scene, fill=fill))


@pytest.mark.parametrize("window", [None, 50])
def test_attention_has_the_same_bits_in_any_chunks_and_pages(rig, window):
    attend_in_any_chunks(rig, kv_dtype="int8", window=window)
