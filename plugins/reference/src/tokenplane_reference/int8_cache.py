"""The storage of an int8 KV cache."""

import math
from typing import Any

import numpy as np

from tokenplane import DTYPES, Array, dequantize_kv, quantize_kv


class Int8Cache:
    """Integers and scales that are indexed like a float32 array of [blocks, KV heads, block size, head size].

    An index selects whole vectors, so it never names the last axis. What is assigned is rounded.
    """

    def __init__(self, memory: Array, shape: tuple[int, ...]) -> None:
        """`memory` is the bytes to keep them in."""
        scale_bytes = math.prod(shape[:-1]) * DTYPES["bfloat16"].itemsize
        self.scales = memory[:scale_bytes].view(DTYPES["bfloat16"]).reshape(shape[:-1])
        self.integers = memory[scale_bytes:].view(np.int8).reshape(shape)

    def __getitem__(self, index: Any) -> Array:
        return dequantize_kv(self.integers[index], self.scales[index])

    def __setitem__(self, index: Any, vectors: Array) -> None:
        self.integers[index], self.scales[index] = quantize_kv(vectors)
