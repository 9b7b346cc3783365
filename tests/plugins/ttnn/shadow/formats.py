"""The chip's number formats."""

import ml_dtypes
import numpy as np

TILE = 32
BLOCK_FLOAT_BITS = {"bfloat8_b": 7, "bfloat4_b": 3}
"""Each 16 values of a row share their largest exponent, under which each keeps so many bits."""


def rounded(x, dtype):
    """`x` as a tensor of `dtype` holds it. Floats stay float32."""
    if dtype == "bfloat16":
        return np.asarray(x, np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)
    if dtype not in BLOCK_FLOAT_BITS:
        return np.array(x, dtype, order="C")
    bits, width = BLOCK_FLOAT_BITS[dtype], x.shape[-1]
    groups = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -width % 16)]).reshape(*x.shape[:-1], -1, 16)
    step = np.ldexp(1.0, np.frexp(np.abs(groups).max(axis=-1, keepdims=True))[1] - bits)
    largest = 2**bits - 1
    packed = np.rint(groups / step).clip(-largest, largest) * step
    return packed.reshape(*x.shape[:-1], -1)[..., :width].astype(np.float32)
