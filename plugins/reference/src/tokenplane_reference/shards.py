"""A buffer's storage on several chips: a shard on each, or a copy of the whole on each."""

from collections.abc import Sequence

import numpy as np

from tokenplane import Array, BufferSpec, QuantFormat, QuantizedArray
from tokenplane_reference.storage import Storage


class Shards:
    """It is written and read like a `Storage`. No array holds the whole of a sharded buffer."""

    def __init__(self, spec: BufferSpec, chips: int) -> None:
        self._spec = spec
        self.shard_spec = spec.shard(chips)
        self.on_chip = [Storage(self.shard_spec) for _ in range(chips)]

    def write(self, data: Array | QuantizedArray, start: int) -> None:
        axis = self._spec.shard_axis
        if axis is None:
            for storage in self.on_chip:
                storage.write(data, start)
        elif isinstance(data, QuantizedArray):
            for chip, storage in enumerate(self.on_chip):
                storage.write(self._quantized_shard(data, chip, axis), 0)
        elif axis == 0:
            for storage, first, rows in self._holders(start, start + len(data)):
                storage.write(data[rows.start - start : rows.stop - start], rows.start - first)
        else:
            for storage, shard in zip(self.on_chip, np.split(data, len(self.on_chip), axis), strict=True):
                storage.write(shard, start)

    def read(self, start: int, stop: int) -> Array | QuantizedArray:
        axis = self._spec.shard_axis
        if axis is None:
            return self.on_chip[0].read(start, stop)
        if axis == 0:
            holders = self._holders(start, stop)
            shards = [storage.read(rows.start - first, rows.stop - first) for storage, first, rows in holders]
        else:
            shards = [storage.read(start, stop) for storage in self.on_chip]
        if self._spec.quantization is None:
            return np.concatenate([np.asarray(shard) for shard in shards], axis)
        quantized = [shard for shard in shards if isinstance(shard, QuantizedArray)]
        return _join_quantized(quantized, self._spec.quantization, axis)

    def _holders(self, start: int, stop: int) -> list[tuple[Storage, int, range]]:
        """For each chip that holds some of these rows: its storage, its first row, and those that it holds."""
        each = self.shard_spec.shape[0]
        holders = []
        for chip, storage in enumerate(self.on_chip):
            first = chip * each
            if rows := range(max(start, first), min(stop, first + each)):
                holders.append((storage, first, rows))
        return holders

    def _quantized_shard(self, data: QuantizedArray, chip: int, axis: int) -> QuantizedArray:
        assert self.shard_spec.quantization is not None
        arrays = {}
        for name, array in data.arrays.items():
            is_shared = _is_shared(name, data.format)
            arrays[name] = array if is_shared else np.split(array, len(self.on_chip), axis)[chip]
        return QuantizedArray(format=self.shard_spec.quantization, **arrays)


def _join_quantized(shards: Sequence[QuantizedArray], format: QuantFormat, axis: int) -> QuantizedArray:
    arrays = {}
    for name, first in shards[0].arrays.items():
        is_shared = _is_shared(name, format)
        arrays[name] = first if is_shared else np.concatenate([shard.arrays[name] for shard in shards], axis)
    return QuantizedArray(format=format, **arrays)


def _is_shared(name: str, format: QuantFormat) -> bool:
    """Whether every chip needs all of that array: the one column order of all the rows."""
    return name == "order" and format.column_orders == 1
