"""Mamba-2's recurrence, from plain ops. A prefill takes its rows in chunks, and a chunk is a few matrix products."""

from typing import NamedTuple

import numpy as np

from tokenplane import kernels
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.recurrent.operands import (
    cut,
    head_products,
    joined_rows,
    log_decays,
    one_row_each,
    padded_heads,
    rows_of,
    time_steps,
)
from tokenplane_ttnn.recurrent.sequences import Sequences
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Form

_CHUNK_ROWS = 256
"""A core keeps a float32 matrix of a chunk's rows by its rows in L1."""

_SKIP = Form("float32", True, lambda d: d.reshape(1, -1, 1, 1))


class _Inputs(NamedTuple):
    """Each is float32 [sequences, heads, rows, .], but for the last."""

    u: Tensor
    b: Tensor
    c: Tensor
    step: Tensor
    log_decay: Tensor
    """[sequences, heads, 1, rows]."""


def selective_scan(chip: Chip, k: kernels.SelectiveScan) -> None:
    sequences = Sequences.of(chip, k.batch)
    step = time_steps(chip, k.dt, k.dt_bias)
    if k.dt_min > 0 or k.dt_max is not None:
        step = ttnn.clamp(step, min=float(k.dt_min), max=None if k.dt_max is None else float(k.dt_max))
    state = sequences.load(k.state.handle)
    if sequences.share == 1:
        out, state = _decode(chip, k, state, step)
    else:
        out, state = _prefill(chip, k, sequences, state, step)
    sequences.save(k.state.handle, state)
    k.out.handle.store(out)


def _decode(chip: Chip, k: kernels.SelectiveScan, state: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    _, heads, head_size, _ = k.state.shape
    u, b_and_c = _split(k, rows_of(chip, k.x))
    u = one_row_each(u, heads)
    b, c = _for_each_head(k, one_row_each(b_and_c, 2 * k.groups))
    gain = ttnn.multiply(u, one_row_each(step, heads))
    state = ttnn.multiply(state, one_row_each(ttnn.exp(log_decays(k, step)), heads))
    state = ttnn.addcmul(state, ttnn.transpose(gain, 2, 3), b)
    out = ttnn.addcmul(head_products(chip, c, state, transpose_b=True), u, k.d.handle.form(_SKIP))
    return joined_rows(out, head_size), state


def _prefill(
    chip: Chip, k: kernels.SelectiveScan, sequences: Sequences, state: Tensor, step: Tensor
) -> tuple[Tensor, Tensor]:
    """A padding row gets a time step of 0, which neither fades the state nor adds to it."""
    (_, heads, head_size, _), count, share = k.state.shape, sequences.count, sequences.share
    step = sequences.without_padding(step)
    u, b_and_c, step, log_decay = (
        ttnn.reshape(each, (count, 1, share, each.shape[3]))
        for each in (*_split(k, sequences.without_padding(rows_of(chip, k.x))), step, log_decays(k, step))
    )
    outputs = []
    for start in range(0, share, _CHUNK_ROWS):
        rows = min(_CHUNK_ROWS, share - start)
        b, c = _for_each_head(k, _heads(cut(b_and_c, 2, start, rows), 2 * k.groups))
        inputs = _Inputs(
            u=_heads(cut(u, 2, start, rows), heads),
            b=b,
            c=c,
            step=ttnn.permute(cut(step, 2, start, rows), (0, 3, 2, 1)),
            log_decay=ttnn.permute(cut(log_decay, 2, start, rows), (0, 3, 1, 2)),
        )
        out, state = _chunk(chip, state, inputs)
        outputs.append(ttnn.typecast(ttnn.addcmul(out, inputs.u, k.d.handle.form(_SKIP)), ttnn.bfloat16))
    out = cut(ttnn.concat(outputs, dim=2), 3, 0, head_size)
    return ttnn.reshape(ttnn.permute(out, (1, 0, 2, 3)), (1, heads, count * share, head_size)), state


def _chunk(chip: Chip, state: Tensor, inputs: _Inputs) -> tuple[Tensor, Tensor]:
    """The outputs of a chunk's rows, without the skip connection, and the state after them.

    The decay between two rows is summed afresh. A difference of running sums would cancel in the matrix unit's 11 bits.
    """
    rows = inputs.u.shape[2]
    square = Format((1, 1, rows, rows), "float32")
    up_to, before = chip.constant(square, np.tri, rows), chip.constant(square, np.tri, rows, rows, -1)
    ones = chip.constant(Format((1, 1, rows, 1), "float32"), np.ones, rows)

    def decay(terms: Tensor, chosen: Tensor) -> Tensor:
        return ttnn.exp(ttnn.matmul(terms, chosen, compute_kernel_config=chip.float32_sums))

    gain = ttnn.multiply(inputs.u, inputs.step)
    so_far = ttnn.multiply(up_to, inputs.log_decay)  # Row i has the terms of the rows up to i.
    from_the_start, between = decay(so_far, ones), decay(so_far, before)
    del so_far
    weights = ttnn.multiply(between, up_to)
    del between
    weights = ttnn.multiply(weights, head_products(chip, inputs.c, inputs.b, transpose_b=True))
    recalled = head_products(chip, inputs.c, state, transpose_b=True)
    out = ttnn.addcmul(head_products(chip, weights, gain), recalled, from_the_start)

    lasting = ttnn.multiply(ttnn.transpose(gain, 2, 3), decay(inputs.log_decay, before))
    return out, ttnn.addcmul(head_products(chip, lasting, inputs.b), state, decay(inputs.log_decay, ones))


def _split(k: kernels.SelectiveScan, x: Tensor) -> tuple[Tensor, Tensor]:
    """The columns of u, and those of B and C, padded as the state is."""
    (_, heads, head_size, state_size), (_, height, width) = k.state.shape, k.state.handle.slot_shape
    u = padded_heads(x, 0, heads, head_size, height)
    return u, padded_heads(x, heads * head_size, 2 * k.groups, state_size, width)


def _heads(x: Tensor, count: int) -> Tensor:
    """[sequences, 1, rows, count * size] as float32 [sequences, count, rows, size]."""
    heads, _, _ = ttnn.experimental.nlp_create_qkv_heads(x, num_heads=count, num_kv_heads=0, transpose_k_heads=False)
    return ttnn.typecast(heads, ttnn.float32)


def _for_each_head(k: kernels.SelectiveScan, b_and_c: Tensor) -> tuple[Tensor, Tensor]:
    """B and C, with each group's repeated for its heads."""
    heads = k.state.shape[1]
    if heads > k.groups:
        b_and_c = ttnn.repeat_interleave(b_and_c, heads // k.groups, 1)
    return cut(b_and_c, 1, 0, heads), cut(b_and_c, 1, heads, heads)
