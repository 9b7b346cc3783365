"""The int8 KV cache, in what the conformance suite does not reach: each variant, splits, folding and the layout."""

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.cuda.attention_steps import AttentionStep, launch_of, log_tasks, positions_of_blocks
from tokenplane import kernels
from tokenplane_conformance.harness.layer import rotary_tables
from tokenplane_conformance.harness.scenes import before_write, stage
from tokenplane_cuda.layouts import Int8Cache

pytestmark = pytest.mark.usefixtures("nan_padding")
slow = pytest.mark.slow
each_phase = pytest.mark.parametrize("chunks", [[(1400, 1), (5, 1)], [(5, 3), (1400, 9)]], ids=["decode", "mixed"])


def test_a_block_has_its_padded_rows_and_then_their_scales():
    layout = Int8Cache((2, 1, 2, 3))
    data = np.array([[[[127, -1, 2], [-254, 6, 0]]], [[[0, 63.5, 1], [3, 2, -127]]]], np.float32)
    one, two, half = [0x80, 0x3F], [0x00, 0x40], [0x00, 0x3F]  # In bfloat16.
    first = [127, 255, 2, *[0] * 13, 129, 3, 0, *[0] * 13, *one, *two, *[0] * 12]
    second = [0, 127, 2, *[0] * 13, 3, 2, 129, *[0] * 13, *half, *one, *[0] * 12]
    assert layout.pack(data).tolist() == first + second
    assert np.array_equal(layout.unpack(np.array(second, np.uint8)), data[1:])


def test_real_shapes_take_no_more_than_the_engine_budgets():
    for shape in [(7, 8, 16, 128), (7, 3, 16, 64), (7, 1, 16, 576), (7, 2, 16, 80)]:
        assert Int8Cache(shape).nbytes == tp.BufferSpec(shape=shape, dtype="int8", purpose=tp.Purpose.PAGED_KV).nbytes


@pytest.mark.parametrize(
    ("capability", "dtype", "head_size"),
    [
        (90, "bfloat16", 64),
        *(pytest.param(80, "float16", size, marks=slow) for size in (7, 128, 256, 300, 571)),
    ],
)
@each_phase
def test_every_option_across_splits(open_rig, monkeypatch, chunks, capability, dtype, head_size):
    log_tasks(monkeypatch)
    rig = open_rig({"dtype": dtype}, capability=capability)
    step = AttentionStep(rig, chunks, group=2, kv_heads=1, head_size=head_size, window=600, tree=8, dtype="int8")
    kernel = attrs.evolve(step.kernel, softcap=4.0, sinks=rig.constant([9.0, 6.0]))
    assert ("INT8_CACHE", 1) in launch_of(rig, kernel).unit.macros
    assert positions_of_blocks(rig, kernel).max() <= 0.6 * 600


@slow
@pytest.mark.parametrize("head_size", [512, 576])
def test_the_largest_heads_in_the_least_shared_memory(open_rig, least_shared_memory, head_size):
    rig = open_rig()
    rig.run(AttentionStep(rig, [(40, 20)], group=3, kv_heads=1, head_size=head_size, dtype="int8").kernel)


@pytest.mark.parametrize("scene", ["decode_idle_rows", "prefill_with_decode"])
def test_head_norms_that_are_folded_into_the_write_change_no_bit(open_rig, scene):
    rig = open_rig()
    pool, batch, _ = stage(rig, scene, before_write, dtype="int8")
    rows, size = len(batch.live_rows()), pool.head_size
    queries, keys, values = (batch.activations(pool.random(rows), name) for name in ("queries", "keys", "values"))
    tables = rotary_tables(rig, pool.capacity, size // 2)
    norms, ropes = [], []
    for x in (queries, keys):
        in_place = {"x": x, "out": x, "live": batch.live}
        norms.append(kernels.RmsNorm(weight=rig.constant(rig.normal(size)), eps=1e-6, **in_place))
        ropes.append(kernels.Rope(positions=batch.positions, head_size=size, **tables, **in_place))
    step = [*norms, kernels.RopeKVWrite(queries=ropes[0], keys=ropes[1], write=batch.kv_write(keys, values))]

    before = rig.snapshot([queries, keys, pool.keys, pool.values])
    for kernel in step:
        rig.run(kernel)
    launched = [rig.read(cache) for cache in (pool.keys, pool.values)]
    rig.restore(before)
    with rig.device.capture(step) as trace:
        rig.device.replay(trace)
        np.testing.assert_array_equal([rig.read(cache) for cache in (pool.keys, pool.values)], launched)
