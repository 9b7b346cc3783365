"""Moves the keys and values of a tree's accepted nodes to the positions that they now have."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenplane import Device, kernels
from tokenplane_engine.caches.cache import Cache
from tokenplane_engine.caches.specs import KVCacheSpec
from tokenplane_engine.running.buffer_store import BufferStore
from tokenplane_engine.running.program import Program
from tokenplane_engine.scheduling.sequence import TokenSequence


class Move(NamedTuple):
    """Two positions of one sequence."""

    sequence: TokenSequence
    source: int
    target: int


class Compaction:
    """One `KVMove` for each of the target's layers. The layers of a cache group share their list of moves."""

    def __init__(
        self, device: Device, cache: Cache, layers: Sequence[KVCacheSpec], most_moves: int, *, traced: bool
    ) -> None:
        self._block_size = cache.block_size
        self._buffers = BufferStore(device)
        self._live = self._buffers.indices("moves", range(most_moves + 1), 1)
        self._of_group: dict[int, kernels.KVMove] = {}
        moves = []
        for index, layer in enumerate(layers):
            group = cache.group_of[layer]
            storage = cache.block_storage[group]
            slots = range(storage.allocated_blocks * cache.block_size)
            keys, values = storage.layers[layer]
            self._of_group[group] = kernels.KVMove(
                key_cache=keys,
                value_cache=values,
                sources=self._buffers.indices(f"move_sources.{group}", slots, most_moves),
                targets=self._buffers.indices(f"move_targets.{group}", slots, most_moves),
                live=self._live,
                label=f"layers.{index}.kv_move",
            )
            moves.append(self._of_group[group])
        self.is_native = all(map(device.supports, self._of_group.values()))
        self._program = Program(device, moves, traced=traced)

    def run(self, moves: Sequence[Move]) -> None:
        for group, kernel in self._of_group.items():
            self._buffers.put(kernel.sources, [self._slot(move.sequence, group, move.source) for move in moves])
            self._buffers.put(kernel.targets, [self._slot(move.sequence, group, move.target) for move in moves])
        self._buffers.put(self._live, [len(moves)])
        self._program.run()

    def _slot(self, sequence: TokenSequence, group: int, position: int) -> int:
        """Return where a position is, counted through all of a group's blocks."""
        index, offset = divmod(position, self._block_size)
        return sequence.tables[group].block(index) * self._block_size + offset
