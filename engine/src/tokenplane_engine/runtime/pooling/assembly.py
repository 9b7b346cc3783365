"""Puts a pooling model's engine together from its files, its settings and an open device."""

import logging
import math
from pathlib import Path

from tokenplane import Device, UnsupportedError
from tokenplane_engine.models.pooling_model import PoolingModel, read_pooling_model
from tokenplane_engine.running.encoder_runner import EncoderRunner
from tokenplane_engine.runtime.pooling.engine import PoolingEngine, pools_one_row
from tokenplane_engine.runtime.pooling.intake import PoolingIntake
from tokenplane_engine.runtime.settings import Settings
from tokenplane_engine.weights.upload import load_weights

_DEFAULT_INPUTS = 128
"""The inputs in one step. Each costs only its rows, so it can be far more than a decoder's sequences."""
_ENOUGH_ROWS = 1024
"""It is twice a decoder's, since a small encoder's kernels are short, and whole inputs seldom fill a step."""
_FOR_GENERATING = ("speculative", "max_lora_rank", "max_lm_heads")

log = logging.getLogger("tokenplane")


def assemble_pooling(device: Device, folder: Path, settings: Settings) -> tuple[PoolingEngine, PoolingIntake]:
    """Build an engine and its intake. All that can be refused is refused before the weights are loaded."""
    for name in _FOR_GENERATING:
        if getattr(settings, name):
            raise UnsupportedError(f"{name} is not supported for a model that embeds or scores: leave it out")
    capabilities = device.capabilities
    model = read_pooling_model(folder, capabilities, settings.quantization)
    settings.check_quantization(capabilities, device.name)
    if capabilities.tensor_parallel_size > 1:
        log.warning("a model that embeds or scores is not sharded: each chip does all of its work")
    max_length = _max_length(device, model, settings)
    row_work = sum(math.prod(weight.shape) for weight in model.weights.values() if not weight.is_table)
    _, max_rows = settings.step_size(capabilities, device.name, row_work, _DEFAULT_INPUTS, _ENOUGH_ROWS)
    max_inputs = settings.max_num_seqs or min(_DEFAULT_INPUTS, max_rows)

    runner = EncoderRunner(
        device,
        model.graph,
        load_weights(device, model.weights, settings.quantization),
        max_sequences=max_inputs,
        max_length=max_length,
        trimmed=pools_one_row(model),
        traced=settings.trace is None or settings.trace.prefill_enabled,
    )
    if not device.allows_fallback:
        runner.check_kernels()
    engine = PoolingEngine(device, model, runner, max_inputs=max_inputs, max_rows=max_rows)
    if settings.warmup is not None or not capabilities.capture_anytime:  # There a step is captured now or never.
        engine.warm_up(settings.default_warmup())
    return engine, PoolingIntake(model=model, max_model_len=max_length)


def _max_length(device: Device, model: PoolingModel, settings: Settings) -> int:
    """Return the longest input. All of it must fit in one step, whose rows are a power of two."""
    length = settings.context_length(model.max_length) if settings.max_model_len else model.trained_length
    if device.capabilities.max_rows is None:
        return length
    most = 1 << (device.capabilities.max_rows.bit_length() - 1)
    if settings.max_model_len and length > most:
        raise UnsupportedError(f"max_model_len {length} is not supported by {device.name}: use {most} or less")
    return min(length, most)
