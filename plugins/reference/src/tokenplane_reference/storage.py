"""A buffer's storage: one array of its logical shape."""

import copy
import math
import mmap
from typing import cast

import numpy as np

from tokenplane import Array, Buffer, BufferSpec, OutOfMemoryError, Purpose, QuantizedArray
from tokenplane_reference.int8_cache import Int8Cache


def footprint(spec: BufferSpec) -> int:
    """The bytes that a buffer may come to take here, where a weight is also kept as float32."""
    elements = math.prod(spec.shape)
    if spec.quantization:  # A value takes a byte here, whatever its bits.
        return spec.nbytes + (8 - spec.quantization.bits) * elements // 8 + 4 * elements
    if spec.purpose is Purpose.WEIGHT and spec.dtype != "float32":
        return spec.nbytes + 4 * elements
    return spec.nbytes


class Storage:
    def __init__(self, spec: BufferSpec) -> None:
        self._spec = spec
        self._quantized: QuantizedArray | None = None
        self._widened: Array | None = None
        self.array: Array = _untouched(spec) if spec.quantization is None else np.zeros(spec.shape, np.float32)

    def write(self, data: Array | QuantizedArray, start: int) -> None:
        self._widened = None
        if isinstance(data, QuantizedArray):
            self._quantized, self.array = copy.deepcopy(data), data.dequantize()
        else:
            self.array[start : start + len(data)] = data

    def read(self, start: int, stop: int) -> Array | QuantizedArray:
        format = self._spec.quantization
        if format is None:
            return self.array[start:stop].copy()
        if self._quantized is not None:
            return copy.deepcopy(self._quantized)
        arrays = {name: np.zeros(*layout) for name, layout in format.layout(self._spec.shape).items()}
        if "order" in arrays:
            arrays["order"][:] = np.arange(self._spec.shape[1])
        return QuantizedArray(format=format, **arrays)

    def weight(self) -> Array:
        """The matrix as float32. It is kept, since widening it costs more than a product with it."""
        if self._widened is None:
            self._widened = self.array.astype(np.float32, copy=False)
        return self._widened


def array_of(buffer: Buffer) -> Array:
    """The array that holds a buffer, which a kernel may change."""
    array: Array = buffer.handle.array
    return array


def _untouched(spec: BufferSpec) -> Array:
    if spec.purpose is not Purpose.PAGED_KV:
        return np.zeros(spec.shape, spec.numpy_dtype)
    # NumPy asks for huge pages, with which one token would commit megabytes of each layer's cache.
    try:
        pages = mmap.mmap(-1, spec.nbytes, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise OutOfMemoryError(f"reference cannot map {spec}: {error}") from error
    memory = np.frombuffer(pages, np.uint8)
    if spec.dtype == "int8":
        return cast(Array, Int8Cache(memory, spec.shape))  # Transfers and kernels only index a cache.
    return memory.view(spec.numpy_dtype).reshape(spec.shape)
