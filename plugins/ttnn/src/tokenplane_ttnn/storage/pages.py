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
        (count, heads, _, size), chip = data.shape, self._chip
        if count < self.spec.shape[0]:
            table = np.full((1, count + -count % TABLE_ALIGNMENT), -1)
            table[0, :count] = range(start, start + count)
            tokens = data.swapaxes(0, 1).reshape(1, heads, -1, size)
            staged = []
            for array, dtype, tiled in ((tokens, self.format.dtype, True), (table, "int32", False)):
                format = Format(array.shape, dtype, tiled)
                staged.append(chip.temporary(format))
                chip.upload(staged[-1], format, array)
            ttnn.experimental.paged_fill_cache(self.tensor, *staged, batch_idx=0)
        elif data.view(np.uint16).any():
            self._upload(data)
        else:  # A new cache is zeroed, and tiling gigabytes on the host would take a minute.
            ttnn.fill(self.tensor, 0.0, output_tensor=self.tensor)

    def read(self, start: int, stop: int) -> Array:
        if stop - start == self.spec.shape[0]:
            return super().read(start, stop)
        pages = ttnn.slice(self.tensor, [start, 0, 0, 0], [stop, *self.spec.shape[1:]])
        return self._chip.download(pages, self.format).astype(self.spec.numpy_dtype)
