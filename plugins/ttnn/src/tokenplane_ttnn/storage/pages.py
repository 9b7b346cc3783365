"""The KV cache."""

import numpy as np

from tokenplane import Array
from tokenplane_ttnn.chip import Format
from tokenplane_ttnn.limits import TABLE_ALIGNMENT
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage.base import Storage
from tokenplane_ttnn.storage.resident import Resident

_MOST_SINGLE_BLOCKS = 128
"""Up to so many blocks move one by one, which compiles nothing. A longer run is worth a program of its own."""


class Pages(Resident):
    """Keys or values. A cache is too large to cross whole for the sake of a few pages."""

    def write(self, data: Array, start: int) -> None:
        if len(data) < self.spec.shape[0]:
            self._put(start, len(data), self._staged_tokens(data))
        elif data.view(np.uint16).any():
            self._upload(self._cut(data))
        else:  # A new cache is zeroed, and tiling gigabytes on the host would take a minute.
            ttnn.fill(self.tensor, 0.0, output_tensor=self.tensor)
            # Compile the move of a block now. After a capture, a new program would put every trace out of date.
            self.copy(self, 0, 0, 1)

    def read(self, start: int, stop: int) -> Array:
        if stop - start == self.spec.shape[0]:
            return super().read(start, stop)
        if stop - start <= _MOST_SINGLE_BLOCKS:
            return np.concatenate([self._on_host(self._take(block)) for block in range(start, stop)])
        return self._on_host(ttnn.slice(self.tensor, [start, 0, 0, 0], [stop, *self.spec.shape[1:]]))

    def copy(self, source: Storage, source_start: int, start: int, count: int) -> bool:
        """Take `count` blocks from `source`, without crossing to the host. Return False if it cannot."""
        if not isinstance(source, Pages) or count > _MOST_SINGLE_BLOCKS:
            return False
        for offset in range(count):
            self._put(start + offset, 1, source._take(source_start + offset))
        return True

    def _take(self, block: int) -> Tensor:
        """One block. Its bounds are tensors, since ttnn compiles a slice anew for each number."""
        blocks, *block_shape = self.spec.shape
        format = Format((4,), "int32", tiled=False)
        starts = self._chip.staged(format, [np.array([block, 0, 0, 0])])
        stops = self._chip.staged(format, [np.array([block + 1, *block_shape])])
        # `num_devices` is the number of equal parts, of which the result is one.
        return ttnn.slice(self.tensor, starts, stops, slice_dim=0, num_devices=blocks)

    def _put(self, start: int, count: int, tokens: Tensor) -> None:
        """Write `count` blocks from [1, heads, tokens, head size], with the op that a prefill uses."""
        table = np.full((1, count + -count % TABLE_ALIGNMENT), -1)
        table[0, :count] = range(start, start + count)
        staged_table = self._chip.staged(Format(table.shape, "int32", tiled=False), [table])
        ttnn.experimental.paged_fill_cache(self.tensor, tokens, staged_table, batch_idx=0)

    def _staged_tokens(self, blocks: Array) -> Tensor:
        _, heads, _, size = self.spec.shape
        shards = [shard.swapaxes(0, 1).reshape(1, heads, -1, size) for shard in self._cut(blocks)]
        return self._chip.staged(Format(shards[0].shape, self.format.dtype), shards)

    def _on_host(self, blocks: Tensor) -> Array:
        return self._joined(self._as_stored(blocks)).astype(self.spec.numpy_dtype)
