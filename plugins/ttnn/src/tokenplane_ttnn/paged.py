"""The KV write and attention, on ttnn's paged ops. Prefill and decode are different ops."""

from typing import Any

import numpy as np

from tokenplane import Buffer, InvalidInputError, PageTableUse, kernels
from tokenplane_ttnn import cores
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.limits import CHUNK_ALIGNMENT, DECODE_CHUNK, MAX_DECODE_CHUNK_ELEMENTS, TILE
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import VERBATIM, Form

_LIVE_ROWS = Form("bfloat16", True, lambda positions: (positions >= 0).reshape(1, 1, -1, 1))
_POSITION_OF_ROW = Form("int32", False, lambda positions, row: np.maximum(positions[row : row + 1], 0))
# ttnn multiplies a sink by the scale, as it does a score, and the contract does not.
_DECODE_SINKS = Form("bfloat16", True, lambda sinks, scale: sinks.astype(np.float32).reshape(-1, 1) / scale)
_PREFILL_SINKS = Form("bfloat16", True, lambda sinks, scale: sinks.astype(np.float32).reshape(1, -1, 1, 1) / scale)


def kv_write(chip: Chip, k: kernels.KVWrite) -> None:
    check_batch(chip, k.batch)
    if k.batch.use is PageTableUse.DECODE:
        _update(chip, k)
        return
    for new, cache in ((k.keys, k.key_cache), (k.values, k.value_cache)):
        _fill(chip, k.batch, cache.handle.tensor, new.handle.heads(cache.shape[3]))


def attention(chip: Chip, k: kernels.PagedAttention) -> None:
    check_batch(chip, k.batch)
    head_size = k.key_cache.shape[3]
    if k.batch.use is PageTableUse.DECODE:
        k.out.handle.store_row_heads(_decode(chip, k, k.queries.handle.row_heads(head_size)))
    else:
        k.out.handle.store(_prefill(chip, k, k.queries.handle.heads(head_size)))


def check_batch(chip: Chip, batch: kernels.PagedBatch) -> None:
    """Refuse contents that ttnn would turn into stray accesses or wrong numbers. Core has checked the ranges."""
    if not chip.capturing:  # A capture runs nothing, and each replay checks what the batch holds by then.
        chip.shared(("checked", batch), lambda: _check(batch))


def check_equal_shares(starts: Buffer, share: int) -> None:
    """Refuse a step unless each of its sequences has `share` rows, with its padding."""
    rows = starts.handle.array
    if (np.diff(rows) != share).any():
        raise InvalidInputError(f"{starts} is {rows.tolist()}, but ttnn gives each sequence {share} rows")


def _check(batch: kernels.PagedBatch) -> None:
    if batch.use is not PageTableUse.PREFILL_WRITE and batch.table.handle.array.min() < 0:
        raise InvalidInputError(f"{batch.table} holds -1, and ttnn reads its padding: fill it with fill_page_table")
    if batch.use is PageTableUse.DECODE:
        return
    share = _share(batch)
    check_equal_shares(batch.starts, share)
    for first in batch.positions.handle.array[::share].tolist():
        if first > 0 and first % CHUNK_ALIGNMENT:
            raise InvalidInputError(f"a chunk starts at {first}, but ttnn needs a multiple of {CHUNK_ALIGNMENT}")


def _update(chip: Chip, k: kernels.KVWrite) -> None:
    """The new rows stay bfloat16 whatever the cache is: the ops repack the tiles that they change."""
    rows, size = k.keys.shape[0], k.key_cache.shape[3]
    keys, values = k.keys.handle.row_heads(size), k.values.handle.row_heads(size)
    key_cache, value_cache = k.key_cache.handle.tensor, k.value_cache.handle.tensor
    places = {
        "update_idxs_tensor": k.batch.positions.handle.form(VERBATIM),
        "page_table": k.batch.table.handle.form(VERBATIM),
    }
    first_cores = cores.head_shards(chip, rows, size)
    if keys.is_sharded() and not cores.is_sharded_as(keys, first_cores):  # One op takes both, if on different cores.
        values = cores.sharded_as(values, first_cores)
        ttnn.experimental.paged_fused_update_cache(key_cache, keys, value_cache, values, **places)
        return
    for cache, new in ((key_cache, keys), (value_cache, values)):
        ttnn.experimental.paged_update_cache(cache, cores.sharded_as(new, first_cores), **places)


def _fill(chip: Chip, batch: kernels.PagedBatch, cache: Tensor, heads: Tensor) -> None:
    # The op copies whole tiles, so padding rows land in the last page, where a NaN would get past the mask.
    heads = ttnn.where(batch.positions.handle.form(_LIVE_ROWS), heads, 0.0, memory_config=chip.dram)
    if heads.dtype != cache.dtype:
        heads = ttnn.typecast(heads, cache.dtype)
    table = batch.table.handle.form(VERBATIM)
    for sequence in range(batch.table.shape[0]):
        ttnn.experimental.paged_fill_cache(cache, _rows_of(batch, sequence, heads), table, batch_idx=sequence)


def _decode(chip: Chip, k: kernels.PagedAttention, queries: Tensor) -> Tensor:
    _, rows, heads, size = queries.shape
    if queries.is_sharded():  # The op looks for row i on the i-th core of its own grid, wherever the shards are.
        queries, grid = cores.sharded_as(queries, cores.head_shards(chip, rows, size)), cores.square_grid(chip)
    else:
        queries, grid = ttnn.to_memory_config(queries, chip.dram), chip.grid
    return ttnn.transformer.paged_scaled_dot_product_attention_decode(
        queries,
        k.key_cache.handle.tensor,
        k.value_cache.handle.tensor,
        page_table_tensor=k.batch.table.handle.form(VERBATIM),
        cur_pos_tensor=k.batch.positions.handle.form(VERBATIM),
        compute_kernel_config=_decode_sums(chip, heads, size),
        **_settings(chip, k, grid, _decode_chunk(size)),
    )


def _decode_sums(chip: Chip, heads: int, head_size: int) -> Any:
    """Float32 sums cut the error by half or more, and leave the op four tiles of registers.

    It would then leave out the columns past a head's last whole block of four, and may hang on over a tile of heads.
    """
    block = 4 * TILE
    is_whole = head_size <= block or head_size % block == 0
    return chip.float32_sums if is_whole and heads <= TILE else chip.bfloat16_sums


def _decode_chunk(head_size: int) -> int:
    chunk = DECODE_CHUNK
    while chunk * head_size > MAX_DECODE_CHUNK_ELEMENTS and chunk > TILE:
        chunk //= 2
    return chunk


def _prefill(chip: Chip, k: kernels.PagedAttention, queries: Tensor) -> Tensor:
    parts = [
        ttnn.transformer.chunked_scaled_dot_product_attention(
            _rows_of(k.batch, sequence, queries),
            k.key_cache.handle.tensor,
            k.value_cache.handle.tensor,
            _table_of(chip, k.batch, sequence),
            # As a tensor, since a trace would freeze a number.
            chunk_start_idx_tensor=k.batch.positions.handle.form(_POSITION_OF_ROW, sequence * _share(k.batch)),
            # With float32 sums the op also reads the blocks behind a window. The engine lists the sequence's own there.
            compute_kernel_config=chip.float32_sums,
            **_settings(chip, k, chip.grid, chunk=k.key_cache.shape[2]),
        )
        for sequence in range(k.batch.table.shape[0])
    ]
    return parts[0] if len(parts) == 1 else ttnn.concat(parts, dim=2)


def _settings(chip: Chip, k: kernels.PagedAttention, grid: Any, chunk: int) -> dict[str, Any]:
    reach = k.batch.table.shape[1] * k.key_cache.shape[2]
    return {
        "scale": float(np.float32(k.scale)),  # The chunked op refuses a number that float32 does not hold.
        "sliding_window_size": k.window if k.window and k.window < reach else None,
        "attention_sink": _sinks(chip, k),
        "program_config": ttnn.SDPAProgramConfig(
            compute_with_storage_grid_size=grid, q_chunk_size=chunk, k_chunk_size=chunk, exp_approx_mode=False
        ),
        "memory_config": chip.dram,
    }


def _sinks(chip: Chip, k: kernels.PagedAttention) -> Tensor | None:
    if k.sinks is None:
        return None
    form = _DECODE_SINKS if k.batch.use is PageTableUse.DECODE else _PREFILL_SINKS
    return ttnn.to_memory_config(k.sinks.handle.form(form, k.scale), chip.dram)


def _share(batch: kernels.PagedBatch) -> int:
    return batch.positions.shape[0] // batch.table.shape[0]


def _rows_of(batch: kernels.PagedBatch, sequence: int, heads: Tensor) -> Tensor:
    (_, count, rows, size), share = heads.shape, _share(batch)
    if share == rows:
        return heads
    return ttnn.slice(heads, [0, 0, sequence * share, 0], [1, count, (sequence + 1) * share, size])


def _table_of(chip: Chip, batch: kernels.PagedBatch, sequence: int) -> Tensor:
    table, (sequences, width) = batch.table.handle.form(VERBATIM), batch.table.shape
    if sequences == 1:
        return table
    return chip.shared(
        ("table", batch.table, sequence),
        lambda: ttnn.slice(table, [sequence, 0], [sequence + 1, width], memory_config=chip.dram),
    )
