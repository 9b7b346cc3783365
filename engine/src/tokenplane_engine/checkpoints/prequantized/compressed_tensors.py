"""Checkpoints of the compressed-tensors format, which LLM Compressor writes.

A matrix is either MODULE.weight, with one value in each byte, or MODULE.weight_packed. Its scales and its other parts
have names that start with MODULE.weight_.
"""

import math
from collections.abc import Iterable

import attrs

from tokenplane import Array, InvalidInputError, QuantFormat, QuantizedArray, UnsupportedError
from tokenplane_engine.checkpoints.prequantized.bit_fields import unpack_signed, word_count
from tokenplane_engine.checkpoints.prequantized.column_order import read_column_order, require_order
from tokenplane_engine.checkpoints.prequantized.compressed_schemes import Scheme, read_schemes
from tokenplane_engine.checkpoints.prequantized.float4 import mxfp4_matrix, nvfp4_matrix
from tokenplane_engine.checkpoints.prequantized.float8 import FLOAT8, float8_matrices, float8_matrix
from tokenplane_engine.checkpoints.prequantized.parts import FLOATS, Parts, only_fit, prefixes_of, quantized_weight
from tokenplane_engine.checkpoints.prequantized.scales import POWERS, Grid, read_scales, scale_dtype
from tokenplane_engine.checkpoints.prequantized.settings import Keys
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor
from tokenplane_engine.checkpoints.tensors import Weight

_INDICES = ("I32", "I64")


@attrs.frozen
class CompressedTensorsReader:
    schemes: frozenset[Scheme]

    @staticmethod
    def from_config(keys: Keys) -> "CompressedTensorsReader":
        return CompressedTensorsReader(read_schemes(keys))

    def __call__(self, unclaimed: dict[str, StoredTensor]) -> dict[str, Weight]:
        matrices = {}
        for name in float8_matrices(unclaimed):
            parts = Parts(unclaimed, name)
            matrices[name] = float8_matrix(parts, "_scale", [scheme.block for scheme in self._of_type("float", 8)])
            _drop_zero_points(parts)
        for name in [name for name, tensor in unclaimed.items() if tensor.code == "I8" and name.endswith(".weight")]:
            parts = Parts(unclaimed, name)
            values = parts.take("", ["I8"], [2, 3])
            matrices[name] = _integer_matrix(parts, values, values.shape, self._of_type("int"))
        for name in prefixes_of(unclaimed, "_packed"):
            matrices[name] = self._packed_matrix(Parts(unclaimed, name))
        return matrices

    def _of_type(self, type: str, bits: int | None = None) -> list[Scheme]:
        return [scheme for scheme in self.schemes if scheme.type == type and bits in (None, scheme.bits)]

    def _packed_matrix(self, parts: Parts) -> Weight:
        packed = parts.take("_packed", ["I32", "U8"] if self._of_type("float", 4) else ["I32"])
        if packed.code == "U8":
            return _float4_matrix(parts, packed)
        rows, columns = _read_shape(parts)
        schemes = [one for one in self._of_type("int") if packed.shape == (rows, word_count(columns, one.bits))]
        return _integer_matrix(parts, packed, (rows, columns), schemes)


def _read_shape(parts: Parts) -> list[int]:
    stored = parts.take("_shape", _INDICES, [1])
    if stored.shape != (2,) or min(shape := stored.read().tolist()) < 1:
        raise InvalidInputError(f"{stored.name} must hold two positive integers")
    return list(shape)


def _float4_matrix(parts: Parts, packed: StoredTensor) -> Weight:
    _drop_zero_points(parts)
    if "_global_scale" in parts or parts.unclaimed.get(f"{parts.prefix}_scale", packed).code == FLOAT8:
        return nvfp4_matrix(packed, parts.take("_scale", [FLOAT8]), parts.take("_global_scale", FLOATS, range(3)))
    return mxfp4_matrix(packed, parts.take("_scale", POWERS))


def _integer_matrix(parts: Parts, values: StoredTensor, shape: tuple[int, ...], schemes: Iterable[Scheme]) -> Weight:
    """Claim the other parts of `values`, which are packed or else one to a byte. `shape` may be that of a stack."""
    stack, is_packed = shape[:-2], values.code == "I32"
    scales = parts.take("_scale", FLOATS, range(4))
    g_idx = parts.optional("_g_idx", _INDICES, [1])
    grids = {scheme: Grid.over(shape, scheme.block) for scheme in schemes}
    fits = [scheme for scheme, grid in grids.items() if grid.fits(scales, stack)]
    grid = only_fit((grids[scheme] for scheme in fits), values, scales)
    # A byte means the same at any width, so the widest format holds it.
    bits = only_fit((scheme.bits for scheme in fits), values) if is_packed else max(scheme.bits for scheme in fits)
    if all(scheme.reordered for scheme in fits):
        require_order(g_idx, grid, f"{parts.prefix}_g_idx", "actorder")

    zeros = None
    if all(scheme.symmetric for scheme in fits):
        _drop_zero_points(parts)
    elif "_zero_point" in parts or not any(scheme.symmetric for scheme in fits):
        zeros = parts.take("_zero_point", ["I8", "I32"], range(4))
        packed_shape = (*stack, word_count(grid.shape[0], bits), grid.shape[1])
        if not (grid.fits(zeros, stack) if zeros.code == "I8" else not stack and zeros.shape == packed_shape):
            raise InvalidInputError(f"{zeros.name} has shape {list(zeros.shape)}, which does not fit its scales")
    format = QuantFormat(
        bits=bits,
        group_size=grid.group_size,
        scale_dtype=scale_dtype(scales),
        zero_points=zeros is not None,
        column_orders=0 if read_column_order(g_idx, grid) is None else 1,
    )
    rows = math.prod(shape[:-1])

    def load_values(order: Array | None) -> Array:
        if is_packed:
            return unpack_signed(values.read(), bits, grid.columns, order)
        matrix = values.read().reshape(rows, grid.columns)
        return matrix if order is None else matrix.take(order, axis=1)

    def load() -> QuantizedArray:
        order = read_column_order(g_idx, grid)
        return QuantizedArray(
            format=format,
            scales=grid.spread(read_scales(scales)),
            zeros=None if zeros is None else grid.spread(_read_zero_points(zeros, bits, grid)),
            values=load_values(order),
            order=None if order is None else order[None],
        )

    return quantized_weight(values, format, (rows, grid.columns), load)


def _read_zero_points(zeros: StoredTensor, bits: int, grid: Grid) -> Array:
    """Packed ones have those of neighbouring rows in each word."""
    return zeros.read() if zeros.code == "I8" else unpack_signed(zeros.read().T, bits, grid.shape[0]).T


def _drop_zero_points(parts: Parts) -> None:
    """Early releases stored zero points of 0 for a symmetric matrix."""
    zeros = parts.optional("_zero_point", ["I8", "U8", FLOAT8, *FLOATS], range(4))
    if zeros and zeros.load_bytes().any():
        raise UnsupportedError(f"{zeros.name} is not 0, but its quantization_config says that it is symmetric")
