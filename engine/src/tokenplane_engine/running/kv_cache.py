"""Allocates the paged KV cache of a group of layers."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import attrs
import numpy as np

from tokenplane import (
    DTYPES,
    Buffer,
    BufferSpec,
    Device,
    OutOfMemoryError,
    PagedKVCacheConfig,
    Purpose,
    UnsupportedError,
)
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.device_limits import fits, most_that_fit, past_the_limit
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.kv_ranges import kv_fits_float16
from tokenplane_engine.running.pool_size import PoolSizing

_PLACEHOLDER_WIDTH, _PLACEHOLDER_ROWS = 1024, 4096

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
    if not fits(device, spec):
        raise past_the_limit(device, f"block_size {spec.shape[2]}", "use a smaller one")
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
    def __init__(self, sizing: PoolSizing, reserved_bytes: int) -> None:
        """`reserved_bytes` of the free memory are left alone."""
        self._device = device = sizing.device
        self._sizing = sizing
        self.block_size = sizing.block_size
        self.block_bytes = sizing.block_bytes
        blocks = sizing.choose_blocks(reserved_bytes)
        if sizing.is_default and not device.reports_memory:
            with _held_back(device, reserved_bytes + 2 * sizing.rotary_table(blocks).nbytes):
                self._allocate_at_most(blocks)
        else:
            self._allocate_pool(blocks)
        dtype = sizing.block.dtype
        self.config = attrs.evolve(sizing.config, block_size=self.block_size, dtype=dtype, num_blocks=self.num_blocks)
        self.capacity = min(sizing.max_length, self.layout.raw_capacity_width * self.block_size)
        """The most positions that one sequence can store."""
        self.growth_remedy = sizing.growth_remedy(self.num_blocks)

    def copy_page(self, source: int, target: int) -> None:
        for buffer in self._buffers:
            self._device.copy(buffer, buffer, source_start=source, target_start=target, count=1)

    def scrub(self, pages: list[int]) -> None:
        """Zero pages that may hold NaN, if the device needs its unused slots finite."""
        for buffer in self._buffers if self._device.capabilities.finite_kv else ():
            for page in pages:
                self._device.write(buffer, np.zeros((1, *buffer.shape[1:]), buffer.spec.numpy_dtype), start=page)

    def _allocate_at_most(self, wanted: int) -> None:
        """Halve the pool until the device has room for it."""
        blocks = wanted
        while True:
            try:
                self._allocate_pool(blocks)
                break
            except OutOfMemoryError:
                if blocks == 1:
                    raise
                blocks //= 2
        if blocks < wanted:
            self._sizing.warn_of_short_context(blocks, f"{self._device.name} has no room for a larger one")

    def _allocate_pool(self, blocks: int) -> None:
        """Allocate every layer's keys and values, or none."""
        sizing = self._sizing
        self.num_blocks = blocks
        self.layout, self.allocated_blocks = sizing.layout(blocks)
        with ExitStack() as guard:
            self.layers = [self._allocate(sizing.block, f"{i}", guard) for i in range(sizing.attention_layers)]
            self.draft_layers = [self._allocate(one, f"draft.{i}", guard) for i, one in enumerate(sizing.draft_blocks)]
            guard.pop_all()
        self._buffers = [buffer for layer in self.layers + self.draft_layers for buffer in layer]

    def _allocate(self, block: BufferSpec, layer: str, guard: ExitStack) -> tuple[Buffer, Buffer]:
        shape = (self.allocated_blocks, *block.shape[1:])
        keys, values = (
            guard.enter_context(self._device.allocate(attrs.evolve(block, shape=shape, name=f"{name}.{layer}")))
            for name in ("keys", "values")
        )
        for buffer in (keys, values) if self._device.capabilities.finite_kv else ():
            self._device.write(buffer, np.zeros(shape, block.numpy_dtype))
        return keys, values


@contextmanager
def _held_back(device: Device, size: int) -> Iterator[None]:
    """Occupy `size` bytes for a `with` block, so that a pool that is sized by trial leaves them for the steps."""
    dtype = device.capabilities.activation_dtype
    width = most_that_fit(device, DTYPES[dtype].itemsize, _PLACEHOLDER_WIDTH)
    row_bytes = width * DTYPES[dtype].itemsize
    rows, rows_per_buffer = math.ceil(size / row_bytes), most_that_fit(device, row_bytes, _PLACEHOLDER_ROWS)
    with ExitStack() as placeholders:
        try:
            for first in range(0, rows, rows_per_buffer):
                spec = BufferSpec(shape=(min(rows_per_buffer, rows - first), width), dtype=dtype, name="placeholder")
                placeholders.enter_context(device.allocate(spec))
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"activations need {size / 1e6:,.1f} MB, for which {device.name} has no room beside the weights: "
                "lower max_num_batched_tokens"
            ) from error
        yield
