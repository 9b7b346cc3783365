"""Arrays that the host computes for ops to read, and that are no buffer's contents."""

import numpy as np

from tokenplane import Array, BufferSpec, Purpose
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.storage.host import Mirrored


class Derived(Mirrored):
    """An int32 or float32 array with forms of its own. They cross to the chip again only when it changes."""

    def __init__(self, chip: Chip, array: Array) -> None:
        super().__init__(chip, BufferSpec(shape=array.shape, dtype=array.dtype.name, purpose=Purpose.CONSTANT))
        self.write(array, 0)

    def update(self, array: Array) -> None:
        if np.asarray(array, self.array.dtype).tobytes() != self.array.tobytes():
            self.write(array, 0)
