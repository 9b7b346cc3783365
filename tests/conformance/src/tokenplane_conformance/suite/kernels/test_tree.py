"""Attention under a mask, by which a step holds a tree of guesses, and the move of the accepted path."""

import numpy as np
import pytest

import tokenplane as tp
from tokenplane import Purpose, kernels
from tokenplane_conformance.harness.pages import Batch, Pool, block_size_near, blocks_for
from tokenplane_conformance.harness.scenes import after_write, stage
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_conformance.rules import needs

pytestmark = pytest.mark.tree


def ancestors(rig, rows, columns):
    """Each row sees the chain of a random parent."""
    mask = np.eye(rows, max(rows, columns), dtype=np.int32)
    for row in range(1, rows):
        mask[row] |= mask[rig.rng.integers(row)]
    return mask[:, :columns]


MASKS = {
    "tree": ancestors,
    "zeros": lambda rig, rows, columns: np.zeros((rows, columns)),  # A row always sees itself.
    "ones": lambda rig, rows, columns: np.ones((rows, columns)),  # It never sees a later one.
    "any_integers": lambda rig, rows, columns: rig.rng.choice([0, 0, 0, 1, -1, 2, 256, -(2**31)], (rows, columns)),
}


def masks(rig, batch, spans, kind, columns):
    mask = np.zeros((batch.rows, columns), np.int32)
    mask[batch.live_rows()] = np.concatenate([MASKS[kind](rig, span.rows, columns) for span in spans])
    return mask


def masked(rig, scene, kind, columns, window=None):
    pool, batch, spans = stage(rig, scene, after_write)
    mask = rig.buffer(masks(rig, batch, spans, kind, columns), Purpose.INPUT, "int32", name="mask")
    queries = batch.activations(rig.normal(len(batch.live_rows()), 2 * pool.kv_heads * pool.head_size), "queries")
    return batch.attention(queries, mask=mask, window=window), batch, spans


@pytest.mark.essential
@pytest.mark.parametrize("scene", ["prefill_continued", "prefill_with_decode"])
def test_a_row_sees_its_ancestors(rig, scene):
    rig.run(masked(rig, scene, "tree", 64)[0])


@pytest.mark.parametrize("columns", [1, 5, 40, 90])
@pytest.mark.parametrize("kind", MASKS)
def test_masks_narrower_and_wider_than_the_step(rig, kind, columns):
    rig.run(masked(rig, "prefill_long" if columns == 90 else "prefill_continued", kind, columns)[0])


@pytest.mark.parametrize("window", [3, 20])
def test_a_window_counts_only_what_the_mask_leaves(rig, window):
    rig.run(masked(rig, "prefill_continued", "any_integers", 32, window)[0])


def test_a_decode_row_sees_itself_under_any_mask(rig):
    rig.run(masked(rig, "decode_page_edges", "zeros", 4)[0])


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("past", [3, 250, 300])
def test_a_node_has_the_bits_of_the_same_token_in_a_chain(rig, past, window):
    capabilities, nodes = rig.capabilities, 24
    needs(capabilities.batch_invariant and capabilities.mixed_steps, "it does not declare batch_invariant, mixed steps")
    mask = ancestors(rig, nodes, nodes)
    path = np.flatnonzero(mask[mask.sum(axis=1).argmax()])
    pool = Pool(rig, blocks_for([(past, nodes)] * 2, capabilities.default_block_size))
    queries, keys, values = pool.random(nodes), pool.random(past + nodes), pool.random(past + nodes)
    results = []
    for rows, tree in ((np.arange(nodes), mask), (path, None)):
        kept, batch = np.append(np.arange(past), past + rows), Batch(pool, [len(rows)], decode=False)
        batch.load([pool.span(past, len(rows), keys[kept], values[kept])])
        if tree is not None:
            tree = rig.buffer(np.pad(tree, ((0, batch.rows - nodes), (0, 0))), Purpose.INPUT, "int32")
        kernel = batch.attention(batch.activations(queries[rows], "queries"), mask=tree, window=window)
        needs(rig.device.supports(kernel), "the kernel falls back, and the fallback makes no such promise")
        rig.run(kernel)
        results.append(rig.contents(kernel.out)[: len(rows)])
    rule = "under batch_invariant a node of a tree has the bits that it has in a chain of its ancestors"
    Estimate.exactly(results[1]).check(results[0][path], rule, f"the path {path.tolist()}")


def move(rig, pool, sources, targets, spare=3):
    """The entries past the live ones name slots too, which must not move."""
    slots, count = range(pool.capacity), len(sources)
    sources, targets = (np.append(live, rig.rng.integers(pool.capacity, size=spare)) for live in (sources, targets))
    return kernels.KVMove(
        key_cache=pool.keys,
        value_cache=pool.values,
        sources=rig.indices(sources.astype(int), slots, "sources"),
        targets=rig.indices(targets.astype(int), slots, "targets"),
        live=rig.live(count, count + spare),
    )


def full_pool(rig, **shape):
    pool = Pool(rig, 6, **shape)
    pool.filled(0, pool.capacity, pool.capacity)
    return pool


@pytest.mark.essential
def test_an_accepted_path_closes_up_across_a_page_edge(rig):
    pool = full_pool(rig)
    size = pool.block_size
    slots = np.append(4 * size + np.arange(size), size + np.arange(size))[size - 2 :]
    path = [node for node in (1, 2, 4, 5, 9) if node < len(slots)]
    rig.run(move(rig, pool, slots[path], slots[: len(path)]))


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
@pytest.mark.parametrize(("block", "moves"), [(16, 0), (5, 1), (32, 150)])
def test_moves_take_effect_in_order(rig, block, moves, dtype):
    pool = full_pool(rig, block_size=block_size_near(rig.capabilities, block), kv_heads=3, dtype=dtype)
    rig.run(move(rig, pool, *rig.rng.integers(pool.capacity, size=(2, moves))))


def test_a_trace_moves_the_slots_that_its_buffers_name_now(rig):
    pool = full_pool(rig)
    kernel = move(rig, pool, [7], [2])
    rig.run(kernel)
    trace = rig.cleanup.enter_context(rig.device.capture([kernel]))
    rig.write(kernel.sources, [1, pool.capacity - 1, 9, 0])
    rig.write(kernel.targets, [0, 1, 3, 4])
    rig.write(kernel.live, [3])
    rig.replay(trace, [kernel])
