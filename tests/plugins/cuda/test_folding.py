"""Norms, rope, gates and residual adds in the launches of their neighbours, against the suite's float64 oracle."""

from contextlib import suppress

import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.cuda.steps import launched_functions
from tokenplane import kernels
from tokenplane_conformance.harness.experts import random_matrices
from tokenplane_conformance.harness.formats import REAL_FORMATS
from tokenplane_conformance.harness.layer import rotary_tables
from tokenplane_conformance.harness.pages import Batch, Pool, blocks_for
from tokenplane_cuda.graphs import Graph
from tokenplane_cuda.planning import tiled

pytestmark = pytest.mark.usefixtures("nan_padding")
slow = pytest.mark.slow

INT4, GENERAL = tp.QuantFormat(bits=4, group_size=32), REAL_FORMATS["int3_zeros"]
WIDTH = 96  # A multiple of both formats' groups.
each_setting = pytest.mark.parametrize(
    ("capability", "dtype", "format"),
    [
        pytest.param(90, "bfloat16", None, id="16_bits"),
        pytest.param(80, "bfloat16", INT4, id="int4_on_ampere"),
        pytest.param(90, "float16", GENERAL, id="general_in_float16"),
        pytest.param(80, "float16", None, id="float16_on_ampere", marks=slow),
        pytest.param(90, "bfloat16", INT4, id="int4", marks=slow),
        pytest.param(80, "bfloat16", GENERAL, id="general_on_ampere", marks=slow),
    ],
)
each_product = pytest.mark.parametrize("rows", [11, 27, pytest.param(150, marks=slow)])


@pytest.fixture
def replay(monkeypatch):
    """Captures a step, replays it, and checks that against float64. It returns the number of launches."""
    counts, capture = [], Graph.__init__

    def counting(graph, launches, stream):
        counts.append(len(launches))
        capture(graph, launches, stream)

    def replay(rig, *step):
        with rig.device.capture(step) as trace:
            rig.replay(trace, step)
        return counts[-1]

    monkeypatch.setattr(Graph, "__init__", counting)
    return replay


def replay_with_the_bits_of_launches(replay, rig, *step):
    results = [buffer for kernel in step for buffer in kernel.writes if not buffer.spec.scratch]
    before = rig.snapshot(results)
    rig.run(*step)
    launched = rig.snapshot(results)
    rig.restore(before)
    count = replay(rig, *step)
    for buffer, expected in launched.items():
        is_defined = np.isfinite(expected.slack)
        np.testing.assert_array_equal(*(a[is_defined].view(np.uint16) for a in (rig.contents(buffer), expected.value)))
    return count


def project(rig, x, outputs, format=None, *, out=None, live=None, scratch=True):
    return kernels.Linear(
        x=x,
        weight=random_matrices(rig, outputs, x.shape[1], format),
        bias=rig.constant(rig.normal(outputs)),
        out=out or rig.output(x.shape[0], outputs, scratch=scratch),
        live=live,
    )


def gated(gate, up, out, function="silu", live=None):
    return kernels.GatedActivation(
        activation=kernels.Activation(x=gate, function=function, out=out, live=live),
        multiply=kernels.Multiply(x=out, y=up, out=out, live=live),
    )


def add_and_norm(x, y, total, weight, out, live=None, eps=1e-5):
    return kernels.AddRmsNorm(
        add=kernels.Add(x=x, y=y, out=total, live=live),
        norm=kernels.RmsNorm(x=total, weight=weight, eps=eps, out=out, live=live),
    )


def attention_inputs(rig, chunks, formats=(None,) * 3, *, rotated=1.0, **pool_options):
    """The projections to queries, keys and values, and the kernel that rotates and stores them."""
    pool = Pool(rig, blocks_for(chunks, 16), **pool_options)
    batch = Batch(pool, [rows for _, rows in chunks], decode=all(rows == 1 for _, rows in chunks))
    batch.load([pool.filled(first, rows, first) for first, rows in chunks])
    x, size = batch.activations(rig.normal(len(batch.live_rows()), WIDTH), "x"), pool.head_size
    q, k, v = (
        project(rig, x, heads * size, format, live=batch.live, scratch=heads == pool.kv_heads)
        for heads, format in zip((3, pool.kv_heads, pool.kv_heads), formats, strict=True)
    )
    tables = rotary_tables(rig, pool.capacity, int(size * rotated) // 2)
    queries, keys = (
        kernels.Rope(x=out, out=out, positions=batch.positions, head_size=size, live=batch.live, **tables)
        for out in (q.out, k.out)
    )
    rope = kernels.RopeKVWrite(queries=queries, keys=keys, write=batch.kv_write(k.out, v.out))
    return kernels.MultiLinear(linears=(v, q, k)), rope


def chunks_of(rows):
    """Of a decode step for the thin product, and of a prefill for the tiled one."""
    return [(7 * row, 1) for row in range(rows)] if rows <= 16 else [(21, rows - 8), (0, 1), (15, 5)]


@each_setting
@each_product
def test_a_gate_joins_its_projections(open_rig, replay, capability, dtype, format, rows):
    rig = open_rig({"dtype": dtype}, capability=capability)
    x, live = rig.buffer(rig.normal(rows, WIDTH)), rig.live(rows - 2, rows)
    up, gate = (project(rig, x, 77, format, live=live) for _ in range(2))
    for function in kernels.ACTIVATIONS:
        step = kernels.MultiLinear(linears=(up, gate)), gated(gate.out, up.out, rig.output(rows, 77), function, live)
        assert replay_with_the_bits_of_launches(replay, rig, *step) == 1


@each_setting
@each_product
@pytest.mark.parametrize("head_size", [64, 128])
def test_rope_and_the_cache_write_join_the_projections(open_rig, replay, capability, dtype, format, rows, head_size):
    rig = open_rig({"dtype": dtype}, capability=capability)
    step = attention_inputs(rig, chunks_of(rows), (format,) * 3, head_size=head_size, dtype="float16")
    assert replay_with_the_bits_of_launches(replay, rig, *step) == 1


@each_product
def test_projections_in_two_formats_each_take_their_part_of_the_rope(open_rig, replay, rows):
    rig = open_rig()
    assert (
        replay_with_the_bits_of_launches(replay, rig, *attention_inputs(rig, chunks_of(rows), (INT4, None, INT4))) == 2
    )


@pytest.mark.parametrize(("rows", "head_size", "rotated"), [(3, 96, 1), (3, 64, 0.5), (3, 4, 1), (27, 32, 1)])
def test_a_rotation_that_is_not_of_whole_runs_keeps_its_launch(open_rig, replay, rows, head_size, rotated):
    rig = open_rig()
    assert replay(rig, *attention_inputs(rig, chunks_of(rows), rotated=rotated, head_size=head_size)) == 2


@pytest.mark.parametrize("name", ["keys", "values"])
def test_keys_or_values_that_are_read_again_keep_the_launch_of_their_rope(open_rig, replay, name):
    rig = open_rig()
    projections, rope = attention_inputs(rig, chunks_of(3))
    x = getattr(rope.write, name)
    reader = kernels.Activation(x=x, function="relu", out=rig.output(*x.shape), live=rope.keys.live)
    assert replay(rig, projections, rope, reader) == 3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("rows", "head_size", "rotated", "launches"), [(3, 128, 1, 2), (27, 256, 0.25, 2), (3, 24, 1, 2), (3, 264, 1, 4)]
)
def test_the_norms_of_heads_join_the_rope(open_rig, replay, dtype, rows, head_size, rotated, launches):
    rig = open_rig({"dtype": dtype})
    projections, rope = attention_inputs(rig, chunks_of(rows), rotated=rotated, head_size=head_size)
    norms = (
        kernels.RmsNorm(x=one.x, weight=rig.constant(rig.normal(head_size)), eps=eps, out=one.x, live=one.live)
        for one, eps in ((rope.keys, 1e-6), (rope.queries, 0.5))
    )
    assert replay_with_the_bits_of_launches(replay, rig, projections, *norms, rope) == launches


@each_product
def test_an_add_joins_the_product_before_it(open_rig, replay, rows):
    rig = open_rig()
    hidden, update = rig.buffer(rig.normal(rows, 45)), project(rig, rig.buffer(rig.normal(rows, WIDTH)), 45)
    assert replay_with_the_bits_of_launches(replay, rig, update, kernels.Add(x=update.out, y=hidden, out=hidden)) == 1


def around_a_norm(rig, hidden, weight, formats=(None, None), live=None, inputs=WIDTH, eps=1e-5):
    """A product, its sum with `hidden`, the norm of that, and a product of the norm."""
    rows, width = hidden.shape
    update = project(rig, rig.buffer(rig.normal(rows, inputs)), width, formats[0], live=live)
    normed = rig.output(rows, width, scratch=True)
    return (
        update,
        add_and_norm(hidden, update.out, hidden, rig.constant(weight), normed, live, eps),
        project(rig, normed, 140, formats[1], live=live, scratch=False),
    )


def rows_of_many_sizes(rig, rows, width):
    """So that no row could do with another's factor."""
    return rig.buffer(rig.normal(rows, width) * rig.rng.permutation(np.geomspace(0.5, 100, rows))[:, None])


@each_setting
@each_product
def test_a_norm_is_shared_by_the_products_beside_it(open_rig, replay, capability, dtype, format, rows):
    rig, width = open_rig({"dtype": dtype}, capability=capability), 3 * WIDTH
    hidden, live = rows_of_many_sizes(rig, rows, width), rig.live(rows - 2, rows)
    assert replay(rig, *around_a_norm(rig, hidden, rig.normal(width), (format, format), live, eps=4.0)) == 2


@pytest.mark.parametrize("tile", [tiled.Tile(32, 64), tiled.Tile(64, 128)], ids=str)
def test_a_folded_norm_shares_the_workspace_with_split_products(open_rig, replay, monkeypatch, tile):
    monkeypatch.setattr(tiled, "_choices", lambda *_: [(tile, 3)])
    rig = open_rig()
    assert replay(rig, *around_a_norm(rig, rows_of_many_sizes(rig, 70, 1096), rig.normal(1096), inputs=512)) == 2


@pytest.mark.parametrize(("dtype", "format"), [("bfloat16", None), pytest.param("float16", GENERAL, marks=slow)])
@pytest.mark.usefixtures("few_multiprocessors")
def test_the_wgmma_product_takes_every_epilogue(open_rig, replay, dtype, format):
    rig, rows, width = open_rig({"dtype": dtype}), 140, 2 * WIDTH
    x = rig.buffer(rig.normal(rows, WIDTH))
    gate, up = (project(rig, x, 77, format) for _ in range(2))
    gate_step = kernels.MultiLinear(linears=(gate, up)), gated(gate.out, up.out, rig.output(rows, 77))
    rope_step = attention_inputs(rig, chunks_of(rows), (format,) * 3, head_size=128)
    norm_step = around_a_norm(rig, rows_of_many_sizes(rig, rows, width), rig.normal(width), (format, format))
    if rig.device.backend._session.card.has_wgmma:  # A real card may not.
        for product in (gate_step[0], rope_step[0], norm_step[0], norm_step[2]):
            assert launched_functions(rig, product) == ["wgmma_matmul"]
    assert replay_with_the_bits_of_launches(replay, rig, *gate_step) == 1
    assert replay_with_the_bits_of_launches(replay, rig, *rope_step) == 1
    assert replay(rig, *norm_step) == 2


def test_one_warp_sums_the_squares_of_16_wide_rows(open_rig, replay):
    rig = open_rig()
    assert replay(rig, *around_a_norm(rig, rows_of_many_sizes(rig, 16, 2056), rig.normal(2056))) == 2


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize(("size", "gain"), [(1e4, 300), (1e4, 1e-3), (4e-3, 2e-3)])
def test_a_folded_norm_keeps_to_the_range_of_float16(open_rig, replay, rows, size, gain):
    """The hidden state times the weights would overflow, or would be subnormal."""
    rig = open_rig({"dtype": "float16"})
    hidden = rig.buffer(rig.normal(rows, WIDTH, scale=size))
    update, norm, last = around_a_norm(rig, hidden, rig.normal(WIDTH, scale=gain), eps=1e-6)
    for buffer in (update.x, update.bias, last.bias):
        rig.write(buffer, np.zeros(buffer.shape))
    assert replay(rig, update, norm, last) == 2


def test_a_replay_reads_the_present_weight_of_a_folded_norm(open_rig):
    rig = open_rig({"dtype": "float16"})
    step = around_a_norm(rig, rig.buffer(rig.normal(2, WIDTH, scale=1e3)), rig.normal(WIDTH))
    with rig.device.capture(step) as trace:
        for gain in (1, 200):
            rig.write(step[1].norm.weight, rig.normal(WIDTH, scale=gain))
            rig.replay(trace, step)


@pytest.mark.parametrize("changed", ["dtype", "live"])
def test_a_kernel_of_another_dtype_or_other_live_rows_is_not_folded(open_rig, replay, changed):
    rig = open_rig()
    dtype, live = ("float32", None) if changed == "dtype" else (None, rig.live(1, 2))
    x, hidden = rig.buffer(rig.normal(2, WIDTH)), rig.buffer(rig.normal(2, 40), dtype=dtype)
    gate, up, update = (project(rig, x, 40) for _ in range(3))
    step = [kernels.MultiLinear(linears=(gate, up)), gated(gate.out, up.out, rig.output(2, 40, dtype=dtype), live=live)]
    step += [update, kernels.Add(x=hidden, y=update.out, out=rig.output(2, 40), live=live)]
    assert replay(rig, *step) == 4


def test_nothing_is_folded_if_the_option_says_so(open_rig, replay):
    rig = open_rig({"fuse_kernels": False})
    step = around_a_norm(rig, rig.buffer(rig.normal(2, WIDTH)), rig.normal(WIDTH))
    assert replay_with_the_bits_of_launches(replay, rig, *step) == 3


def random_step(rig, buffers, held):
    """A residual block, on buffers that are drawn at random. `held` are those that have contents."""

    def draw(choices):
        return choices[rig.rng.integers(len(choices))]

    def usually(buffer):
        return buffer if rig.rng.random() < 0.9 else draw(held)

    def emit(make):
        """The first kernel that core accepts."""
        while True:
            with suppress(tp.InvalidInputError):
                step.append(make())
                held.extend(step[-1].writes)
                return step[-1]

    def product(x):
        return kernels.Linear(x=x, weight=draw(weights), out=draw(buffers))

    def two_products(x):
        return kernels.MultiLinear(linears=(product(x), product(x)))

    step, width = [], buffers[0].shape[1]
    weights = [rig.weight(rig.normal(width, width, scale=width**-0.5)) for _ in range(3)]
    gain = rig.constant(1 + rig.normal(width, scale=0.3))
    update = emit(lambda: product(draw(held))).out
    operands = draw([(update, draw(held)), (draw(held), update)])
    normed = emit(lambda: add_and_norm(*operands, draw([*operands, draw(buffers)]), gain, draw(buffers))).norm.out
    gate, up = emit(lambda: two_products(usually(normed))).writes
    (inner,) = emit(lambda: gated(usually(gate), usually(up), draw(buffers))).writes
    last = emit(lambda: product(usually(inner))).out
    emit(lambda: kernels.Add(x=usually(last), y=draw(held), out=draw(buffers)))
    step += [kernels.Activation(x=x, function="relu", out=rig.output(*x.shape)) for x in (*step[-1].writes, draw(held))]
    return step


def test_buffers_may_be_shared_and_read_again_in_any_way(open_rig, replay):
    """The emulator runs one block after another, so a launch that overwrote its own input would go wrong."""
    rig, saved = open_rig({"dtype": "float16"}), set()
    for _ in range(150):
        inputs = [rig.buffer(rig.normal(2, 24)) for _ in range(2)]
        step = random_step(rig, [inputs[0], *(rig.output(2, 24, scratch=True) for _ in range(5))], inputs)
        saved.add(len(step) - replay(rig, *step))
        rig.free_all()
    assert saved == {0, 1, 2, 3}
