"""Packed weights: a matrix in a backend's own layout, as bytes that can be stored and used again as they are."""

from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from tokenplane import checks
from tokenplane.buffers import BufferSpec, Purpose
from tokenplane.errors import InvalidInputError

PACKED_ALIGNMENT = 256
"""The address of the bytes that a device adopts is a multiple of this."""

PACKED_PURPOSES = (Purpose.WEIGHT, Purpose.EMBEDDING)


def _is_key(key: object) -> bool:
    return isinstance(key, str) and 0 < len(key) <= 200 and key.isprintable()


@attrs.frozen(kw_only=True)
class PackedLayout:
    """How a backend lays out the matrix of one `BufferSpec`."""

    key: str = attrs.field(validator=checks.rule(_is_key, "a printable name of 1 to 200 characters"))
    """Names the backend, the layout's version, and all else but the spec that decides what the bytes mean.
    Any device that answers with the same key for a spec must read the bytes in the same way."""
    nbytes: int = attrs.field(validator=checks.integer())
    """The size of the packed bytes, with any padding."""


def is_packed_bytes(data: Any, layout: PackedLayout) -> bool:
    """Whether `data` is one contiguous run of as many bytes as the layout has."""
    is_bytes = isinstance(data, np.ndarray) and data.dtype == np.uint8 and data.flags.c_contiguous
    return is_bytes and data.shape == (layout.nbytes,)


def prepare_packed(spec: BufferSpec, layout: PackedLayout, data: Any) -> NDArray[np.uint8]:
    """`data` as the `adopt_packed` hook takes it, or an error."""
    if not is_packed_bytes(data, layout):
        raise InvalidInputError(f"{spec} is packed as a contiguous uint8 array of {layout.nbytes:,} bytes")
    if data.ctypes.data % PACKED_ALIGNMENT:
        raise InvalidInputError(f"the packed bytes of {spec} must start at a multiple of {PACKED_ALIGNMENT} bytes")
    view: NDArray[np.uint8] = data.view()
    view.flags.writeable = False
    return view
