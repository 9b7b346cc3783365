"""Puts a checkpoint's tensors on a device, in the dtype or format that the device takes."""

import logging
import math
from collections.abc import Mapping

import numpy as np

from tokenplane import Array, Buffer, BufferSpec, Device, InvalidInputError, OutOfMemoryError, Purpose, QuantFormat
from tokenplane_engine.loading.checkpoint import StoredTensor
from tokenplane_engine.loading.quantize import quantize
from tokenplane_engine.models.config import ModelConfig

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

log = logging.getLogger("tokenplane")


def load_weights(device: Device, tensors: Mapping[str, StoredTensor], quantization: str | None) -> dict[str, Buffer]:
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
    if quantization and (kept := [n for n, s in specs.items() if len(s.shape) == 2 and not s.quantization]):
        log.warning("%d matrices, such as %s, are not quantised: no group size divides their rows", len(kept), kept[0])
    buffers = {}
    # The largest goes first: while a tensor loads it is in memory twice.
    for name in sorted(specs, key=lambda name: name not in (EMBEDDING, HEAD)):
        buffers[name] = _store(device, specs[name], tensors[name].load())
    buffers.setdefault(HEAD, buffers[EMBEDDING])
    return buffers


def upload(device: Device, name: str, data: Array, quantization: str | None) -> Buffer:
    """One matrix or vector. Its name may lack the "model." of a whole model's."""
    return _store(device, _spec(device, name, data, False, quantization), data)


def load_rotary(device: Device, config: ModelConfig, length: int) -> tuple[Buffer, Buffer]:
    """The cos and sin tables of `length` positions."""
    dtype = device.capabilities.activation_dtype
    cos, sin = (
        _store(device, BufferSpec(shape=table.shape, dtype=dtype, purpose=Purpose.CONSTANT, name=name), table)
        for name, table in zip(("cos", "sin"), config.rope.tables(length, config.head_size), strict=True)
    )
    return cos, sin


def parameter_count(shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The weights that each token is multiplied by, but for the LM head's."""
    return sum(math.prod(shape) for name, shape in shapes.items() if name not in (EMBEDDING, HEAD))


def find_tensors(
    checkpoint: Mapping[str, StoredTensor], shapes: Mapping[str, tuple[int, ...]], *, tied: bool
) -> dict[str, StoredTensor]:
    """The tensor for each name in `shapes`, checked."""
    # A checkpoint of the bare decoder has no "model." before its names.
    stored = {name if name in shapes else f"model.{name}": tensor for name, tensor in checkpoint.items()}
    if tied:  # As in transformers: either tensor may stand for both, and two that differ stay apart.
        embedding, head = stored.get(EMBEDDING), stored.get(HEAD)
        one = embedding or head
        if one and (embedding is None or head is None or _equal(embedding, head)):
            stored[EMBEDDING] = stored[HEAD] = one
    for name, shape in shapes.items():
        if name not in stored:
            raise InvalidInputError(f"the checkpoint has no tensor {name}, which config.json calls for")
        tensor = stored[name]
        if tensor.dtype and tensor.shape != shape:
            raise InvalidInputError(
                f"{name} in {tensor.path} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}"
            )
    if unused := [tensor.name for name, tensor in stored.items() if name not in shapes and "inv_freq" not in name]:
        log.warning("%d tensors, such as %s, are not used: config.json does not call for them", len(unused), unused[0])
    return {name: stored[name] for name in shapes}


def _equal(first: StoredTensor, second: StoredTensor) -> bool:
    if (first.shape, first.code) != (second.shape, second.code) or not math.prod(first.shape):
        return False
    a, b = (tensor.load().reshape(-1).view(np.uint8) for tensor in (first, second))
    step = 1 << 22
    return all(np.array_equal(a[at : at + step], b[at : at + step]) for at in range(0, len(a), step))


def _store(device: Device, spec: BufferSpec, data: Array) -> Buffer:
    buffer = device.allocate(spec)
    device.write(buffer, quantize(data, spec.quantization) if spec.quantization else data)
    return buffer


def _spec(
    device: Device, name: str, tensor: StoredTensor | Array, shared: bool, quantization: str | None
) -> BufferSpec:
    capabilities = device.capabilities
    if len(tensor.shape) == 1:
        return BufferSpec(shape=tensor.shape, dtype=capabilities.activation_dtype, purpose=Purpose.CONSTANT, name=name)
    format, is_embedding = None, EMBEDDING in (name, f"model.{name}")
    if quantization:
        # The vocabulary's matrices lose most from rounding, so they keep 8 bits.
        bits = 8 if is_embedding or name == HEAD else int(quantization.removeprefix("int"))
        declared = [format for format in capabilities.weight_formats if format.bits == bits]
        choices = declared or [QuantFormat(bits=bits, group_size=32)]
        format = next((format for format in choices if tensor.shape[1] % format.group_size == 0), None)
    dtypes = capabilities.weight_dtypes
    return BufferSpec(
        shape=tensor.shape,
        dtype=tensor.dtype.name if tensor.dtype.name in dtypes else dtypes[0],
        purpose=Purpose.EMBEDDING if is_embedding and not shared else Purpose.WEIGHT,
        quantization=format,
        name=name,
    )
