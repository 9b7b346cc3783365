"""The adapters' pages on the chip, as one table in which `embedding` can look up any matrix."""

import math

import numpy as np

from tokenplane import Array, BufferSpec, kernels
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.limits import PREFILL_LENGTHS
from tokenplane_ttnn.sdk import NotWarm, Tensor, ttnn
from tokenplane_ttnn.storage import OnHost
from tokenplane_ttnn.workspace import Workspace

_SLOTS_IN_FLIGHT = 12 * max(PREFILL_LENGTHS)
"""The longest prefill holds an update, a sum and a stack of matrices, each with rows of up to four slots."""


def _table_format(rows: int, width: int) -> Format:
    return Format((rows, width), "bfloat16", tiled=False)


def _runs(flags: Array) -> list[list[int]]:
    """The start and the stop of each run of true flags."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    runs: list[list[int]] = edges.reshape(-1, 2).tolist()
    return runs


class Block(OnHost):
    """A block of pages. The host keeps its contents, and a write goes on to the pool that it is a part of.

    Only a kernel says which blocks belong together. Until the first launch, a tensor keeps the block's room.
    """

    def __init__(self, chip: Chip, spec: BufferSpec) -> None:
        slots, width = spec.shape
        # It comes first, so that the rooms of all the blocks are in one stretch.
        self.workspace: Workspace | None = Workspace.hold(chip, _SLOTS_IN_FLIGHT * width * spec.numpy_dtype.itemsize)
        self.room: Tensor = chip.allocate(_table_format(slots + chip.banks, width), "device")
        """With a slot to spare in each bank, for the pool's row of zeros."""
        super().__init__(spec)
        self.written = np.zeros(slots, bool)
        self.pools: dict[tuple[Block, ...], Pool] = {}

    def write(self, data: Array, start: int) -> None:
        super().write(data, start)
        self.written[start : start + len(data)] = True
        for pool in self.pools.values():
            pool.upload(self, start, start + len(data))

    def free(self) -> None:
        self.room = self.workspace = None
        for pool in list(self.pools.values()):
            pool.free()


class Pool:
    """The blocks end to end, cut into pieces of one size, and then a piece of zeros. A piece is a row of the table.

    The size divides a slot and every row of A and of B, so each of those is a run of whole pieces.
    """

    def __init__(self, chip: Chip, blocks: tuple[Block, ...], piece_size: int) -> None:
        self._chip, self._blocks = chip, blocks
        self.piece_size = piece_size
        self.pieces_per_slot = blocks[0].spec.shape[1] // piece_size
        self._pieces_per_block = blocks[0].spec.shape[0] * self.pieces_per_slot
        self.zero_piece = sum(block.spec.shape[0] for block in blocks) * self.pieces_per_slot
        self.writes = 0
        """Counts the changes of its contents."""
        self._is_finite = np.zeros(self.zero_piece, bool)
        self._finite_before: Array | None = None

        for block in blocks:
            block.room = None
        self.table: Tensor = chip.allocate(_table_format(self.zero_piece + 1, piece_size), "device")
        if blocks[0].workspace is not None:  # Only now, so that the table cannot take its place.
            blocks[0].workspace.release()
        self._transfer(self.zero_piece, self.zero_piece + 1)
        for block in blocks:
            block.pools[blocks] = self
            for start, stop in _runs(block.written):
                self.upload(block, start, stop)

    @classmethod
    def of(cls, chip: Chip, k: kernels.Lora) -> "Pool":
        """The pool of a kernel's blocks. It is made anew if its pieces do not divide this kernel's rows."""
        blocks = tuple(block.handle for block in k.pages.blocks)
        size = largest_piece(k)
        pool: Pool | None = blocks[0].pools.get(blocks)
        if pool is not None and size % pool.piece_size == 0:
            return pool
        if chip.capturing:
            raise NotWarm(f"{k.pages.blocks[0]} is not cut into pieces of {size} yet")
        if pool is not None:
            size = math.gcd(size, pool.piece_size)
            pool.free()
        return cls(chip, blocks, size)

    def upload(self, block: Block, start: int, stop: int) -> None:
        """Send those slots of a block to the chip. Nothing is allocated or compiled there."""
        first = self._blocks.index(block) * self._pieces_per_block + start * self.pieces_per_slot
        pieces = block.array[start:stop].reshape(-1, self.piece_size)
        self._transfer(first, first + len(pieces))
        self._is_finite[first : first + len(pieces)] = np.isfinite(pieces).all(axis=1)
        self._finite_before = None
        self.writes += 1

    def is_within_a_block(self, first: Array, stop: Array) -> Array:
        """Whether each run of pieces ends in the block where it begins."""
        end_of_block = (first // self._pieces_per_block + 1) * self._pieces_per_block
        return np.asarray(stop <= np.minimum(end_of_block, self.zero_piece))

    def is_finite(self, first: Array, stop: Array) -> Array:
        """Whether each run of pieces has been written, and holds no NaN and no infinity."""
        if self._finite_before is None:
            self._finite_before = np.concatenate([[0], np.cumsum(self._is_finite)])
        return np.asarray(self._finite_before[stop] - self._finite_before[first] == stop - first)

    def free(self) -> None:
        self.table = None
        self._chip.note_placement()
        for block in self._blocks:
            block.pools.pop(self._blocks, None)

    def _transfer(self, first: int, stop: int) -> None:
        first -= first % self._chip.banks  # Rows lie in the banks in turn, and a view must begin in the first bank.
        pieces = np.zeros((stop - first, self.piece_size), np.float32)
        for index, block in enumerate(self._blocks):
            offset, own = index * self._pieces_per_block, block.array.reshape(-1, self.piece_size)
            low, high = max(first, offset), min(stop, offset + len(own))
            if low < high:
                pieces[low - first : high - first] = own[low - offset : high - offset]
        self._chip.upload(ttnn.narrow(self.table, 0, first, len(pieces)), _table_format(*pieces.shape), pieces)


def largest_piece(k: kernels.Lora) -> int:
    """The largest piece that divides a slot, and this kernel's rows of A and of B."""
    return math.gcd(k.pages.blocks[0].shape[1], k.x.shape[1], k.out.shape[1])
