"""Attention over a paged KV cache."""

import numpy as np

from tests.plugins.ttnn.shadow.formats import TILE, rounded
from tests.plugins.ttnn.shadow.ops.paged_cache import block_size, checked_blocks
from tests.plugins.ttnn.shadow.violation import require


def decode_attention(
    queries,
    keys,
    values,
    *,
    page_table_tensor,
    cur_pos_tensor,
    scale,
    sliding_window_size,
    program_config,
    attention_sink=None,
):
    """A row at position -1 is skipped, and keeps whatever its memory held."""
    tiles = queries.shape[3] // TILE
    require(tiles <= 8 or tiles % 8 == 0, "decode attention computes a wide head in whole blocks of 8 tiles")
    settings = (scale, sliding_window_size, None if attention_sink is None else attention_sink[:, 0])
    out = np.full(queries.shape, np.nan, np.float32)
    for row in np.flatnonzero(cur_pos_tensor != -1):
        pages = (keys, values, page_table_tensor[row], program_config.k_chunk_size)
        out[0, row] = _attend(queries[0, row, :, None], cur_pos_tensor[row], *pages, *settings)[:, 0]
    return out


def chunked_attention(
    queries,
    keys,
    values,
    table,
    *,
    chunk_start_idx_tensor,
    scale,
    sliding_window_size,
    program_config,
    attention_sink=None,
):
    (start,), step, chunk = chunk_start_idx_tensor, program_config.q_chunk_size, program_config.k_chunk_size
    require(start >= 0 and start % step == start % chunk == 0, "a chunk starts at a multiple of both chunk sizes")
    out = np.empty_like(queries)
    for sequence in range(len(queries)):
        for row in range(0, queries.shape[2], step):
            rows, pages = np.s_[sequence, :, row : row + step], (keys, values, table[sequence], chunk)
            out[rows] = _attend(queries[rows], start + row, *pages, scale, sliding_window_size, attention_sink)
    return out


def _attend(queries, first, keys, values, blocks, chunk, scale, window, sinks):
    """Keys and values are read in whole chunks and masked by addition, so a NaN in any of them gets through."""
    (heads, rows, width), size = queries.shape, block_size(keys)
    oldest = max(0, first + 1 - window) if window else 0
    read = np.arange(oldest - oldest % chunk, first + rows + -(first + rows) % chunk)
    require(first >= 0 and read[-1] < len(blocks) * size, "attention stays within its table")
    slots = np.s_[checked_blocks(keys, blocks[read // size]), :, read % size]
    age = np.arange(first, first + rows)[:, None] - read
    mask = np.where((age >= 0) & (age < (window or np.inf)), 0, -np.inf).astype(np.float32)
    grouped = queries.reshape(keys.shape[1], -1, rows, width)
    scores = grouped @ keys[slots].transpose(1, 2, 0)[:, None] * np.float32(scale) + mask
    # A sink is scaled like a score. It adds to the denominator only.
    sink_scores = np.float32(-np.inf) if sinks is None else sinks.reshape(*scores.shape[:2], 1, 1) * np.float32(scale)
    largest = np.maximum(scores.max(axis=-1, keepdims=True), sink_scores)
    weights = np.exp(scores - largest)
    total = weights.sum(axis=-1, keepdims=True) + np.exp(sink_scores - largest)
    weighted = rounded(weights, "bfloat16") @ values[slots].transpose(1, 0, 2)[:, None]
    return (weighted / total).reshape(heads, rows, width)


RETURNING = {
    "transformer.chunked_scaled_dot_product_attention": chunked_attention,
    "transformer.paged_scaled_dot_product_attention_decode": decode_attention,
}
UNCHANGED = ("SDPAProgramConfig",)
