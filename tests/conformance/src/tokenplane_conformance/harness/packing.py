"""Sequences that lie end to end in the rows of one step, for attention with no cache."""

from collections.abc import Sequence

import numpy as np

from tokenplane import Array, kernels
from tokenplane_conformance.harness.rig import Rig


def starts_of(rig: Rig, lengths: Sequence[int]) -> Array:
    """Where each sequence starts, and where the last one ends. Rows past the declared limit are cut off."""
    ends = np.cumsum([0, *lengths])
    return np.asarray(np.minimum(ends, rig.rows(int(ends[-1]))))


def packed_attention(
    rig: Rig,
    lengths: Sequence[int],
    *,
    padding: int = 0,
    kv_heads: int = 2,
    group: int = 1,
    head_size: int = 64,
    causal: bool = False,
    scale: float | None = None,
) -> kernels.PackedAttention:
    """Attention over random sequences, with `padding` rows of NaN after them."""
    starts = starts_of(rig, lengths)
    rows, kv_width = rig.rows(int(starts[-1]) + padding), kv_heads * head_size
    widths = {"queries": group * kv_width, "keys": kv_width, "values": kv_width}
    inputs = {name: rig.buffer(_random_rows(rig, rows, width, starts), name=name) for name, width in widths.items()}
    return kernels.PackedAttention(
        queries=inputs["queries"],
        keys=inputs["keys"],
        values=inputs["values"],
        starts=rig.indices(starts, range(rows + 1), "starts"),
        out=rig.output(rows, group * kv_width),
        head_size=head_size,
        scale=scale or head_size**-0.5,
        causal=causal,
    )


def repack(rig: Rig, kernel: kernels.PackedAttention, lengths: Sequence[int]) -> None:
    """Write other random sequences into the kernel's buffers. The entries of `starts` that are left are empty."""
    starts = np.minimum(starts_of(rig, lengths), kernel.out.shape[0])
    rig.write(kernel.starts, np.pad(starts, (0, kernel.starts.shape[0] - len(starts)), mode="edge"))
    for buffer in (kernel.queries, kernel.keys, kernel.values):
        rig.write(buffer, _random_rows(rig, buffer.shape[0], buffer.shape[1], starts))


def _random_rows(rig: Rig, rows: int, width: int, starts: Array) -> Array:
    data = rig.normal(rows, width)
    data[starts[-1] :] = np.nan
    return data
