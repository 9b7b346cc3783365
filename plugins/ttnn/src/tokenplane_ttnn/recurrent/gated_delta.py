"""The gated delta rule, from plain ops. A prefill takes ttnn's own op where a chip gets that right.

ttnn's op for single tokens is not used. It needs a core for each head of each sequence, and it passes the state
through the matrix unit, which would cut it to 11 bits at every token.
"""

import math
from collections.abc import Sequence

import numpy as np

from tokenplane import Array, kernels
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.recurrent import fused_delta
from tokenplane_ttnn.recurrent.chunks import columns, decays, float32_heads, in_chunks, joined_chunks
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

_EPSILON = 1e-6
_CHUNK_ROWS = 128
"""Longer chunks take fewer programs, but more memory."""


def gated_delta(chip: Chip, k: kernels.GatedDelta) -> None:
    sequences = Sequences.of(chip, k.batch)
    log_decay = log_decays(k, time_steps(chip, k.a, k.dt_bias))
    beta = ttnn.sigmoid(ttnn.typecast(rows_of(chip, k.b), ttnn.float32))
    inputs = rows_of(chip, k.x), log_decay, beta
    state = sequences.load(k.state.handle)
    if sequences.share == 1:
        out, state = _decode(chip, k, state, *inputs)
    else:
        prefill = fused_delta.prefill if fused_delta.fits(chip, k) else _prefill
        # A row of zeros neither fades the state nor adds to it.
        out, state = prefill(chip, k, state, *map(sequences.without_padding, inputs))
    sequences.save(k.state.handle, state)
    k.out.handle.store(out)


def _decode(
    chip: Chip, k: kernels.GatedDelta, state: Tensor, x: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Only element-wise ops change the state, and they compute in float32."""
    _, heads, key_size, value_size = k.state.shape
    both, values = _split(k, x)
    queries, keys = for_each_head(_normalized(chip, one_row_each(both, 2 * k.key_heads)), heads)
    state = ttnn.multiply(state, one_row_each(ttnn.exp(log_decay), heads))
    change = ttnn.subtract(one_row_each(values, heads), head_products(chip, keys, state))
    state = ttnn.addcmul(state, ttnn.transpose(keys, 2, 3), ttnn.multiply(change, one_row_each(beta, heads)))
    out = ttnn.multiply(head_products(chip, queries, state), key_size**-0.5)
    return joined_rows(out, value_size), state


def _prefill(
    chip: Chip, k: kernels.GatedDelta, state: Tensor, x: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The chunks of all the sequences are one batch. Only the passing on of the state takes them in turn."""
    (_, heads, key_size, value_size), sequences = k.state.shape, state.shape[0]
    share = x.shape[2] // sequences
    rows = math.gcd(share, _CHUNK_ROWS)
    both, values, log_decay, beta = (in_chunks(each, rows) for each in (*_split(k, x), log_decay, beta))
    queries, keys = for_each_head(_normalized(chip, float32_heads(both, 2 * k.key_heads)), heads)
    left, beta = decays(chip, log_decay), columns(beta)

    # A row's change depends on those of the rows before it. Solving for them gives `from_values - recall @ state`.
    solution = _inverse(chip, _overlaps(chip, ttnn.multiply(keys, beta), keys, left.between))
    from_values = head_products(chip, solution, ttnn.multiply(float32_heads(values, heads), beta))
    recall = head_products(chip, solution, ttnn.multiply(keys, ttnn.multiply(beta, left.from_the_start)))
    lasting = ttnn.multiply(ttnn.transpose(keys, 2, 3), left.to_the_end)
    del solution

    states, changes = [], []
    for chunk in range(share // rows):
        recalled = head_products(chip, _chunk_of(recall, sequences, chunk), state)
        states.append(state)
        changes.append(ttnn.subtract(_chunk_of(from_values, sequences, chunk), recalled))
        gain = head_products(chip, _chunk_of(lasting, sequences, chunk), changes[-1])
        state = ttnn.addcmul(gain, state, _chunk_of(left.throughout, sequences, chunk))
    del from_values, recall, lasting

    out = head_products(chip, _overlaps(chip, queries, keys, left.between), _batched(changes))
    out = ttnn.addcmul(out, head_products(chip, queries, _batched(states)), left.from_the_start)
    return joined_chunks(ttnn.typecast(ttnn.multiply(out, key_size**-0.5), ttnn.bfloat16), value_size), state


def _split(k: kernels.GatedDelta, x: Tensor) -> tuple[Tensor, Tensor]:
    """The columns of q and k, and those of v, padded as the state is."""
    (_, heads, key_size, value_size), (_, height, width) = k.state.shape, k.state.handle.slot_shape
    both = padded_heads(x, 0, 2 * k.key_heads, key_size, height)
    return both, padded_heads(x, 2 * k.key_heads * key_size, heads, value_size, width)


def _normalized(chip: Chip, x: Tensor) -> Tensor:
    """ttnn's norm divides by the root of a mean, and the rule by that of a sum."""
    size = x.shape[3]
    return ttnn.multiply(ttnn.rms_norm(x, epsilon=_EPSILON / size, compute_kernel_config=chip.float32_sums), size**-0.5)


def _overlaps(chip: Chip, readers: Tensor, keys: Tensor, between: Tensor) -> Tensor:
    """How much each row reads of what each row up to it has written."""
    return ttnn.multiply(head_products(chip, readers, keys, transpose_b=True), between)


def _inverse(chip: Chip, overlaps: Tensor) -> Tensor:
    """The inverse of the identity plus the part of `overlaps` below the diagonal.

    It is built from the inverses of blocks on the diagonal, which double in size. A power series would be as short,
    but its terms grow huge and cancel when keys repeat.
    """
    rows = overlaps.shape[2]
    square = Format((1, 1, rows, rows), "float32")

    def links(size: int) -> Tensor:
        return ttnn.multiply(overlaps, chip.constant(square, _link_mask, rows, size))

    inverse, size = ttnn.subtract(chip.constant(square, np.eye, rows), links(1)), 2
    while size < rows:
        inverse = ttnn.subtract(inverse, head_products(chip, head_products(chip, inverse, links(size)), inverse))
        size *= 2
    return inverse


def _link_mask(rows: int, size: int) -> Array:
    """Marks what joins each pair of blocks of `size` on the diagonal: the bottom left quarter of their square."""
    return np.kron(np.eye(rows // (2 * size)), np.kron([[0, 0], [1, 0]], np.ones((size, size))))


def _chunk_of(batch: Tensor, sequences: int, chunk: int) -> Tensor:
    """One chunk of each sequence, from [sequences * chunks, heads, ., .]."""
    count, *shape = batch.shape
    by_sequence = ttnn.reshape(batch, (sequences, count // sequences, *shape))
    return ttnn.reshape(cut(by_sequence, 1, chunk, 1), (sequences, *shape))


def _batched(chunks: Sequence[Tensor]) -> Tensor:
    """The reverse of `_chunk_of`."""
    sequences, *shape = chunks[0].shape
    return ttnn.reshape(ttnn.concat(chunks, dim=1), (sequences * len(chunks), *shape))
