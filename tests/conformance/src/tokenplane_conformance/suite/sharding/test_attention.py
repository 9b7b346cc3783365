"""The kernels over a KV cache. Each chip holds its own KV heads, or else all of them."""

import attrs
import pytest

from tokenplane import Purpose, kernels
from tokenplane_conformance.harness.layer import rotary_tables
from tokenplane_conformance.harness.pages import Pool
from tokenplane_conformance.harness.scenes import after_write, before_write, one_column_for_each_position, stage
from tokenplane_conformance.harness.shards import COLUMNS, each_axis, run_on_chips
from tokenplane_conformance.rules import needs

pytestmark = pytest.mark.tensor_parallel

each_phase = pytest.mark.parametrize("scene", ["decode_idle_rows", "prefill_continued"])


def sharded(rig, heads_on_each=2):
    """The options of a `Pool`. With one KV head on each chip, some wrong ways to deal them out would be right."""
    return {"kv_heads": heads_on_each * rig.chips, "shard_axis": COLUMNS}


def kv_write(pool, batch, axis):
    rows = len(batch.live_rows())
    return batch.kv_write(*(batch.activations(pool.random(rows), name, axis) for name in ("keys", "values")))


def attention(pool, batch, heads, queries_axis=COLUMNS, out_axis=COLUMNS, **fields):
    data = pool.rig.normal(len(batch.live_rows()), heads * pool.head_size, scale=2)
    queries = batch.activations(data, "queries", queries_axis)
    return batch.attention(queries, pool.rig.output(*queries.shape, shard_axis=out_axis), **fields)


def sinks(rig, heads):
    """From nearly all of a head's weight in the first, to little of it in the last."""
    return rig.constant([8 - 9 * head / (heads - 1) for head in range(heads)])


@pytest.mark.essential
@pytest.mark.parametrize("heads_on_each", [1, 2])
@each_phase
def test_each_chip_writes_and_reads_its_own_heads(rig, scene, heads_on_each):
    pool, batch, _ = stage(rig, scene, before_write, **sharded(rig, heads_on_each))
    rig.run(kv_write(pool, batch, COLUMNS), attention(pool, batch, 3 * pool.kv_heads))


@each_phase
def test_whole_keys_and_values_are_sliced_into_a_sharded_cache(rig, scene):
    pool, batch, _ = stage(rig, scene, before_write, **sharded(rig))
    rig.run(kv_write(pool, batch, None))


@each_axis("out")
@each_axis("queries")
@each_phase
def test_attention_from_and_to_each_layout(rig, scene, queries_axis, out_axis):
    pool, batch, _ = stage(rig, scene, after_write, **sharded(rig, 1))
    run_on_chips(rig, attention(pool, batch, 2 * pool.kv_heads, queries_axis, out_axis))


@each_axis("out")
@each_phase
def test_one_kv_head_that_every_chip_holds(rig, scene, out_axis):
    """Each chip's query heads read that chip's copy of the cache, so they show a copy that missed the write."""
    pool, batch, _ = stage(rig, scene, before_write, kv_heads=1)
    run_on_chips(rig, kv_write(pool, batch, None), attention(pool, batch, 2 * rig.chips, out_axis=out_axis))


@each_phase
def test_a_whole_cache_of_several_heads_under_sharded_rows(rig, scene):
    pool, batch, _ = stage(rig, scene, before_write, kv_heads=rig.chips)
    rig.run(kv_write(pool, batch, COLUMNS), attention(pool, batch, 2 * rig.chips))


@pytest.mark.parametrize("cache", ["sharded", "one_head"])
@each_phase
def test_each_chip_takes_the_sinks_of_its_own_heads(rig, scene, cache):
    options = sharded(rig, 1) if cache == "sharded" else {"kv_heads": 1}
    pool, batch, _ = stage(rig, scene, one_column_for_each_position, **options)
    heads = 2 * rig.chips
    rig.run(attention(pool, batch, heads, sinks=sinks(rig, heads), window=5))


def test_a_softcap_and_a_mask(rig):
    pool, batch, _ = stage(rig, "prefill_continued", after_write, **sharded(rig, 1))
    mask = rig.buffer(rig.rng.integers(0, 2, (batch.rows, 32)), Purpose.INPUT, "int32", name="mask")
    kernel = attention(pool, batch, 2 * rig.chips, softcap=1.5)
    rig.run(kernel)
    rig.run(attrs.evolve(kernel, softcap=None, mask=mask))


@each_phase
def test_an_int8_cache(rig, scene):
    needs("int8" in rig.capabilities.kv_dtypes, "it does not declare an int8 cache")
    pool, batch, _ = stage(rig, scene, before_write, dtype="int8", **sharded(rig))
    rig.run(kv_write(pool, batch, COLUMNS), attention(pool, batch, 2 * pool.kv_heads))


@pytest.mark.parametrize("cache", ["sharded", "one_head"])
@each_phase
def test_rope_and_kv_write(rig, scene, cache):
    options = sharded(rig) if cache == "sharded" else {"kv_heads": 1}
    pool, batch, _ = stage(rig, scene, before_write, **options)
    write, attend = kv_write(pool, batch, options.get("shard_axis")), attention(pool, batch, 4 * rig.chips)
    fields = {"positions": batch.positions, "head_size": pool.head_size, "live": batch.live}
    fields |= rotary_tables(rig, pool.capacity, pool.head_size // 2)
    queries, keys = (kernels.Rope(x=x, out=x, **fields) for x in (attend.queries, write.keys))
    rig.run(kernels.RopeKVWrite(queries=queries, keys=keys, write=write), attend)


def test_every_chip_moves_its_slots(rig):
    pool = Pool(rig, 6, **sharded(rig))
    pool.filled(0, pool.capacity, pool.capacity)
    sources, targets = (rig.indices(rig.rng.integers(pool.capacity, size=9), range(pool.capacity)) for _ in range(2))
    caches = {"key_cache": pool.keys, "value_cache": pool.values}
    rig.run(kernels.KVMove(sources=sources, targets=targets, live=rig.live(7, 9), **caches))
