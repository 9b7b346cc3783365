"""Puts weights on a device, in the dtype or format that the device takes."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Mapping

import attrs

from tokenplane import Array, BufferSpec, Device, OutOfMemoryError, Purpose, QuantizedArray, UnsupportedError
from tokenplane_engine.checkpoints.file_array import ReusingReader
from tokenplane_engine.checkpoints.format_names import format_name
from tokenplane_engine.checkpoints.quantize import convert, stored_format
from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD, Weight
from tokenplane_engine.checkpoints.weight_ranges import outside_float16
from tokenplane_engine.checkpoints.widening import format_on_device, nearest_own_format
from tokenplane_engine.device_limits import free_memory
from tokenplane_engine.weights.split_matrix import Matrix, MatrixAllocator, write_matrix

log = logging.getLogger("tokenplane")


def load_weights(
    device: Device, tensors: Mapping[str, Weight], quantization: str | None, *, read: bool = True
) -> dict[str, Matrix]:
    """Upload each tensor to a buffer, or to several if a matrix is too large for one.

    The free memory is checked before any tensor is read. Without `read` none is, and the buffers stay unwritten.
    """
    specs = weight_specs(device, tensors, quantization)
    check_room(device, tensors, specs)

    quantisable = [name for name in specs if tensors[name].is_matrix and tensors[name].quantize]
    unquantised = [name for name in quantisable if not specs[name].quantization and not tensors[name].format]
    out_of_range = out_of_range_matrices(device, tensors, quantization) if read else []
    if out_of_range and quantization:
        log.warning(
            "%d matrices, such as %s, are not quantised: float16 cannot hold their scales",
            len(out_of_range),
            out_of_range[0],
        )
        unquantised = [name for name in unquantised if name not in out_of_range]
        specs = weight_specs(device, tensors, quantization, out_of_range)
        _check_memory(device, specs)
    if quantization and unquantised:
        log.warning(
            "%d matrices, such as %s, are not quantised: no group size divides their rows",
            len(unquantised),
            unquantised[0],
        )

    weights: dict[str, Matrix] = {}
    allocator = MatrixAllocator(device)
    reader = ReusingReader()
    # While a tensor loads, it is in memory twice. So the largest go first, and the smallest when memory is fullest.
    for name in sorted(specs, key=lambda name: -math.prod(specs[name].shape)):
        if tensors[name].is_matrix:
            weights[name] = allocator.allocate(specs[name], is_embedding=_is_embedding(name, tensors[name]))
        else:
            weights[name] = device.allocate(specs[name])
        if read:
            store(device, weights[name], reader.read(tensors[name].load))
    return share_head(device, tensors, weights)


def store(device: Device, matrix: Matrix, data: Array | QuantizedArray) -> None:
    """Write a tensor's data to `matrix`, in the format that it has."""
    format = matrix.spec.quantization
    if format and not isinstance(data, QuantizedArray):
        write_matrix(device, matrix, device.quantize_matrix(data, format))
    else:
        write_matrix(device, matrix, convert(data, format))


def share_head(device: Device, tensors: Mapping[str, Weight], weights: dict[str, Matrix]) -> dict[str, Matrix]:
    """Add the LM head to `weights`, if it is the embedding's buffer."""
    return weights | {HEAD: weights[EMBEDDING]} if _shares_head(device, tensors) else weights


def check_room(device: Device, tensors: Mapping[str, Weight], specs: Mapping[str, BufferSpec]) -> None:
    """Refuse weights that do not fit, and warn of any that are not kept as their file has them."""
    _warn_of_own_formats(device, tensors, specs)
    _warn_of_widening(device, tensors, specs)
    _check_memory(device, specs)


def weight_bytes(device: Device, tensors: Mapping[str, Weight], quantization: str | None) -> int:
    """Return the memory that `load_weights` will take, if every matrix can be quantised as asked."""
    return sum(map(device.capabilities.stored_bytes, weight_specs(device, tensors, quantization).values()))


def _shares_head(device: Device, tensors: Mapping[str, Weight]) -> bool:
    is_tied = HEAD in tensors and tensors[HEAD] is tensors.get(EMBEDDING)
    return is_tied and device.capabilities.tied_embeddings


def weight_specs(
    device: Device, tensors: Mapping[str, Weight], quantization: str | None, unquantized: Collection[str] = ()
) -> dict[str, BufferSpec]:
    """Return how the device stores each tensor. `quantization` does not apply to those in `unquantized`."""
    shares_head = _shares_head(device, tensors)
    return {
        name: _spec(device, name, tensor, shares_head, None if name in unquantized else quantization)
        for name, tensor in tensors.items()
        if not (shares_head and name == HEAD)
    }


def _warn_of_own_formats(device: Device, tensors: Mapping[str, Weight], specs: Mapping[str, BufferSpec]) -> None:
    """Say which of the device's own formats the quantised matrices are rounded to."""
    counts: Counter[tuple[str, str]] = Counter()
    for name, spec in specs.items():
        if spec.own_format and (file_format := tensors[name].format):
            counts[format_name(file_format), spec.own_format] += 1
    if counts:
        log.warning(
            "%s lacks the file's formats, so its matrices are rounded again, to the nearest that it has: %s",
            device.name,
            ", ".join(f"{count} from {stored} to {own}" for (stored, own), count in counts.most_common()),
        )


def _warn_of_widening(device: Device, tensors: Mapping[str, Weight], specs: Mapping[str, BufferSpec]) -> None:
    """Say what it costs that the device lacks the format of some quantised matrices."""
    lacking = [name for name in specs if tensors[name].format not in (None, specs[name].quantization)]
    lacking = [name for name in lacking if specs[name].own_format is None]
    before = sum(tensors[name].nbytes for name in lacking)
    after = sum(device.capabilities.stored_bytes(attrs.evolve(specs[name], shard_axis=None)) for name in lacking)
    if after <= before:
        return
    floats = {specs[name].dtype for name in lacking if not specs[name].quantization}
    is_exact = not floats or (floats == {"float32"} and device.capabilities.weight_bits is None)
    log.warning(
        "%s lacks the format of %d quantised matrices, such as %s, so they are widened from %s to %s MB, %s",
        device.name,
        len(lacking),
        lacking[0],
        f"{before / 1e6:,.1f}",
        f"{after / 1e6:,.1f}",
        "with the same values" if is_exact else "and rounded as it rounds any float weights",
    )


def out_of_range_matrices(device: Device, tensors: Mapping[str, Weight], quantization: str | None) -> list[str]:
    """Return the names of the matrices that must not be quantised, since float16 cannot hold their scales.

    They are refused on a device that would convert them to float16.
    """
    specs = weight_specs(device, tensors, quantization)
    widened = {name: tensors[name].widened() for name in specs if tensors[name].format and not specs[name].quantization}
    tensors = {**tensors, **widened}
    narrowed = [
        name
        for name, tensor in tensors.items()
        if tensor.is_matrix and not tensor.format
        if tensor.dtype.name != "float16" and _matrix_dtype(device, tensor) == "float16"
    ]
    if not quantization and not narrowed:
        return []
    names = sorted(outside_float16(tensors))
    if refused := [name for name in narrowed if name in names]:
        raise UnsupportedError(
            f"the layer of {refused[0]} has weights outside the range of float16, in which {device.name} would hold "
            "them: run it in bfloat16 or float32"
        )
    return names


def _check_memory(device: Device, specs: Mapping[str, BufferSpec]) -> None:
    needed = sum(device.capabilities.stored_bytes(spec) for spec in specs.values())
    free = free_memory(device)
    if free.lacks(needed):
        remedy = device.capabilities.quantization_remedy or "quantization"
        chips = device.capabilities.tensor_parallel_size
        where = f" on each of {chips} chips" if chips > 1 else ""
        raise OutOfMemoryError(
            f"the weights need {needed / 1e6:,.1f} MB{where} and {device.name} has {free.size / 1e6:,.1f} MB free: "
            f"use a smaller model or {remedy}"
        )


def _matrix_dtype(device: Device, tensor: Weight) -> str:
    dtypes = device.capabilities.weight_dtypes
    return tensor.dtype.name if tensor.dtype.name in dtypes else dtypes[0]


def _is_embedding(name: str, tensor: Weight) -> bool:
    return tensor.is_table or EMBEDDING in (name, f"model.{name}")


def _spec(device: Device, name: str, tensor: Weight, shares_head: bool, quantization: str | None) -> BufferSpec:
    """Return how the device stores a tensor. With `shares_head`, the embedding's buffer is also the LM head."""
    capabilities = device.capabilities
    if not tensor.is_matrix:
        dtype = "float32" if tensor.keep_float32 else capabilities.activation_dtype
        return BufferSpec(shape=tensor.shape, dtype=dtype, purpose=Purpose.CONSTANT, name=name)
    weight_format = None
    if tensor.format:
        weight_format = format_on_device(tensor.format, capabilities)
    elif quantization and tensor.quantize:
        weight_format = stored_format(name, tensor, quantization, capabilities.weight_formats)
    is_only_looked_up = tensor.is_table or (_is_embedding(name, tensor) and not shares_head)
    own_format = None
    if tensor.format and weight_format is None and not is_only_looked_up:
        own_format = nearest_own_format(tensor.format, capabilities, is_tolerant=tensor.is_tolerant)
    spec = BufferSpec(
        shape=tensor.shape,
        dtype=_matrix_dtype(device, tensor),
        purpose=Purpose.EMBEDDING if is_only_looked_up else Purpose.WEIGHT,
        quantization=weight_format,
        own_format=own_format,
        name=name,
    )
    if tensor.shard_axis is None:
        return spec
    # A look-up is best sharded by columns, even if the table is also the LM head's.
    return _sharded(spec, 1 if is_only_looked_up else tensor.shard_axis, capabilities.tensor_parallel_size)


def _sharded(spec: BufferSpec, best_axis: int, chips: int) -> BufferSpec:
    """Shard a matrix along its best axis. If that would cut a quantisation group, use its rows, or keep it whole."""
    choices = (attrs.evolve(spec, shard_axis=axis) for axis in (best_axis, 0))
    return next((choice for choice in choices if choice.divides(chips)), spec)
