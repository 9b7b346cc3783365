"""The KV cache."""

import numpy as np

from tokenplane import Array
from tokenplane_ttnn.chip import Format
from tokenplane_ttnn.limits import TABLE_ALIGNMENT
from tokenplane_ttnn.sdk import ttnn
from tokenplane_ttnn.storage.resident import Resident


class Pages(Resident):
    """Keys or values. A cache is too large to cross whole for the sake of a few pages."""

    def write(self, data: Array, start: int) -> None:
        if len(data) < self.spec.shape[0]:
            self._fill(data, start)
        elif data.view(np.uint16).any():
            self._upload(self._cut(data))
        else:  # A new cache is zeroed, and tiling gigabytes on the host would take a minute.
            ttnn.fill(self.tensor, 0.0, output_tensor=self.tensor)

    def read(self, start: int, stop: int) -> Array:
        if stop - start == self.spec.shape[0]:
            return super().read(start, stop)
        pages = ttnn.slice(self.tensor, [start, 0, 0, 0], [stop, *self.spec.shape[1:]])
        return self._joined(self._as_stored(pages)).astype(self.spec.numpy_dtype)

    def _fill(self, data: Array, start: int) -> None:
        """Write some blocks with the op that a prefill uses."""
        count, (_, heads, _, size) = len(data), self.spec.shape
        table = np.full((1, count + -count % TABLE_ALIGNMENT), -1)
        table[0, :count] = range(start, start + count)
        tokens = [shard.swapaxes(0, 1).reshape(1, heads, -1, size) for shard in self._cut(data)]
        staged = []
        for shards, dtype, tiled in ((tokens, self.format.dtype, True), ([table], "int32", False)):
            format = Format(shards[0].shape, dtype, tiled)
            staged.append(self._chip.temporary(format))
            self._chip.upload_shards(staged[-1], format, shards)
        ttnn.experimental.paged_fill_cache(self.tensor, *staged, batch_idx=0)
