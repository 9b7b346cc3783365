"""Attention over a paged KV cache or over windows: which positions each op reads, and with what arithmetic."""

import math

import numpy as np

from tests.plugins.ttnn.shadow.arithmetic import PASSES, Arithmetic
from tests.plugins.ttnn.shadow.flash import Flash
from tests.plugins.ttnn.shadow.formats import TILE
from tests.plugins.ttnn.shadow.ops.paged_cache import block_size, checked_blocks
from tests.plugins.ttnn.shadow.violation import require

DEFAULT = Arithmetic(PASSES["HiFi2"], float32_sums=False, approximates=True)
MAX_HALF_TILE_HEADS = 16
"""With no more query heads, decode works on half tiles, for which it has only the fast exponential."""


def decode_attention(
    queries,
    keys,
    values,
    *,
    page_table_tensor,
    cur_pos_tensor,
    scale,
    program_config,
    sliding_window_size=None,
    attention_sink=None,
    call=None,
):
    """A row at position -1 is skipped, and keeps whatever its memory held."""
    _, rows, heads, _ = queries.shape
    flash = Flash(program_config.k_chunk_size, scale, _cores_per_head(program_config, rows, keys.shape[1]))
    if call is not None:
        flash = flash._replace(
            arithmetic=Arithmetic.of(call, DEFAULT),
            has_fast_exp=program_config.exp_approx_mode is not False or heads <= MAX_HALF_TILE_HEADS,
            score_dtype="bfloat16",
            output_dtype="bfloat16",
        )
    sinks = None if attention_sink is None else attention_sink[:, 0]
    out = np.full(queries.shape, np.nan, np.float32)
    for row in np.flatnonzero(cur_pos_tensor != -1):
        pages = (keys, values, page_table_tensor[row])
        attended = _attend(flash, queries[0, row, :, None], cur_pos_tensor[row], pages, sliding_window_size, sinks)
        out[0, row] = attended[:, 0]
    return out


def chunked_attention(
    queries,
    keys,
    values,
    table,
    *,
    chunk_start_idx_tensor,
    scale,
    program_config,
    sliding_window_size=None,
    attention_sink=None,
    call=None,
):
    (start,), step, chunk = chunk_start_idx_tensor, program_config.q_chunk_size, program_config.k_chunk_size
    require(start >= 0 and start % step == start % chunk == 0, "a chunk starts at a multiple of both chunk sizes")
    flash = _prefill_flash(scale, program_config, call)
    # Only the kernel for bfloat16 sums skips the chunks before a window.
    reads_all = flash.arithmetic.float32_sums
    out = np.empty_like(queries)
    for sequence in range(len(queries)):
        for row in range(0, queries.shape[2], step):
            rows, pages = np.s_[sequence, :, row : row + step], (keys, values, table[sequence])
            out[rows] = _attend(
                flash, queries[rows], start + row, pages, sliding_window_size, attention_sink, reads_all
            )
    return out


def windowed_attention(queries, keys, values, *, cu_window_seqlens, is_causal, scale, program_config, call=None):
    """A chunk of queries reads every chunk of keys that one of its windows reaches into."""
    (batch, heads, rows, size), kv_heads, bounds = queries.shape, keys.shape[1], cu_window_seqlens
    require(batch == 1, "the shadow has windows for one batch")
    is_whole = bounds[0] == 0 and bounds[-1] == rows and (np.diff(bounds) >= 0).all()
    require(is_whole, "windows rise from 0 and hold every row")
    flash, step = _prefill_flash(scale, program_config, call), program_config.q_chunk_size
    places = np.arange(rows)
    windows = np.searchsorted(bounds, places, side="right") - 1
    out = np.empty_like(queries)
    for first in range(0, rows, step):
        own = slice(first, first + step)
        start, stop = bounds[windows[first]], first + step if is_causal else bounds[windows[own][-1] + 1]
        read = slice(start - start % flash.chunk, stop + -stop % flash.chunk)
        is_seen = windows[own, None] == windows[read]
        if is_causal:
            is_seen &= places[own, None] >= places[read]
        mask = np.tile(np.where(is_seen, np.float32(0), np.float32(-np.inf)), (heads // kv_heads, 1))
        grouped = queries[0, :, own].reshape(kv_heads, -1, size)
        attended = flash.attend(grouped, keys[0, :, read], values[0, :, read], mask, sinks=None)
        out[0, :, own] = attended.reshape(heads, step, size)
    return out


def _prefill_flash(scale, program_config, call):
    flash = Flash(program_config.k_chunk_size, scale, arithmetic=Arithmetic.of(call, DEFAULT))
    if call is None:
        return flash
    return flash._replace(
        has_fast_exp=program_config.exp_approx_mode is not False,
        score_dtype="float32" if flash.arithmetic.float32_sums else "bfloat16",
        output_dtype="bfloat16",
    )


def _cores_per_head(program_config, rows, kv_heads):
    grid = program_config.compute_with_storage_grid_size
    cores = min(grid.x * grid.y, program_config.max_cores_per_head_batch * rows * kv_heads)
    return max(1, cores // rows // kv_heads)


def _attend(flash, queries, first, pages, window, sinks, reads_all=False):
    """`queries` is [heads, rows, size], for the positions from `first` on. Whole chunks are read."""
    (heads, rows, _), (keys, values, blocks) = queries.shape, pages
    kv_heads, end = keys.shape[1], first + rows
    oldest = max(0, first + 1 - window) if window and not reads_all else 0
    start, stop = oldest - oldest % flash.chunk, end + -end % flash.chunk
    require(first >= 0 and stop <= len(blocks) * block_size(keys), "attention stays within its table")
    keys, values = _read(keys, blocks, start, stop), _read(values, blocks, start, stop)
    live = end + -end % TILE - start
    if live < flash.chunk and np.isfinite(keys[:, live:].sum() + values[:, live:].sum()):
        # For speed: the masked tiles of the only chunk add nothing.
        flash, keys, values, stop = flash._replace(chunk=live), keys[:, :live], values[:, :live], start + live
    age = np.arange(first, end)[:, None] - np.arange(start, stop)
    mask = np.where((age >= 0) & (age < (window or np.inf)), np.float32(0), np.float32(-np.inf))
    if sinks is not None:
        sinks = np.repeat(sinks, rows).reshape(kv_heads, -1, 1)
    grouped = queries.reshape(kv_heads, -1, queries.shape[2])
    return flash.attend(grouped, keys, values, np.tile(mask, (heads // kv_heads, 1)), sinks).reshape(queries.shape)


def _read(cache, blocks, start, stop):
    """Those positions, as [KV heads, positions, size]."""
    _, heads, size, width = cache.shape
    pages = cache.swapaxes(0, 1)[:, checked_blocks(cache, blocks[start // size : math.ceil(stop / size)])]
    return pages.reshape(heads, -1, width)[:, start % size :][:, : stop - start]


def check_decode(queries, keys, values, *, program_config, compute_kernel_config=None, device, **_):
    """The kernel works in blocks that fit its registers. It leaves out, or waits forever for, any that remain."""
    arithmetic = Arithmetic.asked(compute_kernel_config, DEFAULT)
    arithmetic.check(device, keys.dtype)
    require(program_config and program_config.k_chunk_size, "the shadow has only decode chunks of a stated size")
    registers = 4 if arithmetic.float32_sums else 8
    head_tiles = math.ceil(queries.shape[2] / TILE)
    for tiles in (queries.shape[3] // TILE, program_config.k_chunk_size // TILE):
        is_whole = tiles <= registers or tiles % registers == 0
        require(is_whole, f"decode attention computes a wide head or chunk in whole blocks of {registers} tiles")
        height = min(head_tiles, max(1, registers // tiles))
        require(head_tiles % height == 0, f"decode attention takes its query heads in whole blocks of {height} tiles")


def check_chunked(queries, keys, *_, compute_kernel_config=None, device, **__):
    Arithmetic.asked(compute_kernel_config, DEFAULT).check(device, keys.dtype)


def check_windowed(queries, keys, values, *, program_config, device, **options):
    check_chunked(queries, keys, device=device, **options)
    rows = queries.shape[2]
    is_whole = rows % program_config.q_chunk_size == rows % program_config.k_chunk_size == 0
    require(is_whole, "windowed attention takes whole chunks, since the padding of a tile may hold NaN")


RETURNING = {
    "transformer.scaled_dot_product_attention": windowed_attention,
    "transformer.chunked_scaled_dot_product_attention": chunked_attention,
    "transformer.paged_scaled_dot_product_attention_decode": decode_attention,
}
RULES = {
    "transformer.scaled_dot_product_attention": check_windowed,
    "transformer.chunked_scaled_dot_product_attention": check_chunked,
    "transformer.paged_scaled_dot_product_attention_decode": check_decode,
}
UNCHANGED = ("SDPAProgramConfig",)
