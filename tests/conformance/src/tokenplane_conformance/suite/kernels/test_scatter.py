"""`Scatter`: what it stores and skips, and what later kernels and the host then see."""

import math

import numpy as np
import pytest

from tokenplane import Purpose, kernels
from tokenplane_conformance.harness.layer import capture
from tokenplane_conformance.harness.pages import Batch, Pool, blocks_for, fitted
from tokenplane_conformance.harness.sampling import integers, sample

pytestmark = pytest.mark.sampling

BOUNDS = range(-1, 1000)
IN_ORDER = "a Scatter and the host's writes and copies take effect in the order of their calls"


def target(rig, *shape, bounds=BOUNDS):
    """A buffer of random values, between two neighbours that nothing may write."""
    values = bounds or range(-(2**31), 2**31)
    _, out, _ = (
        rig.buffer(rig.rng.integers(values.start, values.stop, shape), Purpose.INPUT, "int32", bounds=bounds, name=name)
        for name in ("the neighbour before out", "out", "the neighbour after out")
    )
    return out


def random_updates(rig, out, count, values=BOUNDS):
    """They include the last element and the first."""
    size = math.prod(out.shape)
    indices = list(dict.fromkeys([size - 1, 0, *rig.rng.permutation(size)[:count].tolist()]))[:count]
    return np.column_stack([indices, rig.rng.integers(values.start, values.stop, len(indices))])


def scatter(rig, out, updates, source=None):
    return kernels.Scatter(out=out, updates=integers(rig, updates, "updates"), source=source)


def drawn_tokens(rig, tokens):
    return rig.buffer(np.array(tokens)[: rig.rows(len(tokens))], dtype="int32", name="source")


@pytest.mark.parametrize(
    ("shape", "count"),
    [((1,), 1), ((37,), 5), ((300,), 300), ((1, 1), 1), ((5, 7), 9), ((33, 129), 1100)],
    ids=lambda value: "x".join(map(str, value)) if isinstance(value, tuple) else None,
)
def test_only_the_named_elements_change(rig, shape, count):
    out = target(rig, *shape)
    rig.run(scatter(rig, out, random_updates(rig, out, count)))


def test_a_buffer_with_no_bounds_takes_every_bit_of_any_value(rig):
    values = [-(2**31), 2**31 - 1, 2**24 + 1, -1]
    rig.run(scatter(rig, target(rig, 3, 5, bounds=None), list(enumerate(values, 4))))
    rig.run(scatter(rig, target(rig, 9, bounds=None), list(enumerate([3, 2, 1, 0], 2)), drawn_tokens(rig, values)))


@pytest.mark.parametrize("shape", [(35,), (5, 7)], ids=["one_axis", "two_axes"])
def test_an_index_outside_the_buffer_is_skipped_and_later_updates_are_not(rig, shape):
    indices = [-1, 3, 35, -1, 36, -2, 2**31 - 1, -(2**31), 2**16 + 5, 2**30 + 6, 20]
    rig.run(scatter(rig, target(rig, *shape), list(zip(indices, range(500, 600), strict=False))))
    rig.run(scatter(rig, target(rig, *shape), [(-1, 7)] * 3))


@pytest.mark.parametrize("lowest", [-1, 0, 5])
def test_a_value_outside_the_bounds_is_skipped(rig, lowest):
    values = [lowest - 1, lowest, 999, 1000, -(2**31), 2**31 - 1, 2**16 + 7]
    rig.run(scatter(rig, target(rig, 9, bounds=range(lowest, 1000)), list(enumerate(values))))


def test_the_bounds_apply_to_what_the_source_holds_and_not_to_its_index(rig):
    source = drawn_tokens(rig, [102, -1, 100, 103, 104, 2, 101])
    rig.run(scatter(rig, target(rig, 9, bounds=range(100, 104)), [*enumerate(range(7)), (8, 0)], source))


def test_an_index_outside_the_source_is_skipped(rig):
    _, source, _ = (drawn_tokens(rig, rig.rng.integers(0, 1000, 4)) for _ in range(3))
    indices = [-1, 4, 0, 5, 2**31 - 1, -(2**31), 2**30 + 1, 3]
    rig.run(scatter(rig, target(rig, 9), list(enumerate(indices)), source))


@pytest.mark.parametrize("rows", [slice(0, 6), slice(2, 4)], ids=["whole", "some_rows"])
def test_the_host_may_write_before_and_after(rig, rows):
    """A backend that keeps a copy of an input on the host must not bring back what a Scatter has replaced."""
    out = target(rig, 6, 8)
    kernel = scatter(rig, out, random_updates(rig, out, 24))
    expected = rig.contents(out).copy()
    same = rig.rng.integers(0, 1000, expected[rows].shape)
    for order in ("ws", "sw", "wsw", "swsw", "wss"):  # Nothing waits until the end of each.
        for action in order:
            if action == "w":
                expected[rows] = same
                rig.device.write(out, same, start=rows.start)
            else:
                updates = random_updates(rig, out, 24)
                expected.flat[updates[:, 0]] = updates[:, 1]
                rig.write(kernel.updates, updates)
                rig.device.launch(kernel)
        rig.note(out, expected)
        rig.verify_unchanged(IN_ORDER)


def test_a_write_to_another_input_keeps_what_was_stored(rig):
    before, out, after = (rig.indices(np.zeros(8), BOUNDS, name) for name in ("before", "out", "after"))
    copied = rig.indices(np.zeros(8), BOUNDS, "copied")
    kernel = scatter(rig, out, random_updates(rig, out, 5))
    expected = rig.expected(kernel)[out].value
    rig.device.launch(kernel)
    for other in (before, after):
        rig.write(other, rig.rng.integers(0, 1000, 8))
    rig.device.copy(out, copied)
    for buffer in (out, copied):
        rig.note(buffer, expected)
    rig.verify_unchanged(IN_ORDER)


def test_a_trace_reads_its_updates_anew(rig):
    out = target(rig, 5, 7)
    kernel = scatter(rig, out, [(-1, 0)] * 9, drawn_tokens(rig, [0] * 8))
    (trace,) = capture(rig, [kernel])
    for _ in range(3):
        rig.write(kernel.updates, random_updates(rig, out, 9, range(8)))
        rig.write(kernel.source, rig.rng.integers(0, 1000, kernel.source.shape))
        rig.replay(trace, [kernel])


def run_in_turn(rig, launched, reader, trace):
    """Launch some kernels, and with no wait run the kernel that reads what they stored."""
    for kernel in launched:
        rig.device.launch(kernel)
    if trace:
        rig.device.replay(trace)
    else:
        rig.device.launch(reader)
    rig.verify([*launched, reader])


@pytest.mark.essential
@pytest.mark.parametrize("reader", ["launched", "replayed"])
def test_drawn_tokens_feed_the_next_embedding(rig, reader):
    rows, vocabulary = rig.rows(8), 96
    table = rig.buffer(rig.normal(vocabulary, 64), Purpose.EMBEDDING, rig.capabilities.weight_dtypes[0])
    tokens = rig.indices(np.zeros(rows), range(vocabulary), "tokens")
    embedding = kernels.Embedding(table=table, ids=tokens, out=rig.output(rows, 64))
    draw = sample(rig, rig.normal(rows, vocabulary))
    feed = scatter(rig, tokens, [(-1, 0)] * rows, draw.out)
    (trace,) = capture(rig, [embedding]) if reader == "replayed" else [None]
    for _ in range(3):
        x = rig.normal(rows, vocabulary)
        x[3::8] = np.nan  # Its -1 is no token, so the host's stays.
        rig.write(draw.x, x)
        rig.write(tokens, rig.rng.integers(0, vocabulary, rows))
        rig.write(feed.updates, np.column_stack([np.arange(rows) - 1, rig.rng.permutation(rows)]))
        run_in_turn(rig, [draw, feed], embedding, trace)


@pytest.mark.parametrize("reader", ["launched", "replayed"])
@pytest.mark.parametrize("phase", [pytest.param("decode", marks=pytest.mark.essential), "prefill"])
def test_attention_reads_a_page_table_that_only_scatter_has_filled(rig, phase, reader):
    page, decode = rig.capabilities.default_block_size, phase == "decode"
    rows = 1 if decode else 5
    chunks = fitted(rig.capabilities, [(2 * page + 3, rows), (page, rows)], decode=decode)
    pool = Pool(rig, 2 * blocks_for(chunks, page))
    batch = Batch(pool, [rows for _, rows in chunks], decode=decode)
    batch.load([])
    table = batch.read.table
    batch.place(chunks)
    attention = batch.attention(batch.activations(pool.random(len(batch.live_rows())), "queries"))
    change = scatter(rig, table, [(-1, 0)] * blocks_for(chunks, page))
    batch.place([])
    (trace,) = capture(rig, [attention]) if reader == "replayed" else [None]
    batch.place(chunks)
    for _ in range(2):  # The second time, other sequences take over the same rows.
        spans = [pool.filled(first, rows, first + rows) for first, rows in chunks]
        updates = [
            (sequence * table.shape[1] + column, block)
            for sequence, span in enumerate(spans)
            for column, block in enumerate(span.blocks)
        ]
        rig.write(change.updates, updates)
        run_in_turn(rig, [change], attention, trace)
