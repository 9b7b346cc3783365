"""The driver's calls that encode tensor maps, under the rules in cuda.h. They share no code with the plugin."""

import ctypes
import struct
from typing import Any

from tests.plugins.cuda.emulator.entry_points import entry
from tests.plugins.cuda.emulator.gpu import Gpu, require

# By the values of cuda.h's enumerations.
_BITS = (8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4, 6)
_FLOATING, _U4_IN_8, _U4_IN_16, _U6_IN_16 = range(6, 13), 13, 14, 15
_ROUNDED_ON_LOAD = (10, 11, 12)
_SWIZZLE_BYTES = (0, 32, 64, 128, 128, 128, 128)
_PADDED_SWIZZLES = {_U4_IN_16: (0, 3, 4), _U6_IN_16: (0, 3, 4, 6)}
_INTERLEAVE_32, _SWIZZLE_32 = 2, 1
_BIT_85 = 1 << 21  # In the descriptor's second word.


def _array(kind: Any, address: int, count: int) -> list[int]:
    return list((kind * count).from_address(address))


@entry("qiuqqqqqiiii")
def cuTensorMapEncodeTiled(
    gpu: Gpu, target: int, dtype: int, rank: int, address: int, sizes: int, strides: int, sides: int, *rest: int
) -> None:
    tensor = _Tensor(gpu, target, dtype, rank, address, sizes, strides, *rest)
    box = _array(ctypes.c_uint32, sides, rank)
    require(all(1 <= side <= 256 for side in box), "a side of the box is not from 1 to 256")
    require(tensor.interleave or box[0] * _BITS[dtype] % 128 == 0, "the inner box is no multiple of 16 bytes")
    tensor.write(box, [], [])


@entry("qiuqqqqquuqiiii")
def cuTensorMapEncodeIm2col(
    gpu: Gpu, target: int, dtype: int, rank: int, address: int, sizes: int, strides: int, *rest: int
) -> None:
    lower_corner, upper_corner, channels, pixels, *options = rest
    require(rank >= 3, "the rank is below 3")
    tensor = _Tensor(gpu, target, dtype, rank, address, sizes, strides, *options)
    lower, upper = (_array(ctypes.c_int32, corner, rank - 2) for corner in (lower_corner, upper_corner))
    limit = {3: 32768, 4: 128, 5: 16}[rank]
    require(all(-limit <= offset < limit for offset in lower + upper), "a corner's offset is out of range")
    require(all(tensor.sizes[1 + i] + upper[i] - lower[i] > 0 for i in range(rank - 2)), "the box has no area")
    require(1 <= channels <= 256 and 1 <= pixels <= 1024, "too many channels or pixels, or none")
    tensor.write([channels, pixels], lower, upper)


class _Tensor:
    """The arguments that both kinds take."""

    def __init__(
        self, gpu: Gpu, target: int, dtype: int, rank: int, address: int, sizes: int, strides: int, *options: int
    ) -> None:
        steps, self.interleave, self._swizzle, promotion, self._fill = options
        self._target, self._dtype, self._address = target, dtype, address
        # As NVIDIA's release notes say, Blackwell's driver sets it even for a tensor that is too small for it.
        self._flags = _BIT_85 if gpu.capability >= 100 else 0
        require(gpu.capability >= 90, "tensor maps need compute capability 9.0", "NOT_SUPPORTED")
        require(target % 64 == 0, "the tensor map is not aligned to 64 bytes")
        enumerations = ((dtype, len(_BITS)), (self.interleave, 3), (self._swizzle, 7), (promotion, 4), (self._fill, 2))
        require(all(0 <= value < count for value, count in enumerations), "an enumeration is out of range")
        require((3 if self.interleave else 1) <= rank <= 5, "the rank is out of range")
        self.sizes, self._strides = _array(ctypes.c_uint64, sizes, rank), _array(ctypes.c_uint64, strides, rank - 1)
        self._steps = _array(ctypes.c_uint32, steps, rank)
        alignment = 32 if self.interleave == _INTERLEAVE_32 or dtype in _PADDED_SWIZZLES else 16
        require(address and address % alignment == 0, "the tensor's address is misaligned")
        require(all(1 <= size <= 2**32 for size in self.sizes), "a dimension is out of range")
        require(
            self.sizes[0] % {_U4_IN_8: 2, _U4_IN_16: 128, _U6_IN_16: 128}.get(dtype, 1) == 0,
            "a packed dimension is ragged",
        )
        require(
            all(stride < 2**40 and stride % alignment == 0 for stride in self._strides),
            "a stride is out of range or misaligned",
        )
        bit_strides = [_BITS[dtype], *(8 * stride for stride in self._strides)]
        require(
            all(bit_strides[i + 1] >= bit_strides[i] * self.sizes[i] for i in range(rank - 1)),
            "a stride does not span the dimension below",
        )
        require(all(1 <= step <= 8 for step in self._steps), "an element stride is out of range")
        require(
            self.interleave != _INTERLEAVE_32 or self._swizzle == _SWIZZLE_32,
            "the interleave needs the 32-byte swizzle",
        )
        require(self._swizzle in _PADDED_SWIZZLES.get(dtype, range(7)), "the packed type does not take this swizzle")
        require(dtype != _U6_IN_16 or not self.interleave, "the packed type cannot be interleaved")
        require(not self._fill or dtype in _FLOATING, "NaN fill needs a floating type")

    def write(self, box: list[int], lower: list[int], upper: list[int]) -> None:
        """As `TensorMap` in machine/async_copies.cpp."""
        bits, swizzle_bytes = _BITS[self._dtype], _SWIZZLE_BYTES[self._swizzle]
        require(self._dtype not in _PADDED_SWIZZLES or box[0] == 128, "the packed type needs an inner box of 128")
        require(
            self.interleave or not swizzle_bytes or box[0] * bits <= 8 * swizzle_bytes,
            "the inner box is wider than the swizzle",
        )
        emulated = bits >= 8 and self._dtype not in _ROUNDED_ON_LOAD and not self.interleave and self._swizzle <= 3
        emulated = emulated and box[0] * bits % 128 == 0 and swizzle_bytes in (0, box[0] * bits // 8)

        def padded(values: list[int], count: int) -> list[int]:
            return values + [0] * (count - len(values))

        encoded = struct.pack(
            "8s11Q5H6h10B", b"TENSMAP" if emulated else b"OPAQUE", self._flags, self._address, *padded(self.sizes, 5),
            *padded(self._strides, 4), *padded(box, 5), *padded(lower, 3), *padded(upper, 3), *padded(self._steps, 5),
            len(self.sizes), bits // 8, swizzle_bytes, bool(lower), self._fill,
        )  # fmt: skip
        ctypes.memmove(self._target, encoded, 128)
