"""Chooses the size of each group's pool: what the settings ask for, within the device's memory and largest buffer.

One number sizes them all: the blocks of the first group, which is the one that looks furthest back.
Each other group has as many, unless memory is short and its window cannot use that many.
"""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import attrs

from tokenplane import (
    BufferSpec,
    Device,
    InvalidInputError,
    OutOfMemoryError,
    PagedKVCacheConfig,
    PageGeometry,
    PageTableLayout,
    PageTableUse,
    Purpose,
)
from tokenplane_engine.arithmetic import ceil_div
from tokenplane_engine.caches.block_group import KEPT_FIRST_WINDOWS
from tokenplane_engine.caches.specs import KVCacheSpec
from tokenplane_engine.device_limits import describe_limit, fits, free_memory, largest_count, past_the_limit

# The share of free memory that a pool of no given size may take. Memory that is lazy is the host's, and shared.
_SHARE, _SHARE_OF_HOST = 0.9, 0.5

log = logging.getLogger("tokenplane")


class LayerGroup(NamedTuple):
    """Attention layers that share a pool and page tables."""

    window: int | None
    layers: Mapping[KVCacheSpec, BufferSpec]
    """For each layer, one block of its keys."""


class PoolShape(NamedTuple):
    """The sizes of one group's pool and tables."""

    blocks: int
    allocated: int
    """The blocks, and the spare ones that the backend asks for."""
    layout: PageTableLayout

    @property
    def capacity(self) -> int:
        """The most positions that one sequence can reach."""
        return self.layout.raw_capacity_width * self.layout.block_size


def block_spec(device: Device, layer: KVCacheSpec, config: PagedKVCacheConfig) -> BufferSpec:
    """Describe one block of one layer's keys, and refuse it if the device cannot hold it."""
    capabilities = device.capabilities
    spec = BufferSpec(
        shape=(1, layer.kv_heads, config.block_size or capabilities.default_block_size, layer.head_size),
        dtype=config.dtype or capabilities.kv_dtypes[0],
        purpose=Purpose.PAGED_KV,
        memory=config.memory_config,
        shard_axis=layer.shard_axis,
    )
    if not fits(device, spec):
        raise past_the_limit(device, f"block_size {spec.shape[2]}", "use a smaller one")
    capabilities.check_buffer(spec, device.name)
    return spec


def group_layers(
    layers: Mapping[KVCacheSpec, BufferSpec], draft_layers: Mapping[KVCacheSpec, BufferSpec]
) -> list[LayerGroup]:
    """Group a model's layers by their windows, the widest first.

    A drafter may lag far behind the model, so its layers are kept whole, whatever their windows.
    """
    by_window: dict[int | None, dict[KVCacheSpec, BufferSpec]] = {}
    for layer, block in layers.items():
        by_window.setdefault(layer.window, {})[layer] = block
    if draft_layers:
        by_window.setdefault(None, {}).update(draft_layers)
    windows = sorted(by_window, key=lambda window: (window is None, window), reverse=True)
    return [LayerGroup(window, by_window[window]) for window in windows]


@attrs.frozen(kw_only=True)
class PoolSizing:
    """All that the pools' sizes follow from, but for the free memory."""

    device: Device
    config: PagedKVCacheConfig
    memory_bytes: int | None
    """The setting `kv_cache_memory_bytes`."""
    groups: Sequence[LayerGroup]
    rotary_size: int
    """The larger of the model's and the drafter's."""
    max_length: int
    length_asked: bool
    """Whether `max_length` is the user's own `max_model_len`."""
    max_sequences: int
    table_rows: int
    """The sequences of the largest step, padding included."""
    max_chunk: int
    usual_sequences: int
    usual_chunk: int
    """What the windowed pools are sized for. Sized for a GPU's default step, they would starve the main pool."""

    @property
    def block_size(self) -> int:
        return self.config.block_size or self.device.capabilities.default_block_size

    @property
    def is_default(self) -> bool:
        """Whether the engine, and not the user, sizes the pools."""
        return self.config.num_blocks is None and self.memory_bytes is None

    @property
    def token_bytes(self) -> int:
        """One token's keys and values, in all layers."""
        return sum(self._block_bytes) // self.block_size

    @property
    def context_bytes(self) -> int:
        """What one sequence of `max_length` holds. A layer with a window holds only that, and one step's rows."""
        return sum(self.span(group) * size for group, size in zip(self.groups, self._block_bytes, strict=True))

    # What follows from a number of blocks

    def pools(self, blocks: int) -> list[PoolShape]:
        """Return the shape of each group's pool."""
        return [self._pool(group, count) for group, count in zip(self.groups, self._counts(blocks), strict=True)]

    def nbytes(self, blocks: int) -> int:
        return sum(count * size for count, size in zip(self._counts(blocks), self._block_bytes, strict=True))

    def capacity(self, blocks: int) -> int:
        """Return the most positions that one sequence can reach."""
        return min(self.max_length, *(pool.capacity for pool in self.pools(blocks)))

    def rotary_bytes(self, blocks: int) -> int:
        """Return the size of the cos and sin tables that go with the pools."""
        return 2 * self._rotary_table(self.capacity(blocks)).nbytes

    def span(self, group: LayerGroup, chunk: int | None = None) -> int:
        """Return the blocks that one sequence needs of a group, to run chunks of so many tokens."""
        if group.window is None:
            return self._context_blocks
        unaligned = ceil_div(group.window + (chunk or self.max_chunk), self.block_size) + 1
        return min(unaligned, self._context_blocks)

    # Choosing that number

    def check_buffer_limit(self) -> None:
        """Refuse a setting that needs a larger buffer than the device has."""
        if self.device.capabilities.max_buffer_bytes is None:
            return
        if not self._within_limit(1):
            raise past_the_limit(self.device, "even a KV cache of one block", "lower block_size or max_num_seqs")
        if not self.is_default and (most := self._within_limit(self._asked_blocks())) < self._asked_blocks():
            if self.config.num_blocks:
                raise past_the_limit(self.device, f"num_blocks {self.config.num_blocks}", f"use {most} or less")
            remedy = f"use {self.nbytes(most)} or less"
            raise past_the_limit(self.device, f"kv_cache_memory_bytes {self.memory_bytes}", remedy)
        if self.length_asked and (most := self.capacity(self._within_limit(self._one_sequence))) < self.max_length:
            remedy = f"use {most} or less{self._narrower_dtype_hint()}"
            raise past_the_limit(self.device, f"max_model_len {self.max_length}", remedy)

    def choose_blocks(self, reserved_bytes: int) -> int:
        """Return the blocks of the first group. `reserved_bytes` of the free memory are left alone."""
        free = free_memory(self.device, self.config.memory_config)
        if not self.is_default:
            blocks = self._asked_blocks()
        elif free.is_known:
            share = _SHARE_OF_HOST if self.device.capabilities.lazy_memory else _SHARE
            budget = int((free.size - reserved_bytes) * share)
            blocks = self._default_blocks(self._affordable_with_rotary(budget))
        else:
            affordable = self._affordable(free.size)
            blocks = self._default_blocks(max(affordable, self._one_sequence if self.length_asked else 1))
            if blocks == affordable:
                reason = f"{self.device.name} does not report its memory; give max_model_len or num_blocks for more"
                self.warn_of_short_context(blocks, reason)
        if free.lacks(self.nbytes(blocks) + reserved_bytes):
            raise OutOfMemoryError(
                f"a KV cache of {blocks:,} blocks needs {self.nbytes(blocks) / 1e6:,.1f} MB and activations need "
                f"{reserved_bytes / 1e6:,.1f} MB, but {self.device.name} has {free.size / 1e6:,.1f} MB free: lower "
                "num_blocks, kv_cache_memory_bytes or max_num_batched_tokens"
            )
        return blocks

    def growth_remedy(self, blocks: int) -> str:
        """Say what a user can do about a prompt that a pool of `blocks` cannot hold."""
        if self._within_limit(blocks + 1) > blocks:
            return "raise num_blocks or kv_cache_memory_bytes"
        return (
            f"it is the largest on {describe_limit(self.device)}, so use a shorter prompt{self._narrower_dtype_hint()}"
        )

    def warn_of_short_context(self, blocks: int, reason: str) -> None:
        """Log a warning if a pool of `blocks` cannot hold one whole context."""
        if (tokens := self.capacity(blocks)) < self.max_length:
            log.warning("the KV cache limits the context to %d of %d tokens: %s", tokens, self.max_length, reason)

    @property
    def _context_blocks(self) -> int:
        return ceil_div(self.max_length, self.block_size)

    @cached_property
    def _block_bytes(self) -> list[int]:
        """For each group, one block's keys and values in all its layers."""
        stored_bytes = self.device.capabilities.stored_bytes
        return [2 * sum(map(stored_bytes, group.layers.values())) for group in self.groups]

    @cached_property
    def _one_sequence(self) -> int:
        """The blocks with which one sequence can reach the end of the context."""
        return max(map(self._blocks_for_one, self.groups))

    @property
    def _whole_contexts(self) -> int:
        return self.max_sequences * self._context_blocks

    @cached_property
    def _enough(self) -> list[int]:
        """For each group but the first, the blocks for `usual_sequences` and for what they keep for later prefixes."""
        counts = []
        for group in self.groups[1:]:
            kept = ceil_div(KEPT_FIRST_WINDOWS * (group.window or 0), self.block_size)
            for_each = self.span(group, self.usual_chunk) + kept
            counts.append(max(self.usual_sequences * for_each, self._blocks_for_one(group)))
        return counts

    def _blocks_for_one(self, group: LayerGroup) -> int:
        span = self.span(group)
        return span if self._pool(group, span).capacity >= self.max_length else self._context_blocks

    def _counts(self, blocks: int) -> list[int]:
        """Memory goes to the first group until it holds `max_sequences` contexts. All groups share the rest."""
        if self.config.num_blocks:
            return [blocks] * len(self.groups)
        surplus = max(0, blocks - self._whole_contexts)
        return [blocks, *(min(blocks, enough + surplus) for enough in self._enough)]

    def _pool(self, group: LayerGroup, blocks: int) -> PoolShape:
        """A windowed sequence reuses its blocks, so its table may have more columns than the pool has blocks."""
        plain = self._resolve(blocks, table_blocks=blocks)
        if not self.span(group, self.device.capabilities.chunk_alignment) <= blocks < self._context_blocks:
            return plain
        wide = self._resolve(blocks, table_blocks=self._context_blocks)
        is_free = wide.allocated <= plain.allocated  # Some backends need a block for each column.
        # The first group sets the context's length, and so the size of the rotary tables.
        rotary_bytes = 2 * self._rotary_table(self.max_length).nbytes
        has_modest_tables = group is not self.groups[0] or rotary_bytes <= blocks * self._block_bytes[0]
        return wide if is_free and has_modest_tables and self._tables_fit(wide) else plain

    def _resolve(self, blocks: int, table_blocks: int) -> PoolShape:
        geometry = PageGeometry(
            block_size=self.block_size,
            model_max_sequence_length=self.max_length,
            physical_num_blocks=blocks,
            max_prefill_chunk_size=self.max_chunk,
        )
        layout = self.device.resolve_page_layout(attrs.evolve(geometry, physical_num_blocks=table_blocks))
        return PoolShape(blocks, blocks + self.device.spare_blocks(geometry, layout), layout)

    def _affordable(self, budget: int) -> int:
        return largest_count(lambda blocks: self.nbytes(blocks) <= budget, budget // self._block_bytes[0])

    def _affordable_with_rotary(self, budget: int) -> int:
        def count_fits(blocks: int) -> bool:
            return self.nbytes(blocks) + self.rotary_bytes(blocks) <= budget

        return largest_count(count_fits, min(self._affordable(budget), self._whole_contexts))

    def _asked_blocks(self) -> int:
        if self.config.num_blocks:
            return self.config.num_blocks
        assert self.memory_bytes is not None
        if not (blocks := self._affordable(self.memory_bytes)):
            raise InvalidInputError(
                f"kv_cache_memory_bytes {self.memory_bytes} is less than one block, which takes {self.nbytes(1):,}"
            )
        return min(blocks, self.config.max_num_blocks or blocks)

    def _default_blocks(self, affordable: int) -> int:
        useful = self._whole_contexts
        wanted = max(1, min(affordable, useful, self.config.max_num_blocks or useful))
        blocks = self._within_limit(wanted)
        if blocks < wanted:
            self.warn_of_short_context(blocks, f"it is the largest on {describe_limit(self.device)}")
        return blocks

    def _within_limit(self, wanted: int) -> int:
        """Return the most blocks, up to `wanted`, at which every buffer that grows with the pools fits."""
        limit = self.device.capabilities.max_buffer_bytes
        return wanted if limit is None else largest_count(self._buffers_fit, min(wanted, limit))

    def _buffers_fit(self, blocks: int) -> bool:
        for group, pool in zip(self.groups, self.pools(blocks), strict=True):
            layers = [attrs.evolve(one, shape=(pool.allocated, *one.shape[1:])) for one in set(group.layers.values())]
            if not (self._tables_fit(pool) and all(fits(self.device, spec) for spec in layers)):
                return False
        return True

    def _tables_fit(self, pool: PoolShape) -> bool:
        tables = [BufferSpec(shape=(self.table_rows, pool.layout.width(use)), dtype="int32") for use in PageTableUse]
        return all(fits(self.device, spec) for spec in (*tables, self._rotary_table(pool.capacity)))

    def _rotary_table(self, positions: int) -> BufferSpec:
        """Describe the cos table, or the sin table, of so many positions."""
        shape = (min(positions, self.max_length), max(1, self.rotary_size // 2))
        return BufferSpec(shape=shape, dtype=self.device.capabilities.activation_dtype)

    def _narrower_dtype_hint(self) -> str:
        block = next(iter(self.groups[0].layers.values()))
        dtypes = self.device.capabilities.kv_dtypes
        narrower = [dtype for dtype in dtypes if attrs.evolve(block, dtype=dtype).nbytes < block.nbytes]
        return f", or kv_cache_dtype {narrower[0]}" if narrower else ""
