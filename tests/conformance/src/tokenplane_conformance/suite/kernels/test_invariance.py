"""A backend that declares `batch_invariant` gives a row the same bits in any company."""

import pytest

from tokenplane import kernels
from tokenplane_conformance.harness.pages import Batch, Pool, block_size_near, blocks_for, fitted
from tokenplane_conformance.harness.quantized import formats, random_weight
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_conformance.rules import needs

RULE = "under batch_invariant a row has the same bits whatever the other rows, the chunking and the block size"
KINDS = ["linear", "norm", "silu", *(pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("int8", "int4"))]


def run_natively(rig, kernel):
    needs(rig.device.supports(kernel), "the kernel falls back, and the fallback makes no such promise")
    rig.run(kernel)
    return rig.contents(kernel.out)


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_in_batches_of_any_size(rig, kind):
    needs(rig.capabilities.batch_invariant, "it does not declare batch_invariant")
    width, outputs = 773, 70
    if kind in ("int8", "int4"):
        format = formats(rig, int(kind[3:]))[0]
        weight = rig.weight(random_weight(rig, format, outputs, -(-width // format.group_size)))
        width = weight.shape[1]
    else:
        weight = rig.constant(rig.normal(width)) if kind == "norm" else rig.weight(rig.normal(outputs, width))
    row, results = rig.normal(width), []
    for rows in map(rig.rows, (1, 2, 5, 7, 16, 33, 70)):
        data, place = rig.normal(rows, width, scale=3), rig.rng.integers(rows)
        data[place] = row
        fields = {"x": rig.buffer(data), "out": rig.output(rows, width if kind in ("norm", "silu") else outputs)}
        if kind == "silu":
            kernel = kernels.Activation(function="silu", **fields)
        else:
            kernel = (
                kernels.RmsNorm(weight=weight, eps=1e-5, **fields)
                if kind == "norm"
                else kernels.Linear(weight=weight, **fields)
            )
        results.append(run_natively(rig, kernel)[place])
        Estimate.exactly(results[0]).check(results[-1], RULE, f"the row, among {rows},")


@pytest.mark.parametrize("window", [None, 50])
def test_attention_in_any_chunks_and_pages(rig, window):
    capabilities = rig.capabilities
    needs(capabilities.batch_invariant, "it does not declare batch_invariant")
    length, shape = 300, Pool(rig, 1)
    queries, keys, values = (shape.random(2 * length) for _ in range(3))
    known = {}
    for block, chunks in (
        (16, [(length - 70, 70)]),
        (16, [(length - 1, 1)]),
        (7, [(length - 40, 1), (length - 2, 1), (length - 33, 1)]),
        (64, [(length - 37, 37), (5, 9)]),
        (5, [(length - 66, 3), (length - 20, 17)]),
    ):
        block, decode = block_size_near(capabilities, block), all(rows == 1 for _, rows in chunks)
        chunks = fitted(capabilities, chunks, decode=decode)
        pool = Pool(rig, blocks_for(chunks, block), block_size=block)
        batch = Batch(pool, [rows for _, rows in chunks], decode=decode)
        batch.load([pool.span(first, rows, keys[: first + rows], values[: first + rows]) for first, rows in chunks])
        positions = rig.contents(batch.positions)[batch.live_rows()]
        out = run_natively(rig, batch.attention(batch.activations(queries[positions], "queries"), window=window))
        for position, found in zip(positions, out[batch.live_rows()], strict=True):
            Estimate.exactly(known.setdefault(position, found)).check(found, RULE, f"position {position} in {chunks}")
