"""Tokens are chosen from whole rows of logits, and every chip must then have the same ones."""

import numpy as np
import pytest

from tokenplane import Purpose, kernels
from tokenplane_conformance.harness.sampling import log_probabilities, sample
from tokenplane_conformance.harness.shards import COLUMNS, each_axis

pytestmark = pytest.mark.tensor_parallel


@each_axis("x")
def test_the_largest_value_may_be_on_any_chip(rig, x_axis):
    """In the first row, the first chip and the last one tie."""
    rows, width = rig.rows(2 * rig.chips), rig.chips * 96
    logits = rig.normal(rows, width)
    logits[np.arange(rows), (np.arange(rows) * 96 + 5) % width] = 8
    logits[0, -1] = 8
    best = rig.output(rows, dtype="int32", name="best")
    rig.run(kernels.Argmax(x=rig.buffer(logits, name="logits", shard_axis=x_axis), out=best))


@each_axis("x")
def test_a_drawn_token_reaches_the_lookup_on_every_chip(rig, x_axis):
    """Each chip looks up its own copy of the tokens, in its own columns of the table."""
    rows, vocabulary = rig.rows(8), rig.chips * 96
    draw = sample(rig, rig.buffer(rig.normal(rows, vocabulary), name="logits", shard_axis=x_axis))
    rig.run(draw)
    tokens = rig.indices(np.zeros(rows), range(vocabulary), "tokens")
    updates = rig.buffer(np.column_stack([np.arange(rows)] * 2), Purpose.INPUT, "int32", name="updates")
    rig.run(kernels.Scatter(out=tokens, updates=updates, source=draw.out))
    data, dtype = rig.normal(vocabulary, rig.chips * 32), rig.capabilities.weight_dtypes[0]
    table = rig.buffer(data, Purpose.EMBEDDING, dtype, shard_axis=COLUMNS)
    rig.run(kernels.Embedding(table=table, ids=tokens, out=rig.output(rows, table.shape[1])))


def test_log_probabilities_are_of_the_whole_row(rig):
    logits = rig.buffer(rig.normal(rig.rows(4), rig.chips * 96), name="logits", shard_axis=COLUMNS)
    rig.run(log_probabilities(rig, logits, 5))
