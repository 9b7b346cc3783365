"""The int8 KV cache: the key or the value of one token and one KV head is 8-bit integers times one scale.

The scale is a bfloat16, so each integer times it is exact in float32, and the largest magnitude always becomes 127.
Rounding is therefore idempotent, and blocks can travel as plain float32 arrays with nothing lost.
"""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

SCALE_DTYPE: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
_LARGEST_INTEGER = np.float32(127)
_SMALLEST_SCALE = np.float32(2.0**-64)
"""It keeps a vector of zeros from a division by zero, and kernels from subnormal numbers."""


def quantize_kv(vectors: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Round [..., head size] as an int8 KV cache does, and return the int8 integers and the bfloat16 scales [...].

    A scale is the vector's largest magnitude over 127, rounded to nearest, and at least 2⁻⁶⁴. Each integer is the
    nearest to its element over that scale. A vector that is not finite gets zeros, and a scale of NaN.
    """
    vectors = np.asarray(vectors, np.float32)
    largest = np.abs(vectors).max(axis=-1, keepdims=True)
    is_finite = np.isfinite(largest)
    scales = np.where(is_finite, np.maximum(largest / _LARGEST_INTEGER, _SMALLEST_SCALE), np.nan).astype(SCALE_DTYPE)
    integers = np.where(is_finite, np.rint(vectors / scales.astype(np.float32)), 0)
    return integers.astype(np.int8), scales[..., 0]


def dequantize_kv(integers: NDArray[Any], scales: NDArray[Any]) -> NDArray[Any]:
    """The float32 vectors that the results of `quantize_kv` stand for. Quantising them again changes nothing."""
    with np.errstate(over="ignore", invalid="ignore"):  # A slot that was never written may hold any bits.
        vectors: NDArray[Any] = integers * scales.astype(np.float32)[..., None]
    return vectors
