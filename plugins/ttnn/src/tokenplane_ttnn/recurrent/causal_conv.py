"""The convolution before a recurrence, from plain ops.

ttnn's own op for it takes one sequence of whole tiles, four taps and no bias, and leaves the state to its caller.
"""

import numpy as np

from tokenplane import Array, kernels
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.limits import TILE
from tokenplane_ttnn.lookups import tiled_lookup
from tokenplane_ttnn.recurrent.operands import cut, padded_heads, rows_of
from tokenplane_ttnn.recurrent.sequences import Sequences
from tokenplane_ttnn.recurrent.states import fold_channels
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Form


def _per_tap(constant: Array, height: int) -> Array:
    """A weight as [1, taps, height, width], or a bias as one tap of that."""
    taps = fold_channels(constant.astype(np.float32).reshape(len(constant), -1).T)
    return taps.reshape(1, len(taps), height, -1)


def _window_rows(lengths: Array, share: int, taps: int) -> Array:
    """The `taps` inputs that end with the first `lengths[s, i]` rows of sequence s, as [sequences, ., taps].

    Each is a row of a table that has all the sequences' old states, and after them the step's rows.
    """
    sequences = np.arange(len(lengths))[:, None, None]
    rows = lengths[:, :, None] + np.arange(-taps, 0)
    in_old_state = (sequences + 1) * taps + rows  # Row -1 is the last tap of the sequence's state.
    in_step = len(lengths) * taps + sequences * share + rows
    return np.where(rows < 0, in_old_state, in_step)


def _every_window(sequences: int, share: int, taps: int) -> Array:
    lengths = np.tile(np.arange(1, share + 1), (sequences, 1))
    return _window_rows(lengths, share, taps).reshape(-1, taps).T


def _kept_taps(lengths: Array, taps: int) -> Array:
    """Where each tap of each old state goes in the new ones. It is -1 for a tap that is shifted out."""
    places = np.arange(taps) - lengths[:, None]
    return np.where(places < 0, -1, np.arange(len(lengths))[:, None] * taps + places).reshape(1, 1, 1, -1)


_WEIGHT_FOR_STATES = Form("float32", True, _per_tap)
_PER_TAP = Form("bfloat16", True, _per_tap)
_LAST_WINDOWS = Form("uint32", False, lambda lengths, *sizes: _window_rows(lengths[:, None], *sizes).reshape(1, -1))
_KEPT_TAPS = Form("int32", False, _kept_taps)


def causal_conv(chip: Chip, k: kernels.CausalConv) -> None:
    sequences, states = Sequences.of(chip, k.batch), k.state.handle
    (rows, channels), (_, height, width) = k.x.shape, states.slot_shape
    x = padded_heads(rows_of(chip, k.x), 0, 1, channels, height * width)
    old = sequences.load(states)
    if sequences.share == 1:
        new = _shifted(old, x)
        windows, weight = new, k.weight.handle.form(_WEIGHT_FOR_STATES, TILE)
    else:
        windows, new = _slide(chip, sequences, old, x)
        weight = k.weight.handle.form(_PER_TAP, 1)
    sequences.save(states, new)

    total = ttnn.multiply(windows, weight, dtype=ttnn.bfloat16)
    total = ttnn.sum(total, dim=1, keepdim=True, compute_kernel_config=chip.float32_sums)
    if k.bias is not None:
        total = ttnn.add(total, k.bias.handle.form(_PER_TAP, weight.shape[2]))
    out = ttnn.reshape(ttnn.silu(total), (1, 1, rows, height * width))
    k.out.handle.store(cut(out, 3, 0, channels))


def _shifted(old: Tensor, x: Tensor) -> Tensor:
    """The states after one row of each sequence."""
    sequences, taps, height, width = old.shape
    newest = ttnn.reshape(ttnn.typecast(x, ttnn.float32), (sequences, 1, height, width))
    if taps == 1:
        return newest
    return ttnn.concat([cut(old, 1, 1, taps - 1), newest], dim=1)


def _slide(chip: Chip, sequences: Sequences, old: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's inputs, as [1, taps, rows, channels], and the states after each sequence's last live row."""
    (count, taps, height, width), (_, _, rows, channels) = old.shape, x.shape
    history = ttnn.reshape(ttnn.typecast(old, ttnn.bfloat16), (1, 1, count * taps, channels))
    table = ttnn.concat([ttnn.to_layout(part, ttnn.ROW_MAJOR_LAYOUT) for part in (history, x)], dim=2)
    every_window = chip.constant(
        Format((taps, rows), "uint32", tiled=False), _every_window, count, sequences.share, taps
    )
    windows = tiled_lookup(every_window, table, chip.dram)

    each_tap = (count * taps, 1, height, width)
    last = ttnn.embedding(sequences.lengths.form(_LAST_WINDOWS, sequences.share, taps), table)
    last = ttnn.typecast(ttnn.to_layout(ttnn.reshape(last, each_tap), ttnn.TILE_LAYOUT), ttnn.float32)
    # A short chunk keeps some of the old taps, which the table has rounded.
    new = ttnn.indexed_fill(sequences.lengths.form(_KEPT_TAPS, taps), last, ttnn.reshape(old, each_tap))
    return ttnn.reshape(windows, (1, taps, rows, channels)), new
