"""Attention under a mask, by which a step holds a tree of guesses."""

import numpy as np
import pytest

from tokenplane import Purpose
from tokenplane_conformance.harness.scenes import after_write, stage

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
def test_a_mask_and_a_window_both_apply(rig, window):
    rig.run(masked(rig, "prefill_continued", "any_integers", 32, window)[0])


def test_a_decode_row_sees_itself_under_any_mask(rig):
    rig.run(masked(rig, "decode_page_edges", "zeros", 4)[0])
