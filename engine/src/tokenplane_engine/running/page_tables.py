"""One cache group's page tables on the device."""

from itertools import compress, count, zip_longest
from operator import ne

import numpy as np

from tokenplane import Array, Buffer, Device, PageTableRequest, PageTableUse, kernels
from tokenplane_engine.arithmetic import ceil_div
from tokenplane_engine.caches.block_group import BlockTable
from tokenplane_engine.caches.storage import BlockStorage
from tokenplane_engine.running.buffer_store import BufferStore
from tokenplane_engine.running.patches import Patches, may_patch_inputs
from tokenplane_engine.scheduling.schedule import Schedule

RowKey = int | tuple[int, int, int] | None
"""Names what a row of a table holds: a `BlockTable.stamp`, with the first and the end of the blocks that it lists.

For a decoding sequence the stamp decides those, and stands alone. None is a row of padding.
"""


class _Sent:
    """What one table on the device holds."""

    def __init__(self, sequences: int, padding: int | None) -> None:
        self.keys: list[RowKey] = [None] * sequences
        self.padding = padding
        """The value of every entry that is no sequence's. None if the table can only be written whole."""
        self.entries: list[list[int]] = [[] for _ in range(sequences)]


class PageTables:
    """Sends only the entries that changed, if the device can scatter them. If not, it sends a table that changed."""

    def __init__(self, device: Device, store: BufferStore, patches: Patches, storage: BlockStorage, group: int) -> None:
        """`group` is the index of this group's table among each sequence's."""
        self._device = device
        self._store = store
        self._patches = patches
        self._storage = storage
        self._group = group
        self._block_size = storage.layout.block_size
        self._sent: dict[Buffer, _Sent] = {}

    def batch(self, use: PageTableUse, positions: Buffer, starts: Buffer) -> kernels.PagedBatch:
        """Return what a kernel needs to find its sequences' blocks."""
        storage, sequences = self._storage, starts.shape[0] - 1
        name = f"{use.value}_table.{self._group}"
        table = self._store.indices(name, range(-1, storage.allocated_blocks), sequences, storage.layout.width(use))
        return kernels.PagedBatch(positions=positions, starts=starts, table=table, use=use)

    def upload(self, read: kernels.PagedBatch, write: kernels.PagedBatch, schedule: Schedule) -> None:
        """Bring a step's tables up to date. If this fails, or its patches are not launched, call `forget`."""
        size, group = self._block_size, self._group
        keys: list[RowKey] = [sequence.tables[group].stamp for sequence in schedule.decodes]
        write_keys = keys.copy()
        for sequence, start, rows, _, _ in schedule.others:
            stamp, end = sequence.tables[group].stamp, ceil_div(start + rows, size)
            keys.append((stamp, 0, end))
            write_keys.append((stamp, start // size, end))
        self._update(read, keys, schedule)
        if write.table is not read.table:
            self._update(write, write_keys, schedule)

    def forget(self) -> None:
        """Assume nothing about what the tables on the device hold."""
        self._sent.clear()

    def _update(self, batch: kernels.PagedBatch, keys: list[RowKey], schedule: Schedule) -> None:
        sent = self._sent.get(batch.table) or self._first_use(batch)
        keys += [None] * (len(sent.keys) - len(keys))
        if keys == sent.keys:
            return
        if sent.padding is None:
            self._device.write(batch.table, self._filled(batch, schedule))
        elif updates := self._changes(batch, sent, keys, schedule):
            self._patches.add(batch.table, updates)
        sent.keys = keys

    def _first_use(self, batch: kernels.PagedBatch) -> _Sent:
        """Ask the backend for a table of padding alone. If that is one value, single entries can be changed."""
        sent = _Sent(batch.table.shape[0], None)
        if may_patch_inputs(self._device) and self._patches.reaches(batch.table):
            empty = self._filled(batch, Schedule())
            self._device.write(batch.table, empty)
            if empty.min() == empty.max():
                sent.padding = int(empty.min())
        else:
            sent.keys = [(-1, 0, 0)] * len(sent.keys)  # No step has these, so even a step of padding is written.
        self._sent[batch.table] = sent
        return sent

    def _changes(self, batch: kernels.PagedBatch, sent: _Sent, keys: list[RowKey], schedule: Schedule) -> list[int]:
        """Return the index and the new value of each entry that changes, and record them in `sent`."""
        updates: list[int] = []
        width = batch.table.shape[1]
        is_whole = batch.use is not PageTableUse.PREFILL_WRITE
        for row in compress(count(), map(ne, keys, sent.keys)):
            key, old_key, old = keys[row], sent.keys[row], sent.entries[row]
            table = None if key is None else schedule.sequences[row].tables[self._group]
            if table and is_whole and type(key) is int and old_key == key - 1:  # It has only gained a block.
                updates += row * width + len(old), table.blocks[-1]
                old.append(table.blocks[-1])
                continue
            if table is None:
                new = []
            elif isinstance(key, tuple):
                new = _entries(table, key[1], key[2])
            else:
                new = _entries(table, 0, table.end) if is_whole else table.blocks[-1:]
            sent.entries[row] = new
            kept = len(old) if new[: len(old)] == old else 0
            pairs = zip_longest(new[kept:], old[kept:], fillvalue=sent.padding)
            for index, (block, old_block) in enumerate(pairs, row * width + kept):
                if block != old_block and block is not None:
                    updates += index, block
        return updates

    def _filled(self, batch: kernels.PagedBatch, schedule: Schedule) -> Array:
        """Return the whole table, as the backend pads it."""
        sequences = batch.table.shape[0]
        spans = np.zeros((sequences, 2), np.int32)
        rows = []
        for row, (sequence, start, length, _, _) in enumerate(schedule.chunks):
            spans[row] = start, start + length
            rows.append(_entries(sequence.tables[self._group], 0, ceil_div(start + length, self._block_size)))
        blocks = np.zeros((sequences, max(map(len, rows), default=0)), np.int32)
        for row, entries in enumerate(rows):
            blocks[row, : len(entries)] = entries
        request = PageTableRequest(
            use=batch.use, layout=self._storage.layout, blocks=blocks, first_positions=spans[:, 0], lengths=spans[:, 1]
        )
        return self._device.fill_page_table(request)


def _entries(table: BlockTable, first: int, end: int) -> list[int]:
    """Return a sequence's blocks from `first` to `end`.

    Those behind its window repeat its oldest block. A backend may read there before it masks, and must never find
    another sequence.
    """
    released = max(0, table.first - first)
    return table.blocks[:1] * released + table.blocks[first + released - table.first : end - table.first]
