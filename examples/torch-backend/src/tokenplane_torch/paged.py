"""The kernels over pages. Their work depends on the lengths in their inputs, so a graph holds them as operators."""

import torch
from torch import Tensor

from tokenplane.kernels import PagedBatch


@torch.library.custom_op("tokenplane_torch::write", mutates_args=["cache"])
def write(cache: Tensor, rows: Tensor, positions: Tensor, starts: Tensor, table: Tensor, relative: bool) -> None:
    """With `relative`, a table's columns count from the block of the sequence's first row."""
    _, kv_heads, block_size, head_size = cache.shape
    for sequence, live, first in PagedBatch.spans(positions.numpy(), starts.numpy()):
        at = positions[live]
        blocks = table[sequence, at // block_size - (first // block_size if relative else 0)]
        cache[blocks, :, at % block_size] = rows[live].view(-1, kv_heads, head_size).to(cache.dtype)


@torch.library.custom_op("tokenplane_torch::attend", mutates_args=[])
def attend(
    queries: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    positions: Tensor,
    starts: Tensor,
    table: Tensor,
    mask: Tensor | None,
    scale: float,
    window: int | None,
) -> Tensor:
    _, _, block_size, head_size = key_cache.shape
    out = torch.zeros_like(queries)
    for sequence, live, first in PagedBatch.spans(positions.numpy(), starts.numpy()):
        count = live.stop - live.start
        seen = torch.arange(max(0, first + 1 - window) if window else 0, first + count)
        # Only filled slots are gathered: the others may hold NaN, which a mask would not hide.
        slots = (table[sequence, seen // block_size], slice(None), seen % block_size)
        age = positions[live, None] - seen
        visible = (age >= 0) & (age < (window or first + count))
        if mask is not None:
            shown = mask[live, :count] != 0
            visible[:, -count:][:, : shown.shape[1]] &= shown | torch.eye(count, shown.shape[1], dtype=torch.bool)
        heads = (queries[live].view(count, -1, head_size), key_cache[slots], value_cache[slots])
        q, k, v = (part.float().transpose(0, 1).unsqueeze(0) for part in heads)
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
        out[live] = attended[0].transpose(0, 1).flatten(1)
    return out


attend.register_fake(lambda queries, *_: torch.empty_like(queries))
