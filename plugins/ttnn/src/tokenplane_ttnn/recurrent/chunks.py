"""What the recurrences share in a prefill, where a chunk of rows becomes a few matrix products for each head."""

from typing import NamedTuple

import numpy as np

from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.recurrent.operands import cut
from tokenplane_ttnn.sdk import Tensor, ttnn


class Decays(NamedTuple):
    """How much of a state is left between two places in a chunk. Each is float32 [chunks, heads, ., .]."""

    from_the_start: Tensor
    """[rows, 1]: up to and with each row."""
    between: Tensor
    """[rows, rows]: after row j, up to and with row i. It is 0 where j comes after i."""
    to_the_end: Tensor
    """[1, rows]: after each row."""
    throughout: Tensor
    """[1, 1]."""


def decays(chip: Chip, log_decay: Tensor) -> Decays:
    """From [chunks, 1, rows, heads].

    Each is summed afresh. A difference of running sums would cancel in the matrix unit, which reads 11 bits.
    """
    rows = log_decay.shape[2]
    square = Format((1, 1, rows, rows), "float32")
    up_to, before = chip.constant(square, np.tri, rows), chip.constant(square, np.tri, rows, rows, -1)
    ones = chip.constant(Format((1, 1, rows, 1), "float32"), np.ones, rows)

    def decay(terms: Tensor, chosen: Tensor) -> Tensor:
        return ttnn.exp(ttnn.matmul(terms, chosen, compute_kernel_config=chip.float32_sums))

    whole = ttnn.permute(log_decay, (0, 3, 1, 2))
    so_far = ttnn.multiply(up_to, whole)  # Row i has the terms of the rows up to i.
    return Decays(
        from_the_start=decay(so_far, ones),
        between=ttnn.multiply(decay(so_far, before), up_to),
        to_the_end=decay(whole, before),
        throughout=decay(whole, ones),
    )


def in_chunks(x: Tensor, rows: int) -> Tensor:
    """A view of [1, 1, chunks * rows, width] as [chunks, 1, rows, width]."""
    _, _, all_rows, width = x.shape
    return ttnn.reshape(x, (all_rows // rows, 1, rows, width))


def float32_heads(x: Tensor, count: int) -> Tensor:
    """[chunks, 1, rows, count * size] as [chunks, count, rows, size]."""
    heads, _, _ = ttnn.experimental.nlp_create_qkv_heads(x, num_heads=count, num_kv_heads=0, transpose_k_heads=False)
    return ttnn.typecast(heads, ttnn.float32)


def columns(x: Tensor) -> Tensor:
    """[chunks, 1, rows, heads] as [chunks, heads, rows, 1]."""
    return ttnn.permute(x, (0, 3, 2, 1))


def joined_chunks(y: Tensor, size: int) -> Tensor:
    """[chunks, heads, rows, .] as [1, heads, chunks * rows, size], which has the first `size` columns."""
    chunks, heads, rows, _ = y.shape
    return ttnn.reshape(ttnn.permute(cut(y, 3, 0, size), (1, 0, 2, 3)), (1, heads, chunks * rows, size))
