"""Offsets past 2^32 that the envelope does not reach: its sizes are large one at a time, and its grids run whole.

Only the last rows of a huge buffer are written here, and the emulator runs only a grid's last block, which takes them.
An offset that wraps would read poison, or leave poison in the output.
"""

import numpy as np
import pytest

import tokenplane as tp
from tokenplane import Purpose, kernels
from tokenplane_conformance.harness.quantized import random_weight
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_cuda.general_layout import GeneralQuantized
from tokenplane_cuda.layouts import Quantized
from tokenplane_cuda.planning import experts
from tokenplane_cuda.planning.arguments import LONGEST_AXIS

ROWS, VOCABULARY = 2**14 + 1, 2**18 + 256
TAIL = 8
"""The last outputs of a row, which the last block of every kernel holds."""
GENERAL = pytest.param(6, id="general", marks=pytest.mark.slow)
GENERAL_FORMAT = tp.QuantFormat(bits=6, group_size=16, scale_dtype="float32", supergroup_size=32, offsets=True)
each_generation = pytest.mark.parametrize("capability", [80, 90])


def empty(rig, *shape, dtype="bfloat16", **spec):
    return rig.allocate(tp.BufferSpec(shape=shape, dtype=dtype, **spec))


def ending_in(rig, last_rows, rows, **spec):
    """A buffer of `rows` rows that ends in `last_rows`, and those as it stores them."""
    buffer = empty(rig, rows, last_rows.shape[1], **spec)
    start = rows - len(last_rows)
    rig.device.write(buffer, last_rows, start=start)
    return buffer, rig.device.read(buffer, start=start).astype(np.float64)


def huge_weight(rig, bits, purpose=Purpose.WEIGHT, written=TAIL):
    """A vocabulary of rows, whose last `written` start past 2^32 elements and bytes; and the values of those."""
    if bits == GENERAL_FORMAT.bits:
        return huge_general_weight(rig, purpose, written)
    inputs = 2**15 if bits == 4 else 2**14
    if bits == 16:
        return ending_in(rig, rig.normal(written, inputs), VOCABULARY, purpose=purpose)
    tail = random_weight(rig, tp.QuantFormat(bits=bits, group_size=32), written, inputs // 32)
    buffer = empty(rig, VOCABULARY, inputs, purpose=purpose, quantization=tail.format)
    # `write` takes a quantised buffer only whole. So the ends of its integers and of its scales are uploaded by hand.
    backend, whole, own = rig.device.backend, buffer.handle.layout, Quantized(tail.shape, tail.format)
    integers, scales = np.split(own.pack(tail), [own.scales_offset])
    with backend.context:
        for data, end in ((integers, whole.scales_offset), (scales, whole.nbytes)):
            backend._session.streams.upload(buffer.handle.address + end - len(data), data)
    return buffer, Estimate.exactly(tail).value.astype(np.float64)


def huge_general_weight(rig, purpose, written):
    """Both planes and the blocks each take over 2^32 bytes."""
    tail = random_weight(rig, GENERAL_FORMAT, written, 2**16 // GENERAL_FORMAT.block_size)
    buffer = empty(rig, VOCABULARY, tail.shape[1], purpose=purpose, quantization=tail.format)
    backend, whole, own = rig.device.backend, buffer.handle.layout, GeneralQuantized(tail.shape, tail.format)
    packed, ends = own.pack(tail), np.add(whole.offsets, whole.sizes).tolist()
    with backend.context:
        for start, size, end in zip(own.offsets, own.sizes, ends, strict=True):
            backend._session.streams.upload(buffer.handle.address + end - size, packed[start : start + size])
    return buffer, Estimate.exactly(tail).value.astype(np.float64)


def last_row_after(rig, kernel, out):
    rig.device.launch(kernel)
    return rig.device.read(out, start=out.shape[0] - 1)[0].astype(np.float64)


def assert_tail_is(found, expected):
    """Within the rounding of a bfloat16 result, and of a quantised weight to bfloat16."""
    expected = expected[-TAIL:]
    np.testing.assert_allclose(found[-TAIL:], expected, rtol=0, atol=2**-6 * np.abs(expected).max(), equal_nan=False)


@each_generation
@pytest.mark.parametrize("bits", [16, 8, 4, GENERAL])
@pytest.mark.parametrize("rows", [1, 17])
def test_both_products_read_the_end_of_a_huge_weight(open_rig, capability, bits, rows):
    rig = open_rig(capability=capability, last_blocks=1)
    weight, last_weights = huge_weight(rig, bits)
    x, inputs = ending_in(rig, rig.normal(rows, weight.shape[1]), rows)
    kernel = kernels.Linear(x=x, weight=weight, out=empty(rig, rows, VOCABULARY))
    assert_tail_is(last_row_after(rig, kernel, kernel.out), last_weights @ inputs[-1])


@pytest.mark.slow
@pytest.mark.parametrize("bits", [16, 8, 4, GENERAL])
@pytest.mark.parametrize("tile", [16, 32])
def test_both_grouped_products_read_the_last_of_many_experts(open_rig, monkeypatch, bits, tile):
    """Whole grids run here, since one expert is small. Its `down` copies the hidden values into the output."""
    monkeypatch.setattr(experts, "_tile_rows", lambda *_: tile)
    rig, count = open_rig(), 1025
    inner = VOCABULARY // count
    up, last_weights = huge_weight(rig, bits, written=inner)
    width = up.shape[1]
    down, _ = ending_in(rig, np.eye(inner)[np.arange(width) % inner], count * width, purpose=Purpose.WEIGHT)
    x, (inputs,) = ending_in(rig, rig.normal(1, width), 1)
    routing = kernels.Routing(logits=rig.buffer([[0] * (count - 1) + [1]]), top_k=1)
    kernel = kernels.Experts(x=x, routing=routing, up=up, down=down, function="relu", out=empty(rig, 1, width))
    assert_tail_is(last_row_after(rig, kernel, kernel.out), np.maximum(last_weights @ inputs, 0))


@pytest.mark.parametrize("rows", [1, 17])
def test_both_grouped_products_read_the_last_of_many_heads(open_rig, rows):
    rig, heads = open_rig(last_blocks=1), 1025
    weight, last_weights = huge_weight(rig, 16)
    x, (inputs,) = ending_in(rig, np.resize(rig.normal(10_007), (1, heads * weight.shape[1])), rows)
    kernel = kernels.HeadLinear(x=x, weight=weight, out=empty(rig, rows, VOCABULARY))
    assert_tail_is(last_row_after(rig, kernel, kernel.out), last_weights @ inputs[-weight.shape[1] :])


@pytest.mark.parametrize("bits", [8, 4, GENERAL])
def test_a_lookup_reads_the_end_of_a_huge_quantised_table(open_rig, bits):
    rig = open_rig(last_blocks=1)
    table, last_rows = huge_weight(rig, bits, Purpose.EMBEDDING)
    ids = rig.indices([VOCABULARY - 1], range(VOCABULARY))
    kernel = kernels.Embedding(table=table, ids=ids, out=empty(rig, 1, table.shape[1]))
    assert_tail_is(last_row_after(rig, kernel, kernel.out), last_rows[-1])


@pytest.mark.parametrize(("capability", "wgmma"), [(80, False), (90, False), (90, True)])
def test_the_product_writes_the_logits_of_a_long_prefill(open_rig, capability, wgmma):
    # A wgmma block takes one tile if the card has a multiprocessor for each. Its self-check needs a few whole grids.
    figures = {"multiprocessors": 300_000, "last_blocks": 64} if wgmma else {"last_blocks": 1}
    rig = open_rig({"wgmma": wgmma}, capability=capability, **figures)
    x, inputs = ending_in(rig, rig.normal(1, 64), ROWS)
    weight, last_weights = ending_in(rig, rig.normal(TAIL, 64), VOCABULARY, purpose=Purpose.WEIGHT)
    kernel = kernels.Linear(x=x, weight=weight, out=empty(rig, ROWS, VOCABULARY))
    assert_tail_is(last_row_after(rig, kernel, kernel.out), last_weights @ inputs[-1])


def test_the_row_kernels_reach_the_last_row_of_a_long_and_wide_step(open_rig):
    rig = open_rig(last_blocks=1)
    x, (row,) = ending_in(rig, rig.normal(1, VOCABULARY), ROWS)
    out, threes = empty(rig, ROWS, VOCABULARY), rig.constant(np.full(VOCABULARY, 3))
    indices = rig.indices(np.arange(ROWS), range(ROWS))
    assert_tail_is(last_row_after(rig, kernels.Gather(x=x, indices=indices, out=out), out), row)
    assert_tail_is(last_row_after(rig, kernels.Add(x=x, y=x, out=out), out), 2 * row)
    norm = kernels.RmsNorm(x=x, weight=threes, eps=1e-9, out=out)
    assert_tail_is(last_row_after(rig, norm, out), 3 * row / np.sqrt(np.mean(row**2)))


def test_selection_reaches_the_last_row_of_a_long_prefills_logits(open_rig):
    rig = open_rig(last_blocks=1)
    logits, best = rig.normal(1, VOCABULARY), [VOCABULARY - 1, 5]
    logits[0, best] = 12, 11
    x, _ = ending_in(rig, logits, ROWS)
    argmax = kernels.Argmax(x=x, out=empty(rig, ROWS, dtype="int32"))
    assert last_row_after(rig, argmax, argmax.out) == best[0]
    top_k = kernels.TopK(
        x=x,
        temperatures=rig.buffer(np.ones(ROWS), Purpose.INPUT, "float32"),
        out=empty(rig, ROWS, 2, dtype="int32"),
        probabilities=empty(rig, ROWS, 2, dtype="float32"),
    )
    assert last_row_after(rig, top_k, top_k.out).tolist() == best


@pytest.mark.parametrize(("width", "is_taken"), [(LONGEST_AXIS, True), (2**31 - 8, False)])
def test_a_row_so_wide_that_a_loop_would_wrap_is_declined(open_rig, width, is_taken):
    rig = open_rig()
    kernel = kernels.Argmax(x=empty(rig, 1, width), out=empty(rig, 1, dtype="int32"))
    assert rig.device.supports(kernel) == is_taken
