"""Recurrent states in DRAM. Whole tiles move into and out of their slots, so no bit changes on the way."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from tokenplane import Array, BufferSpec
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.limits import DECODE_BATCH_SIZES, PREFILL_LENGTHS, TABLE_ALIGNMENT, TILE
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Storage
from tokenplane_ttnn.workspace import Workspace

MAX_INDICES = 1 << 16
"""Each core of `indexed_fill` keeps all of the op's indices in L1."""
_STATES_IN_FLIGHT = 6 * max(DECODE_BATCH_SIZES)
"""The largest decode step holds as much as this many states at once, and the longest prefill about the same."""


def whole_tiles(size: int) -> int:
    """`size`, rounded up to a multiple of a tile's side."""
    return size + -size % TILE


def destinations(slots: Array, slot_count: int, parts: int) -> Array:
    """The indices for `States.gather`: where each part of each slot goes, or -1.

    `slots` has each sequence's slot, or -1 if it starts from zeros.
    """
    indices = np.full((slot_count, parts), -1)
    sequences = np.flatnonzero(slots >= 0)
    indices[slots[sequences]] = sequences[:, None] * parts + np.arange(parts)
    return indices.reshape(1, 1, 1, -1)


def slot_table(slots: Array) -> Array:
    """The table for `States.scatter`. A sequence whose slot is -1 is skipped."""
    return np.pad(slots, (0, -len(slots) % TABLE_ALIGNMENT), constant_values=-1)[None]


class States(ABC):
    """Float32 [slots, matrices, height, width], where a matrix is whole tiles and its padding is zeros."""

    def __init__(self, chip: Chip, spec: BufferSpec, slot_shape: tuple[int, int, int], workspace_bytes: int) -> None:
        self.spec = spec
        self.slot_shape = slot_shape
        self._chip = chip
        self._tensor = chip.allocate(self._format(spec.shape[0]), "device")
        self._workspace: Workspace | None = Workspace.hold(chip, workspace_bytes)

    def parts(self, sequences: int) -> int:
        """Into how many parts a gather cuts each slot.

        A core takes a part at a time, and searches all the indices for it. So one part for each core is best.
        """
        matrices, cores = self.slot_shape[0], self._chip.grid.x * self._chip.grid.y
        most = max(1, min(cores // sequences, MAX_INDICES // self.spec.shape[0]))
        return max(parts for parts in range(1, most + 1) if matrices % parts == 0)

    def gather(self, sequences: int, indices: Tensor) -> Tensor:
        """Each sequence's state, as [sequences, matrices, height, width]. `indices` are its `destinations`."""
        if self._workspace is not None:
            self._workspace.release()
        # No op looks up rows of float32. So the slots are written over zeros, and one with no destination is not read.
        parts, (matrices, height, width) = self.parts(sequences), self.slot_shape
        part = (matrices // parts, height, width)
        slots = ttnn.reshape(self._tensor, (self.spec.shape[0] * parts, *part))
        gathered = ttnn.indexed_fill(indices, self._zeros((sequences * parts, *part)), slots)
        return ttnn.reshape(gathered, (sequences, *self.slot_shape))

    def scatter(self, states: Tensor, table: Tensor) -> None:
        """Put each sequence's state into its slot. To the op, a slot is a block of a KV cache with one head."""
        matrices, height, width = self.slot_shape
        blocks = ttnn.reshape(self._tensor, (self.spec.shape[0], 1, matrices * height, width))
        rows = ttnn.reshape(states, (1, 1, math.prod(states.shape) // width, width))
        ttnn.experimental.paged_fill_cache(blocks, rows, table, batch_idx=0)

    # Single slots move with the programs of a step of one sequence, so nothing is compiled after the warm-up.

    def write(self, data: Array, start: int) -> None:
        if len(data) == self.spec.shape[0]:
            self._chip.upload(self._tensor, self._format(len(data)), self._packed(data))
            return
        for slot, state in enumerate(data, start):
            self._put(slot, self._chip.staged(self._format(1), [self._packed(state[None])]))

    def read(self, start: int, stop: int) -> Array:
        if stop - start == self.spec.shape[0]:
            return self._unpacked(self._chip.download(self._tensor, self._format(stop)))
        slots = [self._chip.download(self._take(slot), self._format(1)) for slot in range(start, stop)]
        return self._unpacked(np.concatenate(slots))

    def copy(self, source: Storage, source_start: int, start: int, count: int) -> bool:
        """Take `count` slots from `source`, without crossing to the host. Return False if it cannot."""
        if not isinstance(source, type(self)):
            return False
        for offset in range(count):
            self._put(start + offset, source._take(source_start + offset))
        return True

    def free(self) -> None:
        self._tensor = self._workspace = None

    @abstractmethod
    def _packed(self, data: Array) -> Array:
        """Slots as the chip holds them."""

    @abstractmethod
    def _unpacked(self, packed: Array) -> Array:
        """Slots as the contract has them."""

    def _take(self, slot: int) -> Tensor:
        indices = destinations(np.array([slot]), self.spec.shape[0], self.parts(1))
        return self.gather(1, self._chip.staged(Format(indices.shape, "int32", tiled=False), [indices]))

    def _put(self, slot: int, state: Tensor) -> None:
        table = slot_table(np.array([slot]))
        self.scatter(state, self._chip.staged(Format(table.shape, "int32", tiled=False), [table]))

    def _zeros(self, shape: Sequence[int]) -> Tensor:
        format = Format(tuple(shape), "float32")

        def make() -> Tensor:
            zeros = self._chip.temporary(format)
            ttnn.fill(zeros, 0.0, output_tensor=zeros)
            return zeros

        return self._chip.shared(("zeros", format), make)

    def _format(self, slots: int) -> Format:
        return Format((slots, *self.slot_shape), "float32")


class MatrixStates(States):
    """A matrix for each head."""

    def __init__(self, chip: Chip, spec: BufferSpec) -> None:
        _, heads, height, width = spec.shape
        slot_shape = heads, whole_tiles(height), whole_tiles(width)
        super().__init__(chip, spec, slot_shape, _STATES_IN_FLIGHT * 4 * math.prod(slot_shape))

    def _packed(self, data: Array) -> Array:
        _, _, height, width = data.shape
        return np.pad(data, ((0, 0), (0, 0), (0, -height % TILE), (0, -width % TILE)))

    def _unpacked(self, packed: Array) -> Array:
        _, _, height, width = self.spec.shape
        return np.ascontiguousarray(packed[:, :, :height, :width])


def fold_channels(vectors: Array) -> Array:
    """Cut the last axis into the 32 rows of a matrix of whole tiles."""
    *leading, channels = vectors.shape
    padding = [*[(0, 0)] * len(leading), (0, -channels % TILE**2)]
    return np.pad(vectors, padding).reshape(*leading, TILE, -1)


class ConvStates(States):
    """A matrix for each tap, which holds its channels folded. With a row for each tap, tiles would be mostly empty."""

    def __init__(self, chip: Chip, spec: BufferSpec) -> None:
        _, channels, taps = spec.shape
        # A prefill has each row's inputs, their products, and a few copies of the rows themselves, in bfloat16.
        workspace_bytes = (2 * taps + 3) * max(PREFILL_LENGTHS) * channels * 2
        super().__init__(chip, spec, (taps, TILE, whole_tiles(math.ceil(channels / TILE))), workspace_bytes)

    def _packed(self, data: Array) -> Array:
        return fold_channels(data.swapaxes(1, 2))

    def _unpacked(self, packed: Array) -> Array:
        _, channels, taps = self.spec.shape
        return np.ascontiguousarray(packed.reshape(len(packed), taps, -1)[:, :, :channels].swapaxes(1, 2))
