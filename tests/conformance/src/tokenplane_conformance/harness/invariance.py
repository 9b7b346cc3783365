"""What the tests of `batch_invariant` share."""

from typing import Any

from tokenplane import Array, kernels
from tokenplane_conformance.harness.pages import Batch, Pool, block_size_near, blocks_for, fitted
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_conformance.rules import needs

_RULE = "under batch_invariant a row has the same bits whatever the other rows, the chunking and the block size"


def run_natively(rig: Rig, kernel: kernels.RowKernel | kernels.PagedAttention | kernels.PackedAttention) -> Array:
    needs(rig.device.supports(kernel), "the kernel falls back, and the fallback makes no such promise")
    rig.run(kernel)
    return rig.contents(kernel.out)


def expect_same_bits(expected: Array, found: Array, what: str) -> None:
    Estimate.exactly(expected).check(found, _RULE, what)


def attend_in_any_chunks(rig: Rig, kv_dtype: str | None = None, **options: Any) -> None:
    """Attend from the same positions in several steps. `options` go to the kernel, which has two heads."""
    capabilities = rig.capabilities
    needs(capabilities.batch_invariant, "it does not declare batch_invariant")
    length, shape = 300, Pool(rig, 1)
    queries, keys, values = (shape.random(2 * length) for _ in range(3))
    known: dict[int, Array] = {}
    for block, chunks in (
        (16, [(length - 70, 70)]),
        (16, [(length - 1, 1)]),
        (7, [(length - 40, 1), (length - 2, 1), (length - 33, 1)]),
        (64, [(length - 37, 37), (5, 9)]),
        (5, [(length - 66, 3), (length - 20, 17)]),
    ):
        block, decode = block_size_near(capabilities, block), all(rows == 1 for _, rows in chunks)
        chunks = fitted(capabilities, chunks, decode=decode)
        pool = Pool(rig, blocks_for(chunks, block), block_size=block, dtype=kv_dtype)
        batch = Batch(pool, [rows for _, rows in chunks], decode=decode)
        batch.load([pool.span(first, rows, keys[: first + rows], values[: first + rows]) for first, rows in chunks])
        positions = rig.contents(batch.positions)[batch.live_rows()]
        out = run_natively(rig, batch.attention(batch.activations(queries[positions], "queries"), **options))
        for position, found in zip(positions, out[batch.live_rows()], strict=True):
            expect_same_bits(known.setdefault(position, found), found, f"position {position} in {chunks}")
