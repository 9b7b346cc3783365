"""The ops that the recurrent kernels and the adapters need beyond those of a dense model."""

import numpy as np

from tests.plugins.ttnn.shadow.formats import TILE
from tests.plugins.ttnn.shadow.ops.elementwise import binary
from tests.plugins.ttnn.shadow.violation import require

MATRIX_UNIT_MASK = np.uint32(0xFFFFE000)
"""The matrix unit reads 11 significant bits of a float32."""


def indexed_fill(indices, target, source):
    """Each row of the result searches the indices for its own number, and the last match wins.

    So an index that is out of range, such as -1, matches nothing.
    """
    out = target.copy()
    indices = indices.reshape(-1)
    for row in np.flatnonzero((indices >= 0) & (indices < len(target))):
        out[indices[row]] = source[row]
    return out


def check_indexed_fill(indices, target, source, **_):
    require(all(size == 1 for size in tuple(indices.shape)[:-1]), "indexed_fill reads one row of indices")
    require(source.dtype == target.dtype, "indexed_fill copies bytes, and converts nothing")


def view(x, shape):
    """The same tiles in the same order, under another shape. The shadow then reorders the operand's memory."""
    tiles = x.reshape(-1, TILE, x.shape[-1] // TILE, TILE).swapaxes(1, 2)
    return tiles.reshape(-1, shape[-1] // TILE, TILE, TILE).swapaxes(1, 2).reshape(shape)


def check_view(x, shape, **_):
    is_whole = all(side % TILE == 0 for side in (*tuple(x.shape)[-2:], *shape[-2:]))
    require(x.layout.name == "TILE" and is_whole and not x.is_sharded(), "a view is of whole, interleaved tiles")


def softplus(x):
    return np.logaddexp(0, x)


def check_softplus(x, **_):
    require(x.dtype.name == "FLOAT32", "in bfloat16 the softplus of anything below -5 is 0")


def check_one_dtype(*tensors, **_):
    require(len({tensor.dtype for tensor in tensors}) == 1, "the operands of addcmul have one dtype")


def chunk_gated_delta_rule(q, k, v, g, beta, *, scale, initial_state, chunk_size, call=None, **options):
    """For flat inputs, whose q and k the op normalises. With a `call`, decays between rows err as on a chip."""
    for name, wanted in constant_tiles().items():
        require(np.array_equal(options[name], wanted), f"the chunked delta rule gets the {name} that it expects")
    (sequences, rows, heads), size = beta.shape, initial_state.shape[3]
    q, k, v = (x.reshape(sequences, rows, -1, size).swapaxes(1, 2) for x in (q, k, v))
    q, k = (np.repeat(x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6), heads // x.shape[1], 1) for x in (q, k))
    g, beta = (x.swapaxes(1, 2)[..., None] for x in (g, beta))

    state, outputs = initial_state, []
    for start in range(0, rows, chunk_size):
        chunk = (x[:, :, start : start + chunk_size] for x in (q * scale, k, v, g, beta))
        out, state = _advance(state, *chunk, is_exact=call is None)
        outputs.append(out)
    return np.concatenate(outputs, axis=2).reshape(-1, rows, size), state


def _advance(state, q, k, v, g, beta, *, is_exact):
    """One chunk. Its rows' corrections depend on each other, through a triangular system."""
    sums = np.cumsum(g, axis=2, dtype=np.float32)
    read = sums if is_exact else (sums.view(np.uint32) & MATRIX_UNIT_MASK).view(np.float32)
    between = np.tril(np.exp(np.tril(read - read.swapaxes(2, 3))))
    overlaps = np.eye(q.shape[2]) + np.tril(beta * k @ k.swapaxes(2, 3) * between, -1)
    changes = np.linalg.solve(overlaps, beta * (v - np.exp(sums) * k @ state))
    out = np.exp(sums) * q @ state + (q @ k.swapaxes(2, 3) * between) @ changes
    total = sums[:, :, -1:]
    return out, state * np.exp(total) + (k * np.exp(total - sums)).swapaxes(2, 3) @ changes


def constant_tiles():
    """What the chunked delta rule must be given. It checks only their dtype and layout."""
    row, column = np.indices((TILE, TILE))[:, None, None]
    is_top, is_left = row < TILE // 2, column < TILE // 2
    quarters = np.concatenate([is_top & is_left, ~is_top & ~is_left, ~is_top & is_left], axis=3)
    return {"eye": row == column, "tril": row >= column, "ones": row >= 0, "masks": quarters}


def check_chunk_gated_delta_rule(q, k, v, g, beta, *, initial_state, device, **options):
    require(device.arch().name == "BLACKHOLE", "the chunked delta rule has HiFi4 and float32 sums, so no Wormhole")
    require(all(len(x.shape) == 3 for x in (q, k, v)), "the shadow has the delta rule for flat inputs only")
    require(options["output_final_state"] and options["output_head_major"], "the shadow gives the state, and heads")
    sequences, _, heads = beta.shape
    size = v.shape[2] // heads
    is_square = tuple(initial_state.shape) == (sequences, heads, size, size)
    require(is_square and size % TILE == 0, "with flat inputs, keys and values have one size, of whole tiles")
    has_constants = all(options.get(name) is not None for name in constant_tiles())
    require(has_constants, "without all four constant tiles the op writes from the host, which no trace can hold")


def check_product_on_one_core(a, b, *, program_config=None, **_):
    if type(program_config).__name__ == "MatmulMultiCoreReuseProgramConfig":
        # Its reader steps from one block to the next by a whole matrix.
        require(program_config.per_core_M * TILE == a.padded_shape[-2], "a core takes a whole product of the batch")


RETURNING = {
    "addcmul": lambda x, a, b: x + a * b,
    "experimental.view": view,
    "indexed_fill": indexed_fill,
    "logical_and": binary(np.logical_and),
    "minimum": np.minimum,
    "repeat_interleave": np.repeat,
    "softplus": softplus,
    "transformer.chunk_gated_delta_rule": chunk_gated_delta_rule,
}
RULES = {
    "addcmul": check_one_dtype,
    "experimental.view": check_view,
    "indexed_fill": check_indexed_fill,
    "matmul": check_product_on_one_core,
    "softplus": check_softplus,
    "transformer.chunk_gated_delta_rule": check_chunk_gated_delta_rule,
}
UNCHANGED = ("MatmulMultiCoreReuseProgramConfig",)
