"""Puts an engine together from a model's files, its settings and an open device.

Adapters and drafters are imported only where they are asked for, which keeps start-up short.
"""

from __future__ import annotations

import importlib
import logging
from typing import TYPE_CHECKING

import attrs

from tokenplane import DTYPES, Device, LoraCacheConfig, UnsupportedError, checks
from tokenplane_engine.caches.cache import Cache
from tokenplane_engine.checkpoints.quantize import refuse_second_rounding
from tokenplane_engine.checkpoints.tensors import HEAD
from tokenplane_engine.decoding.device_sampler import DeviceSampler
from tokenplane_engine.decoding.edit_tables import table_bytes
from tokenplane_engine.device_limits import free_memory
from tokenplane_engine.graph.compiler import Compiler
from tokenplane_engine.graph.passes import Adapted
from tokenplane_engine.models.description import ModelDescription
from tokenplane_engine.models.loading import ModelFiles
from tokenplane_engine.pictures.feature_cache import CACHE_BYTES, FeatureCache
from tokenplane_engine.pictures.prompting import NoPictures
from tokenplane_engine.running.lm_heads import LMHeads
from tokenplane_engine.running.patches import SAMPLING_VERSION, may_patch_inputs
from tokenplane_engine.running.runner import Runner
from tokenplane_engine.running.shapes import Shapes
from tokenplane_engine.runtime.engine import Engine
from tokenplane_engine.runtime.packed_weights import PackedWeights
from tokenplane_engine.runtime.picture_queue import PictureQueue
from tokenplane_engine.runtime.planning import asked_cache_bytes, plan_cache, plan_shapes
from tokenplane_engine.runtime.prompt_pictures import PictureIntake
from tokenplane_engine.runtime.settings import Settings
from tokenplane_engine.runtime.tower import Tower, TowerPlan, plan_tower
from tokenplane_engine.scheduling.adapters import Adapters
from tokenplane_engine.scheduling.allocator import CacheAllocator
from tokenplane_engine.scheduling.limits import StepLimits
from tokenplane_engine.scheduling.scheduler import Scheduler
from tokenplane_engine.speculation.interface import Speculation
from tokenplane_engine.text.tokenizer import Tokenizer
from tokenplane_engine.weights.upload import load_weights

if TYPE_CHECKING:
    from tokenplane_engine.speculation.drafter import DrafterPlan

_SHARE_FOR_SAMPLING = 0.5
"""Of the memory that nothing else has been promised, the most that the sampler's tables, or its work, may take."""

log = logging.getLogger("tokenplane")


def assemble(
    device: Device, files: ModelFiles, tokenizer: Tokenizer, settings: Settings, packed: PackedWeights | None = None
) -> Engine:
    """Build an engine, from `packed` if given. All that can be refused is refused before the weights are loaded."""
    capabilities = device.capabilities
    files = files.fitted(capabilities)
    model, tensors = files.description, files.weights(swappable_head=settings.max_lm_heads > 0)
    if packed:
        model = attrs.evolve(model, kv_fits_float16=packed.index.kv_fits_float16)

    # Plan.
    settings = _without_impossible_speculation(device, settings)
    max_length = settings.context_length(model.max_length)
    drafter = _plan_drafter(tokenizer, model, settings)
    tower = plan_tower(device, files, tokenizer, settings)
    shapes = plan_shapes(device, model, drafter, tensors, settings)
    limits = shapes.limits
    settings.check_quantization(capabilities, device.name)
    if not settings.stored_quantized:  # An engine folder's setting only says how it was built.
        refuse_second_rounding(files.tensors, settings.quantization)
    checks.require(settings.max_lora_rank or not settings.lora_cache, "lora_cache needs a max_lora_rank")
    sizing = plan_cache(device, model, tensors, drafter, shapes, max_length, settings)
    if sizing.config.dtype != (settings.kv_cache_config().dtype or capabilities.kv_dtypes[0]):
        settings = _with_wide_adapters(device, settings)

    # Fill the device. The cache comes last, because by default it takes the memory that is left.
    if packed:
        weights = packed.load(device, tensors)
    else:
        weights = load_weights(device, tensors, settings.quantization, read=settings.reads_weights)
    heads = LMHeads(device, weights[HEAD], settings.max_lm_heads, model.vocab_size, files.vocab_map)
    adapters, adapted = _make_adapter_cache(device, model, settings, limits)
    taps = drafter.taps if drafter else ()
    compiler = Compiler(
        model.graph, weights | {HEAD: heads.current}, taps=taps, adapted=adapted, labels=settings.labels
    )
    reserved_bytes = _reserved_bytes(device, compiler, drafter, limits)
    promised_bytes = reserved_bytes + asked_cache_bytes(capabilities, model, drafter, settings)
    sampler = _open_sampler(device, files, limits.max_sequences, promised_bytes, drafts=drafter is not None)
    if sampler:
        reserved_bytes += capabilities.sampling_bytes_per_column * model.vocab_size
    if isinstance(tower, TowerPlan):
        tower = tower.within_memory(device, reserved_bytes + asked_cache_bytes(capabilities, model, drafter, settings))
    if isinstance(tower, TowerPlan):
        reserved_bytes += tower.nbytes
    cache = Cache(
        sizing,
        model.states,
        reserved_bytes,
        prefix_caching=settings.enable_prefix_caching,
        speculates=drafter is not None,
    )

    # Connect the parts that run.
    trace = settings.trace_config(capabilities)
    runner = Runner(device, model, compiler, cache, shapes, trace, files.vocab_map, device_samples=bool(sampler))
    if settings.l2_policy in ("kv", "activations"):
        runner.keep_in_fast_memory(settings.l2_policy)
    allocator = CacheAllocator(
        cache.block_groups,
        cache.state_group,
        cache.block_size,
        alignment=limits.alignment,
        prefix_caching=cache.prefix_caching,
        recomputed_tokens=drafter.lookahead if drafter else 0,
    )
    speculation = Speculation()
    if drafter:
        speculation = _build_speculation(device, drafter, model, runner, cache, shapes, allocator, settings)
    scheduler = Scheduler(allocator, limits, adapters, model.short_context)
    # A drafter needs each step's tokens on the host. With `finite_kv`, a row that is run in vain must be checked too.
    overlaps = bool(capabilities.overlaps_steps and sampler and not drafter and not capabilities.finite_kv)
    overlaps = overlaps and may_patch_inputs(device)
    picture_intake, pictures = _connect_tower(device, tower, settings)
    engine = Engine(
        device,
        cache,
        heads,
        scheduler,
        runner,
        adapters,
        speculation,
        sampler,
        overlaps=overlaps,
        picture_intake=picture_intake,
        pictures=pictures,
    )

    if packed:
        packed.verify()  # As late as can be, since its threads have been at work meanwhile, but before any step.
    if settings.warmup is not None:
        engine.warm_up(settings.warmup)
    elif not capabilities.capture_anytime:  # A decode step that is not captured now would never be.
        engine.warm_up(attrs.evolve(settings.default_warmup(), include_decode_top_k=True))
    elif not device.allows_fallback:
        runner.check_kernels()
    return engine


def _without_impossible_speculation(device: Device, settings: Settings) -> Settings:
    """Turn speculation off where it cannot run. It only ever changes the speed."""
    if not settings.speculative or (device.capabilities.mixed_steps and device.capabilities.capture_anytime):
        return settings
    reason = f"is not supported by {device.name}, whose steps have fixed shapes"
    if settings.speculation_asked:
        raise UnsupportedError(f"speculative {reason}: leave it out")
    log.warning("the engine's draft is not used: speculation %s", reason)
    return attrs.evolve(settings, speculative=None)


def _with_wide_adapters(device: Device, settings: Settings) -> Settings:
    """Make float32 the adapters' default dtype. A model that float16 is too narrow for has adapters of its range."""
    if any(tier.dtype for tier in settings.lora_cache) or "float32" not in device.capabilities.weight_dtypes:
        return settings
    tiers = settings.lora_cache or (LoraCacheConfig(memory_type="device"),)
    return attrs.evolve(settings, lora_cache=[attrs.evolve(tier, dtype="float32") for tier in tiers])


def _plan_drafter(tokenizer: Tokenizer, model: ModelDescription, settings: Settings) -> DrafterPlan | None:
    if settings.speculative is None:
        return None
    from tokenplane_engine.speculation.drafter import Target

    method = importlib.import_module(f"tokenplane_engine.speculation.{settings.speculative.method}")
    plan: DrafterPlan = method.plan(settings.speculative, Target(tokenizer, model))
    return plan


def _make_adapter_cache(
    device: Device, model: ModelDescription, settings: Settings, limits: StepLimits
) -> tuple[Adapters, Adapted | None]:
    """Return the adapter cache, and what the compiler needs to know of it."""
    if not settings.max_lora_rank:
        return Adapters(), None
    from tokenplane_engine.adapters.cache import AdapterCache

    weights = [projection.weight for projection in model.projections]
    sizes = {weight.module: (weight.shape[1], weight.shape[0]) for weight in weights}
    sequences, _ = settings.usual_step(limits.max_sequences, limits.max_rows)
    cache = AdapterCache(device, sizes, settings.max_lora_rank, settings.lora_cache, sequences)
    return cache, Adapted(cache.pages, {weight.name: number for number, weight in enumerate(weights)})


def _connect_tower(
    device: Device, plan: TowerPlan | NoPictures, settings: Settings
) -> tuple[PictureIntake, PictureQueue | None]:
    """Return what checks pictures on the callers' threads, and what runs them on the engine's."""
    if isinstance(plan, NoPictures):
        return PictureIntake(plan), None
    if not settings.reads_weights:  # A dry run only counts the tower's memory.
        return PictureIntake(plan.pictures), None
    features = FeatureCache(CACHE_BYTES if settings.enable_prefix_caching else 0)
    queue = PictureQueue(Tower(device, plan.files, settings.labels), plan.pictures.processor, features)
    return PictureIntake(plan.pictures, features), queue


def _open_sampler(
    device: Device, files: ModelFiles, sequences: int, promised_bytes: int, *, drafts: bool
) -> DeviceSampler | None:
    """Return what samples on the device, or None if the host must. Warn where that keeps a fast device waiting."""
    vocab_size, free = files.description.vocab_size, free_memory(device)
    working_bytes = device.capabilities.sampling_bytes_per_column * vocab_size
    if files.vocab_map is not None:
        reason = "the LM head has a reduced vocabulary"
    elif device.contract_version < SAMPLING_VERSION:
        reason = f"a plugin has no contract_version of {SAMPLING_VERSION} or more"
    elif table_bytes(sequences, vocab_size) > (free.size - promised_bytes) * _SHARE_FOR_SAMPLING:
        reason = "the tables of penalties and biases do not fit: lower max_num_seqs, or the size of the KV cache"
    elif working_bytes > (free.size - promised_bytes) * _SHARE_FOR_SAMPLING:
        reason = f"the {working_bytes / 1e6:,.0f} MB that sampling takes do not fit: lower the size of the KV cache"
    elif sampler := DeviceSampler.open(device, sequences, vocab_size, drafts=drafts):
        return sampler
    else:
        reason = f"{device.name} cannot run the sampling kernels for this model"
    if device.capabilities.overlaps_steps:
        log.warning("the host samples, and steps do not overlap, because %s", reason)
    elif working_bytes:
        log.warning("the host samples, because %s", reason)
    return None


def _reserved_bytes(device: Device, compiler: Compiler, drafter: DrafterPlan | None, limits: StepLimits) -> int:
    """Return the memory that the cache must leave: for the steps' activations, and for a drafter."""
    sizes = limits.max_rows, limits.max_outputs, DTYPES[device.capabilities.activation_dtype].itemsize
    reserved = compiler.activation_bytes(*sizes)
    if drafter:
        reserved += drafter.weight_bytes + sum(Compiler(graph, {}).activation_bytes(*sizes) for graph in drafter.graphs)
    return reserved


def _build_speculation(
    device: Device,
    drafter: DrafterPlan,
    model: ModelDescription,
    runner: Runner,
    cache: Cache,
    shapes: Shapes,
    allocator: CacheAllocator,
    settings: Settings,
) -> Speculation:
    from tokenplane_engine.speculation.drafter import DrafterContext
    from tokenplane_engine.speculation.speculator import Speculator

    assert settings.speculative is not None
    context = DrafterContext(
        device=device,
        target=model,
        target_weights=runner.weights,
        cache=cache,
        shapes=shapes,
        quantization=settings.quantization,
        traced=settings.trace_config(device.capabilities).decode_enabled,
        labels=settings.labels,
    )
    speculator = Speculator(settings.speculative, drafter.build(context), context, runner, allocator)
    if settings.profiles:
        shapes.also_warm += speculator.shapes(settings.profiles.generation["tokens"])
    return speculator
