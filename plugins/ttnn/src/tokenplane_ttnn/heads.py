"""Moves between rows, [1, 1, rows, width], heads, [1, heads, rows, size], and row heads, [1, rows, heads, size]."""

from tokenplane_ttnn import cores
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.limits import MAX_MERGED_WIDTH, SHARDED_HEAD_SIZES, TILE
from tokenplane_ttnn.sdk import Tensor, ttnn


def split_heads(chip: Chip, tensor: Tensor, size: int) -> Tensor:
    _, _, rows, width = tensor.shape
    count = width // size
    if count == 1:
        return tensor
    if size % TILE:  # The op below moves whole tiles.
        by_row = ttnn.reshape(tensor, (1, rows, count, size), memory_config=chip.dram)
        return ttnn.transpose(by_row, 1, 2)
    return ttnn.experimental.nlp_create_qkv_heads(
        tensor, num_heads=count, num_kv_heads=0, transpose_k_heads=False, memory_config=chip.dram
    )[0]


def merge_heads(chip: Chip, tensor: Tensor) -> Tensor:
    _, heads, rows, size = tensor.shape
    if heads == 1:
        return tensor
    if size % TILE:  # The op below moves whole tiles.
        by_row = ttnn.transpose(tensor, 1, 2, memory_config=chip.dram)
        return ttnn.reshape(by_row, (1, 1, rows, heads * size))
    if heads * size <= MAX_MERGED_WIDTH:
        return ttnn.experimental.nlp_concat_heads(tensor, memory_config=chip.dram)
    # Too wide for one op: merge groups of heads, and put the groups side by side.
    group = max(1, MAX_MERGED_WIDTH // size)
    parts = []
    for first in range(0, heads, group):
        stop = min(first + group, heads)
        part = ttnn.slice(tensor, [0, first, 0, 0], [1, stop, rows, size], memory_config=chip.dram)
        parts.append(merge_heads(chip, part))
    return ttnn.concat(parts, dim=3, memory_config=chip.dram)


def swap_heads_and_rows(chip: Chip, tensor: Tensor) -> Tensor:
    # Decode attention takes unsharded queries from DRAM only, and a transpose of two axes of 1 moves nothing.
    return ttnn.to_memory_config(ttnn.transpose(tensor, 1, 2, memory_config=chip.dram), chip.dram)


def can_merge_row_heads(chip: Chip, tensor: Tensor) -> bool:
    _, rows, heads, size = tensor.shape
    return heads <= TILE and size in SHARDED_HEAD_SIZES and cores.row_rectangle(chip, rows) is not None


def merge_row_heads(chip: Chip, tensor: Tensor) -> Tensor:
    """Rows that are width-sharded, with a core for each head."""
    _, rows, heads, size = tensor.shape
    sharded = cores.sharded_as(tensor, cores.head_shards(chip, rows, size))
    merged = ttnn.experimental.nlp_concat_heads_decode(sharded, num_heads=heads)
    # The result has a whole tile of rows. This view calls the rest padding.
    return ttnn.reshape(merged, ttnn.Shape((1, 1, rows, heads * size)), merged.padded_shape)
