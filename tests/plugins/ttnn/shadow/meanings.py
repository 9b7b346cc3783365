"""What each op computes, in NumPy, under the name and with the arguments that ttnn gives it.

Where a chip would read astray or give wrong numbers without a word, these raise `Violation`.
"""

import math

import ml_dtypes
import numpy as np

TILE = 32


class Violation(AssertionError):
    """A rule that ttnn does not check. It is no `RuntimeError`, so that nothing takes it for one of ttnn's."""


def require(condition, rule):
    if not condition:
        raise Violation(rule)


def rounded(x, dtype):
    """`x` as a tensor of `dtype` holds it. Floats stay float32."""
    if dtype == "bfloat16":
        return np.asarray(x, np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)
    if dtype != "bfloat8_b":
        return np.array(x, dtype, order="C")
    # Each 16 values of a row share their largest exponent, under which each keeps 7 bits.
    width = x.shape[-1]
    groups = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -width % 16)]).reshape(*x.shape[:-1], -1, 16)
    step = np.ldexp(1.0, np.frexp(np.abs(groups).max(axis=-1, keepdims=True))[1] - 7)
    packed = np.rint(groups / step).clip(-127, 127) * step
    return packed.reshape(*x.shape[:-1], -1)[..., :width].astype(np.float32)


def embedding(indices, table):
    table = table.reshape(-1, table.shape[-1])
    require(indices.min() >= 0 and indices.max() < len(table), "an embedding's indices are within its table")
    return table[indices]


def linear(x, weight, *, bias=None):
    product = x @ weight[0, 0]
    return product if bias is None else product + bias


def sparse_matmul(a, b, *, sparsity, is_input_a_sparse, program_config):
    """A matrix of `b` whose entry in `sparsity` is 0 is not read, and its product is zeros."""
    require(a.shape[:2] == (b.shape[:2] if is_input_a_sparse else (1, 1)), "the shadow multiplies one run of rows")
    require(sparsity.shape == (1, 1, 1, b.shape[1]), "the sparsity is one row")
    require(program_config.per_core_M * TILE >= a.shape[2], "each core of a sparse product takes all its rows")
    out = np.zeros((*b.shape[:2], a.shape[2], b.shape[3]), np.float32)
    for index in np.flatnonzero(sparsity):
        out[0, index] = a[0, index if is_input_a_sparse else 0] @ b[0, index]
    return out if is_input_a_sparse else out[None, None]


def top_indices(x, k, *, dim, stable):
    require(stable and dim == -1, "the shadow has only the stable order of a row")
    require(not np.isnan(x).any(), "what is sorted holds no NaN")
    return np.argsort(-x, axis=-1, kind="stable")[..., :k]


def top_values(x, k, **options):
    return np.take_along_axis(x, top_indices(x, k, **options), axis=-1)


def scatter(x, dim, indices, source):
    require(indices.max() < x.shape[dim], "a scatter's indices are within its target")
    out = x.copy()
    np.put_along_axis(out, indices.astype(np.int64), source, axis=dim)
    return out


def softmax(x, *, dim):
    powers = np.exp(x - x.max(axis=dim, keepdims=True))
    return powers / powers.sum(axis=dim, keepdims=True)


def rms_norm(x, *, weight, epsilon):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon) * weight


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x, *, variant):
    if variant.name == "Tanh":
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    require(variant.name == "Accurate", "the shadow has no table for the fast GELU")
    return x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2))


def where(predicate, chosen, other):
    require(np.isin(predicate, (0, 1)).all(), "a predicate holds only 0 and 1")
    return np.where(predicate != 0, chosen, other)


def split_heads(x, *, num_heads, num_kv_heads, transpose_k_heads):
    require(not num_kv_heads and not transpose_k_heads, "the shadow splits one projection at a time")
    require(x.shape[3] % (num_heads * TILE) == 0, "a head is whole tiles")
    return x.reshape(len(x), x.shape[2], num_heads, -1).swapaxes(1, 2)


def merge_heads(x):
    require(x.shape[3] % TILE == 0, "a head is whole tiles")
    return x.swapaxes(1, 2).reshape(len(x), 1, x.shape[2], -1)


def rotate(x, cos, sin, *, is_decode_mode):
    require(not is_decode_mode, "the shadow rotates in prefill mode only")
    require(x.shape[3] == TILE or x.shape[3] % (2 * TILE) == 0, "a rotated head has 32 columns, or a multiple of 64")
    low, high = np.split(x, 2, axis=-1)
    return x * cos + np.concatenate([-high, low], axis=-1) * sin


def fill_cache(cache, tokens, table, *, batch_idx):
    """Whole tiles, with their padding rows. An entry of -1 is skipped."""
    size = _block_size(cache)
    require(tokens.shape[2] % TILE == 0, "a fill copies whole tiles")
    require(tokens.shape[2] <= table.shape[1] * size, "a fill stays within its table")
    for start in range(0, tokens.shape[2], size):
        if (block := table[batch_idx, start // size]) != -1:
            page = tokens[0, :, start : start + size]
            cache[_checked(cache, block), :, : page.shape[1]] = page


def update_cache(cache, new, *, update_idxs_tensor, page_table):
    size = _block_size(cache)
    for row, position in enumerate(update_idxs_tensor):
        if position != -1:
            require(0 <= position < page_table.shape[1] * size, "a position is within its table")
            cache[_checked(cache, page_table[row, position // size]), :, position % size] = new[0, row]


def decode_attention(
    queries,
    keys,
    values,
    *,
    page_table_tensor,
    cur_pos_tensor,
    scale,
    sliding_window_size,
    program_config,
    attention_sink=None,
):
    """A row at position -1 is skipped, and keeps whatever its memory held."""
    tiles = queries.shape[3] // TILE
    require(tiles <= 8 or tiles % 8 == 0, "decode attention computes a wide head in whole blocks of 8 tiles")
    settings = (scale, sliding_window_size, None if attention_sink is None else attention_sink[:, 0])
    out = np.full(queries.shape, np.nan, np.float32)
    for row in np.flatnonzero(cur_pos_tensor != -1):
        pages = (keys, values, page_table_tensor[row], program_config.k_chunk_size)
        out[0, row] = _attend(queries[0, row, :, None], cur_pos_tensor[row], *pages, *settings)[:, 0]
    return out


def chunked_attention(
    queries,
    keys,
    values,
    table,
    *,
    chunk_start_idx_tensor,
    scale,
    sliding_window_size,
    program_config,
    attention_sink=None,
):
    (start,), step, chunk = chunk_start_idx_tensor, program_config.q_chunk_size, program_config.k_chunk_size
    require(start >= 0 and start % step == start % chunk == 0, "a chunk starts at a multiple of both chunk sizes")
    out = np.empty_like(queries)
    for sequence in range(len(queries)):
        for row in range(0, queries.shape[2], step):
            rows, pages = np.s_[sequence, :, row : row + step], (keys, values, table[sequence], chunk)
            out[rows] = _attend(queries[rows], start + row, *pages, scale, sliding_window_size, attention_sink)
    return out


def _attend(queries, first, keys, values, blocks, chunk, scale, window, sinks):
    """Keys and values are read in whole chunks and masked by addition, so a NaN in any of them gets through."""
    (heads, rows, width), size = queries.shape, _block_size(keys)
    oldest = max(0, first + 1 - window) if window else 0
    read = np.arange(oldest - oldest % chunk, first + rows + -(first + rows) % chunk)
    require(first >= 0 and read[-1] < len(blocks) * size, "attention stays within its table")
    slots = np.s_[_checked(keys, blocks[read // size]), :, read % size]
    age = np.arange(first, first + rows)[:, None] - read
    mask = np.where((age >= 0) & (age < (window or np.inf)), 0, -np.inf).astype(np.float32)
    grouped = queries.reshape(keys.shape[1], -1, rows, width)
    scores = grouped @ keys[slots].transpose(1, 2, 0)[:, None] * np.float32(scale) + mask
    # A sink is scaled like a score. It adds to the denominator only.
    sink_scores = np.float32(-np.inf) if sinks is None else sinks.reshape(*scores.shape[:2], 1, 1) * np.float32(scale)
    largest = np.maximum(scores.max(axis=-1, keepdims=True), sink_scores)
    weights = np.exp(scores - largest)
    total = weights.sum(axis=-1, keepdims=True) + np.exp(sink_scores - largest)
    weighted = rounded(weights, "bfloat16") @ values[slots].transpose(1, 0, 2)[:, None]
    return (weighted / total).reshape(heads, rows, width)


def _block_size(cache):
    require(cache.shape[2] % TILE == 0, "a block is whole tiles")
    return cache.shape[2]


def _checked(cache, blocks):
    require(np.all((blocks >= 0) & (blocks < len(cache))), "a block id is within the cache")
    return blocks


def _unchanged(x, *_):
    return x


RETURNING = {
    "add": np.add,
    "argmax": lambda x, *, dim, keepdim: x.argmax(axis=dim, keepdims=keepdim),
    "clamp": lambda x, *, min=None, max=None: np.clip(x, min, max),
    "concat": lambda parts, *, dim: np.concatenate(parts, axis=dim),
    "divide": np.divide,
    "embedding": embedding,
    "experimental.nlp_concat_heads": merge_heads,
    "experimental.nlp_create_qkv_heads": split_heads,
    "experimental.rotary_embedding_hf": rotate,
    "gelu": gelu,
    "isfinite": np.isfinite,
    "linear": linear,
    "matmul": np.matmul,
    "max": lambda x, *, dim, keepdim: x.max(axis=dim, keepdims=keepdim),
    "min": lambda x, *, dim, keepdim: x.min(axis=dim, keepdims=keepdim),
    "multiply": np.multiply,
    "nez": lambda x: x != 0,
    "ones_like": np.ones_like,
    "permute": np.transpose,
    "relu": lambda x: np.maximum(x, 0),
    "reshape": np.reshape,
    "rms_norm": rms_norm,
    "scatter": scatter,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "slice": lambda x, starts, stops: x[tuple(map(slice, starts, stops))],
    "softmax": softmax,
    "sparse_matmul": sparse_matmul,
    "square": np.square,
    "sum": lambda x, *, dim, keepdim: x.sum(axis=dim, keepdims=keepdim),
    "to_layout": _unchanged,
    "to_memory_config": _unchanged,
    "transformer.chunked_scaled_dot_product_attention": chunked_attention,
    "transformer.paged_scaled_dot_product_attention_decode": decode_attention,
    "transpose": np.swapaxes,
    "typecast": _unchanged,
    "where": where,
    "zeros_like": np.zeros_like,
}
"""The result is then rounded to the dtype that ttnn gives it."""

TOP_K = (top_values, top_indices)
"""The two results of `topk`."""

IN_PLACE = {
    "copy": (1, lambda source, target: np.copyto(target, source)),
    "experimental.paged_fill_cache": (0, fill_cache),
    "experimental.paged_update_cache": (0, update_cache),
    "fill": (0, lambda x, value, *, output_tensor: output_tensor.fill(value)),
}
"""With the index of the argument that changes."""
