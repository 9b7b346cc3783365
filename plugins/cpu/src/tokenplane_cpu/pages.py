"""The storage of a KV cache."""

from typing import Any

import numpy as np

from tokenplane import DTYPES, Array, BufferSpec, UnsupportedError, dequantize_kv, quantize_kv
from tokenplane_cpu.memory import Memory
from tokenplane_cpu.native import TILE_POSITIONS

_BLOCKS_AT_ONCE = 256


class Pages:
    """Keys or values, as `native/cache.h` describes. The first kernel that uses the buffer says which."""

    def __init__(self, spec: BufferSpec, memory: Memory) -> None:
        blocks, heads, block_size, head_size = spec.shape
        self._spec = spec
        self._holds_keys: bool | None = None
        self._written: Array = np.zeros(blocks, bool)  # No other block needs a new layout, or any memory.
        # Attention may read a whole vector from the last value on.
        data = memory.lazy(spec.nbytes + 64)[: spec.nbytes]
        self.address: int = data.ctypes.data

        self._tile_width = width = block_size if block_size % TILE_POSITIONS else TILE_POSITIONS
        tiles = data.reshape(heads, blocks, block_size // width, -1).swapaxes(0, 1)
        # Both are [block, KV head, tile, ...].
        self._elements: Array
        self._scales: Array | None = None
        if spec.dtype == "int8":
            self._elements = tiles[..., : width * head_size].view(np.int8)
            self._scales = tiles[..., width * head_size :].view(DTYPES["bfloat16"])
        else:
            self._elements = tiles.view(spec.numpy_dtype)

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
        span = slice(start, start + len(data))
        self._written[span] = True
        blocks = self._blocks()[span]
        if self._scales is None:
            blocks[...] = data.reshape(blocks.shape)
        else:
            blocks[...], self._scales[span] = quantize_kv(data.reshape(blocks.shape))

    def read(self, start: int, stop: int) -> Array:
        blocks = self._blocks()[start:stop].copy()
        if self._scales is not None:
            blocks = dequantize_kv(blocks, self._scales[start:stop])
        return blocks.reshape(-1, *self._spec.shape[1:])

    def _tile_keys(self, as_written: Array) -> None:
        """Bring the blocks that were written before their role was known into the keys' layout."""
        written, tiled = np.flatnonzero(self._written), self._blocks()
        for start in range(0, len(written), _BLOCKS_AT_ONCE):
            blocks = written[start : start + _BLOCKS_AT_ONCE]
            tiled[blocks] = as_written[blocks]

    def _blocks(self) -> Array:
        """Return a view of the elements in the logical order: [block, KV head, tile, position, element]."""
        tiles = self._elements.shape[:3]
        if self._holds_keys:
            return self._elements.reshape(*tiles, -1, self._tile_width).swapaxes(3, 4)
        return self._elements.reshape(*tiles, self._tile_width, -1)
