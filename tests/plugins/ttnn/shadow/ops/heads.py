"""Ops that split rows into heads, rotate the heads and merge them again."""

import numpy as np

from tests.plugins.ttnn.shadow.formats import TILE
from tests.plugins.ttnn.shadow.violation import require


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


RETURNING = {
    "experimental.nlp_concat_heads": merge_heads,
    "experimental.nlp_create_qkv_heads": split_heads,
    "experimental.rotary_embedding_hf": rotate,
}
