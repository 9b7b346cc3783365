"""Widens the ggml types that no format holds at their own size, to one byte a weight with the same values.

In each of them a weight is a small integer times its group's scale. The `gguf` package decodes the weights, and
dividing by the scales gives those integers back. That takes 8 to 10 bits a weight, where floats would take 32.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenplane import Array, QuantFormat
from tokenplane_engine.checkpoints.gguf.blocks import Arrays, BlockType, Bytes, bit_fields, half

Scales: TypeAlias = NDArray[np.float32]


def decode(data: Bytes, type_name: str) -> Array:
    """Return the weights in whole blocks of any type that the package knows, as a flat float32 array."""
    import gguf

    with np.errstate(all="ignore"):  # A damaged block may hold any scale.
        return gguf.dequantize(data.reshape(-1), gguf.GGMLQuantizationType[type_name])


def _odd_multiples(scale: Array, codes: Array, divisor: int) -> Scales:
    """In the IQ types, a group's code n stands for 2n + 1 times its block's scale, over a divisor for the type."""
    return scale.astype(np.float32) * (2 * codes.astype(np.float32) + 1) / np.float32(divisor)


def _iq1_m(blocks: Bytes) -> Scales:
    # Each of four words has four codes of 3 bits, and above them a quarter of the block's float16 scale.
    words = blocks[:, 48:].view(np.uint16)
    quarters = (words >> 12) << np.array([0, 4, 8, 12], np.uint16)
    scale = quarters.sum(axis=1, dtype=np.uint16, keepdims=True).view(np.float16)
    codes = (words[:, :, None] >> np.array([0, 3, 6, 9], np.uint16)) & 7
    return _odd_multiples(scale, codes.reshape(len(blocks), -1), 8)


def _nvfp4(blocks: Bytes) -> Scales:
    from gguf.quants import NVFP4

    return NVFP4.ue4m3_to_fp32(blocks[:, :4]).astype(np.float32)


_GROUPS: dict[str, tuple[int, Callable[[Bytes], Scales]]] = {
    "IQ1_S": (32, lambda blocks: _odd_multiples(half(blocks, 0), (blocks[:, 35::2] >> 4) & 7, 8)),
    "IQ1_M": (16, _iq1_m),
    "IQ2_XXS": (32, lambda blocks: _odd_multiples(half(blocks, 0), blocks[:, 9::8] >> 4, 8)),
    "IQ2_XS": (16, lambda blocks: _odd_multiples(half(blocks, 0), bit_fields(blocks[:, 66:], 4, 1), 8)),
    "IQ2_S": (16, lambda blocks: _odd_multiples(half(blocks, 0), bit_fields(blocks[:, 74:], 4, 1), 8)),
    "IQ3_XXS": (32, lambda blocks: _odd_multiples(half(blocks, 0), blocks[:, 69::4] >> 4, 4)),
    "IQ3_S": (32, lambda blocks: _odd_multiples(half(blocks, 0), bit_fields(blocks[:, 106:], 4, 1), 1)),
    "TQ1_0": (256, lambda blocks: half(blocks, 52).astype(np.float32)),
    "TQ2_0": (256, lambda blocks: half(blocks, 64).astype(np.float32)),
    "NVFP4": (16, _nvfp4),
}
"""For each type, the size of a group, and a function that gives [blocks, groups of a block] scales."""


def _unpack(type_name: str, blocks: Bytes) -> Arrays:
    group_size, read_scales = _GROUPS[type_name]
    groups = decode(blocks, type_name).reshape(len(blocks), -1, group_size)
    with np.errstate(all="ignore"):
        scales = read_scales(blocks)
        groups /= np.where(scales == 0, np.float32(1), scales)[..., None]
        return {"scales": scales, "values": groups.astype(np.int8).reshape(len(blocks), -1)}


WIDENED_TYPES = {
    name: BlockType(QuantFormat(bits=8, group_size=group_size, scale_dtype="float32"), partial(_unpack, name))
    for name, (group_size, _) in _GROUPS.items()
}
