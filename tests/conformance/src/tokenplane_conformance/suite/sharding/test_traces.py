"""A replay repeats the transfers between chips, as it does the kernels."""

import pytest

from tokenplane import kernels
from tokenplane_conformance.harness.layer import AddsOnTheHost, Layer, LayerStep, capture
from tokenplane_conformance.harness.pages import Span, fitted
from tokenplane_conformance.harness.shards import COLUMNS, ROWS, expect_same_copies

pytestmark = pytest.mark.tensor_parallel

each_storage = pytest.mark.parametrize("scratch", [False, True], ids=["persistent", "scratch"])


class AddsShardsOnTheHost(AddsOnTheHost):
    contract_version = 2  # An extension of version 1 is shown no sharded buffer.


@pytest.mark.essential
@each_storage
def test_a_sharded_layer_decodes_across_the_edge_of_a_page(rig, scratch):
    layer = Layer(rig, 8, sharded=True)
    starts = [first for first, _ in fitted(rig.capabilities, [(layer.pool.block_size - 2, 1), (0, 1)], decode=True)]
    blocks = [layer.pool.filled(first, 3, first).blocks for first in starts]
    step = LayerStep(layer, [1] * len(starts), decode=True, scratch=scratch)
    (trace,) = capture(rig, step.kernels)
    for done in range(3):
        step.load([Span(own, first + done, 1) for own, first in zip(blocks, starts, strict=True)])
        rig.replay(trace, step.kernels)


@each_storage
def test_a_sharded_layer_prefills_other_starts_and_lengths(rig, scratch):
    capabilities = rig.capabilities
    page = capabilities.default_block_size
    layer = Layer(rig, 8 + capabilities.chunk_alignment // page, sharded=True)
    chunks = [fitted(capabilities, [chunk], decode=False)[0] for chunk in ((0, page + 4), (page, 3))]
    step = LayerStep(layer, [chunks[0][1]], decode=False, scratch=scratch)
    (trace,) = capture(rig, step.kernels)
    for first, rows in chunks:
        step.load([layer.pool.filled(first, rows, first)])
        rig.replay(trace, step.kernels)


@pytest.mark.parametrize("add", ["on_the_chips", "on_the_host"])
def test_each_replay_adds_to_every_chips_copy_once(rig, add):
    """An add on the host splits the trace in two, and reads and writes sharded buffers between the parts."""
    if add == "on_the_host":
        rig.claim.reopen(extensions=[AddsShardsOnTheHost()])
    rows, inner = rig.rows(4), rig.chips * 32
    total, offset = rig.buffer(rig.normal(rows, 64), name="total"), rig.buffer(rig.normal(rows, inner), name="offset")
    hidden, update = rig.output(rows, inner, name="hidden", shard_axis=COLUMNS), rig.output(rows, 64, name="update")
    up = rig.weight(rig.normal(inner, 64, scale=1 / 8), shard_axis=ROWS)
    down = rig.weight(rig.normal(64, inner, scale=inner**-0.5), shard_axis=COLUMNS)
    step = [
        kernels.Linear(x=total, weight=up, out=hidden),
        kernels.Add(x=hidden, y=offset, out=hidden),
        kernels.Linear(x=hidden, weight=down, out=update),
        kernels.Add(x=total, y=update, out=total),
    ]
    (trace,) = capture(rig, step)
    for _ in range(2):
        rig.replay(trace, step)
        rig.write(down, rig.normal(*down.shape, scale=inner**-0.5))
    expect_same_copies(rig, total)
