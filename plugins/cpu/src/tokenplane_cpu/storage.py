"""A buffer's storage, in the layout that the kernels want for its purpose."""

import ctypes
from contextlib import closing
from typing import Any

import numpy as np

from tokenplane import Array, BufferSpec, InvalidInputError, PackedLayout, QuantFormat, QuantizedArray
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
        self.matrix = _native_matrix(spec)
        self._place(memory.streamed(_stored_bytes(spec, pool)))
        if len(self._order):  # A product trusts them, even if the matrix is never written.
            self._order[:] = np.arange(spec.shape[1])

    def write(self, data: Array | QuantizedArray, start: int) -> None:
        if not isinstance(data, QuantizedArray):
            self._run("pack", start, start + len(data), data.ctypes.data)
            return
        arrays = {name: np.ascontiguousarray(array) for name, array in data.arrays.items()}
        self._run("pack_quantized", addresses(arrays))
        if data.order is not None:
            self._order[:] = data.order

    def read(self, start: int, stop: int) -> Array | QuantizedArray:
        format = self._spec.quantization
        if format is None:
            rows: Array = np.empty((stop - start, self._spec.shape[1]), self._spec.numpy_dtype)
            self._run("unpack", start, stop, rows.ctypes.data)
            return rows
        arrays = {name: np.empty(*layout) for name, layout in format.layout(self._spec.shape).items()}
        self._run("unpack_quantized", addresses(arrays))
        if format.column_orders:
            arrays["order"][:] = self._order
        return QuantizedArray(format=format, **arrays)

    def copy_from(self, other: "Panels") -> None:
        self._bytes[:] = other._bytes

    def read_packed(self) -> Array:
        return self._bytes.copy()

    def adopt(self, data: Array) -> None:
        """Use `data` in place of its own memory.

        Only column orders need a check. Any bytes are valid values, and a panel has room for all its chunks however
        its header says that they are compressed.
        """
        self._place(data)
        if len(self._order) and (np.sort(self._order) != np.arange(self._spec.shape[1])).any():
            raise InvalidInputError(f"the packed bytes of {self._spec} have a column order that is no permutation")

    def _place(self, data: Array) -> None:
        self._bytes = data
        self.matrix.data = data.ctypes.data
        orders = data[len(data) - _order_bytes(self._spec) :]
        self._order = orders.view(np.int32).reshape(-1, self._spec.shape[1])

    def _run(self, operation: str, *arguments: object) -> None:
        with closing(Program(self._pool)) as program:
            program.add(operation, self.matrix, *arguments)
            program.run()


def packed_layout(spec: BufferSpec, pool: Pool) -> PackedLayout:
    """Name the layout of a matrix's panels. Instruction sets of one width have the same."""
    version, lanes, compressed = (ctypes.c_int32() for _ in range(3))
    pool.library.tp_matrix_layout(_native_matrix(spec), *map(ctypes.byref, (version, lanes, compressed)))
    key = f"cpu, version {version.value}, {lanes.value} lanes"
    if compressed.value:
        key += ", compressed"
    return PackedLayout(key=key, nbytes=_stored_bytes(spec, pool))


def _stored_bytes(spec: BufferSpec, pool: Pool) -> int:
    panels = ctypes.c_int64()
    pool.library.tp_matrix_bytes(_native_matrix(spec), ctypes.byref(panels))
    return panels.value + _order_bytes(spec)


def _order_bytes(spec: BufferSpec) -> int:
    return 4 * spec.quantization.column_orders * spec.shape[1] if spec.quantization else 0


def _native_matrix(spec: BufferSpec) -> Matrix:
    if spec.quantization is None:
        return Matrix(None, *spec.shape, DTYPE_CODES[spec.dtype])
    return Matrix(None, *spec.shape, 0, native_format(spec.quantization))


def native_format(format: QuantFormat) -> Format:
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


def addresses(arrays: dict[str, Array]) -> QuantizedArrays:
    return QuantizedArrays(**{name: array.ctypes.data for name, array in arrays.items() if name != "order"})
