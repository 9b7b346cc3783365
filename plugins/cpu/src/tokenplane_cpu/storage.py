"""A buffer's storage, in the layout that the kernels want for its purpose."""

import ctypes
from contextlib import closing
from typing import Any

import numpy as np

from tokenplane import Array, BufferSpec, QuantFormat, QuantizedArray
from tokenplane_cpu.memory import Memory
from tokenplane_cpu.native import DTYPE_CODES, Format, Matrix, Pool, Program, QuantizedArrays


class Plain:
    """Row-major, as its shape says."""

    def __init__(self, spec: BufferSpec, memory: Memory) -> None:
        self._array = memory.streamed(spec.nbytes).view(spec.numpy_dtype).reshape(spec.shape)
        self.address: int = self._array.ctypes.data

    def write(self, data: Any, start: int) -> None:
        self._array[start : start + len(data)] = data

    def read(self, start: int, stop: int) -> Array:
        return self._array[start:stop].copy()


class Panels:
    """A matrix in panels, as `native/matrix.h` describes."""

    def __init__(self, spec: BufferSpec, memory: Memory, pool: Pool) -> None:
        self._spec = spec
        self._pool = pool
        format = spec.quantization
        if format is None:
            self.matrix = Matrix(None, *spec.shape, DTYPE_CODES[spec.dtype])
        else:
            self.matrix = Matrix(None, *spec.shape, 0, _native_format(format))
        size = ctypes.c_int64()
        pool.library.tp_matrix_bytes(self.matrix, ctypes.byref(size))
        orders, columns = format.column_orders if format else 0, spec.shape[1]
        self._bytes = memory.streamed(size.value + 4 * orders * columns)
        self.matrix.data = self._bytes.ctypes.data
        self._order = self._bytes[size.value :].view(np.int32).reshape(orders, columns)
        if orders:  # A product trusts them, even if the matrix is never written.
            self._order[:] = np.arange(columns)

    def write(self, data: Array | QuantizedArray, start: int) -> None:
        if not isinstance(data, QuantizedArray):
            self._run("pack", start, start + len(data), data.ctypes.data)
            return
        arrays = {name: np.ascontiguousarray(array) for name, array in data.arrays.items()}
        self._run("pack_quantized", _addresses(arrays))
        if data.order is not None:
            self._order[:] = data.order

    def read(self, start: int, stop: int) -> Array | QuantizedArray:
        format = self._spec.quantization
        if format is None:
            rows: Array = np.empty((stop - start, self._spec.shape[1]), self._spec.numpy_dtype)
            self._run("unpack", start, stop, rows.ctypes.data)
            return rows
        arrays = {name: np.empty(*layout) for name, layout in format.layout(self._spec.shape).items()}
        self._run("unpack_quantized", _addresses(arrays))
        if format.column_orders:
            arrays["order"][:] = self._order
        return QuantizedArray(format=format, **arrays)

    def copy_from(self, other: "Panels") -> None:
        self._bytes[:] = other._bytes

    def _run(self, operation: str, *arguments: object) -> None:
        with closing(Program(self._pool)) as program:
            program.add(operation, self.matrix, *arguments)
            program.run()


def _native_format(format: QuantFormat) -> Format:
    return Format(
        bits=format.bits,
        group_size=format.group_size,
        block_size=format.block_size,
        scale_dtype=DTYPE_CODES[format.scale_dtype],
        has_zeros=format.zero_points,
        has_offsets=format.offsets,
        factor_bits=format.factor_bits if format.supergroup_size else 0,
        has_codebook=format.codebook is not None,
        is_float8=format.float8,
        column_orders=format.column_orders,
        codebook=format.codebook or (),
    )


def _addresses(arrays: dict[str, Array]) -> QuantizedArrays:
    return QuantizedArrays(**{name: array.ctypes.data for name, array in arrays.items() if name != "order"})
