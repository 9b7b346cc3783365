"""A replay is the step again, over what its buffers hold now."""

import numpy as np
import pytest

from tokenplane import Purpose, kernels
from tokenplane_conformance.harness.layer import AddsOnTheHost, Layer, LayerStep, capture
from tokenplane_conformance.harness.pages import IDLE, Span, fitted, head_size_near
from tokenplane_conformance.harness.scenes import after_write, stage

each_storage = pytest.mark.parametrize("scratch", [False, True], ids=["persistent", "scratch"])


def sequences(layer, chunks, decode=True):
    return [
        layer.pool.filled(first, rows, first) for first, rows in fitted(layer.rig.capabilities, chunks, decode=decode)
    ]


def advance(rig, step, trace, spans):
    step.load(spans)
    rig.replay(trace, step.kernels)


def sums(rig, count):
    """A step that is not idempotent: it adds `y` to a total, `count` times."""
    total, y = (rig.buffer(rig.rng.integers(1, 4, (1, 64)), name=name) for name in ("total", "y"))
    return [kernels.Add(x=total, y=y, out=total) for _ in range(count)]


@pytest.mark.essential
@each_storage
def test_decoding_across_the_edge_of_a_page(rig, scratch):
    layer = Layer(rig)
    page = layer.pool.block_size
    starts = [first for first, _ in fitted(rig.capabilities, [(2 * page - 2, 1), (0, 1)], decode=True)]
    blocks = [layer.pool.filled(first, 4, first).blocks for first in starts]
    step = LayerStep(layer, [1] * len(starts), decode=True, scratch=scratch)
    step.load([Span(own, first, 1) for own, first in zip(blocks, starts, strict=True)])
    (trace,) = capture(rig, step.kernels)
    for done in range(4):
        advance(rig, step, trace, [Span(own, first + done, 1) for own, first in zip(blocks, starts, strict=True)])


@each_storage
def test_a_trace_captured_on_padding_serves_batches_of_any_size(rig, scratch):
    layer = Layer(rig)
    page = layer.pool.block_size
    full = sequences(layer, [(page - 1, 1), (1, 1), (3 * page, 1), (page + 1, 1)])
    step = LayerStep(layer, [1] * len(full), decode=True, scratch=scratch)
    (trace,) = capture(rig, step.kernels)
    # The first two own the pool's first and last pages, which stay live while they sit out.
    for spans in (full, full[2:3], [], [IDLE, *full[2:]][: len(full)], full[::-1]):
        advance(rig, step, trace, spans)


@each_storage
def test_a_prefill_trace_serves_other_starts_and_lengths(rig, scratch):
    capabilities = rig.capabilities
    page = capabilities.default_block_size
    layer = Layer(rig, 24 + 4 * capabilities.chunk_alignment // page)
    first = sequences(layer, [(0, page + 4), (0, page + 4)], decode=False)
    step = LayerStep(layer, [span.rows for span in first], decode=False, scratch=scratch)
    step.load(first)
    (trace,) = capture(rig, step.kernels)
    for chunks in ([(0, page + 4)], [(page, 3), (2 * page + 1, page)], [(0, 1), (page - 1, 2)]):
        advance(rig, step, trace, sequences(layer, chunks, decode=False)[: len(first)])


def test_traces_and_launches_interleave_over_one_cache(rig):
    layer = Layer(rig)
    (span,) = sequences(layer, [(0, layer.pool.block_size - 1)], decode=False)
    blocks = span.blocks + layer.pool.span(0, 8).blocks
    prefill = LayerStep(layer, [span.rows], decode=False)
    decodes = [
        LayerStep(layer, [1] * len(fitted(rig.capabilities, [(0, 1)] * n, decode=True)), decode=True) for n in (1, 2, 2)
    ]
    *traces, prefill_trace = capture(rig, *(step.kernels for step in (*decodes, prefill)))
    advance(rig, prefill, prefill_trace, [span])
    for position, choice in enumerate((0, 1, 2, "eager", 1, 0), span.rows):
        if choice == "eager":
            decodes[1].load([Span(blocks, position, 1)])
            rig.run(*decodes[1].kernels)
        else:
            advance(rig, decodes[choice], traces[choice], [Span(blocks, position, 1)])


def test_capturing_runs_nothing_and_each_replay_runs_the_step_once(rig):
    step = sums(rig, 3)
    (trace,) = capture(rig, step)
    rig.device.wait()
    rig.verify_unchanged("a capture records a step without running it")
    for _ in range(3):
        rig.replay(trace, step)


def test_replays_are_in_order_with_writes_when_nothing_waits(rig):
    step = sums(rig, 1)
    (trace,) = capture(rig, step)
    total, y = step[0].x, step[0].y
    for value in (1, 4, 16):
        rig.write(y, np.full(y.shape, value))
        rig.device.replay(trace)
        rig.note(total, rig.contents(total).astype(np.float64) + value)
    rig.verify_unchanged("a replay reads what was written before it, and not what is written after")


def test_a_long_step_keeps_all_its_kernels(rig):
    x, one = rig.buffer(np.zeros((1, 64))), rig.buffer(np.ones((1, 64)))
    outputs = [rig.output(1, 64, name=f"sum {index}") for index in range(2)]
    step = [kernels.Add(x=x, y=one, out=x) for _ in range(130)]
    step += [kernels.Add(x=x, y=one, out=out) for out in outputs]
    (trace,) = capture(rig, step)
    rig.write(x, np.zeros((1, 64)))
    rig.device.replay(trace)
    for buffer, value in ((x, 130), *((out, 131) for out in outputs)):
        rig.note(buffer, np.full((1, 64), value))
    rig.verify_unchanged("a replay runs every kernel of its step")


def test_a_replay_reads_the_present_weights(rig):
    layer = Layer(rig)
    step = LayerStep(layer, [1], decode=True, scratch=False)
    (trace,) = capture(rig, step.kernels)
    spans = sequences(layer, [(3, 1)])
    advance(rig, step, trace, spans)
    for buffer in (layer.table, layer.scale, *layer.weights.values()):
        rig.write(buffer, -rig.contents(buffer).astype(np.float64)[::-1])
    advance(rig, step, trace, spans)


def test_a_replay_reads_the_weight_that_was_last_copied_in(rig):
    head, *others = (rig.weight(rig.normal(96, 64)) for _ in range(3))
    step = [kernels.Linear(x=rig.buffer(rig.normal(1, 64)), weight=head, out=rig.output(1, 96))]
    (trace,) = capture(rig, step)
    for other in (*others, others[0]):
        rig.device.replay(trace)  # It may still be queued when the copy comes.
        rig.device.copy(other, head)
        rig.note(head, rig.contents(other))
        rig.replay(trace, step)


@pytest.mark.parametrize("rotated", [1, 0.25], ids=["whole", "partial"])
def test_a_replay_reads_rotary_tables_that_are_activations(rig, rotated):
    """With positions on several axes, the host gives each row its own angles."""
    size, rows = head_size_near(rig.capabilities, 64), rig.rows(5)
    cos, sin = (rig.buffer(np.zeros((rows, max(1, int(size * rotated) // 2))), name=name) for name in ("cos", "sin"))
    x, positions = rig.buffer(rig.normal(rows, 2 * size)), rig.indices(np.arange(rows), range(-1, rows), "positions")
    step = [kernels.Rope(x=x, positions=positions, cos=cos, sin=sin, head_size=size, out=rig.output(*x.shape))]
    (trace,) = capture(rig, step)
    for count in (rows, rows, 1):
        angles = rig.rng.uniform(0, 2 * np.pi, (count, cos.shape[1]))
        rig.write(cos, np.cos(angles))
        rig.write(sin, np.sin(angles))
        rig.replay(trace, step)


@pytest.mark.tree
def test_a_replay_reads_the_present_mask(rig):
    pool, batch, _ = stage(rig, "prefill_continued", after_write)
    mask = rig.buffer(np.ones((batch.rows, 32)), Purpose.INPUT, "int32", name="mask")
    step = [batch.attention(batch.activations(pool.random(len(batch.live_rows())), "queries"), mask=mask)]
    (trace,) = capture(rig, step)
    for _ in range(2):
        rig.write(mask, rig.rng.integers(0, 2, mask.shape))
        rig.replay(trace, step)


def test_scratch_crosses_a_kernel_that_splits_the_trace(rig):
    rig.claim.reopen(extensions=[AddsOnTheHost()])
    layer = Layer(rig)
    step = LayerStep(layer, [1], decode=True)
    (trace,) = capture(rig, step.kernels)
    for first in (2, layer.pool.block_size):
        advance(rig, step, trace, sequences(layer, [(first, 1)]))
