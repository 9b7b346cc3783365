"""Sizes and allocates the paged KV cache of a group of layers."""

import logging
from collections.abc import Mapping

import attrs
import numpy as np

from tokenplane import (
    Buffer,
    BufferSpec,
    Device,
    InvalidInputError,
    OutOfMemoryError,
    PagedKVCacheConfig,
    PageGeometry,
    Purpose,
    UnsupportedError,
)
from tokenplane_engine.loading.tensors import Weight
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.kv_ranges import kv_fits_float16

# The share of free memory that a pool of no given size may take. Memory that is lazy is the host's, and shared.
_SHARE, _SHARE_OF_HOST = 0.9, 0.5

log = logging.getLogger("tokenplane")


def block_spec(device: Device, model: ModelConfig, config: PagedKVCacheConfig) -> BufferSpec:
    """One block of one layer's keys. Refuses what the device cannot hold, before any weight is loaded."""
    capabilities = device.capabilities
    spec = BufferSpec(
        shape=(1, model.kv_heads, config.block_size or capabilities.default_block_size, model.head_size),
        dtype=config.dtype or capabilities.kv_dtypes[0],
        purpose=Purpose.PAGED_KV,
        memory=config.memory_config,
    )
    capabilities.check_buffer(spec, device.name)
    return spec


def choose_dtype(device: Device, model: ModelConfig, tensors: Mapping[str, Weight], asked: str | None) -> str:
    """The cache's dtype: the one `asked` for, or else the backend's default, unless that is too narrow a float16."""
    capabilities = device.capabilities
    dtype = asked or capabilities.kv_dtypes[0]
    if "float16" not in (dtype, capabilities.activation_dtype) or kv_fits_float16(model, tensors):
        return dtype
    problem = "the model's keys or values are outside the range of float16"
    wider = [name for name in ("float32", "bfloat16") if name in capabilities.kv_dtypes]
    if capabilities.activation_dtype == "float16" or not wider:
        raise UnsupportedError(f"{problem}, in which {device.name} would hold them: run it in bfloat16 or float32")
    if asked:
        log.warning("%s, so its results may be wrong: leave kv_cache_dtype out", problem)
        return asked
    return wider[0]


class KVCache:
    def __init__(
        self,
        device: Device,
        model: ModelConfig,
        config: PagedKVCacheConfig,
        *,
        draft_blocks: list[BufferSpec],
        memory_bytes: int | None,
        reserved_bytes: int,
        max_length: int,
        max_sequences: int,
        max_chunk: int,
    ) -> None:
        """`reserved_bytes` of the free memory are left alone.

        A drafter gives one of `draft_blocks` for each of its layers, and gets pages of the same numbers.
        """
        self._device = device
        block = block_spec(device, model, config)
        self.block_size = size = block.shape[2]
        self.block_bytes = 2 * sum(
            map(device.capabilities.stored_bytes, [block] * model.attention_layers + draft_blocks)
        )
        free = device.memory_info(block.memory).free
        blocks = config.num_blocks
        if blocks is None:
            if memory_bytes is None:
                share = _SHARE_OF_HOST if device.capabilities.lazy_memory else _SHARE
                useful = max_sequences * -(-max_length // size)
                blocks = max(1, min(int((free - reserved_bytes) * share) // self.block_bytes, useful))
            elif not (blocks := memory_bytes // self.block_bytes):
                raise InvalidInputError(
                    f"kv_cache_memory_bytes {memory_bytes} is less than one block, which takes {self.block_bytes:,}"
                )
            blocks = min(blocks, config.max_num_blocks or blocks)
        if blocks * self.block_bytes + reserved_bytes > free:
            raise OutOfMemoryError(
                f"a KV cache of {blocks:,} blocks needs {blocks * self.block_bytes / 1e6:,.1f} MB and activations need "
                f"{reserved_bytes / 1e6:,.1f} MB, but {device.name} has {free / 1e6:,.1f} MB free: lower num_blocks, "
                "kv_cache_memory_bytes or max_num_batched_tokens"
            )
        self.num_blocks = blocks
        self.config = attrs.evolve(config, block_size=size, dtype=block.dtype, num_blocks=blocks)
        geometry = PageGeometry(
            block_size=size,
            model_max_sequence_length=max_length,
            physical_num_blocks=blocks,
            max_prefill_chunk_size=max_chunk,
        )
        self.layout = device.resolve_page_layout(geometry)
        self.allocated_blocks = blocks + device.spare_blocks(geometry, self.layout)
        self.capacity = min(max_length, self.layout.raw_capacity_width * size)
        """The most positions that one sequence can store."""
        self.layers = [self._allocate(block, f"{index}") for index in range(model.attention_layers)]
        self.draft_layers = [self._allocate(spec, f"draft.{index}") for index, spec in enumerate(draft_blocks)]
        self._buffers = [buffer for layer in self.layers + self.draft_layers for buffer in layer]

    def copy_page(self, source: int, target: int) -> None:
        for buffer in self._buffers:
            self._device.copy(buffer, buffer, source_start=source, target_start=target, count=1)

    def scrub(self, pages: list[int]) -> None:
        """Zero pages that may hold NaN, if the device needs its unused slots finite."""
        for buffer in self._buffers if self._device.capabilities.finite_kv else ():
            for page in pages:
                self._device.write(buffer, np.zeros((1, *buffer.shape[1:]), buffer.spec.numpy_dtype), start=page)

    def _allocate(self, block: BufferSpec, layer: str) -> tuple[Buffer, Buffer]:
        shape = (self.allocated_blocks, *block.shape[1:])
        keys, values = (
            self._device.allocate(attrs.evolve(block, shape=shape, name=f"{name}.{layer}"))
            for name in ("keys", "values")
        )
        for buffer in (keys, values) if self._device.capabilities.finite_kv else ():
            self._device.write(buffer, np.zeros(shape, block.numpy_dtype))
        return keys, values
