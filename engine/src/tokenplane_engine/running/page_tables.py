"""One cache group's page tables on the device."""

from collections.abc import Sequence

import numpy as np

from tokenplane import Buffer, Device, PageTableRequest, PageTableUse, kernels
from tokenplane_engine.arithmetic import ceil_div
from tokenplane_engine.caches.storage import BlockStorage
from tokenplane_engine.running.buffer_store import BufferStore
from tokenplane_engine.scheduling.sequence import Chunk

Rows = list[tuple[int, list[int]]]
"""For each sequence of a step: how many blocks it has released behind its window, and those that follow."""


class PageTables:
    def __init__(self, device: Device, store: BufferStore, storage: BlockStorage, group: int) -> None:
        """`group` is the index of this group's table among each sequence's."""
        self._device = device
        self._store = store
        self._storage = storage
        self._group = group
        self._uploaded: dict[Buffer, Rows] = {}

    def batch(self, use: PageTableUse, positions: Buffer, starts: Buffer) -> kernels.PagedBatch:
        """Return what a kernel needs to find its sequences' blocks."""
        storage, sequences = self._storage, starts.shape[0] - 1
        name = f"{use.value}_table.{self._group}"
        table = self._store.indices(name, range(-1, storage.allocated_blocks), sequences, storage.layout.width(use))
        return kernels.PagedBatch(positions=positions, starts=starts, table=table, use=use)

    def upload(self, read: kernels.PagedBatch, write: kernels.PagedBatch, chunks: Sequence[Chunk]) -> None:
        """Write a step's tables. The one that attention reads is skipped if it is as the last step left it."""
        block_size = self._storage.layout.block_size
        rows: Rows = []
        for sequence, start, count, _, _ in chunks:
            table = sequence.tables[self._group]
            rows.append((table.first, table.blocks[: ceil_div(start + count, block_size) - table.first]))
        if self._uploaded.get(read.table) != rows:
            self._uploaded.pop(read.table, None)
            self._write(read, rows, chunks)
            self._uploaded[read.table] = rows
        if write.table is not read.table:
            self._write(write, rows, chunks)

    def _write(self, batch: kernels.PagedBatch, rows: Rows, chunks: Sequence[Chunk]) -> None:
        sequences = batch.table.shape[0]
        width = max((released + len(held) for released, held in rows), default=0)
        blocks = np.zeros((sequences, width), np.int32)
        spans = np.zeros((sequences, 2), np.int32)
        for row, ((released, held), chunk) in enumerate(zip(rows, chunks, strict=True)):
            blocks[row, released : released + len(held)] = held
            if released:
                # A backend may read behind the window before it masks. It must never find another sequence there.
                blocks[row, :released] = held[0]
            spans[row] = chunk.start, chunk.start + chunk.rows
        request = PageTableRequest(
            use=batch.use, layout=self._storage.layout, blocks=blocks, first_positions=spans[:, 0], lengths=spans[:, 1]
        )
        self._device.write(batch.table, self._device.fill_page_table(request))
