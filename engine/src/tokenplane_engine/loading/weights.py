"""Puts weights on a device, in the dtype or format that the device takes."""

import logging
import math
from collections.abc import Mapping

from tokenplane import Buffer, BufferSpec, Device, OutOfMemoryError, Purpose
from tokenplane_engine.loading.quantize import convert, stored_format
from tokenplane_engine.loading.tensors import EMBEDDING, HEAD, Weight
from tokenplane_engine.models.config import ModelConfig

_EXACT = (".A_log", ".dt_bias", ".D")
"""A recurrence compounds their rounding, so they stay float32."""

log = logging.getLogger("tokenplane")


def load_weights(device: Device, tensors: Mapping[str, Weight], quantization: str | None) -> dict[str, Buffer]:
    """A buffer for each tensor. The memory is checked before any is read."""
    shared = tensors[HEAD] is tensors[EMBEDDING] and device.capabilities.tied_embeddings
    specs = {
        name: _spec(device, name, tensor, shared, quantization)
        for name, tensor in tensors.items()
        if not (shared and name == HEAD)
    }
    needed, free = sum(map(device.capabilities.stored_bytes, specs.values())), device.memory_info().free
    if needed > free:
        remedy = device.capabilities.quantization_remedy or "quantization"
        raise OutOfMemoryError(
            f"the weights need {needed / 1e6:,.1f} MB and {device.name} has {free / 1e6:,.1f} MB free: "
            f"use a smaller model or {remedy}"
        )
    floats = [name for name, spec in specs.items() if tensors[name].is_matrix and not spec.quantization]
    if any(tensors[name].format for name in floats):
        log.warning("%s cannot hold this engine's quantised weights, so they are widened as they load", device.name)
    elif quantization and floats:
        log.warning(
            "%d matrices, such as %s, are not quantised: no group size divides their rows", len(floats), floats[0]
        )
    buffers = {}
    # The largest goes first: while a tensor loads it is in memory twice.
    for name in sorted(specs, key=lambda name: name not in (EMBEDDING, HEAD)):
        buffers[name] = _store(device, specs[name], tensors[name])
    buffers.setdefault(HEAD, buffers[EMBEDDING])
    return buffers


def upload(device: Device, name: str, tensor: Weight, quantization: str | None) -> Buffer:
    """One matrix or vector. Its name may lack the "model." of a whole model's."""
    return _store(device, _spec(device, name, tensor, False, quantization), tensor)


def load_rotary(device: Device, config: ModelConfig, length: int) -> tuple[Buffer, Buffer] | None:
    """The cos and sin tables of `length` positions, if the model has any."""
    if not config.rotary_size:
        return None
    dtype = device.capabilities.activation_dtype
    cos, sin = (
        _store(
            device, BufferSpec(shape=table.shape, dtype=dtype, purpose=Purpose.CONSTANT, name=name), Weight.of(table)
        )
        for name, table in zip(("cos", "sin"), config.rope.tables(length, config.head_size), strict=True)
    )
    return cos, sin


def parameter_count(tensors: Mapping[str, Weight | Buffer]) -> int:
    """The weights that each token is multiplied by, but for the LM head's."""
    return sum(math.prod(tensor.shape) for name, tensor in tensors.items() if name not in (EMBEDDING, HEAD))


def _store(device: Device, spec: BufferSpec, tensor: Weight) -> Buffer:
    buffer = device.allocate(spec)
    device.write(buffer, convert(tensor.load(), spec.quantization))
    return buffer


def _spec(device: Device, name: str, tensor: Weight, shared: bool, quantization: str | None) -> BufferSpec:
    capabilities = device.capabilities
    if not tensor.is_matrix:
        dtype = "float32" if name.endswith(_EXACT) else capabilities.activation_dtype
        return BufferSpec(shape=tensor.shape, dtype=dtype, purpose=Purpose.CONSTANT, name=name)
    format, declared, dtypes = None, capabilities.weight_formats, capabilities.weight_dtypes
    if own := tensor.format:
        format = next((f for f in declared if f.bits == own.bits and own.group_size % f.group_size == 0), None)
    elif quantization:
        format = stored_format(name, tensor, quantization, declared)
    return BufferSpec(
        shape=tensor.shape,
        dtype=tensor.dtype.name if tensor.dtype.name in dtypes else dtypes[0],
        purpose=Purpose.EMBEDDING if EMBEDDING in (name, f"model.{name}") and not shared else Purpose.WEIGHT,
        quantization=format,
        name=name,
    )
