"""The gated delta rule: ttnn's chunked op for a prefill, and plain ops for a decode step.

ttnn's op for single tokens is not used. It needs a core for each head of each sequence, and it passes the state
through the matrix unit, which would cut it to 11 bits at every token.
"""

import numpy as np

from tokenplane import Array, kernels
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.limits import TILE
from tokenplane_ttnn.recurrent.operands import (
    cut,
    grown,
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
_LOWEST_LOG_DECAY = -16.0
"""The chunked op subtracts running sums of these, in 11 bits, so a huge one would blur the rest of its chunk.

What this one leaves of a state is about one rounding of float32.
"""


def gated_delta(chip: Chip, k: kernels.GatedDelta) -> None:
    sequences = Sequences.of(chip, k.batch)
    log_decay = log_decays(k, time_steps(chip, k.a, k.dt_bias))
    beta = ttnn.sigmoid(ttnn.typecast(rows_of(chip, k.b), ttnn.float32))
    state = sequences.load(k.state.handle)
    if sequences.share == 1:
        out, state = _decode(chip, k, state, log_decay, beta)
    else:
        out, state = _prefill(chip, k, sequences, state, log_decay, beta)
    sequences.save(k.state.handle, state)
    k.out.handle.store(out)


def _decode(chip: Chip, k: kernels.GatedDelta, state: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Only element-wise ops change the state, and they compute in float32."""
    (_, heads, key_size, value_size), (_, _, height, width) = k.state.shape, state.shape
    x = rows_of(chip, k.x)
    both = one_row_each(padded_heads(x, 0, 2 * k.key_heads, key_size, height), 2 * k.key_heads)
    both = ttnn.rms_norm(both, epsilon=_EPSILON / height, compute_kernel_config=chip.float32_sums)
    both = ttnn.multiply(both, height**-0.5)  # The norm divides by the root of a mean, and the rule by that of a sum.
    if heads > k.key_heads:
        both = ttnn.repeat_interleave(both, heads // k.key_heads, 1)
    queries, keys = cut(both, 1, 0, heads), cut(both, 1, heads, heads)
    values = one_row_each(padded_heads(x, 2 * k.key_heads * key_size, heads, value_size, width), heads)

    state = ttnn.multiply(state, one_row_each(ttnn.exp(log_decay), heads))
    change = ttnn.multiply(ttnn.subtract(values, head_products(chip, keys, state)), one_row_each(beta, heads))
    state = ttnn.addcmul(state, ttnn.transpose(keys, 2, 3), change)
    out = ttnn.multiply(head_products(chip, queries, state), key_size**-0.5)
    return joined_rows(out, value_size), state


def _prefill(
    chip: Chip, k: kernels.GatedDelta, sequences: Sequences, state: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """A padding row becomes zeros, which neither fade the state nor add to it. The op normalises q and k itself."""
    (_, heads, key_size, value_size), (_, _, height, width) = k.state.shape, state.shape
    share, size = sequences.share, max(height, width)  # The op takes square states only.
    x, key_width = sequences.without_padding(rows_of(chip, k.x)), k.key_heads * key_size
    inputs = (
        padded_heads(x, 0, k.key_heads, key_size, size),
        padded_heads(x, key_width, k.key_heads, key_size, size),
        padded_heads(x, 2 * key_width, heads, value_size, size),
        sequences.without_padding(ttnn.clamp(log_decay, min=_LOWEST_LOG_DECAY)),
        sequences.without_padding(beta),
    )
    state = grown(state, size, size)

    outputs, states = [], []
    for sequence in range(sequences.count):  # One at a time, since the op gives each head of its batch a core.
        out, advanced = ttnn.transformer.chunk_gated_delta_rule(
            *(ttnn.reshape(cut(each, 2, sequence * share, share), (1, share, each.shape[3])) for each in inputs),
            scale=key_size**-0.5,
            initial_state=cut(state, 0, sequence, 1),
            output_final_state=True,
            output_head_major=True,
            chunk_size=TILE,
            **_constant_tiles(chip),
        )
        outputs.append(ttnn.reshape(out, (1, heads, share, size)))
        states.append(advanced)
    out = ttnn.typecast(cut(ttnn.concat(outputs, dim=2), 3, 0, value_size), ttnn.bfloat16)
    return out, ttnn.slice(ttnn.concat(states, dim=0), [0, 0, 0, 0], [sequences.count, heads, height, width])


def _constant_tiles(chip: Chip) -> dict[str, Tensor]:
    """Without these the chunked op would upload its own at each call, which a trace cannot hold."""
    tile = Format((1, 1, TILE, TILE), "float32")
    return {
        "eye": chip.constant(tile, np.eye, TILE),
        "tril": chip.constant(tile, np.tri, TILE),
        "ones": chip.constant(tile, np.ones, (TILE, TILE)),
        "masks": chip.constant(Format((1, 1, TILE, 3 * TILE), "float32"), _quarters),
    }


def _quarters() -> Array:
    """Three tiles side by side, which mark the top left, the bottom right and the bottom left quarter."""
    corners = np.array([[1, 0, 0, 0, 0, 0], [0, 0, 0, 1, 1, 0]])
    return np.kron(corners, np.ones((TILE // 2, TILE // 2)))
