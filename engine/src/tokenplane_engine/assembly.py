"""Puts an engine together from a model folder, settings and an open device."""

from pathlib import Path

from tokenplane import DTYPES, Buffer, BufferSpec, Device, Purpose, WarmupConfig
from tokenplane_engine.engine import Engine
from tokenplane_engine.loading.checkpoint import read_checkpoint
from tokenplane_engine.loading.weights import load_weights, parameter_count
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.llama import Llama, tensor_shapes
from tokenplane_engine.running.kv_cache import KVCache, block_spec
from tokenplane_engine.running.runner import Runner
from tokenplane_engine.running.shapes import Shapes
from tokenplane_engine.scheduling.pages import PagePool
from tokenplane_engine.scheduling.scheduler import Scheduler, StepLimits
from tokenplane_engine.settings import Settings


def assemble(device: Device, folder: Path, config: ModelConfig, settings: Settings) -> Engine:
    """All that can be refused is refused before the weights are read."""
    capabilities, tensors = device.capabilities, tensor_shapes(config)
    max_length, cache_config = settings.context_length(config.max_length), settings.kv_cache_config()
    shapes = Shapes(capabilities, device.name, *settings.step_size(capabilities, device.name, parameter_count(tensors)))
    block_spec(device, config, cache_config)
    settings.check_quantization(capabilities, device.name)

    weights = load_weights(
        device, read_checkpoint(folder), tensors, tied=config.tied_embeddings, quantization=settings.quantization
    )
    cache = KVCache(
        device,
        config,
        cache_config,
        memory_bytes=settings.kv_cache_memory_bytes,
        reserved_bytes=_activation_bytes(config, shapes.limits, capabilities.activation_dtype),
        max_length=max_length,
        max_sequences=shapes.limits.max_sequences,
        max_chunk=shapes.limits.max_rows,
    )
    runner = Runner(
        device, Llama(config, weights, _rotary(device, config, cache.capacity)), cache, shapes, settings.trace
    )
    if settings.l2_policy in ("kv", "activations"):
        runner.keep_in_fast_memory(settings.l2_policy)
    if settings.warmup is not None or not capabilities.capture_anytime:
        runner.warm_up(settings.warmup or WarmupConfig())
    elif not device.allows_fallback:
        runner.check_kernels()

    # Where untouched pages cost nothing, a pool that no one sized keeps only one context of idle prefixes.
    sized = cache_config.is_resolved() or settings.kv_cache_memory_bytes is not None
    pool = PagePool(
        cache.num_blocks, cache.layout.raw_capacity_width if capabilities.lazy_memory and not sized else None
    )
    scheduler = Scheduler(pool, cache.block_size, shapes.limits, prefix_caching=settings.enable_prefix_caching)
    return Engine(device, cache, scheduler, runner)


def _activation_bytes(config: ModelConfig, limits: StepLimits, dtype: str) -> int:
    """An upper estimate. Shapes double in size, so all of them together take twice the largest."""
    attention = (config.heads + config.kv_heads) * config.head_size
    row = 5 * config.hidden_size + 2 * config.intermediate_size + 3 * attention
    rows = limits.max_rows + limits.max_outputs
    return 2 * (rows * row + limits.max_outputs * config.vocab_size) * DTYPES[dtype].itemsize


def _rotary(device: Device, config: ModelConfig, length: int) -> tuple[Buffer, Buffer]:
    dtype = device.capabilities.activation_dtype
    buffers = []
    for name, table in zip(("cos", "sin"), config.rope.tables(length, config.head_size), strict=True):
        buffers.append(device.allocate(BufferSpec(shape=table.shape, dtype=dtype, purpose=Purpose.CONSTANT, name=name)))
        device.write(buffers[-1], table)
    return buffers[0], buffers[1]
