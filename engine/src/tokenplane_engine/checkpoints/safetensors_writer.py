"""Writes a safetensors file one tensor at a time.

The library's own writer needs them all in memory: 512 MiB for a file of that size, against 16 MiB here.
"""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokenplane import Array
from tokenplane_engine.checkpoints.safetensors_reader import CODES

_ALIGNMENT = 64


class Pending(NamedTuple):
    """A tensor that is made only when its turn comes to be written."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], Array]


def write_tensors(path: Path, tensors: Mapping[str, tuple[tuple[int, ...], Any, Callable[[], Array]]]) -> None:
    """Write `tensors`. Each `load` is called once, in order, and its result is converted to the tensor's dtype."""
    pending = {name: Pending(tuple(shape), np.dtype(dtype), load) for name, (shape, dtype, load) in tensors.items()}
    codes = {dtype: code for code, dtype in CODES.items()}
    header: dict[str, Any] = {}
    end = 0
    # The format allows no gaps, so the widest dtypes go first, which keeps each tensor aligned.
    for name, (shape, dtype, _) in sorted(pending.items(), key=lambda item: -item[1].dtype.itemsize):
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    data_start = math.ceil((8 + len(text)) / _ALIGNMENT) * _ALIGNMENT
    text = text.ljust(data_start - 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, (shape, dtype, load) in pending.items():
            file.seek(data_start + header[name]["data_offsets"][0])
            file.write(_as_bytes(load(), shape, dtype))


def _as_bytes(tensor: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> memoryview:
    flat = np.ascontiguousarray(tensor, dtype).reshape(math.prod(shape))
    return flat.view(np.uint8).data
