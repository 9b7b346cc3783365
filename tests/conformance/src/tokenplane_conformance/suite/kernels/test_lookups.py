import numpy as np
import pytest

import tokenplane as tp
from tokenplane import Purpose, kernels
from tokenplane_conformance.rules import needs

SHAPES = [(1, 1, 1), (5, 37, 19), (33, 130, 65), (4, 70_000, 2)]


def picks(rig, rows, size):
    """The last and the first entry, a repeat, and random ones."""
    chosen = [size - 1, 0, size - 1, *rig.rng.integers(0, size, rows)]
    return rig.indices(chosen[: rig.rows(rows)], range(size))


def embedding(rig, rows, size, width, dtype, purpose=Purpose.EMBEDDING):
    table, ids = rig.buffer(rig.normal(size, width), purpose, dtype), picks(rig, rows, size)
    return kernels.Embedding(table=table, ids=ids, out=rig.output(*ids.shape, width))


@pytest.mark.essential
def test_embedding_at_a_real_width(rig):
    rig.run(embedding(rig, 32, 512, 576, rig.capabilities.weight_dtypes[0]))


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
@pytest.mark.parametrize(("rows", "size", "width"), SHAPES)
def test_embedding_in_awkward_shapes(rig, rows, size, width, dtype):
    rig.run(embedding(rig, rows, size, width, dtype))


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
def test_one_tied_buffer_serves_embedding_and_linear(rig, dtype):
    needs(rig.capabilities.tied_embeddings, "it declares tied_embeddings=False")
    lookup = embedding(rig, 7, 83, 70, dtype, Purpose.WEIGHT)
    rig.run(lookup, kernels.Linear(x=lookup.out, weight=lookup.table, out=rig.output(lookup.out.shape[0], 83)))


@pytest.mark.parametrize(
    ("rows", "size", "width"), [pytest.param(4, 32, 576, marks=pytest.mark.essential), *SHAPES[:3], (40, 3, 8)]
)
def test_gather(rig, rows, size, width):
    size = rig.rows(size)
    x, indices = rig.normal(size, width), picks(rig, rows, size)
    x[np.setdiff1d(range(size), rig.contents(indices))] = np.nan
    rig.run(kernels.Gather(x=rig.buffer(x), indices=indices, out=rig.output(*indices.shape, width)))


def test_gather_spreads_a_constant_over_rows(rig):
    rows = rig.rows(3)
    zeros = rig.indices([0] * rows, range(1))
    rig.run(kernels.Gather(x=rig.constant(rig.normal(1, 96)), indices=zeros, out=rig.output(rows, 96)))
