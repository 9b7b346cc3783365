"""How a buffer's contents lie in memory. numbers.cuh, simple_weights.cuh and int8_cache.cuh read the same."""

import math

import attrs
import numpy as np

import tokenplane as tp
from tokenplane_cuda.general_layout import GeneralQuantized
from tokenplane_cuda.known_values import WEIGHT_FORMATS

_STORED_AS_GIVEN = (tp.Purpose.LORA_PAGES, tp.Purpose.RECURRENT_STATE, tp.Purpose.CONV_STATE)


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


@attrs.frozen
class Plain:
    """Row-major. The last axis of a float matrix is padded to 8 elements, for 16-byte loads and for TMA."""

    spec: tp.BufferSpec
    pitch: int
    row_bytes: int

    @classmethod
    def of(cls, spec: tp.BufferSpec) -> "Plain":
        pitch, size = spec.shape[-1], spec.numpy_dtype.itemsize
        if len(spec.shape) == 1:
            return cls(spec, pitch, size)
        if spec.dtype != "int32" and spec.purpose not in _STORED_AS_GIVEN:
            pitch = round_up(pitch, 8)
        return cls(spec, pitch, math.prod(spec.shape[1:-1]) * pitch * size)

    @property
    def nbytes(self) -> int:
        """A vector is padded too, at its end."""
        return round_up(self.spec.shape[0] * self.row_bytes, 32)

    def extent(self, start: int, stop: int) -> tuple[int, int]:
        """The offset and the size of some rows."""
        return start * self.row_bytes, (stop - start) * self.row_bytes

    def pack(self, data: tp.Array | tp.QuantizedArray) -> tp.Array:
        assert isinstance(data, np.ndarray)
        if padding := self.pitch - self.spec.shape[-1]:
            data = np.concatenate([data, np.zeros((*data.shape[:-1], padding), data.dtype)], axis=-1)
        return data.reshape(-1).view(np.uint8)

    def unpack(self, stored: tp.Array) -> tp.Array:
        values, shape = stored.view(self.spec.numpy_dtype), self.spec.shape
        if len(shape) == 1:
            return values
        return np.ascontiguousarray(values.reshape(-1, *shape[1:-1], self.pitch)[..., : shape[-1]])


@attrs.frozen
class Quantized:
    """One of `WEIGHT_FORMATS`: all the rows of integers, made unsigned, and then all the scales."""

    shape: tuple[int, ...]
    format: tp.QuantFormat

    @property
    def row_bytes(self) -> int:
        return self.shape[1] * self.format.bits // 8

    @property
    def groups(self) -> int:
        return self.shape[1] // self.format.group_size

    @property
    def scales_offset(self) -> int:
        return self.shape[0] * self.row_bytes

    @property
    def nbytes(self) -> int:
        return self.scales_offset + 2 * self.shape[0] * self.groups

    def extent(self, start: int, stop: int) -> tuple[int, int]:
        """It is transferred whole."""
        return 0, self.nbytes

    def pack(self, data: tp.Array | tp.QuantizedArray) -> tp.Array:
        assert isinstance(data, tp.QuantizedArray)
        unsigned: tp.Array = data.values.astype(np.uint8).reshape(-1) + np.uint8(1 << self.format.bits - 1)
        if self.format.bits == 4:
            # [word, byte in a half, nibble, half] becomes [word, half, byte in a half].
            nibbles = unsigned.reshape(-1, 2, 2, 2)
            unsigned = (nibbles[:, :, 0] | nibbles[:, :, 1] << 4).transpose(0, 2, 1).reshape(-1)
        return np.concatenate([unsigned, np.ascontiguousarray(data.scales).reshape(-1).view(np.uint8)])

    def unpack(self, stored: tp.Array) -> tp.QuantizedArray:
        unsigned, scales = stored[: self.scales_offset], stored[self.scales_offset :]
        if self.format.bits == 4:
            halves = unsigned.reshape(-1, 2, 2).transpose(0, 2, 1)
            unsigned = np.stack([halves & 15, halves >> 4], axis=2)
        values = (unsigned - np.uint8(1 << self.format.bits - 1)).astype(np.int8).reshape(self.shape)
        return tp.QuantizedArray(
            format=self.format, values=values, scales=scales.view(np.float16).reshape(-1, self.groups)
        )


@attrs.frozen
class Int8Cache:
    """Each block has its rows of integers and then their scales. Each row, and each block, is padded to 16 bytes."""

    shape: tuple[int, ...]

    @property
    def pitch(self) -> int:
        return round_up(self.shape[3], 16)

    @property
    def row_bytes(self) -> int:
        """The bytes of a block, which is a row of the buffer."""
        return round_up(self._heads * (self.pitch + 2), 16)

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.row_bytes

    def extent(self, start: int, stop: int) -> tuple[int, int]:
        return start * self.row_bytes, (stop - start) * self.row_bytes

    def pack(self, data: tp.Array | tp.QuantizedArray) -> tp.Array:
        assert isinstance(data, np.ndarray)
        stored = np.zeros(len(data) * self.row_bytes, np.uint8)
        integers, scales = self._parts(stored)
        integers[:], scales[:] = tp.quantize_kv(data)
        return stored

    def unpack(self, stored: tp.Array) -> tp.Array:
        return tp.dequantize_kv(*self._parts(stored))

    @property
    def _heads(self) -> int:
        """Those of all the tokens in a block."""
        return self.shape[1] * self.shape[2]

    def _parts(self, stored: tp.Array) -> tuple[tp.Array, tp.Array]:
        """Views of the integers and of the scales in some blocks, without their padding."""
        blocks, (_, kv_heads, block_size, head_size) = stored.reshape(-1, self.row_bytes), self.shape
        integers, scales, _ = np.split(blocks, [self._heads * self.pitch, self._heads * (self.pitch + 2)], axis=1)
        integers = integers.view(np.int8).reshape(-1, kv_heads, block_size, self.pitch)
        return integers[..., :head_size], scales.view(tp.DTYPES["bfloat16"]).reshape(-1, kv_heads, block_size)


Layout = Plain | Int8Cache | Quantized | GeneralQuantized


def is_general(format: tp.QuantFormat) -> bool:
    """Whether a format takes the general layout and decoder. Those of the `quantization` option have simpler ones."""
    return format not in WEIGHT_FORMATS


def layout_of(spec: tp.BufferSpec) -> Layout:
    format = spec.quantization
    if spec.dtype == "int8":
        return Int8Cache(spec.shape)
    if format is None:
        return Plain.of(spec)
    return GeneralQuantized(spec.shape, format) if is_general(format) else Quantized(spec.shape, format)
