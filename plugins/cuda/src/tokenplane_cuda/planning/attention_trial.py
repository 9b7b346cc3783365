"""The step on which the attention kernel with wgmma is checked against the one with mma.sync."""

import numpy as np

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.layouts import ceil_div
from tokenplane_cuda.planning.attention_tilings import BOX_SLOTS, WgmmaTiling
from tokenplane_cuda.self_check import TrialBuffers

_GROUP = 2
_CHUNK_ROWS = 37  # Its queries need both warpgroups.
_MASK_COLUMNS = 8


def trial_step(tiling: WgmmaTiling, dtype: str, buffers: TrialBuffers) -> kernels.PagedAttention:
    """A chunk of a prefill that goes round the ring of stages, and a decoding row that is split.

    Both start and end inside a block, and every slot outside them is NaN.
    """
    window = max(tiling.stages + 1, 4) * tiling.keys - 9
    chunks = [(window + 20, _CHUNK_ROWS), (window + 5, 1)]  # The first position, and the rows.
    columns = ceil_div(max(first + rows for first, rows in chunks), BOX_SLOTS)
    table = buffers.random.permutation(len(chunks) * columns).reshape(len(chunks), columns)
    positions = np.concatenate([np.arange(first, first + rows) for first, rows in chunks])
    seen = [np.arange(first + 1 - window, first + rows) for first, rows in chunks]

    def cache() -> tp.Buffer:
        contents = np.full((table.size, 1, BOX_SLOTS, tiling.head), np.nan, np.float32)
        for blocks, own in zip(table, seen, strict=True):
            vectors = buffers.random.standard_normal((len(own), tiling.head))
            contents[blocks[own // BOX_SLOTS], 0, own % BOX_SLOTS] = vectors
        return buffers.filled(tp.BufferSpec(shape=contents.shape, dtype=dtype, purpose=tp.Purpose.PAGED_KV), contents)

    def indices(values: tp.Array) -> tp.Buffer:
        bounds = range(int(values.max()) + 1)
        spec = tp.BufferSpec(shape=values.shape, dtype="int32", purpose=tp.Purpose.INPUT, bounds=bounds)
        return buffers.filled(spec, values)

    rows_spec = tp.BufferSpec(shape=(len(positions), _GROUP * tiling.head), dtype=dtype)
    return kernels.PagedAttention(
        queries=buffers.normal(rows_spec),
        out=buffers.empty(rows_spec),
        key_cache=cache(),
        value_cache=cache(),
        batch=kernels.PagedBatch(
            positions=indices(positions),
            starts=indices(np.cumsum([0, *(rows for _, rows in chunks)])),
            table=indices(table),
            use=tp.PageTableUse.PREFILL_READ,
        ),
        scale=tiling.head**-0.5,
        window=window,
        mask=indices(buffers.random.integers(0, 2, (len(positions), _MASK_COLUMNS))),
        softcap=5.0,
        sinks=buffers.normal(tp.BufferSpec(shape=(_GROUP,), dtype="float32", purpose=tp.Purpose.CONSTANT)),
    )
