"""Ops that write a paged KV cache."""

import numpy as np

from tests.plugins.ttnn.shadow.formats import TILE
from tests.plugins.ttnn.shadow.violation import require


def fill_cache(cache, tokens, table, *, batch_idx=0, batch_idx_tensor=None):
    """Whole tiles, with their padding rows. An entry of -1 is skipped."""
    size = block_size(cache)
    require(tokens.shape[2] % TILE == 0, "a fill copies whole tiles")
    require(tokens.shape[2] <= table.shape[1] * size, "a fill stays within its table")
    rows = [batch_idx] if batch_idx_tensor is None else batch_idx_tensor.reshape(-1)
    for row, sequence in zip(rows, tokens, strict=True):
        require(0 <= row < len(table), "a fill names a row of its table")
        for start in range(0, tokens.shape[2], size):
            if (block := table[row, start // size]) != -1:
                page = sequence[:, start : start + size]
                cache[checked_blocks(cache, block), :, : page.shape[1]] = page


def update_cache(cache, new, *, update_idxs_tensor, page_table):
    size = block_size(cache)
    for row, position in enumerate(update_idxs_tensor):
        if position != -1:
            require(0 <= position < page_table.shape[1] * size, "a position is within its table")
            cache[checked_blocks(cache, page_table[row, position // size]), :, position % size] = new[0, row]


def block_size(cache):
    require(cache.shape[2] % TILE == 0, "a block is whole tiles")
    return cache.shape[2]


def checked_blocks(cache, blocks):
    require(np.all((blocks >= 0) & (blocks < len(cache))), "a block id is within the cache")
    return blocks


IN_PLACE = {
    "experimental.paged_fill_cache": ((0,), fill_cache),
    "experimental.paged_update_cache": ((0,), update_cache),
}
