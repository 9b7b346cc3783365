"""The packed layout of a matrix: the bytes of the arrays that it is written as, one after the other."""

import math

import numpy as np

from tokenplane import Array, BufferSpec, PackedLayout, QuantizedArray


def packed_layout(spec: BufferSpec) -> PackedLayout:
    nbytes = spec.nbytes
    if spec.quantization:
        nbytes = sum(
            math.prod(shape) * dtype.itemsize for shape, dtype in spec.quantization.layout(spec.shape).values()
        )
    return PackedLayout(key="reference, version 1", nbytes=nbytes)


def pack(matrix: Array | QuantizedArray) -> Array:
    arrays = matrix.arrays.values() if isinstance(matrix, QuantizedArray) else [matrix]
    return np.concatenate([array.reshape(-1).view(np.uint8) for array in arrays])


def unpack(spec: BufferSpec, data: Array) -> Array | QuantizedArray:
    """`QuantizedArray` refuses values and column orders that are out of range."""
    if spec.quantization is None:
        return data.view(spec.numpy_dtype).reshape(spec.shape)
    arrays = {}
    for name, (shape, dtype) in spec.quantization.layout(spec.shape).items():
        size = math.prod(shape) * dtype.itemsize
        arrays[name], data = data[:size].view(dtype).reshape(shape), data[size:]
    return QuantizedArray(format=spec.quantization, **arrays)
