"""Matrices of 4-bit floats (E2M1): MXFP4, whose scales are powers of two, and NVFP4, whose scales are float8.

A codebook holds integers, so its levels are twice the floats, and the scales are halved.
"""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from tokenplane import Array, InvalidInputError, QuantFormat, QuantizedArray
from tokenplane_engine.checkpoints.prequantized.bit_fields import unpack_unsigned
from tokenplane_engine.checkpoints.prequantized.parts import Parts, prefixes_of, quantized_weight
from tokenplane_engine.checkpoints.prequantized.scales import POWERS, finite, read_scales
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor
from tokenplane_engine.checkpoints.tensors import Weight

_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
MXFP4 = QuantFormat(bits=4, group_size=32, scale_dtype="bfloat16", codebook=_LEVELS)
NVFP4 = QuantFormat(bits=4, group_size=16, scale_dtype="float32", codebook=_LEVELS)


def claim_mxfp4(unclaimed: dict[str, StoredTensor]) -> dict[str, Weight]:
    """Join NAME_blocks, [experts, rows, groups, 16], and NAME_scales, as `quant_method` mxfp4 stores them."""
    matrices = {}
    for name in prefixes_of(unclaimed, "_blocks"):
        parts = Parts(unclaimed, name)
        matrices[name] = mxfp4_matrix(parts.take("_blocks", ["U8"], [3, 4]), parts.take("_scales", POWERS, [3]))
    return matrices


def mxfp4_matrix(packed: StoredTensor, scales: StoredTensor) -> Weight:
    return _matrix(MXFP4, packed, scales, lambda: read_scales(scales).astype(np.float32))


def nvfp4_matrix(packed: StoredTensor, scales: StoredTensor, divisor: StoredTensor) -> Weight:
    """`divisor` is the one float that all of the float8 `scales` are divided by."""
    if math.prod(divisor.shape) != 1:
        raise InvalidInputError(f"{divisor.name} has shape {list(divisor.shape)}, and must be one number")

    def load_scales() -> Array:
        dividends = scales.read().view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        with np.errstate(all="ignore"):
            return finite(dividends / read_scales(divisor).astype(np.float32).reshape(1), scales)

    return _matrix(NVFP4, packed, scales, load_scales)


def _matrix(
    format: QuantFormat, packed: StoredTensor, scales: StoredTensor, load_scales: Callable[[], Array]
) -> Weight:
    *outer, groups = scales.shape
    group_bytes = format.group_size // 2
    if packed.shape not in ((*outer, groups, group_bytes), (*outer, groups * group_bytes)):
        raise InvalidInputError(
            f"{packed.name} {list(packed.shape)} and {scales.name} {list(scales.shape)} "
            f"do not have one scale for every {format.group_size} weights"
        )
    rows, columns = math.prod(outer), groups * format.group_size

    def load() -> QuantizedArray:
        halves = (load_scales() / 2).astype(format.scale_dtype).reshape(rows, groups)
        values = unpack_unsigned(packed.read().reshape(rows, -1), 4, columns)
        return QuantizedArray(format=format, values=values, scales=halves)

    return quantized_weight(packed, format, (rows, columns), load)
