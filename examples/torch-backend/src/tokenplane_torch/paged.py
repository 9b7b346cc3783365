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
        visible = positions[live, None] >= seen
        if mask is not None:
            shown = mask[live, :count] != 0
            visible[:, -count:][:, : shown.shape[1]] &= shown | torch.eye(count, shown.shape[1], dtype=torch.bool)
        if window:
            visible &= visible.flip(1).cumsum(1).flip(1) <= window
        heads = (queries[live].view(count, -1, head_size), key_cache[slots], value_cache[slots])
        q, k, v = (part.float().transpose(0, 1).unsqueeze(0) for part in heads)
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
        out[live] = attended[0].transpose(0, 1).flatten(1)
    return out


attend.register_fake(lambda queries, *_: torch.empty_like(queries))


@torch.library.custom_op("tokenplane_torch::move", mutates_args=["cache"])
def move(cache: Tensor, sources: Tensor, targets: Tensor, live: Tensor) -> None:
    size = cache.shape[2]
    for source, target in zip(sources[: int(live)].tolist(), targets.tolist(), strict=False):
        cache[target // size, :, target % size] = cache[source // size, :, source % size]


@torch.library.custom_op("tokenplane_torch::adapt", mutates_args=[])
def adapt(
    x: Tensor, base: Tensor, choices: Tensor, blocks: list[Tensor], slots: Tensor, ranks: Tensor, scales: Tensor
) -> Tensor:
    """The tables are one module's columns."""
    out, sizes = base.to(torch.float32, copy=True), (x.shape[1], base.shape[1])
    for adapter in set(choices.tolist()) - {-1}:
        (block, slot), rank = divmod(int(slots[adapter]), len(blocks[0])), int(ranks[adapter])
        weights, rows = blocks[block][slot:].flatten()[: rank * sum(sizes)].float(), choices == adapter
        if 0 < rank * sum(sizes) == len(weights):
            a, b = weights[: rank * sizes[0]].view(rank, -1), weights[rank * sizes[0] :].view(rank, -1)
            out[rows] += (x[rows].float() @ a.T * scales[adapter]) @ b
    return out


adapt.register_fake(lambda x, base, *_: torch.empty_like(base, dtype=torch.float32))
