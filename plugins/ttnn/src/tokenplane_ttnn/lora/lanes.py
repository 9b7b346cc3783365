"""Which adapters a step reads, and where their rows are in the pool.

A step has a fixed number of lanes, and each adapter that a row chose takes one. The lanes' matrices are stacked, so
two products serve all the rows. A lane has a column of the hidden values for each rank that an adapter may have.
"""

import math
from typing import NamedTuple

import numpy as np

from tokenplane import Array, kernels
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.limits import DECODE_BATCH_SIZES, MAX_PREFILL_SEQUENCES, TILE
from tokenplane_ttnn.lora.pool import Pool
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Form
from tokenplane_ttnn.storage.derived import Derived


def _first_pieces(matrices: Array, lane_width: int, row_pieces: int, zero_piece: int) -> Array:
    """Where each column's row begins, by module and in runs of 32. Past an adapter's rank it is the piece of zeros."""
    firsts, ranks = matrices[..., None]
    rows = np.arange(lane_width, dtype=np.int32)
    return np.where(rows < ranks, firsts + rows * row_pieces, zero_piece).reshape(1, 1, -1, TILE)


def _lane_of_column(lanes: int, lane_width: int) -> Array:
    return np.repeat(np.arange(lanes), lane_width)


_FIRST_PIECES = Form("uint32", True, _first_pieces)
_SCALES = Form("float32", False, lambda scales, lane_width: np.repeat(scales, lane_width, axis=1)[None, :, None])
_LANE_OF_ROW = Form("float32", True, lambda lanes: lanes.reshape(1, 1, -1, 1))


class _Placement(NamedTuple):
    """Where the lanes' weights are, for every module, if it has certain widths. Only a kernel gives its module's."""

    a: Derived
    """[2, modules, lanes]: the first piece and the rank."""
    b: Derived
    scales: Derived
    """[modules, lanes]. It is 0 where the lane leaves the module alone."""


class Lanes:
    """The lanes of one buffer of choices, for all the modules. An adapter keeps its lane until another needs it."""

    def __init__(self, chip: Chip, k: kernels.Lora, pool: Pool) -> None:
        self._chip, self._choices, self._pages, self._pool = chip, k.choices, k.pages, pool
        (rows,), (adapters, _) = k.choices.shape, k.pages.slots.shape
        # A sequence has one adapter. If the rows choose more than that allows, `_refresh` adds lanes.
        sequences = rows if rows <= max(DECODE_BATCH_SIZES) else MAX_PREFILL_SEQUENCES
        self._resize(min(sequences, adapters))

    @classmethod
    def of(cls, chip: Chip, k: kernels.Lora, pool: Pool) -> "Lanes":
        """The kernel's lanes, up to date whenever it runs."""
        derived = k.choices.handle.derived
        if k.pages not in derived or derived[k.pages]._pool is not pool:
            derived[k.pages] = cls(chip, k, pool)
        lanes: Lanes = derived[k.pages]
        chip.prepare(lanes._refresh)
        return lanes

    def own_columns(self) -> Tensor:
        """[1, 1, rows, columns]: 1 in the columns of a row's own lane, and 0 elsewhere."""
        of_row = self._lane_of_row.form(_LANE_OF_ROW)
        sizes = len(self._adapters), self._lane_width
        of_column = self._chip.constant(Format((1, 1, 1, math.prod(sizes)), "float32"), _lane_of_column, *sizes)
        return self._chip.shared(("own columns", self), lambda: ttnn.eq(of_row, of_column))

    def scales(self, k: kernels.Lora) -> Tensor:
        """[1, 1, 1, columns]: the scale of each column's lane."""
        scales = self._placement(k).scales.form(_SCALES, self._lane_width)
        return ttnn.to_layout(self._of_module(scales, k.module), ttnn.TILE_LAYOUT)

    def pieces_of_a(self, k: kernels.Lora) -> Tensor:
        """[1, columns / 32, pieces, 32]: the pieces of each column's row of A."""
        return self._pieces(self._placement(k).a, k.module, k.x.shape[1])

    def pieces_of_b(self, k: kernels.Lora) -> Tensor:
        """[1, columns / 32, pieces, 32]: the pieces of each column's row of B."""
        return self._pieces(self._placement(k).b, k.module, k.out.shape[1])

    def _pieces(self, matrices: Derived, module: int, width: int) -> Tensor:
        """The host sends where each row begins, and the chip counts on from there, once for all the modules."""
        count, zero_piece = width // self._pool.piece_size, self._pool.zero_piece

        def count_on() -> Tensor:
            firsts = matrices.form(_FIRST_PIECES, self._lane_width, count, zero_piece)
            pieces = ttnn.add(firsts, self._chip.constant(Format((1, count, 1, 1), "uint32"), np.arange, count))
            pieces = ttnn.to_layout(ttnn.minimum(pieces, zero_piece), ttnn.ROW_MAJOR_LAYOUT)
            return ttnn.transpose(pieces, 1, 2)

        return self._of_module(self._chip.shared(("pieces", matrices), count_on), module)

    def _of_module(self, table: Tensor, module: int) -> Tensor:
        """One module's share of a row-major table's second axis."""
        _, length, height, width = table.shape
        share = length // self._pages.slots.shape[1]
        return ttnn.slice(table, [0, module * share, 0, 0], [1, (module + 1) * share, height, width])

    def _placement(self, k: kernels.Lora) -> _Placement:
        widths = k.x.shape[1], k.out.shape[1]
        if widths not in self._placements:
            self._placements[widths] = _Placement(*(Derived(self._chip, array) for array in self._locate(*widths)))
        return self._placements[widths]

    def _resize(self, least: int) -> None:
        """Start again with `least` lanes or more, whose columns are whole tiles."""
        lanes = 1 << (least - 1).bit_length()
        assert self._pages.ranks.spec.bounds is not None
        rank = max(1, self._pages.ranks.spec.bounds[-1])
        self._lane_width = rank + -rank % (TILE // math.gcd(lanes, TILE))
        self._adapters = np.full(lanes, -1)
        self._lane_of_row = Derived(self._chip, np.full(self._choices.shape, -1, np.int32))
        self._placements: dict[tuple[int, int], _Placement] = {}
        self._located: object = None
        """What the placements were computed from."""

    def _refresh(self) -> None:
        choices = self._choices.handle.array
        chosen = np.unique(choices[choices >= 0])
        if len(chosen) > len(self._adapters):
            self._resize(len(chosen))
            self._chip.note_placement()
        lane_of_adapter = self._assign(chosen)
        self._lane_of_row.update(lane_of_adapter[choices])

        sources = self._pool.writes, [rows.tobytes() for rows in self._table_rows()]
        if sources != self._located:
            for widths, placement in self._placements.items():
                for derived, array in zip(placement, self._locate(*widths), strict=True):
                    derived.update(array)
            self._located = sources

    def _assign(self, chosen: Array) -> Array:
        """Give each chosen adapter a lane, an empty one first. Return each adapter's lane, and after those a -1."""
        arrivals = np.setdiff1d(chosen, self._adapters, assume_unique=True)
        if len(arrivals):
            idle = np.flatnonzero(~np.isin(self._adapters, chosen))
            idle = idle[np.argsort(self._adapters[idle] >= 0, kind="stable")]
            self._adapters[idle[: len(arrivals)]] = arrivals
        lanes = np.full(self._pages.slots.shape[0] + 1, -1)
        taken = np.flatnonzero(self._adapters >= 0)
        lanes[self._adapters[taken]] = taken
        return lanes

    def _table_rows(self) -> tuple[Array, Array, Array]:
        """The slots, ranks and scales of the lanes' adapters, each as [lanes, modules]. An empty lane has rank 0."""
        pages = self._pages
        slots, ranks, scales = (
            table.handle.array[self._adapters] for table in (pages.slots, pages.ranks, pages.scales)
        )
        ranks[self._adapters < 0] = 0
        return slots, ranks, scales

    def _locate(self, inputs: int, outputs: int) -> tuple[Array, Array, Array]:
        """The arrays of a `_Placement`."""
        pool = self._pool
        slots, ranks, scales = (rows.T for rows in self._table_rows())
        first = slots.astype(np.int64) * pool.pieces_per_slot
        length = ranks.astype(np.int64) * ((inputs + outputs) // pool.piece_size)
        applies = (ranks > 0) & pool.is_within_a_block(first, first + length)
        # A NaN in the stacked B would reach every row. So such weights are not read, and their scale is NaN instead.
        is_read = applies & pool.is_finite(first, np.where(applies, first + length, first))
        ranks = np.where(is_read, ranks, 0)
        scales = np.select([is_read, applies], [scales, np.nan], 0)
        a = np.stack([first, ranks])
        b = np.stack([first + ranks * (inputs // pool.piece_size), ranks])
        return a.astype(np.int32), b.astype(np.int32), scales.astype(np.float32)
