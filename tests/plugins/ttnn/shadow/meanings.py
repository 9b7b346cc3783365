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
    queries, keys, values, *, page_table_tensor, cur_pos_tensor, scale, sliding_window_size, program_config
):
    """A row at position -1 is skipped, and keeps whatever its memory held."""
    out = np.full(queries.shape, np.nan, np.float32)
    for row in np.flatnonzero(cur_pos_tensor != -1):
        pages = (keys, values, page_table_tensor[row], program_config.k_chunk_size)
        out[0, row] = _attend(queries[0, row, :, None], cur_pos_tensor[row], *pages, scale, sliding_window_size)[:, 0]
    return out


def chunked_attention(
    queries, keys, values, table, *, chunk_start_idx_tensor, scale, sliding_window_size, program_config
):
    (start,), step, chunk = chunk_start_idx_tensor, program_config.q_chunk_size, program_config.k_chunk_size
    require(start >= 0 and start % step == start % chunk == 0, "a chunk starts at a multiple of both chunk sizes")
    out = np.empty_like(queries)
    for sequence in range(len(queries)):
        for row in range(0, queries.shape[2], step):
            rows, pages = np.s_[sequence, :, row : row + step], (keys, values, table[sequence], chunk)
            out[rows] = _attend(queries[rows], start + row, *pages, scale, sliding_window_size)
    return out


def _attend(queries, first, keys, values, blocks, chunk, scale, window):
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
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weighted = rounded(weights, "bfloat16") @ values[slots].transpose(1, 0, 2)[:, None]
    return (weighted / weights.sum(axis=-1, keepdims=True)).reshape(heads, rows, width)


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
    "concat": lambda parts, *, dim: np.concatenate(parts, axis=dim),
    "embedding": embedding,
    "experimental.nlp_concat_heads": merge_heads,
    "experimental.nlp_create_qkv_heads": split_heads,
    "experimental.rotary_embedding_hf": rotate,
    "gelu": gelu,
    "isfinite": np.isfinite,
    "linear": linear,
    "min": lambda x, *, dim, keepdim: x.min(axis=dim, keepdims=keepdim),
    "multiply": np.multiply,
    "relu": lambda x: np.maximum(x, 0),
    "reshape": np.reshape,
    "rms_norm": rms_norm,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "slice": lambda x, starts, stops: x[tuple(map(slice, starts, stops))],
    "square": np.square,
    "to_layout": _unchanged,
    "to_memory_config": _unchanged,
    "transformer.chunked_scaled_dot_product_attention": chunked_attention,
    "transformer.paged_scaled_dot_product_attention_decode": decode_attention,
    "transpose": np.swapaxes,
    "typecast": _unchanged,
    "where": where,
}
"""The result is then rounded to the dtype that ttnn gives it."""

IN_PLACE = {
    "copy": (1, lambda source, target: np.copyto(target, source)),
    "experimental.paged_fill_cache": (0, fill_cache),
    "experimental.paged_update_cache": (0, update_cache),
    "fill": (0, lambda x, value, *, output_tensor: output_tensor.fill(value)),
}
"""With the index of the argument that changes."""
