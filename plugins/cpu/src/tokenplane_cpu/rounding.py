"""Rounds float weights to the formats of the `quantization` option, as `native/rounding.cpp` does it."""

from contextlib import closing

import numpy as np

from tokenplane import Array, QuantFormat, QuantizedArray
from tokenplane_cpu.native import DTYPE_CODES, Matrix, Pool, Program
from tokenplane_cpu.storage import addresses, native_format

FORMATS = tuple(QuantFormat(bits=bits, group_size=size) for bits in (4, 8) for size in (32, 64))


def quantize(pool: Pool, matrix: Array, format: QuantFormat) -> QuantizedArray:
    """Round a contiguous matrix to one of `FORMATS`."""
    arrays = {name: np.empty(*layout) for name, layout in format.layout(matrix.shape).items()}
    source = Matrix(matrix.ctypes.data, *matrix.shape, DTYPE_CODES[matrix.dtype.name], native_format(format))
    with closing(Program(pool)) as program:
        program.add("quantize", source, addresses(arrays))
        program.run()
    return QuantizedArray(format=format, **arrays)
