"""Fits the steps' shapes and the KV cache to a device, before any weight is loaded."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import attrs

from tokenplane import DTYPES, BufferSpec, Capabilities, Device, PagedKVCacheConfig, Purpose, UnsupportedError
from tokenplane_engine.caches.sizing import PoolSizing, block_spec, group_layers
from tokenplane_engine.caches.specs import KVCacheSpec
from tokenplane_engine.caches.state_group import slots_per_sequence
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.decoding.edit_tables import table_bytes
from tokenplane_engine.device_limits import free_memory, past_the_limit
from tokenplane_engine.graph.compiler import Compiler
from tokenplane_engine.models.description import DecoderDescription, ModelDescription
from tokenplane_engine.models.kv_ranges import kv_fits_float16
from tokenplane_engine.running.shapes import Shapes
from tokenplane_engine.running.step_ceiling import step_ceiling
from tokenplane_engine.runtime.settings import MODEST_ROWS, MODEST_SEQUENCES, Settings
from tokenplane_engine.weights.upload import weight_bytes

if TYPE_CHECKING:
    from tokenplane_engine.speculation.drafter import DrafterPlan

_SHARE_FOR_STATE = 0.25
"""Of the free memory, what the running sequences' recurrent states may take by default."""
_SHARE_FOR_STEPS = 0.25
"""Of the memory that the weights leave, what the activations and the sequences of a default step may take."""

log = logging.getLogger("tokenplane")


def plan_shapes(
    device: Device,
    model: ModelDescription,
    drafter: DrafterPlan | None,
    weights: Mapping[str, Weight],
    settings: Settings,
) -> Shapes:
    """Choose the steps' shapes. A drafter that has a cache runs in the same ones."""
    state_bytes = model.state_bytes * slots_per_sequence(speculates=drafter is not None)
    affordable = max(1, int(free_memory(device).size * _SHARE_FOR_STATE) // max(1, state_bytes))
    capabilities = _with_affordable_defaults(device, model, drafter, weights, settings, state_bytes)
    row_work = _row_work(device, model, weights, settings.quantization)
    sequences, rows = settings.step_size(capabilities, device.name, row_work, affordable)
    ceiling = step_ceiling(device, _decoders(model, drafter), speculates=drafter is not None)
    if ceiling:
        for name, asked, most in (
            ("max_num_seqs", settings.max_num_seqs, ceiling.sequences),
            ("max_num_batched_tokens", settings.max_num_batched_tokens, ceiling.rows),
        ):
            if asked and asked > most:
                raise past_the_limit(device, f"{name} {asked}", f"use {most} or less")
        sequences = min(sequences, ceiling.sequences)
        rows = min(rows, ceiling.rows)
    return Shapes(
        capabilities,
        device.name,
        sequences,
        rows,
        settings.verified_rows,
        embedded=bool(model.deepstack),
        most_outputs=ceiling.outputs if ceiling else None,
    )


def plan_cache(
    device: Device,
    model: DecoderDescription,
    weights: Mapping[str, Weight],
    drafter: DrafterPlan | None,
    shapes: Shapes,
    max_length: int,
    settings: Settings,
) -> PoolSizing:
    """Choose the cache's groups and dtype, and refuse settings that the device's buffers are too small for."""
    asked = settings.kv_cache_config()
    config, layers = _plan_layers(device, model, weights if settings.reads_weights else None, asked)
    draft_layers: dict[KVCacheSpec, BufferSpec] = {}
    if drafter and drafter.decoder:
        # A drafter's cache has a dtype of its own, so that it changes no bit of the model's.
        _, draft_layers = _plan_layers(device, drafter.decoder, drafter.decoder_weights, asked)
    usual_sequences, usual_chunk = settings.usual_step(shapes.limits.max_sequences, shapes.limits.max_rows)
    sizing = PoolSizing(
        device=device,
        config=config,
        memory_bytes=settings.kv_cache_memory_bytes,
        groups=group_layers(layers, draft_layers),
        rotary_size=max(decoder.rotary_columns for decoder in _decoders(model, drafter)),
        max_length=max_length,
        length_asked=settings.length_asked and settings.max_model_len is not None,
        max_sequences=shapes.limits.max_sequences,
        table_rows=shapes.decode[-1].sequences,
        max_chunk=shapes.limits.max_rows,
        usual_sequences=usual_sequences,
        usual_chunk=usual_chunk,
    )
    sizing.check_buffer_limit()
    return sizing


def asked_cache_bytes(
    capabilities: Capabilities, model: DecoderDescription, drafter: DrafterPlan | None, settings: Settings
) -> int:
    """Estimate, from above, the KV cache that the settings demand. It is 0 if they leave its size to the engine."""
    config = settings.kv_cache_config()
    tokens = settings.max_model_len or 0
    if config.num_blocks:
        tokens = config.num_blocks * (config.block_size or capabilities.default_block_size)
    layers = [layer for decoder in _decoders(model, drafter) for layer in decoder.kv_caches]
    dtype = config.dtype or capabilities.kv_dtypes[0]
    token_bytes = 0
    for layer in layers:
        shape = (1, layer.kv_heads, 1, layer.head_size)
        keys = BufferSpec(shape=shape, dtype=dtype, purpose=Purpose.PAGED_KV, shard_axis=layer.shard_axis)
        token_bytes += 2 * keys.shard(capabilities.tensor_parallel_size).nbytes
    return settings.kv_cache_memory_bytes or tokens * token_bytes


def _row_work(device: Device, model: ModelDescription, weights: Mapping[str, Weight], quantization: str | None) -> int:
    """Count one row's multiply-adds. Those of a weight narrower than 16 bits count for its share of that width."""
    if device.capabilities.step_work is None:  # Only that is compared with the count.
        return model.layer_parameters
    distinct = {id(weight): weight for weight in weights.values()}  # A tied LM head is there twice.
    bytes_in_16_bits = 2 * sum(math.prod(weight.shape) for weight in distinct.values())
    share = min(1, weight_bytes(device, weights, quantization) / bytes_in_16_bits)
    return math.ceil(model.layer_parameters * share)


def _with_affordable_defaults(
    device: Device,
    model: DecoderDescription,
    drafter: DrafterPlan | None,
    weights: Mapping[str, Weight],
    settings: Settings,
    state_bytes: int,
) -> Capabilities:
    """Halve the device's default step until it leaves the KV cache most of the memory that the weights leave."""
    capabilities = device.capabilities
    sequences, rows = capabilities.default_sequences, capabilities.default_rows
    if sequences <= MODEST_SEQUENCES and rows <= MODEST_ROWS:
        return capabilities
    taken = weight_bytes(device, weights, settings.quantization) + (drafter.weight_bytes if drafter else 0)
    left = free_memory(device).size - taken
    budget = min(left * _SHARE_FOR_STEPS, left - asked_cache_bytes(capabilities, model, drafter, settings))
    compiler, element_bytes = Compiler(model.graph, {}), DTYPES[capabilities.activation_dtype].itemsize

    def needed_bytes() -> int:
        per_sequence = state_bytes + table_bytes(1, model.vocab_size)
        return compiler.activation_bytes(rows, min(sequences, rows), element_bytes) + sequences * per_sequence

    while (sequences > MODEST_SEQUENCES or rows > MODEST_ROWS) and needed_bytes() > budget:
        sequences = min(sequences, max(MODEST_SEQUENCES, sequences // 2))
        rows = min(rows, max(MODEST_ROWS, rows // 2))
    return attrs.evolve(capabilities, default_sequences=sequences, default_rows=rows)


def _decoders(model: DecoderDescription, drafter: DrafterPlan | None) -> list[DecoderDescription]:
    return [model, drafter.decoder] if drafter and drafter.decoder else [model]


def _plan_layers(
    device: Device, decoder: DecoderDescription, weights: Mapping[str, Weight] | None, asked: PagedKVCacheConfig
) -> tuple[PagedKVCacheConfig, dict[KVCacheSpec, BufferSpec]]:
    """Return the configuration with its dtype set, and one block of each layer's keys."""
    block_spec(device, decoder.kv_caches[0], asked)  # It refuses a bad setting before any weight is read.
    config = attrs.evolve(asked, dtype=_choose_dtype(device, decoder, weights, asked.dtype))
    return config, {layer: block_spec(device, layer, config) for layer in decoder.kv_caches}


def _choose_dtype(
    device: Device, decoder: DecoderDescription, weights: Mapping[str, Weight] | None, asked: str | None
) -> str:
    """Return the dtype that was `asked` for, or else the backend's default, unless that is too narrow a float16.

    Without `weights`, float16 is taken to be wide enough.
    """
    capabilities = device.capabilities
    dtype = asked or capabilities.kv_dtypes[0]
    uses_float16 = "float16" in (dtype, capabilities.activation_dtype)
    if not uses_float16 or weights is None or _kv_fits_float16(decoder, weights):
        return dtype
    problem = "the model's keys or values are outside the range of float16"
    wider = [name for name in ("float32", "bfloat16") if name in capabilities.kv_dtypes]
    if capabilities.activation_dtype == "float16" or not wider:
        raise UnsupportedError(f"{problem}, in which {device.name} would hold them: run it in bfloat16 or float32")
    if asked:
        log.warning("%s, so its results may be wrong: leave kv_cache_dtype out", problem)
        return asked
    return wider[0]


def _kv_fits_float16(decoder: DecoderDescription, weights: Mapping[str, Weight]) -> bool:
    if decoder.kv_fits_float16 is None:
        return kv_fits_float16(decoder.graph, weights)
    return decoder.kv_fits_float16
