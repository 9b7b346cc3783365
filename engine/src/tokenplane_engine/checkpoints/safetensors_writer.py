"""Writes a safetensors file one tensor at a time. The library's own writer needs them all in memory."""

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
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], Array]


def write_tensors(path: Path, tensors: Mapping[str, tuple[tuple[int, ...], Any, Callable[[], Array]]]) -> None:
    """Each `load` is called once, in order, and what it gives is converted to its dtype."""
    pending = {name: Pending(tuple(shape), np.dtype(dtype), load) for name, (shape, dtype, load) in tensors.items()}
    codes = {dtype: code for code, dtype in CODES.items()}
    header: dict[str, Any] = {}
    end = 0
    # The format allows no gaps, so the widest dtypes go first, which keeps each tensor aligned.
    for name, (shape, dtype, _) in sorted(pending.items(), key=lambda item: -item[1].dtype.itemsize):
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, (shape, dtype, load) in pending.items():
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.write(np.ascontiguousarray(load(), dtype).reshape(math.prod(shape)).view(np.uint8).data)
