"""Moves the keys and values of accepted nodes to the positions that they now have."""

from tokenplane import Device, kernels
from tokenplane_engine.running.buffer_store import BufferStore
from tokenplane_engine.running.kv_cache import KVCache
from tokenplane_engine.running.program import Program


class Compaction:
    def __init__(self, device: Device, cache: KVCache, most_moves: int, *, traced: bool) -> None:
        self._buffers = buffers = BufferStore(device)
        slots = range(cache.allocated_blocks * cache.block_size)
        self._sources = buffers.indices("move_sources", slots, most_moves)
        self._targets = buffers.indices("move_targets", slots, most_moves)
        self._live = buffers.indices("moves", range(most_moves + 1), 1)
        moves = [
            kernels.KVMove(
                key_cache=keys,
                value_cache=values,
                sources=self._sources,
                targets=self._targets,
                live=self._live,
                label=f"layers.{index}.kv_move",
            )
            for index, (keys, values) in enumerate(cache.layers)
        ]
        self.is_native = device.supports(moves[0])
        self._program = Program(device, moves, traced=traced)

    def move(self, sources: list[int], targets: list[int]) -> None:
        self._buffers.put(self._sources, sources)
        self._buffers.put(self._targets, targets)
        self._buffers.put(self._live, [len(sources)])
        self._program.run()
