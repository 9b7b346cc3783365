"""A prefill of the gated delta rule, on ttnn's chunked op."""

import numpy as np

from tokenplane import Array, kernels
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.limits import TILE
from tokenplane_ttnn.recurrent.operands import cut
from tokenplane_ttnn.sdk import Tensor, ttnn

_LOWEST_LOG_DECAY = -16.0
"""The op subtracts running sums of these, in 11 bits, so a huge one would blur the rest of its chunk.

What this one leaves of a state is about one rounding of float32.
"""


def fits(chip: Chip, k: kernels.GatedDelta) -> bool:
    """The op insists on four passes with float32 sums, which a Wormhole gets wrong. It gives each head a core."""
    _, heads, key_size, value_size = k.state.shape
    is_square = key_size == value_size and key_size % TILE == 0
    return bool(chip.name == "blackhole" and is_square and heads <= chip.grid.x * chip.grid.y)


def prefill(
    chip: Chip, k: kernels.GatedDelta, state: Tensor, x: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs and the new states. The op normalises q and k itself."""
    sequences, heads, size, _ = state.shape
    share, key_width = x.shape[2] // sequences, k.key_heads * size
    log_decay = ttnn.clamp(log_decay, min=_LOWEST_LOG_DECAY)

    def part(rows: Tensor, sequence: int, start: int, width: int) -> Tensor:
        found = ttnn.slice(rows, [0, 0, sequence * share, start], [1, 1, (sequence + 1) * share, start + width])
        return ttnn.reshape(found, (1, share, width))

    outputs, states = [], []
    for sequence in range(sequences):  # Together they might have more heads than there are cores.
        out, advanced = ttnn.transformer.chunk_gated_delta_rule(
            part(x, sequence, 0, key_width),
            part(x, sequence, key_width, key_width),
            part(x, sequence, 2 * key_width, heads * size),
            part(log_decay, sequence, 0, heads),
            part(beta, sequence, 0, heads),
            scale=size**-0.5,
            initial_state=cut(state, 0, sequence, 1),
            output_final_state=True,
            output_head_major=True,
            chunk_size=TILE,
            **_constant_tiles(chip),
        )
        outputs.append(ttnn.reshape(out, (1, heads, share, size)))
        states.append(advanced)
    return ttnn.typecast(ttnn.concat(outputs, dim=2), ttnn.bfloat16), ttnn.concat(states, dim=0)


def _constant_tiles(chip: Chip) -> dict[str, Tensor]:
    """Without these the op would upload its own at each call, which a trace cannot hold."""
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
