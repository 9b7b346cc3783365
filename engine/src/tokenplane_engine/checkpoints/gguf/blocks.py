"""Unpacks ggml's quantised blocks into the contract's formats. Every weight keeps exactly its value.

Each unpacker takes [blocks, bytes of a block], and gives the arrays of a `QuantizedArray` with one row for each block.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenplane import DTYPES, Array, QuantFormat

Bytes: TypeAlias = NDArray[np.uint8]
Arrays: TypeAlias = dict[str, Array]


class BlockType(NamedTuple):
    format: QuantFormat
    unpack: Callable[[Bytes], Arrays]


def bit_fields(packed: Bytes, bits: int, run: int) -> NDArray[np.int8]:
    """Spread fields of `bits` over a byte each.

    ggml packs `run` bytes at a time: their lowest fields are the first `run` values, and so on upwards.
    """
    # NumPy is slow on short rows, so the shifts see one flat array, and each row or run is copied as one item.
    words = np.ascontiguousarray(packed.view(f"V{packed.shape[1]}")).reshape(-1).view(np.uint16)
    mask = np.uint16(0x0101 * ((1 << bits) - 1))
    runs = np.empty((packed.size // run, 8 // bits), f"V{run}")
    for field in range(8 // bits):
        runs[:, field] = ((words >> np.uint16(field * bits)) & mask).view(runs.dtype)
    return runs.view(np.int8).reshape(len(packed), -1)


def half(blocks: Bytes, start: int) -> NDArray[np.float16]:
    """Return the float16 at byte `start` of each block."""
    return blocks[:, start : start + 2].view(np.float16)


def _five_bits(packed: Bytes) -> NDArray[Any]:
    """Join 4 bytes of top bits with the 16 bytes of low bits after them."""
    top = np.unpackbits(packed[:, :4].reshape(-1), bitorder="little").view(np.int8).reshape(len(packed), -1)
    return bit_fields(packed[:, 4:], 4, 16) + 16 * top


def _six_bit_factors(packed: Bytes) -> Arrays:
    """Unpack 8 scale factors and 8 offset factors from 12 bytes.

    The first four of each have a byte to themselves. The others have their top two bits in those bytes' spare room.
    """
    first, rest = packed[:, :8], packed[:, 8:]
    early = (first & 63).view(np.int8)
    late = bit_fields(rest, 4, 4) + 16 * (first >> 6).view(np.int8)
    return {
        "scale_factors": np.hstack([early[:, :4], late[:, :4]]),
        "offset_factors": np.hstack([early[:, 4:], late[:, 4:]]),
    }


def _q8_0(blocks: Bytes) -> Arrays:
    return {"scales": half(blocks, 0), "values": blocks[:, 2:].view(np.int8)}


def _q4_0(blocks: Bytes) -> Arrays:
    return {"scales": half(blocks, 0), "values": bit_fields(blocks[:, 2:], 4, 16) - 8}


def _q4_1(blocks: Bytes) -> Arrays:
    return {"scales": half(blocks, 0), "offsets": half(blocks, 2), "values": bit_fields(blocks[:, 4:], 4, 16)}


def _q5_0(blocks: Bytes) -> Arrays:
    return {"scales": half(blocks, 0), "values": _five_bits(blocks[:, 2:]) - 16}


def _q5_1(blocks: Bytes) -> Arrays:
    return {"scales": half(blocks, 0), "offsets": half(blocks, 2), "values": _five_bits(blocks[:, 4:])}


def _q2_k(blocks: Bytes) -> Arrays:
    factors = bit_fields(blocks[:, :16], 4, 16)
    return {
        "scale_factors": factors[:, :16],
        "offset_factors": factors[:, 16:],
        "values": bit_fields(blocks[:, 16:80], 2, 32),
        "scales": half(blocks, 80),
        "offsets": -half(blocks, 82),
    }


def _q3_k(blocks: Bytes) -> Arrays:
    return {
        "values": 4 * bit_fields(blocks[:, :32], 1, 32) + bit_fields(blocks[:, 32:96], 2, 32) - 4,
        "scale_factors": bit_fields(blocks[:, 96:104], 4, 8) + 16 * bit_fields(blocks[:, 104:108], 2, 4) - 32,
        "scales": half(blocks, 108),
    }


def _q4_k(blocks: Bytes) -> Arrays:
    return {
        "scales": half(blocks, 0),
        "offsets": -half(blocks, 2),
        **_six_bit_factors(blocks[:, 4:16]),
        "values": bit_fields(blocks[:, 16:], 4, 32),
    }


def _q5_k(blocks: Bytes) -> Arrays:
    return {
        "scales": half(blocks, 0),
        "offsets": -half(blocks, 2),
        **_six_bit_factors(blocks[:, 4:16]),
        "values": 16 * bit_fields(blocks[:, 16:48], 1, 32) + bit_fields(blocks[:, 48:], 4, 32),
    }


def _q6_k(blocks: Bytes) -> Arrays:
    return {
        "values": bit_fields(blocks[:, :128], 4, 64) + 16 * bit_fields(blocks[:, 128:192], 2, 32) - 32,
        "scale_factors": blocks[:, 192:208].view(np.int8),
        "scales": half(blocks, 208),
    }


def _iq4_nl(blocks: Bytes) -> Arrays:
    return {"scales": half(blocks, 0), "values": bit_fields(blocks[:, 2:], 4, 16)}


def _iq4_xs(blocks: Bytes) -> Arrays:
    return {
        "scales": half(blocks, 0),
        "scale_factors": 16 * bit_fields(blocks[:, 2:4], 2, 1) + bit_fields(blocks[:, 4:8], 4, 1) - 32,
        "values": bit_fields(blocks[:, 8:], 4, 16),
    }


def _mxfp4(blocks: Bytes) -> Arrays:
    # A block's scale is 2 ** (exponent - 127). The codebook's levels are doubled to be integers, so it is halved.
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return {"scales": scales.astype(DTYPES["bfloat16"]), "values": bit_fields(blocks[:, 1:], 4, 16)}


@functools.cache
def native_types() -> dict[str, BlockType]:
    """Return the types that stay as small as they are in the file, by ggml's names."""
    from gguf.quants import IQ4_NL, MXFP4

    def blocks_of_32(bits: int, **terms: Any) -> QuantFormat:
        return QuantFormat(bits=bits, group_size=32, **terms)

    def blocks_of_256(bits: int, group_size: int, **terms: Any) -> QuantFormat:
        return QuantFormat(bits=bits, group_size=group_size, supergroup_size=256, **terms)

    return {
        "Q8_0": BlockType(blocks_of_32(8), _q8_0),
        "Q4_0": BlockType(blocks_of_32(4), _q4_0),
        "Q4_1": BlockType(blocks_of_32(4, offsets=True), _q4_1),
        "Q5_0": BlockType(blocks_of_32(5), _q5_0),
        "Q5_1": BlockType(blocks_of_32(5, offsets=True), _q5_1),
        "Q2_K": BlockType(blocks_of_256(2, 16, offsets=True, factor_bits=4), _q2_k),
        "Q3_K": BlockType(blocks_of_256(3, 16), _q3_k),
        "Q4_K": BlockType(blocks_of_256(4, 32, offsets=True), _q4_k),
        "Q5_K": BlockType(blocks_of_256(5, 32, offsets=True), _q5_k),
        "Q6_K": BlockType(blocks_of_256(6, 16), _q6_k),
        "IQ4_NL": BlockType(blocks_of_32(4, codebook=IQ4_NL.kvalues), _iq4_nl),
        "IQ4_XS": BlockType(blocks_of_256(4, 32, codebook=IQ4_NL.kvalues), _iq4_xs),
        "MXFP4": BlockType(blocks_of_32(4, codebook=MXFP4.kvalues, scale_dtype="bfloat16"), _mxfp4),
    }
