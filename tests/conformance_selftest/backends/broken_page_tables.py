"""Faults in page-table resolution."""

import attrs
import numpy as np

from tests.conformance_selftest.backends.registry import caught_by
from tests.support.sound_backends import Plain, Tiled
from tokenplane import PageTableUse, hookimpl

LAYOUT, FILLING = "page_tables/test_layout.py", "page_tables/test_filling.py"


@caught_by(LAYOUT)
class RoundsTheRawWidthDown(Plain):
    @hookimpl
    def resolve_page_layout(self, geometry):
        length = geometry.model_max_sequence_length
        whole = max(1, length - length % geometry.block_size)
        return super().resolve_page_layout(attrs.evolve(geometry, model_max_sequence_length=whole))


@caught_by(LAYOUT)
class CountsAlignmentAsCapacity(Plain):
    @hookimpl
    def resolve_page_layout(self, geometry):
        layout = super().resolve_page_layout(geometry)
        return attrs.evolve(layout, raw_capacity_width=layout.decode_width)


@caught_by(LAYOUT)
class LeavesNoColumnsForAPaddedChunk(Tiled):
    @hookimpl
    def resolve_page_layout(self, geometry):
        layout = super().resolve_page_layout(geometry)
        return attrs.evolve(layout, prefill_width=layout.decode_width)


@caught_by(LAYOUT)
class AsksForNegativeSpareBlocks(Plain):
    @hookimpl
    def spare_blocks(self, geometry, layout):
        return layout.decode_width - geometry.physical_num_blocks


@caught_by(FILLING)
class KeepsAStaleIdAfterAFullPage(Plain):
    @hookimpl
    def fill_page_table(self, request):
        capacity = request.layout.raw_capacity_width * request.layout.block_size
        longer = np.where(request.lengths > 0, np.minimum(request.lengths + 1, capacity), 0)
        return attrs.evolve(request, lengths=longer).table(-1)


@caught_by(FILLING)
class MissesThePageOfTheNewestToken(Plain):
    @hookimpl
    def fill_page_table(self, request):
        decode = request.use is PageTableUse.DECODE
        return (attrs.evolve(request, lengths=request.first_positions) if decode else request).table(0)


@caught_by(FILLING)
class StartsTheWriteTableAtAWholePage(Plain):
    @hookimpl
    def fill_page_table(self, request):
        first = request.first_positions
        return attrs.evolve(
            request, first_positions=np.minimum(first + -first % request.layout.block_size, request.lengths)
        ).table(-1)


@caught_by(FILLING)
class NarrowsBlockIdsTo16Bits(Plain):
    @hookimpl
    def fill_page_table(self, request):
        return request.table(-1).astype(np.int16).astype(np.int32)


@caught_by(FILLING)
class PadsWithTheLastBlock(Plain):
    @hookimpl
    def fill_page_table(self, request):
        table = request.table(-1)
        last = table[np.arange(len(table)), (table >= 0).sum(axis=1) - 1]
        return np.where(table < 0, last[:, None], table)


@caught_by(FILLING)
class ReturnsOneTableEveryTime(Plain):
    table = np.zeros(0)

    @hookimpl
    def fill_page_table(self, request):
        table = request.table(-1)
        if table.shape != self.table.shape:
            self.table = table
        self.table[:] = table
        return self.table


@caught_by(FILLING)
class PadsWithASpareBlockThatItNeverAskedFor(Plain):
    @hookimpl
    def resolve_page_layout(self, geometry):
        self._spare = geometry.physical_num_blocks
        return super().resolve_page_layout(geometry)

    @hookimpl
    def fill_page_table(self, request):
        return request.table(self._spare)
