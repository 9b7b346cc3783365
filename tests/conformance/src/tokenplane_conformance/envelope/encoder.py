"""The kernels of encoders, at any shape."""

import numpy as np

from tokenplane import Array, kernels
from tokenplane_conformance.envelope import ranges
from tokenplane_conformance.envelope.contents import QUERY_LEAD, UNMARKED_LENGTH, noise, summed_rows, unmarked_key_lead
from tokenplane_conformance.envelope.kernel_run import Staged, kernel_subject
from tokenplane_conformance.envelope.row_kernels import ELEMENTWISE, HEAD_SIZE, live_rows, result_of
from tokenplane_conformance.envelope.sampling import row_subject
from tokenplane_conformance.envelope.steps import both_grouped
from tokenplane_conformance.envelope.subject import Dimension, Shape
from tokenplane_conformance.harness.rig import Rig

_JUDGED_SCORES, _JUDGED_ROWS = 1 << 17, 256  # Of each head. The oracle skips the rows past either.
_END_ROWS = 2
_OTHER_LENGTH, _EMPTY_EVERY = 16, 8


def layer_norm(rig: Rig, shape: Shape) -> Staged:
    width = shape["width"]
    x = rig.buffer(summed_rows(rig, shape["rows"], width), name="x")
    kernel = kernels.LayerNorm(
        x=x,
        weight=rig.constant(noise(rig, width)),
        bias=rig.constant(noise(rig, width)) if shape.choose("bias", [True, False]) else None,
        eps=1e-5,
        out=result_of(rig, shape, x),
        live=live_rows(rig, shape),
    )
    return Staged(kernel)


def packed_attention(rig: Rig, shape: Shape) -> Staged:
    shape = both_grouped(shape, "kv_heads")
    size, kv_heads = shape["head_size"] or shape.choose("head_size", [32, 64]), shape["kv_heads"]
    starts = _draw_starts(rig, shape)
    length, live = shape["length"], int(starts[-1])
    rows = rig.rows(live + shape.choose("padding", [0, 3]))
    queries = noise(rig, rows, kv_heads * shape["group"], size)
    keys, values = noise(rig, rows, kv_heads, size), noise(rig, rows, kv_heads, size)
    queries[..., 0] = QUERY_LEAD
    if length > UNMARKED_LENGTH:
        longest = keys[live - length : live]
        longest[..., 0] = unmarked_key_lead(rig, length, size)
        longest[[0, *ranges.powers_of_two(length - 1), length - 1]] = 0
    queries[live:] = keys[live:] = values[live:] = np.nan
    kernel = kernels.PackedAttention(
        queries=rig.buffer(queries.reshape(rows, -1), name="queries"),
        keys=rig.buffer(keys.reshape(rows, -1), name="keys"),
        values=rig.buffer(values.reshape(rows, -1), name="values"),
        starts=rig.indices(starts, range(rows + 1), "starts"),
        out=rig.output(rows, queries[0].size),
        head_size=size,
        scale=size**-0.5,
        causal=shape.choose("causal", [False, True]),
    )

    # The oracle skips a row whose query is not finite. The rows at both ends are always judged.
    count = min(_JUDGED_ROWS, _JUDGED_SCORES // length)
    skipped = rig.rng.permutation(np.arange(_END_ROWS, live - _END_ROWS))[count:]
    if not len(skipped):
        return Staged(kernel)
    judged = rig.contents(kernel.queries).copy()
    judged[skipped] = np.nan
    return Staged(kernel, {kernel.queries: judged}, np.arange(live))


def _draw_starts(rig: Rig, shape: Shape) -> Array:
    """The last sequence has the shape's length. The others are short or empty, unless they must fill its rows."""
    length, others = shape["length"], shape["sequences"] - 1
    if shape["rows"] > length + others * _OTHER_LENGTH:
        # Many short sequences, since the work of one grows with the square of its length.
        others = max(1, others, shape["rows"] // (4 * _OTHER_LENGTH))
        starts = np.linspace(0, shape["rows"] - length, others + 1).astype(np.int64)
    else:
        lengths = rig.rng.integers(1, min(length, _OTHER_LENGTH) + 1, others)
        lengths[_EMPTY_EVERY::_EMPTY_EVERY] = 0
        starts = np.cumsum([0, *lengths])
    starts = np.minimum(starts, rig.rows(int(starts[-1]) + length) - length)
    return np.append(starts, starts[-1] + length)


_PACKED = {
    "length": Dimension(ranges.PACKED_LENGTH, 5),
    "sequences": Dimension(ranges.PACKED_SEQUENCES, 2),
    "rows": Dimension(ranges.ROWS, 0),
    "kv_heads": Dimension(ranges.HEADS, 1),
    "group": Dimension(ranges.HEADS, 1),
    "head_size": HEAD_SIZE,
}
_REAL_STEPS = [
    {"rows": 2112, "length": 256, "kv_heads": 12, "head_size": 32},  # MiniLM
    {"sequences": 1, "length": 729, "kv_heads": 16, "head_size": 72},  # SigLIP
    {"sequences": 9, "length": 300, "kv_heads": 8, "group": 2, "head_size": 128},  # Qwen3-Embedding
]

SUBJECTS = [
    row_subject("LayerNorm", layer_norm, ELEMENTWISE, feature="encoder", real_steps=[{"rows": 16_448, "width": 1152}]),
    kernel_subject("PackedAttention", packed_attention, _PACKED, feature="encoder", real_steps=_REAL_STEPS),
]
