"""Puts an engine together from a model's files, settings and an open device.

Adapters and speculation are imported only where they are asked for, which keeps start-up short.
"""

from __future__ import annotations

import importlib
import logging
from typing import TYPE_CHECKING

import attrs

from tokenplane import BufferSpec, Device, LoraCacheConfig, UnsupportedError, checks
from tokenplane_engine.caches.block_pool import BlockPool
from tokenplane_engine.checkpoints.tensors import HEAD
from tokenplane_engine.device_limits import free_memory, past_the_limit
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.families import decoder_class, projections
from tokenplane_engine.models.loading import ModelFiles
from tokenplane_engine.models.ops import Adapted
from tokenplane_engine.running.footprint import activation_bytes, state_bytes
from tokenplane_engine.running.kv_cache import KVCache, block_spec, choose_dtype
from tokenplane_engine.running.lm_heads import LMHeads
from tokenplane_engine.running.pool_size import PoolSizing
from tokenplane_engine.running.runner import Runner
from tokenplane_engine.running.shapes import Shapes
from tokenplane_engine.running.state_cache import StateCache
from tokenplane_engine.running.step_ceiling import step_ceiling
from tokenplane_engine.runtime.engine import Engine
from tokenplane_engine.runtime.settings import Settings
from tokenplane_engine.scheduling.adapters import Adapters
from tokenplane_engine.scheduling.limits import StepLimits
from tokenplane_engine.scheduling.scheduler import Scheduler
from tokenplane_engine.speculation.interface import Speculation
from tokenplane_engine.text.tokenizer import Tokenizer
from tokenplane_engine.weights.split_matrix import Matrix, SplitMatrix
from tokenplane_engine.weights.upload import load_rotary, load_weights, parameter_count

if TYPE_CHECKING:
    from tokenplane_engine.speculation.drafter import DrafterPlan

_SHARE_FOR_STATE = 0.25

log = logging.getLogger("tokenplane")


def assemble(device: Device, files: ModelFiles, tokenizer: Tokenizer, settings: Settings) -> Engine:
    """All that can be refused is refused before the weights are loaded."""
    capabilities, config, tensors = device.capabilities, files.config, files.arranged()
    settings = _without_what_cannot_run(device, config, settings)
    max_length, cache_config = settings.context_length(config.max_length), settings.kv_cache_config()
    drafter = _plan_drafter(tokenizer, config, settings)
    models = [config, drafter.kv] if drafter and drafter.kv else [config]
    shapes = _plan_shapes(device, models, parameter_count(tensors), settings)
    limits = shapes.limits
    block_spec(device, config, cache_config)
    settings.check_quantization(capabilities, device.name)
    checks.require(settings.max_lora_rank or not settings.lora_cache, "lora_cache needs a max_lora_rank")
    draft_blocks = _draft_blocks(device, drafter, settings)
    kv_dtype = choose_dtype(device, config, tensors, cache_config.dtype)
    if kv_dtype != (cache_config.dtype or capabilities.kv_dtypes[0]):
        settings = _with_wide_adapters(device, settings)
    cache_config = attrs.evolve(cache_config, dtype=kv_dtype)
    sizing = PoolSizing(
        device=device,
        config=cache_config,
        memory_bytes=settings.kv_cache_memory_bytes,
        block=block_spec(device, config, cache_config),
        attention_layers=config.attention_layers,
        draft_blocks=draft_blocks,
        rotary_size=max(model.rotary_size for model in models),
        max_length=max_length,
        length_asked=settings.length_asked and settings.max_model_len is not None,
        max_sequences=limits.max_sequences,
        table_rows=shapes.decode[-1].sequences,
        max_chunk=limits.max_rows,
    )
    sizing.check_buffer_limit()

    weights = load_weights(device, tensors, settings.quantization)
    heads = LMHeads(device, weights[HEAD], settings.max_lm_heads, config.vocab_size, files.vocab_map)
    adapters, adapted = _adapters(device, config, weights, settings, limits)
    states = StateCache(device, config, limits.max_sequences)
    activations = activation_bytes(config, limits.max_rows, limits.max_outputs, capabilities.activation_dtype)
    if any(isinstance(weight, SplitMatrix) for weight in weights.values()):
        activations *= 2  # The terms of a split product take a second buffer of each width.
    cache = KVCache(sizing, reserved_bytes=2 * activations + drafter.weight_bytes if drafter else activations)
    model = decoder_class(config)(
        config,
        weights | {HEAD: heads.current},
        load_rotary(device, config, cache.capacity),
        vocab_map=files.vocab_map,
        states=states.layers,
        taps=drafter.taps if drafter else (),
    )
    runner = Runner(device, model, cache, cache.layers, shapes, settings.trace, settings.labels, adapted)
    if settings.l2_policy in ("kv", "activations"):
        runner.keep_in_fast_memory(settings.l2_policy)

    # Where untouched pages cost nothing, a pool that no one sized keeps only one context of idle prefixes.
    max_idle = cache.layout.raw_capacity_width if capabilities.lazy_memory and sizing.is_default else None
    scheduler = Scheduler(
        BlockPool(cache.num_blocks, max_idle),
        cache.block_size,
        limits,
        prefix_caching=settings.enable_prefix_caching,
        adapters=adapters,
        recomputed_tokens=drafter.lookahead if drafter else 0,
    )
    guessing = Speculation()
    if settings.speculative and drafter:
        from tokenplane_engine.speculation.drafter import DrafterContext
        from tokenplane_engine.speculation.speculator import Speculator

        workshop = DrafterContext(
            device=device,
            target=model,
            cache=cache,
            shapes=shapes,
            quantization=settings.quantization,
            traced=settings.trace.decode_enabled,
            labels=settings.labels,
        )
        guessing = Speculator(settings.speculative, drafter.build(workshop), workshop, runner, scheduler)
        if settings.profiles:
            shapes.also_warm += guessing.shapes(settings.profiles.generation["tokens"])
    if settings.warmup is not None or not capabilities.capture_anytime:
        runner.warm_up(settings.default_warmup())
    elif not device.allows_fallback:
        runner.check_kernels()
    return Engine(device, cache, states, heads, scheduler, runner, adapters, guessing)


def _plan_shapes(device: Device, models: list[ModelConfig], parameters: int, settings: Settings) -> Shapes:
    """The steps' shapes. `models` are the model and then its drafter, if that runs in the same shapes."""
    capabilities, config = device.capabilities, models[0]
    affordable = max(1, int(free_memory(device).size * _SHARE_FOR_STATE) // max(1, state_bytes(config)))
    sequences, rows = settings.step_size(capabilities, device.name, parameters, affordable)
    ceiling = step_ceiling(device, models, speculates=settings.speculative is not None)
    if ceiling:
        for name, asked, most in (
            ("max_num_seqs", settings.max_num_seqs, ceiling.sequences),
            ("max_num_batched_tokens", settings.max_num_batched_tokens, ceiling.rows),
        ):
            if asked and asked > most:
                raise past_the_limit(device, f"{name} {asked}", f"use {most} or less")
        sequences, rows = min(sequences, ceiling.sequences), min(rows, ceiling.rows)
    return Shapes(
        capabilities,
        device.name,
        sequences,
        rows,
        settings.verified_rows,
        embedded=bool(config.deepstack),
        most_outputs=ceiling.outputs if ceiling else None,
    )


def _without_what_cannot_run(device: Device, config: ModelConfig, settings: Settings) -> Settings:
    """Both only ever change the speed, so a hybrid goes without them. Its state cannot be shared or wound back."""
    if config.recurrent:
        wanted = {"prefix caching": settings.enable_prefix_caching, "speculation": settings.speculative}
        for feature in filter(wanted.get, wanted):
            log.warning("%s is off: %s has recurrent layers, whose state has no earlier copy", feature, config.family)
        return attrs.evolve(settings, enable_prefix_caching=False, speculative=None)
    if settings.speculative and not (device.capabilities.mixed_steps and device.capabilities.capture_anytime):
        reason = f"is not supported by {device.name}, whose steps have fixed shapes"
        if settings.speculation_asked:
            raise UnsupportedError(f"speculative {reason}: leave it out")
        log.warning("the engine's draft is not used: speculation %s", reason)
        return attrs.evolve(settings, speculative=None)
    return settings


def _with_wide_adapters(device: Device, settings: Settings) -> Settings:
    """A model that float16 is too narrow for has adapters of the same range, so their default dtype is float32."""
    if any(tier.dtype for tier in settings.lora_cache) or "float32" not in device.capabilities.weight_dtypes:
        return settings
    tiers = settings.lora_cache or (LoraCacheConfig(memory_type="device"),)
    return attrs.evolve(settings, lora_cache=[attrs.evolve(tier, dtype="float32") for tier in tiers])


def _plan_drafter(tokenizer: Tokenizer, config: ModelConfig, settings: Settings) -> DrafterPlan | None:
    if settings.speculative is None:
        return None
    from tokenplane_engine.speculation.drafter import Target

    method = importlib.import_module(f"tokenplane_engine.speculation.{settings.speculative.method}")
    plan: DrafterPlan = method.plan(settings.speculative, Target(tokenizer, config))
    return plan


def _draft_blocks(device: Device, drafter: DrafterPlan | None, settings: Settings) -> list[BufferSpec]:
    """One block for each layer of a drafter's cache. It has a dtype of its own, so it changes no bit of the model's."""
    if drafter is None or drafter.kv is None:
        return []
    config = settings.kv_cache_config()
    dtype = choose_dtype(device, drafter.kv, drafter.kv_tensors, config.dtype)
    return [block_spec(device, drafter.kv, attrs.evolve(config, dtype=dtype))] * drafter.kv.attention_layers


def _adapters(
    device: Device, config: ModelConfig, weights: dict[str, Matrix], settings: Settings, limits: StepLimits
) -> tuple[Adapters, Adapted | None]:
    """The cache, and what the model's projections need of it."""
    if not settings.max_lora_rank:
        return Adapters(), None
    from tokenplane_engine.adapters.cache import AdapterCache

    modules = projections(config)
    cache = AdapterCache(device, modules, settings.max_lora_rank, settings.lora_cache, limits.max_sequences)
    return cache, Adapted(cache.pages, {weights[f"{name}.weight"]: index for index, name in enumerate(modules)})
