"""The storage of a KV cache."""

from typing import Any

import numpy as np

from tokenplane import Array, BufferSpec, UnsupportedError
from tokenplane_cpu.memory import Memory
from tokenplane_cpu.native import KEY_TILE

_BLOCKS_AT_ONCE = 256


class Pages:
    """Keys or values, as `native/cache.h` describes. The first kernel that uses the buffer says which."""

    def __init__(self, spec: BufferSpec, memory: Memory) -> None:
        self._spec = spec
        self._holds_keys: bool | None = None
        self._written: Array = np.zeros(spec.shape[0], bool)  # By block. No other needs a new layout, or any memory.
        # Attention may read a whole vector from the last value on.
        self._elements = memory.lazy(spec.nbytes + 64)[: spec.nbytes].view(spec.numpy_dtype)
        self.address: int = self._elements.ctypes.data

    def can_hold(self, *, keys: bool) -> bool:
        return self._holds_keys in (None, keys)

    def hold(self, *, keys: bool) -> int:
        """Settle the layout, and return the address."""
        if not self.can_hold(keys=keys):
            raise UnsupportedError(f"cpu cannot use {self._spec} for both keys and values")
        if self._holds_keys is None:
            as_written = self._blocks()
            self._holds_keys = keys
            if keys:
                self._tile_keys(as_written)
        return self.address

    def write(self, data: Any, start: int) -> None:
        self._written[start : start + len(data)] = True
        blocks = self._blocks()[start : start + len(data)]
        blocks[...] = data.reshape(blocks.shape)

    def read(self, start: int, stop: int) -> Array:
        return self._blocks()[start:stop].copy().reshape(-1, *self._spec.shape[1:])

    def _tile_keys(self, as_written: Array) -> None:
        """Bring the blocks that were written before their role was known into the keys' layout."""
        written, tiled = np.flatnonzero(self._written), self._blocks()
        for start in range(0, len(written), _BLOCKS_AT_ONCE):
            blocks = written[start : start + _BLOCKS_AT_ONCE]
            tiled[blocks] = as_written[blocks].reshape(len(blocks), *tiled.shape[1:])

    def _blocks(self) -> Array:
        """A view whose elements are in the logical order."""
        blocks, heads, block_size, head_size = self._spec.shape
        if not self._holds_keys:
            return self._elements.reshape(heads, blocks, block_size, head_size).swapaxes(0, 1)
        tile = block_size if block_size % KEY_TILE else KEY_TILE
        return self._elements.reshape(heads, blocks, -1, head_size, tile).transpose(1, 0, 2, 4, 3)
