"""Mamba-2's recurrence, from plain ops. A prefill takes its rows in chunks, and a chunk is a few matrix products."""

from tokenplane import kernels
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.recurrent.chunks import Decays, columns, decays, float32_heads, in_chunks, joined_chunks
from tokenplane_ttnn.recurrent.operands import (
    cut,
    for_each_head,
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
    b, c = for_each_head(one_row_each(b_and_c, 2 * k.groups), heads)
    gain = ttnn.multiply(u, one_row_each(step, heads))
    state = ttnn.multiply(state, one_row_each(ttnn.exp(log_decays(k, step)), heads))
    state = ttnn.addcmul(state, ttnn.transpose(gain, 2, 3), b)
    out = ttnn.addcmul(head_products(chip, c, state, transpose_b=True), u, k.d.handle.form(_SKIP))
    return joined_rows(out, head_size), state


def _prefill(
    chip: Chip, k: kernels.SelectiveScan, sequences: Sequences, state: Tensor, step: Tensor
) -> tuple[Tensor, Tensor]:
    """A padding row gets a time step of 0, which neither fades the state nor adds to it."""
    (_, heads, head_size, _), share = k.state.shape, sequences.share
    step = sequences.without_padding(step)
    x = sequences.without_padding(rows_of(chip, k.x))
    inputs = [in_chunks(each, share) for each in (*_split(k, x), step, log_decays(k, step))]
    outputs = []
    for start in range(0, share, _CHUNK_ROWS):  # In turn, since the matrices of all the chunks may take a gigabyte.
        u, b_and_c, step, log_decay = (cut(each, 2, start, min(_CHUNK_ROWS, share - start)) for each in inputs)
        u = float32_heads(u, heads)
        b, c = for_each_head(float32_heads(b_and_c, 2 * k.groups), heads)
        out, state = _advance(chip, state, ttnn.multiply(u, columns(step)), b, c, decays(chip, log_decay))
        outputs.append(ttnn.typecast(ttnn.addcmul(out, u, k.d.handle.form(_SKIP)), ttnn.bfloat16))
    return joined_chunks(ttnn.concat(outputs, dim=2), head_size), state


def _advance(chip: Chip, state: Tensor, gain: Tensor, b: Tensor, c: Tensor, left: Decays) -> tuple[Tensor, Tensor]:
    """The outputs of a chunk's rows, without the skip connection, and the state after them."""
    weights = ttnn.multiply(head_products(chip, c, b, transpose_b=True), left.between)
    recalled = head_products(chip, c, state, transpose_b=True)
    out = ttnn.addcmul(head_products(chip, weights, gain), recalled, left.from_the_start)
    lasting = ttnn.multiply(ttnn.transpose(gain, 2, 3), left.to_the_end)
    return out, ttnn.addcmul(head_products(chip, lasting, b), state, left.throughout)


def _split(k: kernels.SelectiveScan, x: Tensor) -> tuple[Tensor, Tensor]:
    """The columns of u, and those of B and C, padded as the state is."""
    (_, heads, head_size, state_size), (_, height, width) = k.state.shape, k.state.handle.slot_shape
    u = padded_heads(x, 0, heads, head_size, height)
    return u, padded_heads(x, heads * head_size, 2 * k.groups, state_size, width)
