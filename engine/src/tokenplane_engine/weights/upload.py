"""Puts weights on a device, in the dtype or format that the device takes."""

import logging
import math
from collections.abc import Mapping

from tokenplane import Array, Buffer, BufferSpec, Device, OutOfMemoryError, Purpose, UnsupportedError
from tokenplane_engine.checkpoints.quantize import convert, stored_format
from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD, Weight
from tokenplane_engine.checkpoints.weight_ranges import outside_float16
from tokenplane_engine.device_limits import free_memory
from tokenplane_engine.weights.split_matrix import Matrix, MatrixAllocator, write_matrix

log = logging.getLogger("tokenplane")


def load_weights(device: Device, tensors: Mapping[str, Weight], quantization: str | None) -> dict[str, Matrix]:
    """Upload each tensor to a buffer, or to several if a matrix is too large for one.

    The free memory is checked before any tensor is read.
    """
    shared = HEAD in tensors and tensors[HEAD] is tensors.get(EMBEDDING) and device.capabilities.tied_embeddings
    specs = {
        name: _spec(device, name, tensor, shared, quantization)
        for name, tensor in tensors.items()
        if not (shared and name == HEAD)
    }
    _check_memory(device, specs)
    floats = [name for name, spec in specs.items() if tensors[name].is_matrix and not spec.quantization]
    if wide := [name for name in _wide_matrices(device, tensors, quantization) if name in specs]:
        floats = [name for name in floats if name not in wide]
        specs |= {name: _spec(device, name, tensors[name], shared, None) for name in wide}
        _check_memory(device, specs)
    if any(tensors[name].format for name in floats):
        log.warning("%s cannot hold this engine's quantised weights, so they are widened as they load", device.name)
    elif quantization and floats:
        log.warning(
            "%d matrices, such as %s, are not quantised: no group size divides their rows", len(floats), floats[0]
        )
    weights: dict[str, Matrix] = {}
    allocator = MatrixAllocator(device)
    # The largest goes first: while a tensor loads it is in memory twice.
    for name in sorted(specs, key=lambda name: name not in (EMBEDDING, HEAD)):
        if tensors[name].is_matrix:
            weights[name] = _store_matrix(device, allocator, specs[name], tensors[name])
        else:
            weights[name] = _store(device, specs[name], tensors[name])
    if shared:
        weights[HEAD] = weights[EMBEDDING]
    return weights


def _wide_matrices(device: Device, tensors: Mapping[str, Weight], quantization: str | None) -> list[str]:
    """Name the matrices that must not be quantised, since float16 cannot hold their scales.

    They are refused on a device that would convert them to float16.
    """
    narrowed = [
        name
        for name, tensor in tensors.items()
        if tensor.is_matrix and tensor.dtype.name != "float16" and _matrix_dtype(device, tensor) == "float16"
    ]
    if not quantization and not narrowed:
        return []
    wide = sorted(outside_float16(tensors))
    if refused := [name for name in narrowed if name in wide]:
        raise UnsupportedError(
            f"the layer of {refused[0]} has weights outside the range of float16, in which {device.name} would hold "
            "them: run it in bfloat16 or float32"
        )
    if wide and quantization:
        log.warning("%d matrices, such as %s, are not quantised: float16 cannot hold their scales", len(wide), wide[0])
    return wide


def upload_constant(device: Device, name: str, data: Array) -> Buffer:
    """Upload a table that the engine computed, in the dtype of the device's activations."""
    spec = BufferSpec(shape=data.shape, dtype=device.capabilities.activation_dtype, purpose=Purpose.CONSTANT, name=name)
    return _store(device, spec, Weight.of(data))


def parameter_count(tensors: Mapping[str, Weight | Matrix]) -> int:
    """Count the weights that each token is multiplied by, but for the LM head's."""
    return sum(math.prod(tensor.shape) for name, tensor in tensors.items() if name not in (EMBEDDING, HEAD))


def _check_memory(device: Device, specs: Mapping[str, BufferSpec]) -> None:
    needed, free = sum(map(device.capabilities.stored_bytes, specs.values())), free_memory(device)
    if free.lacks(needed):
        remedy = device.capabilities.quantization_remedy or "quantization"
        raise OutOfMemoryError(
            f"the weights need {needed / 1e6:,.1f} MB and {device.name} has {free.size / 1e6:,.1f} MB free: "
            f"use a smaller model or {remedy}"
        )


def _matrix_dtype(device: Device, tensor: Weight) -> str:
    dtypes = device.capabilities.weight_dtypes
    return tensor.dtype.name if tensor.dtype.name in dtypes else dtypes[0]


def _store(device: Device, spec: BufferSpec, tensor: Weight) -> Buffer:
    buffer = device.allocate(spec)
    device.write(buffer, convert(tensor.load(), spec.quantization))
    return buffer


def _store_matrix(device: Device, allocator: MatrixAllocator, spec: BufferSpec, tensor: Weight) -> Matrix:
    matrix = allocator.allocate(spec, is_embedding=_is_embedding(spec.name))
    write_matrix(device, matrix, convert(tensor.load(), spec.quantization))
    return matrix


def _is_embedding(name: str) -> bool:
    return EMBEDDING in (name, f"model.{name}")


def _spec(device: Device, name: str, tensor: Weight, shared: bool, quantization: str | None) -> BufferSpec:
    capabilities = device.capabilities
    if not tensor.is_matrix:
        dtype = "float32" if tensor.keep_float32 else capabilities.activation_dtype
        return BufferSpec(shape=tensor.shape, dtype=dtype, purpose=Purpose.CONSTANT, name=name)
    format, declared = None, capabilities.weight_formats
    if own := tensor.format:
        format = next((f for f in declared if f.bits == own.bits and own.group_size % f.group_size == 0), None)
    elif quantization:
        format = stored_format(name, tensor, quantization, declared)
    return BufferSpec(
        shape=tensor.shape,
        dtype=_matrix_dtype(device, tensor),
        purpose=Purpose.EMBEDDING if _is_embedding(name) and not shared else Purpose.WEIGHT,
        quantization=format,
        name=name,
    )
