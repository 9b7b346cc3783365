"""Buffers: what is asked for, and the opaque name that stands for it afterwards."""

from __future__ import annotations

import enum
import math
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tokenplane import checks
from tokenplane.errors import InvalidInputError
from tokenplane.kv_quantization import SCALE_DTYPE
from tokenplane.quantization import QuantFormat

if TYPE_CHECKING:
    from tokenplane.device import Device

Array: TypeAlias = NDArray[Any]
"""A NumPy array of any dtype."""

FLOAT_DTYPES = ("float32", "float16", "bfloat16")
"""The dtypes of floating-point buffers. bfloat16 is that of ml-dtypes."""
DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "int32": np.dtype(np.int32),
}
"""The NumPy dtype for each name that the `dtype` of any buffer may take."""
KV_DTYPES = (*FLOAT_DTYPES, "int8")
"""The dtypes of a KV cache. An int8 one is written and read as float32, and rounds as `quantize_kv` does."""


class Purpose(enum.Enum):
    """What a buffer is for, so that a backend can choose its layout."""

    WEIGHT = "weight"
    """[outputs, inputs]: the matrix of a `Linear`, and the table of an `Embedding` tied to it."""
    EMBEDDING = "embedding"
    """[vocabulary, width]: a table that only `Embedding` reads."""
    CONSTANT = "constant"
    """A norm's scale, a bias or a rotary table."""
    ACTIVATION = "activation"
    """What kernels compute, one row a token."""
    INPUT = "input"
    """A small array that the host rewrites between steps: tokens, positions, page tables."""
    PAGED_KV = "paged_kv"
    """[blocks, KV heads, block size, head size]: one layer's keys, or its values. It keeps that role for life."""
    LORA_PAGES = "lora_pages"
    """[slots, slot width]: a block of the pages that hold adapters' weights."""
    RECURRENT_STATE = "recurrent_state"
    """[slots, heads, ., .]: a matrix for each head, which `GatedDelta` or `SelectiveScan` advances."""
    CONV_STATE = "conv_state"
    """[slots, channels, taps]: the last inputs of a `CausalConv`."""


READ_ONLY = frozenset({Purpose.WEIGHT, Purpose.EMBEDDING, Purpose.CONSTANT, Purpose.LORA_PAGES})
"""The purposes that no kernel writes."""

CACHES = frozenset({Purpose.PAGED_KV, Purpose.RECURRENT_STATE, Purpose.CONV_STATE})
"""The purposes that a kernel writes only in part, and that outlive a step."""

_RANKS = {Purpose.WEIGHT: 2, Purpose.EMBEDDING: 2, Purpose.PAGED_KV: 4, Purpose.LORA_PAGES: 2}
_SHARD_AXES = {Purpose.WEIGHT: (0, 1), Purpose.EMBEDDING: (0, 1), Purpose.PAGED_KV: (1,), Purpose.ACTIVATION: (1,)}


def _is_shape(shape: object) -> bool:
    return isinstance(shape, tuple) and bool(shape) and all(checks.is_integer(n) and n > 0 for n in shape)


@attrs.frozen(kw_only=True)
class BufferSpec:
    """A request for a buffer. The shape is logical: a backend may repack, pad or tile."""

    shape: tuple[int, ...] = attrs.field(validator=checks.rule(_is_shape, "a tuple of positive integers"))
    """The size of each axis. A row is one index of the first."""
    dtype: str = attrs.field(default="float32", validator=checks.one_of((*DTYPES, "int8")))
    """The type of its elements: one of `DTYPES`, or for a KV cache "int8"."""
    purpose: Purpose = attrs.field(default=Purpose.ACTIVATION, validator=checks.one_of(tuple(Purpose)))
    """What it is for."""
    memory: str = "device"
    """"device", "host", "pinned", or another of the backend's `Capabilities.memories`."""
    scratch: bool = False
    """A scratch buffer is only a name: the backend may rebind it, and it is undefined after its step."""
    bounds: range | None = None
    """The values that an int32 buffer may hold. Core checks every write, so a kernel may trust them."""
    quantization: QuantFormat | None = None
    """If set, the buffer is written and read whole, as a `QuantizedArray`, and `dtype` is not used."""
    name: str = ""
    """What messages call it."""
    shard_axis: int | None = attrs.field(default=None, validator=checks.integer(0, optional=True))
    """On a device of several chips, each holds one equal run of this axis, in order. With None, each holds it all.
    It is 0 or 1 for a matrix, and 1 for a KV cache or for rows of floats. Transfers are always of the logical whole."""
    own_format: str | None = None
    """One of the backend's `Capabilities.own_formats`, to keep a `WEIGHT` in. It is still written as floats."""

    def __attrs_post_init__(self) -> None:
        if len(self.shape) != _RANKS.get(self.purpose, len(self.shape)):
            raise InvalidInputError(f"{self} must have {_RANKS[self.purpose]} axes")
        if self.scratch and self.purpose is not Purpose.ACTIVATION:
            raise InvalidInputError(f"{self} cannot be scratch: only an activation can")
        if self.dtype == "int8" and self.purpose is not Purpose.PAGED_KV:
            raise InvalidInputError(f"{self} cannot have the dtype int8: only a KV cache can")
        if self.bounds is not None and not (
            self.dtype == "int32"
            and not self.scratch
            and isinstance(self.bounds, range)
            and self.bounds.step == 1
            and -(2**31) <= self.bounds.start < self.bounds.stop <= 2**31
        ):
            raise InvalidInputError(f"{self}: bounds are a non-empty range, on a persistent int32 buffer")
        if self.quantization is not None:
            self._check_format(self.quantization)
        if self.own_format is not None and (self.purpose is not Purpose.WEIGHT or self.quantization):
            raise InvalidInputError(f"{self} cannot have an own_format: only a weight that is written as floats can")
        if self.shard_axis is not None:
            self._check_shard_axis()

    def _check_shard_axis(self) -> None:
        has_axes = len(self.shape) == _RANKS.get(self.purpose, 2)
        if self.shard_axis not in _SHARD_AXES.get(self.purpose, ()) or not has_axes or self.dtype == "int32":
            raise InvalidInputError(
                f"{self} cannot have the shard_axis {self.shard_axis}: a matrix takes 0 or 1, "
                "and a KV cache or an activation of [rows, width] floats takes 1"
            )

    def _check_format(self, format: QuantFormat) -> None:
        if self.purpose not in (Purpose.WEIGHT, Purpose.EMBEDDING) or self.shape[1] % format.block_size:
            raise InvalidInputError(
                f"{self}: only a weight or an embedding whose columns are a multiple of "
                f"{format.block_size} can take this format"
            )
        if format.column_orders and (self.purpose is not Purpose.WEIGHT or self.shape[0] % format.column_orders):
            raise InvalidInputError(f"{self}: only a weight whose rows are a multiple of column_orders is reordered")

    def divides(self, chips: int) -> bool:
        """Whether `shard_axis` cuts it into so many equal shards, each with whole groups and column orders."""
        if self.shard_axis is None:
            return True
        length, format = self.shape[self.shard_axis], self.quantization
        if format is None:
            return length % chips == 0
        if self.shard_axis == 1:
            return not format.column_orders and length % (chips * format.block_size) == 0
        return length % chips == 0 and (format.column_orders == 1 or format.column_orders % chips == 0)

    def shard(self, chips: int) -> BufferSpec:
        """What one of so many chips holds of it."""
        if self.shard_axis is None:
            return self
        if not self.divides(chips):
            raise InvalidInputError(f"{self} cannot be cut into {chips} equal shards along axis {self.shard_axis}")
        shape, format = list(self.shape), self.quantization
        shape[self.shard_axis] //= chips
        if format is not None and format.column_orders > 1:
            format = attrs.evolve(format, column_orders=format.column_orders // chips)
        return attrs.evolve(self, shape=tuple(shape), quantization=format, shard_axis=None)

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the arrays that are written to it and read from it."""
        return DTYPES["float32" if self.dtype == "int8" else self.dtype]

    @property
    def nbytes(self) -> int:
        """The size with any scales, and no padding."""
        if self.quantization is not None:
            return self.quantization.nbytes(self.shape)
        if self.dtype == "int8":
            return math.prod(self.shape[:-1]) * (self.shape[-1] + SCALE_DTYPE.itemsize)
        return math.prod(self.shape) * self.numpy_dtype.itemsize

    def __str__(self) -> str:
        dtype = self.quantization.feature if self.quantization else self.dtype
        return f"{self.name or self.purpose.value} ({dtype}{list(self.shape)})"


@attrs.define(eq=False, repr=False)
class Buffer:
    """An allocation. `handle` is whatever the backend's `allocate` returned; no one else looks inside."""

    spec: BufferSpec
    """What was asked for."""
    handle: Any
    """The backend may assign it anew for a scratch buffer."""
    device: Device
    """The device that holds it, which is the fallback's if the backend could not."""
    freed: bool = False
    """Whether it has been freed."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its spec."""
        return self.spec.shape

    @property
    def dtype(self) -> str:
        """The dtype of its spec."""
        return self.spec.dtype

    def __repr__(self) -> str:
        return str(self.spec)

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *_: object) -> None:
        self.device.free(self)


@attrs.frozen(kw_only=True)
class MemoryInfo:
    """The bytes of one kind of memory that this device may use, and how many of them are not allocated."""

    total: int
    """The bytes that the device may use."""
    free: int
    """The bytes that could still be allocated, with those that a pool of the backend's own could hand out."""
