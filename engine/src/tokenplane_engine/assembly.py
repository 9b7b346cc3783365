"""Puts an engine together from a model folder, settings and an open device.

Adapters and speculation are imported only where they are asked for, which keeps start-up short.
"""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from tokenplane import DTYPES, Device, UnsupportedError, WarmupConfig
from tokenplane_engine.engine import Engine
from tokenplane_engine.loading.checkpoint import read_checkpoint
from tokenplane_engine.loading.weights import find_tensors, load_rotary, load_weights, parameter_count
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.llama import Llama, projections, tensor_shapes
from tokenplane_engine.models.ops import Adapted
from tokenplane_engine.running.kv_cache import KVCache, block_spec
from tokenplane_engine.running.runner import Runner
from tokenplane_engine.running.shapes import Shapes
from tokenplane_engine.scheduling.pages import PagePool
from tokenplane_engine.scheduling.scheduler import Scheduler, StepLimits
from tokenplane_engine.settings import Settings

if TYPE_CHECKING:
    from tokenplane_engine.adapters.cache import AdapterCache
    from tokenplane_engine.speculation.drafter import DrafterPlan


def assemble(device: Device, folder: Path, config: ModelConfig, settings: Settings) -> Engine:
    """All that can be refused is refused before the weights are read."""
    capabilities, tensors, speculative = device.capabilities, tensor_shapes(config), settings.speculative
    max_length, cache_config = settings.context_length(config.max_length), settings.kv_cache_config()
    step_size = settings.step_size(capabilities, device.name, parameter_count(tensors))
    shapes = Shapes(capabilities, device.name, *step_size, speculative.max_verify_tree_size if speculative else 1)
    block_spec(device, config, cache_config)
    settings.check_quantization(capabilities, device.name)
    stored = find_tensors(read_checkpoint(folder), tensors, tied=config.tied_embeddings)
    drafter = _plan_drafter(device, folder, config, settings)

    weights = load_weights(device, stored, settings.quantization)
    adapters = _adapter_cache(device, config, settings, shapes.limits)
    activations = _activation_bytes(config, shapes.limits, capabilities.activation_dtype)
    cache = KVCache(
        device,
        config,
        cache_config,
        draft=drafter.kv if drafter else None,
        memory_bytes=settings.kv_cache_memory_bytes,
        reserved_bytes=2 * activations + drafter.weight_bytes if drafter else activations,
        max_length=max_length,
        max_sequences=shapes.limits.max_sequences,
        max_chunk=shapes.limits.max_rows,
    )
    model = Llama(config, weights, load_rotary(device, config, cache.capacity), drafter.taps if drafter else ())
    modules = {weights[f"{name}.weight"]: index for index, name in enumerate(projections(config))}
    adapted = Adapted(adapters.pages, modules) if adapters else None
    runner = Runner(device, model, cache, cache.layers, shapes, settings.trace, adapted)
    if settings.l2_policy in ("kv", "activations"):
        runner.keep_in_fast_memory(settings.l2_policy)
    if settings.warmup is not None or not capabilities.capture_anytime:
        runner.warm_up(settings.warmup or WarmupConfig())
    elif not device.allows_fallback:
        runner.check_kernels()

    # Where untouched pages cost nothing, a pool that no one sized keeps only one context of idle prefixes.
    sized = cache_config.is_resolved() or settings.kv_cache_memory_bytes is not None
    max_idle = cache.layout.raw_capacity_width if capabilities.lazy_memory and not sized else None
    scheduler = Scheduler(
        PagePool(cache.num_blocks, max_idle),
        cache.block_size,
        shapes.limits,
        prefix_caching=settings.enable_prefix_caching,
        adapters=adapters,
        recomputed_tokens=drafter.lookahead if drafter else 0,
    )
    speculator = None
    if speculative and drafter:
        from tokenplane_engine.speculation.drafter import Workshop
        from tokenplane_engine.speculation.speculator import Speculator

        workshop = Workshop(
            device=device,
            target=model,
            cache=cache,
            shapes=shapes,
            quantization=settings.quantization,
            traced=settings.trace.decode_enabled,
        )
        speculator = Speculator(speculative, drafter.build(workshop), workshop, runner, scheduler)
    return Engine(device, cache, scheduler, runner, adapters, speculator)


def _plan_drafter(device: Device, folder: Path, config: ModelConfig, settings: Settings) -> DrafterPlan | None:
    if settings.speculative is None:
        return None
    if not (device.capabilities.mixed_steps and device.capabilities.capture_anytime):
        raise UnsupportedError(
            f"speculative is not supported by {device.name}, whose steps have fixed shapes: leave it out"
        )
    from tokenplane_engine.speculation.drafter import Target

    method = importlib.import_module(f"tokenplane_engine.speculation.{settings.speculative.method}")
    plan: DrafterPlan = method.plan(settings.speculative, Target(folder, config))
    if plan.kv:
        block_spec(device, plan.kv, settings.kv_cache_config())
    return plan


def _adapter_cache(device: Device, config: ModelConfig, settings: Settings, limits: StepLimits) -> AdapterCache | None:
    if not settings.max_lora_rank:
        return None
    from tokenplane_engine.adapters.cache import AdapterCache

    return AdapterCache(device, projections(config), settings.max_lora_rank, settings.lora_cache, limits.max_sequences)


def _activation_bytes(config: ModelConfig, limits: StepLimits, dtype: str) -> int:
    """An upper estimate. Shapes double in size, so all of them together take twice the largest."""
    attention = (config.heads + config.kv_heads) * config.head_size
    row = 5 * config.hidden_size + 2 * config.intermediate_size + 3 * attention
    rows = limits.max_rows + limits.max_outputs
    return 2 * (rows * row + limits.max_outputs * config.vocab_size) * DTYPES[dtype].itemsize
