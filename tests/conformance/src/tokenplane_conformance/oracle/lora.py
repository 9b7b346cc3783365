"""Low-rank adapters in float64, one row at a time."""

import numpy as np

from tokenplane import kernels
from tokenplane_conformance.oracle.dense import live_rows
from tokenplane_conformance.oracle.estimate import Results, State, conversion_slack, placed
from tokenplane_conformance.oracle.precision import ROUNDOFF, UNDERFLOW, Precision


def lora(k: kernels.Lora, state: State, precision: Precision) -> Results:
    live, pages, inputs, outputs = live_rows(k, state), k.pages, k.x.shape[1], k.out.shape[1]
    (x, x_slack), (y, slack) = state[k.x][live], state[k.base][live]
    slack += conversion_slack(k.out, y)
    block_slots, width = pages.blocks[0].shape
    for row, choice in enumerate(state[k.choices].value[live].tolist()):
        slot, rank, scale = (state[t].value[choice, k.module].item() for t in (pages.slots, pages.ranks, pages.scales))
        stored = state[pages.blocks[slot // block_slots]].value.ravel()[slot % block_slots * width :]
        if choice < 0 or not 0 < rank * (inputs + outputs) <= len(stored):
            continue
        a = stored[: rank * inputs].astype(np.float64).reshape(rank, inputs)
        b = stored[rank * inputs : rank * (inputs + outputs)].astype(np.float64).reshape(rank, outputs) * scale
        # The weights, the hidden values and the update may each pass through an activation.
        hidden, terms = a @ x[row], np.sqrt(a**2 @ x[row] ** 2)
        drift = (precision.summed(inputs) + 2 * precision.stored) * (np.abs(hidden) + 2 * terms)
        drift += 2 * np.sqrt(a**2 @ x_slack[row] ** 2) + UNDERFLOW[precision.activation_dtype]
        update, terms = hidden @ b, np.sqrt(hidden**2 @ b**2)
        slack[row] += np.sqrt(drift**2 @ b**2) + UNDERFLOW[k.out.dtype]
        slack[row] += (precision.summed(rank) + 2 * precision.stored) * (np.abs(update) + 2 * terms)
        slack[row] += precision.summed(rank) * np.abs(y[row]) + 2 * ROUNDOFF[k.out.dtype] * np.abs(y[row] + update)
        y[row] += update
    return {k.out: placed(k.out, y, slack)}
