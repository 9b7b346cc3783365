"""Ops that split rows into heads, rotate the heads and merge them again."""

import numpy as np

from tests.plugins.ttnn.shadow.arithmetic import PASSES, Arithmetic
from tests.plugins.ttnn.shadow.formats import TILE
from tests.plugins.ttnn.shadow.violation import require


def split_heads(x, input_kv=None, *, num_heads, num_kv_heads=None, transpose_k_heads=True):
    """A row is the query heads, then the key heads, then the value heads. With no KV heads it gives queries only."""
    if num_kv_heads is None:
        num_kv_heads = num_heads
    if input_kv is not None:
        x = np.concatenate([x, input_kv], axis=-1)
    count = num_heads + 2 * num_kv_heads
    require(x.shape[3] % (count * TILE) == 0, "a head is whole tiles")
    heads = x.reshape(len(x), x.shape[2], count, -1).swapaxes(1, 2)
    if not num_kv_heads:
        return heads
    queries, keys, values = np.split(heads, [num_heads, num_heads + num_kv_heads], axis=1)
    return queries, keys.swapaxes(2, 3) if transpose_k_heads else keys, values


def merge_heads(x):
    require(x.shape[3] % TILE == 0, "a head is whole tiles")
    return x.swapaxes(1, 2).reshape(len(x), 1, x.shape[2], -1)


def rotate(x, cos, sin, *, is_decode_mode, call=None):
    """`x` is [1, heads, rows, size] with a row of angles for each row, or in decode mode [1, rows, heads, size]."""
    if is_decode_mode:  # The first row of each tile serves all the heads.
        cos, sin = cos[:, : x.shape[1], :1], sin[:, : x.shape[1], :1]
    require(x.shape[3] == TILE or x.shape[3] % (2 * TILE) == 0, "a rotated head has 32 columns, or a multiple of 64")
    low, high = np.split(x, 2, axis=-1)
    arithmetic = Arithmetic.of(call, Arithmetic(PASSES["HiFi4"], float32_sums=False))
    return arithmetic.add(arithmetic.multiply(x, cos), arithmetic.multiply(np.concatenate([-high, low], axis=-1), sin))


RETURNING = {
    "experimental.nlp_concat_heads": merge_heads,
    "experimental.nlp_create_qkv_heads": split_heads,
    "experimental.rotary_embedding_hf": rotate,
}
